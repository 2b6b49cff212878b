"""Reads CSV, TSV, and the logs of Criteo, Avazu, MovieLens and RecBole."""

from collections import Counter, defaultdict
from collections.abc import Container, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from . import _reader
from .cells import Block, Cells, Column, parse_first
from .errors import DataError, quote
from .files import File
from .formats import AVAZU_COLUMNS, Format, Options, is_criteo
from .header import COLONS, Layout, with_one_byte
from .text import OPEN_QUOTE, RecordFormat, TextBlock, read_rows

# Each file's first rows show its decimal mark.
DECIMAL_ROWS = 5000


class DelimitedReader:
    """A `Reader` of a table in text."""

    def __init__(self, file: File, layout: Layout, head: dict[int, str], options: Options) -> None:
        self._file, self._layout, self._options = file, layout, options
        self.names: tuple[str, ...] | None = tuple(filter(None, layout.names))
        self.format, self.notes, self.types = _format_of(layout), [], layout.types
        if above := [text for line, text in head.items() if line < layout.line]:
            more = f" and {len(above) - 1} more lines" if len(above) > 1 else ""
            self.notes.append(
                f"{file.path}: the table starts on line {layout.line}, so {quote(above[0])}{more} "
                "above it is not read."
            )
        # Without a label, a row in which every value is missing is a row like any other.
        is_unlabelled = options.label is not None and options.label not in layout.names
        quoting = "" if layout.delimiter == COLONS else layout.delimiter
        self._cutting = RecordFormat(quoting, keeps_empty=is_unlabelled)
        self._decimals = dict.fromkeys(layout.names, options.decimal)
        if not options.decimal:
            with closing(parse_first(self.blocks(None), DECIMAL_ROWS)) as blocks:
                self._decimals = _find_decimals(_profile(blocks), layout.delimiter)

    def blocks(self, wanted: Container[str] | None) -> Generator[Block]:
        first_line = self._layout.line + self._layout.has_header
        rows = read_rows(self._file, self._options, self._cutting, self.notes, first_line)
        with closing(rows):
            for records in rows:
                yield _Block(self._file.path, records, self._layout, self._decimals)


@dataclass(frozen=True)
class _Block(TextBlock):
    layout: Layout
    decimals: dict[str, str]

    def parse(self, rows: slice) -> Cells:
        records, layout = self.records[rows], self.layout
        width = len(layout.names)
        data, (header, mark) = records.data, with_one_byte(layout.header, layout.delimiter)
        if mark != layout.delimiter:
            data = np.frombuffer(with_one_byte(data.tobytes(), layout.delimiter)[0], np.uint8)
        try:
            text, fields = _reader.split(data, records.spans, mark, width, header)
        except _reader.Fault as fault:
            name, _, row, count = fault.args
            ragged = (
                f"found {count} fields, where {layout} has {width}; complete or remove the row, "
                f"and put quotes around any cell that holds {layout.delimiter!r}"
            )
            again = "the header stands here again; remove it, or give the joined files one by one"
            problem = {"ragged": ragged, "header": again}.get(name, OPEN_QUOTE)
            raise DataError(self.path, int(records.lines[row]), problem) from None

        cells = Cells(self.path, records.lines, {})
        for place, name in enumerate(layout.names):
            column = Column(fields[:, place], text, decimal=self.decimals.get(name, ""))
            if name:
                cells.columns[name] = column
            # A first column without a name is the row number that pandas and R write.
            elif place and (found := _reader.examples(column, 0, len(cells), b"", 1)):
                ((value, row),) = found
                problem = (
                    f"field {place + 1} holds {quote(value)}, but {layout} is blank there; "
                    "name the column"
                )
                raise cells.error(row, problem)
        return cells


def _format_of(layout: Layout) -> Format:
    if is_criteo({*layout.names}):
        return Format.CRITEO
    if {*layout.names} >= {*AVAZU_COLUMNS} - {"id", "click"}:
        return Format.AVAZU
    if layout.delimiter == COLONS:
        return Format.MOVIELENS
    return Format.TSV if layout.delimiter == "\t" else Format.CSV


def _profile(blocks: Iterator[Cells]) -> dict[str, Counter[str]]:
    profiles: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for cells in blocks:
        for name in cells.columns:
            profiles[name].update(cells.profile(name))
    return profiles


def _find_decimals(profiles: dict[str, Counter[str]], delimiter: str) -> dict[str, str]:
    """A number such as 3,9 shows the mark of its column, and of those that show none."""
    shown = {
        name: "." * bool(counts["points"]) + "," * bool(counts["commas"])
        for name, counts in profiles.items()
        if 2 * counts["numbers"] > counts["values"]
    }
    # Between commas, a quoted 1,2 is too likely a list to speak for other columns.
    usual = {*"".join(shown.values())} - {delimiter}
    decimals = {}
    for name, counts in profiles.items():
        marks = shown.get(name) or "".join(usual)
        # Where semicolons part the fields, 1.234 among whole numbers is probably one too.
        is_doubtful = not marks and delimiter == ";" and 0 < counts["fractions"] < counts["numbers"]
        decimals[name] = marks if len(marks) == 1 else "?" * is_doubtful
    return decimals
