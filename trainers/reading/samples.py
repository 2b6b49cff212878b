"""Samples as the model takes them: a label, numbers, and a bag of keys for each feature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from . import _reader


@dataclass(frozen=True)
class Samples:
    """A sample's keys lie together, so that a shuffled batch reads one stretch of memory for each.

    Attributes:
        labels: `[samples]`, 0 or 1.
        numbers: `[samples, numbers]`, NaN where one is missing.
        lengths: `[samples, features]`.
        starts: `[samples + 1]`: where each sample's keys start.
        keys: All bags, end to end.
        weights: One for each key, if the schema has any.
    """

    labels: NDArray[np.float32]
    numbers: NDArray[np.float32]
    lengths: NDArray[np.int32]
    starts: NDArray[np.int64]
    keys: NDArray[np.int64]
    weights: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def shaped(
        cls, arrays: Sequence[NDArray[Any]], features: int, width: int, weighted: bool
    ) -> Self:
        """Takes the flat arrays of the reader, for samples with `width` numbers each."""
        labels, numbers, lengths, starts, keys, weights = arrays
        numbers, lengths = (
            numbers.reshape(len(labels), width),
            lengths.reshape(len(labels), features),
        )
        return cls(labels, numbers, lengths, starts, keys, weights if weighted else None)

    @classmethod
    def select(cls, parts: Sequence[Self], rows: NDArray[np.int64]) -> Self:
        """Returns a copy of these samples, which are numbered through all the parts."""
        arrays, like = _reader.ChunkedSamples(tuple(parts)).select(rows), parts[0]
        shape = like.lengths.shape[1], like.numbers.shape[1]
        return cls.shaped(arrays, *shape, weighted=like.weights is not None)

    def checksum(self, numbers: NDArray[np.int64]) -> int:
        """Returns a part of a log's sum, for the first samples, given their `numbers` in it."""
        return _reader.checksum(self, numbers)
