"""What every format is parsed into: columns of cells that remember where they came from."""

from collections import Counter
from collections.abc import Collection, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from . import _reader
from .errors import DataError
from .formats import Format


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
    """

    path: Path
    lines: NDArray[np.int64]
    columns: dict[str, Column]
    unit: str = "line"

    def __len__(self) -> int:
        return len(self.lines)

    def error(self, row: int, problem: str) -> DataError:
        """Returns the error for one of these rows."""
        return DataError(self.path, int(self.lines[row]), problem, self.unit)

    def profile(self, name: str, separators: str = "") -> Counter[str]:
        """Returns the counts of `csrc/reader/profile.h`, and of the cells with each separator."""
        return Counter(_reader.profile(self.columns[name], len(self), separators))


class Block(Protocol):
    """Consecutive rows of a file, not yet parsed, so that each rank can parse only its own."""

    @property
    def path(self) -> Path:
        """The file."""

    def __len__(self) -> int: ...

    def checksum(self) -> int:
        """Returns 32 bits by which ranks know that they have read the same."""

    def parse(self, rows: slice) -> Cells:
        """Returns the cells of these rows, or raises `DataError`. Any thread may call it."""


class Reader(Protocol):
    """A file whose layout has been found.

    Attributes:
        format: What it is.
        names: Its columns. None if each line names its own slots.
        notes: What the user should know of how it is read.
    """

    format: Format
    names: tuple[str, ...] | None
    notes: list[str]

    def blocks(self, wanted: Collection[str] | None) -> Generator[Block]:
        """Yields every row in order. Columns that are not `wanted` may be left out."""
