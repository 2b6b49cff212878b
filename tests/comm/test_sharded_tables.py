"""HeterComm's own calls, on several ranks. Every rank draws all ranks' inputs, for the oracle."""

import copy
import gc
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from helpers import LocalTable, assert_same_bits
from jobs import on_ranks
from oracle import AWKWARD_KEYS, RULES, OracleTable, owner

import heterps
from heterps import HeterComm, TableConfig, rules
from heterps.engine import shard
from heterps.table.arena import Arena

PLAIN = TableConfig("t", 4, rule=rules.SGD(lr=1))
NO_KEYS = torch.arange(0)


def spread(job, *configs, **options):
    return HeterComm(configs or [PLAIN], device=job.device, seed=3, group=job.group, **options)


def assert_holds(job, comm, oracle):
    """Each rank has exactly the oracle's rows that it owns."""
    own = copy.copy(oracle)
    own.rows = {key: row for key, row in oracle.rows.items() if owner(key, job.size) == job.rank}
    own.assert_matches(*LocalTable(comm, oracle.config.name).export())
    assert comm.size(oracle.config.name) == len(oracle.rows)


def pull_and_push(job, comm, oracle, keys):
    """`keys` has each rank's."""
    name, dim = oracle.config.name, oracle.config.dim
    grads = [torch.randn(len(own), dim) for own in keys]
    expected = [oracle.leaf(key).detach().numpy() for key in keys[job.rank].tolist()]
    found = comm.pull_sparse(name, keys[job.rank])
    np.testing.assert_allclose(found.cpu(), np.reshape(expected, (-1, dim)), rtol=2e-5, atol=2e-5)
    comm.push_sparse(name, keys[job.rank], grads[job.rank])
    oracle.push(torch.cat(keys).tolist(), torch.cat(grads))
    oracle.leaves = {}


@on_ranks
def test_every_rule_and_width_gives_the_oracles_rows(job):
    configs = [
        TableConfig(f"t{dim}", dim, rule=rule, padding_key=5 if dim == 17 else None)
        for dim, rule in zip((1, 3, 17, 16, 1000), RULES, strict=True)
    ]
    comm, choices = spread(job, *configs), torch.tensor([*AWKWARD_KEYS, *range(1, 40)])
    for config in configs:
        oracle = OracleTable(config, 3)
        for _ in range(2):
            keys = [choices[torch.randint(len(choices), (50 + r,))] for r in range(job.size)]
            pull_and_push(job, comm, oracle, keys)
        assert_holds(job, comm, oracle)


@on_ranks
def test_rows_arrive_with_the_bits_that_one_process_has(job):
    configs = [TableConfig(str(dtype), 12, dtype=dtype) for dtype in (torch.float32, torch.float16)]
    comm, keys = spread(job, *configs), torch.randint(-500, 500, (job.size, 3000))[job.rank]
    for config in configs:
        alone = heterps.HashTable(config, device=job.device, seed=3)
        assert_same_bits(comm.pull_sparse(config.name, keys), alone.pull(keys))


@on_ranks
def test_find_erase_and_clear(job):
    comm = spread(job, TableConfig("t", 4, padding_key=3), TableConfig("other", 4))
    keys = torch.arange(40)
    values = comm.pull_sparse("t", keys[:30]).cpu()
    comm.pull_sparse("other", keys)
    comm.erase("t", torch.tensor([job.rank + 10, 20, 20, 99]))
    present = (keys < 30) & (keys != 3) & (keys != 20) & ((keys < 10) | (keys >= 10 + job.size))
    expected = torch.cat((values, torch.zeros(10, 4))) * present[:, None]
    assert_same_bits(comm.find("t", keys), (expected, present))
    assert comm.size("t") == present.sum()
    comm.clear("t")
    assert (comm.size("t"), comm.size("other")) == (0, 40)


@on_ranks
def test_ranks_with_no_keys_or_no_rows(job):
    comm, oracle = spread(job), OracleTable(PLAIN, 3)
    last_ranks = torch.tensor([key for key in range(99) if owner(key, job.size) == job.size - 1])
    pull_and_push(job, comm, oracle, [NO_KEYS] * job.size)
    pull_and_push(job, comm, oracle, [last_ranks] * job.size)
    assert (comm.stats()["tables"]["t"]["rows"] > 0) == (job.rank == job.size - 1)
    for only in range(job.size):
        keys = [torch.arange(50) if rank == only else NO_KEYS for rank in range(job.size)]
        pull_and_push(job, comm, oracle, keys)
    comm.erase("t", NO_KEYS)
    assert comm.find("t", NO_KEYS)[0].shape == (0, 4)
    assert_holds(job, comm, oracle)


@on_ranks(routes=["direct"])
def test_multiples_of_1024_are_spread_evenly(job):
    comm = spread(job, TableConfig("t", 1))
    comm.pull_sparse("t", torch.arange(job.rank, 10**6, job.size) * 1024)
    stats = comm.stats()["tables"]["t"]
    assert stats["rows"] == pytest.approx(10**6 / job.size, rel=0.02)
    assert stats["mean_probe"] < 2.5  # It would be far more if the two hashes were related.


@on_ranks
def test_buffers_grow_for_a_batch_100_times_the_last_and_all_for_one_owner(job):
    config = TableConfig("t", 512, rule=rules.SGD(lr=1))  # A GPU's least window has 2 MiB.
    comm, oracle = spread(job, config), OracleTable(config, 3)
    pull_and_push(job, comm, oracle, [torch.arange(15)] * job.size)
    before = comm.stats()["exchange"]["buffer_growths"]
    first_ranks = torch.tensor([key for key in range(9000) if owner(key, job.size) == 0])
    keys = [first_ranks[100 * rank :][:1500] for rank in range(job.size)]
    pull_and_push(job, comm, oracle, keys)
    grown = comm.stats()["exchange"]["buffer_growths"]
    pull_and_push(job, comm, oracle, keys)
    assert before < grown == comm.stats()["exchange"]["buffer_growths"]
    assert_holds(job, comm, oracle)


@on_ranks
def test_build_ps_takes_chunks_from_any_rank(job):
    job.patch.setattr(shard, "CHUNK_BYTES", 100 * (8 + 16))
    comm, oracle = spread(job, compression="bfloat16"), OracleTable(PLAIN, 3)
    comm.freeze("t")
    keys = [torch.randint(300, (430 * rank,)) + 1000 * rank for rank in range(job.size)]
    values = [torch.randn(len(own), 4, dtype=torch.float64) for own in keys]
    comm.build_ps("t", keys[job.rank], values[job.rank])
    oracle.assign(torch.cat(keys).tolist(), torch.cat(values))
    assert_holds(job, comm, oracle)

    comm.build_ps("t", torch.tensor([7, 7]), torch.tensor([[0.0] * 4, [job.rank + 1.0] * 4]))
    assert comm.find("t", torch.tensor([7]))[0].unique().item() in range(1, job.size + 1)


@on_ranks(routes=["direct"])
def test_settings_reach_every_shard(job):
    comm, keys = spread(job), torch.arange(3000)
    comm.reserve("t", 3000)
    growths = comm.stats()["tables"]["t"]["growths"]
    comm.build_ps("t", keys, torch.zeros(3000, 4))
    assert comm.stats()["tables"]["t"]["growths"] == growths
    comm.set_lr("t", 0.25)
    comm.push_sparse("t", keys, torch.ones(3000, 4))
    comm.set_mode(infer=True)
    comm.push_sparse("t", keys + 1, torch.ones(3000, 4))
    assert comm.pull_sparse("t", keys + 1)[:, 0].tolist() == [-0.25 * job.size] * 2999 + [0]


@on_ranks
def test_bad_input_on_one_rank_is_raised_on_all_and_changes_nothing(job):
    comm, keys, bad = spread(job), torch.arange(20), job.rank == job.size - 1
    before = comm.pull_sparse("t", keys)

    def with_no_output(read):
        with pytest.MonkeyPatch.context() as patch:
            if bad:
                patch.setattr(comm._engine.backend, "floats", mock.Mock(side_effect=MemoryError))
            read("t", keys + 50)

    for kind, call in (
        (TypeError, lambda: comm.pull_sparse("t", keys.float() if bad else keys + 50)),
        (ValueError, lambda: comm.push_sparse("t", keys, torch.ones(20, 4 + bad))),
        (ValueError, lambda: comm.build_ps("t", keys, torch.ones(20, 4) / (1 - bad))),
        (ValueError, lambda: comm.erase("u" if bad else "t", keys)),
        (ValueError, lambda: comm.find(["t"] if bad else "t", keys)),
        (MemoryError, lambda: with_no_output(comm.find)),
        (MemoryError, lambda: with_no_output(comm.pull_sparse)),
    ):
        told = f"rank {job.size - 1} could not take part in .*: {kind.__name__}"
        with pytest.raises(kind) if bad else pytest.raises(heterps.PeerError, match=told):
            call()
    assert comm.size("t") == 20
    assert_same_bits(comm.pull_sparse("t", keys), before)


@on_ranks
def test_calls_in_a_different_order_are_refused_at_once(job):
    comm, twin, keys = spread(job, PLAIN, TableConfig("u", 4)), spread(job), torch.arange(9)
    for first, others in (
        (
            lambda: comm.pull_sparse("t", keys),
            lambda: comm.push_sparse("t", keys, torch.ones(9, 4)),
        ),
        (lambda: comm.pull_sparse("t", keys), lambda: comm.pull_sparse("u", keys)),
        (lambda: comm.pull_sparse("t", keys), lambda: twin.pull_sparse("t", keys)),
        (lambda: comm.set_lr("t", 1), lambda: comm.set_lr("t", 2)),
        (lambda: comm.size("t"), lambda: spread(job)),
    ):
        with pytest.raises(heterps.PeerError, match=r"out of step: rank \d called .*, and rank \d"):
            (others if job.rank else first)()
    assert (comm.size("t"), comm.size("u"), twin.size("t")) == (0, 0, 0)
    assert comm.pull_sparse("t", keys).all()


@on_ranks(routes=["direct"])
def test_differing_configurations_are_refused(job):
    odd = job.rank == job.size - 1
    for configs, options, told in (
        ([TableConfig("t", 4 + odd)], {}, "dim=4.*dim=5"),
        ([TableConfig("t", 4, rule=rules.SGD(1 + odd))], {}, "lr=1.*lr=2"),
        ([PLAIN, TableConfig("u", 4)][: 1 + odd], {}, "name='u'"),
        ([PLAIN], {"seed": int(odd)}, "seed=0.*seed=1"),
        ([PLAIN], {"compression": "int16" if odd else None}, "None.*int16"),
    ):
        with pytest.raises(heterps.PeerError, match=f"differ in their tables: rank 0 has .*{told}"):
            HeterComm(configs, device=job.device, **options)


@on_ranks
def test_a_shard_that_cannot_grow_stops_the_update_on_all(job):
    comm, keys, full = spread(job), torch.arange(50), job.rank == 1
    before = comm.pull_sparse("t", keys)

    def refuse(*_):
        raise MemoryError("the test forbids it")

    many = torch.arange(10**5)
    with job.patch.context() as patch:
        if full:
            patch.setattr(Arena, "grow", refuse)
        with pytest.raises(
            heterps.CapacityError if full else heterps.PeerError, match="cannot grow"
        ):
            comm.push_sparse("t", many, torch.ones(len(many), 4))
    assert_same_bits(comm.pull_sparse("t", keys), before)


@on_ranks(layouts=["1x3", "2x2"], routes=["direct"], launchers=["torchrun"])
def test_memory_and_descriptors_stay_level(job):
    def use_some(count):
        for _ in range(count):
            comm = spread(job, TableConfig("t", 256))
            comm.pull_sparse("t", torch.arange(5000))
            comm.close()
        with pytest.raises(heterps.StateError, match="closed"):
            comm.pull_sparse("t", NO_KEYS)
        del comm
        gc.collect()
        job.communicator.barrier()
        maps = psutil.Process().memory_maps(grouped=False)
        return psutil.Process().num_fds(), sum("heterps-" in each.path for each in maps)

    use_some(1)  # The peer memory of earlier tests' tables goes at the next set-up.
    early = use_some(2)
    assert use_some(10) == early
    with pytest.raises(TypeError, match="spread over ranks cannot be pickled"):
        copy.deepcopy(spread(job))
