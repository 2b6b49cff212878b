"""A dense optimizer's step that a flag on the device can cancel."""

from typing import Any

import torch
from torch import Tensor


def step_unless(skip: Tensor, dense: Any) -> None:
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
