"""A module's lookup: its features routed to stores, under autograd."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heterps.backend.operands import Bags, Features
from heterps.backend.structs import CVM, FOREIGN, POOLINGS, SUM, Feature
from heterps.comm.exchange.pull import Share, by_trainable, pull_across
from heterps.comm.job.thread_order import in_turn
from heterps.errors import StateError
from heterps.nn.inputs import Packed, Packer, missing_feature
from heterps.nn.ledger import Ledger
from heterps.nn.prefetch import NO_BATCH, Prefetcher
from heterps.nn.record import record
from heterps.table.checks import credits, refuse_credits
from heterps.table.config import CVM_COLUMNS, TableConfig
from heterps.table.fault import Fault
from heterps.table.memo import Memo
from heterps.table.plan import Batch, Mode, describe_features, pull
from heterps.table.store import Store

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
        self._backend, self._fault = ledger.comm._backend, ledger.comm._fault
        self._lock, self._readers = ledger.comm._site.lock, threading.local()
        self._exchange, self._tables = ledger.comm._exchange, repr([c.name for c in configs])
        self.dims: dict[str, int] = {}
        """Each feature's columns in the output, in configuration order."""
        self._targets: dict[str, _Target] = {}
        column = 0
        for config in configs:
            shard, pooling = ledger.comm._shard(config.name), POOLINGS[config.pooling]
            before = CVM_COLUMNS if pooled and pooling == CVM else 0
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
        self._prefetcher = Prefetcher(ledger.comm._site, self._exchange, self.dims, pooled)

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

    def check_fault(self) -> None:
        with self._lock.reading:
            self._fault.check()

    def _readers_fault(self) -> Fault:
        """Readers that run side by side must not get one another's errors."""
        fault: Fault | None = getattr(self._readers, "fault", None)
        if fault is None:
            fault = self._readers.fault = Fault(self._backend)
        return fault

    def _bags(self, packed: Packed, fault: Fault) -> Bags:
        if packed.lengths is None:
            return Bags(packed.keys.numel(), packed.samples)
        bags = self._backend.bags(
            packed.lengths, packed.samples, packed.keys.numel(), packed.ends, fault.words
        )
        fault.check()
        return bags

    def _shares(self, packed: Packed) -> list[Share]:
        routes = self._routes.get(packed.features, lambda: self._route(packed.features))
        count, counts, shares = packed.keys.numel(), packed.counts, []
        for store, features, sources in routes:
            store.check()
            bound = count if counts is None else sum(counts[source] for source in sources)
            shares.append(Share(store, features, bound))
        if count and not packed.samples:
            raise ValueError("lengths is empty, so it does not add up to the number of keys")
        return shares

    def prefetch(self, given: Any, pack: Callable[[Any], Packed], training: bool) -> None:
        in_turn(self._ledger.guard, self._prefetch, given, pack, training)

    def _prefetch(self, given: Any, pack: Callable[[Any], Packed], training: bool) -> None:
        with self._ledger.comm._together("prefetch()") as call:
            contents, packed = self._prefetcher.pack(given, pack)
            shares, call.details = self._shares(packed), f"{self._tables} {training}"
        self._prefetcher.add(contents, packed, shares, training)

    def __call__(
        self,
        given: Any,
        pack: Callable[[Any], Packed],
        training: bool,
        show: Tensor | None = None,
        click: Tensor | None = None,
    ) -> tuple[Tensor, Packed, Bags]:
        """[samples, sum of dims] if pooled, else [keys, largest dim]; and what was looked up."""
        differentiable = torch.is_grad_enabled()
        mode = Mode.READ if not training else Mode.TRAIN if differentiable else Mode.PREVIEW
        if mode is not Mode.TRAIN and self._exchange is None and self._lock.shares_reads:
            with self._lock.reading:
                if self._prefetcher.is_idle:
                    return self._run(given, pack, mode, show, click, self._readers_fault())
        return in_turn(self._ledger.guard, self._run, given, pack, mode, show, click, self._fault)

    def _run(
        self,
        given: Any,
        pack: Callable[[Any], Packed],
        mode: Mode,
        show: Tensor | None,
        click: Tensor | None,
        fault: Fault,
    ) -> tuple[Tensor, Packed, Bags]:
        training, prefetcher = mode is not Mode.READ, self._prefetcher
        if self._exchange is None:
            self._ledger.comm._warn_if_early()
            packed, number = prefetcher.find(given, pack)
            shares, batch, out = self._prepare(packed, mode, show, click, fault)
            planned, pulls = prefetcher.take(number, training).planned, []
            for store, features, bound in shares:
                its_mode = mode if store.trainable else Mode.READ
                pulls.append(pull(store, batch, features, its_mode, bound, out, planned.get(store)))
        else:
            with self._exchange.together(_FORWARDS[mode], self._tables) as call:
                packed, number = prefetcher.find(given, pack)
                shares, batch, out = self._prepare(packed, mode, show, click, fault)
                self._exchange.count_given(packed.keys.numel())
                call.details += repr([share.store.trainable for share in shares])
                call.values = (number,)
            if mode is Mode.TRAIN:
                self._ledger.expect_backward()
            agreed = len(set(call.answers)) == 1
            routed, pulls = prefetcher.take(number if agreed else NO_BATCH, training).routed, []
            for trainable, chosen in by_trainable(shares):
                its_mode = mode if trainable else Mode.READ
                arguments = (chosen, batch, its_mode, out, its_mode.absent, routed.get(trainable))
                pulls += pull_across(self._exchange, _FORWARDS[mode], *arguments)
        prefetcher.advance()
        if torch.is_grad_enabled():
            # A lasting anchor would tie each backward to the stream of an earlier one.
            anchor = torch.empty(0, device=self._backend.device, requires_grad=True)
            samples = None if batch.credits is None else (self._number, packed.samples)
            out = record(anchor, batch.weights, (self._ledger, pulls, samples, out))
        return out, packed, batch.bags

    def _prepare(
        self, packed: Packed, mode: Mode, show: Tensor | None, click: Tensor | None, fault: Fault
    ) -> tuple[list[Share], Batch, Tensor]:
        """All of a lookup that bad input can stop."""
        if torch._C._is_tracing():
            raise StateError("torch.jit.trace cannot record a table's lookup; use torch.compile")
        shares, count = self._shares(packed), packed.keys.numel()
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
        batch = Batch(packed.keys, self._bags(packed, fault), weights, given)
        out = self._backend.floats(packed.samples if self._pooled else count, self._width)
        return shares, batch, out
