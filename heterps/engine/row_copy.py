"""Streams an engine's rows into another's: on another device, or from rank 0 to their owners."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.host import owners
from heterps.backend.operands import Listing
from heterps.comm.job.communicator import Communicator
from heterps.engine.router import Router
from heterps.table.group import TableGroup
from heterps.table.index import STEPS, Listed
from heterps.table.layout import MARKS, Column
from heterps.table.table import ample_share

# Rows pass through host memory this much at a time, so that tables of any size can be copied.
_CHUNK_BYTES = 2**26


class _Chunk(NamedTuple):
    """Some rows of one table, in host memory."""

    side: int
    table: int
    keys: Tensor
    cells: dict[Column, Tensor]


def _sides(groups: Sequence[TableGroup]) -> list[TableGroup]:
    return [side for group in groups for side in group.sides]


def _empty_cells(side: TableGroup, count: int) -> dict[Column, Tensor]:
    return {
        column: torch.empty(count, column.width, dtype=column.dtype, device="cpu")
        for column in side.layout.columns
    }


def _chunks(sides: Sequence[TableGroup]) -> Iterator[_Chunk]:
    for number, side in enumerate(sides):
        step = _CHUNK_BYTES // side.layout.row_bytes
        for table, all_keys, all_rows in side.index.scan(Listing.EVERY_ROW):
            for keys, rows in zip(all_keys.split(step), all_rows.split(step), strict=True):
                cells = _empty_cells(side, len(keys))
                side.tiers.gather_to_host(Listed(table, keys, rows), cells)
                cells[MARKS] = side.tiers.marks()[rows].cpu()
                yield _Chunk(number, table, keys.cpu(), cells)


def _put(sides: Sequence[TableGroup], chunk: _Chunk) -> None:
    side = sides[chunk.side]
    listed = side.index.key_list(chunk.table, chunk.keys.to(side.backend.device))
    for some, keys in side.tiers.pieces(listed):
        rows = side.locate_now(keys)
        for column, cells in chunk.cells.items():
            side.tiers.put(rows, column, cells[some])


def copy_rows(old: Sequence[TableGroup], new: Sequence[TableGroup]) -> None:
    """Into empty groups of the same tables, with their counts and their marks for deltas."""
    sources, targets = _sides(old), _sides(new)
    for source, target in zip(sources, targets, strict=True):
        source.index.collect_removals()
        target.capacity.reserve(source.index.rows())
        target.index.table_counts[:, STEPS:] = source.index.table_counts[:, STEPS:].cpu()
    for chunk in _chunks(sources):
        _put(targets, chunk)


def scatter_rows(
    old: Sequence[TableGroup],
    new: Sequence[TableGroup],
    router: Router,
    communicator: Communicator,
    operation: str,
) -> None:
    """Each rank's empty groups get their share of rank 0's rows. It raises on all ranks or none."""
    assert router.job is not None
    sources, targets = _sides(old), _sides(new)
    rank, ranks = communicator.rank, communicator.world_size
    with router.together(operation):
        own = [source.index.counts() for source in sources]
    with router.moving(operation):
        first = router.job.gather(own)[0]
    with router.together(operation):
        for target, counts in zip(targets, first, strict=True):
            rows, steps, *_ = zip(*counts, strict=True)
            target.capacity.reserve(ample_share(sum(rows), ranks))
            target.index.table_counts[:, STEPS] = torch.tensor(steps, device="cpu")
    chunks = _chunks(sources if rank == 0 else [])
    while True:
        with router.together(operation) as call:
            chunk = next(chunks, None)
            call.values = (0, 0, 0) if chunk is None else (chunk.side, chunk.table, len(chunk.keys))
        side, table, count = call.answers[0]
        if not count:
            return
        with router.moving(operation):
            keys = chunk.keys if chunk else torch.empty(count, dtype=torch.int64, device="cpu")
            cells = chunk.cells if chunk else _empty_cells(targets[side], count)
            cells.pop(MARKS, None)  # The shards start no chain of deltas.
            for tensor in (keys, *cells.values()):
                communicator.broadcast(tensor)
        with router.together(operation):
            mine = owners(keys, ranks) == rank
            _put(targets, _Chunk(side, table, keys[mine], {c: t[mine] for c, t in cells.items()}))
