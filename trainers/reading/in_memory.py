"""Reads columns that a program or a request holds, as the readers of files do a log's."""

import re
import string
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .cells import Cells, Column
from .encode import encode
from .errors import DataError, quote, quote_names
from .formats import Format, column_name
from .samples import FeatureMajor
from .schema import USUAL_SEPARATORS, Kind, Schema
from .tokens import weighted_ids
from .values import Values, as_values, column_of_values, weighted_texts

_NO_FILE = Path()
_WITH_WEIGHTS = (Format.LIBSVM, Format.LIBFM, Format.LIBFFM)
# The end of a remedy that only a command's user can follow.
_OPTIONS = re.compile(r", or (?:pass|give) [a-z ]*(--[-a-z, ]+)$")
# Bytes that hold one of these are taken for binary, unless training's text had it too.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")


class Given(NamedTuple):
    """The columns that a model reads.

    Attributes:
        rows: Those of the longest, or 0 if one has none.
        whole: The columns that have so many.
        repeated: Those that have one row, which stands for each.
    """

    rows: int
    whole: dict[str, Values]
    repeated: dict[str, Values]


class _Places(NamedTuple):
    """A schema of some columns, and the places of its features and its numbers among all."""

    schema: Schema
    features: list[int]
    numbers: list[int]


def for_a_program(error: ValueError, accepting: str = "") -> str:
    """Returns a message with no file and no flag. `accepting` stands for `--accept-changed`."""
    if not isinstance(error, DataError):
        return str(error)
    problem = _OPTIONS.sub(lambda end: accepting * (end[1] == "--accept-changed"), error.problem)
    return f"row {error.line}: {problem}"


class MemoryReader:
    """Reads by one schema. Any thread may call it. Rows are counted from 0."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.features = {feature.column: feature for feature in schema.features}
        self._keeps_bytes = {
            name: schema.keeps_bytes
            or bool(_CONTROL.search("".join([feature.separators, *schema.forms.get(name, ())])))
            for name, feature in self.features.items()
        }
        self._weighted = {
            name
            for name, feature in self.features.items()
            if feature.kind is Kind.WEIGHTED and schema.format in _WITH_WEIGHTS
        }
        self._slots = dict.fromkeys(self._weighted, string.whitespace)
        for name, feature in self.features.items():
            if feature.has_ids and schema.format is Format.MULTISLOT:
                self._slots[name] = feature.separators
            elif feature.is_number and feature.width > 1 and not feature.separators:
                self._slots[name] = USUAL_SEPARATORS
        self._places = lru_cache(64)(self._find_places)

    def choose(self, columns: Iterable[tuple[Any, Any]]) -> Given:
        """Takes names with their values. Raises ValueError unless they fit the model in shape."""
        found: dict[str, Values] = {}
        others = []
        for label, given in columns:
            if (name := column_name(str(label))) not in self.features:
                others.append(name)
            elif name in found:
                raise ValueError(f"column {quote(name)} is given twice; give it once")
            else:
                found[name] = (
                    given if type(given) is np.ndarray and given.ndim else as_values(given)
                )
                self._check_shape(name, getattr(found[name], "shape", ()))
        if len(found) < len(self.features):
            absent = quote_names(name for name in self.features if name not in found)
            also = f" (it does not read {quote_names(others)})" * bool(others)
            raise ValueError(
                f"the columns lack {absent}, which the model reads{also}; give each, with '' or "
                "NaN where there is no value"
            )
        counts = {len(values): name for name, values in found.items()}
        if len(counts.keys() - {1}) > 1:
            (few, short), *_, (many, long) = sorted(pair for pair in counts.items() if pair[0] != 1)
            raise ValueError(
                f"column {quote(short)} has {few:,} rows, and {quote(long)} has {many:,}; give all "
                "columns the same rows, or one row to be repeated"
            )
        given = Given(max(counts.keys() - {1}, default=1), {}, {})
        for name, values in found.items():
            (given.whole if len(values) == given.rows else given.repeated)[name] = values
        return given

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if len(shape) > 1 and shape[1:] != (1,):
            feature = self.features[name]
            has_items = feature.kind in (Kind.LIST, Kind.WEIGHTED) or feature.width > 1
            if len(shape) > 2 or not has_items:
                shapes = "[rows] or [rows, items]" if has_items else "[rows], with one value a row"
                raise ValueError(f"column {quote(name)} has shape {list(shape)}; give {shapes}")

    def cells(self, columns: dict[str, Values], rows: range) -> Cells:
        """Returns these rows of the columns, with no list parted yet."""
        cells = Cells(_NO_FILE, np.arange(rows.start, rows.stop), {}, "row")
        for name, values in columns.items():
            some = values if len(values) == len(rows) else values[rows.start : rows.stop]
            try:
                some = weighted_texts(some) if name in self._weighted else some
                cells.columns[name] = column_of_values(some, self._keeps_bytes[name])
            except (TypeError, ValueError, pa.ArrowException) as error:
                raise ValueError(
                    f"column {quote(name)} cannot be read ({error}); give it ids or numbers, or "
                    "lists of those"
                ) from error
        return cells

    def count_marks(self, cells: Cells, least_bytes: int) -> int:
        """Returns how many bytes may part lists, in the columns that have that much text."""
        count = 0
        for name, column in cells.columns.items():
            if column.text is not None and len(column.text) >= least_bytes:
                text = column.text.tobytes()
                marks = self._slots.get(name, self.features[name].separators).encode()
                if marks and any(bracket in text for bracket in b"[{("):
                    marks += b", \n"
                count += len(text) - len(text.translate(None, marks))
        return count

    def with_slots(self, cells: Cells) -> Cells:
        """Does what the format did for training: it parts slots, and finds weights and padding."""
        for name, separators in self._slots.items():
            if name in cells.columns:
                parted = cells.parted(name, separators)
                column = parted.columns[name]
                if name in self._weighted:
                    column = weighted_ids(parted, name)
                elif self.schema.format is Format.MULTISLOT and self.features[name].has_ids:
                    column = _without_zeros(column)
                cells.columns[name] = column
        return cells

    def encode(
        self, whole: Cells, repeated: Cells, on_keys: Callable[[int], None] = lambda keys: None
    ) -> FeatureMajor:
        """Returns a sample for each row of `whole`. `on_keys` is first told the count of keys."""
        if not repeated.columns:
            samples = encode(whole, self.schema, labelled=False).samples
            on_keys(len(samples.keys))
            return samples.by_feature()
        rows, count = len(whole), len(self.schema.features)
        places = [self._places(tuple(cells.columns)) for cells in (whole, repeated)]
        own = encode(whole, places[0].schema, labelled=False, weighted=self.schema.is_weighted)
        one = encode(repeated, places[1].schema, labelled=False, weighted=self.schema.is_weighted)
        on_keys(len(own.samples.keys) + rows * len(one.samples.keys))
        parts = own.samples.by_feature(), one.samples.by_feature()
        lengths = np.empty((count, rows), np.int32)
        numbers = np.empty((rows, self.schema.numbers), np.float32)
        for part, place in zip(parts, places, strict=True):
            lengths[place.features], numbers[:, place.numbers] = part.lengths, part.numbers
        order = np.argsort(places[0].features + places[1].features).tolist()

        def joined(own: list[Any], one: list[Any]) -> list[Any]:
            arrays = own + [bag[None].repeat(rows, 0).ravel() for bag in one]
            return [arrays[place] for place in order] if arrays else []

        keys, weights = (
            joined(parts[0].keys, parts[1].keys),
            joined(parts[0].weights, parts[1].weights),
        )
        return FeatureMajor(keys, weights, lengths, numbers)

    def _find_places(self, columns: tuple[str, ...]) -> _Places:
        features = self.schema.features
        numbers = (feature for feature in features if feature.is_number)
        own = [place for place, feature in enumerate(features) if feature.column in columns]
        return _Places(
            replace(self.schema, features=tuple(features[place] for place in own)),
            own,
            [place for place, feature in enumerate(numbers) if feature.column in columns],
        )


def _without_zeros(column: Column) -> Column:
    """In MultiSlot, the id 0 stands for none."""
    if column.text is not None:
        return column._replace(zero_is_empty=True)
    has_id = column.items != 0
    if column.valid is not None:
        bits = np.unpackbits(column.valid, bitorder="little").view(np.bool_)
        has_id &= bits[column.first_bit : column.first_bit + len(has_id)]
    return column._replace(valid=np.packbits(has_id, bitorder="little"), first_bit=0)
