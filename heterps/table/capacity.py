"""Growing a table group ahead of need, so that a steady step does not wait for the device."""

import contextlib
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from heterps.backend import index_ops, structs
from heterps.backend.operands import Located
from heterps.backend.runtime import Event, Runtime
from heterps.errors import CapacityError
from heterps.table.storage import Need

if TYPE_CHECKING:
    from heterps.table.index import Index

_STEPS_AHEAD = 2
# Headroom in batches of new keys: the steps in flight, this one, and one before growing again.
_SPARE_BATCHES = _STEPS_AHEAD + 2
_INDEX_BYTES_A_ROW = 44
# Headroom takes at most this share of a budget.
_SPARE_SHARE = 32
# The arena grows in place, so a small margin is enough to make growth rare.
_GROWTH_MARGIN = 1 / 8

# The words of a CountsMirror.
ROWS, USED_SLOTS, DROPPED = range(3)


class OccupancyBound:
    """The host's upper bound on a group's rows, kept without waiting for the latest step.

    The device copies its counts to a mirror; every key offered since then may be a new row.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.mirror = runtime, runtime.mirror(3)
        self._marks: deque[tuple[Event, int]] = deque()
        self.offered = self._marked = self._mirrored = 0
        self.published = 0
        """What had been offered when a plan or a replay last had the device copy its counts."""

    @property
    def rows(self) -> int:
        return self.mirror.words[ROWS]

    @property
    def erased(self) -> int:
        """Slots. It is exact only while the device is idle."""
        return self.mirror.words[USED_SLOTS] - self.rows

    @property
    def dropped(self) -> int:
        return self.mirror.words[DROPPED]

    @property
    def unmarked(self) -> bool:
        return self.offered != self._marked

    def mark(self) -> None:
        """Notes that a copy to the mirror has just been issued."""
        if self.unmarked:
            self._marks.append((self._runtime.event(), self.offered))
            self._marked = self.offered

    def least_free(self, capacity: int, usable_slots: int, ahead: int = _STEPS_AHEAD) -> int:
        """How many keys surely fit. Waits only if the host is more marks `ahead` than that."""
        while self._marks and (len(self._marks) > ahead or self._marks[0][0].query()):
            event, self._mirrored = self._marks.popleft()
            event.synchronize()
        rows, used_slots, _ = self.mirror.words
        return min(capacity - rows, usable_slots - used_slots) - self.offered + self._mirrored


class _Growth(NamedTuple):
    rows: int
    capacity: int
    tight: bool = False
    """The index gets no more slots than it must, and is not on the device twice."""


def _count_missing(located: Located) -> int:
    rows = located.rows[: located.list.size()]
    if rows.is_cpu:  # A CPU's full table may come here in each step, and torch is ten times slower.
        return int(np.count_nonzero(rows.numpy() == structs.MISSING))
    return int((rows == structs.MISSING).sum())


class Capacity:
    def __init__(self, index: "Index") -> None:
        self._index, self._occupancy = index, index.occupancy
        self._budget, runtime = index.context.budget, index.backend.runtime
        self._capturing, self._spare_bytes = runtime.capturing, runtime.spare_bytes
        if self._budget is not None:
            self._spare_bytes = min(self._spare_bytes, self._budget.device_bytes // _SPARE_SHARE)
        shares = [table.max_rows for table in index.tables]
        self._most_rows = sum(filter(None, shares)) if all(shares) else None
        """What the tables' policies keep at the end of a step, if they all have one."""
        self._limits = index.arena.capacity, index.arena.usable_slots
        self._capture_keys = self._replay_keys = self._largest_batch = 0
        self._is_short = False
        """From a refusal until the headroom has been seen to. By a second try the device may have
        caught up, and the host would then never again get ahead of it."""
        self.growths = self.rehashes = 0
        self.kept = 0
        """The rows that `keep_room` was asked for."""
        self.awaited = 0
        """During a load, the rows whose room a budget must not give to other groups."""

    def _spare(self, keys: int) -> int:
        row_bytes = self._index.arena.columns.row_bytes + _INDEX_BYTES_A_ROW
        return min(_SPARE_BATCHES * keys, self._spare_bytes // row_bytes)

    def _top_up(self, rows: int, keys: int) -> None:
        """Makes room for `rows`, with headroom for later batches of this many keys."""
        (capacity, usable_slots), spare = self._limits, self._spare(keys)
        self._largest_batch, self._is_short = max(self._largest_batch, keys), False
        if rows + spare > min(capacity, usable_slots - self._occupancy.erased):
            self.reserve(rows, spare)

    def _surely_fits(self, keys: int) -> bool:
        occupancy = self._occupancy
        if (_STEPS_AHEAD + 1) * keys <= occupancy.least_free(*self._limits):
            return True
        if occupancy.published == occupancy.offered:
            occupancy.mark()
        elif occupancy.unmarked:  # The answer will come before the bound reaches the limit.
            self._index.publish_counts()
        if keys <= occupancy.least_free(*self._limits):
            return True
        # New rows count twice from the time that the mirror shows them until their mark is passed.
        return keys <= occupancy.least_free(*self._limits, ahead=1)

    def takes(self, keys: int) -> bool:
        """Whether this many new keys surely fit, or a replay will see to it. Then they may come.

        Once there is a graph, its replays may have added rows that the bound knows nothing of.
        """
        if self._capturing():
            self._capture_keys += keys
        elif self._is_short or self._capture_keys or self._replay_keys:
            return False
        elif not self._surely_fits(keys):
            self._is_short = True
            return False
        else:
            self._occupancy.offered += keys
        return True

    def make_room(self, found: Located) -> None:
        """For those of the keys that are missing, here or in the index that they wait for."""
        keys, backend = found.list.bound, self._index.backend
        # A CPU's table has no headroom, so its bound would seldom show that there is room.
        can_ask = not backend.is_gpu and found.group == self._index.address
        if can_ask and not self._is_short and index_ops.has_room(backend, found):
            self._largest_batch = max(self._largest_batch, keys)
            self._occupancy.offered += keys
        elif not self.takes(keys):
            self._top_up(self._index.rows() + _count_missing(found), keys)
            self._occupancy.offered += keys

    def takes_now(self, keys: int) -> bool:
        """As `takes`, for a load, which needs no headroom."""
        has_graphs = self._capture_keys or self._replay_keys
        if has_graphs or keys > self._occupancy.least_free(*self._limits):
            return False
        self._occupancy.offered += keys
        return True

    def make_room_now(self, found: Located) -> None:
        """For a load, which may wait."""
        if not self.takes_now(found.list.bound):
            self._top_up(self._index.rows() + _count_missing(found), 0)
            self._occupancy.offered += found.list.bound

    def prepare_replay(self, publishes: bool) -> None:
        """Makes room for the keys that a captured graph may bring.

        A graph that `publishes` has the device copy its counts after any row that it makes.
        """
        occupancy = self._occupancy
        if not occupancy.unmarked:  # A count has been taken, perhaps before the last replay.
            occupancy.offered += self._replay_keys
        self._replay_keys = keys = max(self._replay_keys, self._capture_keys)
        self._capture_keys = 0
        if not self._surely_fits(keys):
            self._top_up(self._index.rows() + keys, keys)
        if publishes and (not occupancy.unmarked or occupancy.published == occupancy.offered):
            occupancy.published = occupancy.offered + keys
        occupancy.offered += keys

    def keep_room(self, rows: int) -> None:
        """As `reserve`, and later rebuilds of the index keep that room."""
        self.reserve(rows)
        self.kept = rows

    def reserve(self, rows: int, spare: int = 0, erasing: int = 0) -> None:
        """Makes room for this many rows in all, and for `spare` more if memory allows.

        `erasing` more keys are about to go, and will each leave an erased slot in the index.
        """
        index = self._index
        if rows > structs.MAX_ROWS:
            raise CapacityError(
                f"{index.name} cannot hold {rows:,} rows; the limit is {structs.MAX_ROWS:,}"
            )
        index.wait()
        try:
            wanted = min(max(rows + spare, self.kept), structs.MAX_ROWS)
            attempts = [
                _Growth(wanted, min(self._with_margin(wanted), structs.MAX_ROWS)),
                _Growth(rows, rows),
                *[_Growth(rows, rows, tight=True)] * (self._budget is not None),
            ]
            for attempt in attempts[:-1]:
                with contextlib.suppress(MemoryError):
                    return self._grow(attempt, rows, erasing)
            self._grow(attempts[-1], rows, erasing)
        except MemoryError as error:
            if isinstance(error, CapacityError):
                raise
            more = "" if self._budget is None else "give it more storage, "
            raise CapacityError(
                f"{index.name} cannot grow to {rows:,} rows of {index.layout.row_bytes} bytes: "
                f"{error}. Its rows are intact; {more}erase keys, or use a smaller dim, dtype or "
                "rule"
            ) from error
        finally:
            self._limits = index.arena.capacity, index.arena.usable_slots
            index.upload()
            index.wait()

    def _with_margin(self, rows: int) -> int:
        """The capacity to grow to. Past what the policies keep, it is all that a step can need."""
        capacity = max(rows, int(self._index.arena.capacity * (1 + _GROWTH_MARGIN)))
        if self._most_rows is None or capacity <= self._most_rows:
            return capacity
        final = self._most_rows + self._largest_batch + self._spare(self._largest_batch)
        return final if rows <= final else capacity

    def _grow(self, growth: _Growth, needed: int, erasing: int) -> None:
        """Raises MemoryError unchanged, so that a smaller attempt has all the memory."""
        index, (rows, capacity, tight) = self._index, growth
        arena, before, slots = index.arena, index.arena.capacity, None
        if rows + erasing > arena.usable_slots - self._occupancy.erased:
            slots = arena.slots_for(rows, erasing, tight)
            index.collect_removals()
        capacity = capacity if rows > before else before
        peak = arena.bytes_during(capacity, slots, tight)
        if self._budget is not None:
            self._budget.arrange({index.address: Need(0, needed, capacity, peak)})
        try:
            if rows > before:
                arena.grow(capacity)
            if slots is not None:
                arena.rebuild_index(slots, tight)
                index.group_counts[1].zero_()
                self.rehashes += 1
        except MemoryError:
            arena.undo_growth(before)
            raise
        self.growths += rows > before
        if self._budget is not None and peak > arena.bytes:
            index.upload()
            with contextlib.suppress(MemoryError):  # The old index's memory can be used again.
                self._budget.arrange({index.address: Need(rows=needed)})
