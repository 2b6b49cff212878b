"""Rows as bytes, cut by ranges of the hash that picks a key's owner.

A *piece* is one rank's rows in one range. It starts with int64 counts: of each table's rows, and of
its waiting keys if it admits keys. Their records follow in that order. A record is a key, and then
its columns.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from heterps.backend.host import owners
from heterps.backend.operands import ceil_div
from heterps.table import snapshot
from heterps.table.group import TableGroup
from heterps.table.layout import Column
from heterps.table.snapshot import Snapshot
from heterps.table.table import Place

RANGES = 256
_KEYS = Column("keys", torch.int64, 1)


def of_rank(place: Place) -> range:
    """Those in which it owns keys. It may share the first and the last with its neighbours."""
    rank, ranks = place
    return range(rank * RANGES // ranks, ceil_div((rank + 1) * RANGES, ranks))


def _sides(groups: Sequence[TableGroup]) -> list[tuple[int, str, list[Column]]]:
    return [
        (at, prefix, [_KEYS, *side.layout.columns])
        for at, group in enumerate(groups)
        for prefix, side in snapshot.sides(group)
    ]


def cut(groups: Sequence[TableGroup], tables: list[Snapshot], place: Place) -> dict[int, Tensor]:
    """A uint8 piece for each of the rank's ranges. It takes the rows out of the snapshots."""
    records, counts = [], []
    for at, prefix, columns in _sides(groups):
        numbers, order = owners(tables[at][f"{prefix}keys"], RANGES).sort(stable=True)
        cells = (tables[at].pop(prefix + c.name).view(-1, c.width)[order] for c in columns)
        records.append(torch.cat([each.view(torch.uint8) for each in cells], 1).numpy())
        counts.append(numbers.bincount(minlength=RANGES).numpy())
    ends, pieces = np.cumsum(counts, 1), {}
    for number in of_rank(place):
        sizes = np.array([each[number] for each in counts], np.int64)
        rows = (
            r[end - n : end].ravel()
            for r, end, n in zip(records, ends[:, number], sizes, strict=True)
        )
        pieces[number] = torch.from_numpy(np.concatenate([sizes.view(np.uint8), *rows]))
    return pieces


def join(
    groups: Sequence[TableGroup], dtypes: Sequence[torch.dtype], pieces: Sequence[Tensor]
) -> list[Snapshot]:
    """Each table's rows, in ascending order of key. Raises ValueError for a damaged piece.

    `dtypes` are those of the tables' vectors in the pieces.
    """
    sides = _sides(groups)
    for at, prefix, columns in sides:
        if not prefix:
            columns[1] = dataclasses.replace(columns[1], dtype=dtypes[at])
    widths = np.array([sum(column.bytes for column in columns) for *_, columns in sides])
    parts = []
    for data in (piece.cpu().numpy() for piece in pieces):
        head, body = data[: 8 * len(sides)], data[8 * len(sides) :]
        sizes = head.view(np.int64) * widths
        if (sizes < 0).any() or sizes.sum() != len(body):
            raise ValueError("a range's size differs from its counts")
        parts.append([body[a:b] for a, b in itertools.pairwise([0, *sizes.cumsum().tolist()])])
    tables: list[Snapshot] = [{} for _ in groups]
    for (at, prefix, columns), width, own in zip(
        sides, widths, zip(*parts, strict=True), strict=True
    ):
        records = torch.from_numpy(np.concatenate(own)).view(-1, width)
        for column, cells in zip(
            columns, records.split([c.bytes for c in columns], 1), strict=True
        ):
            out = snapshot.empty_cells([column], len(cells))[column]
            out.view(torch.uint8).copy_(cells)
            tables[at][prefix + column.name] = out[:, 0] if column is _KEYS else out
    return [snapshot.merge(group, [table]) for group, table in zip(groups, tables, strict=True)]
