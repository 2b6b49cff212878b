"""More of what the format can hold, stored for every later version to open.

`python THIS_FILE FOLDER` writes "served", with each rule and dtype and a server's receipts, and
"imported", which has no rule. variety.safetensors has what they held, and held after one more step.
"""

import contextlib
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint.reader import open_checkpoint
from heterps.checkpoint.tools.sources import import_files
from heterps.checkpoint.tools.verify import problems_of
from heterps.serving.catalog import Catalog
from heterps.serving.checkpoint_manager import CheckpointManager
from heterps.serving.metrics import Metrics
from heterps.serving.requests import Write
from heterps.serving.settings import Settings
from heterps.serving.tables import Tables
from heterps.table.config import counts_clicks, vector_width

V1 = Path(__file__).parent / "stored" / "v1"
TABLES = [
    TableConfig("sgd", 2, rule=rules.SGD(), dtype=torch.float16, init=heterps.Constant(0.5)),
    TableConfig("adagrad", 2, rule=rules.Adagrad(), pooling="mean", padding_key=-5),
    TableConfig("row/wise €", 2, rule=rules.RowWiseAdagrad(), features=["a", "b"]),
    TableConfig("adam", 2, rule=rules.Adam(), init=heterps.Normal(0.25, 2.0)),
    TableConfig("ftrl", 2, rule=rules.Ftrl(l1=0.5)),
    *(
        TableConfig(f"ctr {optimizer}", 2, rule=rules.Ctr(optimizer=optimizer, embedx_threshold=1))
        for optimizer in ("adagrad", "adam", "shared_adam")
    ),
]
KEYS = torch.tensor([0, -1, -(2**63), 2**63 - 1, 2**53 + 1])
MATRIX = torch.arange(6).view(3, 2).half() / 4
EXTRA = [{1}, frozenset({2}), Counter({3: 4}), np.arange(2, dtype=np.uint16), np.float32(0.5)]
EXTRA += [float("nan"), float("-inf"), torch.tensor([1j]), torch.tensor(True)]


def build(device="cpu", seed=0):
    return heterps.EmbeddingBagCollection(TABLES, device=device, seed=seed)


def step(model, keys):
    keys = keys.to(model.device)
    for config in TABLES:
        ramp = torch.arange(len(keys) * vector_width(config), device=keys.device).view(
            len(keys), -1
        )
        click = {"click": (keys % 2).float()} if counts_clicks(config) else {}
        model.comm.push_sparse(config.name, keys, (ramp % 7 - 3) / 4, **click)


def states(model):
    """The step brings a new key, so it also shows the seeds."""
    before = {f"before.{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    step(model, torch.cat([KEYS, torch.tensor([9])]))
    return before, {f"after.{name}": tensor for name, tensor in model.state_dict().items()}


def erasure():
    return Write("erase", "adam", {"KEYS": KEYS[:1].numpy()}, (1, 2), writer="w", sequence=7)


@contextlib.contextmanager
def writable_server(path):
    settings = Settings([path], writable=True)
    with heterps.Communicator(device="cpu", rings=0) as job:
        tables = Tables(settings, job)
        manager = CheckpointManager(settings, tables, metrics := Metrics(tables))
        with contextlib.closing(manager):
            manager.load()
            yield manager, metrics


def test_the_stored_tables_have_every_rule_and_dtype_of_the_first_version():
    with open_checkpoint(V1 / "served") as served, open_checkpoint(V1 / "base") as base:
        tables = served.manifest.tables + base.manifest.tables
        assert list(Catalog(served, "all", writable=True).tables.values()) == TABLES
    assert len({(table.rule["name"], table.rule.get("optimizer")) for table in tables}) == 8
    assert {table.dtype for table in tables} == {"float32", "float16", "bfloat16"}
    names = "served", "imported", "base", "delta1", "delta2", "full", "delta2"
    assert problems_of([V1 / name for name in names]) == []


def test_each_rule_goes_on_from_its_stored_state(device):
    model = build(device, seed=1)
    assert repr(heterps.load(V1 / "served", model)) == repr(EXTRA)
    expected = safetensors.torch.load_file(V1 / "variety.safetensors")
    before, after = states(model)
    assert before.keys() | after.keys() == expected.keys()
    for found, tolerance in ((before, {"rtol": 0, "atol": 0}), (after, {})):
        wanted = {name: expected[name] for name in found}
        torch.testing.assert_close(found, wanted, check_device=False, **tolerance)


@pytest.mark.parametrize("rule", [rules.SGD(), rules.Ftrl()], ids=["SGD", "Ftrl"])
def test_a_stored_import_loads_into_any_rule(device, rule):
    comm = heterps.HeterComm([TableConfig("words", 2, rule=rule)], device=device)
    heterps.load(V1 / "imported", comm)
    values, found = comm.find("words", torch.arange(4, device=device))
    assert (values[:3].tolist(), found.tolist()) == (MATRIX.tolist(), [True] * 3 + [False])


def test_a_stored_idempotency_log_still_tells_a_retry(tmp_path):
    with writable_server(shutil.copytree(V1 / "served", tmp_path / "served")) as (manager, metrics):
        manager.write(erasure())
    assert metrics.repeated_writes == 1


def write(folder):
    model = build()
    step(model, KEYS), step(model, KEYS[1:])
    heterps.save(folder / "served", model, extra=EXTRA)
    with writable_server(folder / "served") as (manager, _):
        manager.write(erasure())
        assert isinstance(manager.save().result(), str)
    model.comm.erase("adam", KEYS[:1])
    before, after = states(model)
    safetensors.torch.save_file(before | after, folder / "variety.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        np.save(source := Path(scratch, "words.npy"), MATRIX.numpy())
        options = {"kind": None, "name": None, "padding_key": None, "force": False}
        import_files([source], folder / "imported", print, {}, **options)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
