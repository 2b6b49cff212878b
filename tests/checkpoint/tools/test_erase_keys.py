"""A checkpoint that is rewritten without some keys is the one that a model would have saved."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from commands import loaded, refusal, sharded, succeed, tables, train, trained, write_by_hand
from helpers import LocalTable, assert_same_bits

import heterps
from heterps import TableConfig
from heterps.checkpoint.manifest import read_manifest
from heterps.checkpoint.reader import open_checkpoint
from heterps.checkpoint.tools.erase_keys import erase_keys

CONFIGS = TableConfig("t", 3, admit_after=2), TableConfig("u", 2)
A_ROW, WAITING, ABSENT = 1, 8, 99
ERASED = {"t": torch.tensor([A_ROW, WAITING, ABSENT]), "unknown": torch.tensor([2])}


def model_with_waiting_keys():
    comm = tables(*CONFIGS)
    for config in CONFIGS:
        for keys in (range(10), range(5)):
            comm.pull_sparse(config.name, torch.tensor(keys))
            train(comm, config, keys)
    assert comm.stats()["tables"]["t"]["waiting"] == 5
    return comm


def test_rows_and_waiting_keys_go_and_all_else_stays():
    comm = model_with_waiting_keys()
    heterps.save("a", comm, extra={"epoch": torch.ones(2)})
    erase_keys(Path("a"), ERASED)
    comm.erase("t", ERASED["t"])
    heterps.save("expected", comm, extra={"epoch": torch.ones(2)})
    succeed("diff", "a", "expected")
    stats = loaded("a", *CONFIGS).stats()["tables"]
    assert (stats["t"]["rows"], stats["t"]["waiting"], stats["u"]["rows"]) == (4, 4, 10)
    assert sorted(os.listdir("a")) == ["manifest.json", read_manifest(Path("a")).folder]


def test_each_shard_keeps_its_own_keys():
    write_by_hand(Path("a"), *sharded(range(30), 3))
    erase_keys(Path("a"), {"t": torch.arange(1, 29)})
    assert loaded("a", TableConfig("t", 2)).size("t") == 2


def test_a_delta_of_the_old_checkpoint_is_refused_and_the_next_one_removes_the_keys():
    comm = model_with_waiting_keys()
    heterps.save("base", comm), heterps.save_delta("first", comm), heterps.save("a", comm)
    heterps.save_delta("of-the-old", comm)
    erase_keys(Path("a"), ERASED)
    resumed = loaded("a", *CONFIGS)
    with pytest.raises(heterps.CheckpointError, match="of its chain"):
        heterps.load("of-the-old", resumed)
    assert "does not apply" in refusal("export", "a", "of-the-old", "out")

    heterps.save_delta("next", resumed)
    follower = loaded("base", *CONFIGS)
    heterps.load("first", follower), heterps.load("next", follower)
    assert_same_bits(LocalTable(follower, "t").export(), LocalTable(resumed, "t").export())
    assert follower.stats()["tables"]["t"]["waiting"] == 4
    with pytest.raises(heterps.CheckpointError, match="is a delta"):
        erase_keys(Path("next"), ERASED)


def test_erasing_absent_keys_removes_only_a_killed_saves_rows():
    trained("a")
    before = read_manifest(Path("a"))
    for folder in ("a", "killed"):
        shutil.copytree(Path("a", before.folder), Path(folder, "parts-" + "0" * 32))
    for folder in ("a", "killed", "missing"):
        erase_keys(Path(folder), {"t": torch.tensor([ABSENT])})
    assert read_manifest(Path("a")) == before
    assert (sorted(os.listdir()), os.listdir("killed")) == (["a", "killed"], [])
    assert len(os.listdir("a")) == 2


def test_erasing_fails_until_no_load_reads_the_old_rows():
    trained("a")
    with open_checkpoint("a"), pytest.raises(heterps.CheckpointError, match="older copy"):
        erase_keys(Path("a"), {"t": torch.tensor([7])})
    erase_keys(Path("a"), {"t": torch.tensor([7])})
    assert len(os.listdir("a")) == 2
