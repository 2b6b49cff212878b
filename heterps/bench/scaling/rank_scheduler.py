"""Makes ranks that are threads of one process run one at a time, so that each is timed alone.

It stands in for the ways in which ranks wait for each other: the devices' barrier, the hosts'
mailbox and rendezvous, and an all-to-all.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import heterps
from heterps.comm.exchange.peer_link import Barrier
from heterps.comm.job.communicator import job_of
from heterps.comm.job.rendezvous import Mailbox, Rendezvous
from heterps.comm.job.ring import Ring
from heterps.engine import node_plan
from heterps.table.capacity import Capacity

_HEAD_START_CYCLES = 4_000_000  # About 2 ms, which is longer than a host needs for any turn.


def _giving(value: object) -> Callable[..., object]:
    """Unlike a Mock, it does not keep its arguments, among which is each step's output."""
    return lambda *_, **__: value


class RankScheduler:
    """A rank gives up its turn wherever it would wait, and no kernel spins."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._turn, self._own = device, threading.Lock(), threading.local()
        self._shares: dict[int, Sequence[Tensor]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        own = self._own

        def barrier(*_: object, **__: object) -> None:
            self._out_of_turn(meet)()

        def meet() -> None:
            self._synchronize()
            own.mailbox.swap(b"")

        with (
            mock.patch.object(Mailbox, "try_swap", self._out_of_turn(Mailbox.try_swap)),
            mock.patch.object(Rendezvous, "call", self._out_of_turn(Rendezvous.call)),
            mock.patch.object(Ring, "all_to_all", self._out_of_turn(Ring.all_to_all, self._swap)),
            # Each rank would take the headroom that is meant for a whole card.
            mock.patch.object(Capacity, "_spare", _giving(0)),
            mock.patch.object(Barrier, "__call__", barrier),
            mock.patch.object(node_plan, "look_up", _giving(None)),  # A plan holds barriers.
        ):
            yield

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _swap(
        self,
        ring: Ring,
        tensor: Tensor,
        send_counts: list[int] | None = None,
        receive_counts: list[int] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """An all-to-all that stays on the device, and runs during no rank's turn."""

        def meet() -> None:
            self._synchronize()
            ring.all_reduce(torch.zeros(1, device="cpu"))

        sizes = send_counts or [len(tensor) // ring.world_size] * ring.world_size
        self._shares[ring.ranks[ring.rank]] = tensor.split_with_sizes(sizes)
        meet()
        out = torch.cat([self._shares[rank][ring.rank] for rank in ring.ranks], out=out)
        meet()
        return out

    def _out_of_turn(
        self, wait: Callable[..., Any], stand_in: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """Within a turn, `stand_in` takes the place of `wait`."""

        def waiting(*arguments: object, **options: object) -> Any:
            if getattr(self._own, "since", None) is None:
                return wait(*arguments, **options)
            self._give()
            try:
                return (stand_in or wait)(*arguments, **options)
            finally:
                self._take()

        return waiting

    def join(self, communicator: heterps.Communicator) -> None:
        """Each rank's thread calls it first."""
        self._own.mailbox, self._own.seconds = job_of(communicator).mailbox, 0.0

    @contextlib.contextmanager
    def taken(self, on_device: bool = False) -> Iterator[None]:
        """Within the block, ranks may wait for each other in those ways only.

        With `on_device`, a GPU's own time is taken. It idles first, so that the host is ahead.
        """
        self._own.seconds, self._own.by_events = 0.0, on_device and self._device.type == "cuda"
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
        if self._own.by_events:
            torch.cuda._sleep(_HEAD_START_CYCLES)  # noqa: SLF001
            self._own.since = _recorded()
        else:
            self._own.since = time.perf_counter()

    def _give(self) -> None:
        own = self._own
        try:
            if own.by_events:
                end = _recorded()
                self._synchronize()
                own.seconds += own.since.elapsed_time(end) / 1e3
            else:
                own.seconds += time.perf_counter() - own.since
        finally:
            own.since = None
            self._turn.release()


def _recorded() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@contextlib.contextmanager
def without_peers() -> Iterator[None]:
    """For capturing one rank's step: it has no barriers, and each peer says what this rank says.

    On a GPU they would, since a host's notes depend on its batch's size and not on its keys.
    """

    def echo(mailbox: Mailbox, note: bytes, seconds: float) -> list[bytes | str]:
        return [note] * len(mailbox.ranks)

    with (
        mock.patch.object(Mailbox, "try_swap", echo),
        mock.patch.object(Barrier, "__call__", _giving(None)),
    ):
        yield
