"""`state_dict()` on several ranks, against the shards that each rank reads by itself."""

import io
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import POLICY, ClickModel, assert_same_bits, click_batch, train
from jobs import on_ranks
from oracle import owner

import heterps
from heterps import rules
from heterps.bench.local_ranks import on_local_ranks
from heterps.engine import whole
from heterps.engine.accumulator import GradientAccumulator
from heterps.table import host_copy

CPU, KEYS = torch.device("cpu"), torch.arange(60)
STORED = Path(__file__).parent / "stored"
on_two_layouts = on_ranks(layouts=["1x3", "2x1"], routes=["direct"], launchers=["torchrun"])


def trained(job, steps=3, **options):
    model = ClickModel(job.device, policy=POLICY, **options)
    train(model, optimizer := heterps.Optimizer(model), [10 * n + job.rank for n in range(steps)])
    return model, optimizer


def joined(shards):
    """The state that one process would give, if it had these ranks' rows."""
    state = dict(shards[0])
    for name in (name for name in state if "tables." in name):
        table, _, column = name.rpartition(".")
        if column == "stamp":
            state[name] = torch.cat((torch.tensor([1, 0, 1]), state[name][3:]))
            continue
        keys = f"{table}.{'waiting_' * column.startswith('waiting_')}keys"
        order = torch.cat([shard[keys] for shard in shards]).argsort()
        state[name] = torch.cat([shard[name] for shard in shards])[order]
    return state


def all_shards(job, model):
    torch.save(heterps.local_state_dict(model), file := io.BytesIO())
    data = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8).tolist()
    files = job.communicator._job.gather(data)
    return [torch.load(io.BytesIO(bytes(data))) for data in files]


def counter(group, name="t"):
    """After n calls of `count`, each of its values is n."""
    options = {"rule": rules.SGD(1), "init": heterps.Constant(0), "device": "cpu"}
    module = heterps.Embedding(2, name=name, group=group, **options)
    return module, heterps.Optimizer(module)


def count(module, optimizer):
    (-module(KEYS).sum()).backward()
    optimizer.step()


def values(state):
    assert state["tables.t.keys"].tolist() == KEYS.tolist()
    return set(state["tables.t.vector"].flatten().tolist())


@on_two_layouts
def test_rank_0_alone_saves_all_rows_and_they_load_at_any_world_size(job):
    model, optimizer = trained(job)
    expected = joined(all_shards(job, model))
    assert len(expected["emb.tables.user.waiting_keys"]) > 0
    if job.rank == 0:  # The others are in their next forward by then.
        torch.save(model.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert list(saved) == list(expected)
        assert {type(tensor) for tensor in saved.values()} == {torch.Tensor}
        assert_same_bits(dict(saved), expected)
    train(model, optimizer, [job.rank])

    alone = ClickModel(job.device, seed=5, policy=POLICY, group=job.alone)
    alone.load_state_dict(expected)
    assert_same_bits(dict(alone.state_dict()), expected)
    twin, twin_optimizer = trained(job, steps=1, seed=5)
    twin.load_state_dict(alone.state_dict())
    train(twin, twin_optimizer, [job.rank])
    assert_same_bits(heterps.local_state_dict(twin), heterps.local_state_dict(model))
    assert_same_bits(twin.state_dict(), model.state_dict())  # All ranks at once.


@on_ranks(layouts=["2x1"], routes=["direct"], launchers=["torchrun"])
@pytest.mark.parametrize("tiered", [False, True])
def test_a_rank_is_read_while_it_waits_in_a_barrier_of_torch(job, tiered, tmp_path):
    """On a GPU that is NCCL's, which holds up the stream that trains, and any kernel's loading."""
    storage = heterps.Storage(2**20, 2**20, tmp_path / str(job.rank)) if tiered else None
    table = {"rule": rules.Adam(), "admit_after": 2, "init": heterps.Normal(0, 1)}
    group = job.new_communicator(60)
    module = heterps.Embedding(256, name="t", storage=storage, group=group, **table)
    optimizer, state = heterps.Optimizer(module), None
    dist.barrier()  # NCCL connects on the host in its first call.
    for start in range(0, 3200, 40):  # The last step admits keys that are then never looked up.
        module(torch.arange(start, start + 80)).sum().backward()
        module(torch.arange(-start - 9, -start)).sum().backward()
        optimizer.step()
    if job.rank == 0:
        time.sleep(1 if job.device == "cuda" else 0)
        state = module.state_dict()
    dist.barrier()
    expected = joined(all_shards(job, module))
    assert_same_bits(dict(state or expected), expected)
    if tiered:
        assert all(tier["rows"] for tier in module.comm.stats()["tiers"].values())


@on_ranks(devices=["cuda"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_rank_is_read_after_its_last_replay(job):
    module, keys = heterps.Embedding(4, name="t"), KEYS.cuda()
    optimizer, graph = heterps.Optimizer(module), torch.cuda.CUDAGraph()
    for _ in range(3):
        module(keys).sum().backward()
        optimizer.step()
    with torch.cuda.graph(graph):
        module(keys).sum().backward()
        optimizer.step()
    for _ in range(5):
        optimizer.prepare_replay()
        graph.replay()
    state = module.state_dict() if job.rank == 0 else None
    job.communicator.barrier()
    expected = joined(all_shards(job, module))
    assert expected["tables.t.stamp"][-1] == 8
    assert_same_bits(dict(state or expected), expected)


def test_a_reader_waits_for_a_peer_that_has_not_yet_applied_the_step(monkeypatch, one_thread):
    asked, apply, ask = threading.Event(), GradientAccumulator.apply, whole._ask

    def late(accumulator):
        assert accumulator.engine.place[0] == 0 or asked.wait(60)
        time.sleep(0.1 * accumulator.engine.place[0])
        apply(accumulator)

    def body(job):
        module, optimizer = counter(job)
        (-module(KEYS).sum()).backward()
        optimizer.clip_grad_norm_(1e9)  # The gradients travel now, so applying them needs no peer.
        optimizer.step()
        return module.state_dict() if job.rank == 0 else None

    monkeypatch.setattr(GradientAccumulator, "apply", late)
    monkeypatch.setattr(whole, "_ask", lambda *given: asked.set() or ask(*given))
    assert values(on_local_ranks(2, CPU, body, 60)[0]) == {1}


def test_a_thread_of_one_rank_gets_two_modules_at_one_step_while_all_train(one_thread):
    def body(job):
        model = torch.nn.ModuleList([counter(job)[0], counter(job, "u")[0]])
        optimizer, seen = heterps.Optimizer(model), set()
        with ThreadPoolExecutor(1) as pool:
            readings = []
            for step in range(40):
                (-sum(module(KEYS).sum() for module in model)).backward()
                optimizer.step()
                readings += [pool.submit(model.state_dict)] if job.rank and step % 4 == 0 else []
        for state in (reading.result() for reading in readings):
            rows = torch.cat((state["0.tables.t.vector"], state["1.tables.u.vector"]))
            assert rows.tolist() == [[state["0.tables.t.stamp"][-1]] * 2] * 2 * len(KEYS)
            seen.add(int(rows[0, 0]))
        return seen

    assert len(on_local_ranks(2, CPU, body, 60)[1]) > 2


def test_a_reader_gets_the_rows_of_its_own_side_of_a_load(one_thread):
    loaded = threading.Event()

    def body(job):
        count(*(pair := counter(job)))
        module, first = pair[0], pair[0].state_dict()
        count(*pair)
        if job.rank == 1:  # It is ahead, and then behind.
            module.load_state_dict(first)
            loaded.set()
            job.barrier()
            time.sleep(0.1)
            return module.load_state_dict(first | {"tables.t.vector": torch.ones(60, 2) * 7})
        assert loaded.wait(60)
        assert values(module.state_dict()) == {2}
        module.load_state_dict(first)
        job.barrier()
        module.load_state_dict(first | {"tables.t.vector": torch.ones(60, 2) * 7})
        assert values(module.state_dict()) == {7}

    on_local_ranks(2, CPU, body, 60)


@on_two_layouts
def test_a_load_on_some_ranks_is_found_by_the_next_lookup_and_the_job_goes_on(job):
    model, optimizer = trained(job)
    first, batch = model.emb.state_dict(), click_batch(job.rank, job.device)
    expected = model.eval()(batch)
    for loaders in ([0], range(job.size)):  # The rest load, or all load again.
        train(model.train(), optimizer, [job.rank])
        if job.rank != 0:
            model.emb.load_state_dict(first)
        job.communicator.barrier()
        for _ in range(2):
            with pytest.raises(heterps.PeerError, match=r"rank 1 has called load_state.* rank 0"):
                model(batch)
        if job.rank in loaders:
            model.emb.load_state_dict(first)
        assert_same_bits(model.eval()(batch), expected)
        assert not model.emb.comm._engine.router.loads.replaced


def test_shards_of_different_steps_are_never_joined(one_thread):
    def body(job):
        pair, shards = counter(job), []
        for _ in range(2):
            count(*pair)
            shards.append(heterps.local_state_dict(pair[0]))
        pair[0].load_state_dict(shards[job.rank])
        with pytest.raises(heterps.StateError, match=r"at the steps \[1, 2\].*heterps.save"):
            pair[0].state_dict()

    on_local_ranks(2, CPU, body, 60)


def test_tables_too_large_for_a_copy_on_each_rank_are_refused_unread(monkeypatch, one_thread):
    def body(job):
        count(*(pair := counter(job)))
        return pair[0]

    module, _, _ = on_local_ranks(3, CPU, body, 60)
    needed = 3 * 2 * len(KEYS) * (8 + 2 * 4)
    monkeypatch.setattr(whole, "free_bytes", lambda: needed)
    assert values(module.state_dict()) == {1}
    monkeypatch.setattr(whole, "free_bytes", lambda: needed - 1)
    monkeypatch.delattr(host_copy, "take")
    with pytest.raises(heterps.CapacityError, match=r"3 ranks would need 5,760 .*heterps.save"):
        module.state_dict()


def test_a_shard_is_kept_until_all_ranks_have_dropped_it_or_its_own_closes_it(one_thread):
    def body(job):
        count(*(pair := counter(job)))
        module, engine = pair[0] if job.rank == 0 else None, weakref.ref(pair[0].comm._engine)
        del pair
        count(*(other := counter(job)))
        assert module is None or values(module.state_dict()) == {1}
        del module
        counter(job)
        assert engine() is None

        if job.rank == 1:
            other[0].comm.close()
        job.barrier()
        if job.rank == 0:
            with pytest.raises(heterps.PeerError, match=r"rank 1, which has closed.*local_state"):
                other[0].state_dict()

    on_local_ranks(2, CPU, body, 60)


def test_the_tables_of_a_job_that_was_never_closed_go_when_the_next_builds_its_own(one_thread):
    def body(job):
        return weakref.ref(counter(job)[0].comm._engine)

    engines = on_local_ranks(2, CPU, body, 60)
    assert None not in [engine() for engine in engines]
    on_local_ranks(2, CPU, body, 60)
    assert [engine() for engine in engines] == [None, None]


def test_the_shards_that_the_first_release_stored_load_on_their_own_ranks(one_thread):
    """They are `state_dict()` of a ClickModel with POLICY on two ranks, after three steps."""
    shards = [torch.load(STORED / f"rank{rank}-of-2.pt") for rank in range(2)]

    def body(job):
        model = ClickModel("cpu", policy=POLICY, group=job)
        with pytest.raises(ValueError, match=f"only the rows of rank {1 - job.rank} of 2, and"):
            model.load_state_dict(shards[1 - job.rank])
        model.load_state_dict(shards[job.rank])
        assert_same_bits(heterps.local_state_dict(model), shards[job.rank])
        return model.state_dict()

    for rank, state in enumerate(on_local_ranks(2, CPU, body, 60)):
        assert {owner(key, 2) for key in shards[rank]["emb.tables.item.keys"].tolist()} == {rank}
        assert_same_bits(dict(state), joined(shards))
    with pytest.raises(ValueError, match=r"this is rank 0 of 1; .*heterps.save"):
        ClickModel("cpu", policy=POLICY).load_state_dict(shards[0])


@on_ranks(layouts=["2x1"], routes=["direct"], launchers=["torchrun"])
def test_a_shard_is_read_and_its_loads_are_counted_after_a_move(job):
    model, _ = trained(job)
    first = model.emb.state_dict()
    if job.rank == 1:
        model.emb.load_state_dict(first)
    heterps.engine.front.move(model.emb.comm, CPU)  # As Lightning does after fit.
    job.communicator.barrier()
    if job.rank == 0:
        assert_same_bits(model.emb.state_dict(), first)
    with pytest.raises(heterps.PeerError, match="rank 1 has called load_state_dict"):
        model.emb(click_batch(0, "cpu"))
