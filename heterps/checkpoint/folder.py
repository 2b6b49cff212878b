"""A checkpoint's folder. Each save writes its parts in a new subfolder, and one rename commits."""

import contextlib
import os
import re
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path

import xxhash

from heterps.checkpoint.files import disk_errors, sync_folder, write_file
from heterps.checkpoint.manifest import (
    NAME,
    Manifest,
    begins_as_manifest,
    parts_folder,
    read_manifest,
)
from heterps.errors import CheckpointError
from heterps.locks import FileLock

PathLike = str | os.PathLike[str]

WRITER_LOCK = "writer.lock"

_PARTS = re.compile(parts_folder("[0-9a-f]{32}"))
_DATA = re.compile(
    r"(table\d+-rank\d+-\d+-(rows|removed|waiting|waiting_removed)"
    r"|dense|optimizer|program|receipts|extra-rank\d+)\.safetensors"
)
# What else heterps writes in a parts folder: a draft's manifest, and a server's write-ahead log.
_OTHERS = (NAME, "writes.log")


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; pass the name of a folder")
    if not os.fspath(path):
        raise ValueError("path is empty; pass the name of a folder")
    return Path(path)


def new_id() -> str:
    return secrets.token_hex(16)


@contextlib.contextmanager
def locked(folder: Path, shared: bool = False) -> Iterator[None]:
    """Locks a parts folder by its first file, so that a reader need not be able to write there.

    Raises BlockingIOError if another holder is in the way.
    """
    with contextlib.ExitStack() as stack:
        if first := min(filter(_DATA.fullmatch, os.listdir(folder)), default=None):
            file_lock = FileLock(folder / first, shared=shared)
            stack.callback(file_lock.release)
            file_lock.acquire()
        yield


def _remove_parts(folder: Path) -> None:
    """Leaves links, and files that heterps does not write.

    Parts that a load is reading, or that cannot be removed, are left to a later save.
    """
    if folder.is_symlink():
        return
    with contextlib.suppress(OSError):
        with locked(folder):
            for path in list(folder.iterdir()):
                is_own = _DATA.fullmatch(path.name) or path.name in _OTHERS
                if is_own and path.is_file() and not path.is_symlink():
                    path.unlink()
        folder.rmdir()  # NFS keeps a removed file under another name until it is closed.


def other_parts(path: Path, manifest: Manifest | None) -> list[Path]:
    """The parts folders that hold data, but for the manifest's own."""
    names = set(filter(_PARTS.fullmatch, os.listdir(path))) - {manifest.folder if manifest else ""}
    folders = (path / name for name in sorted(names))
    return [
        folder
        for folder in folders
        if folder.is_dir() and any(map(_DATA.fullmatch, os.listdir(folder)))
    ]


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def _prepare(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise CheckpointError(f"{path} is a file, and a checkpoint is a folder; use another name")
    _make_folder(path)


def _existing_manifest(path: Path) -> Manifest | None:
    """The checkpoint that is there. A damaged one may be replaced, but no other program's file."""
    try:
        return read_manifest(path)
    except CheckpointError:
        file = path / NAME
        has_parts = any(map(_PARTS.fullmatch, os.listdir(path)))
        if os.path.lexists(file) and not (has_parts and begins_as_manifest(file.read_bytes())):
            raise CheckpointError(
                f"{file} is not a heterps checkpoint's, or a later heterps wrote it; save to "
                "another folder, or move that file away"
            ) from None
        return None


def _manifest_digest(path: Path) -> bytes | None:
    """Tells checkpoints apart, even those that cannot be read."""
    try:
        return xxhash.xxh3_128_digest((path / NAME).read_bytes())
    except FileNotFoundError:
        return None


class _Writer:
    """The holder of a folder's writer lock: a `lock_folder` block, or else one save."""

    def __init__(self, path: Path) -> None:
        self.path, self._process = path.absolute(), os.getpid()
        self._lock, self._mutex = FileLock(path / WRITER_LOCK, temporary=True), threading.RLock()
        self._users: set[object] = set()
        self.is_exclusive = False
        """False on a file system that has no locks."""
        self.replaceable: set[bytes | None] = set()
        """The digests of the manifest that it found, and of those that it wrote."""

    def holds(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            return self._process == os.getpid() and self.path.samefile(path)
        return False

    def enter(self, user: object) -> None:
        """The block's `user` is the writer itself, and a save's is its draft."""
        with self._mutex:
            if self._users - {self}:
                raise CheckpointError(
                    f"this process is already saving to {self.path}; let that save end first"
                )
            self._users.add(user)
            if not self._lock.is_held():  # The folder may also have been removed and made again.
                try:
                    self.is_exclusive = self._lock.acquire()
                except BlockingIOError:
                    raise CheckpointError(
                        f"another process is saving to {self.path}, or a writable server, a "
                        "training run or another thread holds it; stop that, or use another folder"
                    ) from None
            if not self.replaceable:
                self.replaceable = {None, _manifest_digest(self.path)}

    def leave(self, user: object) -> None:
        """Another thread's save may outlast the block, and keeps the lock until it ends."""
        if self._process == os.getpid():
            with self._mutex:
                self._users.discard(user)
                if not self._users:
                    self._lock.release()

    def check_replaceable(self) -> None:
        if _manifest_digest(self.path) not in self.replaceable:
            raise CheckpointError(
                f"another process has saved to {self.path} since this one opened it; save to "
                "another folder, or move that checkpoint away"
            )


_writers: set[_Writer] = set()


@contextlib.contextmanager
def lock_folder(path: PathLike) -> Iterator[None]:
    """Makes this process the only writer of a checkpoint's folder, for the length of a block.

    Saves to the folder by any thread of this process go through. Those of other processes are
    refused, as are a writable server, `heterps train` and `heterps erase`. Loads are not affected.
    A save within the block also refuses to replace a checkpoint that it neither found there at
    the start nor wrote itself, such as one that was copied in. On several ranks, only rank 0
    calls it. The lock ends with its process, and a forked child does not inherit it.

    Args:
        path: The folder. It is made if it does not exist.

    Raises:
        CheckpointError: The folder cannot be written, or a save or another `lock_folder` holds it.

    Example:
        >>> model = heterps.Embedding(8, name="item")
        >>> with heterps.lock_folder("run"):
        ...     heterps.save("run", model)
    """
    writer = _Writer(folder := as_path(path))
    try:
        with disk_errors("lock_folder()"):
            _prepare(folder)
            writer.enter(writer)
        _writers.add(writer)
        yield
    finally:
        _writers.discard(writer)
        writer.leave(writer)


def is_exclusive(path: Path) -> bool:
    """Whether a `lock_folder` block holds the folder, on a file system that has locks."""
    return any(writer.holds(path) and writer.is_exclusive for writer in list(_writers))


class Draft:
    """A checkpoint that is being written. Until `commit`, the folder holds the one before."""

    def __init__(self, path: Path, writer: _Writer) -> None:
        self.path, self.id, self._writer = path, new_id(), writer
        self.parts = path / parts_folder(self.id)
        self.replaces: Manifest | None = None
        self._outdated: set[str] = set()
        self._digest = b""

    def begin(self) -> None:
        found = set(filter(_PARTS.fullmatch, os.listdir(self.path)))
        self._writer.check_replaceable()
        self.replaces = _existing_manifest(self.path)
        in_use = {self.replaces.folder} if self.replaces else set()
        # Without locks, any other parts may be those of a save that is running.
        self._outdated = found if self._writer.is_exclusive else in_use
        if self.replaces:  # Its save may have died before the rename was on the disk.
            sync_folder(self.path)
        # Killed saves may have filled the disk. But a manifest that cannot be read may need them.
        if self.replaces or not (self.path / NAME).exists():
            for name in self._outdated - in_use:
                _remove_parts(self.path / name)
        self.parts.mkdir()

    def commit(self, manifest: Manifest) -> None:
        manifest.check_sizes(self.parts)
        write_file(self.parts / NAME, [memoryview(data := manifest.to_bytes())])
        sync_folder(self.parts)
        sync_folder(self.path)
        self._digest = xxhash.xxh3_128_digest(data)
        self._writer.replaceable.add(self._digest)
        self._writer.check_replaceable()
        os.replace(self.parts / NAME, self.path / NAME)
        sync_folder(self.path)
        for name in self._outdated:
            _remove_parts(self.path / name)

    def discard_unless_committed(self) -> None:
        with contextlib.suppress(OSError):
            if not self._digest or _manifest_digest(self.path) != self._digest:
                _remove_parts(self.parts)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    """Keeps other saves out of the folder, and removes the draft unless it was committed."""
    _prepare(path)
    writer = next((held for held in list(_writers) if held.holds(path)), None) or _Writer(path)
    draft = Draft(path, writer)
    with contextlib.ExitStack() as stack:
        stack.callback(writer.leave, draft)
        writer.enter(draft)
        stack.callback(draft.discard_unless_committed)
        draft.begin()
        yield draft
