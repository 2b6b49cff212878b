"""A month of daily training on ids that arrive and die."""

import pytest
import torch
from helpers import assert_same_bits, table_state
from jobs import on_ranks

import heterps
from heterps import TableConfig

DAYS, STEPS, IDS, SAMPLES = 30, 20, 10_000, 1024
TABLES = [
    TableConfig("user", 16, max_rows=8000, ttl_steps=3 * STEPS, admit_after=2),
    TableConfig("item", 8, max_rows=9000, ttl_steps=2 * STEPS, eviction="lfu"),
]


def live_a_month(folder, device, rank=0):
    live, follower = (heterps.EmbeddingBagCollection(TABLES, device=device) for _ in range(2))
    optimizer, generator = heterps.Optimizer(live), torch.Generator().manual_seed(rank)
    used = []
    for day in range(DAYS):
        for _ in range(STEPS):  # A fifth of the day's ids are new, and as many have died.
            ids = day * IDS // 5 + torch.randint(IDS, (2, SAMPLES), generator=generator)
            live({"user": ids[0] << 40, "item": -ids[1]}).values().square().sum().backward()
            optimizer.step()
        stats = live.comm.stats()["tables"]
        recorded = [
            keys.nbytes
            for shard in live.comm._engine.shards.values()
            for side in shard.table.history.removed.values()
            for keys in side
        ]
        used.append(sum(recorded) + sum(table["bytes"] for table in stats.values()))
        (heterps.save_delta if day else heterps.save)(f"{folder}/{day}", live, optimizer)
        assert all(live.comm.size(config.name) <= config.max_rows for config in TABLES)
    assert max(used[5:]) <= 1.05 * used[4], used
    assert all(table["evicted"] > 4 * table["rows"] for table in stats.values())
    for day in range(DAYS):
        heterps.load(f"{folder}/{day}", follower)
    for config in TABLES:
        assert_same_bits(table_state(follower, config.name), table_state(live, config.name))


def test_memory_is_level_and_base_plus_deltas_is_the_live_table(device, tmp_path):
    live_a_month(tmp_path, device)


@pytest.mark.slow
@on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_on_two_ranks_memory_is_level_and_base_plus_deltas_is_the_live_table(job, tmp_path):
    live_a_month(tmp_path, job.device, job.rank)
