"""Stores whose tables admit, expire or evict rows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from heterps.backend import Backend
from heterps.backend.operands import KeyList, Rows, Tally
from heterps.backend.structs import MOST_SWEPT_TABLES
from heterps.table.fault import Fault
from heterps.table.layout import WAITING, RowLayout
from heterps.table.store import Store
from heterps.table.table import Table


def open_stores(backend: Backend, fault: Fault, tables: Sequence[Table]) -> list[Store]:
    """As few as can hold the tables."""
    by_layout: dict[RowLayout, list[Table]] = {}
    for table in tables:
        by_layout.setdefault(RowLayout.of(table.config), []).append(table)
    stores = []
    for layout, alike in by_layout.items():
        if not (layout.bounded or layout.gated):
            stores.append(Store(backend, fault, alike, layout))
            continue
        for at in range(0, len(alike), MOST_SWEPT_TABLES):
            stores.append(PolicedStore(backend, fault, alike[at : at + MOST_SWEPT_TABLES], layout))
    return stores


class PolicedStore(Store):
    """The device applies the policies at the end of each step, and the host need not know."""

    def __init__(
        self, backend: Backend, fault: Fault, tables: Sequence[Table], layout: RowLayout
    ) -> None:
        super().__init__(backend, fault, tables, layout)
        self.waiting = Store(backend, fault, tables, WAITING) if layout.gated else None
        self._waiting_address = self.waiting.address if self.waiting else 0
        self._scratch = backend.sweep_scratch(len(tables))

    def locate(self, distinct: KeyList) -> Rows:
        return self.find(distinct) if self.waiting else super().locate(distinct)

    def expect(self, rows: Rows) -> None:
        if self.waiting:
            self._make_room(rows)
            self.waiting._make_room(rows)

    def counting(
        self, rows: Rows, tally: Tally, factor: Tensor | None
    ) -> AbstractContextManager[None]:
        return self.backend.counting(rows, self._waiting_address, tally, factor)

    def end_step(self, stepped: range, factor: Tensor | None = None) -> None:
        self._sweep(stepped, factor, stepping=True)
        self._warn_of_drops()
        if self.layout.bounded:
            self.holds.end_step(self._names())

    def sweep(self) -> None:
        self._sweep(range(len(self.tables)), None, stepping=False)

    def _sweep(self, tables: range, factor: Tensor | None, stepping: bool) -> None:
        pinned = self.holds.lists() if self.layout.bounded else []
        stores = self.address, self._waiting_address
        self._moves += 1
        try:
            for keys in pinned:
                self.backend.pin(self.address, keys, True)
            self.backend.sweep(stores, len(self.tables), tables, factor, stepping, self._scratch)
        finally:
            for keys in pinned:
                self.backend.pin(self.address, keys, False)

    def prepare_replay(self) -> None:
        super().prepare_replay()
        if self.waiting:
            self.waiting.prepare_replay()
        self._moves += 1
