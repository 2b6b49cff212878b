"""What smaller rows cost a trained model on real logs. With -s, it prints the manual's figures."""

import csv
import gzip

import numpy as np
import pytest
from click_logs import real_data
from small_rows import as_read
from typer.testing import CliRunner

from heterps.checkpoint import table_loader
from heterps.cli import app
from heterps.table.quantize import ROW_DTYPES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]


def run(*arguments):
    line = [*map(str, arguments), "--device", "cpu"]
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def labels_of(path):
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        if path.name.endswith("csv.gz"):
            return np.array([row["label"] == "1" for row in csv.DictReader(file)])
        return np.array([line[0] == "1" for line in file])


def auc(labels, scores):
    """The share of pairs of a click and another row that are in order. A tie counts half."""
    others = np.sort(scores[~labels])
    ranks = [others.searchsorted(scores[labels], side) for side in ("left", "right")]
    return np.mean(ranks) / len(others)


@pytest.mark.parametrize("dim", [16, 64])
@pytest.mark.parametrize("name", ["criteo", "movietweetings"])
def test_int8_rows_cost_under_0_0005_of_test_auc(name, dim, tmp_path, monkeypatch):
    test, train, valid = sorted((real_data() / name).glob("*.gz"))
    run("train", train, "--valid", valid, "--dim", dim, "--out", tmp_path / "model")
    labels, scores = labels_of(test), {}
    for key, dtype in ROW_DTYPES.items():  # Other tests show that a server reads these very values.
        monkeypatch.setattr(table_loader, "stored_cells", lambda v, _, d=dtype: as_read(v, d))
        run("predict", tmp_path / "model", test, "--out", tmp_path / f"{key}.csv")
        scores[key] = np.loadtxt(tmp_path / f"{key}.csv", skiprows=1)
    exact = auc(labels, scores["float32"])
    changes = {key: auc(labels, own) - exact for key, own in scores.items()}
    print(name, dim, f"{exact:.5f}", *(f"{key} {change:+.6f}" for key, change in changes.items()))
    assert exact > 0.7
    assert (scores["int8"] != scores["float32"]).mean() > 0.9
    assert changes["int8"] > -0.0005
