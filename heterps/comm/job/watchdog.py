"""A rank's deadline, and what becomes of the rank once a peer has failed."""

import atexit
import contextlib
import datetime
import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import torch

from heterps.backend.runtime import Event, Mirror, Runtime
from heterps.errors import PeerError, StateError
from heterps.table.checks import real_number

T = TypeVar("T")
Timeout = float | datetime.timedelta | None

DEFAULT_SECONDS = 600.0
SLICE_SECONDS = 0.05
"""A host's wait is cut into slices this long, to look for signals and for a failure."""
_MOST_SECONDS = 10**8  # Kernels count nanoseconds in 63 bits.
_POLL_SECONDS = 0.1
_ABORT_SECONDS = 5.0


def timeout_seconds(timeout: Timeout, default: float = DEFAULT_SECONDS) -> float:
    if timeout is None and (text := os.environ.get("HETERPS_TIMEOUT")):
        try:
            return real_number("HETERPS_TIMEOUT", float(text), 0.001, _MOST_SECONDS)
        except ValueError:
            raise ValueError(f"HETERPS_TIMEOUT={text!r} must be seconds, above 0") from None
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    return real_number("timeout", default if timeout is None else timeout, 0.001, _MOST_SECONDS)


def _use(device: torch.device | None) -> None:
    """A new thread starts on GPU 0, and would open a context there."""
    if device is not None and device.type == "cuda":
        torch.cuda.set_device(device)


def _started(thread: threading.Thread) -> bool:
    """Python 3.12 starts none in an atexit handler. The work there goes on with no deadline."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def within(seconds: float, work: Callable[[], T], device: torch.device | None = None) -> T:
    """Runs work that has no deadline of its own. On TimeoutError, its thread is left behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            _use(device)
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    if not _started(thread):
        return work()
    thread.join(seconds)
    return outcome.result(0)


def name_ranks(ranks: Sequence[int], joiner: str = "and") -> str:
    """Such as "rank 1 and rank 3"."""
    most = 8
    named = [f"rank {rank}" for rank in ranks[:most]]
    named += [f"{len(ranks) - most} more"] if len(ranks) > most else []
    return named[0] if len(named) == 1 else f"{', '.join(named[:-1])} {joiner} {named[-1]}"


@dataclass
class _PendingWork:
    event: Event
    device: torch.device
    deadline: float
    has_failed: Callable[[], bool]
    what: str
    reached: bool = False


@dataclass
class Heartbeat:
    """Two words that a replayed graph sets around a collective: 1, and whether it is inside."""

    words: memoryview
    what: str
    since: float = 0.0

    def stuck_for(self) -> float:
        if self.words[0] or not self.words[1]:
            self.words[0], self.since = 0, time.monotonic()
        return time.monotonic() - self.since


class Watchdog:
    """After a failure, every wait ends and every later call that needs a peer is refused."""

    def __init__(self, rank: int, seconds: float, device: torch.device) -> None:
        self.rank, self.seconds, self.device = rank, seconds, device
        self.failure: str | None = None
        self.reported = False
        """Whether the user has had an error for the failure."""
        self.closed = self.forked = False
        self.captured = False
        """Whether a CUDA graph may hold one of the process groups' collectives."""
        self.operation = "set-up"
        """What the user has called, for errors."""
        self.on_failure: list[Callable[[], object]] = []
        self.on_close: list[Callable[[], object]] = []
        self.linger: Callable[[], object] = tuple
        """What follows `close`: the wait for peers that may still read this rank's rows."""
        self._abort_flags: weakref.WeakSet[Mirror] = weakref.WeakSet()
        self._pending: deque[_PendingWork] = deque()
        self._heartbeats: list[Heartbeat] = []
        self._blocked: tuple[float, str] | None = None
        self._exited: Callable[[], Sequence[int]] = tuple
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        _open.add(self)

    def close(self) -> None:
        self.closed = True
        if self in _open:
            _open.discard(self)
            for release in self.on_close:
                release()

    def check(self) -> None:
        if self.closed:
            raise StateError("the Communicator is closed; call heterps.init() again")
        if self.forked:
            raise StateError(
                f"this process was forked from rank {self.rank}, and its peers would take it for "
                "that rank; make the call in the rank's own process"
            )
        if self.failure is not None:
            raise self.fail(self.failure)

    def abort_flag(self, runtime: Runtime) -> Mirror:
        """A word that a device can read, and that is set on failure."""
        flag = runtime.mirror(1)
        self._abort_flags.add(flag)
        return flag

    def fail(self, what: str) -> PeerError:
        """Gives up on the job. The error tells of the first failure."""
        self.give_up(what)
        self.reported = True
        return PeerError(self.failure)

    def give_up(self, what: str) -> None:
        """Records the first failure and ends every wait. The next call reports it."""
        with self._lock:
            if self.failure is None:
                self.failure = (
                    f"{what}. Rank {self.rank} has stopped working with the others; its own rows "
                    "can still be read through heterps.local_state_dict. Restart the job"
                )
                # The flags come first, so that no kernel uses what an aborted collective leaves.
                for flag in list(self._abort_flags):
                    flag.words[0] = 1
                for abort in self.on_failure:
                    with contextlib.suppress(TimeoutError, RuntimeError):
                        within(_ABORT_SECONDS, abort)

    def overdue(self) -> str:
        return f"within the timeout of {self.seconds:g} s"

    def name_peers(self, ranks: Sequence[int]) -> str:
        """Those other than this one, for an error that may be the fault of any of them."""
        return name_ranks([rank for rank in ranks if rank != self.rank], "or")

    def reason(self, error: Exception) -> str:
        """A backend's error in few words. Its first line starts with a place in its source."""
        if isinstance(error, TimeoutError) or "Timed out" in str(error):
            return self.overdue()
        return "(" + re.sub(r"^\[.*?\] *", "", str(error).partition("\n")[0])[:160] + ")"

    @contextlib.contextmanager
    def moving(self, operation: str, runtime: Runtime) -> Iterator[None]:
        """A rank that leaves this block early is in no known place, so the job cannot go on."""
        outer, self.operation = self.operation, operation
        try:
            yield
        except BaseException as error:
            if not runtime.capturing():
                self.fail(f"rank {self.rank} met {error!r} in the middle of {operation}")
            raise
        finally:
            self.operation = outer

    @contextlib.contextmanager
    def blocking(self, what: str) -> Iterator[None]:
        """Aborts the process groups from the thread, if the host is still here at the deadline."""
        self._start_thread()
        self._blocked = time.monotonic() + self.seconds, what
        try:
            yield
        finally:
            self._blocked = None

    @contextlib.contextmanager
    def watching_exits(self, exited: Callable[[], Sequence[int]]) -> Iterator[None]:
        """Gives up as soon as `exited` names a rank. A barrier would wait for its deadline."""
        self._start_thread()
        self._exited = exited
        try:
            yield
        finally:
            self._exited = tuple

    def _start_thread(self) -> None:
        if self._thread is None:
            self._thread = _WatchdogThread(self)

    def watch_stream(
        self, stream: torch.cuda.Stream, has_failed: Callable[[], bool], what: str
    ) -> None:
        """Follows `blocking`, and does the same unless the stream's work is done in time."""
        self._forget_finished()
        event, deadline = stream.record_event(), time.monotonic() + self.seconds
        self._pending.append(_PendingWork(event, stream.device, deadline, has_failed, what))

    def watch_replays(self, heartbeat: Heartbeat) -> None:
        """Goes with `blocking`, and does the same if a replay stays in a collective too long."""
        self._heartbeats.append(heartbeat)

    def _forget_finished(self) -> None:
        while self._pending and self._pending[0].event.query():
            self._pending.popleft()

    def synchronize(self) -> None:
        while self.failure is None and self._pending:
            self._forget_finished()
            time.sleep(1e-4)
        self.check()

    def inspect(self) -> None:
        """It asks the device only when there is cause, since that would spoil a graph's capture."""
        if exited := self._exited():
            self.give_up(f"{name_ranks(exited)} exited")
        if (blocked := self._blocked) and time.monotonic() > blocked[0]:
            self.give_up(f"{blocked[1]} {self.overdue()}")
        for heartbeat in self._heartbeats.copy():
            if heartbeat.stuck_for() > self.seconds:
                self.give_up(f"{heartbeat.what} {self.overdue()}")
        for work in self._pending.copy():
            late = time.monotonic() > work.deadline
            if not work.reached and (late or work.has_failed()):
                _use(work.device)
                work.reached = work.event.query()
                if not work.reached:
                    why = self.overdue() if late else "(a network error)"
                    self.give_up(f"{work.what} {why}")


_open: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


def _mark_forked() -> None:
    """A forked child has none of the threads that closing would wait for."""
    for watchdog in _open:
        watchdog.forked = True
    _open.clear()


os.register_at_fork(after_in_child=_mark_forked)


@atexit.register  # On import, so that it runs after the handlers that may still need a peer.
def _close_all() -> None:
    for watchdog in (closing := list(_open)):
        watchdog.close()
    for watchdog in closing:
        watchdog.linger()


class _WatchdogThread(threading.Thread):
    def __init__(self, watchdog: Watchdog) -> None:
        super().__init__(name="heterps watchdog", daemon=True)
        self._watchdog, self._stop_requested = weakref.ref(watchdog), threading.Event()
        # That runs at exit too. A thread that is within torch when Python ends aborts the process.
        if _started(self):
            weakref.finalize(watchdog, self._join)

    def run(self) -> None:
        while not self._stop_requested.wait(_POLL_SECONDS) and (watchdog := self._watchdog()):
            if watchdog.failure is not None or watchdog.closed:
                return
            try:
                watchdog.inspect()
            except RuntimeError as error:  # With no watchdog, a wait would have no end.
                watchdog.give_up(
                    f"rank {watchdog.rank} lost track of its calls {watchdog.reason(error)}"
                )
            del watchdog

    def _join(self) -> None:
        self._stop_requested.set()
        if threading.current_thread() is not self:
            self.join(_ABORT_SECONDS)
