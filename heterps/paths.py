"""Paths that may lie on a disk or in an object store. pyarrow is imported at the first request."""

import contextlib
import ctypes
import errno
import fnmatch
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import unquote

from heterps.locks import ForkGate
from heterps.urls import Store, most_attempts, parse_url

T = TypeVar("T")

_URL = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)", re.IGNORECASE | re.DOTALL)
# pathlib makes one slash of two, and may then put a folder in front.
_MANGLED = re.compile(r"://|(^|/)\s*(s3[an]?|gc?s|hdfs|abfss?|az|https?|file):/", re.IGNORECASE)

_UPLOAD_BYTES = 2**25

# What S3's client says, and does not retry, if a refusal is longer than the read that it answers.
_UNREAD_REFUSAL = "Failed to flush response stream"

_found_buckets: set[Store] = set()
# A child that is forked during a request to S3 would hang as it made a client, even its own.
_requests = ForkGate()


class Stat(NamedTuple):
    st_size: int
    st_mtime_ns: int

    @property
    def st_mtime(self) -> float:
        return self.st_mtime_ns / 1e9


def _stat(info: Any) -> Stat:
    return Stat(info.size or 0, info.mtime_ns or 0)


class StorePath:
    """An object or a folder in S3, GCS or HDFS, with a part of `pathlib.Path`'s interface.

    `heterps.as_path` makes it. `str()` and `repr()` leave out the URL's credentials and query,
    which `/`, `parent` and pickling keep. A failed request raises OSError. That is a
    FileNotFoundError only if the bucket exists and the object does not.

    Example:
        >>> path = heterps.as_path("s3://user:secret@bucket/runs?region=eu-west-1") / "first"
        >>> assert str(path) == "s3://bucket/runs/first"
    """

    def __init__(self, _store: Store, _path: PurePosixPath) -> None:
        """For `as_path`. The path begins at the root of the bucket or the cluster."""
        self._store, self._path = _store, _path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorePath) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._store, self._path))

    def __str__(self) -> str:
        path = str(self._path).rstrip("/").replace("%", "%25").replace("?", "%3F")
        return f"{self._store.scheme}://{self._store.host}{path}"

    def __repr__(self) -> str:
        return f"StorePath({str(self)!r})"

    def __truediv__(self, name: str) -> "StorePath":
        return StorePath(self._store, PurePosixPath(os.path.normpath(self._path / name)))

    def __lt__(self, other: "StorePath") -> bool:
        return self._path < other._path

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def stem(self) -> str:
        return self._path.stem

    @property
    def suffix(self) -> str:
        return self._path.suffix

    @property
    def parent(self) -> "StorePath":
        return self / ".."

    @property
    def scheme(self) -> str:
        return self._store.scheme

    @property
    def key(self) -> str:
        """The path as pyarrow's file system takes it, which begins with the bucket."""
        if self._store.has_buckets:
            return f"{self._store.host}{self._path}".rstrip("/")
        return str(self._path)

    def url_with_credentials(self) -> str:
        """What `as_path` turns into this path again, as on another rank. Never show or store it."""
        return self._store.url(str(self._path)[1:])

    def request(self, call: Callable[[Any], T]) -> T:
        """Returns `call(filesystem)`. pyarrow's errors become OSErrors with no credentials.

        A fork by another thread waits for it, so `call` should be short.
        """
        attempt = 1
        while True:
            try:
                return self._request_once(call)
            except OSError as error:
                if _UNREAD_REFUSAL not in str(error):
                    raise
                self._info()  # The object may have gone since it was opened.
                if attempt >= most_attempts():
                    raise
            time.sleep(min(2**attempt / 4, 20))
            attempt += 1

    def _request_once(self, call: Callable[[Any], T]) -> T:
        from pyarrow import ArrowInvalid

        filesystem = None
        try:
            with _requests.passing():
                return call(filesystem := self._store.filesystem())
        except (OSError, ValueError) as error:
            is_pyarrows = isinstance(error, ArrowInvalid) or (
                isinstance(error, OSError) and error.filename is None
            )
            if filesystem is not None and not is_pyarrows:
                raise
            is_missing = isinstance(error, FileNotFoundError) or "NO_SUCH_KEY" in str(error)
            text = self._store.without_secrets(str(error)).rstrip(". ")
        # Out here, the new error has no link to the old.
        if is_missing:
            raise self._missing()
        raise OSError(errno.EIO, text, str(self))

    def _missing(self) -> FileNotFoundError:
        """A store answers alike for a missing object and a missing bucket, so this asks."""
        store = self._store
        if store.has_buckets and store not in _found_buckets:
            kind = None
            with contextlib.suppress(OSError), _requests.passing():  # It may lack the permission.
                kind = store.filesystem().get_file_info(store.host).type.name
            if kind == "NotFound":
                raise OSError(errno.ENXIO, f"there is no bucket {store.host!r}", str(self))
            if kind:
                _found_buckets.add(store)
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    def _info(self) -> Any:
        info = self.request(lambda filesystem: filesystem.get_file_info(self.key))
        if info.type.name == "NotFound":
            raise self._missing()
        return info

    def _kind(self) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return str(self._info().type.name)
        return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "File"

    def is_dir(self) -> bool:
        """In a bucket, a folder exists once an object lies below it."""
        return self._kind() == "Directory"

    def is_symlink(self) -> bool:
        return False

    def absolute(self) -> "StorePath":
        return self

    def resolve(self) -> "StorePath":
        return self

    def stat(self) -> Stat:
        """`st_size`, `st_mtime` and `st_mtime_ns`. A bucket gives 0 for a folder's."""
        return _stat(self._info())

    def listing(self, recursive: bool = False) -> "dict[StorePath, Stat | None]":
        """What the folder holds, in order, with None for each folder. A missing one holds nothing.

        It takes one request for each 1,000 entries, and on GCS for each 1,000 objects at any depth.
        """
        from pyarrow.fs import FileSelector

        # On GCS, pyarrow lists only the folders that it has made. Their objects show the others.
        is_deep = recursive or self.scheme in ("gs", "gcs")
        selector = FileSelector(self.key, allow_not_found=True, recursive=is_deep)
        if not (infos := self.request(lambda filesystem: filesystem.get_file_info(selector))):
            self._missing()
        found: dict[str, Stat | None] = {}
        for info in infos:
            name = PurePosixPath(info.path).relative_to(self.key)
            found |= dict.fromkeys(map(str, name.parents))
            found.setdefault(str(name), _stat(info) if info.is_file else None)
        names = sorted(name for name in found if name != "." and (recursive or "/" not in name))
        return {self / name: found[name] for name in names}

    def iterdir(self) -> "Iterator[StorePath]":
        return iter(self.listing())

    def glob(self, pattern: str) -> "Iterator[StorePath]":
        """The entries of this folder whose names match. The pattern has no slash."""
        return (path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern))

    def open(self, mode: str = "rb") -> Any:
        """A `pyarrow.NativeFile`, for "rb" or "wb". Whatever was written appears once it closes."""
        if mode == "rb":
            return self.request(lambda filesystem: filesystem.open_input_file(self.key))
        if mode != "wb":
            raise ValueError(f"{self} cannot be opened with mode {mode!r}; use 'rb' or 'wb'")
        return self.request(lambda filesystem: filesystem.open_output_stream(self.key, None))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(self.request(lambda _: file.read()))

    def read_range(self, offset: int, count: int) -> bytearray:
        """That many bytes, or those up to the end. It is for bytes that no checksum covers."""

        def read(_: object) -> bytearray:
            with self.open() as file:
                if not (data := bytearray(max(min(count, file.size() - offset), 0))):
                    return data
                # pyarrow takes a short answer for a whole one, and leaves the rest as it was.
                for mark in (0xFE, 0xFD):
                    data[-1] = mark
                    file.seek(offset)
                    file.readinto(data)
                    if data[-1] != mark:
                        return data
            raise OSError(errno.EIO, "the store sends fewer bytes than are asked for", str(self))

        return self.request(read)

    def write_bytes(self, data: bytes) -> None:
        """If it fails, it may leave the object cut short."""

        def write(_: object) -> None:
            with self.open("wb") as file:
                file.write(data)

        self.request(write)

    def upload(self, source: IO[bytes]) -> None:
        """Stores the rest of a stream. If it fails, it leaves no object that is cut short."""
        draft = self
        if not self._store.has_buckets:  # HDFS shows a file as it grows.
            draft = self.parent / f".heterps-draft-{secrets.token_hex(16)}.tmp"
        stream = draft.open("wb")
        try:
            self.request(lambda _: shutil.copyfileobj(source, stream, _UPLOAD_BYTES))
            self.request(lambda _: stream.close())
        except BaseException:
            # pyarrow cannot abort an upload, and stores what a stream has once it is freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))
            raise
        if draft != self:
            self.unlink(missing_ok=True)  # HDFS cannot rename a file onto another.
            draft.replace(self)

    def replace(self, target: "StorePath") -> None:
        """Moves a file within its store. A bucket copies it, atomically, and then removes it."""
        self._info()  # The stores differ in what they say of a missing file.
        self.request(lambda filesystem: filesystem.move(self.key, target.key))

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * missing_ok):
            if not self._store.has_buckets:  # HDFS does not say why it fails.
                self._info()
            self.request(lambda filesystem: filesystem.delete_file(self.key))

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, since writing an object makes its folders."""

    def rmdir(self) -> None:
        """Removes an empty folder. It looks and then removes, so nobody may be writing there."""
        if self.listing() or not self.name:
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(self))
        self.request(lambda filesystem: filesystem.delete_dir(self.key))


AnyPath = Path | StorePath
PathLike = str | os.PathLike[str] | StorePath


def as_path(path: PathLike) -> AnyPath:
    """Turns a name or a URL into a `pathlib.Path` or a `heterps.StorePath`. It makes no request.

    Args:
        path: A local path, or a URL that begins with s3://, gs://, gcs://, hdfs:// or file://.

    Raises:
        ValueError: It is another kind of URL, a malformed one, or one that pathlib has changed.

    Example:
        >>> path = heterps.as_path("s3://bucket/runs") / "first"
    """
    if isinstance(path, StorePath):
        return path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; pass the name of a folder")
    if not (text := os.fspath(path)):
        raise ValueError("path is empty; pass the name of a folder")
    if url := _URL.fullmatch(text):
        scheme, rest = url[1].lower(), url[2]
        if scheme != "file":
            store, within = parse_url(scheme, rest)
            return StorePath(store, PurePosixPath("/")) / within.lstrip("/")
        if not (rest := rest.removeprefix("localhost")).startswith("/"):
            raise ValueError("a file:// URL takes no host; write file:///folder, or the path alone")
        return Path(unquote(rest))
    if _MANGLED.search(text):
        raise ValueError(
            "the path looks like a URL that has been changed, as pathlib makes s3:/bucket of "
            "s3://bucket; pass the URL as a string, or join names to heterps.as_path(url). If a "
            "local folder has such a name, rename it"
        )
    return Path(text)


def with_credentials(path: AnyPath) -> str:
    """What `as_path` turns into this path again, for another process. Never show or store it."""
    return path.url_with_credentials() if isinstance(path, StorePath) else str(path)
