"""The tier that every table group has. tiered.py adds host memory and the disk to it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from heterps.backend import Backend, index_ops, tier_ops
from heterps.backend.operands import KeyList, Located
from heterps.table.capacity import Capacity
from heterps.table.index import Index, Listed
from heterps.table.layout import MARKS, Column
from heterps.table.storage import Demand, IndexSize, Need, Tier


@dataclasses.dataclass
class Usage:
    """One group's, of one tier. The bytes leave out its index."""

    rows: int = 0
    bytes: int = 0
    hits: int = 0
    fetched: int = 0
    written: int = 0


class Fetch(NamedTuple):
    """What is left to do, to bring some rows to the device ahead of their lookup."""

    move: Callable[[], None] | None = None
    """Must come next. It does not wait, and may run beside an update of the latest lookups."""
    waiting: Callable[[], None] | None = None
    """Waits for the device or the disk, and may be left out."""


class DeviceTier:
    """By itself, it has all rows. A row's number is where kernels find its vector and state."""

    def __init__(self, index: Index, capacity: Capacity) -> None:
        self.index, self._capacity, self._backend = index, capacity, index.backend
        if (budget := index.context.budget) is not None:
            budget.admit(index.address, self)

    def close(self) -> None:
        if (budget := self.index.context.budget) is not None:
            budget.dismiss(self.index.address)

    def _located(self, keys: KeyList, rows: Tensor) -> Located:
        return Located(self.index.address, self.index.layout.format, keys, rows)

    # Keys and rows.

    def locate(self, backend: Backend, unique: KeyList, creates: bool, again: bool) -> Located:
        """Rows that kernels can update. A plan's own caller sees to the room on a GPU."""
        found = index_ops.find(backend, self.index.address, self.index.layout.format, unique)
        if creates:
            if not backend.records:
                self._capacity.make_room(found)
            elif not backend.is_gpu:
                index_ops.stop_unless_room(backend, found)
            index_ops.insert(backend, found)
        return found

    def claim(self, found: Located) -> Located:
        """Creates the missing rows, for which there is room. The caller writes every column."""
        index_ops.insert(self._backend, found, blank=True)
        return found

    def read(self, backend: Backend, keys: KeyList, is_unique: bool = False) -> Located:
        """Rows for a caller that will read them at once. It creates none."""
        return index_ops.find(backend, self.index.address, self.index.layout.format, keys)

    def keeps(self, located: Located) -> bool:
        """Whether rows that were located in this epoch are still where they were."""
        return True

    def in_index(self, located: Located) -> Located:
        """By the numbers under which the index keeps their marks and usage."""
        return located

    def prefetch(self, unique: KeyList) -> Fetch:
        return Fetch()

    def erase(self, keys: KeyList, recorded: bool) -> None:
        self.index.erase(keys, recorded)
        self.tidy()

    def tidy(self) -> None:
        """Gives back the space of rows that have gone."""

    # Columns by row, as loads, saves and the Ctr rule's days need them.

    def pieces(self, unique: KeyList) -> Iterator[tuple[slice, KeyList]]:
        """Parts whose rows fit on the device at once."""
        yield slice(None), unique

    def prepare_visits(self) -> None:
        """Makes the room that visiting every row will need."""

    def visit(self, listed: Listed) -> Iterator[Located]:
        """The rows, in pieces whose `cells` may be written."""
        yield self._located(self.index.key_list(listed.table, listed.keys), listed.rows)

    def cells(self, located: Located, column: Column) -> tuple[Tensor, Tensor]:
        """A column on the device, and where in it the rows are that have just been located."""
        return self.marks() if column is MARKS else self.index.arena.cells(column), located.rows

    def marks(self) -> Tensor:
        return self.index.arena.cells(MARKS)

    def put(self, located: Located, column: Column, given: Tensor) -> None:
        cells, rows = self.cells(located, column)
        tier_ops.scatter_from_host(given.cpu().contiguous(), rows, cells)

    def assign(self, located: Located, sources: Tensor, values: Tensor) -> None:
        """Starts rows that have just been located afresh, from values[sources]."""
        index_ops.assign(self._backend, located, sources, values)

    def gather(self, listed: Listed, *columns: Column) -> list[Tensor]:
        return [self.index.arena.cells(column)[listed.rows] for column in columns]

    def gather_to_host(self, listed: Listed, outs: Mapping[Column, Tensor]) -> None:
        for column, out in outs.items():
            tier_ops.gather_to_host(self.index.arena.cells(column), listed.rows, out)

    def out_of_reach(self, table: int) -> Iterator[Listed]:
        """The rows that no kernel can read where they are."""
        return iter(())

    def usage(self) -> list[Usage]:
        """By tier. Waits for the device."""
        return [Usage(self.index.rows()), Usage(), Usage()]

    # What a budget asks.

    def index_size(self) -> IndexSize:
        return IndexSize(self.index.arena.bytes, self.index.arena.tier)

    def demand(self, need: Need) -> Demand | None:
        self.index.context.background.join()
        return None

    def move_index(self, tier: Tier) -> None:
        self.index.arena.move(tier)
        self.index.upload()

    def resize(self, device_slots: int | None, host_slots: int | None, growing: bool) -> None:
        """It has neither."""
