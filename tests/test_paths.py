"""Names and URLs become paths, which keep their credentials and never show them."""

import pickle
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import run_python
from pyarrow import fs

import heterps
from heterps import urls
from heterps.paths import with_credentials

QUERY = "?endpoint_override=127.0.0.1:0&session_token=HIDDEN+/="


@pytest.fixture(autouse=True)
def _no_client(monkeypatch):
    monkeypatch.setattr(urls.Store, "filesystem", lambda _: pytest.fail("a client was made"))


@pytest.mark.parametrize(
    ("url", "shown", "key"),
    [
        (f"s3://HIDDEN:a/HIDDEN+b?c@bucket/run/{QUERY}", "s3://bucket/run", "bucket/run"),
        ("S3://HIDDEN:a%2FHIDDEN%40@bucket", "s3://bucket", "bucket"),
        ("s3://bucket/day=1/a@b%3F%20c", "s3://bucket/day=1/a@b%3F c", "bucket/day=1/a@b? c"),
        ("gs://anonymous@bucket//run?scheme=http", "gs://bucket/run", "bucket/run"),
        ("hdfs://HIDDEN@node:8020/user/run", "hdfs://node:8020/user/run", "/user/run"),
        ("hdfs:///user/run", "hdfs:///user/run", "/user/run"),
    ],
)
def test_a_url_is_shown_without_its_credentials_and_passed_on_with_them(url, shown, key):
    path = heterps.as_path(url)
    assert (str(path), repr(path), path.key) == (shown, f"StorePath({shown!r})", key)
    child = path / "a" / "b.json"
    assert (str(child), child.name, child.parent.parent) == (f"{shown}/a/b.json", "b.json", path)
    for sent in (heterps.as_path(with_credentials(child)), pickle.loads(pickle.dumps(child))):
        assert sent == child
        assert (sent._store.login, sent._store.options) == (path._store.login, path._store.options)
    assert with_credentials(child).count("HIDDEN") == url.count("HIDDEN")


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("abfs://HIDDEN:HIDDEN@container/run", "cannot reach abfs://"),
        ("s3://HIDDEN:HIDDEN/bucket/run", "malformed"),
        ("s3://HIDDEN:a@HIDDEN/b@bucket/run", "malformed"),
        ("s3://HIDDEN@bucket/run", "malformed"),
        ("s3:///HIDDEN:HIDDEN@bucket/run", "malformed"),
        ("s3://bucket/run&session_token=HIDDEN", "malformed"),
        ("s3://bucket/a,s3://HIDDEN:HIDDEN@bucket/b", "malformed"),
        ("s3://bucket/run?HIDDEN", "malformed"),
        ("s3://", "malformed"),
        ("s3://bucket/run?HIDDEN=HIDDEN", "unknown option"),
        ("file://HIDDEN@host/run", "takes no host"),
        (" s3://HIDDEN:HIDDEN@bucket/run", "has been changed"),
        (Path("s3://HIDDEN:HIDDEN@bucket/run"), "has been changed"),
        (Path(" s3://HIDDEN:HIDDEN@bucket/run"), "has been changed"),
        (Path("/home/gs://bucket/run"), "has been changed"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_unquoted_and_makes_no_folder(
    url, problem, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=problem) as caught:
        heterps.save(url, heterps.Embedding(2, name="t", device="cpu"))
    assert "HIDDEN" not in "".join(traceback.format_exception(caught.value))
    assert list(tmp_path.iterdir()) == []


def test_a_local_name_is_left_as_it_is():
    for name in ("run", "runs/12:30/a%20b?", "s3:bucket", "/a/b@c", "my file:/run"):
        assert heterps.as_path(name) == Path(name)
    assert heterps.as_path("file:///a%20b") == Path("/a b")


def test_on_a_mock_of_gcs_a_folder_is_listed_though_only_its_objects_exist(monkeypatch):
    def objects(selector):
        keys = ["b/run/a", "b/run/parts/b", "b/run/parts/c"][: 3 if selector.recursive else 1]
        return [fs.FileInfo(key, fs.FileType.File, size=5) for key in keys]

    monkeypatch.setattr(urls.Store, "filesystem", lambda _: SimpleNamespace(get_file_info=objects))
    run = heterps.as_path("gs://b/run")
    assert run.listing() == {run / "a": (5, 0), run / "parts": None}
    assert [path.name for path in run.listing(recursive=True)] == ["a", "parts", "b", "c"]


def test_a_disk_tier_cannot_be_in_a_store():
    for disk in (url := "s3://HIDDEN:HIDDEN@bucket/rows", heterps.as_path(url)):
        with pytest.raises(ValueError, match=r"^disk='s3://bucket/rows' is in an object store"):
            heterps.Storage(disk=disk)


@pytest.mark.slow
def test_naming_a_url_imports_no_pyarrow():
    code = "import heterps; heterps.as_path('s3://a/b') / 'c'; print('pyarrow' in sys.modules)"
    assert run_python(code) == "False\n"
