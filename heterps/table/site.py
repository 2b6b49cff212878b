"""What the stores of one HashTable or HeterComm share."""

from typing import NamedTuple

from heterps.backend import Backend
from heterps.table.background import Background
from heterps.table.fault import Fault
from heterps.table.locks import TableLock
from heterps.table.storage import Storage
from heterps.table.tiers.budget import Budget, budget_of


class Site(NamedTuple):
    backend: Backend
    fault: Fault
    background: Background
    budget: Budget | None
    lock: TableLock

    @staticmethod
    def on(backend: Backend, storage: Storage | None = None, rank: int = 0) -> "Site":
        budget = budget_of(storage, backend.runtime, rank)
        lock = TableLock(backend.runtime, tiered=False) if budget is None else budget.lock
        return Site(backend, Fault(backend), Background(backend.runtime), budget, lock)

    @property
    def tiered(self) -> bool:
        return self.budget is not None and self.budget.tiered
