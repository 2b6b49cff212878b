"""Samples as the model takes them: a label, numbers, and a bag of keys for each feature."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from . import _reader


class FeatureMajor(NamedTuple):
    """Samples without labels, in which each feature's keys lie together, as they do in a batch.

    Attributes:
        keys: For each feature, its bags end to end.
        weights: Likewise, if the schema has any.
        lengths: `[features, samples]`.
        numbers: `[samples, numbers]`.
    """

    keys: list[NDArray[np.int64]]
    weights: list[NDArray[np.float32]]
    lengths: NDArray[np.int32]
    numbers: NDArray[np.float32]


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

    def by_feature(self) -> FeatureMajor:
        """Returns the same samples."""
        keys, lengths = np.empty_like(self.keys), np.empty(self.lengths.shape[::-1], np.int32)
        weights = None if self.weights is None else np.empty_like(self.weights)
        out = np.empty_like(self.labels), np.empty_like(self.numbers), weights, lengths, keys
        _reader.ChunkedSamples((self,)).gather(np.arange(len(self)), lambda _: out)
        spans = [*starmap(slice, pairwise([0, *lengths.sum(1).cumsum().tolist()]))]
        parted = [] if weights is None else [weights[span] for span in spans]
        return FeatureMajor([keys[span] for span in spans], parted, lengths, self.numbers)

    def checksum(self, numbers: NDArray[np.int64]) -> int:
        """Returns a part of a log's sum, for the first samples, given their `numbers` in it."""
        return _reader.checksum(self, numbers)
