"""Before ranks move any data, their hosts check that all are there, and in the same call.

Ranks that share a board swap entries on it. The first rank of each board, its leader, swaps those
with the other leaders over gloo, and posts the whole table on the board.
"""

import contextlib
import datetime
import functools
import hashlib
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from heterps.backend.lock import Interruptible
from heterps.comm.job.board import Board
from heterps.comm.job.groups import Groups
from heterps.comm.job.thread_order import Caller, ThreadOrder, in_turn
from heterps.comm.job.watch import Watch, name_ranks
from heterps.errors import PeerError

Values = tuple[int, ...]
Entry = tuple[Any, ...]

# A status, a digest of the call, the caller's values, the Caller, and a text for errors.
_VALUES = 6
_ENTRY = struct.Struct(f"=h8s{_VALUES}qI?I133s")
ENTRY_BYTES = _ENTRY.size
_PRESENT, _REFUSING, _ABSENT, _UNKNOWN = range(4)
_NO_CALLER = Caller(0, False)

# Apart from the tag of a Communicator's own sends.
_TAG = 1


@functools.lru_cache(maxsize=1024)
def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()


def _entry(
    status: int, text: str, digest: bytes = b"", values: Values = (), caller: Caller = _NO_CALLER
) -> bytes:
    padded = (*values, *(0,) * (_VALUES - len(values)))
    return _ENTRY.pack(status, digest, *padded, *caller, text.encode(errors="replace"))


def _absence(reason: str) -> bytes:
    return _entry(_ABSENT if reason else _UNKNOWN, reason)


class RollCall:
    def __init__(
        self, cells: Sequence[Sequence[int]], board: Board | None, groups: Groups, watch: Watch
    ) -> None:
        """`cells` lists the ranks of each board. A rank with no board is in a cell of its own."""
        self._cells, self._board, self._groups, self._watch = cells, board, groups, watch
        self._cell = next(cell for cell in cells if watch.rank in cell)
        self._ranks = [rank for cell in cells for rank in cell]
        # Each step waits a little longer than the one before, to hear who was missing there.
        self._grace = min(1.0, watch.seconds / 8)
        self.threads = ThreadOrder(watch.seconds)
        self.number = 0
        self.seconds = 0.0

    def call(
        self, operation: str, details: str = "", values: Values = (), topic: str = ""
    ) -> list[Values]:
        """Each rank's values, if all made the same call. `details` must agree too.

        Calls of different threads are taken for the same only if their `topic` agrees as well.
        """
        entry = functools.partial(_entry, _PRESENT, operation, _digest(details + operation), values)
        entries = in_turn(self.threads.guard, self._meet, operation, entry, topic)
        own = entries[self._watch.rank]
        for rank, (status, *_, text) in enumerate(entries):
            if status == _REFUSING:
                raise PeerError(f"rank {rank} could not take part in {operation}: {_text(text)}")
        for rank, (_, digest, *_, text) in enumerate(entries):
            if digest != own[1]:
                theirs = _text(text) if text != own[-1] else "it on another module, or differently"
                raise PeerError(
                    f"the ranks are out of step: rank {self._watch.rank} called {operation}, and "
                    f"rank {rank} called {theirs}. All must make the same calls in the same order; "
                    "for uneven numbers of batches, use heterps.join"
                )
        return [entry[2 : 2 + len(values)] for entry in entries]

    def refuse(self, operation: str, error: BaseException) -> bool:
        """Answers a roll call in place of `call`, so that the others raise and do not wait.

        Returns False if the job has already ended for this rank.
        """
        if self._watch.failure is not None or self._watch.closed:
            return False
        entry = functools.partial(_entry, _REFUSING, f"{type(error).__name__}: {error}", b"", ())
        with contextlib.suppress(PeerError):
            in_turn(self.threads.guard, self._meet, operation, entry, "")
        return True

    def _meet(self, operation: str, entry: Callable[[Caller], bytes], topic: str) -> list[Entry]:
        """Every rank's entry, once all are in the same thread's call."""
        own = self.threads.caller(topic)
        while True:
            entries = self._gather(operation, entry(own), own.can_yield)
            if all(its[-4] == own.thread for its in entries) or not self.threads.resolve(
                operation, own, [Caller(*its[-4:-1]) for its in entries], [it[1] for it in entries]
            ):
                self.threads.end_conflict()
                return entries

    def _gather(self, operation: str, entry: bytes, is_first: bool) -> list[Entry]:
        watch, started = self._watch, time.monotonic()
        watch.check()
        self.number += 1
        try:
            # A peer may take minutes to begin a call, and until then nothing has changed.
            with Interruptible() if is_first else contextlib.nullcontext():
                table = self._table(entry, started + watch.seconds)
        except BaseException:
            watch.fail(f"rank {watch.rank} was interrupted during {operation}")
            raise
        self.seconds += time.monotonic() - started
        by_rank = dict(zip(self._ranks, _ENTRY.iter_unpack(table), strict=True))
        entries = [by_rank[rank] for rank in range(len(by_rank))]
        if absent := [rank for rank, (status, *_) in enumerate(entries) if status == _ABSENT]:
            reason = entries[absent[0]][-1]
            alike = [rank for rank in absent if entries[rank][-1] == reason]
            raise watch.fail(f"{name_ranks(alike)} {_text(reason)}, during {operation}")
        return entries

    def _table(self, entry: bytes, deadline: float) -> bytes:
        """Every rank's entry, in the order of the cells."""
        notes = [entry] if self._board is None else self._board.try_swap(entry, self._watch.seconds)
        own = b"".join(_absence(note) if isinstance(note, str) else note for note in notes)
        if len(self._cells) == 1:
            return own
        leading, whole = self._watch.rank == self._cell[0], all(isinstance(n, bytes) for n in notes)
        table = self._between_leaders(own, deadline + self._grace) if leading else b""
        if self._board is None or not whole:
            return table or self._only(own)
        # The leader may have come late, and has its own whole timeout.
        posted = self._board.try_swap(table, self._watch.seconds + 2 * self._grace)[0]
        return (
            posted
            if isinstance(posted, bytes)
            else self._only(_absence(posted or "has failed") + own[ENTRY_BYTES:])
        )

    def _only(self, own: bytes) -> bytes:
        return b"".join(
            own if cell is self._cell else _absence("") * len(cell) for cell in self._cells
        )

    def _between_leaders(self, own: bytes, deadline: float) -> bytes:
        gloo, sent = self._groups.gloo, torch.frombuffer(bytearray(own), dtype=torch.uint8)
        parts = {cell[0]: bytearray(ENTRY_BYTES * len(cell)) for cell in self._cells}
        works: dict[int, list[Any]] = {}
        reasons: dict[int, str] = {}
        for leader in (leader for leader in parts if leader != self._watch.rank):
            into = torch.frombuffer(parts[leader], dtype=torch.uint8)
            try:
                works[leader] = [gloo.recv([into], leader, _TAG), gloo.send([sent], leader, _TAG)]
            except RuntimeError:
                reasons[leader] = "has exited, or cannot be reached"
        for leader, its in works.items():
            try:
                for work in its:
                    work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
            except RuntimeError:
                late = time.monotonic() > deadline - 0.01
                first = (
                    f"did not come {self._watch.overdue()}"
                    if late
                    else "has exited, or cannot be reached"
                )
                # One timeout closes all of gloo's connections, so later failures prove nothing.
                reasons[leader] = "" if late and reasons else first
        parts[self._watch.rank][:] = own
        for leader, reason in reasons.items():
            parts[leader] = bytearray(_absence(reason).ljust(len(parts[leader]), b"\0"))
        return b"".join(parts.values())


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")
