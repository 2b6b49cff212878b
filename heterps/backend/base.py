"""The operations. Each allocates its results, and lays out the structure that csrc/common declares.

`store` is the address of a Store structure. Tensors are contiguous and on the backend's device,
and nothing here waits for that device unless it says so.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heterps.backend.direct import Direct
from heterps.backend.operands import (
    ANY_FORMAT,
    Bags,
    Distinct,
    Features,
    KeyList,
    Listing,
    Placement,
    RowFormat,
    Rows,
    Segments,
    Source,
    Tally,
    Words,
    address,
    ceil_div,
    matrix_words,
)
from heterps.backend.runtime import Region, Runtime
from heterps.backend.structs import NORM_SHARES, PROBE_RUN, SLOT_BYTES


class Errands(ABC):
    """Operations that run in rounds on a thread of their own, while their caller goes on."""

    bell: int
    """A descriptor that can be read once a round is done."""

    @abstractmethod
    def add(self, name: str, row: RowFormat, words: Words, memory: object) -> None:
        """`memory` is kept until the round has been collected."""

    @abstractmethod
    def end_round(self) -> None: ...

    @abstractmethod
    def collect(self) -> int:
        """Waits for a round, and returns how many have been done since the last call."""

    @abstractmethod
    def close(self) -> None: ...


class Backend(ABC):
    direct: Direct | None = None

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.device = runtime.device
        # A step allocates many times, and new_empty has less to parse than torch.empty.
        self._int, self._long, self._float = (
            torch.empty(0, dtype=dtype, device=self.device)
            for dtype in (torch.int32, torch.int64, torch.float32)
        )

    def ints(self, count: int) -> Tensor:
        return self._int.new_empty(count)

    def longs(self, count: int) -> Tensor:
        return self._long.new_empty(count)

    def floats(self, *shape: int) -> Tensor:
        return self._float.new_empty(size=shape)

    @abstractmethod
    def upload(self, to: int, data: bytes) -> None:
        """Writes whole words to an address, in order with the other operations."""

    def constant(self, data: bytes) -> Tensor:
        words = self.longs(len(data) // 8)
        self.upload(words.data_ptr(), data)
        return words

    # Planning.

    def bags(
        self, lengths: Tensor, batch: int, keys: int, ends: Tensor | None, fault: Words
    ) -> Bags:
        """Raises the fault unless the lengths add up to `keys`, and to each feature's `ends`."""
        count = lengths.numel()
        bags = Bags(count, batch, self.ints(count + 2 + self._offsets_scratch(count, keys)))
        source = (lengths.data_ptr(), lengths.element_size(), count, batch, keys, address(ends))
        self._offsets((*source, *fault, address(bags.offsets)), bags, keys)
        return bags

    def place(self, store: int, keys: Tensor, bags: Bags, features: Features) -> Placement:
        count = keys.numel()
        tables, bag_of = self.ints(count), None if bags.offsets is None else self.ints(count)
        source = (store, keys.data_ptr(), count, *bags.words(), features.packed.data_ptr())
        self._expand((*source, tables.data_ptr(), address(bag_of)), bags, count)
        return Placement(bags, features, tables, bag_of)

    def divisors(self, placement: Placement) -> Tensor:
        bags = placement.bags
        divisors = self.floats(bags.count)
        arrays = (placement.features.packed, placement.tables, divisors)
        self._run("divisors", ANY_FORMAT, bags.count, (*bags.words(), *map(address, arrays)))
        return divisors

    def dedup(
        self,
        keys: Tensor,
        tables: Tensor | None,
        bound: int,
        exact: Tensor | None = None,
        *,
        restoring: bool = True,
        groups: bool = True,
    ) -> Distinct:
        """`bound` is the most positions whose table may be other than negative.

        A caller that cannot wait for `exact`, the true number of positions, passes that too. Unless
        it is `restoring`, the result need not have `restore`. Unless it `groups`, the result is
        much smaller, and of no use to `grouping`.
        """
        count = keys.numel()
        found = KeyList(self.longs(count), self.ints(count), bound, self.ints(1))
        restore = self.ints(count) if restoring or self.direct is None else self._int
        distinct = Distinct(found, restore, self.ints(bound), count, groups)
        out = (distinct.restore, found.keys, found.tables, distinct.first_positions, found.exact)
        self._dedup((keys.data_ptr(), address(tables), count, *map(address, out)), distinct, exact)
        if not groups:
            distinct.runs = None
        return distinct

    def grouping(
        self, distinct: Distinct, placement: Placement, weights: Tensor | None
    ) -> AbstractContextManager[Segments]:
        """Groups positions by key, perhaps beside the work of the `with` block."""
        assert distinct.groups, "these keys were not deduplicated for grouping, or are grouped"
        count, runs, distinct.groups = distinct.count, distinct.runs, False
        scaled = weights is not None or placement.divisors is not None
        segments = Segments(
            count,
            runs.starts if runs else self.ints(distinct.list.bound + 1),
            self.longs(count),
            self.floats(count) if scaled else None,
            placement.features.aligned,
            runs.pieces if runs else None,
        )
        source = (distinct.restore.data_ptr(), count, address(distinct.list.exact))
        words = (*source, *placement.words(), address(weights), *segments.words())
        return self._group(words, distinct, segments)

    # The index.

    def find(self, store: int, row: RowFormat, keys: KeyList) -> Rows:
        rows = Rows(store, row, keys, self.ints(keys.bound))
        self._run("find", ANY_FORMAT, keys.bound, rows.words())
        return rows

    def insert(self, distinct: Rows) -> None:
        """Creates the rows that `find` reported missing, and fills in their numbers."""
        self._run("insert", distinct.format, distinct.keys.bound, distinct.words())

    def claim(self, distinct: Rows) -> None:
        """As `insert`, but the caller writes the rows."""
        self._run("claim", ANY_FORMAT, distinct.keys.bound, distinct.words())

    def erase(self, store: int, keys: KeyList, recorded: bool) -> None:
        self._run("erase", ANY_FORMAT, keys.bound, (store, *keys.words(), recorded))

    def rehash(self, old: Region, slots: range, new: Region) -> None:
        source = (old.address + SLOT_BYTES * slots.start, len(slots))
        self._run("rehash", ANY_FORMAT, len(slots), (*source, new.address, new.size // SLOT_BYTES))

    def list_keys(
        self, store: int, slots: range, listing: Listing, table: int | None, most: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Keys, tables and rows, in no particular order. Waits for the device."""
        cursor, out = self.longs(1).zero_(), (self.longs(most), self.ints(most), self.ints(most))
        choice = (store, slots.start, slots.stop, listing, -1 if table is None else table)
        self._run("list", ANY_FORMAT, len(slots), (*choice, *map(address, (cursor, *out))))
        count = int(cursor)
        return out[0][:count], out[1][:count], out[2][:count]

    def probe_lengths(self, store: int, slots: int) -> tuple[Tensor, Tensor]:
        """The sum and the longest of the probes that find each key."""
        runs = ceil_div(slots, PROBE_RUN)
        out = self.longs(2 * runs)
        self._run("probes", ANY_FORMAT, runs, (store, out.data_ptr(), runs))
        return out[0::2].sum(), out[1::2].max()

    def settle(self, store: int, stepped: range, factor: Tensor | None) -> None:
        """Counts a step of some tables, and copies the store's counts to their mirror."""
        words = (store, stepped.start, len(stepped), address(factor))
        self._run("publish_counts", ANY_FORMAT, len(stepped), words)

    # Policies. `waiting` is the address of the store of keys that are not yet admitted, or 0.

    @contextlib.contextmanager
    def counting(
        self, distinct: Rows, waiting: int, tally: Tally, factor: Tensor | None
    ) -> Iterator[None]:
        """Credits the keys with a step's occurrences, and admits those that then have enough.

        The `with` block is for their update, beside which it may run. `sweep` must follow.
        """
        totals = self.ints(distinct.keys.bound) if waiting else None
        words = (*distinct.words(), waiting, *tally.words(), address(factor), address(totals))
        with self._count(words, distinct, bool(waiting)):
            yield

    def pin(self, store: int, distinct: KeyList, pinned: bool) -> None:
        self._run("pin", ANY_FORMAT, distinct.bound, (store, *distinct.words(), pinned))

    def sweep(
        self,
        stores: tuple[int, int],
        tables: int,
        swept: range,
        factor: Tensor | None,
        stepping: bool,
        scratch: Tensor,
    ) -> None:
        """As `settle`, on a store and its waiting keys, and then expires and evicts rows."""
        settle = (stores[0], swept.start, len(swept), address(factor))
        self._sweep((*settle, stores[1], tables, stepping), tables, scratch)

    @abstractmethod
    def sweep_scratch(self, tables: int) -> Tensor:
        """Memory that all of a store's sweeps use."""

    # Rows.

    def pool(
        self,
        source: Source,
        bags: Bags,
        features: Features,
        weights: Tensor | None,
        out: Tensor,
        bag_of: Tensor | None = None,
    ) -> None:
        """Bags that have offsets need `bag_of`."""
        words = (*source.words(), *bags.words(), *features.own_words(), address(weights))
        words += (*matrix_words(out, features.aligned), address(source.click_copies))
        self._pool(source, bags, features, bag_of, words)

    def look_up(
        self,
        store: int,
        row: RowFormat,
        keys: Sequence[NDArray[np.int64]],
        tables: Sequence[int],
        errands: Errands | None = None,
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The vectors of each table's keys in turn, and which have a row.

        It waits for the device, unless it is one of some `errands`.
        The device reads and writes host memory itself, which saves a small batch three copies.
        """
        count = sum(map(len, keys))
        keys_at = (4 * row.dim * count + 7) // 8 * 8
        tables_at, found_at = keys_at + 8 * count, keys_at + 12 * count
        memory = self.runtime.host_bytes(found_at + count)
        np.concatenate(keys, out=memory[keys_at:tables_at].view(np.int64))
        of_key = memory[tables_at:found_at].view(np.int32)
        of_key[:] = tables[0] if len(set(tables)) == 1 else np.repeat(tables, list(map(len, keys)))
        at = memory.ctypes.data
        words = (store, at + keys_at, at + tables_at, 0, count, at, at + found_at)
        if errands is None:
            self._run("look_up", row, count, words)
            self.runtime.synchronize()
        else:
            errands.add("look_up", row, words, memory)
        values = np.ndarray((count, row.dim), np.float32, memory)
        return values, memory[found_at:].view(np.bool_)

    def errands(self) -> Errands | None:
        """None if the device is so quick that its caller may as well wait."""
        return None

    def weight_grad(self, placement: Placement, values: Tensor, grad: Tensor, out: Tensor) -> None:
        count, dim = values.shape
        source = (placement.tables.data_ptr(), count, *placement.words(), values.data_ptr())
        words = (*source, *matrix_words(grad, placement.features.aligned), out.data_ptr())
        self._run("weight_grad", RowFormat(dim), count, words)

    def assign(self, distinct: Rows, sources: Tensor, values: Tensor) -> None:
        words = (*distinct.words(), sources.data_ptr(), values.data_ptr())
        self._run("assign", distinct.format, distinct.keys.bound, words)

    @abstractmethod
    def gather_to_host(self, cells: Tensor, rows: Tensor, out: Tensor) -> None:
        """out[i] = cells[rows[i]], where `out` is in host memory. Waits for the device."""

    @abstractmethod
    def scatter_from_host(self, given: Tensor, rows: Tensor, cells: Tensor) -> None:
        """cells[rows[i]] = given[i], where `given` is in host memory and may then be reused."""

    # Gradients.

    def reduce(self, distinct: KeyList, segments: Segments, grad: Tensor, dim: int) -> Tensor:
        sums = self.floats(distinct.bound, dim)
        self.reduce_into(distinct, segments, grad, None, sums)
        return sums

    def reduce_into(
        self, distinct: KeyList, segments: Segments, grad: Tensor, slots: Tensor | None, to: Tensor
    ) -> None:
        """Writes key i's sum in row slots[i] of `to`."""
        source = (*segments.words(), *matrix_words(grad, segments.aligned))
        words = (0, *distinct.words(), address(slots), *source, to.data_ptr())
        self._reduce("reduce", RowFormat(to.shape[1]), segments, words)

    def push(self, distinct: Rows, segments: Segments, grad: Tensor, tally: Tally) -> None:
        """`reduce` and `apply` in one pass, with the same bits."""
        source = (*segments.words(), *matrix_words(grad, segments.aligned))
        self._reduce(
            "push", distinct.format, segments, (*distinct.words(), *source, 0, *tally.words())
        )

    def apply(self, distinct: Rows, sums: Tensor, factor: Tensor | None, tally: Tally) -> None:
        words = (*distinct.words(), sums.data_ptr(), address(factor), *tally.words())
        self._run("apply", distinct.format, distinct.keys.bound, words)

    def accumulate(
        self, distinct: KeyList, sums: Tensor, restore: Tensor, kept: Tensor | None, to: Tensor
    ) -> None:
        words = (*distinct.words(), *map(address, (sums, restore, kept, to)))
        self._run("accumulate", RowFormat(sums.shape[1]), distinct.bound, words)

    def sum_of_squares(
        self, store: int, distinct: KeyList, rows: Tensor | None, sums: Tensor
    ) -> Tensor:
        """Frozen tables are left out, and so are keys that are missing in `rows`."""
        shares = torch.empty(NORM_SHARES, dtype=torch.float64, device=self.device)
        words = (store, *distinct.words(), address(rows), sums.data_ptr(), shares.data_ptr())
        self._run("squares", RowFormat(sums.shape[1]), NORM_SHARES, words)
        return shares.sum()

    # How each backend runs them.

    @abstractmethod
    def _run(self, name: str, row: RowFormat, items: int, words: Words) -> None:
        """An operation that needs no scratch memory, over at most `items` items."""

    @abstractmethod
    def most_crews(self, sharers: int) -> int:
        """How many crews of an allreduce may run at once, if that many ranks share the device."""

    @abstractmethod
    def load(self, name: str, row: RowFormat) -> None:
        """Does ahead of time what an operation's first run would, which may wait for the device."""

    @abstractmethod
    def _run_crews(self, name: str, row: RowFormat, crews: int, words: Words) -> None: ...

    def _offsets_scratch(self, bags: int, keys: int) -> int:
        return 0

    @abstractmethod
    def _offsets(self, words: Words, bags: Bags, keys: int) -> None: ...

    @abstractmethod
    def _expand(self, words: Words, bags: Bags, keys: int) -> None: ...

    @abstractmethod
    def _dedup(self, words: Words, distinct: Distinct, exact: Tensor | None) -> None: ...

    @abstractmethod
    def _group(
        self, words: Words, distinct: Distinct, segments: Segments
    ) -> AbstractContextManager[Segments]: ...

    @abstractmethod
    def _partition(self, words: Words, slots: Tensor, parts: int) -> None: ...

    @abstractmethod
    def _pool(
        self, source: Source, bags: Bags, features: Features, bag_of: Tensor | None, words: Words
    ) -> None: ...

    @abstractmethod
    def _reduce(self, name: str, row: RowFormat, segments: Segments, words: Words) -> None: ...

    @abstractmethod
    def _sweep(self, words: Words, tables: int, scratch: Tensor) -> None: ...

    @abstractmethod
    def _seat(self, words: Words, rows: int, buckets: Tensor) -> None: ...

    @abstractmethod
    def _swap(self, words: Words) -> None: ...

    @abstractmethod
    def _count(
        self, words: Words, distinct: Rows, admits: bool
    ) -> AbstractContextManager[None]: ...
