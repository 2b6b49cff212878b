import errno
import json
import os
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import jobs
import pytest
from train_runs import (
    assert_same_run,
    progress_in,
    refusal,
    report,
    run,
    signal_in_step,
    write_log,
)

import heterps
from heterps.cli.sizes import parse_size
from heterps_trainers import run as runs
from heterps_trainers.budgets import Budgets
from heterps_trainers.config import Request, TrainConfig
from heterps_trainers.disk_reservation import temporary_folder
from heterps_trainers.feeding.dataset import Inputs
from heterps_trainers.lockstep import InputError

# Of some 470 rows of 520 bytes, a batch has up to 85. The second epoch is worse than the first.
SETTINGS = {"batch_size": 60, "lr": 0.2, "dense_lr": 0.01, "dim": 64, "epochs": 3, "patience": 1}
OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
UNTIMED = {"samples_per_s": None, "tiers": None}

on_two_ranks = jobs.with_jobs(
    devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"]
)


@pytest.fixture
def disk(tmp_path: Path) -> Path:
    return tmp_path / "disk"


@pytest.fixture
def tight(disk: Path) -> list[object]:
    return ["--device-memory=70KB", "--host-memory=40 KiB", "--disk", disk]


def left_in(disk: Path) -> list[Path]:
    return [path for path in disk.rglob("*") if not path.match("rank[0-9]")]


def fill_the_disk(patch: pytest.MonkeyPatch) -> None:
    def pwrite(*_: object) -> int:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "pwritev", pwrite)


def train_on(job, log: Path, budgets: Budgets, out: Path | None = None):
    request = Request(TrainConfig(**SETTINGS), out=out, budgets=budgets)
    return runs.run_files(Inputs([log], test=[log]), request, job.communicator)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("12 B", 12),
        ("8GB", 8 * 10**9),
        ("1.5gb", 15 * 10**8),
        ("4.35 MB", 4_350_000),
        ("2Tb", 2 * 10**12),
        (".5KiB", 512),
        ("64 gib", 2**36),
        ("3m", 3 * 2**20),
        ("1T", 2**40),
        ("0.001K", 1),
    ],
)
def test_a_size_is_read_exactly(text: str, size: int) -> None:
    assert parse_size("--size", text) == size


@pytest.mark.parametrize(
    "text", ["", "GB", "-1GB", "1.5", "1e9", "8Gi", "8 G B", "1,5GB", "inf", "1PB", "1\u212aB"]
)
def test_a_malformed_size_is_refused(text: str) -> None:
    with pytest.raises(ValueError, match=r"^--size is .*such as 1\.5GB$") as error:
        parse_size("--size", text)
    assert repr(text) in str(error.value)


def test_budgets_change_no_result_and_copy_no_table(
    log: Path, disk: Path, tight: list, monkeypatch: pytest.MonkeyPatch
) -> None:
    expected = report(log, "--test", log, *OPTIONS)
    assert expected["tiers"] is None
    assert expected["best_epoch"] < expected["epochs"]

    (disk / "heterps-best-epoch-killed").mkdir(parents=True)
    monkeypatch.delattr("heterps.table.snapshot.take")
    found = report(log, "--test", log, *OPTIONS, *tight)
    assert found | UNTIMED == expected
    device, host, on_disk = tiers = [found["tiers"][name] for name in ("device", "host", "disk")]
    assert sum(tier["rows"] for tier in tiers) == found["keys"] < 2 * on_disk["rows"]
    assert sum(tier["hit_rate"] for tier in tiers) == pytest.approx(1)
    assert 0 < device["bytes"] <= 70_000
    assert 0 < host["bytes"] <= 40 * 1024
    assert not left_in(disk)


def test_without_a_disk_the_best_epoch_is_in_the_systems_folder(
    log: Path, disk: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    expected, saved, save = report(log, *OPTIONS), [], heterps.save
    disk.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    monkeypatch.setattr(
        heterps, "save", lambda *call, **named: saved.append(call[0]) or save(*call, **named)
    )
    assert report(log, *OPTIONS, "--device-memory=70KB", "--host-memory=1MB") | UNTIMED == expected
    assert {path.parent for path in saved} == {disk}
    assert not left_in(disk)


def test_a_killed_runs_best_epoch_is_removed_and_a_running_ones_is_not(
    log: Path, disk: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    disk.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    line = [str(log), *OPTIONS, "--host-memory=1MB", "--device=cpu"]
    code = f"""
import os, tempfile, heterps.cli
tempfile.tempdir = "{disk}"
heterps.save = lambda *call, save=heterps.save, **_: (save(*call), os.kill(os.getpid(), 9))
heterps.cli.app(["train", *{line}])
"""
    assert jobs.python("-c", code).returncode == -signal.SIGKILL
    (killed,) = disk.glob("*/manifest.json")
    run(*line)
    assert not killed.exists()
    with temporary_folder(None, heterps.Communicator(device="cpu")) as running:
        run(*line, "--disk", disk)
        assert running.exists()
    assert not left_in(disk)


def test_only_a_runs_own_folders_are_removed_from_the_disk(
    log: Path, disk: Path, tight: list
) -> None:
    users = [disk / f"heterps-best-epoch-{name}" for name in ("20261231", "my_notes")]
    for folder in users:
        heterps.save(folder, heterps.Embedding(2, name="a", device="cpu"))
    (users[1] / "notes").touch()
    expected = {path for folder in users for path in (folder, *folder.rglob("*"))}
    run(log, *OPTIONS, "--epochs=1", *tight)
    assert set(left_in(disk)) == expected


def test_the_text_report_shows_the_tiers(log: Path) -> None:
    request = Request(TrainConfig(epochs=1), budgets=Budgets(10**7))
    found = runs.run_files(Inputs([log]), request, heterps.Communicator(device="cpu"))
    size = found.tiers["device"].bytes
    assert found.to_text().splitlines()[-3:] == [
        f"device tier    {found.keys} rows, {size:,} bytes, hit rate 100.0%",
        "host tier      0 rows, 0 bytes, hit rate 0.0%",
        "disk tier      0 rows, 0 bytes, hit rate 0.0%",
    ]


@pytest.mark.parametrize(
    ("budgets", "batches"),
    [
        ([], 0),
        (["--device-memory=1MB"], 0),
        (["--host-memory=1MB"], 0),
        (["--device-memory=150KB", "--host-memory=1MB"], 18),
    ],
)
def test_only_lower_tiers_are_prefetched_from(
    log: Path, budgets: list[str], batches: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    told, prefetch = [], heterps.EmbeddingBagCollection.prefetch
    monkeypatch.setattr(
        heterps.EmbeddingBagCollection, "prefetch", lambda *call: told.append(prefetch(*call))
    )
    run(log, *OPTIONS, "--epochs=1", *budgets)
    assert len(told) == batches


@pytest.mark.parametrize("policies", [[], ["--admit-after=2", "--ttl-steps=12"]])
def test_a_run_resumes_under_other_budgets(
    log: Path, tight: list, policies: list[str], tmp_path: Path
) -> None:
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    arguments = [log, "--test", log, *OPTIONS, *policies, "--resume", "--out"]
    expected = report(*arguments, whole)
    for step, budgets in ((7, tight), (11, []), (23, ["--device-memory=90K", "--host-memory=1M"])):
        with pytest.MonkeyPatch.context() as patch:
            signal_in_step(patch, step, signal.SIGTERM)
            run(*arguments, broken, *budgets, status=143)
        assert progress_in(broken).steps == step
    assert report(*arguments, broken, *tight) | UNTIMED == expected
    assert_same_run(broken, whole)
    assert report(*arguments, broken) == expected


def test_init_loads_a_model_under_other_budgets(log: Path, tight: list, tmp_path: Path) -> None:
    run(log, *OPTIONS, "--epochs=1", "--out", tmp_path / "monday", *tight)
    tuesday = [write_log(tmp_path / "next.csv", seed=1), "--init", tmp_path / "monday", "--out"]
    assert report(*tuesday, tmp_path / "free")["tiers"] is None
    run(*tuesday, tmp_path / "bound", *tight)
    assert_same_run(tmp_path / "bound", tmp_path / "free")


def test_a_signal_leaves_nothing_on_the_disk(
    log: Path, disk: Path, tight: list, monkeypatch: pytest.MonkeyPatch
) -> None:
    signal_in_step(monkeypatch, 20, signal.SIGTERM)
    run(log, *OPTIONS, *tight, status=143)
    assert not left_in(disk)


@pytest.mark.parametrize("option", ["--device-memory", "--host-memory"])
@pytest.mark.parametrize("size", ["lots", "0", "9999999TB"])
def test_a_bad_size_is_named(option: str, size: str) -> None:
    with pytest.raises(ValueError, match=f"^{option} is "):
        run("absent.csv", option, size)


def test_a_bad_disk_is_refused_before_the_rows_are_read(log: Path, disk: Path, tight: list) -> None:
    assert "give --host-memory too" in refusal("absent.csv", "--disk", disk)
    said = refusal("absent.csv", "--host-memory=1MB", "--disk", log)
    assert said.startswith(f"heterps: --disk {log} cannot be used")

    storage = heterps.Storage(2**20, disk=disk)
    other = heterps.HeterComm([heterps.TableConfig("a", 1)], device="cpu", storage=storage)
    (other_best := disk / "heterps-best-epoch-other").mkdir()
    assert refusal("absent.csv", *tight).startswith(f"heterps: --disk {disk} is in use")
    assert other_best.exists()
    other.close()


def test_a_lack_of_room_names_the_options_to_change(
    log: Path, disk: Path, tight: list, monkeypatch: pytest.MonkeyPatch
) -> None:
    said = refusal(log, *OPTIONS, *tight, "--batch-size=500")
    assert f"--device-memory 70000 --host-memory 40960 --disk {disk} has no room" in said
    assert said.endswith("; lower --batch-size, or raise --device-memory")
    said = refusal(log, *OPTIONS, "--device-memory=100KB")
    assert said.endswith("; raise --device-memory, or give --disk DIR")
    said = refusal(log, *OPTIONS, "--device-memory=100KB", "--host-memory=50KB")
    assert said.endswith("; raise --device-memory or --host-memory, or give --disk DIR")
    fill_the_disk(monkeypatch)
    assert refusal(log, *OPTIONS, *tight).endswith("; free some space, or give another --disk")
    assert not left_in(disk)


def test_a_full_disk_under_the_best_epoch_is_named(
    log: Path, disk: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def fsync(_: int) -> None:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    said = refusal(log, *OPTIONS, "--host-memory=10MB", "--disk", disk)
    assert said.startswith(f"heterps: cannot keep the best epoch in {disk}")
    assert not left_in(disk)


def _train_with_and_without_budgets(job, log: Path, folder: Path) -> None:
    budgets = Budgets(40_000, 15_000, folder / "disk")
    expected = train_on(job, log, Budgets(), folder / "free")
    assert expected.best_epoch < expected.epochs
    for out in (None, folder / "bound"):
        found = train_on(job, log, budgets, out)
        assert replace(found, **UNTIMED) == replace(expected, **UNTIMED)
        tiers = json.loads(found.to_json())["tiers"]
        assert sum(tier["rows"] for tier in tiers.values()) == found.keys
        assert tiers["disk"]["rows"] > found.keys / 2


@on_two_ranks
def test_budgets_change_no_result_on_two_ranks(job, log: Path, tmp_path: Path) -> None:
    job.run(_train_with_and_without_budgets, log=log, folder=tmp_path)
    assert_same_run(tmp_path / "bound", tmp_path / "free")
    assert not left_in(tmp_path / "disk")


def _fail_on_the_second_rank(job, log: Path, disk: Path) -> None:
    is_second, fine = job.communicator.rank == 1, Budgets(40_000, 15_000, disk)
    for bad, words in (
        (replace(fine, disk=log), "cannot be used"),
        (replace(fine, device_memory=5_000), "lower --batch-size"),
    ):
        with pytest.raises(InputError, match=words):
            train_on(job, log, bad if is_second else fine)
    with pytest.MonkeyPatch.context() as patch:
        if is_second:
            patch.setattr(Path, "is_dir", lambda path: "best" not in path.name and path.exists())
        with pytest.raises(InputError, match=r"not all ranks see .* give --out or --disk"):
            train_on(job, log.with_name("absent.csv"), fine)
    if is_second:
        fill_the_disk(job.patch)
    with pytest.raises(InputError, match="free some space"):
        train_on(job, log, fine)


@on_two_ranks
def test_one_ranks_trouble_stops_all_alike(job, log: Path, disk: Path) -> None:
    job.run(_fail_on_the_second_rank, log=log, disk=disk)
    assert not left_in(disk)


def test_two_ranks_report_a_batch_that_is_too_large_once(log: Path, tight: list) -> None:
    arguments = [log, *OPTIONS, *tight, "--batch-size=1000", "--device=cpu"]
    result = jobs.launch("torchrun", 2, "-m", "heterps", "train", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    (said,) = (line for line in result.stderr.splitlines() if "heterps: " in line)
    assert said.endswith("; lower --batch-size, or raise --device-memory")
    assert result.stderr.count("Traceback") <= 1  # That one is torchrun's own.
