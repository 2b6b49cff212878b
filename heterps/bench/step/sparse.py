"""Times forward, backward and step through the public modules."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from heterps.backend.operands import torch_name
from heterps.bench.step import baselines, checks, turnover
from heterps.bench.step.fbgemm import FbgemmTables, can_run
from heterps.bench.step.report import StepResult
from heterps.bench.step.tables import HeterpsTables, Tables, runner, step
from heterps.bench.timing import BATCHES, median_us, medians_us
from heterps.bench.workloads import Workload

_STEPS = 100
_BASELINE_STEPS = 16


@dataclass(frozen=True)
class Extras:
    """Which of the figures that can be left out are wanted."""

    fbgemm: bool
    new_keys: bool
    policies: bool


class _Steps:
    """One library's steps on the batches, with a fixed gradient. It checks the first one."""

    def __init__(
        self, tables: Tables, weights: Tensor, numbers: Sequence[Tensor], grad: Tensor
    ) -> None:
        self._tables, self._numbers, dim = tables, numbers, tables.workload.dim
        padded = torch.nn.functional.pad(grad.view(-1, dim), (0, tables.width - dim))
        self._grad = padded.view(len(grad), -1)
        self.keys = [tables.keys(batch) for batch in numbers]
        self._batches = [tables.batch(keys) for keys in self.keys]
        checks.first_step(tables, weights, numbers[0], self.eager(0), self._grad)

    def eager(self, batch: int) -> Tensor:
        return step(self._tables, self._batches[batch], self._grad)

    def runner(self) -> Callable[[Tensor], Tensor]:
        """A checked step on any keys: replayed on a GPU, and else eager."""
        run = runner(self._tables, self.keys[0], self._grad)
        checks.later_step(self._tables, self._numbers[1], lambda: run(self.keys[1]))
        return run


def _cycling(run: Callable[[Tensor], Tensor], keys: Sequence[Tensor]) -> baselines.Step:
    return lambda batch: run(keys[batch])


def _one_thread_us(run: baselines.Step, device: torch.device) -> float | None:
    if device.type != "cpu" or (threads := torch.get_num_threads()) == 1:
        return None
    torch.set_num_threads(1)
    try:
        return median_us(run, _STEPS, device)
    finally:
        torch.set_num_threads(threads)


def _gradient(workload: Workload, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    shape = workload.batch, len(workload.features) * workload.dim
    grad = torch.randn(shape, generator=generator, device=generator.device).to(dtype)
    return grad if workload.pooled else grad.view(-1, workload.dim)


def measure(
    workload: Workload,
    dtype: torch.dtype,
    device: torch.device,
    bandwidth_gb_s: float,
    extras: Extras,
) -> StepResult:
    generator = torch.Generator(device).manual_seed(0)
    weights, grad = workload.weights(generator), _gradient(workload, dtype, generator)
    numbers = [workload.draw(generator) for _ in range(BATCHES)]
    tables = HeterpsTables(workload, weights, dtype)
    steps = {"heterps": _Steps(tables, weights, numbers, grad)}
    if extras.fbgemm and can_run(workload, device):
        steps["fbgemm"] = _Steps(FbgemmTables(workload, weights, dtype), weights, numbers, grad)

    runs: dict[str, baselines.Step] = {name: steps[name].eager for name in steps}
    runs["empty"] = baselines.empty_step(grad)
    if set(workload.bag_lengths) == {1} and not workload.ragged:
        dictionaries = [tables.dictionary(keys) for keys in steps["heterps"].keys]
        runs["dictionary"] = lambda batch: step(tables, dictionaries[batch], grad)
    eager = medians_us(runs, _STEPS, device)
    lock_us, one_thread_us = tables.lock_us(), _one_thread_us(runs["heterps"], device)

    # Graphs come last, since an eager step waits for the GPU once its tables are in one.
    runners, replayed = {name: steps[name].runner() for name in steps}, {}
    if device.type == "cuda":
        runs = {name: _cycling(runners[name], steps[name].keys) for name in steps}
        replayed = medians_us(runs, _STEPS, device)
    new_keys_us = (
        turnover.new_keys_us(tables, runners["heterps"], generator) if extras.new_keys else None
    )
    tables.close()
    del steps, runs, runners  # The next tables need their memory.
    torch.cuda.empty_cache()
    policies_us, admitted, evicted = (
        turnover.policies(workload, weights, grad, generator) if extras.policies else [None] * 3
    )
    torch_step = baselines.torch_step(workload, weights, numbers, grad)

    distinct = statistics.fmean(len(batch.unique()) for batch in numbers)
    return StepResult(
        workload=workload.name,
        output_dtype=torch_name(dtype),
        keys=len(numbers[0]),
        distinct=round(distinct),
        floor_us=workload.floor_bytes(distinct, dtype) / bandwidth_gb_s / 1e3,
        replay_us=replayed.get("heterps"),
        fbgemm_replay_us=replayed.get("fbgemm"),
        eager_us=eager["heterps"],
        fbgemm_us=eager.get("fbgemm"),
        torch_us=median_us(torch_step, _BASELINE_STEPS, device),
        dictionary_us=eager.get("dictionary"),
        one_thread_us=one_thread_us,
        empty_step_us=eager["empty"],
        lock_us=lock_us,
        new_keys_us=new_keys_us,
        policies_us=policies_us,
        admitted_a_step=admitted,
        evicted_a_step=evicted,
    )
