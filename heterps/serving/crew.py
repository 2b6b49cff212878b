"""The server's ranks. Rank 0 says what all do next, and its threads take turns at that."""

import contextlib
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from heterps.checkpoint.files import disk_errors
from heterps.comm.job.communicator import Communicator, first_problem, job_of
from heterps.errors import CheckpointError

# An order is its length and its JSON. One that is longer than this takes a second message.
_FIRST_BYTES = 256

_RESUME = "resume"

# The longest that a load leaves to requests after one of its own turns.
_MOST_GIVEN_SECONDS = 0.05


class Turn:
    """A lock that goes to those who wait in their order, which threading.Lock does not promise."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._waiting: deque[threading.Lock] = deque()
        self._held = False

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    def take_if_free(self) -> bool:
        with self._guard:
            free, self._held = not self._held, True
        return free

    def take(self) -> None:
        with self._guard:
            if not self._held:
                self._held = True
                return
            self._waiting.append(own := threading.Lock())
            own.acquire()
        own.acquire()

    def give(self) -> None:
        with self._guard:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._held = False

    __enter__ = take

    def __exit__(self, *_: object) -> None:
        self.give()


class Crew:
    def __init__(self, communicator: Communicator, obey: Callable[[str, list[Any]], None]) -> None:
        self.communicator, self._obey = communicator, obey
        self.leads, self.is_alone = communicator.rank == 0, communicator.world_size == 1
        job_of(communicator).rendezvous.threads.is_ordered = True
        self.turn = Turn()
        """On rank 0, only its holder uses the tables or gives an order."""
        self.has_demand = False
        """Set when a request is served."""
        self._resumed = time.monotonic()

    @property
    def failure(self) -> str | None:
        """Why the ranks can no longer work together."""
        return job_of(self.communicator).watchdog.failure

    def staying(self) -> contextlib.AbstractContextManager[None]:
        """For rank 0, until it dismisses the others: to lose one of its node is a failure."""
        board, watch = job_of(self.communicator).mailbox, job_of(self.communicator).watchdog
        return watch.watching_exits(board.exited) if board else contextlib.nullcontext()

    def use_device(self) -> None:
        """A new thread starts on GPU 0."""
        if self.communicator.device.type == "cuda":
            torch.cuda.set_device(self.communicator.device)

    def _spread(self, data: bytes, size: int) -> bytes:
        buffer = bytearray(data.ljust(size))
        self.communicator.broadcast(torch.frombuffer(buffer, dtype=torch.uint8))
        return bytes(buffer)

    def _order(self, text: bytes) -> bytes:
        message = len(text).to_bytes(8, "little") + text
        first = self._spread(message[:_FIRST_BYTES], _FIRST_BYTES)
        rest = 8 + int.from_bytes(first[:8], "little") - _FIRST_BYTES
        return first[8:] + (self._spread(message[_FIRST_BYTES:], rest) if rest > 0 else b"")

    def order(self, name: str, arguments: Sequence[object] = ()) -> None:
        if self.leads and not self.is_alone:
            self._order(json.dumps([name, arguments]).encode())

    def follow(self) -> None:
        """Carries out rank 0's orders until it lets this rank go on."""
        while True:
            name, arguments = json.loads(self._order(b""))
            if name == _RESUME:
                return
            self._obey(name, arguments)

    def dismiss(self) -> None:
        self.order(_RESUME)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Gives up the turn for a block of a load. Requests get as much time as the load took."""
        if not self.leads:
            self.follow()
            yield
            return
        given_at, self.has_demand = time.monotonic(), False
        owed = min(given_at - self._resumed, _MOST_GIVEN_SECONDS)
        self.turn.give()
        try:
            yield
            time.sleep(0.001)
            if self.has_demand:
                time.sleep(max(given_at + owed - time.monotonic(), 0))
        finally:
            self.turn.take()
            self._resumed = time.monotonic()
            self.dismiss()

    def gather(self, news: Any) -> list[Any]:
        return [news] if self.is_alone else job_of(self.communicator).gather(news)

    @contextlib.contextmanager
    def agreeing(self) -> Iterator[None]:
        """A block about a checkpoint, which needs no peer. It raises on all ranks or on none."""
        try:
            with disk_errors("reading a checkpoint"):
                yield
        except Exception as error:
            self.gather(str(error) or repr(error))
            raise
        if problem := first_problem(self.gather(None)):
            raise CheckpointError(problem)
