import gc
import os
import sys
import types

# Before torch loads OpenMP: beside other workers, a thread that spins holds up those that work.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import emulator
import jobs
import object_store
import pytest
import torch

from heterps.backend.jit import require_cuda
from heterps.table.arena import Arena

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-cuda", action="store_true", help="run the CUDA kernels on the device 'cpu'"
    )


@pytest.fixture(autouse=True)
def _same_start(request, monkeypatch):
    torch.manual_seed(0)
    if request.config.getoption("--emulate-cuda"):
        emulator.install(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NO_GPU)])
def gpu(request):
    return request.param


@pytest.fixture(scope="session")
def job_cache(request):
    cache = jobs.Cache(emulate=request.config.getoption("--emulate-cuda"))
    yield cache
    cache.stop()


@pytest.fixture
def job(request, job_cache):
    """Real processes, as `jobs.on_ranks` has chosen them."""
    return job_cache.get(request.param)


@pytest.fixture(scope="session")
def store_server(tmp_path_factory):
    with object_store.running(tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture
def bucket(store_server, monkeypatch):
    """An empty folder in a bucket on loopback: see `object_store.Bucket`."""
    return object_store.Bucket(store_server, monkeypatch)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A job takes seconds to start, so its tests run one after another, and on one worker."""

    def job_of(item):
        shape = getattr(item, "callspec", None) and item.callspec.params.get("job")
        return shape.processes if shape else ""

    items.sort(key=job_of)
    for item in filter(job_of, items):
        item.add_marker(pytest.mark.xdist_group(job_of(item)))


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through all of torch, and every test.


@pytest.fixture
def permute_rows(monkeypatch):
    """A function that makes arenas hand out their new rows in a random order from then on."""
    grow, generator = Arena.grow, torch.Generator().manual_seed(1)

    def grow_shuffled(arena, capacity):
        start = arena.capacity
        grow(arena, capacity)
        order = torch.randperm(capacity - start, generator=generator, device="cpu")
        arena.free_rows[start:] = start + order

    return lambda: monkeypatch.setattr(Arena, "grow", grow_shuffled)


@pytest.fixture(params=["in order", pytest.param("permuted", marks=pytest.mark.slow)])
def row_order(request, permute_rows):
    if request.param == "permuted":
        permute_rows()


@pytest.fixture
def threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def one_thread(threads):
    """For many small steps: beside another worker, torch's threads spend their time waiting."""
    threads(1)


@pytest.fixture
def gpu_without_cupy(monkeypatch):
    card = types.SimpleNamespace(name="A card", major=9, minor=0, total_memory=2**34)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setitem(sys.modules, "cupy", None)
    require_cuda.cache_clear()


@pytest.fixture
def process_group():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()
