import json
import re

import pytest
import torch
from typer.testing import CliRunner

import heterps
from heterps.backend import backend_for
from heterps.bench.timing import WrongAnswerError
from heterps.cli import app
from heterps.table.tiers.host_slots import HostSlots

pytestmark = pytest.mark.usefixtures("threads")


def invoke(command, status=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


@pytest.mark.slow
def test_bench_footprint_counts_the_index_and_the_headroom(device):
    command = f"bench footprint --dim 4 --rows 20000 --device {device} --json"
    (result,) = json.loads(invoke(command))["results"]
    assert result["bytes_a_row"] - result["of_which_headroom"] > 24 + 4 + 2
    assert result["of_which_headroom"] > 0


def test_bench_table_runs_at_half_load(device):
    (result,) = json.loads(invoke(f"bench table --dim 16 --rows 4000 --device {device} --json"))[
        "results"
    ]
    assert (result["dim"], result["keys_a_call"], result["load_factor"]) == (16, 125, 0.5)
    text = invoke(f"bench table --dim 16 --rows 4000 --device {device} --dtype int8 --dtype int4")
    assert all(word in text for word in ("assign new", "float32", "int8", "int4"))


def test_bench_retrieval_times_only_right_answers(device, monkeypatch):
    monkeypatch.setattr("heterps.bench.retrieval._SAMPLES", 2)
    command = f"bench retrieval --rows 3000 --dim 16 --k 5 --queries 9 --device {device} --json"
    report = json.loads(invoke(command))
    calls = [result["call"] for result in report["results"]]
    assert calls == ["top_k, 9 queries", "sample, power 0", "sample, power 0.75"]
    top_k = heterps.HashTable.top_k
    monkeypatch.setattr(heterps.HashTable, "top_k", lambda t, queries, k: top_k(t, -queries, k))
    with pytest.raises(WrongAnswerError, match="top_k's"):
        invoke(command)


def test_bench_checkpoint_reports_shares_and_leaves_nothing(device, tmp_path, monkeypatch):
    monkeypatch.setattr("heterps.bench.checkpoint._BLOCK_BYTES", 2**16)
    command = f"bench checkpoint --disk {tmp_path} --rows 3000 --dim 4 --device {device} --json"
    (result,) = json.loads(invoke(command))["results"]
    assert 3000 * (8 + 4 * 4 + 4) < result["bytes"] < 90_000
    assert result["load_share"] == pytest.approx(result["load"] / result["disk_read"])
    monkeypatch.setattr(heterps, "load", lambda path, table: None)
    with pytest.raises(WrongAnswerError, match="differs"):
        invoke(command)
    assert not list(tmp_path.iterdir())


def test_bench_background_save_checks_the_moment_and_leaves_nothing(device, tmp_path, monkeypatch):
    monkeypatch.setattr("heterps.bench.background_save._ROUNDS", 1)
    command = f"bench background-save --disk {tmp_path} --rows 300 --dim 4 --device {device} --json"
    (result,) = json.loads(invoke(command))["results"]
    assert result["stall_share"] == pytest.approx(result["stall"] / result["blocking_save"])
    assert result["speed_lost"] == pytest.approx(1 - result["step_alone"] / result["step_beside"])
    save = heterps.save
    monkeypatch.setattr(  # The blocking save, from before the steps, stays in place.
        heterps, "save", lambda path, model, **how: save(f"{path}{'2' * len(how)}", model, **how)
    )
    with pytest.raises(WrongAnswerError, match="the saved rows"):
        invoke(command)
    assert not list(tmp_path.iterdir())


def test_doctor_names_the_backend_and_versions():
    report = json.loads(invoke("doctor --json"))
    assert report["backend"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert report["versions"]["heterps"] == heterps.__version__
    assert report["problem"] is None


def test_doctor_tries_the_host_tier_and_tells_of_its_fallback(monkeypatch):
    def refuse(*_):
        raise heterps.BackendError("CUDA_ERROR_NOT_PERMITTED")

    monkeypatch.setattr(type(backend_for(None).runtime), "numa_refusal", lambda _: "a refusal")
    report = json.loads(invoke("doctor --json"))
    assert report["problem"] is None
    assert re.search(r"\(a refusal\).*--cap-add SYS_NICE", report["note"])
    monkeypatch.setattr(HostSlots, "__init__", refuse)
    assert re.search("host tier on .* failed: CUDA_ERROR_NOT_PERMITTED", invoke("doctor", status=1))


def test_doctor_says_what_a_gpu_lacks(gpu_without_cupy):
    text = invoke("doctor", status=1)
    assert "A card, sm_90, 16 GiB" in text
    assert "pip install" in text
