"""A checkpoint that is damaged, or does not fit, is refused before the model changes."""

import dataclasses
import errno
import json
import os
import shutil

import pytest
import torch
from checkpoint_helpers import (
    POLICIES,
    Training,
    assert_alike,
    erase,
    exported,
    files_in,
    flip_byte,
    keys_of,
    on_two_cpu_ranks,
    on_two_ranks,
    plain_tables,
    pull,
    push,
    refused,
    saved_table,
    use_small_pieces,
)
from helpers import assert_same_bits
from oracle import owner

import heterps
from heterps import rules
from heterps.checkpoint.manifest import read_manifest
from heterps.table.arena import Arena
from heterps.table.group import TableGroup

DAMAGE = {
    "flipped header": lambda file: flip_byte(file, 8),
    "flipped data": lambda file: flip_byte(file, -3),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "lengthened": lambda file: file.write_bytes(file.read_bytes() + b"\0"),
    "missing": lambda file: file.unlink(),
}


def assert_each_file_is_checked(path, target, damage):
    before = target.state()
    for file in files_in(path):
        intact = file.read_bytes()
        damage(file)
        with refused(file):
            target.load(path)
        assert_same_bits(target.state(), before)
        file.write_bytes(intact)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("steps", [0, 3], ids=["empty", "live"])
def test_damage_to_any_file_is_refused(device, damage, steps, tmp_path):
    Training(device, **POLICIES).train(range(5)).save(tmp_path, {"position": torch.ones(3)})
    assert len(files_in(tmp_path)) == 10
    target, twin = (Training(device, seed=1, **POLICIES).train(range(steps)) for _ in range(2))
    assert_each_file_is_checked(tmp_path, target, DAMAGE[damage])
    assert_alike(target.train(range(3, 6)), twin.train(range(3, 6)))


def test_a_damaged_delta_is_refused_and_applies_once_it_is_mended(device, tmp_path):
    source = Training(device, **POLICIES).train(range(5))
    source.save(tmp_path / "base")
    source.train(range(5, 10)).save_delta(tmp_path / "delta")
    assert saved_table(tmp_path / "delta", "user").count("removed")
    target = Training(device, **POLICIES).load(tmp_path / "base")
    assert_each_file_is_checked(tmp_path / "delta", target, DAMAGE["flipped data"])
    assert_alike(target.load(tmp_path / "delta"), source)


def test_an_empty_follower_keeps_its_place_when_a_checkpoint_is_refused(device, tmp_path):
    source, follower = plain_tables(device), plain_tables(device)
    heterps.save(tmp_path / "base", source)
    heterps.load(tmp_path / "base", follower)
    push(source, range(9))
    heterps.save(full := tmp_path / "full", source)
    heterps.save_delta(tmp_path / "delta", source)
    flip_byte(part := next(full.glob("*/*-rows.safetensors")), -1)
    with refused(part):
        heterps.load(full, follower)
    heterps.load(tmp_path / "delta", follower)
    assert_same_bits(exported(follower), exported(source))


def test_a_change_to_any_letter_or_digit_of_the_manifest_is_refused(tmp_path):
    push(comm := plain_tables("cpu"), range(3))
    heterps.save(tmp_path, comm)
    manifest = tmp_path / "manifest.json"
    for at in (at for at, byte in enumerate(manifest.read_text()) if byte.isalnum()):
        flip_byte(manifest, at)
        with refused(manifest):
            heterps.read_extra(tmp_path)
        flip_byte(manifest, at)
    assert heterps.read_extra(tmp_path) is None


def test_parts_that_have_changed_places_are_refused(tmp_path):
    comm = plain_tables("cpu", "tu")
    push(comm, range(5), "t"), push(comm, range(5, 10), "u")
    heterps.save(tmp_path, comm)
    first, second = sorted(tmp_path.glob("*/*-rows.safetensors"))
    assert first.stat().st_size == second.stat().st_size
    shutil.copy(first, second)
    with refused(second):
        heterps.load(tmp_path, comm)


def test_what_is_not_a_checkpoint_of_this_format_is_refused(tmp_path):
    comm, manifest = plain_tables("cpu"), tmp_path / "manifest.json"
    heterps.save(tmp_path, comm)
    for path in (tmp_path / "nowhere", manifest):
        with refused(f"there is no checkpoint at {path}"):
            heterps.load(path, comm)
    fields, whole = json.loads(manifest.read_text()), read_manifest(tmp_path)
    outside = dataclasses.replace(whole.extras[0], name="../manifest.json")
    for text, problem in [
        (json.dumps(fields | {"version": 2}), "has format version 2.*upgrade heterps"),
        ("[]", "is not the manifest"),
        (dataclasses.replace(whole, world_size=2).to_bytes().decode(), "is damaged.*lacks a shard"),
        (dataclasses.replace(whole, extras=[outside]).to_bytes().decode(), "is damaged.*file name"),
    ]:
        manifest.write_text(text)
        with refused(f"{manifest} {problem}"):
            heterps.load(tmp_path, comm)


def test_a_part_that_is_lost_after_its_check_does_not_pass_for_a_refusal(tmp_path, monkeypatch):
    chain(tmp_path, comm := plain_tables("cpu"), ["f0", "d1"])
    part, make_way = next(tmp_path.glob("f0/*/*-rows.safetensors")), TableGroup.make_way
    monkeypatch.setattr(TableGroup, "make_way", lambda *given: (part.unlink(), make_way(*given)))
    with refused(f"hold only a part.*{part} is missing", heterps.StateError):
        heterps.load(tmp_path / "f0", comm)
    with refused("does not hold its base"):
        heterps.load(tmp_path / "d1", comm)


def test_a_file_that_cannot_be_read_is_refused(device, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    Training(device).train(range(2)).save(tmp_path)
    before = (target := Training(device).train([5])).state()
    monkeypatch.setattr(os, "preadv", fail)
    with refused(next(tmp_path.glob("*/table0-*"))) as caught:
        target.load(tmp_path)
    assert caught.value.errno == errno.EIO
    assert_same_bits(target.state(), before)


@pytest.mark.parametrize("steps", [0, 2], ids=["empty", "live"])
@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"dim": 5}, "manifest.json has table 'user' with dim 4, and the model has 5"),
        ({"rule": rules.Ftrl()}, "manifest.json .* the rule Adam, and the model has Ftrl"),
        ({"hidden": 6}, r"dense.safetensors has 'top.0.weight' with the shape \[5, 15\]"),
        ({"padding_key": -3}, "rows.safetensors has a row for padding_key=-3"),
    ],
    ids=["dim", "rule", "dense shape", "padding key"],
)
def test_a_refused_load_leaves_a_model_with_other_tables_as_it_was(
    device, options, problem, steps, tmp_path
):
    Training(device).train(range(3)).save(tmp_path)
    target, twin = (Training(device, seed=1, **options).train(range(steps)) for _ in range(2))
    for strict in (True, False):
        with refused(problem):
            heterps.load(tmp_path, target.model, target.optimizer, strict=strict)
    assert_alike(target, twin)
    assert_alike(target.train([5]), twin.train([5]))


def test_other_layers_or_another_dense_optimizer_are_refused(device, tmp_path):
    Training(device).train(range(3)).save(tmp_path)
    target = Training(device, seed=1).train([4])
    target.optimize(torch.optim.RAdam)
    before = target.state()
    with refused(r"optimizer.safetensors has the dense optimizer Adam over \[6\].* RAdam"):
        target.load(tmp_path)
    assert_same_bits(target.state(), before)
    del target.model.top[2]
    with refused("dense.safetensors has the unknown dense state 'top.2.bias', 'top.2.weight'"):
        target.load(tmp_path)


def chain(folder, source, names):
    """Each checkpoint has one more key. Names that start with "f" are full ones."""
    for name in names:
        push(source, [sum(name.encode())])
        (heterps.save if name[0] == "f" else heterps.save_delta)(folder / name, source)


@pytest.mark.parametrize(
    ("loaded", "wrong", "problem"),
    [
        ([], "d1", "does not hold its base"),
        (["foreign"], "d1", "does not hold its base"),
        (["f0"], "d2", "number 2 of its chain.* at 0; load the deltas that come between"),
        (["f0", "d1"], "d1", "load each delta once"),
        (["f0", "d1", "d2"], "d1", "in the order of saving"),
        (["f0", "d1", "d2", "f3"], "d2", "in the order of saving"),
        (["f0", "d1"], "branch2", "of another branch"),
        (["f0", "branch1"], "d2", "of another branch"),
    ],
)
def test_a_delta_out_of_its_place_is_refused(device, loaded, wrong, problem, tmp_path):
    chain(tmp_path, plain_tables(device), ["foreign"])
    chain(tmp_path, plain_tables(device), ["f0", "d1", "d2", "f3"])
    heterps.load(tmp_path / "f0", fork := plain_tables(device))
    chain(tmp_path, fork, ["branch1", "branch2"])
    target = plain_tables(device)
    for name in loaded:
        heterps.load(tmp_path / name, target)
    before = exported(target)
    with refused(f"{tmp_path / wrong / 'manifest.json'} .*{problem}"):
        heterps.load(tmp_path / wrong, target)
    assert_same_bits(exported(target), before)


def rebuild(comm, keys):
    comm.build_ps("t", keys_of(keys, comm.device), torch.ones(len(keys), 3, device=comm.device))


def click(comm, keys):
    keys = keys_of(keys, comm.device)
    ones = torch.ones(len(keys), 3, device=comm.device)
    comm.push_sparse("t", keys, ones, click=ones[:, 0])


CHANGES = {
    "step": lambda comm: click(comm, [1]),
    "pull": lambda comm: pull(comm, [99]),
    "assign": lambda comm: rebuild(comm, [1]),
    "erase": lambda comm: erase(comm, [1]),
    "erase and pull": lambda comm: (erase(comm, [1]), pull(comm, [1])),
    "clear and pull": lambda comm: (comm.clear("t"), pull(comm, range(5))),
    "shrink": lambda comm: comm.shrink(),
    "end_day": lambda comm: comm.end_day(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_delta_is_refused_by_a_model_that_has_changed(device, change, tmp_path):
    source, target = (plain_tables(device, rule=rules.Ctr()) for _ in range(2))
    click(source, range(5)), heterps.save(tmp_path / "base", source)
    click(source, [7]), heterps.save_delta(tmp_path / "delta", source)
    heterps.load(tmp_path / "base", target)
    CHANGES[change](target)
    before = exported(target)
    with refused("delta/manifest.json is a delta, and table 't' has changed since its parent"):
        heterps.load(tmp_path / "delta", target)
    assert_same_bits(exported(target), before)
    heterps.load(tmp_path / "base", target), heterps.load(tmp_path / "delta", target)
    assert_same_bits(exported(target), exported(source))


def test_reading_rows_does_not_make_a_model_refuse_a_delta(device, tmp_path):
    source, target = Training(device, **POLICIES).train(range(3)), Training(device, **POLICIES)
    source.save(tmp_path / "base")
    source.train([3]).save_delta(tmp_path / "delta")
    target.load(tmp_path / "base").model.eval()
    target.loss(50), erase(target.comm, [12345], "user"), target.comm.reserve("user", 5000)
    assert_alike(target.load(tmp_path / "delta"), source)


def forbid_growth(patch):
    def fail(*_):
        raise MemoryError("no memory")

    patch.setattr(Arena, "grow", fail)


@pytest.mark.parametrize("kind", ["full", "delta"])
def test_a_load_that_runs_out_of_memory_changes_nothing(device, kind, tmp_path, monkeypatch):
    source, target = Training(device).train(range(2)), Training(device)
    source.save(tmp_path / "base")
    before = target.load(tmp_path / "base").state()
    (
        source.train([2]),
        pull(source.comm, range(5000), "tag"),
    )  # Only the second table group must grow.
    target.comm.reserve("user", 1000)
    source.save_delta(tmp_path / "delta"), source.save(tmp_path / "full")
    with monkeypatch.context() as patch:
        forbid_growth(patch)
        with refused("'tag' cannot grow", heterps.CapacityError):
            target.load(tmp_path / kind)
    assert_same_bits(target.state(), before)
    assert_alike(target.load(tmp_path / "delta"), source)


def test_a_delta_needs_no_more_room_than_its_result(device, tmp_path, monkeypatch):
    source, target = (plain_tables(device, "tu") for _ in range(2))
    pull(source, range(1000), "u")
    heterps.save(tmp_path / "base", source)
    pull(source, range(1000), "t"), erase(source, range(1000), "u")
    heterps.save_delta(tmp_path / "delta", source)
    heterps.load(tmp_path / "base", target)
    forbid_growth(monkeypatch)
    heterps.load(tmp_path / "delta", target)
    assert_same_bits(exported(target), exported(source))


@on_two_ranks
@pytest.mark.parametrize("steps", [0, 2], ids=["empty", "live"])
def test_all_ranks_refuse_damage_that_one_finds(job, steps, tmp_path):
    use_small_pieces(job.patch, size=1024)
    source = Training(job.device).train(range(3))
    source.save(tmp_path)
    target, twin = (Training(job.device, seed=1).train(range(steps)) for _ in range(2))
    last = saved_table(tmp_path, "tag").shards[1].parts[-1].file.name
    for name in (last, "extra-rank1.safetensors"):
        file = next(tmp_path.glob(f"*/{name}"))
        for damage in ("flipped data", "missing"):
            if job.rank == 0:
                intact = file.read_bytes()
                DAMAGE[damage](file)
            job.communicator.barrier()
            with refused(file):
                target.load(tmp_path)
            if job.rank == 0:
                file.write_bytes(intact)
            job.communicator.barrier()
    assert_alike(target.train([7]), twin.train([7]))
    assert_alike(target.load(tmp_path), source)


@on_two_cpu_ranks
def test_all_ranks_refuse_what_goes_wrong_on_one(job, tmp_path):
    source, target = plain_tables(job.device), plain_tables(job.device)
    push(source, range(9)), heterps.save(tmp_path / "0", source)
    push(source, range(9, 5000)), heterps.save_delta(tmp_path / "delta", source)
    heterps.save(tmp_path / "1", source)
    heterps.load(tmp_path / "0", target)
    before = exported(target)
    with refused("different checkpoints"):
        heterps.load(tmp_path / str(job.rank), target)
    with job.patch.context() as patch:
        if job.rank:
            forbid_growth(patch)
        with refused("cannot grow", (heterps.PeerError, heterps.CapacityError)[job.rank]):
            heterps.load(tmp_path / "1", target)
    assert_same_bits(exported(target), before)
    pull(target, [next(key for key in range(9, 99) if owner(key, 2) == 1)])
    with refused("has changed since"):
        heterps.load(tmp_path / "delta", target)
    assert target.size("t") == 10
