"""How a log writes each column's ids, as counts of their traits. No id itself is kept."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, permutations

import numpy as np

from ..reading.blocks import FileSequence
from ..reading.cells import Cells
from ..reading.errors import quote
from ..reading.schema import ONLY_WHOLE, Form, Schema
from .dates import COMPACT, ISO, date_traits
from .excerpt import Excerpt

_ROWS = 4096
# Numbers below this are ids of any column.
SMALL = 10_000
ACCENTS, DECOMPOSED = "accents", "accents as separate characters"
MIXED_CASE = "mixed case"
CASES: dict[str, Callable[[str], bool]] = {
    "lower case": str.islower,
    "upper case": str.isupper,
    "title case": str.istitle,
    MIXED_CASE: lambda text: text.lower() != text,
}
# Any ASCII but letters and digits.
MARK = re.compile(r"[^0-9a-zA-Z\x80-\U0010ffff]")
_WHOLE = re.compile(r"-?([0-9]{1,20})(?:\.0*)?")
FRACTION = re.compile(r"-?[0-9]*+\.0*+[1-9][0-9]*+(?:[eE]-[0-9]+)?")
# Each way to round an id, and the step between the numbers of that size which it leaves.
ROUNDINGS: dict[str, Callable[[int], int]] = {
    "as a float32": lambda id: 1 << max(id.bit_length() - 24, 0),
    "as a float64": lambda id: 1 << max(id.bit_length() - 53, 0),
    "to 15 digits": lambda id: int(10 ** max(len(str(id)) - 15, 0)),
    "to 17 digits": lambda id: int(10 ** max(len(str(id)) - 17, 0)),
    "to a few digits": lambda id: 10 if id >= 10**6 else 1,
}


def whole_number(text: str) -> int | None:
    """Returns its size, without a sign, if it is one."""
    return int(found[1]) if (found := _WHOLE.fullmatch(text)) else None


def letter_case(text: str) -> str | None:
    """Returns None for text without letters."""
    return next((case for case, has_it in CASES.items() if has_it(text)), None)


def digits_trait(digits: int) -> str:
    """Returns the trait of a whole number of that length."""
    return f"{digits} digits"


def shares_trait(other: str) -> str:
    """Returns the trait of a column that has some of the other one's ids."""
    return f"shares ids with {other}"


def _traits(text: str) -> Iterator[str]:
    yield from ("ids", *date_traits(text))
    if (number := whole_number(text)) is not None:
        yield digits_trait(len(str(number)))
        for name, step_of in ROUNDINGS.items():
            if (step := step_of(number)) > 1:
                yield f"{'not ' if number % step else ''}rounded {name}"
        return
    if case := letter_case(text):
        yield case
    yield from {f"holds {mark}" for mark in MARK.findall(text)}
    if FRACTION.fullmatch(text):
        yield "fractions"
    if not text.isascii():
        yield ACCENTS
    if not unicodedata.is_normalized("NFC", text):
        yield DECOMPOSED


def with_forms(
    schema: Schema, series: FileSequence, accepted: Collection[str], head: Cells | None = None
) -> Schema:
    """Gives each column that has no form, or is `accepted`, that of the first file.

    `head` is that file's first block, if it is at hand.

    Raises:
        DataError: If that file has one id in two spellings.
    """
    missing = [name for name in schema.inputs if name not in schema.forms or name in accepted]
    if not missing:
        return schema
    at_hand = [head.first(_ROWS)] if head is not None and len(head) >= _ROWS else []
    excerpt = Excerpt.in_full(at_hand, schema) or first_excerpt(series, schema, _ROWS)
    forms: dict[str, Form] = {name: {"rows": excerpt.rows} for name in schema.inputs}
    for name, column in excerpt.columns.items():
        counts = column.counts
        forms[name] |= Counter(chain(*map(_traits, column.ids))) | Counter(values=counts["values"])
        if name in accepted:
            continue
        if counts["numbers"] == counts["values"] > 0 and not counts["fractions"]:
            forms[name][ONLY_WHOLE] = 1
        if DECOMPOSED in forms[name] and schema.version > 1:
            _refuse_two_spellings(excerpt, name)
    for name, other in _sharing_ids(excerpt):
        forms[name][shares_trait(other)] = 1
    found = {name: dict(sorted(forms[name].items())) for name in missing}
    return replace(schema, forms=schema.forms | found)


def date_pattern(form: Form) -> str | None:
    """Returns how most of a column's dates are spelled, if most of its ids are dates."""
    if 2 * form.get("date", 0) <= form.get("ids", 0):
        return None
    patterns = (name for name in form if name.startswith("date "))
    return max(patterns, key=form.__getitem__).removeprefix("date ")


def form_notes(schema: Schema) -> list[str]:
    """Tells of the forms that other programs are likely to write otherwise."""
    notes = []
    for name, form in schema.forms.items():
        found = [f"{DECOMPOSED} (Unicode's NFD)"] * (DECOMPOSED in form)
        if (pattern := date_pattern(form)) not in (None, ISO, COMPACT):
            found.append(f"dates like {pattern}")
        notes += [
            f"Column {quote(name)} has {what}. Ids are taken as they are written, so later files "
            "must have them likewise."
            for what in found
        ]
    return notes


def first_excerpt(
    series: FileSequence, schema: Schema, rows: int, *, counted: bool = True
) -> Excerpt:
    """Returns that of the first file that has rows, in full."""
    for file in series.one_by_one():
        with closing(file.first_rows(rows, schema.inputs, schema.inputs)) as blocks:
            if excerpt := Excerpt.in_full(blocks, schema, counted=counted):
                return excerpt
    raise series.no_rows()


def _refuse_two_spellings(excerpt: Excerpt, name: str) -> None:
    ids = excerpt.columns[name].ids
    for text in ids:
        if (composed := unicodedata.normalize("NFC", text)) != text and composed in ids:
            problem = (
                f"column {quote(name)} holds {quote(composed)} with its accents as separate "
                f"characters here, and joined on {excerpt.unit} {ids[composed]}, which would make "
                "two ids of it; normalize the text, or pass the column to --accept-changed"
            )
            raise excerpt.error(name, text, problem)


def _sharing_ids(excerpt: Excerpt) -> set[tuple[str, str]]:
    """Returns the pairs of columns that have an id in common, as an item and a history do."""
    columns = {
        name: np.unique(np.concatenate(c.keys)) for name, c in excerpt.columns.items() if c.keys
    }
    keys = np.sort(np.concatenate([np.empty(0, np.int64), *columns.values()]))
    shared = keys[1:][(keys[1:] == keys[:-1]) & (np.abs(keys[1:]) >= SMALL)]
    own = {
        name: {*np.intersect1d(of, shared).tolist()} for name, of in columns.items() if len(shared)
    }
    return {
        (name, other)
        for name, other in permutations(filter(own.get, own), 2)
        if not own[name].isdisjoint(own[other])
    }
