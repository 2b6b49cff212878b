"""Host memory that holds a background save's files until they are written. Saves reuse it."""

import contextlib
import mmap
import resource

import numpy as np

from heterps.backend.host import can_map
from heterps.backend.runtime import Runtime
from heterps.table.background import Workers

# A part fits in one, with its header and its marks. It is a whole number of huge pages.
BLOCK_BYTES = 2**25 + 2**21

# Pinning fresh pages takes six times as long as pinning written ones, so threads write them first.
_THREADS = 8

_MADV_WIPEONFORK = 18


class _Block:
    def __init__(self, number: int) -> None:
        """Raises OSError or MemoryError, unless it leaves the save's threads and training room too.

        So the blocks take at most a third of the address space that is left.
        """
        if not can_map((16 + 2 * number) * BLOCK_BYTES):
            raise MemoryError
        self.pages = mmap.mmap(-1, BLOCK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):  # A fork would copy the pages.
            with contextlib.suppress(OSError):
                self.pages.madvise(advice)
        self.is_pinned = False

    def touch(self) -> None:
        np.frombuffer(self.pages, np.uint8)[:: mmap.PAGESIZE] = 0


class Staging:
    """One save at a time takes room in it, front to back, and the next starts at the front."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._pinning: Runtime | None = None
        self._most = self._number = self._used = 0

    @property
    def pinned_bytes(self) -> int:
        """The system counts the other blocks as free, between saves."""
        return BLOCK_BYTES * sum(block.is_pinned for block in self._blocks)

    def begin(self, limit: int, expected: int, pinning: Runtime | None) -> None:
        """From now on `take` gives at most `limit` bytes, of which `expected` are foreseen.

        A GPU copies to pinned memory at over three times the speed, and without the host's help.
        """
        self._most, self._pinning = limit // BLOCK_BYTES, pinning
        self._number = self._used = 0
        del self._blocks[self._most :]
        self._grow(expected // BLOCK_BYTES)

    @property
    def room(self) -> int:
        return max((self._most - self._number) * BLOCK_BYTES - self._used, 0)

    def take(self, size: int, alignment: int = mmap.PAGESIZE) -> memoryview | None:
        """None if there is no room."""
        number, start = self._number, self._used + -self._used % alignment
        if start + size > BLOCK_BYTES:
            number, start = number + 1, 0
        if size > BLOCK_BYTES or not self._grow(number + 1):
            return None
        self._number, self._used = number, start + size
        return memoryview(self._blocks[number].pages)[start : self._used]

    def _grow(self, count: int) -> bool:
        """Returns whether there are that many blocks."""
        new: list[_Block] = []
        try:
            while len(self._blocks) + len(new) < min(count, self._most):
                new.append(_Block(len(self._blocks) + len(new)))
        except (OSError, MemoryError):
            self._most = len(self._blocks) + len(new)
        if new and self._pinning is not None:
            with Workers(_THREADS * (len(new) > 1), "heterps-staging") as threads:
                for block, touched in [(block, threads.submit(block.touch)) for block in new]:
                    touched.result()
                    block.is_pinned = self._pinning.pin(block, memoryview(block.pages))
        self._blocks += new
        return len(self._blocks) >= count

    def rest(self) -> None:
        """All has been written. The system may take back unpinned pages, if it needs them.

        It never takes back addresses, so where those are limited, the blocks go.
        """
        limits = (resource.getrlimit(kind) for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        if any(soft != resource.RLIM_INFINITY for soft, _ in limits):
            self._blocks = [block for block in self._blocks if block.is_pinned]
        for block in self._blocks:
            if not block.is_pinned:
                with contextlib.suppress(OSError):
                    block.pages.madvise(mmap.MADV_FREE)

    def close(self) -> None:
        """A save that is under way keeps the pages that it uses."""
        self._blocks = []
