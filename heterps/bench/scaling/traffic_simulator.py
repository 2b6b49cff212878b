"""Counts the keys and bytes on each link, from drawn batches and the real owners, with no job.

It takes one node's view: all that its ranks send, to any rank of the job. That depends on no other
node's batches, so a job of any size takes as long to count. Nodes are equal runs of ranks, each
with all links and a network card for each rank.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.exchange_ops import PACKET_BYTES
from heterps.backend.host import owners
from heterps.bench.scaling.traffic import FLAT, Traffic, imbalance
from heterps.bench.workloads import scramble
from heterps.engine.router import codec_for


class Hop(NamedTuple):
    keys: Tensor
    """[the node's ranks, the job's ranks]: how many each sent to each, over all batches."""
    collective: bool

    def bytes(self, dim: int, compression: str | None) -> Tensor:
        """Of those keys, their values and their gradients."""
        row_bytes = codec_for(compression if self.collective else None).row_bytes(dim)
        return self.keys * (PACKET_BYTES + 2 * row_bytes)


class TrafficSimulator:
    def __init__(self, numbers: Iterable[Sequence[Tensor]], node: int = 0) -> None:
        """`numbers` has the batches of row numbers of each of the node's ranks."""
        distinct = []
        for batches in numbers:
            distinct.append([batch.unique() for batch in batches])
            self._batches, self._keys = len(batches), len(batches[0])
        self._of_ranks = [scramble(torch.cat(of_rank)).cpu() for of_rank in distinct]
        together = [torch.cat(of_batch).unique() for of_batch in zip(*distinct, strict=True)]
        self._of_node = scramble(torch.cat(together)).cpu()
        self._size, self._first = len(distinct), node * len(distinct)

    def hops(self, ranks: int, routing: str) -> list[Hop]:
        def by_owner(keys: Tensor) -> Tensor:
            return torch.bincount(owners(keys, ranks), minlength=ranks)

        direct = torch.stack([by_owner(keys) for keys in self._of_ranks])
        if routing == FLAT or self._size in (1, ranks):
            return [Hop(direct, collective=routing == FLAT or self._size == 1)]
        inner, inter = torch.zeros_like(direct), torch.zeros_like(direct)
        inner[:, self._own] = direct.view(self._size, -1, self._size).sum(1)
        everyone = torch.arange(ranks)
        inter[everyone % self._size, everyone] = by_owner(self._of_node)
        return [Hop(inner, collective=False), Hop(inter, collective=True)]

    @property
    def _own(self) -> slice:
        return slice(self._first, self._first + self._size)

    def traffic(self, hops: Sequence[Hop], dim: int, compression: str | None) -> Traffic:
        """Over a whole job, ranks receive what they send, so the mean sender stands for both."""
        share = self._size * self._batches
        moved = torch.stack([hop.bytes(dim, compression) for hop in hops]).sum(0)
        within = moved[:, self._own]
        return Traffic(
            keys=self._keys,
            distinct=sum(map(len, self._of_ranks)) / share,
            hop_keys=[int(hop.keys.sum()) / share for hop in hops],
            inner_bytes=int(within.sum() - within.trace()) / share,
            inter_bytes=int(moved.sum() - within.sum()) / share,
            balance=imbalance(hops[-1].keys.sum(0).tolist()),
        )
