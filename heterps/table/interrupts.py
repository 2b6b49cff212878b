"""Holding back Ctrl-C while rows are between two places."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A SIGINT that comes during the block is handled after it."""
    main = threading.current_thread() is threading.main_thread()
    if not main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
