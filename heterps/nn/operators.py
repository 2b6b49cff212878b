"""The operators through which a compiled graph runs a module's eager lookup and its backward.

A graph holds no table. It takes a module's *handle* as an input, so it serves every module of that
form, and may be cached. A lookup leaves a *ticket* for its backward. Both are host tensors that
hold a number.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from heterps.engine.pipeline import Packed
from heterps.nn.flat_batch import FlatBatch
from heterps.nn.lookup import Pending
from heterps.table.checks import refuse_tracing

_library = torch.library.Library("heterps", "DEF")
_numbers, _by_number = itertools.count(), weakref.WeakValueDictionary[int, Any]()
_last_ticket = weakref.WeakKeyDictionary[ProxyTorchDispatchMode, Tensor]()


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    """Whether Dynamo, which runs this as it traces, may leave a lookup out of its graph.

    That is better, since a graph's backward gives zeros to the outputs that the loss does not use.
    """
    tracer = InstructionTranslator.current_tx().output.current_tx
    return not (tracer.one_graph or tracer.error_on_graph_break)


@torch.compiler.disable
def outside_graph(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    return forward(*arguments, **named)


@torch.inference_mode(False)
def handle_for(owner: object) -> Tensor:
    """A tensor by which the operators find `owner`. It does not keep that alive."""
    _by_number[number := next(_numbers)] = owner
    return torch.tensor([number], device="cpu")


def _operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Defines an operator that no compiler may drop, or replay from a CUDA graph of its own.

    torch's effect tokens would also order it. But they hide its tag from Inductor, fail under
    activation checkpointing, and keep a graph out of the caches.
    """

    def define(run: Callable[..., Any]) -> Any:
        name = run.__name__
        _library.define(name + schema, tags=[torch.Tag.cudagraph_unsafe])
        _library.impl(name, torch.compiler.disable(run), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"heterps::{name}", fake, lib=_library)
        return torch.fx.node.has_side_effect(getattr(torch.ops.heterps, name).default)

    return define


def _fake_look_up(handle: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_exporting():
        refuse_tracing()
    shape, dtype, device, _ = arguments[-4:]
    return handle.new_empty(shape, dtype=dtype, device=device), handle.new_empty(1)


@_operator(
    "(Tensor handle, str[] features, int[] parts, Tensor?[] tensors, Tensor? show, Tensor? click, "
    "bool training, bool grad_enabled, bool learns_weights, SymInt[] shape, ScalarType dtype, "
    "Device device, Tensor? after) -> (Tensor, Tensor)",
    _fake_look_up,
)
def look_up(
    handle: Tensor,
    features: list[str],
    parts: list[int],
    tensors: list[Any],
    show: Tensor | None,
    click: Tensor | None,
    training: bool,
    grad_enabled: bool,
    learns_weights: bool,
    _shape: list[int],
    dtype: torch.dtype,
    *_: object,
) -> tuple[Tensor, Tensor]:
    """The output, and a ticket whose memory keeps the workspace and the pinned rows.

    It has the graph's `dtype`. The module's may have changed by the time a backward repeats it.
    """
    lookup, pack, parameters = _by_number[int(handle)]._joined()  # noqa: SLF001

    def pack_to_learn(batch: Any) -> Packed:
        packed: Packed = pack(batch)
        packed.weights = cast(Tensor, packed.weights).detach().requires_grad_()
        return packed

    batch = FlatBatch(features, parts, tensors).whole()
    with torch.set_grad_enabled(grad_enabled):
        packer = pack_to_learn if learns_weights else pack
        out, _, _ = lookup(batch, packer, training, parameters, dtype, show, click)
    ticket = handle_for(pending := Pending(out.grad_fn))
    vars(ticket.untyped_storage())["pending"] = pending
    return out.detach(), ticket


@torch.library.register_torch_dispatch(look_up, ProxyTorchDispatchMode, lib=_library)
def _trace_in_order(
    mode: ProxyTorchDispatchMode, call: Any, types: Any, arguments: Any, named: Any
) -> Any:
    """Each lookup of a graph comes `after` the one before, so none is moved or merged with another.

    Ranks compile on their own, and must make their lookups in the same order.
    """
    arguments = *arguments[:-1], _last_ticket.get(mode)
    results: Any = mode.__torch_dispatch__(call, types, arguments, named)
    _last_ticket[mode] = results[1]
    return results


@_operator(
    "(Tensor ticket, Tensor grad, SymInt weights, Tensor[] sources) -> Tensor",
    lambda ticket, grad, weights, sources: grad.new_empty(weights, dtype=torch.float32),
)
def record(ticket: Tensor, grad: Tensor, weights: int, sources: list[Tensor]) -> Tensor:
    """Keeps a copy of the output's gradient, whose memory the graph reuses. Gives the weights'."""
    pending: Pending = _by_number[int(ticket)]
    weight_grad = pending.backward(grad.clone(memory_format=torch.contiguous_format), sources)
    return grad.new_empty(0, dtype=torch.float32) if weight_grad is None else weight_grad


@torch.library.register_torch_dispatch(record, ProxyTorchDispatchMode, lib=_library)
def _trace_sources(
    mode: ProxyTorchDispatchMode, call: Any, types: Any, arguments: Any, named: Any
) -> Any:
    """If only some outputs of a graph depend on a lookup, their gradients are its `sources`."""
    graph, tracked = mode.tracer.graph, mode.tracer.tensor_tracker
    needed = {tracked[arguments[1]].proxy.node}
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    tangents = {node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name}
    if (sources := tangents & needed) != tangents:
        arguments = *arguments[:-1], [t for t, at in tracked.items() if at.proxy.node in sources]
    return mode.__torch_dispatch__(call, types, arguments, named)


@_operator(
    "(Tensor handle, Tensor rows, Tensor lengths) -> Tensor",
    lambda handle, rows, lengths: handle.new_empty(lengths.shape[0]),
)
def count_keys(handle: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    """Each feature's total of `lengths`, on the host, unless the lookup of `rows` refused them."""
    counts = lengths.sum(1).cpu()
    if (module := _by_number.get(int(handle))) is not None:  # An output may outlive it.
        module._lookup.check_fault()  # noqa: SLF001
    return counts


class CompiledLookup(torch.autograd.Function):
    """Takes the arguments of `look_up`, the batch's weights if they learn, and the parameters."""

    @staticmethod
    def forward(ctx: Any, arguments: Any, weights: Tensor | None, *proxies: Tensor) -> Tensor:
        out, ctx.ticket = look_up(*arguments)  # Hooks would replace a saved tensor with a copy.
        ctx.weights, ctx.proxies = None if weights is None else weights.shape[0], len(proxies)
        return cast(Tensor, out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight_grad = record(ctx.ticket, grad, 0 if ctx.weights is None else ctx.weights, [])
        for_ddp = [grad.new_zeros(1, 1) for _ in range(ctx.proxies)]
        return None, None if ctx.weights is None else weight_grad, *for_ddp
