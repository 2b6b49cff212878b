"""What is done to all of a store's Ctr rows at once, a chunk at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from heterps.backend.operands import Listing
from heterps.table.layout import CHANGED, CLICKS, MARKS
from heterps.table.rules import DELTA_SCORE, UNSEEN_DAYS, Ctr
from heterps.table.store import Listed, Store


def _rows(store: Store, only: int | None = None) -> Iterator[tuple[Ctr, Listed]]:
    """Those of one table, or else of all that are not frozen."""
    store.check()
    if not store.layout.counts_clicks:
        return
    for listed in store.scan(Listing.EVERY_ROW, only):
        table = store.tables[listed.table]
        if isinstance(table.rule, Ctr) and (only is not None or not table.frozen):
            table.history.edits += 1
            yield table.rule, listed


def _state(store: Store) -> Tensor:
    return store.arena.cells(store.layout.column("row_state"))


def end_day(store: Store) -> None:
    for _, (_, _, rows) in _rows(store):
        store.arena.cells(MARKS)[rows, CHANGED] = True
        _state(store)[rows, UNSEEN_DAYS] += 1


def shrink(store: Store) -> None:
    for rule, (table, keys, rows) in _rows(store):
        store.arena.cells(MARKS)[rows, CHANGED] = True
        clicks = store.arena.cells(CLICKS)[rows] * rule.decay
        store.arena.cells(CLICKS)[rows] = clicks
        stale = _state(store)[rows, UNSEEN_DAYS] > rule.delete_after_days
        gone = keys[stale | (rule._score(clicks) < rule.delete_threshold)]
        for its in store.holds.lists():
            count = its.size()
            gone = gone[~torch.isin(gone, its.keys[:count][its.tables[:count] == table])]
        store.erase(store.key_list(table, gone))
        store.table_counts[table, store.EVICTED] += len(gone)


def take_served(store: Store, table: int, delta: bool) -> tuple[Tensor, Tensor]:
    """The keys that a serving base or delta holds, ascending, and their vectors, on the host."""
    vector = store.layout.columns[0]
    keys = [torch.empty(0, dtype=torch.int64, device="cpu")]
    vectors = [torch.empty(0, vector.width, dtype=vector.dtype, device="cpu")]
    served = []
    for rule, (_, its_keys, rows) in _rows(store, table):
        chosen = rule._served(store.arena.cells(CLICKS)[rows], _state(store)[rows], delta)
        served.append(rows[chosen])
        keys.append(its_keys[chosen].cpu())
        vectors.append(store.arena.cells(vector)[served[-1]].cpu())
    ascending, order = torch.cat(keys).sort()
    ordered = torch.cat(vectors)[order]
    for rows in served:
        store.arena.cells(MARKS)[rows, CHANGED] = True
        _state(store)[rows, DELTA_SCORE] = 0
    return ascending, ordered
