"""Lets torch's tools, such as `torch.export`, take batches and outputs apart into tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree


def register_pytree(
    kind: type,
    parts: Callable[[Any], tuple[dict[str, Tensor], list[Any]]],
    build: Callable[[Any, Any], Any],
) -> None:
    """`parts` gives an object's tensors by attribute, and the rest in lists that JSON can hold.

    `build` takes the tensors' replacements in order, which may be anything, and that rest.
    """

    def flatten(whole: Any) -> tuple[list[Any], Any]:
        tensors, rest = parts(whole)
        return list(tensors.values()), rest

    def flatten_with_keys(whole: Any) -> tuple[list[tuple[Any, Any]], Any]:
        tensors, rest = parts(whole)
        return [(pytree.GetAttrKey(name), tensor) for name, tensor in tensors.items()], rest

    pytree.register_pytree_node(
        kind,
        flatten,
        build,
        serialized_type_name=f"heterps.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )
