"""Tells a column of times from one of ids."""

import numpy as np

from .dates import is_time
from .names import names_a_time, names_an_id
from .sample import MIN_ROWS_TO_BE_UNIQUE, ColumnSample

# The share of a column's values that must be times. The rest may stand for "unknown".
_MOST = 0.9
# Ids in the range of times come back again and again, or are spread over all of that range.
_MOST_REPEATS, _FEWEST_IN_ORDER = 3, 20
_LONGEST_SPAN = 20 * 365 * 86_400
_FIRST_IN_MILLISECONDS = 10**11


def holds_times(name: str, column: ColumnSample) -> bool:
    """Tells whether a column has moments, which never come again. Dates do not count."""
    counts = column.counts
    least = _MOST * (counts["values"] - counts["zeros"] - counts["minus ones"])
    if counts["width"] > 1 or not least:
        return False
    if counts[":"] >= least:
        return sum(map(is_time, column.marked)) > len(column.marked) / 2
    if names_a_time(name):
        # Among a spreadsheet's times, those of midnight are whole numbers.
        return counts["epochs"] + counts["other times"] >= least / (2 if counts["fractions"] else 1)
    if names_an_id(name) or counts["epochs"] < max(least, MIN_ROWS_TO_BE_UNIQUE):
        return False
    return counts["fractions"] > 0 or _pass_as_time_does(column)


def _pass_as_time_does(column: ColumnSample) -> bool:
    keys = np.concatenate([np.empty(0, np.int64), *(column.keys or ())])
    if not len(keys := keys[keys > 0]):
        return False
    seconds = np.where(keys < _FIRST_IN_MILLISECONDS, keys, keys // 1000)
    is_in_order = np.mean(keys == np.maximum.accumulate(keys)) > _MOST
    if is_in_order and column.distinct >= _FEWEST_IN_ORDER:
        return True
    return _MOST_REPEATS * column.distinct >= len(keys) and int(np.ptp(seconds)) <= _LONGEST_SPAN
