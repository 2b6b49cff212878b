"""The lookups whose gradients are still to come, or to be applied. No policy removes their rows."""

import warnings
import weakref
from typing import NamedTuple, Protocol

from heterps.backend.operands import KeyList
from heterps.backend.runtime import Runtime

# No pipeline is this deep, so a lookup that has waited this many steps has been forgotten.
_MOST_STEPS = 32


class Pending(Protocol):
    keys: KeyList


class _Start(NamedTuple):
    step: int
    captured: bool


class Holds:
    """A hold lasts until it is released, or for as long as its lookup lives."""

    def __init__(self, runtime: Runtime) -> None:
        self._capturing = runtime.capturing
        self._held: weakref.WeakKeyDictionary[Pending, _Start] = weakref.WeakKeyDictionary()
        self._in_graphs: list[KeyList] = []
        self.steps, self._warned = 0, False

    def add(self, pending: Pending) -> None:
        self._held[pending] = _Start(self.steps, self._capturing())

    def release(self, pending: Pending) -> None:
        self._held.pop(pending, None)

    def _starts(self) -> list[tuple[Pending, _Start]]:
        """A copy, since backward() and zero_grad() add and release without the tables' lock."""
        alive = filter(None, (reference() for reference in self._held.keyrefs()))
        return [(its, start) for its in alive if (start := self._held.get(its))]

    def lists(self) -> list[KeyList]:
        """A graph and the calls outside it cannot rely on each other's tensors."""
        capturing = bool(self._held) and self._capturing()
        lists = [its.keys for its, start in self._starts() if start.captured == capturing]
        self._in_graphs += lists if capturing else ()
        return lists

    def warn(self, tables: str) -> None:
        waits = (self.steps - its.step for _, its in self._starts() if not its.captured)
        if not self._warned and max(waits, default=0) > _MOST_STEPS:
            self._warned = True
            warnings.warn(
                f"{tables}: a lookup has had no backward() for {_MOST_STEPS} steps, and its rows "
                "cannot be evicted while its output lives. Make it under torch.no_grad()",
                RuntimeWarning,
                stacklevel=2,
            )
