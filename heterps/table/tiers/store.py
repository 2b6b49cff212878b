"""A store whose index is whole, and whose rows are in frames, in berths or on disk."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from heterps.backend import structs
from heterps.backend.operands import KeyList, Rows, Tally
from heterps.backend.tiers import Count, Reach, Use
from heterps.errors import CapacityError, StateError
from heterps.table.cells import Listed
from heterps.table.layout import MARKS, PLACES, Column, RowLayout
from heterps.table.site import Site
from heterps.table.store import Staging, Store
from heterps.table.table import Table
from heterps.table.tiers import in_place
from heterps.table.tiers.budget import Budget, Need, Tenant
from heterps.table.tiers.folder import Folder
from heterps.table.tiers.frames import Frames
from heterps.table.tiers.shares import Demand
from heterps.table.tiers.usage import Usage

# A load comes in pieces of this share of the device's budget, so that it needs few frames.
_PIECE_SHARE = 16


class TieredStore(Store):
    """Policies, erasure and the marks for deltas need only the index, and so see every tier."""

    budget: Budget
    wanted = 0
    """The frames that the latest lookup may have needed."""
    _frames: Frames | None = None
    _folder: Folder | None = None

    def __init__(self, site: Site, tables: Sequence[Table], layout: RowLayout) -> None:
        super().__init__(site, tables, layout)
        arena, self._folder = self.arena, self.budget.folder()
        self._frames = Frames(
            self.backend, self.budget, layout, self.address, lambda: arena.cells(PLACES).view(-1)
        )
        self._upload_struct()

    @property
    def frames(self) -> Frames:
        if self._frames is None:
            raise StateError(f"{self._names()} is closed; make a new one")
        return self._frames

    def check(self, updating: bool = False) -> None:
        if self._folder is not None:
            self._folder.check()
        super().check(updating)

    def _struct(self) -> structs.StoreStruct:
        return super()._struct()._replace(tiers=self._frames.address if self._frames else 0)

    def _upload_struct(self) -> None:
        super()._upload_struct()
        if self._frames is not None:
            self._frames.upload(self._struct())

    def close(self) -> None:
        super().close()
        frames, self._frames, self._folder = self._frames, None, None
        if frames is not None and frames.lower.disk is not None:
            frames.lower.disk.close()

    # What the budget asks.

    def demand(self, need: Need) -> Demand | None:
        super().demand(need)
        if (frames := self._frames) is None:
            return None
        framed, berthed = frames.counts[: Count.ON_DISK].tolist()
        return Demand(
            frames.level.columns.row_bytes,
            frames.lower.berths.columns.row_bytes,
            capacity := max(need.capacity, self.arena.capacity),
            max(need.rows, self.awaited, self._kept, int(self._counts[0])),
            max(need.frames, min(capacity, 1)),
            self.wanted + frames.pinned,
            framed,
            berthed,
        )

    def resize(self, frames: int | None, berths: int | None, growing: bool) -> None:
        own, lower = self.frames, self.frames.lower
        try:
            if berths is not None and growing and berths > lower.berths.size:
                lower.berths.grow(berths)
            if berths is not None and not growing and berths < lower.berths.size:
                lower.shrink(berths)
            if frames is not None and growing and frames > own.level.size:
                own.grow(frames)
            if frames is not None and not growing and frames < own.level.size:
                own.shrink(frames)
        finally:
            self._upload_struct()

    def _insist(self, frames: int, rows: int = 0) -> None:
        needs = f"{self._names()} needs {frames:,} rows of {self.layout.row_bytes} bytes"
        with _on_the_device(needs, f", and {rows:,} in all" if rows else ""):
            self.budget.arrange({self: Need(frames, rows)})

    # Keys and rows.

    def keeps(self, rows: Rows) -> bool:
        return rows.clock >= self.frames.kept_from

    def _count(self, distinct: KeyList) -> int:
        """The best bound that costs no wait."""
        runtime = self.backend.runtime
        if runtime.capturing():
            raise StateError(
                f"{self._names()} has rows below the device, and cannot be captured in a CUDA "
                "graph; capture the dense model alone, or give Storage only device_bytes"
            )
        return distinct.size() if runtime.is_host else distinct.bound

    def _surely_seats(self, keys: int) -> bool:
        frames = self.frames
        room = frames.level.size + frames.lower.berths.size
        return frames.surely_seat(keys) and (
            room >= self.arena.capacity or self._gauge.least_free(room, structs.MAX_ROWS) >= 0
        )

    def _fetch(self, distinct: Rows, use: Use, insisting: bool = True) -> Rows:
        frames, keys = self.frames, self._count(distinct.keys)
        frames.repin()
        if self._surely_seats(keys):
            self.wanted = keys
            return frames.bring(distinct, use, Reach.UNBORN_TOO, frames.guard(keys))
        census = frames.census(distinct)
        homeless = frames.lower.disk is None and not frames.holds_unborn(len(census.unborn))
        if homeless or census.rows > frames.level.size:
            if not insisting:
                frames.count_hits(census)
                raise CapacityError("the rows do not fit")
            self._insist(census.rows, self.rows() if homeless else 0)
            census = frames.census(distinct)
        elif insisting and (needed := frames.first_crowding(census)):
            with contextlib.suppress(MemoryError):  # Then the pass makes way.
                self.budget.arrange({self: Need(needed)})
            census = frames.census(distinct)
        self.wanted = census.rows if insisting else self.wanted
        self.frames.lower.tidy()  # A sweep may have erased many.
        return frames.fetch(distinct, use, census)

    def _created(self, rows: Rows, use: Use) -> Rows:
        """If the missing rows cannot be brought, they are not made."""
        count = self._count(rows.keys)
        found = None if self._surely_seats(count) else rows.numbers[: rows.keys.size()].clone()
        self.backend.insert(rows)
        try:
            return self._fetch(rows, use)
        except CapacityError:
            if found is not None:
                new = (found == structs.MISSING).nonzero()[:, 0]
                made = KeyList(rows.keys.keys[new], rows.keys.tables[new], len(new))
                self.erase_own(made, recorded=False)
            raise

    def locate(self, distinct: KeyList, again: bool = False) -> Rows:
        self.background.join()
        use, size = Use.AGAIN if again else Use.LOOKUP, self.frames.level.size
        keys, rows = self._count(distinct), self.find(distinct)
        if self.waiting:
            return self._fetch(rows, use)
        if keys > size and (keys := self._rows_needed(rows)) > size:
            self._insist(keys)  # Before the index grows for a batch that can never fit.
            self.wanted = keys
        self._make_room(rows)
        return self._created(rows, use)

    def _rows_needed(self, found: Rows) -> int:
        count = found.keys.size()
        frozen = torch.tensor([table.frozen for table in self.tables], device=self.backend.device)
        numbers, tables = found.numbers[:count], found.keys.tables[:count]
        return int(
            ((numbers >= 0) | ((numbers == structs.MISSING) & ~frozen[tables.clamp(0)])).sum()
        )

    def _insert_now(self, rows: Rows, blank: bool) -> Rows:
        return self._created(rows, Use.AGAIN)

    def read(self, keys: KeyList, distinct: bool = False) -> Rows:
        """It takes no memory from other stores, and cannot fail for want of room."""
        self._count(keys)
        if not distinct:
            each = self.backend.dedup(keys.keys, keys.tables, keys.bound)
            rows, restore = self.read(each.list, distinct=True), each.restore
            numbers = torch.cat((rows.numbers, restore.new_zeros(1)))[restore.clamp(min=0)]
            return rows._replace(keys=keys, numbers=numbers.where(restore >= 0, restore))
        rows = self.find(keys)
        try:
            return self._fetch(rows, Use.LOOKUP, insisting=False)
        except CapacityError:
            return in_place.copies(self.frames, rows)

    def stage(self, distinct: KeyList) -> Staging:
        frames = self.frames
        if self.backend.runtime.is_host or not frames.surely_seat(distinct.bound):
            return Staging(waiting=functools.partial(self._stage_slowly, distinct))
        guard = frames.guard(distinct.bound)
        _, move = frames.seat(self.find(distinct), Use.AHEAD, Reach.BERTHS_TOO, guard)
        return Staging(move=move)

    def _stage_slowly(self, distinct: KeyList) -> None:
        frames, rows = self.frames, self.find(distinct)
        census = frames.census(rows)
        if frames.keeps_latest(census.rows - census.pinned):
            frames.fetch(rows, Use.AHEAD, census)

    def _entries(self, rows: Rows) -> Rows:
        assert rows.entries is not None
        return Rows(self.address, self.format, rows.keys, rows.entries)

    def counting(
        self, rows: Rows, tally: Tally, factor: Tensor | None
    ) -> AbstractContextManager[None]:
        return super().counting(self._entries(rows), tally, factor)

    # Cells.

    def _piece_rows(self) -> int:
        level = self.frames.level
        share = self.budget.device_bytes // _PIECE_SHARE // self.budget.tenants
        rows = max(share // level.columns.row_bytes, level.size // 4, 1)
        return min(rows, level.size or rows)  # A store that is full can be given no more frames.

    def pieces(self, distinct: KeyList) -> Iterator[tuple[slice, KeyList]]:
        start, count = 0, distinct.size()
        while start < count:
            some = slice(start, start := min(start + self._piece_rows(), count))
            yield some, KeyList(distinct.keys[some], distinct.tables[some], start - some.start)

    def prepare_visits(self) -> None:
        lower = self.frames.lower
        if lower.disk is not None and lower.disk.bytes:
            lower.disk.reserve(lower.berths.size)

    def visit(self, listed: Listed) -> Iterator[Rows]:
        for some, keys in self.pieces(self.key_list(listed.table, listed.keys)):
            yield self._fetch(Rows(self.address, self.format, keys, listed.rows[some]), Use.AGAIN)

    def cells(self, rows: Rows, column: Column) -> tuple[Tensor, Tensor]:
        if column in self.layout.moving:
            return self.frames.level.cells(column), rows.numbers
        return super().cells(self._entries(rows), column)

    def marks(self) -> Tensor:
        self.frames.pass_marks()
        return self.arena.cells(MARKS)

    def start(self, rows: Rows, sources: Tensor, values: Tensor) -> None:
        for each in (rows, self._entries(rows)):
            super().start(each, sources, values)

    def gather_to_host(self, listed: Listed, outs: Mapping[Column, Tensor]) -> None:
        moving = {column: out for column, out in outs.items() if column in self.layout.moving}
        super().gather_to_host(listed, {c: out for c, out in outs.items() if c not in moving})
        keys = self.key_list(listed.table, listed.keys)
        in_place.gather(self.frames, Rows(self.address, self.format, keys, listed.rows), moving)

    def gather(self, listed: Listed, *columns: Column) -> list[Tensor]:
        count = len(listed.keys)
        outs = {c: torch.empty(count, c.width, dtype=c.dtype, device="cpu") for c in columns}
        self.gather_to_host(listed, outs)
        return [out.to(self.backend.device) for out in outs.values()]

    # Space.

    def erase_own(self, keys: KeyList, recorded: bool) -> None:
        super().erase_own(keys, recorded)
        self.frames.lower.tidy()

    def sweep(self) -> None:
        super().sweep()
        self.frames.lower.tidy()

    def _empty(self) -> None:
        super()._empty()
        self.frames.empty()

    def clear(self, tables: Collection[int]) -> None:
        super().clear(tables)
        self.frames.lower.tidy()

    def usage(self) -> list[Usage]:
        frames, (device, host, disk) = self.frames, super().usage()
        counts, file = frames.counts.tolist(), frames.lower.disk
        berthed, on_disk = counts[Count.BERTHS], counts[Count.ON_DISK]
        device.rows -= berthed + on_disk
        device.bytes += frames.level.columns.bytes
        device.hits = counts[Count.FRAME_HITS]
        host.rows, host.hits = berthed, counts[Count.BERTH_HITS]
        host.bytes += frames.lower.berths.columns.bytes
        host.fetched, host.written = counts[Count.FETCHED], counts[Count.WRITTEN_BACK]
        disk.rows, disk.hits = on_disk, frames.disk_hits
        if file is not None:
            disk.bytes += file.bytes
            disk.fetched, disk.written = file.fetched, file.written
        return [device, host, disk]


def fit_together(located: Mapping[Store, Rows]) -> None:
    """Gives each store the frames that its rows need, at the cost of the stores that are idle."""
    tiered = {store: rows for store, rows in located.items() if isinstance(store, TieredStore)}
    for budget in {store.budget for store in tiered}:
        needs: dict[Tenant, Need] = {
            store: Need(int((rows.numbers[: rows.keys.size()] >= 0).sum()))
            for store, rows in tiered.items()
            if store.budget is budget
        }
        with _on_the_device(f"a step needs {sum(need.frames for need in needs.values()):,} rows"):
            budget.arrange(needs)


@contextlib.contextmanager
def _on_the_device(needs: str, besides: str = "") -> Iterator[None]:
    try:
        yield
    except CapacityError:
        raise
    except MemoryError as error:
        raise CapacityError(
            f"{needs} on the device at once{besides}: {error}. The rows are intact; use a smaller "
            "batch, or larger budgets"
        ) from error
