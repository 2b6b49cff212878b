"""Click logs in an S3 store on loopback read as the same files do in a folder."""

import bz2
import gzip
import json
import os
import traceback
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click_logs import as_csv, contents, prescan
from object_store import SECRET
from store_proxy import Proxy, refusal

import heterps
from heterps_trainers.reading import ranges, text
from heterps_trainers.reading.blocks import FileSequence
from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.files import StoreFile, fingerprint, hash_pieces, open_files
from heterps_trainers.reading.finding import find_paths
from heterps_trainers.reading.formats import Options
from heterps_trainers.threads import map_requests

RANGE_BYTES = 40_000


def columns(rows, seed=0):
    random = np.random.default_rng(seed)
    ids = {f"{name}_id": random.integers(1000, 1500, rows).tolist() for name in "abcd"}
    return {"label": random.integers(0, 2, rows).tolist(), **ids}


def stored(rows):
    """The same rows in each format and compression."""
    table, csv = pa.table(rows), as_csv(rows).encode()
    forms = {
        "csv": csv,
        "gzip": gzip.compress(csv),
        "bzip2": bz2.compress(csv),
        "zstd": pa.compress(csv, "zstd", asbytes=True),
        "utf-16": csv.decode().encode("utf-16"),
        "jsonl": "\n".join(map(json.dumps, table.to_pylist())).encode(),
    }
    writers = {"parquet": pq.ParquetWriter, "arrow": pa.ipc.new_file, "stream": pa.ipc.new_stream}
    for name, writer_of in writers.items():
        with writer_of(sink := pa.BufferOutputStream(), table.schema) as writer:
            for batch in table.to_batches(200):
                writer.write_batch(batch)
        forms[name] = sink.getvalue().to_pybytes()
    return forms


@pytest.fixture
def fetched(monkeypatch):
    """The offset and count of each request for bytes. Ranges are small, so that there are many."""
    requests, fetch = [], StoreFile._fetch

    def recorded(self, offset, count):
        requests.append((offset, count))
        return fetch(self, offset, count)

    monkeypatch.setattr(StoreFile, "_fetch", recorded)
    monkeypatch.setattr(ranges, "RANGE_BYTES", RANGE_BYTES)
    monkeypatch.setattr(text, "BLOCK_BYTES", RANGE_BYTES // 2)
    return requests


def opened(path):
    return open_files(find_paths([path]), ExitStack())


def test_each_format_gives_its_rows_and_digests_and_fetches_each_range_once(
    bucket, tmp_path, fetched
):
    for name, data in stored(columns(9000)).items():
        (local := tmp_path / name).write_bytes(data)
        (remote := bucket.path / name).write_bytes(data)
        assert contents(prescan(remote)) == contents(prescan(local)), name
        here, there = opened(local), opened(remote)
        assert [*hash_pieces(there, 0, 1, 1)] == [*hash_pieces(here, 0, 1, 1)]

        fetched.clear()
        (series := FileSequence(there, Options())).first()
        if series.first()[1].format != "csv":  # Its first 5,000 rows tell the decimal mark.
            assert len(fetched) <= 3, name
        fetched.clear()
        assert sum(map(len, series.blocks((), None))) == 9000
        assert len(fetched) <= len(data) // RANGE_BYTES + 3, name
    assert fingerprint(there) == fingerprint(here)


def test_a_long_object_is_not_kept_in_memory():
    size = 100 * ranges.RANGE_BYTES
    with ranges.RangeReader(lambda offset, count: bytes(count), size, columns=1) as stream:
        while stream.read(ranges.RANGE_BYTES):
            assert len(stream._kept) < 10
        assert stream.tell() == size


def test_folders_and_patterns_name_the_files_that_they_name_on_a_disk(bucket, tmp_path):
    names = [
        "a/day_10/p.csv",
        "a/day_2/p.csv",
        "a/day_2.csv",
        "a/day_2/deep/é 1%.csv",
        "a/z[1].csv",
    ]
    names += ["a/_SUCCESS", "a/_temporary/p.csv", "a/.hidden/p.csv", "a/day_2/.p.crc", "ab/p.csv"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
        (bucket.path / name).write_bytes(b"x")
    (bucket.path / "a/day_2_$folder$").write_bytes(b"")
    bucket.path.request(lambda store: store.create_dir((bucket.path / "a/empty").key))
    for given in (
        *("a", "a/", "a/z[1].csv", "a/*", "a*", "a/*.csv", "*/day_?/*.csv", "a/day_[0-9]*"),
        *("a/**", "**/p.csv", "a/**/deep/*", "a/*/p.csv", "a/.*/p.csv"),
    ):
        url = heterps.as_path(bucket.url(given.replace("?", "%3F")))
        found = [os.path.relpath(path.key, bucket.path.key) for path in find_paths([url])]
        local = find_paths([tmp_path / given])
        assert found == [str(path.relative_to(tmp_path)) for path in local], given

    (bucket.path / "t/_delta_log/0.json").write_bytes(b"{}")
    (bucket.path / "t/day=1/p.parquet").write_bytes(b"x")
    for given, problem in {
        "a/day": "there is no such file",
        "a/*.gz": "no file matches",
        "a/empty": "the folder holds no files",
        "t/day=1/p.parquet": "this is a Delta Lake table",
    }.items():
        with pytest.raises(DataError, match=f"^{bucket.plain_url()}[^?]*: {problem}"):
            find_paths([bucket.path / given])


def test_a_folder_of_more_objects_than_a_listing_has_is_found_whole(bucket):
    paths = [bucket.path / f"log/part-{number}" for number in range(1010)]
    map_requests(lambda path: path.write_bytes(b""), paths)
    assert find_paths([bucket.path / "log"]) == find_paths([bucket.path / "log/p*"]) == paths


def test_partition_folders_give_their_columns(bucket, tmp_path):
    rows = columns(300) | {"country": ["de", "a/b c", None] * 100}
    pq.write_to_dataset(pa.table(rows), local := tmp_path / "log", ["country"])
    bucket.upload(local, "log")
    found = contents(prescan(bucket.path / "log"))
    assert "country" in found
    assert found == contents(prescan(local))


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_an_object_that_is_replaced_gives_none_of_its_new_rows(form, bucket, monkeypatch):
    old = stored(columns(9000))[form]
    (path := bucket.path / "log").write_bytes(old)
    (series := FileSequence(opened(path), Options())).first()
    fetch = StoreFile._fetch

    def replacing(*arguments):
        path.write_bytes(old[::-1])  # Of the same size, and perhaps within the same second.
        return fetch(*arguments)

    monkeypatch.setattr(StoreFile, "_fetch", replacing)
    with pytest.raises(DataError, match="the file changed while it was in use"):
        next(series.blocks((), None))


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_failed_request_is_repeated_or_reported_and_loses_no_row(
    form, bucket, fetched, monkeypatch
):
    def cut(request):
        status, headers, body = request.send()
        return status, headers, body[: len(body) // 2]

    def ended_early(request):
        status, headers, body = cut(request)
        return status, headers | {"Content-Length": len(body)}, body

    def rows(fault, times):
        faults = [fault] * times

        def answer(request):
            is_due = request.method == "GET" and len(fetched) > 1 and faults
            return faults.pop()(request) if is_due else request.send()

        fetched.clear(), proxy.serve(answer)
        blocks = (block.parse(slice(None)) for block in series.blocks((), None))
        return [cells.examples("a_id", 9000, b"", 0) for cells in blocks]

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    (bucket.path / "log").write_bytes(stored(columns(9000))[form])
    with Proxy(bucket) as proxy:
        (series := FileSequence(opened(heterps.as_path(proxy.url("log"))), Options())).first()
        assert rows(cut, 1) == rows(ended_early, 1) == rows(cut, 0)
        for fault in (cut, ended_early, lambda _: refusal(403, "AccessDenied", SECRET)):
            with pytest.raises(ValueError, match="log: the store did not give the file") as raised:
                rows(fault, 100)
            assert SECRET not in "".join(traceback.format_exception(raised.value))
