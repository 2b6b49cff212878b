"""One table: its configuration, and all that may change while it lives but its rows."""

import hashlib
import math
from dataclasses import dataclass, field

from torch import Tensor

from heterps.backend import structs
from heterps.table.config import Constant, TableConfig, counts_clicks, distribution
from heterps.table.rules import Rule, kernel_of

Place = tuple[int, int]
"""A rank, and the world size."""


def ample_share(keys: int, ranks: int) -> int:
    """A rank's share of some keys varies by its square root; this allows six times that."""
    mean = keys // ranks
    return min(keys, mean + 6 * math.isqrt(mean) + 6)


def _share_of_rows(config: TableConfig, place: Place) -> int | None:
    (rank, ranks), most = place, config.max_rows
    if most is not None and most < ranks:
        raise ValueError(f"max_rows={most} leaves some of the {ranks} ranks no row; raise it")
    return None if most is None else most // ranks + (rank < most % ranks)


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
    """The table's `TableGroup.stamps()` at the latest."""

    def __post_init__(self) -> None:
        del self.parents[1:-_MOST_PARENTS]


@dataclass(eq=False)
class History:
    """What a table knows of its checkpoints, so that a delta can be written or checked."""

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


@dataclass
class Table:
    config: TableConfig
    seed: int
    rule: Rule
    base_rule: Rule
    """The rule without the changes of any optimizer's groups."""
    max_rows: int | None
    """This shard's share."""
    frozen: bool = False
    history: History = field(default_factory=History, init=False)
    """`dataclasses.replace` starts it afresh, since a copy of a table belongs to no chain."""

    @staticmethod
    def seeded(config: TableConfig, seed: int, place: Place = (0, 1)) -> "Table":
        digest = hashlib.blake2b(f"{seed}:{config.name}".encode(), digest_size=8).digest()
        seed, share = int.from_bytes(digest, "little"), _share_of_rows(config, place)
        return Table(config, seed, config.rule, config.rule, share)

    def sharded(self, seed: int, place: Place) -> "Table":
        """One rank's part of this table, not frozen."""
        share = _share_of_rows(self.config, place)
        return Table(self.config, seed, self.rule, self.base_rule, share)

    def pack(self, waiting: bool) -> bytes:
        config = self.config
        kind, offset, scale = distribution(Constant() if counts_clicks(config) else config.init)
        fields = {
            "seed": self.seed,
            "padding_key": config.padding_key,
            "max_rows": self.max_rows or structs.MAX_ROWS,
            "ttl_steps": config.ttl_steps,
            "admit_after": config.admit_after,
            # By count, dead keys just short of admission would keep all newcomers out.
            "by_count": config.eviction == "lfu" and not waiting,
            "has_padding": config.padding_key is not None,
            "frozen": self.frozen,
            "initializer": kind,
            "init_offset": offset,
            "init_scale": scale,
            "settings": kernel_of(self.rule).settings,
            "unknown_key": config.unknown_key,
            "has_unknown": config.unknown_key is not None,
        }
        return structs.layout("Table").pack(fields)
