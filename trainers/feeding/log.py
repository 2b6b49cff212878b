"""A log that has been counted, and can be read again and again."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..reading.errors import DataError
from ..reading.samples import Samples
from .parts import Parsed, Part, Place, Source

Read = Callable[[int], Generator[Part]]

_STRETCH = 2**16
# With this many expected, a tenth of them does not come about by chance.
_FEWEST_EXPECTED = 50


@dataclass
class Log:
    """One rank's view of a log. A small one is kept in memory, and a large one read each time.

    Attributes:
        parts: Yields those that hold the rows from the given one on.
        total: Its rows, on all ranks.
        positives: Those of this rank's whose label is 1.
        checksum: This rank's part of a sum that does not depend on the files' form.
        negatives: The ways in which this rank's labels say no, of 0 and -1.
        columns: Those that this rank's rows have.
        stretches: This rank's positives and rows in each stretch of the log.
    """

    parts: Read
    total: int = 0
    positives: int = 0
    checksum: int = 0
    negatives: dict[int, DataError] = field(default_factory=dict)
    columns: set[str] = field(default_factory=set)
    stretches: dict[int, NDArray[np.float64]] = field(default_factory=dict)

    @property
    def looks_sorted(self) -> bool:
        """Whether some stretch of this rank's rows has almost none of one label."""
        positives, rows = np.reshape([*self.stretches.values()], (-1, 2)).T
        found = np.stack([positives, rows - positives])
        expected = found.sum(axis=1, keepdims=True) / max(rows.sum(), 1) * rows
        return bool(np.any((expected >= _FEWEST_EXPECTED) & (10 * found < expected)))

    @classmethod
    def of(cls, samples: Samples, place: Place) -> Self:
        """Returns a rank's view of a whole log that is in memory."""
        numbers, total = np.arange(len(samples))[place.among(0)].copy(), len(samples)
        own = Samples.select([samples], numbers)
        parts = partial(from_memory, [Part(own, numbers, total)])
        return cls(parts, total, int(np.count_nonzero(own.labels)), own.checksum(numbers))


def prescan(
    source: Source,
    most_kept: int,
    checked: int | None = None,
    on_block: Callable[[int], None] = lambda checksum: None,
) -> Log:
    """Reads a log before it is trained on. One of up to `most_kept` rows stays in memory.

    Past `checked` rows the checksum covers only the labels. Of rows that are not kept, only those
    are read, since the rest can take as long as an epoch. `on_block` is called after each block,
    with a checksum of its rows, this rank's or not.
    """
    log = _read(source, most_kept, checked, on_block)
    if checked is None or log.total <= checked:
        return log
    labels = _read(replace(source, has_features=False), 0, None, on_block)
    return replace(labels, parts=log.parts, checksum=(log.checksum + labels.checksum) % 2**64)


def _read(
    source: Source, most_kept: int, limit: int | None, on_block: Callable[[int], None]
) -> Log:
    """Its checksum is of the rows up to `limit`. It stops there, or once it can keep no more."""

    def add_sums(parsed: Parsed) -> tuple[Parsed, int, int]:
        samples, numbers, _ = parsed.part
        of_samples = samples.checksum(numbers if limit is None else numbers[numbers < limit])
        return parsed, of_samples, parsed.block.checksum() if source.place.world_size > 1 else 0

    log = Log(source.parts)
    kept: list[Part] = []
    with closing(source.read(add_sums)) as blocks:
        for (_, part, negatives, columns), of_samples, of_block in blocks:
            log.total, log.checksum = part.stop, (log.checksum + of_samples) % 2**64
            positives, stretch = int(np.count_nonzero(part.samples.labels)), part.stop // _STRETCH
            log.positives += positives
            log.stretches.setdefault(stretch, np.zeros(2))[:] += positives, len(part.numbers)
            log.columns |= columns
            for value, error in negatives.items():
                if -1 - value in log.negatives:
                    raise error
                log.negatives.setdefault(value, error)
            kept.append(part)
            if log.total > most_kept:
                kept.clear()
            on_block(of_block)
            if limit is not None and log.total > max(limit, most_kept):
                break
    if not log.total:
        raise source.series.no_rows()
    return replace(log, parts=partial(from_memory, kept)) if kept else log


def from_memory(parts: list[Part], start: int = 0) -> Generator[Part]:
    """A `Read` of parts that are at hand."""
    return (part for part in parts if part.stop > start)
