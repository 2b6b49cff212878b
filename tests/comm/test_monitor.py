"""How a rank's death is told from its leaving, and how the news of it reaches all the others."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest
import torch
import torch.distributed as dist
from jobs import DEATH_SECONDS, LONG_TIMEOUT, Job, Shape

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.job import monitor, watchdog
from heterps.comm.job.communicator import job_of

CPU = torch.device("cpu")

# By then a rank would have given up, had it taken a peer for dead.
AFTER_THE_GRACE = 2 * watchdog._GRACE_SECONDS


def wait_for_a_busy_survivor(job):
    """Rank 3 dies, and leaves a child behind. Nobody waits for it, and rank 1 is in no call."""
    communicator = job.new_communicator(LONG_TIMEOUT)
    job.patch.setattr(monitor, "is_gone", lambda _: False)  # As if it were on another machine.
    if job.rank == 3:
        if os.fork() == 0:
            time.sleep(2 * DEATH_SECONDS)
            os._exit(0)
        time.sleep(0.3)
        job.strike(signal.SIGKILL)
    if job.rank == 1:
        while len(list(job.folder.glob("raised by *"))) < 2:
            time.sleep(0.05)
    with pytest.raises(heterps.PeerError, match=r"^rank 3 has died"):
        communicator.barrier() if job.rank == 1 else communicator.receive(torch.ones(1), 1)
    (job.folder / f"raised by {job.rank}").touch()
    communicator.close()  # It would wait for a call that gloo still had.
    return job.since_strike()


def test_a_death_ends_a_wait_for_another_rank_though_a_forked_child_lives_on():
    with Job(Shape("cpu", "forked", "2x2")) as job:
        job.start(wait_for_a_busy_survivor)
        assert max(job.results([0, 1, 2])) < DEATH_SECONDS
        assert job.stop(without=3) == [0] * 3


def test_a_process_that_is_gone_counts_as_dead_before_its_sockets_close(monkeypatch):
    first, second = on_local_ranks(2, CPU, lambda communicator: communicator, LONG_TIMEOUT)
    monkeypatch.setattr(monitor, "is_gone", lambda _: True)
    with pytest.raises(heterps.PeerError, match=r"^rank \d has died, during all_reduce"):
        first.all_reduce(torch.ones(1))
    second.close()


def test_a_rank_that_cannot_connect_in_set_up_is_not_taken_for_dead(monkeypatch):
    connect, refused = monitor.Monitor._connect, {}

    def connect_but_to_rank_1(own, *arguments):
        unreached = connect(own, *arguments)
        return {1: ConnectionRefusedError()} if own._rank == 0 else unreached

    def join(rank):
        with pytest.raises(heterps.PeerError) as refused[rank]:
            heterps.Communicator(dist.ProcessGroup(store, rank, 3), device="cpu", timeout=5)

    monkeypatch.setattr(monitor.Monitor, "_connect", connect_but_to_rank_1)
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(join, range(3)))
    assert all("rank 1 has exited, or cannot be" in str(error.value) for error in refused.values())


def outlast_rank_0(communicator):
    """Two ranks finish a call well after the first has left."""
    if communicator.rank > 0:
        time.sleep(AFTER_THE_GRACE)
        inbox = torch.zeros(1)
        with communicator.grouped():
            communicator.send(torch.ones(1), 3 - communicator.rank)
            communicator.receive(inbox, 3 - communicator.rank)
        assert inbox == 1


def join_and_leave(rank, port, is_closing):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    outlast_rank_0(communicator := heterps.init(device="cpu", timeout=60))
    if is_closing:
        communicator.close()


def start_as_forks(job, port):
    """multiprocessing ends such a process with no atexit handlers."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=join_and_leave, args=(r, port, False)) for r in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def test_a_forked_rank_whose_function_returns_has_not_died():
    with Job(Shape("cpu", "forked", "1x1"), init=False) as job:
        assert job.run(start_as_forks, port=str(jobs.free_port())) == [[0] * 3]


@pytest.mark.parametrize(
    ("ending", "status"), [("job.close()", 0), ("pass", 0), ("raise ValueError", 1)]
)
def test_only_an_error_makes_a_ranks_exit_a_loss(ending, status):
    code = (
        f"import sys, heterps; sys.path.append({os.path.dirname(__file__)!r})\n"
        "from test_monitor import outlast_rank_0\n"
        "outlast_rank_0(job := heterps.init(device='cpu', timeout=60))\n"
        f"if job.rank == 0: {ending}"
    )
    result = jobs.launch("forked", 3, "-c", code)
    assert result.returncode == status, result.stderr
    assert result.stderr.count("PeerError: rank 0 has exited after an error") == 2 * status


def test_news_goes_round_the_ranks_that_have_left():
    size, left = 9, {4, 6}  # Of the ranks that watch rank 8, only 7 and 0 remain.
    assert monitor.watched_ranks(1, size) == [2, 3, 5, 0]
    have_left = threading.Barrier(size)

    def run(communicator):
        if communicator.rank in left:
            communicator.close()
        have_left.wait()
        if communicator.rank == 8:
            communicator.abort()
        elif communicator.rank not in left:
            with pytest.raises(heterps.PeerError, match=r"^rank 8 has given up .*abort\(\) was"):
                communicator.receive(torch.ones(1), 8)
        have_left.wait()

    on_local_ranks(size, CPU, run, 60)


def test_a_connection_without_the_token_is_told_nothing():
    ranks = on_local_ranks(2, CPU, lambda communicator: communicator, 60)
    host, port, token, *_ = job_of(ranks[0]).watchdog.trace.__self__._addresses[1]
    for given, reply in ((token, b"{"), ("0" * len(token), b"")):
        with socket.create_connection((host, port), 60) as link:
            link.sendall(given.encode())
            assert link.recv(1) == reply


def set_up_after_a_death(job):
    pair = dist.new_group([1, 2])
    job.communicator.barrier()
    if job.rank == 2:
        job.strike(signal.SIGKILL)
    with pytest.raises(heterps.PeerError) as raised:
        heterps.Communicator(pair if job.rank else None, timeout=LONG_TIMEOUT)
    return str(raised.value)


def test_a_known_death_ends_another_set_up_and_a_subgroup_gives_the_jobs_rank():
    with Job(Shape("cpu", "forked", "1x3")) as job:
        job.start(set_up_after_a_death)
        whole, pair = job.results([0, 1])
        job.stop(without=2)
    assert whole.startswith("rank 2 has died, during set-up")
    assert "job's rank" not in whole
    assert pair.startswith("rank 1 has died, during set-up")
    assert "rank 1 is the job's rank 2" in pair
