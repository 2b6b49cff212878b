"""One batch's plan for one store: made by the pull, and used again by the push."""

import enum
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from heterps.backend import Backend, structs
from heterps.backend.operands import (
    Absent,
    Bags,
    Features,
    KeyList,
    Placement,
    Rows,
    Segments,
    Source,
)
from heterps.backend.structs import Feature
from heterps.table.store import Store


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
    each_position = Feature(table=0, column=0, mean=False, source=0)
    listed = [*features, *own, each_position]
    return Features(
        backend.constant(structs.pack_features(listed)),
        count=len(features),
        own_count=len(own) or 1,
        pooled=pooled,
        any_mean=any(feature.mean for feature in own),
        aligned=all(feature.column % 4 == 0 for feature in own),
    )


@dataclass(slots=True)
class Located:
    """Distinct keys, and the rows that they had in some epoch of their store."""

    store: Store
    keys: KeyList
    rows: Rows | None = None
    epoch: int = -1

    def current_rows(self) -> Rows:
        """Finds the rows, and creates the missing ones, if rows may have moved since last time."""
        if self.rows is None or self.epoch != self.store.epoch:
            self.store.relocations += self.rows is not None
            self.rows, self.epoch = self.store.locate(self.keys), self.store.epoch
        return self.rows


@dataclass(slots=True)
class Plan:
    """All that a push needs besides the gradient. It refers to none of the caller's tensors."""

    target: Located
    segments: Segments


@dataclass(slots=True)
class Batch:
    """A batch's keys on the device, in bags."""

    keys: Tensor
    bags: Bags
    weights: Tensor | None = None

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
    backend: Backend, source: Source, batch: Batch, features: Features, out: Tensor
) -> Tensor | None:
    """Pools into `out`. Returns each position's vector, if the weights need a gradient."""
    count = batch.keys.numel()
    bags = batch.bags if features.pooled else Bags(count, count)
    backend.pool(source, bags, features, batch.weights, out)
    if not batch.learns_weights:
        return None
    values = backend.floats(count, source.format.dim)
    backend.pool(source, Bags(count, count), features.unpooled(), None, values)
    return values


def pull(
    store: Store, batch: Batch, features: Features, mode: Mode, bound: int, out: Tensor
) -> Pulled:
    """Writes the store's part of `out`. At most `bound` of the keys belong to the store."""
    backend, placement = store.backend, place(store, batch, features, mode)
    if not mode.creates:
        rows = store.find(KeyList(batch.keys, placement.tables, batch.keys.numel()))
        return Pulled(
            placement, read(backend, Source(rows, None, mode.absent), batch, features, out)
        )
    distinct = backend.dedup(batch.keys, placement.tables, bound)
    target = Located(store, distinct.list)
    grouping = backend.grouping(distinct, placement, batch.weights) if mode is Mode.TRAIN else None
    with grouping or nullcontext() as segments:
        values = read(
            backend, Source(target.current_rows(), distinct.restore), batch, features, out
        )
    return Pulled(placement, values, None if segments is None else Plan(target, segments))


def group_keys(backend: Backend, placement: Placement, keys: Tensor) -> tuple[KeyList, Segments]:
    """The distinct keys and their segments, for a gradient that has a row for each key."""
    distinct = backend.dedup(keys, placement.tables, keys.numel())
    with backend.grouping(distinct, placement, None) as segments:
        return distinct.list, segments
