"""What a writable server has answered is kept, whatever happens to it or to its disk."""

import concurrent.futures
import contextlib
import errno
import http.client
import os
import random
import re
import signal
import stat
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from file_systems import without_locks
from servers import Server, Trained, assert_bits, refusal_at_start, until, version_of
from typer.testing import CliRunner
from writers import assert_holds, count, counted, logs_in, push, write_to_both

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint.reader import open_checkpoint
from heterps.checkpoint.tools.verify import problems_of
from heterps.cli import app
from heterps.serving import checkpoint_manager
from heterps.table.capacity import Capacity

KILL_TRIALS = int(os.environ.get("HETERPS_TEST_KILL_TRIALS", "6"))


def test_answered_pushes_and_an_erase_survive_a_kill(counter):
    with Server(counter, "--writable") as server:
        (client := server.client()).assign("t", [2], [[5.0]])
        client.save()
        for _ in range(50):
            count(client)
        client.erase("t", [2])
    with Server(counter, "--writable") as server:
        values, found = server.client().find("t", [1, 2])
        assert (values.ravel().tolist(), found.tolist()) == ([50, 0], [True, False])


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (2, 1)])
def test_a_restart_replays_every_kind_of_write_to_the_same_bits(tmp_path, device, before, after):
    model = Trained(tmp_path / "model", device)
    with Server(model.path, "--writable", device=device, ranks=before) as server:
        write_to_both(client := server.client(), model.comm)
    with Server(model.path, "--writable", device=device, ranks=after) as server:
        # On another world size the bits could differ, so they are saved as a new version.
        assert server.version == (client.version if before == after else version_of(model.path))
        assert f"{server.version} on {device}" in server.log
        server.stop()
    assert logs_in(model.path) == []
    assert_holds(model.path, model.comm)


def test_a_retry_is_recognised_after_a_kill(counter):
    with Server(counter, "--writable") as server:
        assert push(server, 5)[0] == 200
    with Server(counter, "--writable") as server:
        assert [push(server, *arguments)[0] for arguments in ([5], [5, [2]], [4], [6])] == [
            200,
            409,
            409,
            200,
        ]
        assert counted(server.client()) == 2


def test_a_new_out_folder_gets_a_checkpoint_before_the_first_write(counter, tmp_path):
    table = TableConfig("t", 1, rule=rules.SGD(1.0))
    heterps.load(counter, comm := heterps.HeterComm([table], device="cpu"))
    comm.build_ps("t", torch.tensor([1]), torch.tensor([[10.0]]))
    heterps.save_delta(delta := tmp_path / "delta", comm)
    line = counter, delta, "--writable", "--out", tmp_path / "out"
    for expected in (11, 12):
        with Server(*line) as server:
            count(client := server.client())
            assert counted(client) == expected
    assert [len(logs_in(folder)) for folder in (counter, delta, tmp_path / "out")] == [0, 0, 1]


# The disk.


def on_syncs(folder, fault):
    """While `folder/gate` exists, the log's syncs wait or fail. With "full", all files' fail."""
    fsync = os.fsync

    def syncing(descriptor):
        name = os.readlink(f"/proc/self/fd/{descriptor}")
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if (folder / "gate").exists() and (name.endswith(".log") or (fault == "full" and is_file)):
            if fault != "wait":
                raise OSError(errno.ENOSPC, "No space left on device")
            print("a sync is held", flush=True)
            until(lambda: not (folder / "gate").exists())
        fsync(descriptor)
        if name.endswith(".log"):
            print("synced", os.fstat(descriptor).st_size, flush=True)

    os.fsync = syncing


def test_no_reply_tells_of_a_write_before_its_sync_and_writes_share_one(counter, tmp_path):
    with (
        Server(counter, "--writable", prepare=(on_syncs, tmp_path, "wait")) as server,
        concurrent.futures.ThreadPoolExecutor(12) as threads,
    ):
        (client := server.client()).pull("t", [1])
        (tmp_path / "gate").touch()
        try:
            calls = [threads.submit(push, server, 1)]
            until(lambda: "a sync is held" in server.log)
            calls += [threads.submit(push, server, 1), threads.submit(counted, client)]
            until(lambda: server.metric("heterps_repeated_writes_total") == 1)
            until(lambda: server.metric("heterps_pending_requests") == 3)
            calls += [threads.submit(count, client) for _ in range(8)]
            calls += [threads.submit(client.pull, "t", [2])]
            until(lambda: server.metric("heterps_unsaved_writes") == 11)
            assert server.metric("heterps_pending_requests") == 12
            assert not any(call.done() for call in calls)
        finally:
            (tmp_path / "gate").unlink()
        first, repeat, seen, *_ = (call.result() for call in calls)
        assert (first[0], repeat[0], seen >= 1) == (200, 200, True)
        synced = re.findall(r"synced (\d+)", server.log.partition("a sync is held")[2])
        assert synced[1:] == [str(logs_in(counter)[0].stat().st_size)]


def on_a_file_system_without_locks():
    without_locks(pytest.MonkeyPatch())


def test_without_locks_a_server_starts_only_with_no_log_and_saves_an_old_one(counter):
    with Server(counter, "--writable") as server:
        count(server.client())
    options = {"prepare": (on_a_file_system_without_locks,)}
    assert "give --no-wal" in refusal_at_start(counter, "--writable", **options)
    assert logs_in(counter)
    with Server(counter, "--writable", "--no-wal", **options) as server:
        assert (counted(server.client()), logs_in(counter)) == (1, [])


def test_after_a_failed_sync_a_save_takes_the_place_of_the_log(counter, tmp_path):
    with Server(counter, "--writable", prepare=(on_syncs, tmp_path, "log")) as server:
        count(client := server.client(retries=1))
        (tmp_path / "gate").touch()
        count(client)
        assert server.metric("heterps_request_seconds_count", status="504") == 1
        assert (logs_in(counter), server.version) == ([], version_of(counter))
    with Server(counter) as server:
        assert counted(server.client()) == 2


def test_on_a_full_disk_no_write_is_answered_until_a_save_succeeds(counter, tmp_path):
    with Server(counter, "--writable", prepare=(on_syncs, tmp_path, "full")) as server:
        assert push(server, 1)[0] == 200
        (tmp_path / "gate").touch()
        assert [push(server, 2)[0], push(server, 2)[0]] == [504, 504]
        status, reply = push(server, 1, writer="other")
        assert (status, "not applied" in reply["error"]) == (503, True)
        assert "No space left" in reply["error"]
        assert counted(server.client()) == 2
        (tmp_path / "gate").unlink()
        server.wait_for("saved version")
        assert [push(server, 2)[0], push(server, 3)[0]] == [200, 200]
    with Server(counter, "--writable") as server:
        assert counted(server.client()) == 3


def fail_once_at_the_rename(is_renamed):
    replace, calls = os.replace, []

    def replacing(*paths):
        calls.append(paths)
        if is_renamed or len(calls) > 1:
            replace(*paths)
        if len(calls) == 1:
            raise OSError(errno.EIO, "Input/output error")

    os.replace = replacing


@pytest.mark.parametrize("is_renamed", [False, True])
def test_the_writes_around_a_failed_save_are_kept(counter, is_renamed):
    with Server(counter, "--writable", prepare=(fail_once_at_the_rename, is_renamed)) as server:
        count(client := server.client(retries=1))
        with pytest.raises(heterps.ServerError, match="Input/output"):
            client.save()
        count(client)
    with Server(counter, "--writable") as server:
        assert counted(server.client()) == 2


# Writes that fail.


def test_a_write_that_finds_no_room_is_not_replayed_with_more(counter):
    with Server(counter, "--writable", "--device-memory", "1MB") as server:
        count(client := server.client())
        assert push(server, 1, range(200_000))[0] == 507
        count(client)
        assert (client.version, "saved" in server.log) == (f"{version_of(counter)}.2", False)
    with Server(counter, "--writable") as server:
        assert (server.version, counted(server.client())) == (client.version, 2)
        assert server.metric("heterps_rows") == 1


def run_out_of_room_on_rank_0():
    def making_room(capacity, *given, make_room=Capacity.make_room):
        if os.environ["RANK"] == "0" and os.environ.pop("ONCE", None):
            raise heterps.CapacityError("there is no room")
        make_room(capacity, *given)

    Capacity.make_room = making_room


def test_what_one_rank_has_done_of_a_failed_write_is_saved(counter):
    start = {"ranks": 2, "prepare": [run_out_of_room_on_rank_0], "ONCE": "1"}
    with Server(counter, "--writable", **start) as server:
        assert push(server, 1, range(100))[0] == 507
        count(client := server.client())
        before = client.find("t", range(100))
        assert 20 < before[1].sum() < 80
    with Server(counter, "--writable", ranks=2) as server:
        assert server.version == client.version
        for ours, theirs in zip(server.client().find("t", range(100)), before, strict=True):
            assert_bits(ours, theirs)


# The replay.


def hold_the_replay(gate):
    apply = checkpoint_manager.CheckpointManager._apply

    def applying(self, write):
        if write.sequence == 2:
            print("half replayed", flush=True)
            until(gate.exists)
        return apply(self, write)

    checkpoint_manager.CheckpointManager._apply = applying


def test_a_replay_that_fails_or_is_ended_loses_nothing(counter, tmp_path):
    with Server(counter, "--writable") as server:
        for sequence, keys in enumerate(([1], [1], range(200_000)), 1):
            assert push(server, sequence, keys)[0] == 200
    written = (log := logs_in(counter)[0]).read_bytes()
    assert "cannot be replayed" in refusal_at_start(counter, "--writable", "--device-memory", "1MB")
    for ending, code in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)):
        start = {"prepare": (hold_the_replay, tmp_path / "gate"), "wait": False}
        with Server(counter, "--writable", **start) as server:
            server.wait_for("half replayed")
            assert (server.client().ready(), push(server, 9)[0]) == (False, 503)
            server.signal(ending)
            if ending == signal.SIGTERM:
                server.wait_for("stopping")
                (tmp_path / "gate").touch()
            assert server.ended() == [code]
        assert log.read_bytes() == written
    log.write_bytes(written[:80] + b"?" + written[81:])
    assert f"{log} is damaged" in refusal_at_start(counter, "--writable")
    log.write_bytes(written)
    with Server(counter, "--writable") as server:
        assert counted(server.client()) == 3


def set_bounds(bounds):
    for name, value in bounds.items():
        assert hasattr(checkpoint_manager, name)
        setattr(checkpoint_manager, name, value)


def test_the_server_saves_once_its_log_is_larger_than_the_checkpoint(counter):
    with Server(counter, "--writable", prepare=(set_bounds, {"_LOG_BYTES": 1000})) as server:
        (client := server.client()).pull("t", np.arange(20_000))
        server.wait_for("saved version")
        client.pull("t", np.arange(10_000))
        until(lambda: server.metric("heterps_rows") == 20_000)
        time.sleep(0.6)  # Two of the server's checks.
        assert server.metric("heterps_saves_total") == 1
        client.pull("t", np.arange(100_000))
        until(lambda: server.metric("heterps_saves_total") == 2)
        assert logs_in(counter) == []


def test_the_server_saves_once_many_small_writes_would_take_long_to_replay(counter):
    bounds = {"_REPLAY_SECONDS": 0.02, "_TIMES_A_SAVE": 0}
    with Server(counter, "--writable", prepare=(set_bounds, bounds)) as server:
        client = server.client()
        until(lambda: [count(client) for _ in range(20)] and "saved version" in server.log)


# Others that open the folder.


def test_all_readers_refuse_a_folder_with_unsaved_writes_but_a_watcher(counter, tmp_path):
    comm = heterps.HeterComm([TableConfig("t", 1, rule=rules.SGD(1.0))], device="cpu")
    remedy = f"heterps serve {counter} --writable"
    with Server(counter, "--writable") as server:
        count(client := server.client())
        with Server(counter, "--watch", counter) as watcher:
            assert counted(watcher.client()) == 0
            watcher.signal(signal.SIGSTOP)  # So that it finds the save with a log again.
            client.save()
            heterps.load(counter, comm)
            count(client)
            watcher.signal(signal.SIGCONT)
            watcher.wait_to_serve(counter)
            assert counted(watcher.client()) == 1
    for call in (heterps.read_extra, lambda path: heterps.load(path, comm)):
        with pytest.raises(heterps.CheckpointError, match=remedy):
            call(counter)
    for line in ("inspect {0}", "verify {0}", "diff {0} {0}", "export {0} {1}"):
        result = CliRunner().invoke(app, line.format(counter, tmp_path / "rows").split())
        assert result.exit_code != 0
        assert remedy in f"{result.exception} {result.output}", line
    assert remedy in refusal_at_start(counter)
    assert remedy in refusal_at_start(counter, "--writable", "--out", tmp_path / "out")
    with Server(counter, "--writable") as server:
        server.stop()
    heterps.load(counter, comm)
    assert comm.find("t", torch.tensor([1]))[0].item() == 2


def test_a_save_into_the_folder_of_a_writable_server_is_refused(counter):
    other = heterps.HeterComm([TableConfig("t", 1)], device="cpu")
    other.pull_sparse("t", torch.arange(5000))
    with Server(counter, "--writable") as server:
        server.client().pull("t", np.arange(11))
        with pytest.raises(heterps.CheckpointError, match="writable server"):
            heterps.save(counter, other)
        server.stop()
    with Server(counter) as server:
        assert server.metric("heterps_rows") == 11


def test_a_checkpoint_that_is_copied_in_ends_the_writes_and_is_not_replaced(counter, tmp_path):
    version = version_of(other := Trained(tmp_path / "other").path)
    with Server(counter, "--writable") as server:
        assert push(server, 1)[0] == 200
        for path in sorted(other.iterdir(), reverse=True):
            path.replace(counter / path.name)
        assert [push(server, 2)[0], push(server, 3)[0]] == [504, 503]
        server.signal()
        server.wait_for("signal once more")
    assert problems_of([counter]) == []
    assert version_of(counter) == version


def test_the_bytes_of_an_erased_row_leave_the_folder_with_a_save(counter):
    def is_on_disk():
        with contextlib.suppress(FileNotFoundError):
            return any(secret.tobytes() in file.read_bytes() for file in counter.glob("*/*"))
        return True

    secret = np.float32([[1234.5678]])
    with Server(counter, "--writable") as server:
        client = server.client()
        for is_read in (False, True):
            with open_checkpoint(counter) if is_read else contextlib.nullcontext():
                client.assign("t", [7], secret)
                client.erase("t", [7])
                assert is_on_disk()
                client.save()
                assert is_on_disk() == is_read
        until(lambda: not is_on_disk())


# Signals.


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1)])
def test_sighup_saves_and_stops(counter, ranks, rank):
    start = {"ranks": ranks, "prepare": (signal.signal, signal.SIGHUP, signal.SIG_DFL)}
    with Server(counter, "--writable", **start) as server:
        count(server.client())
        server.signal(signal.SIGHUP, rank)
        assert server.ended() == [0] * ranks
    with Server(counter) as server:
        assert counted(server.client()) == 1


def test_a_sighup_that_is_ignored_stays_so(counter):
    with Server(counter, ranks=2, prepare=(signal.signal, signal.SIGHUP, signal.SIG_IGN)) as server:
        for process in server.processes:
            status = Path(f"/proc/{process.pid}/status").read_text()
            assert int(status.partition("SigIgn:")[2].split()[0], 16) >> signal.SIGHUP - 1 & 1


# Kills.


class Writer:
    """Each push adds 1 to a row of its own, and to one that all of this writer's pushes share."""

    def __init__(self, number):
        self.name, self.first, self.answered = f"w{number}", number * 2**32, 0

    def push(self, server):
        """Until it has been answered, it is the same push again."""
        sequence = self.answered + 1
        status, reply = push(server, sequence, [self.first, self.first + sequence], self.name)
        if status == 200:
            self.answered += 1
        else:
            assert (status, "rank" in reply["error"]) == (503, True), reply
        return status == 200

    def run(self, server):
        with contextlib.suppress(OSError, http.client.HTTPException, ValueError):
            while self.push(server):
                pass

    def check(self, client, unsure):
        """Returns whether the one push that had no answer is there."""
        shared, *own = client.find("t", self.first + np.arange(self.answered + 3))[0].ravel()
        assert own[: self.answered] == [1] * self.answered
        assert own[self.answered :] in ([0, 0], [unsure, 0])
        assert shared == sum(own)
        return int(own[self.answered])


def die_in_a_save(cue, calls):
    """Once `cue` exists, at the given call of those with which a save changes the disk.

    Before each, the save leaves time for writes to be logged and answered.
    """
    left = [calls]

    def counting(call):
        def counted_call(*given, **options):
            if cue.exists() and not threading.current_thread().name.startswith("heterps-log"):
                time.sleep(0.02)
                left[0] -= 1
                if left[0] == 0:
                    print("dying in a save", flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)
            return call(*given, **options)

        return counted_call

    for name in ("mkdir", "fsync", "replace", "unlink", "rmdir"):
        setattr(os, name, counting(getattr(os, name)))


@pytest.mark.parametrize("ranks", [1, 2])
def test_kill_9_under_concurrent_writers_loses_no_write_and_repeats_none(counter, tmp_path, ranks):
    """Of three kills, one meets no save, one races frequent saves, and one is within a save."""
    writers, outcomes, cue = list(map(Writer, range(8))), Counter(), tmp_path / "cue"
    for trial in range(KILL_TRIALS + 1):
        choose, kind = random.Random(f"{ranks}:{trial}"), ("log", "race", "save")[trial % 3]
        saving = () if kind == "log" else ("--save-seconds", 0.01)
        prepare = (die_in_a_save, cue, choose.randint(1, 14)) if kind == "save" else None
        cue.unlink(missing_ok=True)
        with (
            concurrent.futures.ThreadPoolExecutor(len(writers)) as threads,
            Server(counter, "--writable", *saving, ranks=ranks, prepare=prepare) as server,
        ):
            client = server.client()
            for writer in writers:
                outcomes["kept with no answer"] += writer.check(client, unsure=1)
                assert writer.push(server)
                writer.check(client, unsure=0)
            if trial == KILL_TRIALS:
                server.stop()
                break
            goal = sum(writer.answered for writer in writers) + choose.randrange(1, 60)
            runs = [threads.submit(writer.run, server) for writer in writers]
            until(lambda: sum(writer.answered for writer in writers) > goal)  # noqa: B023
            if kind == "save":
                cue.touch()
                server.wait_for("dying in a save")
            else:
                time.sleep(0.3 * choose.random())
                server.signal(signal.SIGKILL, rank=choose.randrange(ranks))
            for run in runs:
                run.result()
            outcomes[f"kills of kind {kind}"] += 1
        outcomes["kills that left two logs"] += len(logs_in(counter)) == 2
    assert problems_of([counter]) == []
    print(dict(outcomes), "answered:", sum(writer.answered for writer in writers))
