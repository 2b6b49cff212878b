"""The CPU's runtime. Its work is done when a call returns."""

import contextlib
import mmap
import os
import secrets
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from heterps.backend.runtime import Mirror, Runtime
from heterps.errors import BackendError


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


class SharedPages:
    """A file in memory that has no name, so that nothing is left behind if the job is killed."""

    def __init__(self, descriptor: int, handle: str) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._pages = mmap.mmap(descriptor, 0)
        self.handle, self.size, self.address = handle, len(self._pages), self.view().data_ptr()

    def view(self) -> Tensor:
        return torch.frombuffer(self._pages, dtype=torch.uint8)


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

    def share(self, size: int) -> SharedPages:
        name = f"heterps-{secrets.token_hex(8)}"
        try:
            if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:  # Else a later write would kill.
                raise OSError("the machine has less")
            descriptor = os.memfd_create(name)
            os.ftruncate(descriptor, size)
            return SharedPages(descriptor, f"{name}:/proc/{os.getpid()}/fd/{descriptor}")
        except OSError as error:
            raise BackendError(f"cannot make {size:,} bytes of shared memory: {error}") from error

    def attach(self, handle: str) -> SharedPages:
        name, path = handle.split(":")
        try:
            if name not in os.readlink(path):  # In another container, the path is another file.
                raise FileNotFoundError(f"{path} belongs to another process")
            return SharedPages(os.open(path, os.O_RDWR), handle)
        except OSError as error:
            raise BackendError(f"cannot map a peer's shared memory: {error}") from error

    def profiled(self, name: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def mirror(self, words: int) -> Mirror:
        return Mirror(torch.zeros(words, dtype=torch.int64, device="cpu"))

    def event(self) -> _Done:
        return _Done()

    def sequence(self) -> Callable[[], None]:
        return lambda: None

    def synchronize(self) -> None:
        return

    def capturing(self) -> bool:
        return False
