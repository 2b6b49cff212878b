"""Times the variants of one step against each other, on one set of ranks."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from heterps.bench.scaling.dlrm import Dlrm
from heterps.bench.scaling.job_probe import JobProbe
from heterps.bench.scaling.oracle import Oracle
from heterps.bench.scaling.plain import PlainTables
from heterps.bench.scaling.reports import DLRM, SPARSE, WEAK, Run, Variant
from heterps.bench.scaling.traffic import PLAIN, Counters, imbalance, measured
from heterps.bench.scaling.work import STAGES, Collection, FixedGradient, Learner, draw
from heterps.bench.scaling.worlds import World
from heterps.bench.timing import BATCHES, times_us
from heterps.bench.workloads import Workload


class Task(NamedTuple):
    mode: str
    model: str
    workload: Workload
    """With one rank's batch."""
    hidden: Sequence[int]


class _Record(NamedTuple):
    """One rank's."""

    step_us: float
    stages_us: list[float]
    counters: Counters | None
    rows: int


class _TimedVariant:
    def __init__(
        self, world: World, task: Task, variant: Variant, numbers: Sequence[Tensor]
    ) -> None:
        """Checks its answer, and creates the rows of all its batches."""
        self._world, self._task, self._variant = world, task, variant
        workload, device, routing = task.workload, world.real.device, variant.routing
        self._tables = (
            PlainTables(workload, device, world.group)
            if routing == PLAIN
            else Collection(workload, device, world.communicator(routing), variant.compression)
        )
        head = (
            Dlrm(workload, task.hidden, world.group, device)
            if task.model == DLRM
            else FixedGradient(workload, world.real.rank, device)
        )
        self._learner = Learner(self._tables, head, numbers)
        self._check(numbers[0])
        for keys in self._learner.keys[1:]:
            self._tables.pooled(keys)
        self._times: list[float] = []
        self._counted: Counters | None = None

    def _check(self, numbers: Tensor) -> None:
        learner, compressed = self._learner, self._variant.compression is not None
        configs = self._tables.configs
        oracle = Oracle(self._world.real, self._task.workload, configs, numbers, compressed)
        pooled, grad = learner.observed_step(0)
        oracle.require(f"the {self._variant} output", pooled)
        oracle.update(grad)
        oracle.require(f"the {self._variant} update", learner.step(0))
        if isinstance(learner.head, Dlrm):
            learner.head.check()

    def _counters(self) -> Counters | None:
        if self._world.real.world_size == 1:
            return None
        if isinstance(self._tables, PlainTables):
            return self._tables.counters()
        return Counters.of(self._tables.comm.stats()["exchange"])

    def take_turn(self) -> None:
        """Steps on each batch. Variants share the rendezvous timer, so only own steps count."""
        learner, before = self._learner, self._counters()
        stages = itertools.chain.from_iterable(map(learner.stages, learner.keys, range(BATCHES)))
        self._world.synchronize()
        count, device = len(STAGES) * BATCHES, self._world.real.device
        self._times += times_us(lambda _: next(stages), count, device)
        if before and (after := self._counters()):
            self._counted = after.since(before.since(self._counted) if self._counted else before)

    def finish(self) -> Run:
        """Its comparisons with other runs, and its links, are still to be filled in."""
        by_stage = [self._times[stage :: len(STAGES)] for stage in range(len(STAGES))]
        steps, tables = len(by_stage[0]), self._tables.comm.stats()["tables"].values()
        everyone = self._world.gather(
            _Record(
                statistics.median(map(sum, zip(*by_stage, strict=True))),
                [statistics.fmean(times) for times in by_stage],
                self._counted,
                sum(table["rows"] for table in tables),
            )
        )
        self._tables.comm.close()
        task, topology = self._task, self._world.real.topology
        step_us = max(record.step_us for record in everyone)
        counters = [record.counters for record in everyone if record.counters]
        owned = [counted.owned for counted in counters if counted.owned is not None]
        return Run(
            mode=task.mode,
            model=task.model,
            ranks=len(everyone),
            nodes=len(topology.nodes),
            batch=task.workload.batch,
            variant=self._variant,
            step_us=step_us,
            samples_a_second=1e6 * len(everyone) * task.workload.batch / step_us,
            efficiency=None,
            over_plain=None,
            stages_us={
                name: statistics.fmean(record.stages_us[stage] for record in everyone)
                for stage, name in enumerate(STAGES)
            },
            phases_us={
                name: 1e6 * statistics.fmean(counted.seconds[name] for counted in counters) / steps
                for name in (counters[0].seconds if counters else ())
            },
            traffic=measured(counters, steps, topology) if counters else None,
            owned=statistics.fmean(owned) / steps if owned else None,
            row_balance=imbalance([record.rows for record in everyone]),
            links=None,
        )


def compare_variants(
    world: World, task: Task, variants: Sequence[Variant], turns: int
) -> list[Run]:
    """Times the variants in turn, so that a change in the machines' load affects all alike."""
    numbers = draw(task.workload, world.real.rank, world.real.device)
    timed_variants = [_TimedVariant(world, task, variant, numbers) for variant in variants]
    routings = list(dict.fromkeys(v.routing for v in variants if v.routing != PLAIN))
    modelled = (task.mode, task.model) == (WEAK, SPARSE) and routings and world.regular
    probe = None
    if modelled and world.real.world_size > 1:
        probe = JobProbe(world, task.workload, routings, numbers)
    for _ in range(turns):
        for timed in timed_variants:
            timed.take_turn()
        if probe:
            probe.take_turn()
    runs = [timed.finish() for timed in timed_variants]
    if probe is None:
        return runs
    links, step_us = probe.finish()
    return [
        dataclasses.replace(run, links=links.get(run.variant.routing), side_by_side_us=step_us)
        for run in runs
    ]
