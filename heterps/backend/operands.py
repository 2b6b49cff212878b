"""What the operations take and give.

A class that has the name of a structure in csrc/common has its fields too, and so can be passed
for it. Any further attributes are for the host.
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heterps.backend.structs import PADDING, constant

Arguments = dict[str, Any]
"""A structure's fields, by name."""

ELEMENTS = {torch.float32: "Float32", torch.float16: "Float16", torch.bfloat16: "BFloat16"}
_DTYPES = {dtype: constant(f"kOf{name}") for dtype, name in ELEMENTS.items()}


def torch_name(value: torch.dtype | torch.layout | torch.memory_format | str) -> str:
    """`float16` for `torch.float16`."""
    return str(value).removeprefix("torch.")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def matrix(rows: Tensor, columns_aligned: bool) -> Arguments:
    """A Matrix, whose rows are contiguous."""
    stride, dtype = rows.stride(0), rows.dtype
    aligned = columns_aligned and rows.data_ptr() % (4 * dtype.itemsize) == 0 and stride % 4 == 0
    return {"data": rows, "stride": stride, "aligned": aligned, "dtype": _DTYPES[dtype]}


class RowFormat(NamedTuple):
    """What kernels are specialized on. The names are those of structures in csrc/common."""

    dim: int = 1
    element: str = "Float32"
    rule: str = "SGD"
    """Empty if only a load writes the rows. Only then may the element be "Int8" or "Int4"."""
    ranks: int = 1
    output: str = "Float32"
    """The element of a pool's output, or of its gradient."""

    def with_output(self, dtype: torch.dtype) -> "RowFormat":
        return self if dtype is torch.float32 else self._replace(output=ELEMENTS[dtype])


ANY_FORMAT = RowFormat()


@dataclass(slots=True)
class Bags:
    """Where each bag's keys are. With no offsets, each bag has one key."""

    count: int
    batch: int
    offsets: Tensor | None = None
    """[count + 1], then a Verdict on the lengths, then a GPU's own."""
    hints: int = 0
    """The address of a GPU's."""


class Feature(NamedTuple):
    table: int
    column: int
    pooling: int
    source: int


class FeatureList(NamedTuple):
    """A batch's features as one table group sees them, in device memory."""

    memory: Tensor
    """It starts with all of them, in the batch's order."""
    total: int
    own: int
    """The address of those that the group pools."""
    own_count: int
    each_position: int
    """The address of one that stands for each position alone."""
    pooled: bool
    aligned: bool
    any_mean: bool
    any_cvm: bool

    def unpooled(self) -> "FeatureList":
        each = self.each_position
        return FeatureList(self.memory, self.total, each, 1, each, False, True, False, False)


@dataclass(slots=True)
class Placement:
    """Each position's table and bag, and so its cell in the output."""

    bags: Bags
    tables: Tensor
    bag_of: Tensor | None = None
    features: Tensor | None = None
    """None if the output has a row for each position."""
    divisors: Tensor | None = None
    aligned: bool = True


@dataclass(slots=True)
class KeyList:
    """Keys with their tables: at most `bound`, and `exact` if only the device knows how many."""

    keys: Tensor
    tables: Tensor
    bound: int
    exact: Tensor | None = None

    def size(self) -> int:
        """Waits for the device."""
        return self.bound if self.exact is None else int(self.exact)

    def padded_tables(self) -> Tensor:
        """`bound` of them, with PADDING after the last key."""
        tables = self.tables[: self.bound]
        if self.exact is None:
            return tables
        return tables.where(torch.arange(self.bound, device=tables.device) < self.exact, PADDING)


class Scratch(NamedTuple):
    """A structure that only a GPU's kernels take, and the memory that it points into."""

    fields: Arguments
    memory: Tensor


@dataclass(slots=True)
class Segments:
    """Each unique key's occurrences, of which there are at most `count` in all."""

    count: int
    starts: Tensor
    cells: Tensor
    scales: Tensor | None
    aligned: bool
    pieces: Scratch | None = None
    """A GPU's work list. With none, it takes all segments to be short."""
    common_scale: float = 1.0
    """Of all occurrences, if there are no `scales`."""


class Runs(NamedTuple):
    """What a GPU's deduplication leaves for making segments."""

    runs: Scratch
    pieces: Scratch
    starts: Tensor
    blocks: int


@dataclass(slots=True)
class Unique:
    """Unique keys in order of first occurrence, and each position's place among them."""

    list: KeyList
    inverse: Tensor | None
    first_positions: Tensor
    count: int
    """Of the positions."""
    can_segment: bool
    """That can be done once, since it uses up a GPU's runs."""
    runs: Runs | None = None
    exact: Tensor | None = None
    """The true number of positions, if `count` is only a bound."""


class Located(NamedTuple):
    """Keys with their row numbers, in the table group whose structure is at the address `group`."""

    group: int
    format: RowFormat
    list: KeyList
    rows: Tensor
    entries: Tensor | None = None
    """If `rows` are device slots, the rows' own numbers. If they are of copies, their memory."""
    clock: int = 0
    """When the device slots were given."""


class Listing(enum.IntEnum):
    EVERY_ROW, CHANGED_ROWS = constant("kEveryRow"), constant("kChangedRows")
    REMOVALS = constant("kRemovals")
    """Of keys that were saved. Each is listed once only."""


class KeyCounts(NamedTuple):
    """What a step brings to each unique key, besides its gradient."""

    sums: Tensor | None = None
    """[keys, 1 or 3]: occurrences, show and click."""
    starts: Tensor | None = None
    """Of segments whose lengths are the occurrences, if there are no sums."""
    samples: int = 1

    @property
    def width(self) -> int:
        return 0 if self.sums is None else self.sums.shape[1]


class Absent(enum.IntEnum):
    """What a key with no row reads."""

    ZEROS, INITIAL = constant("kZeros"), constant("kInitial")
    MARKED = constant("kMarked")
    """NaN, which no row holds."""


class Source(NamedTuple):
    """What a pull reads. Position p has the row at inverse[p], or at p with no `inverse`."""

    located: Located
    inverse: Tensor | None = None
    absent: Absent = Absent.ZEROS
    copies: Tensor | None = None
    """Float32 vectors from other ranks, which the rows number in place of the group's own."""
    click_copies: Tensor | None = None
    """Their show and click, likewise."""

    @property
    def format(self) -> RowFormat:
        return self.located.format if self.copies is None else RowFormat(self.located.format.dim)
