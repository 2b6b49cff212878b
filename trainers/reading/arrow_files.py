"""Reads Arrow's own files and streams. Feather of version 2 is such a file."""

from collections.abc import Container, Generator, Iterator
from contextlib import contextmanager

import pyarrow as pa

from .arrow_cells import ArrowBlock, block_rows, reading, stored_names, wanted_names
from .cells import Block
from .files import File
from .formats import Format, Options

FILE_MARK, STREAM_MARK = b"ARROW1\0", b"\xff\xff\xff\xff"


class ArrowReader:
    """A `Reader` of one file. It holds one of the file's record batches at a time."""

    def __init__(self, file: File, options: Options) -> None:
        self._file, self._options, self.format = file, options, Format.ARROW
        self.notes: list[str] = []
        self.types: dict[str, str] = {}
        with self._opened() as (schema, _):
            self._stored = stored_names(file.path, schema)
        self.names: tuple[str, ...] | None = tuple(self._stored)

    def blocks(self, wanted: Container[str] | None) -> Generator[Block]:
        columns = wanted_names(self._stored, wanted)
        path, size, first = self._file.path, self._file.size, 1
        with self._opened() as (_, batches):
            for whole in batches:
                batch = whole.select(columns)
                batch.validate(full=True)  # The file's offsets go unchecked into native code.
                rows = block_rows(whole.num_columns, len(whole), whole.get_total_buffer_size())
                for start in range(0, len(batch), rows):
                    piece = batch[start : start + rows]
                    yield ArrowBlock(path, [piece], first + start, size, self._options)
                first += len(batch)

    @contextmanager
    def _opened(self) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with reading(self._file, "Arrow") as source:
            if self._file.head.startswith(FILE_MARK):
                file = pa.ipc.open_file(source)
                yield file.schema, map(file.get_batch, range(file.num_record_batches))
            else:
                stream = pa.ipc.open_stream(source)
                yield stream.schema, iter(stream)
