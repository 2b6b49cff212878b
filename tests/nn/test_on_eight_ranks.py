"""Two nodes of ranks as threads, against one process that has the global batch."""

import pytest
import torch
from helpers import ClickModel, click_batch, rows_of
from oracle import owner

import heterps
from heterps.bench.local_ranks import on_local_ranks

RANKS = 8
SQUARES = [(a + at, b + at) for at in (0, 4) for a, b in ((0, 1), (1, 2), (2, 3), (0, 3))]
TOPOLOGIES = {
    "regular": heterps.Topology([range(4), range(4, 8)]),
    "relayed": heterps.Topology([range(4), range(4, 8)], links=SQUARES, near_card=[0, 5, 6]),
    "uneven": heterps.Topology([[0, 2, 4, 6, 7], [1, 3, 5]]),
}


def hollow_batch(_):
    return dict.fromkeys(("user", "item", "history"), (torch.arange(0), torch.zeros(3, dtype=int)))


def batch_of_one_owner(rank):
    keys = torch.tensor([key for key in range(200) if owner(key, RANKS) == 5])[rank:][:6]
    return {"user": keys, "item": keys, "history": keys.expand(6, 6)}


STEPS = [lambda rank: click_batch(rank, "cpu"), hollow_batch, batch_of_one_owner]


def train(ranks, group=None):
    """Each step is taken with clipping and without. Returns the norms and the tables."""
    model = ClickModel("cpu", heterps.rules.SGD(0.1), group=group)
    optimizer, norms = heterps.Optimizer(model), []
    for batch_of in STEPS:
        for clips in (False, True):
            for rank in ranks:
                (model.loss(batch_of(rank)) / len(ranks)).backward()
            norms += [optimizer.clip_grad_norm_(0.05)] if clips else []
            optimizer.step()
    steps = model.emb.comm.stats()["tables"]["user"]["steps"]
    return norms, steps, [rows_of(model.emb, table) for table in ("user", "item")]


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_they_train_as_one_does_with_empty_bags_on_all_and_with_one_owner(topology, one_thread):
    norms, steps, tables = train(range(RANKS))
    assert [float(norm) > 0.05 for norm in norms] == [True, False, True]
    results = on_local_ranks(
        RANKS, torch.device("cpu"), lambda job: train([job.rank], job), 120, TOPOLOGIES[topology]
    )
    for rank, (its_norms, its_steps, its_tables) in enumerate(results):
        torch.testing.assert_close((its_norms, its_steps), (norms, steps))
        for found, (keys, vectors) in zip(its_tables, tables, strict=True):
            own = torch.tensor([owner(key, RANKS) == rank for key in keys.tolist()])
            torch.testing.assert_close(found, (keys[own], vectors[own]))
