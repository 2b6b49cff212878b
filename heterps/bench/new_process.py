"""Runs a measurement in a process of its own, which ends when the benchmark does."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import parent_process
from typing import TypeVar

Result = TypeVar("Result")


def _end_with_parent() -> int:
    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    return os.getpid()


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        child = pool.submit(_end_with_parent).result()
        try:
            return pool.submit(function, *arguments).result()
        except (SystemExit, KeyboardInterrupt):  # The pool would wait for the whole measurement.
            os.kill(child, signal.SIGKILL)
            raise
