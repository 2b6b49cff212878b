"""`keys`, `top_k` and `sample` on several ranks, beside a lone table with the same rows."""

import pytest
import torch
from helpers import assert_same_bits
from jobs import on_ranks
from retrieval_oracle import scrambled
from tier_helpers import storage_over, tiers

import heterps
from heterps import HashTable, HeterComm, TableConfig, rules

on_jobs = on_ranks(layouts=["1x2", "1x3", "2x1"], routes=["direct"], launchers=["torchrun"])


def twins(job, rows, storage=None, dim=16):
    """The rows have few distinct values, so that ranks tie."""
    config = TableConfig("t", dim, rule=rules.SGD(), max_rows=10**6)
    comm = HeterComm([config], device=job.device, group=job.group, storage=storage)
    alone, keys = HashTable(config, device="cpu"), scrambled(rows)
    values = torch.randint(-1, 2, (rows, dim)).float()
    comm.build_ps("t", keys[job.rank :: job.size], values[job.rank :: job.size])
    alone.assign(keys, values)
    uses = keys[(torch.rand(job.size, 500) ** 4 * min(rows, 200)).long()]
    comm.push_sparse("t", uses[job.rank], torch.zeros(500, dim))
    alone.push(uses.flatten(), torch.zeros(uses.numel(), dim))
    return comm, alone


def assert_like_a_lone_table(job, comm, alone):
    """The ranks' arguments differ in size and in form."""
    assert_same_bits(comm.keys("t"), alone.keys())
    queries = torch.randint(-2, 3, (job.size, 9, alone.config.dim)).float()[
        job.rank, : 4 * job.rank + 1
    ]
    best = alone.top_k(queries, 3)[1]
    exclude = [None, best, (best[:, 0], torch.ones(len(best), dtype=torch.int32))][job.rank]
    for k in (0, 1, 40):
        expected = alone.top_k(queries, k, exclude=exclude)
        assert_same_bits(comm.top_k("t", queries, k, exclude=exclude), expected)
    for some in (queries[: job.rank], queries[:0]):
        assert_same_bits(comm.top_k("t", some, 5), alone.top_k(some, 5))
    for power in (0, 0.75):
        for count, seed in ((500, 7), (21 * job.rank, torch.tensor(job.rank))):
            found = comm.sample("t", count, seed=seed, power=power)
            expected = alone.sample(count, seed=seed, power=power)
            assert_same_bits(found[0], expected[0])
            torch.testing.assert_close(found[1].cpu(), expected[1])


@on_jobs
def test_ranks_give_what_one_gives(job):
    for rows in (1, 5000):
        assert_like_a_lone_table(job, *twins(job, rows))


@on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_so_do_ranks_with_tiers(job, tmp_path):
    comm, alone = twins(job, 5000, storage_over("host+disk", tmp_path, 2**19), dim=128)
    assert tiers(comm, "rows")["disk"]
    assert_like_a_lone_table(job, comm, alone)


@on_jobs
def test_one_ranks_bad_argument_raises_on_all_and_they_go_on(job):
    (comm, alone), is_last = twins(job, 100), job.rank == job.size - 1
    queries = torch.ones(2, 16)
    with pytest.raises(ValueError if is_last else heterps.PeerError, match="holds inf"):
        comm.top_k("t", queries / (not is_last), 3)
    with pytest.raises(heterps.PeerError, match="k=3"):
        comm.top_k("t", queries, 3 + is_last)
    with pytest.raises(heterps.PeerError, match="out of step"):
        comm.sample("t", 3, seed=0, power=is_last * 1.0)
    assert_like_a_lone_table(job, comm, alone)


@on_jobs
def test_sampling_an_emptied_table_raises_on_all(job):
    comm, _ = twins(job, 100)
    comm.clear("t")

    def train_on_negatives():
        comm.pull_sparse("t", comm.sample("t", 5, seed=0)[0])
        comm.size("t")

    with pytest.raises(heterps.Error, match="found a table with no rows"):
        train_on_negatives()
    assert comm.size("t") == 0


@on_ranks(devices=["cuda"], layouts=["2x1"], routes=["direct"], launchers=["torchrun"])
def test_over_nccl_sample_does_not_wait_for_the_gpu(job):
    comm, _ = twins(job, 1000)
    for power in (0, 0.75):
        comm.sample("t", 100, seed=0, power=power)
        torch.cuda.synchronize()
        torch.cuda._sleep(4_000_000_000)
        busy = torch.cuda.current_stream().record_event()
        comm.sample("t", 100, seed=1, power=power)
        assert not busy.query()
