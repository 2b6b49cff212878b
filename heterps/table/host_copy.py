"""Reads a table group by copying its memory to the host, and picks the rows out there.

The device may be in a collective that is waiting for whoever reads. Until that ends, a wait for the
whole device would block, and so would any kernel's first launch. Copies on another stream go on.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from heterps.backend.index_ops import SLOT_BYTES
from heterps.backend.operands import KeyList, Located
from heterps.backend.tier_ops import FIRST_HOST_SLOT, UNINITIALIZED
from heterps.table import snapshot
from heterps.table.group import TableGroup
from heterps.table.index import ROWS, STEPS
from heterps.table.layout import Column
from heterps.table.snapshot import Shard, Snapshot
from heterps.table.table import Place
from heterps.table.tiers.device_slots import DeviceSlots, initial_cells

_CHUNK_BYTES = 2**26


def prepare(group: TableGroup) -> None:
    """Launches the one kernel that `take` may need, on no keys."""
    if (slots := group.index.device_slots) is not None:
        none = torch.empty(0, dtype=torch.int32, device="cpu")
        _initial(group, slots, none.long(), none)


def counts(shards: Sequence[Shard]) -> list[list[int]]:
    """Each table's steps, and the bytes of its snapshot."""
    found = [[0, 0] for _ in shards]
    for group, tables in snapshot.by_group(shards).items():
        for side in reversed(group.sides):
            of_side, row_bytes = side.index.table_counts.tolist(), 8 + side.layout.row_bytes
            for table, at in tables.items():
                found[at] = [of_side[table][STEPS], found[at][1] + of_side[table][ROWS] * row_bytes]
    return found


def take(shards: Sequence[Shard], place: Place) -> list[Snapshot]:
    """As `snapshot.take`, but the keys are in any order, and the tables' tensors share memory."""
    snapshots = [
        {"stamp": snapshot.stamp(shard.group, shard.number, place, steps)}
        for shard, (steps, _) in zip(shards, counts(shards), strict=True)
    ]
    for group, tables in snapshot.by_group(shards).items():
        for prefix, side in snapshot.sides(group):
            keys, numbers, rows = _entries(side, list(tables))
            cells = {"keys": keys} | {
                c.name: v for c, v in _cells(side, keys, numbers, rows).items()
            }
            sizes = numbers.bincount(minlength=len(group.tables)).tolist()
            for name, whole in cells.items():
                parts = whole.split(sizes)
                for table, at in tables.items():
                    snapshots[at][prefix + name] = parts[table]
    return snapshots


def _entries(group: TableGroup, tables: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Keys, their tables in ascending order, and their rows."""
    tags, used = torch.tensor(tables, dtype=torch.int32, device="cpu") + 1, []
    for chunk in group.index.arena.index.view().split(_CHUNK_BYTES):
        # A Slot of csrc/common/table_group.h is a key of two words, a row and a tag.
        slots = chunk.cpu().view(torch.int32).view(-1, SLOT_BYTES // 4)
        used.append(slots[torch.isin(slots[:, 3], tags)])
    slots = torch.cat(used)
    tags, order = slots[:, 3].sort()
    return slots.view(torch.int64)[order, 0], tags - 1, slots[order, 2]


def _picked(cells: Tensor, rows: Tensor) -> Tensor:
    return cells[: int(rows.max()) + 1 if len(rows) else 0].cpu().index_select(0, rows)


def _cells(group: TableGroup, keys: Tensor, tables: Tensor, rows: Tensor) -> dict[Column, Tensor]:
    arena, slots, columns = group.index.arena, group.index.device_slots, group.layout.columns
    cells = {c: _picked(arena.cells(c), rows) for c in columns if c in arena.columns}
    if slots is None:
        return cells
    places = _picked(slots.places(), rows)
    on_device, fresh = (places >= 0) & (places < FIRST_HOST_SLOT), places == UNINITIALIZED
    cells |= snapshot.empty_cells(group.layout.moving, len(rows))
    for column in group.layout.moving:
        cells[column][on_device] = _picked(slots.pool.cells(column), places[on_device])
    for items in _batches(~(on_device | fresh), slots):
        for column, some in slots.host.read(places[items]):
            cells[column][items] = some
    for items in _batches(fresh, slots):
        for column, some in _initial(group, slots, keys[items], tables[items]).items():
            cells[column][items] = some.cpu()
    return cells


def _batches(chosen: Tensor, slots: DeviceSlots) -> Sequence[Tensor]:
    return chosen.nonzero()[:, 0].split(slots.host.batch_rows) if chosen.any() else ()


def _initial(
    group: TableGroup, slots: DeviceSlots, keys: Tensor, tables: Tensor
) -> dict[Column, Tensor]:
    listed = KeyList(keys.to(group.backend.device), tables.to(group.backend.device), len(keys))
    rows = torch.zeros(len(keys), dtype=torch.int32, device="cpu")
    return initial_cells(slots, Located(group.address, group.format, listed, rows))
