"""Deduplicating keys and merging their gradients, with no table."""

import torch
from torch import Tensor

from heterps.backend import backend_for, batch_ops, push_ops
from heterps.backend.operands import Bags, Placement
from heterps.backend.structs import MAX_DIM
from heterps.table.checks import integer_tensor, key_vector, row_matrix


def _like(unique: Tensor, keys: Tensor) -> Tensor:
    return unique.view(torch.uint64) if keys.dtype == torch.uint64 else unique


def dedup(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the unique keys, in order of first occurrence. It waits for their device.

    Args:
        keys: Integers `[n]`.

    Returns:
        The unique keys, and an int64 `[n]` `inverse` such that `unique[inverse] == keys`.

    Example:
        >>> unique, inverse = heterps.dedup(torch.tensor([7, 3, 7]))
    """
    backend = backend_for(integer_tensor("keys", keys).device)
    unique = batch_ops.dedup(backend, key_vector("keys", keys, backend.device), None, len(keys))
    assert unique.inverse is not None
    return _like(unique.list.keys[: unique.list.size()].clone(), keys), unique.inverse.long()


def merge_grad(keys: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """Adds up the gradients of equal keys. The sums repeat to the bit.

    Args:
        keys: Integers `[n]`.
        grads: Floats `[n, dim]`.

    Returns:
        The unique keys as `dedup` gives them, and each one's float32 sum.

    Example:
        >>> unique, sums = heterps.merge_grad(torch.tensor([7, 3, 7]), torch.ones(3, 16))
    """
    backend = backend_for(integer_tensor("keys", keys).device)
    given, count = key_vector("keys", keys, backend.device), len(keys)
    dim = grads.shape[-1] if isinstance(grads, Tensor) and grads.dim() > 1 else 1
    grads = row_matrix("grads", grads, given, dim)
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"grads has {dim} columns; pass from 1 to {MAX_DIM}")
    placement = Placement(Bags(count, count), backend.ints(count).zero_())
    unique = batch_ops.dedup(backend, given, placement.tables, count, for_segments=True)
    segments = batch_ops.segment_now(backend, unique, placement)
    unique.list.bound = unique.list.size()
    sums = push_ops.reduce(backend, unique.list, segments, grads, dim)
    return _like(unique.list.keys[: unique.list.bound].clone(), keys), sums
