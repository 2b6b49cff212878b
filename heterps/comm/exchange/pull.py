"""A batch's pull across ranks, for any number of stores."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from heterps.backend.operands import Absent, Features
from heterps.comm.exchange.exchange import Exchange
from heterps.comm.exchange.trip import Trip
from heterps.table.plan import Batch, Located, Mode, Plan, Pulled, place, read, tally
from heterps.table.store import Store


class Share(NamedTuple):
    """One store's part in a batch. At most `bound` of the keys are its own."""

    store: Store
    features: Features
    bound: int


@dataclass(slots=True, kw_only=True)
class SpreadPlan(Plan):
    """Its target is this rank's distinct keys, which have their rows elsewhere."""

    trip: Trip

    @property
    def owned(self) -> Located:
        return self.trip.targets[self.trip.stores.index(self.target.store)]


def pull_across(
    exchange: Exchange,
    operation: str,
    shares: Sequence[Share],
    batch: Batch,
    mode: Mode,
    out: Tensor,
    absent: Absent,
) -> list[Pulled]:
    """Writes the stores' parts of `out`. A roll call has come before."""
    backend, stores, training = (
        exchange.backend,
        [share.store for share in shares],
        mode is Mode.TRAIN,
    )
    with contextlib.ExitStack() as grouping:
        with exchange.moving(operation):
            placements = [place(store, batch, features, mode) for store, features, _ in shares]
            distinct = [
                exchange.dedup(batch.keys, placement.tables, share.bound)
                for placement, share in zip(placements, shares, strict=True)
            ]
            segments = [
                grouping.enter_context(backend.grouping(its, placement, batch.weights))
                for its, placement in zip(distinct, placements, strict=True)
                if training
            ]
            trip = exchange.route(
                stores, [its.list for its in distinct], grouping if training else None
            )
        if mode.creates:
            with exchange.together(operation):  # A table may fail to grow.
                found = [target.current_rows() for target in trip.targets]
        with exchange.moving(operation):
            if not mode.creates:
                found = [target.store.find(target.keys) for target in trip.targets]
            values = [
                read(backend, source._replace(restore=its.restore), batch, share.features, out)
                for source, its, share in zip(
                    trip.bring_back(found, absent), distinct, shares, strict=True
                )
            ]
    if not training:
        return list(map(Pulled, placements, values))
    with exchange.moving(operation):  # The segments are only now complete.
        plans = []
        for store, its, groups, placement in zip(
            stores, distinct, segments, placements, strict=True
        ):
            tallies = tally(store, its.list, groups, placement, batch.credits)
            plans.append(SpreadPlan(Located(store, its.list), groups, tallies, trip=trip))
            plans[-1].owned.hold()
    return list(map(Pulled, placements, values, plans))
