"""A deadline for the collectives that a CUDA graph replays."""

import contextlib
from collections.abc import Iterator

from heterps.backend import Backend
from heterps.backend.structs import pack_words
from heterps.comm.job.ring import Ring
from heterps.comm.job.watchdog import Heartbeat, Watchdog

_ENTERING, _LEAVING = pack_words([1, 1]), pack_words([1, 0])


class ReplayWatch:
    """The host knows nothing of a replay, so the device tells it when it is in a collective."""

    def __init__(self, watchdog: Watchdog, backend: Backend, ring: Ring, call: str) -> None:
        self._watchdog, self._backend, self._ranks, self._call = watchdog, backend, ring.ranks, call
        self._words, self._is_watched = backend.runtime.mirror(2), False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        if not self._backend.runtime.capturing():
            yield
            return
        if not self._is_watched:
            peers = self._watchdog.name_peers(self._ranks)
            what = f"{peers} did not finish {self._call} in a replayed graph"
            self._watchdog.watch_replays(Heartbeat(self._words.words, what, self._ranks))
            self._is_watched = True
        self._backend.upload(self._words.address, _ENTERING)
        yield
        self._backend.upload(self._words.address, _LEAVING)
