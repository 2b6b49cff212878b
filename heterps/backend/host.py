"""The CPU's runtime. Its work is done when a call returns, on as many threads as torch uses."""

import contextlib
import functools
import mmap
import os
import secrets
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heterps.backend import structs
from heterps.backend._cpu import Kernel, Worker
from heterps.backend.operands import ANY_FORMAT, RowFormat
from heterps.backend.runtime import Event, Mirror, Runtime, headroom
from heterps.errors import BackendError

_UNPROFILED = contextlib.nullcontext()


@functools.cache
def _kernel(name: str, row: RowFormat) -> Kernel:
    return Kernel.on_cpu(
        name, row.dim, row.element, row.rule, lambda kind: structs.parameters(name, f"{kind} op")
    )


def run_on_host(name: str, **op: object) -> None:
    """An operation of csrc/common/host_ops.h, which works on host memory whatever the device."""
    _kernel(name, ANY_FORMAT).launch(torch.get_num_threads(), 1, {"op": op})


def owners(keys: Tensor, world_size: int) -> Tensor:
    """The rank of each key. The keys are contiguous, and in host memory."""
    ranks = torch.empty(len(keys), dtype=torch.int32, device="cpu")
    run_on_host("owners", keys=keys, count=len(keys), world=world_size, ranks=ranks)
    return ranks


class TaskQueue:
    """Operations that run in rounds on a thread of their own, while their caller goes on."""

    def __init__(self) -> None:
        self.eventfd, self._worker = os.eventfd(0), Worker()
        """It can be read once a round is done."""
        self._kept: deque[list[object]] = deque([[]])

    def add(self, name: str, row: RowFormat, op: object, memory: object) -> None:
        """`memory` is kept until the round has been collected."""
        self._kept[-1].append(memory)
        self._worker.add(_kernel(name, row), {"op": op})

    def end_round(self) -> None:
        self._kept.append([])
        self._worker.signal(self.eventfd)

    def collect(self) -> int:
        """Waits for a round, and returns how many have been done since the last call."""
        for _ in range(rounds := os.eventfd_read(self.eventfd)):
            self._kept.popleft()
        return rounds

    def close(self) -> None:
        del self._worker  # It ends its work first.
        os.close(self.eventfd)


def _anonymous(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def can_map(size: int) -> bool:
    """Whether the process's limits allow it. Pages that are not touched cost nothing."""
    try:
        with _anonymous(size):
            return True
    except OSError:
        return False


class HostRegion:
    """Anonymous pages, which the kernel moves to a larger range without copying."""

    def __init__(self) -> None:
        self._pages = _anonymous(mmap.PAGESIZE)
        self.address = self.size = 0

    def resize(self, size: int) -> None:
        try:
            with _anonymous(headroom(size)) if size > self.size else contextlib.nullcontext():
                self._pages.resize(max(size, mmap.PAGESIZE))
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot map {size:,} bytes of host memory") from error
        with contextlib.suppress(OSError):  # Huge pages speed up random reads, where allowed.
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        self.size = size
        self.address = torch.frombuffer(self._pages, dtype=torch.uint8).data_ptr()

    def view(self) -> Tensor:
        return torch.frombuffer(self._pages, dtype=torch.uint8)[: self.size]

    host_view = view

    def discard(self, start: int, end: int) -> None:
        first = start + -start % mmap.PAGESIZE
        if (size := end - end % mmap.PAGESIZE - first) > 0:
            self._pages.madvise(mmap.MADV_DONTNEED, first, size)


class FileRegion(HostRegion):
    """The pages of a file with no name, which the system writes out when memory is short."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._file = folder, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def resize(self, size: int) -> None:
        descriptor, length = self._file.fileno(), max(size, 1)
        try:
            # A write to a hole in a full disk would kill.
            os.posix_fallocate(descriptor, 0, length)
            pages = mmap.mmap(descriptor, length)
        except OSError as error:
            os.ftruncate(descriptor, max(self.size, 1))
            raise MemoryError(f"cannot write {size:,} bytes in {self._folder}: {error}") from error
        os.ftruncate(descriptor, length)
        pages.madvise(mmap.MADV_RANDOM)
        self._pages, self.size = pages, size
        self.address = torch.frombuffer(pages, dtype=torch.uint8).data_ptr()


class SharedPages:
    """A file in memory that has no name, so that nothing is left behind if the job is killed."""

    def __init__(self, descriptor: int, handle: str) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._pages = mmap.mmap(descriptor, 0)
        self.handle, self.size, self.address = handle, len(self._pages), self.view().data_ptr()

    def view(self) -> Tensor:
        return torch.frombuffer(self._pages, dtype=torch.uint8)


class _Done:
    """An event or a stream."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return

    def entered(self, after: Sequence[Event]) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def rejoin(self, at: Event | None = None) -> None:
        return


class HostRuntime(Runtime):
    device = torch.device("cpu")
    spare_bytes = 0
    is_host = True
    multiprocessors = 0
    capturing = staticmethod(bool)  # It is never so, and this costs a step no Python call.
    current_queue = staticmethod(torch.get_num_threads)

    def kernel(self, name: str, row: RowFormat) -> Kernel:
        return _kernel(name, row)

    def region(self, on_host: bool = False, shrinks: bool = False) -> HostRegion:
        return HostRegion()

    def can_allocate(self, size: int) -> bool:
        return can_map(size)

    def stream(self) -> _Done:
        return _Done()

    def copied(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def host_bytes(self, size: int) -> NDArray[np.uint8]:
        return np.empty(size, np.uint8)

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
        return _UNPROFILED

    def mirror(self, words: int) -> Mirror:
        return Mirror(torch.zeros(words, dtype=torch.int64, device="cpu"))

    def event(self) -> _Done:
        return _Done()

    def sequence(self) -> Callable[[], None]:
        return lambda: None

    def synchronize(self) -> None:
        return
