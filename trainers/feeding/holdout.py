"""Sets a seeded share of the training rows aside, and picks them up as the first epoch passes."""

from collections.abc import Callable, Generator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from ..reading.samples import Samples
from .log import Log, from_memory
from .parts import Part

HELD_OUT_SHARE = 0.1
# A tenth of fewer rows than this would stop the training at random.
MIN_ROWS_TO_HOLD_OUT = 1000
# These stay in memory. More would take rows from training, and hardly change an AUC.
MOST_HELD_OUT_ROWS = 100_000


class Holdout:
    """Some rows of `log`, as a log of their own.

    Attributes:
        rows: Their numbers in `log`, ascending.
    """

    def __init__(self, log: Log, seed: int) -> None:
        count = min(round(HELD_OUT_SHARE * log.total), MOST_HELD_OUT_ROWS)
        chosen = np.random.default_rng(seed).choice(log.total, count, replace=False, shuffle=False)
        self.rows: NDArray[np.int64] = np.sort(chosen)
        self._read, self._total = log.parts, log.total
        self._own: list[Part] = []
        self._seen = 0

    def read_through(self, start: int = 0) -> Generator[Part]:
        """As the whole log's `parts`. It reads any unseen rows before `start` too."""
        with closing(self._read(min(start, self._seen))) as parts:
            for part in parts:
                if part.stop > self._seen:
                    self._pick_from(part)
                if part.stop > start:
                    yield part

    def catch_up(self, stop: int, on_block: Callable[[], None] = lambda: None) -> None:
        """Picks up the rows before `stop`, for a run that resumes there."""
        if self._seen < stop:
            with closing(self.read_through(self._seen)) as parts:
                while self._seen < stop and next(parts, None):
                    on_block()

    def parts(self, start: int = 0) -> Generator[Part]:
        """Yields those that hold the held-out rows from `start` on."""
        self.catch_up(self._total)
        yield from from_memory(self._own, start)

    def _pick_from(self, part: Part) -> None:
        first, stop = self.rows.searchsorted([self._seen, part.stop])
        if first < stop:
            wanted = self.rows[first:stop]
            places = part.numbers.searchsorted(wanted)
            is_own = part.numbers.searchsorted(wanted, "right") > places
            samples = Samples.select([part.samples], places[is_own])
            self._own.append(Part(samples, first + np.flatnonzero(is_own), int(stop)))
        self._seen = part.stop
