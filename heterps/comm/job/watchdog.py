"""A rank's deadline, and what becomes of the rank once a peer has failed."""

import atexit
import contextlib
import ctypes
import datetime
import functools
import logging
import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from heterps.backend.runtime import Event, Mirror, Runtime
from heterps.comm.job import exit_status, waits
from heterps.comm.job.deadlines import in_thread, join_all, started, use_device
from heterps.comm.job.waits import Wait, Waiting
from heterps.errors import PeerError, StateError
from heterps.table.checks import real_number

Timeout = float | datetime.timedelta | None

DEFAULT_SECONDS = 600.0
_MOST_SECONDS = 10**8  # Kernels count nanoseconds in 63 bits.
_POLL_SECONDS = 0.1
_CAPTURE_MODE_RELAXED = 2
_ABORT_SECONDS = 5.0
# An error waits only this long. NCCL's abort ends its kernels at once, but does not return for as
# long as a graph holds the group.
_ERROR_DELAY_SECONDS = 2.0
# After the news of a loss, calls that the lost rank had done its part in have this long to finish.
_GRACE_SECONDS = 1.0
# A broken connection or a peer that gives up may be the result of a loss, whose news is on its way.
_NEWS_SECONDS = 1.0
_MOST_ERROR_CHARACTERS = 600
_DIED, _EXITED = "has died", "has exited after an error"
GAVE_UP = "has given up after an error"
_OVERDUE = "within the timeout of"

_log = logging.getLogger(__name__)


def timeout_seconds(timeout: Timeout, default: float = DEFAULT_SECONDS) -> float:
    if timeout is None and (text := os.environ.get("HETERPS_TIMEOUT")):
        try:
            return real_number("HETERPS_TIMEOUT", float(text), 0.001, _MOST_SECONDS)
        except ValueError:
            raise ValueError(f"HETERPS_TIMEOUT={text!r} must be seconds, above 0") from None
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    return real_number("timeout", default if timeout is None else timeout, 0.001, _MOST_SECONDS)


def name_ranks(ranks: Sequence[int], joiner: str = "and") -> str:
    """Such as "rank 1 and rank 3"."""
    most = 8
    named = [f"rank {rank}" for rank in ranks[:most]]
    named += [f"{len(ranks) - most} more"] if len(ranks) > most else []
    return named[0] if len(named) == 1 else f"{', '.join(named[:-1])} {joiner} {named[-1]}"


class Loss(NamedTuple):
    """The news of a rank that the job has lost."""

    rank: int
    fate: str = _DIED
    error: str = ""
    """Its own, if it has given up."""

    @property
    def is_timeout(self) -> bool:
        """Whether it has only tired of waiting for another rank."""
        return _OVERDUE in self.error

    def describe(self, call: str) -> str:
        """Of a call such as "all_to_all() during step()", it names only the user's."""
        during = f", during {call.rpartition(' during ')[2]}" if call else ""
        return f"rank {self.rank} {self.fate}{during}" + f" ({self.error})" * bool(self.error)


def _call_in(what: str) -> str:
    """From a text such as "rank 1 did not finish all_reduce()"."""
    return what.rpartition(" did not finish ")[2]


@dataclass
class _PendingWork:
    event: Event
    device: torch.device
    deadline: float
    has_failed: Callable[[], bool]
    what: str
    wait: Wait
    reached: bool = False


@dataclass
class Heartbeat:
    """Two words that a replayed graph sets around a collective: 1, and whether it is inside."""

    words: memoryview
    what: str
    ranks: Sequence[int] = ()
    """The collective's members. By default it may wait for any rank."""
    wait: Wait | None = None

    def current_wait(self) -> Wait | None:
        if self.words[0] or self.wait is None:
            self.words[0], self.wait = 0, Wait(_call_in(self.what), lambda: self.ranks)
        return self.wait if self.words[1] else None


class Watchdog:
    """After a failure, every wait ends and every later call that needs a peer is refused."""

    def __init__(self, rank: int, seconds: float, device: torch.device) -> None:
        self.rank, self.seconds, self.device = rank, seconds, device
        self.failure: str | None = None
        self.reported = False
        """Whether the user has had an error for the failure."""
        self.closed = self.forked = False
        self.is_leaving = False
        """Whether the program has ended well, and only waits for the other ranks to do so."""
        self.job_ranks: Sequence[int] = ()
        """Each rank's number in `job`, which is torch's default process group, if there is one."""
        self.job: Callable[[], object] = lambda: None
        self.captured = False
        """Whether a CUDA graph may hold one of the process groups' collectives."""
        self.operation = "set-up"
        """What the user has called, for errors."""
        self.latest = ""
        """The latest call that moved data. A GPU may still be in it, or in an earlier one."""
        self.on_failure: list[Callable[[], object]] = []
        self.on_close: list[Callable[[], object]] = []
        self.on_stop: list[Callable[[], object]] = []
        self.linger: Callable[[], object] = tuple
        """What follows `close`: the wait for peers that may still read this rank's rows."""
        self.announce: Callable[[Loss], object] = lambda _: None
        """Tells all other ranks."""
        self.trace: Callable[[Sequence[int]], str] = lambda _: "the other ranks"
        """Names the ranks that a wait for these comes down to."""
        self.loss: Loss | None = None
        """The first that this rank has heard of."""
        self._heard, self._grace_end = threading.Event(), 0.0
        # With each, the wait that a barrier shows in it.
        self._abort_flags: weakref.WeakKeyDictionary[Mirror, Wait | None] = (
            weakref.WeakKeyDictionary()
        )
        self._host_waits: set[Wait] = set()
        self._device_waits: list[Wait] = []
        self._pending: deque[_PendingWork] = deque()
        self._heartbeats: list[Heartbeat] = []
        self._blocked: tuple[float, str] | None = None
        self._lock = threading.Lock()
        self._thread: _WatchdogThread | None = None
        _open[self] = None

    def close(self) -> None:
        self.closed, self._device_waits = True, []
        if self in _open:
            _open.pop(self, None)
            for release in self.on_close:
                release()

    def stop(self) -> None:
        """Ends the threads. They outlast `close`, for the waits that follow it."""
        while self.on_stop:
            self.on_stop.pop()()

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
        """Two words that a device can reach.

        The first is set on failure. In the second, a barrier that has waited for a second shows
        the rank that it waits for, plus one.
        """
        flag = runtime.mirror(2)
        self._abort_flags[flag] = None
        return flag

    def _live_flags(self) -> list[Mirror]:
        """Another thread may add one meanwhile."""
        return [flag for reference in self._abort_flags.keyrefs() if (flag := reference())]

    def fail(self, what: str) -> PeerError:
        """Gives up on the job. The error tells of the first failure."""
        self.give_up(what)
        self.reported = True
        return PeerError(self.failure)

    def give_up(self, what: str) -> None:
        """Records the first failure and ends every wait. The next call reports it."""
        with self._lock:
            if self.failure is not None:
                return
            if self.loss is not None and self.loss.fate == _DIED:  # All else follows from a death.
                what = self.loss.describe(self._current_call())
            self.failure = self.with_job_ranks(
                f"{what}. Rank {self.rank} has stopped working with the others; its own rows "
                "can still be read through heterps.local_state_dict. Restart the job"
            )
            if self.is_leaving and self.loss is None:  # The others may well go on without it.
                return
            # The flags come first, so that no kernel uses what an aborted collective leaves.
            for flag in self._live_flags():
                flag.words[0] = 1
            error = what[:_MOST_ERROR_CHARACTERS]
            self.announce(Loss(self.rank, GAVE_UP, error))
            # Together, since the abort of one NCCL group may wait for the kernels of another.
            aborts = self.on_failure + [wait.abort for wait in self._waits() if wait.abort]
            threads, now = [thread for thread, _ in map(in_thread, aborts)], time.monotonic()
            self.on_stop.append(functools.partial(join_all, threads, now + _ABORT_SECONDS))
            join_all(threads, now + _ERROR_DELAY_SECONDS)

    def hear(self, loss: Loss) -> None:
        """Takes the news of a lost rank. The thread gives up soon afterwards."""
        self._grace_end, self.loss = time.monotonic() + _GRACE_SECONDS, loss
        self._heard.set()

    def is_past_grace(self) -> bool:
        """Whether a rank is lost, and no wait is still expected to end by itself."""
        return self.loss is not None and time.monotonic() > self._grace_end

    def announce_exit(self) -> None:
        """For a process that an error is ending."""
        self.announce(Loss(self.rank, _EXITED))

    def cause(self, symptom: str, call: str) -> str:
        """The loss that has broken a connection or made a peer give up, or else `symptom`."""
        return symptom if (loss := self.await_news()) is None else loss.describe(call)

    def await_news(self, seconds: float = _NEWS_SECONDS) -> Loss | None:
        if self.failure is None:
            self._heard.wait(seconds)
        return self.loss

    def has_peer_timed_out(self) -> bool:
        return self.loss is not None and self.loss.is_timeout

    def check_known_deaths(self) -> None:
        """For set-up, where only the job's other Communicators can know that a member is gone."""
        for other in [reference() for reference in _open.keyrefs()]:
            if other is None or other.job() is None or other.job() is not self.job():
                continue
            if (loss := other.loss) is None or loss.fate not in (_DIED, _EXITED):
                continue
            if (lost := other.job_ranks[loss.rank]) in self.job_ranks:
                raise self.fail(loss._replace(rank=self.job_ranks.index(lost)).describe("set-up"))

    def with_job_ranks(self, text: str) -> str:
        """Adds the job's numbers for the ranks that a subgroup's message names."""
        named = dict.fromkeys(map(int, re.findall(r"\b[Rr]ank (\d+)", text)))
        numbers = dict(enumerate(self.job_ranks))
        pairs = [f"{r} is the job's rank {numbers[r]}" for r in named if numbers.get(r, r) != r]
        return text + f" (in this group, rank {', and rank '.join(pairs)})" * bool(pairs)

    def overdue(self) -> str:
        return f"{_OVERDUE} {self.seconds:g} s"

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
        outer, self.operation, self.latest = self.operation, operation, operation
        try:
            yield
        except BaseException as error:
            if not runtime.capturing():
                self.fail(f"rank {self.rank} met {error!r} in the middle of {operation}")
            raise
        finally:
            self.operation = outer

    def waiting(
        self,
        call: str,
        ranks: Callable[[], Sequence[int]] = tuple,
        abort: Callable[[], object] | None = None,
    ) -> Waiting:
        """A block in which the host waits for those ranks. It is logged if it lasts."""
        self.start_thread()
        return Waiting(self._host_waits, Wait(call, ranks, abort))

    @contextlib.contextmanager
    def blocking(self, what: str, ranks: Sequence[int] = ()) -> Iterator[None]:
        """Aborts the process groups from the thread, if the host is still here at the deadline."""
        self._blocked = time.monotonic() + self.seconds, what
        try:
            with self.waiting(_call_in(what), lambda: ranks):
                yield
        finally:
            self._blocked = None

    def start_thread(self) -> None:
        if self._thread is None:
            self._thread = _WatchdogThread(self)
            self.on_stop.append(self._thread.stop)

    def watch_stream(
        self,
        stream: torch.cuda.Stream,
        has_failed: Callable[[], bool],
        what: str,
        ranks: Sequence[int] = (),
    ) -> None:
        """Follows `blocking`, and does the same unless the stream's work is done in time."""
        self._forget_finished()
        event, deadline = stream.record_event(), time.monotonic() + self.seconds
        wait = Wait(_call_in(what), lambda: ranks)
        self._pending.append(_PendingWork(event, stream.device, deadline, has_failed, what, wait))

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

    def awaited(self) -> list[int] | None:
        """Whom this rank's longest wait is for, if it is in one."""
        return list(current[0].ranks()) if (current := self._waits()) else None

    def _waits(self) -> list[Wait]:
        """The longest first."""
        return sorted([*self._host_waits.copy(), *self._device_waits], key=lambda wait: wait.since)

    def _current_call(self) -> str:
        if current := self._waits():
            return current[0].call
        return self.operation or (self.latest and f"or after {self.latest}")

    def inspect(self) -> None:
        """What the thread does each time that it wakes."""
        if not self.closed:
            self._device_waits = [*self._inspect_barriers(), *self._inspect_collectives()]
            if self.loss is not None and self.is_past_grace():
                self._give_up_on(self.loss)
            if (blocked := self._blocked) and time.monotonic() > blocked[0]:
                self.give_up(f"{blocked[1]} {self.overdue()}")
        if self.closed or self.is_leaving:  # It is no fault that a peer works on for longer.
            return
        if self.failure is None and (current := self._waits()) and current[0].take_notice():
            # Asking the peers takes time.
            in_thread(functools.partial(self._log_wait, current[0]))

    def _give_up_on(self, loss: Loss) -> None:
        if self.failure is None and not self._host_waits:
            # The host may be stuck in a collective of DDP's, and never get to see the error.
            text = f"{loss.describe('')}, so rank {self.rank} gives up"
            _log.warning("heterps: %s", self.with_job_ranks(text))
        self.give_up(loss.describe(self._current_call()))

    def _log_wait(self, wait: Wait) -> None:
        wait.log(self.rank, self.trace(wait.ranks()), self.seconds, self.with_job_ranks)

    def _inspect_barriers(self) -> Iterator[Wait]:
        for flag in self._live_flags():
            wait = self._abort_flags[flag]
            if not (shown := flag.words[1]):
                wait = None
            elif wait is None or wait.ranks() != [shown - 1]:
                call = f"a barrier of {self.operation or f'{self.latest} or of an earlier call'}"
                wait = Wait(call, [shown - 1].copy)
            self._abort_flags[flag] = wait
            if wait is not None:
                yield wait

    def _inspect_collectives(self) -> Iterator[Wait]:
        """It asks the device only when there is cause."""
        for heartbeat in self._heartbeats.copy():
            if wait := heartbeat.current_wait():
                yield wait
                if wait.seconds > self.seconds:
                    self.give_up(f"{heartbeat.what} {self.overdue()}")
        for work in self._pending.copy():
            if work.reached:
                continue
            late, broken = time.monotonic() > work.deadline, work.has_failed()
            if late or broken or work.wait.seconds > waits.NOTICE_SECONDS / 2:
                work.reached = _is_reached(work)
                if not work.reached and late:
                    self.give_up(f"{work.what} {self.overdue()}")
                elif not work.reached and broken:
                    self.give_up(self.cause(f"{work.what} (a network error)", work.wait.call))
                elif not work.reached:
                    yield work.wait


def _is_reached(work: _PendingWork) -> bool:
    use_device(work.device)
    if work.device.type == "cuda":
        # In the default mode, this thread's query would spoil another thread's capture of a graph.
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    return work.event.query()


# Its `keyrefs` can be read while another thread adds one.
_open: "weakref.WeakKeyDictionary[Watchdog, None]" = weakref.WeakKeyDictionary()


def _mark_forked() -> None:
    """A forked child has none of the threads that closing would wait for."""
    for watchdog in _open:
        watchdog.forked = True
    _open.clear()


os.register_at_fork(after_in_child=_mark_forked)


@atexit.register  # On import, so that it runs after the handlers that may still need a peer.
def _close_all() -> None:
    for watchdog in (closing := list(_open)):
        if exit_status.has_failed():
            watchdog.announce_exit()
        watchdog.close()
    for watchdog in closing:
        watchdog.linger()
        watchdog.stop()


class _WatchdogThread(threading.Thread):
    def __init__(self, watchdog: Watchdog) -> None:
        super().__init__(name="heterps watchdog", daemon=True)
        self._watchdog, self._stop_requested = weakref.ref(watchdog), threading.Event()
        # That runs at exit too. A thread that is within torch when Python ends aborts the process.
        if started(self):
            weakref.finalize(watchdog, self.stop)

    def run(self) -> None:
        while not self._stop_requested.wait(_POLL_SECONDS) and (watchdog := self._watchdog()):
            if watchdog.failure is not None:
                return
            try:
                watchdog.inspect()
            except RuntimeError as error:  # With no watchdog, a wait would have no end.
                watchdog.give_up(
                    f"rank {watchdog.rank} lost track of its calls {watchdog.reason(error)}"
                )
            del watchdog

    def stop(self) -> None:
        self._stop_requested.set()
        if self.is_alive() and threading.current_thread() is not self:
            self.join(_ABORT_SECONDS)
