"""Step plans for ranks that all share one node's peer memory.

A plan launches what the pipeline would, with the same barriers and the same layout of the windows.
So each rank decides by itself whether to use one.
"""

import contextlib
from typing import Any, cast

import torch
from torch import Tensor

from heterps.backend import Program
from heterps.backend.launcher import Address, Buffer, Recorder, Symbol
from heterps.backend.operands import Bags
from heterps.comm.exchange.peer_link import Layout, PeerLink
from heterps.engine import pipeline
from heterps.engine.pipeline import Batch, GroupInput, Mode, Packed, Pull
from heterps.engine.route_handle import push_channels
from heterps.engine.step_plan import Lookup, StepPlan, StepPlanner, bind, rounded_up
from heterps.table.group import locate_together

# These parameters follow those that every plan has.
_CALL, _ROUTE, _OFFSETS, _HINTS = range(4)

# A plan's windows have room for every key, and a CPU's otherwise only for the unique ones. Beyond
# this size, the plan would cost much memory and save little of the time.
_MOST_CPU_BYTES = 2**26


class NodePlan(StepPlan):
    """It is cut where a table may have to grow: one program routes, and the next answers."""

    own_parameters = 4

    def __init__(
        self,
        planner: StepPlanner,
        packed: Packed,
        mode: Mode,
        counts: tuple[int, int, int],
        dtype: torch.dtype,
        link: PeerLink,
        layout: Layout,
    ) -> None:
        self._router, self._link, self._layout = planner.engine.router, link, layout
        self._window_growths = link.context.storage.growths
        self._fault = planner.engine.context.fault
        super().__init__(planner, packed, mode, counts, dtype)
        if self._runtime.is_host:
            self._new_block = link.context.storage.workspace

    def _recording(self, recorder: Recorder) -> contextlib.AbstractContextManager[None]:
        return self._link.recording(recorder, Symbol(0, self._own_start + _CALL))

    def _record(
        self, recorder: Recorder, packed: Packed, inputs: list[GroupInput], mode: Mode, out: Tensor
    ) -> None:
        """The batch's offsets are given, since bad lengths must be found before the rendezvous."""
        own, bags = self._own_start, Bags(packed.keys.numel(), packed.samples)
        if packed.lengths is not None:
            count = packed.lengths.numel()
            offsets = cast(Tensor, Buffer(Address(0, own + _OFFSETS), torch.int32, count))
            bags = Bags(count, packed.samples, offsets, Symbol(0, own + _HINTS))
        batch = Batch(packed.keys, bags, packed.weights)
        with self._recording(recorder), contextlib.ExitStack() as stack:
            segmenting = stack if mode is Mode.TRAIN else None
            routed = pipeline.route(recorder, self._router, inputs, batch, segmenting)
            assert routed.route is not None
            routed.route.number = Symbol(0, own + _ROUTE)
            self._inverses = [part.unique and part.unique.inverse for part in routed.parts]
            self._routing, recorder.program = recorder.program, Program()
            found = locate_together(routed.route.targets, recorder) if segmenting else None
            pipeline.answer(recorder, inputs, batch, mode, out, routed, found, mode.absent)
        self.pulls = [routed]

    def route_and_answer(
        self, packed: Packed, batch: Batch, bounds: list[int], out: Tensor
    ) -> tuple[Lookup, bool]:
        """Also says whether it has answered. If not, a table must grow first."""
        bags, number = batch.bags, self._router.count_route()
        own = [self._link.call_number, number, bags.offsets, bags.hints]
        parameters = self._parameters(packed, out, self._fault, [*bounds, *own])
        self.run(self._routing, parameters)
        if self._has_room(self._layout.totals) and self.run(self._forward.program, parameters):
            lookup = self._lookup(parameters)
            lookup.bags, lookup.route_number = bags, number
            return lookup, True
        done: dict[int, Any] = {}
        routed: Pull = bind(self.pulls[0], parameters, done)
        assert routed.route is not None
        for part, inverse, target in zip(
            routed.parts, self._inverses, routed.route.targets, strict=True
        ):
            assert part.unique is not None
            part.unique.inverse, target.located = bind(inverse, parameters, done), None
        return Lookup.of(bags, [routed]), False

    def run(self, program: Program, parameters: list[Any]) -> bool:
        is_done = super().run(program, parameters)
        self._fault.check_peers()
        return is_done

    def prepare_update(
        self, lookup: Lookup, grad: Tensor, idle: frozenset[str] | None
    ) -> "tuple[Program, list[Any]] | None":
        if self._window_growths != self._link.context.storage.growths:
            return None
        return super().prepare_update(lookup, grad, idle)

    def update(self, program: Program, parameters: list[Any]) -> bool:
        """It follows the step's rendezvous."""
        parameters[self._own_start + _CALL] = self._link.call_number
        with self._router.moving("step()"):
            return self.run(program, parameters)


def look_up(
    planner: StepPlanner,
    operation: str,
    packed: Packed,
    batch: Batch,
    inputs: list[GroupInput],
    mode: Mode,
    out: Tensor,
) -> Lookup | None:
    """It follows the lookup's rendezvous. None if it must be made launch by launch."""
    backend, router = planner.engine.backend, planner.engine.router
    link, keys, groups = router.only_link, packed.keys.numel(), [given.group for given in inputs]
    if link is None or not keys or backend.runtime.capturing():
        return None
    for group in groups:  # They must be one bundle, with one route.
        if group.trainable != groups[0].trainable or group.redirects[mode is not Mode.READ]:
            return None
    bounds = [given.bound for given in inputs]
    size = 4 * sum(bound * group.format.dim for bound, group in zip(bounds, groups, strict=True))
    if not backend.is_gpu and size > _MOST_CPU_BYTES:
        return None
    mode = mode if groups[0].trainable else Mode.READ
    counts = rounded_up(packed.samples), rounded_up(keys), rounded_up(max(bounds))
    # A small group's count is rounded further, so that a module of many needs few plans.
    rounded = [min(counts[2], 1 << bound.bit_length()) for bound in bounds]
    weights = None if packed.weights is None else packed.weights.requires_grad
    with router.moving(operation):
        layout = link.lay_out(rounded, push_channels(groups), None)
        layout = layout._replace(totals=tuple(map(rounded_up, layout.totals)))
        growths = link.context.storage.growths
        form = mode, counts, out.dtype
        kind = packed.features, form, packed.lengths is None, weights, layout, growths
        if (plan := planner.plans.get(kind)) is None:
            link.agreed = layout
            plan = planner.add(kind, lambda: NodePlan(planner, packed, *form, link, layout))
        if plan is None:
            return None
        lookup, has_answered = cast(NodePlan, plan).route_and_answer(packed, batch, bounds, out)
    if has_answered:  # Another rank's table may have failed to grow.
        router.growth_failure.share(router.together, operation)
    else:
        pipeline.serve(backend, router, operation, inputs, batch, mode, out, lookup.pulls[0])
    return lookup
