"""Stores whose tables admit, expire or evict rows."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from heterps.backend.operands import Rows, Tally
from heterps.backend.structs import MOST_SWEPT_TABLES
from heterps.table.layout import WAITING, RowLayout
from heterps.table.site import Site
from heterps.table.store import Store
from heterps.table.table import Table
from heterps.table.tiers.store import TieredStore


def open_stores(site: Site, tables: Sequence[Table]) -> list[Store]:
    """As few as can hold the tables."""
    by_layout: dict[RowLayout, list[Table]] = {}
    for table in tables:
        by_layout.setdefault(RowLayout.of(table.config), []).append(table)
    plain, policed = (TieredStore, _TieredPolicedStore) if site.tiered else (Store, PolicedStore)
    stores: list[Store] = []
    for layout, alike in by_layout.items():
        if not (layout.bounded or layout.gated):
            stores.append(plain(site, alike, layout))
            continue
        for at in range(0, len(alike), MOST_SWEPT_TABLES):
            stores.append(policed(site, alike[at : at + MOST_SWEPT_TABLES], layout))
    return stores


class PolicedStore(Store):
    """The device applies the policies at the end of each step, and the host need not know."""

    def __init__(self, site: Site, tables: Sequence[Table], layout: RowLayout) -> None:
        super().__init__(site, tables, layout)
        self.waiting = Store(site, tables, WAITING) if layout.gated else None
        self._waiting_address = self.waiting.address if self.waiting else 0
        self._scratch = self.backend.sweep_scratch(len(tables))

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
        self.holds.steps += 1

    def warn(self) -> None:
        super().warn()
        if self.layout.bounded:
            self.holds.warn(self._names())

    def sweep(self) -> None:
        self._sweep(range(len(self.tables)), None, stepping=False)

    def _sweep(self, tables: range, factor: Tensor | None, stepping: bool) -> None:
        self.background.join(moves=self.layout.bounded)  # It may free places.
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


class _TieredPolicedStore(TieredStore, PolicedStore):
    pass
