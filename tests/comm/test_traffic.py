"""What crosses which link, as the counters show it."""

import itertools

import pytest
import torch
from helpers import LocalTable, assert_same_bits
from jobs import Job, Shape, launch_command, on_ranks
from oracle import mix, owner

import heterps
from heterps import HeterComm, TableConfig, rules
from heterps.backend import backend_for
from heterps.bench.workloads import WORKLOADS, scramble
from heterps.comm.job.communicator import job_of

PACKET_BYTES = 12


def exchange_stats(job, comm):
    """Every rank's."""
    return job_of(job.communicator).gather(comm.stats()["exchange"])


@on_ranks
def test_each_key_takes_its_path_once_however_many_ranks_want_it(job):
    comm = HeterComm([TableConfig("t", 8)], device=job.device, group=job.group)
    wanted = [torch.randint(150, (200,)) for _ in range(job.size)]
    comm.pull_sparse("t", wanted[job.rank])
    comm.push_sparse("t", wanted[job.rank], torch.ones(200, 8))

    topology, expected = job.communicator.topology, {}
    for rank, keys in enumerate(wanted):
        for key in keys.tolist():
            path = topology.path(rank, owner(key, job.size))
            for pair in itertools.pairwise(path.ranks):
                expected.setdefault(pair, set()).add(key)
    relays = {topology.path(a, b).relays for a in range(job.size) for b in range(job.size)}
    if job.route == "relayed":
        assert relays >= ({(1,)} if job.layout == "1x3" else {(0, 3)})

    stats = comm.stats()["exchange"]
    for source in set(range(job.size)) - {job.rank}:
        moved = [hop["bytes_by_rank"].get(source) for hop in stats["hops"]]
        total = {
            kind: sum(part[kind] for part in moved if part) for kind in stats["bytes"]["inner"]
        }
        count = total["keys"] // (2 * PACKET_BYTES)
        assert total == {
            "keys": 2 * PACKET_BYTES * count,
            "pulled": 32 * count,
            "pushed": 32 * count,
        }
        least = len(expected.get((source, job.rank), ()))
        # Within a node, a relay hands on its own keys one hop before those that it was given.
        assert least <= count <= least * max(sum(map(bool, moved)), 1)
    assert stats["keys_before_dedup"] == 400
    assert stats["keys_after_dedup"] == 2 * len(wanted[job.rank].unique())
    assert stats["hops"][-1]["keys_after_dedup"] == 2 * comm.stats()["tables"]["t"]["rows"]
    assert stats["hops"][-1]["keys_before_dedup"] >= stats["hops"][-1]["keys_after_dedup"]


@on_ranks
def test_stats_name_the_transports_and_time_the_phases(job):
    comm = HeterComm([TableConfig("t", 8)], device=job.device, group=job.group)
    comm.pull_sparse("t", torch.arange(100))
    stats, topology = comm.stats()["exchange"], job.communicator.topology
    inner, inter = job.communicator.inner.world_size > 1, job.communicator.inter.world_size > 1
    network = "nccl" if job.device == "cuda" and job.layout[0] == "2" else "gloo"
    within = network if job.route == "collectives" else "peer memory"
    transports = {(hop["between_nodes"], hop["transport"]) for hop in stats["hops"]}
    assert transports == {*[(False, within)] * inner, *[(True, network)] * inter}
    assert len(topology.nodes) == (2 if job.route == "uneven" else int(job.layout[0]))
    assert {phase: seconds > 0 for phase, seconds in stats["seconds"].items()} == {
        "inner_exchange": inner,
        "inner_barrier": inner,
        "all_to_all": inter,
        "node_barrier": inter,
        "roll_call": True,
    }
    assert (stats["fallback"] is None) == (job.route != "collectives")


@on_ranks(layouts=["2x2"], routes=["direct", "relayed"], launchers=["torchrun"])
def test_no_key_of_onehot16_leaves_a_node_twice(job):
    workload = WORKLOADS["onehot16"]
    tables = [TableConfig(feature, workload.dim) for feature in workload.features]
    module = heterps.EmbeddingBagCollection(tables, device=job.device, group=job.group)
    keys = scramble(workload.draw(torch.Generator().manual_seed(job.rank)))
    module(heterps.SparseBatch(workload.features, keys, workload.lengths("cpu")))
    counted = [part["bytes"]["inter"] for part in exchange_stats(job, module.comm)]

    node_keys = job.communicator.inner.all_gather(keys.view(26, -1))
    distinct = [node_keys[:, table].unique().numpy().view("u8") for table in range(26)]
    # With two nodes, the top bit of the owner's hash is the owner's node.
    leaving = sum(int((mix(mix(part)) >> 63 != job.communicator.node).sum()) for part in distinct)
    pairs = int(job.communicator.all_reduce(torch.tensor(leaving * (job.rank % 2))))
    assert sum(part["keys"] for part in counted) == PACKET_BYTES * pairs
    assert sum(part["pulled"] for part in counted) == 4 * 16 * pairs


@on_ranks(layouts=["2x1", "2x2"], routes=["direct"])
@pytest.mark.parametrize("compression", ["bfloat16", "int16"])
def test_compression_keeps_to_its_bound_and_halves_the_bytes(job, compression):
    configs = [TableConfig(str(dim), dim, rule=rules.SGD(lr=1)) for dim in (64, 5)]
    comm = HeterComm(configs, device=job.device, compression=compression)
    keys = torch.arange(400)
    away = torch.tensor([owner(key, 2) != job.communicator.node for key in keys.tolist()])

    def assert_near(found, exact, crossed):
        error = (found.cpu().double() - exact).abs()
        peaks = exact.abs().amax(1, keepdim=True)
        assert (error <= (exact.abs() / 256 if compression == "bfloat16" else peaks / 64000)).all()
        assert error[crossed].any()
        assert not error[~crossed].any()

    for config in configs:
        name, dim = config.name, config.dim
        values = torch.randn(400, dim) * torch.logspace(-30, 38, 400)[:, None].clamp(max=5e37)
        values[:2], values[2:9, 0] = 0, torch.finfo(torch.float32).max
        comm.build_ps(name, keys, values)
        before = comm.stats()["exchange"]["bytes"]["inter"]
        assert_near(comm.pull_sparse(name, keys), values, away)
        after = comm.stats()["exchange"]["bytes"]["inter"]
        rows = (after["keys"] - before["keys"]) // PACKET_BYTES
        row_bytes = {"bfloat16": 2 * dim, "int16": 4 + 2 * (dim + dim % 2)}[compression]
        assert after["pulled"] - before["pulled"] == rows * row_bytes > 0
        assert comm.find(name, keys + 200)[1].tolist() == [True] * 200 + [False] * 200

        comm.build_ps(name, keys, torch.zeros(400, dim))
        given = slice(400 if job.rank == 0 else 0)
        comm.push_sparse(name, keys[given], values[given])
        own_keys, rows = LocalTable(comm, name).export()
        crossed = torch.full((len(own_keys),), job.communicator.node != 0)
        if job.communicator.node:
            assert_near(rows, -values[own_keys.cpu()], crossed)
        else:
            assert_same_bits(rows, -values[own_keys.cpu()])


@on_ranks(layouts=["2x1"], launchers=["torchrun"])
@pytest.mark.parametrize("compression", ["bfloat16", "int16"])
@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
def test_compression_does_not_hide_an_overflow(job, compression, poison):
    table = heterps.Embedding(6, name="t", device=job.device, compression=compression)
    out = table(torch.tensor([next(key for key in range(99) if owner(key, 2) == 1)]))
    grad = torch.ones_like(out)
    grad[0, 3] = poison if job.rank == 0 else 1
    out.backward(grad)
    assert not heterps.Optimizer(table).clip_grad_norm_(1.0).isfinite()


def assert_trains(comm, job):
    keys = torch.arange(100)
    before = comm.pull_sparse("t", keys)
    comm.push_sparse("t", keys, torch.ones(100, 4))
    assert_same_bits(comm.pull_sparse("t", keys), before - job.size)


def new_comm(job, **options):
    return HeterComm([TableConfig("t", 4, rule=rules.SGD(lr=1))], device=job.device, **options)


@on_ranks(layouts=["1x2", "1x3", "2x2"], routes=["direct", "relayed"])
def test_all_fall_back_and_say_why_if_one_ranks_writes_are_dropped(job):
    group, kind = job.group, type(backend_for(job.device).runtime)
    if job.rank == job.size - 1:
        job.patch.setattr(kind, "attach", lambda runtime, handle: runtime.share(2**17))
    told = f"a write by rank {job.size - 1} did not arrive"
    with pytest.warns(RuntimeWarning, match=f"peer memory does not work.*{told}"):
        comm = new_comm(job, group=group)
    assert_trains(comm, job)
    stats = comm.stats()["exchange"]
    assert told in stats["fallback"]
    assert "peer memory" not in [hop["transport"] for hop in stats["hops"]]


@on_ranks(devices=["cpu"], layouts=["1x3", "2x2"], routes=["direct"])
def test_ranks_that_share_no_host_memory_fall_back_too(job):
    if job.rank == 1:
        job.forbid_peer_memory()
    with job.new_communicator(60) as communicator:
        with pytest.warns(RuntimeWarning, match="on rank 1, the test forbids it"):
            comm = new_comm(job, group=communicator)
        assert_trains(comm, job)


def train_through_peer_memory(job):
    comm = new_comm(job)
    assert_trains(comm, job)
    return comm.stats()["exchange"]["hops"][0]["transport"]


def test_peer_memory_works_beside_expandable_segments(gpu):
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    fresh = [launch_command("torchrun", 2, fresh=True)]  # torch may read it as it loads.
    with Job(Shape(gpu, "torchrun", "1x2"), environment=settings, commands=fresh) as job:
        assert job.run(train_through_peer_memory) == ["peer memory"] * 2
