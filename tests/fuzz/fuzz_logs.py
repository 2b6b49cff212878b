"""Click logs in text: the guesses of format and schema, and the reading of rows.

An input is four bytes that choose the options, the block size and the ranks, and then a file. With
clang and pybind11 installed, the fuzzer follows the C++ too, and runs it under sanitizers.
"""

if __name__ == "__main__":
    import sanitized_reader

    sanitized_reader.load()

import gzip
import re
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import fuzzing
import numpy as np

from heterps_trainers.columns import sample
from heterps_trainers.feeding import parts
from heterps_trainers.feeding.dataset import Inputs, read_dataset
from heterps_trainers.reading import _reader, text
from heterps_trainers.reading.blocks import FileSequence
from heterps_trainers.reading.errors import DataError
from heterps_trainers.reading.files import LocalFile
from heterps_trainers.reading.formats import AVAZU_COLUMNS, Format, Options
from heterps_trainers.reading.hints import Hints

OPTIONS = [
    Options(),
    Options(columns=("label", "a", "b")),
    Options(decimal=","),
    Options(decimal="."),
    *(Options(encoding=encoding) for encoding in ("utf-8", "gbk", "utf-16", "utf-7")),
    *(Options(kind) for kind in Format if kind not in (Format.PARQUET, Format.ARROW)),
]
HINTS = [
    Hints(),
    Hints("a"),
    Hints(positive_from=2.5),
    Hints("a", positives=["x"]),
    *(Hints(**{kind: ["a"]}) for kind in ("ids", "numbers", "lists", "ignored")),
]
# All other refusals must name a line.
OF_THE_WHOLE_FILE = (
    "has no rows|there is no column|be the label|looks like a label|two features would|"
    "the file lacks|damaged or cut short|this is |Parquet|has lists that are parted|on no row"
)

CSV = "label,a,b,price\n1,007,x|y,3.5\n0,,y,\n1,é,,0\n"
CRITEO = "\t".join(["1", "-3", "", "0", *"5" * 10, "1234e567", "00000000", *[""] * 24])
AVAZU = ",".join(["10000169349117863715", "0", "14102100", "5", "0", *["1fbe01fe"] * 9, *"1" * 10])
TEXTS = [
    CSV,
    "Clicks\r\n\r\n" + CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    ",y,a,b\n0,True,7.0,\"['x', 'y']\"\n1,False,NA,[1 2]\n2,true,1e+05,{}\n",
    '"label"\t"a"\t"b"\n"1"\t-1\t"x"\t1,234.5\n"2"\t1\t"a ""b"""\t1 234.25\n',
    'label,a,b\n1,"two\nlines",5" disk\n0,"x,y",z\n',
    "rating|a|b\n0|2024-05-01T10:00:00.500+00:00|-1.5e3\n1|18446744073709551615|.5",
    'label,a,b\n1,18 33 2,"[0.5, 1]"\n0,33 7,"[2, 0.25]"\n',
    "1::10::5::900000001\n2::11::2::900000002\n",
    "label:float\ta:token\tb:token_seq\tc:float_seq\n1\tx\t1 2\t0.5 1\n0\ty\t3\t2\n",
    # Enough rows for more than a tile, and for a column of unique ids to be left out.
    "label,a,b\n" + "".join(f"{n % 2},u{n},{n % 5}\n" for n in range(70)),
    "label,0,1\n1,u,5\n0,v,6\n",
    f"{CRITEO}\r\n0{CRITEO[1:]}\t\n",
    f"{','.join(AVAZU_COLUMNS)}\n{AVAZU}\n",
    f"{AVAZU}\n{AVAZU.replace(',0,', ',1,')}\n",
    "# Clicks\n+1 qid:3 3:1 9:0.5 # A note.\n-1 4:1e3\n-1\n",
    "1 0:3:1 2:9:0.5\n0 a:x:-7\n",
    "click:1 a:0.5 a:2 1:737395\nclick:0 1:5 1:6\nclick:0 b:x\n",
    "1:1 4351255118977467729:3 17:3\n0:1 9351255118977467729:a\n",
    "1 1 2 0.5 0.25 1 1001 3 7 8 9\n1 0 2 1 2.5 1 0 1 7\n",
]
FILES = [
    *map(str.encode, TEXTS),
    *(CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
    gzip.compress(CSV.encode(), mtime=0),
]
SEEDS = [bytes([0, 0, 5 + number, number]) + file for number, file in enumerate(FILES)]
WORDS = [
    *(bytes([byte]) for byte in b"\"',;|^:#[]{}\t\r\n .-e0\xe9"),
    *map(str.encode, ("é", "\xa0", "\ufeff", "\u2028", "NA", "inf", "1e999", "9" * 40, "label")),
]


def mutate(data, random):
    """Adds a word that means something to the readers, moves a line, or changes an option."""
    head, body = bytearray(data[:4].ljust(4)), data[4:]
    match random.randrange(6):
        case 0:
            head[random.randrange(4)] = random.randrange(256)
        case 1:
            lines = random.choice([body, body, random.choice(FILES)]).splitlines(True) or [b""]
            own = body.splitlines(True)
            own.insert(random.randint(0, len(own)), random.choice(lines))
            body = b"".join(own)
        case 2:
            body = fuzzing.mutate_bytes(body, random)
        case _:
            at = random.randint(0, len(body))
            body = body[:at] + random.choice(WORDS) + body[at + random.randrange(2) :]
    return bytes(head) + body


@contextmanager
def on_one_thread():
    """Starting threads would take most of the time."""
    with (
        patch.object(parts, "in_order", lambda work, items, **_: (work(item) for item in items)),
        patch.object(sample, "ThreadPoolExecutor", lambda _: nullcontext(SimpleNamespace(map=map))),
    ):
        yield


def rows_of(part):
    """Each one's number, label, numbers, and keys and weights by feature, as a batch has them."""
    samples, count, made = part.samples, len(part.samples), []
    is_weighted = samples.weights is not None

    def allocate(keys):
        floats = (np.empty(size, np.float32) for size in (count, samples.numbers.shape, keys))
        made.extend([*floats, np.empty(samples.lengths.size, np.int32), np.empty(keys, np.int64)])
        return (*made[:2], made[2] if is_weighted else None, *made[3:])

    _reader.ChunkedSamples((samples,)).gather(np.arange(count), allocate)
    labels, numbers, weights, lengths, keys = made
    weights = weights if is_weighted else np.ones(len(keys))
    assert {*labels.tolist()} <= {0, 1}
    assert np.isfinite(weights).all()
    assert not np.isinf(numbers).any()  # NaN stands for a missing one.
    assert lengths.sum() == len(keys)
    items = iter(zip(keys.tolist(), weights.tolist(), strict=True))
    bags = [[next(items) for _ in range(length)] for length in lengths.tolist()]
    return [
        (number, labels[row], numbers[row].tobytes(), bags[row::count])
        for row, number in enumerate(part.numbers.tolist())
    ]


def require_clear(error, path, content):
    found = re.match(rf"{re.escape(str(path))}(?:, line (\d+))?: (.+)", str(error))
    assert found, error
    if found[1] is None:
        assert re.search(OF_THE_WHOLE_FILE, found[2]), error
    elif content.isascii() and b"+" not in content:  # UTF-7 hides line ends behind a plus.
        assert 1 <= int(found[1]) <= len(content.splitlines()) + 1, error


def train_on(inputs, content, world_size):
    """Returns the schema and all ranks' rows in order, or None if the file is refused."""
    rows, negatives, checksum, schemas = [], set(), 0, set()
    for rank in range(world_size):
        place = parts.Place(rank, world_size)
        try:
            with ExitStack() as stack:
                dataset = read_dataset(inputs, stack, seed=0, most_kept=2**20, place=place)
        except DataError as error:
            return require_clear(error, inputs.train[0], content)
        rows += [row for part in dataset.train.parts(0) for row in rows_of(part)]
        negatives |= {*dataset.train.negatives}
        checksum += dataset.train.checksum
        schemas.add(dataset.schema)
    rows.sort(key=lambda row: row[0])
    assert [row[0] for row in rows] == [*range(dataset.train.total)]
    (schema,) = schemas
    return None if len(negatives) > 1 else (schema, rows, checksum % 2**64)


def require_a_row_for_each_line(inputs, content, count):
    """Where it is plain what a line is, none is lost but those above the table, and blank ones."""
    if inputs.options.encoding or not re.fullmatch(rb"[\t\n\r !$-~]*", content):
        return
    series = FileSequence([LocalFile(inputs.train[0])], inputs.hints.reader_options(inputs.options))
    first = next(series.blocks((), None)).records.lines[0]
    assert count == sum(bool(line.strip(b" \t,;|")) for line in content.splitlines()[first - 1 :])


def predict(inputs, content, schema):
    """Returns each row's features. A header that training took for a title may now be refused."""
    options = replace(schema.reader_options(inputs.options), for_prediction=True)
    source = parts.Source(
        FileSequence([LocalFile(inputs.train[0])], options), schema, labelled=False
    )
    try:
        return [row[2:] for part in source.parts() for row in rows_of(part)]
    except DataError as error:
        return require_clear(error, inputs.train[0], content)


def check(data):
    (option, hint, block, ranks), content = data[:4].ljust(4, b"\0"), data[4:]
    # That check is a guess from a file's first block, which here may be a single row.
    no_guess = patch.object(parts, "_check_slots", lambda *_: None)
    with tempfile.NamedTemporaryFile() as file, on_one_thread(), no_guess:
        file.write(content)
        file.flush()
        inputs = Inputs(
            [Path(file.name)],
            hints=HINTS[hint % len(HINTS)],
            options=OPTIONS[option % len(OPTIONS)],
        )
        with patch.object(text, "BLOCK_BYTES", len(content) + 1):
            whole = train_on(inputs, content, 1)
            if whole:
                require_a_row_for_each_line(inputs, content, len(whole[1]))
                predicted = predict(inputs, content, whole[0])
                assert predicted in (None, [row[2:] for row in whole[1]])
        with patch.object(text, "BLOCK_BYTES", 1 + block + len(content) // 32):
            assert train_on(inputs, content, 1 + ranks % 3) == whole
    return whole


if __name__ == "__main__":
    fuzzing.fuzz(check, SEEDS, mutate)
