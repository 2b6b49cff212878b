"""Finds a table's delimiter, and its header among the titles and notes that may stand above it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import AnyStr

from ..paths import AnyPath
from . import _reader
from .errors import DataError, quote, require_distinct
from .formats import (
    AVAZU_COLUMNS,
    CRITEO_COUNTS,
    CRITEO_IDS,
    LABEL_NAMES,
    MOVIELENS_COLUMNS,
    POSSIBLE_LABEL_NAMES,
    RATING_NAMES,
    Format,
    Options,
    column_name,
)

COLONS = "::"
# The native code parts fields at one byte. With a space after it, it takes the colons' room.
_ONE_BYTE = "\x1f"
# Of two that fit equally, the first is less likely to stand inside a cell.
_DELIMITERS = ("\t", ";", ",", "|", COLONS)
_OF_FORMATS = {Format.TSV: ("\t",), Format.MOVIELENS: (COLONS,)}
_TYPED_NAME = re.compile(r"(.+):(token|float|token_seq|float_seq)")
_USUAL_NAMES = frozenset({*LABEL_NAMES, *POSSIBLE_LABEL_NAMES, *RATING_NAMES})
_VALUE = re.compile(r"[+-]?([0-9]++[.,]?[0-9]*+|[.,][0-9]++)(e[+-]?[0-9]+)?|true|false|yes|no")
_COUNT = re.compile(r"[+-]?[0-9.,]*")
_HEX_ID = re.compile(r"[0-9a-f]{8}")

_Rows = dict[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """How the fields of a file's rows are parted and named.

    Attributes:
        names: One for each field; "" where the header leaves it blank.
        line: That of the header or, without one, of the first row.
        header: Its text.
        types: Those that follow the names in RecBole's header, as in `user_id:token`.
    """

    delimiter: str
    names: tuple[str, ...]
    line: int
    header: str = ""
    types: dict[str, str] = field(default_factory=dict)

    @property
    def has_header(self) -> bool:
        """Whether `line` is no row."""
        return bool(self.header)

    def __str__(self) -> str:
        return f"the header (line {self.line})" if self.has_header else "each row"


def with_one_byte(text: AnyStr, delimiter: str) -> tuple[AnyStr, str]:
    """Returns text of the same length, and the one character that parts its fields."""
    if delimiter != COLONS:
        return text, delimiter
    if isinstance(text, str):
        return text.replace(COLONS, f"{_ONE_BYTE} "), _ONE_BYTE
    return text.replace(COLONS.encode(), f"{_ONE_BYTE} ".encode()), _ONE_BYTE


class Head:
    """A file's first lines, split at each possible delimiter."""

    def __init__(self, path: AnyPath, lines: dict[int, str], options: Options) -> None:
        self._path, self._lines, self._options = path, lines, options
        self._splits: dict[str, _Rows] = {
            mark: {
                number: list(map(column_name, _reader.split_line(*with_one_byte(line, mark))))
                for number, line in lines.items()
            }
            for mark in _OF_FORMATS.get(options.format or Format.CSV, _DELIMITERS)
        }

    def named_layout(self) -> Layout | None:
        """Returns that of the line with the most names that a header should have, if any has."""
        found = max(self._named_lines(), key=lambda candidate: candidate[0], default=None)
        return found and self._with_header(*found[1:])

    def other_layout(self) -> Layout:
        """Returns that of a file with no header, or with one of unknown names."""

        def fit(mark: str) -> tuple[bool, int, int]:
            lines, width = _agreement(self._splits[mark])
            return width == len(self._options.names_for(width)), lines, width

        mark = max(self._splits, key=fit)
        rows, width = self._splits[mark], _agreement(self._splits[mark])[1]
        # A title has fewer fields than most lines. A row that is cut short is not a title.
        line = next(
            number for number, row in rows.items() if len(row) >= max(width - 1, min(width, 2))
        )
        numbered = rows[line][not rows[line][0] :]
        if len(numbered) > 2 and numbered == [*map(str, range(len(numbered)))]:
            return self._with_numbered_header(mark, line)
        usual = (
            (number, self._usual_columns(row)) for number, row in rows.items() if number >= line
        )
        start, names = next((candidate for candidate in usual if candidate[1]), (line, ()))
        if self._options.columns:
            start, names = line, self._options.names_for(width)
        elif mark == COLONS and all(map(_VALUE.fullmatch, rows[line])):
            start, names = line, self._movielens_columns(width)
        if names:
            first = next(n for n, row in rows.items() if n == start or _VALUE.fullmatch(row[0]))
            return Layout(mark, names, first)
        if width < 2:
            problem = (
                "expected a header of two or more names separated by commas, tabs or semicolons, "
                f"found {quote(self._lines[line])}; for another format, give --format"
            )
            raise DataError(self._path, line, problem)
        # A row of groups' names is mostly blank. A first column of row numbers has no name.
        used = {place for row in rows.values() for place, cell in enumerate(row) if cell}
        for number, row in rows.items():
            filled = [cell for cell in row if cell]
            is_full = len(filled) >= max(2, min(len(used), width) - 1)
            if any(map(_VALUE.fullmatch, filled)):
                if is_full or _VALUE.fullmatch(row[0]):
                    break
            elif is_full:
                return self._with_header(mark, number)
        problem = (
            f"expected a header, found {quote(self._lines[line])}; name the columns on the first "
            "line or with --columns, or give --label if this is the header"
        )
        raise DataError(self._path, line, problem)

    def _named_lines(self) -> Iterator[tuple[tuple[int, int], str, int]]:
        for mark, rows in self._splits.items():
            numbers = list(rows)
            for place, (number, row) in enumerate(rows.items()):
                below = [rows[later] for later in numbers[place + 1 : place + 4]]
                fits_below = not below or any(len(row) > 1 for row in below)
                is_wide = sum(map(bool, row)) > 1 and fits_below
                if (is_wide or not place) and (count := self._count_names(row, below, not place)):
                    yield (count * (1 + is_wide), -number), mark, number

    def _count_names(self, row: list[str], below: list[list[str]], is_first: bool) -> int:
        """Returns 0 for a row of data, although a cell of one can be "click" or "item"."""
        given, cells = {*self._options.columns}, {*row}
        expected = given | self._options.expected
        known = cells & expected
        if given:
            return len(known) * (2 * len(known) > len(given))
        if all(map(_TYPED_NAME.fullmatch, row)):
            return len(row)
        has_values = any(map(_VALUE.fullmatch, cells))
        labels = {
            name
            for place, name in enumerate(row)
            if name in _USUAL_NAMES
            and (_is_above_value(place, below) or (is_first and not has_values))
        }
        # Columns may be named by numbers. Then the header is the first line, or has them all.
        is_sure = labels or (
            2 * len(known) > len(expected) and (is_first or len(known) == len(row))
        )
        return len(known | labels) if is_sure or not has_values else 0

    def _usual_columns(self, row: list[str]) -> tuple[str, ...]:
        """Criteo's or Avazu's, with or without the label, if the row is one of theirs."""
        chosen = self._options.format
        if chosen is Format.CRITEO or (chosen is not Format.AVAZU and _resembles_criteo(row)):
            names, label = ("label", *CRITEO_COUNTS, *CRITEO_IDS), "label"
        elif chosen is Format.AVAZU or _resembles_avazu(row):
            names, label = AVAZU_COLUMNS, "click"
        else:
            return ()
        # Of 40 fields, the last may be a trailing tab: then the ids start a field earlier.
        is_early = len(row) > len(CRITEO_COUNTS) and _is_hex(row[len(CRITEO_COUNTS)])
        if len(row) == len(names) - 1 or (label == "label" and is_early and not row[-1]):
            return tuple(name for name in names if name != label)
        return names

    def _movielens_columns(self, width: int) -> tuple[str, ...]:
        """Rows to predict may lack the rating, and then the time too."""
        if width == len(MOVIELENS_COLUMNS):
            return MOVIELENS_COLUMNS
        is_unrated = self._options.for_prediction and width < len(MOVIELENS_COLUMNS)
        return tuple(name for name in MOVIELENS_COLUMNS if name != "rating")[: width * is_unrated]

    def _with_header(self, mark: str, line: int) -> Layout:
        names = list(self._splits[mark][line])
        while not names[-1]:
            names.pop()
        # R's write.table gives each row a name, and that column none.
        below = [row for number, row in self._splits[mark].items() if number > line]
        if {*map(len, below)} == {len(names) + 1} and any(row[-1] for row in below):
            firsts = [row[0] for row in below]
            is_quoted = self._lines[line].startswith('"') and len({*firsts}) == len(firsts)
            if is_quoted or (len(below) > 1 and firsts == [*map(str, range(1, len(below) + 1))]):
                names.insert(0, "")
        types = {}
        for place, name in enumerate(names):
            if typed := _TYPED_NAME.fullmatch(name):
                # An option or a saved model may know the column by the header's whole cell.
                names[place] = name if name in self._options.expected else typed[1]
                types[names[place]] = typed[2]
        require_distinct(self._path, line, filter(None, names))
        return Layout(mark, tuple(names), line, self._lines[line], types)

    def _with_numbered_header(self, mark: str, line: int) -> Layout:
        """pandas numbers the columns that it read without names."""
        layout = self._with_header(mark, line)
        skipped = not layout.names[0]
        first = next((row for number, row in self._splits[mark].items() if number > line), [])
        names = self._options.names_for(len(layout.names) - skipped) or self._usual_columns(
            first[skipped:]
        )
        return replace(layout, names=("",) * skipped + names) if names else layout


def _agreement(rows: _Rows) -> tuple[int, int]:
    """Returns how many lines have the commonest number of fields above 1, and that number."""
    widths = Counter(len(row) for row in rows.values() if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _is_above_value(place: int, below: list[list[str]]) -> bool:
    return any(place < len(row) and _VALUE.fullmatch(row[place]) for row in below)


def _is_hex(cell: str) -> bool:
    return bool(_HEX_ID.fullmatch(cell)) and not cell.isdigit()


def _resembles_criteo(row: list[str]) -> bool:
    """The test is loose, so that a fault in the first row is reported as a fault in a row."""
    leading, rest = row[: len(CRITEO_COUNTS)], row[len(CRITEO_COUNTS) :]
    counts = sum(_COUNT.fullmatch(cell) is not None for cell in leading)
    has_ids = any(map(_HEX_ID.fullmatch, rest)) or (leading[0] in ("0", "1") and not any(rest[1:]))
    return counts > len(CRITEO_COUNTS) - 3 and has_ids and len(rest) >= len(CRITEO_IDS)


def _resembles_avazu(row: list[str]) -> bool:
    labels = len(row) - (len(AVAZU_COLUMNS) - 1)
    if labels not in (0, 1):
        return False
    hour, ids = row[1 + labels], row[4 + labels : 13 + labels]
    return len(hour) == 8 and hour.isdigit() and all(map(_HEX_ID.fullmatch, ids))
