"""The memory of a store: its rows, its list of free rows, and its index."""

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.structs import COLUMNS, SLOT_BYTES
from heterps.table.layout import Column, RowLayout

# Linear probing stays short up to a load of 2/3. A rebuilt index starts at 2/5, so that it takes
# 24 to 40 bytes a row.
_MAX_LOAD, _FRESH_LOAD = 2 / 3, 2 / 5
_LEAST_SLOTS = 64

_FREE_ROWS = Column("free_rows", torch.int32, 1)


class Arena:
    """Each method that changes a size waits for the device, and may raise MemoryError."""

    def __init__(self, backend: Backend, layout: RowLayout) -> None:
        self._backend = backend
        self._regions = {c: backend.runtime.region() for c in (*layout.columns, _FREE_ROWS)}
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
        added = self.free_rows[self.capacity :]
        torch.arange(self.capacity, capacity, out=added, device=added.device)
        self.capacity = capacity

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
