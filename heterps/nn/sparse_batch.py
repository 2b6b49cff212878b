"""A packed batch of keys: the fast way in."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from heterps.table.checks import flat, float_tensor, integer_tensor
from heterps.table.config import distinct_names


@functools.lru_cache(maxsize=64)
def _checked_features(features: tuple[str, ...]) -> tuple[str, ...]:
    return distinct_names("features", features)


class SparseBatch:
    """Every feature's bags in two tensors, feature-major, as in TorchRec's KeyedJaggedTensor.

    `lengths` has an entry for each feature and sample: all of the first feature's samples, then the
    second's. `values` holds the bags' keys in that order, and `weights` a number for each key.
    """

    __slots__ = ("_features", "_lengths", "_values", "_weights")

    def __init__(
        self,
        features: Sequence[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
    ) -> None:
        listed = isinstance(features, list | tuple) and not torch.compiler.is_compiling()
        self._features = (
            _checked_features(tuple(features)) if listed else distinct_names("features", features)
        )
        self._values = flat("values", integer_tensor("values", values))
        self._lengths = flat("lengths", integer_tensor("lengths", lengths))
        if len(lengths) % len(self._features):
            raise ValueError(
                f"lengths has {len(lengths)} entries for {len(self._features)} features; "
                "give one for each feature and sample"
            )
        self._weights = None if weights is None else float_tensor("weights", weights, values.shape)

    def keys(self) -> list[str]:
        """The features."""
        return list(self._features)

    def values(self) -> Tensor:
        return self._values

    def lengths(self) -> Tensor:
        return self._lengths

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def stride(self) -> int:
        """The number of samples."""
        return len(self._lengths) // len(self._features)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "SparseBatch":
        weights = None if self._weights is None else change(self._weights)
        return SparseBatch(self._features, change(self._values), change(self._lengths), weights)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "SparseBatch":
        return self._map(lambda tensor: tensor.to(torch.device(device), non_blocking=non_blocking))

    def pin_memory(self) -> "SparseBatch":
        """What a DataLoader calls when its `pin_memory` is set."""
        return self._map(Tensor.pin_memory)

    def __repr__(self) -> str:
        return f"SparseBatch({self.keys()}, samples={self.stride()}, keys={len(self._values)})"
