"""What the server asks of a model that it scores with."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from heterps.serving.protocol import Array, TensorSpec
from heterps.serving.settings import Limits
from heterps.table.config import TableConfig


class Prepared(NamedTuple):
    """One request that has been checked, in the form that its scorer takes."""

    data: Any
    shapes: dict[str, tuple[int, ...]]
    """Of the outputs."""
    bytes: int
    """Of the largest tensor that scoring it makes."""
    group: Hashable | None
    """Requests of one group may be scored together. With None, it is scored alone."""


class Scorer(Protocol):
    """The dense half of one version. It does not change."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]

    def prepare(self, inputs: Mapping[str, Array], limits: Limits) -> Prepared:
        """Runs on the event loop, and reads no table. Raises ServerError for a bad request."""

    def score(self, requests: Sequence[Prepared]) -> list[dict[str, Array]]:
        """Runs under the ranks' lock. After an error, each request is tried again alone."""


Bags = Callable[[Sequence[TableConfig]], Callable[[Any], Tensor]]
"""Gives the lookup that an EmbeddingBagCollection of these tables makes in `eval()`, on the served
rows: from a batch to `[samples, sum of dims]`. It reads only names, features and poolings."""

ScorerFactory = Callable[[Any, dict[str, Tensor], torch.device, Bags], Scorer | None]
"""From a checkpoint's `extra` and dense state, its scorer on a device; or None if it knows none."""
