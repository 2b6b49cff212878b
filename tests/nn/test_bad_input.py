import pytest
import torch
from helpers import ClickModel, assert_same_bits, copied_state, train

import heterps
from heterps import SparseBatch, TableConfig

pytestmark = pytest.mark.usefixtures("row_order")

FEATURES = ["user", "item", "history"]
KEYS, PAIR = torch.arange(100, 104), torch.tensor([200, 201])


def mapping(history, item=PAIR):
    return {"user": PAIR, "item": item, "history": history}


def packed(*lengths):
    return SparseBatch(FEATURES, KEYS, torch.tensor(lengths, dtype=torch.int64))


BAD = {
    "negative": (mapping((KEYS, torch.tensor([5, -1]))), ValueError, "lengths"),
    "too few": (mapping((KEYS, torch.tensor([1, 2]))), ValueError, "add up"),
    "too many": (packed(1, 1, 1, 1, 1, 1), ValueError, "add up"),
    "wrapping in 32 bits": (packed(2**32, 4, 0, 0, 0, 0), ValueError, "add up"),
    "wrapping in 64 bits": (packed(2**62, 2**62, 2**62, 2**62, 4, 0), ValueError, "add up"),
    "no lengths": (packed(), ValueError, "add up"),
    "mistakes that cancel": (
        mapping((KEYS, torch.tensor([2, 3])), item=(KEYS, torch.tensor([2, 1]))),
        ValueError,
        "add up",
    ),
    "float keys": (mapping(PAIR.float()), TypeError, r"batch\['history'\] has dtype"),
    "float lengths": (mapping((KEYS, torch.ones(2))), TypeError, "lengths has dtype"),
    "weight count": (mapping((KEYS, PAIR * 0 + 2, torch.ones(3))), ValueError, "weights has shape"),
    "missing feature": ({"user": PAIR, "item": PAIR}, ValueError, "lacks the feature 'history'"),
    "missing when packed": (SparseBatch(["user"], PAIR, PAIR * 0 + 1), ValueError, "lacks"),
    "uneven samples": (mapping(KEYS), ValueError, "has 4 samples"),
    "three dimensions": (mapping(KEYS.view(2, 2, 1)), ValueError, "has shape"),
    "no batch": (KEYS, TypeError, "batch is a Tensor"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_a_clear_error_and_changes_nothing(device, case):
    batch, error, words = BAD[case]
    model, twin = ClickModel(device), ClickModel(device)
    optimizer = model.optimizer()
    train(model, optimizer, [0])
    before = copied_state(model)

    def step():
        model.emb(batch).values().sum().backward()
        optimizer.step()
        model.emb.comm.size("user")  # On a GPU, this is the later call that must raise.

    with pytest.raises(error, match=words):
        step()
    optimizer.zero_grad()
    assert_same_bits(model.state_dict(), before)
    train(model, optimizer, [1])
    train(twin, twin.optimizer(), [0, 1])
    assert_same_bits(model.state_dict(), twin.state_dict())


def test_until_a_fault_is_raised_no_kernel_writes(gpu):
    model, features = ClickModel(gpu), torch.arange(6, device=gpu)
    optimizer = heterps.Optimizer(model)
    good = SparseBatch(FEATURES, features, torch.ones_like(features))
    model.emb(good).values().sum().backward()
    optimizer.step()
    before, bad = copied_state(model), packed(1, 1, 1, 1, 1, 1).to(gpu)
    unseen = SparseBatch(FEATURES, features + 50, good.lengths())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for batch in (bad, good, unseen):
            model.emb(batch).values().sum().backward()
            optimizer.step()
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(heterps.BatchError):
        optimizer.prepare_replay()
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((["a", "a"], KEYS, KEYS), "appears twice"),
        (("ab", KEYS, KEYS), "list of names"),
        ((FEATURES, KEYS, KEYS), "4 entries for 3 features"),
        ((["a"], KEYS.float(), KEYS), "values has dtype"),
        ((["a"], KEYS, KEYS, torch.ones(3)), "weights has shape"),
    ],
)
def test_a_bad_sparse_batch_is_refused(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        SparseBatch(*arguments)


def test_a_feature_in_two_tables_is_refused():
    with pytest.raises(ValueError, match="'a' is in two tables"):
        heterps.EmbeddingBagCollection([TableConfig("a", 4), TableConfig("b", 4, features=["a"])])


def test_a_gradient_changed_before_the_step_is_refused(device):
    module = heterps.Embedding(4, name="t", device=device)
    out, grad = module(KEYS), torch.ones(4, 4, device=device)
    out.backward(grad)
    before = copied_state(module)
    grad.zero_()
    with pytest.raises(heterps.StateError, match="changed in place"):
        heterps.Optimizer(module).step()
    assert_same_bits(module.state_dict(), before)
