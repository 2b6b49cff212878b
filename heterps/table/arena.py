"""The memory of a store: its rows, its list of free rows, and its index."""

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.structs import COLUMNS, SLOT_BYTES
from heterps.table.layout import OWNERS, Column, RowLayout

# Linear probing stays short up to a load of 2/3. A rebuilt index starts at 2/5, so that it takes
# 24 to 40 bytes a row.
_MAX_LOAD, _FRESH_LOAD = 2 / 3, 2 / 5
_LEAST_SLOTS = 64

_FREE_ROWS = Column("free_rows", torch.int32, 1)


class Arena:
    """Each method that changes a size waits for the device, and may raise MemoryError."""

    def __init__(self, backend: Backend, layout: RowLayout) -> None:
        self._backend = backend
        columns = (*layout.columns, *layout.bookkeeping, _FREE_ROWS)
        self._regions = {column: backend.runtime.region() for column in columns}
        self.index = backend.runtime.region()
        self.capacity = 0

    @property
    def slots(self) -> int:
        return self.index.size // SLOT_BYTES

    @property
    def usable_slots(self) -> int:
        return int(self.slots * _MAX_LOAD)

    @property
    def bytes(self) -> int:
        return self.index.size + sum(region.size for region in self._regions.values())

    def column_addresses(self) -> list[int]:
        addresses = {column.name: region.address for column, region in self._regions.items()}
        return [addresses.get(name, 0) for name in COLUMNS]

    def cells(self, column: Column) -> Tensor:
        """[capacity, width], valid until the arena grows."""
        return self._regions[column].view().view(column.dtype).view(-1, column.width)

    @property
    def free_rows(self) -> Tensor:
        return self.cells(_FREE_ROWS).view(-1)

    def grow(self, capacity: int) -> None:
        """Rows stay where they are, and are never held twice."""
        self._backend.runtime.synchronize()
        self._resize(capacity)
        start, self.capacity = self.capacity, capacity
        self._free(start)

    def _free(self, start: int) -> None:
        rows = self.free_rows[start:]
        torch.arange(start, self.capacity, out=rows, device=rows.device)
        if OWNERS in self._regions:
            self.cells(OWNERS)[start:] = 0

    def empty(self) -> None:
        """Forgets every key, and keeps the memory."""
        self.index.view().zero_()
        self._free(0)

    def undo_growth(self, capacity: int) -> None:
        """Returns to an earlier capacity. No row may have been made since."""
        self._backend.runtime.synchronize()
        self._resize(capacity)
        self.capacity = capacity

    def _resize(self, capacity: int) -> None:
        for column, region in self._regions.items():
            region.resize(capacity * column.bytes)

    def rebuild_index(self, rows: int, erasing: int = 0) -> None:
        """Moves the keys to an index that suits this many rows, leaving erased slots behind."""
        slots = max(rows / _FRESH_LOAD, (rows + erasing + 1) / _MAX_LOAD, _LEAST_SLOTS)
        index = self._backend.runtime.region()
        index.resize(SLOT_BYTES * int(slots))
        index.view().zero_()
        self._backend.rehash(self.index, index)
        self._backend.runtime.synchronize()
        self.index = index
