"""A later file is refused if its ids are written otherwise, and read if they are only new."""

import json
import unicodedata
import uuid
from decimal import Decimal

import jobs
import numpy as np
import pytest
from click_logs import log_of, write
from train_runs import QUICK, command, quickly, refusal, report, run

import heterps
from heterps_trainers.config import Request, TrainConfig
from heterps_trainers.feeding.dataset import Inputs
from heterps_trainers.lockstep import InputError
from heterps_trainers.run import run_files

pytestmark = pytest.mark.usefixtures("one_thread")

ERRORS = (ValueError, heterps.Error)
RANDOM = np.random.default_rng(0)
LONG = RANDOM.integers(2**60, 2**62, 80).tolist()
UUIDS = [str(uuid.UUID(bytes=RANDOM.bytes(16))) for _ in range(80)]
DAYS = [(2024, 3, day) for day in range(1, 29)]


def each(form, values):
    return [
        form.format(*value) if isinstance(value, tuple) else form.format(value) for value in values
    ]


ISO, TOMORROW = each("{}-{:02}-{:02}", DAYS), each("{}-04-{:02}", [(2024, 1), (2024, 22)])
NAMES = each("user{}", range(80))
LISTS = [f"{n}|{n + 1}|{n % 7}" for n in range(80)]
WORDS = ["Science Fiction|War", "War|Drama", "Drama"]

# The ids of training, the same in another form, words that name the cause, and some new ids.
CHANGES = {
    "dates respelled": (ISO, each("{1}/{2}/{0}", DAYS), "dates like YYYY-NN-NN", TOMORROW),
    "new dates respelled": (ISO, ["1 Apr 2024"], "dates like", ["2024-04-01T00:00:00Z"]),
    "dates as serial numbers": (ISO, [45355, 45356], "dates like", ["unknown"]),
    "dates with a time": (ISO, ["2024-03-04 10:00"], "a time of day", TOMORROW),
    "day and month swapped": (
        each("{1}/{2}/{0}", DAYS),
        each("{2}/{1}/{0}", DAYS),
        "the day first",
        ["4/1/2024", "12/25/2024"],
    ),
    "dates padded": (each("{1}/{2}/{0}", DAYS), ["03/04/2024"], "leading zeros", ["4/1/2024"]),
    "dates for numbers": ([20240304, 20240305], ISO, "dates like YYYYNNNN", [20240401]),
    "dates for names": (NAMES, ISO, "a date, and training had none", [20240401]),
    "midnight dropped": (
        ["03/01/2024 00:00"],
        ["03/01/2024"],
        "no time of day",
        ["03/02/2024 00:00"],
    ),
    "months in short": (["01 March 2024"], ["01 Mar 2024"], "month in short", ["02 May 2024"]),
    "months of a spreadsheet": (["2024-03"], ["Mar-24"], "dates like YYYY-NN", ["2024-04"]),
    "ids as floats": (LONG, each("{:.1f}", LONG[:1]), "rounded like a float", [LONG[0] + 1]),
    "ids through a float64": (LONG[:40], each("{:.0f}", LONG[:40]), "rounded", LONG[40:]),
    "ids through javascript": (
        LONG[:40],
        [int(Decimal(repr(float(n)))) for n in LONG[:9]],
        "17 digits",
        [LONG[50] // 100 * 100],
    ),
    "ids through a spreadsheet": (
        LONG[:40],
        [n - n % 10**4 for n in LONG[:2]],
        "rounded",
        LONG[40:],
    ),
    "ids through a float32": (
        [n >> 33 for n in LONG[:40]],
        [int(np.float32(n >> 33)) for n in LONG[:40]],
        "rounded as a float32",
        [n >> 33 for n in LONG[40:]],
    ),
    "upper case": (NAMES[:40], ["USER1"], "letter case than training's 'user1'", NAMES[40:]),
    "lower case": (["iPhone", "web"], ["web", "iphone"], "training's 'iPhone'", ["iPad", "tv"]),
    "new ids in upper case": (UUIDS[:40], [*map(str.upper, UUIDS[40:])], "upper", UUIDS[40:]),
    "long names": (
        ["Rio de Janeiro", "iPhone 14 Pro Max"],
        ["iphone 14 pro max"],
        "case",
        ["oslo"],
    ),
    "second half": (range(80), [*range(300), *each("{0} {0}", range(300))], "list", range(600)),
    "accents lost": (["München", "José"], ["M?nchen", "Jose"], "characters", ["José", "Jose"]),
    "base 64": (["aB", "ab", "Ab", "Cd"], ["AB", "CD"], "letter case", ["AB", "cD", "aB"]),
    "accents apart": (
        [*NAMES, "Zoë"],
        [*NAMES, unicodedata.normalize("NFD", "Zoë")],
        r"'Zoe\\u0308' here",
        [*NAMES, "Zoé"],
    ),
    "another encoding": (["Zoë"], ["Zoë".encode().decode("cp1252")], "other characters", ["Noé"]),
    "uuids without dashes": (UUIDS[:40], [UUIDS[0].replace("-", "")], "characters", UUIDS[40:]),
    "one fraction": (range(80), [*range(80), 2.5], "a fraction", ["80.0", "guest"]),
    "fractions for names": (NAMES, [0.5, 1.25], "a fraction", [5, 6]),
    "lists by spaces": (LISTS, ["900 901 9"], "parted by ' '", ["[900, 901]", "900^901"]),
    "lists by slashes": (WORDS, ["War/Drama"], "parted by '/'", ["Film Noir", "Western|War"]),
    "lists by a control": (LISTS, [*range(80), "1\x022"], "parted by", ["900", "A+"]),
    "lists for ids": (
        ["a", "b"],
        ["a b", "b a", "a a"],
        "parted by",
        ["a-b", "b-a", "a-a", "7 Q1"],
    ),
    "lists by bars": (["1 2 3", "2 5"], ["1|2|3"], r"parted by '\|'", ["7 8", "9"]),
    "a row of units": (range(80), ["-", 1, 2], "row of units", [1, "-", 2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_predict_refuses_another_form_and_reads_new_ids(tmp_path, change):
    ids, changed, cause, new = CHANGES[change]
    model = quickly(log_of(tmp_path, x=[*ids] * 2))
    later = log_of(tmp_path, "later", x=changed)
    with pytest.raises(ERRORS, match=rf"later, line \d+: column 'x' .*{cause}"):
        command("predict", model, later)
    predicted, _ = command("predict", model, log_of(tmp_path, "new", x=new))
    assert len(predicted.split()) == 1 + len(new)


def test_ids_of_another_column_are_refused_but_small_integers_are_anyones(tmp_path):
    columns = {
        "user": NAMES[:40],
        "item": UUIDS[:40],
        "last_item": UUIDS[:5] * 8,
        "age": range(40),
        "size": range(100, 140),
        "shop": range(500_000, 500_040),
        "city": range(500_040, 500_080),
        "ad": [n >> 32 for n in LONG[:40]],
    }
    model = quickly(log_of(tmp_path, **{name: [*ids] * 2 for name, ids in columns.items()}))

    def predict(**taken_from):
        moved = {name: columns[other] for name, other in taken_from.items()}
        return command("predict", model, log_of(tmp_path, "later", **columns | moved))[1]

    with pytest.raises(ValueError, match=r"column 'user' .* those of column 'item'"):
        predict(user="item")
    with pytest.raises(ValueError, match=r"column 'city' .* those of column 'shop'"):
        predict(shop="city", city="shop")
    for column, owner in ("age", "shop"), ("shop", "ad"):
        with pytest.raises(ValueError, match=f"column '{column}' .* those of column '{owner}'"):
            predict(**{column: owner})
    assert "'age' 100.0%" in predict(age="size", size="age")
    assert "'shop' 100.0%" in predict(shop="city")  # New shops may be counted up this far.
    columns["other"] = UUIDS[5:40] + UUIDS[5:10]
    assert "'last_item' 100.0%" in predict(last_item="other")


def test_each_later_file_of_training_is_compared_and_the_change_can_be_accepted(tmp_path):
    first, later = log_of(tmp_path, x=NAMES * 2), log_of(tmp_path, "later", x=["USER1", "USER2"])
    model = quickly(first)
    for arguments in (
        [first, later],
        [first, "--valid", later],
        [first, "--test", later],
        [later, "--init", model],
        [first, "--test", later, "--out", model, "--resume"],
    ):
        assert "later, line 2: column 'x' has changed its form" in refusal(*arguments, *QUICK)
        run(*arguments, *QUICK, "--accept-changed=X")
    assert "'x' 100.0%" in command("predict", model, later, "--accept-changed=x")[1]
    with pytest.raises(ValueError, match="reads no column 'y'; give --accept-changed one of 'x'"):
        command("predict", model, later, "--accept-changed=y")


def test_very_long_cells_are_compared_like_any_others(tmp_path):
    model = quickly(log_of(tmp_path, x=["É " * 200_000 + "x", "0." + "1" * 500_000 + "x"]))
    with pytest.raises(ValueError, match="letter case"):
        command("predict", model, log_of(tmp_path, "later", x=["0." + "1" * 500_000 + "X"]))


def test_each_value_of_a_partition_is_no_change(tmp_path):
    for grade, price in ("A", 1), ("A+", 2.5), ("B", 3):
        log_of(tmp_path, f"grade={grade}/price={price}/log", x=range(7, 207))
    assert report(tmp_path, *QUICK)["features"] == {"grade": "id", "price": "number"} | {"x": "id"}


def test_an_accepted_form_is_the_models_from_then_on(tmp_path):
    model, later = quickly(log_of(tmp_path, x=[1, 2])), log_of(tmp_path, "later", x=[1.5, 2])
    assert "a fraction" in refusal(later, "--init", model)
    assert (
        "'x' 0.0%"
        in command("predict", quickly(later, "--init", model, "--accept-changed=x"), later)[1]
    )


def test_one_file_may_not_have_an_id_with_its_accents_both_ways(tmp_path):
    apart = unicodedata.normalize("NFD", "Zoë")
    assert "line 3: column 'x' holds 'Zoë' with its accents" in refusal(
        log_of(tmp_path, x=["Zoë", apart])
    )
    assert "separate characters" in run(log_of(tmp_path, x=["Zoe", apart]), *QUICK).stderr


def test_a_key_of_json_may_be_left_out_only_if_training_left_it_out(tmp_path):
    def lines(name, *rows):
        return write(tmp_path, "\n".join(map(json.dumps, rows)), name)

    model = quickly(lines("log", {"label": 1, "user": 1, "coupon": 2}, {"label": 0, "user": 2}))
    assert "'coupon' has no ids" in command("predict", model, lines("later", {"user": 1}))[1]
    assert "'user' has no ids" in command("predict", model, lines("later", {"user": None}))[1]
    with pytest.raises(ValueError, match="the file lacks 'user'"):
        command("predict", model, lines("later", {"userId": 1, "coupon": 2}))


def logs_with_unknown_ids(folder):
    train = log_of(folder, user=[1, 2], tags=["a|b", "b"], price=[0.5, 1])
    tags = ["a|c|d", "", "b", ""]
    return train, log_of(folder, "test", user=[1, 2, 2, 9] * 3, tags=tags * 3, price=[99] * 12)


def test_predict_and_the_test_report_each_columns_unknown_ids(tmp_path, monkeypatch, device):
    monkeypatch.setattr("heterps_trainers.loop._EVAL_BATCH_SIZE", 5)
    monkeypatch.setattr("heterps_trainers.columns.unknown._BATCHES", 2)
    train, test = logs_with_unknown_ids(tmp_path)
    found = report(train, *QUICK, "--test", test, "--out", tmp_path / "model", "--device", device)
    assert found["test_unknown_ids"] == {"tags": 0.5, "user": 0.25}
    assert report(train, *QUICK)["test_unknown_ids"] is None
    _, notes = command("predict", tmp_path / "model", test, "--device", device)
    assert notes == "unknown ids: 'tags' 50.0%, 'user' 25.0%\n"


def _train_from(job, model, train, test):
    request = Request(TrainConfig(epochs=1), init=model)
    try:
        return run_files(Inputs([train], test=[test]), request, job.communicator).test_unknown_ids
    except InputError as error:
        return str(error)


@jobs.with_jobs(layouts=["1x3"], routes=["direct"], launchers=["torchrun"])
def test_ranks_count_and_refuse_together(job, tmp_path):
    train, test = logs_with_unknown_ids(tmp_path)
    model, changed = quickly(train), log_of(tmp_path, "changed", user=[1], tags=["A|B"], price=[1])
    found = job.run(_train_from, model=model, train=train, test=test)
    assert found == [{"tags": 0.5, "user": 0.25}] * 3
    (said,) = {*job.run(_train_from, model=model, train=train, test=changed)}
    assert "column 'tags' has changed its form" in said
