"""Times the `sequence` step with a tenth of the rows on the device, beside one with all there."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

import heterps
from heterps.bench.timing import median_us, require_same, times_us
from heterps.bench.workloads import WORKLOADS, Workload, scramble

_WORKLOAD = dataclasses.replace(WORKLOADS["sequence"], rows=(5_000_000,) * 10)
_DEVICE_SHARE = 10
_FILLING_STEPS, _STEPS, _LEAD = 200, 100, 4
_DENSE_US, _DENSE_WIDTH = 3000, {"cuda": 1024, "cpu": 64}

# What a budget needs beyond a row's vector: on the device, in the host's tier, and for the index.
_DEVICE_SLOT_BYTES, _HOST_SLOT_BYTES, _INDEX_BYTES = 14, 8, 38


@dataclass
class TierStepResult:
    """Times are mean microseconds a step. The two after `dense_us` had that, and leave it out."""

    rows: int
    device_share: float
    device_gb: float
    misses_a_step: float
    untiered_us: float
    tiered_us: float
    dense_us: float
    untiered_behind_us: float
    prefetched_us: float


class _TimedModel:
    def __init__(self, workload: Workload, device: torch.device, storage: heterps.Storage | None):
        self._workload, self._lengths = workload, workload.lengths(device)
        configs = [
            heterps.TableConfig(f, workload.dim, rule=workload.rule) for f in workload.features
        ]
        self.module = heterps.EmbeddingCollection(configs, device=device, storage=storage)
        self._optimizer = heterps.Optimizer(self.module)
        self._generator = generator = torch.Generator(device).manual_seed(0)
        for table, name in enumerate(workload.features):
            self.module.comm.reserve(name, workload.rows[table])
        for table, name in enumerate(workload.features):
            rows = workload.table_rows(table)
            # In a random order, so that the hot rows start neither on the device nor together.
            numbers = rows.start + torch.randperm(len(rows), generator=generator, device=device)
            for some in numbers.split(workload.batch):
                values = torch.rand(len(some), workload.dim, generator=generator, device=device)
                self.module.comm.build_ps(name, scramble(some), values)
        shape = len(self._lengths), workload.dim
        self._grad = torch.randn(shape, generator=generator, device=device) / workload.batch

    def batches(self, count: int) -> list[heterps.SparseBatch]:
        keys = (scramble(self._workload.draw(self._generator)) for _ in range(count))
        return [
            heterps.SparseBatch(self._workload.features, batch, self._lengths) for batch in keys
        ]

    def step(
        self, batch: heterps.SparseBatch, dense: Callable[[], object] = lambda: None
    ) -> Tensor:
        out: Tensor = self.module(batch).values()
        dense()
        out.backward(self._grad)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return out.detach()

    def mean_us(self, dense: Callable[[], object] = lambda: None, prefetch: bool = False) -> float:
        """No batch comes twice."""
        given: Iterable[heterps.SparseBatch] = self.batches(_LEAD + _STEPS + 1)
        batches = iter(self.module.prefetching(given) if prefetch else given)
        device = self.module.device
        times = times_us(lambda _: self.step(next(batches), dense), _LEAD + _STEPS, device)
        self.step(next(batches))
        return statistics.fmean(times[_LEAD:])

    def in_turn_us(self, dense: Callable[[], object]) -> tuple[float, float]:
        """A step's time and the dense work's, on the batches that `mean_us` would take."""
        batches = iter(self.batches(_LEAD + _STEPS + 1))
        runs = (lambda: self.step(next(batches)), dense)
        times = times_us(lambda i: runs[i % 2](), 2 * (_LEAD + _STEPS), self.module.device)
        self.step(next(batches))
        return statistics.fmean(times[0::2][_LEAD:]), statistics.fmean(times[1::2][_LEAD:])

    def tiers(self) -> dict[str, dict[str, int]]:
        tiers: dict[str, dict[str, int]] = self.module.comm.stats()["tiers"]
        return tiers


def _storage(workload: Workload, device: torch.device) -> heterps.Storage:
    rows, vector = sum(workload.rows), 4 * workload.dim
    index = _INDEX_BYTES * rows
    device_bytes = (vector + _DEVICE_SLOT_BYTES) * rows // _DEVICE_SHARE
    device_bytes += index * (device.type == "cuda")
    return heterps.Storage(device_bytes * 16 // 15, (vector + _HOST_SLOT_BYTES) * rows * 5 // 4)


def _dense_work(samples: int, device: torch.device) -> Callable[[], object]:
    """Matrix products of about _DENSE_US in all."""
    width, dtype = _DENSE_WIDTH[device.type], torch.bfloat16 if device.type == "cuda" else None
    x, w = (torch.randn(rows, width, device=device, dtype=dtype) for rows in (samples, width))
    out = torch.empty_like(x)
    count = max(round(_DENSE_US / median_us(lambda _: torch.mm(x, w, out=out), 20, device)), 1)

    def dense() -> None:
        for _ in range(count):
            torch.mm(x, w, out=out)

    return dense


def measure(scale: float, device: torch.device) -> TierStepResult:
    workload = _WORKLOAD.scaled(scale)
    untiered, tiered = (
        _TimedModel(workload, device, storage) for storage in (None, _storage(workload, device))
    )

    def check(steps: int) -> None:
        for _ in range(steps):
            found, expected = (module.step(module.batches(1)[0]) for module in (tiered, untiered))
        require_same("the tiered table's output", found, expected)

    check(_FILLING_STEPS)
    before = tiered.tiers()["host"]["fetched"]
    untiered_us, tiered_us = untiered.mean_us(), tiered.mean_us()
    tiers = tiered.tiers()
    dense = _dense_work(workload.batch, device)
    # A GPU's clock drifts under dense work, so that is timed both before and after.
    earlier = untiered.in_turn_us(dense)
    with_dense_us = statistics.fmean(tiered.mean_us(dense, prefetch=True) for _ in range(2))
    later = untiered.in_turn_us(dense)
    check(1)
    behind_us, dense_us = map(statistics.fmean, zip(earlier, later, strict=True))
    prefetched_us = with_dense_us - dense_us
    for each in (untiered, tiered):
        each.module.comm.close()

    return TierStepResult(
        rows=sum(workload.rows),
        device_share=tiers["device"]["rows"] / sum(workload.rows),
        device_gb=tiers["device"]["bytes"] / 1e9,
        misses_a_step=(tiers["host"]["fetched"] - before) / (_LEAD + _STEPS + 1),
        untiered_us=untiered_us,
        tiered_us=tiered_us,
        dense_us=dense_us,
        untiered_behind_us=behind_us,
        prefetched_us=prefetched_us,
    )
