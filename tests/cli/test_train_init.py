import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits
from train_runs import (
    OPTIONS,
    assert_same_run,
    copies_after_each_save,
    load,
    refusal,
    report,
    run,
    signal_in_step,
    write_log,
)

from heterps_trainers.record import read_record


@pytest.fixture
def monday(tmp_path: Path) -> Path:
    run(write_log(tmp_path / "monday.csv"), *OPTIONS, "--epochs", 1, "--out", tmp_path / "monday")
    return tmp_path / "monday"


@pytest.fixture
def log(tmp_path: Path) -> Path:
    """Tuesday's items are all new."""
    return write_log(tmp_path / "tuesday.csv", seed=1, first_item=1000)


def items_in(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    state = load(path)[0].state_dict()
    return state["embeddings.tables.item.keys"], state["embeddings.tables.item.vector"]


def rates_in(path: Path) -> list[float]:
    return [group["lr"] for group in load(path)[1].param_groups]


def test_new_files_add_to_the_model(monday: Path, log: Path, tmp_path: Path, device: str) -> None:
    result = run(log, "--init", monday, "--out", tmp_path / "out", "--device", device)
    assert "with its --dim 4, --epochs 1, --batch-size 250, --lr 0.2" in result.stderr
    keys, vectors = items_in(tmp_path / "out")
    assert (keys >= 1000).any()
    assert_same_bits((keys[keys < 1000], vectors[keys < 1000]), items_in(monday))
    assert rates_in(tmp_path / "out") == [0.01, 0.2, 0.2, 0.2]


def test_two_days_of_one_step_are_two_epochs(tmp_path: Path) -> None:
    """So the weights carry on, and the state of both optimizers."""
    (log := tmp_path / "log.csv").write_text("label,a,b\n1,2,3\n")
    run(log, "--epochs", 2, "--out", tmp_path / "whole")
    run(log, "--epochs", 1, "--out", tmp_path / "first")
    run(log, "--init", tmp_path / "first", "--out", tmp_path / "second")
    assert_same_bits(*(load(tmp_path / name)[0].state_dict() for name in ("second", "whole")))


def test_given_rates_apply_even_if_they_are_the_defaults(
    monday: Path, log: Path, tmp_path: Path
) -> None:
    rates = ["--lr", 0.025, "--dense-lr", 0.001]
    found = report(log, "--init", monday, *rates, "--out", tmp_path / "out")
    assert rates_in(tmp_path / "out") == [0.001, 0.025, 0.025, 0.025]
    assert found == report(log, "--init", monday, *rates) != report(log, "--init", monday)


def test_new_files_are_read_as_the_first_were(tmp_path: Path) -> None:
    (first := tmp_path / "first.csv").write_text("click,price,tags,note\n1,2.5,a|b,x\n0,4,c,y\n")
    (second := tmp_path / "second.csv").write_text("NEW,tags,price,click,note\nz,a,2,1,x\n")
    expected = report(first, "--label", "click", "--ignore", "note", "--out", tmp_path / "out")
    assert expected["features"] == {"price": "number", "tags": "list"}
    found = report(second, "--init", tmp_path / "out")
    assert (found["features"], found["keys"]) == (expected["features"], expected["keys"])
    hints = ["--label", "Click", "--ignore", "note", "--number", "price"]
    result = run(second, "--init", tmp_path / "out", *hints)
    assert "not in the model: 'new', 'note'" in result.stderr


def test_what_does_not_fit_the_model_is_refused(monday: Path, log: Path, tmp_path: Path) -> None:
    for options, message in [
        (["--dim", 16], "trained with --dim 4, and cannot go on with --dim 16"),
        (["--model", "fm"], "trained with --model deepfm"),
        (["--label", "user"], "whose label is 'label'"),
        (["--id", "tags"], "reads that column as lists"),
        (["--number", "user"], "reads that column as ids"),
        (["--id", "site"], "has no such feature"),
        (["--ignore", "item"], "--ignore 'item' does not fit the saved model"),
    ]:
        assert message in refusal(log, "--init", monday, *options)
    (narrow := tmp_path / "narrow.csv").write_text("label,user,tags\n1,2,a\n")
    assert "lacks 'item', which the model reads" in refusal(narrow, "--init", monday)
    assert "holds no checkpoint" in refusal(log, "--init", tmp_path / "absent")


def test_an_unfinished_run_is_not_taken_in_silence(log: Path, tmp_path: Path, monkeypatch) -> None:
    out, arguments = tmp_path / "out", [log, *OPTIONS, "--epochs", 2]
    with monkeypatch.context() as patch:
        signal_in_step(patch, 2, signal.SIGTERM)
        run(*arguments, "--out", out, status=143)
    assert "has not ended an epoch; finish it with --resume" in refusal(log, "--init", out)
    run(log, "--init", out / "latest")
    with monkeypatch.context() as patch:
        signal_in_step(patch, 7, signal.SIGTERM)
        run(*arguments, "--out", out, "--resume", status=143)
    assert f"The run in {out} is unfinished" in run(log, "--init", out).stderr
    assert "holds an unfinished run" in refusal(log, "--init", out, "--out", out)


def test_a_resumed_run_needs_its_init_no_more(monday: Path, log: Path, tmp_path: Path) -> None:
    arguments = [log, "--init", monday, "--epochs", 2, "--resume"]
    expected, copies = copies_after_each_save(tmp_path / "out", *arguments, "--save-every", 3)
    assert report(*arguments, "--out", copies[0]) == expected
    said = refusal(log, "--init", tmp_path / "out", "--out", copies[1], "--resume")
    assert f"did not start from the model in {tmp_path / 'out'}" in said
    shutil.rmtree(monday)
    assert report(*arguments, "--out", copies[1]) == expected


def test_one_folder_serves_day_after_day_and_survives_any_kill(log: Path, tmp_path: Path) -> None:
    out, apart, monday = tmp_path / "out", tmp_path / "apart", write_log(tmp_path / "monday.csv")
    run(monday, *OPTIONS, "--patience", 1, "--out", out)
    assert (out / "latest").exists()
    arguments = [log, "--epochs", 2, "--lr", 0.1, "--resume"]
    expected = report(*arguments, "--init", out, "--out", apart)
    identities = {read_record(out).identity, read_record(apart).identity}

    found, copies = copies_after_each_save(out, *arguments, "--init", out, "--save-every", 4)
    assert found == expected
    assert {read_record(copy).identity for copy in copies} == identities
    assert "other training rows" in refusal(
        monday, "--init", copies[0], "--out", copies[0], "--resume"
    )
    for copy in copies:
        assert report(*arguments, "--init", copy, "--out", copy) == expected
        assert_same_run(copy, apart)


def test_a_long_log_that_differs_only_late_is_not_taken_for_the_last(
    log: Path, tmp_path: Path, monkeypatch
) -> None:
    monkeypatch.setattr("heterps_trainers.feeding.dataset.CHECKED_ROWS", 100)
    out = tmp_path / "out"
    run(log, "--epochs=1", "--shuffle-rows=50", "--out", out)
    again = [log, "--out", out, "--resume"]
    assert "is finished" in run(*again, "--init", out).stderr
    assert "--shuffle-rows 50" in refusal(*again, "--init", out, "--shuffle-rows=5000")
    log.write_text(log.read_text().rstrip() + "7\n")
    assert "had other training rows" in refusal(*again)
    assert "Going on from the model" in run(*again, "--init", out).stderr


@pytest.mark.parametrize(
    ("options", "most"),
    [
        (["--max-rows", 100], 100),
        (["--max-rows", 100, "--eviction", "lfu"], 100),
        (["--ttl-steps", 4], 500),  # Only the last five steps' rows stay: one day's.
    ],
)
def test_tables_stay_bounded_as_ids_come_and_go(
    tmp_path: Path, device: str, options: list, most: int
) -> None:
    out = tmp_path / "out"
    for day in range(3):
        log = write_log(tmp_path / "log.csv", seed=day, first_item=1000 * day)
        settings = ["--init", out] if day else [*OPTIONS, "--epochs", 1, *options]
        run(log, *settings, "--out", out, "--device", device)
        assert 0 < len(items_in(out)[0]) <= most


def test_a_rare_id_gets_no_row(tmp_path: Path, device: str) -> None:
    (log := tmp_path / "log.csv").write_text("label,user\n1,often\n0,once\n1,often\n1,often\n")
    options = ["--epochs", 1, "--batch-size", 1, "--device", device]
    assert report(log, *options, "--admit-after", 2)["keys"] == 1


def test_bounds_may_be_set_on_a_model_that_had_none(
    monday: Path, log: Path, tmp_path: Path
) -> None:
    run(log, "--init", monday, "--max-rows", 100, "--out", tmp_path / "out")
    assert 0 < len(items_in(tmp_path / "out")[0]) <= 100
