"""Times are not ids, and lists are parted by whatever parts them. Their look-alikes stay ids."""

import datetime

import numpy as np
import pytest
from click_logs import as_csv, contents, hashed, kinds, log_of, numbers, prescan, read, write

from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.hints import Hints

ROWS = 200
USERS = np.arange(ROWS) % 20
SECONDS = 1_700_000_000 + np.arange(ROWS) // 2 * 4001
MOMENTS = [datetime.datetime.fromtimestamp(second, datetime.UTC) for second in SECONDS]


def written(form):
    return [moment.strftime(form) for moment in MOMENTS]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", SECONDS),
        ("x", SECONDS * 1000),
        ("x", SECONDS + 0.25),
        ("x", written("%Y-%m-%dT%H:%M:%SZ")),
        ("x", written("%m/%d/%Y %I:%M %p")),
        ("x", written("%d/%b/%Y:%H:%M:%S +0000")),
        ("x", written("%H:%M:%S")),
        ("x", np.where(USERS, SECONDS, 0)[::-1]),
        ("x", 1_700_000_000 + np.arange(ROWS) // 8),
        ("timestamp_user", SECONDS),
        ("ts", [1_700_000_000, 0] * (ROWS // 2)),
        ("created_at", SECONDS * 10**9),
        ("event time", written("%Y%m%d%H%M%S")),
        ("when", SECONDS / 86_400 + 25_569),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value[0]),
)
def test_a_column_of_times_is_left_out_unless_it_is_asked_for(tmp_path, name, values):
    path = log_of(tmp_path, user=USERS, **{name: values})
    dataset = prescan(path)
    assert (kinds(dataset), dataset.schema.left_out) == ({"user": "id"}, {name: "times"})
    assert kinds(prescan(path, hints=Hints(ids=[name])))[name] == "id"


def test_times_are_left_out_of_parquet_too_and_are_not_enough_to_learn_from(tmp_path):
    table = {"label": USERS % 2, "x": MOMENTS}
    assert read(tmp_path, table | {"user": USERS}).unused == ("x",)
    with pytest.raises(DataError, match="besides the label and the times in 'x'"):
        read(tmp_path, table)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("user_id", SECONDS),
        ("x", 1_500_000_000 + USERS),
        ("x", SECONDS * 10**9),
        ("x", np.random.default_rng(0).integers(10**9, 2 * 10**9, ROWS // 2).repeat(2)),
        ("candidate", 1_500_000_000 + USERS),
        ("hour", written("%H:00:00")),
        ("time_zone", USERS),
        ("day", written("%Y-%m-%d")),
        ("day", written("%d.%m.%Y 00:00")),
        ("slot", written("%H:00")),
        ("x", [f"10.0.0.{n}:80" for n in USERS]),
        ("x", ["New York", "York", "New York City", "Jersey City", "New Jersey", "Jersey"]),
        ("x", ["1.2.0 (102)", "1.2.1 (103)", "1.3.0", "8GB 128GB"]),
        ("phone", ["30 1234 567", "89 7654", "40 2222 333"]),
        ("x", [f"auth0|{n}" for n in USERS]),
        ("x", ["iOS 14", "iOS 15", "Android 14", "Windows"] * (ROWS // 4)),
        ("x", ["Portland, OR", "Salem, OR", "Smith, John", "Austin, TX"] * (ROWS // 4)),
        ("x", [f"SW{n}{' ' * (n % 2)}{n % 9}AA" for n in USERS]),
        ("x", [f"Mar {n + 1}, 2024" for n in USERS]),
        ("user", [f"{'auth0' if n % 2 else 'github'}|{n}" for n in USERS]),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value[0]),
)
def test_what_only_resembles_a_time_or_a_list_is_one_id(tmp_path, name, values):
    dataset = prescan(log_of(tmp_path, **{name: values}))
    assert kinds(dataset) == {name: "id"}
    bags = contents(dataset)[name]
    assert ({*map(len, bags)}, len({*map(tuple, bags)})) == ({1}, len({*values}))


RANDOM = np.random.default_rng(0)
GENRES = ["Action", "Comedy", "Drama", "Horror", "War"]
LISTS = {
    "numbers": [RANDOM.integers(0, 2000, n % 5).astype(str) for n in range(ROWS)],
    "pairs": [[f"i{n % 7}", f"i{n % 11}"] for n in range(ROWS)],
    "codes": [[RANDOM.bytes(5).hex() for _ in range(3)] for _ in range(ROWS)],
    "words": [RANDOM.choice(GENRES, 1 + n % 3, replace=False) for n in range(ROWS)],
}


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    ("kind", "mark"),
    [("numbers", " "), ("numbers", ","), ("pairs", ", "), ("codes", " "), ("words", ";")],
)
def test_a_list_has_the_same_ids_whatever_parts_it(tmp_path, kind, mark):
    found, expected = (
        prescan(log_of(tmp_path, x=[*map(each.join, LISTS[kind])])) for each in (mark, "|")
    )
    assert kinds(found) == {"x": "list"}
    assert contents(found) == contents(expected)


def test_a_columns_name_settles_whether_two_numbers_are_a_decimal_or_a_list(tmp_path):
    cells = ["74,51", "68", "9,69"]
    assert kinds(prescan(log_of(tmp_path, history=cells, x=cells))) == {
        "history": "list",
        "x": "number",
    }


def test_the_words_of_one_item_stay_together(tmp_path):
    dataset = prescan(log_of(tmp_path, x=["Science Fiction|War", "Film Noir", "War"]))
    assert contents(dataset)["x"][:2] == [
        [hashed("Science Fiction"), hashed("War")],
        [hashed("Film Noir")],
    ]


@pytest.mark.parametrize(("kind", "marks"), [("numbers", " |"), ("words", ",|")])
def test_lists_that_are_parted_in_two_ways_are_refused(tmp_path, kind, marks):
    files = [log_of(tmp_path, mark, x=[*map(mark.join, LISTS[kind])]) for mark in marks]
    with pytest.raises(DataError, match=r"column 'x' has lists that are parted by \| or \^, and"):
        prescan(files)


@pytest.mark.parametrize("cell", ["[{}, {}]", "{} {}", "{}|{}"])
def test_equally_many_fractions_in_each_cell_are_numbers_as_in_parquet(tmp_path, cell):
    vectors = [[0.5, 2.0], [1.25, -3.0]]
    dataset = read(tmp_path, as_csv({"label": [0, 1], "x": [cell.format(*v) for v in vectors]}))
    assert numbers(dataset) == vectors
    assert contents(dataset) == contents(read(tmp_path, {"label": [0, 1], "x": vectors}))


def test_fractions_in_a_second_file_do_not_turn_the_first_ones_ids_into_numbers(tmp_path):
    first, second = log_of(tmp_path, x=USERS), log_of(tmp_path, "second", x=USERS + 0.5)
    with pytest.raises(DataError, match=r"second: column 'x' has fractions from this file on"):
        prescan([first, second])
    assert kinds(prescan([first, second], hints=Hints(numbers=["x"]))) == {"x": "number"}
    assert kinds(prescan([write(tmp_path, "label,x\n1,3\n"), second])) == {"x": "number"}
