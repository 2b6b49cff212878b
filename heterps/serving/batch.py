"""Answering many lookups with one read of each store, and one pooling of each table."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from heterps.backend.base import Errands
from heterps.serving.protocol import Array
from heterps.serving.requests import Lookup
from heterps.serving.tables import Tables

_NOTHING = np.empty(0)


def answer(tables: Tables, lookups: Sequence[Lookup], errands: Errands | None) -> list[Array]:
    """Gives them their `rows`, `found` and `pooled`, which `errands` may be still to fill.

    Returns whether each key was found.
    """
    places, all_found = tables.reader.places, []
    finds: dict[tuple[int, bool], list[tuple[int, int, int, Array]]] = defaultdict(list)
    pools: dict[tuple[str, bool], list[Lookup]] = defaultdict(list)
    for number, lookup in enumerate(lookups):
        lookup.rows, bags = [_NOTHING] * len(lookup.pieces), lookup.bags
        if bags is not None and "VALUES" in lookup.shapes:
            pools[lookup.pieces[0][0], bags.weights is not None].append(lookup)
        if bags is None or "FOUND" in lookup.shapes:
            for piece, (name, keys) in enumerate(lookup.pieces):
                store, table = places[name]
                finds[store, bags is None].append((table, number, piece, keys))
    for (store, copying), pieces in finds.items():
        pieces.sort()  # By table. No two tie before their keys.
        in_store, _, _, all_keys = zip(*pieces, strict=True)
        values, found = tables.find(store, copying, keys=all_keys, tables=in_store, errands=errands)
        end = 0
        for _, number, piece, keys in pieces:
            some, lookup = slice(end, end := end + len(keys)), lookups[number]
            lookup.rows[piece], lookup.found = values[some], found[some]
        all_found.append(found)
    for (name, _), members in pools.items():
        _pool(tables, name, members)
    return all_found


def _pool(tables: Tables, table: str, lookups: Sequence[Lookup]) -> None:
    bags = [its.bags for its in lookups if its.bags is not None]
    lengths, weights = [its.lengths for its in bags], [its.weights for its in bags]
    values = tables.pool(
        table,
        keys=[its.pieces[0][1] for its in lookups],
        lengths=lengths,
        weights=[its for its in weights if its is not None],
    )
    for lookup, its in zip(lookups, lengths, strict=True):
        lookup.pooled, values = values[: len(its)], values[len(its) :]
