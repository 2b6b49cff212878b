"""`unknown_key`: keys with no row read its row, and those that await admission train it."""

import copy
import dataclasses
import pickle
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch
from helpers import assert_same_bits, copied_state, table_state
from jobs import on_ranks
from tier_helpers import storage_over, tiers
from torch.testing import assert_close
from typer.testing import CliRunner

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint.tools.verify import problems_of
from heterps.cli import app

UNKNOWN, PADDING, VOCABULARY, DIM = 1, 0, 120, 4
SGD, INIT = rules.SGD(lr=0.5), heterps.Uniform(-1, 1)


def config(name="t", **options):
    usual = {"rule": SGD, "init": INIT, "unknown_key": UNKNOWN, "padding_key": PADDING}
    return TableConfig(name, DIM, **usual | options)


def initial(keys, name="t"):
    plain = config(name, unknown_key=None)
    return heterps.HashTable(plain, device="cpu").pull(torch.as_tensor(keys))


def skewed(*shape, generator=None):
    return (torch.rand(shape, generator=generator) ** 2 * VOCABULARY).long()


class Admission:
    """Which keys have a row, by the rule of docs/lifecycle.md."""

    def __init__(self, after):
        self.after, self.counts = after, Counter()

    @property
    def admitted(self):
        counted = {key for key, count in self.counts.items() if count >= self.after}
        return sorted((counted | {UNKNOWN}) - {PADDING})

    @property
    def waiting(self):
        kept = {*self.admitted, PADDING}
        return {key: count for key, count in self.counts.items() if key not in kept}

    def mapped(self, keys):
        return keys.where(torch.isin(keys, torch.tensor([*self.admitted, PADDING])), UNKNOWN)

    def step(self, keys):
        self.counts.update(keys.flatten().tolist())

    def assert_state(self, state):
        assert state["tables.t.keys"].tolist() == self.admitted
        keys, usage = state["tables.t.waiting_keys"], state["tables.t.waiting_usage"]
        assert dict(zip(keys.tolist(), usage[:, 1].tolist(), strict=True)) == self.waiting


def follow_the_twin(device, rank=0, ranks=1, prefetches=False, **place):
    """Weighted means, in one or two micro-batches; some steps are clipped, and one is skipped."""
    rule = rules.Adagrad(lr=0.3, eps=1e-8, initial_accumulator=0.1)
    tables = [config(rule=rule, admit_after=3, pooling="mean"), config("other", unknown_key=None)]
    module = heterps.EmbeddingBagCollection(tables, device=device, **place)
    optimizer, admission = heterps.Optimizer(module), Admission(3)
    twin = torch.nn.Embedding.from_pretrained(initial(range(VOCABULARY)), False, PADDING)
    twin_optimizer = torch.optim.Adagrad(twin.parameters(), 0.3, 0, 0, 0.1, 1e-8)
    lengths, columns = torch.full((6,), 3), torch.arange(1.0, DIM + 1)
    for step in range(8):
        keys = skewed(1 + step % 2, ranks, 6, 3)
        weights = torch.rand(keys.shape, requires_grad=True)
        divisors = (keys != PADDING).sum(3, keepdim=True).clamp(min=1)
        expected = (twin(admission.mapped(keys)) * weights[..., None]).sum(3) / divisors
        ((expected * columns).square().sum() / ranks).backward()
        for micro, own in enumerate(keys[:, rank]):
            own_weights = weights[micro, rank].detach().flatten().requires_grad_()
            batch = {"t": (own.flatten(), lengths, own_weights), "other": own[:, 0]}
            with torch.no_grad():
                preview = module(batch)["t"]
            if prefetches:
                module.prefetch(batch)
            out = module(batch)["t"]
            assert_same_bits(preview, out)
            assert_close(out.cpu(), expected[micro, rank])
            (out.cpu() * columns).square().sum().backward()
            assert_close(own_weights.grad, ranks * weights.grad[micro, rank].flatten())
        if step % 4 > 1:
            norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            assert_close(optimizer.clip_grad_norm_(0.5).cpu(), norm)
        if step != 5:
            optimizer.step(), twin_optimizer.step(), admission.step(keys)
        optimizer.zero_grad(), twin_optimizer.zero_grad()
        admission.assert_state(state := module.state_dict())
        assert_close(state["tables.t.vector"].cpu(), twin.weight[admission.admitted].detach())
    assert len(admission.admitted) > 10 < len(admission.waiting)

    every = torch.arange(VOCABULARY)
    expected = twin(admission.mapped(every)).detach()
    values, found = module.comm.find("t", every)
    assert every[found.cpu()].tolist() == admission.admitted
    assert_close(values.cpu(), expected)
    assert_same_bits(module.comm.pull_sparse("t", every), values)
    assert_same_bits(module.eval()({"t": every, "other": every})["t"], values)
    admission.assert_state(module.state_dict())
    return copied_state(module)


def test_waiting_keys_train_the_unknown_row_as_in_a_twin_that_maps_them(device, row_order):
    follow_the_twin(device)


@on_ranks(launchers=["torchrun"])
def test_ranks_follow_the_twin_with_the_same_bits_whether_they_prefetch_or_not(job):
    states = []
    for prefetches in (False, True):
        torch.manual_seed(0)
        states.append(follow_the_twin(job.device, job.rank, job.size, prefetches, group=job.group))
    assert_same_bits(*states)


def follow_a_plain_table(device, options, rank=0, ranks=1, **place):
    """Pushes, beside a table that has no unknown key and is given the mapped keys."""
    gated = config(admit_after=2, **options)
    plain = dataclasses.replace(gated, admit_after=1, unknown_key=None)
    ours, theirs = (heterps.HeterComm([c], device=device, **place) for c in (gated, plain))
    admission, generator = Admission(2), torch.Generator().manual_seed(0)
    for _ in range(5):
        keys = skewed(ranks, 40, generator=generator)
        own, mapped = keys[rank], admission.mapped(keys[rank])
        values = ours.pull_sparse("t", own)
        assert_same_bits(values, theirs.pull_sparse("t", mapped))
        grads = values.cpu() + own[:, None] / 64
        clicks = {"click": own % 2} if isinstance(gated.rule, rules.Ctr) else {}
        ours.push_sparse("t", own, grads, **clicks)
        theirs.push_sparse("t", mapped, grads, **clicks)
        admission.step(keys)
    theirs.pull_sparse("t", torch.tensor(admission.admitted))
    found, expected = table_state(ours, "t"), table_state(theirs, "t")
    assert_same_bits({name: found[name] for name in expected}, expected)


CTR = {"rule": rules.Ctr(embedx_threshold=1), "init": heterps.Uniform()}


@pytest.mark.parametrize("options", [{"rule": rules.Adam(), "dtype": torch.bfloat16}, CTR])
def test_pushes_have_the_bits_of_a_table_that_is_given_the_mapped_keys(device, options):
    follow_a_plain_table(device, options)


@on_ranks(layouts=["2x2"], routes=["direct"], launchers=["torchrun"])
def test_pushes_over_ranks_bring_show_and_click_and_allow_compression(job):
    follow_a_plain_table(job.device, CTR, job.rank, job.size, group=job.group, compression="int16")


def test_cvm_pools_the_show_and_click_of_the_unknown_row(device):
    gated = config(admit_after=2, pooling="cvm", **CTR)
    plain = dataclasses.replace(gated, admit_after=1, unknown_key=None)
    modules = [heterps.EmbeddingBagCollection([each], device=device) for each in (gated, plain)]
    optimizers, admission = list(map(heterps.Optimizer, modules)), Admission(2)
    for keys in skewed(4, 10, 3):
        given, click = (keys, admission.mapped(keys)), keys[:, 0] % 2
        outs = [m({"t": own}, click=click)["t"] for m, own in zip(modules, given, strict=True)]
        assert_same_bits(*outs)
        for out, optimizer in zip(outs, optimizers, strict=True):
            (out - 1).square().sum().backward()
            optimizer.step()
        admission.step(keys)
    assert outs[0][:, 0].all()


def test_tiers_and_prefetching_change_no_bit(device, tmp_path):
    table = TableConfig("t", 128, admit_after=2, unknown_key=-1, max_rows=2500)
    storages = storage_over("host+disk", tmp_path), None
    modules = [heterps.EmbeddingBagCollection([table], device=device, storage=s) for s in storages]
    optimizers = list(map(heterps.Optimizer, modules))
    batches = [{"t": keys} for keys in torch.randint(4000, (40, 150, 2))]
    for batch in modules[0].prefetching(batches):
        outs = [module(batch)["t"] for module in modules]
        assert_same_bits(*outs)
        for out, optimizer in zip(outs, optimizers, strict=True):
            (out - 1).square().sum().backward()
            optimizer.step()
    assert all(tiers(modules[0], "rows").values())
    assert_same_bits(*(module.comm.find("t", torch.arange(500)) for module in modules))
    assert_same_bits(*map(copied_state, modules))


def embedding(device, **options):
    usual = {"rule": SGD, "init": INIT, "unknown_key": UNKNOWN, "admit_after": 2}
    module = heterps.Embedding(DIM, name="t", device=device, **usual | options)
    return module, heterps.Optimizer(module)


def keys_of(module):
    state = table_state(module, "t")
    return state["keys"].tolist(), state["waiting_keys"].tolist()


def test_only_training_makes_the_unknown_row_and_reads_give_zeros_until_then(device):
    (module, _), key = embedding(device), torch.tensor([7])
    assert not module.eval()(key).any()
    assert not module.comm.find("t", key)[0].any()
    with torch.no_grad():
        assert_same_bits(module.train()(key), initial([UNKNOWN]))
    assert keys_of(module) == ([], [])
    assert_same_bits(module(key), initial([UNKNOWN]))
    assert keys_of(module) == ([UNKNOWN], [])


def test_a_gradient_goes_to_the_row_that_forward_read(device):
    """A gradient of zero would decay the row that the key has gained meanwhile."""
    module, optimizer = embedding(device, rule=rules.SGD(lr=0.5, weight_decay=0.5))
    early = module(torch.tensor([7]))
    module(torch.tensor([7, 7])).sum().backward()
    optimizer.step()
    assert keys_of(module) == ([UNKNOWN, 7], [])
    early.sum().backward()
    optimizer.step()
    unknown = (initial([UNKNOWN]) * 0.75 - 1) * 0.75 - 0.5
    assert_close(table_state(module, "t")["vector"].cpu(), torch.cat((unknown, initial([7]))))


def test_a_row_that_is_erased_before_its_gradient_comes_is_made_afresh(device, tmp_path):
    (module, optimizer), key = embedding(device), torch.tensor([7])
    module.comm.build_ps("t", key, torch.ones(1, DIM))
    early = module(key)
    module.comm.erase("t", key)
    module.comm.push_sparse("t", key, torch.zeros(1, DIM))
    assert keys_of(module) == ([UNKNOWN], [7])
    (early + module(key)).sum().backward()
    optimizer.step()
    assert keys_of(module) == ([UNKNOWN, 7], [])
    assert_close(table_state(module, "t")["vector"].cpu(), initial([UNKNOWN, 7]) - 0.5)
    heterps.save(tmp_path / "saved", module)
    assert not problems_of([tmp_path / "saved"])


def test_a_step_that_a_scaler_skips_counts_nothing_and_a_repeated_backward_counts_once(device):
    module, optimizer = embedding(device)
    scaler = torch.amp.GradScaler(device, init_scale=8.0)
    for factor, waiting in ((torch.inf, []), (1.0, [7])):
        loss = scaler.scale(module(torch.tensor([7])).sum() * factor)
        loss.backward(retain_graph=True), loss.backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert keys_of(module) == ([UNKNOWN], waiting)
    assert_close(table_state(module, "t")["vector"].cpu(), initial([UNKNOWN]) - 1)


@on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_rank_that_skips_backward_counts_none_of_its_keys(job):
    module, optimizer = embedding(job.device, group=job.group)
    out = module(torch.arange(10, 20) + 10 * job.rank)
    if job.rank == 0:
        out.sum().backward()
    optimizer.step()
    state = module.state_dict()
    assert state["tables.t.waiting_keys"].tolist() == list(range(10, 20))
    assert_close(state["tables.t.vector"].cpu(), initial([UNKNOWN]) - 0.5 * 10 / 2)


def freeze_one_of_two(device, **place):
    module = heterps.EmbeddingBagCollection([config("a"), config("b")], device=device, **place)
    optimizer, known, new = heterps.Optimizer(module), torch.tensor([UNKNOWN]), torch.tensor([7])
    module({"a": known, "b": known}).values().sum().backward()
    optimizer.step()
    module.comm.freeze("a")
    out = module({"a": new, "b": new})
    assert_close(out["a"].cpu(), initial([UNKNOWN], "a") - 0.5)
    assert_same_bits(out["b"], initial([7], "b"))
    out.values().sum().backward()
    optimizer.step()
    assert_same_bits(module.comm.pull_sparse("a", new), out["a"])
    assert [module.comm.size(name) for name in "ab"] == [1, 2]


def test_with_no_admission_training_makes_rows_unless_the_table_is_frozen(device):
    freeze_one_of_two(device)


@on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_frozen_table_reads_its_unknown_row_over_ranks(job):
    freeze_one_of_two(job.device, group=job.group)


@pytest.mark.parametrize(
    "policy", [{"ttl_steps": 1}, {"max_rows": 4}, {"max_rows": 4, "eviction": "lfu"}, CTR]
)
def test_no_policy_removes_the_unknown_row(device, policy):
    """The key 2 is used just as much, and goes."""
    table = heterps.HashTable(config(**policy), device=device)
    table.pull(torch.tensor([UNKNOWN, 2]))
    for step in range(1, 6):
        keys = torch.arange(3).repeat(2) + 10 * step
        clicks = {"click": torch.ones(6)} if policy is CTR else {}
        table.push(keys, torch.ones_like(table.pull(keys)), **clicks)
    table.shrink()
    assert table.find(torch.tensor([UNKNOWN, 2]))[1].tolist() == [True, False]


def test_gradients_and_counts_go_along_to_a_copy_and_to_another_device(device):
    module, optimizer = embedding("cpu")
    module(torch.tensor([7, 8, 8])).sum().backward()
    module.to(device)
    optimizer.step()
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert keys_of(each) == ([UNKNOWN, 8], [7])
        assert_close(each.eval()(torch.tensor([9])).cpu(), initial([UNKNOWN]) - 1.5)


def test_a_checkpoint_keeps_its_unknown_key_and_may_gain_one(device, tmp_path):
    old, optimizer = embedding(device, unknown_key=None)
    old(torch.tensor([UNKNOWN, 7])).sum().backward()
    optimizer.step()
    heterps.save(tmp_path / "old", old)
    new, _ = embedding(device)
    heterps.load(tmp_path / "old", new)
    new(torch.tensor([7]))
    assert keys_of(new) == ([UNKNOWN], [7])
    heterps.save(tmp_path / "new", new)
    for other in (None, 5):
        with pytest.raises(heterps.CheckpointError, match="unknown_key=1, and the model has"):
            heterps.load(tmp_path / "new", embedding(device, unknown_key=other)[0])
    heterps.load(tmp_path / "new", old, strict=False)
    assert not old.eval()(torch.tensor([7])).any()


def test_a_bad_unknown_key_is_refused():
    assert TableConfig("t", 1, unknown_key=2**64 - 1).unknown_key == -1
    with pytest.raises(ValueError, match="is also the padding_key"):
        TableConfig("t", 1, unknown_key=2**64 - 1, padding_key=-1)
    with pytest.raises(TypeError, match="unknown_key"):
        TableConfig("t", 1, unknown_key="other")
    owner, _ = embedding("cpu")
    with pytest.raises(ValueError, match="unknown_key=5 differs from 1"):
        heterps.Embedding(DIM, name="t", unknown_key=5, share=owner)


@pytest.mark.slow
def test_a_compiled_graph_has_the_bits_of_eager_steps(device):
    pairs = embedding(device), embedding(device)
    forwards = torch.compile(pairs[0][0], fullgraph=True, backend="aot_eager"), pairs[1][0]
    for keys in skewed(4, 30).to(device):
        for forward, (_, optimizer) in zip(forwards, pairs, strict=True):
            forward(keys).square().sum().backward()
            optimizer.step()
    assert_same_bits(*(copied_state(module) for module, _ in pairs))


@pytest.mark.parametrize("delta", [False, True])
def test_serving_exports_keep_the_unknown_row_whatever_its_score(tmp_path, delta):
    table = heterps.TableConfig("t", 2, rule=rules.Ctr(), unknown_key=-2)
    comm, keys = heterps.HeterComm([table], device="cpu"), torch.tensor([-2, 4] + [5] * 30)
    comm.push_sparse("t", keys, torch.ones(32, 3), click=keys == 5)
    heterps.save(tmp_path / "saved", comm)
    command = ["export", str(tmp_path / "saved"), str(tmp_path / "out"), "--serving"]
    assert CliRunner().invoke(app, command + ["--delta"] * delta).exit_code == 0
    (file,) = (tmp_path / "out").glob("*.parquet")
    assert pq.read_table(file)["key"].to_pylist() == [-2, 5]
    assert comm.export_serving("t", delta)[0].tolist() == [-2, 5]
