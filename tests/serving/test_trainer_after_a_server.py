"""`heterps train` and `heterps erase` lose no write that a server has answered in their folders."""

import signal
from pathlib import Path

import pytest
import torch
from servers import Server
from typer.testing import CliRunner

import heterps
from heterps.cli import app
from heterps_trainers import key_of
from heterps_trainers.folder import Folder
from heterps_trainers.learner import Learner
from heterps_trainers.models import build_model

MODEL = Path("model")
# The validation rows say the opposite, so the first epoch stays the best.
TRAIN = "train log.csv --valid valid.csv --id user --out model --resume --patience 9 --epochs"
NEW_KEY = 12345


def command(line):
    return CliRunner().invoke(app, [*line.split(), "--device=cpu"], catch_exceptions=False)


def has_row(path, key):
    record = Folder(path).best
    model = build_model(record.schema, record.config, heterps.Communicator(device="cpu"))
    heterps.load(path, model)
    return bool(model.embeddings.comm.find("user", torch.tensor([key]))[1])


def add_a_row(path, is_killed=False):
    with Server(path.absolute(), "--writable") as server:
        server.client().pull("user", [NEW_KEY])
        (server.kill if is_killed else server.stop)()


@pytest.fixture(autouse=True)
def _in_a_folder_with_both_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("heterps_trainers.run.draw", lambda *_: True)
    Path("log.csv").write_text("label,user\n" + "0,ann\n1,bob\n" * 100)
    Path("valid.csv").write_text("label,user\n1,ann\n0,bob\n")
    assert command(f"{TRAIN} 2 --publish versions").exit_code == 0
    assert Folder(MODEL).newest_path == MODEL / "latest"


def test_a_resume_goes_on_from_the_best_epoch_once_after_a_server_has_saved_there():
    add_a_row(MODEL)
    assert "is finished" in command(f"{TRAIN} 2").stderr
    command("erase model user=ann")
    assert "at step 1 (the end of epoch 1)" in command(f"{TRAIN} 3").stderr
    assert has_row(MODEL / "latest", NEW_KEY)
    assert "at step 3 (the end of epoch 3)" in command(f"{TRAIN} 4").stderr


def test_the_next_days_run_starts_again_from_what_a_server_has_saved(monkeypatch):
    line, step = "train valid.csv --init model --out model --resume --epochs 1", Learner.step
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", lambda *call: (signal.raise_signal(15), step(*call)))
        assert command(line).exit_code == 143
    add_a_row(MODEL)
    assert "at step 0" in command(line).stderr
    assert Folder(MODEL).best.parent is not None
    assert has_row(MODEL, NEW_KEY)


def test_a_run_resumes_after_a_server_has_erased_a_row():
    with Server(MODEL.absolute(), "--writable") as server:
        server.client().erase("user", [key_of("ann")])
        server.stop()
    assert "epoch 3: training" in command(f"{TRAIN} 3").stderr
    assert not has_row(MODEL, key_of("ann"))


def test_a_new_run_does_not_replace_a_latest_that_a_server_has_saved():
    add_a_row(MODEL / "latest")
    refused = command("train valid.csv --init model --out model")
    assert "a writable server has saved to model/latest" in refused.stderr
    assert command(f"{TRAIN} 3").exit_code == 0
    assert has_row(MODEL / "latest", NEW_KEY)


@pytest.mark.parametrize("served", ["model", "model/latest", "versions/000001-full"])
def test_writes_that_are_only_in_the_log_are_not_deleted(served):
    add_a_row(Path(served), is_killed=True)
    (log,) = Path(served).glob("parts-*/writes.log")
    with pytest.raises(ValueError, match=r"write-ahead log|a writable server has written"):
        command("erase model user=ann --publish versions")
    if served.startswith("model"):
        for line in (f"{TRAIN} 3", "train valid.csv --init model"):
            assert "write-ahead log" in command(line).stderr
    assert log.exists()
