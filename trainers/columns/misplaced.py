"""Finds the columns of a later file whose ids are mostly another column's."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ..reading.encode import keys_of
from ..reading.errors import quote
from .compared import Change, Compared
from .forms import SMALL, digits_trait, shares_trait, whole_number

_FEWEST_IDS, _MOST_IDS = 3, 16


def misplaced(columns: dict[str, Compared]) -> Iterator[tuple[str, Change]]:
    """Yields each such column, with one of those ids."""
    strays = {name: ids for name, column in columns.items() if (ids := _strays(column))}
    if not strays:
        return
    keys = np.array([*chain(*(keys_of(ids).values() for ids in strays.values()))], np.int64)
    starts = np.cumsum([0, *map(len, strays.values())])
    owners: dict[str, tuple[str, str, bool]] = {}
    for owner, column in columns.items():
        # A column that counts its ids up has any number's neighbour too.
        found, beside = column.known(owner, np.concatenate([keys, keys ^ 1])).reshape(2, -1)
        counts = np.add.reduceat(np.stack([found, found & beside]), starts[:-1], 1, np.int64)
        for place in np.flatnonzero(2 * counts[0] > np.diff(starts)):
            name = [*strays][place]
            if not columns[name].form[shares_trait(owner)]:
                id = strays[name][found[starts[place] :].argmax()]
                owners.setdefault(name, (owner, id, 10 * counts[1, place] > counts[0, place]))
    for name, (owner, id, is_counted) in owners.items():
        form = columns[name].form
        is_telling = len(strays[name]) >= _FEWEST_IDS and form["ids"] and not form["date"]
        digits = len(str(whole_number(id)))
        is_near = any(form[digits_trait(digits + step)] for step in (-1, 0, 1))
        # If the owner's ids are elsewhere too, the columns have changed places.
        if owner in owners or (is_telling and not (is_counted and is_near)):
            yield name, Change(id, f"and most of its ids are those of column {quote(owner)}")


def _strays(column: Compared) -> list[str]:
    """Returns some ids that could tell whose they are, if hardly any of those is known."""

    def is_telling(text: str) -> bool:
        return (number := whole_number(text)) is None or number >= SMALL

    new = [*filter(is_telling, column.new)]
    return new[:_MOST_IDS] if 9 * sum(map(is_telling, column.old)) < len(new) else []
