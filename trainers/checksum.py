"""A checksum of a log's samples, by which a resumed run knows that it has the same ones.

It is a sum over labels and keys, each hashed with its place. So it does not depend on the number of
ranks, nor on the files' names, compression and order of columns.
"""

import numpy as np
import torch
from numpy.typing import NDArray

import heterps

from .batches import cut
from .share import Share

# Few enough that the work stays in the cache, and needs no memory to speak of.
_CHUNK_SAMPLES = 4096


def checksum(log: Share, communicator: heterps.Communicator) -> int:
    """Returns a number of 64 bits. All ranks call it."""
    numbers, features = log.numbers, len(log.own.features)
    total = int(_mix(~(2 * numbers + log.own.labels.astype(np.int64))).sum())
    for held in cut(np.arange(len(numbers)), _CHUNK_SAMPLES):
        bags = log.own.batch(held)
        places = _mix(numbers[held] * features + np.arange(features)[:, None]).ravel()
        total += int(_mix(bags.keys ^ np.repeat(places, bags.lengths.ravel())).sum())
    parts = communicator.all_gather(torch.tensor([total % 2**64 - 2**63])).flatten().tolist()
    return int(sum(part + 2**63 for part in parts) % 2**64)


def _mix(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    bits = values.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ bits >> np.uint64(31)).view(np.int64)
