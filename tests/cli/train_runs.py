"""Runs of `heterps train` that save, and what they leave behind."""

import json
import shutil
import signal
import threading
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from helpers import assert_same_bits
from typer import Typer
from typer.testing import CliRunner

import heterps
import heterps.cli
from heterps.cli.train import train
from heterps_trainers.folder import Folder
from heterps_trainers.learner import Learner
from heterps_trainers.models import build_model
from heterps_trainers.record import read_record

# With these, a log of 1,200 rows has 5 steps in an epoch, and is overfitted within a few.
SETTINGS = {"batch_size": 250, "lr": 0.2, "dense_lr": 0.01, "dim": 4}
OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
QUICK = ["--model=lr", "--epochs=1"]

app = Typer()
app.command()(train)


def write_log(path, rows=1200, seed=0, first_item=0):
    """Odd users tend to click. The items are noise."""
    random = np.random.default_rng(seed)
    users, items = random.integers(0, 20, rows), first_item + random.integers(0, 500, rows)
    labels = (users + (random.random(rows) < 0.25)) % 2
    cells = np.stack([labels, users, items, users % 3, items % 5], axis=1)
    np.savetxt(path, cells, "%d,%d,%d,a%d|b%d", header="label,user,item,tags", comments="")
    return path


def run(*arguments, status=0):
    line = ["--device=cpu", *map(str, arguments), "--json"]
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*arguments):
    return json.loads(run(*arguments).stdout) | {"samples_per_s": None}


def refusal(*arguments):
    result = run(*arguments, status=1)
    assert not result.stdout
    return result.stderr.splitlines()[-1]


def command(*arguments):
    """Runs any command in this process. Returns its output and its notes, or raises its error."""
    name, *rest = map(str, arguments)
    line = [name, *["--device=cpu"] * (name in ("predict", "erase")), *rest]
    result = CliRunner().invoke(heterps.cli.app, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout, result.stderr


def quickly(log, *arguments):
    """Trains the smallest model for one epoch, and returns its folder."""
    run(log, *QUICK, *arguments, "--out", out := log.with_name(f"{log.name}-model"))
    return out


def copies_after_each_save(out, *arguments):
    """A save is atomic, so these are all the states that a kill can leave."""
    copies, save = [], heterps.save

    def copied(*positional, **named):
        (future := save(*positional, **named)).result()
        copies.append(shutil.copytree(out, out.with_name(f"copy-{len(copies)}")))
        return future

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heterps, "save", copied)
        return report(*arguments, "--out", out), copies


def wait_for_saves():
    """Lets the run's pending save end, with what follows its commit, but tells the run nothing."""
    for thread in threading.enumerate():
        if thread.name.startswith("heterps-pending-save"):
            thread.join()


def before_step(patch, number, *actions):
    def step(learner, batch, step=Learner.step):
        if learner.progress.steps + 1 == number:
            for action in actions:
                action()
        step(learner, batch)

    patch.setattr(Learner, "step", step)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def progress_in(folder):
    return Folder(folder).newest.progress


def load(path):
    """A checkpoint's model and optimizer."""
    record = read_record(path)
    model = build_model(record.schema, record.config, heterps.Communicator(device="cpu"))
    optimizer = heterps.Optimizer(model, dense=torch.optim.Adam(model.parameters()))
    heterps.load(path, model, optimizer)
    return model, optimizer


def assert_same_run(folder, expected):
    """Both the best epoch and the last state, in all but the time that they took."""
    for paths in ((folder, expected), (Folder(folder).newest_path, Folder(expected).newest_path)):
        states, histories = [], []
        for path in paths:
            model, optimizer = load(path)
            states.append([model.state_dict(), optimizer.state_dict()["state"]])
            progress = read_record(path).progress
            epochs = [replace(epoch, seconds=0) for epoch in progress.epochs]
            histories.append(asdict(replace(progress, epochs=epochs, seconds=0)))
        assert_same_bits(*states)
        assert histories[0] == histories[1]


def signal_in_step(patch, step, number):
    """This process gets a real signal in the middle of a step, counted from 1."""
    before_step(patch, step, lambda: signal.raise_signal(number))
