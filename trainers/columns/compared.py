"""A column of a later file, beside what training has seen of it."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..reading.encode import keys_of
from ..reading.schema import Feature, Schema

Known = Callable[[str, NDArray[np.int64]], NDArray[np.bool_]]
"""Tells which of a column's keys training has seen."""


def known_among(known: Known, column: str, keys: dict[str, int]) -> dict[str, int]:
    """Returns those of the ids, with their keys, that the column has. For none it does not ask."""
    found = known(column, np.array([*keys.values()], np.int64)) if keys else ()
    return dict(compress(keys.items(), found))


class Change(NamedTuple):
    """An id that shows a change, and words that continue "it holds 'id', "."""

    id: str
    why: str


class Compared:
    """Some distinct ids of one column.

    Attributes:
        form: That of the column in training. It is empty if none was saved.
        old: The ids that training had.
        new: The others.
    """

    def __init__(self, feature: Feature, ids: Iterable[str], schema: Schema, known: Known) -> None:
        self.feature, self.schema, self.ids, self.known = feature, schema, [*ids], known
        self.form = Counter(schema.forms.get(feature.column, {}))
        seen = self.seen(self.ids)
        self.old = [text for text in self.ids if text in seen]
        self.new = [text for text in self.ids if text not in seen]

    def seen(self, ids: Iterable[str]) -> set[str]:
        """Returns those of the ids that training had in this column."""
        if not (texts := sorted(ids)):
            return set()
        return {*known_among(self.known, self.feature.column, keys_of(texts))}

    def behind(self, ids: Iterable[str], spell: Callable[[str], set[str]]) -> dict[str, str]:
        """Returns a spelling that training had, for those of the ids that have one."""
        spellings = {text: spell(text) for text in ids}
        seen = self.seen(set().union(*spellings.values()))
        return {text: min(own & seen) for text, own in spellings.items() if own & seen}
