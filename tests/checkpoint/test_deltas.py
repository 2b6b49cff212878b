"""What a delta holds, and the chains that deltas make."""

import copy
import random

import pytest
import torch
from checkpoint_helpers import (
    POLICIES,
    Training,
    assert_alike,
    erase,
    exported,
    keys_of,
    on_two_cpu_ranks,
    plain_tables,
    pull,
    push,
    refused,
    saved_table,
    stored_keys,
    table_counts,
    use_small_pieces,
)
from helpers import assert_same_bits, table_state
from oracle import owner

import heterps
from heterps.checkpoint.manifest import read_manifest
from heterps.table import table as history


class Chain:
    """Tables "t" and "u" of one table group, with the keys 0 to 19, their base, and a follower."""

    def __init__(self, folder, device, **options):
        self.folder, self.count = folder, 0
        self.build = lambda: plain_tables(device, "tu", **options)
        self.source, self.follower = self.build(), self.build()
        for table in "tu":
            push(self.source, range(20), table)
        heterps.load(self.write(heterps.save), self.follower)

    def write(self, save):
        self.count += 1
        save(path := self.folder / str(self.count), self.source)
        return path

    def delta(self):
        """The follower must come to equal the source by it."""
        heterps.load(path := self.write(heterps.save_delta), self.follower)
        self.assert_level(self.follower)
        return path

    def loaded(self, *paths):
        comm = self.build()
        for path in paths:
            heterps.load(path, comm)
        return comm

    def assert_level(self, comm):
        def state(comm):
            return [table_state(comm, name) for name in comm._engine.shards], table_counts(comm)

        assert_same_bits(state(comm), state(self.source))

    def recorded(self):
        """The removals that the source holds in memory."""
        shard = self.source._engine.shard("t")
        shard.group.index.collect_removals()
        return sorted(
            k for keys in shard.table.history.removed.get(False, ()) for k in keys.tolist()
        )


@pytest.fixture
def chain(device, tmp_path):
    return Chain(tmp_path, device)


def contents(path, table="t"):
    return stored_keys(path, table), stored_keys(path, table, "removed")


def test_a_delta_holds_only_what_has_changed(chain, device):
    source = chain.source
    push(source, [3, 30]), pull(source, [4, 40]), erase(source, [5, 50])
    source.build_ps("t", keys_of([6], device), torch.ones(1, 2))
    source.find("t", keys_of([7, 70], device))
    delta = chain.delta()
    assert contents(delta) == ([3, 6, 30, 40], [5])
    assert contents(delta, "u") == contents(chain.delta()) == ([], [])
    source.set_lr("u", 0.7), push(source, [3])
    assert contents(chain.delta()) == ([3], [])


def test_training_resumes_exactly_from_a_base_and_deltas(device, tmp_path, monkeypatch):
    use_small_pieces(monkeypatch, size=1024)
    source, paths = Training(device, **POLICIES), [tmp_path / str(n) for n in range(4)]
    for number, path in enumerate(paths):
        source.train(range(3 * number, 3 * number + 3))
        (source.save_delta if number else source.save)(path, number)
    assert all(
        saved_table(paths[3], "tag").count(content) for content in ("removed", "waiting_removed")
    )
    target = Training(device, seed=1, **POLICIES).load(*paths)
    assert target.extra == 3
    assert_alike(target.train(range(12, 16)), Training(device, **POLICIES).train(range(16)))


def test_a_delta_needs_a_parent(chain, tmp_path):
    for orphan in (chain.build(), copy.deepcopy(chain.source)):
        with refused("call heterps.save first", heterps.StateError):
            heterps.save_delta(tmp_path / "orphan", orphan)
    assert not (tmp_path / "orphan").exists()


def test_a_delta_does_not_replace_what_it_rests_on(chain, tmp_path):
    push(chain.source, [1])
    first = chain.delta()
    push(chain.source, [2])
    for path in (tmp_path / "1", first):
        with refused("give each delta a folder of its own"):
            heterps.save_delta(path, chain.source)
    second = chain.delta()
    chain.source = chain.loaded(tmp_path / "1", first)  # A restarted job may write one again.
    push(chain.source, [3])
    heterps.save_delta(second, chain.source)
    chain.assert_level(chain.loaded(tmp_path / "1", first, second))


@pytest.mark.parametrize("deltas_before", [0, 1])
def test_a_follower_may_skip_full_saves_or_start_from_any(chain, deltas_before):
    source, fulls = chain.source, []
    for _ in range(deltas_before):
        chain.delta()
    for number in range(2):
        push(source, [number, 30 + number]), erase(source, [10 + number])
        fulls.append(chain.write(heterps.save))
    erase(source, [30])  # Only the full saves hold it.
    delta = chain.delta()
    assert contents(delta) == ([0, 1, 31], [10, 11, 30])
    for full in fulls:
        chain.assert_level(chain.loaded(full, delta))


def test_a_job_resumed_from_a_full_save_still_serves_the_follower(chain):
    chain.delta()
    for number in range(2):
        push(chain.source, [number, 30 + number]), erase(chain.source, [10 + number])
        chain.source = chain.loaded(chain.write(heterps.save))
    push(chain.source, [2]), erase(chain.source, [12])
    assert contents(chain.delta()) == ([0, 1, 2, 30, 31], [10, 11, 12])


def test_a_job_resumed_before_any_delta_counts_changes_from_its_own_checkpoint(chain):
    push(chain.source, [1])
    chain.source = chain.loaded(full := chain.write(heterps.save))
    push(chain.source, [2])
    delta = chain.write(heterps.save_delta)
    assert contents(delta) == ([2], [])
    with refused("number 2 of its chain, and table 't' is at 0"):
        heterps.load(delta, chain.follower)
    chain.assert_level(chain.loaded(full, delta))


def test_removals_hold_only_keys_that_a_save_held(chain):
    for start in range(100, 1100, 100):
        (
            pull(chain.source, range(start, start + 100)),
            erase(chain.source, range(start, start + 100)),
        )
    erase(chain.source, [1, 1, 2])
    assert chain.recorded() == [1, 2]
    assert contents(chain.delta()) == ([], [1, 2])
    assert chain.recorded() == []


def test_removals_outlast_rebuilds_of_the_index(chain):
    erase(chain.source, [1]), erase(chain.source, [2], "u")
    rehashes = chain.source.stats()["tables"]["t"]["rehashes"]
    pull(chain.source, range(100, 5000), "u")
    assert chain.source.stats()["tables"]["t"]["rehashes"] > rehashes
    erase(chain.source, [3])
    delta = chain.delta()
    assert contents(delta) == ([], [1, 3])
    assert stored_keys(delta, "u", "removed") == [2]


def test_removals_are_not_lost_if_listing_them_fails(chain, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    chain.source.erase("t", torch.arange(5))
    with monkeypatch.context() as patch:
        patch.setattr(history.History, "note_removals", fail)
        with pytest.raises(torch.OutOfMemoryError):
            push(chain.source, range(100, 1000))
    assert saved_table(chain.delta(), "t").whole


def test_a_delta_that_leaves_another_count_of_rows_is_reported(chain, monkeypatch):
    monkeypatch.setattr(history.History, "note_removals", lambda *_: None)
    chain.source.erase("t", torch.arange(5))
    with pytest.raises(heterps.StateError, match=r"now has 20 rows.* says 15"):
        chain.delta()


def test_a_key_that_is_removed_and_made_again_is_sent_afresh(chain):
    erase(chain.source, [1, 2]), pull(chain.source, [1, 2]), erase(chain.source, [2])
    assert contents(chain.delta()) == ([1], [2])
    erase(chain.source, [1])
    assert contents(chain.delta()) == ([], [1])


@pytest.mark.parametrize("resumed", [False, True])
def test_more_removals_than_rows_give_way_to_a_whole_table(chain, resumed, monkeypatch):
    monkeypatch.setattr(history, "_LEAST_REMOVALS", 4)
    erase(chain.source, range(5))
    assert not saved_table(chain.delta()).whole
    erase(chain.source, range(5, 15))
    assert chain.recorded() == []
    if resumed:
        chain.source = chain.loaded(chain.write(heterps.save))
    delta = chain.delta()
    assert (saved_table(delta).whole, saved_table(delta, "u").whole) == (True, False)
    assert contents(delta) == (list(range(15, 20)), [])
    erase(chain.source, [15])
    assert contents(chain.delta()) == ([], [15])


@pytest.mark.parametrize("neighbour_stays", [True, False])
def test_a_cleared_table_is_sent_whole(chain, neighbour_stays):
    gone = list(range(1 if neighbour_stays else 20))
    erase(chain.source, gone, "u"), chain.source.clear("t"), pull(chain.source, [3, 30])
    delta = chain.delta()
    assert (contents(delta), contents(delta, "u")) == (([3, 30], []), ([], gone))


def test_load_state_dict_counts_as_a_change(device, tmp_path):
    source, other = Training(device).train(range(3)), Training(device, seed=1).train([20])
    source.save(tmp_path / "base")
    follower, changed = (Training(device).load(tmp_path / "base") for _ in range(2))
    source.model.load_state_dict(other.model.state_dict())
    source.save_delta(tmp_path / "delta")
    assert_alike(follower.load(tmp_path / "delta").train([21]), source.train([21]))
    changed.model.load_state_dict(changed.model.state_dict())
    with refused("has changed since"):
        changed.load(tmp_path / "delta")


def test_a_follower_may_hold_only_some_of_the_tables(chain, device, tmp_path):
    push(chain.source, [1]), push(chain.source, [2], "u"), erase(chain.source, [3], "u")
    follower = plain_tables(device, "u")
    for path in (tmp_path / "1", chain.delta()):
        heterps.load(path, follower, strict=False)
    assert_same_bits(exported(follower)["u"], exported(chain.source)["u"])


def test_the_list_of_parents_is_bounded(chain, monkeypatch):
    monkeypatch.setattr(history, "_MOST_PARENTS", 2)
    fulls = [chain.write(heterps.save) for _ in range(4)]
    parents = read_manifest(chain.delta()).parents
    assert parents[1:] == [read_manifest(full).id for full in fulls[2:]]


@pytest.mark.parametrize("seed", range(4))
def test_any_history_is_followed(device, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_LEAST_REMOVALS", 12)
    chain = Chain(tmp_path, device, **(POLICIES | {"max_rows": 12} if seed % 2 else {}))
    choose, starts = random.Random(seed), [[tmp_path / "1", chain.delta()]]
    for _ in range(120):
        table, keys = choose.choice("tu"), choose.choices(range(40), k=12)
        action = choose.choices(
            ["push", "pull", "erase", "assign", "clear", "full", "delta", "resume"],
            [12, 3, 4, 2, 0.5, 2, 2, 2],
        )[0]
        if action in ("push", "pull", "erase"):
            {"push": push, "pull": pull, "erase": erase}[action](chain.source, keys, table)
        elif action == "assign":
            chain.source.build_ps(table, keys_of(keys, device), torch.rand(12, 2))
        elif action == "clear":
            chain.source.clear(table)
        elif action == "full":
            starts.append([chain.write(heterps.save)])
        elif action == "resume":
            chain.source = chain.loaded(*starts[-1])
        else:
            delta = chain.delta()
            for start in starts:
                chain.assert_level(chain.loaded(*start, delta))
            starts = [[*starts[-1], delta]]
    chain.delta()


@on_two_cpu_ranks
def test_a_table_is_sent_whole_if_one_rank_has_lost_track(job, tmp_path):
    job.patch.setattr(history, "_LEAST_REMOVALS", 0)
    chain = Chain(tmp_path, job.device)
    erase(chain.source, [key for key in range(20) if owner(key, 2) == 1])
    delta = chain.delta()
    assert saved_table(delta).whole
    assert stored_keys(delta) == [key for key in range(20) if owner(key, 2) == 0]


@on_two_cpu_ranks
def test_a_job_resumed_at_another_world_size_still_serves_the_follower(job, tmp_path):
    single = Chain(tmp_path / f"rank{job.rank}", job.device, group=job.alone)
    single.delta()
    push(single.source, range(5)), erase(single.source, range(10, 16))
    single.write(heterps.save)
    job.communicator.barrier()
    heterps.load(tmp_path / "rank0" / "3", spread := plain_tables(job.device, "tu"))
    heterps.save_delta(delta := tmp_path / "delta", spread)
    assert contents(delta) == (list(range(5)), list(range(10, 16)))
    if job.rank == 0:
        heterps.load(delta, single.follower)
        single.assert_level(single.follower)
