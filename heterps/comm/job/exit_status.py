"""Tells a handler at exit whether the program has failed. Python keeps the status to itself.

A failure ends the other ranks too, so whatever is in doubt counts as a clean exit.
"""

import functools
import multiprocessing.process
import sys
import threading
import types
from typing import Any, NoReturn

# It catches a process's SystemExit only to end the process with that status.
_BOOTSTRAP = vars(multiprocessing.process.BaseProcess)["_bootstrap"].__code__

_state = types.SimpleNamespace(is_exiting=False, handled=None)


class _Exit(SystemExit):
    """It sees who asks for its status: a catcher, or Python itself, with no frame left to run."""

    def __getattribute__(self, name: str) -> Any:
        if name == "code":
            frame = sys._getframe().f_back  # noqa: SLF001
            if frame is None or frame.f_code is _BOOTSTRAP:
                _state.is_exiting = True
        return super().__getattribute__(name)


@functools.cache
def watch() -> None:
    """From now on, a `sys.exit` that ends the main thread counts."""
    exit_now = sys.exit
    _state.handled = sys.exception()  # A process that is forked in a handler stays within it.

    @functools.wraps(exit_now)
    def noting(status: Any = None, /) -> NoReturn:
        if status not in (None, 0) and threading.current_thread() is threading.main_thread():
            raise _Exit(status)
        exit_now(status)

    sys.exit = noting


def _is_failure(error: BaseException | None) -> bool:
    return (error.code if isinstance(error, SystemExit) else error) not in (None, 0)


def has_raised() -> bool:
    """Whether an exception has ended the program. Prompts and debuggers also record theirs."""
    traceback = getattr(sys, "last_traceback", None)
    return traceback is not None and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1")


def has_failed() -> bool:
    """An exception that is on its way counts too, for a caller in a `finally` block."""
    error = sys.exception()
    return _state.is_exiting or has_raised() or (error is not _state.handled and _is_failure(error))
