"""Opens files, pipes and the objects of a store as plain bytes, and notices if they change."""

import io
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import xxhash

from heterps import StorePath

from ..paths import AnyPath
from ..threads import in_order, map_requests
from .errors import DataError
from .other_formats import refuse_by_signature
from .ranges import RangeReader

# Where a shell puts the pipe of <(command). A launcher does not pass it on to the ranks.
_DESCRIPTOR_FOLDERS = (Path("/dev/fd"), Path("/proc/self/fd"))
_HEAD_BYTES = 16
_PIECES, _PIECE_BYTES = 32, 1 << 14
_HASHED_BYTES, _READ_BYTES = 1 << 24, 1 << 20
_COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "zstd",  # pzstd starts with a frame to skip.
    rb"BZh[1-9]1AY&SY": "bz2",
}


class File(ABC):
    """A file that is read several times, and must not change meanwhile.

    Attributes:
        path: As the user knows it.
        size: Its bytes, as they are stored.
        head: The first of those.
    """

    path: AnyPath
    size: int
    head: bytes
    _stamp: tuple[int, object]

    @abstractmethod
    def opened(self, columns: int = 1) -> AbstractContextManager[pa.NativeFile]:
        """Gives the stored bytes, in which threads may read that many `columns` side by side."""

    @abstractmethod
    def read(self, offset: int, count: int) -> Iterator[bytes | bytearray]:
        """Yields that many bytes in pieces, or those up to the end."""

    @contextmanager
    def unpacked(self) -> Iterator[io.BufferedReader]:
        """Gives a stream of a text file's bytes, decompressed."""
        codecs = (name for magic, name in _COMPRESSIONS.items() if re.match(magic, self.head))
        with self.opened() as file:
            try:
                codec = next(codecs, None)
                stream = io.BufferedReader(pa.CompressedInputStream(file, codec) if codec else file)
                refuse_by_signature(self.path, stream.peek())
                yield stream
            except OSError as error:
                problem = f"the file is damaged or cut short ({error})"
                raise DataError(self.path, None, problem) from error

    @abstractmethod
    def _read_stamp(self) -> tuple[int, object]:
        """Returns the size, and what else changes when the file is written."""

    def _check_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            problem = "the file changed while it was in use; give a copy that nothing writes to"
            raise DataError(self.path, None, problem)


class LocalFile(File):
    """Its bytes are at `location`, which for a pipe is a copy. Its size and time must stay."""

    def __init__(self, path: Path, location: Path | None = None) -> None:
        self.path, self._location = path, location or path
        self._stamp = self._read_stamp()
        self.size, self.head = self._stamp[0], b"".join(self.read(0, _HEAD_BYTES))

    @contextmanager
    def opened(self, columns: int = 1) -> Iterator[pa.NativeFile]:
        self._check_unchanged()
        with pa.OSFile(os.fsencode(self._location)) as file:
            yield file
        self._check_unchanged()

    def read(self, offset: int, count: int) -> Iterator[bytes]:
        with self._location.open("rb") as stream:
            stream.seek(offset)
            for done in range(0, count, _READ_BYTES):
                yield stream.read(min(_READ_BYTES, count - done))

    def _read_stamp(self) -> tuple[int, int]:
        status = self._location.stat()
        return status.st_size, status.st_mtime_ns


class StoreFile(File):
    """An object. Each request gets its newest version, so each is followed by a check."""

    path: StorePath

    def __init__(self, path: StorePath) -> None:
        self.path = path
        with self._asking():
            self._stamp = self._read_stamp()
            self.size, self.head = self._stamp[0], bytes(path.read_range(0, _HEAD_BYTES))

    @contextmanager
    def opened(self, columns: int = 1) -> Iterator[pa.NativeFile]:
        with RangeReader(self._fetch, self.size, columns) as stream:
            yield pa.PythonFile(stream, "r")

    def read(self, offset: int, count: int) -> Iterator[bytearray]:
        yield self._fetch(offset, count)

    def _fetch(self, offset: int, count: int) -> bytearray:
        with self._asking():
            data = self.path.read_range(offset, count)
            self._check_unchanged()
        return data

    def _read_stamp(self) -> tuple[int, object]:
        """S3 tells time in whole seconds, and the other stores have no ETag."""
        with self.path.open() as file:
            size, about = self.path.request(lambda _: (file.size(), file.metadata()))
        return size, about.get("ETag") or self.path.stat()

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """It raises no OSError and no DataError, which would both blame the file's content."""
        try:
            yield
        except OSError as error:
            raise ValueError(
                f"{self.path}: the store did not give the file ({error.strerror}); check the URL, "
                "the credentials and the store, and try again"
            ) from None


def open_files(paths: Sequence[AnyPath], stack: ExitStack) -> list[File]:
    """A pipe can be read only once, so it is copied to a temporary file that `stack` holds."""
    objects = iter(map_requests(StoreFile, [path for path in paths if isinstance(path, StorePath)]))
    return [
        LocalFile(path, _copy(path, stack) if is_stream(path) else None)
        if isinstance(path, Path)
        else next(objects)
        for path in paths
    ]


def hash_pieces(files: Sequence[File], rank: int, ranks: int, threads: int) -> Generator[int]:
    """Yields a rank's share of hashes whose sum, over any number of ranks, covers every byte.

    All ranks yield equally many.
    """
    pieces = [
        (number, offset)
        for number, file in enumerate(files)
        for offset in range(0, file.size, _HASHED_BYTES)
    ]

    def work(first: int) -> int:
        if first + rank >= len(pieces):
            return 0
        number, offset = pieces[first + rank]
        state = xxhash.xxh3_64(number.to_bytes(8) + offset.to_bytes(8))
        for data in files[number].read(offset, _HASHED_BYTES):
            state.update(data)
        return state.intdigest()

    firsts = (first for first in range(0, len(pieces), ranks))
    return in_order(work, firsts, threads=threads, ahead=threads + 1)


def fingerprint(files: Sequence[File]) -> int:
    """Returns what heterps 0.1.0 recorded: a hash of the files' sizes and some pieces of each."""
    state = xxhash.xxh32()
    for file in files:
        state.update(file.size.to_bytes(8))
        for piece in range(_PIECES):
            offset = piece * max(file.size - _PIECE_BYTES, 0) // (_PIECES - 1)
            state.update(b"".join(file.read(offset, _PIECE_BYTES)))
    return state.intdigest()


def is_stream(path: Path) -> bool:
    """Tells whether it can be read only once."""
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
