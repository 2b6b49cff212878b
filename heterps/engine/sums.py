"""A table group's gradients, added up by key."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from heterps.backend import Backend, batch_ops, push_ops
from heterps.backend.operands import KeyCounts, KeyList
from heterps.engine.route_handle import Payload
from heterps.table.group import OwnedKeys, TableGroup

# Merging adds bounds. Past this many times the latest one, it pays to wait for the true count.
_LOOSEST_BOUND = 16


def _tighten(backend: Backend, keys: KeyList) -> None:
    if not backend.runtime.capturing():
        keys.bound = keys.size()


def _fit(backend: Backend, keys: KeyList, dim: int) -> None:
    """Waits for the true count of keys, if sums for their bound would waste too much memory."""
    if 4 * dim * keys.bound > backend.runtime.spare_bytes:
        _tighten(backend, keys)


@dataclass(slots=True)
class Sums:
    target: OwnedKeys
    values: Tensor
    counts: Tensor | None

    @staticmethod
    def of(target: OwnedKeys, payload: Payload) -> "Sums":
        group, dim = target.group, target.group.format.dim
        if payload.segments is None:
            return Sums(target, payload.matrix, payload.counts)
        _fit(group.backend, target.keys, dim)
        values = push_ops.reduce(group.backend, target.keys, payload.segments, payload.matrix, dim)
        return Sums(target, values, payload.key_counts(group))

    def plus(self, new: "Sums") -> "Sums":
        group, a, b = self.target.group, self.target.keys, new.target.keys
        backend = group.backend
        if a.bound > _LOOSEST_BOUND * b.bound:
            _tighten(backend, a)
        keys = torch.cat((a.keys[: a.bound], b.keys[: b.bound]))
        tables = torch.cat((a.padded_tables(), b.padded_tables()))
        # The old keys come first and are unique, so they keep their numbers.
        both = batch_ops.dedup(backend, keys, tables, len(keys))
        _fit(backend, both.list, group.format.dim)

        def added(olds: Tensor, news: Tensor) -> Tensor:
            assert both.inverse is not None
            total = backend.floats(both.list.bound, olds.shape[1])
            push_ops.accumulate(backend, a, olds, both.inverse, None, total)
            push_ops.accumulate(backend, b, news, both.inverse[a.bound :], a.exact, total)
            return total

        merged = Sums(OwnedKeys(group, both.list), added(self.values, new.values), None)
        if self.counts is not None and new.counts is not None:
            merged.counts = added(self.counts, new.counts)
        return merged

    def _in_tables(self, chosen: Tensor) -> Tensor:
        """From a bool for each of the group's tables, one for each key."""
        return chosen[self.target.keys.padded_tables().clamp(min=0)]

    def sum_of_squares(self, chosen: Tensor | None) -> Tensor:
        group, keys = self.target.group, self.target.keys
        rows = None if group.creates_rows else self.target.locate().rows[: keys.bound]
        if chosen is not None:
            rows = torch.where(self._in_tables(chosen), 0 if rows is None else rows, -1).int()
        return push_ops.sum_of_squares(group.backend, group.address, keys, rows, self.values)

    def edit(self, change: Callable[[Tensor], object], chosen: Tensor | None) -> None:
        """`change` works in place, element by element."""
        values = self.values[: self.target.keys.bound]
        if chosen is None:
            change(values)
        else:
            change(changed := values.clone())
            torch.where(self._in_tables(chosen)[:, None], changed, values, out=values)

    def moved_to(self, group: TableGroup) -> "Sums":
        """For the same tables in another engine."""
        keys, device = self.target.keys, group.backend.device
        count = keys.size()
        listed = KeyList(keys.keys[:count].to(device), keys.tables[:count].to(device), count)
        counts = None if self.counts is None else self.counts[:count].to(device)
        return Sums(OwnedKeys(group, listed), self.values[:count].to(device), counts)

    def apply(self, factor: Tensor | None, samples: int) -> None:
        """Gives each row one update, from `factor` times its sum. `prepare_updates` comes first."""
        group, located = self.target.group, self.target.locate()
        counts = KeyCounts(self.counts, None, samples)
        with group.counting(located, counts, factor):
            if not group.counts_only:
                push_ops.apply(group.backend, located, self.values, factor, counts)
