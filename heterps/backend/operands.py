"""What the operations take and give. `words()` is the matching structure of csrc/common."""

import enum
import functools
import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.structs import FEATURE_BYTES, PADDING

Words = tuple[int, ...]

ELEMENTS = {torch.float32: "Float32", torch.float16: "Float16", torch.bfloat16: "BFloat16"}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.lru_cache(maxsize=16)
def _float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def matrix_words(matrix: Tensor, columns_aligned: bool) -> Words:
    """A float32 matrix whose rows are contiguous."""
    data, stride = matrix.data_ptr(), matrix.stride(0)
    return data, stride, columns_aligned and data % 16 == 0 and stride % 4 == 0


class RowFormat(NamedTuple):
    """What kernels are specialized on. The names are those of structures in csrc/common."""

    dim: int = 1
    element: str = "Float32"
    rule: str = "SGD"
    ranks: int = 1


ANY_FORMAT = RowFormat()


@dataclass(slots=True)
class Bags:
    """Where each bag's keys are. With no offsets, each bag has one key."""

    count: int
    batch: int
    offsets: Tensor | None = None
    """[count + 1], then a flag that is set if the lengths were bad, then the backend's own."""
    hints: int = 0
    """The address of a GPU's."""

    def words(self) -> Words:
        return address(self.offsets), self.count, self.batch


@dataclass(slots=True)
class Features:
    """A batch's features as one store sees them: all of them, then the ones that it pools."""

    packed: Tensor
    count: int
    own_count: int
    pooled: bool
    any_mean: bool
    aligned: bool
    any_cvm: bool = False

    def own_words(self) -> Words:
        return self.packed.data_ptr() + FEATURE_BYTES * self.count, self.own_count

    def unpooled(self) -> "Features":
        """Pools nothing, through the last entry, which stands for each position alone."""
        return Features(self.packed, self.packed.nbytes // FEATURE_BYTES - 1, 1, False, False, True)


@dataclass(slots=True)
class Placement:
    """Each position's table and bag, and so its cell in the output."""

    bags: Bags
    features: Features
    tables: Tensor
    bag_of: Tensor | None
    divisors: Tensor | None = None

    def words(self) -> Words:
        features = self.features.packed.data_ptr() if self.features.pooled else 0
        return *self.bags.words(), address(self.bag_of), features, address(self.divisors)


@dataclass(slots=True)
class KeyList:
    """Keys with their tables: at most `bound`, and `exact` if only the device knows how many."""

    keys: Tensor
    tables: Tensor
    bound: int
    exact: Tensor | None = None

    def words(self) -> Words:
        return self.keys.data_ptr(), self.tables.data_ptr(), address(self.exact), self.bound

    def size(self) -> int:
        """Waits for the device."""
        return self.bound if self.exact is None else int(self.exact)

    def padded_tables(self) -> Tensor:
        """`bound` of them, with PADDING after the last key."""
        tables = self.tables[: self.bound]
        if self.exact is None:
            return tables
        return tables.where(torch.arange(self.bound, device=tables.device) < self.exact, PADDING)


class Runs(NamedTuple):
    """What a GPU's deduplication leaves for grouping. See csrc/cuda/runs.cuh."""

    memory: tuple[Tensor, Tensor | None]
    words: Words
    blocks: int
    starts: Tensor
    pieces: "Pieces"


class Pieces(NamedTuple):
    """A GPU's work list for some segments, and the memory that holds it."""

    memory: Tensor
    words: Words


@dataclass(slots=True)
class Distinct:
    """Distinct keys in order of first occurrence, and each position's place among them."""

    list: KeyList
    restore: Tensor
    first_positions: Tensor
    count: int
    """Of the positions."""
    groups: bool
    """Whether it can be grouped. That can be done once, since it uses up a GPU's runs."""
    runs: Runs | None = None


class Rows(NamedTuple):
    """Keys with their row numbers, in the store at the address `store`."""

    store: int
    format: RowFormat
    keys: KeyList
    numbers: Tensor
    entries: Tensor | None = None
    """If the numbers are frames, the rows' own. If they are of copies, the copies' memory."""
    clock: int = 0
    """When the frames were given."""

    def words(self) -> Words:
        return self.store, *self.keys.words(), self.numbers.data_ptr()


class Listing(enum.IntEnum):
    EVERY_ROW = 0
    CHANGED_ROWS = 1
    REMOVALS = 2
    """Of keys that were saved. Each is listed once only."""


class Tally(NamedTuple):
    """What a step brings to each distinct key, besides its gradient."""

    sums: Tensor | None = None
    """[keys, 1 or 3]: occurrences, show and click."""
    starts: Tensor | None = None
    """Of segments whose lengths are the occurrences, if there are no sums."""
    samples: int = 1

    def words(self) -> Words:
        width = 0 if self.sums is None else self.sums.shape[1]
        return address(self.sums), width, address(self.starts), self.samples


class Absent(enum.IntEnum):
    """What a key with no row reads."""

    ZEROS = 0
    INITIAL = 1
    MARKED = 2
    """NaN, which no row holds."""


class Source(NamedTuple):
    """What a pull reads. Position p has the row at restore[p], or at p with no `restore`."""

    rows: Rows
    restore: Tensor | None
    absent: Absent = Absent.ZEROS
    copies: Tensor | None = None
    """Float32 vectors from other ranks, which the rows number in place of the store's own."""
    click_copies: Tensor | None = None
    """Their show and click, likewise."""
    noted: Tensor | None = None
    """Where a pool writes the row that it has found for each position. See direct.py."""

    @property
    def format(self) -> RowFormat:
        return self.rows.format if self.copies is None else RowFormat(self.rows.format.dim)

    def words(self) -> Words:
        return *self.rows.words(), address(self.restore), self.absent, address(self.copies)

    @staticmethod
    def words_in_order(copies: Tensor) -> Words:
        """A source with no store, keys or rows."""
        return *(0,) * 8, copies.data_ptr()


@dataclass(slots=True)
class Segments:
    """Each distinct key's occurrences. With no `pieces`, a GPU takes them all to be short."""

    count: int
    starts: Tensor
    cells: Tensor
    scales: Tensor | None
    aligned: bool
    pieces: Pieces | None = None
    common_scale: float = 1.0
    """Of all occurrences, if there are no `scales`."""

    def words(self) -> Words:
        scales = address(self.scales), _float_bits(self.common_scale)
        return self.starts.data_ptr(), self.cells.data_ptr(), *scales
