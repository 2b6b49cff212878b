"""What a log's first rows hold, kept as counts and a few examples."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..paths import AnyPath
from ..reading.blocks import FileSequence
from ..reading.cells import Cells
from ..reading.encode import keys_as_written
from ..reading.schema import USUAL_SEPARATORS
from ..threads import count_threads

SAMPLE_ROWS = 100_000
# What else may part the ids of a list, in order of preference.
OTHER_SEPARATORS = ",; "
# Among fewer rows, the ids of a useful column may well be distinct.
MIN_ROWS_TO_BE_UNIQUE = 50
_MARKS = USUAL_SEPARATORS + OTHER_SEPARATORS + ":"
_MOST_MARKED = 1000


@dataclass
class ColumnSample:
    """One column's part of the sample.

    Attributes:
        counts: Those of `Cells.profile`.
        first_file: The same for the first file alone, if the sample has rows of others.
        marked: The first distinct cells that hold a separator or a colon.
        keys: Its keys, for as long as they may be all distinct, or times.
    """

    counts: Counter[str] = field(default_factory=Counter)
    first_file: Counter[str] | None = None
    marked: dict[str, int] = field(default_factory=dict)
    keys: list[NDArray[np.int64]] | None = field(default_factory=list)
    is_weighted: bool = False

    def add(self, cells: Cells, name: str) -> None:
        """Takes in more rows."""
        profile = cells.profile(name, _MARKS)
        width = max(profile["width"], self.counts["width"])
        self.counts.update(profile)
        self.counts["width"] = width
        self.is_weighted |= cells.columns[name].weights is not None
        if len(self.marked) < _MOST_MARKED and any(map(profile.get, _MARKS)):
            found = self.marked | cells.examples(name, _MOST_MARKED, _MARKS.encode())
            self.marked = dict(islice(found.items(), _MOST_MARKED))
        if self.keys is not None and width <= 1:
            self.keys.append(keys := keys_as_written(cells, name))
            unset = profile["zeros"] + profile["minus ones"]
            may_be_times = 2 * profile["epochs"] >= profile["values"] - unset
            if may_be_times or _count_distinct(keys) == len(cells):
                return
        self.keys = None

    @property
    def distinct(self) -> int:
        """The count of its distinct values, if its `keys` were kept; or else 0."""
        return _count_distinct(np.concatenate(self.keys)) if self.keys else 0


def _count_distinct(keys: NDArray[np.int64]) -> int:
    return int(np.count_nonzero(np.diff(np.sort(keys)))) + bool(len(keys))


@dataclass
class Sample:
    """The first `SAMPLE_ROWS` rows.

    Attributes:
        head: The first block's cells.
        second_file: The second file that has rows, if the sample reaches it.
    """

    head: Cells
    rows: int = 0
    columns: defaultdict[str, ColumnSample] = field(
        default_factory=lambda: defaultdict(ColumnSample)
    )
    second_file: AnyPath | None = None

    @classmethod
    def read(
        cls, series: FileSequence, needed: Collection[str], wanted: Container[str] | None
    ) -> Self:
        """Raises if the log has no rows."""
        sample = None
        with (
            closing(series.first_rows(SAMPLE_ROWS, needed, wanted)) as blocks,
            ThreadPoolExecutor(count_threads()) as pool,
        ):
            for cells in blocks:
                sample = sample or cls(cells)
                if sample.second_file is None and cells.path != sample.head.path:
                    sample.second_file = cells.path
                    for column in sample.columns.values():
                        column.first_file = column.counts.copy()
                sample.rows += len(cells)
                columns = [sample.columns[name] for name in cells.columns]
                list(pool.map(ColumnSample.add, columns, [cells] * len(columns), cells.columns))
        if sample is None:
            raise series.no_rows()
        return sample

    @property
    def is_partial(self) -> bool:
        """Whether the log may have more rows."""
        return self.rows == SAMPLE_ROWS

    @property
    def is_weighted(self) -> bool:
        """Whether the format gives its ids weights."""
        return any(column.is_weighted for column in self.columns.values())

    def is_unique(self, name: str) -> bool:
        """Tells whether each row has another value."""
        return self.rows >= MIN_ROWS_TO_BE_UNIQUE and self.columns[name].distinct == self.rows

    def is_two_valued(self, name: str, share: float = 1.0) -> bool:
        """Tells whether that share of the rows has one of two labels."""
        counts = self.columns[name].counts
        ones, negatives = counts["ones"], max(counts["zeros"], counts["minus ones"])
        return (
            counts["width"] == 1
            and min(ones, negatives) > 0
            and ones + negatives >= share * self.rows
        )
