"""Puts a rank's part of a batch on its device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import heterps

from .share import Share


@dataclass(frozen=True)
class Batch:
    """This rank's part of a batch. It may be empty.

    Attributes:
        total: The number of samples on all ranks.
    """

    features: heterps.SparseBatch
    labels: torch.Tensor
    total: int


def cut(order: NDArray[np.int64], batch_size: int) -> Iterator[NDArray[np.int64]]:
    """Yields the samples of each batch. The last may have fewer."""
    for start in range(0, len(order), batch_size):
        yield order[start : start + batch_size]


def load_batch(log: Share, samples: NDArray[np.int64], device: torch.device) -> Batch:
    """Returns those of these samples that this rank holds."""
    held = log.find(samples)
    bags = log.own.batch(held)
    keys, lengths = _upload(bags.keys, device), _upload(bags.lengths.ravel(), device)
    features = heterps.SparseBatch(log.own.features, keys, lengths)
    return Batch(features, _upload(log.own.labels[held], device), len(samples))


def _upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    # From pinned memory, the copy does not make the host wait for the steps before it.
    return tensor.pin_memory().to(device, non_blocking=True)
