"""What is asked of NCCL and gloo, and what is kept from them."""

import functools
import os
import sys
import threading
import types
from unittest import mock

import jobs
import pytest
import torch
import torch.distributed as dist

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.job import launch, nccl, process_groups
from heterps.comm.job.ring import BoundRing
from heterps.comm.job.watchdog import Watchdog

CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)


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


def test_an_all_to_all_may_overwrite_its_own_input():
    def run(ring):
        memory = (torch.arange(3) + 10 * ring.rank).repeat_interleave(2**16)
        # Each rank's own share lands on one that is yet to leave, or the peer's does.
        shares = ring.all_to_all(memory[: 2**17], out=memory[2**16 :])
        return shares.unique_consecutive().tolist()

    assert on_local_ranks(2, torch.device("cpu"), run) == [[0, 10], [1, 11]]


def test_an_all_to_all_may_carry_nothing_from_some_ranks_or_from_all():
    def body(ring):
        rows = torch.ones(3 * (ring.rank == 0), 2)
        some = ring.all_to_all(rows, [0, len(rows)], [3 * ring.rank, 0])
        return some.shape, ring.all_to_all(rows[:0]).shape

    assert on_local_ranks(2, CPU, body, 60) == [((0, 2), (0, 2)), ((3, 2), (0, 2))]


class Nccl:
    """Stands in for torch's NCCL, from version 2.15 if `new`, and records the groups asked for."""

    def __init__(self, monkeypatch, new):
        self.made = []
        options = type("Options", (), {"lazy_init": False} if new else {})
        monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
        monkeypatch.setattr(dist, "get_backend_config", lambda _: "cpu:gloo,cuda:nccl")
        monkeypatch.setattr(dist, "new_group", self._new_group)
        old = types.SimpleNamespace(Options=options)
        monkeypatch.setattr(dist, "ProcessGroupNCCL", old, raising=False)
        for name in [name for name in os.environ if "NCCL" in name]:
            monkeypatch.delenv(name)

    def _new_group(self, ranks, timeout, backend, pg_options, device_id):
        device = device_id or dist.group.WORLD.bound_device_id
        connects = not getattr(pg_options, "lazy_init", device is None)
        settings = {name: value for name, value in os.environ.items() if "NCCL" in name}
        self.made.append(types.SimpleNamespace(device=device, connects=connects, settings=settings))
        return types.SimpleNamespace(abort=None)


@pytest.fixture
def split(monkeypatch):
    """Splits rank 0 of two, whose GPU is the second."""

    def split(parts):
        watchdog = Watchdog(0, 60, GPU)
        process_groups.ProcessGroupFactory(dist.group.WORLD, dist.HashStore(), watchdog).split(
            parts
        )

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda _: [0, 1])
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "ProcessGroupGloo", lambda *_: None)
    yield split
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "names", [[], ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT", "NCCL_DESYNC_DEBUG"]]
)
def test_no_setting_lets_torch_end_the_process_or_hold_the_host(split, monkeypatch, names):
    library = Nccl(monkeypatch, new=False)
    for name in names:
        monkeypatch.setenv(name, "1")
    before = dict(os.environ)
    split([[0, 1]])
    off = dict.fromkeys(["TORCH_NCCL_ASYNC_ERROR_HANDLING", *names], "0")
    assert [group.settings for group in library.made] == [off]
    assert dict(os.environ) == before


def test_no_group_is_made_where_every_rank_is_alone(split, monkeypatch):
    library = Nccl(monkeypatch, new=False)
    split([[0], [1]])
    assert library.made == []


@pytest.mark.parametrize("new", [False, True])
def test_a_group_waits_for_its_first_call_whatever_gpu_the_programs_has(split, monkeypatch, new):
    library = Nccl(monkeypatch, new)
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    split([[0, 1]])
    assert [(made.connects, made.device) for made in library.made] == [
        (False, GPU if new else None)
    ]
    assert dist.group.WORLD.bound_device_id == torch.device("cuda", 0)


@pytest.fixture
def two_gpus(monkeypatch):
    """Gives the list of those that were made current."""
    chosen = []
    monkeypatch.setattr(launch, "resolve_device", lambda given: torch.device(given or "cuda:0"))
    monkeypatch.setattr(launch, "gpu_id", str)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    return chosen


@pytest.mark.parametrize(
    ("new", "device", "given"), [(True, None, GPU), (True, "cuda:0", "cuda:0"), (False, None, None)]
)
def test_init_names_its_gpu_to_a_torch_that_would_guess(two_gpus, monkeypatch, new, device, given):
    def init_process_group(backend, *_, device_id=None, pg_options=None, **__):
        raise LookupError(backend, str(device_id), pg_options)

    Nccl(monkeypatch, new)
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    monkeypatch.setattr(launch, "handshake", lambda *_: ([["a", None], ["b", None]], None))
    monkeypatch.setattr(launch, "_open_store", lambda *_: dist.HashStore())
    for name, value in (jobs.slurm_task(0, 2, 20_000) | {"SLURM_LOCALID": "1"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LookupError) as raised:
        heterps.init(device=device)
    assert raised.value.args == ("cpu:gloo,cuda:nccl", str(given), None)


def test_init_takes_the_gpu_of_the_programs_own_group(two_gpus, split, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(launch, "Communicator", lambda *_, **__: sys.exit())
    dist.group.WORLD.bound_device_id = GPU
    with pytest.raises(SystemExit):
        heterps.init()
    assert two_gpus == [GPU]


# With no GPU, a group that connected would raise, and one that is freed ends the process.
MAKE_EVERY_GROUP = """
import datetime, os, torch, torch.distributed as dist
from heterps.comm.job import nccl, process_groups
gpu, timeout = torch.device("cuda", 1), datetime.timedelta(seconds=7)
torch.accelerator.device_count = lambda: 2
own = {"device_id": gpu, "pg_options": nccl.lazy_options(timeout), "timeout": timeout}
dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1, **own)
groups = [dist.group.WORLD, nccl.registered_group([0], gpu, timeout)]
groups.append(nccl.private_group(dist.HashStore(), "pair", [3, 5], 5, gpu, timeout))
for group in groups:
    backend = group._get_backend(gpu)
    assert type(backend) is dist.ProcessGroupNCCL2 and not backend.supports_splitting
    assert backend.get_error().name == "SUCCESS" and process_groups.coalesces(group, gpu)
    print(group.bound_device_id, process_groups.group_timeout(group), flush=True)
os._exit(0)
"""


@pytest.mark.skipif(not nccl.needs_device(), reason="needs a CUDA build of torch 2.15 or later")
def test_the_new_nccl_backend_takes_our_options_and_does_not_connect():
    done = jobs.python("-c", MAKE_EVERY_GROUP)
    assert done.stdout.splitlines() == ["cuda:1 7.0"] * 3, done.stderr


class OnGpu(torch.Tensor):
    device, is_cuda = GPU, True


@pytest.fixture
def nccl_ring(monkeypatch):
    """That of rank 4 among the ranks 1, 4 and 6, and the calls that reach each group."""
    calls = []

    def group(members):
        def method(name):
            return lambda _, *rest: calls.append((members, name, *rest[:-1])) or mock.Mock()

        return types.SimpleNamespace(
            **{name: method(name) for name in ("allreduce", "send", "recv")}
        )

    watchdog = Watchdog(4, 60, CPU)
    monkeypatch.setattr(watchdog, "watch_stream", lambda *_: None)
    for name in ("set_device", "current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    groups = process_groups.ProcessGroups((1, 4, 6), None, {"cuda": group((1, 4, 6))}, group)
    yield BoundRing(groups, watchdog), calls
    watchdog.close()


def test_a_message_between_two_ranks_needs_no_group_with_a_third(nccl_ring):
    (ring, calls), tensor = nccl_ring, torch.ones(1).as_subclass(OnGpu)
    ring.send(tensor, 2)
    ring.receive(tensor, 0)
    assert calls == [((4, 6), "send", 1), ((1, 4), "recv", 0)]


def test_a_capture_is_refused_a_call_that_would_connect(nccl_ring, monkeypatch):
    (ring, calls), tensor = nccl_ring, torch.ones(1).as_subclass(OnGpu)
    for call in (ring.all_reduce, functools.partial(ring.send, peer=0)):
        calls.clear()
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(heterps.StateError, match="once before the capture"):
            call(tensor)
        for capturing in (bool, lambda: True):
            monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", capturing)
            call(tensor)
        assert len(calls) == 2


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
    watchdog.start_thread()
    watchdog.watch_stream(types.SimpleNamespace(record_event=lambda: event, device=CPU), bool, "")
    assert aborted.wait(60)
    with pytest.raises(heterps.PeerError, match=r"lost track of its calls \(CUDA error"):
        watchdog.check()
