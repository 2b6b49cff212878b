"""Decides what each column of a click log is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from . import criteo
from .cells import Cells, DataError, column_name, quote, quote_names

_LIST_SEPARATORS = "|^"
_NUMBER = r"^[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?$"
# Below 1, so that a slip in a column of numbers is reported instead of turning them all into ids.
_NUMERIC_SHARE = 0.5


class Kind(StrEnum):
    """How a column's text becomes keys."""

    ID = "id"
    LIST = "list"
    NUMBER = "number"
    COUNT = "count"


@dataclass(frozen=True)
class Feature:
    """One input column.

    Attributes:
        name: The column's name.
        kind: How its text becomes keys.
        separator: What lies between the ids of a list.
        declared: Whether the user chose its kind.
    """

    name: str
    kind: Kind
    separator: str = ""
    declared: bool = False


@dataclass(frozen=True)
class Schema:
    """The label, and the features in order of name, so that the order of columns is immaterial."""

    label: str
    features: tuple[Feature, ...]

    @property
    def columns(self) -> list[str]:
        """The names of the label and the features."""
        return [self.label, *(feature.name for feature in self.features)]


@dataclass(frozen=True)
class Hints:
    """What the user says about the columns, by name, in any letter case."""

    label: str = "label"
    ids: Sequence[str] = ()
    numbers: Sequence[str] = ()
    ignored: Sequence[str] = ()


def infer_schema(sample: Sequence[Cells], hints: Hints) -> Schema:
    """Returns the schema for a log that starts with these blocks, which have the same columns."""
    first = sample[0]
    roles: dict[str, str] = {}
    for flag, names in (
        ("--label", [hints.label]),
        ("--id", hints.ids),
        ("--number", hints.numbers),
        ("--ignore", hints.ignored),
    ):
        for name in map(column_name, names):
            if name not in first.columns:
                problem = (
                    f"there is no column {quote(name)}; the first line names "
                    f"{quote_names(list(first.columns))}. Pass one of them to {flag}"
                )
                raise DataError(first.path, None, problem)
            if roles.setdefault(name, flag) != flag:
                raise ValueError(f"column {quote(name)} cannot be both {roles[name]} and {flag}")

    is_criteo = first.columns.keys() >= {*criteo.COUNTS, *criteo.IDS}
    features = []
    for name in sorted(first.columns):
        match roles.get(name):
            case "--id":
                features.append(Feature(name, Kind.ID, declared=True))
            case "--number":
                features.append(Feature(name, Kind.NUMBER, declared=True))
            case None if is_criteo and name in criteo.COUNTS:
                features.append(Feature(name, Kind.COUNT))
            case None:
                texts = pa.chunked_array([cells.columns[name] for cells in sample])
                features.append(_guess(name, texts.combine_chunks().drop_null()))
    if not features:
        raise DataError(first.path, None, "there is no column to learn from, besides the label")
    return Schema(column_name(hints.label), tuple(features))


def conform_schema(saved: Schema, hints: Hints) -> Schema:
    """Returns a trained model's schema, if the hints leave every cell with the keys that it had."""

    def refuse(flag: str, name: str, fact: str) -> NoReturn:
        raise ValueError(
            f"{flag} {quote(name)} does not fit the saved model, {fact}; leave the option out, "
            "or train a new model"
        )

    if column_name(hints.label) != saved.label:
        refuse("--label", hints.label, f"whose label is {quote(saved.label)}")
    features = {feature.name: feature for feature in saved.features}
    for name in map(column_name, hints.ignored):
        if name in features or name == saved.label:
            refuse("--ignore", name, "which reads that column")
    for flag, names, kinds in (
        ("--id", hints.ids, [Kind.ID]),
        ("--number", hints.numbers, [Kind.NUMBER, Kind.COUNT]),
    ):
        for name in map(column_name, names):
            if name not in features:
                refuse(flag, name, "which has no such feature")
            if features[name].kind not in kinds:
                refuse(flag, name, f"which reads that column as {features[name].kind}s")
            features[name] = replace(features[name], kind=kinds[0], declared=True)
    return replace(saved, features=tuple(features.values()))


def parse_numbers(texts: pa.Array) -> NDArray[np.float64]:
    """Returns each text as a float: NaN where it is null or not a decimal number."""
    numeric = pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None)
    return np.asarray(numeric.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _guess(name: str, texts: pa.Array) -> Feature:
    counts = {mark: pc.match_substring(texts, mark).true_count for mark in _LIST_SEPARATORS}
    separator = max(counts, key=counts.__getitem__)
    if counts[separator]:
        return Feature(name, Kind.LIST, separator)

    # Whole numbers are ids, however they are written: only a fraction marks a quantity.
    numbers = parse_numbers(texts)
    numbers = numbers[np.isfinite(numbers)]
    if len(numbers) > _NUMERIC_SHARE * len(texts) and np.any(numbers != np.floor(numbers)):
        return Feature(name, Kind.NUMBER)
    return Feature(name, Kind.ID)
