"""Times `top_k` and `sample`, beside torch on a dense matrix of the same rows."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import heterps
from heterps.bench.timing import BATCHES, WrongAnswerError, median_us, require_close, require_same
from heterps.bench.workloads import scramble

ROWS = {"cuda": 10_000_000, "cpu": 1_000_000}
QUERIES = (1, 1024)
_DRAWS, _POWER = 1024, 0.75
_SEARCHES, _SAMPLES = 8, 200
_CHUNK_ROWS = 2**20
# torch scores this many pairs at a time.
_TORCH_SCORES = 2**28
_CHECKED_QUERIES = 8


@dataclass
class RetrievalResult:
    """Times are microseconds."""

    call: str
    heterps_us: float
    torch_us: float


def _filled(weights: Tensor, **options: Any) -> heterps.HashTable:
    config = heterps.TableConfig("table", weights.shape[1], rule=heterps.rules.SGD(), **options)
    table = heterps.HashTable(config, device=weights.device)
    for rows in torch.arange(len(weights), device=weights.device).split(_CHUNK_ROWS):
        table.assign(scramble(rows), weights[rows])
    return table


@contextlib.contextmanager
def _tf32() -> Iterator[None]:
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _torch_top_k(weights: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    step = max(_TORCH_SCORES // len(queries), k)
    scores, rows = [], []
    for start in range(0, len(weights), step):
        part = weights[start : start + step]
        best = (queries @ part.to(queries.dtype).T).topk(min(k, len(part)))
        scores.append(best.values)
        rows.append(best.indices + start)
    best = torch.cat(scores, 1).topk(k)
    return best.values, torch.cat(rows, 1).gather(1, best.indices)


def _time_top_k(table: heterps.HashTable, weights: Tensor, count: int, k: int) -> RetrievalResult:
    device, generator = weights.device, torch.Generator(weights.device).manual_seed(1)
    queries = torch.randn(BATCHES, count, weights.shape[1], device=device, generator=generator)
    scores, keys = (part[:_CHECKED_QUERIES] for part in table.top_k(queries[0], k))
    expected, rows = _torch_top_k(weights, queries[0, :_CHECKED_QUERIES].double(), k)
    require_close("top_k's scores", scores, expected, 1e-6)
    require_same("top_k's keys", keys.sort().values, scramble(rows).sort().values)
    own = median_us(lambda i: table.top_k(queries[i], k), _SEARCHES, device)
    with _tf32():
        plain = median_us(lambda i: _torch_top_k(weights, queries[i], k), _SEARCHES, device)
    return RetrievalResult(f"top_k, {count:,} {'query' if count == 1 else 'queries'}", own, plain)


def _time_sample(
    table: heterps.HashTable, power: float, plain: Callable[[int], Tensor]
) -> RetrievalResult:
    keys, logs = table.sample(_DRAWS, seed=0, power=power)
    if not (table.find(keys)[1].all() and (logs <= 0).all()):
        raise WrongAnswerError("sample gave a key with no row, or a probability above 1")
    time = functools.partial(median_us, count=_SAMPLES if not power else 25, device=table.device)
    own = time(lambda i: table.sample(_DRAWS, seed=i, power=power))
    return RetrievalResult(f"sample, power {power:g}", own, time(plain))


def measure(
    rows: int, dim: int, k: int, queries: Sequence[int], device: torch.device
) -> list[RetrievalResult]:
    """torch is given a list of the keys and of their counts, which a table does not need."""
    generator = torch.Generator(device).manual_seed(0)
    weights = torch.randn(rows, dim, device=device, generator=generator)
    table, keys = _filled(weights), scramble(torch.arange(rows, device=device))
    results = [_time_top_k(table, weights, count, min(k, rows)) for count in queries]
    results.append(
        _time_sample(table, 0, lambda _: keys[torch.randint(rows, (_DRAWS,), device=device)])
    )
    table.close()

    table = _filled(weights[:, :1], max_rows=rows)
    uses = (
        (torch.rand(rows, device=device, generator=generator) ** 4 * rows)
        .long()
        .clamp(max=rows - 1)
    )
    for some in uses.split(_CHUNK_ROWS):
        table.push(keys[some], weights[: len(some), :1])
    counts = uses.bincount(minlength=rows).double()

    def by_counts(_: int) -> Tensor:
        totals = counts.pow(_POWER).cumsum(0)
        points = torch.rand(_DRAWS, dtype=torch.float64, device=device) * totals[-1]
        return keys[torch.searchsorted(totals, points)]

    return [*results, _time_sample(table, _POWER, by_counts)]
