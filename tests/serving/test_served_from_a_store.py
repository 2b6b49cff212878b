"""Serving, watching and saving by URL."""

import errno
import os
import time

import object_store
import pytest
from servers import Readers, Server, Versions, refusal_at_start, until, version_of
from writers import count, counted

import heterps
from heterps.checkpoint import load
from heterps.serving import watcher
from heterps.serving.checkpoint_scanner import CheckpointScanner


def assert_no_secret(*texts):
    for text in texts:
        assert object_store.USER not in text
        assert object_store.SECRET[-10:] not in text


def with_faults(gates):
    """The last rank's requests fail while `gates/down` exists, and wait while `gates/hung` does.

    With `gates/after check`, the store goes down once a delta has passed its check.
    """
    watcher._STORE_SCAN_SECONDS = watcher._RETRY_SECONDS = 0.1
    if int(os.environ.get("RANK", "0")) < int(os.environ.get("WORLD_SIZE", "1")) - 1:
        return
    request, make_room = heterps.StorePath.request, load._Tables._make_room

    def requesting(path, call):
        if (gates / "hung").exists():
            print("a request hangs", flush=True)
            until(lambda: not (gates / "hung").exists())
        if (gates / "down").exists():
            raise OSError(errno.EIO, "the store is down", str(path))
        return request(path, call)

    def making_room(tables):
        if (gates / "after check").exists():
            (gates / "after check").rename(gates / "down")
        make_room(tables)

    heterps.StorePath.request, load._Tables._make_room = requesting, making_room


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_watcher_keeps_serving_and_catches_up_whenever_the_store_fails(bucket, tmp_path, ranks):
    versions, start = Versions(bucket.path), {"ranks": ranks, "prepare": (with_faults, tmp_path)}
    versions.save("base")
    line = bucket.url(), "--watch", bucket.url()
    with Server(*line, AWS_SECRET_ACCESS_KEY="wrong", **start) as server:
        with Readers(server, versions, 2) as readers:
            for fault, sign in (("hung", "a request hangs"), ("down", "the store is down")):
                (tmp_path / fault).touch()
                path = versions.save(fault, delta=fault == "down")
                server.wait_for(sign)
                readers.wait_for_more(20)
                assert server.version != version_of(path)
                (tmp_path / fault).unlink()
                server.wait_to_serve(path)
            (tmp_path / "after check").touch()
            server.wait_to_serve(versions.save("last", delta=True))
            assert (tmp_path / "down").exists()
            readers.wait_for_more(4)
        assert "s3://heterps/" in server.log
        assert_no_secret(server.log, server.ask("/metrics")[1])
        server.stop()


def test_a_copy_that_brings_the_manifest_first_is_tried_again(bucket, tmp_path):
    versions = Versions(tmp_path)
    line = versions.save("base"), "--watch", bucket.url()
    with Server(*line, prepare=(with_faults, tmp_path)) as server:
        delta = versions.save("delta", delta=True)
        bucket.upload(delta / "manifest.json", "delta/manifest.json")
        server.wait_for("refused.*is missing")
        bucket.upload(*delta.glob("parts-*"), f"delta/{next(delta.glob('parts-*')).name}")
        server.wait_to_serve(delta)


def test_a_scan_makes_few_requests_and_misses_nothing(bucket, tmp_path, monkeypatch):
    manifest = (Versions(tmp_path).save("model") / "manifest.json").read_bytes()
    for number in range(20):
        (bucket.path / f"{number}/manifest.json").write_bytes(manifest)
        (bucket.path / f"killed{number}/parts-{'0' * 32}/draft").write_bytes(b"")
    now, requests, request = [0.0], [], heterps.StorePath.request
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    scanner = CheckpointScanner(bucket.path, [], pytest.fail)

    def scans(count):
        found = []
        for _ in range(count):
            now[0] += 1
            found.append(scanner.scan())
        return found

    assert (scans(30), len(scanner.usable())) == ([True] + [False] * 29, 20)
    with monkeypatch.context() as patch:
        patch.setattr(heterps.StorePath, "request", lambda *c: requests.append(c) or request(*c))
        scans(1)
    assert len(requests) <= 8
    (bucket.path / f"new/parts-{'0' * 32}/draft").write_bytes(b"")
    assert scans(3) == [False] * 3
    (bucket.path / "new/manifest.json").write_bytes(manifest)
    assert scans(1) == [True]
    for name in ("7", "killed7"):
        (bucket.path / name / "manifest.json").write_bytes(b" " + manifest)
        assert sum(scans(21)) == 1


def test_two_saves_that_a_store_dates_and_sizes_alike_are_told_apart(bucket, monkeypatch):
    versions, stat = Versions(bucket.path), heterps.paths.Stat(1, 1)
    versions.save(".")
    monkeypatch.setattr(heterps.StorePath, "stat", lambda _: stat)
    scanner = CheckpointScanner(bucket.path, [], lambda *_: None)
    assert scanner.scan()
    versions.save(".")
    later = time.monotonic() + 3
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert scanner.scan()
    assert [found.id[:8] for found in scanner.usable()] == [version_of(bucket.path)[2:]]


def test_a_log_is_refused_in_a_store_and_kept_in_a_local_out(bucket, counter, tmp_path):
    bucket.upload(counter, "model")
    for line in ([url := bucket.url("model")], [counter, "--out", url]):
        refusal = refusal_at_start(*line, "--writable")
        assert "give --out a local folder, or give --no-wal" in refusal
        assert_no_secret(refusal)
    for expected in (1, 2):
        with Server(url, "--writable", "--out", tmp_path / "out") as server:
            count(client := server.client())
            assert counted(client) == expected
    bucket.upload(tmp_path / "out", "copy")
    assert "lacks the writes" in refusal_at_start(bucket.url("copy"), "--writable", "--no-wal")


def test_with_no_log_a_server_saves_to_a_store_but_not_over_another_save(bucket, counter):
    line = counter, "--writable", "--no-wal", "--out", bucket.url("out")
    with Server(*line, ranks=2) as server:
        count(client := server.client())
        assert client.save() == version_of(bucket.path / "out")
        count(client)
        server.stop()
    (left := bucket.path / "out" / f"parts-{'0' * 32}" / "dense.safetensors").write_bytes(b"")
    with Server(*line) as server:
        assert counted(server.client()) == 2
        until(lambda: not left.exists(), "the removal of old parts, which fails a running save")
        other = Versions(bucket.path).save("out")
        before = version_of(other)
        with pytest.raises(heterps.ServerError, match="another process has saved") as caught:
            server.client().save()
        assert version_of(other) == before
        assert_no_secret(server.log, str(caught.value))
