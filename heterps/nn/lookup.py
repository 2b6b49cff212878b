"""A module's forward and backward: from torch's modes and autograd to the engine."""

import itertools
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import Variable, forward_ad
from torch.distributed import is_initialized
from torch.fx import Proxy

from heterps.backend import Backend, pull_ops
from heterps.engine import node_plan, pipeline
from heterps.engine.accumulator import GradientAccumulator, readable
from heterps.engine.pipeline import Batch, Mode, Packed, Pull
from heterps.engine.step_plan import Lookup, StepPlanner
from heterps.errors import StateError
from heterps.nn.guarded import without_derivative
from heterps.nn.inputs import Packer
from heterps.nn.prefetch import NO_BATCH, Pack, Prefetcher
from heterps.nn.proxy import ProxyParameter
from heterps.nn.replay_check import ReplayCheck
from heterps.table.checks import refuse_clicks, refuse_tracing, show_and_click
from heterps.table.config import TableConfig
from heterps.table.context import Fault, in_turn

Looked = tuple[Tensor, Packed, Lookup]
"""[samples, sum of dims] if pooled, else [keys, largest dim]; and what was looked up."""

_wants_all_gradients = Variable._execution_engine.is_checkpoint_valid
_is_frozen, _zeros_of = operator.attrgetter("is_frozen"), operator.attrgetter("zeros")

_dispatch_mode, _PROXY_MODE = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY

_BY_HAND = "look the keys up with EmbeddingCollection, and weight and add the vectors with torch"

_READ, _PREVIEW, _TRAIN = Mode.READ, Mode.PREVIEW, Mode.TRAIN
_FORWARDS = {
    _READ: "forward in eval()",
    _PREVIEW: "forward under no_grad()",
    _TRAIN: "forward in train()",
}


def _weight_grad(backend: Backend, lookup: Lookup, grad: Tensor) -> Tensor:
    parts = [part for pull in lookup.pulls for part in pull.parts]
    weight_grad = backend.floats(len(cast(Tensor, parts[0].values))).zero_()
    grad = readable(grad.float())
    for part in parts:
        assert part.values is not None
        pull_ops.weight_grad(backend, part.placement, part.values, grad, weight_grad)
    return without_derivative(
        weight_grad, f"a batch's weights have no second derivative; {_BY_HAND}"
    )


def _are_wanted(edges: Sequence[tuple[Any, int]]) -> bool:
    """With `inputs=`, autograd may come to a lookup without asking for its tables' gradients."""
    if len(answers := {torch._C._will_engine_execute_node(node) for node, _ in edges}) > 1:
        raise StateError(
            "inputs= has the parameters of only some of a module's tables; give all of its "
            "parameters, or none"
        )
    return answers.pop()


class _Record(torch.autograd.Function):
    """Hands an output's gradient to its module. Its inputs are the weights and the parameters."""

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor | None, done: tuple[Any, ...], *proxies: ProxyParameter
    ) -> Tensor:
        out: Tensor = done[0]
        ctx.recorded = done[1], proxies
        return out

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (module, lookup, mode), proxies = ctx.recorded
        grad = grad.detach() if grad.requires_grad else grad
        # Autograd may hand a parameter the rest of this memory, or all, as a .grad to write to.
        is_part = grad.untyped_storage().nbytes() > grad.nbytes
        if (is_part or grad.numel() in module.dense_sizes) and grad.is_contiguous():
            grad = grad.clone()
        if proxies and (_wants_all_gradients() or _are_wanted(ctx.next_functions[-len(proxies) :])):
            module.record(lookup, mode, grad)
        weight_grad = None
        if ctx.needs_input_grad[0]:
            weight_grad = _weight_grad(module.engine.backend, lookup, grad)
        if not module.engine.awaits_ranks and is_initialized():  # DDP may wait for a gradient.
            return weight_grad, None, *map(_zeros_of, proxies)
        return weight_grad, None, *[None] * len(proxies)


# The Python around this serves only torch.func's transforms, and takes longer than it does.
_record: Callable[..., Tensor] = super(torch.autograd.Function, _Record).apply


class Pending:
    """What backward needs of an output's autograd node, for a compiled graph, which has its own."""

    def __init__(self, node: Any) -> None:
        if node is not None:
            self._recorded, self._edges = node.recorded, node.next_functions
            self._learns_weights = node.needs_input_grad[0]

    def backward(self, grad: Tensor, sources: Sequence[Tensor]) -> Tensor | None:
        """Records `grad`, to which nothing else may write, and returns the weights' gradient."""
        (module, lookup, mode), proxies = self._recorded
        wanted = proxies and (_wants_all_gradients() or _are_wanted(self._edges[-len(proxies) :]))
        if wanted and not module.passes_over(mode, sources):
            module.record(lookup, mode, grad)
        return _weight_grad(module.engine.backend, lookup, grad) if self._learns_weights else None


class ModuleLookup:
    def __init__(
        self,
        accumulator: GradientAccumulator,
        configs: Sequence[TableConfig],
        pooled: bool,
        replay_checks: list[ReplayCheck],
    ) -> None:
        """It adds its own to `replay_checks`, once a graph holds it between nodes."""
        self._replay_checks = replay_checks
        self._accumulator, self._number = accumulator, next(accumulator.module_numbers)
        self.dense_sizes = accumulator.dense_sizes
        self._names = [config.name for config in configs]
        self.engine = engine = accumulator.engine
        self._context, self._router, self.device = engine.context, engine.router, engine.device
        self._runtime, self._is_gpu = engine.backend.runtime, engine.backend.is_gpu
        self._planner = planner = StepPlanner(engine, configs, pooled)
        self.dims, self._tables = planner.dims, repr(self._names)
        self._clicked = [group for group in planner.groups if group.layout.counts_clicks]
        self._counts_keys = any(group.layout.counts_width for group in planner.groups)
        self.pack: Pack = Packer(engine.backend, self.dims, weighted=pooled).pack
        self.prefetcher, self._readers = Prefetcher(planner), threading.local()
        self._replay_check = ReplayCheck(planner, self.prefetcher)
        self._shares_reads = engine.router.is_alone and engine.context.lock.shares_reads

    def take_parameters(self, by_name: Mapping[str, ProxyParameter]) -> None:
        self._parameters, self._proxies = list(by_name.items()), list(by_name.values())
        self._sets = [proxy.table_set for proxy in self._proxies]
        self._only_set = self._sets[0] if len(self._sets) == 1 else None

    def _are_frozen(self, may_be_mixed: bool = False) -> bool:
        frozen = sum(map(_is_frozen, self._sets))
        if 0 < frozen < len(self._sets) and not may_be_mixed:
            names = [name for each in self._sets if each.is_frozen for name in each.names]
            raise StateError(
                f"of one module's tables {self._tables}, only {names} have been frozen, through a "
                "module that shares them; call requires_grad_(True), and freeze them with "
                "comm.freeze"
            )
        return frozen == len(self._sets)

    def record(self, lookup: Lookup, mode: Mode, grad: Tensor) -> None:
        accumulator = self._accumulator
        if self._only_set.is_frozen if self._only_set else self._are_frozen():
            return
        if accumulator.engine is not self.engine:
            raise StateError(
                f"the tables {self._tables} have moved or joined the ranks since this forward; "
                "call backward() before that, or forward again"
            )
        if mode is _TRAIN:
            accumulator.record(lookup, grad, self._sets)
        elif not all(self.engine.shards[name].table.frozen for name in self._names):
            accumulator.refuse(
                self._sets,
                f"the tables {self._tables} were looked up in eval(), where they cannot train, and "
                "then had a backward(); call train() to train them, or requires_grad_(False) to "
                "freeze them, and call zero_grad()",
            )

    def passes_over(self, mode: Mode, sources: Sequence[Tensor]) -> bool:
        """Whether a compiled backward came only with the zeros that torch gives to unused outputs.

        Reading them waits for a GPU, so it is done only where zeros count clicks or stop a step.
        """
        if not sources or (mode is _TRAIN and not self._clicked):
            return False
        return not (self._is_gpu and self._runtime.capturing()) and not any(map(torch.any, sources))

    def check_fault(self) -> None:
        with self._context.lock.reading:
            self._context.fault.check()

    def prefetch(self, given: Any, pack: Pack, training: bool) -> None:
        training = training and not self._are_frozen(may_be_mixed=True)
        in_turn(self._accumulator.guard, self._prefetch, given, pack, training)

    def _prefetch(self, given: Any, pack: Pack, training: bool) -> None:
        with self._router.together("prefetch()", f"{self._tables} {training}"):
            ahead = self.prefetcher.plan(given, pack, training)
            self._router.announce(ahead.packed.keys.numel())
            self._context.check()
        self.prefetcher.add(ahead)

    def trainable_parameters(self) -> list[ProxyParameter]:
        """Dynamo guards on what this reads. In torch 2.11, it overlooks a new `requires_grad`."""
        named = zip(self._parameters, self._sets, strict=True)
        return [proxy for (_, proxy), tables in named if not tables.is_frozen]

    def refuse_torch_func(self, parameters: Mapping[str, Tensor | None]) -> None:
        for name, proxy in self._parameters:
            if parameters.get(name) is not proxy:
                if torch.compiler.is_exporting():
                    refuse_tracing()
                raise StateError(
                    f"the parameter that stands for the tables {self._tables} has been replaced, "
                    "as by torch.func.functional_call; replace only heterps.dense_parameters(model)"
                )
        if torch._C._are_functorch_transforms_active():
            raise StateError(
                "torch.func cannot transform a table's lookup; make it outside the transform, and "
                "pass its output in"
            )

    def __call__(
        self,
        given: Any,
        pack: Pack,
        training: bool,
        parameters: Mapping[str, Tensor | None],
        dtype: torch.dtype,
        show: Tensor | None = None,
        click: Tensor | None = None,
    ) -> Looked:
        """`dtype` is what the kernels write: float32, float16 or bfloat16."""
        if torch._C._is_tracing() or isinstance(given, Proxy) or _dispatch_mode(_PROXY_MODE):
            refuse_tracing()
        self.refuse_torch_func(parameters)
        if not training or (self._only_set.is_frozen if self._only_set else self._are_frozen(True)):
            mode = _READ
        else:
            mode = _TRAIN if torch.is_grad_enabled() else _PREVIEW
        context = self._context
        if mode is not _TRAIN and self._shares_reads:
            with context.lock.reading:
                if not (self.prefetcher.queue or context.background.idle_work):
                    # Readers that run side by side must not get one another's errors.
                    if not hasattr(self._readers, "fault"):
                        self._readers.fault = Fault(context.backend)
                    return self._run(given, pack, mode, dtype, show, click, self._readers.fault)
        guard = self._accumulator.guard
        return in_turn(guard, self._run, given, pack, mode, dtype, show, click, context.fault)

    def _run(
        self,
        given: Any,
        pack: Pack,
        mode: Mode,
        dtype: torch.dtype,
        show: Any,
        click: Any,
        fault: Fault,
    ) -> Looked:
        planned = None
        if self._planner.has_plans and not self.prefetcher.queue:
            packed = pack(given)
            show_click = self._check(packed, mode, show, click)
            planned = self._planner.run(packed, mode, fault, dtype)
            if planned is None:
                pack = lambda _: packed  # noqa: E731
        if planned is None:
            launched = self._launch(given, pack, mode, dtype, show, click, fault)
            packed, show_click, out, lookup = launched
        else:
            out, lookup = planned
        if self._counts_keys and lookup.trains:
            with self._router.moving(_FORWARDS[mode]):
                lookup.count_and_pin(show_click)
            lookup.samples = None if show_click is None else (self._number, packed.samples)
        if self.prefetcher.queue or self._context.background.idle_work:
            self.prefetcher.advance()
        if torch.is_grad_enabled():
            proxies = self._proxies if mode is _TRAIN or not self._are_frozen() else ()
            if self._is_gpu:
                stream = self._runtime.capturing() and self._runtime.current_queue()
                for proxy in proxies:
                    if proxy.capture_stream != stream:
                        proxy.follow_capture(stream)
            out = _record(packed.weights, (out, (self, lookup, mode)), *proxies)
        return out, packed, lookup

    def _check(self, packed: Packed, mode: Mode, show: Any, click: Any) -> Tensor | None:
        """Returns each sample's show and click, if a rule needs them."""
        self._context.check()
        show_click = None
        if not self._clicked:
            if show is not None or click is not None:
                refuse_clicks(show, click)
        elif mode is _TRAIN and any(group.trainable for group in self._clicked):
            show_click = show_and_click(show, click, packed.samples, self.device)
        if not self._only_set and torch.is_grad_enabled():
            self._are_frozen()
        if mode is _TRAIN:
            accumulator = self._accumulator
            if accumulator.recorded:
                accumulator.compact()
            # A new row's first state depends on the settings, and it is made before the step.
            if accumulator.settings and (settings := accumulator.settings()) and settings.written:
                settings.synchronize()
        if packed.weights is not None:
            if forward_ad.unpack_dual(packed.weights).tangent is not None:
                raise StateError(f"a batch's weights cannot be dual tensors; {_BY_HAND}")
            if not torch.is_grad_enabled():
                packed.weights = packed.weights.detach()
        return show_click

    def _launch(
        self,
        given: Any,
        pack: Pack,
        mode: Mode,
        dtype: torch.dtype,
        show: Any,
        click: Any,
        fault: Fault,
    ) -> tuple[Packed, Tensor | None, Tensor, Lookup]:
        """The lookup where the host has work in the middle of it, or where no plan serves."""
        backend, router, planner = self.engine.backend, self._router, self._planner
        with router.together(_FORWARDS[mode], self._tables) as call:  # All that bad input can stop.
            packed, number = self.prefetcher.find(given, pack)
            inputs, count = planner.inputs(packed), packed.keys.numel()
            show_click = self._check(packed, mode, show, click)
            settings = self._accumulator.settings
            router.announce(count, bool(torch.is_grad_enabled() and settings and settings()))
            if mode is _TRAIN:
                router.growth_failure.check()
            batch = Batch.of(backend, packed, fault)
            fault.check()
            rows = packed.samples if planner.pooled else count
            out = backend.floats(rows, planner.width, dtype=dtype)
            call.details += repr([group.trainable for group in planner.groups])
            call.values = (number,)
        router.count_given(count)
        if mode is _TRAIN and not router.is_alone and any(g.trainable for g in planner.groups):
            self._accumulator.expect(self._sets)
        if not self.prefetcher.queue:
            operation = _FORWARDS[mode]
            if lookup := node_plan.look_up(planner, operation, packed, batch, inputs, mode, out):
                return packed, show_click, out, lookup
        training, agreed = mode is not _READ, len(set(call.answers)) == 1
        bundles = pipeline.bundles(router, inputs, training)
        routed = self.prefetcher.take(number if agreed else NO_BATCH, training)
        pulls = [
            pipeline.pull(backend, router, _FORWARDS[mode], bundle, batch, mode, out, ahead)
            for bundle, ahead in itertools.zip_longest(bundles, routed or ())
        ]
        for group in planner.groups:
            if group.layout.has_unknown and training and self._runtime.capturing():
                group.graph_redirects = group.redirects[training]
        if router.crosses_nodes:
            self._note_capture(given, pack, pulls)
        return packed, show_click, out, Lookup.of(batch.bags, pulls)

    def _note_capture(self, given: Any, pack: Pack, pulls: list[Pull]) -> None:
        if not self._runtime.capturing():
            return self._replay_check.end_capture()
        self._replay_check.note(given, pack, pulls)
        if self._replay_check not in self._replay_checks:
            self._replay_checks.append(self._replay_check)
