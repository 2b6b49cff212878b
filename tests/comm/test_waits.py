"""A rank that has waited long logs the call, and the rank that the wait comes down to."""

import queue
import re
import time
import types
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler

import jobs
import pytest
import torch
import torch.distributed as dist

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.exchange.peer_link import Barrier
from heterps.comm.job import waits
from heterps.comm.job.process_groups import handshake
from heterps.comm.job.watchdog import Heartbeat, Watchdog

CPU = torch.device("cpu")


@pytest.fixture
def logged(monkeypatch, caplog):
    """Waits until that many ranks have logged a wait in the call, and gives whom each named."""
    monkeypatch.setattr(waits, "NOTICE_SECONDS", 0.5)

    def named(call, count):
        pattern, deadline = rf"rank (\d) has waited \d+ s in {call} for (.*)\. ", time.time() + 60
        while len(found := dict(re.findall(pattern, caplog.text))) < count:
            assert time.time() < deadline, caplog.text
            time.sleep(0.02)
        return [found[rank] for rank in sorted(found)]

    return named


@pytest.mark.parametrize(
    ("call", "wait"),
    [
        (r"barrier\(\)", heterps.Communicator.barrier),
        (r"all_reduce\(\)", lambda communicator: communicator.all_reduce(torch.ones(1))),
    ],
    ids=["rendezvous", "gloo"],
)
def test_all_ranks_name_the_late_one_and_not_those_that_wait_for_it(logged, call, wait):
    def run(communicator):
        named = logged(call, 3) if communicator.rank == 3 else None
        wait(communicator)
        return named

    named = on_local_ranks(4, CPU, run, 60, heterps.Topology([[0, 1], [2, 3]]))[3]
    assert named == ["rank 3 (running, but not in this call)"] * 3


def wait_in_a_barrier(job):
    """Rank 1 is late within a lookup, when the hosts have met."""
    table, records = heterps.Embedding(4, name="t"), queue.Queue()
    table.comm.find("t", keys := torch.arange(100))
    job.patch.setattr(waits, "NOTICE_SECONDS", 0.2)
    job.patch.setattr(waits._log, "handlers", [QueueHandler(records)])
    barrier, logged = Barrier.__call__, job.folder / "logged"

    def come_late(*arguments):
        while not logged.exists():
            time.sleep(0.02)
        barrier(*arguments)

    def take_message():
        try:
            return records.get(timeout=60).getMessage()
        finally:
            logged.touch()

    job.communicator.barrier()
    if job.rank == 1:
        job.patch.setattr(Barrier, "__call__", come_late)
        return len(table.comm.find("t", keys)[0].cpu())
    with ThreadPoolExecutor(1) as pool:
        message = pool.submit(take_message)
        table.comm.find("t", keys)[0].cpu()
    return message.result()


def test_a_kernel_that_waits_in_a_barrier_is_logged(device):
    with jobs.Job(jobs.Shape(device, "forked", "1x2")) as job:
        assert re.search(r"rank 0 has .*barrier.* for rank 1 ", job.run(wait_in_a_barrier)[0])


def test_set_up_names_the_rank_that_has_not_come(logged):
    store = dist.HashStore()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(handshake, store, 0, 2, None, 60)
        assert logged("set-up", 1) == ["rank 1"]
        handshake(store, 1, 2, None, 60)


def test_state_dict_names_the_rank_that_has_no_rows_to_give_yet(logged):
    def run(communicator):
        table = heterps.Embedding(4, name="t", group=communicator)
        table(torch.arange(100))
        state = table.state_dict()
        communicator.barrier()
        named = logged(r"state_dict\(\)", 1) if communicator.rank else None
        table.load_state_dict(state)
        table.state_dict()
        communicator.barrier()
        return named

    assert on_local_ranks(2, CPU, run, 60)[1] == ["rank 1 (running, but not in this call)"]


def test_a_rank_that_lingers_for_a_peer_that_works_on_logs_nothing(monkeypatch, caplog):
    def run(communicator):
        table = heterps.Embedding(4, name="t", group=communicator)
        monkeypatch.setattr(waits, "NOTICE_SECONDS", 0.2)
        time.sleep(communicator.rank)
        communicator.close()
        return table

    on_local_ranks(2, CPU, run, 60)
    assert "close()" not in caplog.text


def test_a_stream_and_a_replay_that_stay_in_a_collective_are_logged(logged):
    stream = types.SimpleNamespace(
        record_event=lambda: types.SimpleNamespace(query=bool), device=CPU
    )
    watchdogs = [Watchdog(rank, 60, CPU) for rank in range(2)]
    what = "rank 5 did not finish all_to_all()"
    watchdogs[0].watch_stream(stream, bool, what, [5])
    watchdogs[1].watch_replays(Heartbeat([1, 1], what, [5]))
    for watchdog in watchdogs:
        watchdog.trace = repr
        watchdog.start_thread()
    assert logged(r"all_to_all\(\)", 2) == ["[5]"] * 2


def test_a_rank_that_is_in_no_call_logs_a_loss(caplog):
    ranks, deadline = (
        on_local_ranks(2, CPU, lambda communicator: communicator, 60),
        time.time() + 60,
    )
    ranks[1].abort()
    while "(abort() was called on rank 1), so rank 0 gives up" not in caplog.text:
        assert time.time() < deadline
        time.sleep(0.02)


def test_a_wait_is_logged_at_30_seconds_and_then_ever_more_rarely(monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    wait = waits.Wait("step()", tuple)
    assert [clock[0] for clock[0] in range(600) if wait.take_notice()] == [30, 120, 480]


def test_the_message_shows_in_a_program_that_has_not_set_up_logging():
    code = "from heterps.comm.job.waits import Wait\nWait('step()', tuple).log(0, 'rank 1', 600)"
    assert (
        "rank 0 has waited 0 s in step() for rank 1. The timeout is 600 s"
        in jobs.python("-c", code).stderr
    )
