"""The operations that move rows between tiers, and the constants of csrc/common/tiers.h."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from heterps.backend.base import Backend
from heterps.backend.operands import ANY_FORMAT, RowFormat, Rows, Words, address

FIRST_BERTH, UNBORN, VACANT = 2**30, -1, -1
CHUNK_BYTES = 16
PINNED, CLOCK_SHIFT, CLOCKS = 8, 4, 2**26
TIERS_WORDS = 17
_TURN_WORDS, _BUCKETS = 4, 2048


class Count(enum.IntEnum):
    FRAMES, BERTHS, ON_DISK, HAND, FRAME_HITS, BERTH_HITS, FETCHED, WRITTEN_BACK = range(8)


class Use(enum.IntEnum):
    LOOKUP, AGAIN, AHEAD, PASS, SOON = range(5)


class Reach(enum.IntEnum):
    FRAMES_ONLY, BERTHS_TOO, UNBORN_TOO = range(3)


class Guard(NamedTuple):
    """The frames that stay: those of the `kept` latest clocks, and the pinned if `pins`."""

    clock: int
    kept: int
    pins: bool


def _lines(matrix: Tensor) -> Words:
    first, line = matrix.data_ptr(), 4 * matrix.shape[1]
    return tuple(first + k * line for k in range(len(matrix)))


class Ferry:
    """`store` and `tiers` are the addresses of those structures."""

    def __init__(self, backend: Backend, row: RowFormat, store: int, tiers: int) -> None:
        self._backend, self._store, self._tiers = backend, store, tiers
        self._turn, self._buckets = backend.ints(_TURN_WORDS), backend.ints(_BUCKETS).zero_()
        # A failure to compile must not come halfway through a move.
        for kernel in ("swap", "init_rows"):
            backend.load(kernel, row if kernel == "init_rows" else ANY_FORMAT)

    def seat(
        self, rows: Tensor, to: Rows, use: Use, reach: Reach, guard: Guard
    ) -> Callable[[], None]:
        """Writes the distinct rows' frames to `to`. There must be enough that may be taken.

        Returns what moves the rows there, which must come before any other work on the store.
        """
        backend, keys, turn = self._backend, to.keys, self._turn.data_ptr()
        moves = backend.ints(5 * keys.bound).view(5, -1)
        source = (self._store, rows.data_ptr(), address(keys.exact), keys.bound)
        rules = (use, reach, guard.clock, guard.kept, PINNED * guard.pins)
        words = (*source, to.numbers.data_ptr(), *rules, turn, *_lines(moves))
        backend._seat(words, keys.bound, self._buckets)

        def move() -> None:
            backend._swap((self._tiers, *_lines(moves), turn, keys.bound))
            if reach is Reach.UNBORN_TOO:
                words = (*to.words(), moves.data_ptr(), turn + 4)
                backend._run("init_rows", to.format, keys.bound, words)

        return move

    def write_back(self, moves: Tensor) -> None:
        """[4, count]: the frames, VACANT for each, their rows, and the berths to copy them to."""
        self._backend._swap((self._tiers, 0, *_lines(moves), 0, moves.shape[1]))

    def bear(self, rows: Rows) -> None:
        self._backend._run("init_rows", rows.format, rows.keys.bound, (*rows.words(), 0, 0))

    def pass_marks(self, frames: int) -> None:
        self._backend._run("pass_marks", ANY_FORMAT, frames, (self._store, frames))
