"""Gives the importers a source's bytes, from a disk or from an object store."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from heterps.checkpoint.files import PIECE_BYTES
from heterps.paths import AnyPath, StorePath


def first_bytes(path: AnyPath, count: int) -> bytes:
    if isinstance(path, StorePath):
        return bytes(path.read_range(0, count))
    with path.open("rb") as file:
        return file.read(count)


@contextlib.contextmanager
def on_disk(path: AnyPath) -> Iterator[Path]:
    """An object is copied to a temporary file that has no name. A mapping of it stays valid."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryFile() as copy:
        before = path.stat()
        try:
            for offset in range(0, before.st_size, PIECE_BYTES):
                copy.write(path.read_range(offset, PIECE_BYTES))
            copy.flush()
        except OSError as error:
            raise ValueError(
                f"{path} cannot be copied to $TMPDIR ({error.strerror}); check the store and the "
                "free space"
            ) from None
        if path.stat() != before:
            raise ValueError(
                f"{path} changed while it was read; give a copy that nothing writes to"
            )
        yield Path(f"/proc/self/fd/{copy.fileno()}")
