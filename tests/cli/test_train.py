import json
import subprocess
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
import typer
from click_logs import real_data, write
from train_runs import assert_same_run
from typer.testing import CliRunner

from heterps.cli.train import train
from heterps_trainers.config import MODEL_NAMES, TrainConfig

pytestmark = pytest.mark.usefixtures("one_thread")

app = typer.Typer()
app.command()(train)


def report(*arguments: object) -> dict:
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


def command(*arguments: object, **environment: str) -> subprocess.CompletedProcess[str]:
    return jobs.python("-m", "heterps", "train", *arguments, **environment)


def write_log(path: Path, rows: int, header: str = "label,user,site") -> Path:
    """Of 20 users on 3 sites, the odd ones click, nine times in ten."""
    random = np.random.default_rng(rows)
    users, sites = random.integers(0, 20, rows), random.integers(0, 3, rows)
    labels = (users + (random.random(rows) < 0.1)) % 2
    cells = np.stack([labels, users, sites], axis=1)
    np.savetxt(path, cells, "%d,%d,site-%d", header=header, comments="")
    return path


def test_the_report_counts_all_training_files(tmp_path: Path, device: str) -> None:
    files = [write_log(tmp_path / f"{rows}.csv", rows) for rows in (1500, 2500)]
    found = report(*files, "--test", write_log(tmp_path / "test.csv", 500), "--device", device)
    assert found["rows"] == 4000
    assert found["positives"] == sum(file.read_text().count("\n1,") for file in files)
    assert found["held_out_rows"] == 400
    assert found["keys"] == 23
    assert found["features"] == {"site": "id", "user": "id"}
    assert found["test_auc"] > 0.85
    assert torch.device(found["device"]).type == device
    assert found["ranks"] == 1
    assert found["samples_per_s"] > 0
    assert not found["synthetic"]


def test_the_seed_alone_decides_the_result(tmp_path: Path, device: str) -> None:
    log = write_log(tmp_path / "log.csv", 2000)
    first, again, other = (
        report(log, "--test", log, "--epochs", 2, "--seed", seed, "--device", device)
        | {"samples_per_s": None}
        for seed in (1, 1, 2)
    )
    assert first == again
    assert first["test_logloss"] != other["test_logloss"]


def test_figures_that_do_not_exist_are_null(tmp_path: Path, device: str) -> None:
    log = tmp_path / "log.csv"
    log.write_text("label,user,blank\n0,1,\n0,,\n")
    alone = report(log, "--batch-size", 1, "--device", device)
    assert [alone[name] for name in ("valid_auc", "test_auc", "test_logloss")] == [None] * 3
    assert (alone["keys"], alone["held_out_rows"]) == (1, 0)

    one_class = report(log, "--valid", log, "--test", log, "--device", device)
    assert one_class["test_auc"] is None
    assert one_class["test_logloss"] == one_class["valid_logloss"] > 0


def test_the_demo_comes_near_the_best_possible_auc(device: str) -> None:
    found = report("--demo", "--epochs", 3, "--device", device)
    assert found["synthetic"]
    assert found["best_possible_auc"] > 0.8
    assert 0 < found["best_possible_auc"] - found["test_auc"] < 0.015


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "give a FILE"), (["--demo", "log.csv"], "no files"), (["--demo", "--model", "x"], "'x'")],
)
def test_bad_arguments_are_explained(arguments: list[str], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_progress_goes_to_stderr_and_shows_names_as_they_are(tmp_path: Path) -> None:
    log = write_log(tmp_path / "[bold].csv", 100, header="label,[/red],a.b :smile:")
    result = command(log, "--epochs", 1, "--json", FORCE_COLOR="1", TERM="xterm")
    assert result.returncode == 0, result.stderr
    expected = "cuda" if torch.cuda.is_available() else "cpu"
    assert torch.device(json.loads(result.stdout)["device"]).type == expected
    assert "'[/red]', 'a.b :smile:'" in result.stderr
    assert "%" in result.stderr


def test_a_bad_row_is_one_line_on_stderr(tmp_path: Path) -> None:
    log = tmp_path / "[red].csv"
    log.write_text("label,user\n1,a\n[/b],b\n")
    result = command(log, "--json")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"{log}, line 3: column 'label' holds '[/b]'" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_schema_is_printed(tmp_path: Path) -> None:
    rows = "".join(f"{n};{n % 5};u{n % 7};a^b;{n},5;x\n" for n in range(60))
    (log := tmp_path / "log.csv").write_text("Row;Stars;User;Tags;Price;Note\n" + rows)
    options = ["--label=stars", "--positive-from=4", "--ignore=note", "--epochs=1", "--json"]
    result = CliRunner().invoke(app, [str(log), *options], catch_exceptions=False)
    assert json.loads(result.stdout)["positives"] == 12
    assert result.stderr.splitlines()[:7] == [
        "format: csv",
        "label: 'stars', from 4 up",
        "ids: 'user'",
        "lists: 'tags'",
        "numbers: 'price'",
        "unique to each row, so left out: 'row' (--id keeps one)",
        "not in the model: 'note'",
    ]


def test_the_same_rows_as_csv_and_as_parquet_give_the_same_model(
    tmp_path: Path, device: str
) -> None:
    random = np.random.default_rng(0)
    users, prices = random.integers(0, 50, 1500), random.random(1500).round(2) * 10
    tags = [[f"t{user % 3}", str(user)][: user % 3] for user in users]
    clicks = (users + (random.random(1500) < 0.1)) % 2
    table = {"Click": clicks == 1, "user": users, "price": prices, "tags": tags}
    lines = (
        f"{'|'.join(row_tags)},{price},{click},{user}\n"
        for row_tags, price, click, user in zip(tags, prices, clicks, users, strict=True)
    )
    for name, content in {
        "text": "tags,price,click,user\n" + "".join(lines),
        "parquet": table,
    }.items():
        options = ["--model=dlrm", "--epochs=2", "--shuffle-rows=600", "--device", device]
        report(write(tmp_path, content, name), *options, "--out", tmp_path / f"from-{name}")
    assert_same_run(tmp_path / "from-text", tmp_path / "from-parquet")


REAL_LOGS = {
    "movietweetings": ("csv.gz", 80_000, 0.808, 0.78),
    "criteo": ("tsv.gz", 19_881, 0.755, 0.73),
}


def real_auc(name: str, *options: object) -> float:
    suffix, rows, *_ = REAL_LOGS[name]
    log, valid, test = (
        real_data() / name / f"{part}.{suffix}" for part in ("train", "valid", "test")
    )
    found = report(log, "--valid", valid, "--test", test, *options)
    assert found["rows"] == rows
    return found["test_auc"]


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_LOGS)
def test_defaults_learn_real_logs(device: str, name: str) -> None:
    aucs = [real_auc(name, "--seed", seed, "--device", device) for seed in range(3)]
    assert np.mean(aucs) >= REAL_LOGS[name][2]


@pytest.mark.slow
@pytest.mark.parametrize("model", [name for name in MODEL_NAMES if name != TrainConfig.model])
@pytest.mark.parametrize("name", REAL_LOGS)
def test_every_model_learns_real_logs(device: str, name: str, model: str) -> None:
    assert real_auc(name, "--model", model, "--device", device) > REAL_LOGS[name][3]


@pytest.mark.parametrize(
    ("name", "format", "counts"),
    [
        ("deepctr_criteo.csv.gz", "criteo", (200, 49)),
        ("taobao_click_sequence.csv.gz", "csv", (100, 4)),
        ("taobao_encoded.parquet", "parquet", (100, 4)),
        ("criteo_train.libffm.gz", "libffm", (200, 48)),
        ("agaricus_test.libsvm.gz", "libsvm", (1611, 776)),
        ("paddle_criteo_slot_value.txt.gz", "slot:value", (80, 23)),
        ("paddle_feasign_slot.txt.gz", "key:slot", (10, 4)),
    ],
)
def test_logs_from_other_projects_train_with_no_flag(
    device: str, name: str, format: str, counts: tuple[int, int]
) -> None:
    found = report(real_data() / "formats" / name, "--device", device)
    assert (found["format"], found["rows"], found["positives"]) == (format, *counts)
