"""What a table knows of its checkpoints, so that a delta can be written or checked."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

# A delta also applies to the full checkpoints since its chain's last link, up to this many.
_MOST_PARENTS = 256

# Up to this many removals are always kept, however few rows the table has.
_LEAST_REMOVALS = 2**16


@dataclass
class Link:
    """A table's place in a chain of checkpoints."""

    chain: str
    number: int
    parents: list[str]
    """What the next delta applies to. Changes count from the first, and the last is the latest."""
    has_delta: bool
    saved_ns: int
    """Of the latest. The next save is dated after it, whatever this machine's clock says."""
    stamp: tuple[int, ...] = ()
    """The table's `Store.stamps()` at the latest."""

    def __post_init__(self) -> None:
        del self.parents[1:-_MOST_PARENTS]


@dataclass
class History:
    link: Link | None = None
    saved: bool = False
    """Some rows may be marked as saved."""
    edits: int = 0
    """Counts the changes that no step or count of rows would show."""
    whole: bool = False
    """The next delta must hold every row, since the removals are not known."""
    removed: dict[bool, list[Tensor]] = field(default_factory=dict)
    """Saved keys that have gone, in host memory, by whether they were waiting."""

    def note_removals(self, waiting: bool, keys: Tensor, rows: int) -> None:
        """Once they outnumber the rows, a whole table is the smaller delta. That bounds them."""
        if self.link is None or self.whole:
            return
        (kept := self.removed.setdefault(waiting, [])).append(keys.to("cpu", copy=True))
        if sum(map(len, kept)) > max(rows, _LEAST_REMOVALS):
            self.lose_track()

    def lose_track(self) -> None:
        self.whole, self.removed = True, {}

    def restart(self) -> None:
        """From here on, the marks and the removals count from nothing."""
        self.link, self.saved, self.whole, self.removed = None, True, False, {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a table belongs to no chain."""
        return History, ()
