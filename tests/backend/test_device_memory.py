"""Growing a GPU's memory, against a driver that keeps the rules of the virtual memory calls."""

import contextlib
import functools
import gc
import itertools

import pytest
import torch

driver = pytest.importorskip("cuda.bindings.driver")

import heterps  # noqa: E402
from heterps.backend import device_memory, registered_memory  # noqa: E402

PAGE = 2**21
DONE = (driver.CUresult.CUDA_SUCCESS,)
SHORT = (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
INVALID = (driver.CUresult.CUDA_ERROR_INVALID_VALUE,)


class Driver:
    """Of the calls that take memory, the one of the number `failing` finds none."""

    def __init__(self):
        self.handles, self.ranges, self.mapped = set(), {}, {}
        self.calls, self.failing, self.refusals = 0, None, {}
        self.registered = {}
        self._numbers = itertools.count(1)

    def __getattr__(self, name):
        assert name.startswith("CU"), f"{name} is no type"
        return getattr(driver, name)

    def _is_short(self):
        self.calls += 1
        return self.calls == self.failing

    def cuMemGetAllocationGranularity(self, *_):
        return *DONE, PAGE

    def cuMemCreate(self, size, home, flags):
        if refusal := SHORT if self._is_short() else self.refusals.get(home.location.id):
            return refusal
        self.handles.add(handle := next(self._numbers))
        return *DONE, handle

    def cuMemRelease(self, handle):
        self.handles.remove(handle)
        return DONE

    def cuMemAddressReserve(self, size, alignment, hint, flags):
        if self._is_short():
            return SHORT
        self.ranges[base := next(self._numbers) * 2**40 + (alignment or 4096)] = size
        return *DONE, base

    def cuMemAddressFree(self, base, size):
        assert self.ranges.pop(base) == size
        return DONE

    def cuMemMap(self, address, size, offset, handle, flags):
        if address in self.mapped or address % PAGE:
            return INVALID
        if self._is_short():
            return SHORT
        self.mapped[address] = size, handle
        return DONE

    def cuMemSetAccess(self, *_):
        return SHORT if self._is_short() else DONE

    def cuMemUnmap(self, address, size):
        assert self.mapped.pop(address)[0] == size
        return DONE

    def cuMemHostRegister(self, address, size, flags):
        if self._is_short():
            return SHORT
        assert size
        assert not self.registered
        self.registered[address] = size
        return DONE

    def cuMemHostGetDevicePointer(self, address, flags):
        assert address in self.registered
        return *DONE, address + 2**50

    def cuMemHostUnregister(self, address):
        del self.registered[address]
        return DONE

    def handles_from(self, base):
        return {address - base: handle for address, (_, handle) in self.mapped.items()}


@pytest.fixture
def fake(monkeypatch):
    fake = Driver()
    for module in (device_memory, registered_memory):
        monkeypatch.setattr(module, "driver", fake)
        monkeypatch.setattr(module, "current", contextlib.nullcontext)
    return fake


@pytest.mark.parametrize(
    ("pages", "failing"), [*((3, n) for n in range(1, 4)), *((100, n) for n in range(1, 9))]
)
def test_a_growth_that_fails_at_any_call_changes_nothing_and_can_be_repeated(fake, pages, failing):
    """A hundred pages need a larger range of addresses."""
    mapping = device_memory._Mapping(0, on_host=False, shrinks=False)
    mapping.grow(PAGE)
    mapping.grow(2 * PAGE)
    before, fake.failing = fake.handles_from(mapping.address), fake.calls + failing
    with pytest.raises(MemoryError):
        mapping.grow(pages * PAGE)
    assert fake.handles_from(mapping.address) == before
    mapping.grow(pages * PAGE)
    assert sum(size for size, _ in fake.mapped.values()) == pages * PAGE
    mapping.release()
    assert not fake.handles | fake.ranges.keys() | fake.mapped.keys()


def test_host_memory_comes_from_any_node_that_has_some(fake, monkeypatch):
    monkeypatch.setattr(device_memory, "_nodes", lambda _: [0, 1, 2])
    mapping = device_memory._Mapping(0, on_host=True, shrinks=False)
    fake.refusals = {0: SHORT, 1: INVALID}
    mapping.grow(PAGE)
    assert len(fake.mapped) == 1
    fake.refusals[2] = SHORT
    with pytest.raises(MemoryError, match="lower host_bytes"):
        mapping.grow(2 * PAGE)


def test_a_refusal_of_the_numa_node_is_found_by_a_trial_that_leaves_nothing(fake, monkeypatch):
    monkeypatch.setattr(device_memory, "_nodes", lambda _: [0])
    trial = functools.cache(device_memory._lasting_refusal.__wrapped__)
    monkeypatch.setattr(device_memory, "_lasting_refusal", trial)
    fake.refusals = {0: SHORT}
    assert "no more memory" in device_memory.numa_refusal(0)
    fake.refusals = {}
    assert device_memory.numa_refusal(0) is None  # The shortage was not remembered.
    fake.refusals = {0: INVALID}
    assert "CUDA_ERROR_INVALID_VALUE" in device_memory.numa_refusal(1)
    assert not fake.handles | fake.ranges.keys() | fake.mapped.keys()


def test_registered_pages_keep_their_bytes_and_stay_pinned_when_a_growth_fails(fake, monkeypatch):
    releases = []
    monkeypatch.setattr(registered_memory, "release_with", lambda *given: releases.append(given[2]))
    region = registered_memory.RegisteredRegion(torch.device("cuda", 0))
    region.resize(100)
    region.host_view().copy_(torch.arange(100))

    def check(size):
        host = region.host_view()
        assert fake.registered == {host.data_ptr(): size}
        assert (region.address, region.size) == (host.data_ptr() + 2**50, size)
        assert host[:100].tolist() == list(range(100))

    fake.failing = fake.calls + 1
    for size in (50 * PAGE, 2**60):  # The driver refuses the first, and the system the second.
        with pytest.raises(MemoryError, match="lower host_bytes"):
            region.resize(size)
        check(100)
    for size in (50 * PAGE, 101):
        region.resize(size)
        check(size)
    releases.pop()()
    assert not fake.registered


def test_a_host_tier_trains_to_the_same_bits_where_the_numa_node_is_refused(gpu, monkeypatch):
    def trained(storage):
        config = heterps.TableConfig("t", 16)
        table = heterps.HashTable(config, device=gpu, storage=storage)
        for keys in 2 * torch.arange(2**16).split(2**10):
            table.push(keys, table.pull(keys))
        return table, table.pull(torch.arange(0, 2**16, 61)).cpu()

    monkeypatch.setattr(device_memory, "numa_refusal", lambda _: "a refusal")
    table, rows = trained(heterps.Storage(2**20, 2**26))  # The index moves to the host too.
    assert torch.equal(rows, trained(None)[1])
    kinds = map(type, gc.get_objects())
    assert sum(kind is registered_memory.RegisteredRegion for kind in kinds) > 3
    table.close()
