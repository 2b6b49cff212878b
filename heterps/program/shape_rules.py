"""The shapes of results, where torch's fake operators would tie them to the example's sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.utils._sympy.functions import Max

from heterps.program.operators import family

# These compare sizes only to choose a kernel, which the real call does again.
_CHOOSING = ("conv1d", "conv2d", "scaled_dot_product_attention")
PIECEWISE = ("chunk", "slice", "split")
"""The shapes of their results depend on how they find that sizes compare."""
_RECURRENT = ("gru.input", "lstm.input", "rnn_relu.input", "rnn_tanh.input")


def call(
    operator: OpOverload, arguments: Sequence[Any], options: Mapping[str, Any], shapes: ShapeEnv
) -> Any:
    """An operator's result, on fake tensors."""
    name = str(operator).removeprefix("aten.")
    if family(name) in _CHOOSING:
        with shapes.suppress_guards():
            return operator(*arguments, **options)
    if name == "slice.Tensor" and not has_free_unbacked_symbols(arguments[0].shape):
        return _slice(shapes, *arguments, **options)
    if name in _RECURRENT:  # torch would take each step of time by itself.
        sequence, axis = arguments[0], int(arguments[-1])
        outputs, *states = operator(sequence.narrow(axis, 0, 1), *arguments[1:])
        return outputs.new_empty(*sequence.shape[:2], outputs.shape[2]), *states
    return operator(*arguments, **options)


def _slice(
    shapes: ShapeEnv,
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


def is_needless(guard: Any) -> bool:
    """Whether a program holds without a guard that torch has added in a call.

    An equality tells which sizes go together. Anything else only chooses strides, or is checked
    again by the real call, unless the operator is PIECEWISE.
    """
    at_least_one = {each: each.args[1] for each in guard.atoms(Max) if each.args[:-1] == (1,)}
    return not guard.xreplace(at_least_one).is_Equality


def is_just(symbol: Any, number: Any) -> bool:
    """Whether a symbolic number is a symbol itself. A bool is one that is compared with 1."""
    expression = number.node.expr
    return bool(expression == symbol or (expression.is_Equality and expression.args == (symbol, 1)))
