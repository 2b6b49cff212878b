"""The queue between the event loop and the tables, and the thread that empties it."""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from heterps.errors import CapacityError, CheckpointError, ServerError
from heterps.serving.batch import answer
from heterps.serving.metrics import Metrics
from heterps.serving.requests import Lookup, Reply, Request, check_lookup
from heterps.serving.settings import Limits
from heterps.serving.tables import Tables

_log = logging.getLogger(__name__)

# Up to this many bytes of rows, a lookup takes about as long as handing it to the thread would.
import os

_SHORT_BYTES = int(os.environ.get("SHORT", 2**18))

# A batch's size, in bytes of rows. Where a lookup has little fixed cost, it is small, so that the
# loop can send one batch's replies while the thread reads the next one's rows.
_DIRECT_BATCH_BYTES, _BATCH_BYTES = int(os.environ.get("BATCH", 2**19)), 2**26

_TICK_SECONDS = 0.25

Outcome = Reply | ServerError


@dataclass(slots=True)
class _Job:
    request: Request | None
    work: Lookup | Callable[[], Reply]
    future: "asyncio.Future[Reply]"


class Engine:
    """Jobs are done in their order. A batch is the lookups that have come, and waits for none."""

    def __init__(
        self, tables: Tables, limits: Limits, metrics: Metrics, tick: Callable[[], None]
    ) -> None:
        """`tick` is called a few times a second, with the turn."""
        self._tables, self._limits, self._metrics, self._tick = tables, limits, metrics, tick
        self._loop, self._turn = asyncio.get_running_loop(), tables.crew.turn
        self._arrived: list[_Job] = []
        self._handed: queue.SimpleQueue[list[_Job] | None] = queue.SimpleQueue()
        self._with_thread = 0
        self._thread = threading.Thread(target=self._work, name="heterps-engine", daemon=True)
        self._thread.start()

    def problem(self) -> str | None:
        """Why nothing can be answered."""
        if self._tables.crew.failure is not None:
            return self._tables.crew.failure.partition(". Rank 0 has")[0] + "; restart the server"
        return None if self._tables.is_loaded else "the tables are not loaded; try again"

    def submit(
        self, request: Request | None, work: Lookup | Callable[[], Reply]
    ) -> "asyncio.Future[Reply]":
        if not self._arrived:  # After all the requests that this round of the loop has read.
            self._loop.call_soon(self._dispatch)
        self._arrived.append(job := _Job(request, work, self._loop.create_future()))
        return job.future

    def close(self) -> None:
        self._handed.put(None)
        self._thread.join()

    # On the loop.

    def _dispatch(self) -> None:
        jobs, self._arrived = self._arrived, []
        if not self._with_thread and self._are_short(jobs) and self._turn.take_if_free():
            try:
                outcomes = self._do(jobs)
            finally:
                self._turn.give()
            return _settle(jobs, outcomes)
        self._with_thread += len(jobs)
        self._handed.put(jobs)

    def _are_short(self, jobs: Sequence[_Job]) -> bool:
        size = 0
        for job in jobs:
            if not isinstance(job.work, Lookup) or job.work.bags is not None:
                return False
            size += job.work.bytes
        return size <= _SHORT_BYTES and self._tables.reader.is_direct

    def _take_back(self, jobs: Sequence[_Job], outcomes: Sequence[Outcome]) -> None:
        self._with_thread -= len(jobs)
        _settle(jobs, outcomes)

    # On the thread.

    def _work(self) -> None:
        self._tables.crew.use_device()
        waiting, next_tick = deque[_Job](), 0.0
        while True:
            if time.monotonic() >= next_tick:
                with self._turn:
                    self._guarded(self._tick)
                next_tick = time.monotonic() + _TICK_SECONDS
            try:
                if not waiting and not self._collect(waiting, _TICK_SECONDS):
                    return
            except queue.Empty:
                continue
            with self._turn:
                while not self._handed.empty():
                    if not self._collect(waiting, 0):
                        self._handed.put(None)
                        break
                jobs = self._next_batch(waiting)
                outcomes = self._do(jobs)
            self._loop.call_soon_threadsafe(self._take_back, jobs, outcomes)
            del jobs, outcomes

    def _collect(self, waiting: deque[_Job], seconds: float) -> bool:
        jobs = self._handed.get(timeout=seconds)
        waiting.extend(jobs or ())
        return jobs is not None

    def _next_batch(self, waiting: deque[_Job]) -> list[_Job]:
        """Some lookups, or one job of another kind."""
        jobs = [waiting.popleft()]
        if isinstance(first := jobs[0].work, Lookup):
            is_direct = self._tables.reader.is_direct and first.bags is None
            room = (_DIRECT_BATCH_BYTES if is_direct else _BATCH_BYTES) - first.bytes
            while waiting and isinstance(work := waiting[0].work, Lookup) and work.bytes <= room:
                room -= work.bytes
                jobs.append(waiting.popleft())
        return jobs

    # On either, with the turn.

    def _do(self, jobs: Sequence[_Job]) -> list[Outcome]:
        self._tables.crew.has_demand = True
        if problem := self.problem():
            return [ServerError(503, problem) for _ in jobs]
        outcomes = list(map(self._checked_again, jobs))
        if lookups := [its for its in outcomes if isinstance(its, Lookup)]:
            try:
                replies = iter(answer(self._tables, lookups, self._metrics))
            except Exception as error:
                refusal = self._refusal(error)
                return [ServerError(*refusal.args) for _ in jobs]
        return [next(replies) if isinstance(its, Lookup) else its for its in outcomes]

    def _checked_again(self, job: _Job) -> Outcome | Lookup:
        """The version may have changed while it waited. What is no lookup is done now."""
        request, work, tables = job.request, job.work, self._tables
        try:
            if request is not None and request.version not in ("", tables.version):
                raise other_version(request.version, tables.version)
            if not isinstance(work, Lookup):
                return work()
            if work.catalog is tables.catalog or request is None:
                return work
            return check_lookup(request, tables.catalog, self._limits)
        except Exception as error:
            return self._refusal(error)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._refusal(error)

    def _refusal(self, error: Exception) -> ServerError:
        """It has no traceback, which would keep the batch's memory."""
        if isinstance(error, ServerError):
            return ServerError(*error.args)
        if problem := self.problem():
            return ServerError(503, problem)
        is_full = isinstance(error, MemoryError | torch.OutOfMemoryError)
        is_full |= CapacityError.__name__ in str(error)  # As another rank tells of it.
        _log.error("%s", error, exc_info=not is_full and not isinstance(error, CheckpointError))
        return ServerError(507 if is_full else 500, str(error))


def other_version(asked: str, served: str) -> ServerError:
    return ServerError(404, f"version {asked!r:.40} is not being served; ask for {served}, or none")


def _settle(jobs: Sequence[_Job], outcomes: Sequence[Outcome]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.future.done():
            continue
        if isinstance(outcome, ServerError):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
