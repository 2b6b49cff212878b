"""What is asked of NCCL and gloo, and what is kept from them."""

import os
import threading
import types

import pytest
import torch
import torch.distributed as dist

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.job import process_groups
from heterps.comm.job.watchdog import Watchdog

CPU = torch.device("cpu")


def test_a_dtype_that_the_libraries_lack_is_refused_and_the_job_goes_on():
    def body(communicator):
        ring, peer = communicator, 1 - communicator.rank
        calls = [ring.all_reduce, ring.broadcast, ring.all_gather, ring.all_to_all]
        calls += [lambda tensor: ring.send(tensor, peer), lambda tensor: ring.receive(tensor, peer)]
        for call in calls:
            for dtype in (torch.uint64, torch.int16, torch.complex64):
                with pytest.raises(TypeError, match=f"tensor has dtype {dtype}; .* int64"):
                    call(torch.ones(2, dtype=dtype))
        return ring.all_gather(torch.tensor(peer, dtype=torch.uint64).view(torch.int64)).tolist()

    assert on_local_ranks(2, CPU, body, 60) == [[1, 0]] * 2


def test_an_all_to_all_may_carry_nothing_from_some_ranks_or_from_all():
    def body(ring):
        rows = torch.ones(3 * (ring.rank == 0), 2)
        some = ring.all_to_all(rows, [0, len(rows)], [3 * ring.rank, 0])
        return some.shape, ring.all_to_all(rows[:0]).shape

    assert on_local_ranks(2, CPU, body, 60) == [((0, 2), (0, 2)), ((3, 2), (0, 2))]


@pytest.fixture
def made_with(monkeypatch):
    """Splits rank 0 of two as NCCL's ranks are. Gives the environment of each new group."""
    seen = []

    def new_group(*_, **__):
        seen.append({name: value for name, value in os.environ.items() if "NCCL" in name})
        return types.SimpleNamespace(abort=None)

    def split(parts):
        factory = process_groups.ProcessGroupFactory(
            dist.ProcessGroup(0, 2), dist.HashStore(), Watchdog(0, 60, CPU)
        )
        factory.backends = {"cuda": "nccl"}
        factory.split(parts)
        return seen

    for name in [name for name in os.environ if "NCCL" in name]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(dist, "new_group", new_group)
    monkeypatch.setattr(dist, "ProcessGroupGloo", lambda *_: None)
    return split


@pytest.mark.parametrize(
    "names", [[], ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT", "NCCL_DESYNC_DEBUG"]]
)
def test_no_setting_lets_torch_end_the_process_or_hold_the_host(made_with, monkeypatch, names):
    for name in names:
        monkeypatch.setenv(name, "1")
    before = dict(os.environ)
    assert made_with([[0, 1]]) == [dict.fromkeys(["TORCH_NCCL_ASYNC_ERROR_HANDLING", *names], "0")]
    assert dict(os.environ) == before


def test_no_group_is_made_where_every_rank_is_alone(made_with):
    assert made_with([[0], [1]]) == []


def test_a_backend_that_cannot_tell_of_errors_has_none():
    def unsupported():
        raise RuntimeError("Backend vendor does not support getError")

    def failed(**methods):
        backend = types.SimpleNamespace(**methods)
        return process_groups.has_failed(types.SimpleNamespace(_get_backend=lambda _: backend), CPU)

    assert failed(get_error=lambda: types.SimpleNamespace(name="COMM_ERROR"))
    assert not failed(get_error=lambda: types.SimpleNamespace(name="SUCCESS"))
    assert not failed(get_error=unsupported)
    assert not failed()


def test_a_watchdog_that_cannot_ask_the_device_aborts_the_groups():
    def query():
        raise RuntimeError("CUDA error: unspecified launch failure")

    watchdog, aborted = Watchdog(0, 0.01, CPU), threading.Event()
    watchdog.on_failure.append(aborted.set)
    event = types.SimpleNamespace(query=query)
    watchdog._start_thread()
    watchdog.watch_stream(types.SimpleNamespace(record_event=lambda: event, device=CPU), bool, "")
    assert aborted.wait(60)
    with pytest.raises(heterps.PeerError, match=r"lost track of its calls \(CUDA error"):
        watchdog.check()
