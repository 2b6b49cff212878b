"""Reads JSON Lines. pyarrow parses each block by itself, so no block's types bind another's."""

import json
import re
from collections.abc import Container, Generator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from .arrow_cells import add_columns, stored_names
from .cells import Block, Cells
from .errors import DataError, quote
from .files import File
from .formats import Format, Options
from .text import RecordFormat, TextBlock, read_rows

_OBJECT = re.compile(r'\s*\{\s*("(?:[^"\\]|\\.)*+"\s*:|\}\s*$)')


def is_json_lines(head: dict[int, str]) -> bool:
    """Tells whether at least half of the lines start an object, so that a bad one is reported."""
    return 2 * sum(bool(_OBJECT.match(line)) for line in head.values()) >= len(head)


class JsonLinesReader:
    """A `Reader` of one object on each line. A line may leave out any key."""

    def __init__(self, file: File, options: Options) -> None:
        self._file, self._options, self.format = file, options, Format.JSONL
        self.names: tuple[str, ...] | None = None
        self.notes: list[str] = []
        self.types: dict[str, str] = {}

    def blocks(self, wanted: Container[str] | None) -> Generator[Block]:
        with closing(read_rows(self._file, self._options, RecordFormat(), self.notes)) as rows:
            for records in rows:
                yield _Block(self._file.path, records, wanted, self._options)


@dataclass(frozen=True)
class _Block(TextBlock):
    wanted: Container[str] | None
    options: Options

    def parse(self, rows: slice) -> Cells:
        table = self._read(None)
        stored = stored_names(self.path, table.schema)
        read = [key for name, key in stored.items() if self.wanted is None or name in self.wanted]
        arrays = ((key, self._as_written(key, table[key].combine_chunks())) for key in read)
        chosen = np.arange(len(self))[rows]
        cells = Cells(self.path, self.records.lines[chosen], {})
        add_columns(cells, arrays, chosen, self.options)
        return replace(cells, skipped=frozenset(stored.keys() - cells.columns.keys()))

    def _as_written(self, key: str, array: pa.Array) -> pa.Array:
        """pyarrow takes some text for times, and rounds the whole numbers from 2^63 on."""
        is_list = pa.types.is_list(array.type)
        items = array.flatten() if is_list else array
        if pa.types.is_timestamp(items.type):
            kind = pa.string()
        elif pa.types.is_floating(items.type) and (pc.max(items).as_py() or 0) >= 2**63:
            kind = pa.uint64()
        else:
            return array
        try:
            table = self._read(pa.schema({key: pa.list_(kind) if is_list else kind}))
        except DataError:  # These are floats after all.
            return array
        return table[key].combine_chunks()

    def _read(self, schema: pa.Schema | None) -> pa.Table:
        spans = self.records.spans
        text = pa.py_buffer(self.records.data[spans[0, 0] : spans[-1, 1]])
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
        only = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
        try:
            table = pyarrow.json.read_json(pa.BufferReader(text), whole, schema and only)
            if len(table) != len(self):
                raise pa.ArrowInvalid(
                    f"{len(self):,} lines from here on hold {len(table):,} objects"
                )
        except pa.ArrowException as error:
            raise self._fault(str(error)) from None
        return table

    def _fault(self, said: str) -> DataError:
        """pyarrow counts objects, so its place is right only if no line before is broken."""
        data, lines = self.records.data, self.records.lines
        for line, (begin, end) in zip(lines.tolist(), self.records.spans, strict=True):
            if not _is_object(text := data[begin:end].tobytes()):
                problem = f"{quote(text)} is not one JSON object; write one on each line"
                return DataError(self.path, line, problem)
        said, _, row = said.partition(" in row ")
        line = lines[min(int(row), len(lines) - 1) if row.isdigit() else 0]
        return DataError(self.path, int(line), f"{said}; give each key values of one type")


def _is_object(text: bytes) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
