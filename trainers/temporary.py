"""Temporary files that a later run can remove after a kill. Their process keeps them locked."""

import fcntl
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from .paths import AnyPath

_DRAFT = ".heterps-draft-{}.tmp"


@contextmanager
def temporary_file(folder: Path, name: str) -> Iterator[IO[bytes]]:
    """Makes a file whose `name` has random digits in place of {}, and removes it at the end."""
    while True:
        path = folder / name.format(secrets.token_hex(16))
        with path.open("xb") as file:
            try:
                with suppress(OSError):  # Without locks, no run takes it for abandoned.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # Another run may have removed it before it was locked.
                    yield file
                    return
            finally:
                path.unlink(missing_ok=True)


def abandoned_files(folder: Path, name: str) -> Iterator[Path]:
    """Yields each file of `temporary_file` that no process holds, and holds it until the next."""
    pattern = "[0-9a-f]{32}".join(map(re.escape, name.split("{}")))
    for path in list(folder.glob(name.format("*"))):
        if re.fullmatch(pattern, path.name) and not path.is_symlink():
            with suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield path


def try_writing(folder: AnyPath) -> None:
    """Raises OSError unless this process can make a file there, and remove it."""
    if isinstance(folder, Path):
        tempfile.TemporaryFile(dir=folder).close()
    else:
        (trial := folder / _DRAFT.format(secrets.token_hex(16))).write_bytes(b"")
        trial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Gives a stream whose bytes replace the file, whole, if the block ends without an error."""
    for left in abandoned_files(path.parent, _DRAFT):
        with suppress(OSError):
            left.unlink()
    with temporary_file(path.parent, _DRAFT) as draft:
        with open(draft.fileno(), "wb", closefd=False) as stream:  # Its user may close it.
            yield stream
        os.fsync(draft.fileno())
        os.replace(draft.name, path)
