"""Sets a seeded share of a log aside, in one pass and before its length is known."""

import numpy as np
from numpy.typing import NDArray

from ..reading.samples import Samples
from .parts import Part

HELD_OUT_SHARE = 0.1
# A tenth of fewer rows than this would stop the training at random.
MIN_ROWS_TO_HOLD_OUT = 1000
# These stay in memory. More would take rows from training, and hardly change an AUC.
MOST_HELD_OUT_ROWS = 100_000


class Holdout:
    """Each row draws a lot from the seed and its number, and the lowest lots are held out."""

    def __init__(self, seed: int) -> None:
        self._salt = _mix(np.array([seed], np.uint64))
        self._lowest: list[NDArray[np.int64]] = []  # Rows of all ranks that may yet be held out.
        self._own: list[Part] = []
        self._limit, self._rows, self._count = np.uint64(2**64 - 1), 0, 0

    def add(self, part: Part) -> None:
        """Takes the log's next part."""
        rows, self._rows = np.arange(self._rows, part.stop), part.stop
        self._lowest.append(low := rows[self._draw(rows) <= self._limit])
        self._count += len(low)
        self._own.append(self._low_in([part]))
        if self._count > 1.5 * MOST_HELD_OUT_ROWS:
            self._keep(MOST_HELD_OUT_ROWS)

    def finish(self) -> tuple[NDArray[np.int64], Part]:
        """Returns the rows that are held out, and this rank's part of the log that they form."""
        self._keep(min(round(HELD_OUT_SHARE * self._rows), MOST_HELD_OUT_ROWS))
        (held,), (own,) = self._lowest, self._own
        return held, Part(own.samples, held.searchsorted(own.numbers), len(held))

    def _draw(self, rows: NDArray[np.int64]) -> NDArray[np.uint64]:
        return _mix(rows.view(np.uint64) ^ self._salt)

    def _low_in(self, parts: list[Part]) -> Part:
        numbers = np.concatenate([part.numbers for part in parts])
        low = np.flatnonzero(self._draw(numbers) <= self._limit)
        return Part(Samples.select([part.samples for part in parts], low), numbers[low], self._rows)

    def _keep(self, count: int) -> None:
        rows = np.concatenate(self._lowest)
        lots = self._draw(rows)
        self._limit, self._count = np.partition(lots, count - 1)[count - 1], count
        self._lowest, self._own = [rows[lots <= self._limit]], [self._low_in(self._own)]


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function (Steele, Lea and Flood, 2014). No two values share a result."""
    bits = values + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ bits >> np.uint64(31))
