"""Table groups that compete for one budget."""

import contextlib
import os

import pytest
import torch
from helpers import assert_same_bits, table_state
from tier_helpers import (
    DIM,
    KEYS,
    ROWS,
    below,
    no_space,
    storage_over,
    table,
    tiers,
    twins,
    vectors,
)

import heterps
from heterps import CapacityError, Storage, TableConfig, rules

DIMS = {"a": DIM, "b": DIM + 4, "c": DIM + 8}
ROOMY = {"device_bytes": 2**21, "host_bytes": 2**26}


def three_groups(device, storage, rows=ROWS):
    configs = [TableConfig(name, dim, rule=rules.SGD()) for name, dim in DIMS.items()]
    module = heterps.EmbeddingBagCollection(configs, device=device, storage=storage)
    for name, dim in DIMS.items():
        module.comm.build_ps(name, KEYS[:rows], vectors(KEYS[:rows], dim))
    return module


def train(module, **keys):
    module(keys).values().square().sum().backward()
    heterps.Optimizer(module).step()


@pytest.mark.parametrize("claim", ["a lookup", "a pass"])
def test_a_batch_that_fits_takes_the_frames_that_another_store_has_claimed(device, claim):
    module, twin = three_groups(device, Storage(**ROOMY)), three_groups(device, None)
    if claim == "a pass":
        module.comm.begin_pass({"c": KEYS[:2600]})
    else:
        module.comm.pull_sparse("c", KEYS[:2600])
    assert module.comm.stats()["tables"]["c"]["tiers"]["device"]["rows"] >= 2600
    for each in (module, twin):
        train(each, a=KEYS[:1200], b=KEYS[:1200], c=KEYS[:1200] % 10)
    assert_same_bits(module.state_dict(), twin.state_dict())


def test_a_pass_that_is_crowded_takes_slots_from_idle_groups(device):
    comm = three_groups(device, Storage(**ROOMY)).comm
    comm.begin_pass({"a": KEYS[:1500]})
    before = comm.stats()["tables"]["a"]["tiers"]["device"]["rows"]
    comm.pull_sparse("a", KEYS[-500:])
    assert before < 2000 <= comm.stats()["tables"]["a"]["tiers"]["device"]["rows"]
    missed = below(comm, "hits")
    comm.find("a", KEYS[:1500])
    assert below(comm, "hits") == missed


@pytest.mark.parametrize("keys", [1200, 2400], ids=["they fit", "they do not"])
def test_modules_that_share_a_storage_step_together_or_not_at_all(device, keys):
    def model(storage):
        place = {"device": device, "storage": storage}
        return torch.nn.ModuleList(heterps.Embedding(DIM, name=name, **place) for name in "ab")

    models = model(Storage(**ROOMY)), model(None)
    for modules in models:
        sum(module(KEYS[:keys]).sum() for module in modules).backward()
    if keys == 2400:
        with pytest.raises(CapacityError, match="a step needs 4,800 rows"):
            heterps.Optimizer(models[0]).step()
    else:
        for modules in models:
            heterps.Optimizer(modules).step()
    assert_same_bits(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize("dim", [DIM, 16])
def test_a_load_into_full_budgets_is_whole_or_changes_nothing(device, tmp_path, monkeypatch, dim):
    monkeypatch.setitem(DIMS, "b", dim)
    full = three_groups(device, Storage(2**20, 2**20), rows=0)
    with pytest.raises(CapacityError):  # noqa: PT012
        for keys in KEYS.split(20):
            for name in DIMS:
                full.comm.pull_sparse(name, keys)
    heterps.save(tmp_path, full)
    other = three_groups(device, Storage(2**20, 2**20), rows=10)
    expected = other.state_dict()
    with contextlib.suppress(CapacityError):  # A new index is roomier than a full table's.
        heterps.load(tmp_path, other)
        expected = full.state_dict()
    assert_same_bits(other.state_dict(), expected)
    heterps.load(tmp_path, larger := three_groups(device, Storage(2**20, 2**20 + 2**16), rows=10))
    assert_same_bits(larger.state_dict(), full.state_dict())


def test_unknown_keys_of_a_frozen_table_need_no_frames(device):
    configs = [TableConfig(name, DIM) for name in "ab"]
    module = heterps.EmbeddingBagCollection(configs, device=device, storage=Storage(2**19, 2**22))
    module.comm.freeze("b")
    train(module, a=KEYS % 10, b=KEYS)
    assert (module.comm.size("a"), module.comm.size("b")) == (10, 0)


def test_a_read_that_is_larger_than_the_device_is_counted_by_tier(device, tmp_path):
    comm = table(device, storage_over("host+disk", tmp_path))
    comm.find("t", KEYS)
    assert tiers(comm, "hits") == tiers(comm, "rows")


@pytest.mark.parametrize("call", ["end_day", "shrink"])
def test_on_a_full_disk_no_ctr_row_ages(device, tmp_path, monkeypatch, call):
    rule = rules.Ctr(delete_threshold=0)
    comm, twin = twins(device, storage_over("host+disk", tmp_path), rule=rule)
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", no_space)
        with pytest.raises(CapacityError, match="disk tier is full"):
            getattr(comm, call)()
    for each in (comm, twin):
        getattr(each, call)()
    assert_same_bits(table_state(comm, "t"), table_state(twin, "t"))
