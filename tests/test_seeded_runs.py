"""Seeded runs must repeat the losses and the rows that `stored_runs.json` holds, to the bit.

The model has no matrix product and no library function of its own, so the bits are the same on
every machine. A GPU adds up a row's squares in another order than a CPU, and so has its own runs.
`python tests/test_seeded_runs.py` writes the file anew, with the emulator for a GPU. That is right
only after a change that is meant to alter results.
"""

import hashlib
import json
import math
import random
from pathlib import Path

import emulator
import jobs
import pytest
import torch
from jobs import on_ranks

import heterps
from heterps import SparseBatch, Storage, TableConfig, rules
from heterps.backend import backend_for

STORED = Path(__file__).with_name("stored_runs.json")
STEPS, FEATURES = 24, ("user", "item", "history", "tags", "ad")
POLICIES = {"admit_after": 2, "ttl_steps": 9, "max_rows": 150}


def tables(policies):
    policy = POLICIES if policies else {}
    ctr = rules.Ctr(embedx_threshold=1.0)
    return [
        TableConfig("user", 16, rule=rules.Adagrad(), **policy),
        TableConfig("item", 128, features=["item", "history"], pooling="mean", padding_key=0),
        TableConfig("tags", 5, rule=rules.Ftrl(), dtype=torch.bfloat16, eviction="lfu", **policy),
        *[TableConfig("ad", 4, rule=ctr)] * policies,
    ]


def draw(step, rank, device):
    """Python's generator gives the same numbers in every version of torch."""
    source = random.Random(100 * step + rank)
    samples = 24 + step % 3
    lengths = [int(source.random() * (9 if f == "history" else 3)) for f in FEATURES * samples]
    keys = [int(2000 * source.random() ** 3) * 0x1234567 for _ in range(sum(lengths))]
    weights = torch.tensor([source.random() for _ in keys]) if step % 4 == 1 else None
    clicks = torch.tensor([float(source.random() < 0.3) for _ in range(samples)], device=device)
    batch = SparseBatch(FEATURES, torch.tensor(keys), torch.tensor(lengths), weights)
    return batch.to(device), clicks


def run(device, rank=0, policies=False, storage=None):
    """Most steps are plain. Some accumulate two batches, some are clipped, and some prefetched."""
    options = {"device": device, "seed": 7, "storage": storage}
    module = heterps.EmbeddingBagCollection(tables(policies), **options)
    optimizer, losses = heterps.Optimizer(module), []
    for step in range(STEPS):
        for part in range(1 + (step % 6 == 4)):
            batch, clicks = draw(step + STEPS * part, rank, device)
            if step % 6 == 2:
                module.prefetch(batch)
            values = module(batch, **({"click": clicks} if policies else {})).values()
            errors = values.detach() - clicks[:, None]
            values.backward(errors)
            losses.append(math.fsum(error * error for error in errors.flatten().tolist()))
        if step % 6 == 5:
            optimizer.clip_grad_norm_(1e6)
        optimizer.step()
        optimizer.zero_grad()
    state = heterps.local_state_dict(module)
    rows = {
        name: hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest()[:16]
        for name, tensor in state.items()
    }
    return {"losses": losses, "rows": rows}


def stored(name, device):
    return json.loads(STORED.read_text())["gpu" if backend_for(device).is_gpu else "cpu"][name]


@pytest.mark.parametrize("policies", [False, True])
def test_one_rank_repeats_its_stored_run(device, policies):
    assert run(device, policies=policies) == stored("policies" if policies else "plain", device)


def test_rows_in_every_tier_repeat_the_stored_run(device, tmp_path):
    storage = Storage(2**18, 2**17, tmp_path)
    assert run(device, policies=True, storage=storage) == stored("policies", device)


def rank_run(job):
    return run(job.device, job.rank, policies=True)


@on_ranks(layouts=["1x2", "2x1"], routes=["direct"], launchers=["torchrun"])
def test_two_ranks_repeat_their_stored_run(job):
    assert rank_run(job) == stored(f"rank {job.rank} of 2", job.device)


def all_runs(emulate):
    if emulate:
        emulator.install(pytest.MonkeyPatch())
    runs = {"plain": run("cpu"), "policies": run("cpu", policies=True)}
    cache = jobs.Cache(emulate=emulate)
    for rank, result in enumerate(cache.get(jobs.Shape("cpu", "torchrun", "1x2")).run(rank_run)):
        runs[f"rank {rank} of 2"] = result
    cache.stop()
    return runs


if __name__ == "__main__":
    runs = {"cpu": all_runs(emulate=False), "gpu": all_runs(emulate=True)}
    STORED.write_text(json.dumps(runs, indent=1) + "\n")
