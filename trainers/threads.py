"""Runs a stage of the pipeline ahead of its consumer."""

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

# These parse more rows than a GPU trains on. More would only take turns with the thread that steps.
_MOST_THREADS = 8
_REQUESTS_AT_ONCE = 16


def count_threads(ranks_on_node: int = 1) -> int:
    """Returns how many threads of a rank parse rows."""
    return max(1, min(_MOST_THREADS, len(os.sched_getaffinity(0)) // ranks_on_node))


def map_requests(request: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Returns `request(item)` for each, from many threads, since each waits for an object store."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, thread_name_prefix="heterps-asking") as pool:
        return list(pool.map(request, items))


def ahead_of(items: Generator[A], ahead: int) -> Generator[A]:
    """Yields the items, which another thread draws. It is `in_order` with no work."""
    return _through(_done, items, ahead)


def in_order(
    work: Callable[[A], B], items: Generator[A], *, threads: int, ahead: int
) -> Generator[B]:
    """Yields `work(item)` for each item, and keeps at most `ahead` more ready or under way.

    Another thread draws the items. An error is raised at its place in the order. Close the
    generator to end the threads.
    """
    pool = ThreadPoolExecutor(threads, thread_name_prefix="heterps-working")
    try:
        yield from _through(lambda item: pool.submit(work, item), items, ahead)
    finally:
        pool.shutdown(cancel_futures=True)


def _done(result: A) -> Future[A]:
    future: Future[A] = Future()
    future.set_result(result)
    return future


def _through(submit: Callable[[A], Future[B]], items: Generator[A], ahead: int) -> Generator[B]:
    results: queue.SimpleQueue[Future[B] | None] = queue.SimpleQueue()
    room: queue.SimpleQueue[bool] = queue.SimpleQueue()  # Unlike a lock, no signal can break it.
    stopping = threading.Event()

    def draw() -> None:
        try:
            with closing(items):
                while room.get() and not stopping.is_set():
                    results.put(submit(next(items)))
        except StopIteration:
            results.put(None)
        except BaseException as error:
            failed: Future[B] = Future()
            failed.set_exception(error)
            results.put(failed)

    def take() -> Future[B] | None:
        if (future := results.get()) is not None:
            future.exception()
            room.put(True)
        return future

    for _ in range(ahead):
        room.put(True)
    drawer = threading.Thread(target=draw, name="heterps-drawing", daemon=True)
    try:
        drawer.start()
        yield from map(Future.result, iter(take, None))  # No name here keeps a result alive.
    finally:
        stopping.set()
        room.put(False)
        if drawer.is_alive():
            drawer.join()
