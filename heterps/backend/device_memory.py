"""GPU memory that grows in place, by mapping more pages behind a reserved range of addresses."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from cuda.bindings import driver
from torch import Tensor

from heterps.backend.operands import ceil_div
from heterps.errors import BackendError

T = TypeVar("T")

# Addresses reserved for each byte mapped, so that the pages seldom move to a larger range.
_RESERVE_FACTOR = 8

_deferred: list[tuple[torch.device, Callable[[], object]]] = []


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call."""
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if result[0]:
        raise BackendError(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) > 1 else None


@functools.cache
def primary_context(index: int) -> int:
    checked(driver.cuInit(0))
    return int(checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index)))))


@contextlib.contextmanager
def current(device: torch.device) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(primary_context(device.index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def release_with(owner: object, device: torch.device, release: Callable[[], object]) -> None:
    """Calls `release` once `owner` is gone and no kernel can still be using its memory."""
    process = os.getpid()

    def finalize() -> None:
        if os.getpid() != process:  # A forked child must not touch its parent's CUDA context.
            return
        _deferred.append((device, release))
        # A wait would spoil a capture, so the next release takes care of this one.
        while _deferred and not torch.cuda.is_current_stream_capturing():
            its_device, its_release = _deferred.pop()
            with torch.cuda.device(its_device):
                torch.cuda.synchronize()
                its_release()

    weakref.finalize(owner, finalize).atexit = False


def reclaiming(allocate: Callable[[], T]) -> T:
    """Tries once more if memory is short, since torch may be holding some that it does not use."""
    try:
        return allocate()
    except MemoryError:
        torch.cuda.empty_cache()
        return allocate()


def view_bytes(owner: object, device: torch.device, address: int, size: int) -> Tensor:
    """A tensor that keeps the memory's owner alive."""
    layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    holder = SimpleNamespace(owner=owner, __cuda_array_interface__=layout)
    return torch.as_tensor(holder, device=device)


class _Mapping:
    """A range of addresses, and the blocks of memory behind its start."""

    def __init__(self, index: int) -> None:
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page = int(checked(driver.cuMemGetAllocationGranularity(self._properties, least)))
        self._blocks: list[tuple[Any, int, int]] = []  # Handle, offset and size.
        self.address = self._reserved = self._mapped = 0

    def grow(self, size: int) -> None:
        extra = ceil_div(size, self._page) * self._page - self._mapped
        if extra <= 0:
            return
        handle = checked(driver.cuMemCreate(extra, self._properties, 0))
        try:
            if self._mapped + extra > self._reserved:
                self._move(_RESERVE_FACTOR * (self._mapped + extra))
            self._map(self.address, handle, self._mapped, extra)
        except BaseException:
            driver.cuMemRelease(handle)
            raise
        self._blocks.append((handle, self._mapped, extra))
        self._mapped += extra

    def shrink(self, size: int) -> None:
        while self._blocks and self._blocks[-1][1] >= size:
            handle, self._mapped, block = self._blocks.pop()
            checked(driver.cuMemUnmap(self.address + self._mapped, block))
            checked(driver.cuMemRelease(handle))

    def release(self) -> None:
        self.shrink(0)
        if self._reserved:
            checked(driver.cuMemAddressFree(self.address, self._reserved))

    def _map(self, base: int, handle: Any, offset: int, size: int) -> None:
        checked(driver.cuMemMap(base + offset, size, 0, handle, 0))
        checked(driver.cuMemSetAccess(base + offset, size, [self._access], 1))

    def _move(self, reserved: int) -> None:
        base = int(checked(driver.cuMemAddressReserve(reserved, 0, 0, 0)))
        for block in self._blocks:
            self._map(base, *block)
        for _, offset, size in self._blocks:
            checked(driver.cuMemUnmap(self.address + offset, size))
        if self._reserved:
            checked(driver.cuMemAddressFree(self.address, self._reserved))
        self.address, self._reserved = base, reserved


class DeviceRegion:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._mapping = _Mapping(device.index)
        self.size = 0
        release_with(self, device, self._mapping.release)

    @property
    def address(self) -> int:
        return self._mapping.address

    def resize(self, size: int) -> None:
        with torch.cuda.device(self._device):
            self._mapping.shrink(size)
            reclaiming(lambda: self._mapping.grow(size))
        self.size = size

    def view(self) -> Tensor:
        if not self.size:
            return torch.empty(0, dtype=torch.uint8, device=self._device)
        return view_bytes(self, self._device, self.address, self.size)
