"""A store's rows below the device: records in berths, and under those on disk."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from heterps.backend.operands import ceil_div
from heterps.backend.runtime import Runtime
from heterps.backend.tiers import CHUNK_BYTES, FIRST_BERTH, VACANT, Count
from heterps.table.layout import Column
from heterps.table.tiers.budget import Budget
from heterps.table.tiers.disk import Disk
from heterps.table.tiers.level import SPAN, Level

# Rows leave for the disk a segment at a time, so one is at most this share of the host's memory.
_SEGMENT_SHARE = 32


class Lower:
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
        self.berths = Level(runtime, [self.record], on_host=True, used=counts[Count.BERTHS])
        self.batch_rows = max(budget.working_bytes // size, 256)
        self._places, self._hand = places, 0
        self.disk = None
        if (folder := budget.folder()) is not None:
            sizes = budget.host_bytes // _SEGMENT_SHARE, budget.working_bytes
            self.disk = Disk(folder, size, *sizes, places, counts[Count.ON_DISK])

    @property
    def _records(self) -> Tensor:
        return self.berths.cells(self.record)

    def _settle(self, rows: Tensor, berths: Tensor) -> None:
        places = self._places()
        places[rows.to(places.device)] = (berths + FIRST_BERTH).to(places)

    def read(self, places: Tensor) -> Iterator[tuple[Column, Tensor]]:
        """Each column's cells at some places, which stay as they are."""
        berthed = places >= FIRST_BERTH
        if berthed.any():
            records = self._records.index_select(0, (places - FIRST_BERTH).where(berthed, 0))
        else:
            records = torch.empty(len(places), self.record.width, dtype=torch.uint8, device="cpu")
        if self.disk is not None and len(entries := (~berthed).nonzero()[:, 0]):
            self.disk.read(places[entries], entries, records)
        for column, offset in self._offsets.items():
            yield column, records[:, offset : offset + column.bytes].view(column.dtype)

    def vacate(self, count: int) -> None:
        """Sends rows to the disk, in the order of their berths, until that many are vacant."""
        berths = self.berths
        while self.disk is not None and (short := min(count, berths.size) - berths.vacant()) > 0:
            whole = ceil_div(short, self.disk.segment_rows) * self.disk.segment_rows
            chosen = self._next_occupied(min(whole, self.disk.batch_rows, berths.used()))
            self.disk.append(berths.tenants[chosen], self._records, chosen)
            berths.release(chosen)

    def _next_occupied(self, count: int) -> Tensor:
        found, span = [], max(2 * count, 1024)
        while count:
            start = self._hand if self._hand < self.berths.size else 0
            found.append(some := self.berths.occupied(start, span)[:count])
            count -= len(some)
            self._hand = start + span if count else int(some[-1]) + 1
        return torch.cat(found)

    def lift(self, rows: Tensor) -> None:
        """From the disk to berths, of which there are at least as many."""
        assert self.disk is not None
        self.vacate(len(rows))
        places, berths = self._places()[rows].cpu(), self.berths.next_vacant(len(rows))
        self.disk.read(places, berths, self._records)
        self.disk.forget(places)
        self.take(rows)

    def take(self, rows: Tensor) -> None:
        """Makes the next vacant berths the rows' places."""
        self._settle(rows, self.berths.next_vacant(len(rows)))
        self.berths.occupy(rows.cpu())

    def shrink(self, size: int) -> None:
        berths = self.berths
        self.vacate(berths.size - size)
        berths.restock()
        try:
            taken = 0
            for start in range(size, berths.size, step := min(self.batch_rows, SPAN)):
                old = berths.occupied(start, step)
                new = berths.next_vacant(len(old), skipped=taken)
                taken += len(old)
                self._records[new] = self._records[old]
                self._settle(berths.tenants[old], new)
                berths.tenants[new] = berths.tenants[old]
                berths.tenants[old] = VACANT
        except BaseException:
            berths.restock()
            raise
        berths.shrink(size)

    def tidy(self) -> None:
        if self.disk is not None and self.disk.bytes:
            self.disk.tidy()
