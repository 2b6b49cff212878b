"""What the trainer needs to know of a checkpoint's files, as docs/format.md describes them."""

import json
import re
from contextlib import suppress

from .paths import AnyPath

MANIFEST, WRITER_LOCK = "manifest.json", "writer.lock"

_LOG = "writes.log"
_PARTS = re.compile("parts-[0-9a-f]{32}")
_IN_PARTS = re.compile(r".*\.safetensors|manifest\.json|writes\.log|draft|revoked")


def manifest_bytes(path: AnyPath) -> bytes | None:
    """Returns the folder's manifest, if it has one. No two saves write the same."""
    try:
        return (path / MANIFEST).read_bytes()
    except FileNotFoundError:
        return None


def server_save_id(path: AnyPath) -> str | None:
    """Returns the id of the checkpoint there, if a writable server saved it."""
    with suppress(ValueError):  # It is damaged.
        match json.loads(manifest_bytes(path) or "null"):
            case {"id": str(checkpoint), "receipts": dict()}:
                return checkpoint
    return None


def has_write_ahead_log(path: AnyPath) -> bool:
    """Whether the folder holds writes that a server has answered and not yet saved."""
    return any((parts / _LOG).exists() for parts in path.glob("parts-*") if _is_parts(parts))


def is_only_a_checkpoint(path: AnyPath) -> bool:
    """Whether it is a folder, and no link, with nothing but what a save writes, whole or not."""
    return _is_folder(path) and all(
        entry.name in (MANIFEST, WRITER_LOCK)
        or (_is_parts(entry) and all(map(_is_written_by_a_save, entry.iterdir())))
        for entry in path.iterdir()
    )


def _is_parts(entry: AnyPath) -> bool:
    return bool(_PARTS.fullmatch(entry.name)) and _is_folder(entry)


def _is_folder(entry: AnyPath) -> bool:
    """A store may still list an emptied folder that it says does not exist."""
    return not entry.is_symlink() and (entry.is_dir() or not entry.exists())


def _is_written_by_a_save(file: AnyPath) -> bool:
    return bool(_IN_PARTS.fullmatch(file.name)) and not file.is_symlink()
