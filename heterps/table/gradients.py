"""The gradients that one store has been given since its last update."""

from dataclasses import dataclass

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.operands import KeyList, Tally
from heterps.errors import StateError
from heterps.table.plan import Located, Plan
from heterps.table.store import Store

# Merging adds bounds. Past this many times the latest one, it pays to wait for the true count.
_LOOSEST_BOUND = 16


def readable(grad: Tensor) -> Tensor:
    """A gradient as kernels can read it. A slice of a wider matrix needs no copy."""
    return grad if grad.stride(1) == 1 or grad.shape[1] == 1 else grad.contiguous()


@dataclass(slots=True)
class _Recorded:
    plan: Plan
    grad: Tensor
    version: int

    def check(self) -> None:
        if self.grad._version != self.version:
            raise StateError(
                "the gradient of an embedding's output was changed in place between backward() "
                "and step(); pass backward() a copy of it, and call optimizer.zero_grad()"
            )


@dataclass(slots=True)
class Sums:
    target: Located
    values: Tensor
    tallies: Tensor | None


def _tighten(backend: Backend, keys: KeyList) -> None:
    if not backend.runtime.capturing():
        keys.bound = keys.size()


def _fit_sums(backend: Backend, keys: KeyList, dim: int) -> None:
    """Waits for the true count of keys, if sums for their bound would waste too much memory."""
    if 4 * dim * keys.bound > backend.runtime.spare_bytes:
        _tighten(backend, keys)


class Gradients:
    """Holds output gradients as they came, and turns them into sums by key when it must."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._recorded: list[_Recorded] = []
        self._sums: Sums | None = None

    def record(self, plan: Plan, grad: Tensor) -> None:
        self._recorded.append(_Recorded(plan, grad, grad._version))

    def only_plan(self) -> Plan | None:
        """The plan, if all there is is one gradient as it came. Raises if any has been changed."""
        for recorded in self._recorded:
            recorded.check()
        return self._recorded[0].plan if self._sums is None and len(self._recorded) == 1 else None

    def first(self) -> tuple[Plan, Tensor]:
        return self._recorded[0].plan, readable(self._recorded[0].grad)

    def compact(self) -> None:
        """Adds the recorded gradients to the sums, in the order in which they came."""
        backend, dim = self._store.backend, self._store.format.dim
        while self._recorded:
            self._recorded[0].check()
            plan, grad = self.first()
            _fit_sums(backend, plan.target.keys, dim)
            values = backend.reduce(plan.target.keys, plan.segments, grad, dim)
            sums = Sums(plan.target, values, plan.tally_sums())
            self._sums = sums if self._sums is None else self._merged(self._sums, sums)
            del self._recorded[0]

    def _merged(self, old: Sums, new: Sums) -> Sums:
        backend, dim = self._store.backend, self._store.format.dim
        a, b = old.target.keys, new.target.keys
        if a.bound > _LOOSEST_BOUND * b.bound:
            _tighten(backend, a)
        keys = torch.cat((a.keys[: a.bound], b.keys[: b.bound]))
        tables = torch.cat((a.padded_tables(), b.padded_tables()))
        # The old keys come first and are distinct, so they keep their numbers.
        both = backend.dedup(keys, tables, len(keys), groups=False)
        _fit_sums(backend, both.list, dim)

        def added(olds: Tensor, news: Tensor) -> Tensor:
            total = backend.floats(both.list.bound, olds.shape[1])
            backend.accumulate(a, olds, both.restore, None, total)
            backend.accumulate(b, news, both.restore[a.bound :], a.exact, total)
            return total

        merged = Sums(Located(self._store, both.list), added(old.values, new.values), None)
        if old.tallies is not None and new.tallies is not None:
            merged.tallies = added(old.tallies, new.tallies)
        return merged

    def sums(self) -> Sums:
        self.compact()
        if self._sums is None:
            raise StateError("no gradient has been recorded")
        return self._sums

    def scale(self, factor: Tensor) -> None:
        self.sums().values.mul_(factor)

    def sum_of_squares(self) -> Tensor:
        store, sums = self._store, self.sums()
        rows = sums.target.current_rows().numbers if store.waiting else None
        return store.backend.sum_of_squares(store.address, sums.target.keys, rows, sums.values)

    def target(self, factor: Tensor | None) -> Located:
        """The keys that `apply` will update."""
        plan = self.only_plan() if factor is None else None
        return (plan or self.sums()).target

    def apply(self, factor: Tensor | None, samples: int) -> None:
        """Gives each row one update, from `factor` times its sum. `prepare_updates` comes first."""
        if self._sums is None:
            plan, grad = self.first()
            return plan.push(grad, samples)
        rows, tally = self._sums.target.current_rows(), Tally(self._sums.tallies, None, samples)
        with self._store.counting(rows, tally, factor):
            self._store.backend.apply(rows, self._sums.values, factor, tally)
