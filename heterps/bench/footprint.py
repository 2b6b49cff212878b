"""What a table costs besides its steps: memory for each row, and the time to its first step."""

import os
import statistics
import time
from dataclasses import dataclass

import torch

import heterps
from heterps.bench.new_process import in_new_process
from heterps.bench.timing import WrongAnswerError
from heterps.bench.workloads import scramble
from heterps.scratch import scratch_folder

DIMS = (16, 128)
ROWS = 10_000_000
_SIZES = (0.8, 1.0, 1.2)
_CALLS = 160  # That make `rows` rows.


@dataclass
class Footprint:
    dim: int
    bytes_a_row: float
    """Beyond the vector and the rule's state."""
    of_which_headroom: float
    """The vectors and state of rows that are not yet in use."""
    cold_start_s: float
    warm_start_s: float


def _bytes_a_row(dim: int, rows: int, device: torch.device) -> tuple[float, float]:
    """Means over three sizes, since both rise at each growth and then fall."""
    table = heterps.HashTable(heterps.TableConfig("table", dim), device=device)
    row_bytes, made, totals, unused = 4 * dim + 4, 0, [], []
    for size in (max(round(share * rows), 1) for share in _SIZES):
        for numbers in torch.arange(made, size, device=device).split(max(rows // _CALLS, 1)):
            table.pull(scramble(numbers))
        stats, made = table.stats(), size
        if stats["rows"] != size:
            raise WrongAnswerError(f"{size} keys made {stats['rows']} rows")
        totals.append(stats["bytes"] / size - row_bytes)
        unused.append((stats["capacity"] / size - 1) * row_bytes)
    table.close()
    return statistics.fmean(totals), statistics.fmean(unused)


def _first_step_s(dim: int, device: torch.device, cache: str) -> float:
    """In a new process, whose torch has already started on the device."""
    os.environ.update(HETERPS_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")  # NVRTC has a cache too.
    keys = torch.arange(2**17, device=device).view(-1, 2)
    weights = torch.ones(len(keys), dim, device=device, requires_grad=True)
    (weights * 2).sum().backward()
    torch.optim.SGD([weights]).step()
    started = time.perf_counter()
    module = heterps.EmbeddingBagCollection([heterps.TableConfig("table", dim)], device=device)
    optimizer = heterps.Optimizer(module)
    module({"table": keys}).values().backward(weights.grad)
    optimizer.step()
    if module.comm.size("table") != keys.numel():
        raise WrongAnswerError("the first step did not make a row for each key")
    return time.perf_counter() - started


def measure(dim: int, rows: int, device: torch.device) -> Footprint:
    memory = _bytes_a_row(dim, rows, device)
    with scratch_folder() as cache:
        starts = [in_new_process(_first_step_s, dim, device, str(cache)) for _ in ("cold", "warm")]
    return Footprint(dim, *memory, starts[0], starts[1])
