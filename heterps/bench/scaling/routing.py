"""One rank's share of a node's step, as sender and as owner, beside the step of a world of one.

The ranks are threads that share one device, and only one of them runs at a time. So the figure
holds all of a rank's kernels, and no link and no wait for a peer.
"""

import dataclasses
import gc
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.bench.scaling import kernel_probe
from heterps.bench.scaling.oracle import Oracle
from heterps.bench.scaling.rank_scheduler import RankScheduler, without_peers
from heterps.bench.scaling.reports import Routing
from heterps.bench.scaling.traffic import TWO_LEVEL, Counters
from heterps.bench.scaling.traffic_simulator import TrafficSimulator
from heterps.bench.scaling.work import Collection, FixedGradient, Learner, alone, draw, shaped
from heterps.bench.timing import BATCHES, WrongAnswerError, device_name, times_us
from heterps.bench.workloads import Workload, scramble

_FILL_KEYS = 2**19
_ROUNDS = {"cpu": 2, "cuda": 5}


class _Rank:
    def __init__(
        self,
        workload: Workload,
        head: FixedGradient,
        device: torch.device,
        communicator: heterps.Communicator | None = None,
        turn: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """Fills the tables, takes a step on batch 0, and checks that step's output."""
        rank, ranks = (communicator.rank, communicator.world_size) if communicator else (0, 1)
        self._tables = Collection(workload, device, communicator or alone())
        with turn():  # Or each thread would compile each kernel.
            self._fill(workload, device, rank, ranks)
            self.numbers = draw(workload, rank, device)
            self.learner = Learner(self._tables, head, self.numbers)
            pooled, grad = self.learner.observed_step(0)
        self.oracle = Oracle(communicator, workload, self._tables.configs, self.numbers[0])
        self.oracle.require("the output", pooled)
        self.oracle.update(grad)

    def _fill(self, workload: Workload, device: torch.device, rank: int, ranks: int) -> None:
        for table, config in enumerate(self._tables.configs):
            rows = workload.table_rows(table)
            numbers = torch.arange(rows.start, rows.stop, device=device)
            for some in numbers.split(_FILL_KEYS * ranks):
                self._tables.comm.pull_sparse(config.name, scramble(some[rank::ranks]))

    def counters(self) -> Counters:
        return Counters.of(self._tables.comm.stats()["exchange"])

    def applied_steps(self) -> int:
        tables = self._tables.comm.stats()["tables"].values()
        if any(table["dropped_updates"] for table in tables):
            raise WrongAnswerError("some updates were not finite, and were dropped")
        return int(min(table["steps"] for table in tables))


class _Replay:
    def __init__(self, rank: _Rank, pool: Any, keeps_output: bool) -> None:
        """No two graphs run together, so they share their memory."""
        self._rank, self._graph = rank, torch.cuda.CUDAGraph()
        self._keys = rank.learner.keys[0].clone()
        with torch.cuda.graph(self._graph, pool):
            *_, pooled = rank.learner.stages(self._keys, 0)
        self._pooled = pooled.detach() if keeps_output else None

    def load(self, batch: int) -> None:
        self._keys.copy_(self._rank.learner.keys[batch])

    def run(self) -> None:
        self._graph.replay()

    def check(self) -> None:
        """On batch 0, which the rank's first step has updated."""
        self.run()
        assert self._pooled is not None
        self._rank.oracle.require("the update", self._pooled)


class _Timed:
    """The times of rank 0 and of the world of one, and what rank 0 counted meanwhile."""

    def __init__(self, first: _Rank) -> None:
        self.routed_us: list[float] = []
        self.alone_us: list[float] = []
        self._first, self._before, self._steps = first, first.counters(), first.applied_steps()

    def counted(self) -> Counters:
        if (applied := self._first.applied_steps() - self._steps) != len(self.routed_us):
            raise WrongAnswerError(f"{applied} of {len(self.routed_us)} steps were applied")
        return self._first.counters().since(self._before)


def _time_replays(ranks: Sequence[_Rank], single: _Rank, device: torch.device) -> _Timed:
    """The peers' steps run first, untimed, and leave their keys of that batch in their windows."""
    pool = torch.cuda.graph_pool_handle()
    gc.collect()  # A collection during a capture might free memory, which would spoil it.
    with without_peers():
        replays = [_Replay(rank, pool, rank in (single, ranks[0])) for rank in (single, *ranks)]
    of_single, of_first, *of_peers = replays

    def prepare(batch: int) -> None:
        for replay in replays:
            replay.load(batch)
        for replay in of_peers:
            replay.run()

    prepare(0)  # Rank 0's window still has its keys of batch 0, so the peers answer those.
    of_first.check()
    of_single.check()
    timed, parts = _Timed(ranks[0]), (prepare, lambda _: of_first.run(), lambda _: of_single.run())
    count = len(parts) * BATCHES * _ROUNDS[device.type]
    times = times_us(lambda i: parts[i % len(parts)](i // len(parts) % BATCHES), count, device)
    timed.routed_us, timed.alone_us = times[1 :: len(parts)], times[2 :: len(parts)]
    return timed


def _time_eager(rank: _Rank, single: _Rank | None, scheduler: RankScheduler) -> _Timed:
    """All ranks call it, and rank 0 gives the world of one."""
    for each in filter(None, (rank, single)):
        each.oracle.require("the update", each.learner.step(0))
    timed = _Timed(rank)
    for step in range(BATCHES * _ROUNDS["cpu"]):
        for timed_rank, times in ((rank, timed.routed_us), (single, timed.alone_us)):
            if timed_rank is not None:
                with scheduler.taken():
                    timed_rank.learner.step(step % BATCHES)
                times.append(scheduler.held_us)
    return timed


def measure(name: str, scale: float, ranks: int, device: torch.device) -> Routing:
    workload, scheduler, on_gpu = shaped(name, scale), RankScheduler(device), device.type == "cuda"
    kernels = kernel_probe.measure(workload, device)
    gc.collect()
    torch.cuda.empty_cache()
    head = FixedGradient(workload, 0, device)  # One for all, since it is as large as an output.

    def start(communicator: heterps.Communicator) -> tuple[_Rank, _Timed | None]:
        scheduler.join(communicator)
        rank = _Rank(workload, head, device, communicator, scheduler.taken)
        if on_gpu:
            return rank, None
        single = _Rank(workload, head, device) if communicator.rank == 0 else None
        return rank, _time_eager(rank, single, scheduler)

    if on_gpu:
        torch.cuda.synchronize(device)  # The ranks read the gradient on streams of their own.
    with scheduler.installed():
        started = on_local_ranks(ranks, device, start)
    everyone, timed = [rank for rank, _ in started], started[0][1]
    if timed is None:
        torch.cuda.empty_cache()  # What the ranks' streams have cached is of no use to others.
        timed = _time_replays(everyone, _Rank(workload, head, device), device)
    counted, steps = timed.counted(), len(timed.routed_us)
    (hop,) = TrafficSimulator(rank.numbers for rank in everyone).hops(ranks, TWO_LEVEL)
    expected = int(hop.keys[:, 0].sum()) * steps // BATCHES
    if counted.hop_keys != [expected]:
        raise WrongAnswerError(f"rank 0 received {counted.hop_keys} keys, and not {expected}")
    alone_us, routed_us = map(statistics.median, (timed.alone_us, timed.routed_us))
    if on_gpu:  # These replays have the full tables, and all of a node's ranks.
        key_us = max(routed_us - alone_us, 0) * steps / expected
        kernels = dataclasses.replace(kernels, alone_us=alone_us, key_us=key_us)
    return Routing(
        device=device_name(device),
        workload=name,
        scale=scale,
        batch=workload.batch,
        ranks=ranks,
        replayed=on_gpu,
        keys=counted.keys // steps,
        distinct=counted.distinct / steps,
        received=expected / steps,
        owned=(counted.owned or 0) / steps,
        alone_us=alone_us,
        routed_us=routed_us,
        ratio=routed_us / alone_us,
        note="One rank runs at a time on one device, with no barriers, so this says nothing of "
        "NVLink, a network or waiting for peers.",
        kernels=kernels,
    )
