"""Labelled samples held in memory as keys, and the batches cut from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Bags:
    """Bags of keys laid end to end: `lengths` adds up to `len(keys)`."""

    keys: NDArray[np.int64]
    lengths: NDArray[np.int32]


class ClickLog:
    """Samples, each with a label and one bag for each feature.

    A sample's keys lie together, so that a shuffled batch reads one stretch of memory a sample.

    Attributes:
        features: The features' names.
        labels: `[samples]`, 0 or 1.
    """

    def __init__(self, features: Sequence[str], labels: NDArray[np.float32], bags: Bags) -> None:
        """`bags` is sample-major, with lengths of shape `[samples, features]`."""
        self.features = tuple(features)
        self.labels = labels
        self._bags = bags
        self._starts = _starts(bags.lengths.sum(axis=1))

    @classmethod
    def from_columns(cls, labels: NDArray[np.float32], columns: dict[str, Bags]) -> Self:
        """Builds a log from each feature's bags, one for each label."""
        keys = np.concatenate([bags.keys for bags in columns.values()])
        lengths = np.stack([bags.lengths for bags in columns.values()])
        starts = _starts(lengths.ravel()).reshape(lengths.shape)
        return cls(list(columns), labels, _gather(keys, starts.T, lengths.T))

    @classmethod
    def concatenate(cls, logs: Sequence[Self]) -> Self:
        """Joins logs that have the same features."""
        keys = np.concatenate([log._bags.keys for log in logs])
        lengths = np.concatenate([log._bags.lengths for log in logs])
        labels = np.concatenate([log.labels for log in logs])
        return cls(logs[0].features, labels, Bags(keys, lengths))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def positives(self) -> int:
        """The number of samples whose label is 1."""
        return int(np.count_nonzero(self.labels))

    def select(self, samples: NDArray[np.int64]) -> Self:
        """Returns a log of these samples, in this order."""
        bags = _gather(self._bags.keys, *self._locate(samples))
        return type(self)(self.features, self.labels[samples], bags)

    def batch(self, samples: NDArray[np.int64]) -> Bags:
        """Returns these samples' bags feature-major, with lengths shaped `[features, samples]`."""
        starts, lengths = self._locate(samples)
        return _gather(self._bags.keys, starts.T, lengths.T)

    def _locate(self, samples: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        lengths = self._bags.lengths[samples]
        return self._starts[samples, None] + _starts(lengths), lengths


def _starts(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """The exclusive prefix sum along the last axis."""
    return np.cumsum(lengths, axis=-1, dtype=np.int64) - lengths


def _gather(keys: NDArray[np.int64], starts: NDArray[np.int64], lengths: NDArray[np.int32]) -> Bags:
    """Copies the bags `keys[start : start + length]` end to end, in row-major order."""
    lengths = np.ascontiguousarray(lengths)
    flat = lengths.ravel()
    shifts = np.repeat(starts.ravel() - _starts(flat), flat)
    return Bags(keys[shifts + np.arange(len(shifts))], lengths)
