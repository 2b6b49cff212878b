"""The models that give each key a linear weight: the first number of its row."""

import torch
from torch import Tensor

from ..reading.schema import Kind
from .base import ClickModel, Logit, Plan, layers

# Past this, the weights of frequent ids jitter enough to hide what the other terms should learn.
_MOST_GAIN = 20.0


class Logistic(ClickModel):
    """Logistic regression on ids and buckets."""

    def __init__(self, plan: Plan, vector_dim: int = 0) -> None:
        super().__init__(plan, 1 + vector_dim)
        self.bias = torch.nn.Parameter(torch.zeros(1))
        self._gain = min(max(plan.linear_gain, 1.0), _MOST_GAIN)

    def logits(self, rows: Tensor, numbers: Tensor) -> Tensor:
        weights = rows[:, :, 0].float().sum(1)
        # The gain is kept out of the gradient, so that it acts as a higher rate and nothing else.
        return self.bias + weights + (self._gain - 1) * weights.detach()


class FM(Logistic):
    """A factorization machine (Rendle, 2010): it adds the dot products of all pairs of features.

    The ids in a bag of weighted ones are features in their own right, as in libFM, so the bag's
    product with itself stays in. It holds their pairs, and a term for each id that its weight can
    offset.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, plan.config.dim)

    def make_constants(self, device: torch.device) -> None:
        is_single = [float(feature.kind is not Kind.WEIGHTED) for feature in self.schema.features]
        self.is_single = torch.tensor(is_single, device=device)

    def logits(self, rows: Tensor, numbers: Tensor) -> Tensor:
        rows = rows.float()  # In 16 bits, the difference of the squares would be mostly rounding.
        vectors = rows[:, :, 1:]
        own = (vectors.square().sum(2) * self.is_single).sum(1)
        return super().logits(rows, numbers) + 0.5 * (vectors.sum(1).square().sum(1) - own)


class DeepFM(FM):
    """A factorization machine and an MLP on the same embeddings (Guo et al., 2017)."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        widths = len(plan.schema.features) * plan.config.dim, *plan.hidden(64)
        self.mlp = layers(*widths).append(Logit(widths[-1]))

    def logits(self, rows: Tensor, numbers: Tensor) -> Tensor:
        deep: Tensor = self.mlp(rows[:, :, 1:].flatten(1))
        return super().logits(rows, numbers) + deep
