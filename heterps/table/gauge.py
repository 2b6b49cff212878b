"""The host's upper bound on a store's rows, kept without waiting for the latest step."""

from collections import deque

from heterps.backend.runtime import Event, Runtime

STEPS_AHEAD = 2


class Gauge:
    """The device copies its counts to a mirror; every key offered since then may be a new row."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.mirror = runtime.mirror(3)
        self._marks: deque[tuple[Event, int]] = deque()
        self._offered = self._marked = self._mirrored = 0

    @property
    def rows(self) -> int:
        return int(self.mirror.words[0])

    @property
    def erased(self) -> int:
        """Slots. It is exact only while the device is idle."""
        return int(self.mirror.words[1]) - self.rows

    @property
    def dropped(self) -> int:
        return int(self.mirror.words[2])

    @property
    def unmarked(self) -> bool:
        return self._offered != self._marked

    def offer(self, keys: int) -> None:
        self._offered += keys

    def mark(self) -> None:
        """Notes that a copy to the mirror has just been issued."""
        if self.unmarked:
            self._marks.append((self._runtime.event(), self._offered))
            self._marked = self._offered

    def least_free(self, capacity: int, usable_slots: int) -> int:
        """How many keys surely fit. Waits only if the host is over STEPS_AHEAD marks ahead."""
        while self._marks and (len(self._marks) > STEPS_AHEAD or self._marks[0][0].query()):
            event, self._mirrored = self._marks.popleft()
            event.synchronize()
        rows, used_slots, _ = self.mirror.words.tolist()
        return int(min(capacity - rows, usable_slots - used_slots)) - self._offered + self._mirrored
