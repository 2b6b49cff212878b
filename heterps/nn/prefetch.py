"""The batches that a module has been told of, and what has been done for them ahead of forward."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from heterps.engine import pipeline
from heterps.engine.engine import Engine
from heterps.engine.pipeline import Batch, GroupInput, Packed, Pull
from heterps.errors import StateError
from heterps.nn.inputs import SparseBatch, as_sparse_batch, map_tensors

T = TypeVar("T")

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
class _Ahead:
    number: int
    contents: Contents
    packed: Packed
    inputs: list[GroupInput]
    training: bool
    routed: list[Pull] | None = None
    """For each bundle of table groups."""
    trainable: list[bool] | None = None
    """Whether each group was, when it was routed."""


class Prefetcher:
    """A batch starts once the one before it has had its forward, which must not wait for it.

    All ranks have the same numbers in their queues, so they start the same batches.
    """

    def __init__(self, engine: Engine, features: Collection[str]) -> None:
        self._backend, self._background = engine.backend, engine.context.background
        self._router, self._features = engine.router, features
        self.queue: deque[_Ahead] = deque(maxlen=_MOST_BATCHES)
        self._numbers = itertools.count()

    def pack(self, given: Any, pack: Callable[[Any], Packed]) -> tuple[Contents, Packed]:
        runtime = self._backend.runtime
        if runtime.capturing():
            raise StateError("prefetch() cannot be captured in a CUDA graph; leave it out")
        with torch.inference_mode(False), torch.no_grad():
            packed = pack(mapped(given, self._features, lambda t: runtime.copied(t.detach())))
        return Contents(given, self._features), packed

    def add(
        self, contents: Contents, packed: Packed, inputs: list[GroupInput], training: bool
    ) -> None:
        self.queue.append(_Ahead(next(self._numbers), contents, packed, inputs, training))
        if len(self.queue) == 1:
            self._start(self.queue[0])
        else:
            self._background.resume()

    def find(self, given: Any, pack: Callable[[Any], Packed]) -> tuple[Packed, int]:
        """The batch, and its number if it has been prefetched."""
        if self.queue and not self._backend.runtime.capturing():
            contents = Contents(given, self._features)
            for ahead in self.queue:
                if ahead.contents.matches(contents):
                    learns = any(tensor.requires_grad for tensor in contents.tensors)
                    return pack(given) if learns else ahead.packed, ahead.number
        return pack(given), NO_BATCH

    def take(self, number: int, training: bool) -> list[Pull] | None:
        """Batches before it have been passed over. The background has been joined."""
        if number == NO_BATCH:
            return None
        while (ahead := self.queue.popleft()).number != number:
            pass
        now = training, [given.group.trainable for given in ahead.inputs]
        return ahead.routed if now == (ahead.training, ahead.trainable) else None

    def advance(self) -> None:
        """After a forward, when the caller's dense work is about to begin."""
        if self._backend.runtime.capturing():
            return
        if ahead := next((waiting for waiting in self.queue if waiting.routed is None), None):
            with self._router.together(_PREFETCH):  # It gives the route a number of its own.
                pass
            self._start(ahead)
        else:
            self._background.resume()

    @torch.inference_mode(False)
    def _start(self, ahead: _Ahead) -> None:
        ahead.routed = []
        with self._background.on_own_stream(), torch.no_grad():
            routed = self._route(ahead)
            ahead.trainable = [given.group.trainable for given in ahead.inputs]
            ahead.routed = routed
            targets = [target for pull in routed if pull.route for target in pull.route.targets]
            fetches = [target.group.tiers.prefetch(target.keys) for target in targets]
            if any(map(any, fetches)):
                self._background.begin_moves()
            for move in filter(None, (fetch.move for fetch in fetches)):
                move()
        self._background.resume([fetch.waiting for fetch in fetches if fetch.waiting])

    def _route(self, ahead: _Ahead) -> list[Pull]:
        # Bad lengths set a word that nothing reads. The forward raises, so no step before is lost.
        word = None if ahead.packed.lengths is None else self._backend.longs(1).zero_()
        batch, routed = Batch.of(self._backend, ahead.packed, {"word": word, "mirror": word}), []
        for bundle in pipeline.bundles(self._router, ahead.inputs):
            with self._router.moving(_PREFETCH), contextlib.ExitStack() as stack:
                segmenting = stack if ahead.training and bundle[0].group.trainable else None
                routed.append(
                    pipeline.route(self._backend, self._router, bundle, batch, segmenting, True)
                )
                if routed[-1].route is not None:
                    routed[-1].route.release()
        return routed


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
