"""What is done to all of a group's Ctr rows at once, a chunk at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from heterps.backend.operands import Listing, Located
from heterps.errors import CapacityError, StateError
from heterps.table.group import TableGroup
from heterps.table.index import EVICTED, Listed
from heterps.table.layout import CHANGED, CLICKS, MARKS
from heterps.table.rules import DELTA_SCORE, UNSEEN_DAYS, Ctr


def score(rule: Ctr, clicks: Tensor) -> Tensor:
    show, click = clicks.unbind(1)
    return rule.skip_weight * (show - click) + rule.click_weight * click


def is_served(
    rule: Ctr, keys: Tensor, unknown_key: int | None, clicks: Tensor, row_state: Tensor, delta: bool
) -> Tensor:
    """Which rows a serving base, or a serving delta, holds. The others read the unknown key's."""
    chosen = score(rule, clicks) >= rule.base_threshold
    chosen &= row_state[:, UNSEEN_DAYS] <= rule.serve_days
    if delta:
        chosen &= row_state[:, DELTA_SCORE] >= rule.delta_threshold
    return chosen if unknown_key is None else chosen | (keys == unknown_key)


def _rows(group: TableGroup, only: int | None = None) -> Iterator[tuple[Ctr, Listed]]:
    """Those of one table, or else of all that are not frozen."""
    prepare(group)
    if not group.layout.counts_clicks:
        return
    for listed in group.index.scan(Listing.EVERY_ROW, only):
        table = group.tables[listed.table]
        if isinstance(table.rule, Ctr) and (only is not None or not table.frozen):
            table.history.edits += 1
            yield table.rule, listed


def _changing(group: TableGroup, listed: Listed) -> Iterator[tuple[Located, Tensor]]:
    """Marks the rows as changed, and gives them in pieces, each with the column of rule state."""
    try:
        for located in group.tiers.visit(listed):
            marks, numbers = group.tiers.cells(located, MARKS)
            marks[numbers, CHANGED] = True
            yield located, group.tiers.cells(located, group.layout.column("row_state"))[0]
    except CapacityError as error:
        raise StateError(
            "the call has changed only some of the Ctr rows, and another would change those "
            f"twice; load a checkpoint. It had room at first, but then: {error}"
        ) from error


def prepare(group: TableGroup) -> None:
    """Raises what could stop a change to all rows halfway."""
    group.context.check()
    if group.layout.counts_clicks:
        group.tiers.prepare_visits()


def end_day(group: TableGroup) -> None:
    for _, listed in _rows(group):
        for located, state in _changing(group, listed):
            state[located.rows, UNSEEN_DAYS] += 1


def shrink(group: TableGroup) -> None:
    for rule, listed in _rows(group):
        faded = []
        for located, state in _changing(group, listed):
            cells, numbers = group.tiers.cells(located, CLICKS)
            cells[numbers] = clicks = cells[numbers] * rule.decay
            stale = state[numbers, UNSEEN_DAYS] > rule.delete_after_days
            faded.append(stale | (score(rule, clicks) < rule.delete_threshold))
        table, gone = listed.table, listed.keys[torch.cat(faded)]
        for pinned in group.pinned.lists():
            count = pinned.size()
            gone = gone[~torch.isin(gone, pinned.keys[:count][pinned.tables[:count] == table])]
        group.erase(group.index.key_list(table, gone))
        group.index.table_counts[table, EVICTED] += len(gone)


def take_served(group: TableGroup, table: int, delta: bool) -> tuple[Tensor, Tensor]:
    """The keys that a serving base or delta holds, ascending, and their vectors, on the host."""
    vector, state = group.layout.columns[0], group.layout.column("row_state")
    keys = [torch.empty(0, dtype=torch.int64, device="cpu")]
    vectors = [torch.empty(0, vector.width, dtype=vector.dtype, device="cpu")]
    served, unknown_key = [], group.tables[table].config.unknown_key
    for rule, listed in _rows(group, table):
        clicks, states = group.tiers.gather(listed, CLICKS, state)
        chosen = is_served(rule, listed.keys, unknown_key, clicks, states, delta)
        served.append(Listed(table, listed.keys[chosen], listed.rows[chosen]))
        keys.append(served[-1].keys.cpu())
        vectors.append(group.tiers.gather(served[-1], vector)[0].cpu())
    ascending, order = torch.cat(keys).sort()
    ordered = torch.cat(vectors)[order]
    for listed in served:
        for located, states in _changing(group, listed):
            states[located.rows, DELTA_SCORE] = 0
    return ascending, ordered
