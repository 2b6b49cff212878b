"""JSON Lines, Arrow, partition folders, MovieLens and RecBole; and the formats that are refused."""

import gzip
import io
import json
import pickle
import sqlite3
import struct
import tarfile
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from click_logs import bucket, contents, hashed, kinds, numbers, prescan, read, write

from heterps_trainers import key_of
from heterps_trainers.feeding.parts import Place
from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.hints import Hints

pytestmark = pytest.mark.usefixtures("any_block_size")

ROWS = [
    {"Label": 1, "user": 2**64 - 1, "day": "2024-03-04", "tags": ["a", "é"], "price": 3.5},
    {"Label": 0, "user": 2**53 + 1, "day": "2024-03-05T10:00", "tags": [], "price": None},
    {"Label": 1, "user": None, "day": "2024-03-04", "tags": ["a"], "price": 2},
]
TEXT = (
    f"label,user,day,tags,price\n1,{2**64 - 1},2024-03-04,a|é,3.5\n"
    f"0,{2**53 + 1},2024-03-05T10:00,,\n1,,2024-03-04,a,2\n"
)
HINTS = Hints(ids=["day"])


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def arrow(text=pa.string(), new=pa.ipc.new_file):  # noqa: B008
    kinds = {"Label": pa.int8(), "user": pa.uint64(), "day": text, "tags": pa.large_list(text)}
    table = pa.Table.from_pylist(ROWS, pa.schema(kinds | {"price": pa.float64()}))
    with new(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


def feather():
    table = pa.ipc.open_file(arrow()).read_all().combine_chunks()
    table = table.set_column(2, "day", table["day"].dictionary_encode())
    pyarrow.feather.write_feather(table, sink := io.BytesIO(), compression="zstd")
    return sink.getvalue()


FORMS = {
    "json lines": (json_lines(ROWS), "jsonl"),
    "json lines without nulls": (
        json_lines({key: value for key, value in row.items() if value is not None} for row in ROWS),
        "jsonl",
    ),
    "json lines from windows": (
        gzip.compress(json_lines(ROWS).replace("\n", "\r\n\r\n").encode("utf-16")),
        "jsonl",
    ),
    "arrow file": (arrow(), "arrow"),
    "arrow stream": (arrow(new=pa.ipc.new_stream), "arrow"),
    "feather": (feather(), "arrow"),
}
if hasattr(pa, "uuid"):  # From pyarrow 18, which can also cast to views.
    FORMS["arrow views"] = arrow(pa.string_view()), "arrow"


@pytest.mark.parametrize("form", FORMS)
def test_a_format_gives_what_its_csv_would_on_any_rank(tmp_path, form):
    content, format = FORMS[form]
    path, text = write(tmp_path, content), write(tmp_path, TEXT, "text")
    for place in Place(), Place(0, 2), Place(1, 2):
        found, expected = (prescan(file, hints=HINTS, place=place) for file in (path, text))
        assert (found.format, kinds(found)) == (format, kinds(expected))
        assert (contents(found), numbers(found)) == (contents(expected), numbers(expected))


GOOD = '{"label": 1, "a": 5}\n\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + '{"label": 0, "a": \n', "line 3: .* is not one JSON object"),
        (GOOD + GOOD[:-2] + GOOD, "line 3: .* is not one JSON object"),
        ("// May\n" + GOOD, "line 1: '// May' is not one JSON object"),
        (
            GOOD + '{"label": 0, "a": [1, [2]]}\n',
            "line 3: .*changed from string to array.*one type",
        ),
        (GOOD + '{"a": 6}\n', "line 3: column 'label' has no value"),
        (GOOD + '{"label": 0, "a": 1e300}\n', "line 3: column 'a' .* rounded"),
        (arrow()[:-30], "damaged, cut short or not Arrow"),
        (arrow().replace(struct.pack("<3i", 0, 10, 26), struct.pack("<3i", 0, 99, 26)), "damaged"),
    ],
    ids=["cut", "two", "comment", "types", "label", "rounded", "cut arrow", "bad offsets"],
)
def test_a_bad_file_of_these_formats_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content)


def test_a_key_may_have_numbers_and_text_and_an_ignored_one_anything(tmp_path):
    rows = [{"label": 1, "a": 2**64 - 1, "b": 1}, {"label": 0, "a": "x", "b": [{}]}]
    dataset = read(tmp_path, json_lines(rows), Hints(ignored=["b"]))
    assert contents(dataset) == {"label": [1, 0], "a": [[-1], [hashed("x")]]}


def test_a_nested_object_can_be_ignored(tmp_path):
    content = json_lines([{"label": 1, "a": 2, "Context": {"page": 1}}])
    with pytest.raises(DataError, match=r"column 'Context' is of type struct.*--ignore"):
        read(tmp_path, content)
    assert read(tmp_path, content, Hints(ignored=["context"])).unused == ("context",)


def test_binary_ids_have_the_keys_of_their_text(tmp_path):
    id = uuid.UUID("7c9a75c7-0ddf-4777-9822-ef7c0dfbde20")
    table = {
        "label": [1, 0],
        "fixed": pa.array([id.bytes, None], pa.binary(16)),
        "loose": pa.array([id.bytes, "é".encode()], pa.large_binary()),
        "digest": pa.array([b"\xff|\x00\x20", None]),
    }
    if hasattr(pa, "uuid"):
        table["fixed"] = table["fixed"].cast(pa.uuid())
    pyarrow.feather.write_feather(pa.table(table), tmp_path / "log")
    assert contents(prescan(tmp_path / "log")) == {
        "label": [1, 0],
        "digest": [[hashed("ff7c0020")], []],
        "fixed": [[hashed(str(id))], []],
        "loose": [[key_of(id)], [hashed("é")]],
    }


def test_views_of_bytes_that_are_no_text_are_read_as_plain_bytes_are(tmp_path):
    views = pa.array([b"\xff\x00", None, b"\xfe" * 20], pa.binary_view())
    table = {
        "label": [1, 0, 1],
        "flat": views,
        "listed": pa.ListArray.from_arrays([0, 1, 1, 3], views),
        "coded": pa.DictionaryArray.from_arrays([0, None, 2], views),
    }
    if hasattr(pa, "uuid"):  # An older pyarrow cannot measure such lists.
        table["viewed"] = pa.ListViewArray.from_arrays([0, 0, 1], [1, 0, 2], views)
    pyarrow.feather.write_feather(pa.table(table), tmp_path / "log")
    keys = [[hashed("ff00")], [], [hashed("fe" * 20)]]
    assert contents(prescan(tmp_path / "log")) == dict.fromkeys(table, keys) | {"label": [1, 0, 1]}


def test_bytes_that_look_like_text_by_chance_are_bytes_and_a_column_of_text_is_text(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("heterps_trainers.reading.arrow_cells.MOST_BLOCK_ROWS", 3)
    words = pa.array([b"sixteen letters!"] * 3, pa.binary(16))
    found = contents(
        read(tmp_path, {"label": [1] * 3, "a": [b"\xff\0", b"jk", b"\xfe\0"], "b": words})
    )
    assert (found["a"][1], found["b"][1]) == ([hashed("6a6b")], [hashed("sixteen letters!")])


def test_folders_that_name_a_value_are_columns(tmp_path):
    table = pa.table({"label": [1, 0, 1], "user": [1, 2, 3], "Country": ["de", "São/Tomé", None]})
    pq.write_to_dataset(table, root := tmp_path / "seed=1", ["Country"])
    for given in root, root / "*" / "*.parquet", sorted(root.glob("*/*")):
        assert contents(prescan(given)) == {
            "label": [0, 1, 1],
            "country": [[hashed("São/Tomé")], [], [hashed("de")]],
            "user": [[2], [3], [1]],
        }
    later = prescan(root, root / "Country=de")
    assert contents(later, later.valid)["country"] == [[hashed("de")]]
    assert kinds(prescan(root / "Country=de")) == {"user": "id"}
    assert prescan(root, hints=Hints(ignored=["country"])).unused == ("country",)
    assert prescan([root, write(tmp_path, "label,user\n1,2\n")]).unused == ("country", "seed")
    with pytest.raises(DataError, match="the file lacks 'country'"):
        prescan(write(tmp_path, "label,user\n1,2\n"), schema=later.schema)


def test_the_label_may_be_a_folder_and_a_files_own_column_comes_first(tmp_path):
    for click in 0, 1:
        write(tmp_path, "user,site\n7,own\n", f"click={click}/site={click}/part.csv")
    expected = {"label": [0, 1], "site": [[hashed("own")]] * 2, "user": [[7]] * 2}
    assert contents(prescan(tmp_path)) == expected


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_that_keeps_deleted_rows_is_refused(tmp_path, marker, name):
    part = write(tmp_path, {"label": [1], "a": [2]}, "table/data/day=1/part.parquet")
    assert prescan(tmp_path / "table").train.total == 1
    write(tmp_path / "table", "{}", marker)
    for given in tmp_path / "table", part:
        with pytest.raises(DataError, match=f"table: this is .*{name} table"):
            prescan(given)


RATINGS = "1::10::5::900000001\n1::11::2::900000002\n2::10::4::900000003\n"


def test_movielens_counts_four_stars_as_a_click(tmp_path):
    dataset = read(tmp_path, RATINGS)
    assert (dataset.format, dataset.unused) == ("movielens", ("timestamp",))
    assert contents(dataset) == {
        "label": [1, 0, 1],
        "item": [[10], [11], [10]],
        "user": [[1], [1], [2]],
    }
    assert contents(read(tmp_path, RATINGS, Hints(positive_from=5)))["label"] == [1, 0, 0]
    with pytest.raises(DataError, match="--positive-from"):  # These go up to ten.
        read(tmp_path, RATINGS.replace("::4::", "::8::"))


def test_two_colons_part_any_table_but_not_the_cells_of_another(tmp_path):
    found = contents(read(tmp_path, "click::title::genres\n1::Alien: 3, The::a|b\n"))
    assert (found["title"], len(found["genres"][0])) == ([[hashed("Alien: 3, The")]], 2)
    assert contents(read(tmp_path, "label,ip\n1,fe80::1\n"))["ip"] == [[hashed("fe80::1")]]


def test_recboles_header_gives_each_columns_kind(tmp_path):
    header = "user_id:token label:float age:float genres:token_seq fit:float_seq timestamp:float"
    rows = "a|1\t1.0\t30\tNew York\t1 2\t881250949\nb\t0.0\t41\tYork\t3\t881250950\n"
    dataset = read(tmp_path, header.replace(" ", "\t") + "\n" + rows)
    assert dataset.unused == ("timestamp",)
    assert contents(dataset) == {
        "label": [1, 0],
        "age": [[bucket(30)], [bucket(41)]],
        "fit[0]": [[bucket(1)], [bucket(3)]],
        "fit[1]": [[bucket(2)], []],
        "genres": [[hashed("New"), hashed("York")], [hashed("York")]],
        "user_id": [[hashed("a|1")], [hashed("b")]],
    }


def made_by(save):
    save(sink := io.BytesIO())
    return sink.getvalue()


def tar(sink):
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("log.csv"))


def database():
    (connection := sqlite3.connect(":memory:")).execute("create table log (label)")
    try:
        return connection.serialize()
    finally:
        connection.close()


NOT_READ = {
    "TFRecord": struct.pack("<QI", 300, 0x2A8B17C3) + b"\n\xa9\x02" + b"x" * 301,
    "tar archive": made_by(tar),
    "ORC": made_by(lambda sink: pyarrow.orc.write_table(pa.table({"label": [1]}), sink)),
    "Avro": b"Obj\x01\x04\x14avro.codec",
    "NumPy": made_by(lambda sink: np.save(sink, np.ones(3))),
    "pickle": pickle.dumps(ROWS),
    "SQLite": database(),
    "Arrow file; give it uncompressed": gzip.compress(arrow()),
    "compressed twice": gzip.compress(gzip.compress(TEXT.encode())),
    "one JSON document": json.dumps(ROWS, indent=1),
    "XML": '<?xml version="1.0"?>\n<log/>',
    "ARFF": "% Clicks\n@RELATION clicks\n@data\n1,2\n",
    "Git LFS": "version https://git-lfs.github.com/spec/v1\n",
    "Vowpal Wabbit's format": "-1 |f 0:0.5 1:0.25\n1 |f 1:0.5\n",
    "Vowpal Wabbit's": "1 2.0 'first|user u1 |item i2\n",
    "Vowpal": "0 | price:.23 age:5\n",
}


@pytest.mark.parametrize("name", NOT_READ)
def test_a_format_that_is_not_read_is_refused_by_its_name(tmp_path, name):
    for columns in None, "label,f":
        with pytest.raises(DataError, match=f"this is .*{name}"):
            read(tmp_path, NOT_READ[name], columns=columns)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("ORCID,label\nx,1\n", None),
        ("[user],label\nx,1\n", None),
        ("1 | New York\n", "label,city"),
        ("1|New York|a:b\n", "label,city,page"),
        ("1|2024-03-01 10:00|a\n", "label,time,page"),
        ('{"a": 1}\t1\n', "context,label"),
    ],
)
def test_a_table_that_starts_as_another_format_might_is_read(tmp_path, content, columns):
    assert contents(read(tmp_path, content, columns=columns))["label"] == [1]
