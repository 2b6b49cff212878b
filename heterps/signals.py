"""Lets a command clean up when it is told to end."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that would end this process at once would leave its servers or drafts behind."""
    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGTERM, signal.SIGHUP):
            if is_main and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
