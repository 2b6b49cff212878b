"""`torch.compile(fullgraph=True)` against eager mode."""

import copy
import enum
import gc

import pytest
import torch
from helpers import ClickModel, assert_same_bits, click_batch, copied_state, jagged, train
from jobs import Job, Shape, on_ranks
from test_bad_input import BAD
from test_graphs import captured, fresh_batch, refill, stepper
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import heterps
from heterps import SparseBatch, TableConfig, rules
from heterps.engine.front import engine_of
from heterps.nn.prefetch import NO_BATCH, Prefetcher

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same_state(model, twin):
    torch.testing.assert_close(heterps.local_state_dict(model), heterps.local_state_dict(twin))


class Everything(torch.nn.Module):
    """Each module and each form of batch, with shared, frozen and click-counting tables."""

    def __init__(self, device):
        super().__init__()
        item = TableConfig("item", 4, features=["a", "b"], rule=rules.Adam(), admit_after=2)
        user = TableConfig("user", 8, features=["c", "d"], pooling="mean")
        self.bags = heterps.EmbeddingBagCollection([item, user], device=device)
        self.rows = heterps.EmbeddingCollection([item], share=self.bags)
        self.clicks = heterps.EmbeddingBagCollection(
            [TableConfig("ad", 4, features=["a"], rule=rules.Ctr())], device=device
        )
        self.words = heterps.Embedding(4, name="word", device=device, output_dtype=torch.bfloat16)
        self.frozen = heterps.Embedding(4, name="frozen", device=device).requires_grad_(False)
        self.frozen.comm.build_ps("frozen", torch.tensor([-5]), torch.ones(1, 4))
        self.scale = torch.nn.Parameter(torch.tensor(0.5, device=device))

    def forward(self, one, grid, ragged, given, click):
        (keys, lengths), weights = ragged, self.scale * (ragged[0] % 3)
        mapping = {"d": (keys, lengths, weights), "other": "text", "a": one, "b": grid, "c": ragged}
        built = SparseBatch(["b", "a"], keys.repeat(2), lengths.repeat(2))
        by_name, packed = self.rows(mapping), self.rows(built)
        return [
            self.bags(mapping)["d"],
            self.bags(given).values(),
            by_name.values(),
            by_name["b"].to_padded(2),
            packed["a"].values(),
            packed["b"].to_padded(3) * packed["b"].lengths()[:, None, None],
            self.clicks({"a": ragged}, show=click + 1, click=click)["a"],
            self.words(grid.int()),
            self.frozen(one),
        ]


def inputs_of_everything(samples, device):
    generator = torch.Generator().manual_seed(samples)
    grid = torch.randint(9, (samples, 3), generator=generator).to(device) * 2**40 - 5
    keys, lengths = jagged(5 * samples, 3, 9, device, generator)
    weights = torch.rand(len(keys), generator=generator).to(device).requires_grad_()
    given = SparseBatch(["c", "b", "other", "a", "d"], keys, lengths, weights)
    ragged = jagged(samples, 4, 9, device, generator)
    return grid[:, 0].clone(), grid, ragged, given, (grid[:, 1] % 3 == 0).float()


def test_every_module_and_form_trains_as_in_eager_mode_with_two_graphs_for_all_sizes(device):
    counter, results = CompileCounterWithBackend("aot_eager"), []
    for wrap in (lambda model: compiled(model, counter), lambda model: model):
        model, seen = Everything(device), []
        optimizer, call = heterps.Optimizer(model, torch.optim.SGD([model.scale], 0.1)), wrap(model)
        for step, samples in enumerate((6, 11, 7, 30, 12, 9)):
            outputs = call(*(inputs := inputs_of_everything(samples, device)))
            sum((out.float() - 1).square().mean() for out in outputs).backward()
            seen += [*outputs, inputs[3].weights_or_none().grad]
            if step % 2:
                seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
                optimizer.step()
                optimizer.zero_grad()
        results.append((seen, model.state_dict()))
    torch.testing.assert_close(*results)
    assert counter.frame_count == 2


def test_a_keyed_jagged_tensor_needs_two_graphs_for_all_sizes(device):
    torchrec = pytest.importorskip("torchrec")
    model, counter = ClickModel(device), CompileCounterWithBackend("eager")
    for samples in (4, 7, 9, 12):
        keys, lengths = jagged(3 * samples, 4, 9, device)
        batch = torchrec.KeyedJaggedTensor(["history", "user", "item"], keys, lengths=lengths)
        assert_same_bits(compiled(model, counter)(batch), model(batch))
    assert counter.frame_count == 2


def test_only_a_training_lookup_creates_rows_and_only_a_wanted_gradient_trains(device):
    model, twin, batch = ClickModel(device), ClickModel(device), click_batch(0, device)
    optimizer, loss = model.optimizer(), compiled(model.loss)
    with torch.no_grad():
        assert_same_bits(loss(batch), twin.loss(batch))
    with torch.inference_mode():
        assert_same_bits(loss(batch), twin.loss(batch))
    model.eval()
    loss(batch).backward()
    with pytest.raises(heterps.StateError, match=r"looked up in eval\(\)"):
        optimizer.step()
    optimizer.zero_grad()
    model.train().emb.requires_grad_(False)
    assert loss(batch) == 1
    assert model.emb.comm.size("user") == 0
    model.emb.requires_grad_(True)
    loss(batch).backward(inputs=[model.top.weight])
    (proxy,) = model.emb.parameters()
    assert proxy.grad is None
    loss(batch).backward(inputs=[proxy])
    assert proxy.grad.norm() > 0
    with pytest.raises(heterps.StateError, match="dense_parameters"):
        torch.autograd.grad(loss(batch), proxy)
    replaced = torch.compile(torch.func.functional_call, backend="eager")
    with pytest.raises(heterps.StateError, match="has been replaced"):
        replaced(model, {"emb._weight": torch.ones(1, 1)}, (batch,))


@pytest.mark.parametrize("case", BAD)
def test_bad_input_raises_what_it_does_in_eager_mode(device, case):
    batch, error, words = BAD[case]
    model = ClickModel(device)
    # What is no batch cannot be traced, and only without fullgraph does Dynamo leave it to Python.
    call = torch.compile(model, backend="eager", fullgraph=case != "no batch")
    with pytest.raises(error, match=words):  # noqa: PT012
        call(batch).sum().item()
        call(batch)  # A GPU reports bad lengths in the next call.
    assert model.emb.comm.size("user") == 0


def test_bad_lengths_are_named_before_they_split_the_rows(device):
    rows = heterps.EmbeddingCollection([TableConfig("t", 4, features=["a", "b"])], device=device)
    batch = SparseBatch(["a", "b"], torch.arange(3), torch.tensor([1, 5])).to(device)
    with pytest.raises(heterps.BatchError, match="add up"):
        compiled(lambda: rows(batch)["a"].values())()


def test_rows_stay_pinned_for_as_long_as_backward_may_come_and_it_may_come_twice(device):
    model, twin = (ClickModel(device, policy={"admit_after": 2}) for _ in range(2))
    pinned = engine_of(model.emb.comm).groups[0].pinned
    for each, loss in ((twin, twin.loss), (model, compiled(model.loss))):
        optimizer = each.optimizer()
        for number in range(2):
            kept = loss(click_batch(number, device))
            optimizer.zero_grad()
            kept.backward(retain_graph=True)
            kept.backward()
            optimizer.step()
    assert_same_state(model, twin)
    gc.collect()
    gc.disable()
    try:
        kept = loss(click_batch(0, device))
        assert len(pinned.lists()) == 1
        del kept
        assert not pinned.lists()
    finally:
        gc.enable()


def with_copied_activations(model):
    def loss(batch, call=compiled(model.loss)):  # noqa: B008
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return call(batch)

    return loss


SAVING = {
    "checkpoint inside": lambda model: compiled(
        lambda batch: checkpoint(model.loss, batch, use_reentrant=False)
    ),
    "checkpoint outside": lambda model: (
        lambda batch: checkpoint(compiled(model.loss), batch, use_reentrant=False)
    ),
    "offloading": with_copied_activations,
}


@pytest.mark.parametrize("saving", SAVING)
def test_activations_may_be_recomputed_or_copied(device, saving):
    model, twin = (ClickModel(device, policy={"admit_after": 2}) for _ in range(2))
    model.loss, twin_optimizer = SAVING[saving](copy.copy(model)), twin.optimizer()
    train(model, model.optimizer(), [0, 0, 0])
    train(twin, twin_optimizer, [0, 0, 0])
    assert_same_state(model, twin)


def test_a_recomputed_lookup_has_the_dtype_of_its_forward(device):
    states, keys = [], torch.arange(9, device=device)
    for later in (torch.float32, torch.bfloat16):
        table = heterps.Embedding(8, name="t", device=device)
        optimizer = heterps.Optimizer(table)

        def loss(keys, table=table):
            return table(keys).square().sum()

        out = compiled(lambda keys, loss=loss: checkpoint(loss, keys, use_reentrant=False))(keys)
        table.output_dtype = later
        out.backward()
        optimizer.step()
        states.append(copied_state(table))
    assert_same_bits(*states)


def test_a_compiled_lookup_takes_the_prefetched_batch_unless_it_was_refilled(device, monkeypatch):
    taken, take = [], Prefetcher.take
    monkeypatch.setattr(Prefetcher, "take", lambda *a: taken.append(a[1]) or take(*a))
    model, twin = ClickModel(device), ClickModel(device)
    optimizer, loss = model.optimizer(), compiled(model.loss)
    for batch in model.emb.prefetching(click_batch(number, device) for number in range(3)):
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert taken == [0, 1, 2]
    train(twin, twin.optimizer(), range(3))
    assert_same_state(model, twin)

    model.emb.prefetch(batch)
    batch["user"].add_(1)
    batch["user"] = batch["user"].data  # Inductor's views also count their writes from 0.
    assert_same_bits(loss(batch), twin.loss(batch))
    assert taken[-1] == NO_BATCH


class Towers(torch.nn.Module):
    """Its lookups' gradients have one size, so Inductor would write each over the one before."""

    def __init__(self, device, seed=0):
        super().__init__()
        self.tables = torch.nn.ModuleList(
            heterps.Embedding(8, name=name, device=device, seed=seed, **policy)
            for name, policy in (("a", {}), ("b", {"admit_after": 3}), ("c", {}), ("unused", {}))
        )
        self.register_buffer("mix", torch.linspace(-1, 1, 64, device=device).view(8, 8))

    def forward(self, keys):
        a, b, c, unused = self.tables
        hidden = a(keys)
        for table in (b, b, c):
            hidden = torch.addmm(table(keys), hidden, self.mix)
        unused(keys)
        return hidden @ self.mix


def train_towers(model, call, device):
    optimizer = heterps.Optimizer(model)
    for step in range(3):
        (call(torch.arange(6, device=device) + step) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_inductor_keeps_every_lookup_and_gradient_and_its_cached_graph_holds_no_table(device):
    for seed in range(3):
        if seed == 2:
            torch.compiler.reset()
            counters.clear()
        model, twin = Towers(device, seed), Towers(device, seed)
        train_towers(model, compiled(model, "inductor"), device)
        train_towers(twin, twin, device)
        assert model.tables[3].comm.size("unused") == 8
        assert_same_state(model, twin)
        assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


class Heads(torch.nn.Module):
    """No output depends on another's table. The gradient of `gated` is zeros even if it is used."""

    def __init__(self, device):
        super().__init__()
        self.adam = heterps.Embedding(4, name="adam", rule=rules.Adam(), device=device)
        self.teacher = heterps.Embedding(4, name="teacher", device=device).eval()
        self.clicks, self.gated = (
            heterps.EmbeddingBagCollection(
                [TableConfig(name, 4, features=["a"], rule=rules.Ctr())], device=device
            )
            for name in ("clicks", "gated")
        )

    def forward(self, keys):
        clicks, gated = (m({"a": keys}, click=keys % 2)["a"] for m in (self.clicks, self.gated))
        return self.adam(keys).sin(), clicks.sin(), gated * 0, self.teacher(keys)


def train_heads(model, call, steps, **backward):
    """Each step names the outputs that get a backward, one after another."""
    optimizer = heterps.Optimizer(model)
    for heads in steps:
        outputs = call(torch.arange(7, device=model.adam.device))
        for head in heads:
            outputs[head].sum().backward(**backward)
        optimizer.step()
        optimizer.zero_grad()
    return model


def test_without_fullgraph_only_the_tables_that_a_loss_reaches_train(device):
    model, twin, steps = Heads(device), Heads(device), [[0], [1, 2], [0, 1], [2]]
    train_heads(model, torch.compile(model, backend="aot_eager"), steps)
    assert_same_state(model, train_heads(twin, twin, steps))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_unused_output_of_one_graph_counts_no_clicks_and_stops_no_step(device, backend):
    model, twin, steps = Heads(device), Heads(device), [[0], [0, 1], [0, 2]]
    call = compiled(model, backend)
    with torch._functorch.config.patch(donated_buffer=False):
        train_heads(model, call, steps, retain_graph=True)
    assert_same_state(model, train_heads(twin, twin, steps))
    with pytest.raises(heterps.StateError, match=r"looked up in eval\(\)"):
        train_heads(model, call, [[3]])


def test_compiled_autograd_trains_unless_the_lookup_is_in_the_graph():
    model, twin = (heterps.Embedding(4, name="a", device="cpu") for _ in range(2))
    keys = torch.arange(6)
    twin(keys).sum().backward()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: model(keys).sum().backward(), backend="eager")()
        with pytest.raises(Exception, match="compiled_autograd cannot"):
            compiled(model)(keys)
    assert counters["compiled_autograd"]["captures"] == 1
    for each in (model, twin):
        heterps.Optimizer(each).step()
    assert_same_state(model, twin)


class Feature(str, enum.Enum):  # noqa: UP042  Unlike a StrEnum, it prints as "Feature.USER".
    USER, ITEM, HISTORY = "user", "item", "history"


def test_features_may_be_members_of_an_enum(device):
    model, keys = ClickModel(device), torch.arange(6, device=device)
    packed = SparseBatch(list(Feature), keys, torch.ones_like(keys))
    for batch in (dict.fromkeys(Feature, keys), packed):
        assert_same_bits(compiled(model, "eager")(batch), model(batch))


def test_keys_that_are_marked_unbacked_need_one_graph_for_any_count(device):
    model, counter = ClickModel(device), CompileCounterWithBackend("aot_eager")
    for counts in ((3, 0, 1), (0, 1, 2), (1, 4, 0)):
        batch = {}
        for feature, count in zip(("user", "item", "history"), counts, strict=True):
            batch[feature] = torch.arange(count).to(device), torch.tensor([0, count]).to(device)
            torch._dynamo.decorators.mark_unbacked(batch[feature][0], 0)
        assert_same_bits(compiled(model, counter)(batch), model(batch))
    assert counter.frame_count == 1


def test_each_lookup_of_a_graph_depends_on_the_one_before():
    backend = AotEagerAndRecordGraphs()
    compiled(Towers("cpu"), backend)(torch.arange(6))
    look_up = torch.ops.heterps.look_up.default
    lookups = backend.fw_graphs[0].graph.find_nodes(op="call_function", target=look_up)
    assert len(lookups) == 5
    assert [node.args[-1].args[0] for node in lookups[1:]] == lookups[:-1]


class Wide(ClickModel):
    """Its parameters fill several of DDP's buckets, and Dynamo splits its graph at each."""

    def __init__(self, device):
        super().__init__(device)
        torch.manual_seed(0)
        self.top = torch.nn.Sequential(*map(torch.nn.Linear, (20, 600, 600), (600, 600, 1)))
        self.top.to(device)


@on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_ddp_around_a_compiled_model_trains_as_in_eager_mode(job):
    torch.compiler.reset()
    model, twin = Wide(job.device), Wide(job.device)
    for each, call in ((model, compiled(model)), (twin, twin)):
        optimizer, wrapped = each.optimizer(), DistributedDataParallel(call, bucket_cap_mb=1)
        for number in range(3):
            with wrapped.no_sync():
                wrapped(click_batch(9 + job.rank, job.device)).square().mean().backward()
            wrapped(click_batch(2 * number + job.rank, job.device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(model, twin)


def compile_before_the_group(job):
    model, twin = ClickModel(job.device), ClickModel(job.device)
    model.loss = compiled(copy.copy(model).loss, counter := CompileCounterWithBackend("aot_eager"))
    pairs = [(each, each.optimizer()) for each in (model, twin)]
    for each, optimizer in pairs:
        train(each, optimizer, [0])
    torch.distributed.init_process_group("gloo")
    for each, optimizer in pairs:
        train(each, optimizer, [0])
    assert counter.frame_count == 1
    assert model.emb.comm.stats()["exchange"] is not None
    assert_same_state(model, twin)
    torch.distributed.destroy_process_group()


def test_a_model_may_join_the_ranks_after_it_is_compiled():
    with Job(Shape("cpu", "forked", "1x2"), init=False) as job:
        job.run(compile_before_the_group)
        assert job.stop() == [0, 0]


def test_a_batch_may_be_built_from_a_mask(device):
    model = ClickModel(device)

    def forward(grid):
        present = grid % 4 > 0
        return model(SparseBatch(["user", "item", "history"], grid[present], present.sum(1)))

    grid = torch.arange(30, device=device).view(6, 5)
    assert_same_bits(compiled(forward, "eager", dynamic=True)(grid), forward(grid))


def test_a_model_may_be_cast_and_moved_after_it_is_compiled(device):
    model, twin = ClickModel("cpu"), ClickModel("cpu")
    model.loss = compiled(copy.copy(model).loss)
    for each in (model, twin):
        optimizer = each.optimizer()
        train(each, optimizer, [0])
        train(each.to(device, torch.float64), optimizer, [0])
    assert_same_state(model, twin)


@pytest.mark.parametrize("lookups", [1, 2])
def test_inductors_cuda_graphs_leave_out_the_lookups_so_tables_grow(gpu, lookups):
    model, twin = ClickModel(gpu), ClickModel(gpu)

    def loss(each, batch):
        return sum(each.loss(batch) for _ in range(lookups))

    fast = torch.compile(loss, fullgraph=True, mode="reduce-overhead")
    before = model.emb.comm.stats()["tables"]["item"]["capacity"]
    for each, call in ((model, fast), (twin, loss)):
        optimizer = each.optimizer()
        for number in range(60):
            call(each, fresh_batch(number, gpu)).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)
    assert model.emb.comm.stats()["tables"]["item"]["capacity"] > 4 * before
    assert not counters["inductor"]["cudagraph_skips"]
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert 0 < manager.new_graph_id().id < 12


def test_a_cuda_graph_may_hold_a_whole_step_of_a_compiled_model(gpu):
    model, twin = ClickModel(gpu), ClickModel(gpu)
    model.loss, optimizer = compiled(copy.copy(model).loss, "inductor"), model.optimizer()
    static, eager = fresh_batch(0, gpu), stepper(twin, twin.optimizer())
    graph = captured(stepper(model, optimizer), static)
    eager(static)
    for number in range(1, 20):
        refill(static, fresh_batch(number, gpu))
        eager(static)
        optimizer.prepare_replay()
        graph.replay()
    torch.testing.assert_close(copied_state(model), copied_state(twin), rtol=1e-4, atol=1e-4)


class Packing(ClickModel):
    def forward(self, keys, lengths):
        return super().forward(SparseBatch(["user", "item", "history"], keys, lengths))


def to_onnx(model, inputs):
    pytest.importorskip("onnxscript")
    torch.onnx.export(model, inputs)


EXPORTS = {
    "export": lambda model, inputs: torch.export.export(model, inputs, strict=False),
    "strict export": lambda model, inputs: torch.export.export(model, inputs, strict=True),
    "onnx": to_onnx,
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
}
if hasattr(torch.jit, "script"):  # The newest torch has none.
    EXPORTS["jit.script"] = lambda model, _: torch.jit.script(model)
    EXPORTS["jit.trace"] = lambda model, inputs: torch.jit.trace(model, inputs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", EXPORTS)
def test_exporting_a_live_model_names_the_remedy(tool):
    model = Packing("cpu")
    with pytest.raises(Exception, match=r"heterps\.for_inference\(model\)"):
        EXPORTS[tool](model, (torch.arange(6), torch.ones(6, dtype=torch.int64)))
    assert model.emb.comm.size("user") == 0
    assert model(torch.arange(6), torch.ones(6, dtype=torch.int64)).requires_grad


def test_sample_and_top_k_break_a_graph_and_nothing_of_theirs_is_traced():
    items = heterps.Embedding(4, name="item", device="cpu")

    def loss(keys, step):
        positives = items(keys)
        negatives, logs = items.comm.sample("item", 8, seed=step)
        hardest = items.comm.top_k("item", positives, 2)[1]
        return (positives @ items(negatives).T - logs).sum() + items(hardest).sum()

    with pytest.raises(torch._dynamo.exc.Unsupported, match="make it outside"):
        compiled(loss)(torch.arange(5), 0)
    torch.compiler.reset()
    broken = torch.compile(loss, backend="aot_eager")
    for step in range(3):
        assert_same_bits(broken(torch.arange(5), step), loss(torch.arange(5), step))
    assert not any("builtin" in reason for reason in counters["graph_break"])
