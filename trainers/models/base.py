"""What all click models share: a table for each feature, and a few kinds of layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import heterps

from ..budgets import NO_BUDGETS, Budgets
from ..config import TrainConfig
from ..reading.schema import Feature, Kind, Schema

# Adagrad's first step on a row would otherwise have full size however slight the evidence, and ids
# seen once would be memorised within an epoch. The loss is summed over the batch, so this is in
# units of squared error of one sample, whatever the batch size.
_INITIAL_ACCUMULATOR = 3.0
# The logarithm of a large count is near 10, and layers expect inputs near 1.
_NUMBER_SCALE = 0.25
# A sample's linear weights together learn this many times as fast as one embedding.
_LINEAR_GAIN = 80


@dataclass(frozen=True)
class Plan:
    """What a model is built from. Without a communicator it gets its layers, and no tables."""

    schema: Schema
    config: TrainConfig
    communicator: heterps.Communicator | None = None
    budgets: Budgets = NO_BUDGETS
    storage: heterps.Storage | None = None

    @property
    def linear_gain(self) -> float:
        """The factor for each id's linear weight. With few features, each has more to explain."""
        features = self.schema.features
        return _LINEAR_GAIN / sum(
            feature.width if feature.kind is Kind.WEIGHTED else 1 for feature in features
        )

    def hidden(self, *default: int) -> Sequence[int]:
        """Returns the widths of the hidden layers."""
        given = self.config.hidden
        return default if given is None else [*map(int, given.split(","))]


class ClickModel(torch.nn.Module):
    """A model with one table for each feature, named after it. A subclass gives `logits`.

    Attributes:
        schema: What it reads.
        tables: Their configs. A list of ids is pooled by its mean, and weighted ids by their sum.
        embeddings: The tables.
        communicator: The ranks over which the tables are spread.
        budgets: What this rank's part of them may take.
    """

    takes_mean = False
    """Whether its tables' rule wants the batch's mean loss, and not the sum."""

    def __init__(self, plan: Plan, row_dim: int | None = None) -> None:
        super().__init__()
        self.schema, self.budgets, config = plan.schema, plan.budgets, plan.config
        self.tables = [
            self._table(feature, row_dim or config.dim, config) for feature in plan.schema.features
        ]
        if plan.communicator is not None:
            self.communicator = plan.communicator
            self.embeddings = heterps.EmbeddingBagCollection(
                self.tables,
                device=plan.communicator.device,
                seed=config.seed,
                storage=plan.storage,
                group=plan.communicator,
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no job."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "communicator"}

    def make_constants(self, device: torch.device) -> None:
        """Ends the building. They are not buffers, since DDP would broadcast those in each step."""

    @property
    def device(self) -> torch.device:
        """The device that holds the tables."""
        return self.embeddings.device

    def count_keys(self) -> int:
        """Returns the number of rows in all tables, over all ranks. They call it together."""
        return sum(self.embeddings.comm.size(name) for name in self.schema.names)

    def forward(
        self, features: heterps.SparseBatch, numbers: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """Returns float32 logits, `[samples]`. Only rows that count clicks are told the labels."""
        return self.dense_forward(self._look_up(features, labels), numbers)

    def dense_forward(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        """Returns the same from the tables' output, `[samples, features * row]`."""
        return self.logits(pooled.unflatten(1, (len(self.tables), -1)), numbers).float()

    def logits(self, rows: Tensor, numbers: Tensor) -> Tensor:
        """From `[samples, features, row]`, and `[samples, numbers]` with NaN for missing ones."""
        raise NotImplementedError

    def _table(self, feature: Feature, dim: int, config: TrainConfig) -> heterps.TableConfig:
        rule = heterps.rules.Adagrad(lr=config.lr, initial_accumulator=_INITIAL_ACCUMULATOR)
        pooling = "sum" if feature.kind is Kind.WEIGHTED else "mean"
        return heterps.TableConfig(
            feature.name, dim, pooling=pooling, rule=rule, **config.lifecycle
        )

    def _look_up(self, features: heterps.SparseBatch, labels: Tensor | None) -> Tensor:
        rows: Tensor = self.embeddings(features).values()
        return rows


def signed_log(numbers: Tensor) -> Tensor:
    """Returns signed logarithms, and 0 for a missing number. Its bucket tells that from a 0."""
    numbers = numbers.nan_to_num()
    logs = _NUMBER_SCALE * numbers.abs().log1p()
    # ONNX lacks copysign, which saves a step one kernel.
    return logs * numbers.sign() if torch.compiler.is_exporting() else logs.copysign(numbers)


def layers(*widths: int) -> torch.nn.Sequential:
    """Returns linear layers from the first width to the last, each followed by a ReLU."""
    pairs = ((torch.nn.Linear(*pair), torch.nn.ReLU()) for pair in pairwise(widths))
    return torch.nn.Sequential(*(layer for pair in pairs for layer in pair))


class Logit(torch.nn.Linear):
    """The last layer. It stays in float32, since bfloat16 has too few levels for a logit."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(input.device.type):  # An exported graph gets no region.
            return super().forward(input).squeeze(1)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float()).squeeze(1)
