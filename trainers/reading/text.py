"""Reads a text file as blocks of records in UTF-8, whatever its encoding and line ends."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..paths import AnyPath
from . import _reader
from .decoding import LINE_END, Utf8Stream
from .errors import DataError
from .files import File
from .formats import Options

MAX_LINE_BYTES = 1 << 20
# Large enough that the Python work for a block is lost in the parsing, and small enough to cache.
BLOCK_BYTES = 2 << 20
# Short lines must not make a block of more samples than this.
_BLOCK_RECORDS = 1 << 15
_HEAD_LINES = 200

OPEN_QUOTE = 'a quote is not closed; close it, or quote the cell and write the quote in it as ""'
_PROBLEMS = {
    "nul": "found a NUL byte, so this is not plain text; unpack or convert the "
    "file, remove the byte, or give --encoding",
    "long line": f"the line is longer than {MAX_LINE_BYTES:,} bytes; put one row on each line",
    "open quote": OPEN_QUOTE,
}


class RecordFormat(NamedTuple):
    """What a record is.

    Attributes:
        delimiter: If given, a quoted field may hold line ends.
        keeps_empty: Whether a line of bare delimiters is a record.
        has_comments: Whether a line that starts with # is not.
    """

    delimiter: str = ""
    keeps_empty: bool = False
    has_comments: bool = False


@dataclass(frozen=True)
class Records:
    """Consecutive records, without the blank lines between them.

    Attributes:
        data: UTF-8 text.
        spans: `[records, 2]`: where each begins and ends in `data`.
        lines: The line on which each begins, counted from 1.
        first_blank: The first blank line among them, or 0.
    """

    data: NDArray[np.uint8]
    spans: NDArray[np.int32]
    lines: NDArray[np.int64]
    first_blank: int = 0

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> "Records":
        return Records(self.data, np.ascontiguousarray(self.spans[rows]), self.lines[rows])


@dataclass(frozen=True)
class TextBlock:
    """All of a `Block` but its `parse`, which each format of text adds."""

    path: AnyPath
    records: Records

    def __len__(self) -> int:
        return len(self.records)

    def checksum(self) -> int:
        return xxhash.xxh32_intdigest(self.records.data.data)


def read_head(file: File, encoding: str | None) -> dict[int, str]:
    """Returns the first lines that are not blank, by their numbers."""
    with closing(read_records(file, encoding, RecordFormat())) as blocks:
        lines = (
            (int(line), records.data[begin:end].tobytes().decode())
            for records in blocks
            for line, (begin, end) in zip(records.lines, records.spans, strict=True)
        )
        head, size = {}, 0
        for line, text in islice(lines, _HEAD_LINES):
            head[line], size = text, size + len(text)
            if size > MAX_LINE_BYTES:
                break
        return head


def read_rows(
    file: File, options: Options, record_format: RecordFormat, notes: list[str], first_line: int = 1
) -> Generator[Records]:
    """As `read_records`. For a prediction, it notes the first line between rows that gets none."""
    start = f"{file.path}: blank lines are not rows"
    is_owed = options.for_prediction and not any(note.startswith(start) for note in notes)
    with closing(read_records(file, options.encoding, record_format, first_line)) as blocks:
        for records in blocks:
            if is_owed and 0 < (line := records.first_blank) < records.lines[-1]:
                notes.append(f"{start}, and get no prediction. The first is line {line}.")
                is_owed = False
            yield records


def read_records(
    file: File, encoding: str | None, record_format: RecordFormat, first_line: int = 1
) -> Generator[Records]:
    """Yields the records in order. Nothing above `first_line` is a record, or opens a quote."""
    with file.unpacked() as raw:
        stream = Utf8Stream(file.path, raw, encoding)
        data, line, is_last = np.empty(0, np.uint8), 1, False
        while not is_last:
            data, is_last = stream.read_after(data, line, BLOCK_BYTES)
            while line < first_line and (used := _length_of_line(data, is_last)):
                data, line = data[used:], line + 1
            while line >= first_line:
                records, used, line = _cut(file, data, line, is_last, record_format)
                data = data[used:]
                if len(records):
                    yield records
                if len(records) < _BLOCK_RECORDS:
                    break


def _length_of_line(data: NDArray[np.uint8], is_last: bool) -> int:
    """With its line end. It is 0 if the line may go on."""
    end = LINE_END.search(data.data)
    return end.end() if end and (is_last or end.end() < len(data)) else 0


def _cut(
    file: File, data: NDArray[np.uint8], line: int, is_last: bool, record_format: RecordFormat
) -> tuple[Records, int, int]:
    """Returns the whole records at the start of `data`, the bytes they took, and the next line."""
    try:
        spans, lines, used, next_line, blank = _reader.cut(
            data, line, is_last, *record_format, MAX_LINE_BYTES, _BLOCK_RECORDS
        )
    except _reader.Fault as fault:
        raise DataError(file.path, fault.args[2], _PROBLEMS[fault.args[0]]) from None
    return Records(data[:used], spans, lines, blank), used, next_line
