"""A thread pool whose work is done even when it can have no threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Workers(ThreadPoolExecutor):
    """With a `count` of 0, the caller does the work. So it does once the main thread has returned,
    when Python's pools refuse work though another thread or an `atexit` handler may still save.
    """

    def __init__(self, count: int, name: str) -> None:
        super().__init__(count or 1, name)
        self._has_threads = count > 0

    def submit(self, work: Callable[P, T], /, *arguments: P.args, **named: P.kwargs) -> Future[T]:
        if self._has_threads:
            try:
                return super().submit(work, *arguments, **named)
            except RuntimeError as error:
                if "after interpreter shutdown" not in str(error):
                    raise
        done: Future[T] = Future()
        done.set_result(work(*arguments, **named))
        return done
