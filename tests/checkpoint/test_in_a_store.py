"""Checkpoints in an S3 store on loopback."""

import pytest
from checkpoint_helpers import Training, assert_alike, refused

import heterps


def names_in(folder):
    return [entry.name.partition("-")[0] for entry in folder.iterdir()]


def test_a_checkpoint_and_its_delta_load_from_a_bucket_and_from_a_copy(bucket, tmp_path):
    saved = Training("cpu")
    for steps in (range(2), range(2, 4)):
        saved.train(steps)
        heterps.save(bucket.url("base"), saved.model, saved.optimizer, extra=steps.stop)
    saved.train(range(4, 6))
    heterps.save_delta(bucket.plain_url("delta"), saved.model, saved.optimizer)
    assert names_in(bucket.path / "base") == ["manifest.json", "parts"]
    assert heterps.read_extra(bucket.plain_url("base")) == 4

    bucket.download("base", tmp_path / "base")
    bucket.upload(tmp_path / "base", "copy")
    for base in (bucket.url("base"), (tmp_path / "base").as_uri(), bucket.path / "copy"):
        loaded = Training("cpu", seed=1)
        for path in (base, bucket.url("delta")):
            heterps.load(path, loaded.model, loaded.optimizer)
        assert_alike(loaded, saved)


@pytest.fixture(params=["disk", "store"])
def folder(request, tmp_path):
    return (tmp_path if request.param == "disk" else request.getfixturevalue("bucket").path) / "a"


def test_a_removal_takes_only_what_heterps_wrote_and_what_the_caller_saw(folder):
    model = Training("cpu").model
    assert heterps.remove_checkpoint(folder)
    heterps.save(folder, model)
    first = (folder / "manifest.json").read_bytes()
    heterps.save(folder, model, extra=2)
    (parts,) = folder.glob("parts-*")
    (parts / "notes.txt").write_bytes(b"mine")
    (left := folder / f"parts-{'0' * 32}").mkdir()
    (left / "program.safetensors").write_bytes(b"")

    assert not heterps.remove_checkpoint(folder, manifest=first)
    assert heterps.remove_unused_parts(folder)
    assert not left.exists()
    assert heterps.read_extra(folder) == 2
    with heterps.lock_folder(folder):
        assert heterps.remove_checkpoint(folder)
    assert list(folder.iterdir()) == [parts]
    assert names_in(parts) == ["notes.txt"]

    (folder / "manifest.json").write_bytes(b'{"of": "another program"}')
    with refused("is not a heterps checkpoint's"):
        heterps.remove_checkpoint(folder)
    assert (folder / "manifest.json").exists()
