"""A table group's index from keys to row numbers, with the counts that the device keeps of it."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from heterps.backend import index_ops, structs
from heterps.backend.operands import KeyList, Listing, Located
from heterps.table.arena import Arena
from heterps.table.capacity import OccupancyBound
from heterps.table.context import Context
from heterps.table.layout import WAITING, RowLayout
from heterps.table.table import Table

if TYPE_CHECKING:
    from heterps.table.tiers.device_slots import DeviceSlots

# A scan lists this many slots at a time, so that its memory does not grow with the tables.
_SCAN_SLOTS = 2**20

# What it takes for each key to list and sort them all.
_SORT_BYTES = 64


class TableCounts(NamedTuple):
    rows: int
    steps: int
    dropped: int
    evicted: int


ROWS, STEPS, DROPPED, EVICTED = range(len(TableCounts._fields))


class Listed(NamedTuple):
    """Some of a table's keys, in no particular order, and their rows."""

    table: int
    keys: Tensor
    rows: Tensor


class Index:
    """Kernels reach all of it through the structure at `address`, so a graph survives growth."""

    @torch.inference_mode(False)
    def __init__(self, context: Context, tables: Sequence[Table], layout: RowLayout) -> None:
        self.context, self.backend = context, (backend := context.backend)
        self.tables, self.layout = tables, layout
        others = f" (with {len(tables) - 1} more of its kind)" * (len(tables) > 1)
        self.name = f"table {tables[0].config.name!r}{others}"
        self._arena: Arena | None = Arena(context, layout, len(tables))
        self.arena.rebuild_index(self.arena.slots_for(0))
        self.occupancy = OccupancyBound(backend.runtime)
        self.group_counts = backend.longs(structs.layout("GroupCounts").size // 8).zero_()
        """Its rows, and then its erased slots."""
        self.table_counts = backend.longs(len(TableCounts._fields) * len(tables)).zero_()
        self.table_counts = self.table_counts.view(len(tables), -1)
        self._settings = backend.longs(structs.layout("Table").size // 8 * len(tables))
        self._struct = backend.longs(structs.layout("TableGroup").size // 8)
        self.address = self._struct.data_ptr()
        self.device_slots: DeviceSlots | None = None
        self.moves = 0
        """It rises whenever row numbers that were found before may have become wrong."""
        self._has_warned = False
        self.upload()
        self.upload_settings()

    @property
    def arena(self) -> Arena:
        self.context.require_open()
        assert self._arena is not None
        return self._arena

    def close(self) -> None:
        self._arena = self.device_slots = None

    def upload(self) -> None:
        """After any change of size or address."""
        arena, slots = self.arena, self.device_slots
        fields = {
            "slots": arena.index.address,
            "slot_count": arena.slots,
            "usable_slots": arena.usable_slots,
            "capacity": arena.capacity,
            "free_rows": arena.free_rows.data_ptr(),
            "tables": self._settings,
            "table_counts": self.table_counts,
            "counts": self.group_counts,
            "counts_mirror": self.occupancy.mirror.address,
            "fault": self.context.fault,
            "tiers": slots and slots.address,
            "columns": arena.columns.addresses(),
        }
        self.backend.upload(self.address, structs.layout("TableGroup").pack(fields))
        if slots is not None:
            slots.upload(fields)

    def upload_settings(self) -> None:
        packed = b"".join(table.pack(self.layout is WAITING) for table in self.tables)
        self.backend.upload(self._settings.data_ptr(), packed)

    # Keys.

    def key_list(self, table: int, keys: Tensor) -> KeyList:
        return KeyList(keys, self.backend.ints(len(keys)).fill_(table), len(keys))

    def find(self, keys: KeyList) -> Located:
        return index_ops.find(self.backend, self.address, self.layout.format, keys)

    def erase(self, keys: KeyList, recorded: bool) -> None:
        """Unless `recorded`, no delta will tell of it. Waits for the device."""
        index_ops.erase(self.backend, self.address, keys, recorded)
        self.moves += 1
        self.wait()

    def clear(self, tables: Collection[int]) -> None:
        going = self.rows_of(tables)
        self.moves += 1
        if going == self.rows():  # Then the index need not be rebuilt beside itself.
            self.collect_removals()
            self.arena.empty()
            self.group_counts[:2] = self.table_counts[:, ROWS] = 0
            if self.device_slots is not None:
                self.device_slots.empty()
        elif going:
            for table, keys, _ in self.scan(Listing.EVERY_ROW):
                if table in tables:
                    index_ops.erase(self.backend, self.address, self.key_list(table, keys), False)
        self.wait()

    def entries(self, tables: Sequence[int]) -> Iterator[Listed]:
        """Each table's keys in ascending order, and their rows. If memory allows, in one scan."""
        counts, everywhere = [counts.rows for counts in self.counts()], range(self.arena.slots)

        def listed(only: int | None, count: int) -> tuple[Tensor, Tensor, Tensor]:
            return index_ops.list_keys(
                self.backend, self.address, everywhere, Listing.EVERY_ROW, only, count
            )

        at_once = len(tables) > 1 and self.backend.runtime.can_allocate(_SORT_BYTES * sum(counts))
        if at_once:
            keys, owners, rows = listed(None, sum(counts))
            order = owners.argsort()
            by_table = list(zip(keys[order].split(counts), rows[order].split(counts), strict=True))
        for table in tables:
            keys, rows = by_table[table] if at_once else listed(table, counts[table])[::2]
            keys, order = keys.sort()
            yield Listed(table, keys, rows[order])

    def scan(self, listing: Listing, only: int | None = None) -> Iterator[Listed]:
        """Meanwhile rows may be erased, but none may be made."""
        slots, step = self.arena.slots, max(_SCAN_SLOTS // self.backend.runtime.memory_divisor(), 1)
        if listing is Listing.CHANGED_ROWS and self.device_slots is not None:
            self.device_slots.pass_marks()
        for start in range(0, slots, step):
            some = range(start, min(start + step, slots))
            keys, tables, rows = index_ops.list_keys(
                self.backend, self.address, some, listing, only, len(some)
            )
            if not len(keys):
                continue
            if only is not None or len(self.tables) == 1:
                yield Listed(only or 0, keys, rows)
                continue
            tables, order = tables.sort(stable=True)
            present, counts = map(Tensor.tolist, tables.unique_consecutive(return_counts=True))
            yield from map(Listed, present, keys[order].split(counts), rows[order].split(counts))

    def collect_removals(self) -> None:
        """Comes before the erased slots are dropped."""
        counts = self.counts()
        if not self.occupancy.erased or not any(table.history.saved for table in self.tables):
            return
        try:
            for table, keys, _ in self.scan(Listing.REMOVALS):
                history = self.tables[table].history
                history.note_removals(self.layout is WAITING, keys, counts[table].rows)
        except BaseException:  # The index has already forgotten what it listed.
            for each in self.tables:
                each.history.lose_track()
            raise

    # Counts. All but the first wait for the device.

    def publish_counts(self) -> None:
        index_ops.publish_counts(self.backend, self.address, range(0), None)
        self.occupancy.mark()

    def wait(self) -> None:
        """Makes the occupancy bound exact."""
        self.context.check()
        self.publish_counts()
        self.context.fault.check(wait=True)
        self.warn_of_drops()

    def rows(self) -> int:
        self.wait()
        return self.occupancy.rows

    def counts(self) -> list[TableCounts]:
        self.wait()
        return [TableCounts(*counts) for counts in self.table_counts.tolist()]

    def rows_of(self, tables: Collection[int]) -> int:
        counts = self.counts()
        return sum(counts[table].rows for table in tables)

    def warn_of_drops(self) -> None:
        if not self._has_warned and self.occupancy.dropped:
            self._has_warned = True
            clicks = ". A negative show or click is dropped too" * self.layout.counts_clicks
            warnings.warn(
                f"{self.name}: an update was dropped because its result was not finite; "
                f"stats() counts these. Lower the rate, or clip the gradients{clicks}",
                RuntimeWarning,
                stacklevel=2,
            )
