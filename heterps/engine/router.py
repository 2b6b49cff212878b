"""Takes keys to the ranks that own them, and keeps those ranks in step.

A rank that is alone has a router with no links. Its routes then have no hops, and cost nothing.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor

from heterps.backend import batch_ops
from heterps.backend.exchange_ops import Codec, ExchangeKernels, Phase
from heterps.backend.launcher import IN_ORDER
from heterps.backend.operands import (
    Bags,
    KeyList,
    Placement,
    Unique,
)
from heterps.backend.structs import MAX_KEYS
from heterps.comm.exchange import link as links
from heterps.comm.exchange.link import Link
from heterps.comm.exchange.local_storage import LocalStorage
from heterps.comm.exchange.peer_link import PeerLink, lose_peer, open_links
from heterps.comm.job.communicator import Communicator, job_of
from heterps.comm.job.rendezvous import Values
from heterps.engine.loads import Loads
from heterps.engine.route_handle import RoutedHop, RouteHandle, push_channels
from heterps.errors import PeerError, StateError
from heterps.table.context import Context
from heterps.table.group import OwnedKeys, TableGroup

_CODECS = {None: Codec.EXACT, "bfloat16": Codec.BFLOAT16, "int16": Codec.INT16}


def codec_for(compression: object) -> Codec:
    if not isinstance(compression, str | None) or compression not in _CODECS:
        raise ValueError(f"compression={compression!r} must be None, 'bfloat16' or 'int16'")
    return _CODECS[compression]


@dataclasses.dataclass
class Call:
    """What a rank tells the others at a rendezvous. By itself, it is that of a lone rank."""

    details: str = ""
    values: Values = ()
    answers: list[Values] = dataclasses.field(default_factory=list)
    """Afterwards, each rank's values."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.answers = [self.values]


class Router:
    """A call first checks its input in `together`, and then moves data in `moving`."""

    @torch.inference_mode(False)
    def __init__(self, context: Context, communicator: Communicator | None) -> None:
        self._context, self._backend, self._communicator = context, context.backend, communicator
        self.job = job_of(communicator) if communicator else None
        self.is_alone = communicator is None
        self.world_size = communicator.world_size if communicator else 1
        self._links: list[Link] = []
        self.loads = Loads()
        self._fallback: str | None = None
        if communicator is not None:
            self._clock = self._backend.longs(len(Phase)).zero_()
            self._own_keys = links.DedupCounter(self._backend)
            self._storage = LocalStorage(self._backend, communicator)

    @torch.inference_mode(False)
    def connect(self, codec: Codec) -> None:
        """All ranks call it together, before any method that meets them but `refusing`."""
        if self._communicator is None or self.job is None:
            return
        backend, fault, watchdog = self._backend, self._context.fault, self.job.watchdog
        self._name = f"{self.job.rendezvous.number}:"
        self._aborted = watchdog.abort_flag(backend.runtime)
        fault.lose_peer = functools.partial(lose_peer, watchdog)
        fault.knows_of_loss = lambda: watchdog.reported
        kernels = ExchangeKernels(backend, self._aborted.address, fault, self._clock)
        with self.moving("set-up"):
            shared = links.LinkContext(self._communicator, backend, kernels, fault, self._storage)
            self._links, self._fallback = open_links(shared, codec)
        self._capturable = all(isinstance(link, PeerLink) for link in self._links)

    # Keeping the ranks in step.

    @contextlib.contextmanager
    def refusing(self, operation: str) -> Iterator[None]:
        """If the block raises, the other ranks raise at their rendezvous, and all stay in step."""
        try:
            yield
        except Exception as error:
            if self.job is not None and self.job.rendezvous.refuse(operation, error):
                self._drain()
            raise

    def together(self, operation: str, details: str = "") -> AbstractContextManager[Call]:
        """Runs a block that needs no peer, then a rendezvous. It raises on all ranks or none."""
        return Call(details) if self.is_alone else self._rendezvous(operation, Call(details))

    @contextlib.contextmanager
    def _rendezvous(self, operation: str, call: Call) -> Iterator[Call]:
        assert self.job is not None
        with self.refusing(operation):
            self._context.background.join(moves=False)
            self._context.fault.check()
            self.job.watchdog.check()
            if not self._capturable and self._backend.runtime.capturing():
                raise StateError(
                    f"{operation} cannot be captured in a CUDA graph, since this job's exchange "
                    "waits for counts. That needs one node, with working peer memory"
                )
            yield call
        try:
            values = (self.loads.summary, *call.values)
            answers = self.job.rendezvous.call(operation, self._name + call.details, values)
            call.answers = self.loads.compare(operation, answers)
        except PeerError:
            self._drain()
            raise

    def _drain(self) -> None:
        """After a call that all ranks gave up, no device may be left in it, or keep its fault."""
        if self.job and self.job.watchdog.failure is None and not self._backend.runtime.capturing():
            self._context.fault.check(wait=True)

    def moving(self, operation: str) -> AbstractContextManager[None]:
        """A block that peers depend on. An error in it ends the job."""
        return self.job.watchdog.moving(operation, self._backend.runtime) if self.job else IN_ORDER

    # Keys.

    def count_given(self, keys: int) -> None:
        """It comes after the call's rendezvous, since a call may start again until then."""
        if not self.is_alone:
            self._own_keys.add_given(keys)

    def check_count(self, keys: int) -> None:
        if self._communicator and keys * len(self._communicator.inner.ranks) > MAX_KEYS:
            raise ValueError(
                f"a node's ranks may pass at most {MAX_KEYS:,} keys in all; split them"
            )

    def count_unique(self, unique: Unique) -> None:
        """Of the keys that this rank was given."""
        if not self.is_alone:
            self._own_keys.add_unique(self._tightened(unique))

    def _tightened(self, unique: Unique) -> Unique:
        if not self._backend.runtime.spare_bytes:  # On such a device, a wait costs nothing.
            unique.list.bound = unique.list.size()
        return unique

    def route(
        self,
        groups: Sequence[TableGroup],
        lists: Sequence[KeyList],
        segmenting: contextlib.ExitStack | None = None,
    ) -> RouteHandle:
        """Takes each group's unique keys to their owners.

        With `segmenting`, rows can follow them once that stack has been closed.
        """
        hops, bounds, backend = [], None, self._backend
        for link in self._links:
            hop = RoutedHop(link.send_keys(lists, push_channels(groups), bounds), [*lists], [], [])
            for received in hop.link.received:
                count = received.bound if backend.runtime.spare_bytes else received.size()
                keys, tables, exact = received.keys[:count], received.tables, received.exact
                unique = batch_ops.dedup(
                    backend, keys, tables, count, exact, for_segments=segmenting is not None
                )
                link.dedup.add_unique(self._tightened(unique))
                hop.unique.append(unique)
                if segmenting is not None:
                    placement = Placement(Bags(count, count), tables)
                    segments, finishing = batch_ops.segment(backend, unique, placement)
                    segmenting.enter_context(finishing)
                    hop.segments.append(segments)
            hops.append(hop)
            lists, bounds = [unique.list for unique in hop.unique], hop.link.node_bounds
        number = self.job.rendezvous.number if self.job else 0
        return RouteHandle(number, hops, list(map(OwnedKeys, groups, lists)))

    # Numbers.

    def gather(self, number: Tensor) -> Tensor:
        """Each rank's number, which is not negative, as float64 with the same bits on all."""
        if self._communicator is None:
            return number.double().view(1)
        numbers = self._backend.longs(self.world_size).zero_()
        # Such numbers, and NaN above them, are in the same order as their bits.
        numbers[self._communicator.rank] = number.double().abs().view(torch.int64)
        for link in self._links:
            numbers = link.largest(numbers)
        return numbers.view(torch.float64)

    def stats(self) -> dict[str, Any] | None:
        if self.job is None:
            return None
        hops = [link.stats() for link in self._links]

        def moved(between_nodes: bool) -> dict[str, int]:
            chosen = [hop["bytes_by_rank"] for hop in hops if hop["between_nodes"] is between_nodes]
            return links.total_bytes(chosen)

        seconds = links.seconds_by_phase(self._clock) | {"roll_call": self.job.rendezvous.seconds}
        return {
            **self._own_keys.read(),
            "hops": hops,
            "bytes": {"inner": moved(False), "inter": moved(True)},
            "seconds": seconds,
            "buffer_bytes": self._storage.size,
            "buffer_growths": self._storage.growths,
            "fallback": self._fallback,
        }

    def close(self) -> None:
        self._links = []
        self.loads.replaced = {}
        if not self.is_alone:
            self._storage.close()
