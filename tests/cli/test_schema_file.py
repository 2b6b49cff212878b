"""`schema.toml`, and `--schema`."""

import tomllib

import numpy as np
import pytest
from click_logs import criteo_row, log_of, write
from train_runs import QUICK, assert_same_run, command, quickly, refusal, report, run

from heterps_trainers.columns.schema_file import read_schema
from heterps_trainers.reading.formats import AVAZU_COLUMNS
from heterps_trainers.record import read_record

pytestmark = pytest.mark.usefixtures("one_thread")

ODD = '"""a\\b\x7f"" = 1 # é[x]"'
AVAZU = ",".join(["7", "1", "14102100", "5", "0", *["1fbe01fe"] * 9, *"1" * 10])
LOGS = {
    "table": (
        f"action;user;seen;price;fit;version;time;{ODD}\n"
        "buy;auth0|1;1 2 3;2.5;[0.5, 1];1.10;1700000000;a|b\n"
        "view;auth0|2;2 5;1;[2, 1];1.2;1700000001;b\n",
        ["--label=action", "--positive=buy", "--id=version"],
    ),
    "no header": ("4,a\n2,b\n", ["--columns=rating,user", "--positive-from=3.5"]),
    "criteo": (criteo_row(), []),
    "avazu": (f"{','.join(AVAZU_COLUMNS)}\n{AVAZU}\n", []),
    "libffm": ("1 0:5:1 0:6:0.5\n0 1:5:1\n", []),
    "key:slot": ("0:1 5:2\n1:1 5:2\n", ["--format=key:slot"]),
    "multislot": ("1 1 2 0.5 0.25 1 7\n1 0 2 0 1.5 1 8\n", []),
}


@pytest.mark.parametrize("name", LOGS)
def test_the_written_schema_gives_the_same_model_with_no_other_option(tmp_path, name):
    content, options = LOGS[name]
    model = quickly(log := write(tmp_path, content), *options)
    run(log, *QUICK, "--schema", model / "schema.toml", "--out", again := tmp_path / "again")
    assert read_record(again).schema.features == read_record(model).schema.features
    assert_same_run(again, model)
    assert command("predict", again, log) == command("predict", model, log)


def test_an_edited_schema_takes_the_place_of_every_guess(tmp_path):
    stars = np.arange(1200) % 5 + 1
    columns = {"age": stars * 7 % 3, "tags": ["a|b"] * 1200, "time": 1_700_000_000 + stars}
    log = log_of(tmp_path, label=stars // 4, stars=stars, **columns)
    text = (quickly(log, "--ignore=stars") / "schema.toml").read_text()
    assert tomllib.loads(text)["columns"] == {
        "age": {"kind": "id", "separators": "|^"},
        "tags": "list",
        "time": "ignore",
        "stars": "ignore",
    }
    text = text.replace('kind = "id"', 'kind = "number"').replace('= "list"', '= "id"')
    edited = write(tmp_path, text.replace('= "ignore"', '= "id"').encode("utf-8-sig"), "edited")
    found = report(log, *QUICK, "--schema", edited)
    assert found["features"] == {"age": "number", "stars": "id", "tags": "id", "time": "id"}
    assert found["keys"] == 3 + 5 + 1 + 5


SHORT = '[label]\ncolumn = "Label"\n[columns]\nUser = "id"\n'


def test_a_column_that_a_schema_lacks_is_left_out_and_one_that_the_log_lacks_is_refused(tmp_path):
    schema = write(tmp_path, SHORT, "schema")
    found = report(log_of(tmp_path, user=[1], item=[2]), *QUICK, "--schema", schema)
    assert (found["features"], found["unused"]) == ({"user": "id"}, ["item"])
    assert "the file lacks 'user'" in refusal(log_of(tmp_path, item=[2]), "--schema", schema)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,user\n", "is not TOML"),
        (SHORT.encode("utf-16"), "is not TOML in UTF-8"),
        ("[columns]\n", "lacks 'label'"),
        ("version = 3\n" + SHORT, "version = 3, which must be from 1 to 2"),
        ("colums = 1\n" + SHORT, "has 'colums', and takes"),
        (SHORT + 'a = "text"', "column 'a' has kind = 'text', which must be one of 'id'"),
        (SHORT + "a = [1]", "column 'a' has kind"),
        (SHORT + 'a = { kind = "id", width = 2 }', "column 'a', of kind 'id', has 'width'"),
        (SHORT + 'a = { kind = "number", width = 0 }', "width = 0"),
        (SHORT + 'a = { kind = "id", separators = " " }', 'make it a "list"'),
        (SHORT + 'user = "list"', "column 'user' is blank, the label, or there twice"),
        (SHORT + 'label = "id"', "column 'label' is blank, the label"),
        (SHORT.replace('"id"', '"ignore"'), "no column to learn from"),
        (SHORT.replace("\n[c", "\npositive_from = nan\n[c"), "must be a finite number"),
    ],
)
def test_a_bad_schema_is_refused_with_its_entry(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"the schema .*log.* {message}"):
        read_schema(write(tmp_path, text))


def test_options_that_contradict_each_other_are_refused(tmp_path):
    log, schema = log_of(tmp_path, user=[1], like=[0]), write(tmp_path, SHORT, "schema")
    with pytest.raises(ValueError, match="leave out --label, --id"):
        run(log, "--schema", schema, "--id=user")
    with pytest.raises(ValueError, match=r"a model has one label.*--ignore"):
        run(log, "--label=label", "--label=like")
    model = quickly(log, "--label=label", "--label=LABEL")
    assert "reads column 'like' otherwise" in refusal(log, "--init", model, "--schema", schema)
    assert "had other labels" in refusal(log, "--init", model, "--positive=1")
    run(log, "--init", model, "--schema", model / "schema.toml")


def test_a_positive_value_that_no_row_has_is_refused_in_a_schema_too(tmp_path):
    schema = write(tmp_path, SHORT.replace("\n[c", '\npositive = ["buy"]\n[c'), "schema")
    said = refusal(log_of(tmp_path, label=["bought"], user=[1]), "--schema", schema)
    assert "column 'label' is 'buy' on no training row" in said


def test_a_run_replaces_only_a_schema_that_it_wrote(tmp_path):
    log, own = log_of(tmp_path, user=[1, 2]), write(tmp_path, SHORT, "own/schema.toml")
    assert "move it away" in refusal(log, *QUICK, "--out", own.parent)
    run(log, *QUICK, "--out", own.parent, "--schema", own)
    run(log, "--epochs=2", "--out", own.parent, "--resume")
    assert own.read_text() == SHORT

    written = quickly(log) / "schema.toml"
    run(log, "--epochs=2", "--out", written.parent, "--resume", "--id=user")
    assert "as_written = true" in written.read_text()
    written.write_text(edited := written.read_text().replace('kind = "id"', 'kind = "list"'))
    assert "give it as --schema" in refusal(log, "--epochs=3", "--out", written.parent, "--resume")
    assert written.read_text() == edited
