"""Plans: a lookup's launches and its update's, worked out once and then run in one native call."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from heterps.backend import Program, batch_ops
from heterps.backend.launcher import (
    FRESH_BYTES,
    IN_ORDER,
    Address,
    Buffer,
    ConstantCache,
    Recorder,
    Symbol,
)
from heterps.backend.operands import Bags, Feature, FeatureList
from heterps.backend.structs import CVM, FOREIGN, MAX_KEYS, POOLINGS, SUM
from heterps.engine import pipeline
from heterps.engine.engine import Engine
from heterps.engine.pipeline import Batch, GroupInput, Mode, Packed, Pull
from heterps.engine.table_set import runs_without
from heterps.table.config import CVM_COLUMNS, TableConfig
from heterps.table.context import Fault
from heterps.table.group import OwnedKeys, TableGroup, epoch_of

# The parameters of a plan's programs. Those before _SAMPLES serve one run. Each table group's
# count of keys follows _KEY_COUNT. Then come a subclass's own, and the blocks of the workspace.
(_SCRATCH, _MATRIX, _KEYS, _LENGTHS, _ENDS, _WEIGHTS, _FAULT_WORD, _FAULT_MIRROR) = range(8)
_SAMPLES, _BAG_COUNT, _KEY_COUNT = range(8, 11)
_NO_RUN = [None] * _SAMPLES

# A plan serves all counts that are equal once they are rounded up: to a power of two if they are
# small, and else to this many leading bits.
_SMALL_COUNT, _COUNT_BITS = 2048, 4
_MOST_PLANS = 256
# Recording takes as long as a few lookups, so a full cache takes in only one of this many misses.
_MISSES_A_PLAN = 16

frozen_state = attrgetter("trainable", "redirects")
"""What freezing tables changes about the launches of a group's lookups."""


@functools.lru_cache
def rounded_up(count: int) -> int:
    if count <= _SMALL_COUNT:
        return max(1 << (count - 1).bit_length(), 16)
    dropped = count.bit_length() - _COUNT_BITS
    return min(-(-count >> dropped) << dropped, MAX_KEYS)


def missing_feature(feature: str, present: Collection[str]) -> ValueError:
    return ValueError(f"the batch lacks the feature {feature!r}; it has {list(present)}")


class _GroupFeatures(NamedTuple):
    group: TableGroup
    features: FeatureList
    sources: list[int]
    """The places of its own features in the batch."""


class Lookup:
    """What one forward leaves for its output, for backward and for the step.

    After a plan's run, that is only the plan's `parameters`, which hold its workspace. Tensors are
    made of those when something other than the planned update needs them.
    """

    plan: "StepPlan | None" = None
    parameters: list[Any]
    epochs: list[object]
    trains = False
    pinned: Sequence[OwnedKeys] = ()
    samples: tuple[int, int] | None = None
    """Its module's number and its count of samples, if a rule needs them."""
    recorded_at = -1
    """The accumulator's count of discards, when it last had this lookup's gradient."""

    bags: Bags | None = None
    """Unless they are in the plan's workspace."""
    route_number = 0

    @staticmethod
    def of(bags: Bags, pulls: list[Pull]) -> "Lookup":
        """One that was made launch by launch."""
        lookup = Lookup()
        lookup.bags, lookup.pulls, lookup.trains = bags, pulls, any(p.trains for p in pulls)
        return lookup

    def lazy_bags(self) -> Callable[[], Bags]:
        """For an output that has no pooling. It keeps none of the other buffers alive."""
        if (bags := self.bags) is not None:
            return lambda: bags
        assert self.plan is not None
        return functools.partial(bind, self.plan.bags, self.parameters[: self.plan.bags_end], {})

    @functools.cached_property
    def pulls(self) -> list[Pull]:
        assert self.plan is not None
        pulls: list[Pull] = bind(self.plan.pulls, self.parameters, {})
        for target, epoch in zip(_targets(pulls), self.epochs, strict=True):
            target.epoch = epoch
        return pulls

    def count_and_pin(self, show_click: Tensor | None) -> None:
        """Keeps policies from the rows until they are released, or for as long as this lives."""
        parts = [part for pull in self.pulls if pull.trains for part in pull.parts]
        for part, target in zip(parts, _targets(self.pulls), strict=True):
            if target.group.layout.counts_width:
                self.pinned = [*self.pinned, target]
                target.group.pinned.add(target)
            if target.group.layout.counts_clicks and show_click is not None:
                part.count_clicks(target.group.backend, show_click)


def _targets(pulls: Sequence[Pull]) -> list[OwnedKeys]:
    return [target for pull in pulls if pull.trains and pull.route for target in pull.route.targets]


def bind(item: Any, parameters: list[Any], done: dict[int, Any]) -> Any:
    """A copy of recorded operands, with the tensors and the counts of one run."""
    kind = type(item)
    if kind is Symbol:
        return parameters[item.parameter]
    if kind is Address:
        return parameters[item.parameter].data_ptr() + item.offset
    if id(item) in done:
        return done[id(item)]
    if kind is Buffer:
        shape = [parameters[n.parameter] if type(n) is Symbol else n for n in item.shape]
        block, strides = parameters[item.parameter], (item.row_stride, 1)[-len(shape) :]
        bound = block.view(item.dtype).as_strided(
            shape, strides, item.offset // item.dtype.itemsize
        )
    elif kind is list:
        bound = [bind(each, parameters, done) for each in item]
    elif kind is dict:
        bound = {name: bind(each, parameters, done) for name, each in item.items()}
    elif hasattr(kind, "__match_args__"):  # A dataclass or a NamedTuple.
        fields = map(item.__getattribute__, kind.__match_args__)
        bound = kind(*[None if each is None else bind(each, parameters, done) for each in fields])
    else:
        return item
    done[id(item)] = bound
    return bound


class StepPlan:
    """The launches of one kind of lookup, and of its update, for all of a module's table groups.

    It is recorded for the largest `counts` that it serves: of samples, of keys, and of the keys of
    any one group. Each run is given the true ones.
    """

    own_parameters = 0

    def __init__(
        self,
        planner: "StepPlanner",
        packed: Packed,
        mode: Mode,
        counts: tuple[int, int, int],
        dtype: torch.dtype,
    ) -> None:
        engine, by_group = planner.engine, planner.by_group(packed.features)
        self._backend, self._runtime = engine.backend, engine.backend.runtime
        self._all_groups, self._width, self._pooled = engine.groups, planner.width, planner.pooled
        self._by_group = by_group  # The launches point into its lists of features.
        self._sources = [part.sources for part in by_group]
        samples, keys = Symbol(counts[0], _SAMPLES), Symbol(counts[1], _KEY_COUNT)
        bags = Symbol(samples * len(packed.features), _BAG_COUNT)

        def given(parameter: int, like: Tensor | None, *shape: int) -> Any:
            if like is None:
                return None
            buffer = Buffer(Address(0, parameter), like.dtype, *shape)
            buffer.requires_grad = like.requires_grad
            return buffer

        self._engine, self._own_start = engine, _KEY_COUNT + 1 + len(by_group)
        recorder = Recorder(self._backend, self._own_start + self.own_parameters)
        symbolic = Packed(packed.features, samples, given(_KEYS, packed.keys, keys))
        symbolic.lengths = given(_LENGTHS, packed.lengths, bags)
        symbolic.weights = given(_WEIGHTS, packed.weights, keys)
        symbolic.ends = given(_ENDS, packed.ends)
        inputs = [
            GroupInput(group, features, Symbol(counts[2], parameter))
            for parameter, (group, features, _) in enumerate(by_group, _KEY_COUNT + 1)
        ]
        rows = samples if self._pooled else keys
        out = cast(Tensor, Buffer(Address(0, _MATRIX), dtype, rows, self._width))
        self._record(recorder, symbolic, inputs, mode, out)
        self._forward, self._updates = recorder, dict[object, Recorder]()

        self.trained = [target.group for target in _targets(self.pulls)]
        # A GPU cannot stop for want of room, so the host's bound must show that there is enough.
        self._inserting = [
            (
                at,
                part.group.capacity.takes if self._backend.is_gpu else None,
                part.group.index.occupancy,
            )
            for at, part in enumerate(by_group)
            if part.group in self.trained and part.group.creates_rows
        ]
        self._new_block: Callable[[int], Tensor] = self._backend.new_ints
        self._new_output: Callable[..., Tensor] = self._backend.allocators[dtype]
        if self._runtime.is_host and dtype.itemsize * rows * self._width >= FRESH_BYTES:
            self._new_output = functools.partial(self._backend.floats, dtype=dtype)

    def _recording(self, recorder: Recorder) -> AbstractContextManager[None]:
        """Within it, the router's launches go to the recorder too."""
        return IN_ORDER

    def _record(
        self, recorder: Recorder, packed: Packed, inputs: list[GroupInput], mode: Mode, out: Tensor
    ) -> None:
        fault = {"word": Address(0, _FAULT_WORD), "mirror": Address(0, _FAULT_MIRROR)}
        batch, router = Batch.of(recorder, packed, fault), self._engine.router
        self.bags, self.bags_end = batch.bags, 0 if self._pooled else recorder.end_block()
        self.pulls = [
            pipeline.pull(recorder, router, "", bundle, batch, mode, out)
            for bundle in pipeline.bundles(router, inputs, mode is not Mode.READ)
        ]

    def _has_room(self, bounds: Sequence[int]) -> bool:
        for at, takes, occupancy in self._inserting:
            if takes is None:
                occupancy.offered += bounds[at]
            elif not takes(bounds[at]):
                return False
        return True

    def _parameters(self, packed: Packed, out: Tensor, fault: Fault, rest: list[Any]) -> list[Any]:
        new_ints, recorded, samples = self._new_block, self._forward, packed.samples
        return [
            recorded.scratch_size and new_ints(recorded.scratch_size), out, packed.keys,
            packed.lengths, packed.ends, packed.weights, fault.word, fault.mirror, samples,
            samples * len(packed.features), packed.keys.numel(), *rest,
            *map(new_ints, recorded.block_sizes),
        ]  # fmt: skip

    def _lookup(self, parameters: list[Any]) -> Lookup:
        parameters[:_SAMPLES] = _NO_RUN
        lookup = Lookup()
        lookup.plan, lookup.parameters, lookup.trains = self, parameters, bool(self.trained)
        lookup.epochs = list(map(epoch_of, self.trained))
        return lookup

    def forward(self, packed: Packed, fault: Fault) -> tuple[Tensor, Lookup] | None:
        """The output, or None if a table must first grow, or the host must wait to find out."""
        count, counts = packed.keys.numel(), packed.counts
        if counts is None:
            bounds = [count] * len(self._sources)
        else:
            bounds = [sum(map(counts.__getitem__, sources)) for sources in self._sources]
        if not self._has_room(bounds):
            return None
        out = self._new_output(packed.samples if self._pooled else count, self._width)
        parameters = self._parameters(packed, out, fault, bounds)
        is_done = self.run(self._forward.program, parameters)
        if fault.seen[0]:
            fault.check()
        return (out, self._lookup(parameters)) if is_done else None

    def prepare_update(
        self, lookup: Lookup, grad: Tensor, idle: frozenset[str] | None
    ) -> "tuple[Program, list[Any]] | None":
        """What `update` takes, or None if the rows have moved or the tables have policies.

        The last update of a step also ends it, for all tables but the `idle` ones.
        """
        if lookup.epochs != list(map(epoch_of, self.trained)):
            return None
        form = grad.dtype, grad.stride(0), grad.data_ptr() % 16, len(self._all_groups), idle
        if (recorded := self._updates.get(form)) is None:
            if any(group.layout.counts_width for group in self._all_groups):
                return None
            if len(self._updates) >= _MOST_PLANS:
                self._updates.clear()
            recorded = self._updates[form] = self._record_update(*form)
        scratch = recorded.scratch_size and self._new_block(recorded.scratch_size)
        return recorded.program, [scratch, grad, *lookup.parameters[_MATRIX + 1 :]]

    def run(self, program: Program, parameters: list[Any]) -> bool:
        """False if a CPU's program has stopped for want of room."""
        if (result := program.run(self._runtime.current_queue(), parameters)) > 0:
            self._runtime.raise_launch_error(result)
        return not result

    update = run

    def _record_update(
        self,
        dtype: torch.dtype,
        stride: int,
        alignment: int,
        groups: int,
        idle: frozenset[str] | None,
    ) -> Recorder:
        recorder = Recorder(self._backend, self._own_start + self.own_parameters)
        grad = Buffer(Address(alignment, _MATRIX), dtype)
        grad.row_stride = stride
        for pull in self.pulls:
            if pull.trains and pull.route is not None:
                for target in pull.route.targets:
                    target.epoch = epoch_of(target.group)
                payloads = [part.payload(cast(Tensor, grad)) for part in pull.parts]
                with self._recording(recorder):
                    pipeline.update(recorder, pull.route, payloads, 1 / self._engine.place[1], 1)
        for group in () if idle is None else self._all_groups[:groups]:
            for tables in runs_without(group, idle or ()):
                group.end_step(recorder, tables)
        assert recorder.block_sizes == [0], "an update may allocate only scratch memory"
        return recorder


class StepPlanner:
    """One module's features: which table group serves each, and a plan for each kind of batch."""

    def __init__(self, engine: Engine, configs: Sequence[TableConfig], pooled: bool) -> None:
        self.engine, self.pooled = engine, pooled
        self.dims: dict[str, int] = {}
        """Each feature's columns in the output, in configuration order."""
        self._features: dict[str, tuple[TableGroup, Feature]] = {}
        for config in configs:
            shard, pooling = engine.shard(config.name), POOLINGS[config.pooling]
            before = CVM_COLUMNS if pooled and pooling == CVM else 0
            columns = itertools.count(sum(self.dims.values()) + before, before + shard.width)
            for feature, column in zip(config.features or (), columns, strict=False):
                self._features[feature] = shard.group, Feature(shard.number, column, pooling, 0)
                self.dims[feature] = before + shard.width
        self.width = sum(self.dims.values()) if pooled else max(self.dims.values())
        self.groups = list(dict.fromkeys(group for group, _ in self._features.values()))
        self._described = ConstantCache[list[_GroupFeatures]](engine.backend.runtime)
        self._capturing = engine.backend.runtime.capturing
        self.plans: dict[object, StepPlan] = {}
        self._misses = itertools.count()
        self.has_plans = engine.router.is_alone and not engine.context.tiered
        """For a whole lookup. Between ranks or tiers, the host has work in the middle of one."""

    def by_group(self, features: tuple[str, ...]) -> list[_GroupFeatures]:
        return self._described.get(features, lambda: self._describe(features))

    def _describe(self, features: tuple[str, ...]) -> list[_GroupFeatures]:
        if missing := self._features.keys() - set(features):
            raise missing_feature(next(f for f in self._features if f in missing), features)
        by_group: dict[TableGroup, list[Feature]] = {group: [] for group in self.groups}
        for source, name in enumerate(features):
            owner, feature = self._features.get(name, (None, None))
            for group, entries in by_group.items():
                own = feature if feature and owner is group else Feature(FOREIGN, 0, SUM, 0)
                entries.append(own._replace(source=source))
        return [
            _GroupFeatures(
                group,
                batch_ops.describe_features(self.engine.backend, entries, self.pooled),
                [entry.source for entry in entries if entry.table != FOREIGN],
            )
            for group, entries in by_group.items()
        ]

    def inputs(self, packed: Packed) -> list[GroupInput]:
        count, counts = packed.keys.numel(), packed.counts
        if count and not packed.samples:
            raise ValueError("lengths is empty, so it does not add up to the number of keys")
        return [
            GroupInput(group, features, sum(map(counts.__getitem__, sources)) if counts else count)
            for group, features, sources in self.by_group(packed.features)
        ]

    def run(
        self, packed: Packed, mode: Mode, fault: Fault, dtype: torch.dtype
    ) -> tuple[Tensor, Lookup] | None:
        """The lookup by its plan. None if it must be made launch by launch.

        So it must in a CUDA graph's capture, where the host's time does not matter, and a second
        stream gains.
        """
        keys, lengths, weights = packed.keys.numel(), packed.lengths, packed.weights
        if not (packed.samples and keys) or self._capturing():
            return None
        largest = keys
        if packed.counts is not None and len(self.groups) > 1:
            count_of = packed.counts.__getitem__
            largest = max(sum(map(count_of, p.sources)) for p in self.by_group(packed.features))
        counts = rounded_up(packed.samples), rounded_up(keys), rounded_up(largest)
        kind = (
            packed.features,
            mode,
            counts,
            dtype,
            packed.ends is None,
            None if lengths is None else lengths.dtype,
            None if weights is None else weights.requires_grad,
            *map(frozen_state, self.groups),
        )
        if (plan := self.plans.get(kind)) is None:
            plan = self.add(kind, lambda: StepPlan(self, packed, mode, counts, dtype))
        return None if plan is None else plan.forward(packed, fault)

    def add(self, kind: object, record: Callable[[], StepPlan]) -> StepPlan | None:
        if len(self.plans) >= _MOST_PLANS:
            if next(self._misses) % _MISSES_A_PLAN:
                return None
            for oldest in list(self.plans)[:1]:  # Other readers may be here too.
                self.plans.pop(oldest, None)
        plan = self.plans[kind] = record()
        return plan
