"""Checks of the indices, and some other integers, that a program gives to ATen.

On a GPU, an index out of range is an assertion in a kernel, after which the process can never use
that GPU again. On a CPU, one division ends the process. A request must not be able to cause either.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def _extremes(index: Tensor) -> list[int]:
    return torch.stack(index.aminmax()).tolist() if index.numel() else []


class IndexChecks:
    """Each public method is named for a family of operators, and takes their arguments."""

    def __init__(self, stored: Iterable[Tensor], most_bytes: int) -> None:
        """The `stored` tensors outlive it and do not change, so they are read only once."""
        self._most_bytes = most_bytes
        self._known = {
            id(tensor): _extremes(tensor)
            for tensor in stored
            if tensor.dtype in (torch.int32, torch.int64)
        }

    def _require(self, index: Tensor, size: int, wraps: bool = False) -> None:
        for extreme in self._known.get(id(index)) or _extremes(index):
            if not -size * wraps <= extreme < size:
                raise IndexError(f"the index {extreme} is out of range for a size of {size}")

    def gather(self, source: Tensor, axis: int, index: Tensor, /, *_: Any, **__: Any) -> None:
        self._require(index, source.shape[axis] if source.dim() else 1)

    index_add = index_copy = index_select = scatter = scatter_add = scatter_reduce = gather

    def index_fill(self, source: Tensor, axis: int, index: Tensor, /, *_: Any, **__: Any) -> None:
        self._require(index, source.shape[axis] if source.dim() else 1, wraps=True)

    def index(
        self, source: Tensor, indices: Sequence[Tensor | None], /, *_: Any, **__: Any
    ) -> None:
        axis = 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                self._require(index, source.shape[axis], wraps=True)
            axis += index.dim() if index is not None and is_mask else 1

    index_put = index

    def embedding(self, weight: Tensor, index: Tensor, /, *_: Any, **__: Any) -> None:
        self._require(index, len(weight))

    def embedding_bag(
        self, weight: Tensor, index: Tensor, offsets: Tensor, /, *_: Any, **__: Any
    ) -> None:
        self._require(index, len(weight))
        self._require(offsets, len(index) + 1)
        if offsets[:1].any() or (offsets.diff() < 0).any():
            raise IndexError("a bag's offsets must start at 0, and must not fall")

    def one_hot(self, index: Tensor, classes: int = 0, /) -> None:
        self._require(index, classes)

    def repeat_interleave(
        self, repeats: Tensor, /, *each: Any, output_size: int | None = None
    ) -> None:
        if each:  # A number says how often, and the first argument is what is repeated.
            return
        self._require(repeats, self._most_bytes)
        if 8 * (total := int(repeats.sum())) > self._most_bytes:
            raise TooLargeError(8 * total)
        if output_size not in (None, total):
            raise IndexError(f"some counts add up to {total:,}, and not to {output_size:,}")

    def div(self, dividend: Any, divisor: Any, /, *, rounding_mode: str | None = None) -> None:
        if rounding_mode == "trunc":
            self.fmod(dividend, divisor)

    def fmod(self, dividend: Any, divisor: Any, /) -> None:
        dtype = torch.result_type(dividend, divisor)
        if dtype in (torch.int32, torch.int64):
            overflows = (dividend == torch.iinfo(dtype).min) & (divisor == -1)
            if torch.as_tensor(overflows).any():
                raise OverflowError("the least integer cannot be divided by -1")

    def assert_async(self, holds: Tensor, message: str = "an assertion has failed", /) -> None:
        if not holds:
            raise ValueError(message)


class TooLargeError(Exception):
    """A program would make a tensor of `args[0]` bytes, which is past its limit."""
