"""A table may fail to grow between a lookup's keys and its rows.

A rendezvous there would cost every step one more network call. So the owner answers without the new
rows, and its error is raised on all ranks a little later.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from heterps.backend.operands import Located
from heterps.backend.structs import MISSING, NO_ROOM, FaultWord
from heterps.table.context import Context
from heterps.table.group import OwnedKeys


def without_new_rows(target: OwnedKeys) -> Located:
    located = target.group.index.find(target.keys)
    if target.group.context.tiered:  # A row's number is then no place on the device.
        located.rows.fill_(MISSING)
    return located


class GrowthFailure:
    """On a CPU, the error word tells all ranks with the rows, and they then meet and raise.

    A GPU's host does not wait for the rows. There the owner raises at the next rendezvous of
    training, so the lookup must be right all the same, which rules out tiers.
    """

    def __init__(self, context: Context) -> None:
        self._fault, self._is_gpu = context.fault, context.backend.is_gpu
        self._errors: list[Exception] = []

    def may_wait(self, trains: bool, has_tiers: bool) -> bool:
        return not self._is_gpu or (trains and not has_tiers)

    def keep(self, error: Exception) -> None:
        self._errors = [error]
        if not self._is_gpu:
            self._fault.put(NO_ROOM)

    def share(self, together: Callable[[str], AbstractContextManager[object]], call: str) -> None:
        """It follows the rows."""
        if not self._is_gpu and FaultWord.unpack(self._fault.seen[0]).code == NO_ROOM:
            self._fault.put(0)
            with together(call):
                self.check()

    def check(self) -> None:
        """Within a rendezvous's block."""
        if self._errors:
            raise self._errors.pop()
