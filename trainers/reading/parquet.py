"""Reads Parquet, so that its values give the keys that they would as text."""

from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from .cells import Block, Cells, Column
from .errors import DataError, quote
from .files import File
from .formats import Format, column_name

# pyarrow decodes a block's columns side by side, and waits for the last: small blocks idle threads.
BLOCK_VALUES = 1 << 20
_MOST_BLOCK_ROWS = 1 << 15
# Without a buffer, pyarrow would hold each column of a whole row group.
_BUFFER_BYTES = 1 << 18
_PANDAS_INDEX = "__index_level_"
_NUMBERS = {
    pa.int64(): np.int64,
    pa.uint64(): np.uint64,
    pa.float64(): np.float64,
    pa.float32(): np.float32,
}


class ParquetReader:
    """A `Reader` of one file."""

    def __init__(self, file: File) -> None:
        self._file, self.format = file, Format.PARQUET
        self.notes: list[str] = []
        with self._opened() as parquet:
            stored = [
                its for its in parquet.schema_arrow.names if not its.startswith(_PANDAS_INDEX)
            ]
        for name, count in Counter(map(column_name, stored)).items():
            if count > 1:
                problem = f"{quote(name)} appears {count} times; give each column its own name"
                raise DataError(file.path, None, problem)
        self._stored = {column_name(name): name for name in stored if column_name(name)}
        self.names: tuple[str, ...] | None = tuple(self._stored)

    def blocks(self, wanted: Collection[str] | None) -> Generator[Block]:
        columns = [its for name, its in self._stored.items() if wanted is None or name in wanted]
        with self._opened() as parquet:
            first, about = 1, parquet.metadata
            size = self._file.location.stat().st_size % 2**32
            for batch in parquet.iter_batches(_block_rows(about), columns=columns):
                if len(batch):
                    yield _Block(self._file.path, batch, first, size)
                first += len(batch)
            if first - 1 != about.num_rows:
                raise pa.ArrowInvalid(f"it has {first - 1:,} of its {about.num_rows:,} rows")

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        self._file.check_unchanged()
        try:
            with pq.ParquetFile(
                pa.OSFile(str(self._file.location)),
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as parquet:
                yield parquet
        except (OSError, UnicodeError, pa.ArrowException) as error:
            problem = f"the file is damaged, cut short or not Parquet ({error})"
            raise DataError(self._file.path, None, problem) from error
        self._file.check_unchanged()


def _block_rows(about: pq.FileMetaData) -> int:
    if not about.num_row_groups:
        return 1
    group = about.row_group(0)
    values = sum(group.column(place).num_values for place in range(group.num_columns))
    return int(
        np.clip(BLOCK_VALUES * group.num_rows // max(values, 1) or 1024, 1, _MOST_BLOCK_ROWS)
    )


@dataclass(frozen=True)
class _Block:
    path: Path
    batch: pa.RecordBatch
    first: int
    file_size: int

    def __len__(self) -> int:
        return len(self.batch)

    def checksum(self) -> int:
        return self.file_size ^ len(self)

    def parse(self, rows: slice) -> Cells:
        chosen = np.arange(len(self))[rows]
        batch = self.batch if len(chosen) == len(self) else self.batch.take(chosen)
        cells = Cells(self.path, self.first + chosen, {}, unit="row")
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            try:
                cells.columns[column_name(name)] = _column(array)
            except pa.ArrowException as error:
                problem = (
                    f"column {quote(name)} is of type {array.type}, which cannot be read as ids "
                    f"or numbers; pass it to --ignore ({error})"
                )
                raise DataError(self.path, None, problem) from error
        return cells


def _column(array: pa.Array) -> Column:
    kind, types = array.type, pa.types
    if kind in _NUMBERS or kind in (pa.string(), pa.binary()):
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
    if types.is_temporal(kind):  # A whole second is written without its fraction.
        texts = pc.replace_substring_regex(texts, r"\.0+(Z?)$", r"\1")
    return _flat(texts)


def _flat(array: pa.Array) -> Column:
    bitmap, *buffers = (np.frombuffer(its or b"", np.uint8) for its in array.buffers())
    valid, start, count = bitmap if array.null_count else None, array.offset, len(array)
    if (dtype := _NUMBERS.get(array.type)) is not None:
        items: NDArray[Any] = np.frombuffer(buffers[0], dtype, start + count)[start:]
        return Column(items, valid=valid, first_bit=start)
    # Each text ends where the next begins.
    spans = np.ndarray((count, 2), np.int32, buffers[0], 4 * start, (4, 4))
    return Column(spans, buffers[1], valid=valid, first_bit=start)
