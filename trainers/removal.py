"""Removes checkpoints as docs/format.md says: only what a save writes, and nothing that is read."""

import fcntl
import json
import re
from contextlib import ExitStack, suppress
from pathlib import Path

MANIFEST, WRITER_LOCK = "manifest.json", "writer.lock"

_LOG = "writes.log"
_PARTS = re.compile("parts-[0-9a-f]{32}")
_DATA = re.compile(
    r"(table\d+-rank\d+-\d+-(rows|removed|waiting|waiting_removed)"
    r"|dense|optimizer|receipts|extra-rank\d+)\.safetensors"
)


def manifest_bytes(path: Path) -> bytes | None:
    """Returns the folder's manifest, if it has one. No two saves write the same."""
    try:
        return (path / MANIFEST).read_bytes()
    except FileNotFoundError:
        return None


def server_save_id(path: Path) -> str | None:
    """Returns the id of the checkpoint there, if a writable server saved it."""
    with suppress(ValueError):  # It is damaged.
        match json.loads(manifest_bytes(path) or "null"):
            case {"id": str(checkpoint), "receipts": dict()}:
                return checkpoint
    return None


def has_write_ahead_log(path: Path) -> bool:
    """Whether the folder holds writes that a server has answered and not yet saved."""
    return any((parts / _LOG).exists() for parts in _parts_in(path))


def is_only_a_checkpoint(path: Path) -> bool:
    """Whether it is a folder, and no link, with nothing but what a save writes, whole or not."""
    if path.is_symlink() or not path.is_dir():
        return False
    own = {path / MANIFEST, path / WRITER_LOCK}
    for parts in _parts_in(path):
        own |= {parts, *_files_in(parts)}
    return own.issuperset(path.rglob("*"))


def remove_checkpoint(path: Path, manifest: bytes | None) -> bool:
    """Empties a folder whose lock the caller holds, unless it has another `manifest` by now.

    Returns whether no rows are left.
    """
    if manifest_bytes(path) not in (manifest, None):
        return False
    (path / MANIFEST).unlink(missing_ok=True)
    return remove_unused_parts(path)


def remove_unused_parts(path: Path) -> bool:
    """Removes the parts that the folder's manifest does not name. Returns whether all are gone."""
    manifest = manifest_bytes(path)
    in_use = manifest and f"parts-{json.loads(manifest)['id']}"
    unused = [parts for parts in _parts_in(path) if parts.name != in_use]
    for parts in unused:
        with suppress(OSError):  # They are being read, or the user has put a file among them.
            _remove_parts(parts)
    return not any(parts.exists() and _files_in(parts) for parts in unused)


def _remove_parts(parts: Path) -> None:
    files = _files_in(parts)
    with ExitStack() as stack:
        if first := min((file for file in files if _DATA.fullmatch(file.name)), default=None):
            try:
                fcntl.flock(stack.enter_context(first.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:
                pass  # Some network file systems have no locks.
        for file in files:
            file.unlink()
    parts.rmdir()


def _parts_in(path: Path) -> list[Path]:
    named = (entry for entry in path.glob("parts-*") if _PARTS.fullmatch(entry.name))
    return [entry for entry in named if entry.is_dir() and not entry.is_symlink()]


def _files_in(parts: Path) -> list[Path]:
    files = (entry for entry in parts.iterdir() if entry.is_file() and not entry.is_symlink())
    return [file for file in files if _DATA.fullmatch(file.name) or file.name in (MANIFEST, _LOG)]
