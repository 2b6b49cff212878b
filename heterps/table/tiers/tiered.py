"""The tiers of a group whose index is whole, and whose rows are on the device, host or disk."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from heterps.backend import Backend, batch_ops, index_ops, structs
from heterps.backend.operands import KeyList, Listing, Located
from heterps.backend.tier_ops import COUNT, Reach, Use
from heterps.errors import CapacityError, StateError
from heterps.table.capacity import Capacity
from heterps.table.index import Index, Listed
from heterps.table.layout import PLACES, Column
from heterps.table.storage import Demand, Need
from heterps.table.tiers import device_slots
from heterps.table.tiers.device_slots import DeviceSlots
from heterps.table.tiers.device_tier import DeviceTier, Fetch, Usage

# A load comes in pieces of this share of the device's budget, so that it needs few slots.
_PIECE_SHARE = 16


class Tiered(DeviceTier):
    """Policies, erasure and the marks for deltas need only the index, and so see every tier.

    The rows that it locates are device slots, which kernels see as a group with no index.
    """

    def __init__(self, index: Index, capacity: Capacity) -> None:
        assert index.context.budget is not None
        arena, self.budget = index.arena, index.context.budget
        index.device_slots = DeviceSlots(
            index.backend,
            self.budget,
            index.layout,
            index.address,
            lambda: arena.cells(PLACES)[:, 0],
        )
        index.upload()
        self._close_disk = disk.close if (disk := index.device_slots.host.disk) else None
        self.wanted = 0
        """The device slots that the latest lookup may have needed."""
        super().__init__(index, capacity)

    @property
    def slots(self) -> DeviceSlots:
        self.index.context.require_open()
        assert self.index.device_slots is not None
        return self.index.device_slots

    def close(self) -> None:
        super().close()
        if self._close_disk is not None:
            self._close_disk()

    # What the budget asks.

    def demand(self, need: Need) -> Demand | None:
        super().demand(need)
        slots, own = self.slots, self._capacity
        return Demand(
            slots.pool.columns.row_bytes,
            slots.host.pool.columns.row_bytes,
            capacity := max(need.capacity, self.index.arena.capacity),
            max(need.rows, own.awaited, own.kept, int(self.index.group_counts[0])),
            max(need.device_slots, min(capacity, 1)),
            self.wanted + slots.pinned,
            *slots.counts[: COUNT["on_disk"]].tolist(),
        )

    def resize(self, device_slots: int | None, host_slots: int | None, growing: bool) -> None:
        slots, host = self.slots, self.slots.host
        try:
            if host_slots is not None and growing and host_slots > host.pool.size:
                host.pool.grow(host_slots)
            if host_slots is not None and not growing and host_slots < host.pool.size:
                host.shrink(host_slots)
            if device_slots is not None and growing and device_slots > slots.pool.size:
                slots.grow(device_slots)
            if device_slots is not None and not growing and device_slots < slots.pool.size:
                slots.shrink(device_slots)
        finally:
            self.index.upload()

    def _insist(self, slots: int, rows: int = 0) -> None:
        needs = f"{self.index.name} needs {slots:,} rows of {self.index.layout.row_bytes} bytes"
        with _on_the_device(needs, f", and {rows:,} in all" if rows else ""):
            self.budget.arrange({self.index.address: Need(slots, rows)})

    # Keys and rows.

    def keeps(self, located: Located) -> bool:
        return located.clock >= self.slots.kept_from

    def in_index(self, located: Located) -> Located:
        assert located.entries is not None
        return self._located(located.list, located.entries)

    def _count(self, unique: KeyList) -> int:
        """The best bound that costs no wait."""
        runtime = self._backend.runtime
        if runtime.capturing():
            raise StateError(
                f"{self.index.name} has rows below the device, and cannot be captured in a CUDA "
                "graph; capture the dense model alone, or give Storage only device_bytes"
            )
        return unique.size() if runtime.is_host else unique.bound

    def _surely_fit(self, keys: int) -> bool:
        slots, index = self.slots, self.index
        room = slots.pool.size + slots.host.pool.size
        return slots.surely_fit(keys) and (
            room >= index.arena.capacity or index.occupancy.least_free(room, structs.MAX_ROWS) >= 0
        )

    def _fetch(self, unique: Located, use: Use, insisting: bool = True) -> Located:
        slots, keys = self.slots, self._count(unique.list)
        slots.repin()
        if self._surely_fit(keys):
            self.wanted = keys
            return slots.bring(unique, use, Reach.UNINITIALIZED_TOO, slots.protect(keys))
        residency = slots.residency(unique)
        is_full = slots.host.disk is None and not slots.has_room_for(len(residency.uninitialized))
        if is_full or residency.rows > slots.pool.size:
            if not insisting:
                slots.count_hits(residency)
                raise CapacityError("the rows do not fit")
            self._insist(residency.rows, self.index.rows() if is_full else 0)
            residency = slots.residency(unique)
        elif insisting and (needed := slots.first_crowding(residency)):
            with contextlib.suppress(MemoryError):  # Then the pass makes way.
                self.budget.arrange({self.index.address: Need(needed)})
            residency = slots.residency(unique)
        self.wanted = residency.rows if insisting else self.wanted
        self.tidy()  # A policy may have evicted many.
        return slots.fetch(unique, use, residency)

    def _create(self, found: Located, use: Use) -> Located:
        """If the missing rows cannot be brought, they are not made."""
        keys = found.list
        before = None if self._surely_fit(self._count(keys)) else found.rows[: keys.size()].clone()
        index_ops.insert(self._backend, found, blank=True)  # Rows start in their device slots.
        try:
            return self._fetch(found, use)
        except CapacityError:
            if before is not None:
                new = (before == structs.MISSING).nonzero()[:, 0]
                self.erase(KeyList(keys.keys[new], keys.tables[new], len(new)), recorded=False)
            raise

    def locate(self, backend: Backend, unique: KeyList, creates: bool, again: bool) -> Located:
        self.index.context.background.join()
        use, size = Use.AGAIN if again else Use.LOOKUP, self.slots.pool.size
        keys, found = self._count(unique), self.index.find(unique)
        if not creates:
            return self._fetch(found, use)
        if keys > size and (keys := self._rows_needed(found)) > size:
            self._insist(keys)  # Before the index grows for a batch that can never fit.
            self.wanted = keys
        self._capacity.make_room(found)
        return self._create(found, use)

    def _rows_needed(self, found: Located) -> int:
        count, device = found.list.size(), self._backend.device
        frozen = torch.tensor([table.frozen for table in self.index.tables], device=device)
        rows, tables = found.rows[:count], found.list.tables[:count]
        return int(((rows >= 0) | ((rows == structs.MISSING) & ~frozen[tables.clamp(0)])).sum())

    def claim(self, found: Located) -> Located:
        return self._create(found, Use.AGAIN)

    def read(self, backend: Backend, keys: KeyList, is_unique: bool = False) -> Located:
        """It takes no memory from other groups, and cannot fail for want of room."""
        self._count(keys)
        if not is_unique:
            unique = batch_ops.dedup(backend, keys.keys, keys.tables, keys.bound)
            located, inverse = self.read(backend, unique.list, is_unique=True), unique.inverse
            assert inverse is not None
            rows = torch.cat((located.rows, inverse.new_zeros(1)))[inverse.clamp(min=0)]
            return located._replace(list=keys, rows=rows.where(inverse >= 0, inverse))
        found = self.index.find(keys)
        try:
            return self._fetch(found, Use.LOOKUP, insisting=False)
        except CapacityError:
            return device_slots.copies(self.slots, found)

    def prefetch(self, unique: KeyList) -> Fetch:
        slots = self.slots
        if self._backend.runtime.is_host or not slots.surely_fit(unique.bound):
            return Fetch(waiting=functools.partial(self._prefetch_slowly, unique))
        protection = slots.protect(unique.bound)
        return Fetch(
            slots.assign(self.index.find(unique), Use.AHEAD, Reach.HOST_TOO, protection)[1]
        )

    def _prefetch_slowly(self, unique: KeyList) -> None:
        slots, found = self.slots, self.index.find(unique)
        residency = slots.residency(found)
        if slots.keeps_latest(residency.rows - residency.pinned):
            slots.fetch(found, Use.AHEAD, residency)

    def tidy(self) -> None:
        self.slots.host.tidy()

    # Columns by row.

    def _piece_rows(self) -> int:
        pool = self.slots.pool
        share = self.budget.device_bytes // _PIECE_SHARE // self.budget.tenants
        rows = max(share // pool.columns.row_bytes, pool.size // 4, 1)
        return min(rows, pool.size or rows)  # A group that is full can be given no more slots.

    def pieces(self, unique: KeyList) -> Iterator[tuple[slice, KeyList]]:
        start, count = 0, unique.size()
        while start < count:
            some = slice(start, start := min(start + self._piece_rows(), count))
            yield some, KeyList(unique.keys[some], unique.tables[some], start - some.start)

    def prepare_visits(self) -> None:
        host = self.slots.host
        if host.disk is not None and host.disk.bytes:
            host.disk.reserve(host.pool.size)

    def visit(self, listed: Listed) -> Iterator[Located]:
        for some, keys in self.pieces(self.index.key_list(listed.table, listed.keys)):
            yield self._fetch(self._located(keys, listed.rows[some]), Use.AGAIN)

    def cells(self, located: Located, column: Column) -> tuple[Tensor, Tensor]:
        if column in self.index.layout.moving:
            return self.slots.pool.cells(column), located.rows
        return super().cells(self.in_index(located), column)

    def marks(self) -> Tensor:
        self.slots.pass_marks()
        return super().marks()

    def assign(self, located: Located, sources: Tensor, values: Tensor) -> None:
        for each in (located, self.in_index(located)):
            super().assign(each, sources, values)

    def gather_to_host(self, listed: Listed, outs: Mapping[Column, Tensor]) -> None:
        moving = {c: out for c, out in outs.items() if c in self.index.layout.moving}
        super().gather_to_host(listed, {c: out for c, out in outs.items() if c not in moving})
        keys = self.index.key_list(listed.table, listed.keys)
        device_slots.gather(self.slots, self._located(keys, listed.rows), moving)

    def gather(self, listed: Listed, *columns: Column) -> list[Tensor]:
        count = len(listed.keys)
        outs = {c: torch.empty(count, c.width, dtype=c.dtype, device="cpu") for c in columns}
        self.gather_to_host(listed, outs)
        return [out.to(self._backend.device) for out in outs.values()]

    def out_of_reach(self, table: int) -> Iterator[Listed]:
        """Those on disk, and those that are uninitialized."""
        rows = self.index.rows()
        if rows == sum(self.slots.counts[: COUNT["on_disk"]].tolist()):
            return
        for _, keys, numbers in self.index.scan(Listing.EVERY_ROW, table):
            places = self.slots.places()[numbers]
            chosen = (places < 0).nonzero()[:, 0]
            chosen = chosen[places[chosen].argsort(descending=True)]  # The order of the file.
            yield Listed(table, keys[chosen], numbers[chosen])

    def usage(self) -> list[Usage]:
        slots, rows = self.slots, self.index.rows()
        counts, file = dict(zip(COUNT, slots.counts.tolist(), strict=True)), slots.host.disk
        below = counts["host"] + counts["on_disk"]
        device = Usage(rows - below, slots.pool.columns.bytes, counts["device_hits"])
        moved = counts["fetched"], counts["written_back"]
        host = Usage(counts["host"], slots.host.pool.columns.bytes, counts["host_hits"], *moved)
        disk = Usage(counts["on_disk"], hits=slots.disk_hits)
        if file is not None:
            disk.bytes, disk.fetched, disk.written = file.bytes, file.fetched, file.written
        return [device, host, disk]


def fit_together(located: Mapping[DeviceTier, Located]) -> None:
    """Gives each group the slots that its rows need, at the cost of the groups that are idle."""
    tiered = {tiers: found for tiers, found in located.items() if isinstance(tiers, Tiered)}
    for budget in {tiers.budget for tiers in tiered}:
        needs = {
            tiers.index.address: Need(int((found.rows[: found.list.size()] >= 0).sum()))
            for tiers, found in tiered.items()
            if tiers.budget is budget
        }
        rows = sum(need.device_slots for need in needs.values())
        with _on_the_device(f"a step needs {rows:,} rows"):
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
