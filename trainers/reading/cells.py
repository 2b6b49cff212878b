"""What every format is parsed into: columns of cells that remember where they came from."""

from collections import Counter
from collections.abc import Container, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..paths import AnyPath
from . import _reader
from .errors import DataError, quote
from .formats import Format

CUT_LIST = "so the list was shortened when it was printed; export it in full"


class Column(NamedTuple):
    """One column of a block, as `csrc/reader/column.h` reads it.

    Attributes:
        items: int64, uint64, float64 or float32; or `[items, 2]`, where each begins and ends in
            `text`.
        text: UTF-8.
        bounds: Where each row's items start, and the last row's end. Without it a row has one.
        weights: One for each item.
        valid: Arrow's bitmap, whose bit `first_bit` is that of the first item.
        decimal: The writer's decimal mark; "" if it is not known, and "?" if 1.234 is in doubt too.
        zero_is_empty: Whether the id 0 stands for none.
    """

    items: NDArray[Any]
    text: NDArray[np.uint8] | None = None
    bounds: NDArray[np.int32] | None = None
    weights: NDArray[np.float32] | None = None
    valid: NDArray[np.uint8] | None = None
    first_bit: int = 0
    decimal: str = ""
    zero_is_empty: bool = False


@dataclass(frozen=True)
class Cells:
    """Rows of one file, in order.

    Attributes:
        path: The file.
        lines: Where each row is in the file, counted from 1.
        columns: By `column_name`. A slot that none of these rows has may be absent.
        unit: What `lines` counts.
        skipped: Columns that these rows name, and that were not wanted.
    """

    path: AnyPath
    lines: NDArray[np.int64]
    columns: dict[str, Column]
    unit: str = "line"
    skipped: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.lines)

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> Self:
        """Returns a row for each text, in a column without a name."""
        cells = [text.encode(errors="surrogateescape") for text in texts]
        ends = np.cumsum([0, *map(len, cells)], dtype=np.int32)
        column = Column(
            np.stack([ends[:-1], ends[1:]], 1), np.frombuffer(b"".join(cells), np.uint8)
        )
        return cls(Path(), np.arange(1, len(ends)), {"": column})

    def first(self, rows: int) -> Self:
        """Returns at most that many of these rows."""
        return replace(self, lines=self.lines[:rows])

    def error(self, row: int, problem: str) -> DataError:
        """Returns the error for one of these rows."""
        return DataError(self.path, int(self.lines[row]), problem, self.unit)

    def profile(self, name: str, marks: str = "") -> Counter[str]:
        """Returns the counts of `csrc/reader/profile.h`, and of the cells that hold each mark."""
        return Counter(_reader.profile(self.columns[name], len(self), marks))

    def examples(self, name: str, most: int, marks: bytes = b"", start: int = 0) -> dict[str, int]:
        """Returns a column's first distinct values from row `start` on, each with its row.

        With `marks`, they are only those that hold one of these bytes.
        """
        found = _reader.examples(self.columns[name], start, len(self), marks, most)
        return {text.decode(errors="surrogateescape"): row for text, row in found}

    def parted(self, name: str, separators: str) -> Self:
        """Returns these rows with one column, whose lists are parted into their items."""
        column = self.columns[name]
        if not separators or column.text is None or column.bounds is not None:
            return replace(self, columns={name: column})
        try:
            spans, bounds = _reader.part(column, len(self), separators)
        except _reader.Fault as fault:
            problem = f"column {quote(name)} holds '...', {CUT_LIST}"
            raise self.error(fault.args[2], problem) from None
        items = Column(spans, column.text, bounds, decimal=column.decimal)
        return replace(self, columns={name: items})


class Block(Protocol):
    """Consecutive rows of a file, not yet parsed, so that each rank can parse only its own."""

    @property
    def path(self) -> AnyPath:
        """The file."""

    def __len__(self) -> int: ...

    def checksum(self) -> int:
        """Returns 32 bits by which ranks know that they have read the same."""

    def parse(self, rows: slice) -> Cells:
        """Returns the cells of these rows, or raises `DataError`. Any thread may call it."""


def parse_first(blocks: Generator[Block], rows: int) -> Generator[Cells]:
    """Yields the cells of at most that many rows, and then closes `blocks`."""
    with closing(blocks):
        while rows and (block := next(blocks, None)) is not None:
            yield (cells := block.parse(slice(rows)))
            rows -= len(cells)


class Reader(Protocol):
    """A file whose layout has been found.

    Attributes:
        format: What it is.
        names: Its columns. None if each line names its own slots.
        notes: What the user should know of how it is read.
        types: Those that a header gives its columns, as RecBole's does.
    """

    format: Format
    names: tuple[str, ...] | None
    notes: list[str]
    types: dict[str, str]

    def blocks(self, wanted: Container[str] | None) -> Generator[Block]:
        """Yields every row in order. Columns that are not `wanted` may be left out."""
