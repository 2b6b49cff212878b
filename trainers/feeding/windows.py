"""Cuts a log into batches, a window of rows at a time.

Windows and their order depend on the rows' numbers alone. So all ranks cut the same batches, and
neither the number of ranks nor the files' form changes them.
"""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..reading import _reader
from ..threads import ahead_of
from .parts import Part


class SampleSelection(NamedTuple):
    """Samples of all ranks.

    Attributes:
        samples: Holds this rank's.
        positions: Each one's place in `samples`, or -1 if it is another rank's.
    """

    samples: _reader.ChunkedSamples
    positions: NDArray[np.int64]


@dataclass(frozen=True)
class Order:
    """How one pass over a log goes.

    Attributes:
        window_rows: The rows that are in memory together. It is rounded up to whole batches.
        shuffle: The numbers that seed each window's order. Without them the order is the log's.
        left_out: Rows that are passed over, ascending.
        start: The samples that are behind already. It is a whole number of batches, or all.
    """

    batch_size: int
    window_rows: int
    shuffle: tuple[int, ...] = ()
    left_out: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    start: int = 0

    @property
    def window_size(self) -> int:
        """The samples of each window but the last."""
        return -(-self.window_rows // self.batch_size) * self.batch_size


def cut(parts: Callable[[int], Generator[Part]], order: Order) -> Generator[SampleSelection]:
    """Yields each batch. The last may be short. The next window is read while one is used."""
    windows = ahead_of(_windows(parts, order), 1)
    with closing(windows):
        for samples, positions in windows:
            for start in range(0, len(positions), order.batch_size):
                yield SampleSelection(samples, positions[start : start + order.batch_size])
            del samples


def _windows(read: Callable[[int], Generator[Part]], order: Order) -> Generator[SampleSelection]:
    size, left_out = order.window_size, order.left_out
    samples_before = left_out - np.arange(len(left_out))

    def first_row(window: int) -> int:
        return window * size + int(samples_before.searchsorted(window * size, "right"))

    first, skipped = divmod(order.start, size)
    held: list[Part] = []
    with closing(read(first_row(first))) as parts:
        for window in count(first):
            start, stop = first_row(window), first_row(window + 1)
            held = [part for part in held if part.stop > start]
            while (not held or held[-1].stop < stop) and (part := next(parts, None)):
                held.append(part)
            if not held:
                return
            positions = _positions(held, start, min(stop, held[-1].stop), left_out)
            if order.shuffle:
                positions = positions[_shuffled(len(positions), order, window)]
            yield SampleSelection(
                _reader.ChunkedSamples(tuple(part.samples for part in held)), positions[skipped:]
            )
            skipped = 0


def _shuffled(samples: int, order: Order, window: int) -> NDArray[np.int64]:
    """Within a batch the order means nothing, and an ascending one is gathered faster."""
    places = np.random.default_rng([*order.shuffle, window]).permutation(samples)
    places[: samples - samples % order.batch_size].reshape(-1, order.batch_size).sort()
    return places


def _positions(
    parts: list[Part], start: int, stop: int, left_out: NDArray[np.int64]
) -> NDArray[np.int64]:
    numbers = np.concatenate([part.numbers for part in parts])
    low, high = numbers.searchsorted([start, stop])
    positions = np.full(stop - start, -1, np.int64)
    positions[numbers[low:high] - start] = np.arange(low, high)
    return np.delete(positions, left_out[slice(*left_out.searchsorted([start, stop]))] - start)
