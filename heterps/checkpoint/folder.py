"""A checkpoint's folder. Each save writes its parts in a new subfolder, and one rename commits."""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from heterps.checkpoint import manifest as manifests
from heterps.checkpoint.files import opened, sync_folder, write_file
from heterps.checkpoint.manifest import Manifest, parts_folder, read_manifest
from heterps.errors import CheckpointError

PathLike = str | os.PathLike[str]

_PARTS = re.compile(parts_folder("[0-9a-f]{32}"))


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; pass the name of a folder")
    if not os.fspath(path):
        raise ValueError("path is empty; pass the name of a folder")
    return Path(path)


def new_id() -> str:
    return secrets.token_hex(16)


def lock(descriptor: int, shared: bool = False) -> bool:
    """Raises BlockingIOError if another holder is in the way. The lock dies with its process.

    Returns False if the file system cannot lock, as some network ones cannot.
    """
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


@contextlib.contextmanager
def locked(folder: Path, shared: bool = False) -> Iterator[None]:
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        lock(descriptor, shared)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # A forked child would otherwise keep it.
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def _standing(path: Path) -> Manifest | None:
    """The checkpoint that is there. A damaged one may be replaced, but no other program's file."""
    try:
        return read_manifest(path)
    except CheckpointError:
        if (path / manifests.NAME).exists() and not any(map(_PARTS.fullmatch, os.listdir(path))):
            raise CheckpointError(
                f"{path / manifests.NAME} is not a heterps checkpoint's; save to another folder"
            ) from None
        return None


def _tidy(path: Path, keep: str) -> None:
    """Parts that a load is reading, or that cannot be removed, are left to a later save."""
    for name in filter(_PARTS.fullmatch, os.listdir(path)):
        if name != keep:
            with contextlib.suppress(OSError), locked(path / name):
                shutil.rmtree(path / name)


class Draft:
    """A checkpoint that is being written. Until `commit`, the folder holds the one before."""

    def __init__(self, path: Path, replaces: Manifest | None) -> None:
        self.path, self.replaces, self.id = path, replaces, new_id()
        self.parts = path / parts_folder(self.id)

    def commit(self, manifest: Manifest) -> None:
        manifest.check_sizes(self.parts)
        write_file(self.parts / manifests.NAME, [memoryview(manifest.to_bytes())])
        sync_folder(self.parts)
        sync_folder(self.path)
        os.replace(self.parts / manifests.NAME, self.path / manifests.NAME)
        sync_folder(self.path)
        _tidy(self.path, keep=manifest.folder)

    def _discard_unless_committed(self) -> None:
        with contextlib.suppress(OSError, CheckpointError):
            standing = _standing(self.path)
            if standing is None or standing.id != self.id:
                shutil.rmtree(self.parts)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    """Keeps other saves out of the folder, and removes the draft unless it was committed."""
    if path.exists() and not path.is_dir():
        raise CheckpointError(f"{path} is a file, and a checkpoint is a folder; use another name")
    _make_folder(path)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(path))
        except BlockingIOError:
            raise CheckpointError(
                f"another process is saving to {path}; give each job a folder of its own"
            ) from None
        draft = Draft(path, _standing(path))
        if draft.replaces:  # Its save may have died before the rename was on the disk.
            sync_folder(path)
        # Killed saves may have filled the disk. But a manifest that cannot be read may need them.
        if draft.replaces or not (path / manifests.NAME).exists():
            _tidy(path, keep=draft.replaces.folder if draft.replaces else "")
        stack.callback(draft._discard_unless_committed)
        draft.parts.mkdir()
        yield draft
