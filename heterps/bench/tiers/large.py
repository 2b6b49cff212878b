"""Builds and trains a table far larger than its budgets, and measures the memory that it takes."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

import heterps
from heterps.bench.proc import kilobytes
from heterps.bench.tiers.synthetic_table import DIM, ROW_BYTES, SyntheticTable
from heterps.bench.workloads import Workload

ROWS = {"cuda": 200_000_000, "cpu": 8_000_000}
BUDGETS = {"cuda": (16 * 10**9, 96 * 10**9), "cpu": (100 * 10**6, 300 * 10**6)}

_BATCH = {"cuda": 2**18, "cpu": 2**13}
_STEPS = 100
_SAMPLE_SECONDS = 0.005


@dataclass
class LargeResult:
    """Sizes are GB. On a CPU, the two budgets and their peak are counted as the host's."""

    rows: int
    table_gb: float
    rows_by_tier: dict[str, int]
    budgets_gb: dict[str, float]
    peaks_gb: dict[str, float]
    peak_shares: dict[str, float]
    build_seconds: float
    step_ms: float


def _taken(device: torch.device) -> list[int]:
    """The process's resident memory. With a GPU, whose driver's pages that may leave out, also
    what the machine and the card lack.
    """
    resident = 1024 * kilobytes("self/status", "VmRSS")
    if device.type == "cpu":
        return [resident]
    return [
        resident,
        -1024 * kilobytes("meminfo", "MemAvailable"),
        -torch.cuda.mem_get_info(device)[0],
    ]


@contextlib.contextmanager
def _watching(device: torch.device) -> Iterator[dict[str, int]]:
    """Gives the peaks over the start, once the block has ended."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # The kernel's own peak starts again.
    start, done = _taken(device), threading.Event()
    most, peaks = start[:], dict[str, int]()

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            most[:] = map(max, most, _taken(device))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
    most[0] = max(most[0], 1024 * kilobytes("self/status", "VmHWM"))
    grown = [peak - first for peak, first in zip(most, start, strict=True)]
    peaks |= {"host": max(grown[:2])} | ({"device": grown[2]} if grown[2:] else {})


def _load_code(device: torch.device) -> None:
    """torch imports much at an optimizer's first step, and a GPU needs the kernels compiled."""
    table = SyntheticTable(device, heterps.Storage(2**20, 2**23))
    table.build(5000)
    table.train([torch.arange(100, device=device)])
    table.module.comm.close()


def measure(rows: int, storage: heterps.Storage, device: torch.device) -> LargeResult:
    workload = Workload("large", (rows,), (1,), min(_BATCH[device.type], rows // 256 + 1), DIM)

    def batches() -> Iterator[torch.Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        return (workload.draw(generator) for _ in range(_STEPS))

    _load_code(device)
    with _watching(device) as peaks:
        table, start = SyntheticTable(device, storage), time.perf_counter()
        table.build(rows)
        built = time.perf_counter()
        table.train(batches())
        trained = time.perf_counter()
    tiers = table.tiers()
    table.check(rows, list(batches()))
    table.module.comm.close()

    budgets = {name: tiers[name]["budget"] or 0 for name in ("device", "host")}
    if device.type == "cpu":
        budgets = {"host": sum(budgets.values())}
    shares = {name: peaks[name] / budget for name, budget in budgets.items() if budget}
    return LargeResult(
        rows=rows,
        table_gb=rows * ROW_BYTES / 1e9,
        rows_by_tier={name: tier["rows"] for name, tier in tiers.items()},
        budgets_gb={name: size / 1e9 for name, size in budgets.items()},
        peaks_gb={name: peaks[name] / 1e9 for name in budgets},
        peak_shares=shares,
        build_seconds=built - start,
        step_ms=1e3 * (trained - built) / _STEPS,
    )
