"""Answering many lookups with one read of each table group and one pooling of each table."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from heterps.backend.host import TaskQueue
from heterps.serving.protocol import Array
from heterps.serving.requests import Lookup
from heterps.serving.tables import Tables

_NOTHING = np.empty(0)


def answer(tables: Tables, lookups: Sequence[Lookup], tasks: TaskQueue | None) -> list[Array]:
    """Gives them their `rows`, `found` and `pooled`, which `tasks` may be still to fill.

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
                group, table = places[name]
                finds[group, bags is None].append((table, number, piece, keys))
    for (group, copying), pieces in finds.items():
        pieces.sort()  # By table. No two tie before their keys.
        in_group, _, _, all_keys = zip(*pieces, strict=True)
        values, found = tables.find(group, copying, keys=all_keys, tables=in_group, tasks=tasks)
        end = 0
        for _, number, piece, keys in pieces:
            some, lookup = slice(end, end := end + len(keys)), lookups[number]
            lookup.rows[piece], lookup.found = values[some], found[some]
        all_found.append(found)
    for (name, _), members in pools.items():
        _pool(tables, name, members)
    return all_found


def _pool(tables: Tables, table: str, lookups: Sequence[Lookup]) -> None:
    bags = [lookup.bags for lookup in lookups if lookup.bags is not None]
    lengths, weights = [bag.lengths for bag in bags], [bag.weights for bag in bags]
    values = tables.pool(
        table,
        keys=[lookup.pieces[0][1] for lookup in lookups],
        lengths=lengths,
        weights=[array for array in weights if array is not None],
    )
    for lookup, bag_lengths in zip(lookups, lengths, strict=True):
        lookup.pooled, values = values[: len(bag_lengths)], values[len(bag_lengths) :]
