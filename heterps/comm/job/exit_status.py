"""Tells a handler at exit whether the program has failed. Python keeps the status to itself."""

import functools
import sys
import threading
from typing import Any, NoReturn

_statuses: list[object] = []


@functools.cache
def watch() -> None:
    """From now on, the main thread's last `sys.exit` counts."""
    exit_now = sys.exit

    @functools.wraps(exit_now)
    def noting(status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            _statuses[:] = [status]
        exit_now(status)

    sys.exit = noting


def has_failed() -> bool:
    """An exception that is on its way counts too, for a caller in a `finally` block."""
    error = sys.exception()
    statuses = [*_statuses, error.code if isinstance(error, SystemExit) else error]
    return hasattr(sys, "last_value") or any(status not in (None, 0) for status in statuses)
