"""Turns SIGTERM, SIGHUP or Ctrl-C on any rank into an error that all ranks raise between steps."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch

import heterps

from .lockstep import reading_together

# Synchronizing the ranks costs a network round trip, which would slow a short step.
_SYNC_SECONDS = 0.1
# A launcher may pass on a signal that its ranks have had too. A repeat within this time is ignored.
_DUPLICATE_SECONDS = 0.2
# Takes the progress bar off a terminal, and shows the cursor that the bar hides.
_CLEAR_BAR = "\r\x1b[2K\x1b[?25h"


class StoppedError(heterps.Error):
    """Some rank got a signal. All ranks raise it together.

    Attributes:
        signal: The signal's number.
    """

    def __init__(self, number: int, outcome: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}. {outcome}".rstrip())
        self.signal = number


class SignalHandler:
    """Catches the signals, within a `with` block. All ranks call its methods together.

    Attributes:
        seconds: A clock that reads the same on all ranks. It moves when they synchronize.
    """

    def __init__(self, communicator: heterps.Communicator) -> None:
        self._communicator = communicator
        self._handlers: dict[int, Any] = {}
        self._signal, self._signalled_at, self._at_once = 0, 0.0, False
        self._made_at, self.seconds = time.monotonic(), 0.0
        self._polls, self._stride, self._any_signal = 0, 1, 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
                numbers.append(signal.SIGHUP)
            for number in numbers:
                self._handlers[number] = signal.signal(number, self._handle) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def synchronize(self) -> None:
        """Sets the clock, and learns of other ranks' signals. It waits for hosts, not devices."""
        state = [self._signal, time.monotonic() - self._made_at]
        if self._communicator.world_size > 1:
            own = torch.tensor(state, dtype=torch.float64)
            state = self._communicator.all_reduce(own, "max").tolist()
        number, self.seconds = state
        self._polls, self._any_signal = 0, int(number)

    def check(self) -> None:
        """Raises `StoppedError` if any rank has had a signal."""
        self.synchronize()
        if self._any_signal:
            raise StoppedError(self._any_signal)

    def poll(self) -> bool:
        """A `check` for every step. Several ranks skip some short steps', and then return False."""
        self._polls += 1
        if self._polls < self._stride and not self._any_signal:
            return False
        before = self.seconds
        self.check()
        if self._communicator.world_size > 1:
            pace = max(self.seconds - before, 1e-6) / self._stride
            self._stride = max(1, min(int(_SYNC_SECONDS / pace), 2 * self._stride))
        return True

    @contextmanager
    def reading(self) -> Iterator[Callable[..., None]]:
        """As `reading_together`, with a `check` after each block. The checksum may be left out."""
        with reading_together(self._communicator) as compare_block:

            def on_block(checksum: int = 0) -> None:
                compare_block(checksum)
                self.check()

            yield on_block

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """In this block a lone rank raises wherever it is, as in a wait for a silent pipe."""
        self._at_once = self._communicator.world_size == 1
        try:
            self.check()
            yield
        finally:
            self._at_once = False

    def _handle(self, number: int, frame: object) -> None:
        if not self._signal:
            self._signal, self._signalled_at = number, time.monotonic()
            if self._at_once:
                raise StoppedError(number)
            if number == signal.SIGINT and self._communicator.rank == 0:
                _write_stderr("Stopping. Ctrl-C again leaves at once, without saving.")
        elif number == signal.SIGINT and time.monotonic() > self._signalled_at + _DUPLICATE_SECONDS:
            _write_stderr("heterps: stopped by a second Ctrl-C. Earlier saves are intact.")
            os._exit(128 + number)  # An exception would first wait for writes and for peers.


def _write_stderr(text: str) -> None:
    """The signal may have come in the middle of a write to sys.stderr, or have ended its reader."""
    with suppress(OSError):
        os.write(2, f"{_CLEAR_BAR if os.isatty(2) else ''}{text}\n".encode())
