"""Prefetching does a forward's work early, and changes no result."""

import contextlib

import pytest
import torch
from helpers import ClickModel, assert_same_bits, click_batch
from tier_helpers import (
    DIM,
    KEYS,
    LOWER,
    ROWS,
    Run,
    below,
    each_lower,
    on_two_ranks,
    on_two_ranks_by_each_route,
    storage_over,
    tiers,
    vectors,
)
from torch.nn.parallel import DistributedDataParallel

import heterps
from heterps import SparseBatch, TableConfig
from heterps.backend import batch_ops
from heterps.backend.tier_ops import TierMover
from heterps.engine.step_plan import StepPlan


@pytest.fixture(params=["untiered", "host", "host+disk"])
def storage(request, tmp_path):
    return None if request.param == "untiered" else storage_over(request.param, tmp_path, 2**20)


@pytest.fixture
def runs(device, storage):
    """One to prefetch with, and its twin."""
    return Run(device, storage), Run(device)


@contextlib.contextmanager
def planning(module, expected):
    """Checks whether the block places a batch's keys in tables, by itself or through a plan."""
    calls, place, forward = [], batch_ops.place, StepPlan.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_ops, "place", lambda *given: calls.append(1) or place(*given))
        patch.setattr(StepPlan, "forward", lambda *given: calls.append(1) or forward(*given))
        yield
    assert bool(calls) == expected


def learn(runs, batch, planned_afresh):
    run, twin = runs
    with planning(run.emb, planned_afresh):
        out = run.forward(batch)
    for training, result in ((run, out), (twin, twin.forward(batch))):
        training.backward(result)
        training.step()


@each_lower
def test_prefetched_rows_are_found_on_the_device(device, tmp_path, lower):
    plain, ahead = (Run(device, storage_over(lower, tmp_path / n, 2**20)) for n in "ab")
    plain.train(range(12)).assert_like(ahead.train(range(12), prefetch=True))
    assert tiers(plain, "hit_rate")["device"] < 0.7
    assert tiers(ahead, "hit_rate")["device"] > 0.95  # A growing index may take some slots.
    assert below(ahead, "fetched") > 0


def test_a_row_that_changes_after_its_prefetch_is_not_stale(runs):
    batch = runs[0].batch(0)
    outs = [run.forward(batch) for run in runs]
    runs[0].emb.prefetch(batch)
    for run, out in zip(runs, outs, strict=True):
        run.backward(out)
        run.step()
        run.comm.erase("user", batch["user"][:5])
        run.comm.build_ps("user", batch["user"][5:9], torch.ones(4, 48))
    learn(runs, batch, planned_afresh=False)
    assert not torch.equal(*runs[0].seen)
    runs[0].assert_like(runs[1])


def test_batches_that_are_never_used_leave_no_trace(runs):
    run, twin = runs
    batches = [dict.fromkeys(("user", "item"), keys) for keys in (KEYS[:320] * 25).view(-1, 8).T]
    for batch in batches:
        run.emb.prefetch(batch)
    assert run.comm.size("user") == run.comm.size("item") == ROWS
    learn(runs, batches[0], planned_afresh=True)  # Only the last few are kept.
    run.train(range(3), prefetch=True).assert_like(twin.train(range(3)))


@pytest.mark.parametrize("change", ["written", "lengths", "copied", "swapped", "mode", "frozen"])
def test_a_forward_that_differs_from_its_prefetch_is_planned_afresh(runs, change):
    run, twin = runs
    batch = run.batch(0)
    run.emb.train(change != "mode").prefetch(batch)
    run.emb.train()
    if change == "written":
        batch["user"][::2] += 1
    elif change == "lengths":
        batch["item"][1].copy_(batch["item"][1].flip(0))
    elif change == "copied":
        batch["user"] = batch["user"].clone()
    elif change == "swapped":
        batch = {"item": batch["user"], "user": batch["item"]}
    elif change == "frozen":
        run.comm.freeze("user"), twin.comm.freeze("user")
    learn(runs, batch, planned_afresh=True)
    run.assert_like(twin)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_uses_the_plan_and_makes_no_rows(runs, mode):
    run, twin = runs
    for batch in (run.batch(0), run.batch(1, samples=ROWS)):
        run.emb.eval(), twin.emb.eval()
        with mode():
            run.emb.prefetch(batch)
            with planning(run.emb, False):
                run.forward(batch)
            twin.forward(batch)
    assert run.comm.size("user") == ROWS
    run.emb.train(), twin.emb.train()
    run.train(range(2), prefetch=True).assert_like(twin.train(range(2)))


FORMS = {
    "flat": lambda keys, lengths, weights: {"t": keys},
    "matrix": lambda keys, lengths, weights: {"t": keys.view(-1, 3).T, "unread": "text"},
    "jagged": lambda keys, lengths, weights: {"t": (keys.int(), lengths)},
    "weighted": lambda keys, lengths, weights: {"t": (keys, lengths, weights.detach())},
    "learnable": lambda keys, lengths, weights: {"t": (keys, lengths, weights)},
    "packed": lambda keys, lengths, weights: SparseBatch(["t"], keys, lengths, weights),
    "tensor": lambda keys, lengths, weights: keys.view(2, 5, -1),
}


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *((heterps.EmbeddingBagCollection, form) for form in FORMS if form != "tensor"),
        *((heterps.EmbeddingCollection, form) for form in ("flat", "jagged", "packed")),
        (heterps.Embedding, "tensor"),
    ],
)
def test_each_module_prefetches_each_form_of_input(device, kind, form):
    results = []
    for storage in (None, storage_over("host", None)):
        place = {"device": device, "storage": storage}
        single = kind is heterps.Embedding
        module = kind(DIM, name="t", **place) if single else kind([TableConfig("t", DIM)], **place)
        module.comm.build_ps("t", KEYS, vectors(KEYS))
        weights = torch.linspace(0, 1, 60, device=device, requires_grad=True)
        batch = FORMS[form](KEYS[:60].to(device) ** 3 % 5000, KEYS[:40].to(device) % 4, weights)
        if storage:
            module.prefetch(batch)
        with planning(module, not storage):
            out = module(batch) if single else module(batch).values()
        out.square().sum().backward()
        heterps.Optimizer(module).step()
        results.append((out, weights.grad, module.state_dict()))
    assert_same_bits(*results)
    assert form != "learnable" or weights.grad.any()
    assert below(module, "hits") == 0 < below(module, "fetched")


def test_bad_lengths_are_raised_in_their_turn_and_lose_no_earlier_step(runs):
    run, twin = runs
    good, bad = run.batch(0), run.batch(1)
    bad["item"][1][0] += 1
    with pytest.raises(TypeError, match="user"):
        run.emb.prefetch(good | {"user": good["user"].float()})
    run.emb.prefetch(good), run.emb.prefetch(bad)
    run.backward(run.forward(good))
    run.step()
    assert_same_bits(run.state(), twin.train([0]).state())
    with pytest.raises(heterps.BatchError):
        run.emb(bad), run.comm.size("item")  # A GPU raises at the next wait.
    run.train([2, 3], prefetch=True).assert_like(twin.train([2, 3]))


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("error", [None, OSError, TypeError])
def test_the_iterator_yields_each_item_and_then_any_error(device, count, error):
    module, seen = heterps.Embedding(4, name="t", device=device), []
    items = [(KEYS[:5] + number, number) for number in range(count)]

    def loader():
        yield from items
        if error is OSError:
            raise OSError
        if error is TypeError:
            yield KEYS.float(), count

    with pytest.raises(error) if error else contextlib.nullcontext():
        for item in module.prefetching(loader(), lambda item: item[0]):
            seen.append(item)
            with planning(module, len(seen) < count):  # Only the next item's.
                module(item[0])
    assert list(map(id, seen)) == list(map(id, items))


@on_two_ranks_by_each_route
def test_ranks_use_a_plan_only_if_all_of_their_batches_match(job, tmp_path):
    for storage in (None, storage_over("host+disk", tmp_path, 2**20)):
        run, twin = runs = Run(job.device, storage, job=job), Run(job.device, job=job)
        for number, changing in enumerate((None, None, 0, 1)):
            run.emb.prefetch(batch := run.batch(number))
            if job.rank == changing:
                batch["user"] += 1
            learn(runs, batch, planned_afresh=changing is not None)
        run.assert_like(twin)


@on_two_ranks
def test_uneven_loaders_are_prefetched_through_join(job, tmp_path):
    def train(run, wrap):
        for batch in wrap(heterps.join(map(run.batch, range(5 if job.rank else 2)))):
            run.backward(run.forward(batch))
            run.step()
        return run

    twin = train(Run(job.device, job=job), iter)
    for lower in LOWER:
        run = Run(job.device, storage_over(lower, tmp_path), job=job)
        train(run, run.emb.prefetching).assert_like(twin)
        assert len(run.seen) == 5
        assert below(run, "fetched") > 3 * below(run, "hits")
        run.comm.close()


@on_two_ranks
def test_prefetching_under_ddp(job):
    states = []
    for storage in (None, heterps.Storage(2**16, 2**22)):
        model = ClickModel(job.device, storage=storage)
        wrapped, optimizer = DistributedDataParallel(model), model.optimizer()
        batches = [click_batch(2 * n + job.rank, job.device, 32, 3000) for n in range(50)]
        for batch in model.emb.prefetching(batches) if storage else batches:
            (wrapped(batch) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        states.append(model.state_dict())
    assert_same_bits(*states)
    assert below(model.emb, "fetched") > below(model.emb, "hits")


@pytest.mark.parametrize("options", [{}, {"max_rows": 4000}, {"admit_after": 2}], ids=str)
@pytest.mark.parametrize("late", ["moves", "dense work"])
def test_no_bit_depends_on_which_stream_is_late(gpu, monkeypatch, options, late):
    swap, backward, aside = TierMover._swap, Run.backward, []

    def slow_swap(*arguments):
        if torch.cuda.current_stream() != torch.cuda.default_stream():
            aside.append(torch.cuda._sleep(10**7 * (late == "moves")))
        swap(*arguments)

    def slow_backward(run, out):
        torch.cuda._sleep(10**7 * (late == "dense work"))
        backward(run, out)

    twin = Run(gpu, **options).train(range(30))
    monkeypatch.setattr(TierMover, "_swap", slow_swap)
    monkeypatch.setattr(Run, "backward", slow_backward)
    run = Run(gpu, heterps.Storage(2**21, 2**26), **options).train(range(30), prefetch=True)
    run.assert_like(twin)
    assert len(aside) >= 30
    assert tiers(run, "fetched")["host"] > 300
