"""Answering many lookups with one read of each store, and one pooling of each table."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from heterps.serving.metrics import Metrics
from heterps.serving.protocol import Array
from heterps.serving.requests import Lookup, Reply
from heterps.serving.tables import Tables

Found = list[tuple[Array, Array]]
"""For each of a lookup's pieces, the vectors and whether each key has one."""

_NOTHING = (np.empty(0), np.empty(0))


def answer(tables: Tables, lookups: Sequence[Lookup], metrics: Metrics) -> list[Reply]:
    found, pooled = _find(tables, lookups, metrics), _pool(tables, lookups)
    replies = []
    for number, (lookup, its) in enumerate(zip(lookups, found, strict=True)):
        outputs = {}
        for name, shape in lookup.shapes.items():
            if name == "OUTPUT0":
                outputs[name] = np.concatenate([values.ravel() for values, _ in its])
            elif name == "FOUND":
                outputs[name] = its[0][1].reshape(shape)
            else:
                outputs[name] = (its[0][0] if lookup.bags is None else pooled[number]).reshape(
                    shape
                )
        replies.append(Reply(tables.version, outputs))
    metrics.batches.inc()
    return replies


def _find(tables: Tables, lookups: Sequence[Lookup], metrics: Metrics) -> list[Found]:
    places, found = tables.reader.places, list[Found]()
    groups: dict[tuple[int, bool], list[tuple[int, int, int, Array]]] = defaultdict(list)
    for number, lookup in enumerate(lookups):
        found.append([_NOTHING] * len(lookup.pieces))
        if lookup.bags is None or "FOUND" in lookup.shapes:
            for piece, (name, keys) in enumerate(lookup.pieces):
                store, table = places[name]
                groups[store, lookup.bags is None].append((table, number, piece, keys))
    for (store, copying), pieces in groups.items():
        pieces.sort()  # By table. No two tie before their keys.
        values, present = tables.find(
            store, copying, keys=[its[3] for its in pieces], tables=[its[0] for its in pieces]
        )
        end = 0
        for _, number, piece, keys in pieces:
            start, end = end, end + len(keys)
            found[number][piece] = values[start:end], present[start:end]
        metrics.count_keys(end, end - np.count_nonzero(present))
    return found


def _pool(tables: Tables, lookups: Sequence[Lookup]) -> dict[int, Array]:
    groups, pooled = defaultdict(list), {}
    for number, lookup in enumerate(lookups):
        if lookup.bags is not None and "VALUES" in lookup.shapes:
            (table, keys), (lengths, weights) = lookup.pieces[0], lookup.bags
            groups[table, weights is not None].append((number, keys, lengths, weights))
    for (table, weighted), members in groups.items():
        numbers, all_keys, all_lengths, all_weights = zip(*members, strict=True)
        values = tables.pool(
            table, keys=all_keys, lengths=all_lengths, weights=all_weights if weighted else ()
        )
        ends = np.cumsum(list(map(len, all_lengths)))
        pooled.update(zip(numbers, np.split(values, ends[:-1]), strict=True))
    return pooled
