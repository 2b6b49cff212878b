import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, table_state
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import AWKWARD_KEYS, OracleTable, initial_row

import heterps
from heterps import HashTable, TableConfig, rules

pytestmark = pytest.mark.usefixtures("row_order")


def test_every_awkward_key_has_its_own_row(device):
    table = HashTable(TableConfig("t", 4), device=device)
    keys, values = torch.tensor(AWKWARD_KEYS), torch.randn(len(AWKWARD_KEYS), 4)
    assert not table.find(keys)[1].any()
    table.assign(keys, values)
    assert len(table) == len(keys)
    assert_same_bits(table.pull(keys), values)
    assert_same_bits(table.export(), (keys.sort().values, values[keys.argsort()]))
    for left, key in enumerate(keys):
        table.erase(key[None])
        assert table.find(keys)[1].tolist() == [i > left for i in range(len(keys))]


def test_uint64_goes_by_its_bits_and_int32_is_widened(device):
    table = HashTable(TableConfig("t", 4), device=device)
    expected = table.pull(torch.tensor([-1, 7]))
    assert_same_bits(table.pull(torch.tensor([2**64 - 1, 7], dtype=torch.uint64)), expected)
    assert_same_bits(table.pull(torch.tensor([-1, 0, 7], dtype=torch.int32)[::2]), expected)
    assert len(table) == 2


def test_a_new_row_depends_on_the_seed_the_name_and_the_key_alone(device):
    config = TableConfig("t", 17, init=heterps.Uniform(-0.3, 0.2))
    expected = torch.tensor(np.array([initial_row(config, 5, key) for key in AWKWARD_KEYS])).float()
    table, keys = HashTable(config, device=device, seed=5), torch.tensor(AWKWARD_KEYS)
    table.pull(torch.cat((torch.arange(100), keys.flip(0)[:4])))
    assert_same_bits(table.pull(keys), expected)
    for name, seed in (("u", 5), ("t", 6)):
        other = HashTable(TableConfig(name, 17, init=config.init), device=device, seed=seed)
        assert (other.pull(keys).cpu() != expected).all()


def test_normal_and_constant_initializers(device):
    keys, config = torch.arange(20_000), TableConfig("t", 8, init=heterps.Normal(1, 2))
    values = HashTable(config, device=device).pull(keys).cpu()
    torch.testing.assert_close(values, HashTable(config, device="cpu").pull(keys))
    assert float(values.mean()) == pytest.approx(1, abs=0.02)
    assert float(((values - 1).abs() < 2).float().mean()) == pytest.approx(0.6827, abs=0.005)
    assert (values.T.corrcoef() - torch.eye(8)).abs().max() < 0.03
    constant = HashTable(TableConfig("t", 8, init=heterps.Constant(0.25)), device=device)
    assert (constant.pull(keys) == 0.25).all()


def test_the_padding_key_has_no_row(device):
    table = HashTable(TableConfig("t", 4, padding_key=2**64 - 1), device=device)
    keys = torch.tensor([-1, 3])
    table.assign(keys, torch.ones(2, 4))
    table.push(keys, torch.ones(2, 4))
    assert not table.pull(keys)[0].any()
    assert table.find(keys)[1].tolist() == [False, True]
    assert len(table) == 1


def test_growth_keeps_every_row(device):
    table = HashTable(TableConfig("t", 4), device=device)
    keys = torch.arange(60_000) * 1024
    values = torch.randn(len(keys), 4)
    for chunk in torch.arange(len(keys)).split(3000):
        table.assign(keys[chunk], values[chunk])
    assert_same_bits(table.export(), (keys, values))
    assert min(table.stats()["growths"], table.stats()["rehashes"]) > 3


def test_keys_that_come_and_go_in_a_sparse_index_do_not_fill_it(device):
    comm = heterps.HeterComm([TableConfig("t", 4)], device=device)
    comm.reserve("t", 1000)
    before = comm.stats()["tables"]["t"]
    for keys in torch.arange(before["index_slots"]).split(50):
        comm.pull_sparse("t", keys)
        comm.erase("t", keys)
    assert comm.stats()["tables"]["t"]["rehashes"] == before["rehashes"]


def test_churn_keeps_memory_level_and_misses_short(device):
    table = HashTable(TableConfig("t", 4), device=device)
    kept = table.pull(torch.arange(-50, 0))
    for turn in range(1000):
        keys = torch.arange(100, device=device) + 100 * turn
        table.pull(keys)
        table.erase(keys.repeat(2))
        if turn == 10:
            early = table.stats()
    assert not table.find(torch.arange(100_000))[1].any()
    assert_same_bits(table.export()[1], kept)
    assert table.stats()["bytes"] == early["bytes"]
    assert table.stats()["rehashes"] > early["rehashes"]


KEYS = st.lists(st.sampled_from(AWKWARD_KEYS) | st.integers(0, 40), max_size=50)
CALLS = st.lists(st.tuples(st.sampled_from(["pull", "find", "push", "assign", "erase"]), KEYS))


@given(calls=CALLS)
@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_any_sequence_of_calls_matches_a_dictionary(device, calls):
    config = TableConfig("t", 4, rule=rules.Adagrad(initial_accumulator=0.1))
    table, oracle = HashTable(config, device=device), OracleTable(config)
    for call, listed in calls:
        keys, values = torch.tensor(listed, dtype=torch.int64), torch.randn(len(listed), 4)
        if call == "pull":
            expected = np.reshape([oracle.row(key) for key in listed], (-1, 4))
            np.testing.assert_allclose(table.pull(keys).cpu(), expected, atol=1e-5)
        elif call == "find":
            values, found = table.find(keys)
            assert found.tolist() == [key in oracle.rows for key in listed]
            assert not values[~found].any()
        elif call == "erase":
            table.erase(keys)
            oracle.erase(listed)
        else:
            getattr(table, call)(keys, values)
            getattr(oracle, call)(listed, values)
    oracle.assert_matches(*table.export())


@pytest.mark.parametrize(
    ("call", "arguments", "error", "words"),
    [
        ("pull", [torch.tensor([1.0])], TypeError, "keys has dtype torch.float32"),
        ("pull", [[1, 2]], TypeError, "keys is a list"),
        ("pull", [torch.tensor([[5]])], ValueError, "one dimension"),
        ("pull", [torch.tensor([5]).expand(2**31)], ValueError, "at most"),
        ("push", [torch.tensor([5]), torch.ones(2, 4)], ValueError, r"grads has shape \[2, 4\]"),
        ("push", [torch.tensor([5]), torch.ones(1, 4).long()], TypeError, "grads has dtype"),
        ("assign", [torch.tensor([5]), torch.full((1, 4), torch.nan)], ValueError, "holds nan"),
        ("assign", [torch.tensor([5]), torch.full((1, 4), -7e4)], ValueError, "finite in.*16"),
    ],
)
def test_bad_arguments_leave_the_table_as_it_was(device, call, arguments, error, words):
    table = HashTable(TableConfig("t", 4, dtype=torch.float16), device=device)
    table.pull(torch.arange(3))
    before = table.export()
    with pytest.raises(error, match=words):
        getattr(table, call)(*arguments)
    assert_same_bits(table.export(), before)


@pytest.mark.parametrize("dim", [3, 16])
@pytest.mark.parametrize("reserved", [0, 200_000])
def test_assign_keeps_each_keys_last_value_among_new_present_and_erased_keys(device, dim, reserved):
    comm = heterps.HeterComm([TableConfig("t", dim, padding_key=7)], device=device)
    comm.reserve("t", reserved)
    count, expected = 3000 if device == "cpu" else 40_000, {}
    for offset in range(4):  # Only the first values are aligned.
        keys = (torch.rand(count) ** 3 * count).long()
        values = torch.randn(count * dim + offset, device=device)[offset:].view(count, dim)
        comm.build_ps("t", keys, values)
        expected |= dict(zip(keys.tolist(), values.tolist(), strict=True))
        del expected[7]
        assert comm.size("t") == len(expected)
        assert comm.find("t", torch.tensor([*expected]))[0].tolist() == [*expected.values()]
        comm.erase("t", torch.tensor(gone := [*expected][::2]))
        for key in gone:
            del expected[key]


@pytest.mark.parametrize("reserved", [0, 5000])
@pytest.mark.parametrize("place", [0, 1501, 2996])
def test_one_bad_value_stops_a_whole_assign_and_the_next_one_works(device, reserved, place):
    comm = heterps.HeterComm([TableConfig("t", 3, admit_after=2)], device=device)
    comm.reserve("t", reserved)
    keys, values = torch.arange(999) % 900, torch.randn(999, 3, device=device)
    comm.build_ps("t", keys[:50], values[50:100])
    comm.push_sparse("t", keys[50:60], values[:10])
    before, stats, bad = table_state(comm, "t"), comm.stats()["tables"], values.clone()
    bad.view(-1)[place] = torch.inf  # The first is in a value that a later one replaces.
    with pytest.raises(ValueError, match="holds inf"):
        comm.build_ps("t", keys, bad)
    assert_same_bits(table_state(comm, "t"), before)
    assert comm.stats()["tables"] == stats
    comm.build_ps("t", keys, values)
    assert_same_bits(comm.find("t", keys[99:])[0], values[99:])
    assert comm.stats()["tables"]["t"]["waiting"] == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_is_whole_and_apart(device, duplicate):
    table = HashTable(TableConfig("t", 4, rule=rules.Adam()), device=device, seed=3)
    table.push(torch.arange(5), torch.randn(5, 4))
    twin, grads = duplicate(table), torch.randn(9, 4)
    twin.push(torch.arange(9), grads)
    assert len(table) == 5
    table.push(torch.arange(9), grads)
    assert_same_bits(twin.export(), table.export())
