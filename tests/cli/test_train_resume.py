import gzip
import os
import shutil
import signal
from pathlib import Path

import pytest
from click_logs import prescan
from train_runs import (
    OPTIONS,
    assert_same_run,
    copies_after_each_save,
    files_in,
    load,
    progress_in,
    refusal,
    report,
    run,
    signal_in_step,
)

import heterps
from heterps_trainers import checkpoint_manager
from heterps_trainers.folder import Folder, claim
from heterps_trainers.learner import Learner
from heterps_trainers.loop import evaluate
from heterps_trainers.record import read_record


@pytest.fixture
def out(tmp_path: Path) -> Path:
    return tmp_path / "runs" / "out"


@pytest.fixture
def saved_steps(monkeypatch) -> list[int]:
    steps, save = [], heterps.save

    def counted(*arguments, extra, **named):
        steps.append(extra["progress"]["steps"])
        return save(*arguments, extra=extra, **named)

    monkeypatch.setattr(heterps, "save", counted)
    return steps


def test_the_folder_is_a_checkpoint_of_the_reported_model(log: Path, out: Path) -> None:
    arguments = [log, "--test", log, *OPTIONS, "--lr=0.003"]
    found = report(*arguments, "--out", out)
    assert found == report(*arguments)
    assert 1 < found["best_epoch"] < found["epochs"]
    model, _ = load(out)
    scores = evaluate(model, prescan(log).train)
    assert (scores.auc, scores.logloss) == (found["test_auc"], found["test_logloss"])
    assert model.count_keys() == found["keys"]


def test_no_second_copy_is_left_if_the_last_epoch_is_the_best(log: Path, out: Path) -> None:
    run(log, "--epochs", 1, "--save-every", 2, "--out", out)
    assert not (out / "latest").exists()
    assert read_record(out).progress.steps == 3


@pytest.mark.parametrize(
    "bounds",
    [
        [],
        ["--admit-after=2", "--ttl-steps=3", "--max-rows=200", "--eviction=lfu", "--epochs=3"],
        ["--shuffle-rows=500", "--model=slot-dnn", "--epochs=3"],
        ["--shuffle-rows=1", "--model=dlrm", "--precision=bf16", "--epochs=3"],
    ],
    ids=["unbounded", "bounded", "streamed", "mixed precision"],
)
def test_a_run_goes_on_to_the_bit_from_any_save(
    log: Path, out: Path, device: str, bounds: list[str]
) -> None:
    arguments = [log, "--test", log, *OPTIONS, *bounds, "--patience", 1, "--device", device]
    expected, copies = copies_after_each_save(out, *arguments, "--save-every", 4)
    assert {progress_in(copy).is_at_best for copy in copies} == {False, True}
    for copy in copies:
        assert report(*arguments, "--out", copy, "--resume") == expected
        assert_same_run(copy, out)


def test_saves_follow_each_epoch_and_the_count_of_steps(
    log: Path, out: Path, saved_steps: list[int]
) -> None:
    run(log, *OPTIONS, "--epochs", 2, "--save-every", 4, "--out", out)
    assert saved_steps == [4, 5, 8, 10]


@pytest.mark.parametrize(("seconds", "expected"), [(1e6, [5]), (0, [1, 2, 3, 4, 5, 5])])
def test_without_save_every_the_clock_decides_when_to_save(
    log: Path, out: Path, saved_steps: list[int], monkeypatch, seconds: float, expected: list[int]
) -> None:
    monkeypatch.setattr(checkpoint_manager, "SAVE_SECONDS", seconds)
    run(log, *OPTIONS, "--epochs", 1, "--out", out)
    assert saved_steps == expected


def test_resuming_a_finished_run_only_reports(log: Path, out: Path) -> None:
    first = run(log, *OPTIONS, "--out", out, "--resume")
    assert f"Nothing is saved in {out} yet" in first.stderr
    before = files_in(out)
    again = run(log, "--out", out, "--resume", "--epochs", 50)
    assert again.stdout == first.stdout
    assert "is finished; a higher --patience" in again.stderr
    assert report(log, "--out", out, "--resume", "--test", log)["test_auc"] > 0.7
    assert files_in(out) == before


def test_higher_limits_go_on_as_if_they_had_been_given_at_first(log: Path, out: Path) -> None:
    expected = report(log, *OPTIONS, "--patience", 3, "--out", out.with_name("whole"))
    assert report(log, *OPTIONS, "--patience", 1, "--epochs", 1, "--out", out)["epochs"] == 1
    stopped_early = report(log, "--epochs", 20, "--out", out, "--resume")
    assert stopped_early["best_epoch"] < stopped_early["epochs"] < expected["epochs"]
    assert report(log, "--patience", 3, "--out", out, "--resume") == expected
    assert_same_run(out, out.with_name("whole"))


def test_a_lower_limit_ends_a_run_at_its_best_epoch(log: Path, out: Path, monkeypatch) -> None:
    expected = report(log, "--test", log, *OPTIONS, "--epochs", 1)
    signal_in_step(monkeypatch, 7, signal.SIGTERM)
    run(log, *OPTIONS, "--out", out, status=143)
    assert report(log, "--test", log, "--out", out, "--resume", "--epochs", 1) == expected
    assert Folder(out).newest.is_finished


def test_the_demo_resumes_with_its_own_seed(out: Path, log: Path) -> None:
    arguments = ["--demo", "--batch-size", 2**15, "--out", out]
    first = report(*arguments, "--seed", 3, "--epochs", 1)
    assert report(*arguments, "--resume") == first
    run(log, "--epochs", 1, "--out", out.with_name("files"))
    assert "reads other columns" in refusal("--demo", "--init", out.with_name("files"))


def test_the_same_rows_may_come_in_other_files(log: Path, out: Path, tmp_path: Path) -> None:
    expected = report(log, *OPTIONS, "--epochs", 2)
    run(log, *OPTIONS, "--epochs", 1, "--out", out)
    header, *rows = (";".join(line.split(",")[::-1]) for line in log.read_text().splitlines())
    (first := tmp_path / "a.csv").write_text("\n".join([header, *rows[:7]]))
    (second := tmp_path / "b.gz").write_bytes(
        gzip.compress("\n".join([header, *rows[7:]]).encode())
    )
    assert report(first, second, "--epochs", 2, "--out", out, "--resume") == expected


@pytest.mark.parametrize(
    "text",
    [
        "label,a,b\n1,1,2\n1,3,\n",
        "label,a,b\n1,1,2\n0,4,\n",
        "label,a,b\n1,1,2\n0,,3\n",
        "label,b,a\n1,1,2\n0,3,\n",
        "label,a,b\n0,3,\n1,1,2\n",
        "label,a,b\n1,1,2\n0,3,\n0,,\n",
    ],
)
def test_a_resume_on_other_rows_is_refused(out: Path, tmp_path: Path, text: str) -> None:
    (log := tmp_path / "log.csv").write_text("label,a,b\n1,1,2\n0,3,\n")
    (other := tmp_path / "other.csv").write_text(text)
    run(log, "--valid", log, "--epochs", 1, "--out", out)
    said = refusal(other, "--valid", log, "--out", out, "--resume")
    assert "had other training rows" in said
    assert f"--init {out}" in said
    for valid in (["--valid", other], []):
        assert "had other validation rows" in refusal(log, *valid, "--out", out, "--resume")


def test_a_validation_file_that_changes_costs_no_step(log: Path, out: Path, monkeypatch) -> None:
    valid, step = shutil.copy(log, log.with_name("valid")), Learner.step
    monkeypatch.setattr(Learner, "step", lambda *call: (os.utime(valid, (1, 1)), step(*call)))
    said = refusal(log, "--valid", valid, *OPTIONS, "--shuffle-rows=500", "--out", out)
    assert "changed while it was in use" in said
    assert progress_in(out).samples == 1200


def test_a_resume_with_other_settings_is_refused(log: Path, out: Path) -> None:
    run(log, "--epochs", 1, "--out", out)
    before = files_in(out)
    for option, saved, given in [
        ("--dim", "--dim 16", 8),
        ("--batch-size", "--batch-size 512", 8),
        ("--shuffle-rows", "--shuffle-rows 262144", 8),
        ("--hidden", "no --hidden", 8),
        ("--lr", "--lr 0.025", 0.5),
        ("--dense-lr", "--dense-lr 0.001", 0.5),
        ("--seed", "--seed 0", 1),
        ("--max-rows", "no --max-rows", 100),
    ]:
        said = refusal(log, option, given, "--out", out, "--resume")
        assert f"trained with {saved}, and cannot go on with {option} {given}; leave" in said
    assert files_in(out) == before


def test_an_earlier_run_is_not_overwritten(log: Path, out: Path) -> None:
    run(log, "--epochs", 1, "--out", out)
    before = files_in(out)
    assert f"{out} holds a finished run; pass --resume" in refusal(log, "--out", out)
    assert files_in(out) == before


def test_other_files_in_the_folder_are_left_alone(log: Path, out: Path) -> None:
    (out / "latest").mkdir(parents=True)
    (out / "latest" / "notes").write_text("mine")
    run(log, "--epochs", 1, "--save-every", 1, "--out", out)
    assert os.listdir(out / "latest") == ["notes"]


def test_a_checkpoint_of_another_program_is_left_alone(log: Path, out: Path) -> None:
    heterps.save(out, heterps.Embedding(4, name="a", device="cpu"))
    for option in (["--out", out], ["--out", out, "--resume"], ["--init", out]):
        assert "that `heterps train` did not write" in refusal(log, *option)


def test_a_missing_best_epoch_is_noticed_before_training(log: Path, out: Path) -> None:
    run(log, *OPTIONS, "--out", out)
    (out / "manifest.json").unlink()
    assert f"--init {out / 'latest'}" in refusal(log, "--out", out, "--resume")


def test_a_folder_that_cannot_be_written_fails_before_the_reading(log: Path, out: Path) -> None:
    out.mkdir(parents=True)
    (out / "latest").touch()
    for folder in (log, log / "below", out):
        assert f"cannot save to {folder}" in refusal("absent.csv", "--out", folder)


def test_two_runs_cannot_share_a_folder(log: Path, out: Path) -> None:
    with claim(out):
        assert f"another run is saving to {out}" in refusal(log, "--out", out, "--resume")


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_a_ruined_model_is_not_saved(log: Path, out: Path) -> None:
    said = refusal(log, *OPTIONS, "--lr", 1e30, "--save-every", 1, "--out", out)
    assert "no longer finite" in said
    assert progress_in(out).steps == 1
    assert all(weights.isfinite().all() for weights in load(out / "latest")[0].parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--resume"], "--resume needs the run's folder; give --out"),
        (["--save-every", 5], "--save-every needs the run's folder"),
        (["--save-every", 0], "save_every is 0"),
        (["--admit-after", 0], "admit_after=0"),
        (["--ttl-steps", 0], "ttl_steps=0"),
        (["--max-rows", -1], "max_rows=-1"),
        (["--eviction", "random"], "eviction='random'"),
    ],
)
def test_bad_options_are_explained_before_the_reading(options: list, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        run("absent.csv", *options)
