import pytest
import torch
from tier_helpers import (
    KEYS,
    LOWER,
    ROWS,
    assert_same_rows,
    assert_within_budgets,
    below,
    each_lower,
    on_two_ranks,
    on_two_ranks_by_each_route,
    storage_over,
    table,
    tiers,
    twins,
    update,
)

import heterps
from heterps import CapacityError, StateError

# A load leaves the rows of both passes below the device.
OTHERS, FIRST, SECOND, _ = KEYS.split([2400, 300, 300, 1000])


def finish_preparing(comm):
    """Any call on the tables would stop it."""
    comm._engine.context.background._running.result(timeout=120)


@each_lower
def test_a_pass_stays_on_the_device_while_other_keys_come_and_go(device, tmp_path, lower):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path))
    comm.begin_pass({"t": torch.cat([FIRST, FIRST, KEYS[:50] + 2 * ROWS])})
    assert comm.size("t") == ROWS
    update(pair, OTHERS, batch=50)
    assert below(comm, "hits") > len(OTHERS) / 2
    before, missed = tiers(comm, "hits")["device"], below(comm, "hits")
    update(pair, FIRST)
    assert below(comm, "hits") == missed
    assert tiers(comm, "hits")["device"] >= before + len(FIRST)
    comm.end_pass()
    update(pair, OTHERS.repeat(3))
    missed = below(comm, "hits")
    update(pair, FIRST)
    assert below(comm, "hits") > missed + len(FIRST) / 2
    assert_same_rows(comm, twin)


def test_a_pass_stays_on_the_device_while_the_table_grows(device, tmp_path):
    comm = table(device, storage_over("disk", tmp_path, 2**20))
    size = tiers(comm, "rows")["device"] * 2 // 3
    comm.begin_pass({"t": KEYS[-size:]})
    update([comm], KEYS[:2000] + ROWS, batch=50)
    missed = below(comm, "hits")
    update([comm], KEYS[-size:], batch=50)
    assert below(comm, "hits") == missed


@each_lower
def test_rows_that_two_passes_share_do_not_move(device, tmp_path, lower):
    comm = table(device, storage_over(lower, tmp_path))
    comm.begin_pass({"t": KEYS[2000:2400]})
    comm.end_pass()
    before = tiers(comm, "fetched")[lower.split("+")[0]]
    comm.begin_pass({"t": KEYS[2100:2500]})
    assert 0 < tiers(comm, "fetched")[lower.split("+")[0]] - before <= 100


@each_lower
def test_a_prepared_pass_has_nothing_left_to_fetch(device, tmp_path, lower):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path, 2**20))
    comm.begin_pass({"t": FIRST})
    update(pair, FIRST, batch=50)
    before = below(comm, "fetched")
    comm.prepare_pass({"t": SECOND})
    finish_preparing(comm)
    prepared = below(comm, "fetched")
    assert prepared > before + len(SECOND) / 2
    update(pair, FIRST, batch=50)
    comm.end_pass()
    comm.begin_pass({"t": SECOND})
    update(pair, SECOND, batch=50)
    assert below(comm, "fetched") == prepared
    assert_same_rows(comm, twin)


def test_a_pass_with_no_room_on_the_device_is_prepared_in_the_host(device, tmp_path):
    comm, twin = pair = twins(device, heterps.Storage(2**19, 2**20, tmp_path))
    update(pair, KEYS)
    comm.begin_pass({"t": KEYS[-470:]})
    update(pair, KEYS[-50:])
    before = tiers(comm, "fetched")
    comm.prepare_pass({"t": KEYS[1000:1470]})
    finish_preparing(comm)
    prepared = tiers(comm, "fetched")
    assert prepared["host"] == before["host"]
    assert prepared["disk"] > before["disk"] + 250
    comm.end_pass()
    finish_preparing(comm)
    assert tiers(comm, "fetched")["host"] > prepared["host"] + 250
    assert tiers(comm, "fetched")["disk"] < prepared["disk"] + 200
    assert_same_rows(comm, twin)


@each_lower
def test_pinned_rows_make_way_for_a_batch_that_needs_their_room(device, tmp_path, lower):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path))
    size = tiers(comm, "rows")["device"] * 3 // 4
    comm.begin_pass({"t": KEYS[:size]})
    update(pair, KEYS[: 3 * size].flip(0), batch=size)
    comm.end_pass()
    assert_same_rows(comm, twin)


@each_lower
def test_a_pass_that_does_not_fit_is_refused_and_has_not_begun(device, tmp_path, lower):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path))
    with pytest.raises(CapacityError, match=r"4,000 rows.*Split the pass"):
        comm.begin_pass({"t": KEYS})
    comm.begin_pass({"t": FIRST})
    update(pair, KEYS[::7])
    assert_same_rows(comm, twin)
    assert_within_budgets(comm)


@pytest.mark.parametrize("tiered", [False, True])
def test_misuse_is_refused_with_or_without_tiers(device, tiered):
    comm = table(device, storage_over("host", None) if tiered else None)
    for call in (comm.begin_pass, comm.prepare_pass):
        for keys, error, words in (
            (FIRST, TypeError, "pass a mapping"),
            ({"other": FIRST}, ValueError, "'other' is unknown"),
            ({"t": FIRST.float()}, TypeError, r"keys\['t'\]"),
            ({"t": FIRST.view(2, -1)}, ValueError, r"keys\['t'\]"),
        ):
            with pytest.raises(error, match=words):
                call(keys)
    with pytest.raises(StateError, match="no pass has begun"):
        comm.end_pass()
    comm.begin_pass({"t": FIRST})
    with pytest.raises(StateError, match="begun already"):
        comm.begin_pass({"t": SECOND})
    comm.prepare_pass({"t": SECOND})
    comm.end_pass()
    assert bool(below(comm, "fetched")) == tiered
    assert_same_rows(comm, table(device))
    comm.close()
    with pytest.raises(StateError, match="closed"):
        comm.begin_pass({"t": FIRST})


@on_two_ranks_by_each_route
def test_any_rank_may_give_any_key_of_a_pass(job, tmp_path):
    for lower in LOWER:
        comm, twin = pair = twins(job.device, storage_over(lower, tmp_path), group=job.group)
        comm.begin_pass({"t": FIRST[: 300 * job.rank]})
        comm.prepare_pass({"t": SECOND[job.rank :: 2]})
        update(pair, FIRST, batch=100)
        comm.end_pass()
        comm.begin_pass({"t": SECOND[job.rank :: 2]})
        update(pair, SECOND, batch=100)
        assert below(comm, "hits") == 0 < below(comm, "fetched")
        assert_same_rows(comm, twin)
        comm.close()


@on_two_ranks
def test_all_ranks_raise_if_the_pass_does_not_fit_on_one(job):
    comm, twin = pair = twins(job.device, storage_over("host", None) if job.rank else None)
    with pytest.raises(CapacityError if job.rank else heterps.PeerError, match="the pass needs"):
        comm.begin_pass({"t": KEYS})
    comm.begin_pass({"t": FIRST})
    update(pair, FIRST)
    assert below(comm, "hits") == 0
    assert_same_rows(comm, twin)
