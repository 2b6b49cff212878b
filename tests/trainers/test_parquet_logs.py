import datetime
import decimal
import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click_logs import contents, kinds, numbers, prescan, read, write

from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.hints import Hints

pytestmark = pytest.mark.usefixtures("any_block_size")

NOON = datetime.datetime(2017, 5, 6, 12)
# A column in Parquet, and the same cells as text.
COLUMNS = {
    "int8": (pa.array([1, None, -3], pa.int8()), ["1", "", "-3"]),
    "uint64": (pa.array([2**64 - 1, 0, None], pa.uint64()), [str(2**64 - 1), "0", ""]),
    "whole floats": (pa.array([123.0, float("nan"), None]), ["123", "", ""]),
    "float64": (pa.array([0.1, None, 1e300]), ["0.1", "", "1e+300"]),
    "float32": (pa.array([0.1, 3.0, None], pa.float32()), ["0.1", "3", ""]),
    "decimal": (pa.array([decimal.Decimal("1.250"), None, None]), ["1.25", "", ""]),
    "bool": (pa.array([True, False, None]), ["True", "FALSE", ""]),
    "string": (pa.array(["007", " é ", "NA"]), ["7", "é", ""]),
    "large string": (pa.array(["a|b", None, ""], pa.large_string()), ["a|b", "", ""]),
    "binary": (pa.array([b"68fd1e64", None, b"x"]), ["68fd1e64", "", "x"]),
    "dictionary": (pa.array(["a", None, "a"]).dictionary_encode(), ["a", "", "a"]),
    "null": (pa.nulls(3), ["", "", ""]),
    "timestamp": (pa.array([NOON, None, NOON]), [str(NOON), "", str(NOON)]),
    "midnight": (pa.array([NOON.replace(hour=0), None, None]), ["2017-05-06", "", ""]),
    "utc": (
        pa.array([NOON, NOON.replace(microsecond=500_000), None], pa.timestamp("ns", "UTC")),
        ["2017-05-06T12:00:00", "2017-05-06 12:00:00.500+00:00", ""],
    ),
    "printed list": (pa.array([[1, 2], [], [3]]), ['"[1, 2]"', "[]", "[3]"]),
    "date": (pa.array([NOON.date(), None, None]), ["2017-05-06", "", ""]),
    "list": (pa.array([[1, 2], None, [3, None]]), ["1|2", "", "3"]),
    "list of text": (pa.array([[], ["a", "7"], ["b"]]), ["", "a^7", "b"]),
    "large list": (pa.array([[1, 2], [], [3]], pa.large_list(pa.int32())), ["1|2", "", "3"]),
    "fixed list": (
        pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int64(), 2)),
        ["1|2", "3|4", "5|6"],
    ),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_gives_what_its_text_would(tmp_path, name):
    array, cells = COLUMNS[name]
    stored = write(tmp_path, {"A.b": array, "Label": [1.0, 0.0, 1.0]}, "stored")
    text = write(tmp_path, "label,a.b\n" + "".join(map("{},{}\n".format, "101", cells)))
    hints = Hints(ids=["a.b"] * (name in ("timestamp", "utc")))  # Times are ids only on request.
    found, expected = prescan(stored, hints=hints), prescan(text, hints=hints)
    assert (found.format, kinds(found)) == ("parquet", kinds(expected))
    assert (contents(found), numbers(found)) == (contents(expected), numbers(expected))
    assert found.train.checksum == expected.train.checksum
    for first, then in ((stored, text), (text, stored)):
        both = prescan(first, then, hints=hints)
        assert contents(both, both.valid) == contents(both)


def test_a_list_of_fractions_is_that_many_numbers(tmp_path):
    dataset = read(tmp_path, {"label": [1, 0, 1], "x": [[0.5, 2.0], None, [None, 3.0]]})
    assert numbers(dataset) == [[0.5, 2], [None, None], [None, 3]]
    longer = write(tmp_path, {"label": [1], "x": [[1.0, 2.0, 3.0]]}, "longer")
    with pytest.raises(DataError, match="longer, row 1: column 'x' holds '3', past the count"):
        prescan(tmp_path / "log", longer)


def test_columns_stay_side_by_side_across_row_groups(tmp_path):
    rows = range(23)
    table = {"label": [n % 2 for n in rows], "a": [[n] * (n % 3) for n in rows]}
    table["b"] = pa.array([str(n % 4) for n in rows]).dictionary_encode()
    pq.write_table(pa.table(table), tmp_path / "log", row_group_size=5)
    assert contents(prescan(tmp_path / "log")) == table | {"b": [[n % 4] for n in rows]}


def test_the_index_of_pandas_is_no_feature(tmp_path):
    assert kinds(read(tmp_path, {"label": [1], "a": [2], "__index_level_0__": [5]})) == {"a": "id"}


def test_a_column_that_cannot_be_read_can_be_ignored(tmp_path):
    table = {"label": [1], "a": [2], "b": [{"x": 1}]}
    with pytest.raises(DataError, match=r"column 'b' is of type struct.*--ignore"):
        read(tmp_path, table)
    assert read(tmp_path, table, Hints(ignored=["b"])).unused == ("b",)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"label": [1, 0, 4], "a": [1, 2, 3]}, "row 3: column 'label' holds '4'"),
        ({"label": [1, None], "a": [1, 2]}, "row 2: column 'label' has no value"),
        (
            {"label": [1], "a": [1.23e18]},
            r"row 1: column 'a' holds '1.23e\+18', an id that has been",
        ),
        ({"label": [1], "a": pa.array([2e7], pa.float32())}, "an id that has been rounded"),
        ({"label": [1, 0], "a": [0.5, float("inf")]}, "row 2: column 'a' holds 'inf'"),
        ({"label": [1], "a": [1], "A": [1]}, "'a' appears 2 times"),
        ({"label": pa.array([], pa.int8()), "a": pa.array([], pa.int8())}, "no rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_row(tmp_path, table, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, table)


def test_text_takes_the_decimal_mark(tmp_path):
    assert numbers(read(tmp_path, {"label": [1], "a": ["1,234"]}, decimal="comma")) == [[1.234]]


def test_a_damaged_or_packed_file_is_refused(tmp_path):
    whole = write(tmp_path, {"label": [1], "a": [2]}).read_bytes()
    with pytest.raises(DataError, match="damaged, cut short or not Parquet"):
        read(tmp_path, whole[:-20])
    with pytest.raises(DataError, match="Parquet file; give it uncompressed"):
        read(tmp_path, gzip.compress(whole))
