"""Gives a deadline to work that has none, by running it in a thread that can be left behind."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import torch

T = TypeVar("T")

SLICE_SECONDS = 0.05
"""A host's wait is cut into slices this long, to look for signals and for a failure."""


def use_device(device: torch.device | None) -> None:
    """A new thread starts on GPU 0, and would open a context there."""
    if device is not None and device.type == "cuda":
        torch.cuda.set_device(device)


def started(thread: threading.Thread) -> bool:
    """Python 3.12 starts none in an atexit handler. The work there goes on with no deadline."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def in_thread(
    work: Callable[[], T], device: torch.device | None = None
) -> tuple[threading.Thread, Future[T]]:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            use_device(device)
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    if not started(thread := threading.Thread(target=run, daemon=True)):
        run()
    return thread, outcome


def within(
    seconds: float,
    work: Callable[[], T],
    device: torch.device | None = None,
    check: Callable[[], object] = tuple,
) -> T:
    """Runs work that has no deadline of its own.

    On TimeoutError, or if `check` raises meanwhile, the work's thread is left behind.
    """
    (thread, outcome), deadline = in_thread(work, device), time.monotonic() + seconds
    while thread.is_alive() and (left := deadline - time.monotonic()) > 0:
        thread.join(min(left, SLICE_SECONDS))
        if thread.is_alive():
            check()
    return outcome.result(0)


def join_all(threads: Sequence[threading.Thread], deadline: float) -> None:
    for thread in threads:
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
