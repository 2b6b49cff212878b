"""A table group: the tables of one row layout, which share an index, headroom and launches."""

import contextlib
import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend, index_ops, policy_ops
from heterps.backend.launcher import IN_ORDER
from heterps.backend.operands import KeyCounts, KeyList, Located, Unique
from heterps.backend.policy_ops import MOST_POLICY_TABLES
from heterps.backend.runtime import Mirror
from heterps.backend.structs import pack_words
from heterps.errors import StateError
from heterps.table.capacity import Capacity
from heterps.table.context import Context
from heterps.table.index import Index
from heterps.table.layout import WAITING, RowLayout
from heterps.table.policy import EvictionPolicy, PinnedRows
from heterps.table.table import Table
from heterps.table.tiers.device_tier import DeviceTier
from heterps.table.tiers.tiered import Tiered, fit_together

epoch_of = operator.attrgetter("index.moves", "context.fault.raised")
"""Row numbers that a group gave in an earlier epoch must be found again."""
_counts_only = operator.attrgetter("group.counts_only")


class Redirects(NamedTuple):
    """Whether a lookup may have keys for an unknown key to replace. `[training]` picks one."""

    in_reading: bool
    in_training: bool


class TableGroup:
    """It has an `index`, a `capacity`, `tiers`, and perhaps a `policy`. Its own methods are those
    that need several of them. A method that takes a `backend` can be recorded in a plan.
    """

    counts_only = False
    """Whether a step only counts its keys, and has no gradients for them."""

    def __init__(self, context: Context, tables: Sequence[Table], layout: RowLayout) -> None:
        self.context, self.backend, self.tables = context, context.backend, list(tables)
        self.layout, self.format = layout, layout.format
        self.index = Index(context, self.tables, layout)
        self.address, self.capacity = self.index.address, Capacity(self.index)
        kind = Tiered if context.tiered and layout.moving else DeviceTier
        self.tiers: DeviceTier = kind(self.index, self.capacity)
        self.waiting = WaitingGroup(self.index, self.capacity) if layout.gated else None
        self.counted_apart = self.waiting if layout.has_unknown else None
        """That group, if the unknown key takes the place of the keys that wait."""
        self.creates_rows = layout.has_unknown or not layout.gated
        """Whether each key that comes to be located is to have a row."""
        self.sized_as = self.address
        """The address under which the ranks' exchange remembers how many keys it has had."""
        always = [self._unknown_keys()] if layout.has_unknown else []
        self.pinned, self.policy = PinnedRows(self.backend.runtime, always), None
        if layout.has_policy and layout is not WAITING:
            waiting = self.waiting.index if self.waiting else None
            self.policy = EvictionPolicy(self.index, waiting, self.pinned)
        self.reads_by_key = self.backend.is_gpu and not context.tiered
        """Whether a kernel can find keys as it reads their rows."""
        self._note_frozen()
        self.graph_redirects = True
        """False if the latest training lookup that a CUDA graph captured replaces no keys."""
        self.relocations = 0
        self.promised: dict[int, int] = {}

    def _unknown_keys(self) -> KeyList:
        keys = [table.config.unknown_key or 0 for table in self.tables]
        tables = torch.arange(len(keys), dtype=torch.int32, device=self.backend.device)
        return KeyList(self.backend.constant(pack_words(keys)), tables, len(keys))

    def _note_frozen(self) -> None:
        layout, frozen = self.layout, [table.frozen for table in self.tables]
        self.trainable = not all(frozen)
        in_training = layout.has_unknown and (layout.gated or any(frozen))
        self.redirects = Redirects(layout.has_unknown, in_training)

    @property
    def sides(self) -> list["TableGroup"]:
        return [self, self.waiting] if self.waiting else [self]

    def close(self) -> None:
        for side in self.sides:
            side.index.close()
            side.tiers.close()

    def upload_settings(self) -> None:
        self._note_frozen()
        for side in self.sides:
            side.index.upload_settings()

    @contextlib.contextmanager
    def thawed(self, *tables: int) -> Iterator[None]:
        """Lets a load create rows in frozen tables."""
        with contextlib.ExitStack() as refreezing:
            if frozen := [table for table in tables if self.tables[table].frozen]:
                refreezing.callback(self._set_frozen, frozen, True)
                self._set_frozen(frozen, False)
            yield

    def _set_frozen(self, tables: list[int], frozen: bool) -> None:
        for table in tables:
            self.tables[table].frozen = frozen
        self.upload_settings()

    # Keys and rows.

    def locate(self, backend: Backend, unique: KeyList, again: bool = False) -> Located:
        """The rows of unique keys, created where they are missing and need no admission."""
        located = self.tiers.locate(backend, unique, creates=self.creates_rows, again=again)
        if self.counted_apart:  # After a load or an erasure, a key that needs a row may be waiting.
            index_ops.erase(backend, self.counted_apart.address, unique, recorded=True)
        return located

    def locate_noted(self, backend: Backend, unique: Unique, noted: Tensor | None) -> Located:
        """As `locate`, from the rows that a read by key has noted for each position."""
        if self.counted_apart:
            return self.locate(backend, unique.list)
        fits = not self.waiting and (backend.records or self.capacity.takes(unique.list.bound))
        located = index_ops.pick(backend, self.address, self.format, unique, noted, fits)
        if not (fits or self.waiting):
            self.capacity.make_room(located)
            index_ops.insert(backend, located)
        return located

    def locate_now(self, unique: KeyList) -> Located:
        """For one of a load's pieces. It admits all keys, and the caller writes every column."""
        found = self.index.find(unique)
        self.capacity.make_room_now(found)
        located = self.tiers.claim(found)
        self._end_waits(unique)
        return located

    def _end_waits(self, admitted: KeyList) -> None:
        if self.waiting:
            self.index.moves += 1
            self.waiting.erase(admitted)

    def assign(self, table: int, unique: KeyList, sources: Tensor, values: Tensor) -> None:
        """Starts each key's row afresh from the row of `values` that `sources` names."""
        for some, keys in self.tiers.pieces(unique):
            with self.thawed(table):
                located = self.locate_now(keys)
            self.tables[table].history.edits += 1
            self.tiers.assign(located, sources[some], values)

    def assign_by_key(self, table: int, keys: Tensor, values: Tensor) -> bool:
        """As `assign`, for a group that `reads_by_key`. Keys may repeat, and the last value counts.

        If a value is not finite in the rows' dtype, it changes nothing and returns False. While
        there is room, the host waits only for that check, and the device not at all.
        """
        listed = self.index.key_list(table, keys)
        assignment = index_ops.AssignmentByKey(
            self.backend, self.address, self.format, table, listed, values, self._refused
        )
        if not self.capacity.takes_now(listed.bound):
            if not assignment.has_finite_values():
                return False
            self.capacity.make_room_now(self.index.find(listed))
        assignment.write()
        if not assignment.has_finite_values():
            return False
        self.context.check()  # The wait has shown any fault, which has stopped the write.
        self.tables[table].history.edits += 1
        self._end_waits(listed)
        return True

    @functools.cached_property
    def _refused(self) -> Mirror:
        return self.backend.runtime.mirror(1)

    def erase(self, keys: KeyList) -> None:
        """Their counts towards admission go too. Waits for the device."""
        for side in self.sides:
            side.tiers.erase(keys, recorded=True)

    def clear(self, tables: Collection[int]) -> None:
        for table in tables:
            self.tables[table].history.edits += 1
            self.tables[table].history.lose_track()
        for side in self.sides:
            side.index.clear(tables)
        self.tiers.tidy()

    def make_way(self, final: Mapping[int, int], cleared: Collection[int], erasing: int = 0) -> int:
        """Makes room for tables to end with this many rows, after clearing some and erasing.

        Returns how many the group will then have.
        """
        rows, going = self.index.rows(), self.index.rows_of(cleared)
        total = rows - self.index.rows_of(final) + sum(final.values())
        self.capacity.reserve(total, erasing=erasing + (going if going < rows else 0))
        return total

    def promise(self, table: int, rows: int) -> None:
        """Makes room for one table to reach `rows`, besides what the others were promised."""
        promised = {**self.promised, table: rows}
        for side in self.sides:
            counts = enumerate(side.index.counts())
            side.capacity.keep_room(sum(max(own.rows, promised.get(at, 0)) for at, own in counts))
        self.promised = promised

    # A step.

    def expect_admissions(self, located: Located) -> None:
        """Makes room for the keys that `counting` may admit, or may make wait."""
        for side in () if self.creates_rows else self.sides:
            side.capacity.make_room(located)

    def counting(
        self, located: Located, counts: KeyCounts, factor: Tensor | None
    ) -> AbstractContextManager[object]:
        """Counts the keys' occurrences, while the `with` block updates their rows."""
        if self.policy is None:
            return IN_ORDER
        return self.policy.counting(self.tiers.in_index(located), counts, factor)

    def end_step(self, backend: Backend, stepped: range, factor: Tensor | None = None) -> None:
        """Counts an applied step of some tables, applies their policies, and publishes counts."""
        if self.policy is None:
            index_ops.publish_counts(backend, self.address, stepped, factor)
        else:
            self.policy.evict(stepped, factor, stepping=True)

    def evict(self) -> None:
        """Applies the policies now."""
        if self.policy is not None:
            self.policy.evict(range(len(self.tables)), None, stepping=False)
        self.tiers.tidy()

    def warn(self) -> None:
        """It follows the whole of a step, since a filter may turn a warning into an error."""
        self.index.warn_of_drops()
        if self.layout.bounded:
            self.pinned.warn(self.index.name)

    def prepare_replay(self) -> None:
        self.context.check()
        if self.redirects.in_training and not self.graph_redirects:
            raise StateError(
                f"{self.index.name} has been frozen since its lookup was captured, so a replay "
                "would not read the row of its unknown_key; capture the graph again"
            )
        for side in self.sides:  # Where keys wait, only a step makes rows.
            side.capacity.prepare_replay(publishes=not self.creates_rows)
        self.index.moves += self.policy is not None

    # Counts, which wait for the device.

    def waiting_counts(self) -> list[int]:
        if self.waiting is None:
            return [0] * len(self.tables)
        return [counts.rows for counts in self.waiting.index.counts()]

    def stamps(self) -> list[tuple[int, ...]]:
        """For each table, numbers of which one differs after any change to its rows."""
        each = zip(self.tables, self.index.counts(), self.waiting_counts(), strict=True)
        return [(table.history.edits, *counts, waiting) for table, counts, waiting in each]


class WaitingGroup(TableGroup):
    """The counts of the keys that are not yet admitted to another group.

    Mostly those keys come to that group's step with the others, and it counts them. But where an
    unknown key has taken their place, they are this group's part in the step.
    """

    counts_only = True

    def __init__(self, admitted: Index, room: Capacity) -> None:
        super().__init__(admitted.context, admitted.tables, WAITING)
        self._admitted, self._room, self.sized_as = admitted, room, admitted.address

    def locate(self, backend: Backend, unique: KeyList, again: bool = False) -> Located:
        """The rows of those that have been admitted."""
        return self._admitted.find(unique)

    def expect_admissions(self, located: Located) -> None:
        for capacity in (self._room, self.capacity):
            capacity.make_room(located)

    def counting(
        self, located: Located, counts: KeyCounts, factor: Tensor | None
    ) -> AbstractContextManager[object]:
        return policy_ops.counting(self.backend, located, self.address, counts, factor)


def open_groups(context: Context, tables: Sequence[Table]) -> list[TableGroup]:
    """As few as can hold the tables."""
    by_layout: dict[RowLayout, list[Table]] = {}
    for table in tables:
        by_layout.setdefault(RowLayout.of(table.config), []).append(table)
    return [
        TableGroup(context, alike[at : at + most], layout)
        for layout, alike in by_layout.items()
        for most in [MOST_POLICY_TABLES if layout.has_policy else len(alike)]
        for at in range(0, len(alike), most)
    ]


@dataclass(slots=True, weakref_slot=True, eq=False)
class OwnedKeys:
    """Unique keys whose rows this rank holds, and those rows as of some epoch of their group."""

    group: TableGroup
    keys: KeyList
    located: Located | None = None
    epoch: object = None

    @property
    def is_current(self) -> bool:
        group, located = self.group, self.located
        return located is not None and self.epoch == epoch_of(group) and group.tiers.keeps(located)

    def locate(self, backend: Backend | None = None) -> Located:
        """Finds the rows, and creates the missing ones, if rows may have moved since last time."""
        if self.located is None or not self.is_current:
            group, again = self.group, self.located is not None
            group.relocations += again
            self.located = group.locate(backend or group.backend, self.keys, again)
            self.epoch = epoch_of(group)
            if again:
                group.context.lock.note_early_work()
        return self.located


def locate_together(targets: Sequence[OwnedKeys], backend: Backend | None = None) -> list[Located]:
    """Under a budget, one group may take the slots in which another has just located its rows."""
    for _ in range(3):
        found = [target.locate(backend) for target in targets]
        if all(target.is_current for target in targets):
            return found
        fit_together({t.group.tiers: rows for t, rows in zip(targets, found, strict=True)})
    raise StateError("the tables' rows moved each time that they were located; call it again")


def prepare_updates(targets: Sequence[OwnedKeys]) -> None:
    """Does all of their updates that can fail."""
    for target in sorted(targets, key=_counts_only):
        if target.group.counts_only:  # The others may just have made rows for some of its keys.
            target.located = None
        target.group.expect_admissions(target.locate())
    if targets and targets[0].group.context.budget is not None:
        locate_together(targets)
