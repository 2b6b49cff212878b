"""Reads an object as a file, in large ranges that are fetched ahead on threads."""

import io
import os
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

RANGE_BYTES = 4 << 20
# The ranges of a wide table are smaller, so that one for each column fits in this.
_BYTES_OF_ALL, _LEAST_RANGE_BYTES = 64 << 20, 256 << 10
_THREADS = 4


class RangeReader(io.RawIOBase):
    """A seekable stream over `fetch(offset, count)`, for one thread at a time.

    It keeps ranges for as many places as there are `columns` that are read side by side.
    """

    def __init__(self, fetch: Callable[[int, int], bytearray], size: int, columns: int) -> None:
        self._fetch, self._size, self._offset = fetch, size, 0
        self._step = min(RANGE_BYTES, max(_BYTES_OF_ALL // columns, _LEAST_RANGE_BYTES))
        self._ahead = max(_THREADS // columns, 1)
        self._most_kept = columns * (1 + self._ahead) + _THREADS
        self._kept: OrderedDict[int, Future[bytearray]] = OrderedDict()
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="heterps-fetching")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        target, done = memoryview(buffer).cast("B"), 0
        while done < len(target) and self._offset < self._size:
            skipped = self._offset % self._step
            piece = memoryview(self._range(self._offset - skipped))[skipped:][: len(target) - done]
            target[done : done + len(piece)] = piece
            done, self._offset = done + len(piece), self._offset + len(piece)
        return done

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._kept.clear()
        super().close()

    def _range(self, start: int) -> bytearray:
        """It fetches ahead only after the range before, so that a header costs one request."""
        count = 1 + self._ahead * (start - self._step in self._kept)
        for offset in range(start, self._size, self._step)[:count]:
            if offset not in self._kept:
                size = min(self._step, self._size - offset)
                self._kept[offset] = self._pool.submit(self._fetch, offset, size)
            self._kept.move_to_end(offset)
        while len(self._kept) > self._most_kept:
            self._kept.popitem(last=False)
        return self._kept[start].result()
