"""Ranks with a GPU each, which may see the GPUs in different orders. Most are mocks."""

import contextlib
import itertools
import os
import sys
import types

import pytest
import torch
from jobs import Job, Shape

import heterps
from heterps.comm.job import discovery, launch

# The machine's four GPUs are linked in a line.
LINE = {(0, 1), (1, 2), (2, 3)}

# For each rank: the GPUs that it sees, in its order, and which of them it is given.
VIEWS = {
    "all": lambda rank: ([0, 1, 2, 3], rank),
    "shuffled": lambda rank: ([2, 0, 3, 1], [2, 0, 3, 1][rank]),
    "its own": lambda rank: ([3 - rank], 3 - rank),
}


@pytest.mark.parametrize("view", VIEWS)
def test_links_are_those_of_the_gpus_whatever_their_numbers_in_each_rank(monkeypatch, view):
    nvml = types.SimpleNamespace(
        NVMLError=OSError,
        NVML_P2P_STATUS_OK=True,
        NVML_P2P_CAPS_INDEX_NVLINK=LINE | {(0, 3)},
        NVML_P2P_CAPS_INDEX_WRITE=LINE,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda name: int(name.removeprefix("GPU-")),
        nvmlDeviceGetP2PStatus=lambda a, b, pairs: (min(a, b), max(a, b)) in pairs,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    seen, current, locations = [], [], []
    for name, fake in {
        "is_available": lambda: True,
        "device_count": lambda: len(seen),
        "current_device": lambda: 0,
        "set_device": current.append,
        "get_device_properties": lambda device: types.SimpleNamespace(uuid=seen[device.index]),
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for rank in range(4):
        seen[:] = VIEWS[view](rank)[0]
        assert launch._pick_device(None, rank) == current[rank]
        locations.append(discovery.rank_location(rank, current[rank]))
    reports = [discovery.connectivity(rank, locations, torch.device("cpu")) for rank in range(4)]
    gpus = [VIEWS[view](rank)[1] for rank in range(4)]
    ring = [(a, b) for a, b in itertools.combinations(range(4), 2) if (gpus[a] - gpus[b]) % 2]
    assert discovery.assemble([range(4)], reports) == heterps.Topology([range(4)], links=ring)


def test_a_new_thread_that_uses_a_side_stream_opens_no_context_on_gpu_0(monkeypatch):
    driver = pytest.importorskip("heterps.backend.driver")
    current, opened = [0], set()

    @contextlib.contextmanager
    def on(device, opens_on_leaving):
        """As in torch, leaving a stream sets the earlier device, and leaving a device defers."""
        current.append(device.index)
        opened.add(device.index)
        yield
        current.pop()
        opened.update(current[-1:] * opens_on_leaving)

    monkeypatch.setattr(torch.cuda, "Stream", lambda gpu, **_: types.SimpleNamespace(device=gpu))
    monkeypatch.setattr(torch.cuda, "device", lambda device: on(device, False))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: on(stream.device, True))
    with driver._Stream(torch.device("cuda", 3)).entered([]):
        assert current[-1] == 3
    assert (current, opened) == ([0], {3})


def train_on_a_gpu_of_its_own(job, visible):
    machine = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(machine[at] for at in visible[job.rank])
    with heterps.init(timeout=120) as communicator:
        config = heterps.TableConfig("t", 4, rule=heterps.rules.SGD(1), init=heterps.Constant(0))
        comm, keys = heterps.HeterComm([config]), torch.arange(1000)
        comm.push_sparse("t", keys, torch.ones(1000, 4))
        assert (comm.pull_sparse("t", keys) == -2).all()
        ones = torch.ones(1000, device=communicator.device)
        with heterps.CustomAllreduce() as allreduce:
            assert (allreduce.all_reduce(ones) == 2).all()
        gpus = range(torch.cuda.device_count())
        assert list(filter(torch._C._cuda_hasPrimaryContext, gpus)) == [communicator.device.index]
        return discovery.gpu_id(communicator.device), comm.stats()["exchange"]["fallback"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    "visible", [([0, 1], [0, 1]), ([1, 0], [1, 0]), ([1], [0])], ids=["both", "reversed", "own"]
)
def test_two_gpus_work_in_any_order_or_all_fall_back_together(visible):
    with Job(Shape("cuda", "forked", "1x2"), init=False) as job:
        gpus, fallbacks = zip(*job.run(train_on_a_gpu_of_its_own, visible=visible), strict=True)
    assert gpus[0] != gpus[1]
    assert fallbacks[0] == fallbacks[1]
