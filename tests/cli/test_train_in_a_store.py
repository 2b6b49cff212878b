"""`heterps train`, `heterps erase` and `heterps_trainers.load` with folders in a bucket."""

import signal
from pathlib import Path

import pytest
from object_store import SECRET, USER
from store_proxy import Proxy
from train_runs import (
    OPTIONS,
    QUICK,
    assert_same_run,
    before_step,
    command,
    load,
    progress_in,
    refusal,
    report,
    run,
    signal_in_step,
    wait_for_saves,
    write_log,
)

import heterps
import heterps_trainers
from heterps_trainers import plot
from heterps_trainers.record import read_record

ONE_EPOCH = [*OPTIONS, "--epochs=1", "--save-every=2"]


def objects_in(path) -> dict:
    return {file: file.read_bytes() for file, stat in path.listing(recursive=True).items() if stat}


def names_in(path) -> set[str]:
    """Those of the objects outside the parts folders."""
    keys = (file.key.removeprefix(f"{path.key}/") for file in objects_in(path))
    return {key for key in keys if "parts-" not in key}


def test_a_run_resumes_to_the_bit_and_shows_and_stores_no_credentials(
    bucket, log: Path, tmp_path: Path, monkeypatch
) -> None:
    arguments, out = [log, *OPTIONS, "--patience=1", "--save-every=4", "--out"], bucket.path / "out"
    expected = report(*arguments, tmp_path / "whole")
    with monkeypatch.context() as patch:
        signal_in_step(patch, 7, signal.SIGTERM)
        said = run(*arguments, bucket.url("out"), status=143).output
    assert f"The run is saved in {bucket.plain_url('out')}, at step 7" in said
    said += refusal(*arguments, bucket.url("out"), "--resume", "--lr=0.5")
    assert f"with --init {bucket.plain_url('out')} and another --out" in said
    assert report(*arguments, bucket.url("out"), "--resume") == expected
    assert_same_run(out, tmp_path / "whole")
    assert names_in(out) == {
        "manifest.json",
        "latest/manifest.json",
        "metrics.jsonl",
        "schema.toml",
    }
    assert len((out / "metrics.jsonl").read_bytes().splitlines()) == expected["epochs"]
    stored = said.encode() + b"".join(objects_in(out).values())
    assert SECRET.encode() not in stored
    assert USER.encode() not in stored

    rows = {"user": [1, 2], "item": 3, "tags": "a1"}
    with (
        heterps_trainers.load(bucket.url("out")) as model,
        heterps_trainers.load(tmp_path / "whole") as local,
    ):
        assert (model.predict(rows)["probability"] == local.predict(rows)["probability"]).all()


def test_a_second_day_follows_in_place_and_an_erasure_leaves_no_copy(bucket, log: Path) -> None:
    out, published = bucket.path / "out", bucket.path / "published"
    places = ["--out", bucket.url("out"), "--publish", bucket.url("published")]
    run(log, *ONE_EPOCH, *places)
    run(write_log(log, seed=1), "--init", bucket.url("out"), "--save-every=2", *places)
    assert not objects_in(out / "latest")
    assert names_in(published) == {
        f"{name}/manifest.json" for name in ("000001-full", "000002-delta", "000003-delta")
    }
    before = {*objects_in(bucket.path)}
    assert "erased" in command("erase", bucket.url("out"), "user=7", *places[2:])[0]
    assert {file.name for file in before & {*objects_in(bucket.path)}} == {
        "manifest.json",
        "metrics.jsonl",
        "schema.toml",
    }
    assert [path.name for path in published.iterdir()] == ["000004-full", "000005-delta"]
    for path in (out, published / "000004-full"):
        with heterps_trainers.load(path) as model:
            users = model.module.embeddings.comm.keys("user").tolist()
        assert users == [*range(7), *range(8, 20)]


def test_an_erasure_passes_over_the_empty_folders_of_a_killed_one(bucket, log: Path) -> None:
    """SeaweedFS lists them for a while, and says that they do not exist."""
    places = [bucket.url("out"), "--publish", bucket.url("published")]
    run(log, *ONE_EPOCH, "--out", *places)
    with Proxy(bucket) as proxy:
        proxy.serve(lambda r: (200, {}, b"") if r.target.endswith("/") else r.send())
        for name in ("000000-full", f"000001-full/parts-{'0' * 32}"):
            (last := heterps.as_path(proxy.url(f"published/{name}/draft"))).write_bytes(b"")
            last.unlink()
    assert "erased" in command("erase", *places, "user=7")[0]


def test_an_erasure_says_that_a_bucket_with_versioning_keeps_the_rows(bucket, log: Path) -> None:
    def with_version(request):
        status, headers, body = request.send()
        return status, headers | {"x-amz-version-id": "1"}, body

    run(log, *QUICK, "--out", bucket.url("out"))
    with Proxy(bucket) as proxy:
        proxy.serve(with_version)
        with pytest.raises(ValueError, match="keeps old versions of its objects"):
            command("erase", proxy.url("out"), "user=7")
    assert "had no row" in command("erase", bucket.url("out"), "user=7")[0]


def test_a_picture_is_drawn_again_but_the_users_files_stay(bucket, log: Path, monkeypatch) -> None:
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("heterps_trainers.run.draw", plot.draw)
    pictures = set()
    for epochs in (1, 2):
        run(log, *QUICK, "--epochs", epochs, "--resume", "--out", bucket.url())
        pictures.add((bucket.path / "metrics.png").read_bytes())
    assert len(pictures) == 2
    (bucket.path / "metrics.jsonl").write_bytes(b"mine")
    assert "is not as `heterps train` writes it" in refusal(log, "--resume", "--out", bucket.url())


@pytest.mark.parametrize(
    ("folder", "step", "goes_on"),
    [("", 3, False), ("", 5, False), ("latest", 3, False), ("latest", 5, True)],
    ids=["best, then latest", "best twice", "latest twice", "latest, then best"],
)
def test_what_another_run_saves_meanwhile_is_neither_replaced_nor_removed(
    bucket, log: Path, tmp_path: Path, monkeypatch, folder: str, step: int, goes_on: bool
) -> None:
    run(log, *QUICK, "--out", other := tmp_path / "other")
    before_step(monkeypatch, step, wait_for_saves, lambda: bucket.upload(other, folder))
    if goes_on:
        run(log, *ONE_EPOCH, "--out", bucket.url())
    else:
        with pytest.raises(heterps.CheckpointError, match="since this one opened it"):
            run(log, *ONE_EPOCH, "--out", bucket.url())
    assert read_record(bucket.path / folder) == read_record(other)
    load(bucket.path / folder)
    if not folder:  # No later save names a best epoch that has gone.
        assert progress_in(bucket.path / "latest").steps == step - 1


def test_places_that_cannot_be_used_are_refused_before_the_reading(bucket, log: Path) -> None:
    out = bucket.url("out")
    said = refusal("absent.csv", "--out", bucket.url("out", secret="wrong-secret"))
    assert f"cannot save to {bucket.plain_url('out')}" in said
    said += refusal("absent.csv", "--out", out, "--publish", bucket.plain_url("out/latest"))
    assert "is a checkpoint's folder" in said
    said += run("absent.csv", "--host-memory=1MB", "--disk", out, status=2).output
    assert "give a local path" in said
    assert not any(secret in said for secret in (SECRET, "wrong-secret"))
    assert not objects_in(bucket.path)
