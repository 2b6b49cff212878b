"""AUC, log loss and calibration in bounded memory. They come from logits, which never saturate."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Up to this many distinct logits, the AUC is exact. Past it, the nearest ones count as ties.
MOST_LEVELS = 1 << 18
_CALIBRATION_GROUPS = 10


@dataclass(frozen=True)
class Scores:
    """How well a model predicts a log.

    Attributes:
        auc: The chance that a positive outranks a negative, a tie counting as half. It is None
            where all labels are the same.
        logloss: The mean negative log-likelihood, in nats.
        calibration: For each tenth of the samples, from the least likely to click: the mean
            predicted probability, and the share that did click.
    """

    auc: float | None
    logloss: float
    calibration: tuple[tuple[float, float], ...] = ()

    def beats(self, other: "Scores") -> bool:
        """Compares scores on one log: by AUC, and by log loss where that does not decide."""
        return (self.auc or 0.0, -self.logloss) > (other.auc or 0.0, -other.logloss)


class ScoreHistogram:
    """Counts samples by level: a logit's place among all float32, without its last few bits."""

    def __init__(self) -> None:
        self._levels = np.empty(0, np.int32)
        self._sums = np.empty((3, 0))  # Of each level's samples, labels and probabilities.
        self._dropped_bits, self._loss = 0, 0.0
        self._waiting: list[NDArray[np.float32]] = []
        self._waiting_samples = 0

    def add(self, labels: NDArray[np.float32], logits: NDArray[np.float32]) -> None:
        """Takes finite logits."""
        self._waiting.append(np.stack([labels, logits]))
        self._waiting_samples += len(labels)
        if self._waiting_samples >= MOST_LEVELS:
            self._merge()

    def scores(self) -> Scores:
        """Returns those of all samples so far. There must be some."""
        self._merge()
        samples, positives, _ = self._sums
        negatives, total = samples - positives, samples.sum()
        pairs = positives.sum() * negatives.sum()
        outranked = np.sum(positives * (np.cumsum(negatives) - negatives / 2))
        groups = ((np.cumsum(samples) - samples / 2) / total * _CALIBRATION_GROUPS).astype(np.int64)
        by_group = np.stack([np.bincount(groups, sums) for sums in self._sums], axis=1).tolist()
        return Scores(
            float(outranked / pairs) if pairs else None,
            self._loss / float(total),
            tuple(
                (expected / count, clicks / count) for count, clicks, expected in by_group if count
            ),
        )

    def _merge(self) -> None:
        if not self._waiting:
            return
        labels, logits = np.concatenate(self._waiting, axis=1)
        self._waiting, self._waiting_samples = [], 0
        exact = logits.astype(np.float64)
        self._loss += float(np.logaddexp(0.0, np.where(labels > 0, -exact, exact)).sum())

        bits = (logits + np.float32(0)).view(np.int32)  # The sum turns -0 into 0.
        ascending = bits ^ (bits >> 31 & 0x7FFFFFFF)
        levels = np.concatenate([self._levels, ascending >> self._dropped_bits])
        sums = np.hstack([self._sums, [np.ones_like(exact), labels, probabilities(exact)]])
        levels, places = np.unique(levels, return_inverse=True)
        while np.count_nonzero(np.diff(levels)) >= MOST_LEVELS:
            levels, self._dropped_bits = levels >> 1, self._dropped_bits + 1
        self._levels, merged = np.unique(levels, return_inverse=True)
        places = merged[places]
        self._sums = np.stack([np.bincount(places, weights) for weights in sums])


def probabilities(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    """Returns the logistic function of each."""
    return np.asarray(np.exp(-np.logaddexp(0.0, -logits.astype(np.float64))))
