from pathlib import Path

import pytest
import torch
from commands import (
    KEYS,
    loaded,
    refusal,
    report,
    run,
    sharded,
    succeed,
    tables,
    train,
    trained,
    vectors,
    write_by_hand,
)
from jobs import on_ranks

import heterps
from heterps import HeterComm, TableConfig, rules

COUNTS = ("added", "removed", "vector_changed", "state_changed", "equal")


def counts(*arguments, code=1):
    (table,) = report("diff", *arguments, code=code)["tables"]
    return [table[name] for name in COUNTS]


def test_rows_are_counted_by_how_they_differ(small_pieces):
    comm = trained("a", config := TableConfig("t", 3, rule=rules.Adagrad()))
    before = vectors(comm, [7, 12])
    train(comm, config, [7, 12, 50, 51, 52])
    comm.erase("t", torch.tensor([-1]))
    comm.set_lr("t", 0)
    train(comm, config, [3])
    heterps.save("b", comm)
    assert counts("a", "b") == [3, 1, 2, 1, 4]
    assert counts("b", "a") == [1, 3, 2, 1, 4]
    assert counts("a", "a", code=0) == [0, 0, 0, 0, 8]
    (table,) = report("diff", "a", "b", code=1)["tables"]
    change, at = (vectors(comm, [7, 12]) - before).abs().amax(1).max(0)
    assert table["largest_change"] == pytest.approx(float(change))
    assert table["largest_change_key"] == [7, 12][at]
    assert table["settings"] == {"steps": [1, 3], "lr": [0.05, 0]}
    assert run("diff", "a", "b").out.endswith("t: steps 1 -> 3\nt: lr 0.05 -> 0.0\ndifferent\n")


def test_the_world_size_makes_no_difference(small_pieces):
    write_by_hand(Path("a"), *sharded(range(-30, 30), 2))
    write_by_hand(Path("b"), *sharded(range(29, -31, -1), 3))
    assert counts("a", "b", code=0) == [0, 0, 0, 0, 60]


@on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_save_of_two_ranks_equals_that_of_one(job, tmp_path):
    config = TableConfig("t", 3, rule=rules.Adam())
    own = KEYS if job.rank == 0 else KEYS[:0]
    for group, path in ((job.group, "both"), (job.alone, f"alone{job.rank}")):
        comm = HeterComm([config], device="cpu", group=group)
        comm.push_sparse("t", own, torch.ones(len(own), 3))
        heterps.save(tmp_path / path, comm)
    if job.rank == 0:
        succeed("verify", tmp_path / "both")
        assert counts(tmp_path / "both", tmp_path / "alone0", code=0) == [0, 0, 0, 0, 8]


def test_tables_of_other_shapes_and_names_differ():
    trained("a", TableConfig("t", 3), TableConfig("old", 1))
    trained("b", TableConfig("t", 4, rule=rules.SGD()), TableConfig("new", 1))
    shared, old, new = report("diff", "a", "b", code=1)["tables"]
    assert shared["vector_changed"] == 8
    assert shared["settings"] == {"dim": [3, 4], "rule": ["RowWiseAdagrad", "SGD"]}
    assert [(table["name"], table["only_in"]) for table in (old, new)] == [
        ("old", "A"),
        ("new", "B"),
    ]
    assert "new: only in B, with 8 rows" in run("diff", "a", "b").out


def test_waiting_keys_are_compared():
    for path, key in (("a", 1), ("b", 2)):
        train(comm := tables(config := TableConfig("t", 3, admit_after=5)), config, [key])
        heterps.save(path, comm)
    assert report("diff", "a", "b", code=1)["tables"][0]["waiting_changed"] == 2


def test_dense_tensors_and_extras_that_differ_are_named():
    emb, top = heterps.Embedding(2, name="t", device="cpu"), torch.nn.Linear(2, 1)
    model = torch.nn.ModuleDict({"emb": emb, "top": top})
    for path, value in (("a", 1.0), ("b", 1.5)):
        torch.nn.init.constant_(top.bias, value)
        heterps.save(path, model, extra={"day": path, "best": torch.nan})
    assert report("diff", "a", "b", code=1)["values"] == [
        {"name": "dense.top.bias", "change": "largest change 0.5"},
        {"name": "extra.day", "change": "'a' -> 'b'"},
    ]
    assert report("diff", "a", "b", "--table", "t")["equal"]


def test_a_base_and_its_deltas_equal_a_full_save(small_pieces):
    comm = trained("a", config := TableConfig("t", 3, admit_after=2, ttl_steps=6))
    deltas = []
    for number in range(8):
        for _ in range(2):
            train(comm, config, torch.randint(30, (12,)))
            comm.erase("t", torch.randint(30, (2,)))
        if number == 2:
            comm.clear("t")
        if number % 2:
            comm.shrink()
        heterps.save_delta(f"d{number}", comm)
        heterps.save("full", comm)
        deltas += ["--a-delta", f"d{number}"]
        assert report("diff", "a", "full", *deltas)["equal"]
        assert report("verify", "a", *deltas[1::2])["ok"]


@pytest.mark.parametrize(
    "options",
    [
        {"rule": rules.Adagrad(initial_accumulator=0.5), "dtype": torch.bfloat16, "ttl_steps": 9},
        {"rule": rules.Ctr(optimizer="adam")},
    ],
    ids=["adagrad", "ctr"],
)
def test_an_import_can_be_the_base_of_deltas(options):
    config = TableConfig("t", 3, **options)
    torch.save(torch.randn(6, 3 + isinstance(config.rule, rules.Ctr)), "t.pt")
    succeed("import", "t.pt", "a")
    train(comm := loaded("a", config), config, [1, 50])
    heterps.save_delta("d", comm)
    heterps.save("full", comm)
    succeed("verify", "a", "d")
    assert counts("a", "full", "--a-delta", "d", code=0) == [0, 0, 0, 0, 7]


def test_a_delta_is_applied_to_a_or_compared_with_another_delta():
    comm = trained("a", config := TableConfig("t", 3))
    train(comm, config, [7, 50])
    comm.erase("t", torch.tensor([-1]))
    heterps.save_delta("d1", comm)
    heterps.save_delta("d2", comm)
    assert counts("a", "d1") == counts("a", "a", "--b-delta", "d1") == [1, 1, 1, 0, 6]
    assert run("diff", "a", "d1").out.startswith("B is a delta")
    assert counts("d1", "d1", code=0) == [0, 0, 0, 0, 2]
    assert "only one of them removes: 1" in run("diff", "d1", "d2").out
    assert "d1 is a delta" in refusal("diff", "d1", "a")
    assert "d2 does not apply to a" in refusal("diff", "a", "d2")
    assert run("diff", "a", "nowhere").code == 2
