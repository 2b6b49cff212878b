"""Each table's group holds and obeys its rule's settings, and resumes by the table's name."""

import dataclasses

import pytest
import torch
from helpers import assert_same_bits, every_rule
from torch.optim.lr_scheduler import LambdaLR

import heterps
from heterps import TableConfig, rules

KEYS = torch.arange(6)


def step(module, optimizer):
    batch = dict.fromkeys(module._lookup.dims, KEYS)
    clicks = {"click": KEYS % 2} if module._lookup._clicked else {}
    (module(batch, **clicks).values() - 1).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def tables(device="cpu", **rule_of):
    configs = [TableConfig(name, 3, rule=rule) for name, rule in rule_of.items()]
    return heterps.EmbeddingBagCollection(configs, device=device)


def another(value):
    if isinstance(value, tuple):
        return tuple(each / 2 for each in value)
    return value / 2 or 0.25 if isinstance(value, int | float) else value


@pytest.mark.parametrize("rule", every_rule(embedx_threshold=1).values(), ids=every_rule())
def test_settings_that_are_made_in_the_group_train_as_those_of_the_rule(device, rule):
    settings = {name: another(value) for name, value in vars(rule).items()}
    module = tables(device, t=rule)
    twin = tables(device, t=dataclasses.replace(rule, **settings))
    optimizer, other = heterps.Optimizer(module), heterps.Optimizer(twin)
    assert vars(rule).items() <= optimizer.param_groups[0].items()
    optimizer.param_groups[0].update(settings)
    for _ in range(3):
        step(module, optimizer), step(twin, other)
    assert_same_bits(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("rule", "setting", "words"),
    [
        (rules.Ftrl(), {"weight_decay": 0.1}, "Ftrl lacks"),
        (rules.Ctr(), {"optimizer": "adam"}, "state of 'adagrad'"),
        (rules.Adam(), {"eps": -1}, "eps=-1"),
    ],
)
def test_a_setting_that_the_rule_cannot_take_is_refused(rule, setting, words):
    optimizer = heterps.Optimizer(tables(t=rule))
    optimizer.step()
    optimizer.param_groups[0].update(setting)
    with pytest.raises(ValueError, match=words):
        optimizer.step()


def test_the_state_of_version_0_1_0_loads_with_its_order_of_groups():
    module, extra = tables(t=rules.SGD(0.1)), torch.nn.Linear(1, 1)
    optimizer = heterps.Optimizer(module, torch.optim.SGD([extra.weight], momentum=0.5))
    optimizer.add_param_group({"params": [extra.bias], "lr": 0.3})
    extra(torch.ones(1)).backward()
    optimizer.step()
    saved = optimizer.dense.state_dict()
    saved["param_groups"] += [{"params": [], "name": "t", "lr": 0.7, "betas": (0.9, 0.999)}]
    optimizer.load_state_dict(saved)
    assert [group["lr"] for group in optimizer.param_groups] == [1e-3, 0.3, 0.7]
    assert optimizer.state[extra.bias]["momentum_buffer"] == 1


def by_state_dicts(folder, old, new):
    new[0].load_state_dict(old[0].state_dict(), strict=False)
    new[1].load_state_dict(old[1].state_dict())


def by_checkpoint(folder, old, new):
    heterps.save(folder, *old)
    heterps.load(folder, *new, strict=False)


@pytest.mark.parametrize("resume", [by_state_dicts, by_checkpoint])
@pytest.mark.parametrize("order", ["ba", "cab", "abc"])
@pytest.mark.parametrize("scheduled", [False, True], ids=["constant", "scheduled"])
def test_reordered_or_added_tables_keep_their_own_rates(tmp_path, resume, order, scheduled):
    rates = {"a": 0.1, "b": 0.2, "c": 0.3}

    def build(names):
        module = tables(**{name: rules.SGD(rates[name]) for name in names})
        optimizer = heterps.Optimizer(module)
        if scheduled:
            LambdaLR(optimizer, lambda _: 1)
        return module, optimizer

    old, new = build("ab"), build(order)
    old[1].param_groups[0]["lr"] = rates["a"] = 0.05
    step(*old)
    if "c" in order and resume is by_state_dicts:
        words = r"heterps\.load with strict=False"
    elif scheduled and order != "abc":
        words = r"saved order, \['a', 'b'\], with any new ones last"
    else:
        resume(tmp_path, old, new)
        assert {g["name"]: g["lr"] for g in new[1].param_groups} == {n: rates[n] for n in order}
        return assert_same_bits(new[0].comm.find("a", KEYS), old[0].comm.find("a", KEYS))
    with pytest.raises(ValueError, match=words):
        resume(tmp_path, old, new)
    assert resume is by_state_dicts or not new[0].comm.size("a")


def test_a_checkpoint_keeps_the_place_of_an_added_group(tmp_path):
    module, extra = tables(t=rules.SGD(0.1)), torch.nn.Linear(1, 1)
    groups = [{"params": [extra.weight], "lr": 0.2}, {"params": [extra.bias], "lr": 0.3}]
    optimizer = heterps.Optimizer(module, torch.optim.Adam([dict(groups[0])]))
    optimizer.add_param_group(dict(groups[1]))
    extra(torch.tensor([5.0])).backward()
    optimizer.step()
    heterps.save(tmp_path, module, optimizer)
    heterps.load(tmp_path, module, other := heterps.Optimizer(module, torch.optim.Adam(groups)))
    assert [group["lr"] for group in other.param_groups] == [0.2, 0.1, 0.3]
    assert_same_bits(other.state_dict()["state"], optimizer.state_dict()["state"])


def test_dense_may_not_hold_the_tables_of_another_model():
    with pytest.raises(ValueError, match=r"\['b'\], which are not in model"):
        heterps.Optimizer(
            tables(a=rules.SGD()), torch.optim.SGD(tables(b=rules.SGD()).parameters())
        )


def test_rows_of_a_frozen_module_do_not_expire_while_its_neighbours_train(device):
    frozen = heterps.Embedding(2, name="a", ttl_steps=1, device=device)
    model = torch.nn.ModuleList([frozen, heterps.Embedding(2, name="b", share=frozen)])
    optimizer = heterps.Optimizer(model)
    for number in range(4):
        sum(table(KEYS + 10 * number).sum() for table in model).backward()
        optimizer.step()
        frozen.requires_grad_(False)
    assert [frozen.comm.size(name) for name in "ab"] == [6, 24]
    assert list(heterps.dense_parameters(model)) == []
