"""Smaller jobs within the one that was launched, and the speed of their links."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import heterps
from heterps.bench.scaling.reports import Links
from heterps.bench.scaling.traffic import FLAT
from heterps.bench.timing import BATCHES, require_same, times_us

T = TypeVar("T")

_LEAST_PROBE_BYTES = 2**21  # Latency is then a small part of the time.


def doublings(first: int, last: int) -> list[int]:
    return [*(first << power for power in range(last.bit_length()) if first << power < last), last]


def gather(own: T, group: dist.ProcessGroup | None = None) -> list[T]:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    return everyone


@dataclass(frozen=True)
class World:
    group: dist.ProcessGroup
    real: heterps.Communicator
    flat: heterps.Communicator
    """It takes each rank for a node."""

    def communicator(self, routing: str) -> heterps.Communicator:
        return self.flat if routing == FLAT else self.real

    def gather(self, own: T) -> list[T]:
        return gather(own, self.group)

    def synchronize(self) -> None:
        """Waits for all ranks without a rendezvous, whose time the exchange would count."""
        if self.real.device.type == "cuda":
            torch.cuda.synchronize(self.real.device)
        self.real.all_reduce(torch.zeros(1, device="cpu"))

    @property
    def regular(self) -> bool:
        """Whether its nodes are of one size, and need no relay."""
        nodes = self.real.topology.nodes
        return len(set(map(len, nodes))) == 1 and self.real.topology == heterps.Topology(nodes)

    def links(self, routing: str, size: int) -> Links:
        """Times the all-to-all that this routing uses, with about `size` bytes from each rank."""
        communicator = self.communicator(routing)
        peers, node = communicator.inter.ranks, self.real.inner.ranks
        if len(peers) == 1:
            return Links(None, None, 0.0)
        share = max(size, _LEAST_PROBE_BYTES) // 4 // len(peers)
        latency_us, full_us = (self._all_to_all_us(communicator, count) for count in (1, share))
        near, gb_s = len(set(peers) & set(node)), 4 * share / full_us / 1e3
        return Links((near - 1) * gb_s or None, (len(peers) - near) * gb_s or None, latency_us)

    def _all_to_all_us(self, communicator: heterps.Communicator, share: int) -> float:
        ring, device = communicator.inter, communicator.device
        sent = torch.full((BATCHES, ring.world_size, share), float(ring.rank), device=device)
        out = ring.all_to_all(sent[0])
        senders = torch.arange(ring.world_size, device=device, dtype=out.dtype)
        require_same("an all-to-all", out, senders[:, None].expand_as(out))
        self.synchronize()
        times = times_us(lambda i: ring.all_to_all(sent[i % BATCHES], out=out), 2 * BATCHES, device)
        return max(self.gather(statistics.median(times)))


@contextlib.contextmanager
def world_of(job: heterps.Communicator, ranks: int) -> Iterator[World | None]:
    """This many of the job's ranks, on as few nodes as hold them. The others get None."""
    members = sorted([rank for node in job.topology.nodes for rank in node][:ranks])
    group = dist.new_group(members)
    if job.rank not in members:
        yield None
        return

    def connect(topology: heterps.Topology | None) -> heterps.Communicator:
        return heterps.Communicator(
            group, device=job.device, timeout=job.timeout, rings=0, topology=topology
        )

    apart = heterps.Topology([[rank] for rank in range(ranks)])
    with connect(None) as real, connect(apart) as flat:
        yield World(group, real, flat)
        real.barrier()
    dist.destroy_process_group(group)
