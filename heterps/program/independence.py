"""Whether requests may share a batch: a trial of whether a row's outputs depend on other rows.

A softmax or an attention over the candidates does, and a server that put two users' candidates
together would give both wrong scores. So a few rows are run alone, and then among others whose
numbers and vectors are all NaN. Any weight passes that on.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from heterps.nn.flatten import by_feature
from heterps.nn.inputs import as_sparse_batch
from heterps.program.graph import Graph, TableRead
from heterps.program.runner import Runner

_ROWS = 8
_CPU = torch.device("cpu")


def _bags_of(batch: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """Each feature's keys and lengths."""
    if (packed := as_sparse_batch(batch)) is not None:
        batch = by_feature("a batch", packed)
    return {
        name: (given.flatten(), given.new_full([len(given)], given.shape[1:].numel()))
        if isinstance(given, Tensor)
        else (given[0], given[1].long())
        for name, given in batch.items()
    }


def made_up_rows(read: TableRead, poisoned: bool = False) -> Callable[[Any], Tensor]:
    """A lookup with no table. If `poisoned`, the first and last quarter of samples read NaN."""
    dims = {feature.name: feature.dim for feature in read.features}

    def rows_of(keys: Tensor, lengths: Tensor, dim: int) -> Tensor:
        if (lengths < 0).any() or lengths.sum() != len(keys):
            raise ValueError("a batch's lengths were negative, or did not add up to its keys")
        samples, columns = len(lengths), torch.arange(1, dim + 1, device=keys.device)
        rows = ((keys.long() % 9973 + 1)[:, None] * columns).float().sin()
        bags = torch.repeat_interleave(lengths)
        if poisoned:
            rows[(bags < samples // 4) | (bags >= 3 * samples // 4)] = torch.nan
        return rows.new_zeros(samples, dim).index_add(0, bags, rows) if read.pooled else rows

    def look_up(batch: Any) -> Tensor:
        bags = _bags_of(batch)
        if read.pooled:
            return torch.cat([rows_of(*bags[name], dim) for name, dim in dims.items()], 1)
        return torch.cat([rows_of(*each, max(dims.values())) for each in bags.values()])

    return look_up


def _first_rows(graph: Graph, examples: Mapping[str, Tensor]) -> list[Tensor]:
    counts = {bags.keys: int(examples[bags.lengths][:_ROWS].sum()) for bags in graph.ragged}
    return [examples[given.name][: counts.get(given.shape[0], _ROWS)] for given in graph.inputs]


def _run(runner: Runner, inputs: list[Tensor]) -> list[Tensor]:
    sizes = {
        symbol: size
        for given, tensor in zip(runner.graph.inputs, inputs, strict=True)
        for symbol, size in zip(given.shape, tensor.shape, strict=True)
        if type(symbol) is str
    }
    runner.check(sizes)
    return [output.double() for output in runner.run([each.clone() for each in inputs], sizes)]


def _moved(weight: Tensor, generator: torch.Generator) -> Tensor:
    """A later delta brings other weights, and a layer that starts at zero shows nothing yet."""
    if not weight.is_floating_point() or weight.any():
        return weight
    return torch.rand(weight.shape, generator=generator, device=_CPU).to(weight.dtype) / 8


def has_independent_rows(
    graph: Graph, dense: Mapping[str, Any], examples: Mapping[str, Tensor]
) -> bool:
    """In doubt, it is False: such a model is scored one request at a time."""
    generator, inputs = torch.Generator().manual_seed(0), _first_rows(graph, examples)
    weights = {weight.name: _moved(dense[weight.name], generator) for weight in graph.weights}
    poison = [each * torch.nan if each.is_floating_point() else each for each in inputs]
    among = [torch.cat([bad, own, own, bad]) for bad, own in zip(poison, inputs, strict=True)]
    try:
        runner = Runner(graph, weights, _CPU, made_up_rows, sys.maxsize)
        alone = _run(runner, inputs)
        with runner.reading(functools.partial(made_up_rows, poisoned=True)):
            together = _run(runner, among)
    except (ValueError, LookupError, RuntimeError, ArithmeticError):
        return False
    # The order of a sum may depend on the batch's size.
    tolerance = 2e-2 if "float16" in repr((graph.weights, graph.steps)) else 1e-5
    return all(
        torch.allclose(part, own, rtol=0, atol=tolerance * float(own.abs().max()))
        for own, output in zip(alone, together, strict=True)
        for part in output.chunk(4)[1:3]
    )
