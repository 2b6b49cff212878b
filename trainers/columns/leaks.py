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
from ..reading.samples import Samples
from ..reading.schema import Feature, Kind, Schema
from .sample import Sample

# Fewer rows than these could fit by chance, or because a feature is right 99 times in 100.
FEWEST_ROWS = 1000
_FEWEST_WITH_VALUE, _FEWEST_OF_A_LABEL, _FEWEST_SET = 500, 10, 100
_MOST_CHANCE = 1e-12
# A log with few clicks, or sorted by label, is searched this far for rows of its rarer label.
_MOST_ROWS = 2_000_000
# Of each label's rows, this share must repeat a value, since values that stand alone always fit.
_REPEATING = 0.75
# A column that is read as lists has single values if this share of its cells has one.
_SINGLE = 0.9
_OPTIONS = {Kind.NUMBER: "--number", Kind.COUNT: "--number", Kind.LIST: "--list"}


class _Rows(NamedTuple):
    """A column beside the label.

    Attributes:
        is_set: Whether each row has a value, other than 0 and one that all non-clicks have.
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
        suspects = [
            each for each, rows in _read([start], schema, suspects, FEWEST_ROWS) if _may_leak(rows)
        ]
        if suspects:
            wanted = {schema.label, *(feature.column for feature in suspects)}
            with closing(series.first_rows(_MOST_ROWS, (), wanted)) as blocks:
                found = _read(blocks, schema, suspects, sample.rows)
    for feature, rows in found:
        if how := _how_it_leaks(rows):
            problem = (
                f"column {quote(feature.column)} gives the label {quote(schema.label)} away: in "
                f"{len(rows.clicks):,} rows, {how}. Pass it to --ignore; or, if it is known "
                f"before the label is, to {_OPTIONS.get(feature.kind, '--id')}"
            )
            raise DataError(sample.head.path, None, problem)


def _read(
    blocks: Iterable[Cells], schema: Schema, features: list[Feature], rows: int
) -> list[tuple[Feature, _Rows]]:
    """Takes the first `rows`, and then only those of a label that is still too rare."""
    parts, counts = [], np.zeros(2, np.int64)
    for cells in blocks:
        samples = encode(cells, replace(schema, features=tuple(features))).samples
        labels = samples.labels.astype(np.int64)
        places = counts[labels] + np.where(labels, labels.cumsum(), (1 - labels).cumsum())
        is_kept = (np.arange(len(labels)) < rows - counts.sum()) | (places <= FEWEST_ROWS)
        parts.append(Samples.select([samples], np.flatnonzero(is_kept)))
        counts += np.bincount(labels, minlength=2)
        if counts.sum() >= rows and counts.min() >= _FEWEST_SET:
            break
    kept = Samples.select(parts, np.arange(sum(map(len, parts))))
    clicks, numbers = kept.labels > 0, iter(kept.numbers.T)
    ends, found = kept.lengths.cumsum().reshape(kept.lengths.shape), []
    for place, feature in enumerate(features):
        lengths = kept.lengths[:, place]
        is_set, is_single = lengths > 0, lengths == 1
        is_single &= feature.kind is not Kind.WEIGHTED and is_single.sum() >= _SINGLE * is_set.sum()
        values: NDArray[Any] = kept.keys[ends[is_single, place] - 1]
        values = next(numbers)[is_single] if feature.is_number else values
        # A mark such as "-" or "none" may stand on all the rows that were not clicked.
        unclicked = (
            np.unique(values[~clicks[is_single]]) if is_single[~clicks].all() else values[:0]
        )
        is_set[is_single] = values != (unclicked[0] if len(unclicked) == 1 else 0)
        found.append((feature, _Rows(clicks, is_set, values, clicks[is_single])))
    return found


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
