"""An id has one key in `predict`, `erase`, `inspect` and `import`, also in models of 0.1.0."""

import json
import shutil
import unicodedata
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click_logs import log_of, write
from train_runs import command, quickly, report

from heterps_trainers import key_of
from heterps_trainers.record import read_record

pytestmark = pytest.mark.usefixtures("one_thread")

ID = uuid.UUID("0d9a75c7-0ddf-4777-9822-ef7c0dfbde77")
OTHER = uuid.UUID("b4384d0f-5cad-4026-ad25-45bcbeed70d1")


def status(model, id, table="user"):
    printed, _ = command("inspect", model, "--id", id, "--table", table, "--json")
    return json.loads(printed)["tables"][0]["status"]


def rows_in(model, table="user"):
    return json.loads(command("inspect", model, "--table", table, "--json")[0])["tables"][0]["rows"]


def test_a_uuid_is_one_id_as_text_and_in_parquet(tmp_path):
    text = log_of(tmp_path, label=[1, 0], user=[ID, OTHER])
    users = pa.array([ID.bytes, OTHER.bytes], pa.binary(16))
    stored = write(tmp_path, {"label": [1, 0], "user": users}, "stored")
    results = {
        command("predict", model, log)
        for model in map(quickly, (text, stored))
        for log in (text, stored)
    }
    ((predicted, notes),) = results
    assert (len({*predicted.split()}), notes) == (3, "unknown ids: 'user' 0.0%\n")
    model = tmp_path / "stored-model"
    assert "erased" in command("erase", model, f"user={ID}")[0]
    assert (status(model, ID), status(model, OTHER)) == ("absent", "present")


@pytest.mark.parametrize(
    ("logged", "typed"),
    [
        ("auth0|111", "auth0|111"),
        ("007", " 7.0"),
        ("0x10", "0x10"),
        (unicodedata.normalize("NFD", "Zoë"), "Zoë"),
        (f"{{{str(ID).upper()}}}", ID.hex),
    ],
)
def test_erase_and_inspect_find_each_sure_spelling_of_an_id(tmp_path, logged, typed):
    model = quickly(log_of(tmp_path, user=[logged, "auth0|222" if "|" in logged else "bob"]))
    assert status(model, typed) == "present"
    assert "erased" in command("erase", model, f"user={typed}")[0]
    assert (status(model, logged), rows_in(model)) == ("absent", 1)
    assert "had no row" in command("erase", model, f"user={typed}")[0]


@pytest.mark.parametrize(
    ("logged", "typed", "said"),
    [
        ("McDonald", "mcdonald", "has other spellings, and rows remain for 'McDonald'"),
        ("Zoe", "ZOË", "rows remain for 'Zoe'"),
        ("José", "Jose", "rows remain for 'José'"),
        ("John.McDonald@Example.com", "john.mcdonald@example.com", "remain for 'John.McD"),
        ("aQzXbYcWdVeUfTgS", "aqzxbycwdveuftgs", "too long to try in all cases"),
        ("1234567890123450000", "1234567890123456789", "rows remain for '12345678901234500"),
        ("a|b", "a|b", "is read as a list, and rows remain for 'a', 'b'"),
        ("9007199254740992", "9007199254740993", "rows remain for '9007199254740992"),
        ("1230000000000000001", "1.23E+18", "a spreadsheet has rounded"),
        ("2024-03-04", "3/4/2024", "dates like YYYY-NN-NN"),
    ],
)
def test_erase_fails_while_a_row_may_be_the_ids_and_leaves_that_row(tmp_path, logged, typed, said):
    model = quickly(log_of(tmp_path, x=[logged]))
    before = rows_in(model, "x")
    with pytest.raises(ValueError, match=f"{said}.*--exact"):
        command("erase", model, f"x={typed}")
    assert "had no row" in command("erase", model, f"x={typed}", "--exact")[0]
    assert "had no row" in command("erase", model, "x=nobody")[0]
    assert rows_in(model, "x") == before


def test_erase_removes_the_id_even_as_it_fails_and_succeeds_once_all_are_named(tmp_path):
    model = quickly(log_of(tmp_path, user=["alice", "Alice", "ALICE"]))
    with pytest.raises(ValueError, match="rows remain for 'ALICE', 'Alice'"):
        command("erase", model, "user=alice")
    assert rows_in(model) == 2
    command("erase", model, "user=Alice", "user=ALICE")
    assert rows_in(model) == 0


def vectors(folder, **columns):
    return write(folder, columns | {"vector": [[1.0], [2.0]]}, "user.parquet")


@pytest.mark.parametrize(
    "columns",
    [
        {"id": ["a", "b"], "year": [2005, 2006]},
        {"title": ["a", "b"], "count": [7, 5]},
        {"word": ["a", "b"], "cluster_id": [1, 2]},
        {"asin": ["a", "b"], "id": [0, 1]},
        {"user": pa.array([ID.bytes, OTHER.bytes], pa.binary(16)), "age": [30, 40]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_import_takes_no_integers_for_the_keys_beside_ids_of_text(tmp_path, columns):
    (ids, integers), source = columns, vectors(tmp_path, **columns)
    with pytest.raises(ValueError, match="if its ids are text, name theirs with --id-column"):
        command("import", source, tmp_path / "guessed")
    command("import", source, tmp_path / "by-id", "--id-column", ids)
    first = ID if ids == "user" else "a"
    assert "[1.0]" in command("inspect", tmp_path / "by-id", "--key", key_of(first))[0]
    command("import", source, tmp_path / "by-key", "--key-column", integers)
    assert status(tmp_path / "by-key", columns[integers][0]) == "present"


@pytest.mark.parametrize(
    "columns", [{"item": [4, 5]}, {"movieId": [4, 5], "title": ["a", "b"]}], ids=str
)
def test_import_takes_integers_that_nothing_else_could_be_meant_for(tmp_path, columns):
    command("import", vectors(tmp_path, **columns), tmp_path / "out")
    assert status(tmp_path / "out", 4) == "present"


def test_import_refuses_ids_without_a_key_of_their_own_and_deleted_rows(tmp_path):
    for ids, said in (
        (["a", " "], "row 1: 'id' is null, blank"),
        (["7", "007"], "already has key 7"),
    ):
        with pytest.raises(ValueError, match=said):
            command("import", vectors(tmp_path, id=ids), tmp_path / "out", "--id-column=id")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta Lake"):
        command("import", vectors(tmp_path, key=[1, 2]), tmp_path / "out")


@pytest.fixture
def released(tmp_path):
    """Two models that heterps 0.1.0 trained, with their logs and its predictions."""
    return shutil.copytree(Path(__file__).parent / "stored" / "record2", tmp_path / "released")


def floats(text):
    return [*map(float, text.split()[1:])]


@pytest.mark.parametrize("log", ["bytes.parquet", "text.tsv"])
def test_a_model_of_the_release_keeps_its_keys_and_its_predictions(released, log):
    log, model = released / log, released / Path(log).stem
    expected = floats(model.with_suffix(".csv").read_text())
    assert floats(command("predict", model, log)[0]) == pytest.approx(expected, abs=1e-6)
    keys = report(log, "--out", model, "--resume")["keys"]
    assert report(log, "--out", model, "--resume", "--epochs=4")["keys"] == keys
    assert report(log, "--init", model, "--out", released / "next")["keys"] == keys
    anew = released / "anew"
    assert report(log, "--schema", model / "schema.toml", "--out", anew)["keys"] == keys
    assert read_record(anew).schema.version == read_record(model).schema.version == 1


def test_hexadecimal_text_is_not_taken_for_another_id_of_the_releases_rules(tmp_path):
    schema = write(tmp_path, 'version = 1\nlabel.column = "label"\ncolumns.user = "list"', "schema")
    model = quickly(log_of(tmp_path, user=["ABCD", 41424344, 5, "355e8899"]), "--schema", schema)
    command("erase", model, "user=41424344", "user=355e8899")
    assert (status(model, "ABCD"), status(model, 5), rows_in(model)) == ("present", "present", 2)


def test_the_releases_keys_of_bytes_and_bars_are_found_from_the_ids_text(released):
    model, before = released / "bytes", rows_in(released / "bytes")
    table = pq.read_table(released / "bytes.parquet").to_pydict()
    users = [
        user if isinstance(user, uuid.UUID) else uuid.UUID(bytes=user) for user in table["user"]
    ]
    with pytest.raises(ValueError, match="column 'user' has changed its form"):
        command("predict", model, log_of(released, user=users, seen=table["seen"]))
    assert "erased" in command("erase", model, f"user={ID}")[0]
    assert rows_in(model) == before - 2  # The bar among its bytes had made two keys of it.

    with pytest.raises(ValueError, match="rows remain for 'auth0', '3'"):
        command("erase", released / "text", "user:token=auth0|3")
    assert (
        "reads it as the ids 'auth0', '3'"
        in command("inspect", released / "text", "--id", "auth0|3")[1]
    )
