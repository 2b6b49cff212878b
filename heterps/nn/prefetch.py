"""The batches that a module has been told of, and what has been done for them ahead of forward."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from heterps.backend.operands import Bags, KeyList
from heterps.comm.exchange.exchange import Exchange
from heterps.comm.exchange.pull import Routed, Share, by_trainable, route_ahead
from heterps.errors import StateError
from heterps.nn.inputs import Packed, as_sparse_batch
from heterps.table.plan import Batch, Planned, plan_ahead
from heterps.table.site import Site
from heterps.table.store import Store

T = TypeVar("T")

# Each holds a plan's memory, so a caller whose forwards never get these batches loses little.
_MOST_BATCHES = 4

NO_BATCH = -1
_PREFETCH = "prefetch()"


def mapped(batch: Any, features: Collection[str], change: Callable[[Tensor], Tensor]) -> Any:
    """The batch with each tensor changed that a module reads. What is not valid stays as it is."""

    def part(given: Any) -> Any:
        if isinstance(given, tuple | list):
            return tuple(map(part, given))
        return change(given) if isinstance(given, Tensor) else given

    if isinstance(batch, Mapping):
        return {name: part(its) if name in features else its for name, its in batch.items()}
    sparse = None if isinstance(batch, Tensor) else as_sparse_batch(batch)
    return part(batch) if sparse is None else sparse._map(change)


class Contents:
    """Equal for two batches only if they have the same memory, and torch has not written to it."""

    def __init__(self, batch: Any, features: Collection[str]) -> None:
        self.tensors: list[Tensor] = []  # Held, so that no other batch gets their addresses.
        same = mapped(batch, features, self._note)
        if isinstance(same, dict):
            self._shape: object = [
                (name, len(its) if isinstance(its, tuple) else 0)
                for name, its in same.items()
                if name in features
            ]
        else:
            self._shape = getattr(same, "_features", None)
        self._stamps = [
            (t.data_ptr(), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t._version)
            if not t.is_inference()  # Such a tensor does not count writes.
            else object()
            for t in self.tensors
        ]

    def _note(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        return tensor

    def matches(self, other: "Contents") -> bool:
        return (self._shape, self._stamps) == (other._shape, other._stamps)


class Plans(NamedTuple):
    planned: dict[Store, Planned]
    routed: dict[bool, Routed]
    """On several ranks, by whether the stores are trainable."""


_NO_PLANS = Plans({}, {})


@dataclass(slots=True)
class _Ahead:
    number: int
    contents: Contents
    packed: Packed
    shares: list[Share]
    training: bool
    plans: Plans | None = None
    trainable: list[bool] | None = None
    """Whether each store was, when the plans were made."""


class Prefetcher:
    """A batch starts once the one before it has had its forward, which must not wait for it.

    All ranks have the same numbers in their queues, so they start the same batches.
    """

    def __init__(
        self, site: Site, exchange: Exchange | None, features: Collection[str], pooled: bool
    ) -> None:
        self._backend, self._background = site.backend, site.background
        self._exchange, self._features, self._pooled = exchange, features, pooled
        self._queue: deque[_Ahead] = deque(maxlen=_MOST_BATCHES)
        self._numbers = itertools.count()

    @property
    def is_idle(self) -> bool:
        """Whether a forward would leave it as it is."""
        return not self._queue and not self._background.chores

    def pack(self, given: Any, pack: Callable[[Any], Packed]) -> tuple[Contents, Packed]:
        runtime = self._backend.runtime
        if runtime.capturing():
            raise StateError("prefetch() cannot be captured in a CUDA graph; leave it out")
        with torch.inference_mode(False), torch.no_grad():
            packed = pack(mapped(given, self._features, lambda t: runtime.copied(t.detach())))
        return Contents(given, self._features), packed

    def add(self, contents: Contents, packed: Packed, shares: list[Share], training: bool) -> None:
        self._queue.append(_Ahead(next(self._numbers), contents, packed, shares, training))
        if len(self._queue) == 1:
            self._start(self._queue[0])
        else:
            self._background.resume()

    def find(self, given: Any, pack: Callable[[Any], Packed]) -> tuple[Packed, int]:
        """The batch, and its number if it has been prefetched."""
        if self._queue and not self._backend.runtime.capturing():
            contents = Contents(given, self._features)
            for ahead in self._queue:
                if ahead.contents.matches(contents):
                    learns = any(tensor.requires_grad for tensor in contents.tensors)
                    return pack(given) if learns else ahead.packed, ahead.number
        return pack(given), NO_BATCH

    def take(self, number: int, training: bool) -> Plans:
        """Batches before it have been passed over. The background has been joined."""
        if number == NO_BATCH:
            return _NO_PLANS
        while (ahead := self._queue.popleft()).number != number:
            pass
        now = training, [share.store.trainable for share in ahead.shares]
        return (
            ahead.plans if ahead.plans and now == (ahead.training, ahead.trainable) else _NO_PLANS
        )

    def advance(self) -> None:
        """After a forward, when the caller's dense work is about to begin."""
        if self.is_idle or self._backend.runtime.capturing():
            return
        if ahead := next((its for its in self._queue if its.plans is None), None):
            if self._exchange is not None:
                with self._exchange.together(_PREFETCH):  # It gives the trip a number of its own.
                    pass
            self._start(ahead)
        else:
            self._background.resume()

    def _batch(self, packed: Packed) -> Batch:
        """Bad lengths make it a batch of no keys. The forward raises, so no step before is lost."""
        bags = Bags(packed.keys.numel(), packed.samples)
        if packed.lengths is not None:
            word = self._backend.longs(1).zero_()
            sizes = packed.samples, packed.keys.numel(), packed.ends
            bags = self._backend.bags(packed.lengths, *sizes, (word.data_ptr(),) * 2)
        return Batch(packed.keys, bags, packed.weights if self._pooled else None)

    @torch.inference_mode(False)
    def _start(self, ahead: _Ahead) -> None:
        ahead.plans, ahead.trainable = Plans({}, {}), [its.store.trainable for its in ahead.shares]
        with self._background.aside(), torch.no_grad():
            owned = self._plan(ahead, ahead.plans)
            stagings = [store.stage(keys) for store, keys in owned]
            if any(map(any, stagings)):
                self._background.begin_moves()
            for move in filter(None, (staging.move for staging in stagings)):
                move()
        self._background.resume([its.waiting for its in stagings if its.waiting])

    def _plan(self, ahead: _Ahead, plans: Plans) -> list[tuple[Store, KeyList]]:
        """Returns the distinct keys whose rows this rank holds."""
        batch = self._batch(ahead.packed)
        if self._exchange is None:
            for store, features, bound in ahead.shares:
                trains = ahead.training and store.trainable
                plans.planned[store] = plan_ahead(store, batch, features, bound, trains)
            return [(store, its.distinct.list) for store, its in plans.planned.items()]
        for trainable, shares in by_trainable(ahead.shares):
            trains = ahead.training and trainable
            plans.routed[trainable] = route_ahead(self._exchange, _PREFETCH, shares, batch, trains)
        return [(t.store, t.keys) for its in plans.routed.values() for t in its.trip.targets]


def one_ahead(batches: Iterable[T], tell: Callable[[T], None]) -> Iterator[T]:
    """Yields each batch after telling of the next. An error in the next comes in its turn."""
    rest, held = iter(batches), list[T]()
    while True:
        try:
            coming = list(itertools.islice(rest, 1))
            for batch in coming:
                tell(batch)
        except Exception:
            yield from held
            raise
        yield from held
        if not (held := coming):
            return
