"""Finds the files that paths, folders and patterns name, and opens them as plain bytes."""

import glob
import io
import os
import re
import shutil
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import xxhash

from ..threads import in_order
from .errors import DataError
from .other_formats import refuse_by_signature, refuse_versioned_tables

# Where a shell puts the pipe of <(command). A launcher does not pass it on to the ranks.
_DESCRIPTOR_FOLDERS = (Path("/dev/fd"), Path("/proc/self/fd"))
_PIECES, _PIECE_BYTES = 32, 1 << 14
_HASHED_BYTES, _READ_BYTES = 1 << 24, 1 << 20
_COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",  # pzstd starts with a frame to skip.
    rb"BZh[1-9]1AY&SY": "bz2",
}


class File:
    """A file that is read several times, and must not change meanwhile.

    Attributes:
        path: As the user knows it.
        location: Where its bytes are. A pipe's are in a copy.
    """

    def __init__(self, path: Path, location: Path | None = None) -> None:
        self.path, self.location = path, location or path
        self._stamp = self._read_stamp()

    def check_unchanged(self) -> None:
        """Raises if the file's size or time is not what it was at first."""
        if self._read_stamp() != self._stamp:
            problem = "the file changed while it was in use; give a copy that nothing writes to"
            raise DataError(self.path, None, problem)

    def head(self) -> bytes:
        """Returns the first bytes, as they are stored."""
        with self.location.open("rb") as file:
            return file.read(16)

    @contextmanager
    def unpacked(self) -> Iterator[io.BufferedReader]:
        """Gives a stream of a text file's bytes, decompressed."""
        self.check_unchanged()
        head = self.head()
        codec = next((name for magic, name in _COMPRESSIONS.items() if re.match(magic, head)), None)
        with self.location.open("rb", buffering=0) as file:
            try:
                raw = file if codec is None else pa.CompressedInputStream(file, codec)
                stream = io.BufferedReader(raw)
                refuse_by_signature(self.path, stream.peek())
                yield stream
            except OSError as error:
                problem = f"the file is damaged or cut short ({error})"
                raise DataError(self.path, None, problem) from error
        self.check_unchanged()

    def _read_stamp(self) -> tuple[int, int]:
        status = self.location.stat()
        return status.st_size, status.st_mtime_ns


def find_paths(given: Sequence[Path], *, allow_pipes: bool = True) -> list[Path]:
    """Returns the files in the order given. Those of a folder or pattern are in order of name."""
    paths = [path for each in given for path in _expand(each)]
    for path in paths:
        if _is_stream(path) and not allow_pipes:
            problem = (
                "several ranks cannot read one pipe or stream; save it to a file, or use one rank"
            )
            raise DataError(path, None, problem)
        if not path.exists():
            raise DataError(path, None, "there is no such file")
    refuse_versioned_tables(path.parent for path in paths)
    return paths


def open_files(paths: Sequence[Path], stack: ExitStack) -> list[File]:
    """A pipe can be read only once, so it is copied to a temporary file that `stack` holds."""
    return [File(path, _copy(path, stack) if _is_stream(path) else None) for path in paths]


def hash_pieces(files: Sequence[File], rank: int, ranks: int, threads: int) -> Generator[int]:
    """Yields a rank's share of hashes whose sum, over any number of ranks, covers every byte.

    All ranks yield equally many.
    """
    pieces = [
        (number, offset)
        for number, file in enumerate(files)
        for offset in range(0, file.location.stat().st_size, _HASHED_BYTES)
    ]

    def work(first: int) -> int:
        if first + rank >= len(pieces):
            return 0
        number, offset = pieces[first + rank]
        state = xxhash.xxh3_64(number.to_bytes(8) + offset.to_bytes(8))
        with files[number].location.open("rb") as stream:
            stream.seek(offset)
            for _ in range(_HASHED_BYTES // _READ_BYTES):
                state.update(stream.read(_READ_BYTES))
        return state.intdigest()

    firsts = (first for first in range(0, len(pieces), ranks))
    return in_order(work, firsts, threads=threads, ahead=threads + 1)


def fingerprint(files: Sequence[File]) -> int:
    """Returns what heterps 0.1.0 recorded: a hash of the files' sizes and some pieces of each."""
    state = xxhash.xxh32()
    for file in files:
        with file.location.open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)
            state.update(size.to_bytes(8))
            for piece in range(_PIECES):
                stream.seek(piece * max(size - _PIECE_BYTES, 0) // (_PIECES - 1))
                state.update(stream.read(_PIECE_BYTES))
    return state.intdigest()


def _expand(path: Path) -> list[Path]:
    if path.is_dir():
        if not (files := _files_in(path)):
            raise DataError(path, None, "the folder holds no files")
        return files
    if path.exists() or not re.search(r"[*?[]", str(path)):
        return [path]
    matches = map(Path, glob.glob(os.path.expanduser(path), recursive=True))
    found = (
        _files_in(entry) if entry.is_dir() else [entry] for entry in matches if _is_data(entry)
    )
    if not (files := sorted({file for each in found for file in each}, key=_natural_order)):
        raise DataError(path, None, "no file matches this pattern")
    return files


def _files_in(folder: Path) -> list[Path]:
    entries = sorted(filter(_is_data, folder.iterdir()), key=_natural_order)
    return [file for entry in entries for file in (_files_in(entry) if entry.is_dir() else [entry])]


def _is_data(path: Path) -> bool:
    """Spark and Hadoop leave _SUCCESS and .crc files beside their parts."""
    return not path.name.startswith((".", "_"))


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """Puts day_2 before day_10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], str(path)


def _is_stream(path: Path) -> bool:
    return path.parent in _DESCRIPTOR_FOLDERS or (path.exists() and not path.is_file())


def _copy(path: Path, stack: ExitStack) -> Path:
    with path.open("rb") as pipe:
        try:
            copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            with open(copy.fileno(), "wb", closefd=False) as writer:
                shutil.copyfileobj(pipe, writer)
        except OSError as error:
            problem = f"cannot keep a copy of the pipe ({error}); give $TMPDIR a folder with room"
            raise DataError(path, None, problem) from error
    return Path(f"/proc/self/fd/{copy.fileno()}")  # It has no name, so a kill leaves nothing.
