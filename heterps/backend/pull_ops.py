"""Reading rows. See csrc/common/pull_ops.h.

A GPU can also find each key as it reads, with no list of unique keys. That must not run beside an
insertion.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heterps.backend.host import TaskQueue
from heterps.backend.launcher import BLOCK, Backend, subwarp_lanes
from heterps.backend.operands import (
    ANY_FORMAT,
    Absent,
    Arguments,
    Bags,
    FeatureList,
    KeyList,
    Placement,
    RowFormat,
    Segments,
    Source,
    Unique,
    ceil_div,
    matrix,
)
from heterps.backend.structs import MAX_KEYS

# Where bags are this short on average, a subwarp's hold about as many keys as any other's.
# Otherwise a subwarp takes about this many keys and bags together.
_SHORT_BAG_KEYS, _SUBWARP_ITEMS = 1.5, 48
# A block takes a whole bag only if that has this many keys, and this many times a subwarp's share.
# Where all bags are that long, the share is smaller.
_SPLIT_KEYS, _SPLIT_SHARES, _SPLIT_ITEMS = 64, 3, 16


def _long_bag_shares(backend: Backend, bags: Bags, keys: int, lanes: int) -> tuple[int, int]:
    """A subwarp's items, and the mean length from which a feature's bags each go to a block."""
    # The more samples there are, the more of the GPU a subwarp for each bag keeps busy.
    least = max(backend.subwarp_share(_SPLIT_KEYS * bags.batch, lanes, MAX_KEYS), _SPLIT_KEYS)
    most = _SPLIT_ITEMS if keys >= least * bags.count else _SUBWARP_ITEMS
    share = backend.subwarp_share(keys + bags.count, lanes, most)
    return share, max(least, _SPLIT_SHARES * share)


def pool(
    backend: Backend,
    source: Source,
    bags: Bags,
    features: FeatureList,
    weights: Tensor | None,
    out: Tensor,
    bag_of: Tensor | None = None,
    noted: Tensor | None = None,
) -> None:
    """Bags that have offsets need `bag_of`. A GPU that finds keys itself writes rows to `noted`."""
    row = source.format.with_output(out.dtype)
    op = {"source": source, "bags": bags, "weights": weights, "click_copies": source.click_copies}
    op |= {"features": features.own, "feature_count": features.own_count}
    op["out"] = matrix(out, features.aligned)
    if not backend.is_gpu:
        return backend.launch("pool", row, 1, op=op)
    lanes, own_bags = subwarp_lanes(row.dim), bags.batch * features.own_count
    keys = 0 if bag_of is None else bag_of.numel()
    if keys > _SHORT_BAG_KEYS * bags.count:
        kernel, (share, split_from) = "pool_long", _long_bag_shares(backend, bags, keys, lanes)
        blocks = (keys + bags.count) // (BLOCK // lanes * share) + features.total
    else:
        kernel, share, split_from = "pool_short", backend.subwarp_share(own_bags, lanes, lanes), 0
        warps = ceil_div(bags.batch, 32 // lanes * share) * features.own_count
        blocks = ceil_div(32 * warps, BLOCK)
    if source.absent is Absent.INITIAL or not source.located.rows.numel():
        kernel += "_by_key"
    work = {"bag_of": bag_of, "by_source": features.memory, "sources": features.total}
    work |= {"share": share, "split_from": split_from, "rows": noted}
    backend.launch(kernel, row, blocks or 1, op=op, work=work)
    if features.any_cvm:
        backend.launch("pool_clicks", row, backend.blocks(own_bags), op=op)


def redirect(
    backend: Backend,
    source: Source,
    keys: Tensor,
    tables: Tensor,
    creates: bool,
    counted: tuple[Unique, Segments] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The keys, with their table's unknown key in the place of those that have no row to read.

    If they are `counted`, it also gives `[unique keys, 1]`: how often each has been replaced.
    """
    count = keys.numel()
    redirected, occurrences = backend.longs(count), None
    op: Arguments = {"source": source, "keys": keys, "tables": tables, "count": count}
    op |= {"creates": creates, "redirected": redirected, "first_positions": None, "starts": None}
    if counted is not None:
        unique, segments = counted
        occurrences = backend.floats(unique.list.bound, 1)
        op |= {"first_positions": unique.first_positions, "starts": segments.starts}
    op["occurrences"] = occurrences
    backend.launch("redirect", ANY_FORMAT, backend.resident_blocks(count), op=op)
    return redirected, occurrences


def weight_grad(
    backend: Backend, placement: Placement, values: Tensor, grad: Tensor, out: Tensor
) -> None:
    count, dim = values.shape
    op = {"tables": placement.tables, "count": count, "placement": placement, "values": values}
    op |= {"grad": matrix(grad, placement.aligned), "out": out}
    backend.launch("weight_grad", RowFormat(dim), backend.subwarp_blocks(count, dim), op=op)


def _look_up(
    backend: Backend, row: RowFormat, op: Arguments, table: int = 0, new: KeyList | None = None
) -> None:
    if not backend.is_gpu:
        return backend.launch("look_up", row, 1, op=op)
    keys, lanes = op["list"]["bound"], subwarp_lanes(row.dim)
    share = backend.subwarp_share(keys, lanes, lanes)
    work = {"share": share, "table": table}
    notes = {"new_tables": new and new.tables, "new_end": new and new.exact}
    blocks = ceil_div(ceil_div(keys, share) * lanes, BLOCK) or 1
    backend.launch("look_up", row, blocks, op=op, work=work | notes)


def _look_up_op(group: int, keys: object, tables: object, count: int, **out: object) -> Arguments:
    listed = {"keys": keys, "tables": tables, "exact": None, "bound": count}
    return {"group": group, "list": listed, **out}


def look_up(
    backend: Backend, group: int, row: RowFormat, keys: Tensor, table: int
) -> tuple[Tensor, Tensor]:
    """On a GPU, the vectors of one table's keys, and whether each has a row."""
    count = keys.numel()
    values, found = backend.floats(count, row.dim), keys.new_empty(count, dtype=torch.bool)
    _look_up(backend, row, _look_up_op(group, keys, None, count, values=values, found=found), table)
    return values, found


def preview(
    backend: Backend, group: int, row: RowFormat, keys: Tensor, table: int
) -> tuple[Tensor, KeyList]:
    """As `look_up`, but keys that are to get a row read its initial value.

    The list has those keys among padding. If there are none, it is empty on the device.
    """
    count = keys.numel()
    values = backend.floats(count, row.dim)
    new = KeyList(keys, backend.ints(count), count, backend.ints(1).zero_())
    op = _look_up_op(group, keys, None, count, values=values, found=None)
    _look_up(backend, row, op, table, new)
    return values, new


def look_up_from_host(
    backend: Backend,
    group: int,
    row: RowFormat,
    keys: Sequence[NDArray[np.int64]],
    tables: Sequence[int],
    tasks: TaskQueue | None = None,
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """The vectors of each table's keys in turn, and which have a row.

    It waits for the device, unless it is one of some `tasks`. The device reads and writes host
    memory itself, which saves a small batch three copies.
    """
    count = sum(map(len, keys))
    keys_at = (4 * row.dim * count + 7) // 8 * 8
    tables_at, found_at = keys_at + 8 * count, keys_at + 12 * count
    memory = backend.runtime.host_bytes(found_at + count)
    np.concatenate(keys, out=memory[keys_at:tables_at].view(np.int64))
    of_key = memory[tables_at:found_at].view(np.int32)
    of_key[:] = tables[0] if len(set(tables)) == 1 else np.repeat(tables, list(map(len, keys)))
    at = memory.ctypes.data
    op = _look_up_op(group, at + keys_at, at + tables_at, count, values=at, found=at + found_at)
    if tasks is None:
        _look_up(backend, row, op)
        backend.runtime.synchronize()
    else:
        tasks.add("look_up", row, op, memory)
    return np.ndarray((count, row.dim), np.float32, memory), memory[found_at:].view(np.bool_)
