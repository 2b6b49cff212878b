"""Tiers, ranks, policies, deltas, graphs and half precision, several at a time."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_bits
from jobs import on_ranks
from row_oracle import PolicyOracle
from scenario import NAMES, SAMPLES, Case, Life

from heterps.checkpoint.manifest import read_manifest

pytestmark = pytest.mark.usefixtures("one_thread")

# Each kind of row meets each policy, each set of lower tiers, and each way of stepping.
ALONE = [
    Case("float16", "admit+ttl", lower="host+disk", prefetches=True, scales=True, seed=1),
    Case("float16", "lfu", shared=True, clips=True, lower="disk", follower="host", seed=2),
    Case("float16", "admit+lru", lookups=2, lower="host", follower="disk", seed=3),
    Case("bfloat16", "admit+lfu", lookups=2, lower="disk", prefetches=True, seed=4),
    Case("bfloat16", "ttl+lru", clips=True, lower="host+disk", scales=True, seed=5),
    Case("bfloat16", "", shared=True, lower="host", follower="host+disk", seed=6),
    Case("ctr", "admit+ttl+lru", shared=True, lower="disk", scales=True, seed=7),
    Case("ctr", "lfu", clips=True, lower="host", follower="disk", prefetches=True, seed=8),
    Case("ctr", "admit", lookups=2, lower="host+disk", follower="host", seed=9),
]
SPREAD = [
    Case("float16", "admit+ttl+lru", lower="host+disk", prefetches=True, scales=True, seed=10),
    Case("bfloat16", "lfu", lookups=2, clips=True, lower="host", follower="host+disk", seed=11),
    Case("ctr", "admit+ttl", shared=True, lower="disk", seed=12),
]
REPLAYED = [
    Case("float16", "admit+ttl+lru", follower="disk", replays=True, seed=13),
    Case("bfloat16", "lfu", lookups=2, clips=True, replays=True, seed=14),
    Case("ctr", "admit+ttl", shared=True, replays=True, seed=15),
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def assert_paths_ran(life):
    case, stats = life.case, life.model.comm.stats()["tables"]["item"]
    deltas = [read_manifest(path) for path, is_delta in life.chain if is_delta]
    tables = [table for delta in deltas for table in delta.tables]
    assert not any(table.whole for table in tables)
    assert any(table.parts("removed") for table in tables)
    assert any(table.parts("waiting") for table in tables) == ("admit" in case.policy)
    assert bool(stats["evicted"]) == (case.policy not in ("", "admit"))
    assert stats["growths"]
    assert not stats["dropped_updates"]
    fetched_from = [tier for tier, count in life.fetched.items() if count]
    assert fetched_from == [] if case.lower is None else case.lower.split("+")[-1] in fetched_from
    if case.follower:
        assert life.follower.comm.stats()["tiers"][case.follower.split("+")[-1]]["written"]
    assert life.scaler.get_scale() == (32768 if case.scales else 1)


def live_beside_a_plain_run(case, device, folder, job=None):
    life, plain = Life(case, device, job, folder).live(), Life(case.plain(), device, job).live()
    assert_same_bits(life.seen, plain.seen)
    assert_same_bits(life.model.state(), plain.model.state())
    assert_paths_ran(life)
    return life


@each(ALONE)
def test_tiers_deltas_and_resuming_change_no_bit(device, tmp_path, case):
    live_beside_a_plain_run(case, device, tmp_path)


@on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
@each(SPREAD)
def test_nor_do_they_on_two_ranks_with_a_follower_on_one(job, tmp_path, case):
    live_beside_a_plain_run(case, job.device, tmp_path, job)


@on_ranks(devices=["cpu"], layouts=["2x2"], routes=["relayed"], launchers=["torchrun"])
@each(SPREAD[:1])
def test_nor_do_they_between_nodes(job, tmp_path, case):
    live_beside_a_plain_run(case, job.device, tmp_path, job)


@each(REPLAYED)
def test_replays_between_erases_deltas_and_resuming_change_no_bit(gpu, tmp_path, case):
    assert live_beside_a_plain_run(case, gpu, tmp_path).replayed > 10


@on_ranks(devices=["cuda"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
@each(REPLAYED[:2])
def test_nor_do_replays_on_two_ranks(job, tmp_path, case):
    assert live_beside_a_plain_run(case, job.device, tmp_path, job).replayed > 10


def occurrences(batches, name, case):
    """The keys, and the gradient of each one's elements."""
    keys, grads = [], []
    for batch in batches:
        each_sample = (batch["click"].cpu().double() + 1) / SAMPLES
        if name == "item":
            keys += batch["item"][0].tolist()
            grads += each_sample.repeat_interleave(batch["item"][1].cpu()).tolist()
        if name == "user" or case.shared:
            keys += batch["user"].tolist()
            grads += each_sample.tolist()
    return keys, np.array(grads)


def oracle_after(journals, config, case):
    """`journals` has one for each rank."""
    oracle = PolicyOracle(config, ranks=len(journals))
    for entries in zip(*journals, strict=True):
        (call, *_), *columns = zip(*entries, strict=True)
        if call == "step":
            batches, (norm, *_) = columns
            keys, grads = occurrences(
                [batch for own in batches for batch in own], config.name, case
            )
            oracle.push(keys, np.outer(grads / len(journals) / max(norm, 1), np.ones(config.dim)))
        elif call == "pull":
            oracle.pull(occurrences(columns[0], config.name, case)[0])
        elif call == "shrink":
            oracle.evict()
        elif columns[0][0] == config.name:
            keys, *values = map(torch.cat, columns[1:])
            getattr(oracle, call)(keys.tolist(), *values)
    return oracle


def check_against_the_oracle(case, device, job=None):
    life = Life(case, device, job).live()
    journals = [life.journal] * life.ranks
    if job:
        dist.all_gather_object(journals, life.journal)
    for name, config in zip(NAMES, life.model.tables, strict=True):
        oracle, state = oracle_after(journals, config, case), life.model.state()[name]
        exact = torch.from_numpy(np.array([oracle.rows[key] for key in state["keys"].tolist()]))
        oracle.assert_state(state | {"vector": exact}, life.rank)
        # Each of some 20 updates, of about 0.01, is rounded by up to 2^-11.
        torch.testing.assert_close(state["vector"].double(), exact, rtol=0, atol=4e-3)
        assert oracle.evicted


@on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_the_plain_run_follows_the_oracle(job):
    case = Case("float16", "admit+ttl+lru", shared=True, clips=True)
    check_against_the_oracle(case, job.device, job)
