"""A writable server answers while it saves, and keeps what it answers meanwhile."""

import concurrent.futures
import contextlib
import errno
import os
from pathlib import Path

import pytest
from servers import Server, until, version_of
from writers import count, counted, logs_in, push

import heterps

STEPS = ("rename", "removal", "end")


def stop_saves_at_gates(gates):
    """A save waits before a step while `gates/STEP` exists. `gates/fail` makes its rename fail, and
    `gates/parts-ID` the syncs of that checkpoint's log.
    """
    replace, rmdir, fsync = os.replace, os.rmdir, os.fsync

    def stop_at(step):
        if (gates / step).exists():
            print("held before the", step, flush=True)
            until(lambda: not (gates / step).exists())

    def replacing(source, target):
        if Path(target).name != "manifest.json":
            return replace(source, target)
        stop_at("rename")
        if (gates / "fail").exists():
            raise OSError(errno.EIO, "Input/output error")
        replace(source, target)
        return stop_at("removal")

    def removing(path):
        rmdir(path)
        stop_at("end")

    def syncing(descriptor):
        file = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if file.name == "writes.log" and (gates / file.parent.name).exists():
            print("a sync has failed", flush=True)
            raise OSError(errno.EIO, "Input/output error")
        fsync(descriptor)

    os.replace, os.rmdir, os.fsync = replacing, removing, syncing


class Held:
    """A server with one write, and then a save that is held before `step`."""

    def __init__(self, stack, folder, *options, step="rename", ranks=1):
        (gates := folder.parent / "gates").mkdir()
        self.gates, self.before, self._step = gates, version_of(folder), step
        self.threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(4))
        start = {"ranks": ranks, "prepare": (stop_saves_at_gates, gates)}
        self.server = stack.enter_context(Server(folder, "--writable", *options, **start))
        self.client = self.server.client()
        assert push(self.server, 1)[0] == 200
        (gates / step).touch()
        self.save = self.threads.submit(self.client.save)
        self.server.wait_for(f"held before the {step}")

    def release(self):
        (self.gates / self._step).unlink()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("ranks", [1, 2])
def test_requests_are_answered_during_a_save_which_holds_its_own_moment(stack, counter, ranks):
    held = Held(stack, counter, "--no-wal", ranks=ranks)
    for expected in (2, 3):
        count(held.client)
        assert counted(held.client) == expected
    assert (held.server.version, held.save.done()) == (f"{held.before}.3", False)
    assert held.server.metric("heterps_saving") == 1
    held.release()
    assert held.save.result() == version_of(counter) != held.before
    assert held.server.version == f"{version_of(counter)}.2"
    assert [held.server.metric(f"heterps_{name}") for name in ("saving", "unsaved_writes")] == [
        0,
        2,
    ]
    with Server(counter) as reader:
        assert counted(reader.client()) == 1


@pytest.mark.parametrize("step", [*STEPS, None])
def test_a_kill_at_any_step_keeps_the_writes_during_a_save_once_each(stack, counter, step):
    held = Held(stack, counter, step=step or "rename")
    assert [push(held.server, sequence)[0] for sequence in (1, 2, 3)] == [200] * 3
    if step is None:
        held.release()
        held.save.result()
    held.server.kill()
    with Server(counter, "--writable") as server:
        assert server.version == f"{version_of(counter)}.{3 if step == 'rename' else 2}"
        assert [push(server, sequence)[0] for sequence in (2, 3, 4)] == [409, 200, 200]
        assert counted(server.client()) == 4
        until(lambda: len(list(counter.glob("parts-*"))) == 1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_old_log_goes_on_through_a_save_that_fails(stack, counter, ranks):
    held = Held(stack, counter, ranks=ranks)
    count(held.client)
    for name in ("fail", "end"):
        (held.gates / name).touch()
    held.release()
    held.server.wait_for("held before the end")  # The new log has gone with the draft.
    late = held.threads.submit(count, held.client)
    until(lambda: held.server.metric("heterps_unsaved_writes") == 3)
    (held.gates / "end").unlink()
    late.result()
    with pytest.raises(heterps.ServerError, match="Input/output"):
        held.save.result()
    count(held.client)
    assert (held.server.metric("heterps_failed_saves_total"), len(logs_in(counter))) == (1, 1)
    held.server.kill()
    with Server(counter, "--writable", ranks=ranks) as server:
        assert (server.version, counted(server.client())) == (f"{held.before}.4", 4)
        server.stop()


@pytest.mark.parametrize("is_new", [False, True])
def test_a_write_that_one_log_lacks_is_not_answered_until_it_is_saved(stack, counter, is_new):
    held = Held(stack, counter)
    (parts,) = (p for p in counter.glob("parts-*") if (held.before[2:] in p.name) != is_new)
    (held.gates / parts.name).touch()
    pushed = held.threads.submit(push, held.server, 2)
    held.server.wait_for("a sync has failed")
    if not is_new:
        pushed.result()
    held.release()
    assert pushed.result()[0] == 504
    assert push(held.server, 2)[0] == 200
    assert (held.server.metric("heterps_saves_total"), logs_in(counter)) == (2, [])
    with Server(counter) as reader:
        assert counted(reader.client()) == 2


def test_lookups_pass_a_write_that_must_wait_for_the_first_checkpoint(stack, counter, tmp_path):
    (tmp_path / "rename").touch()
    threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
    line = counter, "--writable", "--out", tmp_path / "out"
    with Server(*line, prepare=(stop_saves_at_gates, tmp_path)) as server:
        pushed = threads.submit(push, server, 1)
        server.wait_for("held before the rename")
        assert (counted(server.client()), pushed.done()) == (0, False)
        (tmp_path / "rename").unlink()
        assert (pushed.result()[0], counted(server.client())) == (200, 1)


def test_stopping_waits_for_a_save_and_then_saves_the_rest(stack, counter):
    held = Held(stack, counter, "--timeout", 3, ranks=2)
    count(held.client)
    held.server.signal()
    held.server.wait_for("stopping")
    held.release()
    assert held.server.ended() == [0, 0]
    assert held.save.result() != version_of(counter)
    with Server(counter) as reader:
        assert counted(reader.client()) == 2
