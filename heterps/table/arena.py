"""The memory of a table group: its rows, its list of free rows, and its index."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from heterps.backend import index_ops
from heterps.backend.index_ops import SLOT_BYTES
from heterps.backend.runtime import Region
from heterps.backend.structs import COLUMNS
from heterps.backend.tier_ops import UNINITIALIZED
from heterps.table.context import Context
from heterps.table.layout import OWNERS, PLACES, Column, RowLayout, owner_summary
from heterps.table.storage import Tier

# Linear probing stays short up to a load of 2/3. A rebuilt index starts at 2/5, so that it takes
# 24 to 40 bytes a row. With tiers its memory is lost to rows, and it takes 20 to 27.
_LOADS, _TIERED_LOADS = (2 / 3, 2 / 5), (4 / 5, 3 / 5)
_LEAST_SLOTS = 64

# Where a budget allows no more, it starts at this share of its highest load.
_TIGHT_SHARE = 15 / 16

# The host gives up an old index this many slots at a time, as it fills the new one in order.
_REHASH_SLOTS = 2**17

_FREE_ROWS = Column("free_rows", torch.int32, 1)


class Columns:
    """Columns of one length, each in a region of its own."""

    def __init__(self, columns: Iterable[Column], new_region: Callable[[], Region]) -> None:
        self._regions = {column: new_region() for column in columns}
        self.row_bytes = sum(column.bytes // column.rows_a_cell for column in self._regions)

    def __contains__(self, column: Column) -> bool:
        return column in self._regions

    @property
    def bytes(self) -> int:
        return sum(region.size for region in self._regions.values())

    def bytes_for(self, length: int) -> int:
        return sum(column.bytes_for(length) for column in self._regions)

    def address(self, column: Column) -> int:
        return self._regions[column].address

    def addresses(self) -> list[int]:
        """As a TableGroup structure lists them."""
        addresses = {column.name: region.address for column, region in self._regions.items()}
        return [addresses.get(name, 0) for name in COLUMNS]

    def cells(self, column: Column, on_host: bool = False) -> Tensor:
        """[length, width], valid until the next resize."""
        region = self._regions[column]
        view = region.host_view() if on_host else region.view()
        return view.view(column.dtype).view(-1, column.width)

    def resize(self, length: int) -> None:
        """After a MemoryError, the caller returns to the earlier length."""
        for column, region in self._regions.items():
            region.resize(column.bytes_for(length))

    def copy(self, new_region: Callable[[], Region]) -> "Columns":
        copies = (copied(region, new_region) for region in self._regions.values())
        return Columns(self._regions, copies.__next__)


def copied(region: Region, new_region: Callable[[], Region]) -> Region:
    copy = new_region()
    copy.resize(region.size)
    copy.view().copy_(region.view())
    return copy


class Arena:
    """Each method that changes a size waits for the device, and may raise MemoryError."""

    def __init__(self, context: Context, layout: RowLayout, tables: int) -> None:
        self._backend, self._budget, self.tier = context.backend, context.budget, Tier.DEVICE
        self._max_load, self._fresh_load = _TIERED_LOADS if context.tiered else _LOADS
        self._summary = owner_summary(tables)
        columns = [
            *layout.columns,
            *layout.bookkeeping,
            *[self._summary] * layout.bounded,
            _FREE_ROWS,
        ]
        if context.tiered and layout.moving:
            columns = [*(column for column in columns if column not in layout.moving), PLACES]
        self.columns = Columns(columns, functools.partial(self._region, self.tier))
        self.index = self._region(self.tier)
        self.capacity = 0

    def _region(self, tier: Tier) -> Region:
        return self._backend.runtime.region() if self._budget is None else self._budget.region(tier)

    @property
    def slots(self) -> int:
        return self.index.size // SLOT_BYTES

    @property
    def usable_slots(self) -> int:
        return int(self.slots * self._max_load)

    @property
    def bytes(self) -> int:
        return self.index.size + self.columns.bytes

    def cells(self, column: Column) -> Tensor:
        """[capacity, width], valid until the arena grows."""
        return self.columns.cells(column)

    @property
    def free_rows(self) -> Tensor:
        return self.cells(_FREE_ROWS).view(-1)

    def grow(self, capacity: int) -> None:
        """Rows stay where they are, and are never held twice."""
        self._backend.runtime.synchronize()
        self.columns.resize(capacity)
        start, self.capacity = self.capacity, capacity
        self._free(start)

    def _free(self, start: int) -> None:
        rows = self.free_rows[start:]
        torch.arange(start, self.capacity, out=rows, device=rows.device)
        for column, free in ((OWNERS, 0), (PLACES, UNINITIALIZED)):
            if column in self.columns:
                self.cells(column)[start:] = free
        if self._summary in self.columns:  # Its bits' places depend on the capacity.
            self.cells(self._summary).fill_(-1)

    def empty(self) -> None:
        """Forgets every key, and keeps the memory."""
        self.index.view().zero_()
        self._free(0)

    def undo_growth(self, capacity: int) -> None:
        """Returns to an earlier capacity. No row may have been made since."""
        self._backend.runtime.synchronize()
        self.columns.resize(capacity)
        self.capacity = capacity

    def slots_for(self, rows: int, erasing: int = 0, tight: bool = False) -> int:
        load = self._max_load * _TIGHT_SHARE if tight else self._fresh_load
        return int(max(rows / load, (rows + erasing + 1) / self._max_load, _LEAST_SLOTS))

    def bytes_during(self, capacity: int, slots: int | None, tight: bool) -> int:
        """The most that it takes while it grows, and perhaps rebuilds its index with `slots`."""
        indexes = self.index.size, SLOT_BYTES * (slots or 0)
        both = max(indexes) if tight or self._backend.runtime.is_host else sum(indexes)
        return self.columns.bytes_for(capacity) + both

    def rebuild_index(self, slots: int, tight: bool = False) -> None:
        """Moves the keys to a new index, leaving erased slots behind."""
        runtime, index = self._backend.runtime, self._region(self.tier)
        if tight and not runtime.is_host:  # The old one waits in host memory.
            self.index = copied(self.index, functools.partial(runtime.region, on_host=True))
        index.resize(SLOT_BYTES * slots)
        if not runtime.is_host:
            index.view().zero_()
        step = _REHASH_SLOTS if runtime.is_host else max(self.slots, 1)
        for start in range(0, self.slots, step):
            some = range(start, min(start + step, self.slots))
            index_ops.rehash(self._backend, self.index, some, index)
            self.index.discard(SLOT_BYTES * some.start, SLOT_BYTES * some.stop)
        runtime.synchronize()
        self.index = index

    def move(self, tier: Tier) -> None:
        region = functools.partial(self._region, tier)
        columns, index = self.columns.copy(region), copied(self.index, region)
        self._backend.runtime.synchronize()
        self.columns, self.index, self.tier = columns, index, tier
