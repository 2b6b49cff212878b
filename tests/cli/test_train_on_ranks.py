import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jobs
import numpy as np
import pytest
import torch
from click_logs import real_data
from typer import Typer
from typer.testing import CliRunner

import heterps
from heterps.cli.train import train
from heterps_trainers.config import MODEL_NAMES, Request, TrainConfig
from heterps_trainers.feeding.dataset import Inputs
from heterps_trainers.lockstep import InputError
from heterps_trainers.run import run_demo, run_files

COUNTS = ("features", "rows", "positives", "held_out_rows", "keys", "epochs", "best_epoch")
SCORES = ("valid_auc", "valid_logloss", "test_auc", "test_logloss")

needs_mpi = pytest.mark.skipif(not jobs.has_mpi(), reason="needs Open MPI")


def alone(*arguments: object) -> dict:
    app = Typer()
    app.command()(train)
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def launch(launcher: str, ranks: int, *arguments: object) -> subprocess.CompletedProcess[str]:
    return jobs.launch(launcher, ranks, "-m", "heterps", "train", "--json", *arguments)


def assert_same_as_alone(launcher: str, ranks: int, *arguments: object, within: float) -> dict:
    expected, result = alone(*arguments), launch(launcher, ranks, *arguments)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["ranks"] == ranks
    assert [found[name] for name in COUNTS] == [expected[name] for name in COUNTS]
    assert [found[name] for name in SCORES] == pytest.approx(
        [expected[name] for name in SCORES], abs=within
    )
    assert result.stderr.count("epoch 1:") == 1
    assert "state_dict" not in result.stderr
    return found


def write_log(path: Path, rows: int) -> Path:
    """Odd users tend to click. The items are noise, so a model soon overfits and stops early."""
    random = np.random.default_rng(rows)
    users, items = random.integers(0, 20, rows), random.integers(0, 500, rows)
    labels = (users + (random.random(rows) < 0.25)) % 2
    cells = np.stack([labels, users, items, users % 3, items % 5], axis=1)
    np.savetxt(path, cells, "%d,%d,%d,a%d|b%d", header="label,user,item,tags", comments="")
    return path


def generated_run(folder: Path) -> list[object]:
    """One file has one row, and so has each epoch's last batch: 1,153 = 9 * 128 + 1."""
    files = [write_log(folder / f"{rows}.csv", rows) for rows in (701, 1, 579)]
    return [*files, "--test", write_log(folder / "test.csv", 500), "--batch-size", 128, "--lr", 0.1]


def test_two_tasks_of_srun_learn_what_one_does(tmp_path: Path) -> None:
    assert_same_as_alone("srun", 2, *generated_run(tmp_path), "--device", "cpu", within=1e-5)


def test_two_ranks_under_torchrun_learn_what_one_does(tmp_path: Path, device: str) -> None:
    arguments = [*generated_run(tmp_path), "--device", device]
    found = assert_same_as_alone("torchrun", 2, *arguments, within=1e-4)
    assert torch.device(found["device"]).type == device
    assert (found["rows"], found["held_out_rows"]) == (1281, 128)
    assert found["best_epoch"] < found["epochs"]


def test_the_custom_allreduce_learns_what_one_rank_does(tmp_path: Path, device: str) -> None:
    arguments = [*generated_run(tmp_path), "--device", device, "--allreduce", "custom"]
    assert_same_as_alone("torchrun", 2, *arguments, within=1e-4)


@jobs.on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_the_custom_allreduce_runs_only_if_asked_for(job) -> None:
    calls, all_reduce = [], heterps.CustomAllreduce.all_reduce
    job.patch.setattr(
        heterps.CustomAllreduce, "all_reduce", lambda *call: calls.append(all_reduce(*call))
    )
    for config in (TrainConfig(), TrainConfig(allreduce="custom")):
        run_demo(Request(replace(config, epochs=1, batch_size=2**15)), job.communicator)
        assert bool(calls) == (config.allreduce == "custom")


def _learn_each_model(job, log: Path) -> list[tuple[float, float]]:
    scores = []
    for name in MODEL_NAMES:
        request = Request(TrainConfig(name, epochs=2, batch_size=128, shuffle_rows=300))
        found = run_files(Inputs([log]), request, job.communicator)
        scores.append((found.valid_auc, found.valid_logloss))
    return scores


@jobs.with_jobs(layouts=["1x3"], routes=["direct"], launchers=["torchrun"])
def test_every_model_learns_a_streamed_log_as_on_one_rank(job, tmp_path: Path) -> None:
    log = write_log(tmp_path / "log.csv", 1300)
    one = SimpleNamespace(communicator=heterps.Communicator(device="cpu"))
    found = job.run(_learn_each_model, log=log)[0]
    np.testing.assert_allclose(found, _learn_each_model(one, log), atol=1e-3)


@jobs.on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_ranks_notice_labels_of_three_kinds_that_none_sees_alone(job) -> None:
    with tempfile.NamedTemporaryFile("w") as log:
        print("label,a\n0,x\n-1,y\n1,z", file=log, flush=True)
        with pytest.raises(InputError, match="line 3: column 'label' holds -1, and elsewhere 0"):
            run_files(Inputs([Path(log.name)]), Request(), job.communicator)


def test_an_unknown_allreduce_is_named() -> None:
    with pytest.raises(ValueError, match="allreduce is 'ring'; it must be 'torch' or 'custom'"):
        alone("--demo", "--allreduce", "ring")


@needs_mpi
def test_three_ranks_under_mpirun_learn_what_one_does(tmp_path: Path) -> None:
    assert_same_as_alone("mpirun", 3, *generated_run(tmp_path), "--device", "cpu", within=1e-4)


def test_a_rank_may_hold_no_rows_at_all(tmp_path: Path, device: str) -> None:
    log = write_log(tmp_path / "log.csv", 1)
    arguments = [log, "--valid", log, "--test", log, "--epochs", 3, "--device", device]
    assert assert_same_as_alone("torchrun", 2, *arguments, within=1e-4)["rows"] == 1


@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("mpirun", marks=needs_mpi)])
def test_a_bad_row_on_one_rank_is_reported_once(tmp_path: Path, launcher: str) -> None:
    log = tmp_path / "log.csv"
    log.write_text("label,user\n1,a\n4,b\n0,c\n")
    result = launch(launcher, 2, log, "--device", "cpu")
    assert (result.returncode, result.stdout) == (1, "")
    (said,) = (line for line in result.stderr.splitlines() if "heterps: " in line)
    assert said.startswith(f"heterps: {log}, line 3: column 'label' holds '4', but a label must")
    # torchrun prints a traceback of its own whenever a rank fails.
    assert result.stderr.count("Traceback") <= (launcher == "torchrun")


@pytest.mark.slow
def test_two_ranks_learn_a_real_log_as_one_does(device: str) -> None:
    log, valid, test = (
        Path(real_data(), "movietweetings", f"{part}.csv.gz") for part in ("train", "valid", "test")
    )
    arguments = [log, "--valid", valid, "--test", test, "--device", device]
    assert assert_same_as_alone("torchrun", 2, *arguments, within=0.005)["test_auc"] >= 0.80
