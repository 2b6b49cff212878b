"""Passes: rows that are brought to the device together, and kept there until the pass ends."""

from collections.abc import Iterator

from heterps.backend.operands import KeyList
from heterps.backend.tier_ops import Use
from heterps.errors import CapacityError, StateError
from heterps.table.background import Background
from heterps.table.group import TableGroup
from heterps.table.storage import Need
from heterps.table.tiers.device_slots import RowSet
from heterps.table.tiers.tiered import Tiered

# A call on the tables waits for one such piece of the preparation, at the worst for as many reads.
_PIECE_ROWS = 2**13


class Pass:
    """Some of one rank's rows."""

    def __init__(self) -> None:
        self._chosen: dict[Tiered, RowSet] = {}

    def add(self, group: TableGroup, keys: KeyList) -> None:
        if not isinstance(tiers := group.tiers, Tiered):
            return
        if tiers not in self._chosen:
            capacity, device = group.index.arena.capacity, group.backend.device
            self._chosen[tiers] = RowSet(group.address, group.format, capacity, device)
        self._chosen[tiers].add(group.index.find(keys))

    def begin(self) -> None:
        counts = {tiers: chosen.count() for tiers, chosen in self._chosen.items()}
        if short := [tiers for tiers, count in counts.items() if count > tiers.slots.pool.size]:
            try:
                short[0].budget.arrange({t.index.address: Need(n) for t, n in counts.items()})
            except MemoryError as error:
                size = sum(count * tiers.index.layout.row_bytes for tiers, count in counts.items())
                raise CapacityError(
                    f"the pass needs {sum(counts.values()):,} rows, or {size:,} bytes, on the "
                    f"device at once: {error}. Split the pass, or raise device_bytes"
                ) from error
        for tiers, count in counts.items():
            tiers.slots.pin(self._chosen[tiers], count)

    def end(self) -> None:
        for tiers in self._chosen:
            tiers.slots.unpin()

    def prepare(self) -> Iterator[None]:
        """Brings rows to slots that the present pass and its batches can spare, or to the host."""
        for tiers, chosen in self._chosen.items():
            slots, to_device, to_host = tiers.slots, 0, 0
            for located in chosen.pieces(_PIECE_ROWS):
                residency, room = slots.residency(located), slots.pool.size - slots.pinned
                coming, on_disk = residency.rows - residency.pinned, len(residency.on_disk)
                if to_device + coming <= room - tiers.wanted:
                    to_device += coming
                    slots.fetch(located, Use.SOON, residency)
                elif on_disk and to_host + on_disk <= slots.host.pool.size * 3 // 4:
                    to_host += on_disk
                    slots.host.load(located.rows[residency.on_disk])
                yield


class Passes:
    """The present pass, and the one that is being prepared. Callers have joined the background."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._present: Pass | None = None
        self._next: Pass | None = None

    def require(self, begun: bool) -> None:
        if begun and self._present is None:
            raise StateError("no pass has begun; call begin_pass() first")
        if not begun and self._present is not None:
            raise StateError("a pass has begun already; call end_pass() first")

    def begin(self, rows: Pass) -> None:
        self._next = self._background.idle_work = None
        self._present = rows
        rows.begin()

    def prepare(self, rows: Pass | None) -> None:
        self._next, self._background.idle_work = rows, rows.prepare() if rows else None
        self._background.resume()

    def end(self) -> None:
        """The next pass then has all of the device slots to go into."""
        present, self._present = self._present, None
        if present is not None:
            present.end()
        self.prepare(self._next)

    def close(self) -> None:
        self._present = self._next = self._background.idle_work = None
