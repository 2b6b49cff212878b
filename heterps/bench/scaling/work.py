"""What each rank does in a step: its tables, its batches, and the model above them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore

import heterps
from heterps.bench.timing import BATCHES
from heterps.bench.workloads import WORKLOADS, Workload, scramble

POOLED = [  # Those that the oracle can follow.
    name
    for name, workload in WORKLOADS.items()
    if workload.pooled
    and not workload.ragged
    and isinstance(workload.rule, heterps.rules.RowWiseAdagrad)
]
STAGES = ("lookup", "backward", "update")


def shaped(name: str, scale: float = 1.0, batch: int | None = None) -> Workload:
    """`batch` is one rank's."""
    if name not in POOLED:
        raise ValueError(f"the workload {name!r} is not offered; use any of {', '.join(POOLED)}")
    workload = WORKLOADS[name].scaled(scale)
    return dataclasses.replace(workload, batch=batch or workload.batch)


def draw(workload: Workload, rank: int, device: torch.device) -> list[Tensor]:
    """A rank's batches of row numbers. They are the same in a job of any size."""
    generator = torch.Generator(device).manual_seed(rank)
    return [workload.draw(generator) for _ in range(BATCHES)]


def alone() -> dist.ProcessGroup:
    """The group for tables that stay on this rank."""
    return dist.ProcessGroup(HashStore(), 0, 1)


class Tables(Protocol):
    configs: list[heterps.TableConfig]
    module: torch.nn.Module

    def pooled(self, keys: Tensor) -> Tensor:
        """From a batch's keys, feature-major, to [samples, features * dim]."""


class Collection:
    """The workload's tables, in heterps's own module."""

    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        group: heterps.Communicator | dist.ProcessGroup,
        compression: str | None = None,
    ) -> None:
        self.configs = workload.table_configs()
        self._bags = heterps.EmbeddingBagCollection(
            self.configs, device=device, group=group, compression=compression
        )
        self.module: torch.nn.Module = self._bags
        self.comm = self._bags.comm
        self._features, self._lengths = workload.features, workload.lengths(device)

    def pooled(self, keys: Tensor) -> Tensor:
        out: Tensor = self._bags(heterps.SparseBatch(self._features, keys, self._lengths)).values()
        return out


class Head(Protocol):
    """All that comes after the lookup."""

    optimizer: torch.optim.Optimizer | None

    def backward(self, pooled: Tensor, batch: int) -> None: ...


class FixedGradient:
    optimizer: torch.optim.Optimizer | None = None

    def __init__(self, workload: Workload, rank: int, device: torch.device) -> None:
        shape = workload.batch, len(workload.features) * workload.dim
        generator = torch.Generator(device).manual_seed(2**31 + rank)
        self._grad = torch.randn(shape, generator=generator, device=device)

    def backward(self, pooled: Tensor, batch: int) -> None:
        pooled.backward(self._grad)


class Learner:
    """One rank's training loop."""

    def __init__(self, tables: Tables, head: Head, numbers: Sequence[Tensor]) -> None:
        self.tables, self.head, self.keys = tables, head, [scramble(batch) for batch in numbers]
        self._optimizer = heterps.Optimizer(tables.module, dense=head.optimizer)

    def stages(self, keys: Tensor, batch: int) -> Iterator[Tensor]:
        """A step, which gives the pooled rows after each of STAGES."""
        pooled = self.tables.pooled(keys)
        yield pooled
        self.head.backward(pooled, batch)
        yield pooled
        self._optimizer.step()
        self._optimizer.zero_grad()
        yield pooled

    def step(self, batch: int) -> Tensor:
        *_, pooled = self.stages(self.keys[batch], batch)
        return pooled

    def observed_step(self, batch: int) -> tuple[Tensor, Tensor]:
        """The pooled rows, and their gradient."""
        stages, grads = self.stages(self.keys[batch], batch), list[Tensor]()
        next(stages).register_hook(grads.append)
        *_, pooled = stages
        return pooled.detach(), grads[0]
