"""The dense allreduce and the norm after it. See csrc/common/allreduce_ops.h and norm.h."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.launcher import Backend
from heterps.backend.operands import ELEMENTS, Arguments, RowFormat, ceil_div
from heterps.backend.structs import constant, layout

MOST_RANKS, MOST_HIDDEN = constant("kMostRanks"), constant("kMaxHidden")
PACK_BYTES, SEAL_BYTES = layout("Pack").size, layout("NodeSeal").size
_RUN = constant("kRun")

# Two packs for each of a block's threads. A meeting's fence slows as more blocks issue one.
_LEAST_SPAN = 512
# This many blocks keep over a megabyte of loads in flight, which covers a link's latency. More
# would only take room from the kernels that run beside an allreduce.
_MOST_BLOCKS = 96


class Steps(enum.IntEnum):
    ONE_SHOT, TWO_SHOT, SCATTER, GATHER = map(
        constant, ["kOneShot", "kTwoShot", "kScatter", "kGather"]
    )


def most_channels(backend: Backend, sharers: int) -> int:
    """How many blocks of an allreduce may run at once, if that many ranks share the device."""
    multiprocessors = backend.runtime.multiprocessors
    resident = constant("kAllreduceBlocksFitting") * multiprocessors // sharers
    return min(_MOST_BLOCKS, multiprocessors, resident) or 1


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
    """A message in spans, one for each channel, and the slots that each owner has for a span."""

    channels: int
    span: int
    share: int

    @staticmethod
    def of(message: Message, most_channels: int, owners: int) -> "Cut":
        packs, unit = message.packs, message.row_packs if message.hidden else _RUN
        span = min(ceil_div(max(ceil_div(packs, most_channels), _LEAST_SPAN), unit) * unit, packs)
        channels = ceil_div(packs, span) if packs else 1
        return Cut(channels, span, ceil_div(span, _RUN * owners) * _RUN)

    @staticmethod
    def most_slots(packs: int, most_channels: int, owners: int) -> int:
        """A bound on `slots`, for any message of at most that many packs."""
        rounding = _LEAST_SPAN + 4 * MOST_HIDDEN // PACK_BYTES
        beyond_end = rounding + min(packs // most_channels, most_channels * rounding)
        return (packs + beyond_end) // owners + most_channels * _RUN

    @property
    def slots(self) -> int:
        return self.channels * self.share


class Norm(NamedTuple):
    residual: Tensor
    weight: Tensor
    out: Tensor
    eps: float


class Membership(NamedTuple):
    """A rank's part in all of its allreduces. `sums` has an address for each owner."""

    meeting: Arguments
    """The fields of a Meeting up to `patience`."""
    turns: Tensor
    own_share: int
    sums: Sequence[int]
    seals: int
    nodes: int
    node: int

    def fields(self, operation: int, call: int) -> Arguments:
        """Those of an AllreduceOp up to `node`."""
        owners, fields = len(self.sums), self._asdict()
        deal = {
            "owners": owners,
            "inverse": ceil_div(2**32, owners),
            "own": fields.pop("own_share"),
        }
        meeting = self.meeting | {"operation": operation, "call": call}
        return fields | {"meeting": meeting, "channels": len(self.turns), "deal": deal}


class Launch:
    """One kernel of an allreduce, ready but for the caller's tensors."""

    def __init__(
        self,
        backend: Backend,
        membership: Arguments,
        terms: Sequence[int],
        area: int,
        steps: Steps,
        message: Message,
        cut: Cut,
    ) -> None:
        """`area` is 0 if `terms` are the addresses of the ranks' inputs."""
        self._backend, self._blocks = backend, cut.channels
        self._kernel, self._row = message.kernel, message.format(len(terms))
        self._op = membership | {"terms": terms, "area": area, "steps": steps}
        self._op |= {"packs": message.packs, "divisor": message.divisor, "count": message.elements}
        self._op |= {"span": cut.span, "share": cut.share, "slots": cut.slots}

    def __call__(self, tensor: Tensor, norm: Norm | None) -> None:
        op = self._op | {"data": tensor}
        op = op if norm is None else {"sum": op, "norm": norm}
        self._backend.launch(self._kernel, self._row, self._blocks, op=op)


def add_norm(backend: Backend, x: Tensor, norm: Norm) -> None:
    """With no other rank. `x` is float32, or of the residual's dtype."""
    message = Message(x.numel(), norm.out.dtype, x.shape[-1])
    rows = x.numel() // message.hidden
    op = {"x": x, "wide": x.dtype != message.dtype, "rows": rows, "norm": norm}
    blocks = min(rows, ceil_div(message.packs, 4 * _RUN))  # Short rows share a block.
    backend.launch("add_norm", message.format(1), blocks or 1, op=op)
