"""The modules and the optimizer on several ranks, against one process that has the global batch."""

import contextlib
import dataclasses

import pytest
import torch
from helpers import ClickModel, assert_same_bits, click_batch, copied_state, jagged, rows_of
from jobs import on_ranks
from oracle import OracleTable, owner
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import heterps
from heterps import SparseBatch, TableConfig, rules

SGD = rules.SGD(lr=0.1)


def summed_loss(model, batch):
    return (model(batch).float() - 1).square().sum() / 16


class Pair:
    """A model under DDP, and one that gets every rank's batch in this process."""

    def __init__(self, job, rule=SGD, ddp=True):
        self.job = job
        self.model = ClickModel(job.device, rule, group=job.group)
        self.wrapped = DistributedDataParallel(self.model) if ddp else self.model
        self.single = ClickModel(job.device, rule, group=job.alone)
        self.optimizer, self.single_optimizer = self.model.optimizer(), self.single.optimizer()

    def batches(self, number, samples=None):
        sizes = samples or [16 + rank for rank in range(self.job.size)]
        return [click_batch(10 * number + r, self.job.device, n) for r, n in enumerate(sizes)]

    def backward(self, batches, scale=lambda loss: loss):
        scale(summed_loss(self.wrapped, batches[self.job.rank])).backward()
        for batch in batches:
            (summed_loss(self.single, batch) / self.job.size).backward()

    def step(self):
        for optimizer in (self.optimizer, self.single_optimizer):
            optimizer.step()
            optimizer.zero_grad()

    def assert_alike(self):
        for table in ("user", "item"):
            keys, vectors = rows_of(self.single.emb, table)
            own = torch.tensor([owner(k, self.job.size) == self.job.rank for k in keys.tolist()])
            torch.testing.assert_close(rows_of(self.model.emb, table), (keys[own], vectors[own]))
            steps = [
                m.emb.comm.stats()["tables"][table]["steps"] for m in (self.model, self.single)
            ]
            assert steps[0] == steps[1]
        torch.testing.assert_close(self.model.top.state_dict(), self.single.top.state_dict())


@on_ranks
def test_a_global_batch_trains_to_the_weights_that_one_rank_gets(job):
    for rule in (SGD, rules.Adagrad(initial_accumulator=0.1)):
        pair = Pair(job, rule)
        for number in range(4):
            pair.backward(pair.batches(number))
            pair.step()
        pair.assert_alike()
        assert not torch.equal(pair.model.top.weight[0].cpu(), torch.linspace(-1, 1, 20))


@on_ranks
def test_ranks_with_no_samples_or_only_empty_bags(job):
    pair = Pair(job)
    for number, sizes in enumerate(([0] + [9] * (job.size - 1), [0] * job.size)):
        pair.backward(pair.batches(number, sizes))
        pair.step()
    hollow = (torch.arange(0, device=job.device), torch.zeros(3, dtype=int, device=job.device))
    batches = pair.batches(2)
    batches[-1] = dict.fromkeys(batches[0], hollow)
    pair.backward(batches)
    pair.step()
    pair.assert_alike()


@on_ranks
def test_accumulation_and_clipping(job):
    pair = Pair(job)
    for clips in (False, True):
        with pair.wrapped.no_sync():
            pair.backward(pair.batches(0))
            pair.model(pair.batches(1)[job.rank])  # An unused lookup.
            for batch in pair.batches(1):
                pair.single(batch)
        pair.backward(pair.batches(2))
        if clips:
            norms = [o.clip_grad_norm_(0.05) for o in (pair.optimizer, pair.single_optimizer)]
            torch.testing.assert_close(*norms)
            assert norms[0] > 0.05
            assert job.communicator.all_gather(norms[0]).unique().numel() == 1
            pair.backward(pair.batches(3))
        pair.step()
        pair.assert_alike()


@on_ranks
def test_runs_repeat_to_the_bit_whichever_way_the_gradients_go(job):
    def run(between):
        model = ClickModel(job.device, group=job.group, dtype=torch.bfloat16)
        optimizer = heterps.Optimizer(model)
        for number in range(3):
            batch = click_batch(10 * number + job.rank, job.device, 500)
            model.loss(batch).backward()
            between(model, batch)
            optimizer.step()
        return copied_state(model)

    def rank_0_reads_the_gradients(model, _):
        assert job.rank or all(parameter.grad.isfinite().all() for parameter in model.parameters())

    plain = run(lambda model, batch: None)
    assert_same_bits(run(lambda model, batch: model(batch)), plain)
    assert_same_bits(run(rank_0_reads_the_gradients), plain)


@on_ranks
def test_a_rank_that_skips_backward_or_discards_contributes_nothing(job):
    pair = Pair(job, ddp=False)
    pair.model.top.requires_grad_(False), pair.single.top.requires_grad_(False)
    for number, (idle, clips) in enumerate([(0, False), (job.size - 1, True), (0, False)]):
        batches = pair.batches(number)
        loss = summed_loss(pair.model, batches[job.rank])
        if job.rank != idle or number == 2:
            loss.backward()
        if job.rank == idle and number == 2:
            pair.optimizer.zero_grad()
        for rank, batch in enumerate(batches):
            (summed_loss(pair.single, batch) * (rank != idle) / job.size).backward()
        for optimizer in (pair.optimizer, pair.single_optimizer) if clips else ():
            optimizer.clip_grad_norm_(0.05)
        pair.step()
    pair.assert_alike()

    before = copied_state(pair.model)
    summed_loss(pair.model, batches[job.rank]).backward()
    pair.model.zero_grad()
    pair.optimizer.step()
    assert_same_bits(copied_state(pair.model), before)


@on_ranks
def test_an_overflow_in_one_ranks_sparse_gradient_skips_the_step_on_all(job):
    pair, scaler = Pair(job), torch.amp.GradScaler(job.device, init_scale=65536.0)

    def overflow(module, inputs, output):
        output.values().register_hook(lambda grad: grad * torch.inf)

    for number in range(3):
        with contextlib.ExitStack() as hooks:
            if number == 1 and job.rank == job.size - 1:
                hooks.enter_context(pair.model.emb.register_forward_hook(overflow))
            pair.backward(pair.batches(number), scaler.scale)
        scaler.step(pair.optimizer)
        scaler.update()
        if number != 1:
            pair.single_optimizer.step()
        pair.model.zero_grad(), pair.single_optimizer.zero_grad()
        pair.assert_alike()
    assert scaler.get_scale() == 32768


@on_ranks(routes=["direct"])
def test_a_dense_norm_that_is_not_finite_on_one_rank_skips_the_step_on_all(job):
    pair = Pair(job, ddp=False)
    summed_loss(pair.model, pair.batches(0)[job.rank]).backward()
    before = copied_state(pair.model)
    if job.rank == 1:
        pair.model.top.bias.grad.fill_(torch.nan)
    assert not pair.optimizer.clip_grad_norm_(1.0).isfinite()
    pair.optimizer.step()
    assert_same_bits(copied_state(pair.model), before)


@on_ranks
def test_reading_changes_nothing(job):
    pair = Pair(job)
    pair.backward(pair.batches(0))
    pair.step()
    before, batch = copied_state(pair.model), click_batch(job.rank, job.device, 200, 400)
    for training in (False, True):
        with torch.inference_mode():
            outputs = [m.train(training).emb(batch).values() for m in (pair.model, pair.single)]
        torch.testing.assert_close(*outputs)
        assert bool(outputs[0][:, :4].all()) == training
    assert_same_bits(copied_state(pair.model), before)


@on_ranks
def test_weights_sequences_shared_and_frozen_tables_match_the_oracle(job):
    item = TableConfig("item", 6, pooling="mean", rule=SGD, padding_key=-5)
    tables = [item, TableConfig("fixed", 2, init=heterps.Constant(1))]
    bags = heterps.EmbeddingBagCollection(tables, device=job.device, group=job.group)
    sequences = heterps.EmbeddingCollection([item], share=bags)
    optimizer, oracle = heterps.Optimizer(bags), OracleTable(item)
    bags.comm.freeze("fixed")
    for recomputes in (False, True):
        for rank in range(job.size):
            keys, lengths = jagged(7, 4, 12, "cpu")
            weights, pooled_grad = torch.randn(len(keys)), torch.randn(7, 6)
            rows_grad, true_weights = torch.randn(len(keys), 6), weights.double().requires_grad_()
            pooled = oracle.pool(keys.tolist(), lengths.tolist(), true_weights)
            rows = torch.stack([oracle.leaf(key) for key in keys.tolist()])
            (((pooled * pooled_grad).sum() + (rows * rows_grad).sum()) / job.size).backward()
            if rank == job.rank:
                own = keys, lengths, weights.requires_grad_(), pooled_grad, rows_grad
                expected = pooled.float(), rows.float(), true_weights.grad.float() * job.size
        keys, lengths, weights, pooled_grad, rows_grad = own

        def pool(weights, keys=keys, lengths=lengths):
            out = bags({"item": (keys, lengths, weights), "fixed": (keys, lengths)})
            assert not out["fixed"].any()
            return out["item"].cpu()

        pooled = checkpoint(pool, weights, use_reentrant=True) if recomputes else pool(weights)
        rows = sequences(SparseBatch(["item"], keys, lengths)).values().cpu()
        ((pooled * pooled_grad).sum() + (rows * rows_grad).sum()).backward()
        optimizer.step(), oracle.step()
        torch.testing.assert_close((pooled, rows, weights.grad), expected)
    oracle.rows = {key: row for key, row in oracle.rows.items() if owner(key, job.size) == job.rank}
    oracle.assert_matches(*rows_of(bags, "item"))


@on_ranks
def test_gradients_reach_their_keys_when_rows_and_buffers_move_after_forward(job):
    table = heterps.Embedding(256, name="t", rule=rules.SGD(1), device=job.device, group=job.group)
    optimizer, keys = heterps.Optimizer(table), torch.arange(30)
    out = table(keys)
    table.comm.erase("t", keys[:10])
    others = table.comm.pull_sparse("t", torch.arange(100, 5000))
    out.backward(torch.ones_like(out))
    optimizer.step()
    stats = table.comm.stats()
    assert stats["tables"]["t"]["relocations"]
    assert stats["exchange"]["buffer_growths"]
    torch.testing.assert_close(table.comm.pull_sparse("t", keys), out.detach() - 1)
    assert_same_bits(table.comm.pull_sparse("t", torch.arange(100, 5000)), others)


@on_ranks
def test_bad_lengths_on_one_rank_stop_the_step_on_all(job):
    pair = Pair(job, ddp=False)
    pair.model.top.requires_grad_(False)
    batch, optimizer = pair.batches(0)[job.rank], pair.optimizer
    pair.model(batch)
    before = copied_state(pair.model)
    keys, lengths = batch["history"]

    def train(batch):
        for _ in range(2):
            summed_loss(pair.model, batch).backward()
            optimizer.step()
            if job.device == "cuda":  # Only the device can see it, and a later call raises it.
                torch.cuda.synchronize()

    with pytest.raises((heterps.BatchError, heterps.PeerError), match="lengths were negative"):
        train(batch | {"history": (keys, lengths + (job.rank == 1))})
    optimizer.zero_grad()
    assert_same_bits(copied_state(pair.model), before)
    train(batch)
    assert pair.model.emb.comm.stats()["tables"]["user"]["steps"] == 2


@on_ranks(routes=["direct"])
def test_a_loop_can_skip_a_batch_that_one_rank_refuses(job):
    table = heterps.Embedding(4, name="t", device=job.device)
    optimizer, keys = heterps.Optimizer(table), torch.arange(9)
    with pytest.raises(heterps.PeerError if job.rank else TypeError):
        table(keys if job.rank else keys.float())
    table.zero_grad()
    table(keys).sum().backward()
    optimizer.step()
    assert table.comm.stats()["tables"]["t"]["steps"] == 1


@on_ranks
def test_join_lets_five_batches_meet_three_and_none(job):
    for counts in ([5, 3, 4, 3], [0, 2, 2, 1]):
        pair = Pair(job)
        steps = [
            pair.batches(number, [8 * (number < count) for count in counts[: job.size]])
            for number in range(max(counts))
        ]
        own = [batches[job.rank] for batches in steps[: counts[job.rank]]]
        for batches, batch in zip(steps, heterps.join(own, group=job.group), strict=True):
            assert_same_bits(batch, batches[job.rank])
            batches[job.rank] = batch
            pair.backward(batches)
            pair.step()
        pair.assert_alike()


@dataclasses.dataclass(frozen=True)
class Sample:
    sparse: SparseBatch
    labels: torch.Tensor
    source: object = "a file"


@on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_join_empties_the_usual_containers_and_asks_for_help_with_others(job):
    ones = torch.ones(2, dtype=int, device=job.device)
    sparse = SparseBatch(["f"], ones, ones)
    last = list(heterps.join([Sample(sparse, ones)] * (1 + job.rank)))[-1]
    assert (last.sparse.stride(), len(last.labels)) == (2 * job.rank,) * 2
    ((borrowed, labels),) = heterps.join([(sparse, ones)] * job.rank)
    assert (borrowed.stride(), labels.device) == (2 * job.rank, ones.device)
    assert list(heterps.join("ab"[job.rank :], empty="-")) == list("b-" if job.rank else "ab")
    for batch in (7, "a file", [1, 2], {"keys": ones, "labels": [1.0, 0.0]}):
        joined = heterps.join([batch] * (1 + job.rank))
        next(joined)
        with contextlib.nullcontext() if job.rank else pytest.raises(TypeError, match="no tensor"):
            next(joined)
    for batches in ([Sample(sparse, ones)] * job.rank, [object()] * job.rank):
        with pytest.raises(TypeError, match=r"pass join.*empty="):
            list(heterps.join(batches))


@on_ranks(routes=["direct"])
def test_a_rank_that_stops_early_or_is_in_eval_is_out_of_step(job):
    model = ClickModel(job.device)
    batch = click_batch(0, job.device)
    with pytest.raises(heterps.PeerError, match=r"forward in train\(\).*use heterps.join"):
        model(batch) if job.rank else job.communicator.barrier()
    with pytest.raises(heterps.PeerError, match=r"forward in eval\(\)"):
        model.train(job.rank == 0)(batch)
    model.train().loss(batch).backward()
    assert next(model.parameters()).grad.norm() > 0
    if job.rank == 0:
        model.zero_grad()
    with pytest.raises(heterps.PeerError, match=r"only some of them have called zero_grad\(\)"):
        heterps.Optimizer(model).step()


@on_ranks(routes=["direct"], launchers=["torchrun"])
def test_a_step_with_differing_rates_is_refused(job):
    table = heterps.Embedding(1, name="t", rule=SGD, init=heterps.Constant(0), device=job.device)
    optimizer, keys = heterps.Optimizer(table), torch.arange(9)
    table(keys).sum().backward()
    optimizer.param_groups[0]["lr"] = 1 + job.rank
    with pytest.raises(heterps.PeerError, match="differ in the tables' learning rates"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 2
    optimizer.step()
    torch.testing.assert_close(table(keys).cpu(), torch.full((9, 1), -2.0))


@on_ranks(layouts=["2x1"], launchers=["torchrun"])
def test_dense_layers_can_be_sharded_by_fsdp2(job):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    pair, scaler = Pair(job, ddp=False), torch.amp.GradScaler(job.device)
    fully_shard(pair.model.top, mesh=init_device_mesh(job.device, (job.size,)))
    pair.optimizer = pair.model.optimizer()
    for number in range(3):
        pair.backward(pair.batches(number), scaler.scale)
        scaler.unscale_(pair.optimizer)
        norms = [o.clip_grad_norm_(0.5) for o in (pair.optimizer, pair.single_optimizer)]
        torch.testing.assert_close(*norms)
        scaler.step(pair.optimizer), pair.single_optimizer.step(), scaler.update()
        pair.optimizer.zero_grad(), pair.single_optimizer.zero_grad()
    whole = {name: tensor.full_tensor() for name, tensor in pair.model.top.state_dict().items()}
    pair.model.top = torch.nn.Linear(20, 1, device=job.device)
    pair.model.top.load_state_dict(whole)
    pair.assert_alike()
