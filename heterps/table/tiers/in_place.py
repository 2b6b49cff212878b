"""Reading a tiered store's rows where they are. It needs no room in any tier."""

from collections.abc import Mapping

import torch
from torch import Tensor

from heterps.backend import structs
from heterps.backend.operands import KeyList, Rows, ceil_div
from heterps.backend.tiers import FIRST_BERTH, UNBORN
from heterps.table.layout import Column
from heterps.table.tiers.frames import Frames, chosen


def gather(frames: Frames, rows: Rows, outs: Mapping[Column, Tensor]) -> None:
    """Into tensors of the host. It moves no row, and needs little memory."""
    count, step, device = rows.keys.size(), frames.lower.batch_rows, frames.backend.device
    for start in range(0, count, step):
        items = (rows.numbers[start : min(start + step, count)] >= 0).nonzero()[:, 0] + start
        places, items = frames.places()[rows.numbers[items]].cpu(), items.cpu()
        framed, unborn = (places >= 0) & (places < FIRST_BERTH), places == UNBORN
        below = ~(framed | unborn)
        numbers = places[framed].to(device)
        born = _born(frames, chosen(rows, items[unborn].to(device))) if unborn.any() else {}
        lower = dict(frames.lower.read(places[below]))
        for column, out in outs.items():
            out[items[framed]] = frames.level.cells(column)[numbers].cpu()
            out[items[below]] = lower[column]
            if born:
                out[items[unborn]] = born[column].cpu()


def _loose(frames: Frames, rows: Rows) -> tuple[Rows, dict[Column, Tensor]]:
    """A store of no index, with a row for each of the keys that has one, and its cells."""
    count, moving = rows.keys.bound, frames.layout.moving
    sizes = [8 * structs.STORE_WORDS, *(count * column.bytes for column in moving)]
    sizes = [ceil_div(size, 16) * 16 for size in sizes]
    memory = frames.backend.longs(sum(sizes) // 8)
    struct, *parts = memory.view(torch.uint8).split(sizes)
    cells = {
        column: part[: count * column.bytes].view(column.dtype).view(count, column.width)
        for column, part in zip(moving, parts, strict=True)
    }
    addresses = {column.name: its.data_ptr() for column, its in cells.items()}
    columns = [addresses.get(name, 0) for name in structs.COLUMNS]
    frames.backend.upload(
        struct.data_ptr(), frames.struct._replace(tiers=0, columns=columns).pack()
    )
    order = torch.arange(count, dtype=torch.int32, device=memory.device)
    numbers = order.where(rows.numbers >= 0, rows.numbers)
    return Rows(struct.data_ptr(), rows.format, rows.keys, numbers, memory), cells


def _born(frames: Frames, unborn: Rows) -> dict[Column, Tensor]:
    loose, cells = _loose(frames, unborn)
    frames.ferry.bear(loose)
    return cells


def copies(frames: Frames, rows: Rows) -> Rows:
    """What a lookup reads of rows that cannot be brought."""
    count = rows.keys.size()
    keys = KeyList(rows.keys.keys, rows.keys.tables, count)
    rows = rows._replace(keys=keys, numbers=rows.numbers[:count])
    loose, cells = _loose(frames, rows)
    outs = {c: torch.empty_like(cells[c], device="cpu") for c in frames.layout.looked_up}
    gather(frames, rows, outs)
    for column, out in outs.items():
        cells[column].copy_(out)
    return loose
