"""From a batch to its bags, its unique keys and their segments. See csrc/common/batch_ops.h."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from heterps.backend.launcher import BLOCK, IN_ORDER, Backend
from heterps.backend.operands import (
    ANY_FORMAT,
    Arguments,
    Bags,
    Feature,
    FeatureList,
    KeyList,
    Placement,
    Runs,
    Segments,
    Unique,
    ceil_div,
)
from heterps.backend.structs import CVM, MEAN, SUM, constant, layout

_BAG_TILE, _HINT_BITS = constant("kBagTile"), constant("kLeastHintBits")
_EXPAND_TILE, _TILE = constant("kExpandTile"), constant("kTile")
_HEAD_BYTES, _RUN_BYTES = constant("kHeadBytes"), constant("kRunBytes")
_PIECE, _SHORT = constant("kPiece"), constant("kShort")
# A run adds up this many of its key's others by itself. In a batch of few tiles it adds up all,
# which saves a launch.
_FEW_RUNS, _FEW_TILES = 15, 64


def describe_features(backend: Backend, features: Sequence[Feature], pooled: bool) -> FeatureList:
    """`features` has an entry for each feature of the batch, FOREIGN ones included."""
    own = [feature for feature in features if feature.table >= 0] if pooled else []
    entry = layout("Feature")
    memory = backend.constant(b"".join(map(entry.pack, [*features, *own, Feature(0, 0, SUM, 0)])))
    own_start = memory.data_ptr() + entry.size * len(features)
    return FeatureList(
        memory,
        total=len(features),
        own=own_start,
        own_count=len(own) or 1,
        each_position=own_start + entry.size * len(own),
        pooled=pooled,
        aligned=all(feature.column % 4 == 0 for feature in own),
        any_mean=any(feature.pooling == MEAN for feature in own),
        any_cvm=any(feature.pooling == CVM for feature in own),
    )


def bags(
    backend: Backend, lengths: Tensor, batch: int, keys: int, ends: Tensor | None, fault: object
) -> Bags:
    """Raises the fault unless the lengths add up to `keys`, and to each feature's `ends`."""
    count = lengths.numel()
    tiles = count // _BAG_TILE + 1  # The last offset has a place too.
    # On a GPU, each tile's sum follows the offsets in eight aligned bytes, and then the hints.
    used, extra = count + 2 + count % 2, 2 * tiles + (keys >> _HINT_BITS) + 1
    offsets = backend.ints(used + extra if backend.is_gpu else count + 2)
    op = {"lengths": lengths, "length_bytes": lengths.dtype.itemsize, "bags": count}
    op |= {"batch": batch, "keys": keys, "ends": ends, "fault": fault, "offsets": offsets}
    if not backend.is_gpu:
        backend.launch("offsets", ANY_FORMAT, 1, op=op)
        return Bags(count, batch, offsets)
    tile_sums = offsets.data_ptr() + 4 * used
    scratch = {"tile_sums": tile_sums, "hints": tile_sums + 8 * tiles}
    backend.launch("sum_lengths", ANY_FORMAT, tiles, op=op, scratch=scratch)
    backend.launch("scan_lengths", ANY_FORMAT, tiles, op=op, scratch=scratch)
    return Bags(count, batch, offsets, scratch["hints"])


def place(
    backend: Backend, group: int, keys: Tensor, bags: Bags, features: FeatureList, divides: bool
) -> Placement:
    """If it `divides`, the result also has what each bag's sum is divided by."""
    count, listed = keys.numel(), features.memory
    tables, bag_of = backend.ints(count), None if bags.offsets is None else backend.ints(count)
    op = {"group": group, "keys": keys, "count": count, "bags": bags, "features": listed}
    op |= {"tables": tables, "bag_of": bag_of}
    hints = {"hints": bags.hints} if backend.is_gpu else {}
    backend.launch("expand", ANY_FORMAT, ceil_div(count, _EXPAND_TILE) or 1, op=op, **hints)
    divisors = backend.floats(bags.count) if divides and features.any_mean else None
    if divisors is not None:
        op = {"bags": bags, "features": listed, "tables": tables, "divisors": divisors}
        backend.launch("divisors", ANY_FORMAT, backend.resident_blocks(bags.count), op=op)
    cells = listed if features.pooled else None
    return Placement(bags, tables, bag_of, cells, divisors, features.aligned)


def most_parts(keys: int) -> int:
    """Only segments longer than a piece are cut, so their pieces are over half full."""
    return 2 * keys // _PIECE


def dedup(
    backend: Backend,
    keys: Tensor,
    tables: Tensor | None,
    bound: int,
    exact: Tensor | None = None,
    *,
    inverse: bool = True,
    for_segments: bool = False,
) -> Unique:
    """`bound` is the most positions whose table may be other than negative.

    A caller that cannot wait for `exact`, the true number of positions, passes that too, and keeps
    it alive. The result may lack its `inverse` if that is false. `for_segments` makes it larger.
    """
    count = keys.numel()
    found = KeyList(backend.longs(count), backend.ints(count), bound, backend.ints(1))
    places = backend.ints(count) if inverse or not backend.is_gpu else None
    unique = Unique(found, places, backend.ints(bound), count, for_segments, exact=exact)
    op = {"keys": keys, "tables": tables, "count": count, "inverse": places}
    op |= {"unique_keys": found.keys, "unique_tables": found.tables, "unique_count": found.exact}
    op |= {"first_positions": unique.first_positions, "exact": exact}
    if not backend.is_gpu:
        backend.launch("dedup", ANY_FORMAT, 1, op=op)
        return unique
    runs = _number_by_runs(backend, op, count, bound, exact)
    unique.runs = runs if for_segments else None
    return unique


def _number_by_runs(
    backend: Backend, op: Arguments, count: int, bound: int, exact: Tensor | None
) -> Runs:
    """A GPU's deduplication, which csrc/cuda/runs.cuh explains."""
    tiles = ceil_div(count, _TILE) or 1
    keys, piece = tiles * _TILE, layout("Piece").size
    runs = backend.arrays(
        backend.scratch,
        counters=8,
        sums=8 * (tiles + tiles // BLOCK + 1),
        set=4 * (max(2 * keys, 8 * min(keys, 2**16)) + 4),
        heads=_HEAD_BYTES * keys,
        runs=_RUN_BYTES * keys,
        tile_runs=4 * tiles,
        run_of=4 * keys,
        hot_keys=layout("HotKey").size * (keys // _FEW_RUNS),
    )
    runs.fields.update(
        exact=exact, bound=count, few=_FEW_TILES if tiles <= _FEW_TILES else _FEW_RUNS
    )
    parts, wholes = most_parts(keys), keys // (_SHORT + 1)
    pieces = backend.arrays(
        backend.ints, counts=8, parts=piece * parts, wholes=piece * wholes, arrivals=4 * parts
    )
    # Where only the device knows the count, most of the tiles are likely to be unused.
    blocks = tiles if exact is None else min(tiles, backend.blocks(count))
    starts, both = backend.ints(bound + 1), {"runs": runs.fields, "pieces": pieces.fields}
    backend.launch("clear_runs", ANY_FORMAT, backend.resident_blocks(count // 2), **both)
    backend.launch("hash_keys", ANY_FORMAT, blocks, op=op, runs=runs.fields)
    backend.launch("number_keys", ANY_FORMAT, blocks, op=op, starts=starts, **both)
    return Runs(runs, pieces, starts, blocks)


def segment(
    backend: Backend, unique: Unique, placement: Placement, weights: Tensor | None = None
) -> tuple[Segments, AbstractContextManager[object]]:
    """Lists each unique key's positions.

    The segments are complete after a `with` block on the second result, which they may run beside.
    """
    assert unique.can_segment, "these keys were not deduplicated for segments, or have them"
    count, runs, unique.runs, unique.can_segment = unique.count, unique.runs, None, False
    starts = runs.starts if runs else backend.ints(unique.list.bound + 1)
    is_scaled = weights is not None or placement.divisors is not None
    scales = backend.floats(count) if is_scaled else None
    pieces = runs.pieces if runs else None
    segments = Segments(count, starts, backend.longs(count), scales, placement.aligned, pieces)
    op: Arguments = {"inverse": unique.inverse, "count": count, "unique_count": unique.list.exact}
    op |= {"placement": placement, "weights": weights, "segments": segments, "exact": unique.exact}
    if runs is None:
        backend.launch("segment", ANY_FORMAT, 1, op=op)
        return segments, IN_ORDER

    def launch() -> None:
        fields = runs.runs.fields
        if count > _FEW_TILES * _TILE:
            backend.launch("order_runs", ANY_FORMAT, backend.blocks(count // 8), runs=fields)
        backend.launch("fill_segments", ANY_FORMAT, runs.blocks, op=op, runs=fields)

    return segments, backend.beside(launch)


def segment_now(
    backend: Backend, unique: Unique, placement: Placement, weights: Tensor | None = None
) -> Segments:
    segments, finishing = segment(backend, unique, placement, weights)
    with finishing:
        return segments
