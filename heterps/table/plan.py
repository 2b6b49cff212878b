"""One batch's plan for one store: made by the pull, and used again by the push."""

import dataclasses
import enum
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend, structs
from heterps.backend.direct import Direct
from heterps.backend.operands import (
    Absent,
    Bags,
    Distinct,
    Features,
    KeyList,
    Placement,
    Rows,
    Segments,
    Source,
    Tally,
)
from heterps.backend.structs import Feature
from heterps.errors import StateError
from heterps.table.store import Store
from heterps.table.tiers.store import fit_together


class Mode(enum.Enum):
    """What a pull does about a key with no row."""

    READ = "reads zeros"
    PREVIEW = "reads its initial value"
    CREATE = "creates its row"
    TRAIN = "creates its row, and prepares a push"

    @property
    def creates(self) -> bool:
        return self is Mode.TRAIN or self is Mode.CREATE

    @property
    def absent(self) -> Absent:
        return Absent.INITIAL if self is Mode.PREVIEW else Absent.ZEROS


def describe_features(backend: Backend, features: Sequence[Feature], pooled: bool) -> Features:
    """`features` has an entry for each feature of the batch, FOREIGN ones included."""
    own = [feature for feature in features if feature.table >= 0] if pooled else []
    each_position = Feature(table=0, column=0, pooling=structs.SUM, source=0)
    listed = [*features, *own, each_position]
    return Features(
        backend.constant(structs.pack_features(listed)),
        count=len(features),
        own_count=len(own) or 1,
        pooled=pooled,
        any_mean=any(feature.pooling == structs.MEAN for feature in own),
        any_cvm=any(feature.pooling == structs.CVM for feature in own),
        aligned=all(feature.column % 4 == 0 for feature in own),
    )


@dataclass(slots=True, weakref_slot=True, eq=False)
class Located:
    """Distinct keys, and the rows that they had in some epoch of their store."""

    store: Store
    keys: KeyList
    rows: Rows | None = None
    epoch: int = -1

    @property
    def stands(self) -> bool:
        store = self.store
        return self.rows is not None and self.epoch == store.epoch and store.keeps(self.rows)

    def current_rows(self) -> Rows:
        """Finds the rows, and creates the missing ones, if rows may have moved since last time."""
        if self.rows is None or not self.stands:
            again = self.rows is not None
            self.store.relocations += again
            self.rows, self.epoch = self.store.locate(self.keys, again), self.store.epoch
        return self.rows

    def hold(self) -> None:
        """Keeps policies from the rows until `release`, or for as long as this lives."""
        if self.store.layout.tally_width:
            self.store.holds.add(self)

    def release(self) -> None:
        self.store.holds.release(self)


def locate_together(targets: Sequence[Located]) -> list[Rows]:
    """Under a budget, one store may take the frames in which another has just located its rows."""
    for _ in range(3):
        found = [target.current_rows() for target in targets]
        if all(target.stands for target in targets):
            return found
        fit_together({target.store: rows for target, rows in zip(targets, found, strict=True)})
    raise StateError("the tables' rows moved each time that they were located; call it again")


def prepare_updates(targets: Sequence[Located]) -> None:
    """Does all of their updates that can fail."""
    for target in targets:
        target.store.expect(target.current_rows())
    if targets and targets[0].store.budget is not None:
        locate_together(targets)


@dataclass(slots=True)
class Plan:
    """All that a push needs besides the gradient. It refers to none of the caller's tensors."""

    target: Located
    segments: Segments
    tallies: Tensor | None = None
    """[keys, the layout's tally_width]. With none, each entry of a segment is one occurrence."""

    @property
    def owned(self) -> Located:
        """The keys of the lookup whose rows this rank holds."""
        return self.target

    def tally_sums(self) -> Tensor | None:
        if self.tallies is None and self.target.store.layout.tally_width:
            return self.segments.starts.diff().float()[:, None]
        return self.tallies

    def uncredited(self) -> "Plan":
        """For a second gradient of the same occurrences."""
        sums = self.tally_sums()
        return self if sums is None else dataclasses.replace(self, tallies=torch.zeros_like(sums))

    def push(self, grad: Tensor, samples: int = 1) -> None:
        """One update of each key. `prepare_updates` comes first."""
        store, rows = self.target.store, self.target.current_rows()
        tally = Tally(self.tallies, self.segments.starts, samples)
        with store.counting(rows, tally, None):
            store.backend.push(rows, self.segments, grad, tally)


@dataclass(slots=True)
class Batch:
    """A batch's keys on the device, in bags."""

    keys: Tensor
    bags: Bags
    weights: Tensor | None = None
    credits: Tensor | None = None
    """[samples, 3]: what each key of a sample adds to its occurrences, show and click."""

    @property
    def learns_weights(self) -> bool:
        return self.weights is not None and self.weights.requires_grad

    @staticmethod
    def unbagged(keys: Tensor) -> "Batch":
        return Batch(keys, Bags(keys.numel(), keys.numel()))


class Pulled(NamedTuple):
    placement: Placement
    values: Tensor | None
    """Each position's vector, if the weights need a gradient."""
    plan: Plan | None = None


def place(store: Store, batch: Batch, features: Features, mode: Mode) -> Placement:
    placement = store.backend.place(store.address, batch.keys, batch.bags, features)
    if features.any_mean and (mode is Mode.TRAIN or batch.learns_weights):
        placement.divisors = store.backend.divisors(placement)
    return placement


def read(
    backend: Backend, source: Source, batch: Batch, placement: Placement, out: Tensor
) -> Tensor | None:
    """Pools into `out`. Returns each position's vector, if the weights need a gradient."""
    count, features = batch.keys.numel(), placement.features
    bags, bag_of = (batch.bags, placement.bag_of) if features.pooled else (Bags(count, count), None)
    backend.pool(source, bags, features, batch.weights, out, bag_of)
    if not batch.learns_weights:
        return None
    values = backend.floats(count, source.format.dim)
    backend.pool(source, Bags(count, count), features.unpooled(), None, values)
    return values


def tally(
    store: Store, keys: KeyList, segments: Segments, placement: Placement, credits: Tensor | None
) -> Tensor | None:
    """A plan's tallies, where its segments' lengths do not say enough."""
    if credits is None or not store.layout.counts_clicks:
        return None
    if not placement.features.pooled:  # Its cells name positions.
        bags = placement.bag_of
        bags = torch.arange(segments.count, device=credits.device) if bags is None else bags
        credits = credits[bags % max(len(credits), 1)]
    by_sample = dataclasses.replace(segments, cells=segments.cells & 0xFFFFFFFF, scales=None)
    return store.backend.reduce(keys, by_sample, credits, credits.shape[1])


class Planned(NamedTuple):
    """The part of a pull that depends on the keys alone."""

    placement: Placement
    distinct: Distinct
    segments: Segments | None
    """For training."""


def plan_ahead(store: Store, batch: Batch, features: Features, bound: int, trains: bool) -> Planned:
    backend, placement = store.backend, place(store, batch, features, Mode.TRAIN)
    distinct = backend.dedup(batch.keys, placement.tables, bound, groups=trains)
    grouping = backend.grouping(distinct, placement, batch.weights) if trains else nullcontext()
    with grouping as segments:
        return Planned(placement, distinct, segments)


def pull(
    store: Store,
    batch: Batch,
    features: Features,
    mode: Mode,
    bound: int,
    out: Tensor,
    planned: Planned | None = None,
) -> Pulled:
    """Writes the store's part of `out`. At most `bound` of the keys belong to the store."""
    backend = store.backend
    placement = planned.placement if planned else place(store, batch, features, mode)
    direct = None if planned or features.any_cvm else store.direct
    if not mode.creates:
        keys = KeyList(batch.keys, placement.tables, batch.keys.numel())
        if direct:
            source = direct.source(store.address, store.format, keys, mode.absent, noting=False)
        elif planned:
            rows = store.read(planned.distinct.list, distinct=True)
            source = Source(rows, planned.distinct.restore, mode.absent)
        else:
            source = Source(store.read(keys), None, mode.absent)
        return Pulled(placement, read(backend, source, batch, placement, out))
    if direct and mode is Mode.TRAIN and batch.keys.numel() <= direct.most_planned:
        values, target, segments = _read_beside_plan(store, direct, batch, placement, bound, out)
    else:
        values, target, segments = _read_by_plan(store, batch, placement, mode, bound, out, planned)
    if segments is None:
        return Pulled(placement, values)
    target.hold()
    tallies = tally(store, target.keys, segments, placement, batch.credits)
    return Pulled(placement, values, Plan(target, segments, tallies))


_Read = tuple[Tensor | None, Located, Segments | None]


def _read_by_plan(
    store: Store,
    batch: Batch,
    placement: Placement,
    mode: Mode,
    bound: int,
    out: Tensor,
    planned: Planned | None,
) -> _Read:
    backend = store.backend
    distinct = planned.distinct if planned else backend.dedup(batch.keys, placement.tables, bound)
    target = Located(store, distinct.list)
    grouping: AbstractContextManager[Segments | None] = nullcontext(planned and planned.segments)
    if mode is Mode.TRAIN and not planned:
        grouping = backend.grouping(distinct, placement, batch.weights)
    with grouping as segments:
        source = Source(target.current_rows(), distinct.restore)
        return read(backend, source, batch, placement, out), target, segments


def _read_beside_plan(
    store: Store, direct: Direct, batch: Batch, placement: Placement, bound: int, out: Tensor
) -> _Read:
    """A new key reads the value that its row is about to get, so the read awaits nothing."""
    backend, count = store.backend, batch.keys.numel()
    keys = KeyList(batch.keys, placement.tables, count)
    source = direct.source(store.address, store.format, keys, Absent.INITIAL, noting=True)
    with direct.fork() as aside:
        values = read(backend, source, batch, placement, out)
        with aside:
            distinct = backend.dedup(batch.keys, placement.tables, bound, restoring=False)
            with backend.grouping(distinct, placement, batch.weights) as segments:
                pass
    rows = store.locate_noted(distinct, source.noted)
    return values, Located(store, distinct.list, rows, store.epoch), segments


def group_keys(backend: Backend, placement: Placement, keys: Tensor) -> tuple[KeyList, Segments]:
    """The distinct keys and their segments, for a gradient that has a row for each key."""
    distinct = backend.dedup(keys, placement.tables, keys.numel())
    with backend.grouping(distinct, placement, None) as segments:
        return distinct.list, segments
