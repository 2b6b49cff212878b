"""A tiered store's frames on the device, and bringing rows into them."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend, structs
from heterps.backend.operands import KeyList, Rows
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
        self.backend, self.layout, self.places = backend, layout, places
        self.counts = backend.longs(len(Count)).zero_()
        columns = (*layout.moving, MARKS, _STATES)
        self.level = Level(backend.runtime, columns, on_host=False, used=self.counts[Count.FRAMES])
        self.lower = Lower(backend.runtime, budget, layout.moving, places, self.counts)
        self._structs = backend.longs(TIERS_WORDS + structs.STORE_WORDS)
        self.address = self._structs.data_ptr()
        self._cache = self.address + 8 * TIERS_WORDS
        self.ferry = Ferry(backend, layout.format, store, self.address)
        self._clock = self.kept_from = _KEPT_LOOKUPS + 1
        self._earlier: deque[int] = deque(maxlen=_KEPT_LOOKUPS)
        self.pinned = self.disk_hits = 0
        self._pass: RowSet | None = None
        self._has_lost_pins = self._was_crowded = False

    def upload(self, store: structs.StoreStruct) -> None:
        """After any change of size."""
        self.struct, frames, lower = store, self.level.columns, self.lower
        sizes = {column.name: column.bytes for column in self.layout.moving}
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
        self.backend.upload(self.address, structs.pack_words(words) + cache.pack())

    # Bringing rows.

    def surely_seat(self, keys: int) -> bool:
        """Whether that many rows can be brought beside the latest, wherever they are."""
        on_disk = self.lower.disk is not None and self.lower.disk.bytes
        return not on_disk and 3 * keys <= self.level.size - self.pinned

    def census(self, rows: Rows) -> Census:
        """Waits for the device."""
        numbers = rows.numbers[: rows.keys.size()]
        items = (numbers >= 0).nonzero()[:, 0]
        places = self.places()[numbers[items]]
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
        frames = self.backend.ints(rows.keys.bound)
        to = Rows(self._cache, rows.format, rows.keys, frames, rows.numbers, self._clock)
        return to, self.ferry.seat(rows.numbers, to, use, reach, guard)

    def bring(self, rows: Rows, use: Use, reach: Reach, guard: Guard) -> Rows:
        """Passes over the rows that are on disk, and does not wait."""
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
                part = chosen(rows, some, keyed=not born)
                if born:
                    lower.lift(part.numbers)
                else:
                    lower.vacate(len(some) - self.level.vacant())
                reach = Reach.BERTHS_TOO if born else Reach.UNBORN_TOO
                to.numbers[some] = self.bring(part, use, reach, guard).numbers
        return to

    def pin(self, rows_of_pass: RowSet, count: int) -> None:
        """There are that many frames."""
        self._pass, self.pinned, self._has_lost_pins = rows_of_pass, count, False
        # The rows that are here already are pinned first, so that none makes way for another.
        for rows in rows_of_pass.pieces(SPAN):
            self.bring(rows, Use.PASS, Reach.FRAMES_ONLY, self.guard(0))
        for rows in rows_of_pass.pieces(SPAN):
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
        self.ferry.pass_marks(self.level.size)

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
                self.ferry.write_back(torch.stack(lines).int())
                lower.take(rows)
                level.release(frames)
        level.shrink(size)

    def empty(self) -> None:
        self._forget_lookups()
        self.counts[Count.ON_DISK] = 0
        for level in (self.level, self.lower.berths):
            level.empty()
        self.lower.tidy()


def chosen(rows: Rows, items: Tensor, keyed: bool = True) -> Rows:
    """Some of the rows. Only the unborn need their keys."""
    keys, tables = rows.keys.keys, rows.keys.tables
    listed = KeyList(*((keys[items], tables[items]) if keyed else (keys, tables)), len(items))
    return rows._replace(keys=listed, numbers=rows.numbers[items])
