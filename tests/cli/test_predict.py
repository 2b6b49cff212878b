import gzip
import json
import signal
import subprocess

import jobs
import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from click_logs import criteo_row, write
from sklearn.metrics import log_loss, roc_auc_score
from train_runs import OPTIONS, command, report, run
from typer.testing import CliRunner

from heterps.cli import app
from heterps_trainers import loop, predictions
from heterps_trainers.config import MODEL_NAMES
from heterps_trainers.lockstep import InputError

pytestmark = pytest.mark.usefixtures("one_thread")


def invoke(*arguments):
    result = CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def predict(*arguments, device="cpu"):
    header, *lines = invoke(*arguments, "--device", device).splitlines()
    assert header == "probability"
    return [float(np.float32(line)) for line in lines]


@pytest.fixture
def model(log, tmp_path):
    run(log, *OPTIONS, "--epochs=2", "--out", tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_the_predictions_are_those_that_were_scored(log, tmp_path, device, name, monkeypatch):
    out = tmp_path / "model"
    found = report(
        log, "--test", log, "--model", name, "--epochs=3", "--out", out, "--device", device
    )
    monkeypatch.setattr(loop, "_EVAL_BATCH_SIZE", 64)
    labels, predicted = (
        pyarrow.csv.read_csv(log)["label"].to_numpy(),
        predict(out, log, device=device),
    )
    assert roc_auc_score(labels, predicted) == pytest.approx(found["test_auc"], abs=1e-4)
    assert log_loss(labels, predicted) == pytest.approx(found["test_logloss"], abs=1e-6)
    assert predict(out, log) == pytest.approx(predicted, abs=1e-5)


def test_tomorrows_file_needs_no_label_and_may_have_another_form(model, log, tmp_path):
    expected, table = predict(model, log), pyarrow.csv.read_csv(log)
    other = table.select(["tags", "item", "user"]).append_column("New", table["user"])
    pq.write_table(other[:700], tmp_path / "a.parquet")
    pyarrow.csv.write_csv(other[700:], tmp_path / "b.csv", pyarrow.csv.WriteOptions(delimiter=";"))
    assert predict(model, tmp_path / "a.parquet", tmp_path / "b.csv") == expected


def test_a_row_with_no_values_or_a_bad_label_is_still_a_row(model, tmp_path):
    blank, known, unknown = predict(
        model, write(tmp_path, "user,item,tags\n,,\n1,2,a1\n\n-5,-5,zz\n")
    )
    assert blank == unknown != known
    assert predict(model, write(tmp_path, "label,user,item,tags\n?,1,2,a1\n")) == pytest.approx(
        [known]
    )
    assert predict(model, write(tmp_path, "user,item,tags\n")) == []


@pytest.mark.parametrize(
    ("labelled", "bare", "options"),
    [
        (
            f"{criteo_row('1')}\n{criteo_row('0', '9')}\n",
            f"{criteo_row()[2:]}\n{criteo_row('0', '9')[2:]}\n",
            [],
        ),
        ("1 3:1 4:1\n0 5:0.5\n", "3:1 4:1\n5:0.5\n", []),
        ("1:1 5:2 6:3\n0:1 7:2\n", "5:2 6:3\n7:2\n", ["--format=key:slot"]),
        ("label,a\n1,5\n0,6\n", "a\n5\n6\n", []),
        ("1,5,7\n0,6,7\n", "5,7\n6,7\n", ["--columns=label,a,b"]),
        ("1 1 1 5 1 7\n1 0 1 6 1 7\n", "1 5 1 7\n1 6 1 7\n", []),
    ],
    ids=["criteo", "libsvm", "key:slot", "one column", "no header", "multislot"],
)
def test_each_format_is_read_as_it_was_in_training(tmp_path, labelled, bare, options):
    run(first := write(tmp_path, labelled), *options, "--out", tmp_path / "model")
    positive, negative = expected = predict(tmp_path / "model", first)
    assert positive > 0.5 > negative
    assert predict(tmp_path / "model", write(tmp_path, bare, "bare")) == expected


def test_the_name_decides_the_form_of_the_output(model, log, tmp_path):
    printed = invoke(model, log)
    for name in ("a.csv", "new/a.csv.gz", "a.parquet") * 2:
        assert not invoke(model, log, "--out", tmp_path / name)
    assert (tmp_path / "a.csv").read_text() == printed
    assert gzip.decompress((tmp_path / "new/a.csv.gz").read_bytes()).decode() == printed
    stored = pq.read_table(tmp_path / "a.parquet")["probability"].to_pylist()
    assert stored == [float(np.float32(line)) for line in printed.split()[1:]]


def test_a_failure_leaves_earlier_files_as_they_were(model, log, tmp_path):
    invoke(model, log, "--out", out := tmp_path / "out.csv")
    bad = write(tmp_path, "user,item,tags\n1,2,a\n1.5E+17,2,a\n", "bad")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, message in [
        ([model, log, bad, "--out", out], "bad, line 3: column 'user'"),
        ([model, log, "--out", log], "exists and holds no predictions"),
        ([model, log, "--out", tmp_path], "is a folder"),
        ([model, out, "--out", out], "out.csv"),
        ([tmp_path, log], "holds no checkpoint; give heterps predict the --out"),
    ]:
        with pytest.raises((ValueError, InputError), match=message):
            invoke(*arguments)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before
    invoke(model, log, "--out", bad, "--force")
    assert bad.read_bytes() == out.read_bytes()


def test_predictions_in_a_bucket_are_the_same_and_replace_only_predictions(
    model, log, bucket, tmp_path
):
    bucket.upload(model, "model"), bucket.upload(log, "log")
    given = bucket.url("model"), bucket.url("log")
    for name in ("out.csv", "out.csv.gz", "out.parquet"):
        invoke(model, log, "--out", tmp_path / name)
        for _ in range(2):
            invoke(*given, "--out", bucket.url(name))
        assert (bucket.path / name).read_bytes() == (tmp_path / name).read_bytes()

    before = bucket.path.listing(recursive=True)
    rows = "1,2,a\n" * 2000
    bad = write(tmp_path, f"user,item,tags\n{rows}1.5E+17,2,a\n", "bad")
    for arguments, message in [
        ([bad, "--out", bucket.url("out.parquet")], "bad, line 2002: column 'user'"),
        ([bad, "--out", bucket.url("new.csv")], "bad, line 2002: column 'user'"),
        (["--out", bucket.url("log")], "exists and holds no predictions"),
        (["--out", bucket.url("model")], "is a folder"),
    ]:
        with pytest.raises((ValueError, InputError), match=message):
            invoke(*given, *arguments)
    assert bucket.path.listing(recursive=True) == before


def test_sigterm_leaves_no_draft(model, log, tmp_path, monkeypatch):
    monkeypatch.setattr("heterps_trainers.predict.probabilities", lambda _: signal.raise_signal(15))
    line = ["predict", str(model), str(log), "--out", str(tmp_path / "new" / "out.csv")]
    assert CliRunner().invoke(app, line).exit_code == 143
    assert not list((tmp_path / "new").iterdir())


def test_a_killed_runs_draft_is_removed_and_a_running_ones_is_not(model, log, tmp_path):
    (folder := tmp_path / "new").mkdir()
    (users_file := folder / ".heterps-draft-mine.tmp").touch()
    code = f"""
import os, heterps.cli, heterps_trainers.predict as predict
predict.probabilities = lambda _: os.kill(os.getpid(), 9)
heterps.cli.app(["predict", "{model}", "{log}", "--device=cpu", "--out", "{folder}/a.csv"])
"""
    with predictions.to_file(folder / "running.csv", force=False):
        assert jobs.python("-c", code).returncode == -signal.SIGKILL
        assert len(list(folder.iterdir())) == 3
        invoke(model, log, "--out", folder / "b.csv")
    assert set(folder.iterdir()) == {users_file, folder / "b.csv", folder / "running.csv"}


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    with (
        pytest.raises(ValueError, match="holds no predictions"),
        predictions.to_file(out := tmp_path / "out.csv", force=False),
    ):
        out.write_text("mine")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_blank_line_is_reported_and_a_second_header_refused(model, tmp_path):
    rows = "user,item,tags\n1,2,a\n\n1,2,a\n"
    result = CliRunner().invoke(app, ["predict", str(model), str(write(tmp_path, rows))])
    assert "get no prediction. The first is line 3" in result.stderr
    with pytest.raises(ValueError, match="line 5: the header stands here again"):
        invoke(model, write(tmp_path, f"{rows}\ufeff{rows}"))


def test_an_empty_row_that_gets_a_prediction_is_reported(model, tmp_path):
    for rows, is_noted in ("1,2,a\n,,\n", True), ("1,2,a\n,2,\n", False):
        _, notes = command("predict", model, write(tmp_path, "user,item,tags\n" + rows))
        assert ("The first is row 2 of the output" in notes) == is_noted


def test_a_missing_column_is_named(model, tmp_path):
    with pytest.raises(ValueError, match="the file lacks 'item', which the model reads"):
        invoke(model, write(tmp_path, "user,tags\n1,a\n"))


def test_budgets_change_no_prediction(model, log, tmp_path):
    budgets = ["--device-memory=40KB", "--host-memory=1MB", "--disk", tmp_path / "disk"]
    assert predict(model, log, *budgets) == predict(model, log)


def test_a_reader_that_leaves_early_causes_no_error(model, log):
    line = [
        jobs.forked.executable(),
        "-m",
        "heterps",
        "predict",
        model,
        *[log] * 100,
        "--device=cpu",
    ]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readlines(20)[1]) > 0
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
