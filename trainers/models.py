"""Click models: each maps a `heterps.SparseBatch` to one logit for each sample."""

from collections.abc import Sequence

import torch

import heterps

from .budgets import NO_BUDGETS, Budgets
from .config import TrainConfig

# Adagrad's first step on a row would otherwise have full size however slight the evidence, and ids
# seen once would be memorised within an epoch. The loss is summed over the batch, so this is in
# units of squared error of one sample, whatever the batch size.
_INITIAL_ACCUMULATOR = 3.0
_HIDDEN_WIDTH = 64


class ClickModel(torch.nn.Module):
    """A model with one table for each feature, named after it.

    Attributes:
        embeddings: The tables; a list of ids is pooled by its mean.
        communicator: The ranks over which the tables are spread.
        budgets: What this rank's part of them may take.
    """

    def __init__(
        self,
        features: Sequence[str],
        row_dim: int,
        config: TrainConfig,
        communicator: heterps.Communicator,
        budgets: Budgets,
    ) -> None:
        super().__init__()
        rule = heterps.rules.Adagrad(lr=config.lr, initial_accumulator=_INITIAL_ACCUMULATOR)
        tables = [
            heterps.TableConfig(name, row_dim, pooling="mean", rule=rule, **config.lifecycle)
            for name in features
        ]
        self.features = tuple(features)
        self.communicator, self.budgets = communicator, budgets
        self.embeddings = heterps.EmbeddingBagCollection(
            tables,
            device=communicator.device,
            seed=config.seed,
            storage=budgets.storage(),
            group=communicator,
        )

    @property
    def device(self) -> torch.device:
        """The device that holds the tables."""
        return self.embeddings.device

    def count_keys(self) -> int:
        """Returns the number of rows in all tables, over all ranks. They call it together."""
        return sum(self.embeddings.comm.size(name) for name in self.features)


class DeepFM(ClickModel):
    """A linear model, a factorization machine and an MLP on shared embeddings (Guo et al., 2017).

    A row holds a key's linear weight and then its embedding, so one lookup serves all three.
    """

    def __init__(
        self,
        features: Sequence[str],
        config: TrainConfig,
        communicator: heterps.Communicator,
        budgets: Budgets,
    ) -> None:
        super().__init__(features, 1 + config.dim, config, communicator, budgets)
        # Initialised on the CPU, so that a seed gives the same weights on every device.
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(len(features) * config.dim, _HIDDEN_WIDTH),
            torch.nn.ReLU(),
            torch.nn.Linear(_HIDDEN_WIDTH, 1),
        ).to(self.device)

    def forward(self, batch: heterps.SparseBatch) -> torch.Tensor:
        """Returns the logits, `[samples]`."""
        rows: torch.Tensor = self.embeddings(batch).values().unflatten(1, (len(self.features), -1))
        weights, vectors = rows[:, :, 0], rows[:, :, 1:]
        pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        deep: torch.Tensor = self.mlp(vectors.flatten(1))
        return weights.sum(1) + pairs + deep.squeeze(1)


MODELS = {"deepfm": DeepFM}


def build_model(
    features: Sequence[str],
    config: TrainConfig,
    communicator: heterps.Communicator,
    budgets: Budgets = NO_BUDGETS,
) -> ClickModel:
    """Returns a new model whose weights depend on `config.seed` alone. All ranks call it."""
    if config.model not in MODELS:
        raise ValueError(f"model is {config.model!r}; choose from: {', '.join(MODELS)}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return MODELS[config.model](features, config, communicator, budgets)
