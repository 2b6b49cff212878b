"""What a rank leaves behind as it closes, and what it must not wait for."""

import gc
import threading
import time
import weakref

import pytest
import torch
from jobs import DEATH_SECONDS, on_ranks

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.job.communicator import job_of
from heterps.comm.job.deadlines import within

CPU, KEYS = torch.device("cpu"), torch.arange(50)
TABLES = [heterps.TableConfig("t", 256)]


def own_blocks(comm):
    return [weakref.ref(window.own) for window in comm._engine.router._storage._windows.values()]


@on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_peer_memory_is_freed_only_once_every_rank_has_unmapped_it(job):
    comm = heterps.HeterComm(TABLES, device=job.device)
    comm.pull_sparse("t", KEYS)
    outgrown = own_blocks(comm)[-1]
    comm.pull_sparse("t", torch.arange(5000))
    gc.collect()
    assert outgrown() is None
    blocks = own_blocks(comm)
    for closing in range(2):
        if job.rank == closing:
            comm.close()
        assert None not in [block() for block in blocks]
        heterps.HeterComm(TABLES, device=job.device)
    assert [block() for block in blocks] == [None] * 3


@pytest.mark.parametrize("nodes", [[[0, 1, 2]], [[0, 1], [2]]], ids=["one node", "two nodes"])
def test_ranks_with_five_batches_raise_at_once_when_one_with_three_has_closed(nodes, one_thread):
    def train(communicator):
        table = heterps.Embedding(4, name="t", group=communicator)
        optimizer, started = heterps.Optimizer(table), time.monotonic()
        for _ in range(3):
            table(KEYS).sum().backward()
            optimizer.step()
        if communicator.rank == 1:
            return communicator.close()
        with pytest.raises(heterps.PeerError, match=r"rank 1 .* called close\(\), during forward"):
            table(KEYS)
        assert time.monotonic() - started < communicator.timeout

    on_local_ranks(3, CPU, train, 60, heterps.Topology(nodes))


def test_close_does_not_wait_for_ever_for_a_backend_that_waits_for_the_others():
    others_closed = threading.Event()
    first, _ = on_local_ranks(2, CPU, lambda communicator: communicator, 60)
    job_of(first).releases.append(lambda: others_closed.wait(60))
    job_of(first).watchdog.seconds = 0.01
    with pytest.warns(RuntimeWarning, match=r"rank 1 did not call close\(\) within the timeout"):
        first.close()
    others_closed.set()


def test_close_stops_waiting_for_the_others_when_one_is_lost():
    released = threading.Event()
    first, second = on_local_ranks(2, CPU, lambda communicator: communicator, 3600)
    job_of(first).releases.append(lambda: (second.abort(), time.sleep(60), released.set()))
    first.close()
    assert not released.is_set()


def test_close_does_not_wait_for_a_lost_ranks_part_of_a_call_that_was_only_begun():
    first, second = on_local_ranks(2, CPU, lambda communicator: communicator, 60)
    first.inner.begin_all_to_all(torch.ones(2), torch.empty(2))
    second.abort()
    started = time.monotonic()
    first.close()
    assert time.monotonic() - started < DEATH_SECONDS


def test_a_handler_at_exit_can_work_where_python_starts_no_more_threads(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    communicator, aborted = heterps.Communicator(device="cpu"), threading.Event()
    job_of(communicator).watchdog.on_failure.append(aborted.set)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with job_of(communicator).watchdog.blocking("a first call"):
        assert within(60, lambda: "connected") == "connected"
    communicator.abort()
    assert aborted.is_set()


def test_closed_tables_refuse_settings(device):
    comm = heterps.HeterComm(TABLES, device=device)
    comm.close()
    for call in (lambda: comm.set_lr("t", 1), lambda: comm.freeze("t"), lambda: comm.set_mode(1)):
        with pytest.raises(heterps.StateError, match="closed"):
            call()
