"""Reads Parquet, so that its values give the keys that they would as text."""

from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..threads import ahead_of, count_threads
from .cells import Block, Cells, Column
from .errors import DataError, quote, require_distinct
from .files import File
from .formats import Format, Options, column_name

# Python does some work for each column of a block.
BLOCK_VALUES = 1 << 20
_MOST_BLOCK_ROWS = 1 << 15
# Without a buffer, pyarrow would hold each column of a whole row group.
_BUFFER_BYTES = 1 << 18
_AHEAD = 2
_PANDAS_INDEX = "__index_level_"
# The types that are read as they are, by their ids, which are far quicker to look up.
_FLAT = {
    pa.int64().id: np.int64,
    pa.uint64().id: np.uint64,
    pa.float64().id: np.float64,
    pa.float32().id: np.float32,
    pa.string().id: None,
    pa.binary().id: None,
}


class ParquetReader:
    """A `Reader` of one file."""

    def __init__(self, file: File, options: Options) -> None:
        self._file, self._decimal, self.format = file, options.decimal, Format.PARQUET
        self.notes: list[str] = []
        with self._opened() as parquet:
            stored = [
                name for name in parquet.schema_arrow.names if not name.startswith(_PANDAS_INDEX)
            ]
        require_distinct(file.path, None, map(column_name, stored))
        self._stored = {column_name(name): name for name in stored if column_name(name)}
        self.names: tuple[str, ...] | None = tuple(self._stored)

    def blocks(self, wanted: Collection[str] | None) -> Generator[Block]:
        columns = [
            stored for name, stored in self._stored.items() if wanted is None or name in wanted
        ]
        with self._opened() as parquet, ExitStack() as stack:
            about, size = parquet.metadata, self._file.location.stat().st_size % 2**32
            # pyarrow's own threads would wait for the slowest column at the end of each block.
            groups = _balanced_groups(
                columns,
                parquet.schema_arrow,
                count_threads() if about.num_rows > _MOST_BLOCK_ROWS else 1,
            )
            streams = [
                stack.enter_context(closing(ahead_of(self._decode(group, about), _AHEAD)))
                for group in groups
            ]
            first = 1
            for pieces in _side_by_side(streams):
                yield _Block(self._file.path, pieces, first, size, self._decimal)
                first += len(pieces[0])
            if first - 1 != about.num_rows:
                raise pa.ArrowInvalid(f"it has {first - 1:,} of its {about.num_rows:,} rows")

    def _decode(self, columns: list[str], about: pq.FileMetaData) -> Generator[pa.RecordBatch]:
        with self._opened(about) as parquet:
            rows = _block_rows(about)
            yield from filter(len, parquet.iter_batches(rows, columns=columns, use_threads=False))

    @contextmanager
    def _opened(self, about: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
        self._file.check_unchanged()
        try:
            with pq.ParquetFile(
                pa.OSFile(str(self._file.location)),
                metadata=about,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as parquet:
                yield parquet
        except (OSError, UnicodeError, pa.ArrowException) as error:
            problem = f"the file is damaged, cut short or not Parquet ({error})"
            raise DataError(self._file.path, None, problem) from error
        self._file.check_unchanged()


def _balanced_groups(columns: list[str], schema: pa.Schema, most: int) -> list[list[str]]:
    """Returns groups that take about equally long to decode: lists are slowest, and then text."""
    kinds = {field.name: field.type for field in schema}
    order = sorted(
        columns, key=lambda name: (pa.types.is_primitive(kinds[name]), -kinds[name].num_fields)
    )
    return [order[first::most] for first in range(min(most, len(order)))]


def _side_by_side(streams: list[Generator[pa.RecordBatch]]) -> Iterator[list[pa.RecordBatch]]:
    """Yields equally long pieces. A dictionary ends its stream's batch with each row group."""
    left: list[Any] = [next(stream, None) for stream in streams]
    while left and all(batch is not None for batch in left):
        rows = min(map(len, left))
        yield [batch if len(batch) == rows else batch[:rows] for batch in left]
        left = [
            next(stream, None) if len(batch) == rows else batch[rows:]
            for batch, stream in zip(left, streams, strict=True)
        ]


def _block_rows(about: pq.FileMetaData) -> int:
    """It asks nothing of single columns, since pyarrow ends the process if that part is damaged."""
    if not about.num_row_groups:
        return 1
    group = about.row_group(0)
    values = max(about.num_columns, group.total_byte_size // max(4 * group.num_rows, 1))
    return int(np.clip(BLOCK_VALUES // values, 1, _MOST_BLOCK_ROWS))


@dataclass(frozen=True)
class _Block:
    path: Path
    pieces: list[pa.RecordBatch]
    first: int
    file_size: int
    decimal: str

    def __len__(self) -> int:
        return len(self.pieces[0])

    def checksum(self) -> int:
        return self.file_size ^ len(self)

    def parse(self, rows: slice) -> Cells:
        chosen = np.arange(len(self))[rows]
        pieces = [
            piece if len(chosen) == len(self) else piece.take(chosen) for piece in self.pieces
        ]
        cells = Cells(self.path, self.first + chosen, {}, unit="row")
        named = (zip(piece.schema.names, piece.columns, strict=True) for piece in pieces)
        for name, array in chain.from_iterable(named):
            try:
                column = _column(array)
            except pa.ArrowException as error:
                problem = (
                    f"column {quote(name)} is of type {array.type}, which cannot be read as ids "
                    f"or numbers; pass it to --ignore ({error})"
                )
                raise DataError(self.path, None, problem) from error
            if self.decimal:
                column = column._replace(decimal=self.decimal)
            cells.columns[column_name(name)] = column
        return cells


def _column(array: pa.Array) -> Column:
    kind, types = array.type, pa.types
    if kind.id in _FLAT:
        return _flat(array)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        if types.is_nested(kind.value_type):
            raise pa.ArrowNotImplementedError("a list may hold only plain values")
        bounds = np.zeros(len(array) + 1, np.int32)
        np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy(), out=bounds[1:])
        return _column(array.flatten())._replace(bounds=bounds)
    if types.is_dictionary(kind):
        return _column(array.dictionary_decode())
    if isinstance(array, pa.ExtensionArray):
        return _column(array.storage)
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind):
        return _flat(array.cast(pa.int64()))
    if types.is_float16(kind):
        return _flat(array.cast(pa.float32()))
    if types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return _flat(array.cast(pa.binary()))
    texts = array.cast(pa.string())
    if types.is_time(kind):  # A whole second is written without its fraction.
        texts = pc.replace_substring_regex(texts, r"\.0+$", "")
    return _flat(texts)


def _flat(array: pa.Array) -> Column:
    bitmap, *buffers = (np.frombuffer(buffer or b"", np.uint8) for buffer in array.buffers())
    valid, start, count = bitmap if array.null_count else None, array.offset, len(array)
    if (dtype := _FLAT[array.type.id]) is not None:
        items: NDArray[Any] = np.frombuffer(buffers[0], dtype, start + count)[start:]
        return Column(items, valid=valid, first_bit=start)
    # Each text ends where the next begins.
    spans = np.ndarray((count, 2), np.int32, buffers[0], 4 * start, (4, 4))
    return Column(spans, buffers[1], valid=valid, first_bit=start)
