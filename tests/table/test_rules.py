import dataclasses
import warnings

import pytest
import torch
from helpers import assert_same_bits
from oracle import RULES, OracleTable, rule_name

import heterps
from heterps import HashTable, TableConfig, rules

pytestmark = pytest.mark.usefixtures("row_order")
HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
@pytest.mark.parametrize("dim", [1, 3, 17, 24, 128, 1000, 4096])
def test_each_rule_follows_its_formula(device, rule, dim):
    config = TableConfig("t", dim, rule=rule)
    table, oracle = HashTable(config, device=device), OracleTable(config)
    for _ in range(5):
        keys = (torch.rand(90) ** 5 * 30).long()
        grads = torch.randn(90, dim) + 0.5
        table.push(keys, grads)
        oracle.push(keys.tolist(), grads)
    oracle.assert_matches(*table.export(), tolerance=1e-4)


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        (rules.Adam(lr=0.01), lambda p: torch.optim.Adam(p, lr=0.01)),
        (
            rules.Adam(lr=0.01, weight_decay=0.1),
            lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
        ),
        (rules.Adam(betas=(0, 0.5)), lambda p: torch.optim.Adam(p, betas=(0.0, 0.5))),
        (rules.Adagrad(), lambda p: torch.optim.Adagrad(p, lr=0.05, eps=1e-8)),
    ],
)
def test_rules_agree_with_torch(device, rule, reference):
    table, keys = HashTable(TableConfig("t", 24, rule=rule), device=device), torch.arange(4)
    weight = table.pull(keys).cpu().requires_grad_()
    optimizer = reference([weight])
    for _ in range(30):
        weight.grad = torch.randn(4, 24)
        optimizer.step()
        table.push(keys, weight.grad)
    torch.testing.assert_close(table.pull(keys).cpu(), weight.detach(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_each_rule_follows_its_formula_while_the_rate_changes(device, rule):
    config, keys = TableConfig("t", 8, rule=rule), torch.arange(9)
    comm, oracle = heterps.HeterComm([config], device=device), OracleTable(config)
    for lr in (0.5, 0.05, 1e-4, 0.2):
        comm.set_lr("t", lr)
        oracle.rule, grads = dataclasses.replace(rule, lr=lr), torch.randn(9, 8)
        comm.push_sparse("t", keys, grads)
        oracle.push(keys.tolist(), grads)
        oracle.assert_matches(keys, comm.find("t", keys)[0])


def test_ftrl_starts_from_the_assigned_value(device):
    table = HashTable(TableConfig("t", 3, rule=rules.Ftrl(l1=0.5, l2=2)), device=device)
    keys, values = torch.tensor([1]), torch.tensor([[0.5, -2.0, 0.0]])
    table.push(keys, torch.ones(1, 3))
    table.assign(keys, values)
    table.push(keys, torch.tensor([[1e-6, 0.0, 1e-6]]))
    torch.testing.assert_close(table.pull(keys).cpu(), values)


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_rate_of_zero_moves_no_row(device, rule, dtype):
    config = TableConfig("t", 3, rule=dataclasses.replace(rule, lr=0), dtype=dtype)
    table, keys = HashTable(config, device=device), torch.arange(50)
    before = table.pull(keys)
    table.push(keys, torch.randn(50, 3))
    assert_same_bits(table.pull(keys), before)
    assert table.stats()["dropped_updates"] == 0


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_update_that_is_not_finite_is_dropped_counted_and_warned_of_once(device, rule, poison):
    table, clean = (HashTable(TableConfig("t", 17, rule=rule), device=device) for _ in range(2))
    keys, grads = torch.arange(3), torch.randn(3, 17)
    bad = grads.clone()
    bad[1, 16] = poison
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            table.push(keys, bad)
            clean.push(keys[::2], grads[::2])
        assert table.stats()["dropped_updates"] == 2
    assert ["not finite" in str(warning.message) for warning in caught] == [True]
    for each in (table, clean):
        each.push(keys, grads)
    assert_same_bits(table.export(), clean.export())


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize(
    ("rule", "dtype", "grad"),
    [(rules.SGD(lr=1), torch.float16, 7e4), (rules.RowWiseAdagrad(), torch.float32, 1e30)],
)
def test_a_result_that_overflows_its_column_is_dropped(device, rule, dtype, grad):
    table = HashTable(TableConfig("t", 3, rule=rule, dtype=dtype), device=device)
    before = table.pull(torch.tensor([1]))
    table.push(torch.tensor([1]), torch.full((1, 3), grad))
    assert_same_bits(table.export()[1], before)
    assert table.stats()["dropped_updates"] == 1


@pytest.mark.parametrize("dtype", HALVES)
def test_assigned_values_round_as_in_torch(device, dtype):
    exact = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    exact = exact[exact.abs() < torch.finfo(dtype).max].sort().values
    ties = exact[:-1] / 2 + exact[1:] / 2
    values = torch.stack(
        (exact[1:], ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1])), 1
    )
    table = HashTable(TableConfig("t", 4, dtype=dtype), device=device)
    table.assign(torch.arange(len(values)), values)
    assert_same_bits(table.export()[1], values.to(dtype).float())


@pytest.mark.parametrize(
    ("dtype", "start", "grad"),
    [(torch.float16, 1.0, 1e-5), (torch.bfloat16, 1.0, 1e-5), (torch.float16, 0.0, 1e-9)],
)
def test_updates_below_half_precision_add_up(device, dtype, start, grad):
    config = TableConfig("t", 64, rule=rules.SGD(lr=1), init=heterps.Constant(start), dtype=dtype)
    table, keys = HashTable(config, device=device), torch.arange(16, device=device)
    grads = torch.full((16, 64), grad, device=device)
    for _ in range(10_000):
        table.push(keys, grads)
    assert start - float(table.pull(keys).mean()) == pytest.approx(10_000 * grad, rel=0.03)


@pytest.mark.parametrize("dtype", HALVES)
def test_stochastic_rounding_is_the_same_on_both_backends(gpu, dtype):
    config = TableConfig("t", 24, rule=rules.SGD(), dtype=dtype)
    tables = [HashTable(config, device=device) for device in ("cpu", gpu)]
    for _ in range(3):
        keys, grads = torch.randint(50, (900,)), torch.randn(900, 24)
        for table in tables:
            table.push(keys, grads)
    assert_same_bits(tables[1].export(), tables[0].export())
