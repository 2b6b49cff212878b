"""Keeps the tables of one `state_dict()` at one step, though torch asks each module on its own."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from heterps.comm.heter_comm import local_guard
from heterps.nn.ledger import Ledger
from heterps.table.snapshot import Snapshot

Take = Callable[[], Snapshot]


class _Copy:
    """One module's tensors in a state. It keeps neither them nor the module alive."""

    def __init__(self, ledger: Ledger, take: Take, tensors: Snapshot) -> None:
        self.ledger, self._take = weakref.ref(ledger), weakref.WeakMethod(take)
        self._step, self._tensors = ledger.last_step, weakref.WeakValueDictionary(tensors)

    def is_stale(self) -> bool:
        """A thread that steps between its own calls means to get two steps."""
        ledger = self.ledger()
        is_stepped = ledger is not None and ledger.last_step is not self._step
        return is_stepped and ledger is not None and ledger.last_step[0] != threading.get_ident()

    def refresh(self) -> None:
        """In place, since hooks may have renamed the tensors."""
        if self.is_stale() and (ledger := self.ledger()) and (take := self._take()):
            self._step = ledger.last_step
            for name, fresh in take().items():
                if (tensor := self._tensors.get(name)) is not None:
                    tensor.data = fresh


# By the id of each state that is still alive.
_copies: dict[int, list[_Copy]] = {}


def take_at_same_step(destination: Any, ledger: Ledger, take: Take) -> Snapshot:
    """Calls `take`, which is a module's method. If another thread has stepped the tables that were
    copied to `destination` before, they are copied again.
    """
    copies: list[_Copy] = []
    if isinstance(destination, OrderedDict):  # As torch makes it. A dict has no weak references.
        if id(destination) not in _copies:
            weakref.finalize(destination, _copies.pop, id(destination))
        copies = _copies.setdefault(id(destination), copies)
    with ledger.comm._site.lock.exclusive:
        copies.append(_Copy(ledger, take, tensors := take()))
        if not any(copy.is_stale() for copy in copies):
            return tensors
    with local_guard([its.comm for copy in copies if (its := copy.ledger())]):
        for copy in copies:
            copy.refresh()
    return tensors
