"""The server's ranks. Rank 0 broadcasts each command, and the others carry it out too."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from heterps.checkpoint.files import DiskError, disk_errors
from heterps.comm.job.communicator import Communicator, first_problem, job_of
from heterps.errors import CheckpointError
from heterps.paths import with_credentials
from heterps.serving.fair_lock import FairLock

# A command is its length and its JSON. One that is longer than this takes a second message.
_FIRST_BYTES = 256

_RESUME = "resume"

# The longest that a load leaves to requests each time that it has held the lock.
_MOST_YIELDED_SECONDS = 0.05


class RankGroup:
    def __init__(
        self, communicator: Communicator, execute: Callable[[str, list[Any]], None]
    ) -> None:
        self.communicator, self._execute = communicator, execute
        self.is_leader, self.is_alone = communicator.rank == 0, communicator.world_size == 1
        self._job = job_of(communicator)
        self._job.rendezvous.threads.is_ordered = True
        self.lock = FairLock()
        """On rank 0, only its holder uses the tables or broadcasts a command."""
        self.has_requests = False
        """Set when a request is served."""
        self._resumed = time.monotonic()
        self._command_thread = ThreadPoolExecutor(1, "heterps-commands", self.use_device)
        """On another rank, it carries out the commands while the main thread reads."""

    @property
    def failure(self) -> str | None:
        """Why the ranks can no longer work together."""
        return self._job.watchdog.failure

    def use_device(self) -> None:
        """A new thread starts on GPU 0."""
        if self.communicator.device.type == "cuda":
            torch.cuda.set_device(self.communicator.device)

    def _broadcast_bytes(self, data: bytes, size: int) -> bytes:
        buffer = bytearray(data.ljust(size))
        self.communicator.broadcast(torch.frombuffer(buffer, dtype=torch.uint8))
        return bytes(buffer)

    def _broadcast_text(self, text: bytes) -> bytes:
        message = len(text).to_bytes(8, "little") + text
        first = self._broadcast_bytes(message[:_FIRST_BYTES], _FIRST_BYTES)
        rest = 8 + int.from_bytes(first[:8], "little") - _FIRST_BYTES
        second = self._broadcast_bytes(message[_FIRST_BYTES:], rest) if rest > 0 else b""
        return first[8:] + second

    def broadcast_command(self, name: str, arguments: Sequence[object] = ()) -> None:
        if self.is_leader and not self.is_alone:
            self._broadcast_text(json.dumps([name, arguments], default=with_credentials).encode())

    def run_commands(self, is_done: threading.Event | None = None) -> None:
        """Carries out rank 0's commands until it releases this rank, and all ranks are done."""
        while True:
            name, arguments = json.loads(self._broadcast_text(b""))
            if name != _RESUME:
                self._execute(name, arguments)
            elif is_done is None or all(self.gather(is_done.is_set())):
                return

    def release_followers(self) -> None:
        self.broadcast_command(_RESUME)

    @contextlib.contextmanager
    def yielding_lock(self) -> Iterator[None]:
        """Serves requests until all ranks have ended a block of a load, however slow their storage.

        Requests get as much time as the load took.
        """
        if not self.is_leader:
            commands = self._command_thread.submit(self.run_commands, is_done := threading.Event())
            try:
                yield
            finally:
                is_done.set()
                commands.result()
            return
        released_at, self.has_requests = time.monotonic(), False
        owed = min(released_at - self._resumed, _MOST_YIELDED_SECONDS)
        self.lock.release()
        try:
            yield
            time.sleep(0.001)
            if self.has_requests:
                time.sleep(max(released_at + owed - time.monotonic(), 0))
        finally:
            self.lock.acquire()
            self._wait_for_followers()
            self._resumed = time.monotonic()

    def _wait_for_followers(self) -> None:
        pause = 0.001
        self.release_followers()
        while not all(self.gather(True)):
            self.lock.release()
            time.sleep(pause)
            self.lock.acquire()
            pause = min(2 * pause, _MOST_YIELDED_SECONDS)
            self.release_followers()

    def gather(self, value: Any) -> list[Any]:
        return [value] if self.is_alone else self._job.gather(value)

    @contextlib.contextmanager
    def raising_on_all(self) -> Iterator[None]:
        """For a block that reads a checkpoint by itself. It raises on all ranks or on none."""
        try:
            with disk_errors("reading a checkpoint"):
                yield
        except Exception as error:
            self.gather([str(error) or repr(error), isinstance(error, OSError)])
            raise
        reports = self.gather([None, False])
        if problem := first_problem([text for text, _ in reports]):
            may_pass = any(is_of_disk for _, is_of_disk in reports)
            raise DiskError(None, problem) if may_pass else CheckpointError(problem)
