"""Compares a library's step with plain float64 arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor

from heterps import rules
from heterps.bench.step.tables import Tables
from heterps.bench.timing import WrongAnswerError, require_close

_TINY_SUM = 0.01


def _by_bag(tables: Tables, out: Tensor) -> Tensor:
    """The output or its gradient as float64 `[bags, dim]`, feature-major."""
    workload, cells = tables.workload, out.detach()
    if workload.pooled:
        cells = cells.view(workload.batch, -1, tables.width).transpose(0, 1).flatten(0, 1)
    return cells[:, : workload.dim].double()


def _bags(tables: Tables, device: torch.device) -> Tensor:
    """Each key's bag."""
    return torch.repeat_interleave(tables.workload.lengths(device).long())


def _read(tables: Tables, ascending: Tensor) -> Tensor:
    first_rows = tables.workload.first_rows(ascending.device)
    parts = ascending.tensor_split(torch.searchsorted(ascending, first_rows[1:]).tolist())
    return torch.cat([tables.read(table, part) for table, part in enumerate(parts)])


def _check_output(tables: Tables, out: Tensor, vectors: Tensor) -> None:
    """`vectors` has one for each key."""
    found = _by_bag(tables, out)
    pooled = torch.zeros_like(found).index_add_(0, _bags(tables, out.device), vectors.double())
    tolerance = max(1e-5, torch.finfo(out.dtype).eps)
    require_close(f"the output of {tables.name}", found, pooled, tolerance)


def first_step(tables: Tables, weights: Tensor, numbers: Tensor, out: Tensor, grad: Tensor) -> None:
    """Checks the output and the updated rows, after the first step of tables that had `weights`."""
    _check_output(tables, out, weights[numbers])
    rule, (touched, inverse) = tables.workload.rule, numbers.unique(return_inverse=True)
    sums = weights.new_zeros(len(touched), tables.workload.dim, dtype=torch.float64)
    sums.index_add_(0, inverse, _by_bag(tables, grad)[_bags(tables, grad.device)])
    if isinstance(rule, rules.RowWiseAdagrad):
        sums /= sums.square().mean(1, keepdim=True).sqrt() + rule.eps
    if isinstance(rule, rules.Adam):
        # Its first step is the gradient's sign, which rounding decides where the sum is tiny.
        clear = (sums.abs() > _TINY_SUM).all(1)
        touched, sums = touched[clear], sums[clear].sign()
    expected = weights[touched] - rule.lr * sums
    require_close(f"an update of {tables.name}", _read(tables, touched), expected, 1e-4)


def later_step(tables: Tables, numbers: Tensor, run: Callable[[], Tensor]) -> None:
    """Checks that `run` gives the output for these rows as they are now, and changes them."""
    touched, inverse = numbers.unique(return_inverse=True)
    before = _read(tables, touched)
    _check_output(tables, run(), before[inverse])
    if torch.equal(_read(tables, touched), before):
        raise WrongAnswerError(f"a step of {tables.name} changed no row")
