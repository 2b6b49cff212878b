"""Whom a rank is waiting for, and the log message once that has lasted."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence

NOTICE_SECONDS = 30.0

# Each further message about one wait comes when it has lasted this many times as long.
_NOTICE_FACTOR = 4

_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Wait:
    """One wait of a host or of a device."""

    call: str
    ranks: Callable[[], Sequence[int]]
    """Those that it needs now, which may be waiting for others in turn. If it is empty, any."""
    abort: Callable[[], object] | None = None
    """Ends it from another thread, if it does not look for a failure by itself."""
    since: float = dataclasses.field(default_factory=lambda: time.monotonic())
    notices: int = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since

    def take_notice(self) -> bool:
        """Whether a message is due. It then counts as given."""
        if is_due := self.seconds >= NOTICE_SECONDS * _NOTICE_FACTOR**self.notices:
            self.notices += 1
        return bool(is_due)

    def log(
        self, rank: int, whom: str, timeout: float, explain: Callable[[str], str] = str
    ) -> None:
        text = f"rank {rank} has waited {self.seconds:.0f} s in {self.call} for {whom}"
        _log.warning("heterps: %s. The timeout is %g s", explain(text), timeout)


class Waiting:
    """A `with` block during which a wait is in a set. It is on the path of every step."""

    __slots__ = ("_wait", "_waits")

    def __init__(self, waits: set[Wait], wait: Wait) -> None:
        self._waits, self._wait = waits, wait

    def __enter__(self) -> None:
        self._waits.add(self._wait)

    def __exit__(self, *_: object) -> None:
        self._waits.discard(self._wait)
