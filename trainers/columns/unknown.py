"""Asks a model's tables which ids they have rows for. On several ranks, all make the same calls."""

import numpy as np
import torch
from numpy.typing import NDArray

from ..feeding.batches import Batch
from ..models.base import ClickModel

# Each question to a table costs about as much as a batch, so it covers several.
_BATCHES = 16


def has_rows(model: ClickModel, column: str, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Tells it for each key."""
    found: NDArray[np.bool_] = (
        model.embeddings.comm.find(column, torch.from_numpy(keys))[1].cpu().numpy()
    )
    return found


class UnknownIds:
    """Counts the ids of each column that have no row, and so read as zeros."""

    def __init__(self, model: ClickModel) -> None:
        self._model = model
        self._waiting: list[tuple[torch.Tensor, ...]] = []
        self._counts = torch.zeros(len(model.schema.features), 2, dtype=torch.int64)

    def add(self, batch: Batch) -> None:
        """Takes this rank's part of a batch."""
        lengths = batch.features.lengths().view(len(self._counts), len(batch.labels))
        self._waiting.append(batch.features.values().split(lengths.sum(1).tolist()))
        if len(self._waiting) == _BATCHES:
            self._count()

    def shares(self) -> dict[str, float | None]:
        """Returns each column's share of unknown ids, over all ranks; None if it had no id."""
        self._count()
        counts = self._model.communicator.all_reduce(self._counts.clone()).tolist()
        return {
            feature.column: unknown / total if total else None
            for feature, (unknown, total) in zip(self._model.schema.features, counts, strict=True)
            if feature.has_ids
        }

    def _count(self) -> None:
        for place, pieces in enumerate(zip(*self._waiting, strict=True)):
            if (feature := self._model.schema.features[place]).has_ids:
                keys, repeats = torch.cat(pieces).unique(return_counts=True)
                _, found = self._model.embeddings.comm.find(feature.name, keys)
                self._counts[place] += torch.stack([repeats[~found].sum(), repeats.sum()]).cpu()
        self._waiting.clear()
