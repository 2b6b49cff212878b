"""Passes: rows that are brought to the device together, and kept there until the pass ends."""

from collections.abc import Iterator

from heterps.backend.operands import KeyList
from heterps.backend.tiers import Use
from heterps.errors import CapacityError
from heterps.table.store import Store
from heterps.table.tiers.budget import Need
from heterps.table.tiers.row_set import RowSet
from heterps.table.tiers.store import TieredStore

# A call on the tables waits for one such piece of the preparation, at the worst for as many reads.
_PIECE_ROWS = 2**13


class Pass:
    """Some of one rank's rows."""

    def __init__(self) -> None:
        self._chosen: dict[TieredStore, RowSet] = {}

    def add(self, store: Store, keys: KeyList) -> None:
        if not isinstance(store, TieredStore):
            return
        if store not in self._chosen:
            capacity, device = store.arena.capacity, store.backend.device
            self._chosen[store] = RowSet(store.address, store.format, capacity, device)
        self._chosen[store].add(store.find(keys))

    def begin(self) -> None:
        counts = {store: chosen.count() for store, chosen in self._chosen.items()}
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
            store.frames.pin(self._chosen[store], count)

    def end(self) -> None:
        for store in self._chosen:
            store.frames.unpin()

    def prepare(self) -> Iterator[None]:
        """Brings rows to frames that the present pass and its batches can spare, or to berths."""
        for store, chosen in self._chosen.items():
            frames, berths = store.frames, store.frames.lower.berths
            framed = berthed = 0
            for rows in chosen.pieces(_PIECE_ROWS):
                census, room = frames.census(rows), frames.level.size - frames.pinned
                if framed + census.rows - census.pinned <= room - store.wanted:
                    framed += census.rows - census.pinned
                    frames.fetch(rows, Use.SOON, census)
                elif len(census.on_disk) and berthed + len(census.on_disk) <= berths.size * 3 // 4:
                    berthed += len(census.on_disk)
                    frames.lower.lift(rows.numbers[census.on_disk])
                yield
