"""A GPU's memory that torch does not allocate: regions that grow in place, and blocks that other
processes on the node can map.
"""

import contextlib
import ctypes
import functools
import os
import secrets
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from cuda.bindings import driver
from torch import Tensor

from heterps.backend.operands import ceil_div
from heterps.backend.runtime import headroom, this_thread, view_bytes
from heterps.errors import BackendError

T = TypeVar("T")

# Addresses reserved for each byte mapped, so that the pages seldom move to a larger range.
_RESERVE_FACTOR = 8

# Only whole blocks are given back, so those of a region that shrinks are at most this share of it.
_BLOCK_SHARE = 128

NOTHING_TO_PIN = "the host has no more memory to pin; lower host_bytes"

_KINDS = driver.CUmemLocationType

_Block = tuple[Any, int, int]  # Handle, offset and size.

_deferred: list[tuple[torch.device, Callable[[], object]]] = []


def driver_error(result: Any) -> Exception:
    if result == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return MemoryError("the GPU is out of memory")
    return BackendError(f"the CUDA driver reported {result.name}")


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call."""
    if result[0]:
        raise driver_error(result[0])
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
        if not this_thread.may_synchronize:  # The garbage collector runs on any thread.
            return
        # A wait would spoil a capture, so the next release takes care of this one.
        while _deferred and not torch.cuda.is_current_stream_capturing():
            owners_device, free = _deferred.pop()
            with torch.cuda.device(owners_device):
                torch.cuda.synchronize()
                free()

    weakref.finalize(owner, finalize).atexit = False


def reclaiming(allocate: Callable[[], T]) -> T:
    """Tries once more if memory is short, since torch may be holding some that it does not use."""
    try:
        return allocate()
    except MemoryError:
        torch.cuda.empty_cache()
        return allocate()


def _nodes(index: int) -> list[int]:
    """The host's NUMA nodes, with the GPU's own first."""
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID
    own = max(
        checked(driver.cuDeviceGetAttribute(attribute, checked(driver.cuDeviceGet(index)))), 0
    )
    others = {int(path.name[4:]) for path in Path("/sys/devices/system/node").glob("node[0-9]*")}
    return [own, *sorted(others - {own})]


def _located(description: Any, kind: Any, number: int) -> Any:
    description.location.type, description.location.id = kind, number
    return description


class _Mapping:
    """A range of addresses, and the blocks of memory behind its start."""

    def __init__(self, index: int, on_host: bool, shrinks: bool) -> None:
        users = homes = [(_KINDS.CU_MEM_LOCATION_TYPE_DEVICE, index)]
        if on_host:
            homes = [(_KINDS.CU_MEM_LOCATION_TYPE_HOST_NUMA, node) for node in _nodes(index)]
            users = [*users, homes[0]]
        self._homes = [_located(driver.CUmemAllocationProp(), *home) for home in homes]
        self._access = [_located(driver.CUmemAccessDesc(), *user) for user in users]
        for home in self._homes:
            home.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        for access in self._access:
            access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page = int(checked(driver.cuMemGetAllocationGranularity(self._homes[0], least)))
        self._on_host, self._share = on_host, _BLOCK_SHARE if shrinks else 1
        self._blocks: list[_Block] = []
        self.address = self._reserved = self._mapped = 0

    def grow(self, size: int) -> None:
        before, pages = self._mapped, ceil_div(size, self._page)
        end, block = pages * self._page, ceil_div(pages, self._share) * self._page
        try:
            while self._mapped < end:
                self._add(min(block, end - self._mapped), end)
        except BaseException:
            self.shrink(before)
            raise

    def _create(self, size: int) -> Any:
        if not self._on_host:
            return checked(driver.cuMemCreate(size, self._homes[0], 0))
        with contextlib.suppress(MemoryError):
            return checked(driver.cuMemCreate(size, self._homes[0], 0))
        for home in self._homes[1:]:  # The system also lists nodes that this process cannot use.
            with contextlib.suppress(MemoryError, BackendError):
                return checked(driver.cuMemCreate(size, home, 0))
        raise MemoryError(NOTHING_TO_PIN)

    def _add(self, extra: int, end: int) -> None:
        handle = self._create(extra)
        try:
            if end > self._reserved:
                self._move(_RESERVE_FACTOR * end)
            self._map(self.address, [(handle, self._mapped, extra)])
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

    def _map(self, base: int, blocks: list[_Block]) -> None:
        """All or none, since the driver refuses to map an address twice."""
        with contextlib.ExitStack() as undo:
            for handle, offset, size in blocks:
                checked(driver.cuMemMap(base + offset, size, 0, handle, 0))
                undo.callback(driver.cuMemUnmap, base + offset, size)
                checked(driver.cuMemSetAccess(base + offset, size, self._access, len(self._access)))
            undo.pop_all()

    def _move(self, reserved: int) -> None:
        base = int(checked(driver.cuMemAddressReserve(reserved, self._page, 0, 0)))
        try:
            self._map(base, self._blocks)
        except BaseException:
            driver.cuMemAddressFree(base, reserved)
            raise
        for _, offset, size in self._blocks:
            checked(driver.cuMemUnmap(self.address + offset, size))
        if self._reserved:
            checked(driver.cuMemAddressFree(self.address, self._reserved))
        self.address, self._reserved = base, reserved


def numa_refusal(index: int) -> str | None:
    """Why the driver takes no host memory from a NUMA node, as in Docker without SYS_NICE."""
    try:
        return _lasting_refusal(index)
    except MemoryError as error:  # A shortage may pass, so the next call tries again.
        return str(error)


@functools.cache
def _lasting_refusal(index: int) -> str | None:
    try:
        with current(torch.device("cuda", index)):
            mapping = _Mapping(index, on_host=True, shrinks=False)
            try:
                mapping.grow(1)
            finally:
                mapping.release()
    except BackendError as error:
        return str(error)
    return None


class DeviceRegion:
    def __init__(self, device: torch.device, on_host: bool, shrinks: bool) -> None:
        self._device, self._on_host = device, on_host
        self._mapping = _Mapping(device.index, on_host, shrinks)
        self.size = 0
        release_with(self, device, self._mapping.release)

    @property
    def address(self) -> int:
        return self._mapping.address

    def resize(self, size: int) -> None:
        with torch.cuda.device(self._device):
            self._mapping.shrink(size)
            reclaiming(lambda: self._grow(size))
        self.size = size

    def _grow(self, size: int) -> None:
        takes_gpu_memory = size > self.size and not self._on_host
        if takes_gpu_memory and size - self.size + headroom(size) > torch.cuda.mem_get_info()[0]:
            raise MemoryError("the GPU is out of memory")
        self._mapping.grow(size)

    def view(self) -> Tensor:
        return view_bytes(self, self._device, self.address, self.size)

    def host_view(self) -> Tensor:
        return view_bytes(self, torch.device("cpu"), self.address, self.size)

    def discard(self, start: int, end: int) -> None:
        return


# The driver packs smaller allocations into one page, and would export the whole page.
_PAGE = 2**21
_HANDLE_BYTES = 64

# Process numbers repeat between containers.
_PROCESS = secrets.token_hex(8)


class _SharedBlock:
    def __init__(self, device: torch.device, address: int, size: int) -> None:
        self._device, self.address, self.size, self.handle = device, address, size, ""

    def view(self) -> Tensor:
        return view_bytes(self, self._device, self.address, self.size)


# A rank of this process holds its peer's block itself, which then lasts while either needs it.
_exported: "weakref.WeakValueDictionary[str, _SharedBlock]" = weakref.WeakValueDictionary()


def share(device: torch.device, size: int) -> _SharedBlock:
    """Not from torch's allocator, whose expandable segments have no IPC handles."""
    size = ceil_div(size, _PAGE) * _PAGE
    with current(device):
        address = int(reclaiming(lambda: checked(driver.cuMemAlloc(size))))
        block = _SharedBlock(device, address, size)
        release_with(block, device, lambda: driver.cuMemFree(address))
        handle = checked(driver.cuIpcGetMemHandle(address))
    exported = ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()
    block.handle = f"{_PROCESS}:{device.index}:{size}:{exported}"
    _exported[block.handle] = block
    block.view().zero_()
    return block


def attach(device: torch.device, handle: str) -> _SharedBlock:
    process, index, size, exported = handle.split(":")
    if process == _PROCESS:  # CUDA does not let a process open its own handle.
        if int(index) != device.index:
            raise BackendError("one process holds ranks on two GPUs")
        return _exported[handle]
    opened = driver.CUipcMemHandle()
    ctypes.memmove(opened.getPtr(), bytes.fromhex(exported), _HANDLE_BYTES)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    with current(device):
        mapped = int(checked(driver.cuIpcOpenMemHandle(opened, flags)))
    block = _SharedBlock(device, mapped, int(size))
    release_with(block, device, lambda: driver.cuIpcCloseMemHandle(mapped))
    return block
