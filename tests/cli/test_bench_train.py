import json
from types import SimpleNamespace

import jobs
import pytest
from typer.testing import CliRunner

from heterps.cli import app


def bench(*arguments):
    line = ["bench", "train", *map(str, arguments), "--json"]
    return json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)


@pytest.mark.slow
def test_both_formats_train_the_same_model_and_leave_no_file(tmp_path, device, monkeypatch):
    forks = SimpleNamespace(get_context=lambda _: jobs.forked.context())
    monkeypatch.setattr("heterps.bench.new_process.multiprocessing", forks)
    found = bench(
        f"--disk={tmp_path}", "--rows=20000", "--hidden=16", "--batch-size=128", "--device", device
    )
    runs = [(result["format"], result["rows"]) for result in found["results"]]
    assert runs == [(format, rows) for rows in (2000, 20_000) for format in ("parquet", "text")]
    *_, parquet, text = found["results"]
    assert parquet["keys"] == text["keys"] > 20_000
    assert 0 < text["samples_per_s"] < text["epoch_samples_per_s"]
    assert text["host_mb"] > text["table_mb"] > 0
    assert not list(tmp_path.iterdir())


def test_an_unknown_format_is_named():
    with pytest.raises(ValueError, match="--format is 'csv'; it must be parquet or text"):
        bench("--format=csv")
