"""Takes keys to the ranks that own them, and keeps those ranks in step.

A rank that is alone has a router with no links. Its routes then have no hops, and cost nothing.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, cast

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
from heterps.comm.exchange.capacities import Sizing
from heterps.comm.exchange.collective_link import CollectiveLink
from heterps.comm.exchange.link import Link, LinkHandle
from heterps.comm.exchange.local_storage import LocalStorage
from heterps.comm.exchange.peer_link import PeerLink, lose_peer, open_links
from heterps.comm.job.communicator import Communicator, job_of
from heterps.comm.job.rendezvous import Values
from heterps.engine.growth_failure import GrowthFailure
from heterps.engine.loads import Loads
from heterps.engine.route_handle import Pause, RoutedHop, RouteHandle, push_channels
from heterps.errors import PeerError, StateError
from heterps.table.context import Context
from heterps.table.group import OwnedKeys, TableGroup

_CODECS = {None: Codec.EXACT, "bfloat16": Codec.BFLOAT16, "int16": Codec.INT16}
_NO_KEYS = -1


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
        self.crosses_nodes = communicator is not None and len(communicator.topology.nodes) > 1
        self.has_tiers = context.tiered
        """On any rank."""
        self.most_keys, self._announced = 0, _NO_KEYS
        """That any rank has announced, in the latest call that has keys."""
        self.only_link: PeerLink | None = None
        """Set if all ranks are one hop apart through peer memory, so that a plan can hold it."""
        self.growth_failure, self._routes = GrowthFailure(context), 0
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
        kernels = self._kernels = ExchangeKernels(
            backend, self._aborted.address, fault, self._clock
        )
        with self.moving("set-up"):
            shared = links.LinkContext(self._communicator, backend, kernels, fault, self._storage)
            self._links, self._fallback = open_links(shared, codec)
            self.has_tiers = any(self.job.gather(self.has_tiers))
        if not (self.crosses_nodes or self.has_tiers or self._fallback) and len(self._links) == 1:
            self.only_link = cast(PeerLink, self._links[0])
        self._outward = self.job.routes.outward_hops(self._communicator.rank)
        self._uncapturable = self._fallback and "peer memory does not work"
        if self.crosses_nodes and self.job.library_for(backend.device) == "gloo":
            self._uncapturable = "gloo carries it between nodes"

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
        self._announced = _NO_KEYS
        with self.refusing(operation):
            self._context.background.join(moves=False)
            self._context.fault.check()
            self.job.watchdog.check()
            if self._uncapturable and self._backend.runtime.capturing():
                raise StateError(
                    f"{operation} cannot be captured in a CUDA graph, since this job's exchange "
                    f"waits for the host: {self._uncapturable}"
                )
            yield call
        try:
            values = (self.loads.summary, self._announced, *call.values)
            answers = self.job.rendezvous.call(operation, self._name + call.details, values)
            answers = self.loads.compare(operation, answers)
            call.answers = [answer[1:] for answer in answers]
            if (most_keys := max(answers)[0]) != _NO_KEYS:
                self.most_keys = most_keys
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

    def announce(self, keys: int, is_checked_ahead: bool = False) -> None:
        """Gives this rank's count of keys, within `together`.

        It `is_checked_ahead` if `prepare_replay()` would see whether a replay's keys fit.
        """
        if self._communicator and keys * len(self._communicator.inner.ranks) > MAX_KEYS:
            raise ValueError(
                f"a node's ranks may pass at most {MAX_KEYS:,} keys in all; split them"
            )
        if self.crosses_nodes and not is_checked_ahead and self._backend.runtime.capturing():
            raise StateError(
                "this call cannot be captured in a CUDA graph between nodes, since nothing would "
                "check that a replay's keys fit the graph; capture only training steps of a "
                "module that has a heterps.Optimizer"
            )
        self._announced = keys

    def count_unique(self, unique: Unique) -> None:
        """Of the keys that this rank was given."""
        if not self.is_alone:
            self._count(self._own_keys, unique)

    def _count(self, counter: links.DedupCounter, unique: Unique) -> None:
        backend = self._kernels.backend
        if not (backend.runtime.spare_bytes or backend.records):  # There, a wait costs nothing.
            unique.list.bound = unique.list.size()
        self._kernels.add_count(counter.unique, unique.list)

    def count_route(self) -> int:
        """Its number, which is the same on all ranks."""
        self._routes += 1
        return self._routes

    def route(
        self,
        groups: Sequence[TableGroup],
        lists: Sequence[KeyList],
        segmenting: contextlib.ExitStack | None,
        most_keys: int | None,
        pauses: bool = False,
    ) -> RouteHandle:
        """Takes each group's unique keys to their owners, or if it `pauses` to the network.

        With `segmenting`, rows can follow them once that stack has been closed. `most_keys` is
        that of the rendezvous at which they were announced, or None for those of several lookups.
        """
        number = 0 if self.job and self._kernels.backend.records else self.count_route()
        route = RouteHandle(number, [], list(map(OwnedKeys, groups, lists)))
        if self.is_alone:
            return route
        addresses = tuple(group.sized_as for group in groups)
        sizing = Sizing(addresses, segmenting is not None, most_keys)
        self._follow(route, self._links[: self._outward], sizing, segmenting)
        if self.crosses_nodes:
            link, lists = self._between_nodes(), [target.keys for target in route.targets]
            route.pause = Pause(sizing, link.partition(lists, sizing) if link else None)
        if not pauses:
            self.resume(route, segmenting)
        return route

    def resume(self, route: RouteHandle, segmenting: contextlib.ExitStack | None) -> None:
        """Takes a route that may have paused to its end."""
        if route.pause is None:
            return
        (sizing, transfer), route.pause = route.pause, None
        if (link := self._between_nodes()) and transfer:
            self._add_hop(route, link, link.receive(transfer), segmenting)
        self._follow(route, self._links[len(route.hops) :], sizing, segmenting)

    def _between_nodes(self) -> CollectiveLink | None:
        found = (link for link in self._links if link.between_nodes)
        return cast(CollectiveLink | None, next(found, None))

    def _follow(
        self,
        route: RouteHandle,
        links: Sequence[Link],
        sizing: Sizing,
        segmenting: contextlib.ExitStack | None,
    ) -> None:
        for link in links:
            lists = [target.keys for target in route.targets]
            bounds = route.hops[-1].link.node_bounds if route.hops else None
            handle = link.send_keys(lists, push_channels(route.groups), bounds, sizing)
            self._add_hop(route, link, handle, segmenting)

    def _add_hop(
        self,
        route: RouteHandle,
        link: Link,
        handle: LinkHandle,
        segmenting: contextlib.ExitStack | None,
    ) -> None:
        backend = self._kernels.backend
        hop = RoutedHop(handle, [target.keys for target in route.targets], [], [])
        for target, received in zip(route.targets, handle.received, strict=True):
            tables, count, trains = received.tables, received.bound, segmenting is not None
            unique = batch_ops.dedup(
                backend, received.keys, tables, count, received.exact, for_segments=trains
            )
            self._count(link.dedup, unique)
            hop.unique.append(unique)
            target.keys = unique.list
            if segmenting is not None:
                placement = Placement(Bags(count, count), tables)
                segments, finishing = batch_ops.segment(backend, unique, placement)
                segmenting.enter_context(finishing)
                hop.segments.append(segments)
        route.hops.append(hop)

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
        self._links, self.only_link = [], None
        self.loads.replaced = {}
        if not self.is_alone:
            self._storage.close()
