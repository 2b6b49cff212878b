"""A set of one store's rows, which takes a byte for each row of the store."""

from collections.abc import Iterator

import torch
from torch import Tensor

from heterps.backend.operands import KeyList, RowFormat, Rows
from heterps.table.tiers.level import SPAN


class RowSet:
    """It names row numbers. So keys with no row are not in it, and erased rows do no harm."""

    def __init__(self, store: int, row: RowFormat, capacity: int, device: torch.device) -> None:
        self._store, self._format = store, row
        self._chosen = torch.zeros(capacity, dtype=torch.bool, device=device)

    def add(self, found: Rows) -> None:
        rows = found.numbers[: found.keys.size()]
        self._chosen[rows[rows >= 0]] = True

    def count(self) -> int:
        return sum(int(some.count_nonzero()) for some in self._chosen.split(SPAN))

    def pieces(self, most: int) -> Iterator[Rows]:
        """They have no keys, which only an unborn row needs."""
        held: list[Tensor] = []
        chosen, nothing = self._chosen, self._chosen[:0]
        for start in range(0, len(chosen), SPAN):
            held.append((chosen[start : start + SPAN].nonzero()[:, 0] + start).int())
            if sum(map(len, held)) >= most or start + SPAN >= len(chosen):
                for rows in torch.cat(held).split(most):
                    keys = KeyList(nothing, nothing, len(rows))
                    yield Rows(self._store, self._format, keys, rows)
                held = []
