"""The queue between the event loop and the tables, and the thread that empties it."""

import asyncio
import contextlib
import functools
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch

from heterps.backend.host import TaskQueue
from heterps.backend.operands import ceil_div
from heterps.errors import BatchError, CapacityError, CheckpointError, ServerError
from heterps.serving.batch import answer
from heterps.serving.metrics import Metrics
from heterps.serving.protocol import Array
from heterps.serving.requests import Lookup, other_version
from heterps.serving.scoring import Scoring, score
from heterps.serving.searching import Search, search_together
from heterps.serving.tables import Tables

_log = logging.getLogger(__name__)

# These are in bytes of rows. The most that one batch reads:
_BATCH_BYTES = 2**26

# The loop itself starts a short batch on its own device. That takes a few milliseconds at most,
# and the scheduler's thread would have to wait for the interpreter's lock twice.
_SHORT_BYTES = 2**23

# A CPU reads rows no faster than the loop sends them. So it does that aside, a round at a time,
# while the loop sends the round before. Less than a round is not worth waking a thread for.
_ROUND_BYTES, _MOST_ROUNDS = 2**18, 4

# It scores too, if that should take less than this, by the time that the last batch took.
_SHORT_SECONDS = 0.01

_TICK_SECONDS = 0.25

_OVERDUE = "the search has waited for longer than --timeout; try again, or send fewer at once"

Work = Lookup | Scoring | Search | Callable[[], Future[Any] | None]
_Outcome = str | Future[Any] | ServerError | None
_Job = tuple[Work, "asyncio.Future[Any]"]


class _Batch(NamedTuple):
    jobs: Sequence[_Job]
    outcomes: Sequence[_Outcome]
    found: Sequence[Array] = ()


def _batch_bytes(work: Work) -> int:
    """A write, a save or a search is more than a batch of reads has room for."""
    return _BATCH_BYTES + 1 if callable(work) or type(work) is Search else work.bytes


class Scheduler:
    """Does jobs in their order, except that others pass the searches that wait behind a search.

    A batch is the reads that have come, and waits for none.
    """

    def __init__(
        self,
        tables: Tables,
        metrics: Metrics,
        tick: Callable[[], None] | None,
        synced: Callable[[bool], Future[None] | None],
    ) -> None:
        """Any `tick` is called a few times a second, under the ranks' lock.

        No job is answered before what `synced` gives after it is done, so no reply tells of a write
        that a crash could undo. The next jobs do not wait for that. `synced` is told whether
        the next job may be a write, which could share the sync.
        """
        self._tables, self._metrics, self._tick, self._synced = tables, metrics, tick, synced
        self._loop, self._lock = asyncio.get_running_loop(), tables.ranks.lock
        self._submitted: list[_Job] = []
        self._waiting: deque[_Job] = deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._outstanding = 0
        """Jobs that wait for the thread or for a sync. With none, all writes have been synced."""
        self._is_closed = False
        self._seconds_a_byte = math.inf
        """Of the scorings that were last done."""
        # A GPU is so quick that the loop may as well wait for it.
        self._tasks = TaskQueue() if tables.ranks.communicator.device.type == "cpu" else None
        self._rounds: deque[_Batch] = deque()
        """Those that are with the backend's worker thread. The loop holds the lock for them."""
        if self._tasks is not None:
            self._loop.add_reader(self._tasks.eventfd, self._collect, self._tasks)
        self._thread = threading.Thread(target=self._work, name="heterps-scheduler", daemon=True)
        self._thread.start()

    def problem(self) -> str | None:
        """Why nothing can be answered."""
        if (failure := self._tables.ranks.failure) is not None:
            return failure.partition(". Rank 0 has")[0] + "; restart the server"
        return None if self._tables.is_loaded else "the tables are not loaded; try again"

    def submit(self, work: Work) -> "asyncio.Future[Any]":
        """The future gives the version that the work left, or None for a read that was checked
        against tables or a model that have been replaced since. If a function returns a future,
        it gives that.
        """
        if not self._submitted:  # After all the requests that this round of the loop has read.
            self._loop.call_soon(self._dispatch)
        self._submitted.append((work, future := self._loop.create_future()))
        return future

    def close(self) -> None:
        if self._tasks is not None:
            self._loop.remove_reader(self._tasks.eventfd)
            while self._rounds:
                self._collect(self._tasks)
            self._tasks.close()
        self._is_closed = True
        self._wakeups.put(None)
        self._thread.join()

    # On the loop.

    def _dispatch(self) -> None:
        jobs, self._submitted = self._submitted, []
        scored = sum([work.bytes + 1 for work, _ in jobs if type(work) is Scoring])
        size = sum([_batch_bytes(work) for work, _ in jobs]) - scored
        is_short = size <= _SHORT_BYTES and not self._outstanding and self._tables.reader.is_direct
        if scored and (self._rounds or scored * self._seconds_a_byte > _SHORT_SECONDS):
            is_short = False
        if not is_short or (
            self._lock.has_waiters if self._rounds else not self._lock.try_acquire()
        ):
            self._outstanding += len(jobs)
            self._waiting.extend(jobs)
            self._wakeups.put(None)
        elif self._tasks is not None and not scored and (self._rounds or size >= _ROUND_BYTES):
            each = ceil_div(len(jobs), min(size // _ROUND_BYTES, _MOST_ROUNDS) or 1)
            for at in range(0, len(jobs), each):
                self._rounds.append(self._do(jobs[at : at + each], self._tasks))
                self._tasks.end_round()
        else:
            batch = self._do(jobs)
            self._lock.release()
            self._resolve_futures(batch)

    def _collect(self, tasks: TaskQueue) -> None:
        for _ in range(tasks.collect()):
            self._resolve_futures(self._rounds.popleft())
        if not self._rounds:
            self._lock.release()

    def _finish_from_thread(self, batch: _Batch) -> None:
        self._outstanding -= len(batch.jobs)
        self._resolve_futures(batch)

    def _resolve_futures(self, batch: _Batch) -> None:
        for (_, future), outcome in zip(batch.jobs, batch.outcomes, strict=True):
            if future.done():
                continue
            if isinstance(outcome, ServerError):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        self._metrics.batches += not callable(batch.jobs[0][0])
        for found in batch.found:
            self._metrics.keys += len(found)
            self._metrics.missing_keys += len(found) - int(np.count_nonzero(found))

    # On the thread.

    def _work(self) -> None:
        self._tables.ranks.use_device()
        next_tick = 0.0
        while not self._is_closed:
            if self._tick and time.monotonic() >= next_tick:
                self._do_tick(self._tick)
                next_tick = time.monotonic() + _TICK_SECONDS
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(not self._waiting, _TICK_SECONDS)
            if self._waiting:
                self._do_next()

    def _do_tick(self, tick: Callable[[], None]) -> None:
        with self._lock:
            try:
                tick()
            except Exception as error:
                self.status_of(error)

    def _do_next(self) -> None:
        """Some reads, some searches, or one job of another kind."""
        with self._lock:
            jobs, waiting = [self._waiting.popleft()], self._waiting
            bytes_left = _BATCH_BYTES - _batch_bytes(first := jobs[0][0])
            while waiting and (size := _batch_bytes(waiting[0][0])) <= bytes_left:
                bytes_left -= size
                jobs.append(waiting.popleft())
            if isinstance(first, Search):
                jobs += self._take_searches_like(first)
            batch = self._do(jobs)
            synced = self._synced(bool(waiting) and callable(waiting[0][0]))
        if synced is None:
            self._loop.call_soon_threadsafe(self._finish_from_thread, batch)
        else:
            synced.add_done_callback(functools.partial(self._after_sync, batch))

    def _take_searches_like(self, first: Search) -> list[_Job]:
        """Those that can join it. The rest go behind the other jobs, which are far shorter."""
        joined, searches, others, share = [], [], [], first.share
        for _ in range(len(self._waiting)):  # The loop may be adding more.
            work, _ = job = self._waiting.popleft()
            if not isinstance(work, Search):
                others.append(job)
            elif (work.table, work.k) == (first.table, first.k) and share + work.share <= 1:
                joined.append(job)
                share += work.share
            else:
                searches.append(job)
        self._waiting.extendleft(reversed(others + searches))
        return joined

    def _after_sync(self, batch: _Batch, synced: Future[None]) -> None:
        """If the log has failed, lookups go on. 504 tells a client that a write's fate is open."""
        is_write = callable(batch.jobs[0][0]) and isinstance(batch.outcomes[0], str)
        if is_write and (error := synced.exception()):
            problem = (
                f"the write is not on the disk, and lasts only if the server can save ({error}); "
                "send it again with the same writer and sequence"
            )
            batch = batch._replace(outcomes=[ServerError(504, problem)])
        self._loop.call_soon_threadsafe(self._finish_from_thread, batch)

    # On either, under the lock.

    def _do(self, jobs: Sequence[_Job], tasks: TaskQueue | None = None) -> _Batch:
        tables, lookups, searches, scorings = self._tables, [], [], {}
        outcomes: list[_Outcome] = []
        tables.ranks.has_requests = True
        try:
            if problem := self.problem():
                raise ServerError(503, problem)
            for work, _ in jobs:
                if callable(work):
                    outcomes.append(work() or tables.version)
                    continue
                if (
                    work.model is not tables.model
                    if isinstance(work, Scoring)
                    else work.catalog is not tables.catalog
                ):
                    outcomes.append(None)
                    continue
                if work.version and work.version != tables.version:
                    outcomes.append(other_version(work.version, tables.version))
                    continue
                if isinstance(work, Lookup):
                    lookups.append(work)
                elif isinstance(work, Scoring):
                    scorings[len(outcomes)] = work
                elif time.monotonic() > work.deadline:
                    outcomes.append(ServerError(503, _OVERDUE))
                    continue
                else:
                    searches.append(work)
                outcomes.append(tables.version)
            if searches:
                search_together(tables, searches)
            if scorings:
                self._score(list(scorings.values()))
                for at, scoring in scorings.items():
                    if scoring.error is not None:
                        outcomes[at] = ServerError(*self.status_of(scoring.error))
            return _Batch(jobs, outcomes, answer(tables, lookups, tasks))
        except Exception as error:
            refusal = self.status_of(error)
            return _Batch(jobs, [ServerError(*refusal) for _ in jobs])

    def _score(self, scorings: list[Scoring]) -> None:
        began = time.perf_counter()
        score(scorings, self._tables.lookups.finish)
        size = sum(scoring.bytes + 1 for scoring in scorings)
        self._seconds_a_byte = (time.perf_counter() - began) / size

    def status_of(self, error: Exception) -> tuple[int | None, str]:
        if isinstance(error, ServerError):
            return error.status, str(error)
        if problem := self.problem():
            return 503, problem
        if isinstance(error, BatchError):
            return 400, str(error)
        is_full = isinstance(error, MemoryError | torch.OutOfMemoryError)
        is_full |= CapacityError.__name__ in str(error)  # As another rank tells of it.
        _log.error(
            "%s", error, exc_info=None if is_full or isinstance(error, CheckpointError) else error
        )
        return 507 if is_full else 500, str(error)
