"""Growing a GPU's memory, against a driver that keeps the rules of the virtual memory calls."""

import itertools

import pytest

driver = pytest.importorskip("cuda.bindings.driver")

from heterps.backend import device_memory  # noqa: E402

PAGE = 2**21
DONE = (driver.CUresult.CUDA_SUCCESS,)
SHORT = (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
INVALID = (driver.CUresult.CUDA_ERROR_INVALID_VALUE,)


class Driver:
    """Of the calls that take memory, the one of the number `failing` finds none."""

    def __init__(self):
        self.handles, self.ranges, self.mapped = set(), {}, {}
        self.calls, self.failing, self.refusals = 0, None, {}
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

    def handles_from(self, base):
        return {address - base: handle for address, (_, handle) in self.mapped.items()}


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(device_memory, "driver", Driver())
    return device_memory.driver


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
