"""Writes one column of probabilities, as CSV or Parquet."""

import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

import heterps

from .paths import AnyPath
from .temporary import replacing

COLUMN = "probability"
_SCHEMA = pa.schema([pa.field(COLUMN, pa.float32(), nullable=False)])
_PARQUET_SUFFIXES = (".parquet", ".pq")
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_GROUP_ROWS = 1 << 20

Write = Callable[[NDArray[np.float32]], None]


@contextmanager
def to_stream(stream: IO[bytes]) -> Iterator[Write]:
    """Gives a function that writes CSV. Nothing is written for a run that fails at its start."""
    header, options = f"{COLUMN}\n".encode(), pyarrow.csv.WriteOptions(include_header=False)

    def write(values: NDArray[np.float32]) -> None:
        nonlocal header
        pyarrow.csv.write_csv(pa.table([values], _SCHEMA), text := pa.BufferOutputStream(), options)
        stream.write(header + text.getvalue().to_pybytes())
        header = b""

    yield write
    stream.write(header)
    stream.flush()


@contextmanager
def to_file(path: AnyPath, *, force: bool) -> Iterator[Write]:
    """As `to_stream`, in the form that the name asks for. The file appears whole, or not at all."""
    if path.is_dir():
        raise ValueError(f"--out {path} is a folder; give a file, such as predictions.csv")
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        with path.open("wb") as stream, _writer(path, stream) as write:
            yield write
        return
    _check_replaceable(path, force)
    with ExitStack() as stack:
        try:
            draft = stack.enter_context(_drafting(path))
        except OSError as error:
            raise ValueError(f"cannot write {path} ({error}); give another --out") from error
        with _writer(path, draft) as write:
            yield write
        _check_replaceable(path, force)  # Another program may have written it meanwhile.


@contextmanager
def _drafting(path: AnyPath) -> Iterator[IO[bytes]]:
    """As `replacing`. What goes to an object store waits in a temporary file."""
    if isinstance(path, heterps.StorePath):
        probe = path.parent / f".heterps-probe-{secrets.token_hex(16)}"
        probe.write_bytes(b"")  # A user who may not write there hears so now.
        with suppress(OSError):
            probe.unlink()
        with tempfile.TemporaryFile() as copy:
            with open(copy.fileno(), "wb", closefd=False) as stream:  # Its user may close it.
                yield stream
            copy.seek(0)
            path.upload(copy)
    else:
        (target := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as stream:
            yield stream


def _check_replaceable(path: AnyPath, force: bool) -> None:
    if path.exists() and not force and not _holds_predictions(path):
        raise ValueError(f"{path} exists and holds no predictions; give another --out, or --force")


@contextmanager
def _writer(path: AnyPath, stream: IO[bytes]) -> Iterator[Write]:
    suffix = path.suffix.lower()
    if suffix in _PARQUET_SUFFIXES:
        with _to_parquet(stream) as write:
            yield write
    elif suffix in _COMPRESSIONS:
        with (
            pa.CompressedOutputStream(stream, _COMPRESSIONS[suffix]) as packed,
            to_stream(packed) as write,
        ):
            yield write
    else:
        with to_stream(stream) as write:
            yield write


@contextmanager
def _to_parquet(stream: IO[bytes]) -> Iterator[Write]:
    waiting: list[NDArray[np.float32]] = []
    with pq.ParquetWriter(stream, _SCHEMA, use_dictionary=False) as writer:

        def write_group() -> None:
            writer.write_table(pa.table([pa.chunked_array(waiting, pa.float32())], _SCHEMA))
            waiting.clear()

        def write(values: NDArray[np.float32]) -> None:
            if sum(map(len, waiting)) >= _GROUP_ROWS:
                write_group()
            waiting.append(values)

        yield write
        write_group()


def _holds_predictions(path: AnyPath) -> bool:
    suffix = path.suffix.lower()
    with suppress(OSError, pa.ArrowException), path.open("rb") as file:
        if suffix in _PARQUET_SUFFIXES and path.stat().st_size:
            return bool(pq.read_schema(file).names == [COLUMN])
        with pa.input_stream(file, _COMPRESSIONS.get(suffix)) as stream:
            return stream.read(len(COLUMN) + 1) in (b"", f"{COLUMN}\n".encode())
    return False
