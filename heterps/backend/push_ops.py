"""Summing gradients by key, and applying a rule. See csrc/common/push_ops.h."""

import torch
from torch import Tensor

from heterps.backend.batch_ops import most_parts
from heterps.backend.launcher import Backend
from heterps.backend.operands import (
    Arguments,
    KeyCounts,
    KeyList,
    Located,
    RowFormat,
    Segments,
    matrix,
)
from heterps.backend.structs import constant

_NORM_SHARES = constant("kNormShares")


def _reduce_op(target: object, segments: Segments, grad: Tensor, sums: Tensor | None) -> Arguments:
    terms = {"segments": segments, "grad": matrix(grad, segments.aligned)}
    return {"target": target, **terms, "sums": sums}


def _launch_sums(
    backend: Backend, kernel: str, row: RowFormat, segments: Segments, op: Arguments
) -> None:
    if not backend.is_gpu:
        return backend.launch(kernel, row, 1, op=op)
    if segments.pieces is None:
        pieces = dict.fromkeys(("counts", "parts", "wholes", "arrivals"), backend.ints(2).zero_())
    else:
        pieces = segments.pieces.fields
    scratch = {"pieces": pieces, "partials": backend.scratch(most_parts(segments.count) * row.dim)}
    blocks = backend.subwarp_blocks(segments.count, row.dim)
    backend.launch(kernel, row, blocks, op=op, scratch=scratch)


def reduce_into(
    backend: Backend,
    keys: KeyList,
    segments: Segments,
    grad: Tensor,
    rows: Tensor | None,
    to: Tensor,
) -> None:
    """Writes key i's sum in row rows[i] of `to`, or with no `rows` in row i."""
    op = _reduce_op({"group": None, "list": keys, "rows": rows}, segments, grad, to)
    _launch_sums(backend, "reduce", RowFormat(to.shape[1]).with_output(grad.dtype), segments, op)


def reduce(backend: Backend, keys: KeyList, segments: Segments, grad: Tensor, dim: int) -> Tensor:
    sums = backend.floats(keys.bound, dim)
    reduce_into(backend, keys, segments, grad, None, sums)
    return sums


def push(
    backend: Backend, target: Located, segments: Segments, grad: Tensor, counts: KeyCounts
) -> None:
    """`reduce` and `apply` in one pass, with the same bits."""
    op = {"reduce": _reduce_op(target, segments, grad, None), "key_counts": counts}
    _launch_sums(backend, "push", target.format.with_output(grad.dtype), segments, op)


def apply(
    backend: Backend, target: Located, sums: Tensor, factor: Tensor | None, counts: KeyCounts
) -> None:
    op = {"target": target, "sums": sums, "factor": {"at": factor}, "key_counts": counts}
    blocks = backend.subwarp_blocks(target.list.bound, target.format.dim)
    backend.launch("apply", target.format, blocks, op=op)


def accumulate(
    backend: Backend, keys: KeyList, sums: Tensor, rows: Tensor, kept: Tensor | None, to: Tensor
) -> None:
    """to[rows[i]] = sums[i], added to what is there for the first `kept` rows."""
    op, dim = {"list": keys, "from": sums, "inverse": rows, "kept": kept, "to": to}, sums.shape[1]
    backend.launch("accumulate", RowFormat(dim), backend.subwarp_blocks(keys.bound, dim), op=op)


def sum_of_squares(
    backend: Backend, group: int, keys: KeyList, rows: Tensor | None, sums: Tensor
) -> Tensor:
    """Frozen tables are left out, and so are keys that are missing in `rows`."""
    shares = torch.empty(_NORM_SHARES, dtype=torch.float64, device=backend.device)
    op = {"target": {"group": group, "list": keys, "rows": rows}, "sums": sums, "shares": shares}
    dim = sums.shape[1]
    backend.launch("squares", RowFormat(dim), backend.subwarp_blocks(_NORM_SHARES, dim), op=op)
    return shares.sum()
