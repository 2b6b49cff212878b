"""The tables of one row layout. They share an index, an arena, headroom and launches."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import structs
from heterps.backend.operands import Distinct, KeyList, Listing, Rows, Tally
from heterps.table.cells import Cells, Listed
from heterps.table.holds import Holds
from heterps.table.layout import WAITING, RowLayout
from heterps.table.room import count_missing
from heterps.table.site import Site
from heterps.table.table import Table
from heterps.table.tiers.usage import Usage

# A scan lists this many slots at a time, so that its memory does not grow with the tables.
_SCAN_SLOTS = 2**20

_NOTHING = contextlib.nullcontext()


class TableCounts(NamedTuple):
    rows: int
    steps: int
    dropped: int
    evicted: int


class Staging(NamedTuple):
    move: Callable[[], None] | None = None
    """Must come next. It does not wait, and may run beside an update of the latest lookups."""
    waiting: Callable[[], None] | None = None
    """Waits for the device or the disk, and may be left out."""


class Store(Cells):
    """It keeps every key. lifecycle.py has the stores that do not."""

    ROWS, STEPS, DROPPED, EVICTED = range(len(TableCounts._fields))

    awaited = 0
    """During a load, the rows whose room a budget must not give to other stores."""

    waiting: "Store | None" = None
    """The counts of keys that are not yet admitted."""

    @torch.inference_mode(False)
    def __init__(self, site: Site, tables: Sequence[Table], layout: RowLayout) -> None:
        backend, shares = site.backend, [table.max_rows for table in tables]
        self.fault, self.lock, self.tables = site.fault, site.lock, list(tables)
        super().__init__(site, layout, sum(filter(None, shares)) if all(shares) else None)
        self.relocations = 0
        self.trainable = True
        self.direct = None if site.tiered else backend.direct
        """If there is one, a read needs no plan, and so can run beside one."""
        self._words = backend.longs(structs.STORE_WORDS)
        self._settings = backend.longs(structs.TABLE_WORDS * len(tables))
        self.table_counts = backend.longs(len(TableCounts._fields) * len(tables)).zero_()
        self.table_counts = self.table_counts.view(len(tables), -1)
        self.address = self._words.data_ptr()
        self.holds = Holds(backend.runtime)
        self._moves = 0
        self._promised: dict[int, int] = {}
        self._warned = False
        self._upload_struct()
        self.upload_settings()

    @property
    def sides(self) -> list["Store"]:
        return [self, self.waiting] if self.waiting else [self]

    @property
    def epoch(self) -> int:
        """Row numbers found in an earlier epoch must be found again."""
        return self._moves + self.fault.raised

    def _names(self) -> str:
        others = f" (with {len(self.tables) - 1} more of its kind)" * (len(self.tables) > 1)
        return f"table {self.tables[0].config.name!r}{others}"

    def check(self, updating: bool = False) -> None:
        """Raises what stands in the way of using the store, or only of updating located rows."""
        _ = self.arena
        self.background.join(moves=not updating)
        self.fault.check()

    def close(self) -> None:
        self.background.join()
        for side in self.sides:
            side._arena = None
            if self.budget is not None:
                self.budget.dismiss(side)

    def upload_settings(self) -> None:
        self.trainable = not all(table.frozen for table in self.tables)
        for side in self.sides:
            packed = b"".join(table.pack(side.layout is WAITING) for table in self.tables)
            self.backend.upload(side._settings.data_ptr(), packed)

    @contextlib.contextmanager
    def thawed(self, table: int) -> Iterator[None]:
        """Lets a load create rows in a frozen table."""
        if not self.tables[table].frozen:
            yield
            return
        self._set_frozen(table, False)
        try:
            yield
        finally:
            self._set_frozen(table, True)

    def _set_frozen(self, table: int, frozen: bool) -> None:
        self.tables[table].frozen = frozen
        self.upload_settings()

    def _upload_struct(self) -> None:
        self.backend.upload(self.address, self._struct().pack())

    def _struct(self) -> structs.StoreStruct:
        arena = self.arena
        return structs.StoreStruct(
            arena.index.address,
            arena.slots,
            arena.usable_slots,
            arena.capacity,
            arena.free_rows.data_ptr(),
            self._settings.data_ptr(),
            self.table_counts.data_ptr(),
            self._counts.data_ptr(),
            self._gauge.mirror.address,
            self.fault.words[0],
            self.fault.words[1],
            0,
            arena.columns.addresses(),
        )

    # Keys and rows.

    def find(self, keys: KeyList) -> Rows:
        return self.backend.find(self.address, self.format, keys)

    def read(self, keys: KeyList, distinct: bool = False) -> Rows:
        """As `find`, for a caller that will read the rows at once."""
        return self.find(keys)

    def locate(self, distinct: KeyList, again: bool = False) -> Rows:
        """The rows of distinct keys, created where they are missing and need no admission."""
        return self._create(self.find(distinct))

    def locate_noted(self, distinct: Distinct, noted: Tensor | None) -> Rows:
        """As `locate`, from what a read by `direct` has found."""
        assert self.direct is not None
        inserting = not self.waiting and self._takes(distinct.list.bound)
        rows = self.direct.pick(self.address, self.format, distinct, noted, inserting)
        return rows if inserting else self._create(rows)

    def _create(self, found: Rows) -> Rows:
        if not self.waiting:
            self._make_room(found)
            self.backend.insert(found)
        return found

    def keeps(self, rows: Rows) -> bool:
        """Whether rows that were located in this epoch are still where they were."""
        return True

    def stage(self, distinct: KeyList) -> Staging:
        """Begins to bring the keys' rows to the device, and returns what is left to do."""
        return Staging()

    def locate_now(self, distinct: KeyList, blank: bool = False) -> Rows:
        """For one of a load's `pieces`: it admits all, may wait, and leaves no headroom.

        With `blank`, the caller will write every column.
        """
        rows = self.find(distinct)
        if self._has_graphs or distinct.bound > self._surely_free():
            self._top_up(self.rows() + count_missing(rows), 0)
        self._gauge.offer(distinct.bound)
        rows = self._insert_now(rows, blank)
        if self.waiting:
            self._moves += 1
            self.waiting.erase(distinct)
        return rows

    def _insert_now(self, rows: Rows, blank: bool) -> Rows:
        (self.backend.claim if blank else self.backend.insert)(rows)
        return rows

    def assign(self, table: int, distinct: KeyList, sources: Tensor, values: Tensor) -> None:
        """Starts each key's row afresh from the row of `values` that `sources` names."""
        for some, keys in self.pieces(distinct):
            with self.thawed(table):
                rows = self.locate_now(keys, blank=True)
            self.tables[table].history.edits += 1
            self.start(rows, sources[some], values)

    # Removing keys, and listing them.

    def erase(self, keys: KeyList) -> None:
        """Their counts towards admission go too. Waits for the device."""
        for side in self.sides:
            side.erase_own(keys, recorded=True)

    def erase_own(self, keys: KeyList, recorded: bool) -> None:
        """Unless `recorded`, no delta will tell of it."""
        self.backend.erase(self.address, keys, recorded)
        self._moves += 1
        self._wait()

    def clear(self, tables: Collection[int]) -> None:
        for table in tables:
            self.tables[table].history.edits += 1
            self.tables[table].history.lose_track()
        for side in self.sides:
            side._clear(tables)

    def _clear(self, tables: Collection[int]) -> None:
        going = self.rows_of(tables)
        self._moves += 1
        if going == self.rows():  # Then the index need not be rebuilt beside itself.
            self.collect_removals()
            self._empty()
        elif going:
            for table, keys, _ in self.scan(Listing.EVERY_ROW):
                if table in tables:
                    self.backend.erase(self.address, self.key_list(table, keys), False)
        self._wait()

    def _empty(self) -> None:
        self.arena.empty()
        self._counts[:2] = self.table_counts[:, self.ROWS] = 0

    def rows_of(self, tables: Collection[int]) -> int:
        counts = self.counts()
        return sum(counts[table].rows for table in tables)

    def make_way(self, final: Mapping[int, int], cleared: Collection[int], erasing: int = 0) -> int:
        """Makes room for tables to end with this many rows, after clearing some and erasing.

        Returns how many the store will then have.
        """
        rows, going = self.rows(), self.rows_of(cleared)
        erasing += going if going < rows else 0
        self.reserve(total := rows - self.rows_of(final) + sum(final.values()), erasing=erasing)
        return total

    def promise(self, table: int, rows: int) -> None:
        """Makes room for one table to reach `rows`, besides what the others were promised."""
        promised = {**self._promised, table: rows}
        for side in self.sides:
            side.keep_room(
                sum(max(c.rows, promised.get(i, 0)) for i, c in enumerate(side.counts()))
            )
        self._promised = promised

    def entries(self, table: int) -> Listed:
        """A table's keys in ascending order, and their rows."""
        everywhere, count = range(self.arena.slots), self.counts()[table].rows
        keys, _, rows = self.backend.list_keys(
            self.address, everywhere, Listing.EVERY_ROW, table, count
        )
        keys, order = keys.sort()
        return Listed(table, keys, rows[order])

    def scan(self, listing: Listing, only: int | None = None) -> Iterator[Listed]:
        """Meanwhile rows may be erased, but none may be made."""
        slots, step = self.arena.slots, max(_SCAN_SLOTS // self.backend.runtime.scarcity(), 1)
        if listing is Listing.CHANGED_ROWS:
            self.marks()
        for start in range(0, slots, step):
            some = range(start, min(start + step, slots))
            keys, tables, rows = self.backend.list_keys(
                self.address, some, listing, only, len(some)
            )
            if not len(keys):
                continue
            if only is not None or len(self.tables) == 1:
                yield Listed(only or 0, keys, rows)
                continue
            tables, order = tables.sort(stable=True)
            present, counts = (
                its.tolist() for its in tables.unique_consecutive(return_counts=True)
            )
            yield from map(Listed, present, keys[order].split(counts), rows[order].split(counts))

    def collect_removals(self) -> None:
        counts = self.counts()
        if not self._gauge.erased or not any(table.history.saved for table in self.tables):
            return
        try:
            for table, keys, _ in self.scan(Listing.REMOVALS):
                history = self.tables[table].history
                history.note_removals(self.layout is WAITING, keys, counts[table].rows)
        except BaseException:  # The index has already forgotten what it listed.
            for each in self.tables:
                each.history.lose_track()
            raise

    # A step. The first three do nothing in a store with no policies.

    def expect(self, rows: Rows) -> None:
        """Makes room for the keys that `counting` may admit."""

    def counting(
        self, rows: Rows, tally: Tally, factor: Tensor | None
    ) -> AbstractContextManager[None]:
        """Credits the keys with their occurrences, while the `with` block updates their rows."""
        return _NOTHING

    def sweep(self) -> None:
        """Applies the policies now."""

    def end_step(self, stepped: range, factor: Tensor | None = None) -> None:
        """Counts an applied step of some tables, and has the device report its counts."""
        self.backend.settle(self.address, stepped, factor)

    def warn(self) -> None:
        """It follows the whole of a step, since a filter may turn a warning into an error."""
        self._warn_of_drops()

    # Counts.

    def _report(self) -> None:
        self.backend.settle(self.address, range(0), None)
        self._gauge.mark()

    def counts(self) -> list[TableCounts]:
        """Waits for the device."""
        self._wait()
        return [TableCounts(*counts) for counts in self.table_counts.tolist()]

    def waiting_counts(self) -> list[int]:
        return (
            [its.rows for its in self.waiting.counts()] if self.waiting else [0] * len(self.tables)
        )

    def stamps(self) -> list[tuple[int, ...]]:
        """For each table, numbers of which one differs after any change to its rows."""
        each = zip(self.tables, self.counts(), self.waiting_counts(), strict=True)
        return [(table.history.edits, *counts, waiting) for table, counts, waiting in each]

    def usage(self) -> list[Usage]:
        """By tier. Waits for the device."""
        return [Usage(self.rows()), Usage(), Usage()]

    def _wait(self) -> None:
        self.check()
        self._report()
        self.fault.check(wait=True)
        self._warn_of_drops()

    def _warn_of_drops(self) -> None:
        if not self._warned and self._gauge.dropped:
            self._warned = True
            warnings.warn(
                f"{self._names()}: an update was dropped because its result was not finite; "
                "stats() counts these. Lower the rate, or clip the gradients"
                + ". A negative show or click is dropped too"
                * self.layout.counts_clicks,
                RuntimeWarning,
                stacklevel=2,
            )
