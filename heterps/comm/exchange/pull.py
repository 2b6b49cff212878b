"""A batch's pull across ranks, for any number of stores."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from heterps.backend.operands import Absent, Features
from heterps.comm.exchange.exchange import Exchange
from heterps.comm.exchange.trip import Trip
from heterps.table.plan import Batch, Located, Mode, Plan, Pulled, place, read
from heterps.table.store import Store


class Share(NamedTuple):
    """One store's part in a batch. At most `bound` of the keys are its own."""

    store: Store
    features: Features
    bound: int


@dataclass(slots=True)
class SpreadPlan(Plan):
    """Its target is this rank's distinct keys, which have their rows elsewhere."""

    trip: Trip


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
            pulls = []
            for at, source in enumerate(trip.bring_back(found, absent)):
                source = source._replace(restore=distinct[at].restore)
                values = read(backend, source, batch, shares[at].features, out)
                own = Located(stores[at], distinct[at].list)
                plan = SpreadPlan(own, segments[at], trip) if training else None
                pulls.append(Pulled(placements[at], values, plan))
            return pulls
