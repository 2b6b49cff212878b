"""Runs a test's body on every rank of a job of real processes.

`torchrun` and `mpirun` are the real launchers. With no launcher, `forked` gives the ranks
torchrun's environment, and `srun` gives them Slurm's.
"""

import contextlib
import functools
import importlib.util
import inspect
import itertools
import multiprocessing.connection
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch

from heterps.comm.job import slurm
from jobs import forked, worker

LAYOUTS = ("1x2", "1x3", "2x1", "2x2")
DEVICES = ("cpu", "cuda")
PATIENCE = 240

# For tests that lose a rank.
TIMEOUTS = {"cpu": 4, "cuda": 12}
# Of a deadline that was not kept, the sign is a wait many times as long.
SLACK = 15
# A killed rank is found in this time, under a timeout that would outlast the test.
DEATH_SECONDS, LONG_TIMEOUT = 5, 3600

ENVIRONMENT = {
    "PYTHONPATH": forked.PYTHONPATH,
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}

# NCCL lets ranks share a GPU only if it takes them for separate hosts. Nodes always pass for that.
NCCL_WITHIN_NODES = {"HETERPS_TEST_NCCL": "1"}


class Shape(NamedTuple):
    device: str
    launcher: str
    layout: str
    """Nodes x ranks on each."""
    route: str = "direct"
    """One of worker.ROUTES."""

    @property
    def processes(self):
        return "-".join(self[:3])

    @property
    def ranks(self):
        return int(self.layout[0]) * int(self.layout[2])

    def param(self, slow=False):
        marks = [
            *[pytest.mark.slow] * slow,
            pytest.mark.skipif(
                self.device == "cuda" and not torch.cuda.is_available(), reason="needs a GPU"
            ),
            pytest.mark.skipif(
                self.launcher == "mpirun" and not has_mpi(), reason="needs Open MPI"
            ),
        ]
        return pytest.param(self, id="-".join(self), marks=marks)


def timeout_for(fate, device):
    """For a job one of whose ranks gets that signal."""
    return LONG_TIMEOUT if fate == signal.SIGKILL else TIMEOUTS[device]


def time_to_find(fate, device):
    return DEATH_SECONDS if fate == signal.SIGKILL else TIMEOUTS[device] + SLACK


def has_mpi():
    return bool(
        os.environ.get("HETERPS_TEST_ALL")
        or (shutil.which("mpirun") and importlib.util.find_spec("mpi4py"))
    )


def shapes(
    devices=DEVICES, layouts=LAYOUTS, routes=worker.ROUTES, launchers=("torchrun", "mpirun")
):
    """On a GPU the ranks take turns, which is slow, so mpirun starts only one layout there."""
    return [
        Shape(device, launcher, layout, route)
        for device in devices
        for launcher in launchers
        for layout in layouts
        for route in routes
        if layout in worker.ROUTES[route]
        and (launcher != "mpirun" or route in ("direct", "relayed"))
        and (launcher != "mpirun" or device == "cpu" or layout == "2x1")
    ]


def with_jobs(**choice):
    """Each route is quick on its largest layout. The others are repeats, and so is mpirun."""
    chosen = shapes(**choice)
    own = sorted(
        (shape for shape in chosen if shape.launcher != "mpirun"), key=lambda shape: shape.ranks
    )
    quick = {(shape.device, shape.launcher, shape.route): shape for shape in own}.values()
    cases = [shape.param(slow=shape not in quick) for shape in chosen]
    return pytest.mark.parametrize("job", cases, indirect=True)


def on_ranks(body=None, **choice):
    """The test's body runs on each rank, and its `job` there is a worker.Rank."""
    if body is None:
        return functools.partial(on_ranks, **choice)

    @functools.wraps(body)
    def test(job, **arguments):
        job.run(body, **arguments)

    return with_jobs(**choice)(test)


_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
# Each worker has its own, below the range from which the kernel gives ports to anyone who asks.
_PORTS = itertools.cycle(random.Random().sample(range(10_000 + _WORKER % 64, 32_000, 64), 300))


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def launch_command(launcher, ranks, fresh=False):
    """What comes before Python's own arguments. The ranks are forks, unless they must be fresh."""
    python = sys.executable if fresh else forked.executable()
    if launcher == "torchrun":
        options = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        options += [f"--nproc-per-node={ranks}", "--no-python"]
        return [sys.executable, "-m", "torch.distributed.run", *options, python]
    options = ["--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,vader"]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    return ["mpirun", *options, "-n", str(ranks), python]


def piped(line, log=None, **environment):
    """Starts a command in a job's environment, with its output in pipes or at the end of `log`.

    Python starts as a fork.
    """
    line, settings = list(map(str, line)), ENVIRONMENT | environment
    if line[0] == sys.executable:
        return forked.Python(line[1:], settings, log)
    with open(log, "a") if log else contextlib.nullcontext(subprocess.PIPE) as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(line, env=os.environ | settings, text=True, **streams)


def slurm_task(rank, ranks, port):
    """What srun sets on one node, in a step whose number leads to this port."""
    step = next(n for n in itertools.count() if slurm.Task(7, n, 0, ranks, 0).port == port)
    task = {"JOB_ID": 7, "STEP_ID": step, "PROCID": rank, "LOCALID": rank, "NTASKS": ranks}
    task |= {"STEP_NUM_TASKS": ranks, "STEP_NUM_NODES": 1, "STEP_NODELIST": "localhost"}
    return {f"SLURM_{name}": str(value) for name, value in task.items()}


def free_slurm_port():
    return next(port for port in iter(free_port, None) if port >= 20_000)


def start_ranks(launcher, ranks, arguments, log=None, fresh=False, **environment):
    """Python with these arguments on each rank. Gives the launcher, or the forked ranks."""
    if launcher == "srun":
        line, port = [sys.executable, *arguments], free_slurm_port()
        return [piped(line, log, **slurm_task(r, ranks, port) | environment) for r in range(ranks)]
    if launcher != "forked":
        return [piped([*launch_command(launcher, ranks, fresh), *arguments], log, **environment)]
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [
        piped([sys.executable, *arguments], log, RANK=str(r), WORLD_SIZE=str(ranks), **environment)
        for r in range(ranks)
    ]


def finish(processes):
    """Waits for them. Gives all their output, and the first exit code that is not 0."""
    try:
        outputs = [process.communicate(timeout=PATIENCE) for process in processes]
    finally:
        for process in processes:
            with process:
                process.terminate()  # Unlike a kill, this lets a launcher end its ranks.
    code = next((process.returncode for process in processes if process.returncode), 0)
    stdout, stderr = map("".join, zip(*outputs, strict=True))
    return subprocess.CompletedProcess(processes[0].args, code, stdout, stderr)


def kill_tree(process):
    with contextlib.suppress(psutil.Error):
        if not _has_ended(process):
            parent = psutil.Process(process.pid)
            for each in (*parent.children(recursive=True), parent):
                with contextlib.suppress(psutil.Error):
                    each.kill()


def launch(launcher, ranks, *arguments, **environment):
    """Runs Python with these arguments on each rank, to the end."""
    return finish(start_ranks(launcher, ranks, arguments, **environment))


def python(*arguments, **environment):
    """Runs Python with these arguments in one forked process, to the end."""
    return finish([piped([sys.executable, *arguments], **environment)])


class Job:
    def __init__(self, shape, emulate=False, environment=None, commands=None, init=True):
        """`commands` stands in for the launcher's. Without `init`, the tests join the job."""
        self.shape, self._folder = shape, tempfile.TemporaryDirectory()
        address, self._log = f"{self._folder.name}/socket", Path(self._folder.name, "log")
        settings = {"HETERPS_RANKS_PER_NODE": shape.layout[2]} | (environment or {})
        line = ["-m", "jobs", address, shape.device, shape.layout, int(emulate), int(init)]
        self._links, self.pids = {}, {}
        self._log.touch()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            if commands:
                self._started = [
                    piped([*command, *line], self._log, **settings) for command in commands
                ]
            else:
                self._started = start_ranks(
                    shape.launcher, shape.ranks, line, self._log, **settings
                )
            self._accept(listener)

    def _accept(self, listener):
        listener.settimeout(0.5)
        deadline = time.monotonic() + PATIENCE
        while len(self._links) < self.shape.ranks:
            if time.monotonic() > deadline or any(map(_has_ended, self._started)):
                self._give_up("the job did not start")
            with contextlib.suppress(TimeoutError):
                link = Connection(listener.accept()[0].detach())
                rank, self.pids[rank] = link.recv()
                self._links[rank] = link

    def _give_up(self, reason):
        log = self._log.read_text()
        self.kill()
        pytest.fail(f"{reason}\n{log[-6000:]}", pytrace=False)

    @property
    def alive(self):
        return bool(self._links)

    def start(self, body, **arguments):
        for link in self._links.values():
            link.send((inspect.getfile(body), body.__name__, self.shape.route, arguments))

    def results(self, ranks=None):
        """What the body returned on each rank. If it raised on one, the job is of no more use."""
        waiting = {self._links[rank]: rank for rank in ranks or sorted(self._links)}
        results, failures, deadline = {}, [], time.monotonic() + PATIENCE
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                failures.append(f"ranks {sorted(waiting.values())} did not finish")
                for rank in waiting.values():  # Each writes its stack to the log.
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(self.pids[rank], signal.SIGUSR1)
                    time.sleep(0.1)
                break
            for link in ready:
                rank = waiting.pop(link)
                try:
                    results[rank], failure = link.recv()
                except (EOFError, OSError):
                    failure = "the process died"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + 2)
        if failures:
            self._give_up("\n".join(failures))
        return [results[rank] for rank in sorted(results)]

    def run(self, body, **arguments):
        self.start(body, **arguments)
        return self.results()

    def stop(self, without=None):
        """Lets the ranks leave, and returns the exit codes of what was started, but for one."""
        leaving = [process for at, process in enumerate(self._started) if at != without]
        for link in self._links.values():
            link.close()
        deadline = time.monotonic() + 60
        while not all(map(_has_ended, leaving)):
            if time.monotonic() > deadline:
                self._give_up("the job did not end")
            time.sleep(0.05)
        codes = [process.poll() for process in leaving]
        self.log = self._log.read_text()
        self.kill()
        return codes

    def kill(self):
        for process in self._started:
            kill_tree(process)
        for link in self._links.values():
            link.close()
        self._links = {}
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def exit_code(process):
    """None while it runs. It takes a process of subprocess or of multiprocessing."""
    return process.poll() if hasattr(process, "poll") else process.exitcode


def _has_ended(process):
    return exit_code(process) is not None


class Cache:
    """Keeps the latest job for the next test."""

    def __init__(self, emulate):
        self._emulate, self._job = emulate, None

    def get(self, shape):
        if not (self._job and self._job.alive and self._job.shape.processes == shape.processes):
            self.stop()
            self._job = Job(shape, self._emulate)
        self._job.shape = shape
        return self._job

    def stop(self):
        job, self._job = self._job, None
        if job and job.alive:
            assert job.stop() == [0], job.log[-6000:]
