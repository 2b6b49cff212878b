import gzip
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from heterps_trainers import dataset, lines
from heterps_trainers.cells import DataError
from heterps_trainers.dataset import Dataset, read_dataset
from heterps_trainers.keys import bucket_keys, fnv1a
from heterps_trainers.schema import Hints, Kind
from heterps_trainers.share import Place, Share

CSV = "label,user,tags,price\n1,007,a|b,3.5\n0,,b,\n1,é,,0\n"


def hashed(text: str) -> int:
    return int(fnv1a(pa.array([text]))[0])


def bucket(number: float) -> int:
    return int(bucket_keys(np.array([number], np.float64))[0])


CSV_CONTENTS = {
    "label": [1, 0, 1],
    "price": [[bucket(3.5)], [], [bucket(0)]],
    "tags": [[hashed("a"), hashed("b")], [hashed("b")], []],
    "user": [[7], [], [hashed("é")]],
}


def contents(share: Share | None) -> dict[str, list]:
    assert share is not None
    log = share.own
    batch = log.batch(np.arange(len(log)))
    bags = iter(np.split(batch.keys, np.cumsum(batch.lengths)))
    columns = {name: [next(bags).tolist() for _ in range(len(log))] for name in log.features}
    return {"label": log.labels.tolist(), **columns}


def write(folder: Path, content: str | bytes, name: str = "log") -> Path:
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(folder: Path, content: str | bytes, hints: Hints | None = None) -> Dataset:
    return read_dataset([write(folder, content)], hints=hints)


def criteo_row(label: str = "0", count: str = "5", first_id: str = "68fd1e64") -> str:
    return "\t".join([label, count, *[""] * 12, first_id, *[""] * 25])


@pytest.fixture(params=["one block", "tiny blocks"])
def any_block_size(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    if request.param == "tiny blocks":
        monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 3)


FORMS = {
    "plain": CSV,
    "gzip": gzip.compress(CSV.encode()),
    "two gzip members": gzip.compress(CSV[:25].encode()) + gzip.compress(CSV[25:].encode()),
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no last newline": CSV.rstrip(),
    "blank lines": "\n" + CSV.replace("\n", "\n\n  \n,,,\n"),
    "tabs": CSV.replace(",", "\t"),
    "semicolons": CSV.replace(",", ";"),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "padded": CSV.replace(",", " , ").replace("|", " | "),
    "quoted": '"' + CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "capitals": CSV.replace("label,user", "Label,USER"),
    "pandas": ",label,user,tags,price\n0,True,7.0,a|b,3.5\n1,False,NA,b,nan\n2,1.0,é,,0.0\n",
    "other order": "price,tags,label,user\n3.5,a|b,1,7\n,b,0,\n0,,1,é\n",
    "carets": CSV.replace("|", "^^"),
}


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_samples(tmp_path: Path, form: str) -> None:
    assert contents(read(tmp_path, FORMS[form]).train) == CSV_CONTENTS


@pytest.mark.parametrize("end", ["\n", "\r\n", "\t\n"])
def test_raw_criteo_keeps_missing_apart_from_zero(tmp_path: Path, end: str) -> None:
    rows = [
        criteo_row("1", "", "1234e567"),
        criteo_row("0", "0", "00000000"),
        criteo_row("0", "-1", ""),
        criteo_row("1", "-3", "1234e568"),
    ]
    found = contents(read(tmp_path, "".join(row + end for row in rows).rstrip("\r\n")).train)
    assert len(found) == 40
    assert found["label"] == [1, 0, 0, 1]
    assert found["i1"] == [[], [bucket(0)], [bucket(-1)], [bucket(-3)]]
    assert found["c1"] == [[hashed("1234e567")], [0], [], [hashed("1234e568")]]
    assert found["c26"] == [[]] * 4


def test_criteo_reads_the_same_with_a_header(tmp_path: Path) -> None:
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    with_header = ",".join(names) + "\n" + criteo_row(count="260.0").replace("\t", ",")
    raw = criteo_row(count="260")
    assert contents(read(tmp_path, with_header).train) == contents(read(tmp_path, raw).train)


def test_a_header_of_numbers_is_not_taken_for_criteo(tmp_path: Path) -> None:
    text = ",".join(["label", *map(str, range(39))]) + "\n" + ",".join("1" * 40)
    assert read(tmp_path, text).train.total == 1


def test_large_ids_stay_exact_beside_blanks_and_decimal_points(tmp_path: Path) -> None:
    text = f"label,id\n0,{2**53}\n0,\n1,{2**53 + 1}.0\n1,{2**64 - 1}\n"
    assert contents(read(tmp_path, text).train)["id"] == [[2**53], [], [2**53 + 1], [-1]]


def test_quotes_inside_cells_are_kept(tmp_path: Path) -> None:
    text = 'label,id\n0,5" disk\n1,"a,""b"""\n'
    assert contents(read(tmp_path, text).train)["id"] == [[hashed('5" disk')], [hashed('a,"b"')]]


BAD_FILES = {
    "short row": ("label,a\n\n1,x\n\n0\n", "line 5: found 1 fields, where the header"),
    "long row": ("label,a\n1,x\n0,y,z\n", "line 3: found 3 fields"),
    "rating": ("label,a\n1,x\n\n4,y\n", "line 4: column 'label' holds '4'"),
    "no label": ("label,a\n1,x\n,y\n", "line 3: column 'label' has no value"),
    "second header": ("label,a\n1,x\nlabel,a\n", "line 3: column 'label' holds 'label'"),
    "open quote": ('label,a\n1,x\n0,"y\n1,z\n', "line 3: a quote is not closed"),
    "rounded id": ("label,a\n1,5\n0,1.23E+18\n", "line 3: column 'a' holds '1.23E+18'"),
    "decimal comma": ("label;a\n1;3,9\n", "line 2: column 'a' holds '3,9'"),
    "grouped digits": ("label,a\n1,1 234\n", "line 2: column 'a' holds '1 234'"),
    "word in numbers": ("label,a\n1,.5\n0,2\n0,low\n", "line 4: column 'a' holds 'low'"),
    "overflow": ("label,a\n1,.5\n0,2\n0,1e999\n", "line 4: column 'a' holds '1e999'"),
    "windows-1252": ("label,a\n1,x\n0,é\n".encode("cp1252"), "line 3: found a byte that is not"),
    "nul": ("label,a\n1,\0\n", "line 2: found a NUL"),
    "huge line": ("label,a\n1," + "x" * 3 * lines.MAX_LINE_BYTES, "line 2: the line is longer"),
    "title": ("Clicks\nlabel,a\n1,x\n", "line 1: expected a header"),
    "repeated name": ("label,a,A\n1,x,y\n", "line 1: 'a' appears 2 times"),
    "unnamed column": ("label,,a\n1,x,y\n", "line 2: field 2 holds 'x'"),
    "other label": ("clk,a\n1,x\n", "no column 'label'; the first line names 'clk', 'a'"),
    "only a label": ("label,\n1,\n", "no column to learn from"),
    "only a header": ("label,a\n", "no rows"),
    "empty": ("", "no rows"),
    "cut gzip": (gzip.compress(CSV.encode())[:-9], "damaged or cut short"),
    "parquet": (b"PAR1\x15\x04", "Parquet"),
    "criteo without labels": (criteo_row()[2:], "line 1: found 39 fields and no header"),
    "criteo cut short": (f"{criteo_row()}\n{criteo_row()[:20]}", "line 2: found 15 fields"),
    "criteo bad first row": (criteo_row(count="x"), "line 1: column 'i1' holds 'x'"),
    "criteo grouped count": (criteo_row(count="2.503"), "line 1: column 'i1' holds '2.503'"),
}


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_line(tmp_path: Path, fault: str) -> None:
    content, message = BAD_FILES[fault]
    with pytest.raises(DataError) as caught:
        read(tmp_path, content)
    assert str(caught.value).startswith(str(tmp_path / "log"))
    assert message in str(caught.value)


def test_hints_overrule_guesses(tmp_path: Path) -> None:
    text = "Clk,version,age,path,note\n1,1.5,30,a|b,x\n"
    hints = Hints("CLK", ids=["version", "path"], numbers=["age"], ignored=["note"])
    assert contents(read(tmp_path, text, hints).train) == {
        "label": [1],
        "age": [[bucket(30)]],
        "path": [[hashed("a|b")]],
        "version": [[hashed("1.5")]],
    }


def test_a_column_cannot_have_two_roles(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="both --label and --id"):
        read(tmp_path, CSV, Hints(ids=["label"]))


def test_validation_and_test_files_are_read_by_the_training_schema(tmp_path: Path) -> None:
    valid = write(tmp_path, FORMS["other order"], "valid")
    test = write(tmp_path, "extra,price,user,tags,label\nx,3,7,a,0\n", "test")
    data = read_dataset([write(tmp_path, CSV)], valid, test)
    assert [feature.kind for feature in data.schema.features] == [Kind.NUMBER, Kind.LIST, Kind.ID]
    assert contents(data.valid) == CSV_CONTENTS
    assert contents(data.test)["price"] == [[bucket(3)]]


@pytest.mark.parametrize("sample_rows", [1, 100])
def test_every_training_row_is_read_once(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, sample_rows: int
) -> None:
    monkeypatch.setattr(dataset, "SAMPLE_ROWS", sample_rows)
    paths = [write(tmp_path, FORMS[form], form) for form in ("plain", "other order", "gzip")]
    expected = {name: column * 3 for name, column in CSV_CONTENTS.items()}
    assert contents(read_dataset(paths).train) == expected


def test_files_with_other_columns_are_refused(tmp_path: Path) -> None:
    full, narrow = write(tmp_path, CSV), write(tmp_path, "label,user,tags\n1,7,a\n", "narrow")
    with pytest.raises(DataError, match="narrow: the header lacks 'price'"):
        read_dataset([full], test=narrow)
    with pytest.raises(DataError, match="'price'; training files must have the same columns"):
        read_dataset([narrow, full])


def test_the_held_out_tenth_is_seeded_and_apart_from_the_rest(tmp_path: Path) -> None:
    data = read(tmp_path, "label,id\n" + "".join(f"{row % 2},{row}\n" for row in range(1000)))
    split = data.with_validation(seed=1)
    held, kept = contents(split.valid)["id"], contents(split.train)["id"]
    assert len(held) == 100
    assert sorted(held + kept) == [[row] for row in range(1000)]
    assert held == contents(data.with_validation(seed=1).valid)["id"]
    assert held != contents(data.with_validation(seed=2).valid)["id"]
    assert split.with_validation(seed=2) is split


def read_on_ranks(world_size: int, *files: list[Path] | Path) -> list[Dataset]:
    return [read_dataset(*files, place=Place(rank, world_size)) for rank in range(world_size)]


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("world_size", [2, 3, 9])
@pytest.mark.parametrize("form", ["csv", "criteo"])
def test_each_row_is_held_by_exactly_one_rank(tmp_path: Path, form: str, world_size: int) -> None:
    def file(rows: range) -> Path:
        if form == "criteo":
            text = "".join(f"{criteo_row(str(n % 2), str(n), f'{n:08x}')}\n\n" for n in rows)
        else:
            text = "label,id,tags,price\n" + "".join(
                f"{n % 2},{n},{'a|' * n},{n}.5\n\n" for n in rows
            )
        return write(tmp_path, text, str(rows.start))

    files = [file(range(4)), file(range(4, 5)), file(range(5, 7))], file(range(7, 12))
    whole = read_dataset(*files)
    for rank, data in enumerate(read_on_ranks(world_size, *files)):
        assert data.schema == whole.schema
        for share, log, total in ((data.train, whole.train, 7), (data.valid, whole.valid, 5)):
            assert share.total == total
            assert share.numbers.tolist() == [*range(rank, total, world_size)]
            assert contents(share) == {
                name: column[rank::world_size] for name, column in contents(log).items()
            }


def test_all_ranks_infer_the_schema_from_the_same_rows(tmp_path: Path) -> None:
    path = write(tmp_path, "label,price,tags\n0,1,a|b\n1,2.5,a\n")
    for data in read_on_ranks(2, [path]):
        assert [feature.kind for feature in data.schema.features] == [Kind.NUMBER, Kind.LIST]


def test_past_the_sample_only_its_own_rank_parses_a_row(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(dataset, "SAMPLE_ROWS", 1)
    path = write(tmp_path, "label,a\n1,x\n0,y\n\n1,z\n0,too,long\n")
    assert contents(read_dataset([path], place=Place(0, 2)).train)["label"] == [1, 1]
    with pytest.raises(DataError, match="line 6: found 3 fields"):
        read_dataset([path], place=Place(1, 2))


def test_the_ranks_hold_out_the_rows_that_one_would(tmp_path: Path) -> None:
    path = write(tmp_path, "label,id\n" + "".join(f"{row % 2},{row}\n" for row in range(1000)))
    whole = read_dataset([path]).with_validation(seed=1)
    for rank, data in enumerate(read_on_ranks(3, [path])):
        split = data.with_validation(seed=1)
        for share, log in ((split.train, whole.train), (split.valid, whole.valid)):
            own = [(n, bag) for n, bag in enumerate(contents(log)["id"]) if bag[0] % 3 == rank]
            assert [*zip(share.numbers, contents(share)["id"], strict=True)] == own
            assert share.total == log.total


def test_a_pipe_is_read_by_one_rank_and_refused_by_several(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "fifo")
    reader, writer = os.pipe()
    os.write(writer, CSV.encode())
    os.close(writer)
    pipe = Path(f"/dev/fd/{reader}")
    assert contents(read_dataset([pipe]).train) == CSV_CONTENTS
    os.close(reader)  # As a launcher does.
    for path in (pipe, tmp_path / "fifo"):
        with pytest.raises(DataError, match="several ranks cannot read one pipe"):
            read_dataset([write(tmp_path, CSV)], test=path, place=Place(0, 2))
