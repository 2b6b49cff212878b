"""Times what a job's ranks cost each other, apart from any step that they take together.

Each rank steps as a world of one, all at once, and they meet after its lookup and after its update.
A call is thus timed as a step meets it, by ranks that arrive unevenly and with cold caches.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from heterps.bench.scaling.reports import Links
from heterps.bench.scaling.work import Collection, FixedGradient, Learner, alone
from heterps.bench.scaling.worlds import World
from heterps.bench.timing import BATCHES, require_same, times_us
from heterps.bench.workloads import Workload
from heterps.comm.job.ring import Ring

_LEAST_BYTES = 2**21  # Latency is then a small part of the time.
_STEPS = BATCHES // 2  # For each call, in a turn.

Call = Callable[[], object]


def _all_to_all(ring: Ring, share: int, device: torch.device) -> Call:
    """Of `share` floats for each rank."""
    sent = torch.full((ring.world_size, share), float(ring.rank), device=device)
    out = ring.all_to_all(sent)
    senders = torch.arange(ring.world_size, device=device, dtype=out.dtype)
    require_same("an all-to-all", out, senders[:, None].expand_as(out))
    return functools.partial(ring.all_to_all, sent, out=out)


class JobProbe:
    """All of the world's ranks make it, and call its methods, together."""

    def __init__(
        self, world: World, workload: Workload, routings: Sequence[str], numbers: Sequence[Tensor]
    ) -> None:
        self._world, self._routings, device = world, routings, world.real.device
        self._tables = Collection(workload, device, alone())
        head = FixedGradient(workload, world.real.rank, device)
        self._learner, self._batches = Learner(self._tables, head, numbers), itertools.count()
        for batch in range(BATCHES):
            self._learner.step(batch)
        # The rows of a quarter of the keys are about those of the distinct ones.
        self._floats = max(len(numbers[0]) * workload.dim, _LEAST_BYTES) // 4
        self._calls: dict[object, Call] = {}
        rings = [world.communicator(routing).inter for routing in routings]
        for ring in [*rings, *([world.real.inner] if device.type == "cuda" else [])]:
            if ring.world_size > 1:
                for share in (1, self._share(ring)):
                    self._calls[ring, share] = _all_to_all(ring, share, device)
        for routing in routings:
            self._calls[routing] = functools.partial(self._rendezvous, routing)
        self._times: dict[object, list[float]] = {name: [] for name in self._calls}

    def _share(self, ring: Ring) -> int:
        return self._floats // ring.world_size

    def _rendezvous(self, routing: str) -> None:
        if self._world.real.device.type == "cuda":  # Or the device's work would hide it.
            torch.cuda.synchronize(self._world.real.device)
        self._world.communicator(routing).barrier()

    def _parts(self, call: Call) -> list[Call]:
        batch = next(self._batches) % BATCHES
        stages = self._learner.stages(self._learner.keys[batch], batch)
        return [lambda: next(stages), call, lambda: list(stages), call]

    def take_turn(self) -> None:
        for name, call in self._calls.items():
            parts = [part for _ in range(_STEPS) for part in self._parts(call)]
            self._world.synchronize()
            self._times[name] += times_us(
                lambda i, parts=parts: parts[i](),  # type: ignore[misc]
                len(parts),
                self._world.real.device,
            )

    def finish(self) -> tuple[dict[str, Links], float]:
        """Each routing's links, and the step of a world of one if it waits for the slowest."""
        self._tables.comm.close()
        gathered = torch.tensor(self._world.gather(list(self._times.values())), device="cpu")
        # [ranks, calls, steps, halves of a step, the work and the call]
        times = gathered.view(len(gathered), len(self._calls), -1, 2, 2)
        slowest = times[..., 0].amax(0).sum(-1)
        added = (times.sum((-2, -1)).mean(0) - slowest).clamp(min=0) / 2
        call_us = dict(zip(self._calls, map(statistics.median, added.tolist()), strict=True))
        links = {routing: self._links(routing, call_us) for routing in self._routings}
        return links, float(slowest.median())

    def _links(self, routing: str, call_us: dict[object, float]) -> Links:
        def gb_s(ring: Ring, peers: int) -> float | None:
            if not peers or (ring, 1) not in call_us:
                return None
            wire_us = call_us[ring, self._share(ring)] - call_us[ring, 1]
            return 4 * self._share(ring) * peers / wire_us / 1e3 if wire_us > 0 else None

        ring, node = self._world.communicator(routing).inter, self._world.real.inner
        near = len(set(ring.ranks) & set(node.ranks))
        return Links(
            inner_gb_s=gb_s(ring, near - 1) or gb_s(node, node.world_size - 1),
            inter_gb_s=gb_s(ring, ring.world_size - near),
            latency_us=call_us.get((ring, 1), 0.0),
            rendezvous_us=call_us[routing],
        )
