"""One rank's folder of scratch files, which it holds against other jobs."""

import contextlib
import fcntl
import gc
import itertools
import os
import weakref
from pathlib import Path

from heterps.errors import StateError
from heterps.table.tiers.buffers import Buffers

_FILES = "rows-*.heterps"


def _locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_files(path: Path) -> None:
    for file in path.glob(_FILES):
        file.unlink(missing_ok=True)


def _release(path: Path, descriptor: int, process: int) -> None:
    if os.getpid() != process:  # A forked child shares the lock, and must leave it.
        return
    with contextlib.suppress(OSError):
        _remove_files(path)
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would leave it held by such children.
    os.close(descriptor)


class Folder:
    """The system drops the lock of a job that is killed, and the next job removes its files."""

    def __init__(self, disk: Path, rank: int) -> None:
        self.path, self._numbers = disk / f"rank{rank}", itertools.count()
        self.buffers, self._process = Buffers(), os.getpid()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = self._hold(disk)
            self.close = weakref.finalize(self, _release, self.path, descriptor, os.getpid())
            _remove_files(self.path)
        except OSError as error:
            raise _unusable(disk, error) from error

    def _hold(self, disk: Path) -> int:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not _locked(descriptor):
                gc.collect()  # The holder may be a model of this process that is no longer used.
                if not _locked(descriptor):
                    raise StateError(
                        f"disk={str(disk)!r} is in use by another job or Storage; give each a "
                        "folder of its own. Tables of one job can share one Storage object"
                    )
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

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
        path = self.path / _FILES.replace("*", str(next(self._numbers)))
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise _unusable(self.path.parent, error) from error
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return path, descriptor


def _unusable(disk: Path, error: OSError) -> ValueError:
    return ValueError(f"disk={str(disk)!r} cannot be used: {error}; give a folder that is writable")
