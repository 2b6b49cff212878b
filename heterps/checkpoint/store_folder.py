"""Committing and removing parts in an object store, which has no locks and no conditional writes.

A draft can commit only while it has its marker, and only by a copy of its staged manifest. Whoever
takes those two away has revoked it. docs/format.md says why no manifest then loses its parts.
"""

import contextlib
import errno
import time

from heterps.checkpoint.manifest import (
    MARKER,
    NAME,
    PREVIOUS,
    REVOKED,
    Manifest,
    is_own_file,
    parts_names,
)
from heterps.errors import CheckpointError
from heterps.paths import StorePath

# A copy that the store began before a revocation has ended after this long. It allows for the 15
# minutes by which S3 lets a client's clock differ from its own.
SETTLE_SECONDS = 1800


def refuse_object(path: StorePath) -> None:
    """An object hides a folder of its name from pyarrow, and some stores drop it for the folder."""
    is_object = False
    with contextlib.suppress(OSError):  # The user's rights may begin below the name.
        is_object = path.is_file()
    if is_object:
        raise OSError(errno.ENOTDIR, "it is an object, and a checkpoint is a folder", str(path))


def mark(parts: StorePath) -> None:
    """Comes before any part is written."""
    (parts / MARKER).write_bytes(b"")


def overtaken(path: StorePath) -> CheckpointError:
    return CheckpointError(
        f"another process has saved to {path}, or cleared it, while this one was saving; give "
        "each writer a folder of its own"
    )


def stage(parts: StorePath, manifest: Manifest, data: bytes) -> None:
    """The marker is looked for after the write. So a revocation is seen here, or sees the write."""
    (parts / NAME).write_bytes(data)
    listing = parts.listing()
    if parts / MARKER not in listing:
        raise overtaken(parts.parent)
    manifest.check_sizes(parts, listing)


def publish(parts: StorePath) -> None:
    """The manifest appears whole. A late or repeated request fails once its source has gone."""
    staged, target = parts / NAME, parts.parent / NAME
    if parts.scheme == "hdfs":  # There a copy is not atomic, and nor is a move onto a file.
        with contextlib.suppress(FileNotFoundError):
            target.replace(parts.parent / PREVIOUS)
        staged.replace(target)
    else:
        staged.request(lambda filesystem: filesystem.copy_file(staged.key, target.key))


def withdraw(parts: StorePath) -> None:
    """For the draft's own writer, once it knows that no copy is under way."""
    for name in (NAME, MARKER):
        (parts / name).unlink(missing_ok=True)


def revoke(parts: StorePath) -> bool:
    """Keeps the parts from being committed. Returns False if a commit may still be under way."""
    (parts / MARKER).unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        (parts / NAME).replace(parts / REVOKED)
        return False
    try:
        return time.time() - (parts / REVOKED).stat().st_mtime > SETTLE_SECONDS
    except FileNotFoundError:
        return True


def revoke_all(path: StorePath, but: str = "") -> set[str]:
    """Returns the parts folders that may be removed unless the manifest, read later, names them."""
    return {name for name in sorted(parts_names(path) - {but}) if revoke(path / name)}


def remove_parts(parts: StorePath) -> None:
    """Leaves files that heterps does not write. What cannot be removed is left to a later save."""
    with contextlib.suppress(OSError):
        listing = parts.listing()
        own = [file for file, stat in listing.items() if stat and is_own_file(file.name)]
        if len(own) == len(listing):  # This takes 1,000 objects a request.
            parts.request(lambda filesystem: filesystem.delete_dir(parts.key))
        else:
            for file in own:
                file.unlink(missing_ok=True)
