"""The dense allreduce and the norm after it. csrc/common/allreduce.h explains them."""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.base import Backend
from heterps.backend.operands import ELEMENTS, RowFormat, Words, ceil_div

MOST_RANKS = 8
MOST_HIDDEN = 16384
PACK_BYTES = 16
SEAL_BYTES = 16

_RUN = 32
# Two packs for each of a block's threads. A meeting's fence slows as more blocks issue one.
_LEAST_SPAN = 512
_FLOAT = struct.Struct("=f")


class Steps(enum.IntEnum):
    ONE_SHOT = 0
    TWO_SHOT = 1
    SCATTER = 2
    GATHER = 3


class Message(NamedTuple):
    """What all ranks must agree on. `hidden` is the length of a row if a norm follows, else 0."""

    elements: int
    dtype: torch.dtype
    hidden: int = 0
    divisor: int = 1

    @property
    def row_packs(self) -> int:
        return ceil_div((self.hidden or self.elements) * self.dtype.itemsize, PACK_BYTES)

    @property
    def packs(self) -> int:
        return self.row_packs * (self.elements // self.hidden if self.hidden else 1)

    @property
    def kernel(self) -> str:
        return "all_reduce_norm" if self.hidden else "all_reduce"

    def format(self, ranks: int) -> RowFormat:
        return RowFormat(self.hidden or 1, ELEMENTS[self.dtype], ranks=ranks)


class Cut(NamedTuple):
    """A message in spans, one for each lane, and the slots that each owner has for a span."""

    lanes: int
    span: int
    share: int

    @staticmethod
    def of(message: Message, most_lanes: int, owners: int) -> "Cut":
        packs, unit = message.packs, message.row_packs if message.hidden else _RUN
        span = min(ceil_div(max(ceil_div(packs, most_lanes), _LEAST_SPAN), unit) * unit, packs)
        lanes = ceil_div(packs, span) if packs else 1
        return Cut(lanes, span, ceil_div(span, _RUN * owners) * _RUN)

    @staticmethod
    def most_slots(packs: int, most_lanes: int, owners: int) -> int:
        """A bound on `slots`, for any message of at most that many packs."""
        rounding = _LEAST_SPAN + 4 * MOST_HIDDEN // PACK_BYTES
        beyond_end = rounding + min(packs // most_lanes, most_lanes * rounding)
        return (packs + beyond_end) // owners + most_lanes * _RUN

    @property
    def slots(self) -> int:
        return self.lanes * self.share


class Seating(NamedTuple):
    """A rank's part in all of its allreduces. Each list has an address for each rank or owner."""

    meeting: Words
    """The fields of a Meeting up to `patience`."""
    turns: Tensor
    own_share: int
    sums: Sequence[int]
    seals: int
    nodes: int
    node: int

    def words(self, operation: int, call: int) -> Words:
        owners = len(self.sums)
        lanes = (self.turns.data_ptr(), len(self.turns))
        deal = (owners, ceil_div(2**32, owners), self.own_share, *_padded(self.sums))
        return *self.meeting, operation, call, *lanes, *deal, self.seals, self.nodes, self.node


def _padded(addresses: Sequence[int]) -> Words:
    return *addresses, *(0,) * (MOST_RANKS - len(addresses))


class Norm(NamedTuple):
    residual: Tensor
    weight: Tensor
    out: Tensor
    eps: float

    def words(self) -> Words:
        eps = int.from_bytes(_FLOAT.pack(self.eps), "little")
        return self.residual.data_ptr(), self.weight.data_ptr(), self.out.data_ptr(), eps


class Launch:
    """One kernel of an allreduce, ready but for the caller's tensors."""

    def __init__(
        self,
        backend: Backend,
        seat: Words,
        terms: Sequence[int],
        area: int,
        steps: Steps,
        message: Message,
        cut: Cut,
    ) -> None:
        """`area` is 0 if `terms` are the addresses of the ranks' inputs."""
        self._backend, self._lanes, self._elements = backend, cut.lanes, message.elements
        self._kernel, self._row = message.kernel, message.format(len(terms))
        sizes = (message.packs, cut.span, cut.share, cut.slots, message.divisor)
        self._words = (*seat, *_padded(terms), area, steps, *sizes)

    def __call__(self, tensor: Tensor, norm: Words) -> None:
        words = (*self._words, tensor.data_ptr(), self._elements, *norm)
        self._backend._run_crews(self._kernel, self._row, self._lanes, words)


def add_norm(backend: Backend, x: Tensor, norm: Norm) -> None:
    """With no other rank. `x` is float32, or of the residual's dtype."""
    message = Message(x.numel(), norm.out.dtype, x.shape[-1])
    rows = x.numel() // message.hidden
    words = (x.data_ptr(), x.dtype != message.dtype, rows, *norm.words())
    crews = min(rows, ceil_div(message.packs, 4 * _RUN))  # Short rows share a block.
    backend._run_crews("add_norm", message.format(1), crews or 1, words)
