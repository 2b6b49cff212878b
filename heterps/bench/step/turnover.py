"""Times steps in which rows come and go."""

import itertools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from heterps.bench.step.tables import HeterpsTables, runner
from heterps.bench.timing import BATCHES, WrongAnswerError, require_close, times_us
from heterps.bench.workloads import Workload, scramble

_STEPS = 100
# Runs of _STEPS. The GPU workloads' large tables evict only once in a hundred steps or more.
_POLICY_ROUNDS = {"cpu": 1, "cuda": 10}
_NEW_SHARE = 10  # One distinct key in this many is new.


def _with_new_keys(workload: Workload, step: int, generator: torch.Generator) -> tuple[Tensor, int]:
    """A fresh batch in which a share of the distinct keys has never been seen, and their count."""
    touched, inverse = workload.draw(generator).unique(return_inverse=True)
    new = touched[::_NEW_SHARE]
    new += (step + 1) * sum(workload.rows)
    return scramble(touched[inverse]), len(new)


def new_keys_us(
    tables: HeterpsTables, run: Callable[[Tensor], object], generator: torch.Generator
) -> float:
    """The mean, so that growth counts."""
    batches = [_with_new_keys(tables.workload, step, generator) for step in range(_STEPS)]
    before = sum(tables.counts("rows"))
    times = times_us(lambda step: run(batches[step][0]), _STEPS, generator.device)
    added, new = sum(tables.counts("rows")) - before, sum(count for _, count in batches)
    require_close("the count of new rows", torch.tensor(added), torch.tensor(new), 0)
    return statistics.fmean(times)


def _with_returning_keys(workload: Workload, step: int, generator: torch.Generator) -> Tensor:
    """As `_with_new_keys`, but each new key comes in two batches running, and so is admitted."""
    touched, inverse = workload.draw(generator).unique(return_inverse=True)
    new = touched[::_NEW_SHARE].clone()
    first_rows = workload.first_rows(new.device)
    starts = first_rows[torch.searchsorted(first_rows, new, right=True) - 1]
    place = torch.arange(len(new), device=new.device) - torch.searchsorted(new, starts)
    touched[::_NEW_SHARE] = starts + place + (1 + (step + place % 2) // 2) * sum(workload.rows)
    return scramble(touched[inverse])


def policies(
    workload: Workload, weights: Tensor, grad: Tensor, generator: torch.Generator
) -> tuple[float, float, float]:
    """The mean step while full tables admit and evict, and how many rows come and go in one."""
    tables = HeterpsTables(workload, weights, grad.dtype, with_policy=True)
    batches = (_with_returning_keys(workload, step, generator) for step in itertools.count())
    run = runner(tables, next(batches), grad)

    def timed(steps: int) -> list[float]:
        keys = list(itertools.islice(batches, steps))
        return times_us(lambda step: run(keys[step]), steps, generator.device)

    timed(BATCHES)
    before = [sum(tables.counts(name)) for name in ("rows", "evicted")]
    times = [each for _ in range(_POLICY_ROUNDS[generator.device.type]) for each in timed(_STEPS)]
    rows, evicted = tables.counts("rows"), sum(tables.counts("evicted")) - before[1]
    tables.close()
    if not evicted or any(count > workload.most_rows(t) for t, count in enumerate(rows)):
        raise WrongAnswerError(f"{evicted} rows were evicted, and the tables have {rows}")
    admitted = sum(rows) - before[0] + evicted
    return statistics.fmean(times), admitted / len(times), evicted / len(times)
