"""`heterps train` goes on while a save is written, and acts on that save only once it has ended."""

import errno
import signal
import threading
from pathlib import Path

import jobs
import pytest
from train_runs import (
    OPTIONS,
    SETTINGS,
    assert_same_run,
    before_step,
    progress_in,
    refusal,
    report,
    run,
    signal_in_step,
    wait_for_saves,
)

import heterps
from heterps.checkpoint.commit import Commit
from heterps_trainers.config import Request, TrainConfig
from heterps_trainers.feeding.dataset import Inputs
from heterps_trainers.learner import Learner
from heterps_trainers.pending_save import PendingSave
from heterps_trainers.record import read_record
from heterps_trainers.run import run_files


@pytest.fixture
def out(tmp_path: Path) -> Path:
    return tmp_path / "out"


@pytest.fixture
def late_commits(monkeypatch) -> None:
    """No save in the background commits until the run waits for it."""
    is_waiting = threading.Event()

    def conclude(*call, conclude=Commit.conclude):
        assert threading.current_thread() is threading.main_thread() or is_waiting.wait(120)
        return conclude(*call)

    def wait(pending, wait=PendingSave.wait):
        is_waiting.set()
        try:
            wait(pending)
        finally:
            is_waiting.clear()

    monkeypatch.setattr(Commit, "conclude", conclude)
    monkeypatch.setattr(PendingSave, "wait", wait)


def fill_the_disk(patch) -> None:
    def conclude(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(Commit, "conclude", conclude)


def test_steps_go_on_beside_a_save_and_the_folder_changes_only_after_its_commit(
    log: Path, out: Path, monkeypatch, request
) -> None:
    arguments = [log, *OPTIONS, "--lr=0.003", "--epochs=2", "--save-every=4", "--out"]
    expected, seen = report(*arguments, out.with_name("whole")), []

    def look() -> None:
        lines = (out / "metrics.jsonl").read_text().splitlines()
        latest = read_record(out / "latest").progress.steps
        seen.append((len(lines), latest, (out / "manifest.json").exists()))

    request.getfixturevalue("late_commits")
    before_step(monkeypatch, 8, look)  # The first epoch has ended at step 5, and is the best.
    assert report(*arguments, out) == expected
    assert seen == [(0, 4, False)]
    assert_same_run(out, out.with_name("whole"))


@pytest.mark.usefixtures("late_commits")
def test_a_best_epoch_is_published_after_its_commit_and_beside_the_next_steps(
    log: Path, out: Path, monkeypatch
) -> None:
    published, seen = out.with_name("published"), []

    def look() -> None:
        versions = [path.parent.name for path in published.glob("*/manifest.json")]
        seen.append((read_record(out).progress.steps, versions))

    before_step(monkeypatch, 7, look)
    run(log, *OPTIONS, "--lr=0.003", "--epochs=2", "--out", out, "--publish", published)
    assert seen == [(5, ["000001-full"])]
    assert read_record(published / "000003-delta") == read_record(out)


@pytest.mark.usefixtures("late_commits")
def test_a_run_that_fails_waits_for_its_save(log: Path, out: Path, monkeypatch) -> None:
    before_step(monkeypatch, 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(log, *OPTIONS, "--save-every=2", "--out", out)
    assert progress_in(out).steps == 2


@pytest.mark.parametrize("stop", [0, 2], ids=["at the end", "after a signal"])
def test_a_run_whose_last_save_fails_does_not_say_that_it_is_saved(
    log: Path, out: Path, monkeypatch, stop: int
) -> None:
    fill_the_disk(monkeypatch)
    signal_in_step(monkeypatch, stop, signal.SIGTERM)
    with pytest.raises(heterps.CheckpointError, match="No space left"):
        run(log, *OPTIONS, "--epochs=1", "--out", out)
    assert not [*out.iterdir()]


def test_a_best_epoch_that_cannot_be_kept_is_explained(log: Path, monkeypatch) -> None:
    fill_the_disk(monkeypatch)
    assert "cannot keep the best epoch in" in refusal(log, *OPTIONS, "--host-memory=1MB")


def _steps_until_a_failure(job, log: Path, out: Path) -> int:
    steps = []

    def step(learner, batch, step=Learner.step):
        if job.rank == len(steps) - 3:  # Each rank's save may end at another step.
            wait_for_saves()
        steps.append(step(learner, batch))

    fill_the_disk(job.patch)
    job.patch.setattr(Learner, "step", step)
    job.patch.setattr("heterps_trainers.signal_handler._SYNC_SECONDS", 0)
    config = TrainConfig(**SETTINGS | {"batch_size": 100})
    with pytest.raises(heterps.CheckpointError, match="No space left"):
        run_files(Inputs([log]), Request(config, out=out, save_every=3), job.communicator)
    return len(steps)


@jobs.with_jobs(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_failed_save_stops_all_ranks_at_one_step_and_before_the_next_save(job, log, out) -> None:
    (steps,) = set(job.run(_steps_until_a_failure, log=log, out=out))
    assert steps < 6
