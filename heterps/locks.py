"""Locks that end with their process, and that a forked child does not inherit."""

import contextlib
import errno
import fcntl
import io
import os
import threading
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import ClassVar

# What flock says on a file system that has no locks.
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)

_open_files = weakref.WeakSet[io.FileIO]()


def _close_inherited() -> None:
    """A forked child, such as a DataLoader's worker, would keep the locks of a killed parent."""
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


class FileLock:
    """A `flock` on a regular file, which holds between machines on NFS. One on a folder does not.

    Two objects exclude each other within one process too. A `temporary` file exists only to be
    locked: `acquire` makes it, and `release` removes it.
    """

    def __init__(self, path: Path, *, shared: bool = False, temporary: bool = False) -> None:
        self.path, self._shared, self._temporary = path.absolute(), shared, temporary
        self._file: io.FileIO | None = None
        self._is_taken = False

    def _open(self) -> io.FileIO:
        """NFS gives an exclusive lock only to a writer, but a local disk gives it to a reader."""
        if not self._shared:
            try:
                flags = os.O_RDWR | os.O_CREAT * self._temporary
                return io.FileIO(os.open(self.path, flags, 0o666), "r+")
            except PermissionError:
                if not self.path.exists():
                    raise
        return io.FileIO(self.path)

    def acquire(self) -> bool:
        """Raises BlockingIOError if another holder is in the way.

        Returns False if the file system has no locks, as some network ones have not.
        """
        operation = (fcntl.LOCK_SH if self._shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
        while True:
            self.release()
            self._file, is_supported = self._open(), True
            _open_files.add(self._file)
            try:
                fcntl.flock(self._file.fileno(), operation)
            except OSError as error:
                if error.errno == errno.ESTALE:
                    continue
                if error.errno not in _UNSUPPORTED:
                    self.release()
                    number = errno.EACCES if error.errno == errno.EBADF else error.errno or 0
                    raise OSError(number, os.strerror(number), str(self.path)) from None
                is_supported = False
            self._is_taken = True
            if self.is_held():  # The holder before may have removed the file since it was opened.
                return is_supported

    def is_held(self) -> bool:
        """False too if the file has been removed or replaced, or in a forked child."""
        if self._file is None or self._file.closed or not self._is_taken:
            return False
        try:
            with io.FileIO(self.path) as named:  # NFS may answer a stat() from its cache.
                return os.path.sameopenfile(self._file.fileno(), named.fileno())
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                raise
            return False

    def release(self) -> None:
        """Does nothing unless it was acquired, and by this process."""
        if self._file is None or self._file.closed:
            return
        with contextlib.suppress(OSError), self._file:
            with contextlib.suppress(OSError):  # A link, or a file with content, is the user's.
                if self._temporary and self.is_held() and not self.path.lstat().st_size:
                    self.path.unlink()
            self._is_taken = False
            # A child that is being started shares the file, so closing may not be enough.
            fcntl.flock(self._file.fileno(), fcntl.LOCK_UN)


class ProcessLock:
    """Stands in for a FileLock in an object store. It excludes only within one process."""

    _holders: ClassVar[dict[tuple[int, Hashable], "ProcessLock"]] = {}

    def __init__(self, name: Hashable) -> None:
        self._key = os.getpid(), name

    def acquire(self) -> bool:
        if self._holders.setdefault(self._key, self) is not self:
            raise BlockingIOError
        return False

    def is_held(self) -> bool:
        return self._holders.get(self._key) is self

    def release(self) -> None:
        if self.is_held():
            del self._holders[self._key]


class ForkGate:
    """Makes a fork wait for the blocks that other threads are in, and holds new ones back.

    It is for calls into a library whose locks a child would inherit as held, and never get.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forks = 0
        os.register_at_fork(
            before=self._close, after_in_parent=self._open, after_in_child=self._reset
        )

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._forks or thread in self._inside)
            self._inside.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._inside.remove(thread)
                self._changed.notify_all()

    def _close(self) -> None:
        self._changed.acquire()
        self._forks += 1
        try:
            self._changed.wait_for(lambda: set(self._inside) <= {threading.get_ident()})
        finally:
            self._forks -= 1
            self._changed.notify_all()

    def _open(self) -> None:
        self._changed.release()

    def _reset(self) -> None:
        self._changed, self._forks = threading.Condition(), 0
