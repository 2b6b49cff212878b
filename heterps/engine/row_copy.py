"""Streams an engine's rows into another's: on another device, or from rank 0 to their owners."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.host import owners
from heterps.backend.operands import Listing
from heterps.comm.job.communicator import Communicator
from heterps.engine.router import Router
from heterps.table import snapshot
from heterps.table.group import TableGroup
from heterps.table.index import STEPS, Listed
from heterps.table.layout import MARKS, Column
from heterps.table.table import ample_share


class _Chunk(NamedTuple):
    """Some rows of one table, in host memory."""

    side: int
    table: int
    keys: Tensor
    cells: dict[Column, Tensor]


def _sides(groups: Sequence[TableGroup]) -> list[TableGroup]:
    return [side for group in groups for side in group.sides]


def _chunks(sides: Sequence[TableGroup]) -> Iterator[_Chunk]:
    for number, side in enumerate(sides):
        for table, all_keys, all_rows in side.index.scan(Listing.EVERY_ROW):
            for some in snapshot.chunks(side, len(all_keys)):
                keys, rows = all_keys[some], all_rows[some]
                cells = snapshot.empty_cells(side.layout.columns, len(keys))
                side.tiers.gather_to_host(Listed(table, keys, rows), cells)
                cells[MARKS] = side.tiers.marks()[rows].cpu()
                yield _Chunk(number, table, keys.cpu(), cells)


def copy_rows(old: Sequence[TableGroup], new: Sequence[TableGroup]) -> None:
    """Into empty groups of the same tables, with their counts and their marks for deltas."""
    sources, targets = _sides(old), _sides(new)
    for source, target in zip(sources, targets, strict=True):
        source.index.collect_removals()
        target.capacity.reserve(source.index.rows())
        target.index.table_counts[:, STEPS:] = source.index.table_counts[:, STEPS:].cpu()
    for side, table, keys, cells in _chunks(sources):
        snapshot.put_rows(targets[side], table, keys, cells)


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
            cells = (
                chunk.cells if chunk else snapshot.empty_cells(targets[side].layout.columns, count)
            )
            cells.pop(MARKS, None)  # The shards start no chain of deltas.
            for tensor in (keys, *cells.values()):
                communicator.broadcast(tensor)
        with router.together(operation):
            mine = owners(keys, ranks) == rank
            cells = {column: given[mine] for column, given in cells.items()}
            snapshot.put_rows(targets[side], table, keys[mine], cells)
