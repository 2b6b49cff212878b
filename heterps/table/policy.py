"""Admitting, expiring and evicting rows. The device does it, and the host need not know."""

import warnings
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from heterps.backend import index_ops, policy_ops
from heterps.backend.operands import KeyCounts, KeyList, Located
from heterps.backend.runtime import Runtime
from heterps.table.index import Index

# No pipeline is this deep, so a lookup that has waited this many steps has been forgotten.
_MOST_STEPS = 32


class Pending(Protocol):
    keys: KeyList


class _Start(NamedTuple):
    step: int
    captured: bool


class PinnedRows:
    """The lookups whose gradients are yet to come or be applied. No policy removes their rows.

    A pin lasts until it is released, or for as long as its lookup lives.
    """

    def __init__(self, runtime: Runtime, always: Sequence[KeyList] = ()) -> None:
        self._capturing, self._always = runtime.capturing, always
        self._pins: weakref.WeakKeyDictionary[Pending, _Start] = weakref.WeakKeyDictionary()
        self._in_graphs: list[KeyList] = []
        self.steps, self._has_warned = 0, False

    def add(self, pending: Pending) -> None:
        self._pins[pending] = _Start(self.steps, self._capturing())

    def release(self, pending: Pending) -> None:
        self._pins.pop(pending, None)

    def _starts(self) -> list[tuple[Pending, _Start]]:
        """A copy, since backward() and zero_grad() add and release without the tables' lock."""
        alive = filter(None, (reference() for reference in self._pins.keyrefs()))
        return [(pending, start) for pending in alive if (start := self._pins.get(pending))]

    def lists(self) -> list[KeyList]:
        """A graph and the calls outside it cannot rely on each other's tensors."""
        capturing = bool(self._pins) and self._capturing()
        lists = [pending.keys for pending, start in self._starts() if start.captured == capturing]
        self._in_graphs += lists if capturing else ()
        return [*lists, *self._always]

    def warn(self, tables: str) -> None:
        waits = (self.steps - start.step for _, start in self._starts() if not start.captured)
        if not self._has_warned and max(waits, default=0) > _MOST_STEPS:
            self._has_warned = True
            warnings.warn(
                f"{tables}: a lookup has had no backward() for {_MOST_STEPS} steps, and its rows "
                "cannot be evicted while its output lives. Make it under torch.no_grad()",
                RuntimeWarning,
                stacklevel=2,
            )


class EvictionPolicy:
    """`waiting` is the index of the keys that are not yet admitted, if keys must wait."""

    @torch.inference_mode(False)
    def __init__(self, index: Index, waiting: Index | None, pinned: PinnedRows) -> None:
        self._index, self._waiting, self._pinned = index, waiting.address if waiting else 0, pinned
        self._scratch = policy_ops.eviction_scratch(index.backend, len(index.tables))

    def counting(
        self, rows: Located, counts: KeyCounts, factor: Tensor | None
    ) -> AbstractContextManager[object]:
        """Counts the keys' occurrences, while the `with` block updates their rows."""
        waiting = 0 if self._index.layout.has_unknown else self._waiting  # See WaitingGroup.
        return policy_ops.counting(self._index.backend, rows, waiting, counts, factor)

    def evict(self, tables: range, factor: Tensor | None, stepping: bool) -> None:
        """If `stepping`, it first counts a step of those tables."""
        index, backend, bounded = self._index, self._index.backend, self._index.layout.bounded
        index.context.background.join(moves=bounded)  # It may free slots.
        pinned = self._pinned.lists() if bounded else []
        stepped = index_ops.stepped_tables(index.address, tables, factor)
        index.moves += 1
        try:
            for keys in pinned:
                policy_ops.pin(backend, index.address, keys, True)
            count = len(index.tables)
            policy_ops.evict(backend, stepped, self._waiting, count, stepping, self._scratch)
        finally:
            for keys in pinned:
                policy_ops.pin(backend, index.address, keys, False)
        self._pinned.steps += stepping
