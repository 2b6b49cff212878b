"""Times how long a background save stops training, and how much it slows the steps beside it."""

import contextlib
import functools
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

_ROUNDS = 5
_CHECKED_KEYS = 2**16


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


def _round(
    model: heterps.Embedding, step: Callable[[], None], rows: int, folder: Path
) -> list[float]:
    """Steps alone are timed before and after the save, each for the length of a blocking save."""
    comm, device = model.comm, model.comm.device
    blocking = seconds_of(functools.partial(heterps.save, folder / "blocking", model))

    def alone() -> float:
        end = time.perf_counter() + blocking
        return _step_seconds(step, lambda: time.perf_counter() > end, device)

    before, keys = alone(), scramble(torch.arange(min(rows, _CHECKED_KEYS), device=device))
    expected = comm.find("t", keys)[0].cpu()
    started = time.perf_counter()
    saving = heterps.save(folder / "background", model, background=True)
    stall, beside = time.perf_counter() - started, _step_seconds(step, saving.done, device)
    saving.result()
    whole, after = time.perf_counter() - started, alone()
    config = heterps.TableConfig("t", expected.shape[1])
    with contextlib.closing(heterps.HeterComm([config], device=device)) as loaded:
        heterps.load(folder / "background", loaded)
        require_same("the saved rows", loaded.find("t", keys)[0].cpu(), expected)
    return [blocking, stall, whole, (before + after) / 2, beside]


def measure(rows: int, dim: int, keys: int, folder: Path, device: torch.device) -> BackgroundResult:
    model, rounds = heterps.Embedding(dim, name="t", device=device), []
    with contextlib.closing(model.comm) as comm:
        comm.reserve("t", rows + 2 * keys)
        for some in key_chunks(rows, device):
            comm.pull_sparse("t", some)
        step = _stepper(model, rows, dim, keys)
        for _ in range(2 * BATCHES):
            step()
        for _ in range(1 + _ROUNDS):
            with scratch_folder(folder) as scratch:
                rounds.append(_round(model, step, rows, scratch))
    blocking, stall, whole, alone, beside = (
        1e3 * statistics.median(each) for each in zip(*rounds[1:], strict=True)
    )
    lost = statistics.median(1 - each[3] / each[4] for each in rounds[1:])
    stalls = 1e3 * rounds[0][1], stall, stall / blocking
    return BackgroundResult(keys, blocking, *stalls, whole, alone, beside, lost)
