"""A tiered group's device slots: bringing rows into them, and reading rows where they are."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend, structs
from heterps.backend.operands import Arguments, KeyList, Located, RowFormat, ceil_div
from heterps.backend.tier_ops import (
    CLOCK_SHIFT,
    CLOCKS,
    COUNT,
    FIRST_HOST_SLOT,
    FREE,
    PINNED,
    UNINITIALIZED,
    Protection,
    Reach,
    TierMover,
    Use,
)
from heterps.errors import CapacityError
from heterps.table.layout import MARKS, Column, RowLayout
from heterps.table.storage import Budget
from heterps.table.tiers.disk import SPAN
from heterps.table.tiers.host_slots import HostSlots, SlotPool

_TIERS, _GROUP = structs.layout("Tiers"), structs.layout("TableGroup")
_STATES = Column("states", torch.int32, 1)

# The slots of this many earlier lookups are kept if there is room, since their gradients may be
# still to come. Any older lookup has its rows brought again.
_KEPT_LOOKUPS = 3


class Residency(NamedTuple):
    """Where some unique rows are. The tensors list items."""

    rows: int
    on_device: int
    pinned: int
    uninitialized: Tensor
    on_disk: Tensor
    """In the order of the file."""


class RowSet:
    """A byte for each row number. So keys with no row are not in it, and erased rows do no harm."""

    def __init__(self, group: int, row: RowFormat, capacity: int, device: torch.device) -> None:
        self._group, self._format = group, row
        self._chosen = torch.zeros(capacity, dtype=torch.bool, device=device)

    def add(self, found: Located) -> None:
        rows = found.rows[: found.list.size()]
        self._chosen[rows[rows >= 0]] = True

    def count(self) -> int:
        return sum(int(some.count_nonzero()) for some in self._chosen.split(SPAN))

    def pieces(self, most: int) -> Iterator[Located]:
        """They have no keys, which only an uninitialized row needs."""
        held: list[Tensor] = []
        chosen, nothing = self._chosen, self._chosen[:0]
        for start in range(0, len(chosen), SPAN):
            held.append((chosen[start : start + SPAN].nonzero()[:, 0] + start).int())
            if sum(map(len, held)) >= most or start + SPAN >= len(chosen):
                for rows in torch.cat(held).split(most):
                    keys = KeyList(nothing, nothing, len(rows))
                    yield Located(self._group, self._format, keys, rows)
                held = []


class DeviceSlots:
    """It is given keys with the group's row numbers, and returns them with device slots."""

    @torch.inference_mode(False)
    def __init__(
        self,
        backend: Backend,
        budget: Budget,
        layout: RowLayout,
        group: int,
        places: Callable[[], Tensor],
    ) -> None:
        self.backend, self.layout, self.places = backend, layout, places
        self.counts = backend.longs(len(COUNT)).zero_()
        columns = (*layout.moving, MARKS, _STATES)
        self.pool = SlotPool(
            backend.runtime, columns, on_host=False, used=self.counts[COUNT["device"]]
        )
        self.host = HostSlots(backend.runtime, budget, layout.moving, places, self.counts)
        self._structs = backend.longs((_TIERS.size + _GROUP.size) // 8)
        self.address = self._structs.data_ptr()
        self._cache = self.address + _TIERS.size
        self.mover = TierMover(backend, layout.format, group, self.address)
        self._clock = self.kept_from = _KEPT_LOOKUPS + 1
        self._earlier: deque[int] = deque(maxlen=_KEPT_LOOKUPS)
        self.pinned = self.disk_hits = 0
        self._pass: RowSet | None = None
        self._has_lost_pins = self._was_crowded = False

    def upload(self, group: Arguments) -> None:
        """After any change of size. `group` has the fields of the group's own structure."""
        self.group_fields, columns, host = group, self.pool.columns, self.host
        sizes = {column.name: column.bytes for column in self.layout.moving}
        tiers = {
            "device": self.pool.fields(),
            "host": host.pool.fields(),
            "counts": self.counts,
            "states": columns.address(_STATES),
            "records": host.pool.columns.address(host.record),
            "record_bytes": host.record.width,
            "column_bytes": [sizes.get(name, 0) for name in structs.MOVING_COLUMNS],
            "cache": self._cache,
        }
        cache = group | {"tiers": None, "columns": columns.addresses()}
        self.backend.upload(self.address, _TIERS.pack(tiers) + _GROUP.pack(cache))

    # Bringing rows.

    def surely_fit(self, keys: int) -> bool:
        """Whether that many rows can be brought beside the latest, wherever they are."""
        on_disk = self.host.disk is not None and self.host.disk.bytes
        return not on_disk and 3 * keys <= self.pool.size - self.pinned

    def residency(self, located: Located) -> Residency:
        """Waits for the device."""
        numbers = located.rows[: located.list.size()]
        items = (numbers >= 0).nonzero()[:, 0]
        places = self.places()[numbers[items]]
        slots = places[(places >= 0) & (places < FIRST_HOST_SLOT)]
        pins = self.pool.cells(_STATES)[slots] & PINNED if self.pinned else slots[:0]
        on_disk = (places < UNINITIALIZED).nonzero()[:, 0]
        on_disk = items[on_disk[places[on_disk].argsort(descending=True)]]
        pinned = int(pins.count_nonzero())
        return Residency(len(items), len(slots), pinned, items[places == UNINITIALIZED], on_disk)

    def count_hits(self, residency: Residency) -> None:
        """For a lookup that brings nothing."""
        below = residency.rows - residency.on_device - len(residency.uninitialized)
        self.counts[COUNT["device_hits"]] += residency.on_device
        self.counts[COUNT["host_hits"]] += below - len(residency.on_disk)
        self.disk_hits += len(residency.on_disk)

    def first_crowding(self, residency: Residency) -> int:
        """The slots that the pass and these rows need, the first time that there are too few."""
        needed = self.pinned + (residency.rows - residency.pinned) * 5 // 4
        if self._was_crowded or self.pinned + residency.rows - residency.pinned <= self.pool.size:
            return 0
        self._was_crowded = True
        return needed

    def keeps_latest(self, rows: int) -> bool:
        """Whether that many more can be brought, and leave the latest lookup's and the pass's."""
        return rows + (self._earlier[-1] if self._earlier else 0) <= self.pool.size - self.pinned

    def protect(self, rows: int) -> Protection:
        """For bringing this many rows that are not pinned. The pass gives way only if it must."""
        self._clock += 1
        if self._clock % CLOCKS == 0:  # Else slots that were used long ago would seem recent.
            self.pool.cells(_STATES).bitwise_and_(2**CLOCK_SHIFT - 1)
            self._forget_lookups()
            self._clock += _KEPT_LOOKUPS + 1
        room, kept = self.pool.size - self.pinned - rows, [rows]
        pins = room >= 0
        for earlier in reversed(self._earlier):
            room -= earlier
            if room < (0 if len(kept) == 1 else self.pool.size // 4):  # Victims must be plenty.
                break
            kept.append(earlier)
        self._earlier = deque(reversed(kept), maxlen=_KEPT_LOOKUPS)
        self.kept_from = max(self.kept_from, self._clock + 1 - len(kept))
        return Protection(self._clock % CLOCKS, len(kept), pins)

    def _forget_lookups(self) -> None:
        self._earlier.clear()
        self.kept_from = self._clock + 1

    def assign(
        self, located: Located, use: Use, reach: Reach, protection: Protection
    ) -> tuple[Located, Callable[[], None]]:
        """The first half of `bring`, and the second."""
        slots = self.backend.ints(located.list.bound)
        to = Located(self._cache, located.format, located.list, slots, located.rows, self._clock)
        return to, self.mover.assign_slots(located.rows, to, use, reach, protection)

    def bring(self, located: Located, use: Use, reach: Reach, protection: Protection) -> Located:
        """Passes over the rows that are on disk, and does not wait."""
        to, move = self.assign(located, use, reach, protection)
        move()
        return to

    def has_room_for(self, count: int) -> bool:
        return count <= self.pool.free() + self.host.pool.free()

    def fetch(self, located: Located, use: Use, residency: Residency) -> Located:
        """Brings all. There are enough slots, and for the uninitialized enough room or a disk."""
        protection, host = self.protect(residency.rows - residency.pinned), self.host
        uninitialized = (
            residency.uninitialized
            if use in (Use.LOOKUP, Use.AGAIN)
            else residency.uninitialized[:0]
        )
        at_once = len(uninitialized) > 0 and self.has_room_for(len(uninitialized))
        to = self.bring(
            located, use, Reach.UNINITIALIZED_TOO if at_once else Reach.HOST_TOO, protection
        )
        self.disk_hits += len(residency.on_disk) * (use is Use.LOOKUP)
        use = Use.AGAIN if use is Use.LOOKUP else use
        for items, stored in (
            (residency.on_disk, True),
            (uninitialized[:0] if at_once else uninitialized, False),
        ):
            for some in items.split(host.pool.size) if len(items) else ():
                part = chosen(located, some, keyed=not stored)
                if stored:
                    host.load(part.rows)
                else:
                    host.free_up(len(some) - self.pool.free())
                reach = Reach.HOST_TOO if stored else Reach.UNINITIALIZED_TOO
                to.rows[some] = self.bring(part, use, reach, protection).rows
        return to

    def pin(self, rows_of_pass: RowSet, count: int) -> None:
        """There are that many slots."""
        self._pass, self.pinned, self._has_lost_pins = rows_of_pass, count, False
        # The rows that are here already are pinned first, so that none makes way for another.
        for located in rows_of_pass.pieces(SPAN):
            self.bring(located, Use.PASS, Reach.DEVICE_ONLY, self.protect(0))
        for located in rows_of_pass.pieces(SPAN):
            residency = self.residency(located)
            self.fetch(located, Use.PASS, residency._replace(pinned=residency.rows))

    def repin(self) -> None:
        """Brings back the pass's rows whose slots were given up, if there is room."""
        if self._has_lost_pins and self._pass is not None and self.pinned <= self.pool.size:
            with contextlib.suppress(CapacityError):
                self.pin(self._pass, self.pinned)

    def unpin(self) -> None:
        self.pool.cells(_STATES).bitwise_and_(~PINNED)
        self._pass, self.pinned, self._was_crowded = None, 0, False
        self._forget_lookups()  # Their counts left out their pinned rows.

    def pass_marks(self) -> None:
        self.mover.pass_marks(self.pool.size)

    # Sizes.

    def grow(self, size: int) -> None:
        start = self.pool.size
        self.pool.grow(size)
        for column in (MARKS, _STATES):
            self.pool.cells(column)[start:] = 0

    def shrink(self, size: int) -> None:
        """The host has room for the rows of the slots that go, or a disk under them."""
        pool, host = self.pool, self.host
        self._forget_lookups()
        self.pass_marks()
        self._has_lost_pins = True
        for start in range(size, pool.size, SPAN):
            occupied = pool.occupied(start, SPAN)
            for slots in occupied.split(host.pool.size) if len(occupied) else ():
                host.free_up(len(slots))
                rows, targets = pool.rows[slots], host.pool.next_free(len(slots))
                lines = slots, torch.full_like(rows, FREE), rows, targets.to(rows.device)
                self.mover.write_back(torch.stack(lines).int())
                host.take(rows)
                pool.release(slots)
        pool.shrink(size)

    def empty(self) -> None:
        self._forget_lookups()
        self.counts[COUNT["on_disk"]] = 0
        self.pool.empty()
        self.host.pool.empty()
        self.host.tidy()


def chosen(located: Located, items: Tensor, keyed: bool = True) -> Located:
    """Some of the rows. Only the uninitialized need their keys."""
    keys, tables = located.list.keys, located.list.tables
    listed = KeyList(*((keys[items], tables[items]) if keyed else (keys, tables)), len(items))
    return located._replace(list=listed, rows=located.rows[items])


# Reading rows where they are, which needs no room in any tier.


def gather(slots: DeviceSlots, located: Located, outs: Mapping[Column, Tensor]) -> None:
    """Into tensors of the host. It moves no row, and needs little memory."""
    count, step, device = located.list.size(), slots.host.batch_rows, slots.backend.device
    for start in range(0, count, step):
        items = (located.rows[start : min(start + step, count)] >= 0).nonzero()[:, 0] + start
        places, items = slots.places()[located.rows[items]].cpu(), items.cpu()
        on_device, uninitialized = (
            (places >= 0) & (places < FIRST_HOST_SLOT),
            places == UNINITIALIZED,
        )
        below = ~(on_device | uninitialized)
        numbers = places[on_device].to(device)
        initial = (
            initial_cells(slots, chosen(located, items[uninitialized].to(device)))
            if uninitialized.any()
            else {}
        )
        host = dict(slots.host.read(places[below]))
        for column, out in outs.items():
            out[items[on_device]] = slots.pool.cells(column)[numbers].cpu()
            out[items[below]] = host[column]
            if initial:
                out[items[uninitialized]] = initial[column].cpu()


def _detached(slots: DeviceSlots, located: Located) -> tuple[Located, dict[Column, Tensor]]:
    """A group of no index, with a row for each of the keys that has one, and its cells."""
    count, moving = located.list.bound, slots.layout.moving
    sizes = [_GROUP.size, *(count * column.bytes for column in moving)]
    sizes = [ceil_div(size, 16) * 16 for size in sizes]
    memory = slots.backend.longs(sum(sizes) // 8)
    struct, *parts = memory.view(torch.uint8).split(sizes)
    cells = {
        column: part[: count * column.bytes].view(column.dtype).view(count, column.width)
        for column, part in zip(moving, parts, strict=True)
    }
    addresses = {column.name: part.data_ptr() for column, part in cells.items()}
    columns = [addresses.get(name, 0) for name in structs.COLUMNS]
    fields = slots.group_fields | {"tiers": None, "columns": columns}
    slots.backend.upload(struct.data_ptr(), _GROUP.pack(fields))
    order = torch.arange(count, dtype=torch.int32, device=located.rows.device)
    numbers = order.where(located.rows >= 0, located.rows).to(memory.device)
    return Located(struct.data_ptr(), located.format, located.list, numbers, memory), cells


def initial_cells(slots: DeviceSlots, uninitialized: Located) -> dict[Column, Tensor]:
    """If the row numbers are on the host, it launches no kernel of torch's."""
    detached, cells = _detached(slots, uninitialized)
    slots.mover.init_rows(detached)
    return cells


def copies(slots: DeviceSlots, located: Located) -> Located:
    """What a lookup reads of rows that cannot be brought."""
    count = located.list.size()
    keys = KeyList(located.list.keys, located.list.tables, count)
    located = located._replace(list=keys, rows=located.rows[:count])
    detached, cells = _detached(slots, located)
    outs = {c: torch.empty_like(cells[c], device="cpu") for c in slots.layout.looked_up}
    gather(slots, located, outs)
    for column, out in outs.items():
        cells[column].copy_(out)
    return detached
