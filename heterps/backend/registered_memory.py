"""Host memory for a GPU whose driver refuses to allocate on a NUMA node."""

import contextlib

import torch
from cuda.bindings import driver
from torch import Tensor

from heterps.backend.device_memory import NOTHING_TO_PIN, checked, current, release_with
from heterps.backend.host import HostRegion
from heterps.backend.runtime import view_bytes

_MADV_WIPEONFORK = 18


class _PinnedPages(HostRegion):
    def __init__(self) -> None:
        super().__init__()
        self.device_address = 0
        # A fork would copy pinned pages, or leave the GPU with other pages than the host's.
        with contextlib.suppress(OSError):
            self._pages.madvise(_MADV_WIPEONFORK)

    def pin(self) -> None:
        if self.size:
            flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
            checked(driver.cuMemHostRegister(self.address, self.size, flags))
            self.device_address = int(checked(driver.cuMemHostGetDevicePointer(self.address, 0)))

    def unpin(self) -> None:
        if self.device_address:
            checked(driver.cuMemHostUnregister(self.address))
            self.device_address = 0


class RegisteredRegion:
    """Ordinary pages that the driver pins.

    A copy may not span two registrations, so each resize pins all the pages anew. None is copied.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._pages = device, _PinnedPages()
        release_with(self, device, self._pages.unpin)

    @property
    def size(self) -> int:
        return self._pages.size

    @property
    def address(self) -> int:
        return self._pages.device_address

    def resize(self, size: int) -> None:
        pages, before = self._pages, self.size
        if size == before:
            return
        with current(self._device):
            pages.unpin()
            try:
                pages.resize(size)
                pages.pin()
            except BaseException as error:
                pages.unpin()
                pages.resize(min(before, pages.size))
                pages.pin()
                if isinstance(error, MemoryError):
                    raise MemoryError(NOTHING_TO_PIN) from error
                raise

    def view(self) -> Tensor:
        return view_bytes(self, self._device, self.address, self.size)

    def host_view(self) -> Tensor:
        return view_bytes(self, torch.device("cpu"), self._pages.address, self.size)

    def discard(self, start: int, end: int) -> None:
        return
