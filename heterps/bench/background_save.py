"""Times how long a background save stops training, and how much it slows the steps beside it."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import heterps
from heterps.bench.checkpoint import key_chunks, seconds_of
from heterps.bench.timing import BATCHES, require_same
from heterps.bench.workloads import scramble
from heterps.scratch import scratch_folder

# On a GPU, the host bounds a step of the first size, and the device one of the second.
KEYS_A_STEP = (2**12, 2**20)

_ROUNDS = 9


@dataclass
class BackgroundResult:
    """Times are in milliseconds."""

    keys_a_step: int
    blocking_save: float
    first_stall: float
    """Of the table's first background save, which has to get its staging memory."""
    stall: float
    stall_share: float
    """Of the blocking save."""
    background_save: float
    step_alone: float
    step_beside: float
    speed_lost: float


def _step_seconds(
    step: Callable[[], None], is_over: Callable[[], bool], device: torch.device
) -> float:
    started, count = time.perf_counter(), 0
    while not (count and is_over()):
        step()
        count += 1
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - started) / count


def _stepper(model: heterps.Embedding, rows: int, dim: int, keys: int) -> Callable[[], None]:
    device, optimizer = model.comm.device, heterps.Optimizer(model)
    batches = itertools.cycle(scramble(torch.randint(rows, (BATCHES, keys), device=device)))
    gradient = torch.randn(keys, dim, device=device)

    def step() -> None:
        model(next(batches)).backward(gradient)
        optimizer.step()

    return step


def _round(model: heterps.Embedding, step: Callable[[], None], path: Path) -> list[float]:
    """The seconds of the stall, of the whole save, of a step beside it, and of one after it."""
    device, started = model.comm.device, time.perf_counter()
    saving = heterps.save(path, model, background=True)
    stall, beside = time.perf_counter() - started, _step_seconds(step, saving.done, device)
    saving.result()
    whole = time.perf_counter() - started
    end = started + 1.5 * whole
    return [stall, whole, beside, _step_seconds(step, lambda: time.perf_counter() > end, device)]


def _require_saved(path: Path, keys: torch.Tensor, expected: torch.Tensor) -> None:
    config = heterps.TableConfig("t", expected.shape[1])
    with contextlib.closing(heterps.HeterComm([config], device=keys.device)) as loaded:
        heterps.load(path, loaded)
        require_same("the saved rows", loaded.find("t", keys)[0], expected)


def measure(rows: int, dim: int, keys: int, folder: Path, device: torch.device) -> BackgroundResult:
    model = heterps.Embedding(dim, name="t", device=device)
    with contextlib.closing(model.comm) as comm, scratch_folder(folder) as scratch:
        comm.reserve("t", rows + 2 * keys)
        for some in key_chunks(rows, device):
            comm.pull_sparse("t", some)
        step, checked = _stepper(model, rows, dim, keys), next(key_chunks(rows, device))
        path = scratch / "checkpoint"
        blocking = 1e3 * min(seconds_of(lambda: heterps.save(path, model)) for _ in range(2))
        for _ in range(2 * BATCHES):
            step()
        expected = comm.find("t", checked)[0]
        comm.size("t")  # It waits for the device.
        first_stall = 1e3 * _round(model, step, path)[0]
        _require_saved(path, checked, expected)
        rounds = [_round(model, step, path) for _ in range(_ROUNDS)]
    stall, whole, beside, alone = (1e3 * statistics.median(r) for r in zip(*rounds, strict=True))
    lost = statistics.median(1 - each[3] / each[2] for each in rounds)
    stalls = first_stall, stall, stall / blocking
    return BackgroundResult(keys, blocking, *stalls, whole, alone, beside, lost)
