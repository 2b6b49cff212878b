"""Memory that a rank has shared. CUDA wants its peers to unmap it before its owner frees it."""

import weakref
from collections.abc import Callable
from typing import Any

from heterps.backend.runtime import Shared


class Exports:
    """Lets a rank drop the holder of its mappings at any time, with no wait for the others."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[weakref.ref[object], Shared]] = {}

    def keep(self, name: str, holder: object, block: Shared) -> None:
        """On each of the node's ranks, the `holder` of that name maps the peers' blocks."""
        self._kept[name] = weakref.ref(holder), block

    def forget(self, block: Shared) -> None:
        """For one that all peers are known to have unmapped."""
        self._kept = {name: its for name, its in self._kept.items() if its[1] is not block}

    def free_unmapped(self, gather: Callable[[Any], list[Any]]) -> None:
        """All ranks call it together."""
        held = [name for name, (holder, _) in self._kept.items() if holder() is not None]
        for name in self._kept.keys() - set().union(*gather(held)):
            del self._kept[name]
