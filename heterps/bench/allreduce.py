"""CustomAllreduce beside the group's library, and its fused norm beside two kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import heterps
from heterps.backend import backend_for
from heterps.backend.allreduce_ops import Message, Norm, add_norm
from heterps.bench.stopwatch import Stopwatch
from heterps.bench.timing import BATCHES, device_name, require_close
from heterps.bench.workloads import DTYPES
from heterps.comm.dense.allreduce import MAX_BYTES
from heterps.comm.job.communicator import job_of
from heterps.comm.job.discovery import gpu_id

_SMALLEST = 2**10
_HIDDEN, _ROWS, _EPS = 7168, (1, 16, 80, 256), 1e-6


@dataclass(frozen=True)
class SumResult:
    """Microseconds a call. `custom` has the default settings, and the next three force a path."""

    bytes: int
    custom_us: float | None
    one_shot_us: float | None
    two_shot_us: float
    registered_us: float
    library_us: float | None


@dataclass(frozen=True)
class NormResult:
    """`unfused` is all_reduce and a kernel for the rest, by default settings and by one shot.

    `speedup` is over the faster of those, so that it shows what the fusing alone gains.
    """

    rows: int
    hidden: int
    fused_us: float
    unfused_us: float
    unfused_one_shot_us: float | None
    speedup: float


@dataclass(frozen=True)
class Report:
    device: str
    ranks: int
    nodes: int
    library: str | None
    replayed: bool
    sum_dtype: str
    norm_dtype: str
    fallback: str | None
    note: str | None
    sums: list[SumResult]
    norms: list[NormResult]


def _tolerance(dtype: torch.dtype, ranks: int) -> float:
    """A library may round once for each rank."""
    return (ranks + 4) * torch.finfo(dtype).eps


def _draw(communicator: heterps.Communicator, dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator(communicator.device).manual_seed(communicator.rank + len(shape))
    return torch.randn(shape, generator=generator, device=communicator.device, dtype=dtype)


def _library_mean(tensor: Tensor) -> None:
    if tensor.is_cuda and "nccl" in dist.get_backend():
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
    else:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


class _Allreduces(NamedTuple):
    usual: heterps.CustomAllreduce
    one_shot: heterps.CustomAllreduce
    two_shot: heterps.CustomAllreduce

    def check(self) -> None:
        for allreduce in self:
            allreduce.check()


def _measure_sums(
    allreduces: _Allreduces,
    communicator: heterps.Communicator,
    watch: Stopwatch,
    dtype: torch.dtype,
    largest: int,
    local: bool,
) -> list[SumResult]:
    """Each call takes the mean, so that the values stay finite however often it repeats."""
    usual, one_shot, two_shot = allreduces
    terms = _draw(communicator, dtype, largest // dtype.itemsize)
    expected = communicator.all_reduce(terms.double()) / communicator.world_size
    ordinary, registered = terms.repeat(BATCHES), two_shot.buffer(BATCHES * len(terms), dtype)

    def time(name: str, mean: Callable[[Tensor], object], pool: Tensor, count: int) -> float:
        tensors = pool[: BATCHES * count].view(BATCHES, count).copy_(terms[:count]).unbind()
        with watch.together():
            mean(tensors[0])
        tolerance = _tolerance(dtype, communicator.world_size)
        require_close(f"the {name} mean", tensors[0], expected[:count], tolerance)
        median = watch.median_us(lambda batch: mean(tensors[batch]))
        allreduces.check()
        return median

    def time_custom(
        name: str, allreduce: heterps.CustomAllreduce, pool: Tensor, count: int
    ) -> float:
        return time(name, functools.partial(allreduce.all_reduce, op="mean"), pool, count)

    results, size, spread = [], _SMALLEST, len(communicator.topology.nodes) > 1
    while size <= largest:
        count = size // dtype.itemsize
        results.append(
            SumResult(
                size,
                None
                if local and size > MAX_BYTES
                else time_custom("custom", usual, ordinary, count),
                None if spread else time_custom("one-shot", one_shot, ordinary, count),
                time_custom("two-shot", two_shot, ordinary, count),
                time_custom("registered", two_shot, registered, count),
                None if local else time("library's", _library_mean, ordinary, count),
            )
        )
        size *= 4
    return results


def _measure_norm(
    allreduces: _Allreduces,
    communicator: heterps.Communicator,
    watch: Stopwatch,
    dtype: torch.dtype,
    rows: int,
) -> NormResult:
    backend, message = backend_for(communicator.device), Message(0, dtype, _HIDDEN)
    fresh = _draw(communicator, dtype, 2, BATCHES, rows, _HIDDEN)
    xs, residuals = inputs = fresh.clone()
    weight = _draw(communicator, dtype, _HIDDEN)
    backend.runtime.kernel(message.kernel, message.format(communicator.inner.world_size))
    backend.runtime.kernel("add_norm", message.format(1))

    def fused(batch: int, op: str) -> Tensor:
        return allreduces.usual.all_reduce_rms_norm(xs[batch], residuals[batch], weight, _EPS)

    def unfused(allreduce: heterps.CustomAllreduce, batch: int, op: str) -> Tensor:
        x = allreduce.all_reduce(xs[batch], op)
        add_norm(backend, x, norm := Norm(residuals[batch], weight, torch.empty_like(x), _EPS))
        return norm.out

    def time(name: str, call: Callable[[int, str], Tensor]) -> float:
        inputs.copy_(fresh)  # Timing has made the residuals so large that they would hide an error.
        added = residuals[0] + communicator.all_reduce(xs[0].double())
        expected = weight * added / (added.square().mean(-1, keepdim=True) + _EPS).sqrt()
        torch.empty_like(xs[0])  # Now torch has the memory for the result.
        with watch.together():
            out = call(0, "sum")
        tolerance = _tolerance(dtype, communicator.world_size)
        require_close(f"the {name} residual", residuals[0], added, tolerance)
        require_close(f"the {name} norm", out, expected, tolerance)
        del out
        median = watch.median_us(lambda batch: call(batch, "mean"))
        allreduces.check()
        return median

    one_kernel, one_shot = time("fused", fused), None
    two_kernels = time("unfused", functools.partial(unfused, allreduces.usual))
    if len(communicator.topology.nodes) == 1:
        one_shot = time("unfused", functools.partial(unfused, allreduces.one_shot))
    speedup = min(two_kernels, one_shot or two_kernels) / one_kernel
    return NormResult(rows, _HIDDEN, one_kernel, two_kernels, one_shot, speedup)


def measure(
    communicator: heterps.Communicator, *, largest: int, dtype: str | None, eager: bool, local: bool
) -> Report:
    """All ranks call it. `local` ranks are threads, and have no library to compare with."""
    device, ranks, nodes = communicator.device, communicator.world_size, communicator.topology.nodes
    if ranks == 1:
        raise ValueError("an allreduce needs two ranks or more; start more, or use no launcher")
    forced = functools.partial(heterps.CustomAllreduce, communicator, max_bytes=max(largest, 2**16))
    allreduces = _Allreduces(
        heterps.CustomAllreduce(communicator),
        forced(one_shot_bytes=2**30),
        forced(one_shot_bytes=0),
    )
    library = job_of(communicator).library_for(device)
    fallback = allreduces.usual.stats()["fallback"]
    capturable = library != "gloo" or (local and not fallback)
    watch = Stopwatch(communicator, replay=device.type == "cuda" and capturable and not eager)
    sum_dtype, norm_dtype = dtype or "float32", dtype or "float16"
    sums = _measure_sums(allreduces, communicator, watch, DTYPES[sum_dtype], largest, local)
    row_bytes = _HIDDEN * DTYPES[norm_dtype].itemsize
    norms = [
        _measure_norm(allreduces, communicator, watch, DTYPES[norm_dtype], rows)
        for rows in _ROWS
        if rows == 1 or rows * row_bytes <= largest
    ]
    note = None
    if local:
        how = "streams on one card" if device.type == "cuda" else "threads that share Python's lock"
        note = f"The ranks are {how}, so this says nothing of NVLink, a network or NCCL."
    elif device.type == "cuda" and len(set(job_of(communicator).gather(gpu_id(device)))) < ranks:
        note = "The ranks take turns on a card, so these times say nothing of speed."
    return Report(
        device=device_name(device),
        ranks=ranks,
        nodes=len(nodes),
        library=None if local else library,
        replayed=watch.replay,
        sum_dtype=sum_dtype,
        norm_dtype=norm_dtype,
        fallback=fallback,
        note=note,
        sums=sums,
        norms=norms,
    )
