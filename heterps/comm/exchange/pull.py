"""A batch's pull across ranks, for any number of stores."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from heterps.backend.operands import Absent, Distinct, Features, Placement, Segments
from heterps.comm.exchange.exchange import Exchange
from heterps.comm.exchange.trip import Trip
from heterps.table.plan import (
    Batch,
    Located,
    Mode,
    Plan,
    Pulled,
    locate_together,
    place,
    read,
    tally,
)
from heterps.table.store import Store


class Share(NamedTuple):
    """One store's part in a batch. At most `bound` of the keys are its own."""

    store: Store
    features: Features
    bound: int


def by_trainable(shares: Sequence[Share]) -> list[tuple[bool, list[Share]]]:
    """Frozen stores make a trip of their own, which no gradient follows."""
    groups = ((kind, [s for s in shares if s.store.trainable is kind]) for kind in (True, False))
    return [(kind, chosen) for kind, chosen in groups if chosen]


@dataclass(slots=True, kw_only=True)
class SpreadPlan(Plan):
    """Its target is this rank's distinct keys, which have their rows elsewhere."""

    trip: Trip

    @property
    def owned(self) -> Located:
        return self.trip.targets[self.trip.stores.index(self.target.store)]


class Routed(NamedTuple):
    """The part of a pull that depends on the keys alone. The lists are by store."""

    placements: list[Placement]
    distinct: list[Distinct]
    segments: list[Segments]
    trip: Trip


def _route(
    exchange: Exchange,
    shares: Sequence[Share],
    batch: Batch,
    mode: Mode,
    grouping: contextlib.ExitStack | None,
) -> Routed:
    """The segments, which are for training, are complete once `grouping` has been closed."""
    placements = [place(store, batch, features, mode) for store, features, _ in shares]
    distinct = [
        exchange.dedup(batch.keys, placement.tables, share.bound, groups=grouping is not None)
        for placement, share in zip(placements, shares, strict=True)
    ]
    segments = [
        grouping.enter_context(exchange.backend.grouping(its, placement, batch.weights))
        for its, placement in zip(distinct, placements, strict=True)
        if grouping is not None
    ]
    stores, lists = [share.store for share in shares], [its.list for its in distinct]
    return Routed(placements, distinct, segments, exchange.route(stores, lists, grouping))


def route_ahead(
    exchange: Exchange, operation: str, shares: Sequence[Share], batch: Batch, trains: bool
) -> Routed:
    """For a later `pull_across`. A roll call has come before."""
    with exchange.moving(operation), contextlib.ExitStack() as grouping:
        routed = _route(exchange, shares, batch, Mode.TRAIN, grouping if trains else None)
        routed.trip.release()
    return routed


def pull_across(
    exchange: Exchange,
    operation: str,
    shares: Sequence[Share],
    batch: Batch,
    mode: Mode,
    out: Tensor,
    absent: Absent,
    routed: Routed | None = None,
) -> list[Pulled]:
    """Writes the stores' parts of `out`. A roll call has come before."""
    backend, training = exchange.backend, mode is Mode.TRAIN
    with contextlib.ExitStack() as grouping:
        with exchange.moving(operation):
            if routed is None:
                routed = _route(exchange, shares, batch, mode, grouping if training else None)
            else:  # A peer may still be pooling from where the rows will be written.
                routed.trip.release()
        placements, distinct, segments, trip = routed
        if mode.creates:
            with exchange.together(operation):  # A table may fail to grow.
                found = locate_together(trip.targets)
        with exchange.moving(operation):
            if not mode.creates:
                found = [target.store.read(target.keys, distinct=True) for target in trip.targets]
            values = [
                read(backend, source._replace(restore=its.restore), batch, placement, out)
                for source, its, placement in zip(
                    trip.bring_back(found, absent), distinct, placements, strict=True
                )
            ]
    if not training:
        return list(map(Pulled, placements, values))
    with exchange.moving(operation):  # The segments are only now complete.
        plans = []
        for store, its, groups, placement in zip(
            trip.stores, distinct, segments, placements, strict=True
        ):
            tallies = tally(store, its.list, groups, placement, batch.credits)
            plans.append(SpreadPlan(Located(store, its.list), groups, tallies, trip=trip))
            plans[-1].owned.hold()
    return list(map(Pulled, placements, values, plans))
