"""The tables of one row layout. They share an index, an arena, headroom and launches."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend, structs
from heterps.backend.operands import KeyList, Rows
from heterps.errors import CapacityError, StateError
from heterps.table.arena import Arena
from heterps.table.config import TableConfig
from heterps.table.fault import Fault
from heterps.table.gauge import STEPS_AHEAD, Gauge
from heterps.table.layout import RowLayout
from heterps.table.rules import Rule

# Headroom in batches of new keys: the steps in flight, this one, and one before growing again.
_SPARE_BATCHES = STEPS_AHEAD + 2
_INDEX_BYTES_A_ROW = 44

# The arena grows in place, so a small margin is enough to make growth rare.
_GROWTH_MARGIN = 1 / 8


class TableCounts(NamedTuple):
    rows: int
    steps: int
    dropped: int


@dataclass
class Table:
    """A table's configuration, and the settings that may change while it lives."""

    config: TableConfig
    seed: int
    rule: Rule
    frozen: bool = False

    @staticmethod
    def seeded(config: TableConfig, seed: int) -> "Table":
        digest = hashlib.blake2b(f"{seed}:{config.name}".encode(), digest_size=8).digest()
        return Table(config, int.from_bytes(digest, "little"), config.rule)

    def pack(self) -> bytes:
        config = self.config
        return structs.pack_table(
            self.seed, config.padding_key, self.frozen, config.init._draw(), self.rule._settings()
        )


def _count_missing(rows: Rows) -> int:
    return int((rows.numbers[: rows.keys.size()] == structs.MISSING).sum())


class Store:
    @torch.inference_mode(False)
    def __init__(self, backend: Backend, fault: Fault, tables: Sequence[Table]) -> None:
        self.backend, self.fault, self.tables = backend, fault, list(tables)
        self.layout = RowLayout.of(tables[0].config)
        self.format = self.layout.format
        self.growths = self.rehashes = self.relocations = 0
        self.trainable = True
        self._arena: Arena | None = Arena(backend, self.layout)
        self._gauge = Gauge(backend.runtime)
        self._struct = backend.longs(structs.STORE_WORDS)
        self._settings = backend.longs(structs.TABLE_WORDS * len(tables))
        self._counts = backend.longs(3).zero_()
        self.table_counts = backend.longs(3 * len(tables)).zero_().view(-1, 3)
        self.address = self._struct.data_ptr()
        self._erasures = 0
        self._limit = 0  # The most rows that fit now.
        self._capture_keys = self._replay_keys = 0
        self._promised: dict[int, int] = {}
        self._warned = False
        self.arena.rebuild_index(0)
        self._upload_struct()
        self.upload_settings()

    @property
    def arena(self) -> Arena:
        if self._arena is None:
            raise StateError(f"{self._names()} is closed; make a new one")
        return self._arena

    @property
    def epoch(self) -> int:
        """Row numbers found in an earlier epoch must be found again."""
        return self._erasures + self.fault.raised

    def _names(self) -> str:
        others = f" (with {len(self.tables) - 1} more of its kind)" * (len(self.tables) > 1)
        return f"table {self.tables[0].config.name!r}{others}"

    def check(self) -> None:
        """Raises what stands in the way of using the store."""
        _ = self.arena
        self.fault.check()

    def close(self) -> None:
        self._arena = None

    def upload_settings(self) -> None:
        self.trainable = not all(table.frozen for table in self.tables)
        self.backend.upload(self._settings.data_ptr(), b"".join(t.pack() for t in self.tables))

    @contextlib.contextmanager
    def thawed(self, table: int) -> Iterator[None]:
        """Lets a load create rows in a frozen table."""
        if not self.tables[table].frozen:
            yield
            return
        self._set_frozen(table, False)
        try:
            yield
        finally:
            self._set_frozen(table, True)

    def _set_frozen(self, table: int, frozen: bool) -> None:
        self.tables[table].frozen = frozen
        self.upload_settings()

    def _upload_struct(self) -> None:
        arena = self.arena
        struct = structs.StoreStruct(
            arena.index.address,
            arena.slots,
            arena.usable_slots,
            arena.capacity,
            arena.free_rows.data_ptr(),
            self._settings.data_ptr(),
            self.table_counts.data_ptr(),
            self._counts.data_ptr(),
            self._gauge.mirror.address,
            self.fault.words[0],
            self.fault.words[1],
            arena.column_addresses(),
        )
        self.backend.upload(self.address, struct.pack())

    # Keys and rows.

    def key_list(self, table: int, keys: Tensor) -> KeyList:
        return KeyList(keys, self.backend.ints(len(keys)).fill_(table), len(keys))

    def find(self, keys: KeyList) -> Rows:
        return self.backend.find(self.address, self.format, keys)

    def locate(self, distinct: KeyList) -> Rows:
        """The rows of distinct keys, created where they are missing."""
        rows = self.find(distinct)
        if self.backend.runtime.capturing():
            self._capture_keys += distinct.bound
        else:
            self._make_room(rows)
        self.backend.insert(rows)
        return rows

    def locate_now(self, distinct: KeyList) -> Rows:
        """As `locate`, for a load: it waits for the device, and leaves no headroom."""
        rows = self.find(distinct)
        self._top_up(self.rows() + _count_missing(rows), 0)
        self._gauge.offer(distinct.bound)
        self.backend.insert(rows)
        return rows

    def erase(self, keys: KeyList) -> None:
        self.backend.erase(self.address, keys)
        self._erasures += 1
        self._wait()

    def clear(self, table: int) -> None:
        self.erase(self.key_list(table, self.entries(table)[0]))

    def make_way(self, table: int, rows: int) -> None:
        """Clears a table for this many rows. If they cannot fit, the old ones stay."""
        old = self.counts()[table].rows
        self.reserve(self.rows() - old + rows, erasing=old)
        self.clear(table)

    def entries(self, table: int) -> tuple[Tensor, Tensor]:
        """A table's keys in ascending order, and their rows."""
        count = self.counts()[table].rows
        keys, rows = self.backend.list_rows(self.address, self.arena.slots, table, count)
        keys, order = keys.sort()
        return keys, rows[order]

    # Counts.

    def settle(self, stepped: range = range(0), factor: Tensor | None = None) -> None:
        """Counts an applied step of some tables, and has the device report its counts."""
        self.backend.settle(self.address, stepped, factor)
        self._warn_of_drops()

    def _report(self) -> None:
        self.settle()
        self._gauge.mark()

    def counts(self) -> list[TableCounts]:
        """Waits for the device."""
        self._wait()
        return [TableCounts(*counts) for counts in self.table_counts.tolist()]

    def rows(self) -> int:
        """Waits for the device."""
        self._wait()
        return self._gauge.rows

    def stats(self) -> list[dict[str, int | float]]:
        """Each table's own counts, and then those of the store. Waits for the device."""
        counts, arena, rows = self.counts(), self.arena, self._gauge.rows
        probes, longest = self.backend.probe_lengths(self.address, arena.slots)
        shared = {
            "capacity": arena.capacity,
            "index_slots": arena.slots,
            "load_factor": rows / arena.slots,
            "mean_probe": int(probes) / max(rows, 1),
            "longest_probe": int(longest),
            "bytes": arena.bytes,
            "growths": self.growths,
            "rehashes": self.rehashes,
            "relocations": self.relocations,
        }
        return [
            {"rows": own.rows, "steps": own.steps, "dropped_updates": own.dropped, **shared}
            for own in counts
        ]

    def _wait(self) -> None:
        self.check()
        self._report()
        self.fault.check(wait=True)
        self._update_limit()
        self._warn_of_drops()

    def _warn_of_drops(self) -> None:
        if not self._warned and self._gauge.dropped:
            self._warned = True
            warnings.warn(
                f"{self._names()}: an update was dropped because its result was not finite; "
                "stats() counts these. Lower the rate, or clip the gradients",
                RuntimeWarning,
                stacklevel=2,
            )

    # Growth.

    def _update_limit(self) -> None:
        self._limit = min(self.arena.capacity, self.arena.usable_slots - self._gauge.erased)

    def _top_up(self, rows: int, keys: int) -> None:
        """Makes room for `rows`, with headroom for later batches of this many keys."""
        row_bytes = self.layout.row_bytes + _INDEX_BYTES_A_ROW
        spare = min(_SPARE_BATCHES * keys, self.backend.runtime.spare_bytes // row_bytes)
        if rows + spare > self._limit:
            self.reserve(rows, spare)

    def _surely_fits(self, keys: int) -> bool:
        if self._gauge.most_rows() + (STEPS_AHEAD + 1) * keys <= self._limit:
            return True
        if self._gauge.unmarked:  # The answer will have come before the bound reaches the limit.
            self._report()
        return self._gauge.most_rows() + keys <= self._limit

    def _make_room(self, rows: Rows) -> None:
        keys = rows.keys.bound
        # Once there is a graph, replays that the gauge knows nothing of may have added rows.
        if self._capture_keys or self._replay_keys or not self._surely_fits(keys):
            self._top_up(self.rows() + _count_missing(rows), keys)
        self._gauge.offer(keys)

    def prepare_replay(self) -> None:
        """Makes room for the keys that a captured graph may bring."""
        self.check()
        self._replay_keys = keys = max(self._replay_keys, self._capture_keys)
        self._capture_keys = 0
        if not self._surely_fits(keys):
            self._top_up(self.rows() + keys, keys)
        self._gauge.offer(keys)

    def promise(self, table: int, rows: int) -> None:
        """Makes room for one table to reach `rows`, besides what the others were promised."""
        promised = {**self._promised, table: rows}
        self.reserve(sum(max(c.rows, promised.get(i, 0)) for i, c in enumerate(self.counts())))
        self._promised = promised

    def reserve(self, rows: int, spare: int = 0, erasing: int = 0) -> None:
        """Makes room for this many rows in all, and for `spare` more if memory allows.

        `erasing` more keys are about to go, and will each leave an erased slot in the index.
        """
        if rows > structs.MAX_ROWS:
            raise CapacityError(
                f"{self._names()} cannot hold {rows:,} rows; the limit is {structs.MAX_ROWS:,}"
            )
        self._wait()
        try:
            try:
                self._grow(min(rows + spare, structs.MAX_ROWS), erasing, _GROWTH_MARGIN)
            except MemoryError:
                self._grow(rows, erasing, 0)
        except MemoryError as error:
            raise CapacityError(
                f"{self._names()} cannot grow to {rows:,} rows of {self.layout.row_bytes} bytes: "
                f"{error}. Its rows are intact; erase keys, or use a smaller dim, dtype or rule"
            ) from error
        finally:
            self._upload_struct()
            self._wait()

    def _grow(self, rows: int, erasing: int, margin: float) -> None:
        """Raises MemoryError unchanged, so that a smaller attempt has all the memory."""
        arena, before = self.arena, self.arena.capacity
        try:
            if rows > before:
                arena.grow(min(max(rows, int(before * (1 + margin))), structs.MAX_ROWS))
            if rows + erasing > arena.usable_slots - self._gauge.erased:
                arena.rebuild_index(rows, erasing)
                self._counts[1].zero_()
                self.rehashes += 1
        except MemoryError:
            arena.undo_growth(before)
            raise
        self.growths += rows > before
