"""The models that are networks over all embeddings, and take numbers as values too."""

import math

import torch
from torch import Tensor

import heterps

from ..config import TrainConfig
from ..reading.schema import Feature
from .base import ClickModel, Logit, Plan, layers, signed_log

_CROSS_LAYERS, _CROSS_RANK = 2, 64
_BOTTOM_WIDTH = 64
# A product of two new embeddings is so small that they would take long to start learning.
_DLRM_SCALE = 2.0
# For the logarithms of shows and of the rate of clicks, which would drown the key's weight.
_CVM_SCALES = (0.3, 0.1, 1.0)
# For the key's vector, which starts near 0 and which the mean gradient moves slowly.
_EMBEDX_SCALE = 10.0
# The row's rule takes each key's mean gradient, so steps do not shrink for rare keys or many slots.
_MOST_SLOT_GAIN = 2.0


class DCN(ClickModel):
    """DCN-V2 (Wang et al., 2021): low-rank cross layers, beside an MLP."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        width = len(plan.schema.features) * plan.config.dim + plan.schema.numbers
        hidden = plan.hidden(256, 128)
        self.crosses = torch.nn.ModuleList(
            torch.nn.Sequential(
                torch.nn.Linear(width, _CROSS_RANK, bias=False), torch.nn.Linear(_CROSS_RANK, width)
            )
            for _ in range(_CROSS_LAYERS)
        )
        self.mlp, self.last = layers(width, *hidden), Logit(width + hidden[-1])

    def logits(self, rows: Tensor, numbers: Tensor) -> Tensor:
        crossed = first = torch.cat([rows.flatten(1), signed_log(numbers).to(rows.dtype)], 1)
        for cross in self.crosses:
            crossed = torch.addcmul(crossed, first, cross(crossed))
        logits: Tensor = self.last(torch.cat([crossed, self.mlp(first)], 1))
        return logits


class DLRM(ClickModel):
    """DLRM (Naumov et al., 2019): an MLP on the dot products of all pairs of embeddings.

    A bottom MLP makes one more vector of the numbers. Where there are none, that vector is learnt.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        dim, vectors = plan.config.dim, len(plan.schema.features) + 1
        self.bottom = layers(max(plan.schema.numbers, 1), _BOTTOM_WIDTH, dim)
        widths = dim + math.comb(vectors, 2), *plan.hidden(256, 128)
        self.top = layers(*widths).append(Logit(widths[-1]))

    def make_constants(self, device: torch.device) -> None:
        vectors = len(self.tables) + 1
        above, below = torch.triu_indices(vectors, vectors, 1)
        self.pairs = (above * vectors + below).to(device)

    def logits(self, rows: Tensor, numbers: Tensor) -> Tensor:
        dense = self.bottom(
            signed_log(numbers) if self.schema.numbers else rows.new_ones(rows.shape[0], 1)
        )
        vectors = torch.cat([dense[:, None], (_DLRM_SCALE * rows).to(dense.dtype)], 1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logits: Tensor = self.top(torch.cat([dense, products], 1))
        return logits


class SlotDNN(ClickModel):
    """Paddle's usual model: an MLP on each slot's sum of click-through rows, with CVM.

    The keys' weights are also added to the logit.
    """

    takes_mean = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._scales = [*_CVM_SCALES, *[_EMBEDX_SCALE] * plan.config.dim]
        self._gain = min(plan.linear_gain, _MOST_SLOT_GAIN)
        width = len(plan.schema.features) * len(self._scales) + plan.schema.numbers
        widths = width, *plan.hidden(256, 128)
        self.mlp = layers(*widths).append(Logit(widths[-1]))

    def make_constants(self, device: torch.device) -> None:
        self.scales = torch.tensor(self._scales, device=device)

    def logits(self, rows: Tensor, numbers: Tensor) -> Tensor:
        deep: Tensor = self.mlp(
            torch.cat([(rows * self.scales).flatten(1), signed_log(numbers)], 1)
        )
        return deep + self._gain * rows[:, :, len(_CVM_SCALES) - 1].float().sum(1)

    def _table(self, feature: Feature, dim: int, config: TrainConfig) -> heterps.TableConfig:
        rule = heterps.rules.Ctr(lr=config.lr)
        return heterps.TableConfig(feature.name, dim, pooling="cvm", rule=rule, **config.lifecycle)

    def _look_up(self, features: heterps.SparseBatch, labels: Tensor | None) -> Tensor:
        rows: Tensor = self.embeddings(features, click=labels).values()
        return rows
