"""A folder has one writer, and a save removes only what heterps wrote and nobody is using."""

import contextlib
import errno
import fcntl
import json
import multiprocessing
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoint_helpers import (
    assert_tidy,
    plain_tables,
    push,
    refused,
    use_small_pieces,
    watch_disk,
    with_another_process,
)
from file_systems import as_on_nfs, without_locks
from jobs import PATIENCE

import heterps
from heterps.checkpoint.folder import drafting
from heterps.checkpoint.manifest import read_manifest
from heterps.checkpoint.reader import open_checkpoint
from heterps.checkpoint.table_loader import TableLoader

KILLED_DRAFT = "parts-" + "0" * 32


def save(path, rows):
    push(comm := plain_tables("cpu"), range(rows))
    heterps.save(path, comm)


def rows_in(path):
    heterps.load(path, comm := plain_tables("cpu"))
    return comm.size("t")


def during_the_next_save(patch, path, action):
    """Calls `action` once, when the save has written its rows and is about to commit them."""
    waiting = [action]

    def before(name, where):
        if waiting and (name, where.name) == ("open", "manifest.json"):
            waiting.pop()()

    watch_disk(patch, path, before)


def deny_writing(patch, *paths):
    """As for another user's files. Modes would not stop a test that runs as root."""
    original = os.open

    def opening(path, flags, *others, **options):
        if flags & os.O_ACCMODE != os.O_RDONLY and any(
            denied in str(path) for denied in map(str, paths)
        ):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return original(path, flags, *others, **options)

    patch.setattr(os, "open", opening)


def test_on_nfs_a_save_is_refused_while_another_machine_saves(tmp_path, monkeypatch):
    def intrude():
        with refused("another process is saving"):
            save(tmp_path, 3)

    as_on_nfs(monkeypatch)
    save(tmp_path, 1)
    during_the_next_save(monkeypatch, tmp_path, intrude)
    save(tmp_path, 2)
    assert rows_in(tmp_path) == 2
    assert_tidy(tmp_path)


def test_on_nfs_a_save_leaves_the_parts_that_another_machine_is_loading(tmp_path, monkeypatch):
    def save_first(*arguments):
        monkeypatch.setattr(TableLoader, "check", check)
        save(tmp_path, 2)
        check(*arguments)

    as_on_nfs(monkeypatch)
    use_small_pieces(monkeypatch, size=40)
    save(tmp_path, 60)
    check = TableLoader.check
    monkeypatch.setattr(TableLoader, "check", save_first)
    assert (rows_in(tmp_path), rows_in(tmp_path)) == (60, 2)
    save(tmp_path, 3)
    assert_tidy(tmp_path)


def test_a_load_locks_a_folder_that_it_cannot_write(tmp_path, monkeypatch):
    as_on_nfs(monkeypatch)
    save(tmp_path, 1)
    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as patch:
            deny_writing(patch, tmp_path)
            checkpoint = stack.enter_context(open_checkpoint(tmp_path))
        save(tmp_path, 2)
        checkpoint.manifest.check_sizes(checkpoint.folder)


def test_without_locks_two_saves_keep_each_others_parts_and_the_first_to_commit_stays(
    tmp_path, monkeypatch
):
    without_locks(monkeypatch)
    save(tmp_path, 1)
    during_the_next_save(monkeypatch, tmp_path, lambda: save(tmp_path, 3))
    with refused("another process has saved"):
        save(tmp_path, 2)
    assert rows_in(tmp_path) == 3
    assert_tidy(tmp_path)


def test_a_locked_folder_takes_this_processes_saves_by_any_name_and_no_second_lock(tmp_path):
    path, link = tmp_path / "new" / "run", tmp_path / "link"
    with heterps.lock_folder(path):
        link.symlink_to(path)
        save(path, 1), save(link, 2), save(path / ".." / "run", 3)
        with refused("holds it"), heterps.lock_folder(link):
            pass
        with open(path / "writer.lock") as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert rows_in(path) == 3
    assert_tidy(path)


def test_a_save_is_refused_where_a_server_of_the_first_release_holds_the_folder(tmp_path):
    save(tmp_path, 1)
    with open(tmp_path / "writer.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with refused("a writable server"):
            save(tmp_path, 2)
    save(tmp_path, 3)
    assert_tidy(tmp_path)


@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_checkpoint_that_is_copied_into_a_locked_folder_stays(whole_folder, tmp_path):
    path = tmp_path / "run"
    save(tmp_path / "other", 5)
    with heterps.lock_folder(path):
        save(path, 1)
        if whole_folder:
            shutil.rmtree(path)
        shutil.copytree(tmp_path / "other", path, dirs_exist_ok=True)
        with refused("another process has saved"):
            save(path, 2)
        with refused("holds it"), heterps.lock_folder(path):
            pass
    assert rows_in(path) == 5
    with heterps.lock_folder(path):  # A rerun.
        save(path, 2)
    assert_tidy(path)


def test_a_rollback_saves_an_old_checkpoint_over_a_newer_one(tmp_path):
    save(tmp_path / "old", 1), save(tmp_path / "run", 2)
    heterps.load(tmp_path / "old", comm := plain_tables("cpu"))
    heterps.save(tmp_path / "run", comm)
    assert rows_in(tmp_path / "run") == 1


def test_a_threads_save_excludes_the_others_and_keeps_the_lock_past_the_block(
    tmp_path, monkeypatch
):
    begun, go_on = threading.Event(), threading.Event()
    during_the_next_save(monkeypatch, tmp_path, lambda: (begun.set(), go_on.wait(PATIENCE)))
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        with heterps.lock_folder(tmp_path):
            saving = thread.submit(save, tmp_path, 1)
            assert begun.wait(PATIENCE)
            with refused("already saving"):
                save(tmp_path, 2)
        with refused("another thread"):
            save(tmp_path, 3)
    saving.result()
    assert rows_in(tmp_path) == 1
    assert_tidy(tmp_path)


def outlive_a_locking_parent(job, path):
    """The parent's child is refused, leaves the block, and lives on like a DataLoader's worker."""
    forking = multiprocessing.get_context("fork")
    parent_end, child_end = forking.Pipe()

    def parent():
        with heterps.lock_folder(path):
            if os.fork():
                signal.pause()
            try:
                save(path, 1)
                outcome = "saved"
            except heterps.CheckpointError as error:
                outcome = str(error)
        child_end.send(outcome)
        child_end.poll(PATIENCE)
        os._exit(0)

    (process := forking.Process(target=parent)).start()
    try:
        assert parent_end.poll(PATIENCE)
        assert "another process is saving" in parent_end.recv()
        with refused("another process is saving"):
            save(path, 2)
        process.kill(), process.join()
        save(path, 3)
    finally:
        process.kill(), parent_end.send("end")


@with_another_process(["cpu"])
def test_a_forked_child_neither_shares_the_lock_nor_ends_it_nor_keeps_it(job, tmp_path):
    job.run(outlive_a_locking_parent, path=tmp_path)
    assert rows_in(tmp_path) == 3
    assert_tidy(tmp_path)


def test_a_lock_file_that_its_holder_removes_meanwhile_is_not_taken_for_the_lock(
    tmp_path, monkeypatch
):
    def late(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        stack.close()
        stack.enter_context(heterps.lock_folder(tmp_path))
        flock(*arguments)

    flock = fcntl.flock
    with contextlib.ExitStack() as stack:
        stack.enter_context(drafting(tmp_path))
        monkeypatch.setattr(fcntl, "flock", late)
        with refused("another process is saving"):
            save(tmp_path, 1)


def test_another_users_lock_file_serves_on_a_local_disk_and_is_named_on_nfs(tmp_path, monkeypatch):
    (lock := tmp_path / "writer.lock").touch()
    deny_writing(monkeypatch, lock)
    with monkeypatch.context() as patch:
        as_on_nfs(patch)
        with refused(f"{lock}: Permission denied"):
            save(tmp_path, 1)
    save(tmp_path, 2)
    assert_tidy(tmp_path)


def test_a_save_leaves_the_users_files_and_links_among_the_parts(tmp_path):
    path, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    save(path, 1), save(elsewhere, 5)
    parts, others = path / read_manifest(path).folder, elsewhere / read_manifest(elsewhere).folder
    (parts / "writes.log").touch()
    own = [parts / "notes.safetensors", path / "writer.lock"]
    for file in own:
        file.write_text("mine")
    (parts / "dense.safetensors").symlink_to(own[0])
    (path / others.name).symlink_to(others)
    save(path, 2), save(path, 3)
    assert sorted(os.listdir(parts)) == ["dense.safetensors", "notes.safetensors"]
    assert [file.read_text() for file in own] == ["mine"] * 2
    assert ((path / others.name).is_symlink(), rows_in(elsewhere)) == (True, 5)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "an app"}',
        "// not JSON",
        json.dumps({"format": "heterps checkpoint", "version": 10}),
    ],
)
def test_a_save_leaves_a_foreign_or_later_manifest_beside_a_killed_draft(text, tmp_path):
    (tmp_path / KILLED_DRAFT).mkdir()
    (tmp_path / "manifest.json").write_text(text)
    with refused("is not a heterps checkpoint's"):
        save(tmp_path, 1)
    assert (tmp_path / "manifest.json").read_text() == text
    assert sorted(os.listdir(tmp_path)) == ["manifest.json", KILLED_DRAFT]
