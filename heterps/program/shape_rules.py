"""The shapes of results, where torch's fake operators would tie them to the example's sizes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from heterps.program.conditions import Asker, NotingShapeEnv
from heterps.program.operators import family

# These compare sizes only to choose a kernel, which the real call does again.
_CHOOSING = ("conv1d", "conv2d", "scaled_dot_product_attention")
# The shapes of their results depend on how they find that sizes compare.
_PIECEWISE = ("chunk", "slice", "split")
_RECURRENT = ("gru.input", "lstm.input", "rnn_relu.input", "rnn_tanh.input")


def call(
    operator: OpOverload,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    shapes: NotingShapeEnv,
) -> Any:
    """An operator's result, on fake tensors."""
    name = str(operator).removeprefix("aten.")
    if family(name) in _CHOOSING:
        with shapes.suppress_guards():
            return operator(*arguments, **options)
    if family(name) in _PIECEWISE:
        with shapes.asked_by(Asker.SHAPE):
            if name == "slice.Tensor" and not has_free_unbacked_symbols(arguments[0].shape):
                return _slice(shapes, *arguments, **options)
            return operator(*arguments, **options)
    if name in _RECURRENT:  # torch would take each step of time by itself.
        sequence, axis = arguments[0], int(arguments[-1])
        outputs, *states = operator(sequence.narrow(axis, 0, 1), *arguments[1:])
        return outputs.new_empty(*sequence.shape[:2], outputs.shape[2]), *states
    return operator(*arguments, **options)


def _slice(
    shapes: NotingShapeEnv,
    source: Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Any:
    """`history[:, :50]` holds for histories that are shorter, and for those that are longer."""
    size = source.shape[dim]
    if any(isinstance(each, SymInt) and has_free_unbacked_symbols(each) for each in (start, end)):
        return torch.ops.aten.slice.Tensor(source, dim, start, end, step)

    def place(bound: Any, open_end: int, default: Any) -> Any:
        if bound is None or (isinstance(bound, int) and bound == open_end):
            return default
        return torch.sym_max(size + bound, 0) if bound < 0 else torch.sym_min(bound, size)

    first, last = place(start, 0, 0), place(end, 2**63 - 1, size)
    length = last - first
    if last is not size and not (isinstance(first, int) and first == 0):
        length = torch.sym_max(length, 0)
    sizes = list(source.shape)
    sizes[dim] = (length + step - 1) // step
    # Whether it is contiguous depends on the sizes too. It is said to be, so that nobody asks.
    with shapes.suppress_guards():
        return source.as_strided(sizes, make_contiguous_strides_for(sizes))


def hidden_elements(operator: str, operands: Sequence[Tensor], result: Tensor) -> list[Any]:
    """Those of the tensors that an operator may make on the way, if they can be its largest."""
    name = family(operator)
    if name == "scaled_dot_product_attention":
        return [math.prod(result.shape[:-1]) * operands[1].shape[-2]]
    if name in ("matmul", "cdist") and min(each.dim() for each in operands) > 2:
        return [math.prod((*result.shape[:-2], *each.shape[-2:])) for each in operands]
    if name == "cosine_similarity":
        return [math.prod(torch.broadcast_shapes(*(each.shape for each in operands)))]
    return []


def symbol_of(size: Any) -> Any:
    """The symbol that an expression is, or else None. A bool is one that is compared with 1."""
    if getattr(size, "is_Equality", False) and size.rhs == 1:
        size = size.lhs
    return size if getattr(size, "is_Symbol", False) else None
