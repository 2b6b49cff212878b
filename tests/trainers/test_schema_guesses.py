import pytest
from click_logs import contents, hashed, kinds, prescan, read, write

from heterps_trainers.columns import sample
from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.formats import Options
from heterps_trainers.reading.hints import Hints


def wide_log(rows):
    lines = (f"{n % 2},{n},r-{n},{n // 2},{n}.5,{n}|{n + 1}\n" for n in range(rows))
    return "label,row,request,user,price,tags\n" + "".join(lines)


@pytest.mark.usefixtures("any_block_size")
def test_ids_that_are_unique_to_each_row_are_left_out_unless_asked_for(tmp_path):
    dataset = read(tmp_path, wide_log(60))
    assert kinds(dataset) == {"price": "number", "tags": "list", "user": "id"}
    assert dataset.unused == ("request", "row")
    assert read(tmp_path, wide_log(60), Hints(ids=["row"])).unused == ("request",)
    assert not read(tmp_path, wide_log(sample.MIN_ROWS_TO_BE_UNIQUE - 1)).unused


def test_only_the_first_rows_are_guessed_from_and_a_later_list_is_still_parted(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 1)
    dataset = read(tmp_path, "label,a\n1,x\n0,x|y\n")
    assert kinds(dataset) == {"a": "id"}
    assert contents(dataset)["a"] == [[hashed("x")], [hashed("x"), hashed("y")]]


def test_later_files_are_read_by_the_schema_of_the_first(tmp_path):
    first = write(tmp_path, "label,price,tags\n1,2.5,a|b\n")
    dataset = prescan(first, write(tmp_path, "extra;tags;price;label\nx;a;3;0\n", "valid"))
    expected = read(tmp_path, "label,price,tags\n0,3,a\n", Hints(numbers=["price"]))
    assert contents(dataset, dataset.valid) == contents(expected)


def test_a_file_that_lacks_a_column_is_refused(tmp_path):
    full, narrow = (
        write(tmp_path, "label,a,b\n1,2,3\n"),
        write(tmp_path, "label,a\n1,7\n", "narrow"),
    )
    for files in ([full, [], narrow], [[full, narrow]]):
        with pytest.raises(DataError, match="narrow: the file lacks 'b'"):
            prescan(*files)
    assert prescan([narrow, full]).unused == ("b",)


def test_bad_hints_are_explained(tmp_path):
    with pytest.raises(ValueError, match="both --label and --id"):
        read(tmp_path, "label,a\n1,2\n", Hints("label", ids=["LABEL"]))
    with pytest.raises(DataError, match=r"no column 'b'; the file has 'label', 'a'\. .* --number"):
        read(tmp_path, "label,a\n1,2\n", Hints(numbers=["b"]))
    with pytest.raises(ValueError, match="--positive-from is nan"):
        Hints(positive_from=float("nan"))


@pytest.mark.parametrize(
    "word", [{"format": "xml"}, {"columns": "a,A"}, {"decimal": ";"}, {"encoding": "hex"}]
)
def test_a_bad_option_is_named(word):
    with pytest.raises(ValueError, match=f"^--{next(iter(word))} is "):
        Options.parse(**dict.fromkeys(("format", "columns", "decimal", "encoding")) | word)
