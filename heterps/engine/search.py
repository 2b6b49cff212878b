"""Reading all of a table's rows at once: listing their keys, and finding each query's best."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from heterps.backend.search_ops import Exclusions, Search, SearchedRows, batch_queries, best_first
from heterps.backend.structs import MAX_KEYS
from heterps.comm.job.communicator import Communicator
from heterps.engine.engine import Engine
from heterps.engine.shard import TableShard
from heterps.errors import StateError
from heterps.table import checks, snapshot
from heterps.table.index import Listed

Exclude = Tensor | tuple[Tensor, Tensor] | None

_NO_KEY = -1


def _from_all_ranks(communicator: Communicator, own: Tensor, counts: Sequence[int]) -> Tensor:
    """Their rows in order of rank, given how many each has."""
    if not max(counts):
        return own
    padded = own.new_zeros(max(counts), *own.shape[1:])
    padded[: len(own)] = own
    each = zip(communicator.all_gather(padded), counts, strict=True)
    return torch.cat([rows[:count] for rows, count in each])


def _check_outside_graph(engine: Engine, operation: str) -> None:
    engine.context.check()
    if engine.backend.runtime.capturing():
        raise StateError(f"{operation} waits for the GPU, so call it outside the CUDA graph")


def all_keys(engine: Engine, table: str) -> Tensor:
    shard, operation = engine.shard_for_call(table), f"keys({table!r})"
    with engine.router.together(operation) as call:
        _check_outside_graph(engine, operation)
        (listed,) = shard.group.index.entries([shard.number])
        call.values = (len(listed.keys),)
    if engine.communicator is None:
        return listed.keys
    with engine.router.moving(operation):
        keys = _from_all_ranks(engine.communicator, listed.keys, [n for (n,) in call.answers])
    return keys.sort().values


def _checked_queries(given: object, width: int, device: torch.device) -> Tensor:
    queries = checks.dense_tensor("queries", given)
    checks.refuse_fake(queries)
    if not queries.is_floating_point():
        raise TypeError(f"queries has dtype {queries.dtype}; pass floating-point numbers")
    if queries.dim() != 2 or queries.shape[1] != width:
        raise ValueError(f"queries has shape {list(queries.shape)}; pass [queries, {width}]")
    queries = queries.detach().to(device, torch.float32).contiguous()
    return queries.clone() if queries.data_ptr() % 16 else queries


def _require_finite(queries: Tensor) -> None:
    for row, column in (~queries.isfinite()).nonzero()[:1].tolist():
        raise ValueError(
            f"queries[{row}] holds {queries[row, column]}; pass numbers that are finite in float32"
        )


def _checked_exclusions(given: object, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each query's keys in ascending order, and how many it has."""
    if isinstance(given, Tensor):
        keys = checks.as_int64(checks.integer_tensor("exclude", given), device)
        if keys.dim() != 2 or len(keys) != count:
            raise ValueError(
                f"exclude has shape {list(keys.shape)}; pass [{count}, length] keys, a row for "
                "each query, or (keys, lengths)"
            )
        return keys.sort().values.view(-1), keys.new_full((count,), keys.shape[1])
    if not isinstance(given, tuple) or len(given) != 2:
        raise TypeError(
            f"exclude is a {type(given).__name__}; pass [queries, length] keys in one tensor, or a "
            "tuple (keys, lengths)"
        )
    keys = checks.key_vector("exclude's keys", given[0], device)
    lengths = checks.key_vector("exclude's lengths", given[1], device)
    is_sound = ((lengths >= 0) & (lengths <= len(keys))).all() & (lengths.sum() == len(keys))
    if len(lengths) != count or not is_sound:
        raise ValueError(
            f"exclude's lengths must be {count:,} counts, one for each query, that add up to its "
            f"{len(keys):,} keys"
        )
    keys, order = keys.sort()
    owners = torch.repeat_interleave(lengths, output_size=len(keys))[order]
    return keys[owners.argsort(stable=True)], lengths


def _rows_of(shard: TableShard) -> Iterator[SearchedRows]:
    """First those that kernels reach through the index, and then copies of the others."""
    group, vector = shard.group, shard.group.layout.columns[0]
    yield SearchedRows(group.address, shard.number, 0, group.index.arena.slots)
    for table, keys, rows in group.tiers.out_of_reach(shard.number):
        for some in snapshot.chunks(group, len(keys)):
            (vectors,) = group.tiers.gather(Listed(table, keys[some], rows[some]), vector)
            yield SearchedRows.of_copies(group.address, keys[some], vectors)


def _search_shard(
    shard: TableShard, queries: Tensor, k: int, excluded: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """Among this rank's rows, best first."""
    group, padding_key = shard.group, shard.table.config.padding_key
    filler = _NO_KEY if padding_key is None else padding_key
    if not (len(queries) and k):
        _require_finite(queries)
        return queries.new_empty(len(queries), k), group.backend.new_longs(len(queries), k)
    most = min(k, max(group.index.arena.capacity, 1))
    step, batches = batch_queries(shard.width, most), []
    exclusions = excluded and Exclusions(excluded[0], pad(excluded[1].cumsum(0), (1, 0)))
    for first in range(0, len(queries), step):
        some = queries[first : first + step] if len(queries) > step else queries
        own = exclusions and exclusions._replace(starts=exclusions.starts[first:])
        for cautious in (False, True):
            search = Search(group.backend, group.format, some, most, own, filler, cautious)
            for rows in _rows_of(shard):
                search.scan(rows)
            if best := search.result():
                break
            _require_finite(queries)
        assert best is not None
        batches.append(best)
    scores, keys = batches[0] if len(batches) == 1 else map(torch.cat, zip(*batches, strict=True))
    if most < k:
        wider = keys.new_full((len(keys), k), filler)
        wider[:, :most] = keys
        return pad(scores, (0, k - most), value=-torch.inf), wider
    return scores, keys


def top_k(
    engine: Engine, table: str, given: Tensor, k: int, exclude: Exclude
) -> tuple[Tensor, Tensor]:
    shard, router, communicator = engine.shard_for_call(table), engine.router, engine.communicator
    operation, device = f"top_k({table!r}, k={k})", engine.device
    with router.together(operation) as call:
        _check_outside_graph(engine, operation)
        queries, k = _checked_queries(given, shard.width, device), checks.whole_number("k", k, 0)
        if max(len(queries), 1) * k > MAX_KEYS:
            raise ValueError(
                f"k={k:,} for {len(queries):,} queries is over {MAX_KEYS:,} results; use a "
                "smaller k, or split the queries"
            )
        excluded = None if exclude is None else _checked_exclusions(exclude, len(queries), device)
        if communicator is None:  # There the search finds a bad query, which saves a wait.
            return _search_shard(shard, queries, k, excluded)
        _require_finite(queries)
        call.values = len(queries), len(excluded[0]) if excluded else 0
    counts, exclusions = zip(*call.answers, strict=True)
    with router.moving(operation):
        all_queries, all_excluded = _from_all_ranks(communicator, queries, counts), None
        if any(exclusions):
            none = engine.backend.longs(len(queries)).zero_()
            keys, lengths = excluded or (none[:0], none)
            keys = _from_all_ranks(communicator, keys, exclusions)
            all_excluded = keys, _from_all_ranks(communicator, lengths, counts)
    with router.together(operation):
        best = _search_shard(shard, all_queries, k, all_excluded)
    if not best[0].numel():
        return best[0][: len(queries)], best[1][: len(queries)]
    ranks, count = communicator.world_size, len(queries)
    with router.moving(operation):
        received = [communicator.all_to_all(part, counts, [count] * ranks) for part in best]
    scores, keys = best_first(
        *(torch.cat(part.view(ranks, count, k).unbind(), 1) for part in received)
    )
    return scores[:, :k].contiguous(), keys[:, :k].contiguous()
