"""The checkpoint commands do with URLs what they do with folders."""

import gc
import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import refusal, run, succeed, train, trained
from object_store import SECRET, USER

import heterps
from heterps import StorePath, TableConfig
from heterps.checkpoint.manifest import read_manifest
from heterps.checkpoint.tools.erase_keys import erase_keys

CONFIGS = TableConfig("t", 3), TableConfig("u", 1)


def names_in(folder):
    return [path.name for path in folder.iterdir()]


def test_reading_commands_print_what_they_print_for_folders(bucket):
    comm = trained("base", *CONFIGS)
    train(comm, CONFIGS[0], [7, 99])
    heterps.save_delta("delta", comm)
    shutil.copytree("base", "bad")
    (part, *_) = Path("bad").glob("parts-*/table0*")
    part.write_bytes(part.read_bytes()[::-1])
    bucket.upload(Path(), "")
    for line in (
        "inspect @base",
        "inspect @delta --key 99",
        "inspect @base --id 7",
        "verify @base @delta @bad",
        "diff @base @delta",
        "diff @base @base --a-delta @delta --b-delta @delta",
    ):
        local = run(*line.replace("@", "").split())
        remote = run(*(bucket.url(word[1:]) if "@" in word else word for word in line.split()))
        assert local.out
        assert remote._replace(out=remote.out.replace(bucket.plain_url(), "")) == local


def test_an_export_comes_back_and_replaces_only_an_export(bucket):
    trained(base := bucket.url("base"), *CONFIGS)
    for name in ("out", "one.parquet"):
        line = ["export", base, bucket.url(name), *["--table=u"] * (name != "out")]
        succeed(*line)
        assert "exists; replace it with --force" in refusal(*line)
    succeed("import", bucket.url("out"), bucket.url("copy"))
    succeed("diff", base, bucket.url("copy"))
    assert "holds a checkpoint" in refusal("import", bucket.url("out"), bucket.url("copy"))
    succeed("import", bucket.url("one.parquet"), bucket.url("copy"), "--force")

    succeed("export", base, bucket.url("out"), "--force", "--table=u")
    assert names_in(bucket.path / "out") == ["u.parquet"]
    (bucket.path / "out/mine.parquet").write_bytes(b"mine")
    assert "is not part of an export" in refusal("export", base, bucket.url("out"), "--force")
    mine = bucket.url("out/mine.parquet")
    assert "is not an export" in refusal("export", base, mine, "--force", "--table=u")
    assert os.listdir() == []


def test_an_export_that_stops_between_two_tables_is_not_imported(bucket, monkeypatch):
    def upload_one(path, source):
        if path.name == "u.parquet":
            raise OSError("the store has gone")
        upload(path, source)

    trained("base", *CONFIGS)
    upload, out = StorePath.upload, bucket.url("out")
    with monkeypatch.context() as patch:
        patch.setattr(StorePath, "upload", upload_one)
        assert "the store has gone" in refusal("export", "base", out)
    assert "has not finished" in refusal("import", out, "copy")
    succeed("export", "base", out, "--force")
    assert names_in(bucket.path / "out") == ["t.parquet", "u.parquet"]


def test_an_interrupted_upload_leaves_the_older_object(bucket):
    class Interrupted:
        pieces = iter([b"new"])

        def read(self, count):
            for piece in self.pieces:
                return piece
            raise KeyboardInterrupt

    (path := bucket.path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        path.upload(Interrupted())
    gc.collect()
    assert path.read_bytes() == b"old"


def test_matrices_keys_and_paddle_models_are_imported_from_objects(bucket):
    matrix = torch.arange(6.0).view(3, 2)
    np.save("m.npy", matrix.numpy()), torch.save(matrix, "m.pt")
    Path("keys").write_text("5\n9\n2\n")
    Path("paddle").mkdir()
    Path("paddle/_SUCCESS").write_text("done")
    for number in (1, 2):
        line = f"{number} 0 0 1 0 0.5 0.1 3 2 0.2 0.25 0.75\n"
        Path(f"paddle/part-{number}.gz").write_bytes(gzip.compress(line.encode()))
    bucket.upload(Path(), "")
    for first, *keys in (["m.npy", "keys"], ["m.pt"], ["paddle"]):
        for out, named in (("local", str), ("remote", bucket.url)):
            succeed("import", named(first), out, "--force", *(f"--keys={named(k)}" for k in keys))
        succeed("diff", "local", "remote")


def test_erased_keys_leave_the_bucket_with_what_a_killed_save_has_left(bucket):
    trained("a")
    shutil.copytree(Path("a", read_manifest(Path("a")).folder), Path("a", "parts-" + "0" * 32))
    bucket.upload(Path("a"), "a")
    for key in (1234, 7):
        erase_keys(folder := bucket.path / "a", {"t": torch.tensor([key])})
        assert names_in(folder) == ["manifest.json", read_manifest(folder).folder]
    assert "t: absent" in succeed("inspect", bucket.url("a"), "--key=7").out


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("URL", "No such command"),
        ("inspect a URL", "unexpected extra argument"),
        ("inspect a --table URL", "takes no URL"),
        ("erase a URL", "takes no URL"),
        ("predict a b --disk URL", "give a local path"),
        ("serve a --token-file URL", "give a local path"),
        ("serve a --tls-cert URL --tls-key b", "give a local path"),
        ("serve a --tls-cert b --tls-key URL", "give a local path"),
        ("bench show a --plot URL", "give a local path"),
        ("export a URL&stray", "?name=value&name=value at the end"),
    ],
)
def test_a_url_in_the_wrong_place_is_refused_without_its_secrets(line, problem):
    url = f"s3://{USER}:{SECRET}@bucket/a?endpoint_override=127.0.0.1:1&session_token=TOKEN"
    done = run(*line.replace("URL", url).split())
    assert problem in done.err
    assert not any(secret in done.out + done.err for secret in (USER, SECRET, "TOKEN"))
    assert os.listdir() == []


def test_a_web_address_may_be_an_id():
    assert "no checkpoint at a" in run("inspect", "a", "--id", "https://site:443/@name").err
