"""A tiered store's frames on the device, and bringing rows into them."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend, structs
from heterps.backend.operands import KeyList, Rows, ceil_div
from heterps.backend.tiers import (
    CLOCK_SHIFT,
    CLOCKS,
    FIRST_BERTH,
    PINNED,
    TIERS_WORDS,
    UNBORN,
    VACANT,
    Count,
    Ferry,
    Guard,
    Reach,
    Use,
)
from heterps.errors import CapacityError
from heterps.table.interrupts import uninterrupted
from heterps.table.layout import MARKS, Column, RowLayout
from heterps.table.tiers.budget import Budget
from heterps.table.tiers.level import SPAN, Level
from heterps.table.tiers.lower import Lower
from heterps.table.tiers.row_set import RowSet

_STATES = Column("states", torch.int32, 1)

# The frames of this many earlier lookups are kept if there is room, since their gradients may be
# still to come. Any older lookup has its rows brought again.
_KEPT_LOOKUPS = 3


class Census(NamedTuple):
    """Where some distinct rows are. The tensors list items."""

    rows: int
    framed: int
    pinned: int
    unborn: Tensor
    on_disk: Tensor
    """In the order of the file."""


class Frames:
    """`Rows` that it is given have the store's row numbers, and those it returns have frames."""

    @torch.inference_mode(False)
    def __init__(
        self,
        backend: Backend,
        budget: Budget,
        layout: RowLayout,
        store: int,
        places: Callable[[], Tensor],
    ) -> None:
        self._backend, self._layout, self._places = backend, layout, places
        self.counts = backend.longs(len(Count)).zero_()
        columns = (*layout.moving, MARKS, _STATES)
        self.level = Level(backend.runtime, columns, on_host=False, used=self.counts[Count.FRAMES])
        self.lower = Lower(backend.runtime, budget, layout.moving, places, self.counts)
        self._structs = backend.longs(TIERS_WORDS + structs.STORE_WORDS)
        self.address = self._structs.data_ptr()
        self._cache = self.address + 8 * TIERS_WORDS
        self._ferry = Ferry(backend, layout.format, store, self.address)
        self._clock = self.kept_from = _KEPT_LOOKUPS + 1
        self._earlier: deque[int] = deque(maxlen=_KEPT_LOOKUPS)
        self.pinned = self.disk_hits = 0
        self._pass: RowSet | None = None
        self._has_lost_pins = self._was_crowded = False

    def upload(self, store: structs.StoreStruct) -> None:
        """After any change of size."""
        self._store, frames, lower = store, self.level.columns, self.lower
        sizes = {column.name: column.bytes for column in self._layout.moving}
        words = (
            *self.level.words(),
            *lower.berths.words(),
            self.counts.data_ptr(),
            frames.address(_STATES),
            lower.berths.columns.address(lower.record),
            lower.record.width,
            *(sizes.get(name, 0) for name in structs.MOVING_COLUMNS),
            self._cache,
        )
        cache = store._replace(tiers=0, columns=frames.addresses())
        self._backend.upload(self.address, structs.pack_words(words) + cache.pack())

    # Bringing rows.

    def surely_seat(self, keys: int) -> bool:
        """Whether that many rows can be brought beside the latest, wherever they are."""
        on_disk = self.lower.disk is not None and self.lower.disk.bytes
        return not on_disk and 3 * keys <= self.level.size - self.pinned

    def census(self, rows: Rows) -> Census:
        """Waits for the device."""
        numbers = rows.numbers[: rows.keys.size()]
        items = (numbers >= 0).nonzero()[:, 0]
        places = self._places()[numbers[items]]
        frames = places[(places >= 0) & (places < FIRST_BERTH)]
        pins = self.level.cells(_STATES)[frames] & PINNED if self.pinned else frames[:0]
        on_disk = (places < UNBORN).nonzero()[:, 0]
        on_disk = items[on_disk[places[on_disk].argsort(descending=True)]]
        pinned = int(pins.count_nonzero())
        return Census(len(items), len(frames), pinned, items[places == UNBORN], on_disk)

    def count_hits(self, census: Census) -> None:
        """For a lookup that brings nothing."""
        below = census.rows - census.framed - len(census.unborn)
        self.counts[Count.FRAME_HITS] += census.framed
        self.counts[Count.BERTH_HITS] += below - len(census.on_disk)
        self.disk_hits += len(census.on_disk)

    def first_crowding(self, census: Census) -> int:
        """The frames that the pass and these rows need, the first time that there are too few."""
        needed = self.pinned + (census.rows - census.pinned) * 5 // 4
        if self._was_crowded or self.pinned + census.rows - census.pinned <= self.level.size:
            return 0
        self._was_crowded = True
        return needed

    def keeps_latest(self, rows: int) -> bool:
        """Whether that many more can be brought, and leave the latest lookup's and the pass's."""
        return rows + (self._earlier[-1] if self._earlier else 0) <= self.level.size - self.pinned

    def guard(self, rows: int) -> Guard:
        """For bringing this many rows that are not pinned. The pass gives way only if it must."""
        self._clock += 1
        if self._clock % CLOCKS == 0:  # Else frames that were used long ago would seem recent.
            self.level.cells(_STATES).bitwise_and_(2**CLOCK_SHIFT - 1)
            self._forget_lookups()
            self._clock += _KEPT_LOOKUPS + 1
        room, kept = self.level.size - self.pinned - rows, [rows]
        pins = room >= 0
        for earlier in reversed(self._earlier):
            room -= earlier
            if room < (0 if len(kept) == 1 else self.level.size // 4):  # Victims must be plenty.
                break
            kept.append(earlier)
        self._earlier = deque(reversed(kept), maxlen=_KEPT_LOOKUPS)
        self.kept_from = max(self.kept_from, self._clock + 1 - len(kept))
        return Guard(self._clock % CLOCKS, len(kept), pins)

    def _forget_lookups(self) -> None:
        self._earlier.clear()
        self.kept_from = self._clock + 1

    def seat(
        self, rows: Rows, use: Use, reach: Reach, guard: Guard
    ) -> tuple[Rows, Callable[[], None]]:
        """The first half of `bring`, and the second."""
        frames = self._backend.ints(rows.keys.bound)
        to = Rows(self._cache, rows.format, rows.keys, frames, rows.numbers, self._clock)
        return to, self._ferry.seat(rows.numbers, to, use, reach, guard)

    def bring(self, rows: Rows, use: Use, reach: Reach, guard: Guard) -> Rows:
        """Passes over the rows that are on disk, and does not wait."""
        with uninterrupted():
            to, move = self.seat(rows, use, reach, guard)
            move()
        return to

    def holds_unborn(self, count: int) -> bool:
        return count <= self.level.vacant() + self.lower.berths.vacant()

    def fetch(self, rows: Rows, use: Use, census: Census) -> Rows:
        """Brings all. There are enough frames, and for the unborn enough room or a disk."""
        guard, lower = self.guard(census.rows - census.pinned), self.lower
        unborn = census.unborn if use in (Use.LOOKUP, Use.AGAIN) else census.unborn[:0]
        at_once = len(unborn) > 0 and self.holds_unborn(len(unborn))
        to = self.bring(rows, use, Reach.UNBORN_TOO if at_once else Reach.BERTHS_TOO, guard)
        self.disk_hits += len(census.on_disk) * (use is Use.LOOKUP)
        use = Use.AGAIN if use is Use.LOOKUP else use
        for items, born in ((census.on_disk, True), (unborn[:0] if at_once else unborn, False)):
            for some in items.split(lower.berths.size) if len(items) else ():
                chosen = _chosen(rows, some, keyed=not born)
                with uninterrupted():
                    if born:
                        lower.lift(chosen.numbers)
                    else:
                        lower.vacate(len(some) - self.level.vacant())
                reach = Reach.BERTHS_TOO if born else Reach.UNBORN_TOO
                to.numbers[some] = self.bring(chosen, use, reach, guard).numbers
        return to

    def pin(self, chosen: RowSet, count: int) -> None:
        """There are that many frames."""
        self._pass, self.pinned, self._has_lost_pins = chosen, count, False
        # The rows that are here already are pinned first, so that none makes way for another.
        for rows in chosen.pieces(SPAN):
            self.bring(rows, Use.PASS, Reach.FRAMES_ONLY, self.guard(0))
        for rows in chosen.pieces(SPAN):
            census = self.census(rows)
            self.fetch(rows, Use.PASS, census._replace(pinned=census.rows))

    def repin(self) -> None:
        """Brings back the pass's rows whose frames were given up, if there is room."""
        if self._has_lost_pins and self._pass is not None and self.pinned <= self.level.size:
            with contextlib.suppress(CapacityError):
                self.pin(self._pass, self.pinned)

    def unpin(self) -> None:
        self.level.cells(_STATES).bitwise_and_(~PINNED)
        self._pass, self.pinned, self._was_crowded = None, 0, False
        self._forget_lookups()  # Their counts left out their pinned rows.

    def pass_marks(self) -> None:
        self._ferry.pass_marks(self.level.size)

    # Reading rows where they are.

    def gather(self, rows: Rows, outs: Mapping[Column, Tensor]) -> None:
        """Into tensors of the host. It moves no row, and needs little memory."""
        count, step, device = rows.keys.size(), self.lower.batch_rows, self._backend.device
        for start in range(0, count, step):
            items = (rows.numbers[start : min(start + step, count)] >= 0).nonzero()[:, 0] + start
            places, items = self._places()[rows.numbers[items]].cpu(), items.cpu()
            framed, unborn = (places >= 0) & (places < FIRST_BERTH), places == UNBORN
            below = ~(framed | unborn)
            frames = places[framed].to(device)
            born = self._born(_chosen(rows, items[unborn].to(device))) if unborn.any() else {}
            lower = dict(self.lower.read(places[below]))
            for column, out in outs.items():
                out[items[framed]] = self.level.cells(column)[frames].cpu()
                out[items[below]] = lower[column]
                if born:
                    out[items[unborn]] = born[column].cpu()

    def _loose(self, rows: Rows) -> tuple[Rows, dict[Column, Tensor]]:
        """A store of no index, with a row for each of the keys that has one, and its cells."""
        count, moving = rows.keys.bound, self._layout.moving
        sizes = [8 * structs.STORE_WORDS, *(count * column.bytes for column in moving)]
        sizes = [ceil_div(size, 16) * 16 for size in sizes]
        memory = self._backend.longs(sum(sizes) // 8)
        struct, *parts = memory.view(torch.uint8).split(sizes)
        cells = {
            column: part[: count * column.bytes].view(column.dtype).view(count, column.width)
            for column, part in zip(moving, parts, strict=True)
        }
        addresses = {column.name: its.data_ptr() for column, its in cells.items()}
        columns = [addresses.get(name, 0) for name in structs.COLUMNS]
        self._backend.upload(
            struct.data_ptr(), self._store._replace(tiers=0, columns=columns).pack()
        )
        order = torch.arange(count, dtype=torch.int32, device=memory.device)
        numbers = order.where(rows.numbers >= 0, rows.numbers)
        return Rows(struct.data_ptr(), rows.format, rows.keys, numbers, memory), cells

    def _born(self, unborn: Rows) -> dict[Column, Tensor]:
        loose, cells = self._loose(unborn)
        self._ferry.bear(loose)
        return cells

    def copies(self, rows: Rows) -> Rows:
        """What a lookup reads of rows that cannot be brought."""
        count = rows.keys.size()
        keys = KeyList(rows.keys.keys, rows.keys.tables, count)
        rows = rows._replace(keys=keys, numbers=rows.numbers[:count])
        loose, cells = self._loose(rows)
        outs = {c: torch.empty_like(cells[c], device="cpu") for c in self._layout.looked_up}
        self.gather(rows, outs)
        for column, out in outs.items():
            cells[column].copy_(out)
        return loose

    # Sizes.

    def grow(self, size: int) -> None:
        start = self.level.size
        self.level.grow(size)
        for column in (MARKS, _STATES):
            self.level.cells(column)[start:] = 0

    def shrink(self, size: int) -> None:
        """The berths have room for the rows of the frames that go, or a disk under them."""
        level, lower = self.level, self.lower
        self._forget_lookups()
        self.pass_marks()
        self._has_lost_pins = True
        for start in range(size, level.size, SPAN):
            occupied = level.occupied(start, SPAN)
            for frames in occupied.split(lower.berths.size) if len(occupied) else ():
                lower.vacate(len(frames))
                rows, berths = level.tenants[frames], lower.berths.next_vacant(len(frames))
                lines = frames, torch.full_like(rows, VACANT), rows, berths.to(rows.device)
                self._ferry.write_back(torch.stack(lines).int())
                lower.take(rows)
                level.release(frames)
        level.shrink(size)

    def empty(self) -> None:
        self._forget_lookups()
        self.counts[Count.ON_DISK] = 0
        for level in (self.level, self.lower.berths):
            level.empty()
        self.lower.tidy()


def _chosen(rows: Rows, items: Tensor, keyed: bool = True) -> Rows:
    """Only the unborn need their keys."""
    keys, tables = rows.keys.keys, rows.keys.tables
    listed = KeyList(*((keys[items], tables[items]) if keyed else (keys, tables)), len(items))
    return rows._replace(keys=listed, numbers=rows.numbers[items])
