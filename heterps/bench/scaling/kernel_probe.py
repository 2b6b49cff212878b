"""Times a rank's own work in a step: alone, with a hop in a node, and with a hop between nodes.

Two ranks are threads that take turns on one device, so no time holds a link or a wait for a peer.
A batch of one sample gives the host's share.
"""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.bench.scaling.oracle import Oracle
from heterps.bench.scaling.rank_scheduler import RankScheduler
from heterps.bench.scaling.reports import CODECS, EXACT, Host, Kernels
from heterps.bench.scaling.work import Collection, FixedGradient, Learner, alone, draw
from heterps.bench.timing import BATCHES
from heterps.bench.workloads import Workload

_RANKS, _TURNS = 2, 3


class _Hop(NamedTuple):
    """A world of one's step and its host's share, and what one hop adds to them."""

    alone_us: float
    alone_host_us: float
    host_us: float
    key_us: dict[str, float]
    """For each key received, by compression."""


class _Probe:
    def __init__(
        self,
        scheduler: RankScheduler,
        workload: Workload,
        device: torch.device,
        communicator: heterps.Communicator | None,
        codec: str = EXACT,
    ) -> None:
        """Checks its answer, and creates the rows of all its batches."""
        rank, compression = communicator.rank if communicator else 0, CODECS[codec]
        self._scheduler, self._times = scheduler, list[float]()
        self._on_device = workload.batch > 1
        self.tables = Collection(workload, device, communicator or alone(), compression)
        with scheduler.taken():  # Or each thread would compile each kernel.
            head, numbers = FixedGradient(workload, rank, device), draw(workload, rank, device)
            self._learner = Learner(self.tables, head, numbers)
            pooled, grad = self._learner.observed_step(0)
        oracle = Oracle(communicator, workload, self.tables.configs, numbers[0], bool(compression))
        oracle.require("the output", pooled)
        oracle.update(grad)
        with scheduler.taken():
            pooled = self._learner.step(0)
            for batch in range(1, BATCHES):
                self._learner.step(batch)
        oracle.require("the update", pooled)

    def take_turn(self) -> None:
        for batch in range(BATCHES):
            with self._scheduler.taken(self._on_device):
                self._learner.step(batch)
            self._times.append(self._scheduler.held_us)

    @property
    def step_us(self) -> float:
        """The lower quartile. What else the machine does only adds time, and is probed apart."""
        return statistics.quantiles(self._times)[0]

    @property
    def received(self) -> float:
        """Keys a step."""
        (hop,) = self.tables.comm.stats()["exchange"]["hops"]
        return float(max(hop["keys_before_dedup"], 1) / (1 + BATCHES + len(self._times)))


def _hop(
    workload: Workload, device: torch.device, nodes: list[list[int]], codecs: Sequence[str]
) -> _Hop:
    scheduler, tiny = RankScheduler(device), dataclasses.replace(workload, batch=1)

    def run(communicator: heterps.Communicator) -> _Hop | None:
        scheduler.join(communicator)
        host = _Probe(scheduler, tiny, device, communicator)
        routed = [_Probe(scheduler, workload, device, communicator, codec) for codec in codecs]
        sizes = (workload, tiny) if communicator.rank == 0 else ()
        singles = [_Probe(scheduler, size, device, None) for size in sizes]
        probes, found = [host, *routed, *singles], None
        for probe in probes * _TURNS:
            probe.take_turn()
        if singles:
            alone_us, alone_host_us = (single.step_us for single in singles)
            host_us = max(host.step_us - alone_host_us, 0)
            fixed_us = alone_us + (host_us if device.type == "cpu" else 0)
            key_us = [max(probe.step_us - fixed_us, 0) / probe.received for probe in routed]
            found = _Hop(alone_us, alone_host_us, host_us, dict(zip(codecs, key_us, strict=True)))
        communicator.barrier()
        for probe in probes:
            probe.tables.comm.close()
        communicator.close()
        return found

    with scheduler.installed():
        first, _ = on_local_ranks(_RANKS, device, run, topology=heterps.Topology(nodes))
    assert first is not None
    return first


def measure(workload: Workload, device: torch.device) -> Kernels:
    inner = _hop(workload, device, [[0, 1]], [EXACT])
    inter = _hop(workload, device, [[0], [1]], list(CODECS))
    # The machine's speed may have changed between the two, as their worlds of one would show.
    drift = inner.alone_us / inter.alone_us
    key_us, exact_us = inner.key_us[EXACT], inter.key_us[EXACT]
    return Kernels(
        alone_us=inner.alone_us,
        key_us=key_us,
        has_inner_link=device.type == "cpu",
        # A rank's share for itself, which was half of its rows, is never compressed.
        copy_us={
            codec: max(drift * (exact_us + _RANKS * (time - exact_us)) - key_us, 0)
            for codec, time in inter.key_us.items()
        },
        host=Host(inner.alone_host_us, inner.host_us, inter.host_us, device.type == "cuda"),
    )
