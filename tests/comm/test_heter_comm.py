import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_bits

import heterps
from heterps import HashTable, HeterComm, TableConfig, rules

pytestmark = pytest.mark.usefixtures("row_order")

CONFIGS = [
    TableConfig("a", 4, rule=rules.SGD(lr=1), dtype=torch.float16),
    TableConfig("wide", 16),
    TableConfig("b", 4, rule=rules.SGD(lr=0.5), dtype=torch.float16, padding_key=0),
]
KEYS = torch.arange(6)


@pytest.fixture
def comm(device):
    return HeterComm(CONFIGS, device=device, seed=9)


def test_tables_that_share_a_store_act_as_if_alone(comm, device):
    assert len(comm._engine.groups) == 2
    for config in CONFIGS:
        alone = HashTable(config, device=device, seed=9)
        for _ in range(2):
            grads = torch.randn(6, config.dim)
            comm.push_sparse(config.name, KEYS, grads)
            alone.push(KEYS, grads)
        assert_same_bits(comm.find(config.name, KEYS), alone.find(KEYS))
    assert {name: stats["rows"] for name, stats in comm.stats()["tables"].items()} == {
        "a": 6,
        "wide": 6,
        "b": 5,
    }


def test_erase_and_clear_touch_one_table(comm):
    kept = comm.pull_sparse("b", KEYS)
    comm.pull_sparse("a", KEYS)
    comm.erase("a", torch.tensor([1, 1, 99]))
    assert (comm.size("a"), comm.size("b")) == (5, 5)
    comm.clear("a")
    assert comm.size("a") == 0
    comm.pull_sparse("a", KEYS + 100)
    assert_same_bits(comm.find("b", KEYS)[0], kept)


def test_reserved_rows_need_no_growth(comm):
    comm.reserve("a", 3000)
    comm.reserve("b", 2000)
    before = comm.stats()["tables"]["a"]
    comm.build_ps("a", torch.arange(3000), torch.ones(3000, 4))
    comm.build_ps("b", torch.arange(2001), torch.ones(2001, 4))
    after = comm.stats()["tables"]["a"]
    assert (after["growths"], after["rehashes"]) == (before["growths"], before["rehashes"])


def test_set_lr(comm):
    comm.build_ps("a", KEYS, torch.zeros(6, 4))
    comm.set_lr("a", 0.25)
    with pytest.raises(ValueError, match="lr=-1"):
        comm.set_lr("a", -1)
    comm.push_sparse("a", KEYS, torch.ones(6, 4))
    assert (comm.pull_sparse("a", KEYS) == -0.25).all()


@pytest.mark.parametrize(
    "switch", [lambda c, on: c.freeze("a", on), lambda c, on: c.set_mode(infer=on)]
)
def test_a_frozen_table_changes_only_by_loading(comm, switch):
    switch(comm, True)
    comm.build_ps("a", KEYS[:3], torch.ones(3, 4))
    comm.push_sparse("a", KEYS, torch.ones(6, 4))
    assert comm.pull_sparse("a", KEYS)[:, 0].tolist() == [1, 1, 1, 0, 0, 0]
    assert (comm.size("a"), comm.stats()["tables"]["a"]["steps"]) == (3, 0)
    switch(comm, False)
    comm.push_sparse("a", KEYS, torch.ones(6, 4))
    assert comm.size("a") == 6
    assert not comm.pull_sparse("a", KEYS[:3]).any()


def test_leaving_infer_mode_keeps_a_frozen_table_frozen(comm):
    comm.freeze("a")
    comm.set_mode(infer=True)
    comm.set_mode(infer=False)
    assert [bool(comm.pull_sparse(name, KEYS).any()) for name in "ab"] == [False, True]


def test_an_unknown_table_and_a_closed_one_are_refused(comm):
    with pytest.raises(ValueError, match=r"table='c' is unknown; use one of \['a', 'wide', 'b'\]"):
        comm.size("c")
    comm.close()
    comm.close()
    for call in (lambda: comm.pull_sparse("a", KEYS), lambda: comm.size("b"), comm.stats):
        with pytest.raises(heterps.StateError, match="closed"):
            call()


def test_bad_tables_are_refused():
    with pytest.raises(ValueError, match="'a' appears twice"):
        HeterComm([CONFIGS[0], CONFIGS[0]])
    with pytest.raises(TypeError, match="list of TableConfig"):
        HeterComm(CONFIGS[0])
    with pytest.raises(TypeError, match="storage="):
        HeterComm(CONFIGS, storage="disk")


def test_a_world_of_one_is_accepted(process_group):
    assert HeterComm(CONFIGS, device="cpu", group=dist.group.WORLD).size("a") == 0
