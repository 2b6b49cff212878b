"""A HeterComm's present pass, and the one that is being prepared."""

from collections.abc import Mapping

from torch import Tensor

from heterps.errors import StateError
from heterps.table.background import Background
from heterps.table.checks import flat, integer_tensor
from heterps.table.tiers.passes import Pass


def checked_keys(keys: object) -> dict[str, Tensor]:
    if not isinstance(keys, Mapping):
        raise TypeError(f"keys is a {type(keys).__name__}; pass a mapping from tables to keys")
    return {
        table: flat(f"keys[{table!r}]", integer_tensor(f"keys[{table!r}]", its))
        for table, its in keys.items()
    }


class Passes:
    """Its callers have joined the background."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._present: Pass | None = None
        self._next: Pass | None = None

    def require(self, begun: bool) -> None:
        if begun and self._present is None:
            raise StateError("no pass has begun; call begin_pass() first")
        if not begun and self._present is not None:
            raise StateError("a pass has begun already; call end_pass() first")

    def begin(self, rows: Pass) -> None:
        self._next = self._background.chores = None
        self._present = rows
        rows.begin()

    def prepare(self, rows: Pass | None) -> None:
        self._next, self._background.chores = rows, rows.prepare() if rows else None
        self._background.resume()

    def end(self) -> None:
        """The next pass then has all of the frames to go into."""
        present, self._present = self._present, None
        if present is not None:
            present.end()
        self.prepare(self._next)

    def close(self) -> None:
        self._present = self._next = self._background.chores = None
