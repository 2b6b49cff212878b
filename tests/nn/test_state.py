"""Saving, copying and casting a model, and wrapping it in torch's own tools."""

import copy
import io
import pickle
from collections import Counter

import pytest
import torch
from helpers import ClickModel, assert_same_bits, click_batch, copied_state, train
from oracle import RULES, rule_name

import heterps
from heterps import rules
from heterps.backend import index_ops
from heterps.table.index import Index

pytestmark = pytest.mark.usefixtures("row_order")


@pytest.mark.parametrize("rule", RULES, ids=rule_name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_training_resumes_to_the_bit(device, rule, dtype):
    model, resumed = (ClickModel(device, rule, seed, dtype) for seed in (1, 2))
    optimizer, other = (each.optimizer(torch.optim.Adam) for each in (model, resumed))
    optimizer.param_groups[-1]["lr"] = 0.02
    train(model, optimizer, range(2), vocabulary=100)
    train(resumed, other, [9], vocabulary=1000)
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location=device)
    resumed.load_state_dict(saved[0])
    other.load_state_dict(saved[1])
    for pair in ((model, optimizer), (resumed, other)):
        train(*pair, range(2, 4), vocabulary=100)
    assert_same_bits(resumed.state_dict(), model.state_dict())


def test_new_keys_follow_the_loaded_seed(device):
    source, module = (heterps.Embedding(4, name="t", device=device, seed=seed) for seed in (1, 2))
    module.load_state_dict(source.state_dict())
    assert_same_bits(module(torch.arange(5)), source(torch.arange(5)))


def test_a_subclass_keeps_its_own_parameters_and_children(device):
    class Scaled(heterps.Embedding):
        def __init__(self):
            super().__init__(4, name="t", device=device)
            self.gain = torch.nn.Parameter(torch.rand(4, device=device))
            self.top = torch.nn.Linear(4, 1, device=device)

    source, module = Scaled(), Scaled()
    source(torch.arange(5))
    module.load_state_dict(source.state_dict())
    assert_same_bits(module.state_dict(), source.state_dict())
    assert_same_bits((module.gain, module.top.weight), (source.gain, source.top.weight))
    assert module.half().gain.dtype == module.top.weight.dtype == torch.float16


def test_a_table_made_in_inference_mode_can_be_used_outside_it(device):
    with torch.inference_mode():
        module = heterps.Embedding(4, name="t", device=device)
    module.comm.pull_sparse("t", torch.arange(500))
    module.load_state_dict(module.state_dict())
    assert module.comm.size("t") == 500


def test_torchs_default_device_does_not_reach_a_table(device):
    table, keys = heterps.HashTable(heterps.TableConfig("t", 4), device=device), torch.arange(500)
    with torch.device("meta"):
        table.pull(keys)
    assert len(table) == 500


def test_state_moves_between_backends(gpu):
    model, other = ClickModel(gpu), ClickModel("cpu")
    train(model, model.optimizer(), range(3))
    other.load_state_dict(model.state_dict())
    assert_same_bits(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("stamp", lambda t: t + torch.tensor([0, 1, 1, 0, 0]), "rank 1 of 2"),
        ("stamp", lambda t: t + torch.tensor([1, 0, 0, 0, 0]), "format 2"),
        ("vector", lambda t: t[:, :4], "saved vector is"),
        ("vector", lambda t: t.double(), "saved vector is"),
        ("element_state", lambda t: t * torch.inf, "not finite"),
        ("keys", lambda t: t * 0, "not distinct"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_before_any_row_changes(device, name, damage, words):
    source, model = ClickModel(device), ClickModel(device)
    train(source, source.optimizer(), [0])
    train(model, model.optimizer(), [1])
    state, before = source.state_dict(), copied_state(model)
    state[f"emb.tables.item.{name}"] = damage(state[f"emb.tables.item.{name}"])
    with pytest.raises(ValueError, match=f"'item'.*{words}"):
        model.load_state_dict(state)
    assert_same_bits(model.state_dict(), before)


def test_another_rule_a_missing_table_and_an_extra_one_are_reported(device):
    model = ClickModel(device)
    with pytest.raises(ValueError, match="its rule needs"):
        ClickModel(device, rules.SGD()).load_state_dict(model.state_dict())
    renamed = {k.replace(".user.", ".other."): v for k, v in model.state_dict().items()}
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*user\.keys.*Unexpected.*other\.keys"):
        model.load_state_dict(renamed)
    with pytest.raises(ValueError, match="groups for the tables"):
        heterps.Optimizer(model).load_state_dict(model.optimizer().state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_whole_and_apart_and_still_shares(device, duplicate):
    model = ClickModel(device, seed=4)
    model.sequence = heterps.Embedding(8, name="item", share=model.emb)
    optimizer = model.optimizer()
    train(model, optimizer, [0])
    twin, before = duplicate(model), copied_state(model)
    assert twin.sequence.comm is twin.emb.comm is not model.emb.comm
    train(twin, twin.optimizer(), [1])
    assert_same_bits(model.state_dict(), before)
    train(model, optimizer, [1])
    assert_same_bits(model.state_dict(), twin.state_dict())
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(optimizer)


def test_a_cast_sets_the_outputs_dtype_and_leaves_the_rows_alone(device):
    model, twin = ClickModel(device, output_dtype=torch.bfloat16), ClickModel(device)
    optimizers, batch = [heterps.Optimizer(each) for each in (model, twin)], click_batch(0, device)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        outputs = model.emb(batch).values(), twin.emb(batch).values().to(dtype)
        assert_same_bits(*outputs)
        for out, optimizer in zip(outputs, optimizers, strict=True):
            out.square().sum().backward()
            optimizer.step()
        model.half() if dtype is torch.bfloat16 else model.float()
        assert model.top.weight.dtype == model.emb.output_dtype
        assert_same_bits(model.emb.state_dict(), twin.emb.state_dict())
    with pytest.raises(ValueError, match=r"output_dtype=torch\.int8"):
        ClickModel(device, output_dtype=torch.int8)


def under_autocast(model):
    return torch.autocast(model.emb.device.type, torch.bfloat16)(model.forward)


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model)


@pytest.mark.parametrize(
    ("wrap", "tolerance"),
    [
        (under_autocast, 2e-2),
        pytest.param(compiled, 1e-5, marks=pytest.mark.slow),
        (torch.nn.parallel.DistributedDataParallel, 0),
    ],
)
def test_training_inside_torchs_wrappers(device, process_group, wrap, tolerance):
    model, twin = ClickModel(device), ClickModel(device)
    optimizer, wrapped = model.optimizer(), wrap(model)
    for number in range(3):
        (wrapped(click_batch(number, device)).float() - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    train(twin, twin.optimizer(), range(3))
    torch.testing.assert_close(
        model.state_dict(), twin.state_dict(), rtol=tolerance, atol=tolerance
    )


def test_a_compiled_function_may_pack_its_batch_and_use_unpooled_output(device):
    config = heterps.TableConfig("t", 4, features=["a", "b"])
    module = heterps.EmbeddingCollection([config], device=device)

    def function(keys, lengths):
        out = module(heterps.SparseBatch(["a", "b"], keys, lengths))
        return out["a"].values().sum() + out["b"].to_padded(2).sum(1)

    inputs = torch.arange(6, device=device), torch.tensor([1, 2, 0, 3], device=device)
    torch.compiler.reset()
    assert_same_bits(torch.compile(function, backend="aot_eager")(*inputs), function(*inputs))


def test_the_work_on_a_whole_group_does_not_grow_with_its_tables(monkeypatch, one_thread):
    """Each of these calls costs in proportion to all of the group's tables, or to all its rows."""
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: calls.update([name]) or original(*a))

    def work(tables):
        configs = [heterps.TableConfig(f"t{number}", 2) for number in range(tables)]
        source, target = (heterps.EmbeddingBagCollection(configs, device="cpu") for _ in range(2))
        for module, start in ((source, 0), (target, 20)):
            module({c.name: torch.arange(start, start + 30) + n for n, c in enumerate(configs)})
        target.comm.set_mode(infer=True)
        calls.clear()
        target.load_state_dict(state := source.state_dict())
        counted = dict(calls)
        assert state[f"tables.t{tables - 1}.keys"].tolist() == list(range(tables - 1, tables + 29))
        assert_same_bits(target.state_dict(), state)
        return counted

    count(index_ops, "list_keys"), count(Index, "counts"), count(Index, "upload_settings")
    few, many = work(4), work(60)
    assert many == few
    assert few["list_keys"] == 1
