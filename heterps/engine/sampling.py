"""Drawing keys from all of a table's rows, with no wait for the device."""

import torch
from torch import Tensor

from heterps.backend.sample_ops import SPARSE_RATIO, Sampler
from heterps.backend.structs import MAX_ROWS
from heterps.comm.job.communicator import Communicator
from heterps.engine.engine import Engine
from heterps.engine.shard import TableShard
from heterps.errors import StateError
from heterps.table import checks
from heterps.table.config import signed
from heterps.table.context import HOW_TO_GET_ROWS
from heterps.table.index import ROWS

_MOST_DRAWS = 2**26


def _checked_seed(seed: object, device: torch.device) -> int | Tensor:
    if not isinstance(seed, Tensor):
        return signed(checks.whole_number("seed", seed, -(2**63), 2**64 - 1))
    if checks.integer_tensor("seed", seed).numel() != 1:
        raise ValueError(f"seed has shape {list(seed.shape)}; pass one whole number")
    return checks.as_int64(seed, device).view(1)


def _sampler(shard: TableShard, count: int, streams: int) -> Sampler:
    group, index = shard.group, shard.group.index
    sampler = Sampler(group.backend, group.address, shard.number, count, streams)
    # The count of rows may be stale, but the draws are the same with or without the copy.
    slots = index.arena.slots
    if len(group.tables) > 1 or 2 * SPARSE_RATIO * index.occupancy.rows < slots:
        sampler.copy_keys_if_sparse(slots)
    return sampler


def _draw_alone(
    shard: TableShard, count: int, seed: int | Tensor, power: float
) -> tuple[Tensor, Tensor]:
    sampler = _sampler(shard, count, 1)
    sampler.seed(seed)
    if power:
        capacity = shard.group.index.arena.capacity
        bound = MAX_ROWS if shard.group.backend.runtime.capturing() else capacity  # It may grow.
        sampler.draw_by_weight(power, sampler.most_uses(capacity), capacity, bound)
    else:
        sampler.draw_evenly()
    return sampler.keys, sampler.log_probabilities


def _draw_together(
    shard: TableShard,
    communicator: Communicator,
    sampler: Sampler,
    seed: int | Tensor,
    power: float,
    most_rows: int,
) -> tuple[Tensor, Tensor]:
    """Every rank makes all ranks' draws, and sends each the keys that it owns of theirs."""
    index, rank, ranks = shard.group.index, communicator.rank, communicator.world_size
    rows = index.table_counts[shard.number, ROWS : ROWS + 1]
    seeds = rows.new_full((1,), seed) if isinstance(seed, int) else seed
    capacity = index.arena.capacity
    uses = sampler.most_uses(capacity) if power else rows
    rows, seeds, uses = communicator.all_gather(torch.cat((rows, seeds, uses))).T.contiguous()
    sampler.seed(seeds)
    offsets, own_weights = sampler.among_ranks(rows.sum(), communicator.all_reduce)
    if power:
        sampler.draw_by_weight(power, uses.max(), capacity, most_rows)
    else:
        sampler.draw_evenly()
    offsets -= communicator.all_gather(own_weights)[:rank].sum(0)
    sampler.pick_keys()
    # For each draw, all ranks but one have zeros.
    both = torch.stack((sampler.keys, sampler.log_probabilities.view(torch.int32)), 1)
    keys, bits = communicator.all_to_all(both).view(ranks, -1, 2).sum(0).T.contiguous()
    return keys, bits.int().view(torch.float32)


def sample(
    engine: Engine, table: str, count: int, seed: int | Tensor, power: float
) -> tuple[Tensor, Tensor]:
    shard, router, communicator = engine.shard_for_call(table), engine.router, engine.communicator
    group, runtime, operation = shard.group, engine.backend.runtime, f"sample({table!r})"
    with router.together(operation) as call:
        engine.context.check()
        count = checks.whole_number("count", count, 0, _MOST_DRAWS // router.world_size)
        seed, power = _checked_seed(seed, engine.device), checks.real_number("power", power, 0)
        if power and not group.layout.bounded:
            raise ValueError(
                f"power={power} needs counts of uses, and table {table!r} keeps none; give it "
                "max_rows or ttl_steps, which may be far above what it will reach"
            )
        if communicator is not None:
            if runtime.capturing():
                raise StateError(
                    "sample() cannot be captured in a CUDA graph on several ranks; call it before "
                    "each replay, and copy its keys into the graph's input"
                )
            call.details = f" power={power}"
        call.values = count, group.index.arena.capacity
    counts, capacities = zip(*call.answers, strict=True)
    if not any(counts):
        return engine.backend.longs(0), engine.backend.floats(0)
    if not any(capacities):
        raise StateError(f"table {table!r} has no rows to sample; {HOW_TO_GET_ROWS}")
    if communicator is None:
        drawn = _draw_alone(shard, count, seed, power)
    else:
        with router.moving(operation):
            sampler = _sampler(shard, max(counts), len(counts))
            keys, logs = _draw_together(shard, communicator, sampler, seed, power, sum(capacities))
        drawn = keys[:count], logs[:count]
    if runtime.is_host:
        engine.context.fault.check()
    return drawn
