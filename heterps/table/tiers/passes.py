"""Passes: rows that are brought to the device together, and kept there until the pass ends."""

from collections.abc import Iterator

import torch
from torch import Tensor

from heterps.backend.operands import KeyList, Rows
from heterps.backend.tiers import Reach, Use
from heterps.errors import CapacityError
from heterps.table.interrupts import uninterrupted
from heterps.table.store import Store
from heterps.table.tiers.budget import Need
from heterps.table.tiers.level import SPAN
from heterps.table.tiers.store import TieredStore

# A call on the tables waits for one such piece of the preparation, at the worst for as many reads.
_PIECE_ROWS = 2**13


class Pass:
    """A set of one rank's rows. It names row numbers, so keys with no row are not in it."""

    def __init__(self) -> None:
        self._chosen: dict[TieredStore, Tensor] = {}

    def add(self, store: Store, keys: KeyList) -> None:
        if not isinstance(store, TieredStore):
            return
        if store not in self._chosen:
            device = store.backend.device
            self._chosen[store] = torch.zeros(store.arena.capacity, dtype=torch.bool, device=device)
        rows = store.find(keys).numbers[: keys.size()]
        self._chosen[store][rows[rows >= 0]] = True

    def _pieces(self, store: TieredStore, most: int) -> Iterator[Rows]:
        held: list[Tensor] = []
        chosen, nothing = self._chosen[store], store.backend.longs(0)
        for start in range(0, len(chosen), SPAN):
            held.append((chosen[start : start + SPAN].nonzero()[:, 0] + start).int())
            if sum(map(len, held)) >= most or start + SPAN >= len(chosen):
                for rows in torch.cat(held).split(most):
                    keys = KeyList(nothing, nothing, len(rows))
                    yield Rows(store.address, store.format, keys, rows)
                held = []

    def begin(self) -> None:
        counts = {
            store: sum(int(some.count_nonzero()) for some in chosen.split(SPAN))
            for store, chosen in self._chosen.items()
        }
        if short := [store for store, count in counts.items() if count > store.frames.level.size]:
            try:
                short[0].budget.arrange({store: Need(count) for store, count in counts.items()})
            except MemoryError as error:
                size = sum(count * store.layout.row_bytes for store, count in counts.items())
                raise CapacityError(
                    f"the pass needs {sum(counts.values()):,} rows, or {size:,} bytes, on the "
                    f"device at once: {error}. Split the pass, or raise device_bytes"
                ) from error
        for store, count in counts.items():
            frames = store.frames
            frames.pinned = count
            # The rows that are here already are pinned first, so that none makes way for another.
            for rows in self._pieces(store, SPAN):
                frames.bring(rows, Use.PASS, Reach.FRAMES_ONLY, frames.guard(0))
            for rows in self._pieces(store, SPAN):
                census = frames.census(rows)
                frames.fetch(rows, Use.PASS, census._replace(pinned=census.rows))

    def end(self) -> None:
        for store in self._chosen:
            store.frames.unpin()

    def prepare(self) -> Iterator[None]:
        """Brings rows to frames that the present pass and its batches can spare, or to berths."""
        for store in self._chosen:
            frames, berths = store.frames, store.frames.lower.berths
            framed = berthed = 0
            for rows in self._pieces(store, _PIECE_ROWS):
                census, room = frames.census(rows), frames.level.size - frames.pinned
                if framed + census.rows - census.pinned <= room - store.wanted:
                    framed += census.rows - census.pinned
                    frames.fetch(rows, Use.SOON, census)
                elif len(census.on_disk) and berthed + len(census.on_disk) <= berths.size * 3 // 4:
                    berthed += len(census.on_disk)
                    with uninterrupted():
                        frames.lower.lift(rows.numbers[census.on_disk])
                yield
