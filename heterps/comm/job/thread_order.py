"""Puts the collective calls of several threads in the same order on every rank.

A rank's lock lets one thread into a collective call at a time, but the ranks' locks may choose
different threads. That shows at the call's first rendezvous, before anything has changed. The ranks
then agree on a thread to go first, and the other threads release their locks and start again.
"""

import threading
import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from heterps.backend import Guard, Lock
from heterps.errors import PeerError
from heterps.table.context import Overtaken

# The label of the thread that made the Communicator.
_CREATOR = 0

# A thread goes first for this many rendezvous, in which the other ranks can try each of theirs.
_ROUNDS = 4

# Another thread's call is refused if it has met only other calls for this long.
_CONFLICT_SECONDS = 10.0


class Caller(NamedTuple):
    """Who is in a rank's call."""

    thread: int
    """A label that is the same on all ranks."""
    can_yield: bool
    """This is the call's first rendezvous."""
    topic: int = 0
    """A digest of what tells two threads' calls apart, though one thread's may differ in it."""


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class ThreadOrder:
    """One for a Communicator. All ranks give it the same conflicts, so all choose alike."""

    def __init__(self, timeout: float) -> None:
        self.lock, self._creator = Lock(), threading.get_ident()
        self.guard = Guard((self.lock,))
        self.is_ordered = False
        """Set by a program that orders its threads itself, and whose ranks have different ones."""
        self._conflict_seconds = min(timeout, _CONFLICT_SECONDS)
        self._opened_turn, self._first, self._rounds = 0, _CREATOR, 0
        self._conflicts_since: dict[int, float] = {}

    def caller(self, topic: str) -> Caller:
        """It holds the lock. Autograd's own threads work for the thread that trains."""
        is_creator = self.is_ordered or threading.get_ident() == self._creator
        is_creator = is_creator or torch._C._current_graph_task_id() >= 0
        thread = _CREATOR if is_creator else _digest(threading.current_thread().name)
        return Caller(thread, self.lock.turns() != self._opened_turn, _digest(topic))

    def end_conflict(self) -> None:
        """The caller has met its peers, or has given up."""
        self._opened_turn = self.lock.turns()
        self._conflicts_since.pop(threading.get_ident(), None)

    def resolve(
        self, operation: str, own: Caller, callers: Sequence[Caller], calls: Sequence[bytes]
    ) -> bool:
        """Whether ranks that are in different threads are to meet again.

        `calls` are digests, which are zeros for a refusal. It raises in a thread that has to let
        another go first.
        """
        threads = sorted({caller.thread for caller in callers})
        pairs = list(zip(callers, calls, strict=True))
        if len({(caller.topic, call) for caller, call in pairs}) == 1:
            return False
        begun = {caller.thread for caller in callers if not caller.can_yield}
        made = {(caller.thread, call) for caller, call in pairs if any(call)}
        if len(begun) > 1 or len(made) > len(dict(made)):  # One thread is out of step by itself.
            return False
        first = begun.pop() if begun else self._choose(threads)
        since = self._conflicts_since.setdefault(threading.get_ident(), time.monotonic())
        overdue = time.monotonic() > since + self._conflict_seconds
        if own.can_yield and own.thread != _CREATOR and overdue:
            self.end_conflict()
            rank = next(rank for rank, caller in enumerate(callers) if caller.thread != own.thread)
            raise PeerError(
                f"the thread {threading.current_thread().name!r} called {operation}, and for "
                f"{self._conflict_seconds:g} s rank {rank} has made only other calls; make it on "
                "all ranks, at about the same time"
            )
        if own.thread != first:
            raise Overtaken(self.lock)
        return True

    def _choose(self, threads: list[int]) -> int:
        """Each in turn, since one may not come on some rank until another has gone on."""
        self._rounds += 1
        if self._first not in threads or self._rounds > _ROUNDS:
            self._first = next((label for label in threads if label > self._first), threads[0])
            self._rounds = 1
        return self._first
