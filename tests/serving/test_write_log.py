"""The write-ahead log's file: what a crash may leave of it, what is damage, and its format."""

import itertools
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash
from servers import Server, version_of

from heterps import CheckpointError
from heterps.checkpoint.manifest import read_manifest
from heterps.serving import log_file
from heterps.serving.log_file import LogFile, Platform
from heterps.serving.requests import Write

STORED = Path(__file__).with_name("stored") / "v1"
PAGE = 4096


def log_of(folder):
    return LogFile(folder, read_manifest(folder).id, Platform(1, "cpu"))


def erasure(number, keys=3):
    return Write("erase", "t", {"KEYS": np.arange(keys) + number}, (), 0, "w", number)


def append(log, *writes):
    """As one group."""
    log.append(list(writes))
    assert log.failure is None
    return log.bytes


def recovered(folder, data):
    """The writes' numbers. The log must then take another, right after them."""
    (log := log_of(folder)).path.write_bytes(data)
    numbers = [write.sequence for write in log.recover()]
    assert log.path.exists() == bool(numbers)
    append(log, erasure(99))
    assert [write.sequence for write in log_of(folder).recover()] == [*numbers, 99]
    return numbers


@pytest.fixture(autouse=True)
def _no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def test_a_last_record_that_is_cut_short_or_followed_by_anything_is_dropped(counter):
    log = log_of(counter)
    ends = [append(log, erasure(number)) for number in range(2)]
    data = log.path.read_bytes()
    for size in range(ends[0], ends[1]):
        assert recovered(counter, data[:size]) == [0]
        assert recovered(counter, data[:size].ljust(ends[1] + 50, b"\0")) == [0]
    for more in (bytes(PAGE), b"\xff" * 100, data[ends[0] :]):
        assert recovered(counter, data + more) == [0, 1]


def test_any_pages_of_the_last_group_may_be_missing_until_its_sync(counter, monkeypatch):
    start = append(log := log_of(counter), erasure(0, keys=600))
    before, unsynced = log.path.read_bytes(), []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: unsynced.append(log.path.read_bytes()))
        append(log, *[erasure(number, keys=400) for number in range(1, 5)])
    (after,) = unsynced
    before, pages, each = before.ljust(len(after), b"\0"), range(5), (len(after) - start) // 4
    assert pages[-1] == len(after) // PAGE
    for chosen in itertools.product((before, after), repeat=len(pages)):
        torn = b"".join(chosen[at][at * PAGE : (at + 1) * PAGE] for at in pages)
        good = next((at for at in range(start, len(after)) if torn[at] != after[at]), len(after))
        assert recovered(counter, torn) == list(range(1 + (good - start) // each))


def test_a_group_of_many_writes_is_whole_although_the_system_takes_it_in_bits(counter, monkeypatch):
    def short(descriptor, pieces, offset):
        assert len(pieces) <= os.sysconf("SC_IOV_MAX")
        return os.pwrite(descriptor, b"".join(pieces)[:997], offset)

    monkeypatch.setattr(os, "pwritev", short)
    writes = [erasure(number, keys=number % 5) for number in range(500)]
    append(log_of(counter), *writes)
    found = [write.tensors["KEYS"].tolist() for write in log_of(counter).recover()]
    assert found == [write.tensors["KEYS"].tolist() for write in writes]


def test_a_log_whose_making_was_cut_short_is_removed(counter):
    append(log := log_of(counter), erasure(0))
    for data in (b"", bytes(48), log.path.read_bytes()[:48]):
        assert recovered(counter, data) == []


def test_damage_before_the_last_group_is_refused_by_name(counter):
    log = log_of(counter)
    ends = [append(log, erasure(number)) for number in range(3)]
    data = log.path.read_bytes()
    flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(ends[1]))
    cut = (data[:size] for size in range(1, ends[1]))
    swapped = data[:48] + data[ends[0] : ends[1]] + data[48 : ends[0]] + data[ends[1] :]
    for damaged in (*flipped, *cut, swapped, bytes(len(data))):
        log.path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=f"{log.path}.*restore it from a copy"):
            list(log_of(counter).recover())
        assert log.path.read_bytes() == damaged


def test_of_a_group_that_was_synced_only_the_last_record_can_pass_for_torn(counter):
    append(log := log_of(counter), *[erasure(number) for number in range(3)])
    data = log.path.read_bytes()
    assert recovered(counter, data[:-1]) == [0, 1]
    log.path.write_bytes(data[:80] + bytes([data[80] ^ 1]) + data[81:])
    with pytest.raises(CheckpointError, match="damaged or cut short at byte 48"):
        list(log_of(counter).recover())


def test_the_log_of_another_checkpoint_or_a_later_version_is_refused(counter, monkeypatch):
    shutil.copyfile(log_of(STORED).path, log_of(counter).path)
    with pytest.raises(CheckpointError, match="another checkpoint's"):
        list(log_of(counter).recover())
    log_of(counter).path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(log_file, "_VERSION", 2)
        append(log_of(counter), erasure(0))
    with pytest.raises(CheckpointError, match=r"version 2.*upgrade heterps"):
        list(log_of(counter).recover())


def test_the_stored_sample_is_as_the_docs_describe_it():
    data, at, operations = log_of(STORED).path.read_bytes(), 48, []

    def is_checked(start, end):
        place = f"{read_manifest(STORED).id} {start} ".encode()
        return data[end : end + 8] == xxhash.xxh3_64_digest(place + data[start:end])

    *header, last_group = struct.unpack_from("<16sII8sQ", data)
    assert header == [b"heterps writes\n\0", 1, 1, b"cpu\0\0\0\0\0"]
    assert is_checked(0, 40)
    while at < len(data):
        start, (text, tensors) = at, struct.unpack_from("<QQ", data, at)
        operations.append(json.loads(data[at + 16 : at + 16 + text])[0])
        assert is_checked(at, at + 16 + text + tensors)
        at += 24 + text + tensors
    assert (operations, last_group) == (["pull", "assign", "erase", "push"], start)


def test_the_stored_sample_is_replayed(tmp_path):
    """It follows a table of dim 2, with SGD at 0.5 and new rows of 1, that had the keys 1 and 2."""
    folder = shutil.copytree(STORED, tmp_path / "model")
    with Server(folder, "--writable") as server:
        assert server.version == f"{version_of(STORED)}.4"
        body = {
            "inputs": [
                {"name": "KEYS", "datatype": "INT64", "shape": [2], "data": [1, -4]},
                {"name": "GRADS", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]},
            ],
            "parameters": {"writer": "w", "sequence": 7},
        }
        assert server.ask("/v2/models/t/push", body)[0] == 200  # The last record, again.
        values, found = server.client().find("t", [1, 2, 3, -4])
        assert values.tolist() == [[0.5, 0], [0, 0], [1, 1], [8.5, 18]]
        assert found.tolist() == [True, False, True, True]
