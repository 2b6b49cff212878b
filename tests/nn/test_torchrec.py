"""The modules beside the real TorchRec and FBGEMM, which run on the CPU and take row numbers.

Both are imported within the tests, so that collecting the suite does not load them.
"""

import copy
import importlib.util
import os
from typing import NamedTuple

import pytest
import torch
from helpers import assert_same_bits, copied_state, rows_of, table_state

import heterps
from heterps import TableConfig, rules

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("torchrec") or os.environ.get("HETERPS_TEST_ALL")),
    reason="needs torchrec",
)

STEPS, SAMPLES, LR, EPS = 20, 16, 0.05, 1e-8
TOLERANCE = 1e-5
"""Absolute, on rows of about 0.5 and outputs of up to about 5."""
FAR = 1000 * TOLERANCE


class Table(NamedTuple):
    rows: int
    dim: int
    features: list[str]


TABLES = {"user": Table(300, 8, ["user"]), "item": Table(12, 16, ["item", "history"])}
EQUAL_DIMS = {name: table._replace(dim=8) for name, table in TABLES.items()}
FEATURES = ["user", "item", "history"]
ROWWISE = rules.RowWiseAdagrad(LR, EPS)


def batch_of(step, weighted=False):
    """Each step has its features in a new order, with one that no table reads."""
    from torchrec import KeyedJaggedTensor

    generator = torch.Generator().manual_seed(step)
    rows = {f: table.rows for table in TABLES.values() for f in table.features} | {"extra": 999}
    features = [list(rows)[i] for i in torch.randperm(len(rows), generator=generator)]
    lengths = torch.randint(6, (len(features), SAMPLES), generator=generator)
    if step % 7 == 6:
        lengths[features.index("history")] = 0
    counts = zip(features, lengths.sum(1).tolist(), strict=True)
    values = torch.cat([torch.randint(rows[f], (n,), generator=generator) for f, n in counts])
    weights = torch.rand(len(values), generator=generator) * 2 - 0.5 if weighted else None
    if step % 2:
        return KeyedJaggedTensor(features, values.int(), weights, lengths.view(-1).int())
    offsets = torch.nn.functional.pad(lengths.view(-1).cumsum(0), (1, 0))
    return KeyedJaggedTensor(features, values, weights, offsets=offsets)


def first_rows(tables=TABLES):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.rand(table.rows, table.dim, generator=generator) * 2 - 1
        for name, table in tables.items()
    }


def ours(device, rule=ROWWISE, pooling="sum", tables=TABLES, kind=heterps.EmbeddingBagCollection):
    configs = [
        TableConfig(name, table.dim, features=table.features, pooling=pooling, rule=rule)
        for name, table in tables.items()
    ]
    module = kind(configs, device=device)
    for name, rows in first_rows(tables).items():
        module.comm.build_ps(name, torch.arange(len(rows)), rows)
    return module


def torchrec_bags(pooling="sum", weighted=False, tables=TABLES):
    import torchrec

    kind = torchrec.PoolingType[pooling.upper()]
    configs = [
        torchrec.EmbeddingBagConfig(t.rows, t.dim, name, feature_names=t.features, pooling=kind)
        for name, t in tables.items()
    ]
    module = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    module.load_state_dict({f"embedding_bags.{n}.weight": w for n, w in first_rows(tables).items()})
    return module


class Run(NamedTuple):
    """What each step gave, and the rows after it, as flat tensors on the host."""

    outputs: torch.Tensor
    rows: torch.Tensor
    weight_grads: torch.Tensor


def flat(tensors):
    return torch.cat([torch.zeros(0), *(t.detach().cpu().flatten() for t in tensors)])


def train(forward, optimizer, read_rows, weighted=False):
    """The gradient depends on the output, so an error in either half spreads to the other."""
    outputs, rows, weight_grads = [], [], []
    for step in range(STEPS):
        batch = batch_of(step, weighted)
        if weighted:
            batch.weights().requires_grad_()
        out = forward(batch).cpu()
        target = torch.randn(out.shape, generator=torch.Generator().manual_seed(step))
        ((out - target).square().sum() / SAMPLES).backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()
        outputs.append(out)
        rows.append(flat(read_rows()))
        if weighted:
            weight_grads.append(batch.weights().grad)
    return Run(flat(outputs), torch.stack(rows), flat(weight_grads))


def all_rows(module):
    return [rows_of(module, name)[1] for name in TABLES]


def train_ours(module, weighted=False):
    optimizer = heterps.Optimizer(module)
    return train(lambda b: module(b).values(), optimizer, lambda: all_rows(module), weighted)


def train_torchrec(optimizer, pooling="sum", weighted=False):
    from torchrec.optim import RowWiseAdagrad

    module = torchrec_bags(pooling, weighted)
    optimizer = {
        "EXACT_SGD": lambda p: torch.optim.SGD(p, LR),
        "EXACT_ADAGRAD": lambda p: torch.optim.Adagrad(p, LR, eps=EPS),
        "EXACT_ROWWISE_ADAGRAD": lambda p: RowWiseAdagrad(p, LR, eps=EPS),
    }[optimizer](module.parameters())
    return train(lambda batch: module(batch).values(), optimizer, module.parameters, weighted)


def fbgemm_bags(optimizer, pooling="sum"):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, *place) for table in TABLES.values()],
        feature_table_map=[0, 1, 1],
        optimizer=ops.OptimType[optimizer],
        learning_rate=LR,
        eps=EPS,
        pooling_mode=ops.PoolingMode[pooling.upper()],
        device="cpu",
    )
    for weight, rows in zip(module.split_embedding_weights(), first_rows().values(), strict=True):
        weight.copy_(rows)
    return module


def train_fused(module, weighted=False):
    def forward(batch):
        parts = [batch[feature] for feature in FEATURES]
        lengths = torch.cat([torch.zeros(1), *(part.lengths() for part in parts)]).long()
        weights = torch.cat([part.weights() for part in parts]) if weighted else None
        return module(torch.cat([p.values() for p in parts]).long(), lengths.cumsum(0), weights)

    return train(forward, None, module.split_embedding_weights, weighted)


def train_fbgemm(optimizer, pooling="sum", weighted=False):
    return train_fused(fbgemm_bags(optimizer, pooling), weighted)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE, check_device=False)


def assert_same_training(found, expected):
    assert_close(found._asdict(), expected._asdict())
    assert found.rows.diff(dim=0).abs().amax(1).min() > FAR, "a step moved no row"


RULES = {
    "EXACT_SGD": rules.SGD(LR),
    "EXACT_ADAGRAD": rules.Adagrad(LR, EPS),
    "EXACT_ROWWISE_ADAGRAD": ROWWISE,
}
REFERENCES = pytest.mark.parametrize("reference", [train_torchrec, train_fbgemm])


def test_the_batches_hold_the_awkward_cases():
    batches = [batch_of(step) for step in range(STEPS)]
    assert len({tuple(batch.keys()) for batch in batches}) > 10
    assert all(0 in batch.lengths() for batch in batches)
    assert any(not len(batch["history"].values()) for batch in batches)
    first = batches[0]
    assert any(len(bag.unique()) < len(bag) for bag in first["item"].to_dense())
    assert torch.isin(first["item"].values(), first["history"].values()).any()
    assert len(torch.cat([batch["user"].values() for batch in batches]).unique()) < 300


@REFERENCES
@pytest.mark.parametrize("optimizer", RULES)
@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_twenty_steps_match(device, reference, optimizer, pooling, weighted):
    found = train_ours(ours(device, RULES[optimizer], pooling), weighted)
    assert_same_training(found, reference(optimizer, pooling, weighted))


def test_the_rows_sums_of_squares_are_those_of_fbgemm(device):
    module, fused = ours(device), fbgemm_bags("EXACT_ROWWISE_ADAGRAD")
    train_ours(module)
    train_fused(fused)
    found = flat(table_state(module, name)["row_state"] for name in TABLES)
    assert found.max() > 1
    expected = flat(state for (state,) in fused.split_optimizer_states())
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@REFERENCES
@pytest.mark.parametrize(
    "wrong",
    [
        {"rule": rules.Adagrad(LR, EPS)},
        {"rule": rules.RowWiseAdagrad(LR * 1.01, EPS)},
        {"rule": rules.RowWiseAdagrad(LR, EPS, initial_accumulator=1e-3)},
        {"pooling": "mean"},
    ],
    ids=["rule", "rate", "accumulator", "pooling"],
)
def test_a_wrong_setting_does_not_match(reference, wrong):
    found, expected = train_ours(ours("cpu", **wrong)), reference("EXACT_ROWWISE_ADAGRAD")
    assert (found.rows - expected.rows).abs().max() > 100 * TOLERANCE
    assert (found.outputs - expected.outputs).abs().max() > 100 * TOLERANCE


def test_unpooled_lookups_match_for_twenty_steps(device):
    import torchrec

    configs = [
        torchrec.EmbeddingConfig(table.rows, table.dim, name, feature_names=table.features)
        for name, table in EQUAL_DIMS.items()
    ]
    theirs = torchrec.EmbeddingCollection(configs)
    theirs.load_state_dict({f"embeddings.{n}.weight": w for n, w in first_rows(EQUAL_DIMS).items()})
    module = ours(device, tables=EQUAL_DIMS, kind=heterps.EmbeddingCollection)

    def forward(module, padded):
        def outputs(batch):
            out = module(batch)
            for feature in FEATURES:
                assert out[feature].lengths().tolist() == batch[feature].lengths().tolist()
            cut = getattr(out["history"], padded)(3).flatten(0, 1)
            return torch.cat([*(out[feature].values() for feature in FEATURES), cut])

        return outputs

    optimizer = torchrec.optim.RowWiseAdagrad(theirs.parameters(), LR, eps=EPS)
    assert_same_training(
        train(forward(module, "to_padded"), heterps.Optimizer(module), lambda: all_rows(module)),
        train(forward(theirs, "to_padded_dense"), optimizer, theirs.parameters),
    )


@pytest.mark.parametrize("name", ["DLRM", "DLRM_DCN", "DeepFM"])
def test_a_torchrec_model_trains_alike_with_its_tables_swapped(device, name):
    from torchrec.models import deepfm, dlrm
    from torchrec.optim import RowWiseAdagrad

    bags = torchrec_bags(tables=EQUAL_DIMS)
    theirs = {
        "DLRM": lambda: dlrm.DLRM(bags, 4, [8], [16, 1]),
        "DLRM_DCN": lambda: dlrm.DLRM_DCN(bags, 4, [8], [16, 1], 1, 4),
        "DeepFM": lambda: deepfm.SimpleDeepFMNN(4, bags, 16, 8),
    }[name]()
    model, dense = copy.deepcopy(theirs).to(device), torch.rand(SAMPLES, 4)
    model.sparse_arch.embedding_bag_collection = module = ours(device, tables=EQUAL_DIMS)
    optimizer = heterps.Optimizer(model, dense=torch.optim.SGD(model.parameters(), 0.002))
    found = train(lambda b: model(dense.to(device), b), optimizer, lambda: all_rows(module))

    tables = RowWiseAdagrad(bags.parameters(), LR, eps=EPS)
    others = [p for name, p in theirs.named_parameters() if "embedding_bags" not in name]
    optimizer = torch.optim.SGD(others, 0.002)
    optimizer.register_step_post_hook(lambda *_: (tables.step(), tables.zero_grad()))
    assert_same_training(found, train(lambda b: theirs(dense, b), optimizer, bags.parameters))


def test_the_output_reads_as_a_keyed_tensor_and_converts_to_one():
    from torchrec import KeyedTensor

    out, expected = ours("cpu")(batch_of(0)), torchrec_bags()(batch_of(0))
    assert (out.keys(), out.length_per_key()) == (expected.keys(), expected.length_per_key())
    assert_close(out.to_dict(), expected.to_dict())
    assert_close(out["history"], expected["history"])
    converted = KeyedTensor(out.keys(), out.length_per_key(), out.values())
    for groups in ([["history", "user"], ["item"]], [["item", "user"], ["item"]]):
        found = KeyedTensor.regroup([converted], groups)
        assert_close(found, KeyedTensor.regroup([expected], groups))
        assert all(part.requires_grad for part in found)


def test_weights_are_used_where_torchrec_needs_is_weighted(device):
    batch = batch_of(0, weighted=True)
    found = ours(device)(batch).values().cpu()
    assert_close(found, torchrec_bags(weighted=True)(batch).values())
    assert (found - torchrec_bags(weighted=False)(batch).values()).abs().max() > FAR


def test_a_weighted_mean_has_its_true_gradient_which_fbgemm_does_not_divide(device):
    from torchrec import KeyedJaggedTensor

    keys, weights, lengths = torch.tensor([0, 1]), torch.tensor([2.0, 3.0]), torch.tensor([2, 0, 0])
    batch, start = KeyedJaggedTensor(FEATURES, keys, weights, lengths), first_rows()["user"][:2]
    module, fused = ours(device, rules.SGD(LR), "mean"), fbgemm_bags("EXACT_SGD", "mean")
    for out in (module(batch).values(), fused(keys, batch.offsets(), weights)):
        assert_close(out[0, :8], weights @ start / 2)
        out.sum().backward()
    heterps.Optimizer(module).step()
    assert_close(all_rows(module)[0][:2], start - LR * weights[:, None] / 2)
    assert_close(fused.split_embedding_weights()[0][:2], start - LR * weights[:, None])
    with pytest.raises(NotImplementedError, match="only supported for mode='sum'"):
        torchrec_bags("mean", weighted=True)(batch)


def test_prefetched_batches_train_to_the_same_bits(device):
    plain, ahead = ours(device), ours(device)
    batches = [batch_of(step, weighted=True) for step in range(4)]
    for module, each in ((plain, batches), (ahead, ahead.prefetching(batches))):
        optimizer = heterps.Optimizer(module)
        for batch in each:
            module(batch).values().square().sum().backward()
            optimizer.step()
    assert_same_bits(copied_state(ahead), copied_state(plain))


def strided(strides, inverse=None):
    """Bags of one key each."""
    from torchrec import KeyedJaggedTensor

    bags = sum(map(sum, strides)) if strides else 6
    return KeyedJaggedTensor(
        FEATURES,
        torch.arange(bags),
        lengths=torch.ones(bags, dtype=torch.int32),
        stride_per_key_per_rank=strides,
        inverse_indices=inverse and (FEATURES, torch.tensor(inverse)),
    )


VARIABLE = {
    "strides whose sum divides evenly": ([[1], [2], [3]], None),
    "strides whose sum does not": ([[1], [3], [3]], None),
    "strides and inverse": ([[1], [2], [3]], [[0, 0, 0], [0, 1, 0], [2, 1, 0]]),
    "equal strides and inverse": ([[2], [2], [2]], [[1, 0], [0, 0], [0, 1]]),
    "inverse alone": (None, [[1, 0], [0, 0], [0, 1]]),
}


@pytest.mark.parametrize("kind", [heterps.EmbeddingBagCollection, heterps.EmbeddingCollection])
@pytest.mark.parametrize("case", VARIABLE)
def test_a_batch_whose_bags_are_not_its_samples_is_refused(device, kind, case):
    module = kind([TableConfig("t", 4, features=FEATURES)], device=device)
    for call in (module, module.prefetch):
        with pytest.raises(ValueError, match=r"(strides|inverse_indices).*one bag for each sample"):
            call(strided(*VARIABLE[case]))
    assert module.comm.size("t") == 0


@pytest.mark.parametrize("strides", [[[2], [2], [2]], [[1, 2], [2, 1], [3, 0]]])
def test_variable_strides_that_are_all_equal_are_read(device, strides):
    batch = strided(strides)
    assert batch.variable_stride_per_key()
    assert_close(ours(device)(batch).values(), torchrec_bags()(batch).values())
