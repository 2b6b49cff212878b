"""One norm over all kinds of gradient, and a dense step that is skipped if it is not finite."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.engine.accumulator import GradientAccumulator
from heterps.table.context import in_turn


def by_mesh(parameters: Sequence[Tensor]) -> list[list[Any]]:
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
        for group in by_mesh(parameters)
    ]
    norms = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
    if len(norms) > 1:
        return torch.nn.utils.get_total_norm(norms)
    return norms[0] if norms else torch.zeros((), device=device)


def largest_norm(accumulator: GradientAccumulator, norm: Tensor) -> Tensor:
    """Of all ranks' norms, so that all clip alike."""
    engine, router = accumulator.engine, accumulator.engine.router

    def gather() -> Tensor:
        with router.together("clip_grad_norm_()"):
            own = norm.to(engine.device)
        with router.moving("clip_grad_norm_()"):
            return router.gather(own).max().to(norm)

    return norm if router.is_alone else in_turn(accumulator.guard, gather)


def step_unless(skip: Tensor, dense: Any) -> None:
    """A dense optimizer's step that a flag on the device can cancel."""
    if getattr(dense, "_step_supports_amp_scaling", False):
        # Fused optimizers read the flag on the device, as they do for GradScaler.
        dense.grad_scale, dense.found_inf = None, skip.float()
        try:
            dense.step()
        finally:
            del dense.grad_scale, dense.found_inf
    elif skip.is_cuda and torch.cuda.is_current_stream_capturing():
        _step_and_undo(skip, dense)
    elif not skip:
        dense.step()


def _step_and_undo(skip: Tensor, dense: torch.optim.Optimizer) -> None:
    """A graph cannot branch, so it takes the step and then puts the old values back."""
    tensors = [parameter for group in dense.param_groups for parameter in group["params"]]
    tensors += [v for state in dense.state.values() for v in state.values() if torch.is_tensor(v)]
    with torch.no_grad():
        before = [tensor.clone() for tensor in tensors]
        dense.step()
        for tensor, old in zip(tensors, before, strict=True):
            torch.where(skip, old, tensor, out=tensor)
