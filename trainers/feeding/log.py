"""A log whose rows have all been checked and counted, and can be read again."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..reading.errors import DataError
from ..reading.samples import Samples
from .holdout import Holdout
from .parts import Parsed, Part, Place, Source


@dataclass
class Log:
    """One rank's view of a log. A small one is kept in memory, and a large one read each time.

    Attributes:
        total: Its rows, on all ranks.
        positives: Those of this rank's whose label is 1.
        checksum: This rank's part of a sum that does not depend on the files' form.
        negatives: The ways in which this rank's labels say no, of 0 and -1.
        columns: Those that this rank's rows have.
    """

    source: Source | list[Part]
    total: int = 0
    positives: int = 0
    checksum: int = 0
    negatives: dict[int, DataError] = field(default_factory=dict)
    columns: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, samples: Samples, place: Place) -> Self:
        """Returns a rank's view of a whole log that is in memory."""
        numbers = np.arange(len(samples))[place.among(0)].copy()
        own = Samples.select([samples], numbers)
        positives = int(np.count_nonzero(own.labels))
        return cls(
            [Part(own, numbers, len(samples))], len(samples), positives, own.checksum(numbers)
        )

    def parts(self, start: int = 0) -> Generator[Part]:
        """Yields those that hold the rows from `start` on."""
        if isinstance(self.source, Source):
            return self.source.parts(start)
        return (part for part in self.source if part.stop > start)


def survey(
    source: Source,
    most_kept: int,
    holdout: Holdout | None = None,
    on_block: Callable[[int], None] = lambda checksum: None,
) -> Log:
    """Reads every row, so that a bad one is found before any training.

    `on_block` is called after each block of rows, with a checksum of all of them, this rank's or
    not. A log of up to `most_kept` rows stays in memory.
    """

    def add_sums(parsed: Parsed) -> tuple[Parsed, int, int]:
        of_block = parsed.block.checksum() if source.place.world_size > 1 else 0
        return parsed, parsed.part.samples.checksum(parsed.part.numbers), of_block

    log = Log(source)
    kept: list[Part] = []
    with closing(source.read(add_sums)) as blocks:
        for (_, part, negatives, columns), of_samples, of_block in blocks:
            log.total, log.checksum = part.stop, (log.checksum + of_samples) % 2**64
            log.positives += int(np.count_nonzero(part.samples.labels))
            log.columns |= columns
            for value, error in negatives.items():
                if -1 - value in log.negatives:
                    raise error
                log.negatives.setdefault(value, error)
            if log.total <= most_kept:
                kept.append(part)
            else:
                kept.clear()
            if holdout is not None:
                holdout.add(part)
            on_block(of_block)
    if not log.total:
        raise source.series.no_rows()
    if kept:
        log.source = kept
    return log
