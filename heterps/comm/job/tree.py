"""Connections that join the ranks in a binary tree, for work that ends on a thread of each.

They need no process group, since a program may destroy its own while that work goes on.
"""

import contextlib
import math
import selectors
import socket
import time
from collections.abc import Callable, Collection
from typing import Any

from heterps.comm.job import wire
from heterps.comm.job.watchdog import Watchdog, name_ranks
from heterps.errors import PeerError

# A link carries at most this many signs of progress in the length of one timeout.
_BEATS = 64
_HOP_SECONDS = 0.25


class Tree:
    """All ranks construct it together. Then each makes one call of `decide`, on any thread."""

    def __init__(
        self, watchdog: Watchdog, size: int, is_local: bool, gather: Callable[[Any], list[Any]]
    ) -> None:
        self._rank, self._seconds = (rank := watchdog.rank), watchdog.seconds
        self._parent, self._children = (rank - 1) // 2, range(size)[2 * rank + 1 : 2 * rank + 3]
        self._links: dict[int, socket.socket] = {}
        self._beaten: dict[int, float] = {}
        self._levels, self._depth = size.bit_length(), (rank + 1).bit_length()
        self._overdue, deadline = watchdog.overdue(), time.monotonic() + self._seconds
        with wire.listen(is_local, 2) as listener:
            addresses = gather([*listener.getsockname()[:2], token := wire.new_token()])
            try:
                if rank:
                    host, port, theirs = addresses[self._parent]
                    link = self._links[self._parent] = wire.connect(host, port, deadline)
                    wire.send(link, ({"rank": rank}, ()), deadline, prefix=theirs.encode())
                gather(None)  # The job's own waits notice at once if a rank dies.
                while not self._links.keys() >= set(self._children):
                    listener.settimeout(wire.seconds_until(deadline))
                    self._greet(wire.not_inherited(listener.accept()[0]), token)
            except BaseException:
                self.close()
                raise

    def _greet(self, link: socket.socket, token: str) -> None:
        try:
            self._links[wire.receive_greeting(link, token)[0]["rank"]] = link
        except OSError:
            link.close()

    def close(self) -> None:
        wire.close_all(self._links.values())

    def _send(self, peer: int, fields: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # Whoever waits for that peer finds that it has gone.
            wire.send(self._links[peer], (fields, ()), time.monotonic() + self._seconds)

    def beat(self, source: int | None = None) -> None:
        """Says that some rank's work advances. The others wait for as long as any does."""
        for peer in self._links.keys() - {source}:
            if (now := time.monotonic()) > self._beaten.get(
                peer, -math.inf
            ) + self._seconds / _BEATS:
                self._beaten[peer] = now
                self._send(peer, {})

    def _receive(self, peers: Collection[int], hops: int) -> dict[int, dict[str, Any]]:
        """One message of each. Of a peer that is lost, it is a "loss" that says so.

        It waits a little longer for each of the `hops` that a message may have come, so that a
        rank that stands still is named by its neighbour.
        """
        patience = self._seconds + hops * (_HOP_SECONDS + self._seconds / _BEATS)
        messages: dict[int, dict[str, Any]] = {}
        with selectors.PollSelector() as waiting:
            for peer in peers:
                waiting.register(self._links[peer], selectors.EVENT_READ, peer)
            while left := [peer for peer in peers if peer not in messages]:
                if not (ready := waiting.select(patience)):
                    loss = f"{name_ranks(left)} made no progress {self._overdue}"
                    return messages | {peer: {"loss": loss} for peer in left}
                for key, _ in ready:
                    try:
                        fields = wire.receive(self._links[key.data], time.monotonic() + patience)[0]
                    except OSError:
                        fields = {"loss": f"rank {key.data} has exited"}
                    if fields:
                        messages[key.data] = fields
                        waiting.unregister(key.fileobj)
                    else:
                        self.beat(key.data)
        return messages

    def decide(self, report: Any, conclude: Callable[[list[Any]], Any]) -> Any:
        """Rank 0 calls `conclude` with all ranks' reports, and all return its result.

        Both travel as JSON. Raises PeerError if a rank has exited or stands still.
        """
        below = self._receive(self._children, self._levels - self._depth).values()
        reports = [[self._rank, report], *(r for each in below for r in each.get("reports", ()))]
        message = next((each for each in below if "loss" in each), {"reports": reports})
        if self._rank:
            self._send(self._parent, message)
            message = self._receive([self._parent], self._levels + self._depth)[self._parent]
        elif "loss" not in message:
            message = {"result": conclude([report for _, report in sorted(reports)])}
        for child in self._children:
            self._send(child, message)
        if "loss" in message:
            raise PeerError(message["loss"])
        return message["result"]
