import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import jobs
import pytest
from helpers import python_command
from train_runs import (
    OPTIONS,
    SETTINGS,
    assert_same_run,
    before_step,
    progress_in,
    report,
    run,
    signal_in_step,
    wait_for_saves,
)

import heterps
from heterps_trainers import loop
from heterps_trainers import run as runs
from heterps_trainers.config import Request, TrainConfig
from heterps_trainers.feeding.dataset import Inputs
from heterps_trainers.lockstep import InputError
from heterps_trainers.signal_handler import SignalHandler, StoppedError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ENDLESS = ["--epochs=100000", "--patience=100000"]
SCORES = ("valid_auc", "valid_logloss", "test_auc", "test_logloss")

on_three_ranks = jobs.with_jobs(layouts=["1x3"], routes=["direct"], launchers=["torchrun"])


@pytest.fixture
def out(tmp_path: Path) -> Path:
    return tmp_path / "out"


@pytest.fixture
def hangup_handler() -> Iterator[None]:
    """The tests may run under nohup. Without a handler, a missed SIGHUP would end them all."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


@contextlib.contextmanager
def started(command: list, log: Path, out: Path, *options: str) -> Iterator[subprocess.Popen]:
    """`heterps train` in processes of its own, which would never end by themselves."""
    arguments = ["train", log, *OPTIONS, *ENDLESS, *options, "--device=cpu", "--out", out]
    with jobs.piped([*command, *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            jobs.kill_tree(process)


def read_until(process: subprocess.Popen, text: str) -> None:
    said = ""
    while text not in said:
        line = process.stderr.readline()
        assert line, said
        said += line


def finish(log: Path, out: Path) -> tuple[dict, dict]:
    """The reports of an endless run that is resumed for two more epochs, and of an unbroken one."""
    limits = ["--epochs", len(progress_in(out).epochs) + 2, "--patience", 100000]
    arguments = [log, "--test", log, *OPTIONS, *limits, "--resume"]
    return report(*arguments, "--out", out), report(*arguments, "--out", out.with_name("whole"))


@pytest.mark.usefixtures("hangup_handler")
@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_saves_after_its_step(
    log: Path, out: Path, monkeypatch, device: str, number: signal.Signals
) -> None:
    arguments = [log, "--test", log, *OPTIONS, "--device", device]
    expected = report(*arguments, "--out", out.with_name("whole"))
    handlers = list(map(signal.getsignal, SIGNALS))
    signal_in_step(monkeypatch, 7, number)
    result = run(*arguments, "--out", out, status=128 + number)
    assert not result.stdout
    assert result.stderr.splitlines()[-1] == (
        f"heterps: stopped by {number.name}. The run is saved in {out}, at step 7 (in epoch 2). "
        "To go on, run the same command with --resume."
    )
    assert list(map(signal.getsignal, SIGNALS)) == handlers
    assert report(*arguments, "--out", out, "--resume") == expected
    assert_same_run(out, out.with_name("whole"))


@pytest.mark.usefixtures("hangup_handler")
def test_an_ignored_sighup_stays_ignored(log: Path, monkeypatch) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_in_step(monkeypatch, 2, signal.SIGHUP)
    assert report(log, *OPTIONS, "--epochs", 1)["epochs"] == 1


def test_a_run_saves_when_its_terminal_hangs_up(log: Path, out: Path) -> None:
    """It hangs up in step 3, and the signal comes in step 7, as when a shell passes it on late."""
    code = """
import os, signal, heterps.cli
from heterps_trainers.learner import Learner
signal.signal(signal.SIGHUP, signal.SIG_DFL)
def step(learner, batch, step=Learner.step):
    if learner.progress.steps == 2:
        os.close(int(os.environ["TERMINAL"]))
    if learner.progress.steps == 6:
        signal.raise_signal(signal.SIGHUP)
    step(learner, batch)
Learner.step = step
heterps.cli.main()
"""
    terminal, device = pty.openpty()
    process = subprocess.Popen(
        [*python_command(code), "train", log, *OPTIONS, *ENDLESS, "--device=cpu", "--out", out],
        env=os.environ | {"TERMINAL": str(terminal), "TERM": "xterm", "PYTHONUNBUFFERED": ""},
        stdout=device,
        stderr=device,
        pass_fds=[terminal],
    )
    os.close(terminal)
    os.close(device)
    assert process.wait() == 128 + signal.SIGHUP
    assert progress_in(out).steps == 7


def test_without_out_a_signal_only_stops(log: Path, monkeypatch) -> None:
    signal_in_step(monkeypatch, 2, signal.SIGTERM)
    assert "Nothing is saved without --out" in run(log, status=143).stderr


@pytest.mark.parametrize(("module", "epochs"), [(loop, 0), (runs, 2)], ids=["valid", "test"])
def test_a_signal_does_not_wait_for_the_scores(
    log: Path, out: Path, monkeypatch, module, epochs: int
) -> None:
    arguments = [log, "--test", log, *OPTIONS, "--epochs", 2]
    expected, evaluate = report(*arguments, "--out", out.with_name("whole")), loop.evaluate

    def signalled(*positional, **named):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail(f"it went on to {evaluate(*positional, **named)}")

    with monkeypatch.context() as patch:
        patch.setattr(module, "evaluate", signalled)
        run(*arguments, "--out", out, status=143)
    assert (len(progress_in(out).epochs), progress_in(out).steps) == (epochs, 5 * max(epochs, 1))
    assert report(*arguments, "--out", out, "--resume") == expected
    assert_same_run(out, out.with_name("whole"))


@pytest.mark.parametrize("options", [["--save-every", 2], ["--epochs", 1]])
def test_signals_let_a_save_end_and_cost_no_other(
    log: Path, out: Path, monkeypatch, options: list
) -> None:
    saves, save = [], heterps.save

    def signalled(*positional, **named):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.25)  # Longer than a second Ctrl-C would need.
        signal.raise_signal(signal.SIGTERM)
        saves.append(save(*positional, **named))
        return saves[-1]

    monkeypatch.setattr(heterps, "save", signalled)
    assert "The run is saved" in run(log, *options, "--out", out, status=143).stderr
    assert len(saves) == 1


def test_a_signal_ends_the_wait_for_a_silent_pipe(out: Path, tmp_path: Path) -> None:
    os.mkfifo(pipe := tmp_path / "pipe")
    stopped = threading.Event()

    def write_nothing() -> None:
        with pipe.open("w"):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            stopped.wait()

    threading.Thread(target=write_nothing, daemon=True).start()
    result = run(pipe, "--out", out, status=143)
    stopped.set()
    assert f"There was nothing new to save in {out}" in result.stderr


def test_a_killed_process_is_resumed_to_the_bit(log: Path, out: Path, threads) -> None:
    # torch's dense layers round by the number of threads, so this process takes the other's.
    threads(int(jobs.ENVIRONMENT["OMP_NUM_THREADS"]))
    with started([sys.executable, "-m", "heterps"], log, out, "--save-every=1") as process:
        read_until(process, "epoch 3:")
        while not any(out.glob("latest/parts-*")):
            time.sleep(0.001)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    found, expected = finish(log, out)
    assert found == expected
    assert_same_run(out, out.with_name("whole"))


def test_a_second_ctrl_c_leaves_at_once(log: Path, out: Path) -> None:
    slow_disk = """
import time, heterps, heterps.cli
def save_once(*positional, save=heterps.save, **named):
    heterps.save = lambda *_, **__: (print("stuck", file=sys.stderr), time.sleep(10**4))
    return save(*positional, **named)
heterps.save = save_once
heterps.cli.main()
"""
    with started(python_command(slow_disk), log, out) as process:
        read_until(process, "stuck")
        process.send_signal(signal.SIGINT)
        read_until(process, "Ctrl-C again leaves at once")
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert process.stderr.read().splitlines() == [
            "heterps: stopped by a second Ctrl-C. Earlier saves are intact."
        ]
    assert progress_in(out).steps == 5


def test_torchrun_passes_sigterm_on_and_one_rank_resumes(log: Path, out: Path) -> None:
    with started([*jobs.launch_command("torchrun", 2), "-m", "heterps"], log, out) as launcher:
        read_until(launcher, "epoch 1:")
        launcher.terminate()
        said = launcher.stderr.read()
    assert said.count("heterps: ") == 1
    assert f"stopped by SIGTERM. The run is saved in {out}, at {progress_in(out)}." in said
    assert "[rank" not in said  # It starts each line of a rank's traceback.
    assert_close(*finish(log, out))


def assert_close(found: dict, expected: dict) -> None:
    assert [found[name] for name in SCORES] == pytest.approx(
        [expected[name] for name in SCORES], abs=1e-3
    )
    apart = dict.fromkeys((*SCORES, "ranks", "device"))
    assert found | apart == expected | apart


def train_on_ranks(job, log: Path, out: Path, signal_in=None, test=None, **settings):
    """Returns the report, or the signal that stopped the run. Only the last rank gets that."""
    if signal_in and job.rank == job.size - 1:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
        signal_in_step(job.patch, *signal_in)
    request = Request(TrainConfig(**SETTINGS, **settings), out=out, save_every=4, resume=True)
    try:
        found = runs.run_files(
            Inputs([log], test=[log] if test is None else test), request, job.communicator
        )
    except StoppedError as stop:
        return stop.signal
    return json.loads(found.to_json()) | {"samples_per_s": None}


@on_three_ranks
def test_one_ranks_signal_stops_all_and_they_resume_to_the_bit(job, log: Path, out: Path) -> None:
    expected = job.run(train_on_ranks, log=log, out=out.with_name("whole"))
    for step, number in zip((2, 6, 11), SIGNALS, strict=True):
        assert job.run(train_on_ranks, log=log, out=out, signal_in=(step, number)) == [number] * 3
        assert progress_in(out).steps >= step
    assert job.run(train_on_ranks, log=log, out=out) == expected
    assert_same_run(out, out.with_name("whole"))


def train_past_the_prescan(job, log: Path, out: Path):
    job.patch.setattr("heterps_trainers.feeding.dataset.CHECKED_ROWS", 1)
    job.patch.setattr("heterps_trainers.reading.text.BLOCK_BYTES", 500)
    try:
        return train_on_ranks(job, log, out, shuffle_rows=250, epochs=2, test=[])
    except InputError as error:
        return str(error)


@on_three_ranks
def test_a_bad_row_within_an_epoch_stops_all_and_can_be_mended(job, log: Path, out: Path) -> None:
    expected = job.run(train_past_the_prescan, log=log, out=out.with_name("whole"))
    lines = (good := log.read_text()).splitlines()
    lines[1000] = lines[1000][:2] + "1.23E+18,5,a"
    log.write_text("\n".join(lines))
    (said,) = set(job.run(train_past_the_prescan, log=log, out=out))
    assert f"{log}, line 1001: column 'user' holds '1.23E+18'" in said
    assert f"The run is saved in {out}, at step 3" in said
    log.write_text(good)
    assert job.run(train_past_the_prescan, log=log, out=out) == expected
    assert_same_run(out, out.with_name("whole"))


@on_three_ranks
def test_three_ranks_go_on_where_one_stopped(job, log: Path, out: Path, monkeypatch) -> None:
    expected = report(log, "--test", log, *OPTIONS, "--out", out.with_name("whole"))
    signal_in_step(monkeypatch, 7, signal.SIGTERM)
    run(log, *OPTIONS, "--out", out, status=143)
    assert_close(job.run(train_on_ranks, log=log, out=out)[0], expected)
    found, whole = (progress_in(path).epochs[1] for path in (out, out.with_name("whole")))
    assert found.train_logloss == pytest.approx(whole.train_logloss, abs=1e-5)


@jobs.on_ranks(devices=["cpu"], layouts=["1x3"], routes=["direct"], launchers=["torchrun"])
def test_ranks_poll_for_signals_by_the_clock_and_not_in_every_step(job) -> None:
    now, syncs, all_reduce = [0.0], [], job.communicator.all_reduce

    def counted(*arguments):
        syncs.append(now[0])
        return all_reduce(*arguments)

    job.patch.setattr(
        "heterps_trainers.signal_handler.time", SimpleNamespace(monotonic=lambda: now[0])
    )
    job.patch.setattr(job.communicator, "all_reduce", counted)
    for step_seconds, expected in ((1.0, range(500, 501)), (0.001, range(5, 20))):
        signals = SignalHandler(job.communicator)
        syncs.clear()
        for _ in range(500):
            now[0] += step_seconds * (1 + job.rank / 10)
            signals.poll()
        assert len(syncs) in expected


def test_a_rank_is_killed_and_the_other_does_not_spoil_the_saves(log: Path, out: Path) -> None:
    with jobs.Job(jobs.Shape("cpu", "forked", "1x2")) as job:
        job.start(lose_the_last_rank, log=log, out=out)
        assert job.results([0]) == ["lost"]
    assert progress_in(out).steps == 8
    assert_close(*finish(log, out))


def lose_the_last_rank(job, log: Path, out: Path):
    before_step(job.patch, 9, wait_for_saves)
    try:
        return train_on_ranks(job, log, out, signal_in=(10, signal.SIGKILL))
    except heterps.PeerError:
        return "lost"
