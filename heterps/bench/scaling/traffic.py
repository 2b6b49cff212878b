"""What a step moves between ranks, and how that is read from their counters."""

import itertools
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import heterps

TWO_LEVEL, FLAT, PLAIN = ROUTINGS = ("two-level", "flat", "plain")

K = TypeVar("K")
V = TypeVar("V", int, float)


@dataclass(frozen=True)
class Traffic:
    """Of one step, on the mean rank."""

    keys: float
    distinct: float
    """The keys that the rank sends, to itself too."""
    hop_keys: list[float]
    """Those that it receives on each hop, from itself too."""
    inner_bytes: float
    """Of keys, values and gradients, exchanged with the other ranks of its node."""
    inter_bytes: float
    balance: float
    """The keys that reach the busiest owner, over the mean."""


class Counters(NamedTuple):
    """One rank's totals."""

    keys: int
    distinct: int
    hop_keys: list[int]
    owned: int | None
    """Distinct keys, among those that reached it as their owner."""
    bytes_by_rank: dict[int, int]
    seconds: dict[str, float]

    @classmethod
    def of(cls, exchange: Mapping[str, Any]) -> Self:
        """From `stats()["exchange"]`."""
        hops, moved = exchange["hops"], Counter[int]()
        for hop in hops:
            moved.update(
                {rank: sum(sizes.values()) for rank, sizes in hop["bytes_by_rank"].items()}
            )
        return cls(
            exchange["keys_before_dedup"],
            exchange["keys_after_dedup"],
            [hop["keys_before_dedup"] for hop in hops],
            hops[-1]["keys_after_dedup"],
            dict(moved),
            exchange["seconds"],
        )

    def since(self, before: "Counters") -> "Counters":
        return Counters(
            self.keys - before.keys,
            self.distinct - before.distinct,
            [now - then for now, then in zip(self.hop_keys, before.hop_keys, strict=True)],
            self.owned and self.owned - (before.owned or 0),
            _less(self.bytes_by_rank, before.bytes_by_rank),
            _less(self.seconds, before.seconds),
        )


def _less(now: Mapping[K, V], then: Mapping[K, V]) -> dict[K, V]:
    return {name: value - then[name] for name, value in now.items()}


def imbalance(amounts: Sequence[float]) -> float:
    return max(amounts) / statistics.fmean(amounts)


def measured(everyone: Sequence[Counters], steps: int, topology: heterps.Topology) -> Traffic:
    """`topology` has the real nodes, whatever the routing took them to be."""
    share, moved = len(everyone) * steps, {True: 0, False: 0}
    for rank, counters in enumerate(everyone):
        node = next(node for node in topology.nodes if rank in node)
        for peer, size in counters.bytes_by_rank.items():
            moved[peer in node] += size
    # Unequal nodes have unequally many hops, but each rank's last brings the keys that it owns.
    hops = itertools.zip_longest(*(counters.hop_keys[::-1] for counters in everyone), fillvalue=0)
    return Traffic(
        keys=sum(counters.keys for counters in everyone) / share,
        distinct=sum(counters.distinct for counters in everyone) / share,
        hop_keys=[sum(keys) / share for keys in hops][::-1],
        inner_bytes=moved[True] / share,
        inter_bytes=moved[False] / share,
        balance=imbalance([counters.hop_keys[-1] for counters in everyone]),
    )
