"""A background save holds the moment of its call, and whatever follows it waits or hears of it."""

import contextlib
import errno
import os
import re
import signal
import subprocess
import threading
import time
from concurrent import futures

import pytest
import torch
from checkpoint_helpers import (
    ONE_WAY,
    POLICIES,
    Training,
    assert_alike,
    assert_tidy,
    erase,
    exported,
    on_two_cpu_ranks,
    plain_tables,
    push,
    refused,
    stored_keys,
    use_small_pieces,
    watch_disk,
)
from helpers import assert_same_bits, python_command
from jobs import PATIENCE, SLACK, TIMEOUTS, Job, Shape, launch, on_ranks
from tier_helpers import Run, storage_over, tiers

import heterps
from heterps.checkpoint import parts, saver
from heterps.table import staging


@contextlib.contextmanager
def disk_held(patch, then=tuple):
    """Saves that begin in the block write no file until its end, and call `then` before each."""
    write, gate, folders = parts.write_file, threading.Event(), set()

    def held(path, *arguments):
        if path.parent in folders:
            assert gate.wait(PATIENCE)
            then()
        return write(path, *arguments)

    def writer(folder, *arguments):
        folders.add(folder)
        return parts.PartWriter(folder, *arguments)

    patch.setattr(parts, "write_file", held)
    patch.setattr(saver, "PartWriter", writer)
    try:
        yield gate
    finally:
        gate.set()
        patch.setattr(saver, "PartWriter", parts.PartWriter)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def failed(patch, save, path, comm, meanwhile=tuple, here=True):
    """A save that has failed, and whose future nobody has asked."""
    with disk_held(patch, fill_disk if here else tuple):
        saving = save(path, comm, background=True)
        meanwhile()
    assert not futures.wait([saving], PATIENCE).not_done
    return saving


def assert_follows(source, *paths, group=None):
    follower = plain_tables(source.device, group=group)
    for path in paths:
        heterps.load(path, follower)
    assert_same_bits(exported(follower), exported(source))


def check_moments(patch, folder, device, group=None):
    use_small_pieces(patch)
    run, twin = (Training(device, group, **POLICIES) for _ in range(2))
    saves = [heterps.save, heterps.save_delta, heterps.save, heterps.save_delta]
    run.train(range(3))
    for day, save in enumerate(saves):
        extra = {"days": [day], "tensor": torch.tensor(day, device=device)}
        with disk_held(patch):
            saving = save(folder / str(day), run.model, run.optimizer, extra=extra, background=True)
            extra["days"].clear(), extra["tensor"].add_(9)
            run.train(range(3 * day + 3, 3 * day + 6))
            assert not saving.done()
            assert not saving.cancel()
        assert saving.result() is None
        twin.train(range(3 * day, 3 * day + 3))
        for days in [(0,)], [(0, 1)], [(2,)], [(0, 1, 3), (2, 3)]:
            for chain in (chain for chain in days if chain[-1] == day):
                loaded = Training(device, group, seed=1, **POLICIES)
                assert_alike(loaded.load(*(folder / str(each) for each in chain)), twin)
                assert loaded.extra == {"days": [day], "tensor": day}
        assert_tidy(folder / str(day))


def test_background_saves_and_deltas_hold_the_moment_of_their_call(device, tmp_path, monkeypatch):
    check_moments(monkeypatch, tmp_path, device)


@on_ranks(layouts=["1x2", "2x2"], **ONE_WAY)
def test_background_saves_of_several_ranks_hold_the_moment_of_their_call(job, tmp_path):
    check_moments(job.patch, tmp_path, job.device)


def test_a_cuda_graph_is_captured_and_replayed_beside_background_saves(gpu, tmp_path, monkeypatch):
    model, keys = heterps.Embedding(8, name="t", device=gpu), torch.arange(5000, device=gpu)
    optimizer, graph, side = heterps.Optimizer(model), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        model(keys).square().sum().backward()
        optimizer.step()

    def replay():
        keys.add_(100), optimizer.prepare_replay(), graph.replay()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with disk_held(monkeypatch) as gate:
        saving = heterps.save(tmp_path / "base", model, background=True)
        with torch.cuda.graph(graph, stream=side):
            step(), gate.set(), saving.result()
    assert model.comm._engine.context.staging.pinned_bytes
    replay()
    with disk_held(monkeypatch):
        heterps.save_delta(tmp_path / "delta", model, background=True)
        expected = exported(model.comm)
        replay()
    heterps.save_delta(tmp_path / "last", model)
    follower = plain_tables(gpu, dim=8)
    heterps.load(tmp_path / "base", follower), heterps.load(tmp_path / "delta", follower)
    assert_same_bits(exported(follower), expected)
    heterps.load(tmp_path / "last", follower)
    assert_same_bits(exported(follower), exported(model.comm))


def test_a_background_save_holds_the_rows_of_every_tier(device, tmp_path, monkeypatch):
    run = Run(device, storage_over("host+disk", tmp_path / "scratch")).train(range(5))
    assert all(tiers(run, "rows").values())
    with disk_held(monkeypatch):
        saving = heterps.save(tmp_path / "saved", run.emb, background=True)
        run.train(range(5, 10)).comm.close()
    saving.result()
    heterps.load(tmp_path / "saved", (loaded := Run(device, rows=0)).emb)
    assert_same_bits(loaded.state(), Run(device).train(range(5)).state())


@pytest.mark.parametrize("blocks", [0, 3])
def test_a_save_writes_at_once_what_its_share_of_free_memory_cannot_hold(
    device, blocks, tmp_path, monkeypatch
):
    use_small_pieces(monkeypatch, size=3000, slots=1024, listed=1024)
    monkeypatch.setattr(staging, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(saver, "free_bytes", lambda: 2 * 4096 * blocks)
    comm, twin, written = plain_tables(device), plain_tables(device), []
    push(comm, range(5000)), push(twin, range(5000))
    with disk_held(monkeypatch, lambda: written.append(1)) as gate:
        gate.set()
        saving = heterps.save(tmp_path, comm, extra=torch.arange(9000), background=True)
        at_return = len(written)
        push(comm, range(6000))
        saving.result()
    assert len(written) > 30
    assert at_return >= len(written) - blocks - parts.IN_FLIGHT
    assert len(comm._engine.context.staging._blocks) == blocks
    assert_follows(twin, tmp_path)
    assert torch.equal(heterps.read_extra(tmp_path), torch.arange(9000))


@on_ranks(devices=["cpu"], layouts=["2x2"], **ONE_WAY)
def test_groups_that_save_at_once_share_their_machines_free_memory(job, tmp_path):
    use_small_pieces(job.patch, size=3000, slots=1024, listed=1024)
    job.patch.setattr(staging, "BLOCK_BYTES", 4096)
    job.patch.setattr(saver, "free_bytes", lambda: 2 * 4 * 3 * 4096)
    group = torch.distributed.new_subgroups(2)[0]
    comm, path = plain_tables("cpu", group=group), tmp_path / str(job.rank // 2)
    push(comm, range(job.rank, 5000))
    heterps.save(path, comm, background=True).result()
    assert len(comm._engine.context.staging._blocks) == 3
    assert_follows(comm, path, group=group)


def test_staging_memory_is_reused_and_stays_within_the_budgets(device, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(saver, "_LEAST_STAGING", 0)
    use_small_pieces(monkeypatch, size=60_000, slots=2**14, listed=2**14)
    storage = heterps.Storage(2**19, 2**18, tmp_path / "scratch")
    comm = heterps.HeterComm([heterps.TableConfig("t", 64)], device=device, storage=storage)
    for start in range(0, 6000, 500):
        push(comm, range(start, start + 500))
    kept = []
    for _ in range(2):
        heterps.save(tmp_path / "saved", comm, background=True).result()
        kept.append(list(comm._engine.context.staging._blocks))
    assert kept[0] == kept[1]
    assert len(kept[0]) == (2**19 + 2**18) // 4 // 2**16
    comm.close()
    assert not comm._engine.context.staging._blocks


@pytest.mark.parametrize("call", ["save", "load", "load elsewhere", "read_extra", "lock_folder"])
def test_a_later_call_waits_for_the_save_and_leaves_the_tables_free(call, tmp_path, monkeypatch):
    def lock():
        with heterps.lock_folder(path):
            return heterps.read_extra(path)

    comm, path = plain_tables("cpu"), tmp_path / "first"
    heterps.save(path, comm, extra="old")
    later = {
        "save": lambda: heterps.save_delta(tmp_path / "second", comm) or heterps.read_extra(path),
        "load": lambda: heterps.load(path, comm),
        "load elsewhere": lambda: heterps.load(path, plain_tables("cpu")),
        "read_extra": lambda: heterps.read_extra(path / ".." / "first"),
        "lock_folder": lock,
    }[call]
    with futures.ThreadPoolExecutor(1) as thread:
        with disk_held(monkeypatch):
            heterps.save(path, comm, extra="new", background=True)
            waiting = thread.submit(later)
            assert futures.wait([waiting], 0.2).not_done
            push(comm, range(5))
        assert waiting.result() == "new"


def test_a_save_goes_where_its_path_led_at_the_call(tmp_path, monkeypatch):
    comm = plain_tables("cpu")
    push(comm, range(5)), monkeypatch.chdir(tmp_path)
    with disk_held(monkeypatch):
        saving = heterps.save("saved", comm, background=True)
        monkeypatch.chdir("/")
    saving.result()
    assert_follows(comm, tmp_path / "saved")


@pytest.mark.parametrize("save", [heterps.save, heterps.save_delta])
@pytest.mark.parametrize("told_by", ["future", "callback", "next save"])
def test_a_failure_is_raised_once_and_the_next_delta_makes_up_for_it(
    device, save, told_by, tmp_path, monkeypatch
):
    comm, heard = plain_tables(device), []
    push(comm, range(100)), heterps.save(tmp_path / "base", comm)
    push(comm, [1, 200]), erase(comm, [2, 3])

    def meanwhile():  # The table also grows.
        push(comm, [3, 4, *range(1000, 9000)]), erase(comm, [5, 200, *range(1001, 9000)])

    saving = failed(monkeypatch, save, tmp_path / "failed", comm, meanwhile)
    assert not os.listdir(tmp_path / "failed")
    if told_by == "callback":
        saving.add_done_callback(lambda done: heard.append(done.exception()))
    else:
        with refused("No space left") as caught:
            saving.result() if told_by == "future" else heterps.save(tmp_path / "next", comm)
        heard.append(caught.value)
    assert heard[0].errno == errno.ENOSPC
    assert (str(tmp_path / "failed") in str(heard[0])) == (told_by == "next save")
    heterps.save_delta(tmp_path / "next", comm, background=True).result()
    assert stored_keys(tmp_path / "next") == [1, 3, 4, 1000]
    assert_follows(comm, tmp_path / "base", tmp_path / "next")


def test_a_first_save_that_fails_is_no_parent_and_a_load_is_not_undone(tmp_path, monkeypatch):
    comm = plain_tables("cpu")
    push(comm, range(9))
    assert failed(monkeypatch, heterps.save, tmp_path / "failed", comm).exception()
    with refused("a delta needs a parent", heterps.StateError):
        heterps.save_delta(tmp_path / "delta", comm)
    heterps.save(tmp_path / "base", comm), push(comm, [1]), erase(comm, [2])
    assert failed(monkeypatch, heterps.save_delta, tmp_path / "failed", comm).exception()
    heterps.load(tmp_path / "base", comm), push(comm, [3])
    heterps.save_delta(tmp_path / "delta", comm)
    assert (stored_keys(tmp_path / "delta"), comm.size("t")) == ([3], 9)
    assert_follows(comm, tmp_path / "base", tmp_path / "delta")


def test_a_load_does_not_replace_what_a_save_has_failed_to_keep_unnoticed(tmp_path, monkeypatch):
    comm = plain_tables("cpu")
    push(comm, range(5)), heterps.save(tmp_path, comm, extra="old"), push(comm, range(9))
    failed(monkeypatch, heterps.save, tmp_path, comm)
    with refused(r"load\(\) has not begun.*No space left"):
        heterps.load(tmp_path, comm)
    assert comm.size("t") == 9
    assert (heterps.load(tmp_path, comm), comm.size("t")) == ("old", 5)


def test_a_failed_delta_is_made_up_for_after_a_move_from_cuda(gpu, tmp_path, monkeypatch):
    model = heterps.Embedding(2, name="t", device=gpu)
    push(model.comm, range(99)), heterps.save(tmp_path / "base", model), push(model.comm, [70])
    saving = failed(monkeypatch, heterps.save_delta, tmp_path / "failed", model, model.cpu)
    assert saving.exception()
    heterps.save_delta(tmp_path / "delta", model)
    assert_follows(model.comm, tmp_path / "base", tmp_path / "delta")


@pytest.mark.parametrize("background", [False, True])
def test_a_delta_that_failed_after_its_commit_does_not_strand_its_followers(
    background, tmp_path, monkeypatch
):
    def fail_after_the_rename(name, _):
        calls.append(name)
        if "replace" in calls[:-1]:
            fill_disk()

    comm, calls = plain_tables("cpu"), []
    push(comm, range(9)), heterps.save(tmp_path / "base", comm), push(comm, [1, 20])
    with monkeypatch.context() as patch:
        watch_disk(patch, tmp_path, fail_after_the_rename)
        with refused("No space left"):
            heterps.save_delta(tmp_path / "landed", comm, background=background).result()
    push(comm, [2]), erase(comm, [20]), heterps.save_delta(tmp_path / "next", comm)
    assert_follows(comm, tmp_path / "base", tmp_path / "next")
    assert_follows(comm, tmp_path / "base", tmp_path / "landed", tmp_path / "next")


@on_ranks(devices=["cpu"], layouts=["2x2"], **ONE_WAY)
def test_one_ranks_failure_reaches_all_futures_or_else_all_next_saves(job, tmp_path):
    comm = plain_tables("cpu")
    push(comm, range(50)), heterps.save(tmp_path / "base", comm)
    for asking in ([], [2], range(4)):
        push(comm, range(len(asking), 60, 7)), erase(comm, [len(asking)])
        saving = failed(job.patch, heterps.save_delta, tmp_path / "d", comm, here=job.rank == 3)
        assert not os.listdir(tmp_path / "d")
        job.communicator.barrier()
        if job.rank in asking or not asking:
            with refused("No space left" if job.rank == 3 else "on rank 3, .*No space") as caught:
                saving.result() if asking else heterps.save(tmp_path / "d", comm)
            assert caught.value.errno == errno.ENOSPC
    heterps.save_delta(tmp_path / "d", comm)
    assert_follows(comm, tmp_path / "base", tmp_path / "d")


@on_two_cpu_ranks
def test_ranks_that_differ_in_background_are_told(job, tmp_path):
    with refused("out of step", heterps.PeerError):
        heterps.save(tmp_path, plain_tables("cpu"), background=job.rank == 1)


def outlive_a_writer(job, folder, fate):
    use_small_pieces(job.patch, size=40)
    job.patch.setattr(parts, "IN_FLIGHT", 1)
    comm = plain_tables("cpu", group=(group := job.new_communicator(TIMEOUTS["cpu"])))
    push(comm, range(40)), heterps.save(folder, comm, extra="old")
    suffer = {
        "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "stuck": lambda: time.sleep(PATIENCE),
        "slow": lambda: time.sleep(TIMEOUTS["cpu"] / 8),
    }[fate]
    with disk_held(job.patch, suffer if job.rank == 3 else tuple):
        saving = heterps.save(folder, comm, extra="new", background=True)
        group.barrier()
    started = time.monotonic()
    return repr(saving.exception()), time.monotonic() - started


@pytest.mark.parametrize(
    "fate", ["killed", *(pytest.param(f, marks=pytest.mark.slow) for f in ("stuck", "slow"))]
)
def test_a_rank_that_is_lost_in_the_background_is_named_and_a_slow_one_awaited(fate, tmp_path):
    with Job(Shape("cpu", "forked", "1x4")) as job:
        job.start(outlive_a_writer, folder=tmp_path, fate=fate)
        outcomes = job.results(range(3))
        job.kill()
    assert heterps.read_extra(tmp_path) == ("new" if fate == "slow" else "old")
    for error, seconds in outcomes:
        if fate == "slow":
            assert (error, seconds > TIMEOUTS["cpu"]) == ("None", True)
        else:
            assert error.startswith("PeerError('rank 3 ")
            assert seconds < TIMEOUTS["cpu"] + SLACK


EXITING = """
import atexit, signal, sys, threading, torch, heterps
from heterps.checkpoint import parts

def late(*arguments, write=parts.write_file, **options):
    while not threading._SHUTTING_DOWN:
        threading.Event().wait(0.01)
    if how == "interrupted":
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait()
    if how == "fails":
        raise OSError(28, "No space left on device")
    return write(*arguments, **options)

parts.write_file, (folder, how) = late, sys.argv[1:]
communicator = heterps.init(device="cpu")
comm = heterps.HeterComm([heterps.TableConfig("t", 2)], device="cpu")
comm.pull_sparse("t", torch.arange(50))
if how == "at exit":
    atexit.register(heterps.save, folder, comm, background=True)
else:
    heterps.save(folder, comm, background=True)
    comm.close(), communicator.close()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
if how == "raises":
    raise KeyError("the program's own")
"""


@pytest.mark.parametrize(("ranks", "how"), [(2, "ends"), (1, "raises"), (1, "at exit")])
def test_exit_waits_for_a_save(ranks, how, tmp_path):
    done = launch("forked", ranks, "-c", EXITING, tmp_path, how)
    assert done.returncode == (how == "raises"), done.stderr
    assert stored_keys(tmp_path) == list(range(50))


@pytest.mark.slow
def test_a_failure_that_nobody_has_seen_fails_the_program(tmp_path):
    done = subprocess.run([*python_command(EXITING), tmp_path, "fails"], capture_output=True)
    assert (done.returncode, os.listdir(tmp_path)) == (1, [])
    assert re.search(f"background save to {tmp_path} has failed: .*No space", done.stderr.decode())


@pytest.mark.slow
def test_a_save_that_ctrl_c_cuts_short_at_exit_fails_the_program(tmp_path):
    command = [*python_command(EXITING), tmp_path, "interrupted"]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert f"background save to {tmp_path} was cut short" in done.stderr.decode()


FORKING = """
import multiprocessing, sys, threading, torch, heterps
from heterps.checkpoint import parts

def held(*arguments, write=parts.write_file, **options):
    if threading.current_thread().name.startswith("heterps") and "held" in str(arguments[0]):
        if multiprocessing.parent_process():
            raise OSError(28, "No space left on device")
        gate.wait()
    return write(*arguments, **options)

def fail(asks):
    saving = heterps.save(f"held {asks}", comm, background=True)
    asks and saving.exception()

torch.set_num_threads(1)
parts.write_file, gate = held, threading.Event()
comm = heterps.HeterComm([heterps.TableConfig("t", 2)], device="cpu")
saving = heterps.save("held", comm, extra="parent", background=True)
for work, *arguments in [(heterps.save, "own", comm), (fail, True), (fail, False)]:
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start(), child.join(), print(child.exitcode, flush=True)
gate.set(), print(heterps.read_extra("held"))
"""


@pytest.mark.slow
def test_a_forked_process_answers_for_its_own_saves_and_not_for_its_parents(tmp_path):
    done = subprocess.run(python_command(FORKING), cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["0", "0", "1", "parent"]), done.stderr
    assert re.findall("held (\\w+) has failed", done.stderr) == ["False"]


LIMITED = """
import resource
from heterps.backend.host import can_map
from heterps.table import staging

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 3 * 2**30, resource.RLIM_INFINITY))
memory = staging.Staging()
memory.begin(2**32, 2**32, None)
print(memory.take(9) is not None, can_map(2**31 - 2**27))
memory.rest()
print(can_map(3 * 2**30 - 2**27))
"""


@pytest.mark.slow
def test_staging_leaves_the_tables_room_to_grow_under_a_limit_on_addresses():
    done = subprocess.run(python_command(LIMITED), capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 3, done.stderr
