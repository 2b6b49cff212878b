"""The same step in plain torch, which is given row numbers, and a step that does nothing."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from heterps.bench.workloads import Workload

Step = Callable[[int], object]


def torch_step(workload: Workload, weights: Tensor, batches: list[Tensor], grad: Tensor) -> Step:
    """nn.EmbeddingBag(sparse=True) with SGD, over one matrix that holds every table."""
    bags = torch.nn.EmbeddingBag.from_pretrained(
        weights, freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizer = torch.optim.SGD(bags.parameters(), lr=0.01)
    offsets = workload.offsets(weights.device)

    def step(batch: int) -> None:
        bags(batches[batch], offsets).to(grad.dtype).backward(grad.view(-1, workload.dim))
        optimizer.step()
        optimizer.zero_grad()

    return step


class _NoOpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, out: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


class _NoOpOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        return None


def empty_step(grad: Tensor) -> Step:
    """What torch alone takes of the host, for an autograd function and an optimizer."""
    anchor = grad.new_empty(0, requires_grad=True)
    optimizer, forward = (
        _NoOpOptimizer([anchor], {}),
        cast(Callable[..., Tensor], _NoOpFunction.apply),
    )

    def step(batch: int) -> None:
        forward(anchor, grad).backward(grad)
        optimizer.step()

    return step
