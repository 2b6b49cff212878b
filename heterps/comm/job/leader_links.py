"""The TCP connections between the nodes' leaders, which carry a rendezvous in one network round.

The calling thread writes and polls them itself, so a round wakes no other thread.
"""

import contextlib
import select
import socket
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from heterps.comm.job import wire
from heterps.comm.job.deadlines import SLICE_SECONDS
from heterps.comm.job.watchdog import GAVE_UP, Watchdog, name_ranks

UNREACHABLE = "has exited or called close(), or cannot be reached"


class LeaderLinks:
    """A leader has one connection to each other leader. Any other rank has none."""

    def __init__(self, links: dict[int, socket.socket], watchdog: Watchdog) -> None:
        self._links, self._watchdog = links, watchdog
        self._leaders = {link.fileno(): leader for leader, link in links.items()}
        self.awaited: set[int] = set()
        """The leaders that a swap still needs."""
        for link in links.values():
            link.setblocking(False)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        close = weakref.finalize(self, wire.close_all, list(links.values()))
        close.atexit = False  # The program's own handlers may still need them.
        watchdog.on_close.append(close)

    def swap(self, own: bytes, parts: Mapping[int, memoryview], deadline: float) -> dict[int, str]:
        """Sends `own` to each other leader, and fills that leader's part with what it sends.

        Returns the leaders that failed, with the reason, which is empty for one that was no longer
        waited for. Sending and receiving go on together, so a message may be larger than a
        socket's buffer.
        """
        unsent = dict.fromkeys(self._links, memoryview(own))
        unfilled = {leader: parts[leader] for leader in self._links}
        reasons: dict[int, str] = {}
        poller = select.poll()

        def advance(leader: int, is_readable: bool) -> int:
            """Returns the events that this link still waits for."""
            link = self._links[leader]
            try:
                if unsent[leader]:
                    with contextlib.suppress(BlockingIOError):
                        count = link.send(unsent[leader], socket.MSG_NOSIGNAL)
                        unsent[leader] = unsent[leader][count:]
                if is_readable and unfilled[leader]:
                    with contextlib.suppress(BlockingIOError):
                        if not (count := link.recv_into(unfilled[leader])):
                            raise ConnectionResetError
                        unfilled[leader] = unfilled[leader][count:]
            except OSError:
                reasons[leader] = UNREACHABLE
                return 0
            return select.POLLOUT * bool(unsent[leader]) | select.POLLIN * bool(unfilled[leader])

        awaited = self.awaited = set()
        for leader, link in self._links.items():
            if events := advance(leader, is_readable=False):
                poller.register(link, events)
                awaited.add(leader)
        while awaited:
            for descriptor, _ in (ready := poller.poll(1000 * SLICE_SECONDS)):
                if events := advance(leader := self._leaders[descriptor], is_readable=True):
                    poller.modify(descriptor, events)
                else:
                    poller.unregister(descriptor)
                    awaited.remove(leader)
            if not ready:
                if time.monotonic() > deadline:
                    late = f"did not come {self._watchdog.overdue()}"
                    return dict.fromkeys(awaited, late) | reasons
                if reasons:
                    return dict.fromkeys(awaited, "") | reasons
                if self._watchdog.has_peer_timed_out():
                    return dict.fromkeys(awaited, GAVE_UP)
                self._watchdog.check()
        return reasons


def connect_leaders(
    leaders: Sequence[int], is_local: bool, gather: Callable[[Any], list[Any]], watchdog: Watchdog
) -> LeaderLinks | None:
    """All ranks call it together. `is_local` says that they share a loopback interface."""
    if len(leaders) == 1:
        return None
    if (own := watchdog.rank) not in leaders:
        gather(None)
        return None
    links: dict[int, socket.socket] = {}
    token = wire.new_token()
    with wire.listen(is_local, len(leaders)) as listener:
        addresses = gather([*listener.getsockname()[:2], token])
        deadline = time.monotonic() + watchdog.seconds
        try:
            for leader in leaders[: leaders.index(own)]:
                host, port, theirs = addresses[leader]
                try:
                    links[leader] = wire.connect(host, port, deadline)
                    wire.send(links[leader], ({"rank": own}, ()), deadline, theirs.encode())
                except OSError as error:
                    raise wire.fail_to_connect(leader, host, error, watchdog) from error
            while missing := [r for r in leaders if r != own and r not in links]:
                watchdog.check()
                if time.monotonic() > deadline:
                    raise watchdog.fail(
                        f"{name_ranks(missing)} did not connect during set-up {watchdog.overdue()}"
                    )
                links |= _accept(listener, token, missing)
        except BaseException:
            wire.close_all(links.values())
            raise
    return LeaderLinks(links, watchdog)


def _accept(
    listener: socket.socket, token: str, expected: Collection[int]
) -> dict[int, socket.socket]:
    """The next leader's connection, if one comes within a slice of time."""
    listener.settimeout(SLICE_SECONDS)
    try:
        link = wire.not_inherited(listener.accept()[0])
    except TimeoutError:
        return {}
    with contextlib.suppress(OSError):
        if (rank := wire.receive_greeting(link, token)[0]["rank"]) in expected:
            return {rank: link}
    link.close()
    return {}
