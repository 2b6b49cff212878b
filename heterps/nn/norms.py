"""Clipping gradients, some of which FSDP2 may have sharded."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor


def _by_mesh(parameters: Sequence[Tensor]) -> list[list[Any]]:
    """torch cannot take plain tensors and those of two device meshes in one call."""
    groups: dict[Hashable, list[Tensor]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())


def total_norm(parameters: Sequence[Tensor], device: torch.device) -> Tensor:
    """`device` is for the result if there is no gradient."""
    norms: list[Any] = [
        torch.nn.utils.get_total_norm([parameter.grad for parameter in group])
        for group in _by_mesh(parameters)
    ]
    norms = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
    if len(norms) > 1:
        return torch.nn.utils.get_total_norm(norms)
    return norms[0] if norms else torch.zeros((), device=device)


def clip(parameters: Sequence[Tensor], max_norm: float, norm: Tensor) -> None:
    for group in _by_mesh(parameters):
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, norm)
