"""Shared host memory through which a node's ranks swap short notes."""

import struct
import time
from array import array
from collections.abc import Sequence
from pathlib import Path

from heterps.backend.cpu import meet
from heterps.backend.runtime import Shared
from heterps.comm.job.watch import Watch

# A slot starts with its rank's round and two flags, in a cache line of their own.
_HEAD_BYTES, _GIVEN_UP, _CLOSED = 64, 8, 9
_LENGTH = struct.Struct("=q")

# A wait is cut into slices of this many nanoseconds, to look for signals and dead peers.
_SLICE = 50_000_000


def board_bytes(ranks: int, note_bytes: int) -> int:
    return ranks * (_HEAD_BYTES + 2 * (_LENGTH.size + note_bytes))


class Board:
    """Each rank has two pages for notes. A peer can be one round ahead, and then uses the other."""

    def __init__(
        self, memory: Shared, ranks: Sequence[int], processes: Sequence[int], watch: Watch
    ) -> None:
        self.ranks, self.own = tuple(ranks), ranks.index(watch.rank)
        self._memory, self._bytes = memory, memory.view().numpy().data
        self._processes, self._watch = processes, watch
        self._slot = memory.size // len(ranks)
        self._page = (self._slot - _HEAD_BYTES) // 2
        self._round = 0
        self._arrived = array("q", [0] * len(ranks))
        head = self._bytes[self.own * self._slot :]
        watch.on_failure.insert(0, lambda: head.__setitem__(_GIVEN_UP, 1))
        watch.on_close.insert(0, lambda: head.__setitem__(_CLOSED, 1))

    def swap(self, note: bytes) -> list[bytes]:
        """Every rank's note. It is fatal if one does not come."""
        notes = self.try_swap(note, self._watch.seconds)
        if absent := [
            (rank, its) for rank, its in zip(self.ranks, notes, strict=True) if isinstance(its, str)
        ]:
            rank, reason = absent[0]
            raise self._watch.fail(f"rank {rank} {reason}, during {self._watch.operation}")
        return [its for its in notes if isinstance(its, bytes)]

    def try_swap(self, note: bytes, seconds: float) -> list[bytes | str]:
        """Each rank's note, or in its place the reason why it did not come."""
        if len(note) > self._page - _LENGTH.size:
            raise ValueError("a module has too many kinds of table; use fewer dims and rules")
        self._round += 1
        at = self._note_at(self.own)
        self._bytes[at : at + _LENGTH.size + len(note)] = _LENGTH.pack(len(note)) + note
        reasons: dict[int, str] = {}
        if not self._meet(_SLICE):
            reasons = self._wait(time.monotonic() + seconds - _SLICE / 1e9)
        return [
            self._read(peer) if arrived else reasons.get(peer, "")
            for peer, arrived in enumerate(self._arrived)
        ]

    def exited(self) -> list[int]:
        return [rank for peer, rank in enumerate(self.ranks) if self._has_exited(peer)]

    def _wait(self, deadline: float) -> dict[int, str]:
        while True:
            # A peer may arrive and then leave, so it is looked for once more after it has gone.
            gone = {peer: why for peer in range(len(self.ranks)) if (why := self._why_gone(peer))}
            late = time.monotonic() > deadline
            if self._meet(0 if late else _SLICE):
                return {}
            missing = [peer for peer, arrived in enumerate(self._arrived) if not arrived]
            if late:
                return dict.fromkeys(missing, f"did not come {self._watch.overdue()}") | gone
            if gone.keys() & missing:
                return gone
            self._watch.check()

    def _why_gone(self, peer: int) -> str | None:
        if self._bytes[peer * self._slot + _GIVEN_UP]:
            return "has given up after an error"
        if self._bytes[peer * self._slot + _CLOSED]:
            return "has exited or called close()"
        return "has exited" if self._has_exited(peer) else None

    def _has_exited(self, peer: int) -> bool:
        return not Path(f"/proc/{self._processes[peer]}/exe").exists()

    def _meet(self, nanoseconds: int) -> bool:
        rounds = (self._memory.address, self._slot // 8, len(self.ranks))
        meet((*rounds, self.own, self._round, nanoseconds, self._arrived.buffer_info()[0]))
        return all(self._arrived)

    def _note_at(self, peer: int) -> int:
        return peer * self._slot + _HEAD_BYTES + self._round % 2 * self._page

    def _read(self, peer: int) -> bytes:
        at = self._note_at(peer) + _LENGTH.size
        (length,) = _LENGTH.unpack_from(self._bytes, at - _LENGTH.size)
        return bytes(self._bytes[at : at + length])
