"""A save that fails or dies leaves the whole of the old checkpoint, or the whole of the new."""

import errno
import itertools
import multiprocessing
import os
import random
import select
import shutil
import signal
import time
from collections import Counter

import pytest
import torch
from checkpoint_helpers import (
    assert_tidy,
    erase,
    exported,
    on_two_cpu_ranks,
    plain_tables,
    push,
    refused,
    use_small_pieces,
    watch_disk,
    with_another_process,
)
from helpers import assert_same_bits
from jobs import PATIENCE, SLACK, TIMEOUTS, Job, Shape

import heterps
from heterps.checkpoint import parts, reader
from heterps.checkpoint.background import BackgroundSave
from heterps.checkpoint.manifest import read_manifest
from heterps.checkpoint.saver import Saver
from heterps.checkpoint.table_loader import TableLoader

KINDS = ("first", "over", "delta")
KILL_TRIALS = int(os.environ.get("HETERPS_TEST_KILL_TRIALS", "6"))
"""For each world size, blocking and in the background."""


class Versioned(torch.nn.Module):
    """Its keys, their values and a buffer each say which version it is at."""

    def __init__(self, device="cpu", rows=30, group=None):
        super().__init__()
        self.emb, self.rows = heterps.Embedding(2, name="t", device=device, group=group), rows
        self.register_buffer("version", torch.tensor(0))

    def contents(self, version):
        keys = torch.arange(self.rows) + 3 * version
        return keys, torch.stack([keys, torch.full_like(keys, version)], 1).float()

    def advance(self):
        version = int(self.version.add_(1))
        erase(self.emb.comm, range(3 * version))
        self.emb.comm.build_ps("t", *self.contents(version))
        return self

    def save(self, path, kind="over", **options):
        (heterps.save_delta if kind == "delta" else heterps.save)(
            path, self, extra=int(self.version), **options
        )

    def load(self, *paths):
        """Returns the version, which all that was loaded must agree on."""
        for path in paths:
            version = heterps.load(path, self)
        assert self.version == version
        assert_same_bits(exported(self.emb.comm)["t"], self.contents(version))
        return version


def destination(folder, kind):
    return folder / "base" if kind == "over" else folder / "new" / kind


def version_found(folder, kind, **options):
    """What a restarted job would get."""
    model, path = Versioned(**options), destination(folder, kind)
    if kind == "over" or (path / "manifest.json").exists():
        return model.load(*[folder / "base"] * (kind == "delta"), path)
    with refused("there is no checkpoint"):
        model.load(path)
    return model.load(folder / "base")


def ready_to_save(folder, device="cpu", group=None):
    """A model at version 2, whose version 1 is in "base"."""
    model = Versioned(device, group=group).advance()
    model.save(folder / "base")
    return model.advance()


def disk_calls(patch, folder, kind):
    """Those of a save in several parts. From here on, they come in the same order each time."""
    use_small_pieces(patch, size=300, listed=1024)
    patch.setattr(parts, "IN_FLIGHT", 1)
    model, calls = ready_to_save(folder), []
    with patch.context() as watching:
        watch_disk(watching, folder, lambda *call: calls.append(call))
        model.save(destination(folder, kind), kind)
    return calls


def at_call(number, action):
    counter = itertools.count()
    return lambda *call: action(*call) if next(counter) == number else None


def fill_disk(name, where):
    """Calls on a descriptor do not name their file."""
    named = None if name in ("write", "fsync") else str(where)
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), named)


@pytest.mark.parametrize("kind", KINDS)
def test_all_data_is_synced_before_the_rename_and_the_folder_after(kind, tmp_path, monkeypatch):
    calls, path = disk_calls(monkeypatch, tmp_path, kind), destination(tmp_path, kind)
    unsynced, renamed = set(), False
    for name, where in calls:
        if name in ("mkdir", "open"):
            unsynced.add(where.parent)
        elif name == "write":
            unsynced.add(where)
        elif name == "fsync":
            unsynced.discard(where)
        else:
            assert not unsynced
            assert renamed != (name == "replace")
            unsynced, renamed = set() if renamed else {path}, True
    assert renamed
    assert not unsynced
    written = {where.name for name, where in calls if name == "write"}
    assert written == {"manifest.json", *(file.name for file in read_manifest(path).files())}


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_at_any_call_of_a_save_leaves_a_whole_checkpoint(
    device, kind, tmp_path, monkeypatch
):
    names = [name for name, _ in disk_calls(monkeypatch, tmp_path / "trial", kind)]
    assert names.count("fsync") > 6
    for number, name in enumerate(names):
        model = ready_to_save(folder := tmp_path / str(number), device)
        path, committed = destination(folder, kind), number > names.index("replace")
        with monkeypatch.context() as patch:
            watch_disk(patch, folder, at_call(number, fill_disk))
            if name in ("unlink", "rmdir"):
                model.save(path, kind)
            else:
                with refused(folder) as caught:
                    model.save(path, kind)
                assert isinstance(caught.value, OSError)
                assert caught.value.errno == errno.ENOSPC
        assert version_found(folder, kind) == 1 + committed
        assert len(list(folder.rglob("parts-*"))) == 1 + committed
        model.advance().save(path, kind)
        assert version_found(folder, kind) == 3
        assert_tidy(path)


def die_at_each_call(job, kind, folder):
    def save_and_die(model, folder, number):
        kill = at_call(number, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        watch_disk(job.patch, folder, kill)
        model.save(destination(folder, kind), kind)

    names = [name for name, _ in disk_calls(job.patch, folder / "trial", kind)]
    for number in range(len(names)):
        model = ready_to_save(own := folder / str(number))
        child = multiprocessing.get_context("fork").Process(
            target=save_and_die, args=(model, own, number)
        )
        child.start(), child.join()
        assert child.exitcode == -signal.SIGKILL
        assert version_found(own, kind) == 1 + (number > names.index("replace"))
        model.advance().save(destination(own, kind), kind)
        assert version_found(own, kind) == 3
        assert_tidy(destination(own, kind))
    return names


@with_another_process(["cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_save_that_dies_at_any_call_leaves_a_whole_checkpoint(job, kind, tmp_path):
    (names,) = job.run(die_at_each_call, kind=kind, folder=tmp_path)
    assert {"mkdir", "open", "write", "fsync", "replace"} <= set(names)
    assert ("unlink" in names) == (kind == "over")


def test_parts_go_only_once_the_rename_that_replaced_them_is_synced(tmp_path, monkeypatch):
    names = [name for name, _ in disk_calls(monkeypatch, tmp_path / "trial", "over")]
    model, calls = ready_to_save(tmp_path), []
    with monkeypatch.context() as patch:
        watch_disk(patch, tmp_path, at_call(names.index("replace") + 1, fill_disk))
        with refused("No space left"):
            model.save(tmp_path / "base")
    watch_disk(monkeypatch, tmp_path, lambda *call: calls.append(call))
    model.save(tmp_path / "base")
    assert calls[0] == ("fsync", tmp_path / "base")
    assert calls[1][0] == "unlink"  # They make room before the new ones are written.


@pytest.mark.parametrize("error", [OSError(errno.EIO, "failed"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("save", [heterps.save, heterps.save_delta])
def test_a_failed_save_loses_no_changes(device, save, error, tmp_path, monkeypatch):
    def fail(name, _):
        if name == "replace":
            raise error

    source, follower = plain_tables(device), plain_tables(device)
    push(source, range(9)), heterps.save(tmp_path / "base", source)
    push(source, [1, 20]), erase(source, [2])
    with monkeypatch.context() as patch:
        watch_disk(patch, tmp_path, fail)
        with pytest.raises(type(error)):
            save(tmp_path / "failed", source)
    assert not os.listdir(tmp_path / "failed")
    heterps.save_delta(tmp_path / "delta", source)
    heterps.load(tmp_path / "base", follower), heterps.load(tmp_path / "delta", follower)
    assert_same_bits(exported(follower), exported(source))


def test_short_writes_and_reads_are_continued(tmp_path, monkeypatch):
    write, read = os.write, os.preadv
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda file, data: write(file, data[:50]))
        patch.setattr(os, "preadv", lambda file, into, at: read(file, [into[0][:50]], at))
        ready_to_save(tmp_path)
        assert Versioned().load(tmp_path / "base") == 1


def test_a_second_save_to_a_folder_is_refused_while_one_runs(tmp_path, monkeypatch):
    def intrude(name, _):
        if name == "replace":
            assert Versioned().load(tmp_path / "base") == 1
            with refused("another process is saving") as caught:
                Versioned().save(tmp_path / "base")
            refusals.append(caught)

    model, refusals = ready_to_save(tmp_path), []
    watch_disk(monkeypatch, tmp_path, intrude)
    model.save(tmp_path / "base")
    assert (len(refusals), Versioned().load(tmp_path / "base")) == (1, 2)


@pytest.mark.parametrize(
    ("owner", "moment", "version"), [(reader, "locked", 2), (TableLoader, "check", 1)]
)
def test_a_load_gets_one_whole_checkpoint_while_a_save_replaces_it(
    owner, moment, version, tmp_path, monkeypatch
):
    use_small_pieces(monkeypatch, size=40)
    model, path, original = ready_to_save(tmp_path), tmp_path / "base", getattr(owner, moment)

    def save_first(*arguments, **options):
        monkeypatch.setattr(owner, moment, original)
        model.save(path)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, moment, save_first)
    assert Versioned().load(path) == version
    assert Versioned().load(path) == 2
    model.save(path)
    assert_tidy(path)


def test_a_save_replaces_a_damaged_checkpoint_and_nothing_of_others(tmp_path):
    model, path = ready_to_save(tmp_path), tmp_path / "base"
    (path / "manifest.json").write_text("{")
    (path / "parts-of-mine").mkdir(), (path / "notes").write_text("mine")
    model.save(path)
    assert Versioned().load(path) == 2
    shutil.rmtree(path / read_manifest(path).folder)
    assert sorted(os.listdir(path)) == ["manifest.json", "notes", "parts-of-mine"]

    (path / "manifest.json").write_text('{"name": "an app"}')
    for taken, problem in [
        (path, "is not a heterps checkpoint's"),
        (path / "notes", "is a file"),
        (path / "notes" / "below", path / "notes"),
    ]:
        with refused(problem):
            model.save(taken)
    assert (path / "manifest.json").read_text() == '{"name": "an app"}'


@on_two_cpu_ranks
@pytest.mark.parametrize("kind", ["over", "delta"])
def test_a_full_disk_on_one_rank_fails_the_save_on_all(job, kind, tmp_path):
    use_small_pieces(job.patch, size=40)
    model, path = ready_to_save(tmp_path, job.device), destination(tmp_path, kind)
    for rank, call, file in [(1, "write", "table0"), (1, "open", "extra"), (0, "replace", "")]:

        def fail(name, where, fault=(rank, call), file=file):
            if (job.rank, name) == fault and where.name.startswith(file):
                fill_disk(name, where)

        with job.patch.context() as patch:
            watch_disk(patch, tmp_path, fail)
            with refused(f"{path}/.*No space left") as caught:
                model.save(path, kind)
        assert caught.value.errno == errno.ENOSPC
        assert version_found(tmp_path, kind, group=job.alone) == 1
    model.save(path, kind)
    assert version_found(tmp_path, kind, group=job.alone) == 2
    assert_tidy(path)


@on_two_cpu_ranks
def test_ranks_that_do_not_share_the_folder_or_the_call_are_told(job, tmp_path):
    model = ready_to_save(tmp_path, job.device)
    with refused("rank 1 cannot see .* a file system that they share"):
        model.save(tmp_path / str(job.rank))
    with refused("out of step", heterps.PeerError):
        model.save(tmp_path / "0", ("over", "delta")[job.rank])
    assert (sorted(os.listdir(tmp_path)), os.listdir(tmp_path / "0")) == (["0", "base"], [])
    with refused(f"no checkpoint at {tmp_path / '0'}"):
        heterps.load(tmp_path / ("base", "0")[job.rank], model)
    assert model.emb.comm.size("t") == model.rows


def outlive_a_saver(job, folder, victim, signal_number):
    def strike(name, where):
        if (job.rank, name) == (victim, "write") and where.name.startswith("table0"):
            os.kill(os.getpid(), signal_number)

    model = ready_to_save(folder, job.device, job.new_communicator(TIMEOUTS[job.device]))
    watch_disk(job.patch, folder, strike)
    started = time.monotonic()
    with refused(rf"rank {victim} .*save\(\)", heterps.PeerError):
        model.save(folder / "base")
    return time.monotonic() - started


@pytest.mark.parametrize(
    ("victim", "signal_number"),
    [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)],
    ids=["0 killed", "1 killed", "1 paused"],
)
def test_a_rank_lost_in_a_save_is_named_and_blocks_no_restart(victim, signal_number, tmp_path):
    with Job(Shape("cpu", "forked", "1x2")) as job:
        job.start(outlive_a_saver, folder=tmp_path, victim=victim, signal_number=signal_number)
        assert job.results([1 - victim])[0] < TIMEOUTS["cpu"] + SLACK
        model = Versioned()
        assert model.load(tmp_path / "base") == 1
        model.advance().save(tmp_path / "base")
    assert Versioned().load(tmp_path / "base") == 2
    assert_tidy(tmp_path / "base")


TRIAL_ROWS = 3000


def save_until_killed(job, folder, kind, cue, limit, background):
    """Rank 0 tells of its cue, and runs on. It stops at its limit, so it never leaves the save.

    The cue is a count of disk calls, or the rename, or the call that follows the rename.
    Beside a background save, the model goes on to later versions.
    """
    use_small_pieces(job.patch, size=4096, slots=1024, listed=1024)
    heterps.load(folder / "base", model := Versioned(rows=TRIAL_ROWS))
    model.advance()
    pipe, counter, moments = os.open(folder.parent / "pipe", os.O_WRONLY), itertools.count(), set()

    def stop(*_):
        os.write(pipe, b"s")
        time.sleep(PATIENCE)

    def before(name, _):
        moment = "rename" if name == "replace" else "after" if "rename" in moments else None
        moments.add(moment)
        if cue in (next(counter), moment):
            os.write(pipe, b"c")
        if moment == limit:
            stop()

    job.patch.setattr(
        *((BackgroundSave, "set_result") if background else (Saver, "_remember")), stop
    )
    if job.rank == 0:
        watch_disk(job.patch, folder, before)
    model.save(destination(folder, kind), kind, background=background)
    while background:
        model.advance()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
def test_kill_9_at_a_random_moment_of_a_save(background, ranks, tmp_path):
    """Of three trials, one is held short of the rename, one is past it, and one races it."""
    folder, outcomes, version = tmp_path / "saves", Counter(), 1
    Versioned(rows=TRIAL_ROWS).advance().save(folder / "base")
    os.mkfifo(tmp_path / "pipe")
    for trial in range(KILL_TRIALS):
        choose = random.Random(f"{ranks}:{trial}")
        kind = ("over", "delta", "over", "first")[trial // 3 % 4]
        cue, limit, longest_s, possible = [
            (choose.randrange(36), "rename", 0.005, {0}),
            ("after", "end", 0.002, {1}),
            (choose.choice([choose.randrange(36), "rename"]), "end", 0.02, {0, 1}),
        ][trial % 3]
        with (
            open(tmp_path / "pipe", "r+b", buffering=0) as pipe,
            Job(Shape("cpu", "forked", f"1x{ranks}"), init=ranks > 1) as job,
        ):
            job.start(
                save_until_killed,
                folder=folder,
                kind=kind,
                cue=cue,
                limit=limit,
                background=background,
            )
            if select.select([pipe, *job._links.values()], [], [], PATIENCE)[0] != [pipe]:
                pytest.fail(f"the save did not come to its cue: {job.results()}")
            for rank in choose.sample(range(ranks), ranks):
                time.sleep(longest_s * choose.random() ** 2)
                os.kill(job.pids[rank], signal.SIGKILL)
            assert job.stop() == [-signal.SIGKILL] * ranks
            held = b"s" in pipe.read(99)
        found = version_found(folder, kind, rows=TRIAL_ROWS)
        assert found - version in possible
        outcomes[kind, "new" if found > version else "old", "held" if held else "running"] += 1
        version = found if kind == "over" else version
        shutil.rmtree(folder / "new", ignore_errors=True)
    print(
        *(f"{' '.join(outcome)}: {count}" for outcome, count in sorted(outcomes.items())), sep="\n"
    )
    Versioned().save(folder / "base")
    assert_tidy(folder / "base")
