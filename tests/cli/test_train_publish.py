"""`heterps train --publish`, and `heterps erase`."""

import json
import shutil
import signal
from pathlib import Path

import jobs
import pytest
import torch
from helpers import assert_same_bits
from train_runs import (
    OPTIONS,
    assert_same_run,
    load,
    refusal,
    run,
    signal_in_step,
    write_log,
)
from typer.testing import CliRunner

import heterps
from heterps.checkpoint.reader import open_checkpoint
from heterps.cli import app
from heterps_trainers import key_of
from heterps_trainers.config import Request
from heterps_trainers.feeding.dataset import Inputs
from heterps_trainers.folder import claim
from heterps_trainers.learner import Learner
from heterps_trainers.run import run_files


@pytest.fixture(autouse=True)
def _in_a_folder_with_three_days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in range(3):
        write_log(tmp_path / f"day{day}", 500, seed=day, first_item=1000 * day)


def train(day, *options, out="model", status=0):
    first = ["--init", out] if day else [*OPTIONS, "--epochs", 1]
    run(f"day{day}", *first, "--out", out, "--resume", *options, status=status)


def erase(*arguments):
    line = ["erase", "--device=cpu", *arguments]
    return CliRunner().invoke(app, line, catch_exceptions=False).stdout


def versions(folder="published"):
    return sorted(path.parent for path in Path(folder).glob("*/manifest.json"))


def kinds():
    return [path.name.partition("-")[2] for path in versions()]


def assert_a_follower_has_the_model(published="published", model="model"):
    """`load` refuses a delta that does not follow what came before."""
    expected, follower = (load(Path(model))[0] for _ in range(2))
    for path in versions(published):
        heterps.load(path, follower)
    assert_same_bits(follower.state_dict(), expected.state_dict())


def has_row(path, table, key):
    model, _ = load(Path(path))
    return bool(model.embeddings.comm.find(table, torch.tensor([key]))[1])


def test_each_day_is_a_delta_and_publishing_changes_no_bit():
    for day, options in enumerate([["--max-rows", 400], ["--lr", 0.1], []]):
        train(day, *options, "--publish", "published")
        train(day, *options, out="unpublished")
    train(2, "--publish", "published")  # The run is finished, and has nothing to add.
    assert kinds() == ["full", "delta", "delta", "delta"]
    assert_a_follower_has_the_model()
    assert_same_run(Path("model"), Path("unpublished"))


def test_a_model_that_is_out_of_step_is_published_whole():
    train(0, "--publish", "published")
    train(1)
    train(2, "--publish", "published")
    assert kinds() == ["full", "delta", "full", "delta", "delta"]
    assert_a_follower_has_the_model()


def test_a_kill_within_a_delta_is_made_up_for():
    train(0, "--publish", "published")
    train(1, "--publish", "published")
    (versions()[-1] / "manifest.json").unlink()
    train(1, "--publish", "published")
    assert kinds() == ["full", "delta", "full", "delta"]
    assert_a_follower_has_the_model()


def test_only_best_epochs_are_published_and_a_resumed_run_catches_up(log, monkeypatch):
    line = [log, *OPTIONS, "--patience", 1, "--out", "model", "--resume"]
    with monkeypatch.context() as patch:
        signal_in_step(patch, 2, signal.SIGTERM)
        run(*line, "--publish", "published", status=143)
    assert not versions()
    found = json.loads(run(*line, "--publish", "published").stdout)
    assert kinds() == ["full", *["delta"] * found["best_epoch"]]
    assert found["best_epoch"] < found["epochs"]
    assert_a_follower_has_the_model()
    run(*line, "--publish", "late")
    assert_a_follower_has_the_model("late")


def test_checkpoints_hold_the_rate_of_their_run_even_after_erasing():
    def rates(path):
        with open_checkpoint(path) as checkpoint:
            return {table.rule["lr"] for table in checkpoint.manifest.tables}

    train(0, "--publish", "published")
    train(1, "--lr", 0.1, "--publish", "published")
    assert list(map(rates, versions())) == [{0.2}, {0.2}, {0.1}]
    erase("model", "user=3", "--publish", "published")
    assert [rates(path) for path in (Path("model"), *versions())] == [{0.1}] * 3


def _train_a_day(job, folder):
    out = folder / "model"
    request = Request(out=out, init=out, publish=folder / "published")
    run_files(Inputs([folder / "day1"]), request, job.communicator)


@jobs.with_jobs(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_the_deltas_go_on_at_another_world_size(job, tmp_path):
    train(0, "--publish", "published")
    job.run(_train_a_day, folder=tmp_path)
    train(2, "--publish", "published", "--host-memory", "64MB")
    assert kinds() == ["full", "delta", "delta", "delta"]
    assert_a_follower_has_the_model()


def test_a_folder_that_cannot_be_published_in_is_refused():
    with pytest.raises(ValueError, match="--publish needs the run's folder"):
        run("day0", "--publish", "published")
    for path in ("model", "model/latest"):
        assert "a checkpoint's folder" in refusal("day0", "--out", "model", "--publish", path)
    assert "give --publish a folder" in refusal("day0", "--out", "model", "--publish", "day1")
    with claim(Path("published")):
        assert "another --publish" in refusal("day0", "--out", "model", "--publish", "published")


@pytest.mark.parametrize("name", ["deepfm", "slot-dnn"])
def test_erasing_takes_only_those_rows_from_both_checkpoints(monkeypatch, name):
    train(0, "--model", name)
    with monkeypatch.context() as patch:
        signal_in_step(patch, 1, signal.SIGTERM)
        train(1, status=143)
    shutil.copytree("model", "before")
    assert erase("model", "User=007", "tags=a1", "user=nobody").splitlines() == [
        "user=007, key 7: erased",
        f"tags=a1, key {key_of('a1')}: erased",
        f"user=nobody, key {key_of('nobody')}: had no row",
    ]
    for part in ("", "latest"):
        (model, optimizer), (expected, old) = (
            load(Path(name, part)) for name in ("model", "before")
        )
        expected.embeddings.comm.erase("user", torch.tensor([7]))
        expected.embeddings.comm.erase("tags", torch.tensor([key_of("a1")]))
        assert_same_bits(model.state_dict(), expected.state_dict())
        assert_same_bits(optimizer.state_dict()["state"], old.state_dict()["state"])
    assert "Resuming" in run("day1", "--out", "model", "--resume").stderr


def test_erasing_leaves_no_published_copy_and_the_deltas_go_on():
    train(0, "--publish", "published")
    assert has_row("model", "tags", key_of("a1"))
    found = json.loads(erase("model", "tags=a1", "--publish", "published", "--json"))
    assert found == {"ids": [{"column": "tags", "id": "a1", "key": key_of("a1"), "had_row": True}]}
    assert [path.name for path in versions()] == ["000003-full", "000004-delta"]
    assert not has_row("model", "tags", key_of("a1"))
    assert_a_follower_has_the_model()
    train(1, "--publish", "published")
    assert kinds() == ["full", "delta", "delta"]
    assert_a_follower_has_the_model()


def test_the_next_run_publishes_what_was_erased_without_it():
    train(0, "--publish", "published")
    erase("model", "user=7")
    train(0, "--publish", "published")
    assert kinds() == ["full", "delta", "full", "delta"]
    assert_a_follower_has_the_model()


def test_erasing_removes_the_remains_of_a_save_and_tells_of_a_copy_in_use():
    train(0)
    (remains := Path(f"model/latest/parts-{'0' * 32}")).mkdir(parents=True)
    with open_checkpoint("model"), pytest.raises(ValueError, match="still holds an older copy"):
        erase("model", "user=7")
    assert "had no row" in erase("model", "user=7")
    assert len([*Path("model").rglob("parts-*")]) == 1
    assert not remains.exists()


def test_erasing_leaves_a_version_to_its_reader_and_says_so():
    train(0, "--publish", "published")
    with open_checkpoint(versions()[0]) as reading:
        with pytest.raises(ValueError, match="000001-full still holds an older copy"):
            erase("model", "user=7", "--publish", "published")
        reading.manifest.check_sizes(reading.folder)
    erase("model", "user=7", "--publish", "published")
    assert sorted(Path("published").iterdir()) == versions()
    assert kinds() == ["full", "delta"]


def test_a_version_that_another_program_adds_meanwhile_is_not_replaced(monkeypatch):
    def step(*call, step=Learner.step):
        if not versions():
            heterps.save("published/000001-full", heterps.Embedding(2, name="t"), extra="mine")
        step(*call)

    monkeypatch.setattr(Learner, "step", step)
    train(0, "--publish", "published")
    assert heterps.read_extra("published/000001-full") == "mine"
    assert kinds() == ["full", "full", "delta"]


def test_erasing_leaves_the_users_files_alone():
    train(0)
    notes = [Path("model/parts-list.txt"), Path("model/latest/parts-mine/notes")]
    for path in notes:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert "erased" in erase("model", "user=7")
    assert all(map(Path.exists, notes))


def _notes(path):
    path.mkdir()
    (path / "notes.txt").touch()


def _notes_among_the_parts(path):
    path.mkdir()
    _notes(path / f"parts-{'0' * 32}")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (_notes, "move it out"),
        (_notes_among_the_parts, "move it out"),
        (Path.touch, "move it out"),
        (lambda path: path.symlink_to("000001-full"), "move it out"),
        (lambda path: shutil.copytree("model", path), "move it out"),
        (lambda path: heterps.save(path, heterps.Embedding(2, name="t")), "did not write"),
    ],
    ids=["notes", "notes among the parts", "a file", "a link", "a run", "another checkpoint"],
)
def test_erasing_deletes_nothing_that_only_has_a_versions_name(make, message):
    train(0, "--publish", "published")
    make(Path("published/20261228-full"))
    before = sorted(Path().rglob("*"))
    with pytest.raises(ValueError, match=f"20261228-full.*{message}"):
        erase("model", "user=7", "--publish", "published")
    assert sorted(Path().rglob("*")) == before


def test_erasing_refuses_the_wrong_folder_of_versions():
    train(0)
    train(0, "--ignore", "tags", "--publish", "published", out="another")
    before = sorted(Path().rglob("*"))
    for folder, message in ("publishde", "holds no version"), ("published", "of other columns"):
        with pytest.raises(ValueError, match=message):
            erase("model", "user=7", "--publish", folder)
    assert sorted(Path().rglob("*")) == before


def test_erasing_deletes_a_version_whose_save_was_killed():
    train(0, "--publish", "published")
    (versions()[0] / "manifest.json").unlink()
    erase("model", "user=7", "--publish", "published")
    assert len([*Path("published").glob("*/parts-*")]) == len(versions()) == 2


def test_a_mistake_erases_nothing():
    train(0)
    before = Path("model/manifest.json").read_bytes()
    for arguments, message in {
        "model user=7 usr=8": "no ids of a column 'usr'; it has those of 'item', 'tags', 'user'",
        "model user=7 8": "'8' has no column",
        "model user=7 user=NA": "missing value",
        "model user=7 --publish model": "a checkpoint's folder",
        "modle user=7": "modle holds no checkpoint",
    }.items():
        with pytest.raises(ValueError, match=message):
            erase(*arguments.split())
    with claim(Path("model")), pytest.raises(ValueError, match="another run is saving"):
        erase("model", "user=7")
    assert Path("model/manifest.json").read_bytes() == before
    assert not Path("modle").exists()
