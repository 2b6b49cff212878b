"""A delta in a store, as a server applies it to the tables that it is serving."""

from collections.abc import Iterable, Iterator

from heterps.checkpoint.manifest import Manifest, Part
from heterps.checkpoint.parts import IN_FLIGHT
from heterps.checkpoint.reader import Checkpoint, Columns
from heterps.paths import StorePath
from heterps.table.background import Workers


class Downloaded(Checkpoint):
    """It keeps the parts that it has read, in temporary files.

    A load checks all parts and then reads them again to change the rows, while requests wait. That
    second pass must neither wait for the store nor break off with it.
    """

    def __init__(self, path: StorePath, manifest: Manifest) -> None:
        super().__init__(path, manifest)
        self._kept: dict[Part, Columns] = {}

    def stream(self, parts: Iterable[Part], once: bool = True) -> Iterator[tuple[Part, Columns]]:
        wanted = list(parts)
        if missing := [part for part in wanted if part not in self._kept]:
            with Workers(IN_FLIGHT, "heterps-load") as threads:
                self._kept.update(zip(missing, threads.map(self.mapped, missing), strict=True))
        yield from ((part, self._kept[part]) for part in wanted)
