"""Runs each of examples/, and checks what it prints and what it leaves."""

import ast
import re
from pathlib import Path

import pyarrow.csv
import pytest
from manual import ROOT
from safetensors import safe_open
from sklearn.metrics import roc_auc_score

from heterps_trainers import key_of

pytestmark = pytest.mark.xdist_group("docs")


@pytest.fixture
def week(shell, device):
    def run(name):
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        printed = shell(f"{ROOT}/examples/{name}/week.sh .", **hidden)
        assert re.search(f"^Serving version .* on {device}", Path("server.txt").read_text(), re.M)
        answers = re.findall(r"The server knows Alice: (\w+), and Bob: (\w+)", printed)
        assert answers == [("True", "True"), ("False", "True")]
        return printed

    return run


def stored_keys():
    """Those that have a row in any file, whether or not a manifest lists it."""
    keys = set()
    for path in Path().rglob("*-rows.safetensors"):
        with safe_open(path, "pt") as part:
            keys |= set(part.get_tensor("keys").tolist())
    return keys


@pytest.mark.slow
def test_a_week_with_a_model_of_ones_own(week):
    printed = week("own_model")
    monday, tuesday = map(int, re.findall(r"^(\d+) users", printed, re.M))
    assert 0 < monday < tuesday
    assert min(ast.literal_eval(re.search("rows are on (.*)", printed)[1]).values()) > 0

    alice, keys = 7 * 10**18 + 42, stored_keys()
    assert (alice in keys, alice + 1 in keys, len(keys)) == (False, True, tuesday - 1 + 200)
    assert "user: absent" in printed

    assert float(re.search("Log loss on new rows: (.*)", printed)[1]) < 0.6  # Untrained, 0.693.
    chance = dict(re.findall("Chance that (.*) clicks item 150: (.*)", printed))
    assert chance["Alice"] == chance["a stranger"] != chance["Bob"]


@pytest.mark.slow
def test_a_week_with_the_command(week):
    printed = week("click_logs")
    assert re.findall(r"^versions/\d+-(.*)", printed, re.M) == ["full", "delta", "delta"]
    assert re.search("samples/s on 2 ranks.*disk tier +[1-9]", printed, re.S)
    assert f"user=alice, key {key_of('alice')}: erased" in printed
    logs = [pyarrow.csv.read_csv(f"{day}.csv") for day in ("monday", "tuesday")]
    ids = {key for log in logs for column in ("user", "item") for key in log[column].to_pylist()}
    keys = stored_keys()
    assert keys <= set(map(key_of, ids - {"alice"}))
    assert len(keys) > len(set(logs[0]["user"].to_pylist())) + 200  # Tuesday's are there too.

    clicks = pyarrow.csv.read_csv("friday.csv")["click"]
    assert roc_auc_score(clicks, pyarrow.csv.read_csv("predictions.csv")["probability"]) > 0.75


@pytest.mark.slow
def test_a_model_is_exported_and_then_scores_in_onnxruntime(shell):
    folder = ROOT / "examples/onnx"
    printed = shell(f"python {folder}/export.py && python {folder}/score.py")
    found = re.findall(r"item 10 (.*), item 11 (.*)", printed)
    known, stranger, with_history = ([float(chance) for chance in pair] for pair in found)
    assert known[0] > 0.9 > 0.1 > known[1]
    assert stranger == [0.5, 0.5]
    assert with_history[0] < 0.1 < 0.9 < with_history[1]
