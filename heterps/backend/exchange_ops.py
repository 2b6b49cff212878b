"""Moving keys and rows between ranks. See csrc/common/exchange_ops.h and barrier.h.

A *window* is memory that a rank's peers can read and write. `windows` is a tensor that holds the
address of each peer's, or 0 for a peer that is not linked to this rank.
"""

import dataclasses
import enum
from contextlib import AbstractContextManager
from typing import NamedTuple

from torch import Tensor

from heterps.backend.launcher import BLOCK, Backend
from heterps.backend.operands import (
    ANY_FORMAT,
    Arguments,
    KeyList,
    RowFormat,
    Segments,
    Source,
    ceil_div,
)
from heterps.backend.structs import constant, layout

PACKET_BYTES = layout("Packet").size
PACKET_FLOATS = PACKET_BYTES // 4
MOST_PARTS = constant("kMostParts") - 1
MOST_PEERS = BLOCK  # A barrier has a thread for each.
_TILE, _FAR_STRIDE = constant("kPartitionTile"), constant("kFarStride")


class Codec(enum.IntEnum):
    EXACT, BFLOAT16, INT16 = map(constant, ("kExact", "kBFloat16", "kInt16"))

    def row_bytes(self, dim: int) -> int:
        return (4 * dim, 2 * dim, 4 + (dim + 1) // 2 * 4)[self]


class Phase(enum.IntEnum):
    IDLE, INNER_EXCHANGE, INNER_BARRIER = map(
        constant, ("kIdle", "kInnerExchange", "kInnerBarrier")
    )
    ALL_TO_ALL, NODE_BARRIER = constant("kAllToAll"), constant("kNodeBarrier")


_RANGE_NAMES = {phase: f"heterps {phase.name.lower()}" for phase in Phase}


class Parts(NamedTuple):
    """Items that lie in a buffer for each peer."""

    starts: Tensor
    bases: Tensor
    offset: int = 0
    firsts: Tensor | None = None
    bytes_moved: Tensor | None = None

    def fields(self) -> Arguments:
        return dict(zip(self._fields, self, strict=True), count=self.bases.numel())


class Wire(NamedTuple):
    """At most `bound` rows in parts, all but the part `own` written by `codec`."""

    parts: Parts
    bound: int
    codec: Codec = Codec.EXACT
    own: int = 0

    def fields(self) -> Arguments:
        return {"parts": self.parts.fields(), "compression": self.codec, "own": self.own}


class ExchangeKernels:
    """`aborted` is the word that ends a wait, `fault` a Fault, and `clock` the phases' times."""

    def __init__(self, backend: Backend, aborted: int, fault: object, clock: Tensor | None) -> None:
        self.backend, self._fault, self._clock = backend, fault, {"words": clock}
        self._alarm = {"aborted": aborted, "fault": fault}

    def _run(self, kernel: str, items: int, op: Arguments) -> None:
        self.backend.launch(kernel, ANY_FORMAT, self.backend.resident_blocks(items), op=op)

    def _run_rows(self, kernel: str, row: RowFormat, rows: int, op: Arguments) -> None:
        self.backend.launch(kernel, row, self.backend.subwarp_blocks(rows, row.dim), op=op)

    # Keys.

    def partition(
        self, keys: KeyList, part_by_owner: Tensor, parts: int, starts: int, packets: int
    ) -> Tensor:
        """Writes the parts' starts and packets at those addresses, and returns each key's slot."""
        backend, slots = self.backend, self.backend.ints(keys.bound)
        op = {"list": keys, "part_by_owner": part_by_owner, "world": part_by_owner.numel()}
        op |= {"parts": parts, "slots": slots, "starts": starts, "packets": packets}
        if not backend.is_gpu:
            self._run("partition", 1, op)
            return slots
        tiles = ceil_div(keys.bound, _TILE) or 1
        scratch = backend.arrays(backend.scratch, totals=4 * parts, offsets=4 * parts * tiles)
        blocks = backend.resident_blocks(tiles * BLOCK)
        for kernel, grid in (("count_parts", blocks), ("scan_parts", parts), ("pack_keys", blocks)):
            backend.launch(kernel, ANY_FORMAT, grid, op=op, scratch=scratch.fields)
        return slots

    def survey(self, windows: Tensor, offset: int, own: int, bound: int) -> tuple[Tensor, Tensor]:
        """The starts and firsts of the parts that the peers' windows hold for this rank."""
        count = windows.numel()
        starts, firsts = self.backend.ints(count + 1), self.backend.ints(count)
        op = {"windows": windows, "offset": offset, "count": count, "own": own, "bound": bound}
        self._run("survey", 1, op | {"fault": self._fault, "starts": starts, "firsts": firsts})
        return starts, firsts

    def receive_keys(self, parts: Parts, bound: int) -> KeyList:
        backend = self.backend
        if is_at_hand := not (backend.runtime.spare_bytes or backend.records):  # As on a CPU.
            bound = min(bound, parts.starts.tolist()[-1])
        keys, tables = backend.longs(bound), backend.ints(bound)
        op = {"from": parts.fields(), "fault": self._fault, "keys": keys, "tables": tables}
        self._run("receive_keys", bound, op | {"bound": bound})
        return KeyList(keys, tables, bound, None if is_at_hand else parts.starts[-1:])

    def add_count(self, total: Tensor, keys: KeyList) -> None:
        self._run("add_count", 1, {"list": keys, "total": total})

    # Rows.

    def send_rows(self, source: Source, wire: Wire) -> None:
        op = {"source": source, "to": wire.fields()}
        self._run_rows("send_rows", source.format, wire.bound, op)

    def send_matrix(self, rows: Tensor, wire: Wire) -> None:
        """Sends float32 rows in their order."""
        source = {"located": None, "inverse": None, "absent": None, "copies": rows}
        op = {"source": source, "to": wire.fields()}
        self._run_rows("send_rows", RowFormat(rows.shape[1]), wire.bound, op)

    def receive_rows(self, wire: Wire, dim: int) -> Tensor:
        out = self.backend.floats(wire.bound, dim)
        op = {"from": wire.fields(), "out": out}
        self._run_rows("receive_rows", RowFormat(dim), wire.bound, op)
        return out

    def aim(
        self, segments: Segments, unique: KeyList, parts: Parts, origin: Tensor, dim: int
    ) -> tuple[Segments, Tensor]:
        """Segments and a matrix through which a sum reads the parts' rows where they lie."""
        aimed = dataclasses.replace(segments, cells=self.backend.scratch(2 * segments.count))
        op = {"from": parts.fields(), "dim": dim, "origin": origin, "aimed": aimed.cells}
        op |= {"segment_starts": segments.starts, "segment_count": unique.exact}
        self._run("aim", segments.count, op | {"cells": segments.cells})
        return aimed, origin.as_strided((1, dim), (_FAR_STRIDE, 1))

    def largest(self, windows: Tensor, size: int) -> Tensor:
        """For each of the windows' first `size` words, the largest. None may be negative."""
        out = self.backend.longs(size)
        op = {"windows": windows, "count": windows.numel(), "out": out, "size": size}
        self._run("largest", size, op)
        return out

    # Waiting.

    def barrier(self, peers: Arguments, call: int, operation: int, seconds: float) -> None:
        """`peers` is the fields of a Meeting up to `rounds`."""
        wait = {"patience": int(1e9 * seconds), "operation": operation, "call": call}
        self._run("barrier", 1, {"meeting": peers | self._alarm | wait, "clock": self._clock})

    def seal(self, seals: Tensor, rank: int, opening: bool) -> None:
        """Writes this rank's error word at those addresses, or takes on a fault from there."""
        op = {"seals": seals, "count": seals.numel(), "opening": opening, "own_rank": rank}
        self._run("seal", 1, op | {"fault": self._fault})

    def profiled(self, phase: Phase) -> AbstractContextManager[object]:
        return self.backend.runtime.profiled(_RANGE_NAMES[phase])

    def tick(self, ended: Phase) -> None:
        self._run("tick", 1, {"clock": self._clock, "phase": ended, **self._alarm})
