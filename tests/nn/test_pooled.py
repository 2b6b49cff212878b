import types

import pytest
import torch
from helpers import ClickModel, assert_same_bits, click_batch, copied_state, jagged, rows_of, train
from oracle import AWKWARD_KEYS, OracleTable

import heterps
from heterps import EmbeddingBagCollection, SparseBatch, TableConfig, rules

pytestmark = pytest.mark.usefixtures("row_order")
SGD = rules.SGD(lr=0.1, weight_decay=0.1)


def close(found, expected):
    torch.testing.assert_close(found.cpu().double(), expected.double(), rtol=1e-4, atol=1e-5)


def check_steps(configs, batches, device, weighted):
    """Trains on batches of {feature: (keys, lengths)}, beside the oracle."""
    module = EmbeddingBagCollection(configs, device=device)
    optimizer, oracles = heterps.Optimizer(module), [OracleTable(config) for config in configs]
    for batch in batches:
        weights = {f: torch.randn(len(keys), requires_grad=True) for f, (keys, _) in batch.items()}
        exact = {f: w.detach().double().requires_grad_() for f, w in weights.items()}
        out = module({f: (*batch[f], weights[f] if weighted else None) for f in batch}).values()
        parts = [
            oracle.pool(*(part.tolist() for part in batch[f]), exact[f] if weighted else None)
            for oracle in oracles
            for f in oracle.config.features
        ]
        expected, grad = torch.cat(parts, 1), torch.randn(out.shape)
        close(out, expected)
        out.backward(grad.to(device))
        expected.backward(grad.double())
        for feature in batch if weighted else ():
            close(weights[feature].grad, exact[feature].grad)
        optimizer.step()
        for oracle in oracles:
            oracle.step()
    for oracle in oracles:
        oracle.assert_matches(*rows_of(module, oracle.config.name))


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("dim", [1, 3, 17, 128, 1000])
def test_bags_match_the_oracle(device, dim, pooling, weighted):
    config = TableConfig("t", dim, pooling=pooling, rule=SGD, padding_key=-5)
    batches = [
        {"t": (torch.tensor([3, 3, 9]), torch.tensor([0, 2, 0, 1, 0]))},
        {"t": (torch.tensor(AWKWARD_KEYS), torch.tensor([1, 9]))},
        {"t": (torch.tensor([-5, -5, 3, -5]), torch.tensor([2, 2]))},
        {"t": jagged(21, 70, 20, device)},
    ]
    check_steps([config], batches, device, weighted)


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_mixed_dims_rules_and_shared_features_match_the_oracle(device, weighted):
    configs = [
        TableConfig("a", 1, rule=SGD),
        TableConfig("b", 16, features=["b1", "b2"], pooling="mean"),
        TableConfig("c", 3, rule=rules.Adam()),
        TableConfig("d", 16, rule=rules.RowWiseAdagrad(lr=0.5), padding_key=-5),
    ]
    features = ["d", "b2", "a", "c", "b1"]
    batches = [{f: jagged(30, longest, 12, device) for f in features} for longest in (1, 5, 2)]
    check_steps(configs, batches, device, weighted)


def test_every_form_of_input_gives_the_same_bits(device):
    ones, pairs = torch.randint(9, (2, 5), device=device), torch.randint(9, (5, 2), device=device)
    keys = torch.cat((pairs.view(-1), ones[1], ones[1], ones[0]))
    lengths = torch.tensor([2, 1, 1, 1], device=device).repeat_interleave(5)
    packed = SparseBatch(["history", "unused", "item", "user"], keys, lengths)
    methods = ("keys", "values", "lengths", "weights_or_none")
    forms = [
        {"user": ones[0], "item": ones[1], "history": pairs, "label": "not keys"},
        {"history": pairs.T.contiguous().T.int(), "user": ones[0, :, None], "item": ones[1].cpu()},
        {
            "user": [ones[0].view(torch.uint64), lengths[5:10].int()],
            "item": (ones[1], lengths[5:10], torch.ones(5).half()),
            "history": (pairs.view(-1).repeat_interleave(2)[::2], lengths[:10][:5]),
        },
        packed,
        packed.to("cpu"),
        types.SimpleNamespace(**{method: getattr(packed, method) for method in methods}),
    ]
    results = []
    for form in forms:
        model = ClickModel(device, rule=SGD)
        out = model.emb(form).values()
        out.backward(torch.arange(100.0, device=device).view(5, 20))
        heterps.Optimizer(model).step()
        results.append(copied_state(model) | {"out": out.detach()})
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_the_output_by_feature(device):
    out = ClickModel(device).emb(click_batch(0, device))
    assert out.keys() == list(out.to_dict()) == ["user", "item", "history"]
    assert out.length_per_key() == [4, 8, 8]
    assert_same_bits(out["item"], out.values()[:, 4:12])
    with pytest.raises(KeyError, match="no feature 'x'"):
        out["x"]


@pytest.mark.parametrize("samples", [0, 3])
def test_no_samples_and_no_keys(device, samples):
    model, nothing = ClickModel(device), torch.arange(0, device=device)
    optimizer, lengths = heterps.Optimizer(model), nothing.new_zeros(samples)
    features = ["user", "item", "history"]
    as_mapping = dict.fromkeys(features, (nothing, lengths)) | {"user": nothing.view(samples, 0)}
    for batch in (as_mapping, SparseBatch(features, nothing, lengths.repeat(3))):
        out = model.emb(batch).values()
        assert_same_bits(out, torch.zeros(samples, 20))
        out.sum().backward()
        assert optimizer.clip_grad_norm_(1.0) == 0
        optimizer.step()
    assert model.emb.comm.size("item") == 0


def test_many_bags_of_uneven_length(device):
    lengths = torch.randint(3, (9000,)) * (torch.rand(9000) < 0.5)
    lengths[[0, 2047, 2048, 8999]] = torch.tensor([0, 700, 33, 1])
    lengths[3000:5500] = 0
    keys, values = torch.randint(50, (int(lengths.sum()),)), torch.randint(9, (100, 4)).float()
    configs = [TableConfig(name, 4, rule=rules.SGD(lr=1)) for name in "ab"]
    module = EmbeddingBagCollection(configs, device=device)
    for name, part in zip("ab", values.split(50), strict=True):
        module.comm.build_ps(name, torch.arange(50), part)
    bag = torch.repeat_interleave(lengths)
    rows, grad = keys + 50 * (bag >= 4500), torch.randint(9, (9000, 4)).float()
    out = torch.cat(list(module(SparseBatch(["a", "b"], keys, lengths)).to_dict().values()))
    assert_same_bits(out, torch.zeros(9000, 4).index_add(0, bag, values[rows]))
    out.backward(grad.to(device))
    heterps.Optimizer(module).step()
    found = torch.cat([rows_of(module, name)[1] for name in "ab"])
    assert_same_bits(found, values.index_add(0, rows, -grad[bag]))


def test_a_hot_key_gets_one_row_and_one_update(device):
    config = TableConfig("t", 16, features=["a", "b"], rule=rules.Adam(lr=0.5))
    module, keys = EmbeddingBagCollection([config], device=device), torch.full((25_000,), 77)
    optimizer, oracle = heterps.Optimizer(module), OracleTable(config)
    sum(module({"a": keys, "b": keys}).values().sum() for _ in range(2)).backward()
    assert optimizer.clip_grad_norm_(1e9) == 4 * 100_000
    optimizer.step()
    oracle.push([77], torch.full((1, 16), 100_000))
    oracle.assert_matches(*rows_of(module, "t"))
    assert module.state_dict()["tables.t.row_state"].tolist() == [[1]]


def test_evaluation_mid_training_changes_nothing(device):
    model, twin = ClickModel(device, dtype=torch.float16), ClickModel(device, dtype=torch.float16)
    optimizer, unseen = model.optimizer(), torch.arange(10_000, device=device)
    train(model, optimizer, range(3))
    model.eval()
    out = model.emb({"user": unseen, "item": unseen, "history": unseen}).values()
    assert not out.any()
    model.emb(click_batch(0, device)).values().sum().backward()
    with torch.inference_mode():
        assert model.emb(click_batch(0, device))["user"].all()
    model.train().zero_grad()
    train(model, optimizer, range(3, 6))
    train(twin, twin.optimizer(), range(6))
    assert_same_bits(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_without_gradients_training_reads_what_it_would_create(device, dtype):
    model = ClickModel(device, dtype=dtype)
    train(model, model.optimizer(), [0])
    before = copied_state(model)
    with torch.no_grad():
        preview = model.emb(click_batch(1, device)).values()
    assert_same_bits(model.state_dict(), before)
    assert_same_bits(model.emb(click_batch(1, device)).values(), preview)
    assert model.emb.comm.size("user") > len(before["emb.tables.user.keys"])


def test_inputs_are_not_written_and_may_be_refilled_after_forward(device):
    states = []
    for refill in (False, True):
        model, (keys, lengths) = ClickModel(device), click_batch(0, device)["history"]
        inputs = [keys.repeat(3), lengths.repeat(3), torch.linspace(1, 2, 3 * len(keys)).to(device)]
        before = [tensor.clone() for tensor in inputs]
        loss = model.loss(SparseBatch(["user", "item", "history"], *inputs))
        assert_same_bits(inputs, before)
        for tensor in inputs if refill else ():
            tensor.fill_(99)
        loss.backward()
        model.emb.comm.erase("item", torch.tensor([12345]))
        model.optimizer().step()
        states.append(copied_state(model))
    assert_same_bits(*states)


def test_a_gradient_that_is_a_slice_or_a_broadcast(device):
    for losses in (
        lambda out: torch.cat((out.new_ones(16, 3), out), 1).sum(1).exp().sum(),
        lambda out: out.sum(),
        lambda out: out.T.contiguous().square().sum(),
    ):
        model, twin = ClickModel(device), ClickModel(device)
        losses(model.emb(click_batch(0, device)).values()).backward()
        out = twin.emb(click_batch(0, device)).values()
        leaf = out.detach().requires_grad_()
        out.backward(torch.autograd.grad(losses(leaf), leaf)[0].contiguous())
        for each in (model, twin):
            heterps.Optimizer(each).step()
        assert_same_bits(model.state_dict(), twin.state_dict())


def test_an_operation_in_place_on_the_output(device):
    module = heterps.Embedding(
        4, name="t", device=device, rule=rules.SGD(1), init=heterps.Constant(1)
    )
    module(torch.tensor([[3]])).mul_(2).sum().backward()
    heterps.Optimizer(module).step()
    assert (rows_of(module, "t")[1] == -1).all()


@pytest.mark.parametrize(("dim", "pooling"), [(3, "sum"), (64, "mean"), (300, "sum")])
def test_a_long_bag_has_the_same_bits_alone_as_among_many_empty_ones(device, dim, pooling):
    """A GPU gives it to a block in the first case, and to a subwarp in the second."""
    config = TableConfig("t", dim, pooling=pooling, padding_key=7)
    module = EmbeddingBagCollection([config], device=device)
    lengths = torch.tensor([777, 0, 256, 1, 257])
    keys, weights = torch.randint(50, (1291,)), torch.randn(1291)
    among = torch.nn.functional.pad(lengths, (0, 500))
    for training in (True, False):  # The keys are new, and then they have rows.
        alone = module.train(training)({"t": (keys, lengths, weights)}).values()
        assert_same_bits(alone, module({"t": (keys, among, weights)}).values()[:5])
