"""Commands that are killed, or that meet others at work, lose nothing and leave nothing."""

import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from commands import refusal, run, succeed, trained
from file_systems import as_on_nfs
from jobs import Shape

from heterps import TableConfig
from heterps.checkpoint.tools import export

forked = pytest.mark.parametrize("job", [Shape("cpu", "forked", "1x1").param()], indirect=True)
BENCHMARK = ["bench", "checkpoint", "--rows", 100, "--dim", 2, "--device", "cpu"]


def signalled(line, number, call="replace"):
    """Runs a command in a child, which gets the signal ahead of its first such call of `os`."""

    def child():
        for handled in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(handled, signal.SIG_DFL)
        setattr(os, call, lambda *_: os.kill(os.getpid(), number))
        os._exit(run(*line).code)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == (-number if number == signal.SIGKILL else 128 + number)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def kill_and_repeat(job, folder, line, made):
    os.chdir(folder)
    before = contents()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signalled(line, number)
        assert contents() == before
    signalled(line, signal.SIGKILL)
    left = {path for path, data in contents().items() if data} - before.keys()
    assert left
    succeed(*line)
    assert not left & contents().keys()
    assert before.items() <= contents().items()
    assert set(Path().iterdir()) - before.keys() == set(map(Path, made))


@forked
@pytest.mark.parametrize(
    ("line", "made"),
    [(["export", "a", "out"], ["out"]), (["import", "t.npy", "out"], ["out"]), (BENCHMARK, [])],
    ids=["export", "import", "benchmark"],
)
def test_a_signal_cleans_up_at_once_and_a_kill_at_the_next_run(job, line, made, tmp_path):
    trained("a"), np.save("t.npy", np.ones((3, 2), np.float32))
    for prefix in (".heterps-export-", "heterps-bench-"):
        Path(f"{prefix}mine", "files").mkdir(parents=True)
    job.run(kill_and_repeat, folder=tmp_path, line=line, made=made)


def kill_an_export(job, folder, options):
    os.chdir(folder)
    signalled(["export", "a", "out", *options], signal.SIGKILL)


@forked
def test_the_next_export_removes_the_rows_of_a_killed_one(job, tmp_path):
    trained("a")
    job.run(kill_an_export, folder=tmp_path, options=[])
    assert list(Path().glob(".*/**/t.parquet"))
    succeed("export", "a", "out")
    assert sorted(os.listdir()) == ["a", "out"]


@forked
def test_a_kill_between_an_exports_two_renames_loses_no_earlier_export(job, tmp_path):
    trained("a", TableConfig("t", 3), TableConfig("u", 1))
    succeed("export", "a", "out", "--table", "u")
    before = contents()
    job.run(kill_an_export, folder=tmp_path, options=["--force"])
    assert not Path("out").exists()
    assert "exists; replace it with --force" in refusal("export", "a", "out")
    assert contents() == before


def during_the_next_export(patch, action):
    def write(*arguments):
        patch.setattr(export, "_write", original)
        done = original(*arguments)
        action()
        return done

    original = export._write
    patch.setattr(export, "_write", write)


def test_an_export_leaves_the_folder_of_a_running_one(monkeypatch):
    trained("a")
    as_on_nfs(monkeypatch)
    during_the_next_export(monkeypatch, lambda: succeed("export", "a", "second"))
    succeed("export", "a", "first")
    assert os.listdir("first") == os.listdir("second") == ["t.parquet"]


@pytest.mark.parametrize("out", ["out", "out.parquet"])
@pytest.mark.parametrize("exists", [False, True])
def test_an_export_leaves_what_another_has_written_meanwhile(out, exists, monkeypatch):
    def export_another():
        succeed("export", "b", out, "--force")
        other_export.update((path, path.read_bytes()) for path in Path().glob("[!.]*/*.parquet"))
        other_export.update((path, path.read_bytes()) for path in Path().glob("*.parquet"))

    trained("a"), trained("b")
    if exists:
        succeed("export", "a", out)
    other_export = {}
    during_the_next_export(monkeypatch, export_another)
    assert "meanwhile" in refusal("export", "a", out, "--force")
    assert other_export == {path: path.read_bytes() for path in Path().rglob("*.parquet")}


def test_force_replaces_no_file_or_link_of_the_users():
    trained("a")
    Path("clicks.parquet").write_text("mine")
    succeed("export", "a", "out")
    Path("out/link.parquet").symlink_to("t.parquet")
    before = contents()
    assert "is not an export" in refusal("export", "a", "clicks.parquet", "--force")
    assert "is not part of an export" in refusal("export", "a", "out", "--force")
    assert contents() == before


def test_an_import_does_not_remove_its_own_source():
    trained("a")
    Path("a/manifest.json").unlink()
    before, part = contents(), next(Path("a").glob("*/*-rows.safetensors"))
    assert "import to another folder" in refusal("import", part, "a", "--tensor", "vector")
    assert contents() == before
