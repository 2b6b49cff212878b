"""A module's lookup: its features routed to stores, under autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heterps.backend.operands import Bags, Features
from heterps.backend.structs import FOREIGN, Feature
from heterps.errors import StateError
from heterps.nn.inputs import Packed, Packer, missing_feature
from heterps.nn.ledger import Ledger
from heterps.table.config import TableConfig
from heterps.table.gradients import readable
from heterps.table.memo import Memo
from heterps.table.plan import Batch, Mode, Pulled, describe_features, pull
from heterps.table.store import Store

_will_execute = torch._C._will_engine_execute_node


class _Target(NamedTuple):
    store: Store
    table: int
    column: int
    mean: bool


class _Route(NamedTuple):
    """One store's share of a batch."""

    store: Store
    features: Features
    sources: list[int]


def _holdable(grad: Tensor) -> Tensor:
    """A gradient that can be kept until the step."""
    grad = grad.detach() if grad.requires_grad else grad
    # Autograd may hand the rest of such a tensor to a parameter, as a .grad to write to.
    if grad.untyped_storage().nbytes() > grad.nbytes and grad.is_contiguous():
        return grad.clone()
    return grad


class _Record(torch.autograd.Function):
    """Ties an output to the ledger. The anchor makes autograd call backward."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, weights: Tensor | None, done: tuple[Ledger, list[Pulled], Tensor]
    ) -> Tensor:
        ctx.ledger, ctx.pulls, out = done
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        weight_grad = None
        grad = _holdable(grad)
        # torch.autograd.grad(loss, weights) comes here without asking for the tables' gradients.
        wanted = not ctx.needs_input_grad[1] or _will_execute(ctx.next_functions[0][0])
        for pulled in ctx.pulls:
            if wanted and pulled.plan is not None:
                ctx.ledger.record(pulled.plan, grad)
            if pulled.values is not None:
                backend = ctx.ledger.comm._backend
                if weight_grad is None:
                    weight_grad = backend.floats(len(pulled.values)).zero_()
                backend.weight_grad(pulled.placement, pulled.values, readable(grad), weight_grad)
        return None, weight_grad, None


_record: Callable[..., Tensor] = _Record.apply


def feature_dims(configs: Sequence[TableConfig]) -> dict[str, int]:
    """Each feature's dim, in configuration order."""
    dims: dict[str, int] = {}
    for config in configs:
        for feature in config.features or ():
            if feature in dims:
                raise ValueError(
                    f"tables: the feature {feature!r} is in two tables; "
                    "put them in separate modules, or pass the keys under two features"
                )
            dims[feature] = config.dim
    return dims


class Lookup:
    def __init__(self, ledger: Ledger, configs: Sequence[TableConfig], pooled: bool) -> None:
        self._ledger, self._pooled = ledger, pooled
        self._backend, self.fault = ledger.comm._backend, ledger.comm._fault
        self.dims = feature_dims(configs)
        self._width = sum(self.dims.values()) if pooled else max(self.dims.values())
        self._targets: dict[str, _Target] = {}
        column = 0
        for config in configs:
            shard, mean = ledger.comm._shard(config.name), config.pooling == "mean"
            for feature in config.features or ():
                self._targets[feature] = _Target(shard._store, shard._index, column, mean)
                column += config.dim
        self.packer = Packer(self._backend, self.dims)
        self._routes: Memo[list[_Route]] = Memo(self._backend.runtime)

    def _route(self, features: tuple[str, ...]) -> list[_Route]:
        present = set(features)
        for feature in self._targets:
            if feature not in present:
                raise missing_feature(feature, features)
        routes = []
        for store in dict.fromkeys(target.store for target in self._targets.values()):
            entries = [Feature(FOREIGN, 0, False, source) for source in range(len(features))]
            for source, feature in enumerate(features):
                if (target := self._targets.get(feature)) and target.store is store:
                    entries[source] = Feature(*target[1:], source)
            sources = [entry.source for entry in entries if entry.table != FOREIGN]
            described = describe_features(self._backend, entries, self._pooled)
            routes.append(_Route(store, described, sources))
        return routes

    def _bags(self, packed: Packed) -> Bags:
        if packed.lengths is None:
            return Bags(packed.keys.numel(), packed.samples)
        if packed.keys.numel() and not packed.samples:
            raise ValueError("lengths is empty, so it does not add up to the number of keys")
        bags = self._backend.bags(
            packed.lengths, packed.samples, packed.keys.numel(), packed.ends, self.fault.words
        )
        self.fault.check()
        return bags

    def __call__(self, packed: Packed, training: bool) -> tuple[Tensor, Bags]:
        """[samples, sum of dims] if pooled, else [keys, largest dim]; and where the bags are."""
        if torch._C._is_tracing():
            raise StateError("torch.jit.trace cannot record a table's lookup; use torch.compile")
        routes = self._routes.get(packed.features, lambda: self._route(packed.features))
        for route in routes:
            route.store.check()
        differentiable = torch.is_grad_enabled()
        mode = Mode.READ if not training else Mode.TRAIN if differentiable else Mode.PREVIEW
        if mode is Mode.TRAIN:
            self._ledger.compact()
        weights = packed.weights if self._pooled else None
        if weights is not None and not differentiable:
            weights = weights.detach()
        batch, count = Batch(packed.keys, self._bags(packed), weights), packed.keys.numel()
        out = self._backend.floats(packed.samples if self._pooled else count, self._width)
        pulls = []
        for store, features, sources in routes:
            bound = count if packed.counts is None else sum(packed.counts[s] for s in sources)
            its_mode = mode if store.trainable else Mode.READ
            pulls.append(pull(store, batch, features, its_mode, bound, out))
        if differentiable:
            # A lasting anchor would tie each backward to the stream of an earlier one.
            anchor = torch.empty(0, device=self._backend.device, requires_grad=True)
            out = _record(anchor, weights, (self._ledger, pulls, out))
        return out, batch.bags
