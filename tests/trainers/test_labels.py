"""Which column is the label, what counts as a click, and which columns give that away."""

import numpy as np
import pytest
from click_logs import contents, kinds, log_of, prescan, read, write

from heterps_trainers.columns import leaks
from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.hints import Hints


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("male,CLICK,user\n0,1,a\n1,1,b\n", "click"),
        ("click,label\n0,1\n1,1\n", "label"),
        ("male,target\n0,1\n1,0\n", "target"),
        ("male,rating\n0,1\n1,0\n", "rating"),
    ],
)
def test_the_label_is_known_by_its_name(tmp_path, content, label):
    assert read(tmp_path, content).schema.label == label


@pytest.mark.parametrize(
    ("content", "candidates"),
    [
        ("user,won\n1,true\n2,FALSE\n", "'won'"),
        ("user,male,clicked on ad\nu1,0,1\nu2,1,0\nu3,1,\n", "'male', 'clicked on ad'"),
        ("user,rating,verified\nu1,5,true\nu2,1,false\n", "'rating', 'verified'"),
        ("target,won\n17,1\n18,0\n", "'target', 'won'"),
    ],
)
def test_two_values_make_no_column_the_label(tmp_path, content, candidates):
    with pytest.raises(DataError, match=f"{candidates} could be the label.*--label"):
        read(tmp_path, content)


def test_a_threshold_is_for_the_ratings_and_not_for_a_column_of_two_values(tmp_path):
    dataset = read(tmp_path, "mobile,rating\n0,4\n1,2\n", Hints(positive_from=4))
    assert (dataset.schema.label, contents(dataset)["label"]) == ("rating", [1, 0])


ACTIONS = "1,100,pv\n1,101,buy\n2,100, Buy\n2,102,cart\n"


def test_text_labels_are_named(tmp_path):
    def labels(*positives):
        hints = Hints("action", positives=positives)
        return contents(read(tmp_path, ACTIONS, hints, columns="user,item,action"))["label"]

    assert labels("buy") == [0, 1, 1, 0]
    assert labels("BUY", "cart") == [0, 1, 1, 1]
    with pytest.raises(DataError, match=r"line 1: column 'action' holds 'pv'.*--positive VALUE"):
        labels()
    with pytest.raises(DataError, match=r"is 'crat' on no row.*'pv', 'buy', 'Buy', 'cart'"):
        labels("buy", "crat")
    with pytest.raises(ValueError, match="cannot be blank"):
        labels("NA")


def test_a_named_label_may_be_stored_as_a_number_and_may_not_be_blank(tmp_path):
    hints = Hints(positives=["2"])
    assert contents(read(tmp_path, {"label": [1.0, 2.0], "a": [1, 2]}, hints))["label"] == [0, 1]
    with pytest.raises(DataError, match="line 3: column 'label' has no value"):
        read(tmp_path, "label,a\n2,x\n,y\n", hints)
    with pytest.raises(ValueError, match="not both"):
        Hints(positives=["2"], positive_from=2)


ROWS = 1500
RANDOM = np.random.default_rng(0)
STARS, CHANCE = RANDOM.integers(1, 6, ROWS), RANDOM.random(ROWS)
CLICKS = STARS >= 4


def beside_the_label(folder, column, rows=ROWS, hints=None):
    path = log_of(folder, label=CLICKS[:rows] * 1, user=np.arange(rows) % 50, x=column[:rows])
    return prescan(path, hints=hints)


LEAKS = {
    "rating": (STARS, "its value always tells"),
    "words": (np.array(["bad", "fine", "dull", "good", "best"])[STARS - 1], "always tells"),
    "seconds past a threshold": ((STARS + CHANCE).round(6), "always tells"),
    "rating on some rows": (np.where(CHANCE < 0.6, STARS, ""), "always tells"),
    "order of each click": (np.where(CLICKS, np.arange(ROWS), ""), "that were clicked"),
    "purchase after some clicks": (CLICKS & (CHANCE < 0.3), "that were clicked"),
    "order, or a dash": (np.where(CLICKS, np.arange(ROWS), "-"), "always tells"),
    "price of some clicks": (np.where(CLICKS & (CHANCE < 0.5), STARS, "-"), "that were clicked"),
    "rating with a stray bar": (np.where(CHANCE < 0.002, "a|b", STARS), "always tells"),
    "list on clicks": (np.where(CLICKS, "a|b", ""), "that were clicked"),
    "reason for no click": (np.where(CLICKS, "", np.arange(1, ROWS + 1)), "were not clicked"),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_column_that_gives_the_label_away_is_refused_until_it_is_named(tmp_path, leak):
    column, how = LEAKS[leak]
    with pytest.raises(DataError, match=f"column 'x' gives the label 'label' away.*{how}"):
        beside_the_label(tmp_path, column)
    assert "x" in kinds(beside_the_label(tmp_path, column, hints=Hints(ids=["x"])))
    assert beside_the_label(tmp_path, column, hints=Hints(ignored=["x"])).unused == ("x",)
    assert "x" in kinds(beside_the_label(tmp_path, column, rows=leaks.FEWEST_ROWS - 1))


NEAR_LEAKS = {
    "right 99 times in 100": CLICKS ^ (CHANCE < 0.01),
    "wrong once, late": np.where(np.append(CLICKS[:-1], ~CLICKS[-1]), "on", "off"),
    "set on a few clicks": np.where(CLICKS & (CHANCE < 0.05), "coupon", ""),
    "never set": np.full(ROWS, ""),
    "nearly unique": np.array([f"r{n}" if n else "" for n in range(ROWS)]),
    "one value never clicks": np.where(~CLICKS & (CHANCE < 0.5), "hidden", "shown"),
}


@pytest.mark.parametrize("name", NEAR_LEAKS)
def test_a_strong_or_rare_feature_is_no_leak(tmp_path, name):
    assert "x" in kinds(beside_the_label(tmp_path, NEAR_LEAKS[name]))


def test_a_leak_is_found_in_a_log_that_is_sorted_by_label(tmp_path, monkeypatch):
    monkeypatch.setattr("heterps_trainers.columns.sample.SAMPLE_ROWS", 1000)
    monkeypatch.setattr("heterps_trainers.reading.text.BLOCK_BYTES", 2000)
    stars = np.sort(np.tile(STARS, 2))
    with pytest.raises(DataError, match="column 'x' gives the label"):
        prescan(log_of(tmp_path, label=stars // 4, user=np.arange(2 * ROWS) % 50, x=stars))
    prescan(log_of(tmp_path, label=stars // 4, x=np.arange(2 * ROWS) % 50))


def test_rows_that_stand_twice_do_not_make_their_id_a_leak(tmp_path):
    rows = "".join(f"{click:d},r{n},{n % 7}\n" for n, click in enumerate(CLICKS))
    assert "request" in kinds(prescan(write(tmp_path, "label,request,site\n" + rows * 2)))
