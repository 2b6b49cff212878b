"""Some distinct ids of each column, from the first rows of one file."""

from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..paths import AnyPath
from ..reading.blocks import FileSequence
from ..reading.cells import Cells
from ..reading.encode import keys_as_written
from ..reading.errors import DataError
from ..reading.formats import Format
from ..reading.schema import Schema

_MOST_IDS = 200
_PAST_ASCII = bytes(range(0x80, 0x100))


@dataclass
class ColumnExcerpt:
    """One column's part of an excerpt, with its lists parted as the model parts them.

    Attributes:
        ids: The first distinct ids, and the first that are not ASCII, each with its line.
        counts: Those of `Cells.profile`, if they were asked for.
        keys: All of its keys, likewise.
    """

    ids: dict[str, int] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    keys: list[NDArray[np.int64]] = field(default_factory=list)

    def add_ids(self, cells: Cells, name: str, start: int) -> None:
        """Takes in those of more rows, while it has room."""
        accented = sum(not text.isascii() for text in self.ids)
        for marks, count in (b"", len(self.ids) - accented), (_PAST_ASCII, accented):
            if count < _MOST_IDS:
                for text, row in cells.examples(name, _MOST_IDS, marks, start).items():
                    self.ids.setdefault(text, int(cells.lines[row]))


@dataclass
class Excerpt:
    """The model's columns in one file. A column that none of the rows names is absent.

    Attributes:
        unit: What the file's rows are counted in.
    """

    path: AnyPath
    format: Format
    rows: int = 0
    first_line: int = 0
    unit: str = "line"
    columns: dict[str, ColumnExcerpt] = field(default_factory=dict)

    @classmethod
    def in_full(
        cls, blocks: Iterable[Cells], schema: Schema, *, counted: bool = True
    ) -> Self | None:
        """Returns that of all these rows of one file, with its keys; None without rows."""
        excerpt = None
        for cells in blocks:
            excerpt = excerpt or cls(cells.path, schema.format)
            for name, column, items in excerpt.add(cells, schema):
                if counted:
                    column.counts.update(items.profile(name))
                if column.ids:
                    column.keys.append(keys_as_written(items, name))
        return excerpt

    @classmethod
    def of_both_ends(cls, file: FileSequence, schema: Schema, rows: int) -> list[Self]:
        """Returns that of a file's first `rows`, and one of the last of those if they are many.

        The second shows a file that was joined from two exports.
        """
        found, reader = file.first()
        first, last, cells = cls(found.path, reader.format), cls(found.path, reader.format), None
        with closing(file.first_rows(rows, schema.inputs, schema.inputs)) as blocks:
            for cells in blocks:
                first.add(cells, schema)
        if cells is None or first.rows < 2 * _MOST_IDS:
            return [first]
        last.add(cells, schema, start=max(len(cells) - _MOST_IDS, 0))
        return [first, last]

    def add(
        self, cells: Cells, schema: Schema, start: int = 0
    ) -> list[tuple[str, ColumnExcerpt, Cells]]:
        """Takes in the rows from `start` on, and returns each column with its items."""
        self.first_line = self.first_line or int(cells.lines[start])
        self.rows, self.unit, added = self.rows + len(cells) - start, cells.unit, []
        for name, feature in {each.column: each for each in schema.features}.items():
            if name in cells.columns:
                column = self.columns.setdefault(name, ColumnExcerpt())
                items = cells.parted(name, feature.separators)
                if feature.has_ids:
                    column.add_ids(items, name, start)
                added.append((name, column, items))
        return added

    def error(self, name: str, id: str, problem: str) -> DataError:
        """Returns the error for the first row that has this id."""
        return DataError(self.path, self.columns[name].ids[id], problem, self.unit)
