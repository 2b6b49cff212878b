"""The batches that a module has been told of, and what has been done for them ahead of forward."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from heterps.engine import pipeline
from heterps.engine.pipeline import Batch, GroupInput, Packed, Pull
from heterps.engine.route_handle import RouteHandle
from heterps.engine.step_plan import StepPlanner, frozen_state
from heterps.errors import StateError
from heterps.nn.inputs import SparseBatch, as_sparse_batch, map_tensors
from heterps.table.group import TableGroup

T = TypeVar("T")
Pack = Callable[[Any], Packed]

# Each holds a lookup's memory, so a caller whose forwards never get these batches loses little.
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
        return {name: part(given) if name in features else given for name, given in batch.items()}
    sparse = None if isinstance(batch, Tensor) else as_sparse_batch(batch)
    return part(batch) if sparse is None else map_tensors(sparse, change)


class Contents:
    """Two batches have one `identity` only if they have the same memory, unwritten since."""

    def __init__(self, batch: Any, features: Collection[str]) -> None:
        self.tensors: list[Tensor] = []  # Held, so that no other batch gets their addresses.
        same = mapped(batch, features, self._note)
        if isinstance(same, dict):
            form: object = [
                (name, len(given) if isinstance(given, tuple) else 0)
                for name, given in same.items()
                if name in features
            ]
        else:
            form = same.keys() if isinstance(same, SparseBatch) else None
        self.identity = (
            form,
            [
                (t.data_ptr(), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t._version)
                if not t.is_inference()  # Such a tensor does not count writes.
                else object()
                for t in self.tensors
            ],
        )
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [tensor._version for tensor in self.tensors if not tensor.is_inference()]

    def matches(self, later: "Contents") -> bool:
        """A compiled graph's view of a tensor does not share its count of writes."""
        return self.identity == later.identity and self._versions == self._read_versions()

    def _note(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        return tensor


@dataclass(slots=True)
class Ahead:
    contents: Contents
    packed: Packed
    inputs: list[GroupInput]
    training: bool
    number: int = NO_BATCH
    is_from_loop: bool = False
    """Whether `prefetching` has told of it, and so says when its turn has come."""
    most_keys: int = 0
    """Of any rank's batch."""
    routed: list[Pull] | None = None
    """For each bundle of table groups."""
    frozen: list[object] | None = None
    """Each group's `frozen_state`, when it was routed."""
    counts: list[tuple[list[TableGroup], Callable[[], list[int]]]] = field(default_factory=list)
    """Some groups, and what gives the most keys that each has for one peer in another node."""


class Prefetcher:
    """A batch starts once the one before it has had its forward, which must not wait for it.

    All ranks have the same numbers in their queues, so they start the same batches.
    """

    def __init__(self, planner: StepPlanner) -> None:
        engine, self._planner, self._features = planner.engine, planner, planner.dims
        self._backend, self._background = engine.backend, engine.context.background
        self._router = engine.router
        self.queue: deque[Ahead] = deque(maxlen=_MOST_BATCHES)
        self._numbers = itertools.count()
        self.current = NO_BATCH
        """The number of the batch that a loop over `prefetching` is at."""
        self.feeds_replays = False
        """A graph routes its batch itself, so between nodes its keys are only counted ahead."""

    def plan(self, given: Any, pack: Pack, training: bool) -> Ahead:
        runtime = self._backend.runtime
        if runtime.capturing():
            raise StateError("prefetch() cannot be captured in a CUDA graph; leave it out")
        with torch.inference_mode(False), torch.no_grad():
            packed = pack(mapped(given, self._features, lambda t: runtime.copied(t.detach())))
        return Ahead(
            Contents(given, self._features), packed, self._planner.inputs(packed), training
        )

    def add(self, ahead: Ahead) -> None:
        """It follows the batch's rendezvous."""
        ahead.number, ahead.most_keys = next(self._numbers), self._router.most_keys
        self.queue.append(ahead)
        if len(self.queue) == 1:
            self.start(ahead)
        else:
            self._background.resume()

    def find(self, given: Any, pack: Pack) -> tuple[Packed, int]:
        """The batch, and its number if it has been prefetched."""
        if self.queue and not self._backend.runtime.capturing():
            contents = Contents(given, self._features)
            for ahead in self.queue:
                if ahead.contents.matches(contents):
                    learns = any(tensor.requires_grad for tensor in contents.tensors)
                    return pack(given) if learns else ahead.packed, ahead.number
        return pack(given), NO_BATCH

    def _pop(self, number: int) -> Ahead:
        """Batches before it have been passed over."""
        while (ahead := self.queue.popleft()).number != number:
            pass
        return ahead

    def take(self, number: int, training: bool) -> list[Pull] | None:
        """For a forward. The background has been joined."""
        if number == NO_BATCH:
            return None
        ahead, self.feeds_replays = self._pop(number), False
        now = training, [frozen_state(given.group) for given in ahead.inputs]
        return ahead.routed if now == (ahead.training, ahead.frozen) else None

    def claim(self) -> int:
        """Marks the latest batch as a loop's, and returns its number."""
        for ahead in list(self.queue)[-1:]:
            ahead.is_from_loop = True
            return ahead.number
        return NO_BATCH

    def next_in_line(self) -> Ahead | None:
        """What a replay is taken to be for, since it is given no batch."""
        if self.current != NO_BATCH:
            return next((ahead for ahead in self.queue if ahead.number == self.current), None)
        return next((ahead for ahead in self.queue if not ahead.is_from_loop), None)

    def skip(self) -> None:
        """For a replay."""
        if ahead := self.next_in_line():
            self._pop(ahead.number)
        self.advance()

    def advance(self) -> None:
        """After a forward, when the caller's dense work is about to begin."""
        if self._backend.runtime.capturing():
            return
        if ahead := next((waiting for waiting in self.queue if waiting.routed is None), None):
            self.start(ahead)
        else:
            self._background.resume()

    @torch.inference_mode(False)
    @torch.no_grad()
    def start(self, ahead: Ahead) -> None:
        ahead.routed = []
        ahead.training &= not self.feeds_replays
        if self._router.crosses_nodes and not self._router.has_tiers:
            return self._send(ahead)
        with self._background.on_own_stream():
            routes = self._route(ahead, to_owners=True)
            targets = [target for route in routes for target in route.targets]
            fetches = [target.group.tiers.prefetch(target.keys) for target in targets]
            if any(map(any, fetches)):
                self._background.begin_moves()
            for move in filter(None, (fetch.move for fetch in fetches)):
                move()
        self._background.resume([fetch.waiting for fetch in fetches if fetch.waiting])

    def _send(self, ahead: Ahead) -> None:
        """Only the network's part runs beside the caller's work, and it starts before that does.

        So every rank's GPU starts it at the same place among DDP's and FSDP's collectives.
        """
        for route in self._route(ahead, to_owners=False):
            if route.pause and (transfer := route.pause.transfer):
                with self._router.moving(_PREFETCH):
                    ahead.counts.append((route.groups, transfer.count()))
                    if not self.feeds_replays:
                        transfer.begin()
        if self.feeds_replays:  # The replay deduplicates them again, and counts that too.
            self._router.count_given(ahead.packed.keys.numel())

    def _route(self, ahead: Ahead, to_owners: bool) -> list[RouteHandle]:
        backend, router, routed, routes = self._backend, self._router, [], []
        with router.moving(_PREFETCH):
            # Bad lengths set a word that nothing reads. The forward raises, so no step is lost.
            word = None if ahead.packed.lengths is None else backend.longs(1).zero_()
            batch = Batch.of(backend, ahead.packed, {"word": word, "mirror": word})
            for bundle in pipeline.bundles(router, ahead.inputs, ahead.training):
                with contextlib.ExitStack() as stack:
                    segmenting = stack if ahead.training and bundle[0].group.trainable else None
                    pull = pipeline.route(
                        backend, router, bundle, batch, segmenting, ahead.most_keys
                    )
                    assert pull.route is not None
                    if to_owners:
                        router.resume(pull.route, segmenting)
                    pull.route.release()
                routed.append(pull)
                routes.append(pull.route)
        ahead.routed, ahead.frozen = routed, [frozen_state(given.group) for given in ahead.inputs]
        return routes


def one_ahead(batches: Iterable[T], tell: Callable[[T], Prefetcher]) -> Iterator[T]:
    """Yields each batch after telling of the next. An error in the next comes in its turn."""
    rest, held = iter(batches), list[tuple[T, Prefetcher, int]]()

    def give_out() -> Iterator[T]:
        for batch, prefetcher, number in held:
            prefetcher.current = number
            try:
                yield batch
            finally:
                if prefetcher.current == number:  # A loop that was left may be closed much later.
                    prefetcher.current = NO_BATCH

    while True:
        try:
            told = [(batch, tell(batch)) for batch in itertools.islice(rest, 1)]
            coming = [(batch, prefetcher, prefetcher.claim()) for batch, prefetcher in told]
        except Exception:
            yield from give_out()
            raise
        yield from give_out()
        if not (held := coming):
            return
