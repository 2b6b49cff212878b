"""The checksum of a long log's rows past the prescan, gathered when they are first parsed."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial

from ..reading.errors import DataError
from ..threads import in_order
from .log import Log
from .parts import Part

_THREADS = 2


class RunningChecksum:
    """This rank's part of a sum over the rows of `log` from `first` on.

    Attributes:
        total: The log's rows.
        stop: The rows before this one have been summed.
        sums: The sum at each `stop` so far. All ranks pass the same ones, at their own pace.
        has_failed: Whether a row that was still to be summed could not be read.
    """

    def __init__(self, log: Log, first: int) -> None:
        self._read, self._first, self.total = log.parts, first, log.total
        self.stop, self.sums, self.has_failed = first, {first: 0}, False

    def read_through(self, start: int = 0) -> Generator[Part]:
        """As the log's `parts`. It reads any rows before `start` that are not yet summed too."""
        return self._read(start) if self.stop == self.total else self._summing(start)

    def catch_up(self, stop: int) -> None:
        """Sums the rows before `stop` now."""
        with closing(self.read_through(self.stop)) as parts:
            while self.stop < min(stop, self.total) and next(parts, None):
                pass

    def skip(self, stop: int, checksum: int) -> None:
        """Goes on from a sum that is already known."""
        self.stop, self.sums = stop, {stop: checksum}

    def recompute(self, stop: int, on_block: Callable[[], None]) -> int:
        """Reads the rows before `stop` and returns their sum, without changing this object."""
        checksum, done = 0, self._first
        with closing(self._with_sums(done, done, stop)) as parts:
            while done < stop:
                part, part_sum = next(parts)
                checksum, done = (checksum + part_sum) % 2**64, part.stop
                on_block()
        return checksum

    def _summing(self, start: int) -> Generator[Part]:
        try:
            with closing(self._with_sums(min(start, self.stop), self.stop, self.total)) as parts:
                for part, part_sum in parts:
                    if part.stop > self.stop:
                        self.sums[part.stop] = (self.sums[self.stop] + part_sum) % 2**64
                        self.stop = part.stop
                    if part.stop > start:
                        yield part
        except DataError:
            self.has_failed = self.stop < self.total
            raise

    def _with_sums(self, start: int, low: int, high: int) -> Generator[tuple[Part, int]]:
        work = partial(_with_sum, low, high)
        return in_order(work, self._read(start), threads=_THREADS, ahead=_THREADS)


def _with_sum(low: int, high: int, part: Part) -> tuple[Part, int]:
    """Returns the part, and the sum of its rows from `low` to `high`."""
    samples, numbers, stop = part
    if stop <= low:
        return part, 0
    before, through = (samples.checksum(numbers[numbers < end]) for end in (low, high))
    return part, through - before
