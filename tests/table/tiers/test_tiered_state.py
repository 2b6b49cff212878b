"""Whatever reads or changes a whole table sees every tier."""

import pytest
import torch
from helpers import assert_same_bits, in_own_process
from tier_helpers import (
    DIM,
    KEYS,
    ROWS,
    Run,
    assert_same_rows,
    assert_within_budgets,
    each_lower,
    storage_over,
    table,
    tiers,
    twins,
    update,
    vectors,
)

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint.reader import open_checkpoint

ADAM = {"rule": rules.Adam(), "dims": (3, 48), "admit_after": 2}


def assert_rows_in(holder, lower):
    assert all(tiers(holder, "rows")[tier] for tier in ("device", *lower.split("+")))


def stored_keys(path, content):
    with open_checkpoint(path) as checkpoint:
        parts = checkpoint.stream(checkpoint.manifest.tables[0].parts(content))
        return sorted(key for _, columns in parts for key in columns["keys"].tolist())


def resume(device, folder):
    run = Run(device, storage_over("host+disk", folder, 2**20), rows=0, **ADAM)
    heterps.load(f"{folder}/half", run.emb, run.optimizer)
    heterps.save(f"{folder}/whole", run.train(range(10, 20)).emb)
    return tiers(run, "fetched")["disk"]


def test_a_new_process_resumes_to_the_same_bits(device, tmp_path):
    run = Run(device, storage_over("host+disk", tmp_path, 2**20), **ADAM).train(range(10))
    heterps.save(tmp_path / "half", run.emb, run.optimizer)
    assert_rows_in(run, "host+disk")
    run.comm.close()
    assert in_own_process(resume, device, str(tmp_path)) > 0
    resumed = Run(device, rows=0, **ADAM)
    heterps.load(tmp_path / "whole", resumed.emb)
    assert_same_bits(resumed.state(), Run(device, **ADAM).train(range(20)).state())


@each_lower
@pytest.mark.parametrize("way", ["checkpoint", "state_dict"])
def test_rows_move_between_tiered_and_untiered_models(device, tmp_path, lower, way):
    def copy(source, target):
        if way == "state_dict":
            return target.emb.load_state_dict(source.state())
        heterps.save(tmp_path / "saved", source.emb, source.optimizer)
        return heterps.load(tmp_path / "saved", target.emb, target.optimizer)

    first, last = Run(device, **ADAM).train(range(4)), Run(device, rows=0, **ADAM)
    tiered = Run(device, storage_over(lower, tmp_path, 2**20), **ADAM).train(range(50, 53))
    copy(first, tiered)
    copy(tiered.train(range(4, 8)), last)
    assert_rows_in(tiered, lower)
    assert_within_budgets(tiered)
    assert_same_bits(last.train(range(8, 12)).state(), first.train(range(4, 12)).state())


@each_lower
def test_a_delta_has_the_rows_that_changed_wherever_they_are_now(device, tmp_path, lower):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path))
    heterps.save(tmp_path / "base", comm)
    changed, gone = torch.cat([KEYS[::3], KEYS[:50] + ROWS]), KEYS[1::30]
    update(pair, changed)
    for some in KEYS.split(200):  # Reads send the changed rows down, and change none.
        comm.pull_sparse("t", some)
    for each in pair:
        each.erase("t", gone)
    for name, rows, removed in (("delta", changed, gone), ("empty", KEYS[:0], KEYS[:0])):
        heterps.save_delta(tmp_path / name, comm)
        assert stored_keys(tmp_path / name, "rows") == rows.tolist()
        assert stored_keys(tmp_path / name, "removed") == removed.tolist()
    follower = table(device, storage_over(lower, tmp_path / "other"), KEYS[:0])
    for name in ("base", "delta", "empty"):
        heterps.load(tmp_path / name, follower)
    for each in (comm, follower):
        assert_rows_in(each, lower)
        assert_same_rows(each, twin)


@each_lower
def test_export_and_find_read_more_than_the_device_holds(device, tmp_path, lower):
    storage = storage_over(lower, tmp_path)
    hashed = heterps.HashTable(TableConfig("t", DIM), device=device, storage=storage)
    hashed.assign(KEYS, vectors(KEYS))
    assert_rows_in(hashed, lower)
    assert_same_bits(hashed.export(), (KEYS, vectors(KEYS)))
    asked = torch.randint(ROWS + 500, (2 * ROWS,))
    known = asked < ROWS
    assert_same_bits(hashed.find(asked), (vectors(asked) * known[:, None], known))
    assert len(hashed) == ROWS
    assert_within_budgets(hashed)


@each_lower
@pytest.mark.parametrize(
    "dims", [(48, DIM), (DIM, DIM)], ids=["two table groups", "one table group"]
)
def test_clear_empties_one_table_in_every_tier(device, tmp_path, lower, dims):
    run, twin = Run(device, storage_over(lower, tmp_path, 2**20), dims), Run(device, None, dims)
    assert_rows_in(run, lower)
    for each in (run, twin):
        each.comm.clear("item")
    assert sum(tiers(run, "rows").values()) == run.comm.size("user") == ROWS
    run.train(range(5)).assert_like(twin.train(range(5)))


@each_lower
def test_days_and_serving_exports_reach_every_tier(device, tmp_path, lower):
    rule = rules.Ctr(embedx_threshold=1, base_threshold=0.9, delete_threshold=0.5)
    comm, twin = pair = twins(device, storage_over(lower, tmp_path), rule=rule)
    served = []
    for each in pair:
        for keys in KEYS.split(200):
            grads = vectors(keys, DIM + 1).to(device)
            each.push_sparse("t", keys, grads, click=(keys % 4 > 0).float())
        served.append([each.export_serving("t"), each.export_serving("t", delta=True)])
        each.end_day()
        each.shrink()
    assert_same_bits(*served)
    assert [len(keys) for keys, _ in served[0]] == [ROWS * 3 / 4, 0]
    assert comm.size("t") == ROWS * 3 / 4
    assert_rows_in(comm, lower)
    assert_same_rows(comm, twin)
