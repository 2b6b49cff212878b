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

import numpy as np
import torch
from numpy.typing import NDArray

from heterps.backend.runtime import Event, Mirror, Runtime
from heterps.errors import PeerError, StateError
from heterps.table.checks import real_number

T = TypeVar("T")
Timeout = float | datetime.timedelta | None

DEFAULT_SECONDS = 600.0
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
class _Awaited:
    event: Event
    device: torch.device
    deadline: float
    has_failed: Callable[[], bool]
    what: str
    reached: bool = False


@dataclass
class Pulse:
    """Two words that a replayed graph sets around a collective: 1, and whether it is inside."""

    words: NDArray[np.int64]
    what: str
    since: float = 0.0

    def stuck_for(self) -> float:
        if self.words[0] or not self.words[1]:
            self.words[0], self.since = 0, time.monotonic()
        return time.monotonic() - self.since


class Watch:
    """After a failure, every wait ends and every later call that needs a peer is refused."""

    def __init__(self, rank: int, seconds: float, device: torch.device) -> None:
        self.rank, self.seconds, self.device = rank, seconds, device
        self.failure: str | None = None
        self.told = False
        """Whether the user has had an error for the failure."""
        self.closed = self._forked = False
        self.captured = False
        """Whether a CUDA graph may hold one of the groups' collectives."""
        self.operation = "set-up"
        """What the user has called, for errors."""
        self.on_failure: list[Callable[[], object]] = []
        self.on_close: list[Callable[[], object]] = []
        self._alarms: weakref.WeakSet[Mirror] = weakref.WeakSet()
        self._awaited: deque[_Awaited] = deque()
        self._pulses: list[Pulse] = []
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
        if self._forked:
            raise StateError(
                f"this process was forked from rank {self.rank}, and its peers would take it for "
                "that rank; make the call in the rank's own process"
            )
        if self.failure is not None:
            raise self.fail(self.failure)

    def alarm(self, runtime: Runtime) -> Mirror:
        """A word that a device can read, and that is set on failure."""
        alarm = runtime.mirror(1)
        self._alarms.add(alarm)
        return alarm

    def fail(self, what: str) -> PeerError:
        """Gives up on the job. The error tells of the first failure."""
        self._give_up(what)
        self.told = True
        return PeerError(self.failure)

    def _give_up(self, what: str) -> None:
        with self._lock:
            if self.failure is None:
                self.failure = (
                    f"{what}. Rank {self.rank} has stopped working with the others; its own rows "
                    "can still be read through state_dict(). Restart the job"
                )
                # The alarms come first, so that no kernel uses what an aborted collective leaves.
                for alarm in list(self._alarms):
                    alarm.words[0] = 1
                for abort in self.on_failure:
                    with contextlib.suppress(TimeoutError, RuntimeError):
                        within(_ABORT_SECONDS, abort)

    def overdue(self) -> str:
        return f"within the timeout of {self.seconds:g} s"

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
        """Aborts the groups, from another thread, if the host is still here at the deadline."""
        self._start_patrol()
        self._blocked = time.monotonic() + self.seconds, what
        try:
            yield
        finally:
            self._blocked = None

    @contextlib.contextmanager
    def needing(self, exited: Callable[[], Sequence[int]]) -> Iterator[None]:
        """Gives up as soon as `exited` names a rank. A barrier would wait for its deadline."""
        self._start_patrol()
        self._exited = exited
        try:
            yield
        finally:
            self._exited = tuple

    def _start_patrol(self) -> None:
        if self._thread is None:
            self._thread = _Patrol(self)

    def expect(self, stream: torch.cuda.Stream, has_failed: Callable[[], bool], what: str) -> None:
        """Follows `blocking`, and does the same unless the stream's work is done in time."""
        self._forget_finished()
        event, deadline = stream.record_event(), time.monotonic() + self.seconds
        self._awaited.append(_Awaited(event, stream.device, deadline, has_failed, what))

    def follow(self, pulse: Pulse) -> None:
        """Goes with `blocking`, and does the same if a replay stays in a collective too long."""
        self._pulses.append(pulse)

    def _forget_finished(self) -> None:
        while self._awaited and self._awaited[0].event.query():
            self._awaited.popleft()

    def synchronize(self) -> None:
        while self.failure is None and self._awaited:
            self._forget_finished()
            time.sleep(1e-4)
        self.check()

    def _inspect(self) -> None:
        """It asks the device only when there is cause, since that would spoil a graph's capture."""
        if exited := self._exited():
            self._give_up(f"{name_ranks(exited)} exited")
        if (blocked := self._blocked) and time.monotonic() > blocked[0]:
            self._give_up(f"{blocked[1]} {self.overdue()}")
        for pulse in self._pulses.copy():
            if pulse.stuck_for() > self.seconds:
                self._give_up(f"{pulse.what} {self.overdue()}")
        for each in self._awaited.copy():
            late = time.monotonic() > each.deadline
            if not each.reached and (late or each.has_failed()):
                _use(each.device)
                each.reached = each.event.query()
                if not each.reached:
                    why = self.overdue() if late else "(a network error)"
                    self._give_up(f"{each.what} {why}")


_open: "weakref.WeakSet[Watch]" = weakref.WeakSet()


def _disown_all() -> None:
    """A forked child has none of the threads that closing would wait for."""
    for watch in _open:
        watch._forked = True
    _open.clear()


os.register_at_fork(after_in_child=_disown_all)


@atexit.register  # On import, so that it runs after the handlers that may still need a peer.
def _close_all() -> None:
    for watch in list(_open):
        watch.close()


class _Patrol(threading.Thread):
    def __init__(self, watch: Watch) -> None:
        super().__init__(name="heterps patrol", daemon=True)
        self._watch, self._dismissed = weakref.ref(watch), threading.Event()
        # That runs at exit too. A thread that is within torch when Python ends aborts the process.
        if _started(self):
            weakref.finalize(watch, self._dismiss)

    def run(self) -> None:
        while not self._dismissed.wait(_POLL_SECONDS) and (watch := self._watch()):
            if watch.failure is not None or watch.closed:
                return
            try:
                watch._inspect()
            except RuntimeError as error:  # With no patrol, a wait would have no end.
                watch._give_up(f"rank {watch.rank} lost track of its calls {watch.reason(error)}")
            del watch

    def _dismiss(self) -> None:
        self._dismissed.set()
        if threading.current_thread() is not self:
            self.join(_ABORT_SECONDS)
