"""Picks out, in microseconds and with no table, the columns of a request that may have changed.

Comparing a column with training takes about a millisecond, so a server does that only for these.
"""

import string
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..reading.cells import Cells
from ..reading.schema import Feature, Form, Kind
from .changes import respelled_dates
from .forms import ACCENTS, CASES, date_pattern

_DATES = 4
# Longer cells would hold up all other requests while they are compared.
_MOST_CELL_BYTES = 1024
# Every rounding leaves even numbers. So many distinct ones in a row are seldom chance.
_EVEN_IDS = 12


class Screen:
    """For one column of ids, whose `form` is that of training."""

    def __init__(self, feature: Feature, form: Form) -> None:
        self._name, self._form = feature.column, Counter(form)
        self._has_dates = date_pattern(form) is not None
        self._has_long_ids = "not rounded as a float32" in form
        cases = CASES.keys() & form.keys()
        marks = (trait.removeprefix("holds ") for trait in form if trait.startswith("holds "))
        usual = "".join(
            [
                *(string.digits, "\n", feature.separators, *marks),
                " :.+-e" * (feature.kind is Kind.WEIGHTED),
                string.ascii_lowercase * bool(cases - {"upper case"}),
                string.ascii_uppercase * bool(cases - {"lower case"}),
            ]
        )
        self._usual = usual.encode() + bytes(range(0x80, 0x100)) * (ACCENTS in form)

    def doubts(self, cells: Cells, keys: NDArray[np.int64]) -> bool:
        """Tells whether it has new characters, other dates, or only ids that could be rounded."""
        column = cells.columns[self._name]
        if column.text is not None:
            others = column.text.tobytes().translate(None, self._usual)
            if others and b"[" not in others:  # Lists in brackets have marks of their own.
                return bool(np.diff(column.items).max(initial=0) <= _MOST_CELL_BYTES)
        if self._has_dates:
            dates = cells.examples(self._name, _DATES)
            return any(respelled_dates(self._form, dates, len(dates)))
        if not self._has_long_ids or len(keys) < _EVEN_IDS or keys[0] & 1:
            return False
        return len({key for key in keys[:_EVEN_IDS].tolist() if not key & 1}) == _EVEN_IDS
