"""A planned step is quick for the host, and has the bits of one that is made launch by launch."""

import collections
import contextlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import assert_same_bits, copied_state
from jobs import on_ranks
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import heterps
from heterps import SparseBatch, TableConfig, rules
from heterps.backend._cpu import Kernel, Program
from heterps.engine import node_plan, step_plan

PACKAGE = str(Path(heterps.__file__).parent)
FEATURES = [f"t{number}" for number in range(26)]


@contextlib.contextmanager
def counting_calls():
    """Gives our Python calls by file, and by name the extension's calls that launch kernels."""
    python, native = collections.Counter(), collections.Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            python[frame.f_code.co_filename] += 1

    def counted(kind, name):
        method = getattr(kind, name)
        return mock.patch.object(kind, name, lambda *given: native.update([name]) or method(*given))

    with (
        counted(Program, "run"),
        counted(Kernel, "launch"),
        torch.autograd.set_multithreading_enabled(False),  # Else a GPU's backward is not seen.
    ):
        sys.setprofile(count)
        try:
            yield python, native
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize(
    ("dims", "form", "most_calls"),
    [([16], "jagged", 60), ([16], "dictionary", 60), ([8, 16, 32, 64], "jagged", 80)],
)
def test_a_steady_step_of_26_tables_is_two_native_calls(device, dims, form, most_calls):
    tables = [TableConfig(name, dims[at % len(dims)]) for at, name in enumerate(FEATURES)]
    module = heterps.EmbeddingBagCollection(tables, device=device)
    optimizer, keys = heterps.Optimizer(module), torch.randint(1000, (26, 64), device=device)
    batch = dict(zip(FEATURES, keys, strict=True))
    if form == "jagged":
        batch = SparseBatch(FEATURES, keys.view(-1), torch.ones(26 * 64, device=device).int())

    def step():
        module(batch).values().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(5):
        step()
    for _ in range(20):
        with counting_calls() as (python, native):
            step()
        assert native == {"run": 2}
        assert 0 < python.total() <= most_calls, python
        assert len(python) <= 10, python


def varied_training(kind, device, seed=0):
    """The counts change in each step, so that plans serve many, and at first the tables grow."""
    tables = [
        TableConfig("a", 16, features=["a", "b"], pooling="mean", padding_key=1),
        TableConfig(
            "c",
            5 if kind is heterps.EmbeddingBagCollection else 16,
            rule=rules.Adam(),
            dtype=torch.bfloat16,
        ),
        TableConfig("d", 16),
    ]
    module, generator = kind(tables, device=device), torch.Generator().manual_seed(seed)
    optimizer, results = heterps.Optimizer(module), []

    def draw(step):
        samples = 33 + step % 7
        lengths = torch.randint(3, (5, samples), generator=generator)
        keys = [torch.randint(9 + 40 * step, (int(n.sum()),), generator=generator) for n in lengths]
        if step % 3 == 0:
            return dict(zip("abcdx", zip(keys, lengths, strict=True), strict=True))
        keys = torch.cat(keys)
        weights = torch.rand(len(keys), generator=generator) if step % 3 == 1 else None
        weights = weights if weights is None else weights.to(device).requires_grad_(step % 2 == 0)
        return SparseBatch(list("dxcab"), keys, lengths.view(-1), weights)

    for step in range(36):
        batch = draw(step)
        for name in "acd" if step == 12 else ():
            module.comm.reserve(name, 2000)
        with torch.no_grad():
            results.append(module.train(step % 2 == 0)(draw(step + 1)).values())
        out = module.train()(batch).values()
        wide = torch.randn(len(out), out.shape[1] + 4, generator=generator).to(device)
        out.backward(wide[:, step % 5 :][:, : out.shape[1]])
        if step % 9 == 4:  # The rows that the plan has found are gone.
            module.comm.erase("a", torch.arange(20))
        if step % 9 == 7:
            results.append(optimizer.clip_grad_norm_(1.0))
        optimizer.step()
        results.append(out.detach())
        if step % 6 == 4 and kind is heterps.EmbeddingBagCollection:
            results.append(batch.weights_or_none().grad)
    return [*results, copied_state(module)]


@pytest.mark.parametrize("kind", [heterps.EmbeddingBagCollection, heterps.EmbeddingCollection])
def test_plans_change_no_bit(device, kind, monkeypatch):
    with counting_calls() as (_, native):
        planned = varied_training(kind, device)
    # Every read; and once the tables have room, every lookup and all updates that are plain.
    assert native["run"] >= 36 + 24 + 19
    monkeypatch.setattr(step_plan.StepPlanner, "run", lambda *_: None)
    assert_same_bits(planned, varied_training(kind, device))


@on_ranks(layouts=["1x3"], routes=["direct"], launchers=["torchrun"])
def test_plans_change_no_bit_on_a_node_whichever_ranks_use_them(job):
    results = []
    for planning in ([0, 1, 2], [1], []):
        with pytest.MonkeyPatch.context() as patch, counting_calls() as (_, native):
            if job.rank not in planning:
                patch.setattr(node_plan, "look_up", lambda *_: None)
            results.append(varied_training(heterps.EmbeddingBagCollection, job.device, job.rank))
        # Two for every read; and once the tables have room, three for a plain step.
        assert native["run"] >= 2 * 36 + 3 * 19 if job.rank in planning else not native["run"]
    assert_same_bits(results[1:], results[:1] * 2)


@on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_steady_step_on_a_node_is_three_native_calls_even_after_the_windows_grow(job):
    table = heterps.Embedding(64, name="t", rule=rules.SGD(1.0), device=job.device)
    optimizer, keys = heterps.Optimizer(table), torch.arange(100, device=job.device)
    table.comm.reserve("t", 10**5)
    before = table(keys).detach()
    for step in range(4):
        with counting_calls() as (_, native):
            table(keys).sum().backward()
            if step == 1:  # The plan of its update has the old windows' addresses.
                table.comm.find("t", torch.arange(10**5))
            optimizer.step()
        before -= 1
    assert native["run"] == 3
    assert table.comm.stats()["exchange"]["buffer_growths"]
    assert_same_bits(table(keys).detach(), before)


@on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_frozen_table_beside_a_planned_step_counts_none_on_any_rank(job):
    used = heterps.Embedding(4, name="t", device=job.device)
    frozen = heterps.Embedding(4, name="v", share=used).requires_grad_(False)
    optimizer = heterps.Optimizer(torch.nn.ModuleList([used, frozen]))
    for step in range(4):  # A rank with no keys has no plan.
        used(torch.arange(0 if (step, job.rank) == (2, 1) else 50)).sum().backward()
        optimizer.step()
    assert [table["steps"] for table in used.comm.stats()["tables"].values()] == [4, 0]


@on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_cpus_workspace_is_used_again_only_once_its_last_view_is_gone(job):
    storage = heterps.Embedding(4, name="t", device="cpu").comm._engine.router._storage
    view = storage.workspace(1000).view(torch.int64)[3:]
    address = view.untyped_storage().data_ptr()
    other = storage.workspace(1000)
    assert other.data_ptr() != address
    del view
    decoy = torch.empty(1024, dtype=torch.int32)  # It would get memory that had been freed.
    assert storage.workspace(900).data_ptr() == address != decoy.data_ptr()


def test_lookups_that_wait_for_their_gradients_keep_their_own_workspaces(device):
    module = heterps.Embedding(4, name="t", device=device, rule=rules.SGD(1.0))
    optimizer, keys = heterps.Optimizer(module), torch.arange(30, device=device).view(3, 10)
    before = module(keys).detach()
    outputs = [module(some) for some in keys]
    for scale, out in enumerate(outputs, 1):
        (scale * out).sum().backward()
        optimizer.step()
    expected = before - torch.tensor([1.0, 2.0, 3.0], device=device)[:, None, None]
    assert_same_bits(module(keys).detach(), expected)


def test_a_bad_batch_in_a_planned_step_changes_nothing(device):
    module = heterps.EmbeddingBagCollection([TableConfig("t", 4)], device=device)
    optimizer, lengths = heterps.Optimizer(module), torch.ones(10, dtype=torch.int32)

    def step(keys, lengths):
        module(SparseBatch(["t"], keys, lengths)).values().sum().backward()
        optimizer.step()

    for _ in range(3):
        step(torch.arange(10), lengths)
    before = copied_state(module)
    with pytest.raises(heterps.BatchError):  # noqa: PT012
        step(torch.arange(10) + 5, lengths * 2)
        module.comm.stats()  # A GPU's host hears of it later.
    optimizer.zero_grad()
    assert_same_bits(copied_state(module), before)


def test_a_host_that_outruns_the_headroom_gets_more_and_stays_on_its_plan(gpu):
    module = heterps.Embedding(4, name="t", device=gpu)
    optimizer, keys = heterps.Optimizer(module), torch.arange(10_000, device=gpu)
    module.comm.reserve("t", 21_000)  # After the first step, there is room for one batch.

    def step():
        torch.cuda._sleep(3_000_000)
        module(keys).sum().backward()
        optimizer.step()

    for _ in range(5):
        step()
    assert module.comm.stats()["tables"]["t"]["capacity"] >= 40_000
    with counting_calls() as (_, native):
        for _ in range(20):
            step()
    assert native["run"] == 40


def test_hooks_and_the_profiler_see_a_step():
    optimizer, seen = heterps.Optimizer(heterps.Embedding(4, name="t", device="cpu")), []
    registers = (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    )
    for register in registers:
        with register(lambda stepped, *_: seen.append(stepped)):
            optimizer.step()
        optimizer.step()
    assert seen == [optimizer] * 4
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#Optimizer.step" in [event.name for event in profile.events()]


def test_batches_of_many_sizes_seldom_record_a_plan(monkeypatch):
    module = heterps.EmbeddingBagCollection([TableConfig("t", 4)], device="cpu").eval()
    monkeypatch.setattr(step_plan, "StepPlan", recorded := mock.Mock(wraps=step_plan.StepPlan))

    def plans_for_a_round():
        recorded.reset_mock()
        for samples in range(1, 513):
            module({"t": torch.ones(samples, 1 + samples % 7, dtype=torch.int64)})
        return recorded.call_count

    assert 20 < plans_for_a_round() < 40
    assert plans_for_a_round() == 0
    monkeypatch.setattr(step_plan, "_MOST_PLANS", 2)
    module = heterps.EmbeddingBagCollection([TableConfig("t", 4)], device="cpu").eval()
    assert 2 < plans_for_a_round() < 40


def bytes_held(make):
    """While the result of `make` lives."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = make()
    del kept
    return sum(event.nbytes() for event in profile.profiler.kineto_results.events())


def test_a_plan_holds_about_as_much_memory_as_its_launches_would(monkeypatch):
    tables = [TableConfig(f"t{dim}", dim) for dim in range(1, 9)]
    module = heterps.EmbeddingBagCollection(tables, device="cpu")
    batch = {table.name: torch.randint(100, (2048, 2)) for table in tables}
    module(batch)
    planned = bytes_held(lambda: module(batch))
    monkeypatch.setattr(step_plan.StepPlanner, "run", lambda *_: None)
    assert 0 < planned < 1.1 * bytes_held(lambda: module(batch))


def test_an_unpooled_output_holds_only_its_vectors_and_offsets():
    tables = [TableConfig(f"t{dim}", dim) for dim in range(1, 5)]
    module = heterps.EmbeddingCollection(tables, device="cpu").eval()
    batch = {table.name: torch.randint(100, (2048, 2)) for table in tables}
    with torch.no_grad():
        assert module(batch)["t3"].lengths().tolist() == [2] * 2048
        vectors, offsets = 4 * 4096 * 4 * 4, 4 * 2048 * 4
        assert vectors < bytes_held(lambda: module(batch)) < vectors + 1.1 * offsets


def test_a_subclass_of_sparse_batch_is_read_through_its_methods():
    class Hashed(SparseBatch):
        def values(self):
            return super().values() % 2

    module = heterps.EmbeddingBagCollection([TableConfig("t", 4)], device="cpu")
    module(Hashed(["t"], torch.arange(10), torch.ones(10, dtype=torch.int32)))
    assert module.comm.size("t") == 2


def test_a_parameter_group_may_hold_entries_of_the_users_own():
    module = heterps.Embedding(4, name="t", device="cpu")
    optimizer = heterps.Optimizer(module)
    for _ in range(3):
        module(torch.arange(3)).sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["statistics"] = torch.rand(3)
    assert module.comm.stats()["tables"]["t"]["steps"] == 3
