"""Which rank holds which sample. Nothing here talks to another rank."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .clicklog import ClickLog


@dataclass(frozen=True)
class Place:
    """A rank among `world_size`. It holds row n, counted from 0, if n % world_size == rank."""

    rank: int = 0
    world_size: int = 1

    def rows(self, start: int, stop: int) -> NDArray[np.int64]:
        """Returns the numbers of this rank's rows, from `start` up to `stop`."""
        first = start + (self.rank - start) % self.world_size
        return np.arange(first, stop, self.world_size, dtype=np.int64)


ALONE = Place()


class Share:
    """One rank's part of a log. Samples are numbered in the whole log, alike on all ranks.

    Attributes:
        own: The samples that this rank holds, in the whole log's order.
        total: The number of samples on all ranks.
    """

    def __init__(self, own: ClickLog, numbers: NDArray[np.int64], total: int) -> None:
        """`numbers` ascends, and gives each of `own`'s samples its number in the whole log."""
        self.own, self.total = own, total
        self._positions = np.full(total, -1, np.int64)
        self._positions[numbers] = np.arange(len(own))

    @classmethod
    def of(cls, log: ClickLog, place: Place = ALONE) -> Self:
        """Returns a rank's part of a whole log."""
        numbers = place.rows(0, len(log))
        return cls(log.select(numbers), numbers, len(log))

    @property
    def numbers(self) -> NDArray[np.int64]:
        """The number of each of `own`'s samples."""
        return np.flatnonzero(self._positions >= 0)

    def find(self, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the positions in `own` of those of these samples that this rank holds."""
        positions = self._positions[samples]
        return positions[positions >= 0]

    def select(self, samples: NDArray[np.int64]) -> Self:
        """Returns this rank's part of a log of these samples, in this order."""
        held = np.flatnonzero(self._positions[samples] >= 0)
        return type(self)(self.own.select(self.find(samples)), held, len(samples))
