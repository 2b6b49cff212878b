"""Weak and strong scaling, over jobs of several sizes within one launch."""

import dataclasses
import importlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.distributed as dist

import heterps
from heterps.bench.scaling import kernel_probe
from heterps.bench.scaling.reports import SPARSE, STRONG, WEAK, Run, Scaling, Variant
from heterps.bench.scaling.traffic import FLAT, PLAIN, TWO_LEVEL
from heterps.bench.scaling.variant_comparison import Task, compare_variants
from heterps.bench.scaling.work import shaped
from heterps.bench.scaling.worlds import doublings, gather, world_of
from heterps.bench.timing import BATCHES, device_name
from heterps.comm.job.discovery import rank_location


@dataclass(frozen=True)
class Sweep:
    workload: str
    batch: int
    """Each rank's, in weak scaling."""
    total_batch: int
    """Of all ranks, in strong scaling."""
    ranks: Sequence[int]
    modes: Sequence[str]
    models: Sequence[str]
    routings: Sequence[str]
    compressions: Sequence[str]
    hidden: Sequence[int]
    turns: int

    def for_job(self, size: int) -> "Sweep":
        """With no `ranks` of its own, it doubles them up to the whole job."""
        ranks = self.ranks or doublings(1, size)
        if max(ranks) > size:
            raise ValueError(f"--ranks is {max(ranks)}, and the job has {size}; launch more")
        if STRONG in self.modes and self.total_batch < max(ranks):
            raise ValueError(
                f"--batch-size is {self.total_batch}; give a sample for each of {max(ranks)} ranks"
            )
        return dataclasses.replace(self, ranks=ranks)

    def task(self, mode: str, model: str, ranks: int) -> Task:
        batch = self.batch if mode == WEAK else self.total_batch // ranks
        return Task(mode, model, shaped(self.workload, batch=batch), self.hidden)

    def variants(self, topology: heterps.Topology) -> list[Variant]:
        """Without those that would only repeat two-level routing with exact rows, or each other."""
        routings = list(self.routings)
        if len(topology.nodes) == topology.world_size and TWO_LEVEL in routings:
            routings = [routing for routing in routings if routing != FLAT]
        crosses = {TWO_LEVEL: len(topology.nodes) > 1, FLAT: topology.world_size > 1, PLAIN: False}
        return [
            Variant(routing, compression)
            for routing in routings
            for compression in (None, *(self.compressions if crosses[routing] else ()))
        ]


def _compared(runs: Sequence[Run]) -> list[Run]:
    """Of one mode and model."""
    plain = {run.ranks: run.step_us for run in runs if run.variant.routing == PLAIN}
    return [
        dataclasses.replace(
            run,
            efficiency=run.samples_a_second
            / run.ranks
            / (runs[0].samples_a_second / runs[0].ranks),
            over_plain=(
                plain[run.ranks] / run.step_us if plain and run.variant.routing != PLAIN else None
            ),
        )
        for run in runs
    ]


def _notes(job: heterps.Communicator) -> list[str]:
    places, notes = gather(rank_location(job.rank, job.device)), []
    if len({place["node"].rpartition("/")[0] for place in places}) < len(job.topology.nodes):
        notes.append("Nodes share a machine, so the links between them are no real network.")
    if job.device.type == "cuda" and len({place["gpu"] for place in places}) < job.world_size:
        notes.append("The ranks take turns on a card, so these times say nothing of speed.")
    return notes


def measure(job: heterps.Communicator, sweep: Sweep, tell: Callable[[str], None]) -> Scaling:
    """All of the job's ranks call it. Rank 0's report is the whole one."""
    runs: dict[tuple[str, str], list[Run]] = {
        part: [] for part in itertools.product(sweep.modes, sweep.models)
    }
    # An optimizer's first use imports it, which takes seconds. Here, all ranks do so at once.
    importlib.import_module("torch._dynamo")
    for ranks in sweep.ranks:
        with world_of(job, ranks) as world:
            for (mode, model), found in runs.items():
                tell(f"{mode} scaling, {model}, ranks: {ranks}")
                if world is not None:
                    task, topology = sweep.task(mode, model, ranks), world.real.topology
                    found += compare_variants(world, task, sweep.variants(topology), sweep.turns)
                job.barrier()  # The other ranks sleep here.
    kernels = None
    if job.rank == 0 and any(run.links for run in runs.get((WEAK, SPARSE), ())):
        tell("probing one rank's work")
        kernels = kernel_probe.measure(shaped(sweep.workload, batch=sweep.batch), job.device)
    job.barrier()
    on_gpus = job.device.type == "cuda" and "nccl" in dist.get_backend()
    return Scaling(
        device=device_name(job.device),
        library="nccl" if on_gpus else "gloo",
        workload=sweep.workload,
        steps=sweep.turns * BATCHES,
        notes=_notes(job),
        runs=[run for found in runs.values() for run in _compared(found)],
        kernels=kernels,
    )
