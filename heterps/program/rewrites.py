"""Operators that a program holds as others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten


def _zeros(size: Sequence[Any], memory_format: object = None, **options: Any) -> Any:
    return _aten.zeros.default(size, **options)


def _take_along_dim(source: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return source.flatten().gather(0, index.flatten())
    sizes = list(
        torch.broadcast_tensors(source.narrow(dim, 0, 1), index.narrow(dim, 0, 1))[0].shape
    )
    sizes[dim] = -1
    return source.expand(sizes).gather(dim, index.expand(sizes) % source.shape[dim])


def _einsum_in_pairs(equation: str, operands: Sequence[Tensor], **_: Any) -> Tensor:
    """So that the size of each partial product is known, and can be held to the limit."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    first, second, *rest = given.split(",")
    if not arrow:
        once = sorted(label for label in set(given) - {".", ","} if given.count(label) == 1)
        wanted = "..." * ("..." in given) + "".join(once)
    later = "".join([*rest, wanted])
    labels = (label for label in dict.fromkeys(first + second) if label != "." and label in later)
    kept = "..." * ("..." in first + second) + "".join(labels)
    product = torch.einsum(f"{first},{second}->{kept}", *operands[:2])
    return torch.einsum(f"{','.join([kept, *rest])}->{wanted}", product, *operands[2:])


_REWRITES: dict[object, Callable[..., Any]] = {
    _aten.empty.memory_format: _zeros,
    _aten.empty_like.default: _aten.zeros_like.default,
    _aten.new_empty.default: _aten.new_zeros.default,
    _aten.lift_fresh.default: _aten.clone.default,  # Each run gets its own copy of a literal.
    _aten.take_along_dim.default: _take_along_dim,
    _aten._unsafe_view.default: _aten.reshape.default,  # noqa: SLF001
}


def rewrite_of(operator: object, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    if operator is _aten.einsum.default and len(arguments[1]) > 2:
        return _einsum_in_pairs
    return _REWRITES.get(operator)
