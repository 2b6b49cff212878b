"""What a checkpoint's folder needs of a file system: locks on its parts, and a rename."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from heterps.checkpoint.files import sync_folder
from heterps.checkpoint.manifest import DATA, MARKER, REVOKED, is_own_file, parts_folder
from heterps.errors import CheckpointError
from heterps.locks import FileLock

# It is named as a draft is, so that the next save removes what a kill leaves of it.
PROBE = parts_folder("f" * 32)

_CANNOT_RENAME = (errno.ENOSYS, errno.EPERM, errno.ENOTSUP)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def prepare(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise CheckpointError(f"{path} is a file, and a checkpoint is a folder; use another name")
    _make_folder(path)


def require_rename(path: Path) -> None:
    """Refuses a folder in which no save could commit. Other faults are left to the save."""
    probe = path / PROBE
    try:
        with contextlib.suppress(OSError):
            probe.mkdir()
            (probe / MARKER).touch()
        os.rename(probe / MARKER, probe / REVOKED)
    except OSError as error:
        if error.errno in _CANNOT_RENAME:
            raise CheckpointError(
                f"{path} is on a file system that cannot rename a file ({error.strerror}), so a "
                "save there could not end. If it is a mounted bucket, give its URL instead, such "
                "as s3://bucket/folder"
            ) from None
    finally:
        remove_parts(probe)


@contextlib.contextmanager
def locked(folder: Path, shared: bool = False) -> Iterator[None]:
    """Locks a parts folder by its first file, so that a reader need not be able to write there.

    Raises BlockingIOError if another holder is in the way.
    """
    with contextlib.ExitStack() as stack:
        if first := min(filter(DATA.fullmatch, os.listdir(folder)), default=None):
            file_lock = FileLock(folder / first, shared=shared)
            stack.callback(file_lock.release)
            file_lock.acquire()
        yield


def remove_parts(folder: Path) -> None:
    """Leaves links, and files that heterps does not write.

    Parts that a load is reading, or that cannot be removed, are left to a later save.
    """
    if folder.is_symlink():
        return
    with contextlib.suppress(OSError):
        with locked(folder):
            for entry in list(os.scandir(folder)):
                if is_own_file(entry.name) and entry.is_file(follow_symlinks=False):
                    os.unlink(entry.path)
        folder.rmdir()  # NFS keeps a removed file under another name until it is closed.
