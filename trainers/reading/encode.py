"""Turns cells into samples, as a schema says, and refuses what it cannot trust."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _reader
from .cells import Cells, Column
from .errors import DataError, quote
from .samples import Samples
from .schema import Kind, Schema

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
        "--positive-from N, and for another column --label"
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
    "cut list": "so the list was shortened when it was printed; export it in full",
    "error cell": "a spreadsheet's error; correct it, or leave the cell blank",
    "bad number": (
        "which is not a finite number; write it like -1234.5, leave it blank, or pass the "
        "column to --id or --list"
    ),
    "ambiguous number": (
        "whose mark may be a decimal one or part thousands; give --decimal point or --decimal comma"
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


def encode(cells: Cells, schema: Schema, *, labelled: bool = True) -> Encoded:
    """Returns one sample for each row. Unless `labelled`, all labels are 0."""
    columns, ids = cells.columns, _reader.Reading.IDS
    if labelled and len(cells) and schema.label not in columns:
        raise _error(cells, 0, schema.label, b"", "no label")
    features = [
        (
            _READINGS.get(feature.kind, ids),
            columns.get(feature.column),
            feature.separators,
            not feature.as_written,
            feature.item,
            feature.width,
        )
        for feature in schema.features
    ]
    label = columns.get(schema.label) if labelled else None
    try:
        found = _reader.encode(
            len(cells), label, schema.positive_from, features, schema.is_weighted
        )
    except _reader.Fault as fault:
        name, text, row, place = fault.args
        column = schema.label if place < 0 else schema.features[place].column
        raise _error(cells, row, column, text, name) from None

    arrays, first_zero, first_minus_one = found
    samples = Samples.shaped(arrays, len(features), schema.numbers, schema.is_weighted)
    firsts = sorted((row, value) for value, row in ((0, first_zero), (-1, first_minus_one)))
    return Encoded(
        samples,
        {
            value: cells.error(row, _mixed_labels(schema, value))
            for row, value in firsts
            if row >= 0
        },
    )


def _mixed_labels(schema: Schema, value: int) -> str:
    """Returns the problem of a log with both 0 and -1, where either may mean "unknown"."""
    return (
        f"column {quote(schema.label)} holds {value}, and elsewhere {-1 - value}; if both mean no "
        "click, give --positive-from 1"
    )


def keys_as_written(cells: Cells, name: str) -> NDArray[np.int64]:
    """Returns the keys of a column in which each value is one id."""
    return _keys_as_written(cells.columns[name], len(cells))


def key_of(id: str | int) -> int:
    """Returns the int64 key that `heterps train` gives an id, as a cell of a log has it.

    Raises:
        ValueError: If it stands for a missing value, which has no key.
    """
    if not isinstance(id, str | Integral):
        raise TypeError(f"id is a {type(id).__name__}; pass text or a whole number")
    text = np.frombuffer(str(id).encode(), np.uint8)
    keys = _keys_as_written(Column(np.array([[0, len(text)]], np.int32), text), 1)
    if not len(keys):
        raise ValueError(f"{id!r} is a missing value, which has no key; give an id")
    return int(keys[0])


def _keys_as_written(column: Column, rows: int) -> NDArray[np.int64]:
    feature = (_reader.Reading.IDS, column, "", False, 0, 1)
    arrays, _, _ = _reader.encode(rows, None, None, [feature], False)
    return Samples.shaped(arrays, 1, 0, weighted=False).keys


def _error(cells: Cells, row: int, column: str, text: bytes, fault: str) -> DataError:
    held = f"holds {quote(text)}" if text else "has no value"
    return cells.error(row, f"column {quote(column)} {held}, {_PROBLEMS[fault]}")
