"""No thread of gloo may outlast a Communicator: one that is late as Python ends aborts the rank."""

import time
from pathlib import Path

import jobs
import pytest
import torch
from jobs import Job, Shape, on_ranks

import heterps

on_cpu_ranks = on_ranks(
    devices=["cpu"], layouts=["1x3", "2x2"], routes=["direct"], launchers=["torchrun"]
)

# Its handler is the first to be registered, and so the last to run.
NEVER_CLOSES = """
import atexit, os, sys

@atexit.register
def report():
    os.write(1, f"left {len(still_running(ours))} of {len(ours)}\\n".encode())

sys.path.append(sys.argv[1])
import torch, heterps
from test_closing import gloo_threads, still_running

torch.distributed.init_process_group("gloo")
before = gloo_threads()
communicator = heterps.Communicator(device="cpu", rings=0)
ours = gloo_threads() - before
atexit.register(lambda: os.write(1, b"sum %d\\n" % communicator.all_reduce(torch.tensor(1))))
"""


def gloo_threads():
    """Each names itself once it runs, so all that have no name of their own yet count too."""
    names = {"pt_gloo_runloop\n", Path("/proc/self/comm").read_text()}
    found = set()
    for task in Path("/proc/self/task").iterdir():
        try:
            if (task / "comm").read_text() in names:
                found.add(task)
        except OSError:
            continue  # It has just ended.
    return found


def still_running(threads):
    """The kernel lists a thread for a moment after it has been joined."""
    deadline = time.monotonic() + 5
    while (left := list(filter(Path.exists, threads))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return left


@on_cpu_ranks
@pytest.mark.parametrize("aborted", [False, True])
def test_close_ends_the_threads(job, aborted):
    before = gloo_threads()
    communicator = job.new_communicator(120)
    ours = gloo_threads() - before
    assert len(ours) >= 4
    assert communicator.rings[0].all_reduce(torch.tensor(1)) == job.size
    if aborted:
        communicator.abort()
    communicator.close()
    assert not still_running(ours)
    with pytest.raises(heterps.StateError, match="closed"):
        communicator.rings[0].all_reduce(torch.tensor(1))


@on_cpu_ranks
def test_a_rank_that_closes_first_has_delivered_all_that_it_sent(job):
    expected = torch.arange(2**22)
    for source in range(job.size):
        with job.new_communicator(120) as communicator:
            own = expected.clone() if job.rank == source else torch.zeros_like(expected)
            communicator.broadcast(own, source)
        assert torch.equal(own, expected)


def test_exit_ends_the_threads_after_the_users_handlers(tmp_path):
    (script := tmp_path / "never_closes.py").write_text(NEVER_CLOSES)
    result = jobs.launch("torchrun", 2, script, Path(__file__).parent, fresh=True)
    assert result.returncode == 0, result.stderr
    lines = sorted(line.split() for line in result.stdout.splitlines())
    assert [line[:2] for line in lines] == [["left", "0"]] * 2 + [["sum", "2"]] * 2
    assert all(int(line[3]) >= 2 for line in lines[:2])


def use_the_default_group_and_close(job):
    before = gloo_threads()
    with heterps.init(device="cpu", rings=0) as communicator:
        ours = gloo_threads() - before
        torch.distributed.all_reduce(torch.ones(1))
    assert len(ours) >= 4
    assert not still_running(ours)
    del communicator  # Held until here, or dropping it might be what ends them.


def test_close_ends_the_threads_of_the_default_group_that_init_made():
    with Job(Shape("cpu", "torchrun", "1x2"), init=False) as job:
        job.run(use_the_default_group_and_close)
        assert job.stop() == [0]


def join_twice(job):
    for _ in range(2):
        with heterps.init(device="cpu", timeout=60) as communicator:
            assert communicator.all_reduce(torch.ones(1)) == 2
            time.sleep(job.rank == 0)


def test_a_rank_may_join_again_before_the_rank_that_serves_the_store_has_closed():
    with Job(Shape("cpu", "forked", "1x2"), init=False) as job:
        job.run(join_twice)
        assert job.stop() == [0, 0]
