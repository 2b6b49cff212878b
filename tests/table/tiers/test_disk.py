import gc
import os
import signal
import threading
from pathlib import Path

import jobs
import psutil
import pytest
import torch
from file_systems import as_on_nfs, without_locks
from helpers import assert_same_bits, python_command
from tier_helpers import (
    DIM,
    KEYS,
    ROWS,
    Run,
    assert_same_rows,
    no_space,
    on_two_ranks,
    storage_over,
    table,
    tiers,
    twins,
    update,
)

import heterps
from heterps.table.group import TableGroup
from heterps.table.tiers.disk import Disk
from heterps.table.tiers.host_slots import SlotPool

with_a_disk = pytest.mark.parametrize("lower", ["host+disk", "disk"])


def files(folder):
    return sorted(path for path in Path(folder).glob("rank*/*") if path.name != "tier.lock")


def size_of(folder):
    return sum(path.stat().st_size for path in files(folder))


@with_a_disk
def test_the_file_stays_bounded_under_churn_and_shrinks_with_the_table(device, tmp_path, lower):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path))
    whole = ROWS * DIM * 4
    for _ in range(5):
        update(pair, torch.randperm(ROWS))
        assert whole / 2 < tiers(comm, "bytes")["disk"] == size_of(tmp_path) < 1.7 * whole
    assert tiers(comm, "written")["disk"] > 3 * ROWS
    for each in pair:
        each.erase("t", KEYS[KEYS % 10 > 0])
    assert 0 < size_of(tmp_path) < whole / 4
    assert_same_rows(comm, twin)
    comm.clear("t")
    assert size_of(tmp_path) == 0


def test_closed_or_dropped_tables_leave_no_file_descriptor_or_thread(device, tmp_path):
    def use(close):
        run = Run(device, storage_over("disk", tmp_path), rows=1500).train(range(3), prefetch=True)
        assert tiers(run, "fetched")["disk"]
        assert size_of(tmp_path)
        if close:
            run.comm.close()
            assert not files(tmp_path)

    def fetchers():
        return {
            thread for thread in threading.enumerate() if thread.name.startswith("heterps-fetch")
        }

    use(close=True)
    gc.collect()
    descriptors, threads = psutil.Process().num_fds(), fetchers()
    for close in (True, False) * 2:
        use(close)
    gc.collect()
    for thread in fetchers() - threads:
        thread.join(60)
    assert fetchers() <= threads
    assert psutil.Process().num_fds() <= descriptors
    assert not files(tmp_path)


def test_a_folder_has_one_user_and_a_killed_one_leaves_nothing_in_the_way(device, tmp_path):
    code = (
        "from tier_helpers import *\n"
        f"run = Run('cpu', storage_over('disk', {str(tmp_path)!r}, 2**20))\n"
        "print('open', flush=True); import signal; signal.pause()"
    )
    with jobs.piped(python_command(code)) as other:
        try:
            assert other.stdout.readline() == "open\n"
            size = size_of(tmp_path)
            with pytest.raises(heterps.StateError, match="in use by another job"):
                table(device, storage_over("disk", tmp_path))
        finally:
            other.kill()
    assert size_of(tmp_path) == size > 0
    (notes := tmp_path / "rank0" / "notes").touch()
    comm, twin = pair = twins(device, storage_over("disk", tmp_path), keys=KEYS[:0])
    assert size_of(tmp_path) == 0
    update(pair, KEYS[:2000])
    with pytest.raises(heterps.StateError, match="in use by another job or Storage"):
        table(device, storage_over("disk", tmp_path))
    assert_same_rows(comm, twin)
    comm.close()
    assert files(tmp_path) == [notes]
    table(device, storage_over("disk", tmp_path), KEYS[:0])


def test_on_nfs_a_second_machine_leaves_the_first_ones_disk_tier(device, tmp_path, monkeypatch):
    as_on_nfs(monkeypatch)
    comm, twin = twins(device, storage_over("disk", tmp_path))
    before = files(tmp_path), size_of(tmp_path)
    with pytest.raises(heterps.StateError, match="in use by another job"):
        table(device, storage_over("disk", tmp_path), KEYS[:0])
    assert (files(tmp_path), size_of(tmp_path)) == before != ([], 0)
    assert_same_rows(comm, twin)


def test_only_scratch_files_are_removed_and_only_under_a_lock(device, tmp_path, monkeypatch):
    (tmp_path / "rank0").mkdir()
    (left := tmp_path / "rank0" / "rows-7.heterps").touch()
    (mine := tmp_path / "rank0" / "rows-backup.heterps").touch()
    with monkeypatch.context() as patch:
        without_locks(patch)
        with pytest.raises(ValueError, match="has no locks"):
            table(device, storage_over("disk", tmp_path), KEYS[:0])
    assert files(tmp_path) == [left, mine]
    table(device, storage_over("disk", tmp_path), KEYS[:0]).close()
    assert os.listdir(tmp_path / "rank0") == [mine.name]


@on_two_ranks
def test_all_ranks_raise_if_one_finds_its_folder_in_use(job, tmp_path):
    holder = table(job.device, storage_over("disk", tmp_path / "held"))
    assert {path.parent.name for path in files(tmp_path / "held")} == {"rank0", "rank1"}
    folder, error = [("free", heterps.PeerError), ("held", heterps.StateError)][job.rank]
    with pytest.raises(error, match="in use"):
        table(job.device, storage_over("disk", tmp_path / folder))
    update([holder, table(job.device)], KEYS[::10], batch=100)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_do_no_harm(device, tmp_path):
    comms = list(twins(device, storage_over("disk", tmp_path)))

    def close_scratch_files(_):  # What the worker's collector or its exit would do.
        comms[0]._engine.groups[0].tiers.slots.host.disk.close()
        comms[0]._engine.context.budget.folder().close()

    loader = torch.utils.data.DataLoader(
        KEYS.split(200),
        batch_size=None,
        num_workers=2,
        multiprocessing_context="fork",
        worker_init_fn=close_scratch_files,
        collate_fn=torch.Tensor.tolist,
    )
    for keys in loader:
        update(comms, torch.tensor(keys))
    assert tiers(comms[0], "bytes")["disk"] == size_of(tmp_path) > 0
    assert_same_rows(*comms)
    with pytest.raises(heterps.StateError, match="in use"):
        table(device, storage_over("disk", tmp_path))


@with_a_disk
@pytest.mark.parametrize("call", ["posix_fallocate", "pwritev"])
def test_a_full_disk_makes_no_rows_and_loses_none(device, tmp_path, monkeypatch, lower, call):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(os, call, no_space)
        with pytest.raises(heterps.CapacityError, match=r"disk tier is full.*No space"):
            update(pair, KEYS + ROWS)
        assert_same_rows(comm, twin)
        for keys in (KEYS[::40], KEYS):
            assert_same_bits(comm.find("t", keys), twin.find("t", keys))
        heterps.save(tmp_path / "saved", comm)
    heterps.load(tmp_path / "saved", loaded := table(device))
    assert_same_rows(loaded, twin)
    update(pair, KEYS[:2000] * 3)
    assert_same_rows(comm, twin)


def test_a_truncated_file_is_named(device, tmp_path):
    comm = table(device, storage_over("disk", tmp_path))
    heterps.save(tmp_path / "whole", comm)
    (file,) = files(tmp_path)
    os.truncate(file, 4096)
    for read in (
        lambda: comm.pull_sparse("t", KEYS[::20]),
        lambda: heterps.save(tmp_path / "saved", comm),
    ):
        with pytest.raises(heterps.BackendError, match=f"{file.name} cannot be read"):
            read()
    heterps.load(tmp_path / "whole", comm)
    assert_same_rows(comm, table(device))


@with_a_disk
@pytest.mark.parametrize(
    ("owner", "call"),
    [
        (os, "pwritev"),
        (Disk, "append"),
        (Disk, "forget"),
        (SlotPool, "release"),
        (SlotPool, "shrink"),
    ],
    ids=lambda case: getattr(case, "__name__", case),
)
def test_ctrl_c_in_the_middle_of_a_move_loses_nothing(
    device, tmp_path, monkeypatch, lower, owner, call
):
    def interrupted(*arguments):
        result = original(*arguments)
        signal.raise_signal(signal.SIGINT)
        return result

    comm, twin = pair = twins(device, storage_over(lower, tmp_path), keys=KEYS[:2000])
    original, interruptions = getattr(owner, call), 0
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for keys in KEYS.view(200, -1).T:  # Half of each batch is new.
            with monkeypatch.context() as patch:
                patch.setattr(owner, call, interrupted)
                try:
                    comm.pull_sparse("t", keys)
                except KeyboardInterrupt:
                    interruptions += 1
            update(pair, keys)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert interruptions
    assert sum(tiers(comm, "rows").values()) == ROWS
    assert_same_rows(comm, twin)


def test_a_disk_that_fills_during_a_load_is_told_apart(device, tmp_path, monkeypatch):
    def clear_and_fill(group, tables):
        clear(group, tables)
        patch.setattr(os, "posix_fallocate", no_space)

    run, twin = Run(device, storage_over("disk", tmp_path / "disk", 2**20)), Run(device)
    heterps.save(tmp_path / "saved", twin.train(range(2)).emb)
    clear = TableGroup.clear
    for load in (
        lambda: heterps.load(tmp_path / "saved", run.emb),
        lambda: run.emb.load_state_dict(twin.state()),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(TableGroup, "clear", clear_and_fill)
            with pytest.raises(heterps.StateError, match=r"only a part.*disk tier is full"):
                load()
        load()
        assert_same_bits(run.state(), twin.state())
