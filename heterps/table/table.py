"""One table of a store: its configuration, and all that may change while it lives but its rows."""

import hashlib
import math
from dataclasses import dataclass, field

from heterps.backend import structs
from heterps.table.config import TableConfig
from heterps.table.history import History
from heterps.table.rules import Rule

Place = tuple[int, int]
"""A rank, and the world size."""


def ample_share(keys: int, ranks: int) -> int:
    """A rank's share of some keys varies by its square root; this allows six times that."""
    mean = keys // ranks
    return min(keys, mean + 6 * math.isqrt(mean) + 6)


@dataclass
class Table:
    config: TableConfig
    seed: int
    rule: Rule
    max_rows: int | None
    """This shard's share."""
    frozen: bool = False
    history: History = field(default_factory=History, init=False)

    @staticmethod
    def seeded(config: TableConfig, seed: int, place: Place = (0, 1)) -> "Table":
        digest = hashlib.blake2b(f"{seed}:{config.name}".encode(), digest_size=8).digest()
        (rank, ranks), most = place, config.max_rows
        if most is not None and most < ranks:
            raise ValueError(f"max_rows={most} leaves some of the {ranks} ranks no row; raise it")
        share = None if most is None else most // ranks + (rank < most % ranks)
        return Table(config, int.from_bytes(digest, "little"), config.rule, share)

    def pack(self, waiting: bool) -> bytes:
        config = self.config
        policy = structs.Policy(
            self.max_rows or structs.MAX_ROWS,
            config.ttl_steps or 0,
            config.admit_after,
            # By count, dead keys just short of admission would keep all newcomers out.
            config.eviction == "lfu" and not waiting,
        )
        return structs.pack_table(
            self.seed,
            config.padding_key,
            policy,
            self.frozen,
            config._draw(),
            self.rule._settings(),
        )
