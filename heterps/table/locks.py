"""The lock that makes calls on the same tables take turns."""

import threading
import time

from heterps.backend.lock import Guard, Lock, is_waiting
from heterps.backend.runtime import Runtime

# A replay that has not been launched this long after `prepare_replay()` is not waited for.
_REPLAY_SECONDS = 1.0
_POLL_SECONDS = 2e-4


class _DeviceOrder:
    """Puts a call's work on a GPU after that of the calls and replays before it, on any stream."""

    def __init__(self, runtime: Runtime) -> None:
        self._follow_last_stream = runtime.sequence()
        self.replay: tuple[int, float] | None = None
        """The thread that is about to replay a graph, and until when it is waited for."""

    def begin_turn(self) -> None:
        if self.replay is not None:
            thread, deadline = self.replay
            # A replay takes no lock. It is out of the way once its thread waits in another call.
            while thread != threading.get_ident() and not is_waiting(thread):
                if time.monotonic() > deadline:
                    break
                time.sleep(_POLL_SECONDS)
        self._follow_last_stream()


class TableLock:
    """One for the tables of a HashTable or a HeterComm, or for all that share a budget.

    A public call holds it from start to end, so nothing below those calls locks. Meanwhile, signal
    handlers wait too. Locks are taken in this order: a Communicator's, tables', and gradients'.
    """

    def __init__(self, runtime: Runtime, tiered: bool) -> None:
        self._device = None if runtime.is_host else _DeviceOrder(runtime)
        self.lock = Lock(self._device.begin_turn if self._device else None)
        self.exclusive = Guard((self.lock,))
        self.shares_reads = runtime.is_host and not tiered
        """With tiers, a read moves rows. On a GPU, it holds the lock only while it launches."""
        self.reading = Guard((self.lock,), shared=self.shares_reads)
        self.last_step = [0]
        """The thread that last stepped or loaded the tables. It is another object each time."""

    def note_step(self) -> None:
        self.last_step = [threading.get_ident()]

    def expect_replay(self) -> None:
        """Other threads' calls will wait until this thread has launched its graph."""
        self.note_step()
        if self._device is not None:
            self._device.replay = threading.get_ident(), time.monotonic() + _REPLAY_SECONDS
