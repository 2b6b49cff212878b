"""Lets a thread read tables whose lock is held by a thread that is only waiting for other ranks."""

import contextlib
import threading
from collections.abc import Iterator

from heterps.backend import Lock

# For each thread that lends its locks, the mutex that a borrower holds.
_loans: dict[int, threading.Lock] = {}


class Lending:
    """A `with` block in which this thread touches no table, and its tables are at a whole step."""

    def __enter__(self) -> None:
        _loans[threading.get_ident()] = threading.Lock()

    def __exit__(self, *_: object) -> None:
        _loans.pop(threading.get_ident()).acquire()  # It waits for a borrower, and lets no more in.


@contextlib.contextmanager
def borrowing(lock: Lock) -> Iterator[bool]:
    """Gives whether this thread may read the lock's tables during the block. It never waits."""
    writer = lock.writer()
    loan = _loans.get(writer)
    if not (lock.try_acquire() if loan is None else loan.acquire(blocking=False)):
        yield False
        return
    try:
        yield loan is None or lock.writer() == writer
    finally:
        lock.release() if loan is None else loan.release()
