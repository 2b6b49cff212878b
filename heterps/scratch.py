"""A command's temporary folder. What a killed command leaves, the next one removes."""

import contextlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from heterps.locks import FileLock
from heterps.signals import unwinding_on_signals

# The files' folder is made only once the lock is held, so whoever sees it can trust the lock.
_LOCK, _FILES = "scratch.lock", "files"

Rescue = Callable[[Path], None]
"""Moves out what must be kept, just before the files are removed. An OSError keeps them all."""


def _remove(lock: FileLock, rescue: Rescue | None) -> None:
    folder = lock.path.parent
    try:
        if (folder / _FILES).exists():
            if rescue:
                rescue(folder / _FILES)
            shutil.rmtree(folder / _FILES)
    finally:
        lock.release()
    folder.rmdir()


def _remove_abandoned(parent: Path, prefix: str, rescue: Rescue | None) -> None:
    """Without locks, a killed command cannot be told from a running one, so its folder stays."""
    for folder in parent.glob(f"{prefix}*"):
        if not re.fullmatch("[0-9a-f]{32}", folder.name.removeprefix(prefix)):
            continue
        lock = FileLock(folder / _LOCK, temporary=True)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(lock.release)
            is_own = not folder.is_symlink() and folder.stat().st_uid == os.geteuid()
            if is_own and (folder / _FILES).is_dir() and lock.acquire():
                _remove(lock, rescue)


@contextlib.contextmanager
def scratch_folder(
    parent: Path | None = None, prefix: str = "heterps-bench-", rescue: Rescue | None = None
) -> Iterator[Path]:
    """An empty folder under `parent`, or else under the system's temporary folder.

    It goes at the end of the block, and on SIGTERM or SIGHUP. After a SIGKILL, it goes with the
    next call that has the same `parent` and `prefix`.
    """
    parent = (parent or Path(tempfile.gettempdir())).absolute()
    _remove_abandoned(parent, prefix, rescue)
    folder = parent / f"{prefix}{secrets.token_hex(16)}"
    lock = FileLock(folder / _LOCK, temporary=True)
    with unwinding_on_signals():
        try:
            folder.mkdir(mode=0o700, parents=True)
            lock.acquire()
            (folder / _FILES).mkdir()
            yield folder / _FILES
        finally:
            with contextlib.suppress(OSError):
                _remove(lock, rescue)
