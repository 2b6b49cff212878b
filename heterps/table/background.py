"""Work on a rank's tables that runs behind the caller's dense work, and never beside a call."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

from heterps.backend.runtime import Event, Lane, Runtime
from heterps.errors import CapacityError
from heterps.table.workers import Workers

_ENDED = object()


class Background:
    """Every use of the tables begins with `join`. So the work needs no lock."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._busy = self._stopping = self._only_moves = False
        self._running: futures.Future[None] | None = None
        self._planned: list[Event] = []
        self._gate: Event | None = None
        self.chores: Iterator[object] | None = None
        """Work that may stop after any piece, and goes on at the next `resume`."""

    @functools.cached_property
    def _lanes(self) -> tuple[Lane, Lane]:
        """The caller's and the thread's. With one, the thread could be given memory that the
        caller had allocated aside, and had freed while its own kernels were still to read it.
        """
        return self._runtime.lane(), self._runtime.lane()

    @functools.cached_property
    def _thread(self) -> Workers:
        return Workers(1, "heterps-fetch")

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """The device may run the block's work beside what the caller gives it next."""
        self.join()
        self._gate = None
        try:
            with self._lanes[0].entered([self._runtime.event()]):
                try:
                    yield
                finally:
                    self._busy, self._planned = True, [self._runtime.event()]
        finally:
            self._only_moves = self._gate is not None
            if self._gate is not None:
                self._lanes[0].rejoin(self._gate)

    def begin_moves(self) -> None:
        """The rest of an `aside` block only moves rows, and the caller's work waits for the start.

        Beside kernels that fill a GPU, a chain of small ones advances by one for each of them, and
        the moves would come last.
        """
        self._gate = self._runtime.event()

    def resume(self, urgent: Sequence[Callable[[], None]] = ()) -> None:
        """Has the thread do all of `urgent`, and then chores until the next `join`."""
        if not urgent and (self.chores is None or self._running is not None):
            return
        self._stop()
        self._only_moves = False
        self._busy, after = True, [*self._planned, self._runtime.event()]
        self._running = self._thread.submit(self._run, after, urgent)

    def _run(self, after: list[Event], urgent: Sequence[Callable[[], None]]) -> None:
        # All of this is only for speed. If there is no room, the call that needs it will say so.
        with self._lanes[1].entered(after), contextlib.suppress(CapacityError):
            for work in urgent:
                work()
            while self.chores and not self._stopping and threading.main_thread().is_alive():
                if next(self.chores, _ENDED) is _ENDED:
                    self.chores = None
                self._runtime.event().synchronize()  # Else a join would wait for many pieces.

    def _stop(self) -> None:
        if (running := self._running) is not None:
            self._stopping = True
            futures.wait([running])
            self._running, self._stopping = None, False
            running.result()

    def join(self, moves: bool = True) -> None:
        """Waits for the thread's present piece, and puts later work after all that was issued.

        An update need not wait for `moves`, which leave the frames of the lookups that stand.
        """
        if not self._busy or (self._only_moves and not moves):
            return
        try:
            self._stop()
        finally:
            if self._running is None and not self._runtime.capturing():
                for lane in self._lanes:
                    lane.rejoin()
                self._busy, self._planned = False, []
