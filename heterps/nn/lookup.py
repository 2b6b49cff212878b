"""A module's forward and backward: from torch's modes and autograd to the engine."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.backend import pull_ops
from heterps.engine import pipeline
from heterps.engine.accumulator import GradientAccumulator, readable
from heterps.engine.pipeline import Batch, Mode, Packed
from heterps.engine.step_plan import Lookup, StepPlanner
from heterps.errors import StateError
from heterps.nn.inputs import Packer
from heterps.nn.prefetch import NO_BATCH, Prefetcher
from heterps.table.checks import refuse_clicks, show_and_click
from heterps.table.config import TableConfig
from heterps.table.context import Fault, in_turn

Pack = Callable[[Any], Packed]

_READ, _PREVIEW, _TRAIN = Mode.READ, Mode.PREVIEW, Mode.TRAIN
_FORWARDS = {
    _READ: "forward in eval()",
    _PREVIEW: "forward under no_grad()",
    _TRAIN: "forward in train()",
}


class _Record(torch.autograd.Function):
    """Hands an output's gradient to the accumulator. The anchor makes autograd call backward."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        weights: Tensor | None,
        done: tuple[GradientAccumulator, Lookup, Tensor],
    ) -> Tensor:
        ctx.accumulator, ctx.lookup, out = done
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        grad = grad.detach() if grad.requires_grad else grad
        # Autograd may hand the rest of such a tensor to a parameter, as a .grad to write to.
        if grad.untyped_storage().nbytes() > grad.nbytes and grad.is_contiguous():
            grad = grad.clone()
        if not ctx.needs_input_grad[1]:
            ctx.accumulator.record(ctx.lookup, grad)
            return None, None, None
        # torch.autograd.grad(loss, weights) comes here without asking for the tables' gradients.
        if torch._C._will_engine_execute_node(ctx.next_functions[0][0]):
            ctx.accumulator.record(ctx.lookup, grad)
        parts = [part for pull in ctx.lookup.pulls for part in pull.parts]
        backend, grad = ctx.accumulator.engine.backend, readable(grad)
        weight_grad = backend.floats(len(parts[0].values)).zero_()
        for part in parts:
            pull_ops.weight_grad(backend, part.placement, part.values, grad, weight_grad)
        return None, weight_grad, None


# The Python around this serves only torch.func's transforms, and takes longer than it does.
_record: Callable[..., Tensor] = super(torch.autograd.Function, _Record).apply

with torch.inference_mode(False):
    _CPU_ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


class ModuleLookup:
    def __init__(
        self, accumulator: GradientAccumulator, configs: Sequence[TableConfig], pooled: bool
    ) -> None:
        self._accumulator, self._number = accumulator, next(accumulator.module_numbers)
        self._engine = engine = accumulator.engine
        self._context, self._router, self.device = engine.context, engine.router, engine.device
        self._planner = planner = StepPlanner(engine, configs, pooled)
        self.dims, self._tables = planner.dims, repr([config.name for config in configs])
        self._clicked = [group for group in planner.groups if group.layout.counts_clicks]
        self._counts_keys = any(group.layout.counts_width for group in planner.groups)
        self.pack: Pack = Packer(engine.backend, self.dims, weighted=pooled).pack
        self._prefetcher, self._readers = Prefetcher(engine, self.dims), threading.local()
        self._shares_reads = engine.router.is_alone and engine.context.lock.shares_reads

    def check_fault(self) -> None:
        with self._context.lock.reading:
            self._context.fault.check()

    def prefetch(self, given: Any, pack: Pack, training: bool) -> None:
        in_turn(self._accumulator.guard, self._prefetch, given, pack, training)

    def _prefetch(self, given: Any, pack: Pack, training: bool) -> None:
        with self._router.together("prefetch()", f"{self._tables} {training}"):
            contents, packed = self._prefetcher.pack(given, pack)
            inputs = self._planner.inputs(packed)
            self._context.check()
        self._prefetcher.add(contents, packed, inputs, training)

    def __call__(
        self,
        given: Any,
        pack: Pack,
        training: bool,
        show: Tensor | None = None,
        click: Tensor | None = None,
    ) -> tuple[Tensor, Packed, Lookup]:
        """[samples, sum of dims] if pooled, else [keys, largest dim]; and what was looked up."""
        mode = _READ if not training else _TRAIN if torch.is_grad_enabled() else _PREVIEW
        context = self._context
        if mode is not _TRAIN and self._shares_reads:
            with context.lock.reading:
                if not (self._prefetcher.queue or context.background.idle_work):
                    # Readers that run side by side must not get one another's errors.
                    if not hasattr(self._readers, "fault"):
                        self._readers.fault = Fault(context.backend)
                    return self._run(given, pack, mode, show, click, self._readers.fault)
        guard = self._accumulator.guard
        return in_turn(guard, self._run, given, pack, mode, show, click, context.fault)

    def _run(
        self, given: Any, pack: Pack, mode: Mode, show: Any, click: Any, fault: Fault
    ) -> tuple[Tensor, Packed, Lookup]:
        engine, planned = self._engine, None
        if engine.may_be_early and torch.distributed.is_initialized():
            engine.warn_if_early()
        if self._planner.has_plans and not self._prefetcher.queue:
            packed = pack(given)
            show_click = self._check(packed, mode, show, click)
            planned = self._planner.run(packed, mode, fault)
            if planned is None:
                pack = lambda _: packed  # noqa: E731
        if planned is None:
            packed, show_click, out, lookup = self._launch(given, pack, mode, show, click, fault)
        else:
            out, lookup = planned
        if self._counts_keys and lookup.trains:
            with self._router.moving(_FORWARDS[mode]):
                lookup.count_and_pin(show_click)
            lookup.samples = None if show_click is None else (self._number, packed.samples)
        if self._prefetcher.queue or self._context.background.idle_work:
            self._prefetcher.advance()
        if torch.is_grad_enabled():
            anchor = _CPU_ANCHOR
            if engine.backend.is_gpu:  # A lasting one would tie backward to an earlier stream.
                anchor = engine.backend.new_floats(0, requires_grad=True)
            record = _Record.apply if torch._C._are_functorch_transforms_active() else _record
            out = record(anchor, packed.weights, (self._accumulator, lookup, out))
        return out, packed, lookup

    def _check(self, packed: Packed, mode: Mode, show: Any, click: Any) -> Tensor | None:
        """Returns each sample's show and click, if a rule needs them."""
        if torch._C._is_tracing():
            raise StateError("torch.jit.trace cannot record a table's lookup; use torch.compile")
        self._context.check()
        show_click = None
        if not self._clicked:
            if show is not None or click is not None:
                refuse_clicks(show, click)
        elif mode is _TRAIN and any(group.trainable for group in self._clicked):
            show_click = show_and_click(show, click, packed.samples, self.device)
        if mode is _TRAIN and self._accumulator.recorded:
            self._accumulator.compact()
        if packed.weights is not None and not torch.is_grad_enabled():
            packed.weights = packed.weights.detach()
        return show_click

    def _launch(
        self, given: Any, pack: Pack, mode: Mode, show: Any, click: Any, fault: Fault
    ) -> tuple[Packed, Tensor | None, Tensor, Lookup]:
        """The lookup launch by launch, where no plan serves."""
        backend, router, planner = self._engine.backend, self._router, self._planner
        with router.together(_FORWARDS[mode], self._tables) as call:  # All that bad input can stop.
            packed, number = self._prefetcher.find(given, pack)
            inputs, count = planner.inputs(packed), packed.keys.numel()
            show_click = self._check(packed, mode, show, click)
            router.check_count(count)
            batch = Batch.of(backend, packed, fault)
            fault.check()
            out = backend.floats(packed.samples if planner.pooled else count, planner.width)
            call.details += repr([group.trainable for group in planner.groups])
            call.values = (number,)
        router.count_given(count)
        self._accumulator.is_expecting |= mode is _TRAIN and not router.is_alone
        bundles, agreed = pipeline.bundles(router, inputs), len(set(call.answers)) == 1
        routed = self._prefetcher.take(number if agreed else NO_BATCH, mode is not _READ)
        pulls = [
            pipeline.pull(backend, router, _FORWARDS[mode], bundle, batch, mode, out, ahead)
            for bundle, ahead in itertools.zip_longest(bundles, routed or ())
        ]
        return packed, show_click, out, Lookup.of(batch.bags, pulls)
