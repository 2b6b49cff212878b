"""The autograd function that hands an output's gradient to the ledger."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heterps.nn.ledger import Ledger
from heterps.table.gradients import readable
from heterps.table.plan import Pulled

_will_execute = torch._C._will_engine_execute_node


def _holdable(grad: Tensor) -> Tensor:
    """A gradient that can be kept until the step."""
    grad = grad.detach() if grad.requires_grad else grad
    # Autograd may hand the rest of such a tensor to a parameter, as a .grad to write to.
    if grad.untyped_storage().nbytes() > grad.nbytes and grad.is_contiguous():
        return grad.clone()
    return grad


# With the ledger and the output: the pulls, and the module and its samples if a rule needs those.
_Done = tuple[Ledger, list[Pulled], tuple[int, int] | None, Tensor]


class _Record(torch.autograd.Function):
    """Ties an output to the ledger. The anchor makes autograd call backward."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weights: Tensor | None, done: _Done) -> Tensor:
        ctx.ledger, ctx.pulls, ctx.samples, out = done
        ctx.credited = -1  # The ledger's count of discards, when the occurrences were counted.
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        weight_grad = None
        grad = _holdable(grad)
        # torch.autograd.grad(loss, weights) comes here without asking for the tables' gradients.
        wanted = not ctx.needs_input_grad[1] or _will_execute(ctx.next_functions[0][0])
        if wanted:
            with ctx.ledger.recording:  # A step in another thread gets all of the pulls or none.
                if not (again := ctx.credited == ctx.ledger.discards):
                    ctx.credited = ctx.ledger.discards
                    if ctx.samples:
                        ctx.ledger.count_samples(*ctx.samples)
                for _, _, plan in ctx.pulls:
                    if plan is not None:
                        ctx.ledger.record(plan.uncredited() if again else plan, grad)
        for pulled in ctx.pulls:
            if pulled.values is not None:
                backend = ctx.ledger.comm._backend
                if weight_grad is None:
                    weight_grad = backend.floats(len(pulled.values)).zero_()
                backend.weight_grad(pulled.placement, pulled.values, readable(grad), weight_grad)
        return None, weight_grad, None


record: Callable[..., Tensor] = _Record.apply
