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
from .formats import Format, Options, column_name
from .text import RecordFormat, TextBlock, read_rows

_OBJECT = re.compile(r'\s*\{\s*(?:"(?:[^"\\]|\\.)*+"\s*:.*)?\},?\s*')


def is_json_lines(head: dict[int, str]) -> bool:
    """Tells whether at least half of the lines are objects, so that a bad one is reported."""
    return 2 * sum(bool(_OBJECT.fullmatch(line)) for line in head.values()) >= len(head)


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
        spans, lines = self.records.spans, self.records.lines
        text = pa.py_buffer(self.records.data[spans[0, 0] : spans[-1, 1]])
        try:
            table = _read(text, len(self))
        except pa.ArrowException:  # A line is broken, or a key has both numbers and text.
            text = pa.py_buffer("\n".join(map(self._with_texts, range(len(self)))).encode())
            try:
                table = _read(text, len(self))
            except pa.ArrowException as error:
                said, _, row = str(error).partition(" in row ")
                line = int(lines[min(int(row), len(lines) - 1) if row.isdigit() else 0])
                raise DataError(self.path, line, f"{said}; give a key one type") from None
        stored = stored_names(self.path, table.schema)
        arrays = (
            (key, _as_written(text, table, key)) for key in stored.values() if self._wants(key)
        )
        chosen = np.arange(len(self))[rows]
        cells = Cells(self.path, lines[chosen], {})
        add_columns(cells, arrays, chosen, self.options)
        return replace(cells, skipped=frozenset(stored.keys() - cells.columns.keys()))

    def _wants(self, key: str) -> bool:
        return self.wanted is None or column_name(key) in self.wanted

    def _with_texts(self, row: int) -> str:
        """Returns a line without its unwanted values. Its numbers are text, of the same keys."""
        line = self.records.data[slice(*self.records.spans[row])].tobytes()
        try:
            found = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
            return json.dumps(
                {key: value if self._wants(key) else None for key, value in found.items()}
            )
        except (ValueError, AttributeError, RecursionError):
            problem = f"{quote(line)} is not one JSON object; write one on each line"
            raise DataError(self.path, int(self.records.lines[row]), problem) from None


def _read(text: pa.Buffer, rows: int, only: pa.Schema | None = None) -> pa.Table:
    whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    parsing = only and pyarrow.json.ParseOptions(only, unexpected_field_behavior="ignore")
    table = pyarrow.json.read_json(pa.BufferReader(text), whole, parsing)
    if len(table) != rows:
        raise pa.ArrowInvalid(f"{rows:,} lines hold {len(table):,} objects")
    return table


def _as_written(text: pa.Buffer, table: pa.Table, key: str) -> pa.Array:
    """pyarrow takes some text for times, and rounds the whole numbers from 2^63 on."""
    array = table[key].combine_chunks()
    is_list = pa.types.is_list(array.type)
    items = array.flatten() if is_list else array
    if pa.types.is_timestamp(items.type):
        kind = pa.string()
    elif pa.types.is_floating(items.type) and (pc.max(items).as_py() or 0) >= 2**63:
        kind = pa.uint64()
    else:
        return array
    try:
        only = pa.schema({key: pa.list_(kind) if is_list else kind})
        return _read(text, len(table), only)[key].combine_chunks()
    except pa.ArrowException:  # These are floats after all.
        return array
