"""A module's lookup: its features routed to stores, under autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heterps.backend.operands import Bags, Features
from heterps.backend.structs import CVM, FOREIGN, MEAN, SUM, Feature
from heterps.comm.exchange.pull import Share, pull_across
from heterps.errors import StateError
from heterps.nn.inputs import Packed, Packer, missing_feature
from heterps.nn.ledger import Ledger
from heterps.table.checks import credits, refuse_credits
from heterps.table.config import TableConfig
from heterps.table.gradients import readable
from heterps.table.memo import Memo
from heterps.table.plan import Batch, Mode, Pulled, describe_features, pull
from heterps.table.store import Store

_will_execute = torch._C._will_engine_execute_node

_POOLINGS = {"sum": SUM, "mean": MEAN, "cvm": CVM}
_CVM_COLUMNS = 2

_FORWARDS = {
    Mode.READ: "forward in eval()",
    Mode.PREVIEW: "forward under no_grad()",
    Mode.TRAIN: "forward in train()",
}


class _Target(NamedTuple):
    store: Store
    table: int
    column: int
    pooling: int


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


# With the ledger and the output: the pulls, and the module and its samples if a rule needs those.
_Done = tuple[Ledger, list[Pulled], tuple[int, int] | None, Tensor]


class _Record(torch.autograd.Function):
    """Ties an output to the ledger. The anchor makes autograd call backward."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weights: Tensor | None, done: _Done) -> Tensor:
        ctx.ledger, ctx.pulls, ctx.samples, out = done
        ctx.credited = -1  # The ledger's count of discards, when the occurrences were counted.
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        weight_grad = None
        grad = _holdable(grad)
        # torch.autograd.grad(loss, weights) comes here without asking for the tables' gradients.
        wanted = not ctx.needs_input_grad[1] or _will_execute(ctx.next_functions[0][0])
        again = ctx.credited == ctx.ledger.discards
        if wanted and not again:
            ctx.credited = ctx.ledger.discards
            if ctx.samples:
                ctx.ledger.count_samples(*ctx.samples)
        for pulled in ctx.pulls:
            if wanted and pulled.plan is not None:
                ctx.ledger.record(pulled.plan.uncredited() if again else pulled.plan, grad)
            if pulled.values is not None:
                backend = ctx.ledger.comm._backend
                if weight_grad is None:
                    weight_grad = backend.floats(len(pulled.values)).zero_()
                backend.weight_grad(pulled.placement, pulled.values, readable(grad), weight_grad)
        return None, weight_grad, None


_record: Callable[..., Tensor] = _Record.apply


def check_features(configs: Sequence[TableConfig]) -> None:
    seen: set[str] = set()
    for feature in (feature for config in configs for feature in config.features or ()):
        if feature in seen:
            raise ValueError(
                f"tables: the feature {feature!r} is in two tables; "
                "put them in separate modules, or pass the keys under two features"
            )
        seen.add(feature)


class Lookup:
    def __init__(self, ledger: Ledger, configs: Sequence[TableConfig], pooled: bool) -> None:
        self._ledger, self._pooled, self._number = ledger, pooled, next(ledger.module_numbers)
        self._backend, self.fault = ledger.comm._backend, ledger.comm._fault
        self._exchange, self._tables = ledger.comm._exchange, repr([c.name for c in configs])
        self.dims: dict[str, int] = {}
        """Each feature's columns in the output, in configuration order."""
        self._targets: dict[str, _Target] = {}
        column = 0
        for config in configs:
            shard, pooling = ledger.comm._shard(config.name), _POOLINGS[config.pooling]
            before = _CVM_COLUMNS if pooled and pooling == CVM else 0
            for feature in config.features or ():
                self._targets[feature] = _Target(
                    shard._store, shard._index, column + before, pooling
                )
                self.dims[feature] = before + shard._width
                column += self.dims[feature]
        self._width = column if pooled else max(self.dims.values())
        stores = {target.store for target in self._targets.values()}
        self._clicked = [store for store in stores if store.layout.counts_clicks]
        self.packer = Packer(self._backend, self.dims)
        self._routes: Memo[list[_Route]] = Memo(self._backend.runtime)

    def _route(self, features: tuple[str, ...]) -> list[_Route]:
        present = set(features)
        for feature in self._targets:
            if feature not in present:
                raise missing_feature(feature, features)
        routes = []
        for store in dict.fromkeys(target.store for target in self._targets.values()):
            entries = [Feature(FOREIGN, 0, SUM, source) for source in range(len(features))]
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

    def __call__(
        self,
        pack: Callable[[], Packed],
        training: bool,
        show: Tensor | None = None,
        click: Tensor | None = None,
    ) -> tuple[Tensor, Packed, Bags]:
        """[samples, sum of dims] if pooled, else [keys, largest dim]; and what was looked up."""
        differentiable = torch.is_grad_enabled()
        mode = Mode.READ if not training else Mode.TRAIN if differentiable else Mode.PREVIEW
        if self._exchange is None:
            self._ledger.comm._warn_if_early()
            packed, shares, batch, out = self._prepare(pack, mode, show, click)
            pulls = [
                pull(store, batch, features, mode if store.trainable else Mode.READ, bound, out)
                for store, features, bound in shares
            ]
        else:
            with self._exchange.together(_FORWARDS[mode], self._tables) as call:
                packed, shares, batch, out = self._prepare(pack, mode, show, click)
                self._exchange.count_given(packed.keys.numel())
                call.details += repr([share.store.trainable for share in shares])
            if mode is Mode.TRAIN:
                self._ledger.expect_backward()
            pulls = []
            for trainable, its_mode in ((True, mode), (False, Mode.READ)):
                if chosen := [share for share in shares if share.store.trainable is trainable]:
                    arguments = (chosen, batch, its_mode, out, its_mode.absent)
                    pulls += pull_across(self._exchange, _FORWARDS[mode], *arguments)
        if differentiable:
            # A lasting anchor would tie each backward to the stream of an earlier one.
            anchor = torch.empty(0, device=self._backend.device, requires_grad=True)
            samples = None if batch.credits is None else (self._number, packed.samples)
            out = _record(anchor, batch.weights, (self._ledger, pulls, samples, out))
        return out, packed, batch.bags

    def _prepare(
        self, pack: Callable[[], Packed], mode: Mode, show: Tensor | None, click: Tensor | None
    ) -> tuple[Packed, list[Share], Batch, Tensor]:
        """All of a lookup that bad input can stop."""
        if torch._C._is_tracing():
            raise StateError("torch.jit.trace cannot record a table's lookup; use torch.compile")
        packed = pack()
        routes = self._routes.get(packed.features, lambda: self._route(packed.features))
        count, counts, shares = packed.keys.numel(), packed.counts, []
        for store, features, sources in routes:
            store.check()
            bound = count if counts is None else sum(counts[source] for source in sources)
            shares.append(Share(store, features, bound))
        given = None
        if not self._clicked:
            refuse_credits(show, click)
        elif mode is Mode.TRAIN and any(store.trainable for store in self._clicked):
            given = credits(show, click, packed.samples, self._backend.device)
        if mode is Mode.TRAIN:
            self._ledger.compact()
        weights = packed.weights if self._pooled else None
        if weights is not None and not torch.is_grad_enabled():
            weights = weights.detach()
        batch = Batch(packed.keys, self._bags(packed), weights, given)
        out = self._backend.floats(packed.samples if self._pooled else count, self._width)
        return packed, shares, batch, out
