"""Reads Parquet, with its columns decoded side by side."""

from collections.abc import Container, Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..threads import ahead_of, count_threads
from . import arrow_cells
from .arrow_cells import ArrowBlock, block_rows, reading, stored_names, wanted_names
from .cells import Block
from .files import File
from .formats import Format, Options

MARK = b"PAR1"
# Without a buffer, pyarrow would hold each column of a whole row group.
_BUFFER_BYTES = 1 << 18
_AHEAD = 2


class ParquetReader:
    """A `Reader` of one file."""

    def __init__(self, file: File, options: Options) -> None:
        self._file, self._options, self.format = file, options, Format.PARQUET
        self.notes: list[str] = []
        self.types: dict[str, str] = {}
        with reading(file, "Parquet") as source, _open(source) as parquet:
            self._stored = stored_names(file.path, parquet.schema_arrow)
            self._columns = max(parquet.metadata.num_columns, 1)
        self.names: tuple[str, ...] | None = tuple(self._stored)

    def blocks(self, wanted: Container[str] | None) -> Generator[Block]:
        columns = wanted_names(self._stored, wanted)
        with (
            reading(self._file, "Parquet", self._columns) as source,
            _open(source) as parquet,
            ExitStack() as stack,
        ):
            about, size = parquet.metadata, self._file.size
            # pyarrow's own threads would wait for the slowest column at the end of each block.
            groups = _balanced_groups(
                columns,
                parquet.schema_arrow,
                count_threads() if about.num_rows > arrow_cells.MOST_BLOCK_ROWS else 1,
            )
            streams = [
                stack.enter_context(closing(ahead_of(_decode(source, group, about), _AHEAD)))
                for group in groups
            ]
            first = 1
            for pieces in _side_by_side(streams):
                yield ArrowBlock(self._file.path, pieces, first, size, self._options)
                first += len(pieces[0])
            if first - 1 != about.num_rows:
                raise pa.ArrowInvalid(f"it has {first - 1:,} of its {about.num_rows:,} rows")


def _open(source: pa.NativeFile, about: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=about,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def _decode(
    source: pa.NativeFile, columns: list[str], about: pq.FileMetaData
) -> Generator[pa.RecordBatch]:
    with _open(source, about) as parquet:
        rows = _block_rows(about)
        yield from filter(len, parquet.iter_batches(rows, columns=columns, use_threads=False))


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
    return block_rows(about.num_columns, group.num_rows, group.total_byte_size)
