"""Turns cells into samples, as a schema says, and refuses what it cannot trust."""

import unicodedata
from collections.abc import Iterable
from functools import cache
from itertools import compress
from numbers import Integral
from typing import NamedTuple
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from . import _reader
from .cells import CUT_LIST, Cells, Column
from .errors import DataError, quote
from .samples import Samples
from .schema import ONLY_WHOLE, Feature, Kind, Schema

_READINGS = {
    Kind.NUMBER: _reader.Reading.NUMBER,
    Kind.COUNT: _reader.Reading.COUNT,
    Kind.HOUR: _reader.Reading.HOUR,
    Kind.WEEKDAY: _reader.Reading.WEEKDAY,
}
# Each continues "column 'c' holds 'text', ".
_PROBLEMS = {
    "no label": "but each row needs a label; fill it in, or remove the row",
    "bad label": (
        "but a label must be 0 or 1, -1 or 1, or false or true; for ratings or counts give "
        "--positive-from N, for words --positive VALUE, and for another column --label"
    ),
    "many labels": "and more, but a row has one label; for another column give --label",
    "rounded id": (
        "an id that has been rounded like a float; export the column as text or whole numbers, "
        "or pass it to --ignore, --number or --id"
    ),
    "formatted id": (
        "which may be a formatted id, a number or a list; write ids in plain digits, or pass the "
        "column to --number, --list or --id"
    ),
    "fraction": (
        "a fraction, where the first rows of training had only whole ids; write the ids as those "
        "did, or pass the column to --accept-changed"
    ),
    "cut list": CUT_LIST,
    "error cell": "a spreadsheet's error; correct it, or leave the cell blank",
    "bad number": (
        "which is not a finite number; write it like -1234.5 or leave it blank, or pass the "
        "column to --id or --list"
    ),
    "ambiguous number": (
        "whose mark may be a decimal one or part thousands; write it like 1234 or 1.2340, or "
        "give --decimal point or --decimal comma"
    ),
    "many numbers": (
        "past the count of numbers that its first rows had; shorten it, or pass the column to "
        "--list or --ignore"
    ),
    "bad hour": "which is not a time like 14102100 (YYMMDDHH); correct it, or pass it to --id",
}


class Encoded(NamedTuple):
    """Samples, and for a label of 0 and one of -1 the error to raise if the log has both."""

    samples: Samples
    negatives: dict[int, DataError]


def encode(
    cells: Cells, schema: Schema, *, labelled: bool = True, weighted: bool = False
) -> Encoded:
    """Returns one sample for each row. Unless `labelled`, all labels are 0.

    With `weighted`, the keys have weights even if the schema has no weighted ids.
    """
    weighted |= schema.is_weighted
    columns, ids = dict(cells.columns), _reader.Reading.IDS
    for name, separators in schema.lists_of_numbers.items():
        if name in columns:
            columns |= cells.parted(name, separators).columns
    if labelled and len(cells) and schema.label not in columns:
        raise _error(cells, 0, schema.label, b"", "no label")
    features = [
        (
            _READINGS.get(feature.kind, ids),
            columns.get(feature.column),
            feature.separators,
            _refusals(feature, schema),
            feature.item,
            feature.width,
        )
        for feature in schema.features
    ]
    label = columns.get(schema.label) if labelled else None
    positives = positive_keys(schema.positives)
    try:
        found = _reader.encode(
            len(cells), label, schema.positive_from, positives, features, weighted
        )
    except _reader.Fault as fault:
        name, text, row, place = fault.args
        column = schema.label if place < 0 else schema.features[place].column
        raise _error(cells, row, column, text, name) from None

    arrays, first_zero, first_minus_one = found
    samples = Samples.shaped(arrays, len(features), schema.numbers, weighted)
    firsts = sorted((row, value) for value, row in ((0, first_zero), (-1, first_minus_one)))
    return Encoded(
        samples,
        {
            value: cells.error(row, _mixed_labels(schema, value))
            for row, value in firsts
            if row >= 0
        },
    )


def _refusals(feature: Feature, schema: Schema) -> tuple[bool, bool, bool]:
    """Returns the `Refusals` of `csrc/reader/keys.h`."""
    is_strict = not feature.as_written
    is_current = is_strict and schema.version > 1
    return is_strict, is_current, is_current and ONLY_WHOLE in schema.forms.get(feature.column, ())


@cache
def positive_keys(values: tuple[str, ...]) -> list[int]:
    """Returns the keys of the labels that are clicks, in any usual letter case and accents."""
    cases = (str, str.lower, str.upper, str.title, str.capitalize)
    spellings = {
        unicodedata.normalize(form, case(value))
        for value in values
        for case in cases
        for form in ("NFC", "NFD")
    }
    if len(keys_of(values)) < len({*values}):
        raise ValueError("a positive label cannot be blank, NA or the like; give its text")
    return [*{*keys_of(spellings).values()}]


def _mixed_labels(schema: Schema, value: int) -> str:
    """Returns the problem of a log with both 0 and -1, where either may mean "unknown"."""
    return (
        f"column {quote(schema.label)} holds {value}, and elsewhere {-1 - value}; if both mean no "
        "click, give --positive-from 1"
    )


def keys_as_written(cells: Cells, name: str) -> NDArray[np.int64]:
    """Returns the keys of a column in which each value is one id."""
    return _single_ids(cells.columns[name], len(cells)).keys


def keys_of_column(column: Column) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the keys of a column of single ids, and which of its rows have one."""
    samples = _single_ids(column, len(column.items))
    return samples.keys, samples.lengths[:, 0] > 0


def keys_of(ids: Iterable[str]) -> dict[str, int]:
    """Returns the key of each id. One that stands for a missing value is left out."""
    texts = [*ids]
    keys, has_key = keys_of_column(Cells.of_texts(texts).columns[""])
    return dict(zip(compress(texts, has_key.tolist()), keys.tolist(), strict=True))


def key_of(id: str | int | UUID) -> int:
    """Returns the int64 key that `heterps train` gives an id.

    Args:
        id: One id, as a cell of a log has it. It is never parted as a list.

    Raises:
        ValueError: If it stands for a missing value, which has no key.

    Example:
        >>> key_of("0123"), key_of(123)
        (123, 123)
    """
    if not isinstance(id, str | Integral | UUID):
        raise TypeError(f"id is a {type(id).__name__}; pass text, a whole number or a UUID")
    for key in keys_of([str(id)]).values():
        return key
    raise ValueError(f"{id!r} is a missing value, which has no key; give an id")


def is_damaged(id: str) -> bool:
    """Tells whether training would refuse this id, as rounded or formatted."""
    try:
        _single_ids(Cells.of_texts([id]).columns[""], 1, (True, True, False))
    except _reader.Fault:
        return True
    return False


def _single_ids(
    column: Column, rows: int, refused: tuple[bool, bool, bool] = (False, False, False)
) -> Samples:
    feature = (_reader.Reading.IDS, column, "", refused, 0, 1)
    arrays, _, _ = _reader.encode(rows, None, None, [], [feature], False)
    return Samples.shaped(arrays, 1, 0, weighted=False)


def _error(cells: Cells, row: int, column: str, text: bytes, fault: str) -> DataError:
    held = f"holds {quote(text)}" if text else "has no value"
    return cells.error(row, f"column {quote(column)} {held}, {_PROBLEMS[fault]}")
