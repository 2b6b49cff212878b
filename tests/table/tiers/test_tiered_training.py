"""A budget changes where rows are, and no bit of a result."""

import pytest
import torch
from helpers import assert_same_bits
from tier_helpers import (
    DIM,
    KEYS,
    ROWS,
    Run,
    assert_same_rows,
    assert_within_budgets,
    below,
    each_lower,
    on_two_ranks_by_each_route,
    storage_over,
    tiers,
    twins,
    update,
    vectors,
)

from heterps import Storage, rules

AWKWARD = torch.tensor([0, -1, -2, -3, -(2**63), 2**63 - 1, 2**53, 2**53 + 1, 7, 2**32 + 7])

# The tables' options, and then the loop's.
CASES = {
    "sgd": ({"rule": rules.SGD(), "dims": (17, 255)}, {}),
    "adam": ({"rule": rules.Adam(), "dims": (3, 65)}, {}),
    "ftrl": ({"rule": rules.Ftrl(), "dims": (48, 64)}, {}),
    "ctr": ({"rule": rules.Ctr(embedx_threshold=1)}, {}),
    "float16": ({"dtype": torch.float16, "dims": (17, 301)}, {}),
    "admission": ({"admit_after": 2}, {}),
    "max_rows": ({"max_rows": ROWS, "eviction": "lfu"}, {}),
    "accumulated": ({"rule": rules.Adagrad()}, {"lookups": 6}),
    "clipped": ({}, {"lookups": 2, "clip": 0.5}),
}


def tenth_of(twin, lower, folder):
    """Room on the device for a tenth of the twin's rows, and for the index if that is there."""
    state = twin.state()
    rows = sum(len(tensor) for name, tensor in state.items() if name.endswith(".keys"))
    size = sum(tensor.nbytes for tensor in state.values()) // 8
    indexed = lower == "disk" or twin.emb.device.type == "cuda"
    index = rows * (60 if "tables.item.usage" in state else 38)
    storage = storage_over(lower, folder, size + index * indexed)
    if lower == "host+disk" and not indexed:
        return Storage(size, size + index, folder)
    return storage


def assert_spread(run, lower):
    """The shares are of the vectors' elements, since the two table groups' rows differ in size."""
    state, held = run.state(), dict.fromkeys(("device", "host", "disk"), 0)
    for name, stats in run.comm.stats()["tables"].items():
        assert sum(counts["rows"] for counts in stats["tiers"].values()) == stats["rows"]
        for tier, counts in stats["tiers"].items():
            held[tier] += counts["rows"] * state[f"tables.{name}.vector"].shape[1]
    used = lower.split("+")
    assert 0.05 < held["device"] / sum(held.values()) < 0.18
    assert held[used[-1]] / sum(held.values()) > 0.6
    assert [tier for tier in ("host", "disk") if held[tier]] == used
    assert all(tiers(run, "fetched")[tier] for tier in used)
    assert_within_budgets(run)


@pytest.mark.parametrize(
    ("lower", "prefetch"),
    [
        ("host+disk", True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("host", False), ("host", True), ("disk", False)]
        ),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_training_with_a_tenth_on_the_device_gives_the_same_bits(
    device, tmp_path, case, lower, prefetch
):
    options, loop = CASES[case]
    twin = Run(device, **options).train(range(18), **loop)
    run = Run(device, tenth_of(twin, lower, tmp_path), **options)
    run.train(range(18), prefetch, **loop).assert_like(twin)
    assert_spread(run, lower)
    assert case != "max_rows" or run.comm.stats()["tables"]["item"]["evicted"]
    assert case != "admission" or run.comm.size("item") > ROWS


@on_two_ranks_by_each_route
@pytest.mark.parametrize(
    ("case", "lower", "prefetch"),
    [
        ("adam", "host", False),
        ("float16", "host", True),
        ("ctr", "host+disk", True),
        ("admission", "host+disk", False),
        ("clipped", "disk", True),
    ],
)
def test_two_ranks_train_to_the_same_bits(job, tmp_path, case, lower, prefetch):
    options, loop = CASES[case]
    twin = Run(job.device, job=job, **options).train(range(8), **loop)
    run = Run(job.device, tenth_of(twin, lower, tmp_path), job=job, **options)
    run.train(range(8), prefetch, **loop).assert_like(twin)
    assert_spread(run, lower)


@each_lower
def test_rows_expire_from_every_tier(device, tmp_path, lower):
    run = Run(device, storage_over(lower, tmp_path, 2**20), ttl_steps=8).train(range(4))
    assert all(tiers(run, "rows")[tier] for tier in lower.split("+"))
    run.train(range(4, 14)).assert_like(Run(device, ttl_steps=8).train(range(14)))
    assert sum(tiers(run, "rows").values()) == sum(map(run.comm.size, ("user", "item"))) < ROWS / 4


@each_lower
def test_rows_cycle_through_the_tiers_and_erased_keys_never_return(device, tmp_path, lower):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path))
    for _ in range(2):
        before = tiers(comm)
        update(pair, KEYS)
        for tier in lower.split("+"):
            for way in ("written", "fetched"):
                assert tiers(comm, way)[tier] - before[tier][way] > ROWS / 2
    gone = KEYS[::2]
    for each in pair:
        each.erase("t", gone)
    update(pair, KEYS[1::2])
    assert not comm.find("t", gone)[1].any()
    assert sum(tiers(comm, "rows").values()) == ROWS / 2
    update(pair, gone)
    assert_same_rows(comm, twin)


@each_lower
def test_awkward_keys_keep_their_own_rows_in_every_tier(device, tmp_path, lower):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path), keys=AWKWARD)
    update(pair, AWKWARD)
    for _ in range(3):
        update(pair, KEYS + 10)
    before = tiers(comm, "hits")
    update(pair, AWKWARD)
    deepest = lower.split("+")[-1]
    assert tiers(comm, "hits")[deepest] - before[deepest] == len(AWKWARD)
    assert comm.size("t") == ROWS + len(AWKWARD)
    assert_same_rows(comm, twin)


@each_lower
@pytest.mark.parametrize("mover", ["forward", "eval", "prefetch"])
def test_gradients_reach_rows_that_moved_after_their_forward(device, tmp_path, lower, mover):
    run, twin = Run(device, storage_over(lower, tmp_path, 2**20)), Run(device)
    first, *others = ({"user": keys, "item": keys} for keys in KEYS.split(100))
    for each in (twin, run):
        out = each.forward(first)
        each.emb.train(mover != "eval")
        for batch in others:
            if mover == "prefetch":
                each.emb.prefetch(batch)
            with torch.no_grad():
                each.forward(batch)
        before = below(each, "fetched")
        each.backward(out)
        each.step()
    assert below(run, "fetched") - before >= 100
    run.assert_like(twin)
    changed = (run.state()["tables.item.vector"] != vectors(KEYS, DIM)).any(1)
    assert_same_bits(changed, KEYS < 100)
