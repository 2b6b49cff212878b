"""The counts in the shares of an all-to-all call. See csrc/common/share_ops.h."""

from typing import NamedTuple

from torch import Tensor

from heterps.backend.launcher import Backend
from heterps.backend.operands import ANY_FORMAT
from heterps.backend.structs import layout

COUNTS_BYTES = layout("ShareCounts").size
_NO_FAULT = {"word": None, "mirror": None}


class Shares(NamedTuple):
    """One table group's counts in each of `peers` shares, the first at the address `first`."""

    first: int
    stride: int
    peers: int
    capacity: int


def write_counts(backend: Backend, to: Shares, starts: Tensor, fault: object | None) -> Tensor:
    """Returns the starts of the keys to send. If they do not fit, it raises any `fault`."""
    sent = backend.ints(to.peers + 1)
    op = {"to": to, "starts": starts, "sent_starts": sent, "fault": fault or _NO_FAULT}
    backend.launch("write_counts", ANY_FORMAT, 1, op=op)
    return sent


def read_counts(backend: Backend, shares: Shares) -> Tensor:
    """The starts of the keys that have come."""
    starts = backend.ints(shares.peers + 1)
    backend.launch("read_counts", ANY_FORMAT, 1, op={"from": shares, "starts": starts})
    return starts
