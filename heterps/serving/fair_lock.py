"""A first-come, first-served lock."""

import threading
from collections import deque


class FairLock:
    """Waiters get it in the order that they came, which threading.Lock does not promise."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._waiting: deque[threading.Lock] = deque()
        self._held = False

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    def try_acquire(self) -> bool:
        with self._guard:
            free, self._held = not self._held, True
        return free

    def acquire(self) -> None:
        with self._guard:
            if not self._held:
                self._held = True
                return
            self._waiting.append(own := threading.Lock())
            own.acquire()
        own.acquire()

    def release(self) -> None:
        with self._guard:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._held = False

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()
