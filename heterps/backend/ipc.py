"""GPU memory that other processes on the node can map, through CUDA IPC."""

import ctypes
import secrets
import weakref

import torch
from cuda.bindings import driver
from torch import Tensor

from heterps.backend.device_memory import (
    checked,
    current,
    reclaiming,
    release_with,
)
from heterps.backend.operands import ceil_div
from heterps.backend.views import view_bytes
from heterps.errors import BackendError

# The driver packs smaller allocations into one page, and would export the whole page.
_PAGE = 2**21
_HANDLE_BYTES = 64

# Process numbers repeat between containers.
_PROCESS = secrets.token_hex(8)


class _Block:
    def __init__(self, device: torch.device, address: int, size: int) -> None:
        self._device, self.address, self.size, self.handle = device, address, size, ""

    def view(self) -> Tensor:
        return view_bytes(self, self._device, self.address, self.size)


# A rank of this process holds its peer's block itself, which then lasts while either needs it.
_exported: "weakref.WeakValueDictionary[str, _Block]" = weakref.WeakValueDictionary()


def share(device: torch.device, size: int) -> _Block:
    """Not from torch's allocator, whose expandable segments have no IPC handles."""
    size = ceil_div(size, _PAGE) * _PAGE
    with current(device):
        address = int(reclaiming(lambda: checked(driver.cuMemAlloc(size))))
        block = _Block(device, address, size)
        release_with(block, device, lambda: driver.cuMemFree(address))
        handle = checked(driver.cuIpcGetMemHandle(address))
    exported = ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()
    block.handle = f"{_PROCESS}:{device.index}:{size}:{exported}"
    _exported[block.handle] = block
    block.view().zero_()
    return block


def attach(device: torch.device, handle: str) -> _Block:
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
    block = _Block(device, mapped, int(size))
    release_with(block, device, lambda: driver.cuIpcCloseMemHandle(mapped))
    return block
