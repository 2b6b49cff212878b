"""Makes ranks that are threads of one process run one at a time, so that each is timed alone.

It stands in for the two ways in which a node's ranks wait for each other: the devices' barrier, and
the hosts' mailbox.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from unittest import mock

import torch

import heterps
from heterps.comm.exchange.peer_link import Barrier
from heterps.comm.job.communicator import job_of
from heterps.comm.job.rendezvous import Mailbox


class RankScheduler:
    """A rank gives up its turn wherever it would wait, and no kernel spins."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._turn, self._own = device, threading.Lock(), threading.local()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        try_swap, own = Mailbox.try_swap, self._own

        def swap(mailbox: Mailbox, note: bytes, seconds: float) -> list[bytes | str]:
            if getattr(own, "since", None) is None:
                return try_swap(mailbox, note, seconds)
            self._give()
            try:
                return try_swap(mailbox, note, seconds)
            finally:
                self._take()

        def barrier(*_: object, **__: object) -> None:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            own.mailbox.swap(b"")

        with (
            mock.patch.object(Mailbox, "try_swap", swap),
            mock.patch.object(Barrier, "__call__", barrier),
        ):
            yield

    def join(self, communicator: heterps.Communicator) -> None:
        """Each rank's thread calls it first."""
        self._own.mailbox, self._own.seconds = job_of(communicator).mailbox, 0.0

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Within the block, ranks may wait for each other in those two ways only."""
        self._own.seconds = 0.0
        self._take()
        try:
            yield
        finally:
            self._give()

    @property
    def held_us(self) -> float:
        """This rank's turns in its last block, together."""
        return float(1e6 * self._own.seconds)

    def _take(self) -> None:
        self._turn.acquire()
        self._own.since = time.perf_counter()

    def _give(self) -> None:
        self._own.seconds += time.perf_counter() - self._own.since
        self._own.since = None
        self._turn.release()


@contextlib.contextmanager
def without_peers() -> Iterator[None]:
    """For capturing one rank's step: it has no barriers, and each peer says what this rank says.

    On a GPU they would, since a host's notes depend on its batch's size and not on its keys.
    """

    def echo(mailbox: Mailbox, note: bytes, seconds: float) -> list[bytes | str]:
        return [note] * len(mailbox.ranks)

    with (
        mock.patch.object(Mailbox, "try_swap", echo),
        mock.patch.object(Barrier, "__call__", return_value=None),
    ):
        yield
