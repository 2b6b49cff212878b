"""A log that is saved again gives the clean result, in training and in predicting, or the cause."""

import re
import unicodedata

import pytest
from click_logs import as_csv, write
from train_runs import QUICK, command, run

pytestmark = pytest.mark.usefixtures("one_thread")

DAYS = ["2024-03-04", "2024-03-15", "2024-11-05", "2024-03-04"]
SAMPLES = {
    "shop": {
        "label": [1, 0, 1, 0],
        "user": ["u17", "u18", "u19", "u17"],
        "city": ["Zürich", "São Paulo", "New York", "Köln"],
        "day": DAYS,
        "price": [3.5, 1200.25, 0.5, 7],
    },
    "feed": {
        "uid": [2**53 + 1, 2**53 + 3, 2**53 + 5, 2**53 + 1],
        "history": ["18 33 21", "33 7", "21 18 7 4", "4"],
        "country": ["España", "France", "Perú", "España"],
        "signup": DAYS,
        "click": ["true", "false", "false", "true"],
    },
    "films": {
        "clk": [0, 1, 1, 0],
        "genres": ["Comédie|Drame", "Drame", "Science Fiction|Comédie", ""],
        "released": DAYS,
        "seen_at": [f"{day} 10:22:0{n}" for n, day in enumerate(DAYS)],
    },
}


def cells(change):
    return lambda columns: as_csv(
        {name: [change(str(cell)) for cell in column] for name, column in columns.items()}
    )


SAME = {
    "semicolons": lambda columns: as_csv(columns, ";"),
    "tabs": lambda columns: as_csv(columns, "\t"),
    "names in capitals": lambda columns: as_csv({k.upper(): v for k, v in columns.items()}),
    "dates at midnight": cells(lambda cell: cell + "T00:00:00" * (cell in DAYS)),
    "windows-1252": lambda columns: as_csv(columns).encode("cp1252"),
    "utf-16": lambda columns: as_csv(columns, "\t").replace("\n", "\r\n").encode("utf-16"),
    "title": lambda columns: "Clicks of März\n\n" + as_csv(columns),
    "empty rows": lambda columns: as_csv(columns).replace(
        "\n", "\n\n" + "," * (len(columns) - 1) + "\n"
    ),
}
# Each gives a model of other keys, which must not be mixed with the clean one's.
OTHER = {
    "ids in capitals": (cells(str.upper), "letter case"),
    "dates of a spreadsheet": (
        cells(lambda cell: re.sub(r"(2024)-0?(\d+)-0?(\d+)", r"\2/\3/\1", cell)),
        "dates like",
    ),
    "accents apart": (cells(lambda cell: unicodedata.normalize("NFD", cell)), "other characters"),
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_saved_form_gives_the_clean_result_or_names_the_cause(tmp_path, sample):
    def train(name, content):
        log = write(tmp_path, content, name)
        run(log, *QUICK, "--out", model := tmp_path / f"{name} model")
        return model, log

    def predict(model, log):
        return command("predict", model, log)[0]

    model, clean = train("clean", as_csv(SAMPLES[sample]))
    expected = predict(model, clean)
    assert len({*expected.split()}) == 5
    for name, save in SAME.items():
        other_model, log = train(name, save(SAMPLES[sample]))
        assert predict(other_model, clean) == predict(model, log) == expected, name
    for name, (save, cause) in OTHER.items():
        other_model, log = train(name, save(SAMPLES[sample]))
        assert len({*predict(other_model, log).split()}) == 5
        for pair in (model, log), (other_model, clean):
            with pytest.raises(ValueError, match=f"has changed its form.*{cause}"):
                predict(*pair)
