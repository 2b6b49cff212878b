"""Jobs under Slurm. The processes are real, and have the variables that Slurm 22.05 gives them."""

import os
import shlex
import subprocess
import sys

import jobs
import pytest
import torch
import torch.distributed as dist
from jobs import forked

import heterps
from heterps.bench.serve.servers import heterps_server
from heterps.cli.options import require_one_process
from heterps.comm.job import launch, slurm

# Each rank pulls a key of its own.
COUNT = """
import sys, torch, heterps
sys.modules["mpi4py"] = None
with heterps.init(device="cpu", timeout=60) as job:
    comm = heterps.HeterComm([heterps.TableConfig("t", 1)], device="cpu")
    comm.pull_sparse("t", torch.tensor([job.rank]))
    sys.stdout.write(f"{job.rank}/{comm.size('t')} ")
"""
SAY_IF_LAUNCHED = "from heterps.comm.job.launch import launched; print('launched', launched())"


@pytest.fixture
def environment(monkeypatch):
    """Makes this process a task, with more variables. Those that are None are left out."""

    def set_up(rank=0, ranks=2, **more):
        for name, value in (jobs.slurm_task(rank, ranks, 20_000) | more).items():
            if value is not None:
                monkeypatch.setenv(name, value)

    return set_up


def said(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_two_steps_on_one_node_are_a_job_each_and_need_no_mpi():
    plain = jobs.start_ranks("srun", 3, ["-c", COUNT])
    with_pmi = jobs.start_ranks("srun", 2, ["-c", COUNT], PMI_SIZE="2")
    assert said(jobs.finish(plain + with_pmi)) == ["0/3", "1/3", "2/3", "0/2", "1/2"]


def test_the_master_address_and_port_override_those_of_the_step():
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    nodes = {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "", "SLURM_STEP_ID": "0"}
    served = "heterps.comm.job.launch._served[0].port"
    code = f"{COUNT}    assert job.rank or {served} == {master['MASTER_PORT']}"
    assert said(jobs.launch("srun", 2, "-c", code, **master, **nodes)) == ["0/2", "1/2"]


@pytest.mark.parametrize(
    "shape", [jobs.Shape("cpu", name, "1x2").param() for name in ("forked", "mpirun")]
)
def test_another_launcher_within_a_step_decides_the_ranks(shape):
    code = COUNT.replace('sys.modules["mpi4py"] = None', "")
    step = jobs.slurm_task(2, 3, jobs.free_slurm_port())
    assert sorted(said(jobs.launch(shape.launcher, 2, "-c", code, **step))) == ["0/2", "1/2"]


def test_the_mpirun_of_mpich_counts_even_with_as_many_ranks_as_the_step(environment, monkeypatch):
    environment(PMI_SIZE="2", MPI_LOCALNRANKS="2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(heterps.BackendError, match="started by mpirun"):
        heterps.init(device="cpu", timeout=1)


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_STEP_NUM_TASKS": None}, {"ranks": 1, "PMI_SIZE": "1"}],
    ids=["batch script", "one task"],
)
def test_a_lone_process_stays_alone(variables, environment):
    environment(**variables)
    assert not launch.launched()
    require_one_process("predict")
    with heterps.init(device="cpu", timeout=5) as job:
        assert job.world_size == 1


def test_a_task_that_asks_for_no_job_stays_alone(environment):
    environment()
    table = heterps.Embedding(1, name="t", device="cpu")
    table(torch.arange(9))
    assert table.comm.stats()["tables"]["t"]["rows"] == 9
    with pytest.raises(ValueError, match="srun -n 1"):
        require_one_process("predict")


@pytest.mark.parametrize(("step", "launched"), [("batch", "False"), ("0", "True")])
def test_a_batch_script_that_inherited_a_steps_variables_is_no_task(step, launched, environment):
    environment()
    python = shlex.join([forked.executable(), "-c", SAY_IF_LAUNCHED])
    daemon = [f"slurmstepd: [8.{step}]", "-c", f"(SLURM_TASK_PID=$BASHPID {python}; true); true"]
    done = subprocess.run(daemon, executable="bash", capture_output=True, text=True)
    assert said(done) == ["launched", launched]


@pytest.mark.parametrize(
    ("shell", "launched"),
    [("set -m; {}; true", False), ("{}; true", True), ("set -m; {} </dev/null; true", True)],
    ids=["prompt", "script", "step with no terminal"],
)
def test_a_command_at_the_prompt_of_a_step_is_no_task(shell, launched, environment):
    environment(SLURM_PTY_PORT="40000")
    # The module alone, since a fork would not be in the shell's session and torch takes seconds.
    code = f"import runpy; print(runpy.run_path({slurm.__file__!r})['current_task']() is not None)"
    line = shell.format(shlex.join([sys.executable, "-c", code]))
    ours, theirs = os.openpty()
    if "/dev/null" not in shell:  # A session takes the first terminal that its leader opens.
        line = f"exec <>{os.ttyname(theirs)} 2>&0; {line}"
    try:
        done = subprocess.run(
            ["bash", "-c", line], capture_output=True, text=True, start_new_session=True
        )
    finally:
        os.close(ours), os.close(theirs)
    assert said(done) == [str(launched)]


def test_the_child_of_a_task_is_no_task_while_that_is_in_its_job():
    child = [forked.executable(), "-c", SAY_IF_LAUNCHED]
    code = f"""
import subprocess, heterps
with heterps.init(device="cpu", timeout=60):
    subprocess.run({child})
subprocess.run({child})
"""
    assert said(jobs.launch("srun", 2, "-c", code))[1::2] == ["False", "True"] * 2


def test_the_server_of_a_benchmark_is_no_task(environment, tmp_path):
    pytest.importorskip("aiohttp")
    heterps.save(tmp_path, heterps.Embedding(1, name="t", device="cpu"))
    environment(MASTER_PORT=str(jobs.free_port()), HETERPS_TIMEOUT="5")
    with heterps_server(tmp_path, torch.device("cpu")) as port:
        assert port > 0


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[03-05,9],b1", "gpu03"), ("b1,gpu[03-05]", "b1"), ("r[1,2]n[07-08]-ib", "r1n07-ib")],
)
def test_the_first_host_is_read_from_a_compressed_list(hosts, first, environment):
    environment(SLURM_STEP_NODELIST=hosts, SLURM_STEP_NUM_NODES="4")
    assert slurm.first_host() == first


@pytest.mark.parametrize(
    ("gpus", "ranks", "chosen"), [(4, 8, 2), (1, 8, 0), (4, 32, 3)], ids=["all", "one", "spawned"]
)
def test_a_task_in_its_own_group_takes_the_gpu_of_its_local_id(
    gpus, ranks, chosen, environment, monkeypatch
):
    environment(5, 8, SLURM_LOCALID="2")
    monkeypatch.setattr(dist, "get_world_size", lambda: ranks)
    monkeypatch.setattr(launch, "resolve_device", lambda _: torch.device("cuda", gpus - 1))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    assert launch._pick_device(None, launch._local_rank_in_own_group()).index == chosen


def test_a_missing_variable_is_named(environment):
    environment(SLURM_PROCID=None)
    with pytest.raises(ValueError, match=r"SLURM_PROCID is ''.*to run alone"):
        heterps.init(device="cpu")
