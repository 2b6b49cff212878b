"""A module's rows move to another device, and join a process group that is made after it."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from helpers import POLICY, ClickModel, assert_same_bits, click_batch, table_state, train
from jobs import Job, Shape, on_ranks
from tier_helpers import KEYS, below, storage_over, vectors
from torch.nn.parallel import DistributedDataParallel

import heterps
from heterps import rules
from heterps.engine.front import move

on_two_ranks = on_ranks(layouts=["1x2", "2x1"], routes=["direct"], launchers=["torchrun"])


def there_and_back(model, module):
    """With no GPU, the rows take the same way into a new engine on the same device."""
    home = module.device
    if home.type == "cpu":
        return move(module.comm, home)
    assert model.cpu() is model
    assert {each.device.type for each in (module, *model.parameters())} == {"cpu"}
    model.to(home)


def states(model):
    return [table_state(model.emb, name) for name in ("user", "item")], model.top.state_dict()


def test_training_and_a_chain_of_deltas_go_on_to_the_bit_after_a_move(device, tmp_path):
    model, twin, follower = (ClickModel(device, rules.Adam(), policy=POLICY) for _ in range(3))
    for each in (model, twin):
        optimizer = each.optimizer()
        optimizer.param_groups[-1]["lr"] = 0.3
        train(each, optimizer, range(3))
        heterps.save(tmp_path / "base", each) if each is model else None
        each.emb.comm.erase("item", click_batch(0, device)["item"])
        each.emb.comm.freeze("user")
        each.loss(click_batch(3, device)).backward()
        torch.nn.utils.clip_grad_norm_(each.parameters(), 0.01)
        if each is model:
            old = weakref.ref(model.emb.comm._engine)
            there_and_back(model, model.emb)
        optimizer.step()
        optimizer.zero_grad()
        train(each, optimizer, range(4, 6), vocabulary=400)
    assert_same_bits(states(model), states(twin))
    heterps.save_delta(tmp_path / "delta", model)
    for name in ("base", "delta"):
        heterps.load(tmp_path / name, follower)
    assert_same_bits(states(follower), states(model))
    gc.collect()
    assert old() is None


def test_rows_on_disk_move_and_so_do_the_modules_that_share_them(device, tmp_path):
    table = heterps.Embedding(
        128, name="t", device=device, storage=storage_over("host+disk", tmp_path)
    )
    other = heterps.Embedding(128, name="t", share=table).eval()
    table.comm.build_ps("t", KEYS, vectors(KEYS))
    there_and_back(table, table)
    assert below(table, "rows") > len(KEYS) / 2
    assert_same_bits(torch.cat([other(keys) for keys in KEYS.split(200)]), vectors(KEYS))


def test_a_model_that_was_built_on_the_cpu_trains_on_the_gpu(gpu):
    model, twin = ClickModel("cpu"), ClickModel(gpu)
    optimizer = model.optimizer()
    train(model.cuda(), optimizer, range(3))
    train(twin, twin.optimizer(), range(3))
    assert_same_bits(states(model), states(twin))


def test_a_move_that_fails_leaves_the_module_as_it_was(device, monkeypatch):
    model = ClickModel(device)
    train(model, optimizer := model.optimizer(), [0])
    before = copy.deepcopy(states(model))
    with monkeypatch.context() as patch, pytest.raises(heterps.CapacityError):  # noqa: PT012
        patch.setattr("heterps.table.arena.Arena.grow", lambda *_: bytearray(2**60))
        there_and_back(model, model.emb)
    assert_same_bits(states(model), before)
    train(model, optimizer, [1])


def test_a_backward_from_before_a_move_is_refused(device):
    table = heterps.Embedding(4, name="t", device=device)
    out = table(torch.arange(3))
    there_and_back(table, table)
    with pytest.raises(heterps.StateError, match="forward again"):
        out.sum().backward()


@on_two_ranks
def test_each_rank_moves_by_itself_and_then_all_train_on(job):
    model, twin = ClickModel(job.device), ClickModel(job.device)
    optimizer = model.optimizer()
    model.loss(click_batch(job.rank, job.device)).backward()
    if job.rank == 0:
        there_and_back(model, model.emb)
    with pytest.raises(heterps.PeerError, match="since their move"):
        optimizer.step()
    if job.rank == 1:
        there_and_back(model, model.emb)
    optimizer.step()
    optimizer.zero_grad()
    train(model, optimizer, [2 + job.rank])
    train(twin, twin.optimizer(), [job.rank, 2 + job.rank])
    assert_same_bits(states(model), states(twin))


def build_before_the_group(job, folder):
    early = ClickModel("cpu", rules.Adam(), seed=job.rank, policy=POLICY)
    optimizer = early.optimizer()
    train(early, optimizer, [job.rank] * (2 + job.rank))
    first = ClickModel("cpu", rules.Adam(), policy=POLICY)
    train(first, first.optimizer(), [0, 0])
    heterps.save(f"{folder}/first{job.rank}", first)
    unused = ClickModel("cpu", rules.Adam(), policy=POLICY)
    tiered = heterps.HeterComm(
        [heterps.TableConfig("t", 128)], device=job.device, storage=storage_over("disk", folder)
    )
    tiered.build_ps("t", KEYS, vectors(KEYS) + job.rank)

    dist.init_process_group("gloo")
    assert early.to(job.device).emb.comm.stats()["exchange"] is None
    late = ClickModel(job.device, rules.Adam(), policy=POLICY)
    heterps.load(f"{folder}/first0", late)
    for model, each in ((early, optimizer), (late, late.optimizer())):
        wrapped = DistributedDataParallel(model)
        with torch.inference_mode():
            model(click_batch(7, job.device))
        for number in range(3):
            wrapped(click_batch(10 * number + job.rank, job.device, 16, 90)).sum().backward()
            each.step()
            each.zero_grad()
    assert_same_bits(states(early), states(late))
    assert_same_bits(tiered.find("t", KEYS[::20])[0], vectors(KEYS[::20]))
    assert 0 < tiered.stats()["tables"]["t"]["rows"] < tiered.size("t") == len(KEYS)

    unused.load_state_dict(heterps.local_state_dict(late))
    assert_same_bits(states(unused), states(late))

    local = heterps.Embedding(4, name="t", device=job.device, group=job.alone)
    if job.rank == 0:
        assert copy.deepcopy(local)(KEYS).shape == local(KEYS).shape
    dist.destroy_process_group()


def test_modules_that_were_built_before_the_group_join_it_with_the_rows_of_rank_0(device, tmp_path):
    with Job(Shape(device, "forked", "1x2"), init=False) as job:
        job.run(build_before_the_group, folder=str(tmp_path))
        assert job.stop() == [0, 0]
