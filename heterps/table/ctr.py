"""What is done to all of a store's Ctr rows at once, a chunk at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from heterps.backend.operands import Listing, Rows
from heterps.errors import CapacityError, StateError
from heterps.table.cells import Listed
from heterps.table.layout import CHANGED, CLICKS, MARKS
from heterps.table.rules import DELTA_SCORE, UNSEEN_DAYS, Ctr
from heterps.table.store import Store


def _rows(store: Store, only: int | None = None) -> Iterator[tuple[Ctr, Listed]]:
    """Those of one table, or else of all that are not frozen."""
    prepare(store)
    if not store.layout.counts_clicks:
        return
    for listed in store.scan(Listing.EVERY_ROW, only):
        table = store.tables[listed.table]
        if isinstance(table.rule, Ctr) and (only is not None or not table.frozen):
            table.history.edits += 1
            yield table.rule, listed


def _changing(store: Store, listed: Listed) -> Iterator[tuple[Rows, Tensor]]:
    """Marks the rows as changed, and gives them in pieces, each with the column of rule state."""
    try:
        for rows in store.visit(listed):
            marks, numbers = store.cells(rows, MARKS)
            marks[numbers, CHANGED] = True
            yield rows, store.cells(rows, store.layout.column("row_state"))[0]
    except CapacityError as error:
        raise StateError(
            "the call has changed only some of the Ctr rows, and another would change those "
            f"twice; load a checkpoint. It had room at first, but then: {error}"
        ) from error


def prepare(store: Store) -> None:
    """Raises what could stop a change to all rows halfway."""
    store.check()
    if store.layout.counts_clicks:
        store.prepare_visits()


def end_day(store: Store) -> None:
    for _, listed in _rows(store):
        for rows, state in _changing(store, listed):
            state[rows.numbers, UNSEEN_DAYS] += 1


def shrink(store: Store) -> None:
    for rule, listed in _rows(store):
        faded = []
        for rows, state in _changing(store, listed):
            cells, numbers = store.cells(rows, CLICKS)
            cells[numbers] = clicks = cells[numbers] * rule.decay
            stale = state[numbers, UNSEEN_DAYS] > rule.delete_after_days
            faded.append(stale | (rule._score(clicks) < rule.delete_threshold))
        table, gone = listed.table, listed.keys[torch.cat(faded)]
        for its in store.holds.lists():
            count = its.size()
            gone = gone[~torch.isin(gone, its.keys[:count][its.tables[:count] == table])]
        store.erase(store.key_list(table, gone))
        store.table_counts[table, store.EVICTED] += len(gone)


def take_served(store: Store, table: int, delta: bool) -> tuple[Tensor, Tensor]:
    """The keys that a serving base or delta holds, ascending, and their vectors, on the host."""
    vector, state = store.layout.columns[0], store.layout.column("row_state")
    keys = [torch.empty(0, dtype=torch.int64, device="cpu")]
    vectors = [torch.empty(0, vector.width, dtype=vector.dtype, device="cpu")]
    served = []
    for rule, listed in _rows(store, table):
        clicks, states = store.gather(listed, CLICKS, state)
        chosen = rule._served(clicks, states, delta)
        served.append(Listed(table, listed.keys[chosen], listed.rows[chosen]))
        keys.append(served[-1].keys.cpu())
        vectors.append(store.gather(served[-1], vector)[0].cpu())
    ascending, order = torch.cat(keys).sort()
    ordered = torch.cat(vectors)[order]
    for listed in served:
        for rows, states in _changing(store, listed):
            states[rows.numbers, DELTA_SCORE] = 0
    return ascending, ordered
