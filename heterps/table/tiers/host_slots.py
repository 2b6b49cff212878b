"""A table group's rows below the device: records in host slots, and under those on disk."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from heterps.backend.operands import Arguments, ceil_div
from heterps.backend.runtime import Runtime
from heterps.backend.tier_ops import CHUNK_BYTES, COUNT, FIRST_HOST_SLOT, FREE
from heterps.table.arena import Columns
from heterps.table.layout import Column
from heterps.table.storage import Budget
from heterps.table.tiers.disk import SPAN, Disk

_ROWS, _FREE_SLOTS = (Column(name, torch.int32, 1) for name in ("rows", "free"))

# Rows leave for the disk a segment at a time, so one is at most this share of the host's memory.
_SEGMENT_SHARE = 32


class SlotPool:
    """Slots for rows, on the device or on the host, and a stack of the free ones.

    Its methods wait for the device. Those of a pool `on_host` use tensors of the host.
    """

    def __init__(
        self, runtime: Runtime, columns: Sequence[Column], on_host: bool, used: Tensor
    ) -> None:
        region = functools.partial(runtime.region, on_host=on_host, shrinks=True)
        self.columns = Columns((*columns, _ROWS, _FREE_SLOTS), region)
        self._runtime, self._on_host, self._used = runtime, on_host, used
        self.size = 0

    def fields(self) -> Arguments:
        addresses = {column.name: self.columns.address(column) for column in (_ROWS, _FREE_SLOTS)}
        return {**addresses, "used": self._used, "size": self.size}

    def cells(self, column: Column) -> Tensor:
        return self.columns.cells(column, self._on_host)

    @property
    def rows(self) -> Tensor:
        return self.cells(_ROWS).view(-1)

    @property
    def _stack(self) -> Tensor:
        return self.cells(_FREE_SLOTS).view(-1)

    def used(self) -> int:
        return int(self._used)

    def free(self) -> int:
        return self.size - self.used()

    def occupied(self, start: int, count: int) -> Tensor:
        """Of that many slots."""
        return (self.rows[start : start + count] != FREE).nonzero()[:, 0] + start

    def next_free(self, count: int, skipped: int = 0) -> Tensor:
        first = self.used() + skipped
        return self._stack[first : first + count].to(torch.int64)

    def occupy(self, rows: Tensor) -> None:
        """Gives the rows the slots that `next_free` names."""
        self.rows[self.next_free(len(rows))] = rows
        self._used += len(rows)

    def release(self, slots: Tensor) -> None:
        used = self.used()
        self.rows[slots] = FREE
        self._stack[used - len(slots) : used] = slots
        self._used -= len(slots)

    def list_free(self) -> None:
        """Lists the free slots anew, the lowest first."""
        at, rows, stack = self.used(), self.rows, self._stack
        for start in range(0, self.size, SPAN):
            free = (rows[start : start + SPAN] == FREE).nonzero()[:, 0] + start
            stack[at : at + len(free)] = free
            at += len(free)

    def grow(self, size: int) -> None:
        self._runtime.synchronize()
        try:
            self.columns.resize(size)
        except MemoryError:
            self.columns.resize(self.size)
            raise
        start, self.size = self.size, size
        self.rows[start:] = FREE
        added = self._stack[start:]
        torch.arange(start, size, out=added, device=added.device)

    def shrink(self, size: int) -> None:
        """The slots that go must be free."""
        self._runtime.synchronize()
        self.columns.resize(size)
        self.size = size
        self.list_free()

    def empty(self) -> None:
        self._used.zero_()
        self._runtime.synchronize()
        self.rows.fill_(FREE)
        self.list_free()


class HostSlots:
    """The host does all of this itself. Reading a count first waits for the device's moves."""

    def __init__(
        self,
        runtime: Runtime,
        budget: Budget,
        columns: Sequence[Column],
        places: Callable[[], Tensor],
        counts: Tensor,
    ) -> None:
        self._offsets, size = {}, 0
        for column in columns:
            self._offsets[column] = size
            size += ceil_div(column.bytes, CHUNK_BYTES) * CHUNK_BYTES
        self.record = Column("records", torch.uint8, size)
        self.pool = SlotPool(runtime, [self.record], on_host=True, used=counts[COUNT["host"]])
        self.batch_rows = max(budget.working_bytes // size, 256)
        self._places, self._hand = places, 0
        self.disk = None
        if (folder := budget.folder()) is not None:
            sizes = budget.host_bytes // _SEGMENT_SHARE, budget.working_bytes
            self.disk = Disk(folder, size, *sizes, places, counts[COUNT["on_disk"]])

    @property
    def _records(self) -> Tensor:
        return self.pool.cells(self.record)

    def _set_places(self, rows: Tensor, slots: Tensor) -> None:
        places = self._places()
        places[rows.to(places.device)] = (slots + FIRST_HOST_SLOT).to(places)

    def read(self, places: Tensor) -> Iterator[tuple[Column, Tensor]]:
        """Each column's cells at some places, which stay as they are."""
        on_host = places >= FIRST_HOST_SLOT
        if on_host.any():
            records = self._records.index_select(0, (places - FIRST_HOST_SLOT).where(on_host, 0))
        else:
            records = torch.empty(len(places), self.record.width, dtype=torch.uint8, device="cpu")
        if self.disk is not None and len(entries := (~on_host).nonzero()[:, 0]):
            self.disk.read(places[entries], entries, records)
        for column, offset in self._offsets.items():
            yield column, records[:, offset : offset + column.bytes].view(column.dtype)

    def free_up(self, count: int) -> None:
        """Sends rows to the disk, in the order of their slots, until that many are free."""
        pool = self.pool
        while self.disk is not None and (short := min(count, pool.size) - pool.free()) > 0:
            whole = ceil_div(short, self.disk.segment_rows) * self.disk.segment_rows
            chosen = self._next_occupied(min(whole, self.disk.batch_rows, pool.used()))
            self.disk.append(pool.rows[chosen], self._records, chosen)
            pool.release(chosen)

    def _next_occupied(self, count: int) -> Tensor:
        found, span = [], max(2 * count, 1024)
        while count:
            start = self._hand if self._hand < self.pool.size else 0
            found.append(some := self.pool.occupied(start, span)[:count])
            count -= len(some)
            self._hand = start + span if count else int(some[-1]) + 1
        return torch.cat(found)

    def load(self, rows: Tensor) -> None:
        """From the disk to host slots, of which there are at least as many."""
        assert self.disk is not None
        self.free_up(len(rows))
        places, slots = self._places()[rows].cpu(), self.pool.next_free(len(rows))
        self.disk.read(places, slots, self._records)
        self.disk.forget(places)
        self.take(rows)

    def take(self, rows: Tensor) -> None:
        """Makes the next free host slots the rows' places."""
        self._set_places(rows, self.pool.next_free(len(rows)))
        self.pool.occupy(rows.cpu())

    def shrink(self, size: int) -> None:
        pool = self.pool
        self.free_up(pool.size - size)
        pool.list_free()
        try:
            taken = 0
            for start in range(size, pool.size, step := min(self.batch_rows, SPAN)):
                old = pool.occupied(start, step)
                new = pool.next_free(len(old), skipped=taken)
                taken += len(old)
                self._records[new] = self._records[old]
                self._set_places(pool.rows[old], new)
                pool.rows[new] = pool.rows[old]
                pool.rows[old] = FREE
        except BaseException:
            pool.list_free()
            raise
        pool.shrink(size)

    def tidy(self) -> None:
        if self.disk is not None and self.disk.bytes:
            self.disk.tidy()
