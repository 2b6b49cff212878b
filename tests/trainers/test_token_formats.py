"""libsvm, libfm, libffm and Paddle's three."""

import math

import pytest
from click_logs import bucket, contents, kinds, numbers, prescan, read, write

from heterps_trainers.columns import sample
from heterps_trainers.feeding.parts import Place
from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.hints import Hints

pytestmark = pytest.mark.usefixtures("any_block_size")

LIBSVM = "# made by hand\n+1 3:1 9:0.5 # a note\n-1\n\n-1\t4:0 0:-20 3:1e-1\r\n"
MULTISLOT = "1 1 2 0.5 0.25 1 1001 3 7 8 9\n1 0 2 0 1.5 1 0 1 18446744073709551615\n"


@pytest.mark.parametrize("format", [None, "libsvm", "libfm"])
def test_libsvm_is_one_bag_of_weighted_ids(tmp_path, format):
    dataset = read(tmp_path, LIBSVM, format=format)
    assert (dataset.format, kinds(dataset)) == (format or "libsvm", {"features": "weighted id"})
    assert contents(dataset) == {"label": [1, 0, 0], "features": [[3, 9], [], [0, 3]]}
    weights = contents(dataset, weights=True)["features"]
    assert weights == [[1, 0.5], [], pytest.approx([-1 - math.log(20), 0.1])]


def test_libffm_has_a_bag_for_each_field(tmp_path):
    dataset = read(tmp_path, "1 0:5:1 2:6:0.5 0:7:0.25\n0 1:5:1\n")
    assert dataset.format == "libffm"
    assert contents(dataset) == {"label": [1, 0], "0": [[5, 7], []], "1": [[], [5]], "2": [[6], []]}
    assert contents(dataset, weights=True)["0"] == [[1, 0.25], []]


def test_slot_value_has_numbers_ids_and_lists(tmp_path):
    dataset = read(tmp_path, "Click:1 dense:0.5 dense:2 1:7 2:8 2:9\n2:0 click:0 dense:0.0\n")
    assert dataset.format == "slot:value"
    assert kinds(dataset) == {"1": "id", "2": "list", "dense[0]": "number", "dense[1]": "number"}
    assert numbers(dataset) == [[0.5, 2], [0, None]]
    found = contents(dataset)
    assert (found["label"], found["1"], found["2"]) == ([1, 0], [[7], []], [[8, 9], [0]])


def test_key_slot_has_its_label_in_slot_one(tmp_path):
    content = f"0:1 {2**64 - 2}:3 17:29 18:29 1:4\n1:1 {2**63}:3 0:4\n"
    dataset = read(tmp_path, content)
    assert dataset.format == "key:slot"
    assert contents(dataset) == {
        "label": [0, 1],
        "29": [[17, 18], []],
        "3": [[-2], [-(2**63)]],
        "4": [[1], [0]],
    }


def test_a_format_overrules_the_guess(tmp_path):
    content = "0:1 1:1\n0:0 1:2\n"
    assert read(tmp_path, content, Hints("0")).format == "slot:value"
    assert contents(read(tmp_path, "0:1 5:2\n1:1 5:2\n", format="key-slot"))["2"] == [[5], [5]]


@pytest.mark.parametrize("names", [None, "label,dense,user,tags"])
def test_multislot_has_counts_and_writes_an_empty_slot_as_zero(tmp_path, names):
    dataset = read(tmp_path, MULTISLOT, columns=names)
    label, dense, user, tags = (names or "slot1,slot2,slot3,slot4").split(",")
    assert (dataset.format, dataset.schema.label) == ("multislot", label)
    assert contents(dataset) == {
        "label": [1, 0],
        f"{dense}[0]": [[bucket(0.5)], [bucket(0)]],
        f"{dense}[1]": [[bucket(0.25)], [bucket(1.5)]],
        user: [[1001], []],
        tags: [[7, 8, 9], [-1]],
    }


def test_a_slot_that_comes_late_is_reported_and_can_be_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 2)
    content = "click:1 a:1\nclick:0 a:2\nclick:1 a:1 b:5\n"
    assert read(tmp_path, content).unused == ("b",)
    assert contents(read(tmp_path, content, Hints(ids=["b"])))["b"] == [[], [], [5]]


def test_a_rank_whose_rows_have_none_of_the_slots_does_not_refuse_the_file(tmp_path):
    files = write(tmp_path, "click:1 a:1\n"), write(tmp_path, "click:1 a:1\nclick:0 b:1\n", "valid")
    dataset = prescan(*files, place=Place(1, 2))
    assert contents(dataset, dataset.valid) == {"label": [0], "a": [[]]}


def test_a_file_with_none_of_the_slots_is_refused(tmp_path):
    first = write(tmp_path, "click:1 a:1\n")
    with pytest.raises(DataError, match="its rows have 'b', and none of the model's 'a'"):
        prescan(first, [first, write(tmp_path, "click:1 b:1\n", "valid")])


GOOD = "1 3:1\n" * 2
BAD_FILES = {
    "no colon": (GOOD + "0 4\n", "line 3: found '4', where libsvm has id:number"),
    "no weight": (GOOD + "0 4:x\n", "line 3: found '4:x'"),
    "infinite weight": (GOOD + "0 4:1e999\n", "line 3: found '4:1e999'"),
    "no label": (GOOD + "4:1\n", "line 3: column 'label' has no value"),
    "rating": (GOOD + "5 4:1\n", "line 3: column 'label' holds '5'"),
    "no field": ("1 0:3:1\n" * 2 + "0 4:1\n", "line 3: found '4:1', where libffm has field:id"),
    "two labels": (
        "click:1 a:1\nclick:1 click:0 a:1\n",
        "line 2: column 'click' holds '1', and more",
    ),
    "many slots": ("click:1 " + " ".join(f"s{n}:1" for n in range(5000)), "line 1: slot 's4095'"),
    "slot cut short": (MULTISLOT + "1 1 2 0.5\n", "line 3: the line ends before slot 'slot2'"),
    "slot too many": (MULTISLOT + "1 1 0 1 5 1 5 1 5\n", "line 3: found '1' after the last of 4"),
    "bad count": (MULTISLOT + "1 1 0.5 1\n", "line 3: found '0.5', where MultiSlot has the count"),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_line_is_refused(tmp_path, fault):
    content, message = BAD_FILES[fault]
    with pytest.raises(DataError, match=message):
        read(tmp_path, content)
