"""Deduplicating keys and merging their gradients, with no table."""

import torch
from torch import Tensor

from heterps.backend import backend_for
from heterps.backend.operands import Placement
from heterps.backend.structs import MAX_DIM
from heterps.table.checks import integer_tensor, key_vector, row_matrix
from heterps.table.plan import Batch, describe_features, group_keys


def _like(unique: Tensor, keys: Tensor) -> Tensor:
    return unique.view(torch.uint64) if keys.dtype == torch.uint64 else unique


def dedup(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in order of first occurrence, and `restore`: unique[restore] == keys.

    `keys` has one dimension. The results are on its device, which the call waits for.
    """
    backend = backend_for(integer_tensor("keys", keys).device)
    distinct = backend.dedup(key_vector("keys", keys, backend.device), None, len(keys))
    return _like(distinct.list.keys[: distinct.list.size()].clone(), keys), distinct.restore.long()


def merge_grad(keys: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys as `dedup` gives them, and the float32 sum of each one's rows of `grads`.

    `grads` is [keys, dim]. The sums repeat to the bit.
    """
    backend = backend_for(integer_tensor("keys", keys).device)
    batch = Batch.unbagged(key_vector("keys", keys, backend.device))
    dim = grads.shape[-1] if isinstance(grads, Tensor) and grads.dim() > 1 else 1
    grads = row_matrix("grads", grads, batch.keys, dim)
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"grads has {dim} columns; pass from 1 to {MAX_DIM}")
    features = describe_features(backend, [], pooled=False)
    placement = Placement(batch.bags, features, backend.ints(len(keys)).zero_(), None)
    distinct, segments = group_keys(backend, placement, batch.keys)
    distinct.bound = distinct.size()
    sums = backend.reduce(distinct, segments, grads, dim)
    return _like(distinct.keys[: distinct.bound].clone(), keys), sums
