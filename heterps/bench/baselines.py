"""The same step in other libraries. They are given row numbers, so they do no hashing."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from heterps.bench.workloads import Workload

Step = Callable[[int], object]


def _offsets(workload: Workload, device: torch.device) -> Tensor:
    return torch.nn.functional.pad(workload.lengths(device).cumsum(0), (1, 0))


def torch_step(workload: Workload, weights: Tensor, batches: list[Tensor], grad: Tensor) -> Step:
    """nn.EmbeddingBag(sparse=True) with SGD, over one matrix that holds every table."""
    bags = torch.nn.EmbeddingBag.from_pretrained(
        weights, freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizer = torch.optim.SGD(bags.parameters(), lr=0.01)
    offsets = _offsets(workload, weights.device)

    def step(batch: int) -> None:
        bags(batches[batch], offsets).backward(grad.view(-1, workload.dim))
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


def fbgemm_step(workload: Workload, batches: list[Tensor], grad: Tensor) -> Step | None:
    """FBGEMM's fused row-wise Adagrad on the CPU, for one table, if it is installed."""
    if grad.is_cuda or len(workload.rows) > 1 or not workload.pooled:
        return None
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
    except (ImportError, OSError):
        return None
    bags = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(workload.rows[0], workload.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        feature_table_map=[0] * len(workload.features),
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=workload.rule.lr,
        device="cpu",
    )
    offsets = _offsets(workload, grad.device)
    return lambda batch: bags(batches[batch], offsets).backward(grad)
