"""Admission, expiry and eviction in tables without autograd."""

import copy

import numpy as np
import pytest
import torch
from helpers import LocalTable, assert_same_bits, table_state
from oracle import AWKWARD_KEYS, mix
from row_oracle import PolicyOracle

import heterps
from heterps import HashTable, TableConfig, rules
from heterps.table.index import STEPS
from heterps.table.layout import USAGE
from heterps.table.stats import table_stats

pytestmark = pytest.mark.usefixtures("row_order")

POLICIES = [
    {"admit_after": 3},
    {"ttl_steps": 2},
    {"ttl_steps": 17, "admit_after": 2},
    {"max_rows": 1},
    {"max_rows": 100},
    {"max_rows": 70, "eviction": "lfu"},
    {"max_rows": 64, "eviction": "lfu", "ttl_steps": 5, "admit_after": 2},
]


def push(table, keys):
    table.push(torch.tensor(keys), torch.ones(len(keys), table.config.dim))


def keys_of(table):
    return table.export()[0].tolist()


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_drifting_keys_give_the_oracles_rows_and_counts(device, policy):
    config = TableConfig("t", 4, **policy)
    table, oracle = HashTable(config, device=device), PolicyOracle(config)
    for step in range(40):
        keys = ((torch.rand(60) ** 3 * 300).long() + 5 * step).tolist() + AWKWARD_KEYS[step % 7 :]
        np.testing.assert_allclose(table.pull(torch.tensor(keys)).cpu(), oracle.pull(keys), 0, 2e-5)
        grads = torch.randn(len(keys), 4)
        table.push(torch.tensor(keys), grads)
        oracle.push(keys, grads)
        oracle.assert_state(table_state(table))
    stats = table.stats()
    assert (stats["evicted"], stats["waiting"]) == (oracle.evicted, len(oracle.waiting))
    assert stats["evicted"] or stats["waiting"]


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_large_tables_of_one_store_evict_exactly_the_oracles_victims(device, eviction):
    """Many rows tie in age and count, and each table has several tiles of them."""
    configs = [
        TableConfig(f"t{most}", 1, rule=rules.SGD(), max_rows=most, eviction=eviction, ttl_steps=3)
        for most in (9000, 5, 10**6, 2500)
    ]
    comm, oracles = heterps.HeterComm(configs, device=device), list(map(PolicyOracle, configs))
    for size in (12_000, 500, 500, 500, 700, 3000):
        for oracle in oracles:
            keys = torch.randint(40_000, (min(size, 2 * oracle.config.max_rows),))
            comm.push_sparse(oracle.config.name, keys, torch.ones(len(keys), 1))
            oracle.push(keys.tolist(), torch.ones(len(keys), 1))
    assert len(comm._engine.groups) == 1
    for oracle in oracles:
        oracle.assert_state(table_state(comm, oracle.config.name))
        assert oracle.evicted


@pytest.mark.parametrize("most", [300_000, 1_000_000])
def test_victims_are_exact_when_a_block_has_many_candidates(gpu, most):
    table = HashTable(TableConfig("t", 1, rule=rules.SGD(), max_rows=most), device=gpu)
    oldest, newer, newest = torch.randperm(most + 1).split([most // 32, most - most // 32, 1])
    for keys in (oldest, newer, newest):
        table.push(keys, torch.ones(len(keys), 1))
    ordered = oldest.tolist() + sorted(newer.tolist(), key=mix) + newest.tolist()
    assert keys_of(table) == sorted(ordered[1 + most // 16 :])


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
@pytest.mark.parametrize("gap", [0, 2043, 2044, 2045, 2046, 2047, 10**7])
def test_victims_are_exact_however_old_or_often_used_they_are(device, eviction, gap):
    """The first pass tells only 2,047 ages or counts apart."""
    config = TableConfig("t", 1, rule=rules.SGD(), max_rows=320, eviction=eviction)
    table, keys = HashTable(config, device=device), torch.arange(321)
    for some in keys[:320].split(15):  # The 21 victims end within the second of these.
        push(table, some.tolist())
    index = table._shard.group.index
    usage = index.arena.cells(USAGE)
    if eviction == "lru":
        index.table_counts[0, STEPS] += max(gap - 19, 0)
    else:
        usage[:, 1] = usage[:, 0] + gap
    push(table, [320])
    victims = [*range(15), *sorted(range(15, 30), key=mix)[:6]]
    if eviction == "lfu":
        victims = [320, *victims[:-1]]
    assert keys_of(table) == sorted(set(keys.tolist()) - set(victims))


def test_a_small_table_finds_its_rows_among_a_growing_neighbours(device):
    configs = [TableConfig(name, 1, max_rows=most) for name, most in (("a", 40), ("b", 10**6))]
    comm, oracle = heterps.HeterComm(configs, device=device), PolicyOracle(configs[0])
    for step in range(24):
        comm.pull_sparse("b", torch.arange(700) + 700 * step)
        comm.erase("b", torch.randint(700 * (step + 1), (9,)))
        keys, grads = torch.randint(300, (12,)), torch.ones(12, 1)
        comm.push_sparse("a", keys, grads)
        oracle.push(keys.tolist(), grads)
        oracle.assert_state(table_state(comm, "a"))
    assert oracle.evicted
    assert comm.stats()["tables"]["a"]["growths"] > 1


def test_a_key_reads_zeros_until_the_end_of_the_step_that_admits_it(device):
    table = HashTable(TableConfig("t", 2, admit_after=3), device=device)
    initial = HashTable(TableConfig("t", 2), device=device).pull(torch.tensor([7]))
    for _ in range(5):  # Reading does not count.
        assert not table.pull(torch.tensor([7, 7, 7])).any()
    push(table, [7, 7])
    assert (len(table), table.stats()["waiting"]) == (0, 1)
    push(table, [7])
    assert (len(table), table.stats()["waiting"]) == (1, 0)
    assert_same_bits(table.pull(torch.tensor([7])), initial)


def test_erase_clear_and_assign_end_a_keys_wait(device):
    comm = heterps.HeterComm([TableConfig("t", 2, admit_after=2)], device=device)
    table = LocalTable(comm, "t")
    push(table, [1, 2, 3])
    table.erase(torch.tensor([1]))
    table.assign(torch.tensor([2]), torch.ones(1, 2))
    assert table_state(table)["waiting_keys"].tolist() == [3]
    push(table, [1])
    assert keys_of(table) == [2]
    comm.clear("t")
    push(table, [1, 3])
    assert keys_of(table) == []


def test_expiry_comes_in_batches_and_shrink_does_not_wait_for_one(device):
    table = HashTable(TableConfig("t", 2, ttl_steps=80), device=device)
    push(table, [1])
    push(table, [2])
    for _ in range(80):
        push(table, [0])
    assert keys_of(table) == [0, 1, 2]
    table.shrink()
    assert (keys_of(table), table.stats()["steps"]) == ([0, 2], 82)
    for _ in range(8):
        push(table, [0])
    assert keys_of(table) == [0]


def test_a_frozen_table_neither_counts_nor_loses_rows(device):
    config = TableConfig("t", 2, admit_after=2, max_rows=4, ttl_steps=1)
    comm = heterps.HeterComm([config], device=device)
    comm.build_ps("t", torch.arange(10), torch.ones(10, 2))
    comm.freeze("t")
    before = table_state(comm, "t")
    for _ in range(3):
        push(LocalTable(comm, "t"), [20, 20])
    comm.shrink()
    assert_same_bits(table_state(comm, "t"), before)
    comm.freeze("t", False)
    comm.shrink()
    assert comm.size("t") == 4


def test_freed_rows_are_reused_and_waiting_keys_are_bounded(device):
    table = HashTable(TableConfig("t", 8, admit_after=2, max_rows=2000), device=device)
    sizes = []
    for step in range(400):
        twice, once = torch.arange(100) + 100 * step, -1 - torch.arange(100) - 100 * step
        table.push(torch.cat((twice, twice, once)), torch.ones(300, 8))
        sizes += [table.stats()] if step % 100 == 99 else []
    assert all(1875 <= size["rows"] <= 2000 and 1875 <= size["waiting"] <= 2000 for size in sizes)
    assert len({size["capacity"] for size in sizes}) == 1
    assert sizes[-1]["bytes"] < 1.1 * sizes[0]["bytes"]
    assert sizes[-1]["rehashes"] > sizes[0]["rehashes"]


def test_a_copy_goes_on_alike_with_its_counts(device):
    table = HashTable(TableConfig("t", 2, admit_after=2, max_rows=9, eviction="lfu"), device=device)
    batches = torch.randint(30, (8, 12)).tolist()
    for keys in batches[:4]:
        push(table, keys)
    twin = copy.deepcopy(table)
    for keys in batches[4:]:
        push(table, keys)
        push(twin, keys)
    assert_same_bits(table_state(twin), table_state(table))


def test_order_survives_the_wrap_of_the_stored_step(device):
    table = HashTable(TableConfig("t", 2, max_rows=3, ttl_steps=4), device=device)
    table._shard.group.index.table_counts[0, STEPS] = 2**32 - 3
    for key in range(6):
        push(table, [key])
        assert keys_of(table) == list(range(max(key - 2, 0), key + 1))


def test_more_tables_than_one_eviction_takes(device):
    configs = [TableConfig(f"t{n}", 1, max_rows=2 + n % 2) for n in range(1030)]
    module = heterps.EmbeddingBagCollection(configs, device=device)
    module({config.name: torch.arange(5) for config in configs}).values().sum().backward()
    heterps.Optimizer(module).step()
    rows = [table["rows"] for table in module.comm.stats()["tables"].values()]
    assert (len(module.comm._engine.groups), rows) == (5, [config.max_rows for config in configs])


def test_admission_with_no_room_is_flagged_after_a_whole_step(device, monkeypatch):
    """As in a graph that is replayed without prepare_replay()."""
    table = HashTable(TableConfig("t", 2, rule=rules.SGD(1), admit_after=2), device=device)
    table.assign(torch.arange(4), torch.zeros(4, 2))
    with monkeypatch.context() as patch:
        patch.setattr(table._shard.group, "expect_admissions", lambda rows: None)
        push(table, list(range(500)) * 2)
    with pytest.raises(heterps.CapacityError, match="no room"):
        len(table)
    assert (table.stats()["steps"], keys_of(table)) == (1, [0, 1, 2, 3])
    assert (table.export()[1] == -2).all()
    push(table, list(range(500)) * 2)
    assert len(table) == 500


def test_a_delta_tells_of_counts_that_a_table_without_admission_dropped(device, tmp_path):
    gated, plain = (
        heterps.HeterComm([TableConfig("t", 2, admit_after=count)], device=device)
        for count in (2, 1)
    )
    push(LocalTable(gated, "t"), [1, 1, 2])
    heterps.save(tmp_path / "base", gated)
    heterps.load(tmp_path / "base", plain)
    push(LocalTable(plain, "t"), [2])
    heterps.save_delta(tmp_path / "delta", plain)
    heterps.load(tmp_path / "delta", gated)
    state = table_state(gated, "t")
    assert (state["keys"].tolist(), state["waiting_keys"].tolist()) == ([1, 2], [])


def test_dead_keys_just_short_of_admission_do_not_keep_newcomers_out(device):
    table = HashTable(
        TableConfig("t", 2, admit_after=3, max_rows=64, eviction="lfu"), device=device
    )
    push(table, list(range(100, 164)) * 2)
    for step in range(3):
        push(table, [1, *range(1000 + 8 * step, 1008 + 8 * step)])
    assert keys_of(table) == [1]


def test_a_reserve_covers_waiting_keys_and_outlasts_rebuilds(device):
    comm = heterps.HeterComm([TableConfig("t", 1, admit_after=2, max_rows=10)], device=device)
    comm.reserve("t", 2000)
    before = [table_stats(side)[0] for side in comm._engine.groups[0].sides]
    for start in range(0, 120_000, 200):
        push(LocalTable(comm, "t"), [*range(start, start + 200), *range(start, start + 100)])
    for side, old in zip(comm._engine.groups[0].sides, before, strict=True):
        new = table_stats(side)[0]
        assert new["rehashes"] > old["rehashes"]
        assert (new["index_slots"], new["capacity"]) == (old["index_slots"], 2000)
