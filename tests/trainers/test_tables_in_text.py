"""CSV, TSV, Criteo and Avazu, as people save them."""

import bz2
import csv
import datetime
import gzip
import io

import pyarrow as pa
import pytest
from click_logs import bucket, contents, criteo_row, hashed, kinds, numbers, prescan, read, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from heterps_trainers.reading import text
from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.formats import AVAZU_COLUMNS
from heterps_trainers.reading.hints import Hints

CSV = "label,user,tags,price\n1,007,a|b,3.5\n0,,b,\n1,é,,0\n"
CSV_CONTENTS = {
    "label": [1, 0, 1],
    "price": [[bucket(3.5)], [], [bucket(0)]],
    "tags": [[hashed("a"), hashed("b")], [hashed("b")], []],
    "user": [[7], [], [hashed("é")]],
}
SEMICOLONS = CSV.replace(",", ";")
QUOTED = '"' + CSV.replace(",", '","').replace("\n", '"\n"')[:-1]


def zstd(content: str) -> bytes:
    return pa.compress(content.encode(), "zstd", asbytes=True)


FORMS = {
    "plain": CSV,
    "gzip": gzip.compress(CSV.encode()),
    "two gzip members": gzip.compress(CSV[:25].encode()) + gzip.compress(CSV[25:].encode()),
    "zstd": zstd(CSV),
    "two zstd frames": zstd(CSV[:25]) + zstd(CSV[25:]),
    "bzip2": bz2.compress(CSV.encode()),
    "bom": CSV.encode("utf-8-sig"),
    "bom before a quote": QUOTED.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "utf-16 with no mark": CSV.encode("utf-16-be"),
    "utf-16 in gzip": gzip.compress(CSV.replace("\n", "\r\n").encode("utf-16")),
    "utf-32": CSV.encode("utf-32"),
    "windows-1252": CSV.encode("cp1252"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no last newline": CSV.rstrip(),
    "blank lines": "\n" + CSV.replace("\n", "\n\n  \n,,,\n"),
    "tabs": CSV.replace(",", "\t"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace("3.5", "3,5").replace("007", "7,0"),
    "quoted decimal commas": CSV.replace("3.5", '"3,5"'),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "trailing delimiter in rows": CSV.replace("\n", ",\n").replace("price,", "price"),
    "padded": CSV.replace(",", " , ").replace("|", " | "),
    "no-break spaces": CSV.replace("007", "\xa0007\xa0"),
    "quoted": QUOTED,
    "quoted and padded": QUOTED.replace('","', '" , "'),
    "capitals": CSV.replace("label,user", "Label,USER"),
    "title": "Clicks\n\n" + CSV,
    "title with delimiters": 'Clicks, "May,,,\n,,,\n' + CSV,
    "export details": "Exported;2024\nRows;3\n\n" + SEMICOLONS,
    "separator line": "sep=;\r\n" + SEMICOLONS,
    "groups above the header": "outcome,who,what,\n" + CSV,
    "pandas": ",label,user,tags,price\n0,True,7.0,a|b,3.5\n1,False,NA,b,nan\n2,1.0,é,,0.0\n",
    "python lists": "label,user,tags,price\n1,7,\"['a', 'b']\",3.5\n0,,['b'],\n1,é,[],0\n",
    "numpy lists": "label,user,tags,price\n1,7,\"['a'\n 'b']\",3.5\n0,,['b'],\n1,é,[],0\n",
    "postgres": 'label,user,tags,price\nt,7,"{a,b}",3.5\nf,\\N,{b},\\N\nt,é,{},0\n',
    "r": '"label";"user";"tags";"price"\n"1";1;7;"a|b";3,5\n"4";0;NA;"b";NA\n"9";1;"é";NA;0\n',
    "exponents": "label,user,tags,price\n1e0,7.00e+00,a|b,35E-1\n0e0,,b,\n1,é,,0.0e+00\n",
    "minus one": CSV.replace("\n0,", "\n-1,").replace("\n1,", "\n+1,"),
    "other order": "price,tags,label,user\n3.5,a|b,1,7\n,b,0,\n0,,1,é\n",
    "carets": CSV.replace("|", "^^"),
    "other label": CSV.replace("label", "CLK"),
    "label that may be something else": "Clicks\n" + CSV.replace("label", "target"),
}


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_samples(tmp_path, form):
    dataset = read(tmp_path, FORMS[form])
    assert contents(dataset) == CSV_CONTENTS
    assert numbers(dataset) == [[3.5], [None], [0]]


def test_lines_above_the_header_are_reported(tmp_path):
    (note,) = read(tmp_path, "\nClicks\nof May\n" + CSV).notes
    assert "starts on line 4, so 'Clicks' and 1 more lines above it is not read" in note
    assert not read(tmp_path, "\n\n" + CSV).notes


def test_names_with_numbers_in_them_are_ids(tmp_path):
    assert {*kinds(read(tmp_path, "label,a,b,c\n1,iOS 14.2,1.2.3,10.0.0.1\n")).values()} == {"id"}


def test_a_row_is_not_taken_for_the_header(tmp_path):
    dataset = read(tmp_path, "event,user,won\nview,5,0\nclick,6,1\nclick,7,0\n", Hints("won"))
    assert (dataset.schema.label, dataset.train.total, dataset.notes) == ("won", 3, ())


@pytest.mark.parametrize("end", ["\n", "\r\n", "\t\n"])
def test_raw_criteo_keeps_missing_apart_from_zero(tmp_path, end):
    rows = [
        criteo_row("1", "", "1234e567"),
        criteo_row("0", "0", "00000000"),
        criteo_row("0", "-1", ""),
        criteo_row("1", "-3", "1234e568"),
    ]
    dataset = read(tmp_path, "".join(row + end for row in rows).rstrip("\r\n"))
    found = contents(dataset)
    assert (dataset.format, len(found)) == ("criteo", 40)
    assert found["label"] == [1, 0, 0, 1]
    assert found["i1"] == [[], [bucket(0)], [bucket(-1)], [bucket(-3)]]
    assert found["c1"] == [[hashed("1234e567")], [0], [], [hashed("1234e568")]]
    assert found["c26"] == [[]] * 4


def test_criteo_reads_the_same_with_a_header_or_a_title(tmp_path):
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    with_header = ",".join(names) + "\n" + criteo_row(count="260.0").replace("\t", ",")
    raw = criteo_row(count="260")
    expected = contents(read(tmp_path, raw))
    assert contents(read(tmp_path, with_header)) == expected
    for title in ("\t".join(map(str, range(40))), "Day 0", "Day 0" + "\t" * 39):
        assert contents(read(tmp_path, f"{title}\n\n{raw}")) == expected


@pytest.mark.parametrize("header", [",".join(AVAZU_COLUMNS) + "\n", ""])
def test_avazu_gives_the_hour_and_the_weekday_and_no_row_id(tmp_path, header):
    times = [
        datetime.datetime(2014, 10, 21, 5) + datetime.timedelta(hours=997 * n) for n in range(40)
    ]
    rest = ",".join(["1005", "0", *["1fbe01fe"] * 9, *"1" * 10])
    rows = "".join(f"{10**19 + n},{n % 2},{time:%y%m%d%H},{rest}\n" for n, time in enumerate(times))
    dataset = read(tmp_path, header + rows)
    found = contents(dataset)
    assert (dataset.format, dataset.schema.label, dataset.unused) == ("avazu", "click", ("id",))
    assert found["hour"] == [[time.hour] for time in times]
    assert found["hour.weekday"] == [[time.weekday()] for time in times]
    with pytest.raises(DataError, match="column 'hour' holds '14102155', which is not a time"):
        read(tmp_path, header + rows.replace("14102105", "14102155"))


def test_a_header_of_numbers_is_not_taken_for_criteo(tmp_path):
    content = ",".join(["label", *map(str, range(39))]) + "\n" + ",".join("1" * 40)
    assert read(tmp_path, content).train.total == 1


def test_a_file_with_no_header_takes_names(tmp_path):
    rows = CSV.partition("\n")[2]
    assert contents(read(tmp_path, rows, columns="Label,user,tags,price")) == CSV_CONTENTS
    assert contents(read(tmp_path, CSV, columns="Label,user,tags,price")) == CSV_CONTENTS


@pytest.mark.parametrize("first", ["1,u1,click", "1,item,Y", "1,a|b|c|d,x"])
def test_a_first_row_that_has_a_name_in_it_is_still_a_row(tmp_path, first):
    assert read(tmp_path, f"{first}\n0,a|b|c|d,view\n", columns="label,user,item").train.total == 2


def test_another_encoding_can_be_given(tmp_path):
    content = "label,user\n1,中文\n"
    assert contents(read(tmp_path, content.encode("gbk"), encoding="GBK"))["user"] == [
        [hashed("中文")]
    ]


def test_large_ids_stay_exact_beside_blanks_and_decimal_points(tmp_path):
    content = f"label,id\n0,{2**53}\n0,\n1,{2**53 + 1}.0\n1,{2**64 - 1}\n"
    assert contents(read(tmp_path, content))["id"] == [[2**53], [], [2**53 + 1], [-1]]


@pytest.mark.usefixtures("any_block_size")
def test_quotes_and_line_ends_inside_cells_are_kept(tmp_path):
    content = 'label,id\n0,5" disk\n1,"a,""b"""\n0,"two\r\nlines"\n1,"Big" Al\n'
    texts = ['5" disk', 'a,"b"', "two\r\nlines", '"Big" Al']
    assert contents(read(tmp_path, content))["id"] == [[hashed(text)] for text in texts]
    with pytest.raises(DataError, match="line 7: column 'label' holds '3'"):
        read(tmp_path, content + "3,x\n")


@pytest.mark.parametrize(
    ("rows", "decimal", "expected"),
    [
        ("1.234,5;0\n1.234;0\n1,234;0", None, [1234.5, 1234, 1.234]),
        ("1,234.5;0\n1.234;0\n1,234;0", None, [1234.5, 1.234, 1234]),
        ("1 234,5;0\n1'234.5;0\n\u22120,5;0", None, [1234.5, 1234.5, -0.5]),
        ("1,234;0,5", None, [1.234]),  # The other column shows the mark.
        ("1.234;0\n2.345;0", None, [1.234, 2.345]),
        ("1,234;0", "comma", [1.234]),
        ("1,234;0\n0.5;0", "point", [1234, 0.5]),
    ],
)
def test_a_mark_means_what_the_other_numbers_show(tmp_path, rows, decimal, expected):
    content = "a;b;label\n" + "".join(f"{row};1\n" for row in rows.split("\n"))
    assert [row[0] for row in numbers(read(tmp_path, content, decimal=decimal))] == expected


BAD_FILES = {
    "short row": ("label,a\n\n1,x\n\n0\n", "line 5: found 1 fields, where the header"),
    "long row": ("label,a\n1,x\n0,y,z\n", "line 3: found 3 fields"),
    "rating": ("label,a\n1,x\n\n4,y\n", "line 4: column 'label' holds '4'"),
    "rating by name": ("a,rating\nx,4\n", "line 2: column 'rating' holds '4'.*--positive-from"),
    "three labels": (
        "label,a\n0,x\n1,x\n-1,y\n",
        "line 4: column 'label' holds -1, and elsewhere 0",
    ),
    "no label": ("label,a\n1,x\n,y\n", "line 3: column 'label' has no value"),
    "second header": ("label,a\n1,x\nlabel,a\n", "line 3: the header stands here again"),
    "a row that has a usual name": ("1,u1,Y\n0,u2,N\n", "line 1: expected a header"),
    "stray quotes and blank lines": (
        'label,a\n1,"x\r\r\n1,z\n \n0,12"\n',
        "line 2: a quote is not",
    ),
    "id rounded by printf": ("label,a\n1,1.23457e+06\n", "line 2: .* an id that has been rounded"),
    "shortened list": ("label,a\n1,[0 1 ... 9]\n", "line 2: .* the list was shortened"),
    "long run of digits": (
        "label,a\n" + "1" * 10**6 + "x,1\n",
        "line 2: column 'label' holds '111",
    ),
    "a slip in the target": (
        "flag,target\n" + "0,1\n1,0\n" * 9 + "1,\n",
        "line 20: column 'target'",
    ),
    "open quote": ('label,a\n1,x\n0,"y\n1,z\n', "line 3: a quote is not closed"),
    "two stray quotes": ('label,a\n1,x\n0,"y\n1,z\n0,12"\n', "line 3: a quote is not closed"),
    "rounded id": ("label,a\n1,5\n0,1.23E+18\n", r"line 3: column 'a' holds '1.23E\+18'.*--ignore"),
    "rounded id in a list": ("label,a\n1,5|6\n0,1E+12\n", r"line 3: column 'a' holds '1E\+12'"),
    "grouped id": ('label,a\n1,"1,234,567"\n', "line 2: column 'a' holds '1,234,567'.*--list"),
    "grouped digits": ("label,a\n1,1 234\n", "line 2: column 'a' holds '1 234'"),
    "comma in doubt": ("label;a\n1;1,234\n", "line 2: column 'a' holds '1,234'.*--decimal"),
    "point in doubt": ("label;a\n1;567\n0;1.234\n", "line 3: column 'a' holds '1.234'.*--decimal"),
    "error cell": ("label,a\n1,5\n0,#VALUE!\n", "line 3: column 'a' holds '#VALUE!'"),
    "word in numbers": ("label,a\n1,.5\n0,2\n0,low\n", "line 4: column 'a' holds 'low'"),
    "units": ("label,a\n1,3.9 kg\n0,4.0 kg\n", "line 2: column 'a' holds '3.9 kg'.*--id"),
    "prices": ("label,a\n1,$3.90\n", "line 2: column 'a' holds '.3.90'"),
    "brackets": ("label,a\n1,1.5\n1,(2.5)\n0,(3.5)\n", r"line 3: column 'a' holds '\(2.5\)'"),
    "overflow": ("label,a\n1,.5\n0,2\n0,1e999\n", "line 4: column 'a' holds '1e999'"),
    "no encoding": (b"label,a\n1,x\n0,\x81\n", "line 3: found the byte 0x81"),
    "two encodings": (b"label,a\n1,x\n0,\xc3\xa9\xff\n", "line 3: found the byte 0x(c3|ff)"),
    "windows-1252 after utf-8": (
        b"label,a\n1,\xc3\xa9\n" + b"0,x\n" * 300 + b"0,\xe9\n",
        "line 303: found the byte 0xe9",
    ),
    "windows-1252 below a header in utf-8": (
        b"label,\xc3\xa9\n" + b"0,x\n" * 300 + b"0,\xe9\n",
        "line 302: found the byte 0xe9",
    ),
    "utf-8 after windows-1252": (
        b"label,a\n1,\xe9\n" + b"0,x\n" * 300 + b"0,\xc3\xa9\n",
        "line (2: found the byte 0xe9|303: found the byte 0xc3)",
    ),
    "cut utf-16": (CSV.encode("utf-16")[:-1], "is not all utf-16"),
    "nul": ("label,a\n1,\0\n", "line 2: found a NUL"),
    "huge line": ("label,a\n1," + "x" * 3 * text.MAX_LINE_BYTES, "line 2: the line is longer"),
    "huge quote": ('label,a\n1,"' + "x\n" * 2 * text.MAX_LINE_BYTES, "line 2: a quote is not"),
    "repeated name": ("label,a,A\n1,x,y\n", "line 1: 'a' appears 2 times"),
    "unnamed column": ("label,,a\n1,x,y\n", "line 2: field 2 holds 'x'"),
    "no header": ("1,x,5\n0,y,6\n", "line 1: expected a header.*--columns"),
    "no header, and words later": ("1,x\n,y\nno,z\na,b\n", "line 1: expected a header"),
    "prose": ("Dear reader\nhello\n", "line 1: expected a header of two or more"),
    "two possible labels": ("a,b,c\n0,1,x\n1,0,y\n", "though 'a', 'b' could be the label"),
    "no possible label": ("a,b\nx,y\n", "none of 'a', 'b' looks like a label.*--label"),
    "only a label": ("label,\n1,\n", "no column to learn from"),
    "only a header": ("label,a\n", "no rows"),
    "empty": ("", "no rows"),
    "cut gzip": (gzip.compress(CSV.encode())[:-9], "damaged or cut short"),
    "cut zstd": (zstd(CSV)[:-3], "damaged or cut short"),
    "workbook": (b"PK\x03\x04\x14", "Excel workbook"),
    "criteo without labels": (criteo_row()[2:], "looks like a label"),
    "criteo cut short": (f"{criteo_row()}\n{criteo_row()[:20]}", "line 2: found 15 fields"),
    "criteo first row short": (f"{criteo_row()[:20]}\n{criteo_row()}", "line 1: found 15 fields"),
    "criteo bad first row": (criteo_row(count="x"), "line 1: column 'i1' holds 'x'"),
    "criteo grouped count": (criteo_row(count="2.503"), "line 1: column 'i1' holds '2.503'"),
}


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_line(tmp_path, fault):
    content, message = BAD_FILES[fault]
    with pytest.raises(DataError, match=message) as caught:
        read(tmp_path, content)
    assert str(caught.value).startswith(str(tmp_path / "log"))


def test_a_line_without_end_is_refused_before_it_is_all_read(tmp_path, monkeypatch):
    read_after, sizes = text.Utf8Stream.read_after, []

    def counted(*arguments):
        sizes.append(len((found := read_after(*arguments))[0]))
        return found

    monkeypatch.setattr(text.Utf8Stream, "read_after", counted)
    endless = gzip.compress(b"label,a\n1,") + gzip.compress(b"x" * 2**20) * 1000
    with pytest.raises(DataError, match="line 2: the line is longer than 1,048,576 bytes"):
        read(tmp_path, endless)
    assert sum(sizes) < 10 * 2**20


words = st.text("ab\"',;\t é\r\n", max_size=6).map(lambda middle: f"x{middle}x")
few_examples = settings(
    deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@few_examples
@given(
    st.lists(st.tuples(words, words), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_what_the_csv_module_writes_is_read_back_or_refused(tmp_path, rows, delimiter, quoting):
    writer = csv.writer(content := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("label", "a", "b"), *((1, *row) for row in rows)])
    cells = [cell for row in rows for cell in row]
    try:
        found = contents(read(tmp_path, content.getvalue()))
    except DataError:  # Only a cell that looks like the rows between two stray quotes.
        assert any(cell.count(delimiter) > 1 and len(cell.splitlines()) > 1 for cell in cells)
    else:
        assert [*zip(found["a"], found["b"], strict=True)] == [
            ([hashed(a)], [hashed(b)]) for a, b in rows
        ]


@few_examples
@given(st.sampled_from([*map(str.encode, (CSV, QUOTED, "1 3:1 4:2\n", "1 1 2 3 4\n"))]), st.data())
def test_damaged_text_is_read_or_refused_clearly(tmp_path, content, data):
    damaged = bytearray(content * 2)
    for _ in range(data.draw(st.integers(1, 4))):
        place = data.draw(st.integers(0, len(damaged)))
        damaged[place : place + data.draw(st.integers(0, 3))] = data.draw(
            st.binary(max_size=2) | st.sampled_from([bytes([byte]) for byte in b'",:\n\r |.e-'])
        )
    path = write(tmp_path, bytes(damaged))
    try:
        dataset, problem = prescan(path), ""
    except DataError as error:
        problem = str(error)
    assert problem.startswith(str(path)) or len(contents(dataset)["label"]) == dataset.train.total


def test_hints_overrule_guesses(tmp_path):
    content = 'Clk,label,version,age,path,seen,note\n4,x,1.5,30,a|b,"3,4",x\n'
    hints = Hints("CLK", ["version", "path"], ["age"], ["seen"], ["note", "label"], 3.5)
    dataset = read(tmp_path, content, hints)
    assert contents(dataset) == {
        "label": [1],
        "age": [[bucket(30)]],
        "path": [[hashed("a|b")]],
        "seen": [[3, 4]],
        "version": [[hashed("1.5")]],
    }
    assert (kinds(dataset)["seen"], dataset.unused) == ("list", ("label", "note"))
