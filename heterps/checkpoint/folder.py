"""A checkpoint's folder. Each save writes its parts in a new subfolder, and its manifest last."""

import abc
import contextlib
import os
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path

import xxhash

from heterps.checkpoint import disk_folder, store_folder
from heterps.checkpoint.background import wait_for_saves_to
from heterps.checkpoint.files import disk_errors, sync_folder, write_file
from heterps.checkpoint.manifest import (
    DATA,
    NAME,
    Manifest,
    begins_as_manifest,
    manifest_bytes,
    parse_manifest,
    parts_folder,
    parts_names,
)
from heterps.errors import CheckpointError
from heterps.locks import FileLock, ProcessLock
from heterps.paths import AnyPath, PathLike, StorePath, as_path

WRITER_LOCK = "writer.lock"


def new_id() -> str:
    return secrets.token_hex(16)


def other_parts(path: AnyPath, manifest: Manifest | None) -> list[AnyPath]:
    """The parts folders that hold data, but for the manifest's own."""
    names = parts_names(path) - {manifest.folder if manifest else ""}
    folders = (path / name for name in sorted(names))
    return [
        folder
        for folder in folders
        if folder.is_dir() and any(DATA.fullmatch(file.name) for file in folder.iterdir())
    ]


def _foreign(path: AnyPath) -> CheckpointError:
    return CheckpointError(
        f"{path / NAME} is not a heterps checkpoint's, or a later heterps wrote it; save to "
        "another folder, or move that file away"
    )


def existing_manifest(path: AnyPath, data: bytes | None) -> Manifest | None:
    """The checkpoint that is there. A damaged one may be replaced, but no other program's file."""
    if data is None:
        return None
    try:
        return parse_manifest(path, data)
    except CheckpointError:
        if not (parts_names(path) and begins_as_manifest(data)):
            raise _foreign(path) from None
        return None


def _digest(manifest: bytes | None) -> bytes | None:
    """Tells checkpoints apart, even those that cannot be read."""
    return None if manifest is None else xxhash.xxh3_128_digest(manifest)


class _Writer:
    """The holder of a folder's writer lock: a `lock_folder` block, or else one save."""

    def __init__(self, path: AnyPath) -> None:
        self.path, self._process, self._mutex = path.absolute(), os.getpid(), threading.RLock()
        self._lock = (
            FileLock(path / WRITER_LOCK, temporary=True)
            if isinstance(path, Path)
            else ProcessLock(path)
        )
        self._users: set[object] = set()
        self.is_exclusive = False
        """False in a store, and on a file system that has no locks."""
        self.replaceable: set[bytes | None] = set()
        """The digests of the manifest that it found, and of those that it wrote."""

    def holds(self, path: AnyPath) -> bool:
        if self._process != os.getpid():
            return False
        if isinstance(self.path, StorePath) or isinstance(path, StorePath):
            return self.path == path
        with contextlib.suppress(OSError):
            return self.path.samefile(path)
        return False

    def enter(self, user: object) -> None:
        """The block's `user` is the writer itself, and a save has one of its own."""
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
                except OSError:  # Mountpoint for S3 refuses to open the lock's file again.
                    self._require_rename()
                    raise
                self._require_rename()

    def _require_rename(self) -> None:
        if isinstance(self.path, Path):
            disk_folder.require_rename(self.path)

    def leave(self, user: object) -> None:
        """Another thread's save may outlast the block, and keeps the lock until it ends."""
        if self._process == os.getpid():
            with self._mutex:
                self._users.discard(user)
                if not self._users:
                    self._lock.release()

    def check_replaceable(self) -> bytes | None:
        """Returns the manifest that is there. The first call finds what may be replaced."""
        found = manifest_bytes(self.path)
        if found is None and not self.replaceable and isinstance(self.path, StorePath):
            store_folder.refuse_object(self.path)
        self.replaceable = self.replaceable or {None, _digest(found)}
        if _digest(found) not in self.replaceable:
            raise CheckpointError(
                f"another process has saved to {self.path} since this one opened it; save to "
                "another folder, or move that checkpoint away"
            )
        return found


_writers: set[_Writer] = set()


@contextlib.contextmanager
def lock_folder(path: PathLike) -> Iterator[None]:
    """Makes this process the only writer of a checkpoint's folder, for the length of a block.

    Saves to the folder by any thread of this process go through. Those of other processes are
    refused, as are a writable server, `heterps train` and `heterps erase`. Loads are not affected.
    A save within the block also refuses to replace a checkpoint that it neither found there at
    the start nor wrote itself, such as one that was copied in. On several ranks, only rank 0
    calls it. The lock ends with its process, and a forked child does not inherit it.

    An object store has no locks, so other processes are not kept out. A save within the block
    still refuses to replace what one of them has saved.

    Args:
        path: The folder, or its URL. It is made if it does not exist.

    Raises:
        CheckpointError: The folder cannot be written, or a save or another `lock_folder` holds it.

    Example:
        >>> model = heterps.Embedding(8, name="item")
        >>> with heterps.lock_folder("run"):
        ...     heterps.save("run", model)
    """
    writer = _Writer(folder := as_path(path))
    wait_for_saves_to(folder)
    try:
        with disk_errors("lock_folder()"):
            if isinstance(folder, Path):
                disk_folder.prepare(folder)
            writer.enter(writer)
            writer.check_replaceable()
        _writers.add(writer)
        yield
    finally:
        _writers.discard(writer)
        writer.leave(writer)


def is_exclusive(path: AnyPath) -> bool:
    """Whether a `lock_folder` block holds the folder, on a file system that has locks."""
    return any(writer.holds(path) and writer.is_exclusive for writer in list(_writers))


class Draft(abc.ABC):
    """A checkpoint that is being written. Until `commit`, the folder holds the one before."""

    def __init__(self, path: AnyPath, writer: _Writer) -> None:
        self.path, self.id, self._writer = path, new_id(), writer
        self.parts = path / parts_folder(self.id)
        self.replaces: Manifest | None = None

    @abc.abstractmethod
    def begin(self) -> None:
        """Finds what it replaces, and makes the parts folder."""

    @abc.abstractmethod
    def commit(self, manifest: Manifest) -> None:
        """Puts the manifest in place, and removes the parts of other checkpoints."""

    @abc.abstractmethod
    def discard_unless_committed(self) -> None: ...


class _DiskDraft(Draft):
    """One rename commits it."""

    path: Path
    parts: Path
    _digest: bytes | None = None

    def begin(self) -> None:
        found = parts_names(self.path)
        data = self._writer.check_replaceable()
        if data is None and (self.path / NAME).is_symlink():
            raise _foreign(self.path)
        self.replaces = existing_manifest(self.path, data)
        in_use = {self.replaces.folder} if self.replaces else set()
        # Without locks, any other parts may be those of a save that is running.
        self._outdated = found if self._writer.is_exclusive else in_use
        if self.replaces:  # Its save may have died before the rename was on the disk.
            sync_folder(self.path)
        # Killed saves may have filled the disk. But a manifest that cannot be read may need them.
        if self.replaces or data is None:
            for name in self._outdated - in_use:
                disk_folder.remove_parts(self.path / name)
        self.parts.mkdir()

    def commit(self, manifest: Manifest) -> None:
        manifest.check_sizes(self.parts)
        write_file(self.parts / NAME, [memoryview(data := manifest.to_bytes())])
        sync_folder(self.parts)
        sync_folder(self.path)
        self._digest = _digest(data)
        self._writer.replaceable.add(self._digest)
        self._writer.check_replaceable()
        os.replace(self.parts / NAME, self.path / NAME)
        sync_folder(self.path)
        for name in self._outdated:
            disk_folder.remove_parts(self.path / name)

    def discard_unless_committed(self) -> None:
        with contextlib.suppress(OSError):
            if not self._digest or _digest(manifest_bytes(self.path)) != self._digest:
                disk_folder.remove_parts(self.parts)


class _StoreDraft(Draft):
    """One copy commits it. Of drafts that overlap, the first to commit revokes the others."""

    path: StorePath
    parts: StorePath
    _is_marked = _may_have_committed = False

    def begin(self) -> None:
        self.replaces = existing_manifest(self.path, self._writer.check_replaceable())
        store_folder.mark(self.parts)
        self._is_marked = True

    def commit(self, manifest: Manifest) -> None:
        store_folder.stage(self.parts, manifest, data := manifest.to_bytes())
        outdated = store_folder.revoke_all(self.path, but=self.parts.name)
        self._writer.replaceable.add(_digest(data))
        self._writer.check_replaceable()
        self._may_have_committed = True
        try:
            store_folder.publish(self.parts)
        except OSError as error:  # The store may have acted on it, or may yet.
            with contextlib.suppress(OSError):
                store_folder.revoke(self.parts)
            if self._writer.check_replaceable() != data:
                if isinstance(error, FileNotFoundError):
                    raise store_folder.overtaken(self.path) from None
                raise
        with contextlib.suppress(OSError):
            store_folder.withdraw(self.parts)
        for name in sorted(outdated):
            store_folder.remove_parts(self.path / name)

    def discard_unless_committed(self) -> None:
        if self._is_marked and not self._may_have_committed:
            store_folder.remove_parts(self.parts)


@contextlib.contextmanager
def writing(path: AnyPath) -> Iterator[_Writer]:
    """Keeps other saves out of the folder. It shares the lock of a `lock_folder` block."""
    writer = next((held for held in list(_writers) if held.holds(path)), None) or _Writer(path)
    user = object()
    try:
        writer.enter(user)
        yield writer
    finally:
        writer.leave(user)


@contextlib.contextmanager
def drafting(path: AnyPath) -> Iterator[Draft]:
    """Keeps other saves out of the folder, and removes the draft unless it was committed."""
    if isinstance(path, Path):
        disk_folder.prepare(path)
    with writing(path) as writer:
        draft = (_StoreDraft if isinstance(path, StorePath) else _DiskDraft)(path, writer)
        try:
            draft.begin()
            yield draft
        finally:
            draft.discard_unless_committed()
