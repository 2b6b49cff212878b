"""What `heterps train` and `heterps erase` remove and overwrite, and whom they keep out."""

import os
import shutil
import signal
from pathlib import Path

import jobs
import pytest
from train_runs import (
    OPTIONS,
    before_step,
    files_in,
    progress_in,
    refusal,
    run,
    signal_in_step,
    wait_for_saves,
    write_log,
)

import heterps
from heterps.checkpoint.reader import open_checkpoint

OUT, LATEST = Path("out"), Path("out/latest")
LINE = ["log.csv", *OPTIONS, "--epochs=1", "--save-every=2", "--out=out", "--resume"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_log(Path("log.csv"))


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def stop_in_the_first_epoch():
    with pytest.MonkeyPatch.context() as patch:
        signal_in_step(patch, 2, signal.SIGTERM)
        run(*LINE, status=143)


def test_the_users_files_in_latest_are_kept():
    for name in ("parts-catalog/dense.safetensors", f"parts-{'0' * 32}/notes", "parts-list.txt"):
        put(LATEST / name)
    (LATEST / f"parts-{'1' * 32}").symlink_to("parts-catalog")
    before = files_in(LATEST)
    run(*LINE)
    assert files_in(LATEST) == before


@pytest.mark.parametrize("text", ['{"event": "step", "loss": 0.3}\n', "3\n", "mine"])
def test_the_users_metrics_are_refused_before_training(text):
    metrics = put(OUT / "metrics.jsonl", text)
    assert "metrics.jsonl is not as `heterps train` writes it" in refusal(*LINE)
    assert files_in(OUT) == {metrics: text.encode()}


def test_metrics_that_appear_during_the_run_are_kept(monkeypatch):
    draft = put(OUT / ".metrics.jsonl.draft")
    before_step(monkeypatch, 3, wait_for_saves, lambda: put(OUT / "metrics.jsonl"))
    with pytest.warns(RuntimeWarning, match="did not write what is there"):
        run(*LINE)
    assert (OUT / "metrics.jsonl").read_text() == draft.read_text() == "mine"


def test_a_rerun_replaces_the_metrics_of_a_run_whose_checkpoint_was_removed():
    run(*LINE)
    (OUT / "manifest.json").unlink()
    run(*LINE, "--epochs=2")
    assert len((OUT / "metrics.jsonl").read_text().splitlines()) == 2


def test_a_latest_that_leads_to_another_run_or_is_one_is_refused():
    run(*LINE, "--out=other")
    run(*LINE, "--epochs=2")
    shutil.rmtree(LATEST, ignore_errors=True)
    before = files_in(Path("other"))
    LATEST.symlink_to("../other")
    assert "is a file or a link" in refusal(*LINE, "--epochs=3")
    assert files_in(Path("other")) == before
    LATEST.unlink()
    shutil.copytree("other", LATEST)
    assert "holds another run" in refusal(*LINE, "--epochs=3")
    assert len(files_in(LATEST)) == len(before)


def test_latest_is_not_removed_from_under_a_load():
    stop_in_the_first_epoch()
    with open_checkpoint(LATEST) as reading:
        run(*LINE, "--save-every=100")
        reading.manifest.check_sizes(reading.folder)
    assert progress_in(OUT).is_at_best
    run(*LINE, "--init=out", "--lr=0.2", "--epochs=2")
    assert not reading.folder.exists()


def test_another_process_cannot_save_into_a_running_trainers_folders(monkeypatch):
    code = f"""
import os, heterps
os.chdir({os.getcwd()!r})
for path in ("out", "out/latest", "published"):
    try:
        heterps.save(path, heterps.Embedding(2, name="t", device="cpu"))
    except heterps.CheckpointError as error:
        print(error)
"""
    said = []
    before_step(monkeypatch, 1, lambda: said.append(jobs.python("-c", code).stdout))
    run(*LINE, "--publish=published")
    assert said[0].count("another process is saving") == 3


@pytest.mark.parametrize("path", [OUT, LATEST], ids=str)
def test_a_checkpoint_that_is_copied_in_meanwhile_is_neither_replaced_nor_removed(
    monkeypatch, path
):
    heterps.save("mine", heterps.Embedding(2, name="t", device="cpu"), extra="mine")
    before_step(
        monkeypatch, 5, wait_for_saves, lambda: shutil.copytree("mine", path, dirs_exist_ok=True)
    )
    if path == OUT:
        with pytest.raises(heterps.CheckpointError, match="since this one opened it"):
            run(*LINE)
    else:
        run(*LINE)
    assert heterps.read_extra(path) == "mine"


def test_a_writer_of_latest_keeps_out_the_trainer():
    stop_in_the_first_epoch()
    with heterps.lock_folder(LATEST):
        assert f"another run is saving to {LATEST}" in refusal(*LINE)
