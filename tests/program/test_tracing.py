"""A traced forward gives the model's results on inputs of other sizes, or is refused."""

import dataclasses
import enum
import functools
import gc
import math
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from jobs import on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint import tree
from heterps.checkpoint.reader import open_checkpoint
from heterps.checkpoint.tools.chain import open_all
from heterps.checkpoint.tools.diff import compare
from heterps.engine.front import engine_of
from heterps.errors import ServerError
from heterps.nn.flatten import flatten_inputs
from heterps.program.graph import Graph
from heterps.program.runner import Runner
from heterps.program.tracing import trace
from heterps.serving.catalog import Catalog
from heterps.serving.model_lookups import ModelLookups, described
from heterps.serving.program_scorer import ProgramScorer
from heterps.serving.settings import Limits

NORMAL = heterps.Normal(0, 1)
KEYS = torch.arange(40) * 2**56 - 7


class Zoo(nn.Module):
    """Its forward is any function of it and of one batch."""

    def __init__(self, function, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        tables = [
            TableConfig("user", 8, init=NORMAL),
            TableConfig("item", 8, features=["item", "tags"], pooling="mean", init=NORMAL),
        ]
        self.bags = heterps.EmbeddingBagCollection(tables, device=device)
        self.items = heterps.Embedding(8, name="item", share=self.bags)
        each = [TableConfig("item", 8, features=["tags", "history"])]
        self.each = heterps.EmbeddingCollection(each, share=self.bags)
        clicked = [TableConfig("shop", 2, rule=rules.Ctr(), pooling="cvm")]
        self.shops = heterps.EmbeddingBagCollection(clicked, share=self.bags)
        for name in ("user", "item"):
            self.bags.comm.pull_sparse(name, KEYS[:30])
        ones = torch.ones(30)
        self.bags.comm.push_sparse("shop", KEYS[:30], torch.randn(30, 3), click=ones)
        self.mlp = nn.Sequential(
            nn.Linear(27, 6),
            nn.BatchNorm1d(6),
            nn.ReLU(inplace=True),
            nn.Dropout(),
            nn.Linear(6, 1),
        )
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1
        )
        self.gru, self.conv = nn.GRU(8, 3, batch_first=True), nn.Conv1d(8, 2, 1)
        self.positions, self.small_bags = nn.Embedding(12, 8), nn.EmbeddingBag(12, 2)
        self.gate = nn.Parameter(torch.zeros(8))
        self.register_buffer("scale", torch.rand(8), persistent=False)
        self.to(device)
        self.pairs = torch.triu_indices(3, 3, 1, device=device)

    def forward(self, batch):
        return self.function(self, batch)


def batch_of(rows, length, seed=0, tags=3):
    generator = torch.Generator().manual_seed(seed)

    def keys(*shape):
        return KEYS[torch.randint(len(KEYS), shape, generator=generator)]

    lengths = torch.randint(tags + 1, (rows,), generator=generator)
    count = int(lengths.sum())
    return {
        "user": keys(rows),
        "item": keys(rows),
        "history": keys(rows, length),
        "tags": (keys(count), lengths, torch.rand(count, generator=generator)),
        "numbers": torch.randn(rows, 3, generator=generator),
        "slot": torch.randint(12, (rows, 2), generator=generator),
    }


def only(names, batch, device="cpu"):
    chosen = {name: batch[name] for name in names.split()}
    return torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), chosen)


def scorer_of(path, model, limits=Limits()):  # noqa: B008
    with open_checkpoint(path) as checkpoint:
        graph = Graph.from_stored(checkpoint.value(checkpoint.manifest.program))
        dense, catalog = (
            checkpoint.value(checkpoint.manifest.dense),
            Catalog(checkpoint, "all", False),
        )
    lookups = ModelLookups(engine_of(model.bags.comm))

    def lookup(read):
        return functools.partial(lookups.look_up, described(read, catalog))

    return ProgramScorer(graph, dense, model.bags.device, lookup, limits)


def prepared(scorer, batch):
    inputs = {name: t.cpu().numpy() for name, t in flatten_inputs({"batch": batch}).items()}
    return scorer.prepare(inputs, Limits())


def dlrm(m, b):
    rows = m.bags(b).values()
    vectors = rows.view(len(rows), 3, 8)
    dots = (vectors @ vectors.mT)[:, m.pairs[0], m.pairs[1]]
    return (m.mlp(torch.cat([rows, b["numbers"].nan_to_num()], 1)) + dots.sum(1, True)).squeeze()


def transformer(m, b):
    history = b["history"][:, -5:]
    rows = m.items(history) + m.positions(torch.arange(history.shape[1], device=history.device))
    mask = torch.zeros_like(history, dtype=torch.bool)
    mask[:, 1:] = history[:, 1:] < 0
    last = m.encoder(rows, src_key_padding_mask=mask)[:, 0]
    return {"score": (last * m.items(b["item"])).sum(1) / math.sqrt(8), "state": last}


def last_of_causal(m, b):
    rows, slots = m.items(b["history"]), b["slot"][:, 0]
    mask = nn.Transformer.generate_square_subsequent_mask(rows.shape[1], rows.device)
    own = torch.arange(len(rows), device=rows.device)
    last = m.encoder(rows, mask)[own, (slots + 0 * b["history"][:, 0]) % rows.shape[1]]
    return torch.einsum("bd,d,bd->b", last, m.scale, m.items(b["item"]))


def recurrent(m, b):
    rows = m.items(b["history"])
    return m.gru(rows)[0][:, -1], m.conv(rows.mT).amax(2) / rows.shape[1] ** 0.5


def padded(m, b):
    rows = m.each(b)
    tags = rows["tags"]
    return (tags.to_padded(2).sum(1) + rows["history"].to_padded(3)[:, 0]) * tags.lengths()[:, None]


def in_place(m, b):
    rows = m.items(b["item"])
    out = torch.empty(rows.shape[0], 9, device=rows.device)
    out[:, :8] = rows * m.scale
    out[:, 8] = torch.tensor(2.0)
    offsets = torch.tensor([1.0] * 9, device=rows.device)
    offsets *= 2
    out[b["item"] > 0] = 1
    return out.add_(offsets).double()


def packed(m, b):
    keys, ones = (
        torch.stack([b["item"], b["user"], b["item"]]).flatten(),
        torch.ones_like(b["user"]),
    )
    batch = heterps.SparseBatch(["tags", "user", "item"], keys, ones.repeat(3))
    return m.bags(batch)["tags"] + m.shops({"shop": b["user"]}, click=None).values().sum(1, True)


def by_value(m, b):
    keys, lengths, _ = b["tags"]
    rows = m.items(keys) * m.items(b["item"]).repeat_interleave(lengths, 0)
    return rows[keys > 0].sum(0) + m.items(b["history"])[:, : lengths.max().item()].sum((0, 1))


def among_candidates(m, b):
    rows = m.items(b["item"])
    return rows + m.gate * F.scaled_dot_product_attention(*[rows[None]] * 3)[0]


def in_bfloat16(m, b):
    with torch.autocast(m.gate.device.type, torch.bfloat16), torch.no_grad():
        return m.encoder.layers[0].linear1(m.items(b["item"]))


FORWARDS = [
    (dlrm, "user item tags numbers", True),
    (transformer, "history item", True),
    (recurrent, "history", True),
    (padded, "tags history", True),
    (in_place, "item", True),
    (packed, "user item", False),
    (in_bfloat16, "item", True),
    (lambda m, b: m.small_bags(b["slot"]) + F.one_hot(b["slot"], 12).sum(2), "slot", None),
    (by_value, "tags item history", False),
    (among_candidates, "item", False),
    (last_of_causal, "history item slot", True),
    (lambda m, b: m.items(b["item"][b["item"] > 0]).sum(0), "item", False),
    (lambda m, b: m.items(b["item"]).softmax(0), "item", False),
    (lambda m, b: m.items(b["item"]) * (b["slot"][:, :1] / b["slot"].max()), "item slot", False),
    (lambda m, b: m.items(b["item"]) / len(b["item"]), "item", False),
    (
        lambda m, b: m.gate * torch.arange(len(b["item"]), device=m.gate.device)[:, None],
        "item",
        False,
    ),
]


@pytest.mark.parametrize(
    ("function", "names", "together"), FORWARDS, ids=[f"{f.__name__}-{n}" for f, n, _ in FORWARDS]
)
def test_a_program_gives_the_models_results(
    function, names, together, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # It depends on a batch's size.
    model = Zoo(function, device)
    heterps.save(tmp_path, model, example=(only(names, batch_of(4, 3), device),))
    assert model.training
    scorer = scorer_of(tmp_path, model)
    shapes = [(1, 1, 1, 3), (3, 9, 2, 0), (20, 2, 3, 3), (1, 2, 5, 3), (2, 2, 6, 0)]
    batches = [only(names, batch_of(*shape), device) for shape in shapes]
    requests = [prepared(scorer, batch) for batch in batches]
    results = [scorer.score([request])[0] for request in requests]
    assert together is None or (requests[2].group is not None) == together
    if requests[2].group is not None:
        assert len({request.group for request in requests[2:]}) == 1
        results[2:] = scorer.score(requests[2:])
    for batch, found in zip(batches, results, strict=True):
        expected = model.eval()(batch)
        expected = flatten_inputs(expected if isinstance(expected, dict) else {"output": expected})
        assert list(found) == list(expected)
        for name, tensor in expected.items():
            own = torch.from_numpy(found[name]).to(tensor.dtype)
            torch.testing.assert_close(own, torch.atleast_1d(tensor.detach().cpu()))


MIXING = {
    "seen": lambda m, x, k: torch.isin(k[:, 0], k[:, 1:]),
    "neighbour": lambda m, x, k: k == k.roll(1, 0),
    "flat neighbour": lambda m, x, k: k == k.roll(1),
    "pairs": lambda m, x, k: (k[:, None, 0] == k[None, :, 0]).float().mean(1),
    "rank": lambda m, x, k: x[:, 0, 0].argsort().argsort() < 50,
    "scrambled": lambda m, x, k: x.transpose(0, 1).reshape(x.shape),
    "shifted": lambda m, x, k: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "triangle": lambda m, x, k: x[:, 0].tril(),
    "time first": lambda m, x, k: m.gru(x.transpose(0, 1))[0].transpose(0, 1),
    "row by data": lambda m, x, k: x[k[:, 0] % 2],
    "gathered": lambda m, x, k: k.gather(0, k % 2),
    "summed": lambda m, x, k: torch.einsum("bld,cld->cl", x, x),
    "statistics": lambda m, x, k: F.batch_norm(x[:, 0], None, None, training=True),
    "written": lambda m, x, k: (x[0].zero_(), x)[1],
    "bags across rows": lambda m, x, k: m.shops({"shop": k.T}).values().sum() + x,
}


@pytest.mark.parametrize("name", MIXING)
def test_requests_are_not_joined_where_a_row_meets_others(name):
    model = Zoo(lambda m, k: MIXING[name](m, m.items(k), k))
    example = (batch_of(4, 3)["history"],)
    assert trace(model, example, model.state_dict(), torch.device("cpu")).rows is None


@dataclasses.dataclass
class Inputs:
    features: heterps.SparseBatch
    numbers: torch.Tensor
    scale: float = 2.0


def as_inputs(batch):
    ones = torch.ones_like(batch["user"])
    keys, lengths, weights = batch["tags"]
    parts = (batch["user"], keys, batch["item"]), (ones, lengths, ones), (ones, weights, ones)
    features = heterps.SparseBatch(["user", "tags", "item"], *map(torch.cat, parts))
    return Inputs(features, batch["numbers"])


def test_keys_that_are_members_of_an_enum_name_inputs_by_their_values(tmp_path):
    model = Zoo(lambda m, b: m.bags(b).values() + m.bags(b["packed"]).values())
    plain = batch_of(5, 1)
    plain["packed"] = packed = as_inputs(plain).features
    key = enum.Enum("Key", {name.upper(): name for name in plain}, type=str)
    given = {key(name): value for name, value in plain.items()}
    tensors = packed.values(), packed.lengths(), packed.weights_or_none()
    given[key.PACKED] = heterps.SparseBatch([*map(key, packed.keys())], *tensors)
    assert list(flatten_inputs({"batch": given})) == list(flatten_inputs({"batch": plain}))
    expected = model(given).detach().cpu()
    heterps.save(tmp_path, model, example=(given,))
    scorer = scorer_of(tmp_path, model)
    (found,) = scorer.score([prepared(scorer, plain)])
    torch.testing.assert_close(torch.from_numpy(found["output"]), expected)


def test_one_row_is_repeated_in_a_sparse_batch_from_an_example_of_one_row(tmp_path):
    model = Zoo(
        lambda m, b: b.scale * m.mlp(torch.cat([m.bags(b.features).values(), b.numbers], 1))
    )
    heterps.save(tmp_path, model, example=(as_inputs(batch_of(1, 1, seed=1)),))
    scorer, user, batch = scorer_of(tmp_path, model), batch_of(1, 1, seed=1), batch_of(5, 1)
    assert len(user["tags"][0])
    inputs = flatten_inputs({"batch": as_inputs(batch)})
    inputs |= {
        k: v for k, v in flatten_inputs({"batch": as_inputs(user)}).items() if "item" not in k
    }
    del inputs["batch.scale"]
    request = scorer.prepare({name: t.numpy() for name, t in inputs.items()}, Limits())
    repeated = torch.utils._pytree.tree_map(lambda tensor: torch.cat([tensor] * 5), user)
    expected = model.eval()(as_inputs(repeated | {"item": batch["item"]})).detach()
    for found in scorer.score([request, request]):
        torch.testing.assert_close(torch.from_numpy(found["output"]), expected)


@pytest.mark.parametrize(
    ("function", "example", "taken", "refused"),
    [
        (lambda x: x.sum(1) * (1 if 6 - x.shape[1] > 0 else 2), (4, 3), (1, 5), (2, 6)),
        (lambda x: x.sum(1) if x.shape[1] else x.new_ones(len(x), 8), (4, 3), (1, 1), (2, 0)),
        (lambda x: x.sum(1).topk(min(10, len(x)), 0)[0], (8, 3), (9, 1), (11, 3)),
        (lambda x: x.sum(1) * (2 if len(x) == 1 else 1), (1, 3), (1, 5), (2, 3)),
        (lambda x: x.squeeze(0).sum(0) / x.squeeze(0).shape[0], (1, 3), (1, 5), (2, 3)),
        (lambda x: x.squeeze(1).sum(1), (4, 3), (1, 2), (2, 1)),
        (lambda x: x.tensor_split(2, 1)[0], (4, 4), (3, 6), (2, 3)),
        (lambda x: torch.einsum("bld,bmd,bme->ble", x, x, x), (4, 3), (1, 5), (1, 25_000)),
    ],
)
def test_sizes_for_which_the_program_does_not_hold_are_refused(
    function, example, taken, refused, tmp_path
):
    model = Zoo(lambda m, b: function(m.items(b["history"])))
    heterps.save(tmp_path, model, example=(only("history user", batch_of(*example)),))
    scorer = scorer_of(tmp_path, model)
    assert [given.name for given in scorer.inputs] == ["batch.history"]
    for batch in (only("history user", batch_of(*example)), only("history", batch_of(*taken))):
        (found,) = scorer.score([prepared(scorer, batch)])
        torch.testing.assert_close(torch.from_numpy(found["output"]), model.eval()(batch).detach())
    with pytest.raises(ServerError, match=r"holds only where|give \[1, -1\]|--max-reply"):
        prepared(scorer, only("history", batch_of(*refused)))


class Prepared(Zoo):
    """It computes something in `eval()`, and its weights have other names in its state."""

    def __init__(self):
        super().__init__(lambda m, b: m.layer(m.items(b["item"]) @ m.transposed))
        self.square = nn.Parameter(torch.rand(8, 8))
        self.layer = checkpoint_wrapper(nn.utils.parametrizations.weight_norm(nn.Linear(8, 2)))

    def train(self, mode=True):
        self.transposed = None if mode else self.square.T
        return super().train(mode)


def test_a_program_has_the_work_of_eval_and_reads_all_weights_from_the_dense_state(tmp_path):
    model, batch = Prepared(), only("item", batch_of(3, 1))
    heterps.save(tmp_path, model, example=(batch,))
    scorer = scorer_of(tmp_path, model)
    assert (scorer._graph.constants, scorer._graph.takes_other_weights) == ({}, True)
    (found,) = scorer.score([prepared(scorer, batch)])
    torch.testing.assert_close(torch.from_numpy(found["output"]), model.eval()(batch).detach())


def counting(m, b):
    m.scale[0] += 1
    return m.items(b["item"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda m, b: m.items(b["item"]) if b["item"].sum() > 0 else None,
            r"torch.where.*test_tracing.py:\d+",
        ),
        (lambda m, b: torch.stack([m.items(key) for key in b["item"]]), "a loop over rows"),
        (lambda m, b: F.dropout(m.items(b["item"])), "not among a program's operators"),
        (lambda m, b: b["item"].clone().data_ptr(), "Cannot access data pointer"),
        (counting, "changes one of the model's tensors"),
        (lambda m, b: [m.items(b["item"]), "text"], "must return a tensor"),
        (lambda m, b: m.bags(b), "lacks the feature 'user'"),
    ],
)
def test_a_forward_that_cannot_be_stored_leaves_the_old_checkpoint(function, message, tmp_path):
    model = Zoo(function)
    heterps.save(tmp_path, model)
    before, scale = (tmp_path / "manifest.json").read_bytes(), model.scale.clone()
    with pytest.raises(ValueError, match=message):
        heterps.save(tmp_path, model, example=(only("item", batch_of(3, 1)),))
    assert (tmp_path / "manifest.json").read_bytes() == before
    assert b"program" not in before
    assert torch.equal(model.scale, scale)
    assert "len" not in globals()


@pytest.mark.parametrize("rows", [1, 3])
def test_a_tensor_that_a_save_leaves_in_a_cache_is_refused_and_a_real_one_is_stored(rows, tmp_path):
    ramp = functools.cache(lambda: torch.arange(8.0))
    model, batch = Zoo(lambda m, b: m.items(b["item"]) + ramp()), only("item", batch_of(rows, 1))
    remedy = "no data is left from a save.*clear that, and run the model once"
    if rows > 1:  # One row is recorded twice, so its first save finds the tensor.
        heterps.save(tmp_path, model, example=(batch,))
    with pytest.raises(ValueError, match=remedy):
        heterps.save(tmp_path, model, example=(batch,))
    with pytest.raises(heterps.StateError, match=remedy):
        model(batch)
    ramp.cache_clear()
    expected = model.eval()(batch).detach()
    heterps.save(tmp_path, model, example=(batch,))
    scorer = scorer_of(tmp_path, model)
    (found,) = scorer.score([prepared(scorer, batch)])
    torch.testing.assert_close(torch.from_numpy(found["output"]), expected)


def test_a_recurrent_layer_is_recorded_without_the_addresses_that_cudnn_needs(
    monkeypatch, tmp_path
):
    def recurrent(m, b):
        m.gru.flatten_parameters()
        return m.gru(m.items(b["history"]))[0]

    model, batch = Zoo(recurrent), only("history", batch_of(3, 4))
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda m: m.weight_ih_l0.data_ptr())
    heterps.save(tmp_path, model, example=(batch,))
    scorer = scorer_of(tmp_path, model)
    (found,) = scorer.score([prepared(scorer, batch)])
    torch.testing.assert_close(torch.from_numpy(found["output"]), model.eval()(batch).detach())


def test_an_example_is_a_tuple_and_none_of_it_is_stored(tmp_path):
    model, batch = Zoo(dlrm), only("user item tags numbers", batch_of(3, 1))
    with pytest.raises(TypeError, match=r"example=\(batch,\)"):
        heterps.save(tmp_path, model, example=batch)
    with pytest.raises(TypeError, match="save the model"):
        heterps.save(tmp_path, model.bags.comm, example=(batch,))
    state = torch.get_rng_state()
    heterps.save(tmp_path, model, example=(batch,))
    assert torch.equal(torch.get_rng_state(), state)
    (file,) = tmp_path.glob("parts-*/program.safetensors")
    stored = tree.unpack(memoryview(bytearray(file.read_bytes())), torch.clone)
    assert [tensor.tolist() for tensor in stored["constants"].values()] == [model.pairs.tolist()]


def test_a_replaced_scorer_frees_its_weights_without_the_collector(tmp_path):
    model, batch = Zoo(dlrm), only("user item tags numbers", batch_of(3, 1))
    heterps.save(tmp_path, model, example=(batch,))
    gc.disable()
    try:
        scorer = scorer_of(tmp_path, model)
        scorer.score([prepared(scorer, batch)])
        weights = list(map(weakref.ref, scorer._runner._stored.values()))
        del scorer
        assert {weight() for weight in weights} == {None}
    finally:
        gc.enable()


def test_a_view_holds_where_another_device_gives_other_strides():
    model = Zoo(lambda m, x: (x + 1).view(-1))
    graph = trace(model, (torch.ones(3, 2),), {}, cpu := torch.device("cpu"))
    given, sizes = torch.rand(2, 3).T, dict(zip(graph.inputs[0].shape, (3, 2), strict=True))
    (found,) = Runner(graph, {}, cpu, None, 2**20).run([given], sizes)
    assert torch.equal(found, given.flatten() + 1)


def test_diff_tells_programs_apart(tmp_path):
    model, example = Zoo(in_place), (only("item", batch_of(3, 1)),)
    for name, function in (("a", in_place), ("b", in_place), ("c", among_candidates)):
        model.function = function
        heterps.save(tmp_path / name, model, example=example)
    with open_all([tmp_path / name for name in "abc"]) as (a, b, c):
        assert ["another forward" in str(compare([a], [each], [])) for each in (b, c)] == [
            False,
            True,
        ]


@on_ranks(layouts=["2x1"], launchers=["torchrun"])
def test_ranks_save_a_program_under_ddp_and_fsdp2_and_all_hear_of_a_refusal(job, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, batch = Zoo(dlrm, job.device), only("user item tags numbers", batch_of(3, 1), job.device)
    with torch.no_grad():
        expected = model.eval()(batch)
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    heterps.save(tmp_path / "ddp", compiled, example=(batch,))
    with pytest.raises((ValueError, heterps.PeerError), match="lacks the feature"):
        heterps.save(tmp_path / "refused", model, example=(only("item", batch),))
    fully_shard(model.mlp, mesh=init_device_mesh(job.device, (job.size,)))
    heterps.save(tmp_path / "fsdp", model, example=(batch,))
    for name in ("ddp", "fsdp"):
        scorer = scorer_of(tmp_path / name, model)
        assert [weight.name for weight in scorer._graph.weights][:2] == [
            "mlp.0.weight",
            "mlp.0.bias",
        ]
        with scorer._runner.reading(lambda _: lambda batch: model.bags(batch).values()):
            (found,) = scorer.score([prepared(scorer, batch)])
        torch.testing.assert_close(torch.from_numpy(found["output"]), expected.cpu())


def test_another_thread_runs_its_modules_during_a_trace(tmp_path):
    seen = []

    def beside(m, b):
        thread.start()
        thread.join()
        return m.items(b["item"])

    def run():  # A copy of the model shares the thread, and so this uses the real modules.
        seen.extend((model.mlp[4](torch.ones(2, 6)), other(KEYS)))

    other = heterps.Embedding(2, name="other", init=NORMAL, device="cpu")
    model, thread = Zoo(beside), threading.Thread(target=run)
    heterps.save(tmp_path, model, example=(only("item", batch_of(3, 1)),))
    assert torch.equal(seen[0], model.mlp[4](torch.ones(2, 6)))
    assert seen[0].requires_grad
    assert seen[1].any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, b: m.positions(b["slot"]), "index 12 is out of range"),
        (lambda m, b: m.small_bags(b["slot"]), "index 12 is out of range"),
        (lambda m, b: m.scale[None][:, b["slot"]], "index 12 is out of range for a size of 8"),
        (lambda m, b: b["slot"].gather(1, b["slot"]), "index 12 is out of range for a size of 2"),
        (lambda m, b: b["slot"].repeat_interleave(b["slot"][:, 0] * 10**6, 0), "--max-reply"),
        (lambda m, b: ((b["slot"] // 12) << 63).fmod(1 - b["slot"] // 6), "least integer"),
        (lambda m, b: torch.zeros(b["slot"].max().item() * 10**9), "--max-reply"),
    ],
)
def test_a_request_cannot_reach_a_kernels_assertion_or_all_memory(
    function, message, device, tmp_path
):
    model = Zoo(function, device)
    heterps.save(tmp_path, model, example=({"slot": torch.zeros(3, 2, dtype=torch.long)},))
    scorer = scorer_of(tmp_path, model)
    with pytest.raises(ServerError, match=message):
        scorer.score([prepared(scorer, {"slot": torch.full((2, 2), 12)})])
    assert scorer.score([prepared(scorer, {"slot": torch.zeros(2, 2, dtype=torch.long)})])
