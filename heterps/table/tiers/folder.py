"""One rank's folder of scratch files, which it holds against other jobs."""

import contextlib
import errno
import fcntl
import gc
import itertools
import mmap
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from heterps.errors import StateError
from heterps.locks import FileLock

_FILES = re.compile(r"rows-\d+\.heterps")
_LOCK = "tier.lock"


def _remove_files(path: Path) -> None:
    for name in filter(_FILES.fullmatch, os.listdir(path)):
        (path / name).unlink(missing_ok=True)


def _release(lock: FileLock) -> None:
    with contextlib.suppress(OSError):
        if lock.is_held():  # Not in a forked child, nor if another job has made the folder anew.
            _remove_files(lock.path.parent)
    lock.release()


def _acquire(lock: FileLock) -> bool:
    """Returns False if another holder is in the way."""
    try:
        if not lock.acquire():
            raise OSError(errno.ENOLCK, "its file system has no locks to keep other jobs out")
    except BlockingIOError:
        return False
    return True


class Buffers:
    """Aligned memory, used again since a first write to a page costs more than its transfer."""

    def __init__(self) -> None:
        self._idle: list[Tensor] = []

    @contextlib.contextmanager
    def lent(self, count: int, size: int) -> Iterator[Tensor]:
        """[count, size] bytes, on any thread."""
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < count * size:
            pages = mmap.mmap(-1, count * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with torch.inference_mode(False):
                memory = torch.frombuffer(pages, dtype=torch.uint8)
        try:
            yield memory[: count * size].view(count, size)
        finally:
            self._idle.append(memory)


class Folder:
    """The system drops the lock of a job that is killed, and the next job removes its files."""

    def __init__(self, disk: Path, name: str) -> None:
        self.path, self._numbers = disk / name, itertools.count()
        self.buffers, self._process = Buffers(), os.getpid()
        lock = FileLock(self.path / _LOCK, temporary=True)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not _acquire(lock):
                gc.collect()  # The holder may be a model of this process that is no longer used.
                if not _acquire(lock):
                    raise StateError(
                        f"disk={str(disk)!r} is in use by another job or Storage; give each a "
                        "folder of its own. Tables of one job can share one Storage object"
                    )
            _remove_files(self.path)
        except OSError as error:
            lock.release()
            raise _unusable(disk, error) from error
        self.close = weakref.finalize(self, _release, lock)

    def check(self) -> None:
        """A forked child shares the files, and even its lookups would write over live records."""
        if os.getpid() != self._process:
            raise StateError(
                f"disk={str(self.path.parent)!r} belongs to the process from which this one was "
                "forked; use its tables there, or load a checkpoint into a Storage of this one's"
            )

    def new_file(self) -> tuple[Path, int]:
        """Its descriptor passes the page cache by, where the file system allows it."""
        self.check()
        path = self.path / f"rows-{next(self._numbers)}.heterps"
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise _unusable(self.path.parent, error) from error
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return path, descriptor


def _unusable(disk: Path, error: OSError) -> ValueError:
    return ValueError(
        f"disk={str(disk)!r} cannot be used: {error}; give a folder that is writable, and best "
        "on a local disk"
    )
