"""A writable server and the trainer's commands would each save over what the other has saved."""

from pathlib import Path

import pytest
from servers import Server, refusal_at_start, version_of
from typer.testing import CliRunner

from heterps.cli import app
from heterps_trainers import key_of
from heterps_trainers.folder import claim

MODEL = Path("model")
TRAIN = "train log.csv --out model --resume --id user --epochs"


def command(line):
    return CliRunner().invoke(app, [*line.split(), "--device=cpu"], catch_exceptions=False)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("heterps_trainers.run.draw", lambda *_: True)
    Path("log.csv").write_text("label,user\n" + "0,ann\n1,bob\n" * 100)
    assert command(f"{TRAIN} 1").exit_code == 0


def test_a_writable_server_keeps_out_train_and_erase_until_it_ends():
    with Server(MODEL.absolute(), "--writable") as server:
        before = version_of(MODEL)
        refused = command(f"{TRAIN} 2")
        assert refused.exit_code == 1
        assert "or a writable server is" in refused.stderr
        with pytest.raises(ValueError, match="or a writable server is"):
            command("erase model user=ann")
        assert version_of(MODEL) == before
        server.stop()
    assert command("erase model user=ann").exit_code == 0
    with Server(MODEL.absolute()) as server:
        found = server.client().find("user", [key_of("ann"), key_of("bob")])[1]
        assert found.tolist() == [False, True]


def test_a_run_keeps_out_a_server_only_if_that_writes():
    with claim(MODEL):
        assert "or a training run does" in refusal_at_start(MODEL.absolute(), "--writable")
        with Server(MODEL.absolute()) as server:
            assert server.version == version_of(MODEL)
