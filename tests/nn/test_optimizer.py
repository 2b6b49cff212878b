"""Tables under a training loop behave as dense parameters do."""

import copy

import pytest
import torch
from helpers import ClickModel, assert_same_bits, click_batch, copied_state, rows_of, train
from oracle import RULES, rule_name
from torch.utils.checkpoint import checkpoint

import heterps
from heterps import rules

pytestmark = pytest.mark.usefixtures("row_order")
KEYS = torch.arange(12)


class Twins:
    """A model on heterps, and the same model on torch's own Embedding."""

    def __init__(self, device, adam=False):
        rule, kind = (rules.Adam, torch.optim.Adam) if adam else (rules.SGD, torch.optim.SGD)
        self.table = heterps.Embedding(
            4, name="t", device=device, rule=rule(lr=0.1), init=heterps.Uniform(-1, 1)
        )
        self.dense = torch.nn.Embedding.from_pretrained(
            self.table.comm.pull_sparse("t", KEYS), False
        )
        top = torch.nn.Linear(4, 1, device=device)
        self.models = [torch.nn.Sequential(e, copy.deepcopy(top)) for e in (self.table, self.dense)]
        ours, theirs = (kind(model.parameters(), lr=0.1) for model in self.models)
        self.optimizers = [heterps.Optimizer(self.models[0], ours), theirs]

    def agree_after(self, loop):
        before = self.dense.weight.detach().clone()
        results = [loop(*pair) for pair in zip(self.models, self.optimizers, strict=True)]
        assert not torch.equal(self.dense.weight, before)
        found = self.table.comm.find("t", KEYS)[0], self.models[0][1].weight, results[0]
        expected = self.dense.weight, self.models[1][1].weight, results[1]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def loss(model, number, keys=None):
    if keys is None:
        keys = torch.randint(12, (20,), generator=torch.Generator().manual_seed(number))
    return (model(keys.to(model[1].weight.device)) - number % 3).square().mean()


def micro_batches(model, optimizer):
    for number in range(8):
        (loss(model, number) / 4).backward()
        if number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()


def many_micro_batches(model, optimizer):
    for number in range(40):
        (loss(model, number) / 40).backward()
    optimizer.step()


def recomputation(model, optimizer):
    for number, reentrant in enumerate((False, True)):
        one = torch.ones((), requires_grad=True, device=model[1].weight.device)
        checkpoint(lambda x, n=number: x * loss(model, n), one, use_reentrant=reentrant).backward()
    optimizer.step()


def unused_lookup(model, optimizer):
    loss(model, 0)
    used = loss(model, 1)
    loss(model, 2)
    used.backward()
    optimizer.step()


def backward_twice(model, optimizer):
    value = loss(model, 0, torch.zeros(100, dtype=torch.int64))
    value.backward(retain_graph=True)
    value.backward()
    optimizer.step()


def beside_a_parameter(model, optimizer):
    """The parameter's .grad and the lookup's gradient are parts of one tensor."""
    weight = model[1].weight
    joined = [torch.cat((weight, model[0](KEYS.to(weight.device)))) for _ in range(2)]
    for each in joined:
        each.square().mean().backward()
    optimizer.step()


def discarding(model, optimizer):
    for number, owner in enumerate((model, optimizer)):
        for set_to_none in (True, False):
            loss(model, 7).backward()
            owner.zero_grad(set_to_none=set_to_none)
            optimizer.step()
            loss(model, number).backward()
            optimizer.step()
            optimizer.zero_grad()


def closure(model, optimizer):
    def evaluate():
        value = loss(model, 0)
        value.backward()
        return value.detach()

    return optimizer.step(evaluate)


def torchs_clipping(model, optimizer):
    loss(model, 0).backward()
    first = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    loss(model, 1).backward()
    second = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    optimizer.step()
    return first, second


def logging_the_norm(model, optimizer):
    loss(model, 0).backward()
    with torch.inference_mode():
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    clip(model, optimizer, 0.1)
    loss(model, 1).backward()
    optimizer.step()
    return norm


def clip(model, optimizer, most):
    if isinstance(optimizer, heterps.Optimizer):
        return optimizer.clip_grad_norm_(most)
    return torch.nn.utils.clip_grad_norm_(model.parameters(), most)


def own_clipping(model, optimizer):
    norms = []
    for most in (0.05, torch.inf):
        (loss(model, 0) + loss(model, 1)).backward()
        norms.append(clip(model, optimizer, most))
        optimizer.step()
        optimizer.zero_grad()
    return norms


def loss_scaling(model, optimizer):
    scaler = torch.amp.GradScaler(model[1].weight.device.type, init_scale=65536, growth_interval=2)
    for number in range(5):
        for part in (number, number + 10):
            scaler.scale(loss(model, part)).backward()
        if number % 2:
            scaler.unscale_(optimizer)
            clip(model, optimizer, 0.3)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    return scaler.get_scale()


@pytest.mark.parametrize(
    "loop",
    [
        micro_batches,
        many_micro_batches,
        recomputation,
        unused_lookup,
        backward_twice,
        beside_a_parameter,
        discarding,
        closure,
        torchs_clipping,
        own_clipping,
        logging_the_norm,
        loss_scaling,
    ],
)
def test_a_loop_trains_tables_as_it_trains_dense_parameters(device, loop):
    Twins(device).agree_after(loop)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 5),
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=7),
    ],
    ids=["step", "warm-up", "one cycle"],
)
@pytest.mark.parametrize("adam", [False, True], ids=["SGD", "Adam"])
def test_schedulers_reach_the_tables(device, schedule, adam):
    def loop(model, optimizer):
        scheduler = schedule(optimizer)
        for group in optimizer.param_groups if not adam else ():
            group["momentum"] = 0  # The SGD rule has none.
        for number in range(6):
            loss(model, number, KEYS).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            for group in optimizer.param_groups if not adam else ():
                group["momentum"] = 0

    Twins(device, adam).agree_after(loop)


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
def test_the_fused_step_has_the_bits_of_the_unfused_one(device, rule):
    states = []
    for fused in (True, False):
        model = ClickModel(device, rule)
        optimizer = model.optimizer()
        for number in range(2):
            model.loss(click_batch(number, device, samples=600, vocabulary=20)).backward()
            if not fused:
                optimizer.clip_grad_norm_(1e9)
            optimizer.step()
            optimizer.zero_grad()
        states.append(copied_state(model))
    assert_same_bits(*states)


def test_loss_scaling_has_the_bits_of_no_scaling(device):
    model, twin = ClickModel(device), ClickModel(device)
    optimizer, scaler = model.optimizer(), torch.amp.GradScaler(device, init_scale=65536)
    for number in range(3):
        scaler.scale(model.loss(click_batch(number, device))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    train(twin, twin.optimizer(), range(3))
    assert_same_bits(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("guard", ["scaler", "clip", "clip with a fused optimizer"])
@pytest.mark.parametrize("where", ["sparse", "dense"])
def test_infinity_in_one_half_skips_both(device, guard, where):
    model, twin = ClickModel(device), ClickModel(device)
    options = {"kind": torch.optim.Adam, "fused": "fused" in guard}
    optimizer = model.optimizer(**options)
    scaler = torch.amp.GradScaler(device, enabled=guard == "scaler")
    train(model, optimizer, [0])
    before, batch = copied_state(model), click_batch(0, device)
    poisoned = model.emb(batch)["user"][0] if where == "sparse" else model.top.bias
    scaler.scale(model.loss(batch) + (poisoned * torch.inf).sum()).backward()
    if guard != "scaler":
        assert not optimizer.clip_grad_norm_(1.0).isfinite()
    scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
    assert_same_bits(model.state_dict(), before)
    assert scaler.get_scale() == (32768 if guard == "scaler" else 1)
    train(model, optimizer, [1])
    train(twin, twin.optimizer(**options), [0, 1])
    assert_same_bits(model.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("clipped", [True, False], ids=["clipped", "read"])
def test_a_norm_that_is_not_finite_skips_the_tables_only_if_torch_clips(device, poison, clipped):
    module = heterps.Embedding(4, name="t", device=device)
    optimizer, out = heterps.Optimizer(module), module(KEYS)
    out.backward(torch.ones_like(out).index_fill(0, KEYS[:1].to(device), poison))
    assert not next(module.parameters()).grad.isfinite()
    if clipped:
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    optimizer.step()
    assert (module(KEYS) != out).any(1).tolist() == [False] + [not clipped] * 11


def test_asking_for_the_weights_gradient_records_none_for_the_table(device):
    module = heterps.EmbeddingBagCollection([heterps.TableConfig("t", 4)], device=device)
    weights = torch.ones(12, device=device, requires_grad=True)
    out = module({"t": (KEYS, torch.tensor([12]), weights)}).values()
    assert torch.autograd.grad(out.sum(), weights)[0].all()
    assert next(module.parameters()).grad is None


@pytest.mark.parametrize("move", ["growth", "erase and reuse", "reload"])
def test_gradients_reach_their_own_keys_after_rows_move(device, move):
    module = heterps.Embedding(
        4, name="t", device=device, rule=rules.SGD(1), init=heterps.Constant(0)
    )
    out, others = module(KEYS), torch.arange(100, 5000)
    growths = module.comm.stats()["tables"]["t"]["growths"]
    if move == "erase and reuse":
        module.comm.erase("t", KEYS[:6])
    module(others)
    if move == "reload":
        module.load_state_dict(module.state_dict())
    out.backward(KEYS[:, None].expand(-1, 4).float().to(device))
    heterps.Optimizer(module).step()
    assert rows_of(module, "t")[1][:, 0].tolist() == (-KEYS).tolist() + [0] * len(others)
    stats = module.comm.stats()["tables"]["t"]
    assert stats["growths"] > growths
    assert stats["relocations"] == (move != "growth")


def test_groups_are_the_dense_ones_then_one_for_each_table_then_the_added(device):
    model = ClickModel(device)
    dense = torch.optim.Adam(model.named_parameters())
    optimizer = heterps.Optimizer(model, dense)
    dense.load_state_dict(dense.state_dict())
    optimizer.add_param_group({"params": [("extra", torch.nn.Parameter(torch.ones(1)))]})
    dense.add_param_group({"params": [("later", torch.nn.Parameter(torch.ones(1)))]})
    assert [g.get("name") for g in optimizer.param_groups] == [None, "user", "item", None, None]
    numbers = [group["params"] for group in optimizer.state_dict()["param_groups"]]
    assert numbers == [[0, 1], [2], [], [3], [4]]
    assert optimizer.state is dense.state
    assert optimizer.param_groups[0] is dense.param_groups[0]
    assert dense.param_groups[0]["param_names"] == ["top.weight", "top.bias"]


def test_a_dense_optimizer_that_starts_with_state_can_be_saved(device):
    optimizer = ClickModel(device).optimizer(torch.optim.Adagrad)
    assert list(optimizer.state_dict()["state"]) == [0, 1]


def test_a_rate_set_on_the_group_or_on_the_comm_counts(device):
    model = ClickModel(device)
    optimizer, batch = heterps.Optimizer(model), click_batch(0, device)
    model.loss(batch).backward()
    before = copied_state(model)
    optimizer.param_groups[0]["lr"] = 0
    model.emb.comm.set_lr("item", 0)
    optimizer.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0, 0]
    for name in ("emb.tables.user.vector", "emb.tables.item.vector"):
        assert_same_bits(model.state_dict()[name], before[name])


def test_a_frozen_table_is_left_out_of_the_step_and_the_norm(device):
    configs = [heterps.TableConfig(name, 4) for name in "ab"]
    module = heterps.EmbeddingBagCollection(configs, device=device)
    optimizer, before = heterps.Optimizer(module), module.comm.pull_sparse("a", KEYS[:3])
    module.comm.freeze("a")
    out = module({"a": KEYS[:9], "b": KEYS[:9]})
    assert not out["a"][3:].any()
    out.values().sum().backward()
    assert optimizer.clip_grad_norm_(1.0) == 6
    optimizer.step()
    assert_same_bits(rows_of(module, "a")[1], before)


def test_a_model_without_tables_is_refused():
    with pytest.raises(ValueError, match="no heterps"):
        heterps.Optimizer(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="not its parameters"):
        heterps.Optimizer(torch.nn.Linear(1, 1).parameters())


def test_a_dense_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(TypeError, match="LBFGS"):
        ClickModel("cpu").optimizer(torch.optim.LBFGS)
