"""Clocks, and the memory bandwidth that the floors rest on."""

import itertools
import platform
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from heterps.errors import Error

BATCHES = 8
_WARM_UP, _TURN = BATCHES, 25


class WrongAnswerError(Error):
    """A benchmark's check failed, so nothing was timed."""


def require_close(what: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float((found - expected).abs().max() / expected.abs().max())
    if not error <= tolerance:
        raise WrongAnswerError(f"{what} is off by {error:.3g} of its largest value")


def require_same(what: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(found, expected):
        raise WrongAnswerError(f"{what} should be the same to the bit, and is not")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def times_us(run: Callable[[int], object], count: int, device: torch.device) -> list[float]:
    """The time of each of run(0) ... run(count - 1), issued back to back."""
    if device.type == "cpu":
        stamps = [time.perf_counter()]
        for i in range(count):
            run(i)
            stamps.append(time.perf_counter())
        return [1e6 * (end - start) for start, end in itertools.pairwise(stamps)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:  # An event is created when it is first recorded.
        event.record()
    events[-1].synchronize()
    events[0].record()
    for i in range(count):
        run(i)
        events[i + 1].record()
    events[-1].synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def medians_us(
    runs: Mapping[str, Callable[[int], object]], count: int, device: torch.device
) -> dict[str, float]:
    """The median of each run(batch), rotating through BATCHES batches.

    The runs take turns, each after a warm-up, so that a change in the machine's load affects all.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(0, count, _TURN):
        for name, run in runs.items():
            times[name] += _turn_us(run, min(count, _TURN), device)
    return {name: statistics.median(each) for name, each in times.items()}


def _turn_us(run: Callable[[int], object], count: int, device: torch.device) -> list[float]:
    return times_us(lambda i: run(i % BATCHES), _WARM_UP + count, device)[_WARM_UP:]


def median_us(run: Callable[[int], object], count: int, device: torch.device) -> float:
    return medians_us({"": run}, count, device)[""]


def copy_bandwidth_gb_s(device: torch.device) -> float:
    """Bytes read and written by an element-wise kernel, over buffers far larger than any cache."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    copy_us = median_us(lambda _: torch.neg(source, out=target), BATCHES, device)
    return 2 * source.nbytes / copy_us / 1e3
