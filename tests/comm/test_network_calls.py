"""How often a step between nodes uses the network, and what happens when keys do not fit."""

import pytest
import torch
from helpers import ClickModel, assert_same_bits, click_batch, copied_state
from jobs import on_ranks
from oracle import owner
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import heterps
from heterps.backend.structs import BAD_LENGTHS
from heterps.comm.exchange.key_transfer import KeyTransfer
from heterps.comm.job.rendezvous import Rendezvous
from heterps.comm.job.ring import BoundRing, Ring
from heterps.table.arena import Arena

OPENING, KEYS, ROWS, MAXIMUM = "opening", "keys", "rows", "maximum"

between_nodes = on_ranks(layouts=["2x2"], routes=["direct", "relayed"], launchers=["torchrun"])
on_two_nodes = on_ranks(layouts=["2x1"], launchers=["torchrun"])


def network_calls(job):
    """A list that grows with each call that reaches another node."""
    calls, meet, run, begin = [], Rendezvous.call, Ring._run, BoundRing.begin_all_to_all

    def opening(*arguments, **named):
        calls.append(OPENING)
        return meet(*arguments, **named)

    def collective(ring, name, *arguments):
        calls.append(name)
        return run(ring, name, *arguments)

    def beginning(*arguments):
        calls.append("all_to_all")
        wait = begin(*arguments)
        return lambda: (wait(), calls.pop())

    job.patch.setattr(BoundRing, "begin_all_to_all", beginning)
    job.patch.setattr(Rendezvous, "call", opening)
    job.patch.setattr(Ring, "_run", collective)
    return calls


def expected(job, *calls):
    """Those of the calls that this rank takes part in."""
    names = {OPENING: OPENING, KEYS: "all_to_all", ROWS: "all_to_all", MAXIMUM: "all_reduce"}
    is_gateway = job.communicator.inter.world_size > 1
    return [names[call] for call in calls if is_gateway or call == OPENING]


def batch_for(job, number, samples=200):
    return click_batch(10 * number + job.rank, job.device, samples, 10**6)


def keys_of_rank(rank, job, count):
    keys = (key for key in range(10**6) if owner(key, job.size) == rank)
    return torch.tensor([next(keys) for _ in range(count)], device=job.device)


@between_nodes
def test_a_steady_step_makes_five_calls_and_a_prefetched_forward_two(job):
    model = ClickModel(job.device, group=job.group)
    optimizer, calls = model.optimizer(), network_calls(job)

    def calls_of(work):
        calls.clear()
        return work(), calls.copy()

    for number in range(12):  # The tables grow in most of these, and the batches differ in size.
        loss, forward = calls_of(lambda n=number: model.loss(batch_for(job, n)))
        loss.backward()
        if number > 1:
            assert forward == expected(job, OPENING, KEYS, ROWS)
        assert calls_of(optimizer.step)[1] == expected(job, OPENING, ROWS)
    assert model.emb.comm.stats()["tables"]["item"]["growths"] > 1

    batch = batch_for(job, 12)
    assert calls_of(lambda: model.emb.prefetch(batch))[1] == expected(job, OPENING, KEYS)
    loss, forward = calls_of(lambda: model.loss(batch))
    assert forward == expected(job, OPENING, ROWS)
    loss.backward()
    optimizer.clip_grad_norm_(1.0)
    assert calls_of(optimizer.step)[1] == [OPENING]


@between_nodes
def test_keys_that_do_not_fit_are_sent_again_and_none_is_lost(job):
    def table(group):
        rule = heterps.rules.SGD(lr=1)
        return heterps.Embedding(4, name="t", rule=rule, device=job.device, group=group)

    lone, calls = table(job.alone), network_calls(job)
    even, skewed = torch.arange(900, device=job.device), keys_of_rank(job.size - 1, job, 900)
    for prefetches in (False, True):
        spread = table(job.group)
        spread(even)
        keys = skewed if job.rank == 0 else even  # One sender alone has too many.
        if prefetches:
            spread.prefetch(keys)
        calls.clear()
        out = spread(keys)
        if job.rank == job.size - 1:
            assert calls == expected(job, OPENING, *[KEYS] * (2 - prefetches), ROWS)
        assert_same_bits(out, lone(keys))
        out.backward(torch.full_like(out, job.size * (job.rank == 0)))
        heterps.Optimizer(spread).step()
        assert_same_bits(spread(skewed), lone(skewed) - 1)


@between_nodes
def test_ranks_that_differ_in_what_they_take_from_a_prefetch_stay_in_step(job):
    model, twin = (ClickModel(job.device, group=job.group) for _ in range(2))
    for number in range(4):
        batch = batch_for(job, number, 200 * 2 ** (number // 2))
        model.emb.prefetch(batch)
        if job.rank == number:
            batch = batch | {"user": batch["user"] + 1}
        assert_same_bits(model(batch), twin(batch))
    model.emb.prefetch(batch)
    bad = job.rank == 1
    with pytest.raises(TypeError if bad else heterps.PeerError, match="user"):
        model(batch | {"user": batch["user"].float()} if bad else batch)
    assert_same_bits(model(batch), twin(batch))


@on_ranks(layouts=["1x3", "2x2"], routes=["direct", "relayed"], launchers=["torchrun"])
def test_a_table_that_cannot_grow_in_forward_stops_the_step_on_all(job):
    def refuse(*_):
        raise MemoryError("the test forbids it")

    def step(model, optimizer):
        outputs.append(model(batch_for(job, 1, 5000)))
        outputs[-1].sum().backward()
        optimizer.step()

    model, twin = (ClickModel(job.device, group=job.group) for _ in range(2))
    optimizer, full, outputs = model.optimizer(), job.rank == 1, []
    step(twin, twin.optimizer())
    with job.patch.context() as patch:
        if full:
            patch.setattr(Arena, "grow", refuse)
        kind = heterps.CapacityError if full else heterps.PeerError
        with pytest.raises(kind, match="cannot grow"):
            step(model, optimizer)
    optimizer.zero_grad()
    # A GPU's forward returns, and is right. The step raises.
    assert len(outputs) == 1 + (job.device == "cuda")
    step(model, optimizer)
    assert_same_bits(outputs[1:], outputs[:1] * len(outputs[1:]))
    assert_same_bits(model.state_dict(), twin.state_dict())


@on_two_nodes
def test_a_fault_that_has_been_raised_does_not_return_with_prefetched_keys(job):
    table = heterps.Embedding(4, name="t", device=job.device)
    keys = torch.arange(50, device=job.device)
    expected, fault, begin = table(keys), table.comm._engine.context.fault, KeyTransfer.begin

    def with_fault(transfer):
        fault.put(BAD_LENGTHS)  # As a GPU has it, when the batch before was bad.
        begin(transfer)

    job.patch.setattr(KeyTransfer, "begin", with_fault)
    table.prefetch(keys)
    with pytest.raises(heterps.BatchError):
        table.comm.size("t")
    assert_same_bits(table(keys), expected)
    table.comm.stats()
    assert table.comm.size("t") == 50


def sharded(model):
    fully_shard(model.top)
    return fully_shard(model, ignored_params=set(model.emb.parameters()))


@on_two_nodes
@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded], ids=["ddp", "fsdp"])
def test_prefetching_beside_the_dense_collectives_changes_no_bit(job, wrap):
    states = []
    for prefetches in (False, True):
        model = ClickModel(job.device)
        wrapped = wrap(model)
        optimizer, batches = model.optimizer(), [batch_for(job, number) for number in range(30)]
        for batch in model.emb.prefetching(batches) if prefetches else batches:
            (wrapped(batch) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        states.append(copied_state(model.emb))
    assert_same_bits(*states)


@on_ranks(devices=["cuda"], layouts=["2x1"], launchers=["torchrun"])
def test_a_prefetched_step_does_not_wait_for_the_gpu(job):
    model, batches = ClickModel("cuda"), [batch_for(job, number) for number in range(6)]
    optimizer = model.optimizer()
    model.emb.comm.reserve("user", 10**5), model.emb.comm.reserve("item", 10**5)
    for batch in model.emb.prefetching(batches):
        if batch is batches[-2]:
            torch.cuda._sleep(4 * 10**9)
            asleep = torch.cuda.current_stream().record_event()
        model.loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if batch is batches[-2]:
            assert not asleep.query()
