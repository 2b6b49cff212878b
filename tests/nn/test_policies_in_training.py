"""Admission, expiry and eviction under the modules and the optimizer, on one rank and several."""

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, copied_state, table_state
from jobs import on_ranks
from row_oracle import PolicyOracle

import heterps
from heterps import TableConfig, rules

SGD = rules.SGD(lr=0.1)


class Trained:
    def __init__(self, device, **policy):
        self.emb = heterps.Embedding(2, name="t", device=device, rule=SGD, **policy)
        self.optimizer = heterps.Optimizer(self.emb)

    def loss(self, *keys):
        return self.emb(torch.tensor(keys)).sum()

    def step(self, *keys):
        self.loss(*keys).backward()
        self.optimizer.step()

    def keys(self):
        return table_state(self.emb, "t")["keys"].tolist()

    def vector(self, key):
        return self.emb.comm.find("t", torch.tensor([key]))[0].cpu()


def follow_the_oracles(device, rank=0, ranks=1, **place):
    """Steps of one, two and three micro-batches; every other one reads the norm first."""
    configs = [
        TableConfig("a", 4, rule=SGD, admit_after=3, max_rows=17, eviction="lfu"),
        TableConfig("plain", 4, rule=SGD),
        TableConfig("b", 3, rule=SGD, ttl_steps=2, features=["b", "b2"]),
        TableConfig("c", 4, rule=SGD, admit_after=2, max_rows=31),
    ]
    module = heterps.EmbeddingBagCollection(configs, device=device, **place)
    optimizer, oracles = heterps.Optimizer(module), [PolicyOracle(c, 0, ranks) for c in configs]
    for step in range(7):
        keys = (torch.rand(1 + step % 3, ranks, 5, 12, 3) ** 2 * 150).long() + 9 * step
        for batch in keys[:, rank]:
            out = module(dict(zip(("a", "plain", "b", "b2", "c"), batch, strict=True)))
            out.values().sum().backward()
        if step % 2:
            optimizer.clip_grad_norm_(1e9)
        optimizer.step()
        for oracle, features in zip(oracles, ([0], [1], [2, 3], [4]), strict=True):
            seen = keys[:, :, features].flatten().tolist()
            oracle.push(seen, np.full((len(seen), oracle.config.dim), 1 / ranks))
            oracle.assert_state(table_state(module, oracle.config.name), rank)
    assert [bool(oracle.evicted) for oracle in oracles] == [True, False, True, True]


def test_counts_add_up_over_features_and_micro_batches(device, row_order):
    follow_the_oracles(device)


@on_ranks(launchers=["torchrun"])
def test_counts_add_up_over_ranks_and_each_shard_keeps_its_share(job):
    follow_the_oracles(job.device, job.rank, job.size, group=job.group)


@on_ranks(launchers=["torchrun"], layouts=["1x3", "2x1"], routes=["direct"])
def test_pushes_count_over_ranks_whatever_the_compression(job):
    config = TableConfig("t", 2, admit_after=300 * job.size + 1, max_rows=40)
    comm = heterps.HeterComm([config], device=job.device, compression="bfloat16")
    keys = torch.arange(8).repeat(300)
    comm.push_sparse("t", keys, torch.ones(len(keys), 2))
    assert comm.size("t") == 0
    keys = torch.arange(3 if job.rank == 0 else 0)
    comm.push_sparse("t", keys, torch.ones(len(keys), 2))
    assert comm.find("t", torch.arange(4))[1].tolist() == [True, True, True, False]
    with pytest.raises(ValueError, match="max_rows=1 leaves some"):
        heterps.HeterComm([TableConfig("t", 2, max_rows=1)], device=job.device)


@on_ranks(launchers=["torchrun"], layouts=["1x2", "2x1"], routes=["direct"])
def test_a_peers_recorded_gradient_keeps_its_rows(job):
    trained = Trained(job.device, max_rows=20)
    old = torch.arange(4) + 4 * job.rank
    before = trained.emb.comm.pull_sparse("t", old)
    trained.emb(old).sum().backward()
    trained.loss(50).backward()  # Which lets go of the first lookup's plan.
    trained.emb.comm.push_sparse("t", torch.arange(100, 200), torch.ones(100, 2))
    assert trained.emb.comm.size("t") == 20
    assert trained.emb.comm.find("t", old)[1].all()
    trained.optimizer.step()
    torch.testing.assert_close(trained.emb.comm.find("t", old)[0], before - 0.1 / job.size)


@pytest.mark.parametrize("policy", [{"max_rows": 4}, {"ttl_steps": 1}], ids=str)
def test_a_lookup_that_awaits_its_backward_keeps_its_rows(device, row_order, policy):
    trained = Trained(device, **policy)
    trained.step(1, 2)
    before, pending = trained.vector(1), trained.loss(1, 2)
    for start in range(10, 50, 10):
        trained.step(*range(start, start + 6))
    assert trained.keys()[:2] == [1, 2]
    assert trained.emb.comm.stats()["tables"]["t"]["evicted"] >= 12
    others = {key: trained.vector(key) for key in trained.keys()[-2:]}
    pending.backward()
    trained.optimizer.step()
    torch.testing.assert_close(trained.vector(1), before - 0.1)
    assert_same_bits({key: trained.vector(key) for key in others}, others)
    for start in (60, 70):  # `pending` is still alive, but its gradient has been used.
        trained.step(*range(start, start + 6))
    assert min(trained.keys()) >= 60


def test_rows_that_were_pinned_through_an_eviction_can_go_in_a_later_one(device):
    """They fill whole spans of the owners' summary, in which that eviction finds no row."""
    model = Trained(device, max_rows=128)
    model.emb.comm.reserve("t", 2000)
    pending = model.loss(*range(96))
    model.step(*range(100, 164))
    assert model.keys()[:96] == list(range(96))
    del pending
    model.step(*range(200, 320))
    assert model.keys() == list(range(200, 320))


def test_a_dropped_lookup_keeps_nothing(device):
    trained = Trained(device, max_rows=2)
    trained.loss(1, 2)
    trained.step(3, 4)
    assert trained.keys() == [3, 4]


def test_pending_rows_may_exceed_the_limit(device):
    trained = Trained(device, max_rows=2)
    pending = trained.loss(1, 2, 3)
    trained.step(4)
    assert trained.keys() == [1, 2, 3]
    del pending
    trained.emb.comm.shrink()
    assert len(trained.keys()) == 2


def test_a_key_admitted_between_forward_and_backward_gets_the_gradient(device):
    trained = Trained(device, admit_after=2)
    pending = trained.loss(1)
    trained.step(1, 1)
    before = trained.vector(1)
    pending.backward()
    trained.optimizer.step()
    torch.testing.assert_close(trained.vector(1), before - 0.1)


def test_only_applied_steps_count_or_age(device):
    trained = Trained(device, admit_after=2, ttl_steps=1, max_rows=3)
    trained.step(1, 1, 2)
    before = copied_state(trained.emb)
    for _ in range(3):
        trained.loss(1, 2, 3, 3).backward()
        trained.optimizer.zero_grad()
        (trained.loss(1, 2, 3, 3) * torch.inf).backward()
        trained.optimizer.clip_grad_norm_(1.0)
        trained.optimizer.step()
        with torch.no_grad():
            assert trained.loss(2, 3, 3) == 0
        trained.emb.eval()(torch.tensor([1, 2, 3, 3]))
        trained.emb.train()
    assert_same_bits(trained.emb.state_dict(), before)


def test_two_backward_passes_count_one_occurrence(device):
    trained = Trained(device, admit_after=2)
    loss = trained.loss(1)
    loss.backward(retain_graph=True)
    loss.backward()
    trained.optimizer.step()
    assert table_state(trained.emb, "t")["waiting_usage"].tolist() == [[1, 1]]


def test_the_norm_leaves_out_keys_that_have_no_row(device):
    trained = Trained(device, admit_after=2)
    trained.step(1, 1)
    trained.loss(1, 2, 3).backward()
    assert trained.optimizer.clip_grad_norm_(10.0).item() == pytest.approx(2**0.5)


def test_a_shared_table_has_its_owners_policies(device):
    owner = heterps.Embedding(2, name="t", device=device, admit_after=2)
    sharer = heterps.Embedding(2, name="t", share=owner)
    (owner(torch.tensor([1, 2])).sum() + sharer(torch.tensor([1])).sum()).backward()
    heterps.Optimizer(owner).step()
    assert table_state(sharer, "t")["keys"].tolist() == [1]
    with pytest.raises(ValueError, match="max_rows=5 differs"):
        heterps.Embedding(2, name="t", share=owner, max_rows=5)


def test_a_lookup_that_never_gets_a_backward_is_warned_of(device, recwarn):
    trained = Trained(device, max_rows=4)
    kept = trained.loss(1)
    for key in range(2, 34):
        trained.step(key)
    assert not recwarn.list
    with pytest.warns(RuntimeWarning, match="no_grad"):
        trained.step(34)
    assert (trained.keys()[0], kept.requires_grad) == (1, True)
