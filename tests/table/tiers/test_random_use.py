"""Seeded sequences of every call, against a twin with no budget."""

import random

import pytest
import torch
from tier_helpers import LOWER, ROWS, Run, assert_within_budgets, storage_over, tiers

import heterps
from heterps import rules

OPTIONS = [
    {"rule": rules.Adam(), "dims": (17, 64), "dtype": torch.float16},
    {"rule": rules.Ctr(embedx_threshold=1, delete_threshold=0), "admit_after": 2},
    {"max_rows": ROWS, "ttl_steps": 12},
]


def use(run, seed, folder):
    generator, comm, saved = torch.Generator().manual_seed(seed), run.comm, [folder / "base"]
    heterps.save(saved[0], run.emb)

    def keys(count):
        return torch.randint(ROWS * 5 // 4, (count,), generator=generator)

    def evaluate():
        run.emb.eval()
        run.forward(run.batch(int(keys(1)), samples=2000))
        run.emb.train()

    def next_pass():
        comm.end_pass()
        comm.begin_pass({"user": keys(60), "item": keys(60)})

    def save_delta():
        saved.append(folder / f"delta{len(saved)}")
        heterps.save_delta(saved[-1], run.emb)

    def reload():
        save_delta()
        for path in saved:
            heterps.load(path, run.emb)

    before_step = [
        lambda: run.seen.append(run.optimizer.clip_grad_norm_(1.0)),
        lambda: run.backward(run.forward(run.batch(int(keys(1))))),
        lambda: run.seen.extend(comm.find("item", keys(10))),
        lambda: run.seen.extend(comm.find("item", keys(ROWS))),
        lambda: comm.erase("item", keys(200)),
        lambda: comm.prepare_pass({"item": keys(600)}),
        evaluate,
        next_pass,
    ]
    after_step = [lambda: None] * 4 + [comm.end_day, comm.shrink, save_delta, reload]
    orders = [random.Random(seed + at).sample(range(16), 16) for at in range(3)]
    comm.begin_pass({})
    batches = list(map(run.batch, range(17)))
    for at, (before, after, ahead) in enumerate(zip(*orders, strict=True)):
        if ahead % 2:
            run.emb.prefetch(batches[at + 1])
        out = run.forward(batches[at])
        if ahead % 3 == 0:
            run.emb.prefetch(batches[at + 1])
        run.backward(out)
        before_step[before % 8]()
        run.step()
        after_step[after % 8]()
    return run


@pytest.mark.parametrize("seed", range(7))
def test_any_order_of_calls_gives_the_same_bits(device, tmp_path, seed):
    options, lower = OPTIONS[seed % 3], LOWER[seed // 3]
    run = use(Run(device, storage_over(lower, tmp_path, 2**20), **options), seed, tmp_path / "run")
    run.assert_like(use(Run(device, **options), seed, tmp_path / "twin"))
    assert all(tiers(run, "fetched")[tier] for tier in lower.split("+"))
    assert_within_budgets(run)
