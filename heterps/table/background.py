"""Work on a rank's tables that runs behind the caller's dense work, and never beside a call."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import ParamSpec, TypeVar

from heterps.backend.runtime import Event, Runtime, Stream
from heterps.errors import CapacityError

_ENDED = object()


P = ParamSpec("P")
T = TypeVar("T")


class Workers(futures.ThreadPoolExecutor):
    """A thread pool whose work is done even when it can have no threads.

    With a `count` of 0, the caller does the work. So it does once the main thread has returned,
    when Python's pools refuse work though another thread or an `atexit` handler may still save.
    """

    def __init__(self, count: int, name: str) -> None:
        super().__init__(count or 1, name)
        self._has_threads = count > 0

    def submit(
        self, work: Callable[P, T], /, *arguments: P.args, **named: P.kwargs
    ) -> futures.Future[T]:
        if self._has_threads:
            try:
                return super().submit(work, *arguments, **named)
            except RuntimeError as error:
                if "interpreter shutdown" not in str(error):
                    raise
        done: futures.Future[T] = futures.Future()
        done.set_result(work(*arguments, **named))
        return done


class Background:
    """Every use of the tables begins with `join`. So the work needs no lock."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.is_busy = self._stopping = self._only_moves = False
        self._running: futures.Future[None] | None = None
        self._planned: list[Event] = []
        self._gate: Event | None = None
        self.idle_work: Iterator[object] | None = None
        """Work that may stop after any piece, and goes on at the next `resume`."""

    @functools.cached_property
    def _streams(self) -> tuple[Stream, Stream]:
        """The caller's and the thread's. With one, the thread could be given memory that the
        caller had allocated on its own, and had freed while its own kernels were still to read it.
        """
        return self._runtime.stream(), self._runtime.stream()

    @functools.cached_property
    def _thread(self) -> Workers:
        return Workers(1, "heterps-fetch")

    @contextlib.contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """The device may run the block's work beside what the caller gives it next."""
        self.join()
        self._gate = None
        try:
            with self._streams[0].entered([self._runtime.event()]):
                try:
                    yield
                finally:
                    self.is_busy, self._planned = True, [self._runtime.event()]
        finally:
            self._only_moves = self._gate is not None
            if self._gate is not None:
                self._streams[0].rejoin(self._gate)

    def begin_moves(self) -> None:
        """The rest of the block only moves rows, and the caller's work waits until that starts.

        Beside kernels that fill a GPU, a chain of small ones advances by one for each of them, and
        the moves would come last.
        """
        self._gate = self._runtime.event()

    def resume(self, urgent: Sequence[Callable[[], None]] = ()) -> None:
        """Has the thread do all of `urgent`, and then `idle_work` until the next `join`."""
        if not urgent and (self.idle_work is None or self._running is not None):
            return
        self._stop()
        self._only_moves = False
        self.is_busy, after = True, [*self._planned, self._runtime.event()]
        self._running = self._thread.submit(self._run, after, urgent)

    def _run(self, after: list[Event], urgent: Sequence[Callable[[], None]]) -> None:
        # All of this is only for speed. If there is no room, the call that needs it will say so.
        with self._streams[1].entered(after), contextlib.suppress(CapacityError):
            for work in urgent:
                work()
            while self.idle_work and not self._stopping and threading.main_thread().is_alive():
                if next(self.idle_work, _ENDED) is _ENDED:
                    self.idle_work = None
                self._runtime.event().synchronize()  # Else a join would wait for many pieces.

    def _stop(self) -> None:
        if (running := self._running) is not None:
            self._stopping = True
            futures.wait([running])
            self._running, self._stopping = None, False
            running.result()

    def join(self, moves: bool = True) -> None:
        """Waits for the thread's present piece, and puts later work after all that was issued.

        An update need not wait for `moves`, which leave the device slots of the latest lookups.
        """
        if not self.is_busy or (self._only_moves and not moves):
            return
        try:
            self._stop()
        finally:
            if self._running is None and not self._runtime.capturing():
                for stream in self._streams:
                    stream.rejoin()
                self.is_busy, self._planned = False, []
