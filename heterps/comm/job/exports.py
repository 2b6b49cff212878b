"""Memory that a rank has shared. CUDA wants its peers to unmap it before its owner frees it."""

import weakref
from collections.abc import Callable
from typing import Any

from heterps.backend.runtime import Shared


class Exports:
    """Lets a rank drop the holder of its mappings at any time, with no wait for the others."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[weakref.ref[object], list[Shared]]] = {}

    def keep(self, name: str, holder: object, blocks: list[Shared]) -> None:
        """On each rank, the `holder` of that name maps the peers' blocks. The list may grow."""
        self._kept[name] = weakref.ref(holder), blocks

    def free_unmapped(self, gather: Callable[[Any], list[Any]]) -> None:
        """All ranks call it together."""
        held = [name for name, (holder, _) in self._kept.items() if holder() is not None]
        for name in self._kept.keys() - set().union(*gather(held)):
            del self._kept[name]
