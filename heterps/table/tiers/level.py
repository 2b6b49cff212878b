"""The frames or the berths of a store: places for rows, and a stack of the vacant ones."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from heterps.backend.runtime import Runtime
from heterps.backend.tiers import VACANT
from heterps.table.columns import Columns
from heterps.table.layout import Column

_TENANTS, _VACANCIES = (Column(name, torch.int32, 1) for name in ("tenants", "vacancies"))

# Lists of places are made from this many at a time, so that they stay small.
SPAN = 2**18


class Level:
    """Its methods wait for the device. Those of a level `on_host` use tensors of the host."""

    def __init__(
        self, runtime: Runtime, columns: Sequence[Column], on_host: bool, used: Tensor
    ) -> None:
        region = functools.partial(runtime.region, on_host=on_host, shrinks=True)
        self.columns = Columns((*columns, _TENANTS, _VACANCIES), region)
        self._runtime, self._on_host, self._used = runtime, on_host, used
        self.size = 0

    def words(self) -> tuple[int, ...]:
        addresses = map(self.columns.address, (_TENANTS, _VACANCIES))
        return *addresses, self._used.data_ptr(), self.size

    def cells(self, column: Column) -> Tensor:
        return self.columns.cells(column, self._on_host)

    @property
    def tenants(self) -> Tensor:
        return self.cells(_TENANTS).view(-1)

    @property
    def _vacancies(self) -> Tensor:
        return self.cells(_VACANCIES).view(-1)

    def used(self) -> int:
        return int(self._used)

    def vacant(self) -> int:
        return self.size - self.used()

    def occupied(self, start: int, count: int) -> Tensor:
        """Of that many places."""
        return (self.tenants[start : start + count] != VACANT).nonzero()[:, 0] + start

    def next_vacant(self, count: int, skipped: int = 0) -> Tensor:
        first = self.used() + skipped
        return self._vacancies[first : first + count].to(torch.int64)

    def occupy(self, rows: Tensor) -> None:
        """Gives the rows the places that `next_vacant` names."""
        self.tenants[self.next_vacant(len(rows))] = rows
        self._used += len(rows)

    def release(self, places: Tensor) -> None:
        used = self.used()
        self.tenants[places] = VACANT
        self._vacancies[used - len(places) : used] = places
        self._used -= len(places)

    def restock(self) -> None:
        """Lists the vacant places anew, the lowest first."""
        at, tenants, vacancies = self.used(), self.tenants, self._vacancies
        for start in range(0, self.size, SPAN):
            vacant = (tenants[start : start + SPAN] == VACANT).nonzero()[:, 0] + start
            vacancies[at : at + len(vacant)] = vacant
            at += len(vacant)

    def grow(self, size: int) -> None:
        self._runtime.synchronize()
        try:
            self.columns.resize(size)
        except MemoryError:
            self.columns.resize(self.size)
            raise
        start, self.size = self.size, size
        self.tenants[start:] = VACANT
        added = self._vacancies[start:]
        torch.arange(start, size, out=added, device=added.device)

    def shrink(self, size: int) -> None:
        """The places that go must be vacant."""
        self._runtime.synchronize()
        self.columns.resize(size)
        self.size = size
        self.restock()

    def empty(self) -> None:
        self._used.zero_()
        self._runtime.synchronize()
        self.tenants.fill_(VACANT)
        self.restock()
