"""DLRM's dense half (Naumov et al., 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from heterps_trainers.models.base import layers

NUMBERS = 13


class Network(torch.nn.Module):
    """From `[samples, features * dim]` and `[samples, NUMBERS]` to a logit for each sample."""

    pairs: Tensor

    def __init__(self, features: int, dim: int, bottom: Sequence[int], top: Sequence[int]) -> None:
        super().__init__()
        above, below = torch.triu_indices(features + 1, features + 1, 1)
        self.register_buffer("pairs", above * (features + 1) + below)
        self.bottom = layers(NUMBERS, *bottom, dim)
        self.top = layers(dim + len(above), *top).append(torch.nn.Linear(top[-1], 1))

    def forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        vectors = torch.cat([dense, pooled], 1).unflatten(1, (-1, dense.shape[1]))
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logits: Tensor = self.top(torch.cat([dense, products], 1))
        return logits.squeeze(1)
