"""A steady step does not wait for the GPU, so a CUDA graph can hold all of it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    POLICY,
    WITH_UNKNOWN,
    ClickModel,
    assert_same_bits,
    click_batch,
    copied_state,
    train,
)

import heterps
from heterps.table.index import Index

pytestmark = pytest.mark.usefixtures("row_order")
SAMPLES = 500


def fresh_batch(number, device):
    """Its shapes are always the same, and most of its keys are new."""
    batch = click_batch(number, device, SAMPLES, vocabulary=10**6)
    lengths = torch.arange(SAMPLES, device=device).roll(number) % 4
    history = batch["user"].repeat(2)[: int(lengths.sum())] // 3
    return batch | {"history": (history, lengths)}


def refill(static, batch):
    for feature in ("user", "item"):
        static[feature].copy_(batch[feature])
    for target, source in zip(static["history"], batch["history"], strict=True):
        target.copy_(source)


def stepper(model, optimizer, clip=False, lookups=1):
    def step(batch, scale=1.0):
        for _ in range(lookups):
            (model.loss(batch) * scale).backward()
        if clip:
            optimizer.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def captured(step, *arguments):
    """Takes one real step on a side stream, as torch asks, and then captures one."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*arguments)
    with torch.cuda.graph(graph, stream=stream):
        step(*arguments)
    return graph


@pytest.mark.parametrize(("clip", "lookups"), [(False, 1), (True, 2)])
def test_replays_match_eager_steps_through_growth_and_a_schedule(gpu, clip, lookups):
    model, twin = ClickModel(gpu, dtype=torch.bfloat16), ClickModel(gpu, dtype=torch.bfloat16)
    optimizers = model.optimizer(), twin.optimizer()
    step, eager = (
        stepper(*pair, clip, lookups) for pair in zip((model, twin), optimizers, strict=True)
    )
    static = fresh_batch(0, gpu)
    graph = captured(step, static)
    eager(static)
    before = model.emb.comm.stats()["tables"]["item"]
    for number in range(1, 60):
        for optimizer in optimizers:
            optimizer.param_groups[-1]["lr"] = 0.1 / number
        refill(static, fresh_batch(number, gpu))
        eager(static)
        if number % 25:
            optimizers[0].prepare_replay()
            graph.replay()
        else:
            step(static)
    assert_same_bits(model.state_dict(), twin.state_dict())
    after = model.emb.comm.stats()["tables"]["item"]
    assert after["growths"] > before["growths"]
    assert after["rehashes"] > before["rehashes"]


@pytest.mark.parametrize(("clip", "lookups"), [(False, 1), (True, 2)])
def test_replays_admit_and_evict_as_eager_steps_do_and_leave_a_delta(gpu, clip, lookups, tmp_path):
    model, twin, follower = (ClickModel(gpu, policy=POLICY) for _ in range(3))
    optimizer, static = model.optimizer(), fresh_batch(0, gpu)
    graph = captured(stepper(model, optimizer, clip, lookups), static)
    eager = stepper(twin, twin.optimizer(), clip, lookups)
    eager(static)
    for number in range(1, 400):
        if number == 9:
            heterps.save(tmp_path / "base", model)
        refill(static, fresh_batch(number // 2, gpu))
        eager(static)
        optimizer.prepare_replay()
        graph.replay()
    assert_same_bits(model.state_dict(), twin.state_dict())
    stats = model.emb.comm.stats()["tables"]["item"]
    assert stats["evicted"] > 10 * stats["rows"] > 0
    assert stats["rehashes"] > 2
    heterps.save_delta(tmp_path / "delta", model)
    for name in ("base", "delta"):
        heterps.load(tmp_path / name, follower)
    assert_same_bits(follower.state_dict(), model.state_dict())


@pytest.mark.parametrize(("clip", "lookups"), [(False, 1), (True, 2)])
def test_replays_train_the_unknown_row_as_eager_steps_do(gpu, clip, lookups):
    model, twin = (ClickModel(gpu, policy=WITH_UNKNOWN) for _ in range(2))
    optimizer, static = model.optimizer(), fresh_batch(0, gpu)
    graph = captured(stepper(model, optimizer, clip, lookups), static)
    eager = stepper(twin, twin.optimizer(), clip, lookups)
    eager(static)
    for number in range(1, 30):
        refill(static, fresh_batch(number // 3, gpu))
        eager(static)
        optimizer.prepare_replay()
        graph.replay()
    assert_same_bits(model.state_dict(), twin.state_dict())
    assert model.emb.comm.stats()["tables"]["item"]["evicted"]


def test_a_graph_does_not_pin_for_a_lookup_made_outside_it(gpu):
    model, twin = (ClickModel(gpu, policy={"max_rows": 700}) for _ in range(2))
    optimizer, static, graph = model.optimizer(), fresh_batch(0, gpu), torch.cuda.CUDAGraph()
    step, eager = stepper(model, optimizer), stepper(twin, twin.optimizer())
    step(static), eager(static)
    outside = model.emb(static), twin.emb(static)
    with torch.cuda.graph(graph):
        step(static)
    del outside
    for number in range(1, 5):
        refill(static, fresh_batch(number, gpu))
        eager(static)
        optimizer.prepare_replay()
        graph.replay()
    assert_same_bits(model.state_dict(), twin.state_dict())


def test_replays_of_ctr_rows_match_eager_steps(gpu):
    config = heterps.TableConfig("user", 8, rule=heterps.rules.Ctr(), pooling="cvm")
    modules = [heterps.EmbeddingBagCollection([config], device=gpu) for _ in range(2)]
    optimizers, keys = list(map(heterps.Optimizer, modules)), torch.arange(500, device=gpu) % 9

    def step(which):
        modules[which]({"user": keys}, click=keys % 2).values().square().mean().backward()
        optimizers[which].step()

    graph = captured(step, 0)
    step(1)
    for _ in range(5):
        keys += 2
        optimizers[0].prepare_replay()
        graph.replay()
        step(1)
    assert_same_bits(*map(copied_state, modules))


@pytest.mark.parametrize("prepared", [False, True], ids=["none prepared", "first prepared"])
def test_a_replay_with_no_room_is_flagged_and_can_be_repeated(gpu, prepared):
    model, static = ClickModel(gpu), fresh_batch(0, gpu)
    optimizer = heterps.Optimizer(model)
    graph = captured(stepper(model, optimizer), static)
    if prepared:
        optimizer.prepare_replay()
    for number in range(1, 20):
        refill(static, fresh_batch(number, gpu))
        graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(heterps.CapacityError, match="prepare_replay"):
        optimizer.prepare_replay()
    stats = model.emb.comm.stats()["tables"]["item"]
    assert stats["steps"] < 19
    assert len(model.emb.state_dict()["tables.item.keys"].unique()) == stats["rows"]
    optimizer.prepare_replay()
    graph.replay()
    assert model.emb.comm.find("item", static["item"])[1].all()


def test_a_replay_has_room_when_there_is_no_headroom(gpu, monkeypatch):
    model, static = ClickModel(gpu), fresh_batch(0, gpu)
    monkeypatch.setattr(model.emb.comm._engine.backend.runtime, "spare_bytes", 0)
    optimizer = heterps.Optimizer(model)
    graph = captured(stepper(model, optimizer), static)
    for number in range(1, 6):
        refill(static, fresh_batch(number, gpu))
        optimizer.prepare_replay()
        graph.replay()
    assert model.emb.comm.stats()["tables"]["item"]["steps"] == 6


@pytest.mark.parametrize("zeroed", [False, True])
def test_a_graph_that_holds_backward_without_the_step_is_refused(gpu, zeroed):
    module, keys = heterps.Embedding(4, name="t", device=gpu), torch.arange(9, device=gpu)
    optimizer, graph, before = heterps.Optimizer(module), torch.cuda.CUDAGraph(), module(keys)
    with torch.cuda.graph(graph):
        module(keys).sum().backward()
    if zeroed:
        optimizer.zero_grad(set_to_none=False)
    graph.replay()
    with pytest.raises(heterps.StateError, match="in the same graph"):
        optimizer.step()
    module(keys).sum().backward()
    optimizer.step()
    assert (module(keys) < before).all()


@pytest.mark.parametrize("options", [{"capturable": True}, {"capturable": True, "fused": True}])
def test_a_replay_skips_a_step_whose_norm_is_not_finite(gpu, options):
    model, scale = ClickModel(gpu), torch.ones((), device=gpu)
    optimizer = model.optimizer(torch.optim.Adam, **options)
    static = fresh_batch(0, gpu)
    graph = captured(stepper(model, optimizer, clip=True), static, scale)
    for value, moves in ((torch.inf, False), (1, True)):
        before = copied_state(model)
        scale.fill_(value)
        optimizer.prepare_replay()
        graph.replay()
        changed = {name for name, t in model.state_dict().items() if not t.equal(before[name])}
        assert {"top.weight", "emb.tables.item.vector"} <= changed if moves else not changed


def test_an_output_kept_from_the_default_stream_does_not_spoil_a_capture(gpu):
    module, keys = heterps.Embedding(4, name="t", device=gpu), torch.arange(9, device=gpu)
    optimizer, graph, kept = heterps.Optimizer(module), torch.cuda.CUDAGraph(), module(keys)
    with torch.cuda.graph(graph):
        module(keys).sum().backward()
        optimizer.step()
    graph.replay()
    assert (module(keys) < kept).all()


def test_a_table_collected_during_a_capture_does_not_spoil_it(gpu):
    gc.collect()  # Freeing an earlier test's graph would spoil the capture.
    doomed, graph, ones = ClickModel(gpu), torch.cuda.CUDAGraph(), torch.zeros(1, device=gpu)
    with torch.cuda.graph(graph):
        del doomed
        gc.collect()
        ones += 1
    graph.replay()
    assert ones.item() == 1


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    "policy", [None, POLICY, WITH_UNKNOWN], ids=["plain", "policies", "unknown"]
)
def test_a_steady_step_does_not_wait(gpu, monkeypatch, policy):
    model, batch = ClickModel(gpu, policy=policy), fresh_batch(0, gpu)
    step = stepper(model, model.optimizer(torch.optim.Adam, fused=True), clip=True)
    step(batch)
    torch.cuda.synchronize()  # A step is steady once its rows exist.
    monkeypatch.setattr(Index, "wait", lambda _: pytest.fail("the step waited for the GPU"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    monkeypatch.undo()
    assert model.emb.comm.stats()["tables"]["user"]["steps"] == 21


def test_another_stream_and_another_thread(gpu):
    model, twin = ClickModel(gpu), ClickModel(gpu)
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            train(model, model.optimizer(), range(3), samples=100_000, vocabulary=10**5)
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    train(twin, twin.optimizer(), range(3), samples=100_000, vocabulary=10**5)
    assert_same_bits(model.state_dict(), twin.state_dict())
