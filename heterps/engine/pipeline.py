"""The one way through: a lookup is route, locate, pool, and an update is reduce, route, apply.

These functions serve every world size, and every kind of tier. Given a recorder for a backend,
they fill a plan with the launches that they would otherwise make.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend, batch_ops, index_ops, pull_ops, push_ops
from heterps.backend.operands import (
    Absent,
    Bags,
    FeatureList,
    KeyCounts,
    KeyList,
    Located,
    Placement,
    Segments,
    Source,
    Unique,
)
from heterps.engine.growth_failure import without_new_rows
from heterps.engine.route_handle import Payload, RouteHandle
from heterps.engine.router import Router
from heterps.table.group import OwnedKeys, TableGroup, epoch_of, locate_together

# Up to this many keys, a GPU's pool gains by running beside their deduplication. More fill the
# GPU, so nothing is hidden, and each occurrence of a new key would draw its initial value again.
_MOST_POOLED_BY_KEY = 2**18


class Mode(enum.IntEnum):
    """What a lookup does about a key with no row, unless an unknown key takes its place."""

    READ = 0
    """It reads zeros."""
    PREVIEW = 1
    """It reads its initial value."""
    CREATE = 2
    TRAIN = 3
    """It creates the row, and prepares an update."""

    @property
    def absent(self) -> Absent:
        return Absent.INITIAL if self is Mode.PREVIEW else Absent.ZEROS


@dataclass(slots=True)
class Packed:
    """A batch as it is given: feature-major, and contiguous on the device."""

    features: tuple[str, ...]
    samples: int
    keys: Tensor
    lengths: Tensor | None = None
    """None if every bag has one key."""
    weights: Tensor | None = None
    counts: list[int] | None = None
    """Each feature's number of keys, if the host knows it."""
    ends: Tensor | None = None
    """The running totals of `counts`, if the lengths must be checked against them."""


class Batch(NamedTuple):
    """A batch's keys, in bags."""

    keys: Tensor
    bags: Bags
    weights: Tensor | None = None

    @staticmethod
    def of(backend: Backend, packed: Packed, fault: object) -> "Batch":
        """Bad lengths raise the fault, and make it a batch of no keys."""
        count = packed.keys.numel()
        bags = Bags(count, packed.samples)
        if packed.lengths is not None:
            bags = batch_ops.bags(
                backend, packed.lengths, packed.samples, count, packed.ends, fault
            )
        return Batch(packed.keys, bags, packed.weights)

    @staticmethod
    def unbagged(keys: Tensor) -> "Batch":
        return Batch(keys, Bags(keys.numel(), keys.numel()))

    @property
    def learns_weights(self) -> bool:
        return self.weights is not None and self.weights.requires_grad


class GroupInput(NamedTuple):
    """One table group's part in a batch. At most `bound` of the keys are its own."""

    group: TableGroup
    features: FeatureList
    bound: int


@dataclass(slots=True)
class GroupPull:
    """What one table group's part of a lookup leaves for backward. None of it is the caller's."""

    placement: Placement
    values: Tensor | None = None
    """Each position's vector, if the weights need a gradient."""
    unique: Unique | None = None
    segments: Segments | None = None
    key_counts: Tensor | None = None
    """Where the lengths of the segments do not say enough."""

    def payload(self, grad: Tensor) -> Payload:
        assert self.unique is not None
        return Payload(self.unique.list, self.segments, grad, self.key_counts)

    def count_clicks(self, backend: Backend, show_click: Tensor) -> None:
        """`show_click` is [samples, 3]: what each key of a sample adds to its counts."""
        assert self.unique is not None
        assert self.segments is not None
        if self.placement.features is None:  # Its cells name positions.
            bags = self.placement.bag_of
            bags = (
                torch.arange(self.segments.count, device=backend.device) if bags is None else bags
            )
            show_click = show_click[bags % max(len(show_click), 1)]
        cells = self.segments.cells & 0xFFFFFFFF
        by_sample = dataclasses.replace(self.segments, cells=cells, scales=None)
        self.key_counts = push_ops.reduce(backend, self.unique.list, by_sample, show_click, 3)


class Waiting(NamedTuple):
    """The occurrences of keys that an unknown key has replaced, and the way to their owners."""

    route: RouteHandle
    payload: Payload


class Pull(NamedTuple):
    """The table groups that share a route. Their lookups have one only if they need it."""

    parts: list[GroupPull]
    route: RouteHandle | None = None
    waiting: Waiting | None = None

    @property
    def trains(self) -> bool:
        return self.parts[0].segments is not None


def bundles(router: Router, inputs: Sequence[GroupInput], training: bool) -> list[list[GroupInput]]:
    """Groups share each call between ranks, but no gradient follows the route of frozen ones.

    A lone rank takes one group at a time, so that it needs the scratch memory of only one. A
    group whose keys must first be redirected goes by itself too.
    """
    if router.is_alone:
        return [[part] for part in inputs]
    shared: dict[bool, list[GroupInput]] = {True: [], False: []}
    apart = []
    for part in inputs:
        if part.group.redirects[training]:
            apart.append([part])
        else:
            shared[part.group.trainable].append(part)
    return [*filter(None, shared.values()), *apart]


def _place(backend: Backend, part: GroupInput, batch: Batch, trains: bool) -> Placement:
    divides = trains or batch.learns_weights
    return batch_ops.place(
        backend, part.group.address, batch.keys, batch.bags, part.features, divides
    )


def route(
    backend: Backend,
    router: Router,
    inputs: Sequence[GroupInput],
    batch: Batch,
    segmenting: contextlib.ExitStack | None,
    ahead: int | None = None,
) -> Pull:
    """The part of a lookup that depends on its keys alone.

    For training, pass `segmenting`. The segments are complete once that stack has been closed.
    A batch that is `ahead` of its forward has the router's `most_keys` of its own rendezvous there.
    Its weights may yet turn out to need a gradient, and between nodes its route pauses.
    """
    parts, lists, trains, is_ahead = [], [], segmenting is not None, ahead is not None
    for given in inputs:
        part = GroupPull(placement := _place(backend, given, batch, trains or is_ahead))
        part.unique = unique = batch_ops.dedup(
            backend, batch.keys, placement.tables, given.bound, for_segments=trains
        )
        router.count_unique(unique)
        if segmenting is not None:
            part.segments, finishing = batch_ops.segment(backend, unique, placement, batch.weights)
            segmenting.enter_context(finishing)
        parts.append(part)
        lists.append(unique.list)
    groups, most_keys = [given.group for given in inputs], ahead if is_ahead else router.most_keys
    return Pull(parts, router.route(groups, lists, segmenting, most_keys, pauses=is_ahead))


def redirect(
    backend: Backend,
    router: Router,
    operation: str,
    given: GroupInput,
    batch: Batch,
    mode: Mode,
    routed: Pull | None = None,
) -> tuple[Batch, Waiting | None]:
    """The batch, with the unknown key in the place of each key that has no row and is to get none.

    The keys go to their owners, who only say which have a row. In training, the occurrences of
    the others will follow the same route, and count towards their admission.
    """
    group, creates = given.group, mode is not Mode.READ
    waiting = group.counted_apart if mode is Mode.TRAIN else None
    if router.is_alone and waiting is None:
        tables = _place(backend, given, batch, trains=False).tables
        listed = KeyList(batch.keys, tables, batch.keys.numel())
        source = Source(index_ops.find(backend, group.address, group.format, listed))
        keys, _ = pull_ops.redirect(backend, source, batch.keys, tables, creates)
        return batch._replace(keys=keys), None
    with router.moving(operation):
        with contextlib.ExitStack() as stack:
            segmenting = stack if mode is Mode.TRAIN else None
            if routed is None:
                routed = route(backend, router, [given], batch, segmenting)
            elif routed.route:
                routed.route.release()
                router.resume(routed.route, segmenting)
        (part,), handle = routed.parts, routed.route
        assert handle is not None
        assert part.unique is not None
        owned = handle.targets[0].keys
        source = handle.return_found(index_ops.find(backend, group.address, group.format, owned))
        source = source._replace(inverse=part.unique.inverse)
        counted = (part.unique, part.segments) if waiting and part.segments else None
        keys, counts = pull_ops.redirect(
            backend, source, batch.keys, part.placement.tables, creates, counted
        )
        router.count_given(given.bound)  # They are about to be deduplicated again.
    if waiting is None or counts is None:
        return batch._replace(keys=keys), None
    handle.targets = [OwnedKeys(waiting, owned)]
    payload = Payload(part.unique.list, None, counts, counts)
    return batch._replace(keys=keys), Waiting(handle, payload)


def _pool(
    backend: Backend,
    source: Source,
    batch: Batch,
    features: FeatureList,
    part: GroupPull,
    out: Tensor,
    noted: Tensor | None = None,
) -> None:
    count = batch.keys.numel()
    each = Bags(count, count)
    bags, bag_of = (batch.bags, part.placement.bag_of) if features.pooled else (each, None)
    pull_ops.pool(backend, source, bags, features, batch.weights, out, bag_of, noted)
    if batch.learns_weights:
        part.values = backend.floats(count, source.format.dim)
        pull_ops.pool(backend, source, each, features.unpooled(), None, part.values)


def pull(
    backend: Backend,
    router: Router,
    operation: str,
    inputs: Sequence[GroupInput],
    batch: Batch,
    mode: Mode,
    out: Tensor,
    routed: Pull | None = None,
    absent: Absent | None = None,
    is_redirected: bool = False,
) -> Pull:
    """Writes one bundle's part of `out`. A rendezvous has come before, and perhaps a `route`."""
    group = inputs[0].group
    mode = mode if group.trainable else Mode.READ
    if group.redirects[mode is not Mode.READ] and not is_redirected:
        batch, waiting = redirect(backend, router, operation, inputs[0], batch, mode, routed)
        pulled = pull(backend, router, operation, inputs, batch, mode, out, is_redirected=True)
        return pulled._replace(waiting=waiting)
    absent = mode.absent if absent is None else absent
    if router.is_alone and routed is None:  # Only a hop or an update needs unique keys.
        by_key = group.reads_by_key and not inputs[0].features.any_cvm
        if mode < Mode.CREATE:
            return _read_each_position(backend, inputs[0], batch, absent, by_key, out)
        if by_key and mode is Mode.TRAIN and batch.keys.numel() <= _MOST_POOLED_BY_KEY:
            return _read_beside_dedup(backend, router, inputs[0], batch, out)
    with contextlib.ExitStack() as stack:
        segmenting = stack if mode is Mode.TRAIN else None
        with router.moving(operation):
            if routed is None:
                routed = route(backend, router, inputs, batch, segmenting)
            elif routed.route:  # A peer may still be pooling from where the rows will be written.
                routed.route.release()
                router.resume(routed.route, segmenting)
        serve(backend, router, operation, inputs, batch, mode, out, routed, absent)
    return routed


def serve(
    backend: Backend,
    router: Router,
    operation: str,
    inputs: Sequence[GroupInput],
    batch: Batch,
    mode: Mode,
    out: Tensor,
    routed: Pull,
    absent: Absent = Absent.ZEROS,
) -> None:
    """The part of a `pull` that follows its route."""
    assert routed.route is not None
    targets, found = routed.route.targets, None
    creates, failure = mode >= Mode.CREATE, router.growth_failure
    may_wait = not router.is_alone and failure.may_wait(mode is Mode.TRAIN, router.has_tiers)
    if creates and not may_wait:
        with router.together(operation):  # A table may fail to grow.
            found = locate_together(targets, backend)
    with router.moving(operation):
        if creates and may_wait:
            try:
                found = locate_together(targets, backend)
            except Exception as error:
                failure.keep(error)
                found, absent = list(map(without_new_rows, targets)), Absent.INITIAL
        answer(backend, inputs, batch, mode, out, routed, found, absent)
    if creates and may_wait:
        failure.share(router.together, operation)


def answer(
    backend: Backend,
    inputs: Sequence[GroupInput],
    batch: Batch,
    mode: Mode,
    out: Tensor,
    routed: Pull,
    found: list[Located] | None,
    absent: Absent,
) -> None:
    """Returns the rows along the route, and pools them. Unless they are `found`, it reads them."""
    assert routed.route is not None
    if found is None:
        targets = routed.route.targets
        found = [t.group.tiers.read(backend, t.keys, is_unique=True) for t in targets]
    sources = routed.route.return_rows(found, absent)
    for given, part, source in zip(inputs, routed.parts, sources, strict=True):
        assert part.unique is not None
        _pool(
            backend, source._replace(inverse=part.unique.inverse), batch, given.features, part, out
        )
        part.unique.inverse = None
        part.segments = part.segments if mode is Mode.TRAIN else None


def _by_key(backend: Backend, group: TableGroup, keys: KeyList, absent: Absent) -> Source:
    """For a GPU's pool that finds each position's row by itself."""
    return Source(Located(group.address, group.format, keys, backend.new_ints(0)), None, absent)


def _read_each_position(
    backend: Backend, given: GroupInput, batch: Batch, absent: Absent, by_key: bool, out: Tensor
) -> Pull:
    part = GroupPull(_place(backend, given, batch, trains=False))
    keys = KeyList(batch.keys, part.placement.tables, batch.keys.numel())
    if by_key:
        source = _by_key(backend, given.group, keys, absent)
    else:
        source = Source(given.group.tiers.read(backend, keys), None, absent)
    _pool(backend, source, batch, given.features, part, out)
    return Pull([part])


def _read_beside_dedup(
    backend: Backend, router: Router, given: GroupInput, batch: Batch, out: Tensor
) -> Pull:
    """A new key reads the value that its row is about to get, so the pool awaits nothing."""
    group, count = given.group, batch.keys.numel()
    placement = _place(backend, given, batch, trains=True)
    part, noted = GroupPull(placement), backend.scratch(count)
    source = _by_key(backend, group, KeyList(batch.keys, placement.tables, count), Absent.INITIAL)
    with backend.fork() as aside:
        _pool(backend, source, batch, given.features, part, out, noted)
        with aside:
            part.unique = unique = batch_ops.dedup(
                backend, batch.keys, placement.tables, given.bound, inverse=False, for_segments=True
            )
            part.segments = batch_ops.segment_now(backend, unique, placement, batch.weights)
    handle = router.route([group], [unique.list], None, count)
    target = handle.targets[0]
    target.located, target.epoch = group.locate_noted(backend, unique, noted), epoch_of(group)
    return Pull([part], handle)


def find(
    router: Router, operation: str, given: GroupInput, batch: Batch, out: Tensor | None
) -> Tensor:
    """Returns which keys have a row, and writes what each reads to `out`.

    A lone rank may pass no `out`, and then moves no row between tiers.
    """
    group, backend, asked = given.group, given.group.backend, batch.keys
    if group.layout.has_unknown and out is not None:
        batch, _ = redirect(backend, router, operation, given, batch, Mode.READ)
    if router.is_alone:
        part = GroupPull(_place(backend, given, batch, trains=False))
        keys = KeyList(batch.keys, part.placement.tables, batch.keys.numel())
        located = group.index.find(keys) if out is None else group.tiers.read(backend, keys)
        if out is not None:
            _pool(backend, Source(located), batch, given.features, part, out)
        found = located.rows >= 0
    else:
        assert out is not None
        read = operation, [given], batch, Mode.READ, out
        (part,) = pull(backend, router, *read, absent=Absent.MARKED, is_redirected=True).parts
        found = ~out[:, 0].isnan() & (part.placement.tables >= 0)
        out.masked_fill_(~found[:, None], 0)
    return found if batch.keys is asked else found & (batch.keys == asked)


def update(
    backend: Backend, route: RouteHandle, payloads: Sequence[Payload], scale: float, samples: int
) -> None:
    """One update of each key, from the sum of its gradients. `prepare_updates` comes first."""

    def push(target: OwnedKeys, payload: Payload) -> None:
        located, segments = target.locate(), payload.segments
        counts = KeyCounts(payload.counts, segments.starts if segments else None, samples)
        with target.group.counting(located, counts, None):
            if not target.group.counts_only:
                assert segments is not None
                push_ops.push(backend, located, segments, payload.matrix, counts)

    route.send_gradients(backend, payloads, scale, push)
