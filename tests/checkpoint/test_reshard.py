"""A checkpoint loads at any world size."""

import functools

import pytest
import torch
import torch.distributed as dist
from checkpoint_helpers import (
    ONE_WAY,
    Training,
    assert_tidy,
    erase,
    exported,
    on_two_cpu_ranks,
    on_two_ranks,
    plain_tables,
    pull,
    push,
    saved_table,
    stored_keys,
    use_small_pieces,
)
from helpers import assert_same_bits
from jobs import on_ranks
from oracle import owner

import heterps
from heterps.comm.job.communicator import job_of

on_four_ranks = on_ranks(devices=["cpu"], layouts=["2x2"], **ONE_WAY)


@functools.cache
def first_ranks(count):
    """All ranks call it."""
    return dist.new_group(range(count))


def world(job, size):
    """This rank's group in a world of that size, or None if it is not in it."""
    group = job.alone if size == 1 else dist.group.WORLD if size == job.size else first_ranks(size)
    return group if job.rank < size else None


def share(state, rank, size):
    """What a rank of that world owns, out of the model's state in a world of one."""
    own = dict(state)
    for name, tensor in state.items():
        table, _, column = name.rpartition(".")
        if column == "stamp":
            own[name] = torch.cat([tensor[:1], torch.tensor([rank, size]), tensor[3:]])
        elif ".tables." in name:
            keys = state[f"{table}.{'waiting_' * column.startswith('waiting_')}keys"]
            own[name] = tensor[[owner(key, size) == rank for key in keys.tolist()]]
    return own


def check_resharding(job, folder, before, after):
    """A world of one is the go-between that each of the others is compared with."""
    use_small_pieces(job.patch, size=1024)
    options = {"admit_after": before + 1, "ttl_steps": 3}  # All ranks bring each key.
    old, new = world(job, before), world(job, after)
    whole = Training(job.device, job.alone, **options)
    paths, own = [folder / "base", folder / "delta"], {}
    if old:
        source = Training(job.device, old, **options)
        for path, steps in zip(paths, (range(7), range(7, 11)), strict=True):
            source.train(steps)
            (source.save_delta if own else source.save)(path, job.rank)
            own[path] = source.state()
    job.communicator.barrier()
    target = new and Training(job.device, new, seed=1, **options)
    for path in paths:
        expected = whole.load(path).state()
        if old:
            assert_same_bits(own[path]["model"], share(expected["model"], job.rank, before))
        if new:
            found = target.load(path).state()
            assert_same_bits(found["model"], share(expected["model"], job.rank, after))
            assert_same_bits(found["optimizer"], expected["optimizer"])
            assert target.extra == 0
        evicted = found["tables"]["user"]["evicted"] if new else 0
        total = sum(job_of(job.communicator).gather(evicted))
        assert total == expected["tables"]["user"]["evicted"] > 0
    assert stored_keys(paths[0], "user") == sorted(set(stored_keys(paths[0], "user")))
    assert all(stored_keys(paths[1], "user", content) for content in ("removed", "waiting_removed"))

    if new:  # The new world goes on with the chain.
        target.train(range(11, 13)).save_delta(folder / "next")
    job.communicator.barrier()
    expected = whole.load(folder / "next").state()
    if new:
        assert_same_bits(target.state()["model"], share(expected["model"], job.rank, after))


@on_four_ranks
@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2), (4, 2), (1, 4)])
def test_each_key_comes_to_its_owner_once(job, before, after, tmp_path):
    check_resharding(job, tmp_path, before, after)


@on_two_ranks
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_each_key_comes_to_its_owner_between_one_rank_and_two(job, before, after, tmp_path):
    check_resharding(job, tmp_path, before, after)


@on_four_ranks
def test_shards_may_be_empty_before_and_after(job, tmp_path):
    keys = [key for key in range(400) if owner(key, 4) == 3]
    source, three = plain_tables(job.device, "tu"), world(job, 3)
    push(source, keys)
    heterps.save(tmp_path, source)
    assert [shard.rows for shard in saved_table(tmp_path).shards] == [0, 0, 0, len(keys)]
    expected = pull(source, keys)
    if three:
        heterps.load(tmp_path, target := plain_tables(job.device, "tu", group=three))
        assert exported(target)["t"][0].tolist() == keys * (job.rank == 2)
        assert_same_bits(pull(target, keys), expected)
        assert target.size("u") == 0


@on_two_cpu_ranks
def test_a_smaller_world_leaves_nothing_of_the_larger(job, tmp_path):
    spread, single = plain_tables(job.device), plain_tables(job.device, group=job.alone)
    push(spread, range(50))
    heterps.save(tmp_path, spread)
    if job.rank == 0:
        heterps.load(tmp_path, single)
        erase(single, range(10, 50))
        heterps.save(tmp_path, single)
    job.communicator.barrier()
    assert_tidy(tmp_path)
    heterps.load(tmp_path, spread)
    assert exported(spread)["t"][0].tolist() == [k for k in range(10) if owner(k, 2) == job.rank]
