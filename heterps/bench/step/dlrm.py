"""Times a whole training step of DLRM-DCNv2, with each library's tables under one dense half."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from heterps.bench.dlrm import NUMBERS
from heterps.bench.step import checks
from heterps.bench.step.baselines import Step
from heterps.bench.step.dcn import DenseHalf
from heterps.bench.step.fbgemm import FbgemmTables
from heterps.bench.step.replay import Replayer
from heterps.bench.step.tables import HeterpsTables, Tables
from heterps.bench.timing import BATCHES, medians_us
from heterps.bench.workloads import Workload

_STEPS = {"cpu": 8, "cuda": 100}
_DTYPE, _DENSE_LR = torch.bfloat16, 0.01


@dataclass
class DlrmResult:
    """Times are microseconds a step: replayed on a GPU, and eager on a CPU."""

    samples: int
    keys: int
    dense_us: float
    """The dense half alone, on a fixed input."""
    step_us: float
    fbgemm_us: float | None
    samples_a_second: float


class _Training:
    """The batches, whose dense features and labels are random, and the dense half."""

    def __init__(self, workload: Workload, generator: torch.Generator, compiled: bool) -> None:
        self._workload, device = workload, generator.device
        self.numbers = [workload.draw(generator) for _ in range(BATCHES)]
        shape = BATCHES, workload.batch
        self._features = [*torch.rand(*shape, NUMBERS, generator=generator, device=device)]
        self._labels = [*torch.rand(shape, generator=generator, device=device).round_()]
        self._dense = DenseHalf(len(workload.features), workload.dim).to(device)
        self._optimizer = torch.optim.SGD(self._dense.parameters(), _DENSE_LR, fused=True)
        if compiled:
            self._dense.compile(fullgraph=True, dynamic=False)

    def _dense_step(self, pooled: Tensor, features: Tensor, labels: Tensor) -> None:
        self._dense(pooled, features, labels).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _runner(
        self, step: Callable[..., Tensor], prepare: Callable[[], object], *inputs: list[Tensor]
    ) -> Callable[[int], Tensor]:
        """`step` on a batch's `inputs`, features and labels: replayed on a GPU, and else eager."""
        batches = list(zip(*inputs, self._features, self._labels, strict=True))
        if self.numbers[0].is_cuda:
            step = Replayer(step, batches[0], prepare)
        return lambda batch: step(*batches[batch])

    def dense_alone(self) -> Step:
        shape = self._workload.batch, len(self._workload.features) * self._workload.dim
        pooled: Tensor = self._features[0].new_empty(shape, dtype=_DTYPE).uniform_(-0.1, 0.1)

        def step(features: Tensor, labels: Tensor) -> Tensor:
            self._dense_step(pooled.detach().requires_grad_(), features, labels)
            return pooled

        return self._runner(step, lambda: None)

    def whole(self, tables: Tables, weights: Tensor) -> Step:
        """Checks the first step, and one of those that will be timed."""

        def step(keys: Tensor, features: Tensor, labels: Tensor) -> Tensor:
            pooled = tables.forward(tables.batch(keys))
            self._dense_step(pooled, features, labels)
            tables.update()
            return pooled

        keys = [tables.keys(numbers) for numbers in self.numbers]
        self._check_first_step(tables, weights, keys[0])
        run = self._runner(step, tables.prepare_replay, keys)
        checks.later_step(tables, self.numbers[1], lambda: run(1))
        return run

    def _check_first_step(self, tables: Tables, weights: Tensor, keys: Tensor) -> None:
        pooled = tables.forward(tables.batch(keys))
        grads: list[Tensor] = []
        pooled.register_hook(grads.append)
        self._dense_step(pooled, self._features[0], self._labels[0])
        tables.update()
        checks.first_step(tables, weights, self.numbers[0], pooled, grads[0])


def measure(workload: Workload, device: torch.device, fbgemm: bool, compiled: bool) -> DlrmResult:
    generator = torch.Generator(device).manual_seed(0)
    weights, training = workload.weights(generator), _Training(workload, generator, compiled)
    tables = HeterpsTables(workload, weights, _DTYPE)
    runs = {"heterps": training.whole(tables, weights), "dense": training.dense_alone()}
    if fbgemm:
        runs["fbgemm"] = training.whole(FbgemmTables(workload, weights, _DTYPE), weights)
    times = medians_us(runs, _STEPS[device.type], device)
    tables.close()
    return DlrmResult(
        samples=workload.batch,
        keys=len(training.numbers[0]),
        dense_us=times["dense"],
        step_us=times["heterps"],
        fbgemm_us=times.get("fbgemm"),
        samples_a_second=workload.batch / times["heterps"] * 1e6,
    )
