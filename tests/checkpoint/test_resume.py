"""Training goes on from a checkpoint as if it had never stopped."""

import dataclasses
import json

import pytest
import torch
from checkpoint_helpers import (
    AWKWARD,
    ONE_WAY,
    POLICIES,
    Training,
    assert_alike,
    exported,
    files_in,
    keys_of,
    on_two_ranks,
    plain_tables,
    pull,
    push,
    refused,
    saved_table,
    stored_keys,
    table_counts,
    use_small_pieces,
    with_another_process,
)
from helpers import assert_same_bits, every_rule
from jobs import on_ranks
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel

import heterps
from heterps import rules
from heterps.checkpoint import files

CASES = {
    **{name: {"rule": rule} for name, rule in every_rule(embedx_threshold=2).items()},
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    "admission": {"admit_after": 3},
    "expiry": {"ttl_steps": 3},
    "lru": {"max_rows": 40},
    "lfu": {"max_rows": 40, "eviction": "lfu"},
    "all policies": POLICIES,
}


class Scheduled(Training):
    """The rates and Adam's betas move, and the scale grows, and overflows in step 7."""

    def __init__(self, device, **options):
        super().__init__(device, **options)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.05, total_steps=21)
        self.scaler = torch.amp.GradScaler(device, growth_interval=4)

    def train(self, numbers):
        for number in numbers:
            self.scaler.scale(self.loss(number) * (torch.inf if number == 7 else 1)).backward()
            self.scaler.step(self.optimizer), self.scaler.update(), self.schedule.step()
            self.optimizer.zero_grad()
        return self

    def progress(self):
        return self.schedule.state_dict(), self.scaler.state_dict()


def resume(job, case, folder):
    run = Scheduled(job.device, seed=1, **CASES[case]).load(folder / "checkpoint")
    run.schedule.load_state_dict(run.extra[0]), run.scaler.load_state_dict(run.extra[1])
    torch.save(run.train(range(10, 20)).state(), folder / "resumed")
    return run.progress()


@with_another_process()
@pytest.mark.parametrize("case", CASES)
def test_a_new_process_resumes_to_the_bit(job, case, tmp_path, threads):
    threads(1)  # As in the other process: torch's BatchNorm rounds by the number of threads.
    straight, first = (Scheduled(job.shape.device, **CASES[case]) for _ in range(2))
    first.train(range(10)).save(tmp_path / "checkpoint", first.progress())
    assert job.run(resume, case=case, folder=tmp_path) == [straight.train(range(20)).progress()]
    assert_same_bits(torch.load(tmp_path / "resumed"), straight.state())
    assert_alike(first.train(range(10, 20)), straight)
    (shard,), options = saved_table(tmp_path / "checkpoint", "user").shards, CASES[case]
    assert (shard.waiting > 0) == ("admit_after" in options)
    assert (shard.evicted > 0) == ("ttl_steps" in options or "max_rows" in options)


@pytest.mark.parametrize("case", ["Adam", "all policies"])
def test_a_load_replaces_the_rows_of_a_live_model(device, case, row_order, tmp_path):
    source = Training(device, **CASES[case]).train(range(6))
    source.save(tmp_path)
    live = Training(device, seed=1, **CASES[case]).train(range(50, 70))
    assert_alike(live.load(tmp_path), source)
    assert_alike(live.train(range(6, 12)), source.train(range(6, 12)))


def test_tables_in_many_parts_which_the_safetensors_library_reads(device, tmp_path, monkeypatch):
    use_small_pieces(monkeypatch, size=200)
    source = Training(device, hidden=30, dtype=torch.bfloat16, admit_after=2).train(range(6))
    source.save(tmp_path, {"empty": torch.ones(0, 2), "odd": torch.ones(3, dtype=torch.int8)})
    assert_alike(
        Training(device, hidden=30, dtype=torch.bfloat16, admit_after=2).load(tmp_path), source
    )

    state = source.state()["model"]
    found = {file.name: load_file(file) for file in files_in(tmp_path) if file.suffix != ".json"}
    assert_same_bits(found["dense.safetensors"]["dense.top.0.weight"], state["top.0.weight"])
    parts = [found[part.file.name] for part in saved_table(tmp_path, "item").parts("rows")]
    assert len(parts) > 10
    order = torch.cat([part["keys"] for part in parts]).argsort()
    for column in ("keys", "vector", "element_state", "row_state"):
        stored = torch.cat([part[column] for part in parts])[order]
        assert_same_bits(stored, state[f"emb.tables.item.{column}"])
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 1


@pytest.mark.parametrize("piece", [2**25, 2**21 - 100])
def test_parts_large_enough_to_pass_the_page_cache_by(device, piece, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", piece)
    source, target = (plain_tables(device, dim=1000) for _ in range(2))
    push(source, range(1001))
    heterps.save(tmp_path, source)
    heterps.load(tmp_path, target)
    assert saved_table(tmp_path).parts("rows")[0].file.bytes > files._LEAST_DIRECT
    assert_same_bits(exported(target), exported(source))


def test_a_heter_comm_is_a_model_and_its_awkward_keys_stay_apart(device, tmp_path):
    source, target = (plain_tables(device, "tu") for _ in range(2))
    push(source, AWKWARD)
    source.set_lr("t", 0.7)
    with pytest.warns(RuntimeWarning, match="dropped"):  # noqa: PT031
        source.push_sparse("t", keys_of([7], device), torch.full((1, 2), torch.inf))
        source.stats()
    heterps.save(str(tmp_path), source)
    pull(target, range(5), "u")
    assert heterps.load(str(tmp_path), target) is None
    assert stored_keys(tmp_path) == sorted(AWKWARD)
    assert table_counts(target) == table_counts(source)
    for each in (source, target):
        push(each, [*AWKWARD, 99])
    assert_same_bits(exported(target), exported(source))


def test_a_model_that_has_never_run_is_saved_and_loaded(device, tmp_path):
    source = Training(device, **POLICIES)
    source.save(tmp_path)
    assert_alike(Training(device, seed=1, **POLICIES).train(range(3)).load(tmp_path), source)


@pytest.mark.parametrize("freeze", [lambda c: c.freeze("t"), lambda c: c.set_mode(infer=True)])
def test_a_frozen_table_is_loaded_and_stays_frozen(device, freeze, tmp_path):
    source, target = (plain_tables(device) for _ in range(2))
    push(source, range(9))
    freeze(source), freeze(target)
    heterps.save(tmp_path, source)
    heterps.load(tmp_path, target)
    push(target, range(20))
    assert target.size("t") == 9
    assert_same_bits(exported(target), exported(source))


def test_a_model_follows_and_is_saved_under_inference_mode(device, tmp_path):
    source = Training(device).train(range(2))
    with torch.inference_mode():
        source.save(tmp_path / "base")
    source.train([2]).save_delta(tmp_path / "delta")
    with torch.inference_mode():
        model = Training(device, seed=1).model
        heterps.load(tmp_path / "base", model), heterps.load(tmp_path / "delta", model)
    assert_same_bits(model.state_dict(), source.model.state_dict())


def test_a_checkpoint_moves_to_the_gpu_and_back(gpu, tmp_path):
    source = Training("cpu", **POLICIES).train(range(8))
    source.save(tmp_path)
    moved = Training(gpu, seed=1, **POLICIES).load(tmp_path)
    assert_alike(moved, source)
    moved.train(range(8, 12)).save(tmp_path)
    assert_alike(source.load(tmp_path), moved)


def test_without_strict_what_only_one_side_has_is_left(device, tmp_path):
    def build(names, layer):
        tables = [heterps.TableConfig(name, 2) for name in names]
        emb = heterps.EmbeddingCollection(tables, device=device)
        layers = {name: torch.nn.Linear(2, 2, device=device) for name in ("both", layer)}
        model = torch.nn.ModuleDict({"emb": emb, **layers})
        for name in names:
            push(emb.comm, range(len(layer), 20), name)
        return model, heterps.Optimizer(model)

    (source, optimizer), (target, target_optimizer) = build("ab", "old"), build("ca", "newer")
    source.emb.comm.set_lr("a", 0.7), target.emb.comm.set_lr("c", 0.3)
    heterps.save(tmp_path, source, optimizer)
    expected = {k: source.state_dict().get(k, v).clone() for k, v in target.state_dict().items()}
    with refused("lacks the model's tables 'c'.*strict=False"):
        heterps.load(tmp_path, target)
    heterps.load(tmp_path, target, target_optimizer, strict=False)
    assert_same_bits(dict(target.state_dict()), expected)
    assert [group["lr"] for group in target_optimizer.param_groups] == [0.3, 0.7]


def test_the_optimizer_may_be_left_out_on_either_side(device, tmp_path):
    source, target = Training(device).train(range(3)), Training(device, seed=1)
    source.save(tmp_path)
    heterps.load(tmp_path, target.model)
    assert_same_bits(target.state(), source.state() | {"optimizer": {}})
    heterps.save(tmp_path, source.train([3]).model)
    with refused("saved with no optimizer"):
        target.load(tmp_path)
    heterps.load(tmp_path, target.model, target.optimizer, strict=False)
    assert_same_bits(target.state(), source.state() | {"optimizer": {}})


def test_a_rate_that_is_a_tensor_stays_on_its_device(device, tmp_path):
    source, target = Training(device), Training(device)
    for run, lr in ((source, 0.5), (target, 0.25)):
        run.optimize(lr=torch.tensor(lr, device=device), fused=True)
    source.train([0]).save(tmp_path)
    lr = target.load(tmp_path).optimizer.param_groups[0]["lr"]
    assert (lr.device.type, lr.item()) == (device, 0.5)
    assert_alike(target.train([1]), source.train([1]))


class Remembering(torch.nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.emb, self.memory = heterps.Embedding(2, name="t", device="cpu"), memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


@pytest.mark.parametrize("memory", [torch.arange(5), {"seen": torch.arange(5)}])
def test_a_module_gets_its_extra_state_whatever_it_held_before(memory, tmp_path):
    heterps.save(tmp_path, Remembering(memory))
    heterps.load(tmp_path, target := Remembering(torch.arange(2)))
    assert_same_bits(target.memory, memory)


def test_a_policy_may_be_added(device, tmp_path):
    source, target = plain_tables(device), plain_tables(device, ttl_steps=2, admit_after=2)
    for step in range(9):
        push(source, [step])
    heterps.save(tmp_path, source)
    heterps.load(tmp_path, target)
    for _ in range(2):  # The rows' ages count from the load.
        push(target, [0])
    assert target.size("t") == 9
    push(target, [0, 50])
    assert exported(target)["t"][0].tolist() == [0]


def test_a_policy_may_be_dropped_and_a_rule_tuned(device, tmp_path):
    source = plain_tables(device, rule=rules.SGD(lr=0.5), max_rows=9, admit_after=2)
    push(source, [1, 1, 2, 2, 3])
    heterps.save(tmp_path, source)
    tuned = rules.SGD(lr=0.1, weight_decay=0.25)
    heterps.load(tmp_path, target := plain_tables(device, rule=tuned))
    assert stored_keys(tmp_path, content="waiting") == [3]
    assert_same_bits(exported(target), exported(source))
    assert target._engine.shard("t").table.rule == dataclasses.replace(tuned, lr=0.5)


def test_names_are_the_same_with_and_without_torch_compile(device, tmp_path):
    source, target = Training(device).train(range(2)), Training(device, seed=1)
    heterps.save(tmp_path, torch.compile(source.model, backend="eager"), source.optimizer)
    target.model.top = torch.compile(target.model.top, backend="eager")
    assert_alike(target.load(tmp_path), source)


@on_two_ranks
def test_ranks_resume_to_the_bit(job, tmp_path):
    use_small_pieces(job.patch)
    options = POLICIES | {"admit_after": 3}  # Both ranks bring each key.
    source = Training(job.device, **options).train(range(6))
    source.save(tmp_path / "base", {"position": job.rank})
    source.train([6]).save_delta(tmp_path / "delta", {"position": 10 + job.rank})
    assert all(
        shard.waiting and shard.evicted for shard in saved_table(tmp_path / "delta", "item").shards
    )
    target = Training(job.device, seed=1, **options).load(tmp_path / "base", tmp_path / "delta")
    assert target.extra == {"position": 10 + job.rank}
    assert heterps.read_extra(tmp_path / "delta") == {"position": 10}
    assert_alike(target.train(range(7, 10)), source.train(range(7, 10)))


@on_ranks(layouts=["2x1"], **ONE_WAY)
def test_dense_layers_move_between_ddp_and_fsdp2(job, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def sharded(seed):
        run = Training(job.device, seed=seed)
        fully_shard(run.model.top, mesh=init_device_mesh(job.device, (job.size,)))
        run.optimize()
        return run

    source, wrapped = sharded(0).train(range(3)), Training(job.device, seed=2)
    source.save(tmp_path / "sharded")
    model = DistributedDataParallel(wrapped.model)
    heterps.load(tmp_path / "sharded", model, wrapped.optimizer)
    assert_alike(wrapped, source)
    heterps.save(tmp_path / "wrapped", model, wrapped.optimizer)
    target = sharded(1).load(tmp_path / "wrapped")
    assert len(target.model.top[0].weight.to_local()) == (3, 2)[job.rank]
    assert_alike(target.train(range(3, 6)), source.train(range(3, 6)))
