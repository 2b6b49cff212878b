"""Guesses a schema from a log's first rows."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..threads import count_threads
from .blocks import FileSequence
from .cells import Cells
from .encode import keys_as_written
from .errors import DataError, quote, quote_names
from .formats import (
    AVAZU_COLUMNS,
    CRITEO_COUNTS,
    CRITEO_IDS,
    LABEL_NAMES,
    POSSIBLE_LABEL_NAMES,
    RATING_NAMES,
    Format,
    column_name,
    is_criteo,
)
from .schema import USUAL_SEPARATORS, Feature, Hints, Kind, Schema

SAMPLE_ROWS = 100_000
# Among fewer rows, the ids of a useful column may well be distinct.
MIN_ROWS_TO_BE_UNIQUE = 50
# What may part the ids of a column that the user calls a list, in order of preference.
_OTHER_SEPARATORS = ",; "
_PADDLES_LABEL_SLOT = "1"


class _Sample:
    """What the first rows hold. It keeps counts, and keys only while they may all be distinct."""

    def __init__(self) -> None:
        self.rows = 0
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.weighted: set[str] = set()
        self._keys: defaultdict[str, list[NDArray[np.int64]]] = defaultdict(list)
        self._repeating: set[str] = set()

    def add(self, cells: Cells, pool: ThreadPoolExecutor) -> None:
        def look_at(name: str) -> tuple[Counter[str], NDArray[np.int64] | None]:
            profile = cells.profile(name, USUAL_SEPARATORS + _OTHER_SEPARATORS)
            if name in self._repeating or profile["width"] > 1:
                return profile, None
            keys = keys_as_written(cells, name)
            return profile, keys if _are_distinct(keys, len(cells)) else None

        self.rows += len(cells)
        for name, (profile, keys) in zip(
            cells.columns, pool.map(look_at, cells.columns), strict=True
        ):
            counts = self.counts[name]
            width = max(profile["width"], counts["width"])
            counts.update(profile)
            counts["width"] = width
            if cells.columns[name].weights is not None:
                self.weighted.add(name)
            if keys is None:
                self._repeating.add(name)
                self._keys.pop(name, None)
            else:
                self._keys[name].append(keys)

    def is_unique(self, name: str) -> bool:
        if self.rows < MIN_ROWS_TO_BE_UNIQUE or name not in self._keys:
            return False
        return _are_distinct(np.concatenate(self._keys[name]), self.rows)

    def is_two_valued(self, name: str, share: float = 1.0) -> bool:
        """Tells whether that share of the rows has one of two labels."""
        counts = self.counts[name]
        ones, negatives = counts["ones"], max(counts["zeros"], counts["minus ones"])
        return (
            counts["width"] == 1
            and min(ones, negatives) > 0
            and ones + negatives >= share * self.rows
        )


def _are_distinct(keys: NDArray[np.int64], count: int) -> bool:
    return len(keys) == count and bool(np.diff(np.sort(keys)).all())


def infer_schema(series: FileSequence, hints: Hints, given_columns: tuple[str, ...] = ()) -> Schema:
    """Returns the same schema for the same rows, whatever their format and order of columns."""
    file, reader = series.first()
    for name, flag in hints.flags.items():
        if reader.names is not None and name not in reader.names:
            problem = (
                f"there is no column {quote(name)}; the file has {quote_names(reader.names)}. "
                f"Pass one of them to {flag}"
            )
            raise DataError(file.path, None, problem)
    ignored = set(map(column_name, hints.ignored))
    wanted = (
        None if reader.names is None else [name for name in reader.names if name not in ignored]
    )
    sample = _Sample()
    with (
        closing(series.blocks(wanted or (), wanted)) as blocks,
        ThreadPoolExecutor(count_threads()) as pool,
    ):
        while sample.rows < SAMPLE_ROWS and (block := next(blocks, None)) is not None:
            sample.add(block.parse(slice(SAMPLE_ROWS - sample.rows)), pool)
    if not sample.rows:
        raise series.no_rows()

    # A slot that the user names may be too rare to be among the first rows.
    names = [name for name in wanted or {**sample.counts, **hints.flags} if name not in ignored]
    label = column_name(hints.label or "") or _find_label(
        file.path,
        reader.format,
        [name for name in names if name not in hints.flags],
        sample,
        hints.positive_from is not None,
    )
    features = [
        feature
        for name in names
        if name != label
        for feature in _features_of(name, hints.flags.get(name), {*names}, sample)
    ]
    unique = [feature.name for feature in features if _is_useless(feature, hints, {*names}, sample)]
    if len(unique) == len(features):  # With nothing else to learn from, it is the user's choice.
        unique = []
    features = sorted(
        (feature for feature in features if feature.name not in unique),
        key=lambda feature: feature.name,
    )
    if not features:
        raise DataError(file.path, None, "there is no column to learn from, besides the label")
    for name, count in Counter(feature.name for feature in features).items():
        if count > 1:
            problem = f"two features would be called {quote(name)}; pass that column to --ignore"
            raise DataError(file.path, None, problem)
    if reader.format is Format.MULTISLOT:
        given_columns = reader.names or ()
    return Schema(
        label, tuple(features), hints.positive_from, reader.format, given_columns, tuple(unique)
    )


def _find_label(
    path: Path, format: Format, names: list[str], sample: _Sample, is_rated: bool
) -> str:
    two_valued = [name for name in names if sample.is_two_valued(name) and not is_rated]
    choices = [
        *(name for name in LABEL_NAMES if name in names),
        *(
            name
            for name in POSSIBLE_LABEL_NAMES
            if name in names and sample.is_two_valued(name, 0.9)
        ),
        *(name for name in names if format is Format.KEY_SLOT and name == _PADDLES_LABEL_SLOT),
        *(name for name in names[:1] if format is Format.MULTISLOT and name in two_valued),
        *(two_valued if len(two_valued) == 1 and not _is_known({*names}) else ()),
        # Its first row that is not 0 or 1 is then refused, with the remedy.
        *(name for name in (*RATING_NAMES, *POSSIBLE_LABEL_NAMES) if name in names),
    ]
    if choices:
        return choices[0]
    found = (
        f"any of {quote_names(two_valued)} could be the label"
        if len(two_valued) > 1 and not _is_known({*names})
        else f"none of {quote_names(names)} looks like a label"
    )
    raise DataError(path, None, f"{found}; training needs one, so name its column with --label")


def _is_avazu(names: set[str]) -> bool:
    return names >= {"hour", "banner_pos", "site_id", "app_id", "device_ip"}


def _is_known(names: set[str]) -> bool:
    return names <= {*CRITEO_COUNTS, *CRITEO_IDS} or names <= {*AVAZU_COLUMNS}


def _is_useless(feature: Feature, hints: Hints, names: set[str], sample: _Sample) -> bool:
    if feature.kind is not Kind.ID or feature.column in hints.flags:
        return False
    if is_criteo(names) and feature.column in CRITEO_IDS:
        return False
    return (_is_avazu(names) and feature.column == "id") or sample.is_unique(feature.column)


def _features_of(name: str, flag: str | None, names: set[str], sample: _Sample) -> list[Feature]:
    counts = sample.counts[name]
    if name in sample.weighted or (sample.weighted and not counts["values"]):
        width = max(counts["width"], 1)
        return [Feature(name, Kind.WEIGHTED, name, as_written=flag == "--id", width=width)]
    if flag == "--id":
        return [Feature(name, Kind.ID, name, as_written=True)]
    if flag is None and is_criteo(names) and name in CRITEO_COUNTS:
        return [Feature(name, Kind.COUNT, name)]
    if flag is None and _is_avazu(names) and name == "hour" and counts["numbers"] > counts["zeros"]:
        return [Feature(name, Kind.HOUR, name), Feature("hour.weekday", Kind.WEEKDAY, name)]

    separators = _separators(counts, is_declared=flag == "--list")
    # Whole numbers are ids, however they are written: only a fraction marks a quantity. Half is
    # enough, so that a slip in a column of numbers is reported instead of turning all into ids.
    numbers = counts["numbers"] + counts["formatted"]
    is_quantity = (counts["fractions"] or counts["formatted"]) and 2 * numbers > counts["values"]
    if flag == "--number" or (flag is None and is_quantity and not separators):
        if (width := counts["width"]) <= 1:
            return [Feature(name, Kind.NUMBER, name)]
        return [
            Feature(f"{name}[{n}]", Kind.NUMBER, name, item=n, width=width) for n in range(width)
        ]
    is_list = separators or counts["width"] > 1 or flag == "--list"
    # A column with no list among its first rows may have one later.
    return [Feature(name, Kind.LIST if is_list else Kind.ID, name, separators or USUAL_SEPARATORS)]


def _separators(counts: Counter[str], is_declared: bool) -> str:
    if counts["bracketed"] == counts["values"] > 0 or any(map(counts.get, USUAL_SEPARATORS)):
        return USUAL_SEPARATORS
    return next((mark for mark in _OTHER_SEPARATORS if is_declared and counts[mark]), "")
