"""Gives the importers a source's bytes, from a disk or from an object store."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from heterps.checkpoint.files import PIECE_BYTES
from heterps.paths import AnyPath


def first_bytes(path: AnyPath, count: int) -> bytes:
    with path.open("rb") as file:
        if isinstance(path, Path):
            return file.read(count)
        return bytes(path.request(lambda _: file.read(count)))


@contextlib.contextmanager
def on_disk(path: AnyPath) -> Iterator[Path]:
    """An object is copied to a temporary file that has no name. A mapping of it stays valid."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryFile() as copy:
        before = path.stat()
        with path.open() as file:
            try:
                path.request(lambda _: shutil.copyfileobj(file, copy, PIECE_BYTES))
                copy.flush()
            except OSError as error:
                raise ValueError(
                    f"{path} cannot be copied to $TMPDIR ({error.strerror}); check the store and "
                    "the free space"
                ) from None
        if path.stat() != before or copy.tell() != before.st_size:
            raise ValueError(
                f"{path} changed while it was read; give a copy that nothing writes to"
            )
        yield Path(f"/proc/self/fd/{copy.fileno()}")
