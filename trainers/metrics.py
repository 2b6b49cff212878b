"""AUC and log loss, computed from logits so that saturated probabilities lose nothing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Scores:
    """How well a model predicts a log. `auc` is None where all labels are the same."""

    auc: float | None
    logloss: float

    def beats(self, other: "Scores") -> bool:
        """Compares scores on one log: by AUC, and by log loss where that does not decide."""
        return (self.auc or 0.0, -self.logloss) > (other.auc or 0.0, -other.logloss)


def auc(labels: NDArray[np.floating], logits: NDArray[np.floating]) -> float | None:
    """Returns the chance that a positive outranks a negative, a tie counting as half."""
    _, levels = np.unique(logits, return_inverse=True)
    positives = np.bincount(levels, weights=labels)
    negatives = np.bincount(levels) - positives
    pairs = positives.sum() * negatives.sum()
    if pairs == 0:
        return None
    return float(np.sum(positives * (np.cumsum(negatives) - negatives / 2)) / pairs)


def log_loss(labels: NDArray[np.floating], logits: NDArray[np.floating]) -> float:
    """Returns the mean negative log-likelihood, in nats."""
    against_label = np.where(labels > 0, -logits, logits).astype(np.float64)
    return float(np.logaddexp(0.0, against_label).mean())
