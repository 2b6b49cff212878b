"""Finds dead ranks, and spreads the news of a lost one, whatever the ranks' hosts are doing.

Each rank holds idle TCP connections to the ranks 1, 2, 4, ... places after it. When a process dies,
its kernel closes them. A rank that leaves in good order says so first. News passes on along the
same connections, so it has many ways round a rank that is paused or has left.

A connection opens with the listener's token. From then on only the listener writes: a line of JSON
with its status, and another whenever it learns of a loss or leaves.
"""

import contextlib
import hmac
import json
import multiprocessing.util
import os
import secrets
import selectors
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from heterps.comm.job import discovery, exit_status, wire
from heterps.comm.job.deadlines import started
from heterps.comm.job.discovery import is_gone
from heterps.comm.job.watchdog import Loss, Watchdog, name_ranks

_TICK_SECONDS = 0.5
_STOP_SECONDS = 5.0

# To find whom a wait comes down to, each rank has this long to answer, and all have the second.
_ANSWER_SECONDS, _TRACE_SECONDS = 1.0, 3.0

# Probes keep a firewall from forgetting an idle connection. They give up only after an hour.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 30, socket.TCP_KEEPCNT: 120}


class _Address(NamedTuple):
    host: str
    port: int
    token: str
    namespace: str
    """It is equal for the ranks that see each other's processes."""
    process: int


class _Watched:
    """The state of a connection to a rank that this one watches."""

    def __init__(self, rank: int) -> None:
        self.rank, self.unread, self.has_left = rank, b"", False


def watched_ranks(rank: int, size: int) -> list[int]:
    return [(rank + 2**power) % size for power in range((size - 1).bit_length())]


def _process_namespace() -> str:
    with contextlib.suppress(OSError):
        return discovery.machine() + os.readlink("/proc/self/ns/pid")
    return secrets.token_hex(8)


class Monitor:
    """All ranks construct it together. It lasts until its watchdog is stopped or dropped.

    Args:
        is_local: Whether all ranks share a loopback interface.
        gather: Gives each rank's JSON value. It must need no process group.
    """

    def __init__(
        self, watchdog: Watchdog, size: int, is_local: bool, gather: Callable[[Any], list[Any]]
    ) -> None:
        self._watchdog, self._rank = weakref.ref(watchdog), watchdog.rank
        self._loss: Loss | None = None
        self._has_left = self._is_stopping = False
        self._orders: deque[Callable[[], object]] = deque()
        self._watchers: set[socket.socket] = set()
        self._strangers: dict[socket.socket, tuple[float, bytearray]] = {}
        self._watched: dict[socket.socket, _Watched] = {}
        self._listener = wire.listen(is_local, size)
        self._wake, self._woken = map(wire.not_inherited, socket.socketpair())
        self._selector = selectors.PollSelector()
        try:
            unreached = self._connect(watchdog, gather)
        except BaseException:
            self._close_sockets()
            raise
        self._thread = threading.Thread(target=self._run, name="heterps monitor", daemon=True)
        started(self._thread)
        stop = weakref.finalize(watchdog, self._stop)
        stop.atexit = False
        watchdog.on_close.insert(0, lambda: self._order(self._leave))
        watchdog.on_stop.append(stop)
        watchdog.announce, watchdog.trace = self._announce, self._trace
        if multiprocessing.parent_process():  # A forked one ends with no atexit handlers.
            multiprocessing.util.Finalize(watchdog, self._leave_process, exitpriority=0)
        # Only now, with the thread running, can this rank fail without being taken for dead.
        for rank, error in unreached.items():
            raise wire.fail_to_connect(rank, self._addresses[rank].host, error, watchdog) from error

    def _connect(
        self, watchdog: Watchdog, gather: Callable[[Any], list[Any]]
    ) -> dict[int, OSError]:
        """Returns the ranks that could not be reached, and are not known to be dead."""
        token, namespace = wire.new_token(), _process_namespace()
        own = [*self._listener.getsockname()[:2], token, namespace, os.getpid()]
        self._addresses = addresses = [_Address(*address) for address in gather(own)]
        size, deadline = len(addresses), time.monotonic() + watchdog.seconds
        # A killed process frees its memory before it closes its sockets, and with large tables that
        # takes seconds. It is gone from /proc at once, so each is watched there by a neighbour.
        others = [(self._rank + step) % size for step in range(1, size)]
        near = [rank for rank in others if addresses[rank].namespace == namespace][:1]
        self._neighbours = [rank for rank in near if not is_gone(addresses[rank].process)]
        unreached: dict[int, OSError] = {}
        for rank in {*watched_ranks(self._rank, size), *self._neighbours}:
            try:
                link = wire.connect(*addresses[rank][:2], deadline)
            except OSError as error:
                if addresses[rank].namespace == namespace and is_gone(addresses[rank].process):
                    self._hear(Loss(rank))
                else:
                    unreached[rank] = error
                continue
            self._watched[link] = _Watched(rank)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            for option, value in _KEEPALIVE.items():
                link.setsockopt(socket.IPPROTO_TCP, option, value)
            with contextlib.suppress(OSError):  # The thread finds out why.
                link.sendall(addresses[rank].token.encode(), socket.MSG_NOSIGNAL)
            self._register(link, self._read_status)
        self._register(self._listener, self._accept)
        self._register(self._woken, lambda link: link.recv(64))
        return unreached

    # For other threads.

    def _order(self, action: Callable[[], object]) -> None:
        """Has the thread do it, and waits for that, since the process may end next."""
        done = threading.Event()
        self._orders.extend((action, done.set))
        with contextlib.suppress(OSError):  # It has stopped, or this process is a fork.
            self._wake.send(b".", socket.MSG_NOSIGNAL)
            if self._thread.is_alive() and threading.current_thread() is not self._thread:
                done.wait(_STOP_SECONDS)

    def _announce(self, loss: Loss) -> None:
        self._order(lambda: self._spread(loss))

    def _leave_process(self) -> None:
        if exit_status.has_failed() and (watchdog := self._watchdog()):
            watchdog.announce_exit()
        self._order(self._leave)

    def _stop(self) -> None:
        def stop() -> None:
            self._leave()
            self._is_stopping = True

        if self._thread.ident is not None:
            return self._order(stop)
        stop()  # Python 3.12 starts no thread at exit.
        self._close_sockets()

    def _trace(self, ranks: Sequence[int]) -> str:
        """Names the ranks that a wait for these comes down to, by asking whom they wait for."""
        everyone = [rank for rank in range(len(self._addresses)) if rank != self._rank]
        direct = [rank for rank in ranks if rank != self._rank] or everyone
        queue, seen = deque(direct), {self._rank, *direct}
        busy, silent = list[int](), list[int]()
        deadline = time.monotonic() + _TRACE_SECONDS
        while queue and time.monotonic() < deadline:
            try:
                awaited = self._ask(rank := queue.popleft())["awaited"]
            except (OSError, ValueError):
                silent.append(rank)
                continue
            if awaited is None:
                busy.append(rank)
            else:
                queue += [other for other in awaited or everyone if other not in seen]
                seen.update(awaited or everyone)
        parts = [
            f"{name_ranks(sorted(found))} ({state})"
            for found, state in (
                (busy, "running, but not in this call"),
                (silent, "not answering: busy, paused, cut off or gone"),
            )
            if found
        ]
        return " and for ".join(parts) or name_ranks(direct, "or")

    def _ask(self, rank: int) -> Any:
        host, port, token, *_ = self._addresses[rank]
        with socket.create_connection((host, port), _ANSWER_SECONDS) as link:
            link.sendall(token.encode(), socket.MSG_NOSIGNAL)
            with link.makefile("rb") as lines:
                return json.loads(lines.readline())

    # The thread.

    def _run(self) -> None:
        while not self._is_stopping:
            # A rank says that it leaves before it is gone, so its link is read after this look.
            gone = [rank for rank in self._neighbours if is_gone(self._addresses[rank].process)]
            for key, _ in self._selector.select(0 if gone else _TICK_SECONDS):
                if key.fileobj.fileno() >= 0:  # type: ignore[union-attr]
                    key.data(key.fileobj)
            for link in [link for link, peer in self._watched.items() if peer.rank in gone]:
                self._end_watch(link, is_dead=True)
            self._neighbours = [rank for rank in self._neighbours if rank not in gone]
            for link, (deadline, _) in list(self._strangers.items()):
                if time.monotonic() > deadline:
                    self._drop(link)
            while self._orders:
                self._orders.popleft()()
        self._close_sockets()

    def _register(self, link: socket.socket, read: Callable[[socket.socket], object]) -> None:
        link.setblocking(False)
        self._selector.register(link, selectors.EVENT_READ, read)

    def _drop(self, link: socket.socket) -> None:
        self._watchers.discard(link)
        self._strangers.pop(link, None)
        self._watched.pop(link, None)
        self._selector.unregister(link)
        link.close()

    def _close_sockets(self) -> None:
        own = self._listener, self._wake, self._woken
        wire.close_all([*own, *self._watchers, *self._strangers, *self._watched])

    def _accept(self, listener: socket.socket) -> None:
        try:
            while True:
                link = wire.not_inherited(listener.accept()[0])
                self._strangers[link] = time.monotonic() + wire.GREETING_SECONDS, bytearray()
                self._register(link, self._read_token)
        except BlockingIOError:
            return
        except OSError:  # No descriptor is left, and the listener stays readable.
            time.sleep(_TICK_SECONDS / 10)

    def _read_token(self, link: socket.socket) -> None:
        try:
            data = link.recv(wire.TOKEN_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data or link in self._watchers:
            return self._drop(link)
        (given := self._strangers[link][1]).extend(data)
        if len(given) < wire.TOKEN_BYTES:
            return
        if not hmac.compare_digest(given, self._addresses[self._rank].token.encode()):
            return self._drop(link)
        del self._strangers[link]
        self._watchers.add(link)
        self._send_status([link])

    def _send_status(self, links: Sequence[socket.socket]) -> None:
        """A link carries three short lines at most, so its buffer always has room."""
        watchdog = self._watchdog()
        awaited = watchdog and watchdog.awaited()
        line = json.dumps({"awaited": awaited, "loss": self._loss, "has_left": self._has_left})
        for link in links:
            with contextlib.suppress(OSError):
                link.sendall(line.encode() + b"\n", socket.MSG_NOSIGNAL)

    def _read_status(self, link: socket.socket) -> None:
        peer = self._watched[link]
        try:
            while data := link.recv(2**16):
                *lines, peer.unread = (peer.unread + data).split(b"\n")
                for status in map(json.loads, lines):
                    peer.has_left |= status["has_left"]
                    if status["loss"]:
                        self._hear(Loss(*status["loss"]))
        except BlockingIOError:
            return
        except OSError as error:  # Any error but a reset is silence, which is for the timeout.
            return self._end_watch(link, is_dead=isinstance(error, ConnectionError))
        self._end_watch(link, is_dead=True)

    def _end_watch(self, link: socket.socket, is_dead: bool) -> None:
        peer = self._watched[link]
        self._drop(link)
        if is_dead and not peer.has_left:
            self._hear(Loss(peer.rank))

    def _hear(self, loss: Loss) -> None:
        if self._spread(loss) and (watchdog := self._watchdog()):
            watchdog.hear(loss)

    def _spread(self, loss: Loss) -> bool:
        """Whether it is the first. Later ones follow from that, and are not passed on."""
        if is_first := self._loss is None:
            self._loss = loss
            self._send_status(list(self._watchers))
        return is_first

    def _leave(self) -> None:
        """A watcher that has not been let in yet would take the end of its link for a death."""
        if not self._has_left:
            self._accept(self._listener)
            for link in list(self._strangers):
                self._read_token(link)
            self._has_left = True
            self._send_status(list(self._watchers))
