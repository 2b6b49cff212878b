"""Finds out, before a replay between nodes, whether its batch fits the graph's all-to-all calls."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.engine.engine import Engine
from heterps.engine.pipeline import Pull
from heterps.engine.step_plan import StepPlanner
from heterps.errors import StateError
from heterps.nn.prefetch import Ahead, Contents, Pack, Prefetcher, mapped

PREPARE_REPLAY = "prepare_replay()"


class _CapturedLookup:
    def __init__(
        self, given: Any, features: Collection[str], pack: Pack, size: int, pulls: Sequence[Pull]
    ) -> None:
        self.given, self.pack, self.size = mapped(given, features, Tensor.detach), pack, size
        self._integers = [t for t in Contents(given, features).tensors if not t.is_floating_point()]
        routes = [pull.route for pull in pulls if pull.route]
        self.capacities = {
            group: capacity
            for route in routes
            for hop in route.hops
            for group, capacity in zip(route.groups, hop.link.capacities or (), strict=False)
        }

    @functools.cached_property
    def is_made_by_graph(self) -> bool:
        """Whether an input lies in a graph's own memory, and so has no values before the replay."""
        tensors = [tensor for tensor in self._integers if tensor.is_cuda]
        if not tensors or torch.cuda.get_allocator_backend() != "native":
            return False
        return any(
            0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
            for segment in torch.cuda.memory_snapshot()
            if any(segment["segment_pool_id"])
            for tensor in tensors
        )


class ReplayCheck:
    """One module's captured lookups. All ranks make each call together, under the tables' guard.

    No call says which graph is about to be replayed. So the latest for each size of batch counts:
    the one that suits the prefetched batch, or else all of them.
    """

    def __init__(self, planner: StepPlanner, prefetcher: Prefetcher) -> None:
        self._planner, self._prefetcher = planner, prefetcher
        self._graphs: dict[tuple[int, ...], list[_CapturedLookup]] = {}
        """By the sizes of their lookups. Captures with nothing between them count as one."""
        self._capture: list[_CapturedLookup] = []
        self._counted: list[tuple[_CapturedLookup, Ahead]] = []

    def note(self, given: Any, pack: Pack, pulls: Sequence[Pull]) -> None:
        """A lookup that has just been captured."""
        size = self._planner.engine.router.most_keys
        self._capture.append(_CapturedLookup(given, self._planner.dims, pack, size, pulls))

    def end_capture(self) -> None:
        if self._capture:
            self._graphs[tuple(lookup.size for lookup in self._capture)] = self._capture
            self._capture = []

    def choose(self) -> bool:
        """Picks the batches to check. Returns whether they have been counted ahead."""
        self.end_capture()
        self._prefetcher.feeds_replays = True
        if ahead := self._prefetcher.next_in_line():
            suited = [sizes for sizes in self._graphs if ahead.most_keys in sizes]
            if suited == [(ahead.most_keys,)]:
                self._counted = [(self._graphs[suited[0]][0], ahead)]
                return ahead.routed is not None
        self._counted = []
        for lookup in itertools.chain(*self._graphs.values()):
            if lookup.is_made_by_graph:
                raise StateError(
                    f"the graph makes the keys of {list(self._planner.dims)} itself, so they "
                    "cannot be counted before a replay between nodes; make them outside the "
                    "graph, or prefetch each batch if the module has one lookup a step"
                )
            ahead = self._prefetcher.plan(lookup.given, lookup.pack, False)
            ahead.most_keys = lookup.size
            self._counted.append((lookup, ahead))
        return False

    def count(self) -> None:
        for _, ahead in self._counted:
            if ahead.routed is None:
                self._prefetcher.start(ahead)

    def fits(self) -> bool:
        """It waits for the counts, and for no later work of the device.

        Each table's unknown key may join a peer's share, in the place of other peers' keys.
        """
        return all(
            keys + len(group.tables) * group.layout.has_unknown <= lookup.capacities[group]
            for lookup, ahead in self._counted
            for groups, largest in ahead.counts
            for group, keys in zip(groups, largest(), strict=True)
        )

    def advance(self) -> None:
        """Counts the next prefetched batch, ahead of this one's replay."""
        self._counted = []
        self._prefetcher.skip()


def prepare_replay(
    engine: Engine, checks: Sequence[ReplayCheck], upload_rates: Callable[[], None]
) -> list[int]:
    """Returns the ranks whose keys do not fit."""
    router = engine.router
    with router.together(PREPARE_REPLAY) as call:
        for group in engine.groups:
            group.prepare_replay()
        upload_rates()
        counted = [check.choose() for check in checks]
        call.details = repr(counted)
        call.values = (all(counted) and all(check.fits() for check in checks),)
    if not all(counted):
        for check in checks:
            check.count()
        with router.together(PREPARE_REPLAY) as call:
            call.values = (all(check.fits() for check in checks),)
    for check in checks:
        check.advance()
    return [rank for rank, (fits,) in enumerate(call.answers) if not fits]
