"""The gradients that backward has recorded for one engine's tables.

They stay as they came until `step()`. If a norm is read, or another lookup is made, they are added
up by key. A rank sends its gradients to their owners in `step()`, or when their norm is read.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from heterps.backend import Guard, Lock, Program
from heterps.backend.operands import KeyList
from heterps.engine import pipeline
from heterps.engine.engine import Engine, collective_guard
from heterps.engine.norms import Norms
from heterps.engine.route_handle import Payload, RouteHandle
from heterps.engine.step_plan import Lookup, StepPlan
from heterps.engine.sums import Sums
from heterps.engine.table_set import Members, TableSet, members, runs_without
from heterps.errors import PeerError, StateError
from heterps.table.capacity import DROPPED
from heterps.table.context import in_turn
from heterps.table.group import OwnedKeys, TableGroup, prepare_updates
from heterps.table.rules import kernel_of

_STEP = "step(), or a read of the tables' .grad"
# What a rank has to send, unless its gradients can follow the routes of their lookups.
_NOTHING, _SUMS = 0, -1

_PARTLY_DISCARDED = (
    "zero_grad() was called for the tables {} alone, while others that were built with share= "
    "kept their gradients; call it on the optimizer, or on a module that holds them all"
)

_Recorded = tuple[Lookup, Tensor, int, bool]
"""A lookup, its output's gradient, that tensor's version, and whether the lookup has had one."""
_Routed = list[tuple[RouteHandle, list[Payload]]]


def readable(grad: Tensor) -> Tensor:
    """A gradient as kernels can read it. A slice of a wider matrix needs no copy."""
    return grad if grad.stride(1) == 1 or grad.shape[1] == 1 else grad.contiguous()


def _routed(recorded: _Recorded) -> Iterator[tuple[RouteHandle, list[Payload]]]:
    lookup, grad, version, is_repeat = recorded
    if grad._version != version:
        raise StateError(
            "the gradient of an embedding's output was changed in place between backward() "
            "and step(); pass backward() a copy of it, and call optimizer.zero_grad()"
        )
    grad = readable(grad)
    for parts, route, waiting in (pull for pull in lookup.pulls if pull.trains):
        assert route is not None
        if waiting is not None and not is_repeat:
            yield waiting.route, [waiting.payload]
        payloads = [part.payload(grad) for part in parts]
        for at, group in enumerate(route.groups) if is_repeat else ():
            if (counts := payloads[at].key_counts(group)) is not None:  # They were counted before.
                payloads[at] = payloads[at]._replace(counts=torch.zeros_like(counts))
        yield route, payloads


def _add(sums: dict[TableGroup, Sums], target: OwnedKeys, payload: Payload) -> None:
    new, old = Sums.of(target, payload), sums.get(target.group)
    sums[target.group] = new if old is None else old.plus(new)


class Settings(Protocol):
    """The optimizer's groups."""

    written: set[str]

    def synchronize(self) -> None: ...


class GradientAccumulator:
    """One engine's gradients, from backward to the step.

    Attributes:
        sets: The engine's tables, divided into the sets that proxy parameters stand for.
        discards: It rises whenever the gradients are used up or discarded.
        changes: It rises whenever they are added to or edited.
    """

    def __init__(self, engine: Engine) -> None:
        self.lock = Lock()
        self.recording = Guard((self.lock,), brief=True)
        """For backward() and zero_grad(), which touch no row and so never wait for a save. That
        could deadlock: another rank's save may be behind DDP's collective, which waits for them."""
        self.sets: dict[TableSet, Members] = {}
        self._bind(engine)
        self.module_numbers = itertools.count()
        self.settings: weakref.ref[Settings] | None = None
        self.dense_sizes: set[int] = set()
        """How many elements the optimizers' dense parameters have."""
        self.discards = self.changes = 0
        self._recorded_sets: set[TableSet] = set()
        self._expected_sets: set[TableSet] = set()
        self.spent_sets: set[TableSet] = set()
        """Those whose gradients a step has used up, and that have had no `zero_grad()` since."""
        self._is_expecting = False
        """Whether there may be gradients that have not reached their owners."""
        self._is_captured = False  # A graph holds a backward, and so far no step.
        self._rates = (-1, 0)
        self._all_samples = 0
        self._clear()

    def _clear(self) -> None:
        self.recorded: list[_Recorded] = []
        self._unsent: dict[TableGroup, Sums] = {}
        self._owned: dict[TableGroup, Sums] = {}
        self._sends = 0
        self._pinned: list[OwnedKeys] = []
        self._samples: dict[int, dict[int, int]] = {}
        self._norms: Norms | None = None
        self._edits = 0
        self.has_graph = False
        """Whether a backward with `create_graph=True` has made some of the gradients."""
        self.unscaled: set[TableSet] = set()
        """Those whose present gradients a GradScaler has unscaled."""
        self._refusal: str | None = None
        # What `prepare` has left for `apply`.
        self._planned: list[tuple[StepPlan, Program, list[Any]]] = []
        self._direct: _Routed = []
        self._step_factor: Tensor | None = None
        self.targets: Sequence[OwnedKeys] = ()

    # Changes in the tables.

    def _bind(self, engine: Engine) -> None:
        self.engine, self._router, self._context = engine, engine.router, engine.context
        self._runtime = engine.backend.runtime
        self.guard = collective_guard([engine], [self.lock])
        """For all that `recording` is not for."""
        self.sets = {table_set: members(engine, table_set.names) for table_set in self.sets}

    def move_to(self, engine: Engine) -> None:
        """Takes the gradients along, as torch does when a parameter moves."""
        with self.recording, torch.no_grad():
            try:
                self.compact()
            except StateError as error:
                self.recorded, self._refusal = [], str(error)
            self._fold_factors()
            groups = dict(zip(self.engine.stepped_groups, engine.stepped_groups, strict=True))
            owned, unsent = (
                {groups[group]: sums.moved_to(groups[group]) for group, sums in each.items()}
                for each in (self._owned, self._unsent)
            )
            if engine.place != self.engine.place:  # A lone rank's own keys now have other owners.
                owned, unsent, self._sends = {}, owned, 0
            self._bind(engine)
            self._owned, self._unsent, self._pinned = owned, unsent, []
            self._is_expecting |= bool(unsent)
            for sums in owned.values():
                self._pin(sums.target)

    def add_set(self, table_set: TableSet, parted_from: TableSet | None = None) -> None:
        """It takes the guard's inner locks, and needs no other rank."""
        with self._context.lock.exclusive, self.recording:
            self._fold_factors()
            for each in filter(None, (table_set, parted_from)):
                self.sets[each] = members(self.engine, each.names)
            for some in (self._recorded_sets, self._expected_sets):
                some.update([table_set] * (parted_from in some))

    # Recording.

    def expect(self, sets: Iterable[TableSet]) -> None:
        """On several ranks, one that skips backward must still take part in sending gradients."""
        self._expected_sets.update(sets)
        self._is_expecting = True

    def has_gradient(self, table_set: TableSet) -> bool:
        return table_set in self._recorded_sets or table_set in self._expected_sets

    def refuse(self, sets: Iterable[TableSet], reason: str) -> None:
        """The sets' gradients cannot be applied. Any use raises, until they are discarded."""
        with self.recording:
            self._recorded_sets.update(sets)
            self._refusal, self._is_expecting = reason, True

    def record(self, lookup: Lookup, grad: Tensor, sets: Iterable[TableSet]) -> None:
        with self.recording:
            is_repeat, lookup.recorded_at = lookup.recorded_at == self.discards, self.discards
            if lookup.samples and not is_repeat:
                # Lookups in one backward pass are of the same samples, as negatives are.
                (module, samples), this = lookup.samples, torch._C._current_graph_task_id()
                passes = self._samples.setdefault(module, {})
                passes[this] = max(passes.get(this, 0), samples)
            if lookup.trains:
                self._is_captured, self._is_expecting = self._runtime.capturing(), True
                self._recorded_sets.update(sets)
                self.spent_sets.clear()
                self.changes += 1
                self.has_graph |= torch.is_grad_enabled()
                self.recorded.append((lookup, grad, grad._version, is_repeat))
                for target in lookup.pinned:
                    self._pin(target)

    def _pin(self, target: OwnedKeys) -> None:
        if target.group.layout.counts_width:
            self._pinned.append(target)
            target.group.pinned.add(target)

    def discard(self, only: TableSet | None = None) -> None:
        with self.recording:
            if only is None:
                self.spent_sets.clear()
            else:
                self.spent_sets.discard(only)
                if self._recorded_sets - {only}:  # A model's zero_grad() comes for each in turn.
                    if only in self._recorded_sets:
                        self._refusal = _PARTLY_DISCARDED.format(only.names)
                        self._expected_sets.discard(only)
                        self._recorded_sets.discard(only)
                    return
            self._discard()

    def _discard(self) -> None:
        for target in self._pinned:
            target.group.pinned.release(target)
        if self._recorded_sets or self._owned or self._samples or self._sends or self._edits:
            self._clear()
        self._expected_sets -= self._recorded_sets
        self._recorded_sets.clear()
        self.discards += 1
        self._is_expecting &= not self._router.is_alone
        self._is_captured = self._is_captured and not self._runtime.capturing()

    def _check_capture(self) -> None:
        if self._is_captured and not self._runtime.capturing():
            self._is_captured = False
            self._discard()
            raise StateError(
                "a CUDA graph holds backward() but no step(), so its replays cannot train the "
                "tables; capture the optimizer's step() in the same graph"
            )

    def compact(self) -> None:
        """Lets go of the output gradients, and keeps their sums in the order in which they came."""
        if self.recorded:
            self._check_capture()
        while self.recorded:
            routed, is_alone = list(_routed(self.recorded[0])), self._router.is_alone
            if is_alone:  # Then they are with their owner already.
                self._fold_factors()
            sums = self._owned if is_alone else self._unsent
            added = dict(sums)
            for route, payloads in routed:
                for target, payload in zip(route.targets, payloads, strict=True):
                    _add(
                        added,
                        target if is_alone else OwnedKeys(target.group, payload.keys),
                        payload,
                    )
            sums.update(added)
            del self.recorded[0]

    # Sending.

    def _own_samples(self) -> int:
        """Of the modules that share these tables and were used, the one built first decides."""
        return sum(self._samples[min(self._samples)].values()) if self._samples else 0

    def _rates_digest(self) -> int:
        """Numbers hash alike in every process."""
        engine = self.engine
        if self._rates[0] != engine.rule_changes:
            rates = tuple(kernel_of(shard.table.rule).settings for shard in engine.shards.values())
            self._rates = engine.rule_changes, hash(rates)
        return self._rates[1]

    def _check_recorded(self, may_update: bool) -> _Routed:
        """Does all that can fail. Returns the gradients by route, if no group has more than one."""
        self._check_capture()
        if self._refusal is not None:
            raise StateError(self._refusal)
        self._context.check(updating=True)
        self._router.growth_failure.check()
        routed = sorted(itertools.chain(*map(_routed, self.recorded)), key=lambda r: r[0].number)
        targets = [target for route, _ in routed for target in route.targets]
        if self._unsent or len({target.group for target in targets}) < len(targets):
            return []
        if may_update:
            prepare_updates(targets)
        return routed

    def _collect(self, stepping: bool, skip: Tensor | None = None) -> None:
        """Ranks that step serve those that only read the norm, and then wait for them to step."""
        router, plain = self._router, stepping and skip is None
        while True:
            with router.together(_STEP) as call:
                routed, numbers = [], self._plan_on_ranks() if plain else []
                if not numbers:
                    routed = self._check_recorded(
                        not router.is_alone or (plain and not self._owned)
                    )
                    numbers = [route.number for route, _ in routed]
                held = _SUMS if self.recorded or self._unsent else _NOTHING
                if stepping and self._owned and held == _NOTHING:
                    self._prepare_sums(skip)
                if numbers:
                    held = hash(tuple(numbers)) % 2**62 + 1
                own = self._sends << 32 | self._edits, self._rates_digest(), self._own_samples()
                call.values = (held, stepping, plain, *own)
            *agreed, samples = zip(*call.answers, strict=True)
            helds, steppings, plains, sends, rates = map(set, agreed)
            self._all_samples = sum(samples)
            if len({both >> 32 for both in sends}) > 1:
                raise PeerError(
                    "the ranks are out of step: only some of them have called zero_grad() since "
                    "the tables' gradients were read; call it on all"
                )
            if len(sends) > 1:
                raise PeerError(
                    "the ranks are out of step: only some of them have clipped or scaled the "
                    "tables' gradients; call zero_grad(), and from then on do the same on all"
                )
            if len(rates) > 1 and all(steppings):
                raise PeerError(
                    "the ranks differ in the tables' learning rates or other settings; step the "
                    "scheduler alike on all, with a metric that is the same on all"
                )
            if self._planned:
                if len(helds) == 1 and all(plains):
                    return
                with router.moving(_STEP):
                    self._planned, routed = [], self._check_recorded(may_update=True)
            routed = routed if len(helds) == 1 else []
            # With nothing between backward and step, the sums need not be written out.
            self._direct = routed if all(plains) and not self._owned else []
            with router.moving(_STEP):
                if helds != {_NOTHING} and not self._direct:
                    self._send(routed)
                if self._owned and self._norms is None and not all(steppings):
                    self._norms = Norms(self._router, self._owned, self.sets)
            self._is_expecting &= not self._owned
            if all(steppings) and self._owned and helds != {_NOTHING}:
                with router.together("step()"):  # A table may fail to grow.
                    self._prepare_sums(skip)
            if all(steppings) or not stepping:
                return

    def _prepare_sums(self, skip: Tensor | None) -> None:
        factor = None if self._norms is None else self._norms.step_factor()
        if skip is not None:
            usual = 1.0 if factor is None else factor
            factor = torch.where(skip.to(self.engine.device), torch.nan, usual).float()
        self.targets = [sums.target for sums in self._owned.values()]
        prepare_updates(self.targets)
        self._step_factor = factor

    def _send(self, routed: _Routed) -> None:
        """Adds every rank's gradients to their owners' sums, by their own routes if all can."""
        self._sends += 1
        if self._router.is_alone:
            return self.compact()
        if not routed:
            self.compact()
            groups = self.engine.stepped_groups
            payloads = list(map(self._unsent_payload, groups))
            with contextlib.ExitStack() as segmenting:
                lists = [payload.keys for payload in payloads]
                route = self._router.route(groups, lists, segmenting, None)
            routed = [(route, payloads)]
        self.recorded, self._unsent = [], {}
        self._fold_factors()

        def add(target: OwnedKeys, payload: Payload) -> None:
            _add(self._owned, target, payload)
            self._pin(target)

        for route, payloads in routed:
            route.send_gradients(self.engine.backend, payloads, 1 / self._router.world_size, add)

    def _unsent_payload(self, group: TableGroup) -> Payload:
        if (sums := self._unsent.get(group)) is not None:
            return Payload(sums.target.keys, None, sums.values, sums.counts)
        backend, counts = group.backend, group.backend.floats(0, group.layout.counts_width)
        keys = KeyList(backend.longs(0), backend.ints(0), 0)
        return Payload(keys, None, backend.floats(0, group.format.dim), counts)

    # What torch does to `.grad`. On several ranks, these are collective.

    def norm(self, table_set: TableSet, to_scale: bool = False) -> Tensor:
        """The set's entry of `Norms.shown`."""

        def read() -> Tensor:
            if self._is_expecting or (self._owned and self._norms is None):
                self._gather_sums()
            self._edits, self.changes = self._edits + to_scale, self.changes + to_scale
            shown = None if self._norms is None else self._norms.shown.get(table_set)
            return self.engine.backend.floats(2).zero_() if shown is None else shown

        return in_turn(self.guard, read)

    def _gather_sums(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._collect(stepping=False)

    def edit(self, table_set: TableSet, change: Callable[[Tensor], object]) -> None:
        """Changes each key's whole gradient, in place and element by element."""

        def edit() -> None:
            if self._is_expecting:
                self._gather_sums()
            self._fold_factors()
            self._edits, self.changes = self._edits + 1, self.changes + 1
            for group, chosen in self.sets[table_set].items():
                if group in self._owned:
                    self._owned[group].edit(change, chosen)

        in_turn(self.guard, edit)

    def _fold_factors(self) -> None:
        """Comes before more gradients, since a factor applies to the earlier ones only."""
        if self._norms is not None:
            self._norms.fold()
            self._norms = None

    # The step.

    def _idle_tables(self) -> frozenset[str]:
        """Those that are frozen, and so do not count this step."""
        unused = self.sets.keys() - self._recorded_sets - self._expected_sets
        return frozenset(name for each in unused if each.is_frozen for name in each.names)

    def _plan_updates(self, recorded: list[_Recorded]) -> bool:
        """Whether the whole step is the planned updates of lookups in different groups."""
        self._context.check(updating=True)
        updates, idle = [], self._idle_tables() if len(self.sets) > 1 else frozenset[str]()
        groups: list[TableGroup] = []
        for at, (lookup, grad, version, _) in enumerate(recorded, 1):
            if lookup.plan is None or grad._version != version:
                return False
            groups += lookup.plan.trained
            update = lookup.plan.prepare_update(
                lookup, readable(grad), idle if at == len(recorded) else None
            )
            if update is None or len(set(groups)) < len(groups):
                return False
            updates.append((lookup.plan, *update))
        self._planned = updates
        return True

    def _plan_on_ranks(self) -> list[int]:
        """The numbers of the routes, if this rank's part of the step is planned updates."""
        self._planned = []
        if (
            self._router.is_alone
            or self._owned
            or self._unsent
            or self._is_captured
            or self._refusal
        ):
            return []
        self._router.growth_failure.check()
        recorded = sorted(self.recorded, key=lambda each: each[0].route_number)
        return [each[0].route_number for each in recorded] if self._plan_updates(recorded) else []

    def prepare(self, skip: Tensor | None) -> None:
        """Does all of a step that can fail."""
        self._planned, self._direct, self._step_factor = [], [], None
        is_plain = skip is None and not (self._owned or self._is_captured or self._refusal)
        if is_plain and self._router.is_alone and self._plan_updates(self.recorded):
            return
        self._collect(stepping=True, skip=skip)
        if not self._owned:
            self.targets = [target for route, _ in self._direct for target in route.targets]

    def apply(self) -> None:
        planned, direct, owned, factor = self._planned, self._direct, self._owned, self._step_factor
        self._is_expecting = False
        idle = self._idle_tables() if direct or owned else ()
        self.spent_sets = self._recorded_sets | self._expected_sets
        self._discard()
        self._expected_sets.clear()
        self._context.lock.note_step()
        for plan, program, parameters in planned:
            plan.update(program, parameters)
        if planned and self.engine.backend.is_gpu and not self._runtime.capturing():
            for group in self.engine.groups:
                group.index.occupancy.published = group.index.occupancy.offered
        if not (direct or owned):
            return
        backend, scale = self.engine.backend, 1 / self._router.world_size
        with self._router.moving("step()") if direct else contextlib.nullcontext():
            for route, payloads in direct:
                pipeline.update(backend, route, payloads, scale, self._all_samples)
            for sums in owned.values():
                sums.apply(factor, self._all_samples)
            for group in self.engine.groups:
                for tables in runs_without(group, idle):
                    group.end_step(backend, tables, factor)

    def warn(self) -> None:
        for group in self.engine.groups:
            if group.policy or group.index.occupancy.mirror.words[DROPPED]:
                group.warn()
