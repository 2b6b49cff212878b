"""Reads CSV with a header, and raw Criteo, as blocks of rows that parse into text cells."""

import csv
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from . import criteo
from .cells import Cells, DataError, column_name, quote
from .lines import MAX_LINE_BYTES, read_lines

_DELIMITERS = ",\t;|"
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N")


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    names: list[str]  # One for each field of a row; "" where the header leaves it blank.
    has_header: bool
    line: int  # That of the header or, without one, of the first row.

    def __str__(self) -> str:
        return f"the {'header' if self.has_header else 'first row'} (line {self.line})"


@dataclass(frozen=True)
class Block:
    """Consecutive rows of one file, still as lines, so that a rank can parse only its own."""

    path: Path
    layout: _Layout
    lines: pa.Array
    numbers: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def columns(self) -> set[str]:
        """The columns' names."""
        return set(filter(None, self.layout.names))

    def checksum(self) -> int:
        """Returns the CRC-32 of the rows' text."""
        return zlib.crc32(_join(self.lines))

    def parse(self, rows: NDArray[np.int64]) -> Cells:
        """Returns the cells of these rows, counted within the block, or raises `DataError`."""
        lines, numbers = self.lines.take(rows), self.numbers[rows]
        table = _parse(self.path, self.layout, lines, numbers)
        return _name_cells(self.path, self.layout, table, numbers)


def read_delimited(path: Path) -> Iterator[Block]:
    """Yields every row of the file in order, in blocks, or raises `DataError`."""
    layout = None
    rows = 0
    for lines, numbers in read_lines(path):
        if layout is None:
            layout = _detect_layout(path, int(numbers[0]), lines[0].as_py())
            if layout.has_header:
                lines, numbers = lines[1:], numbers[1:]
        if len(lines):
            rows += len(lines)
            yield Block(path, layout, lines, numbers)
    if not rows:
        raise DataError(path, None, "the file has no rows")


def _detect_layout(path: Path, number: int, line: str) -> _Layout:
    try:
        splits = {mark: next(csv.reader([line], delimiter=mark)) for mark in _DELIMITERS}
    except csv.Error as error:
        raise DataError(path, number, f"this is not a header ({error})") from error
    delimiter = max(splits, key=lambda mark: len(splits[mark]))
    names = [column_name(field) for field in splits[delimiter]]

    width = len(criteo.COLUMNS)
    if criteo.resembles_row(names):
        if len(names) >= width and not any(names[width:]):
            return _Layout(
                delimiter, [*criteo.COLUMNS, *names[width:]], has_header=False, line=number
            )
        problem = (
            f"found {len(names)} fields and no header, where raw Criteo has {width}, the first "
            "being the label; a file needs labels, and a header unless it is raw Criteo"
        )
        raise DataError(path, number, problem)
    if len(names) < 2:
        problem = (
            "expected a header of two or more names separated by commas, tabs or semicolons, "
            f"found {quote(line)}; the header must be the first line"
        )
        raise DataError(path, number, problem)
    for name, count in Counter(names).items():
        if name and count > 1:
            problem = f"{quote(name)} appears {count} times; expected a header of distinct names"
            raise DataError(path, number, problem)
    return _Layout(delimiter, names, has_header=True, line=number)


def _join(lines: pa.Array) -> pa.Buffer:
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()


def _parse(path: Path, layout: _Layout, lines: pa.Array, numbers: NDArray[np.int64]) -> pa.Table:
    """Returns a table of strings with exactly one row for each line."""
    _refuse_open_quote(path, layout.delimiter, lines, numbers)
    names = [str(position) for position in range(len(layout.names))]
    if not len(lines):  # pyarrow refuses an empty text.
        return pa.table(dict.fromkeys(names, lines))
    text = _join(lines)
    ragged: list[pyarrow.csv.InvalidRow] = []

    def stop_at(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row)
        return "error"

    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            # Only on one thread does pyarrow know the number of a bad row.
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=text.size + MAX_LINE_BYTES
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, invalid_row_handler=stop_at),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise DataError(path, None, str(error)) from error
        row = ragged[0]
        problem = f"found {row.actual_columns} fields, where {layout} has {row.expected_columns}"
        raise DataError(path, int(numbers[row.number - 1]), problem) from None


def _refuse_open_quote(
    path: Path, delimiter: str, lines: pa.Array, numbers: NDArray[np.int64]
) -> None:
    """pyarrow would let such a quote swallow the rows after it, without a word."""
    opened = '"(?:[^"]|"")*'
    bare = f'(?:[^"{delimiter}][^{delimiter}]*)?'
    pattern = f'^(?:(?:{opened}")?{bare}[{delimiter}])*{opened}$'
    first = pc.index(pc.match_substring_regex(lines, pattern), True).as_py()
    if first >= 0:
        problem = "a quote is not closed; each row must fit on one line"
        raise DataError(path, int(numbers[first]), problem)


def _name_cells(path: Path, layout: _Layout, table: pa.Table, numbers: NDArray[np.int64]) -> Cells:
    missing = pa.array(_MISSING)
    columns = {}
    for position, (name, column) in enumerate(zip(layout.names, table.columns, strict=True)):
        texts = pc.utf8_trim_whitespace(column.combine_chunks())
        texts = pc.if_else(pc.is_in(texts, missing), None, texts)
        if name:
            columns[name] = texts
        # A first column without a name is the row number that pandas and R write.
        elif position > 0 and texts.null_count < len(texts):
            row = pc.index(texts.is_valid(), True).as_py()
            problem = (
                f"field {position + 1} holds {quote(texts[row].as_py())}, but {layout} is blank "
                "there; name the column, or remove any title above the header"
            )
            raise DataError(path, int(numbers[row]), problem)
    return Cells(path, numbers, columns)
