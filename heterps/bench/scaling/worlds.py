"""Smaller jobs within the one that was launched."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import heterps
from heterps.bench.scaling.traffic import FLAT

T = TypeVar("T")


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
