"""A thread through which a rank's peers read its shards, whatever the rank itself is doing.

It answers one request at a time, and never waits for another rank. So a reader that asks one peer
at a time cannot be part of a deadlock.
"""

import contextlib
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch.distributed as dist

from heterps.backend.runtime import this_thread
from heterps.comm.job import discovery, exit_status, wire
from heterps.comm.job.watchdog import Watchdog
from heterps.comm.job.wire import Message

Gather = Callable[[Any], list[Any]]

# A peer that has begun a collective of torch's that this rank has not is waited for this long.
_STRANDED_SECONDS = 5.0
_STOP_SECONDS = 5.0


class Offer(Protocol):
    """One engine's shard."""

    @property
    def is_closed(self) -> bool: ...

    @property
    def is_dropped(self) -> bool:
        """Whether this rank's program no longer has a module for it."""

    def answer(self, request: dict[str, Any]) -> Message: ...


def pauses() -> Iterator[None]:
    """For polling. It sleeps a little longer after each round."""
    seconds = 0.001
    while True:
        yield
        time.sleep(seconds := min(2 * seconds, 0.05))


class ShardServer:
    """All ranks construct it together. Its thread starts with the first offer.

    Attributes:
        offers: By the identity of their engine.
        ranks_here: How many of the job's ranks are on this machine.
    """

    def __init__(
        self, watchdog: Watchdog, parent: dist.ProcessGroup, is_local: bool, gather: Gather
    ) -> None:
        self._watchdog, self._parent = watchdog, weakref.ref(parent)
        machines = gather(own := discovery.machine())
        self.ranks_here, self._size = machines.count(own), len(machines)
        self._listener = wire.listen(is_local, self._size)
        self._token = wire.new_token()
        self._peers = gather([*self._listener.getsockname()[:2], self._token])
        self.offers: dict[int, Offer] = {}
        self._thread: threading.Thread | None = None
        self._stop = weakref.finalize(self, _stop_listening, self._listener)
        self._stop.atexit = False
        linger = weakref.WeakMethod(self._linger)
        watchdog.linger = lambda: (method := linger()) and method()

    def offer(self, identity: int, offer: Offer) -> None:
        """It keeps the shard until all ranks have dropped it."""
        self.offers[identity] = offer
        _offering.add(self)
        if self._thread is None:
            arguments = self._listener, weakref.WeakMethod(self._serve)
            self._thread = threading.Thread(
                target=_accept, args=arguments, name="heterps shard server", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts none at exit.
                self._thread.start()

    def ask(self, rank: int, request: dict[str, Any], deadline: float) -> Message:
        """Raises OSError if that rank is gone, and TimeoutError at the deadline."""
        if rank == self._watchdog.rank:
            return self._answer(request)
        host, port, token = self._peers[rank]
        with socket.create_connection((host, port), wire.seconds_until(deadline)) as link:
            wire.send(link, (request, ()), deadline, prefix=token.encode())
            return wire.receive(link, deadline)

    def _serve(self, link: socket.socket) -> None:
        request, _ = wire.receive_greeting(link, self._token)
        try:
            reply = self._answer(request)
        except Exception as error:
            reply = {"refusal": f"could not read its rows ({error!r})"}, ()
        wire.send(link, reply, time.monotonic() + self._watchdog.seconds)

    def _answer(self, request: dict[str, Any]) -> Message:
        watchdog = self._watchdog
        if "identity" not in request:
            is_done = watchdog.closed or watchdog.failure is not None
            return {"is_done": is_done, "collectives": self._collectives()}, ()
        if watchdog.failure is not None:
            cause = watchdog.failure.partition(f". Rank {watchdog.rank} has stopped")[0]
            return {"refusal": f"has given up after an error ({cause})"}, ()
        if (offer := self.offers.get(request["identity"])) is None:
            return {"later": "has no module for these tables"}, ()
        return offer.answer(request)

    # Leaving.

    def _collectives(self) -> dict[str, int]:
        """How many calls this rank has begun on each of torch's process groups."""
        groups: dict[Any, Any] = dist.distributed_c10d._world.pg_names.copy()
        groups[self._parent()], counts = "parent", {}  # The program may have destroyed it.
        for group, name in groups.items():
            with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend counts.
                counts[name] = group._get_sequence_number_for_group()
        return counts

    def _linger(self) -> None:
        """Serves until no peer can read any more, unless this rank has failed. Then it stops."""
        watchdog, deadline = self._watchdog, time.monotonic() + self._watchdog.seconds
        if watchdog.forked:
            return
        has_failed = watchdog.failure is not None or exit_status.has_failed()
        try:
            if not has_failed and not all(offer.is_closed for offer in self.offers.values()):
                all(self._outlast(peer, deadline) for peer in range(self._size))
        finally:
            self._stop()
            # A thread that is within torch when Python ends aborts the process.
            if self._thread is not None and self._thread.is_alive():
                self._thread.join(_STOP_SECONDS)
            self.offers = {}
            _offering.discard(self)

    def _outlast(self, peer: int, deadline: float) -> bool:
        """Waits until the peer is done or gone. Returns whether the others are worth a wait."""
        with self._watchdog.waiting("close() or exit", lambda: [peer]):
            return self._poll_until_done(peer, deadline)

    def _poll_until_done(self, peer: int, deadline: float) -> bool:
        own = self._collectives()
        for _ in pauses():
            try:
                status, _ = self.ask(peer, {}, deadline)
            except OSError as error:
                return not isinstance(error, TimeoutError)
            if status["is_done"]:
                break
            # It may be waiting there for this rank, and raises only once this process has gone.
            if any(count > own.get(name, count) for name, count in status["collectives"].items()):
                deadline = min(deadline, time.monotonic() + _STRANDED_SECONDS)
        return True

    # Freeing.

    def dropped(self) -> dict[str, int]:
        """The identities of the offers that this rank has dropped, by a name that all agree on."""
        job = self._peers[0][2][:8]
        return {f"{job}/{at}": at for at, offer in list(self.offers.items()) if offer.is_dropped}

    def free(self, reports: Counter[str]) -> None:
        for name, identity in self.dropped().items():
            if reports[name] == self._size:
                self.offers.pop(identity, None)
        if not self.offers:
            _offering.discard(self)

    def report(self) -> list[tuple[str, int]]:
        return [(name, self._watchdog.rank) for name in self.dropped()]


# These outlast the program's own references to their Communicator.
_offering: set[ShardServer] = set()


def free_dropped(gather: Gather) -> None:
    """Lets go of the shards that all of their ranks have dropped, those of earlier jobs too.

    All of a job's ranks call it together.
    """
    servers = list(_offering)
    gathered = gather([pair for server in servers for pair in server.report()])
    reports = Counter(name for name, _ in {tuple(pair) for pairs in gathered for pair in pairs})
    for server in servers:
        server.free(reports)


def _accept(listener: socket.socket, serve: "weakref.WeakMethod[Any]") -> None:
    this_thread.may_synchronize = False
    for _ in pauses():
        with contextlib.suppress(OSError):  # The peer has gone, or there is no descriptor left.
            while True:
                with wire.not_inherited(listener.accept()[0]) as link:
                    try:
                        if method := serve():
                            method(link)
                    finally:
                        method = None  # The thread must not keep the server alive.
        if listener.fileno() < 0:
            return


def _stop_listening(listener: socket.socket) -> None:
    with listener, contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)  # That ends the thread's accept().
