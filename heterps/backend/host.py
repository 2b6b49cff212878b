"""The CPU's runtime. Its work is done when a call returns."""

import contextlib
import mmap

import torch
from torch import Tensor

from heterps.backend.runtime import Mirror, Runtime


class HostRegion:
    """Anonymous pages, which the kernel moves to a larger range without copying."""

    def __init__(self) -> None:
        self._pages = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = self.size = 0

    def resize(self, size: int) -> None:
        try:
            self._pages.resize(max(size, mmap.PAGESIZE))
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot map {size:,} bytes of host memory") from error
        with contextlib.suppress(OSError):  # Huge pages speed up random reads, where allowed.
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        self.size = size
        self.address = torch.frombuffer(self._pages, dtype=torch.uint8).data_ptr()

    def view(self) -> Tensor:
        return torch.frombuffer(self._pages, dtype=torch.uint8)[: self.size]


class _Done:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return


class HostRuntime(Runtime):
    device = torch.device("cpu")
    spare_bytes = 0

    def region(self) -> HostRegion:
        return HostRegion()

    def mirror(self, words: int) -> Mirror:
        return Mirror(torch.zeros(words, dtype=torch.int64, device="cpu"))

    def event(self) -> _Done:
        return _Done()

    def synchronize(self) -> None:
        return

    def capturing(self) -> bool:
        return False
