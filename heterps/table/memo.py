"""Device constants that are made once and used by many calls."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from heterps.backend.runtime import Runtime

T = TypeVar("T")

_MOST_ENTRIES = 16


class Memo(Generic[T]):
    """Keeps the latest few values, and for ever those that a captured graph reads."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._latest: dict[Hashable, T] = {}
        self._captured: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self._latest.get(key, self._captured.get(key))
        capturing = self._runtime.capturing()
        if value is not None:
            return self._captured.setdefault(key, value) if capturing else value
        value = make()
        if not capturing:  # What a capture makes has no contents until its graph runs.
            for old in list(self._latest)[: 1 - _MOST_ENTRIES]:  # Other readers may be here too.
                self._latest.pop(old, None)
            self._latest[key] = value
        return value
