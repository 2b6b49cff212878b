"""`metrics.jsonl` and the picture."""

import json
import signal
import sys

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from train_runs import OPTIONS, report, run, signal_in_step

from heterps_trainers import loop, plot
from heterps_trainers import run as runs


def lines_in(out):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) | {"samples_per_s": 0} for line in lines]


def test_the_metrics_agree_with_the_report_and_survive_a_resume(log, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_FEWEST_STEPS_PER_POINT", 1)
    arguments = [log, *OPTIONS, "--epochs=2", "--resume", "--out"]
    found = report(*arguments, tmp_path / "whole")
    lines = lines_in(tmp_path / "whole")
    assert [(line["event"], line["epoch"], line["step"]) for line in lines] == [
        ("step" if step % 5 else "epoch", (step + 4) // 5, step) for step in range(1, 11)
    ]
    best = lines[5 * found["best_epoch"] - 1]
    for name in ("valid_auc", "valid_logloss", "keys"):
        assert best[name] == found[name]
    assert len(best["valid_calibration"]) == 10
    assert lines[0]["keys"] < lines[3]["keys"]
    assert lines[0]["train_logloss"] == pytest.approx(0.69, abs=0.03)

    with monkeypatch.context() as patch:
        signal_in_step(patch, 7, signal.SIGTERM)
        run(*arguments, tmp_path / "broken", status=143)
    assert lines_in(tmp_path / "broken") == lines[:7]
    run(*arguments, tmp_path / "broken")
    assert lines_in(tmp_path / "broken") == lines


@pytest.mark.parametrize("rows", [5, 1200])
def test_a_picture_is_drawn_with_or_without_validation(log, tmp_path, monkeypatch, rows):
    monkeypatch.setattr(runs, "draw", plot.draw)
    log.write_text("".join(log.read_text().splitlines(keepends=True)[: 1 + rows]))
    run(log, "--epochs=2", "--out", tmp_path / "out")
    picture = imread(tmp_path / "out" / "metrics.png")
    assert picture.shape[:2] == (700, 1000)
    assert (picture[..., 0] != picture[..., 2]).any()  # Curves are the only colour.


def test_a_picture_replaces_only_one_that_a_run_drew(log, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "draw", plot.draw)
    line, picture = [log, *OPTIONS, "--resume", "--out", tmp_path], tmp_path / "metrics.png"
    run(*line, "--epochs=1")
    before = picture.read_bytes()
    run(*line, "--epochs=2")
    assert picture.read_bytes() != before

    (figure := Figure(figsize=(10, 7))).subplots().plot([1, 2])
    figure.savefig(picture)
    before = picture.read_bytes()
    with pytest.warns(RuntimeWarning, match="metrics.png .*did not write"):
        run(*line)
    assert picture.read_bytes() == before


def test_without_matplotlib_the_run_says_how_to_get_a_picture(log, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "draw", plot.draw)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert ".[plot]" in run(log, "--epochs=1", "--out", tmp_path / "out").stderr
    assert lines_in(tmp_path / "out")
