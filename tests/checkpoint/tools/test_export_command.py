import json
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from commands import KEYS, loaded, refusal, report, succeed, tables, train, trained, vectors
from helpers import assert_same_bits
from small_rows import as_read

import heterps
from heterps import TableConfig, rules
from heterps.table.quantize import row_dtype

CTR = TableConfig("t", 2, rule=rules.Ctr())


def notes(path):
    return json.loads(pq.read_schema(path).metadata[b"heterps"])


def read(path):
    return pq.read_table(path).to_pydict()


def test_a_file_has_ascending_keys_and_all_columns(small_pieces):
    comm = trained("a", TableConfig("t", 3, rule=rules.Adam()))
    succeed("export", "a", "out")
    found = read("out/t.parquet")
    assert list(found) == ["key", "vector", "element_state", "row_state"]
    assert found["key"] == sorted(KEYS.tolist())
    assert found["vector"] == vectors(comm, found["key"]).tolist()
    assert notes("out/t.parquet")["rule"]["name"] == "Adam"


@pytest.mark.parametrize(
    "options",
    [
        {"rule": rules.SGD(lr=0.3), "dtype": torch.float16},
        {"rule": rules.Adam(), "dtype": torch.bfloat16},
        {"rule": rules.Ftrl(), "max_rows": 5},
        {"admit_after": 2},
        {"admit_after": 2, "ttl_steps": 4},
        {"admit_after": 100},
        {"rule": rules.Ctr(optimizer="adam", embedx_threshold=0.15)},
    ],
    ids=lambda options: "-".join(options),
)
def test_export_then_import_trains_on_to_the_bit(options, small_pieces):
    comm = tables(config := TableConfig("t", 3, **options), empty := TableConfig("empty", 2))
    for keys in (KEYS, KEYS[:5]):
        train(comm, config, keys)
    heterps.save("a", comm)
    succeed("export", "a", "out")
    assert not succeed("import", "out", "b").err
    assert report("diff", "a", "b", "--table", "t", "--table", "empty")["equal"]
    for path, model in (("a", comm), ("b", loaded("b", config, empty))):
        torch.manual_seed(1)
        train(model, config, [*KEYS[3:].tolist(), 99])
        heterps.save(path, model)
    assert report("diff", "a", "b")["equal"]


def test_any_name_gets_a_safe_file_and_comes_back():
    names = [
        "user",
        "User",
        "../up",
        "a/b",
        "a_b",
        "_x",
        ".",
        "用户",
        "n" * 300,
        "a\0b",
        "plain-1.x",
    ]
    trained("a", *(TableConfig(name, 1) for name in names))
    succeed("export", "a", "out")
    files = os.listdir("out")
    assert sorted(os.listdir()) == ["a", "out"]
    assert len({file.lower() for file in files}) == len(names)
    assert "plain-1.x.parquet" in files
    succeed("import", "out", "b")
    assert {table["name"] for table in report("inspect", "b")["tables"]} == set(names)


def test_serving_gives_vectors_that_load_under_any_rule():
    comm = trained("a", TableConfig("t", 3, rule=rules.Adam()), TableConfig("u", 1))
    succeed("export", "a", "t.parquet", "--serving", "--table", "t")
    assert list(read("t.parquet")) == ["key", "vector"]
    succeed("import", "t.parquet", "b")
    assert_same_bits(vectors(loaded("b", TableConfig("t", 3, rule=rules.SGD()))), vectors(comm))


def test_serving_takes_ctr_rows_by_their_thresholds():
    comm = tables(CTR)
    train(comm, CTR, [1], show=50)
    for _ in range(17):
        comm.end_day()
    train(comm, CTR, [2, 3, 4], show=torch.tensor([14, 15, 200]))
    comm.export_serving("t")
    train(comm, CTR, [3, 4], show=torch.tensor([2, 3]))
    heterps.save("a", comm)
    assert succeed("export", "a", "base.parquet", "--serving").out.split()[-5:-3] == ["2", "2"]
    assert read("base.parquet") == {"key": [3, 4], "vector": vectors(comm, [3, 4])[:, -3:].tolist()}
    succeed("export", "a", "new.parquet", "--serving", "--delta")
    assert read("new.parquet")["key"] == [4]
    assert [notes(f"{name}.parquet")["whole"] for name in ("base", "new")] == [True, False]

    comm.export_serving("t")
    train(comm, CTR, [3, 4], show=torch.tensor([3, 2]))
    comm.erase("t", torch.tensor([1]))
    heterps.save_delta("d", comm)
    succeed("export", "d", "d.parquet", "--serving")
    found = read("d.parquet")
    assert (found["key"], found["status"]) == ([3, 1], ["row", "removed"])


def test_a_delta_keeps_its_removed_keys_and_a_chain_is_one_state():
    comm = trained("a", config := TableConfig("t", 3))
    comm.erase("t", torch.tensor([7, 12]))
    train(comm, config, [7, 50])
    heterps.save_delta("d", comm)
    succeed("export", "d", "d.parquet")
    found = read("d.parquet")
    assert (found["key"], found["status"]) == ([7, 50, 12], ["row", "row", "removed"])
    assert found["vector"] == [*vectors(comm, [7, 50]).tolist(), None]
    assert "holds only the changes" in refusal("import", "d.parquet", "b")
    heterps.save("full", comm)
    succeed("export", "a", "d", "chain.parquet")
    succeed("export", "full", "full.parquet")
    assert read("chain.parquet") == read("full.parquet")
    assert "only deltas follow the first" in refusal("export", "a", "full", "out")


def test_a_delta_of_a_whole_table_says_that_it_replaces_it():
    comm = trained("a", config := TableConfig("t", 3))
    comm.clear("t")
    train(comm, config, [5])
    heterps.save_delta("d", comm)
    succeed("export", "d", "d.parquet", "--serving")
    assert (read("d.parquet")["key"], notes("d.parquet")["whole"]) == ([5], True)


def test_output_is_replaced_only_on_request_and_only_whole():
    trained("a", TableConfig("t", 3), TableConfig("u", 1))
    succeed("export", "a", "out")
    assert "--force" in refusal("export", "a", "out")
    assert "choose with --table" in refusal("export", "a", "one.parquet")
    assert "is not part of an export" in refusal("export", "a", "a", "--force")
    assert "add --serving" in refusal("export", "a", "new", "--delta")
    succeed("export", "a", "out", "--table", "u", "--force")
    assert os.listdir("out") == ["u.parquet"]
    next(Path("a").glob("parts-*/table1*")).unlink()
    assert "is missing" in refusal("export", "a", "out", "--force")
    assert (sorted(os.listdir()), os.listdir("out")) == (["a", "out"], ["u.parquet"])


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8), ("int4", 4)])
def test_codes_are_read_as_the_manual_says_and_refused_by_import(dtype, bits, small_pieces):
    comm = trained("a", config := TableConfig("t", 5))
    train(comm, config, KEYS[:3])
    comm.erase("t", KEYS[3:4])
    heterps.save_delta("d", comm)
    for sources, count in ((["a", "d", "--serving"], 7), (["d"], 3)):
        succeed("export", *sources, "t.parquet", "--dtype", dtype, "--force")
        found = read("t.parquet")
        assert found["codes"][count:] == [None] * (count == 3)
        codes = torch.tensor(list(map(list, found["codes"][:count])))
        codes = codes if bits == 8 else torch.stack((codes % 16, codes // 16), 2).flatten(1)[:, :5]
        scale, offset = (torch.tensor(found[name][:count])[:, None] for name in ("scale", "offset"))
        exact = vectors(comm, found["key"][:count])
        assert_same_bits(offset + scale * codes, as_read(exact, row_dtype(dtype)))
        assert ("vector" in found, notes("t.parquet")["dtype"]) == (False, dtype)
        assert "a --dtype of floats" in refusal("import", "t.parquet", "copy")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_halve_the_file_and_come_back_with_their_state(dtype):
    comm, keys = tables(config := TableConfig("t", 64)), torch.arange(2000)
    train(comm, config, keys)
    heterps.save("a", comm)
    succeed("export", "a", "exact.parquet")
    succeed("export", "a", "t.parquet", "--dtype", dtype)
    assert os.path.getsize("t.parquet") < 0.6 * os.path.getsize("exact.parquet")
    succeed("import", "t.parquet", "copy")
    heterps.save("rounded", loaded("a", TableConfig("t", 64, dtype=row_dtype(dtype))))
    assert report("diff", "rounded", "copy")["equal"]


def test_a_dtype_that_cannot_hold_a_table_is_refused():
    trained("a", CTR)
    assert "add --serving" in refusal("export", "a", "out", "--dtype", "float16")
    succeed("export", "a", "served", "--dtype", "float16", "--serving")
    assert "one of float32, float16" in refusal("export", "a", "out", "--dtype", "int2")
    (comm := tables(TableConfig("t", 1))).build_ps("t", KEYS[:1], torch.tensor([[1e5]]))
    heterps.save("large", comm)
    assert "use the dtype bfloat16" in refusal("export", "large", "out", "--dtype", "float16")
    assert not Path("out").exists()
