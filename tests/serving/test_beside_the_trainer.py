"""A writable server and the trainer's commands would each save over what the other has saved."""

import concurrent.futures
import shutil
import time
from pathlib import Path

import pytest
from servers import Server, refusal_at_start, until, version_of
from typer.testing import CliRunner

from heterps.cli import app
from heterps.serving import pending_erasures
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
        assert "another process is saving to" in refusal_at_start(MODEL.absolute(), "--writable")
        with Server(MODEL.absolute()) as server:
            assert server.version == version_of(MODEL)


def test_the_trainers_commands_refuse_a_folder_with_unsaved_writes():
    with Server(MODEL.absolute(), "--writable") as server:
        server.client().erase("user", [key_of("ann")])
    before = version_of(MODEL)
    for line in (
        f"{TRAIN} 2",
        "train log.csv --init model --out other",
        "erase model user=bob",
        "predict model log.csv --out scores.csv",
    ):
        result = CliRunner().invoke(app, [*line.split(), "--device=cpu"])
        assert result.exit_code != 0
        said = " ".join(f"{result.exception} {result.stderr}".split())
        assert "heterps serve model --writable" in said, line
    assert version_of(MODEL) == before


def users_in(path):
    with Server(path.absolute()) as server:
        found = server.client().find("user", [key_of("ann"), key_of("bob")])[1]
    return [name for name, is_found in zip(("ann", "bob"), found, strict=True) if is_found]


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_erase_and_a_save_take_a_row_out_of_the_whole_run(is_killed):
    # The more it learns of these rows, the worse it does on those, so its first epoch is its best.
    Path("later.csv").write_text("label,user\n" + "1,bob\n" * 99 + "0,cy\n")
    Path("valid.csv").write_text("label,user\n" + "0,bob\n" * 99 + "1,cy\n")
    train = "train later.csv --valid valid.csv --init model --out run --resume --patience 9"
    assert command(f"{train} --epochs 2").exit_code == 0
    run = Path("run").absolute()
    assert users_in(run / "latest") == ["ann", "bob"]
    if is_killed:
        with Server(run, "--writable") as server:
            server.client().erase("user", [key_of("ann")])
    with Server(run, "--writable", ranks=1 + is_killed) as server:
        if not is_killed:
            server.client().erase("user", [key_of("ann")])
        server.client().save()
        key = key_of("ann").to_bytes(8, "little", signed=True)
        assert [file for file in run.rglob("*.*") if key in file.read_bytes()] == []
        assert "another process is saving" in refusal_at_start(run / "latest", "--writable")
    resumed = command(f"{train} --epochs 3")
    assert (resumed.exit_code, "Resuming" in resumed.output) == (0, True)
    assert users_in(run) == users_in(run / "latest") == ["bob"]


def erase_slowly():
    pending_erasures.erase_keys = lambda *_: print("erased from latest", time.sleep(4), flush=True)


@pytest.mark.slow
def test_the_other_ranks_outlast_a_long_erasure_from_latest():
    (MODEL / "latest").mkdir(exist_ok=True)
    line = MODEL.absolute(), "--writable", "--timeout", 3
    with Server(*line, ranks=2, prepare=[erase_slowly]) as server:
        server.client().erase("user", [key_of("ann")])
        assert server.client().save() == version_of(MODEL)
        assert "erased from latest" in server.log


def hold_erasures(gate):
    def erasing(_, keys):
        print("erasing", keys["user"].tolist(), flush=True)
        until(gate.exists)

    pending_erasures.erase_keys = erasing


def test_only_erases_wait_while_keys_leave_latest_and_they_leave_it_next(tmp_path):
    (MODEL / "latest").mkdir(exist_ok=True)
    with (
        concurrent.futures.ThreadPoolExecutor(2) as threads,
        Server(MODEL.absolute(), "--writable", prepare=(hold_erasures, tmp_path / "go")) as server,
    ):
        (client := server.client()).erase("user", [1])
        saved = threads.submit(client.save)
        server.wait_for(r"erasing \[1\]")
        erased = threads.submit(client.erase, "user", [2])
        until(lambda: server.metric("heterps_pending_requests") == 2)
        client.pull("user", [2])
        assert (client.find("user", [2])[1].item(), erased.done()) == (True, False)
        (tmp_path / "go").touch()
        assert (saved.result(), erased.result()) == (version_of(MODEL), None)
        server.stop()
        assert "erasing [2]" in server.log


def test_a_latest_folder_that_is_not_a_trainers_is_left_alone(counter):
    with Server(counter, "--writable") as server:
        (client := server.client()).pull("t", [1])
        client.save()
    shutil.copytree(counter, MODEL / "copy").rename(counter / "latest")
    before = version_of(counter / "latest")
    with Server(counter, "--writable") as server:
        server.client().erase("t", [1])
        server.stop()
    assert version_of(counter / "latest") == before
