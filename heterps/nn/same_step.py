"""Keeps the tables of one `state_dict()` at one step, though torch asks each module on its own."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from heterps.engine.engine import Engine, job_guard, local_guard
from heterps.table.snapshot import Snapshot

Take = Callable[[], Snapshot]


class _Copy:
    """One module's tensors in a state. It keeps neither them nor the module alive."""

    def __init__(self, engine: Engine, take: Take, is_whole: bool, tensors: Snapshot) -> None:
        self.is_whole = is_whole
        self.engine, self._take = weakref.ref(engine), weakref.WeakMethod(take)
        self._lock, self._tensors = engine.context.lock, weakref.WeakValueDictionary(tensors)
        self._step = self._lock.last_step

    def is_stale(self) -> bool:
        """A thread that steps between its own calls means to get two steps."""
        step = self._lock.last_step
        return step is not self._step and step[0] != threading.get_ident()

    def refresh(self) -> None:
        """In place, since hooks may have renamed the tensors."""
        if self.is_stale() and (take := self._take()):
            self._step = self._lock.last_step
            for name, fresh in take().items():
                if (tensor := self._tensors.get(name)) is not None:
                    tensor.data = fresh


# By the id of each state that is still alive.
_copies: dict[int, list[_Copy]] = {}


def take_at_same_step(destination: Any, engine: Engine, take: Take, is_whole: bool) -> Snapshot:
    """Calls `take`, which is a module's method. If another thread has stepped the tables that were
    copied to `destination` before, they are copied again.

    If it `is_whole`, it reads all ranks' shards, and takes the tables' lock itself.
    """
    copies: list[_Copy] = []
    if isinstance(destination, OrderedDict):  # As torch makes it. A dict has no weak references.
        if id(destination) not in _copies:
            weakref.finalize(destination, _copies.pop, id(destination))
        copies = _copies.setdefault(id(destination), copies)
    with job_guard([engine]) if is_whole else engine.context.lock.exclusive:
        copies.append(_Copy(engine, take, is_whole, tensors := take()))
        if not any(copy.is_stale() for copy in copies):
            return tensors
    whole, local = (
        [alive for copy in copies if copy.is_whole is kind and (alive := copy.engine())]
        for kind in (True, False)
    )
    with job_guard(whole), local_guard(local):
        for copy in copies:
            copy.refresh()
    return tensors
