"""Aligned memory for the disk's transfers."""

import contextlib
import mmap
from collections.abc import Iterator

import torch
from torch import Tensor


class Buffers:
    """They are used again, since a first write to a page costs more than its transfer."""

    def __init__(self) -> None:
        self._idle: list[Tensor] = []

    @contextlib.contextmanager
    def lent(self, count: int, size: int) -> Iterator[Tensor]:
        """[count, size] bytes, on any thread."""
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < count * size:
            pages = mmap.mmap(-1, count * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with torch.inference_mode(False):
                memory = torch.frombuffer(pages, dtype=torch.uint8)
        try:
            yield memory[: count * size].view(count, size)
        finally:
            self._idle.append(memory)
