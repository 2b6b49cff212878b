import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from commands import loaded, refusal, report, row, succeed, trained, vectors

from heterps import TableConfig, rules


def write(path="t.parquet", **columns):
    Path(path).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=7)
    return path


@pytest.mark.parametrize(
    "kind",
    [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 2)],
    ids=str,
)
def test_anyones_file_loads_and_trains_on(kind):
    ids = pa.array([2**64 - 1, 5], pa.uint64())
    write("data", id=ids, title=["a", "b"], embedding=pa.array([[1, 2], [3, 4]], kind))
    assert "left out the columns ['title']" in succeed("import", "data", "a", "--name", "t").err
    comm = loaded("a", TableConfig("t", 2, rule=rules.SGD(lr=1)))
    comm.push_sparse("t", torch.tensor([-1]), torch.ones(1, 2))
    assert vectors(comm, [-1, 5]).tolist() == [[0, 1], [3, 4]]


def test_a_folder_of_pieces_is_one_table(small_pieces):
    for number, keys in enumerate([range(40), range(0), range(40, 50)]):
        rows = pa.array([[key, -key] for key in keys], pa.list_(pa.float32()))
        write(f"t/part-{number}.snappy.parquet", key=pa.array(keys, pa.int32()), vector=rows)
    Path("t/_SUCCESS").touch()
    Path("t/README").write_text("Monday's vectors")
    assert "left out 1 file" in succeed("import", "t", "a").err
    found = vectors(loaded("a", TableConfig("t", 2)), range(50))
    assert found.tolist() == [[key, -key] for key in range(50)]
    assert len(list(Path("a").glob("parts-*/*"))) > 3


def test_columns_are_named_where_several_could_be():
    write(user=[1], item=[2], near=[[0.5]], far=[[0.25]])
    assert "with --key-column" in refusal("import", "t.parquet", "a")
    assert "with --vector-column" in refusal("import", "t.parquet", "a", "--key-column", "item")
    succeed("import", "t.parquet", "a", "--key-column", "item", "--vector-column", "far")
    assert row("a", 2)["row"] == {"vector": [0.25]}


@pytest.mark.parametrize(
    ("key", "vector", "problem"),
    [
        (3, [0.0, 0.0], "already has key 3, from t.parquet, row 3"),
        (None, [0.0, 0.0], "'key' is null"),
        (30, None, "'vector' is null"),
        (30, [0.0, None], "has a null element"),
        (30, [0.0], "does not have the table's 2 elements"),
        (30, [0.0, torch.nan], "the vector of key 30 has a NaN"),
        (30, [0.0, 1e39], "too large for torch.float32"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(key, vector, problem, small_pieces):
    write(key=[*range(30), key], vector=[[1.0, 2.0]] * 30 + [vector])
    message = refusal("import", "t.parquet", "a")
    assert message.startswith("heterps: t.parquet, row 30: ")
    assert problem in message
    assert os.listdir() == ["t.parquet"]


def test_files_that_are_no_table_are_refused():
    assert "integers" in refusal("import", write(key=["a"], vector=[[1.0]]), "a")
    assert "from 1 to 4096" in refusal("import", write(key=[1], vector=[[1.0] * 5000]), "a")
    other = write("u.parquet", key=[2], vector=[[1.0, 2.0]])
    assert "need one dim" in refusal("import", write(key=[1], vector=[[1.0]]), other, "a")
    assert "--keys is not for" in refusal("import", other, "a", "--keys", "k")
    assert "must be one of" in refusal("import", other, "a", "--format", "csv")
    assert "does not exist" in refusal("import", "nowhere", "a")
    Path(other).write_bytes(Path(other).read_bytes()[:-9])
    assert "u.parquet cannot be read as Parquet" in refusal("import", other, "a")


def test_an_export_that_was_edited_or_damaged():
    trained("a", TableConfig("t", 3), TableConfig("u", 3))
    succeed("export", "a", "out")
    assert "--name cannot name both" in refusal("import", "out", "b", "--name", "x")
    pq.write_table(pq.read_table("out/t.parquet").drop_columns("row_state"), "t.parquet")
    assert "lacks the 'row_state'" in refusal("import", "t.parquet", "b")
    succeed("import", "t.parquet", "b", "--vector-column", "vector")
    assert report("inspect", "b")["tables"][0]["rule"] is None
    chunk = pq.read_metadata(path := Path("out/u.parquet")).row_group(0).column(1)
    data = bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size - 2] ^= 1
    path.write_bytes(data)
    assert "cannot be read as Parquet" in refusal("import", path, "c")


def test_a_checkpoint_is_replaced_only_on_request_and_by_a_good_import():
    trained("a")
    before = report("inspect", "a")
    assert "--force" in refusal("import", write(key=[1], vector=[[1.0]]), "a")
    assert "already" in refusal("import", write(key=[1, 1], vector=[[1.0]] * 2), "a", "--force")
    assert report("verify", "a")["ok"]
    assert report("inspect", "a") == before
    succeed("import", write(key=[1], vector=[[1.0]]), "a", "--force")
    assert report("inspect", "a")["tables"][0]["rows"] == 1
