"""Some distinct ids of each column, from the first rows of one file."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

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

    def add_ids(self, cells: Cells, name: str) -> None:
        """Takes in those of more rows, while it has room."""
        accented = sum(not text.isascii() for text in self.ids)
        for marks, count in (b"", len(self.ids) - accented), (_PAST_ASCII, accented):
            if count < _MOST_IDS:
                for text, row in cells.examples(name, _MOST_IDS, marks).items():
                    self.ids.setdefault(text, int(cells.lines[row]))


@dataclass
class Excerpt:
    """The model's columns in one file. A column that none of the rows names is absent.

    Attributes:
        unit: What the file's rows are counted in.
    """

    path: Path
    format: Format
    rows: int = 0
    first_line: int = 0
    unit: str = "line"
    columns: dict[str, ColumnExcerpt] = field(default_factory=dict)

    @classmethod
    def read(cls, file: FileSequence, schema: Schema, rows: int, *, in_full: bool = False) -> Self:
        """Reads the first `rows` of a sequence of one file. Only `in_full` has counts and keys."""
        excerpt = cls(file.first()[0].path, file.first()[1].format)
        with closing(file.first_rows(rows, schema.inputs, schema.inputs)) as blocks:
            for cells in blocks:
                excerpt.add(cells, schema, in_full=in_full)
        return excerpt

    def add(self, cells: Cells, schema: Schema, *, in_full: bool) -> None:
        """Takes in the next rows."""
        self.first_line = self.first_line or int(cells.lines[0])
        self.rows, self.unit = self.rows + len(cells), cells.unit
        for name, feature in {each.column: each for each in schema.features}.items():
            if name in cells.columns:
                column = self.columns.setdefault(name, ColumnExcerpt())
                items = cells.parted(name, feature.separators)
                if in_full:
                    column.counts.update(items.profile(name))
                if feature.has_ids:
                    column.add_ids(items, name)
                    column.keys += [keys_as_written(items, name)] if in_full else []

    def error(self, name: str, id: str, problem: str) -> DataError:
        """Returns the error for the first row that has this id."""
        return DataError(self.path, self.columns[name].ids[id], problem, self.unit)
