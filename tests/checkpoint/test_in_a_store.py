"""Checkpoints in an S3 store on loopback."""

import errno
import itertools
import os
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest
import torch
from checkpoint_helpers import ONE_WAY, Training, assert_alike, refused, watch_disk
from file_systems import as_a_mounted_bucket
from helpers import run_python
from object_store import SECRET, USER
from pyarrow import fs
from store_proxy import Proxy, refusal
from test_reshard import check_resharding
from test_store_faults import at_version
from test_torn_saves import Versioned

import heterps
from heterps import urls
from heterps.checkpoint import files
from heterps.checkpoint.manifest import read_manifest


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


def test_a_removal_from_a_disk_syncs_the_folder_before_any_parts_go(tmp_path, monkeypatch):
    """Else a crash could bring back a manifest that was replaced or removed."""
    at_version(1).save(tmp_path)
    (left := tmp_path / f"parts-{'0' * 32}").mkdir()
    (left / "program.safetensors").touch()
    calls = []
    watch_disk(monkeypatch, tmp_path, lambda *call: calls.append(call))
    assert heterps.remove_unused_parts(tmp_path)
    assert calls[:2] == [("fsync", tmp_path), ("unlink", left / "program.safetensors")]
    calls.clear()
    assert heterps.remove_checkpoint(tmp_path)
    assert calls[:2] == [("unlink", tmp_path / "manifest.json"), ("fsync", tmp_path)]


def test_an_object_is_not_taken_for_a_folder(bucket):
    (path := bucket.path / "model.pt").write_bytes(b"mine")
    with refused("model.pt: it is an object, and a checkpoint is a folder"):
        at_version(1).save(path)
    with refused("it is an object"), heterps.lock_folder(path):
        pass
    assert path.read_bytes() == b"mine"


def reshard(job, url):
    for before, after in ((2, 1), (1, 2)):
        check_resharding(job, heterps.as_path(url) / str(before), before, after)


@pytest.mark.slow
@jobs.with_jobs(devices=["cpu"], layouts=["1x2"], **ONE_WAY)
def test_ranks_with_no_shared_folder_resume_at_another_world_size(job, bucket):
    job.run(reshard, url=bucket.url())


def test_a_background_save_stalls_for_few_requests_and_holds_the_moment_of_its_call(bucket):
    model, has_returned, stalled = at_version(1), threading.Event(), []

    def hold_rows(request):
        if ".safetensors" in request.target:
            has_returned.wait()
        elif not has_returned.is_set():
            stalled.append(request)
        return request.send()

    with Proxy(bucket) as proxy:
        model.save(proxy.url("run"))
        assert (bucket.path / "run").is_dir()  # pyarrow makes no client while a request is held.
        proxy.serve(hold_rows)
        saving = heterps.save(proxy.url("run"), model.advance(), extra=2, background=True)
        assert len(stalled) <= 8
        assert Versioned().load(bucket.path / "run") == 1
        model.advance(), has_returned.set()
        assert Versioned().load(proxy.url("run")) == 2
    assert saving.result() is None


_SAVES_AT_EXIT = """
import os, threading, heterps
from heterps.checkpoint import store_folder
stage = store_folder.stage
store_folder.stage = lambda *given: (threading.main_thread().join(), stage(*given))
model = heterps.Embedding(2, name="t", device="cpu")
heterps.save(os.environ["URL"], model, extra=7, background=True)
"""


@pytest.mark.slow
def test_a_background_save_commits_while_python_exits(bucket):
    run_python(_SAVES_AT_EXIT, URL=bucket.url("run"))
    assert heterps.read_extra(bucket.url("run")) == 7


_SAVES_IN_A_HANDLER = """
import atexit, os, heterps
model = heterps.Embedding(2, name="t", device="cpu")
atexit.register(heterps.save, os.environ["URL"], model, extra=7)
import pyarrow.parquet
"""


@pytest.mark.slow
def test_an_atexit_handler_saves_though_pyarrow_was_imported_after_it(bucket):
    run_python(_SAVES_IN_A_HANDLER, URL=bucket.url("run"))
    assert heterps.read_extra(bucket.url("run")) == 7


def test_a_large_value_goes_up_and_comes_down_in_pieces(bucket, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 2**23)
    extra = torch.arange(3 * 2**20)
    with Proxy(bucket) as proxy:
        heterps.save(proxy.url("run"), Versioned(), extra=extra)
        sent = [len(request.body) for request in proxy.requests]
        proxy.serve()
        assert torch.equal(heterps.read_extra(proxy.url("run")), extra)
        reads = [r for r in proxy.requests if r.method == "GET" and "extra-rank0" in r.target]
    assert max(sent) < extra.nbytes / 2 < sum(sent)
    assert len(reads) == 4


@pytest.mark.slow
def test_more_parts_than_a_listing_has_in_one_page_are_checked_and_removed(bucket):
    at_version(1).save(path := bucket.path / "run")
    parts = path / read_manifest(path).folder
    (source,) = parts.glob("dense.*")
    names = [f"extra-rank{rank}.safetensors" for rank in range(1, 1011)]  # Before the rows.
    store = path.request(lambda filesystem: filesystem)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: store.copy_file(source.key, (parts / n).key), names))
    with Proxy(bucket) as proxy:
        assert Versioned().load(proxy.url("run")) == 1
        assert sum("continuation-token" in request.target for request in proxy.requests) == 1
    at_version(2).save(path)
    assert names_in(path) == ["manifest.json", "parts"]


def test_within_lock_folder_a_save_refuses_to_replace_another_processes(bucket):
    model = at_version(1)
    with Proxy(bucket) as elsewhere, heterps.lock_folder(path := bucket.url("run")):
        model.save(path), model.save(path)
        with refused("another thread holds it"), heterps.lock_folder(path):
            pass
        at_version(2).save(elsewhere.url("run"))
        with refused("another process has saved to s3://.* since this one opened it"):
            model.save(path)
        assert Versioned().load(path) == 2
    model.save(path)
    assert Versioned().load(path) == 1


def test_each_fault_is_told_as_itself_and_without_credentials(bucket):
    (model := at_version(1)).save(bucket.url("run"))
    with refused("there is no checkpoint at s3://heterps/"):
        model.load(bucket.url("other"))
    with Proxy(bucket) as quoting:
        quoting.serve(
            lambda request: (
                refusal(400, "Odd", f"{request.headers} {SECRET}")
                if "list-type" in request.target  # A read's refusal may reach pyarrow garbled.
                else request.send()
            )
        )
        for url, problem in [
            (bucket.url("run", secret="wrong/" + SECRET), "ACCESS_DENIED"),
            (bucket.url("run").replace("@heterps/", "@absent/"), "there is no bucket 'absent'"),
            (quoting.url("run"), r"Credential=\*\*\*/"),
        ]:
            for call in (model.load, model.save):
                with refused(f"failed at s3://.*{problem}.*the credentials", OSError) as caught:
                    call(url)
                error, shown = caught.value, "".join(traceback.format_exception(caught.value))
                while error:
                    shown, error = f"{shown} {error!r}", error.__cause__ or error.__context__
                assert USER not in shown
                assert SECRET not in shown
    assert SECRET.encode() not in (bucket.path / "run" / "manifest.json").read_bytes()


@pytest.mark.parametrize(
    ("number", "reopens"), [(errno.ENOSYS, False), (errno.EPERM, True), (errno.ENOTSUP, True)]
)
def test_a_mounted_bucket_that_cannot_rename_is_refused_before_any_row_is_written(
    number, reopens, tmp_path, monkeypatch
):
    as_a_mounted_bucket(monkeypatch, number, reopens)
    monkeypatch.setattr(os, "write", None)
    with refused("cannot rename .* give its URL instead"):
        at_version(1).save(tmp_path)
    with refused("cannot rename"), heterps.lock_folder(tmp_path):
        pass
    assert set(os.listdir(tmp_path)) <= {"writer.lock"}


class MockHdfs(fs.SubTreeFileSystem):
    """A local folder that moves a file onto another in two steps, as pyarrow does on HDFS."""

    steps = itertools.repeat(None)

    def open_output_stream(self, path, *options):
        self.create_dir(os.path.dirname(path))
        return super().open_output_stream(path, *options)

    def get_file_info(self, selector):
        return fs.LocalFileSystem().get_file_info(selector)

    def move(self, source, target):
        if self.get_file_info(target).is_file:
            self.delete_file(target), next(self.steps)
        super().move(source, target), next(self.steps)


def test_on_a_mock_of_hdfs_a_checkpoint_is_there_between_any_two_renames(tmp_path, monkeypatch):
    cluster = MockHdfs("/", fs.LocalFileSystem())
    monkeypatch.setattr(urls.Store, "filesystem", lambda _: cluster)
    path, seen = heterps.as_path(f"hdfs://mock:8020{tmp_path}"), []
    at_version(1).save(path)
    cluster.steps = (seen.append(Versioned().load(path)) for _ in itertools.count())
    at_version(2).save(path), at_version(3).save(path)
    assert seen == [1, 2, 2, 2, 3]
    assert heterps.remove_checkpoint(path)
    assert os.listdir(tmp_path) == []
