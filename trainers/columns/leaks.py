"""Refuses a column that gives the label away, such as the rating from which it was made.

One row that does not fit clears a column, so a feature that is merely strong passes.
"""

from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..reading.blocks import FileSequence
from ..reading.cells import Cells
from ..reading.encode import encode
from ..reading.errors import DataError, quote
from ..reading.schema import Feature, Kind, Schema
from .sample import Sample

# Fewer rows than these could fit by chance, or because a feature is right 99 times in 100.
FEWEST_ROWS = 1000
_FEWEST_WITH_VALUE, _FEWEST_OF_A_LABEL, _FEWEST_SET = 500, 30, 100
_MOST_CHANCE = 1e-12
# Of each label's rows, this share must repeat a value, since values that stand alone always fit.
_REPEATING = 0.75
_OPTIONS = {Kind.NUMBER: "--number", Kind.COUNT: "--number", Kind.LIST: "--list"}


class _Rows(NamedTuple):
    """A column beside the label.

    Attributes:
        is_set: Whether each row has a value other than 0.
        values: Those of the rows that have exactly one.
        clicks_of_values: The labels of those rows.
    """

    clicks: NDArray[np.bool_]
    is_set: NDArray[np.bool_]
    values: NDArray[Any]
    clicks_of_values: NDArray[np.bool_]


def refuse_leaks(
    series: FileSequence, sample: Sample, schema: Schema, named: Iterable[str]
) -> None:
    """Looks at the columns that no option has `named`."""
    if sample.rows < FEWEST_ROWS:
        return
    skipped, found = {*named}, []
    suspects = [feature for feature in schema.features if feature.column not in skipped]
    with suppress(DataError):  # The prescan reports a bad cell.
        # Most columns are cleared by the first rows, which are at hand.
        start = sample.head.first(FEWEST_ROWS)
        suspects = [each for each, rows in _read([start], schema, suspects) if _may_leak(rows)]
        if suspects:
            wanted = {schema.label, *(feature.column for feature in suspects)}
            with closing(series.first_rows(sample.rows, (), wanted)) as blocks:
                found = _read(blocks, schema, suspects)
    for feature, rows in found:
        if how := _how_it_leaks(rows):
            problem = (
                f"column {quote(feature.column)} gives the label {quote(schema.label)} away: in "
                f"the first {sample.rows:,} rows, {how}. Pass it to --ignore; or, if it is known "
                f"before the label is, to {_OPTIONS.get(feature.kind, '--id')}"
            )
            raise DataError(sample.head.path, None, problem)


def _read(
    blocks: Iterable[Cells], schema: Schema, features: list[Feature]
) -> list[tuple[Feature, _Rows]]:
    pieces: list[list[_Rows]] = [[] for _ in features]
    for cells in blocks:
        samples = encode(cells, replace(schema, features=tuple(features))).samples
        clicks, numbers = samples.labels > 0, iter(samples.numbers.T)
        ends = samples.lengths.cumsum().reshape(samples.lengths.shape)
        for place, feature in enumerate(features):
            is_set = samples.lengths[:, place] > 0
            is_single = is_set & (feature.kind not in (Kind.LIST, Kind.WEIGHTED))
            values: NDArray[Any] = samples.keys[ends[is_single, place] - 1]
            values = next(numbers)[is_single] if feature.is_number else values
            is_set[is_single] = values != 0
            pieces[place].append(_Rows(clicks, is_set, values, clicks[is_single]))
    joined = (_Rows(*map(np.concatenate, zip(*own, strict=True))) for own in pieces)
    return [*zip(features, joined, strict=True)]


def _may_leak(rows: _Rows) -> bool:
    """If not, no further rows can make it leak."""
    is_set_on_clicks = rows.clicks[rows.is_set].all()
    return bool(is_set_on_clicks or (rows.is_set != rows.clicks).all() or _is_consistent(rows))


def _is_consistent(rows: _Rows) -> bool:
    """Tells whether no value has both labels."""
    clicks = rows.clicks_of_values
    return len(clicks) > 0 and not np.isin(rows.values[clicks], rows.values[~clicks]).any()


def _how_it_leaks(rows: _Rows) -> str | None:
    clicks, count = int(rows.clicks.sum()), int(rows.is_set.sum())
    if min(clicks, len(rows.clicks) - clicks) < _FEWEST_OF_A_LABEL:
        return None
    sides = [np.sort(rows.values[rows.clicks_of_values == label]) for label in (False, True)]
    is_enough = (
        len(rows.values) >= _FEWEST_WITH_VALUE and min(map(len, sides)) >= _FEWEST_OF_A_LABEL
    )
    if is_enough and _is_consistent(rows):
        is_threshold = sides[0][-1] < sides[1][0] or sides[1][-1] < sides[0][0]
        if is_threshold or all(np.mean(side[1:] == side[:-1]) >= _REPEATING for side in sides):
            return "its value always tells the label"
    is_unlikely = (clicks / len(rows.clicks)) ** count < _MOST_CHANCE
    if rows.clicks[rows.is_set].all() and count >= min(clicks, _FEWEST_SET) and is_unlikely:
        return f"it is set on {count:,} that were clicked, and on no other"
    if (rows.is_set != rows.clicks).all():
        return "it is set on just those that were not clicked"
    return None
