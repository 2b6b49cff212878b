"""Reading and writing a store's columns by row, as loads, saves and the Ctr rule's days do."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from heterps.backend.operands import KeyList, Rows
from heterps.table.layout import MARKS, Column
from heterps.table.room import Room


class Listed(NamedTuple):
    """Some of a table's keys, in no particular order, and their rows."""

    table: int
    keys: Tensor
    rows: Tensor


class Cells(Room):
    """Here all rows are on the device. A tiered store does the same a piece at a time."""

    address: int

    def key_list(self, table: int, keys: Tensor) -> KeyList:
        return KeyList(keys, self.backend.ints(len(keys)).fill_(table), len(keys))

    def pieces(self, distinct: KeyList) -> Iterator[tuple[slice, KeyList]]:
        """Parts whose rows fit on the device at once."""
        yield slice(None), distinct

    def prepare_visits(self) -> None:
        """Makes the room that visiting every row will need."""

    def visit(self, listed: Listed) -> Iterator[Rows]:
        """The rows, in pieces whose `cells` may be written."""
        yield Rows(self.address, self.format, self.key_list(listed.table, listed.keys), listed.rows)

    def cells(self, rows: Rows, column: Column) -> tuple[Tensor, Tensor]:
        """A column on the device, and where in it the rows are that have just been located."""
        return self.marks() if column is MARKS else self.arena.cells(column), rows.numbers

    def marks(self) -> Tensor:
        return self.arena.cells(MARKS)

    def put(self, rows: Rows, column: Column, given: Tensor) -> None:
        cells, numbers = self.cells(rows, column)
        self.backend.scatter_from_host(given.cpu().contiguous(), numbers, cells)

    def start(self, rows: Rows, sources: Tensor, values: Tensor) -> None:
        """Starts rows that have just been located afresh, from values[sources]."""
        self.backend.assign(rows, sources, values)

    def gather(self, listed: Listed, *columns: Column) -> list[Tensor]:
        return [self.arena.cells(column)[listed.rows] for column in columns]

    def gather_to_host(self, listed: Listed, outs: Mapping[Column, Tensor]) -> None:
        for column, out in outs.items():
            self.backend.gather_to_host(self.arena.cells(column), listed.rows, out)
