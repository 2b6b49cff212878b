"""One rank's end of a HeterComm's exchange."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from heterps.backend.exchange import Alarm, Codec, Mover, Phase
from heterps.backend.operands import Bags, Distinct, KeyList, Placement
from heterps.backend.structs import MAX_KEYS
from heterps.comm.exchange.link import DedupCounter, LinkContext, seconds_by_phase, total_bytes
from heterps.comm.exchange.local_storage import LocalStorage
from heterps.comm.exchange.peer_link import PeerLink, lose_peer, open_links
from heterps.comm.exchange.trip import Leg, Trip, push_lanes
from heterps.comm.job.communicator import Communicator, job_of
from heterps.comm.job.rendezvous import Values
from heterps.errors import PeerError, StateError
from heterps.table.plan import describe_features
from heterps.table.site import Site
from heterps.table.store import Store

_CODECS = {None: Codec.EXACT, "bfloat16": Codec.BFLOAT16, "int16": Codec.INT16}


def codec_for(compression: object) -> Codec:
    if not isinstance(compression, str | None) or compression not in _CODECS:
        raise ValueError(f"compression={compression!r} must be None, 'bfloat16' or 'int16'")
    return _CODECS[compression]


@dataclass
class Call:
    """What a rank tells the others at a roll call, and afterwards what each of them told."""

    details: str = ""
    values: Values = ()
    answers: list[Values] = field(default_factory=list)


class Exchange:
    """A call first checks its input in `together`, and then moves data in `moving`."""

    @torch.inference_mode(False)
    def __init__(self, communicator: Communicator, site: Site, codec: Codec) -> None:
        backend, fault, self._background = site.backend, site.fault, site.background
        self.communicator, self.backend, self._fault = communicator, backend, fault
        self._watch = watch = job_of(communicator).watchdog
        self._roll_call = job_of(communicator).rendezvous
        self._name = f"{self._roll_call.number}:"
        self._aborted = self._watch.abort_flag(backend.runtime)
        self._clock = backend.longs(len(Phase)).zero_()
        self._unpooled = describe_features(backend, [], pooled=False)
        self._own_keys = DedupCounter(backend)
        fault.lose_peer = functools.partial(lose_peer, watch)
        fault.knows_of_loss = lambda: watch.reported
        self.storage = LocalStorage(backend, communicator)
        mover = Mover(backend, Alarm(self._aborted.address, fault.words, self._clock.data_ptr()))
        with self.moving("set-up"):
            station = LinkContext(communicator, backend, mover, fault, self.storage)
            self._links, self._fallback = open_links(station, codec)
        self._capturable = all(isinstance(link, PeerLink) for link in self._links)

    # Keeping the ranks in step.

    @contextlib.contextmanager
    def refusing(self, operation: str) -> Iterator[None]:
        """If the block raises, the other ranks raise at their roll call, and all stay in step."""
        try:
            yield
        except Exception as error:
            if self._roll_call.refuse(operation, error):
                self._settle()
            raise

    @contextlib.contextmanager
    def together(self, operation: str, details: str = "") -> Iterator[Call]:
        """Runs a block that needs no peer, and then a roll call. It raises on all ranks or none."""
        call = Call(details)
        with self.refusing(operation):
            self._background.join(moves=False)
            self._fault.check()
            self._watch.check()
            if not self._capturable and self.backend.runtime.capturing():
                raise StateError(
                    f"{operation} cannot be captured in a CUDA graph, since this job's exchange "
                    "waits for counts. That needs one node, with working peer memory"
                )
            yield call
        try:
            call.answers = self._roll_call.call(operation, self._name + call.details, call.values)
        except PeerError:
            self._settle()
            raise

    def _settle(self) -> None:
        """After a call that all ranks gave up, no device may be left in it, or keep its fault."""
        if self._watch.failure is None and not self.backend.runtime.capturing():
            self._fault.check(wait=True)

    def moving(self, operation: str) -> contextlib.AbstractContextManager[None]:
        return self._watch.moving(operation, self.backend.runtime)

    # Moving.

    def dedup(self, keys: Tensor, tables: Tensor, bound: int, groups: bool = True) -> Distinct:
        """Of this rank's own keys."""
        distinct = self._dedup(keys, tables, bound, None, groups)
        self._own_keys.add_distinct(distinct)
        return distinct

    def count_given(self, keys: int) -> None:
        if keys * len(self.communicator.inner.ranks) > MAX_KEYS:
            raise ValueError(
                f"a node's ranks may pass at most {MAX_KEYS:,} keys in all; split them"
            )
        self._own_keys.add_given(keys)

    def _dedup(
        self, keys: Tensor, tables: Tensor, bound: int, exact: Tensor | None, groups: bool
    ) -> Distinct:
        distinct = self.backend.dedup(keys, tables, bound, exact, groups=groups)
        if not self.backend.runtime.spare_bytes:  # On such a device, a wait costs nothing.
            distinct.list.bound = distinct.list.size()
        return distinct

    def route(
        self,
        stores: Sequence[Store],
        lists: Sequence[KeyList],
        grouping: contextlib.ExitStack | None = None,
    ) -> Trip:
        """Takes each store's distinct keys to their owners.

        With `grouping`, the trip can carry rows to the owners once that stack has been closed.
        """
        legs, lanes, most, groups = [], push_lanes(stores), None, grouping is not None
        for link in self._links:
            leg = Leg(link.send_keys(lists, lanes, most), list(lists), [], [])
            for received in leg.crossing.received:
                count = received.bound if self.backend.runtime.spare_bytes else received.size()
                distinct = self._dedup(
                    received.keys[:count], received.tables, count, received.exact, groups
                )
                link.dedup.add_distinct(distinct)
                leg.distinct.append(distinct)
                if grouping is not None:
                    placement = Placement(Bags(count, count), self._unpooled, received.tables, None)
                    grouped = self.backend.grouping(distinct, placement, None)
                    leg.segments.append(grouping.enter_context(grouped))
            legs.append(leg)
            lists, most = [distinct.list for distinct in leg.distinct], leg.crossing.node_bounds
        return Trip(self._roll_call.number, stores, legs)

    def gather(self, number: Tensor) -> Tensor:
        """Each rank's number, which is not negative, as float64 with the same bits on all."""
        numbers = self.backend.longs(self.communicator.world_size).zero_()
        # Such numbers, and NaN above them, are in the same order as their bits.
        numbers[self.communicator.rank] = number.double().abs().view(torch.int64)
        for link in self._links:
            numbers = link.largest(numbers)
        return numbers.view(torch.float64)

    def stats(self) -> dict[str, Any]:
        hops = [link.stats() for link in self._links]

        def moved(between_nodes: bool) -> dict[str, int]:
            return total_bytes(
                [h["bytes_by_rank"] for h in hops if h["between_nodes"] is between_nodes]
            )

        return {
            **self._own_keys.read(),
            "hops": hops,
            "bytes": {"inner": moved(False), "inter": moved(True)},
            "seconds": {**seconds_by_phase(self._clock), "roll_call": self._roll_call.seconds},
            "buffer_bytes": self.storage.size,
            "buffer_growths": self.storage.growths,
            "fallback": self._fallback,
        }

    def close(self) -> None:
        self._links = []
        self.storage.close()
