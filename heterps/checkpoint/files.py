"""Writing files that last, and reading them back with their checksums."""

import contextlib
import errno
import fcntl
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from heterps.errors import CheckpointError
from heterps.paths import AnyPath, StorePath

# The unit in which data is moved. Few files, yet a handful in flight take little memory.
PIECE_BYTES = 2**25

# Below this size, passing the page cache by saves less than it costs in waiting.
_LEAST_DIRECT = 2**20


@dataclass(frozen=True)
class File:
    name: str
    bytes: int
    checksum: str
    """XXH3, 128 bits, of the whole file."""


class Buffer:
    """Reusable memory, aligned as direct reads and writes need it."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")

    def fit(self, size: int) -> memoryview:
        if size > len(self._memory):
            room = size + size // 16
            pages = mmap.mmap(-1, room, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._memory = memoryview(pages)
        return self._memory[:size]


def damaged(path: AnyPath, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} {problem}; restore it from a copy, or use another checkpoint")


def unknown(path: AnyPath, problem: str) -> CheckpointError:
    """For a file that matches its checksum, and so is as it was written."""
    return CheckpointError(f"{path} {problem}; if a later heterps wrote it, upgrade heterps")


class DiskError(OSError, CheckpointError):
    """The file system has failed. It may be caught as either."""

    def __str__(self) -> str:
        return str(self.strerror)


@contextlib.contextmanager
def disk_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" at {error.filename}" if error.filename else ""
        suspects = "the path, its permissions and the free space"
        if "://" in where:
            suspects = "the URL, the credentials and the store"
        raise DiskError(
            error.errno,
            f"{operation} failed{where}: {error.strerror or error}; check {suspects}, and call it "
            "again",
            error.filename,
        ) from error


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = error.filename or name
        raise


@contextlib.contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """A descriptor. Errors of the calls that use it name the file."""
    descriptor = os.open(path, flags, 0o666)
    try:
        with _naming(str(path)):
            yield descriptor
    finally:
        os.close(descriptor)


def _transfer(
    descriptor: int, data: memoryview, move: Callable[[memoryview, int], int], direct: bool
) -> int:
    """Calls move(bytes, how many came before) until done or at the end. Returns the count.

    With `direct`, whole pages pass the page cache by, where the file system allows it.
    """
    done, pages = 0, len(data) - len(data) % mmap.PAGESIZE
    if direct and pages >= _LEAST_DIRECT:
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            done = move(data[:pages], 0)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    while done < len(data) and (moved := move(data[done:], done)):
        done += moved
    return done


def _upload(path: StorePath, pieces: Iterable[memoryview]) -> None:
    """If it fails, pyarrow may still store what it has. No manifest then lists the object."""
    stream = path.open("wb")

    def send(data: memoryview) -> None:
        path.request(lambda _: stream.write(data))

    try:
        for piece in pieces:
            for at in range(0, len(piece), PIECE_BYTES):
                send(piece[at : at + PIECE_BYTES])
    finally:
        path.request(lambda _: stream.close())


def _write_and_sync(path: Path, pieces: Iterable[memoryview], direct: bool) -> None:
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        for piece in pieces:
            written = _transfer(descriptor, piece, lambda b, _: os.write(descriptor, b), direct)
            if written < len(piece):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.fsync(descriptor)


def checksum_of(pieces: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def write_file(
    path: AnyPath, pieces: Iterable[memoryview], direct: bool = False, checksum: str | None = None
) -> File:
    """Makes a new file, and syncs it. `direct` is for one piece that is aligned to pages.

    It hashes the pieces as they pass, unless their `checksum` is known.
    """
    digest, size = xxhash.xxh3_128(), 0

    def counted() -> Iterator[memoryview]:
        nonlocal size
        for piece in pieces:
            if checksum is None:
                digest.update(piece)
            size += len(piece)
            yield piece

    if isinstance(path, StorePath):
        _upload(path, counted())
    else:
        _write_and_sync(path, counted(), direct)
    return File(path.name, size, checksum or digest.hexdigest())


def sync_folder(path: Path) -> None:
    with opened(path, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some network file systems have no such call.
                raise


def _missing(path: AnyPath) -> CheckpointError:
    if isinstance(path, StorePath):  # No lock keeps a reader's parts there.
        return CheckpointError(
            f"{path} is missing. If a save has replaced the checkpoint meanwhile, read it again. "
            "If not, restore the file from a copy, or use another checkpoint"
        )
    return damaged(path, "is missing")


def require_size(folder: AnyPath, file: File, size: int | None) -> None:
    path = folder / file.name
    if size is None:
        raise _missing(path) from None
    if size != file.bytes:
        raise damaged(path, f"has {size:,} bytes, and was written with {file.bytes:,}")


def check_size(folder: AnyPath, file: File) -> None:
    size = None
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        size = (folder / file.name).stat().st_size
    require_size(folder, file, size)


def _check_digest(folder: AnyPath, file: File, digest: str) -> None:
    if digest != file.checksum:
        raise damaged(folder / file.name, "does not match its checksum")


def _download(folder: StorePath, file: File, buffer: Buffer, most: int) -> Iterator[memoryview]:
    """Reads the object into the buffer, `most` bytes at a time."""
    path = folder / file.name

    def read(_: object) -> memoryview:
        piece = buffer.fit(min(most, file.bytes))
        return piece[: stream.readinto(piece)]

    try:
        with path.open() as stream:
            require_size(folder, file, stream.size())
            for _ in range(0, file.bytes, most):
                yield path.request(read)
    except FileNotFoundError:
        raise _missing(path) from None


def read_file(folder: AnyPath, file: File, buffer: Buffer, direct: bool) -> memoryview:
    """The whole file, checked. `direct` suits one that will not be read again."""
    if isinstance(folder, StorePath):
        size = sum(map(len, _download(folder, file, buffer, file.bytes or 1)))
        data = buffer.fit(size)
    else:
        check_size(folder, file)
        data = buffer.fit(file.bytes)
        with opened(folder / file.name, os.O_RDONLY) as descriptor:
            size = _transfer(descriptor, data, lambda b, at: os.preadv(descriptor, [b], at), direct)
    _check_digest(folder, file, xxhash.xxh3_128_hexdigest(data[:size]))
    return data


def map_open_file(descriptor: int) -> memoryview:
    """A private mapping that holds no descriptor. Each of Python's own would keep one open."""
    if not (size := os.fstat(descriptor).st_size):
        return memoryview(b"")
    path = f"/proc/self/fd/{descriptor}"
    try:
        pages = torch.from_file(path, shared=False, size=size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise OSError(errno.ENOMEM, f"the file cannot be mapped ({error})") from error
    return pages.numpy().data


def map_file(folder: AnyPath, file: File) -> memoryview:
    """The file, checked, and then mapped: one of any size takes only the page cache's memory.

    An object is first copied to a temporary file that has no name.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(folder, StorePath):
            stack.enter_context(_naming(f"a temporary file in {tempfile.gettempdir()} ($TMPDIR)"))
            copy = stack.enter_context(tempfile.TemporaryFile())
            copy.writelines(_download(folder, file, Buffer(), PIECE_BYTES))
            copy.seek(0)
            descriptor = copy.fileno()
        else:
            check_size(folder, file)
            descriptor = stack.enter_context(opened(folder / file.name, os.O_RDONLY))
        pieces = iter(lambda: os.read(descriptor, _LEAST_DIRECT), b"")
        _check_digest(folder, file, checksum_of(pieces))
        return map_open_file(descriptor)
