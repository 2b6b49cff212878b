"""One table whose rows are spread over all ranks. Its calls are HashTable's, made collective."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from heterps.backend.operands import Absent, Distinct, KeyList, ceil_div
from heterps.comm.exchange.exchange import Exchange
from heterps.comm.exchange.pull import Share, pull_across
from heterps.comm.exchange.trip import Cargo, Trip, copying
from heterps.table.hash_table import PASS_KEYS, HashTable
from heterps.table.plan import Batch, Located, Mode, Plan, prepare_updates, tally
from heterps.table.staging import Chunk, chunk_rows, staged


class SpreadTable:
    def __init__(self, exchange: Exchange, shard: HashTable) -> None:
        self._exchange, self._shard = exchange, shard
        self._store, self._backend = shard._store, exchange.backend

    def _operation(self, method: str) -> str:
        return f"{method}({self._shard.config.name!r})"

    def _given(self, keys: Tensor) -> Tensor:
        keys = self._shard._keys(keys)
        self._exchange.count_given(len(keys))
        return keys

    def _pull(self, method: str, keys: Tensor, mode: Mode, absent: Absent) -> tuple[Tensor, Tensor]:
        """The vectors, and each key's table."""
        operation = self._operation(method)
        with self._exchange.together(operation):
            batch = Batch.unbagged(self._given(keys))
            out = self._backend.floats(len(keys), self._shard._width)
        shares = [Share(self._store, self._shard._features(), len(keys))]
        (pulled,) = pull_across(self._exchange, operation, shares, batch, mode, out, absent)
        return out, pulled.placement.tables

    def pull(self, keys: Tensor) -> Tensor:
        return self._pull("pull_sparse", keys, Mode.CREATE, Absent.ZEROS)[0]

    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        values, tables = self._pull("find", keys, Mode.READ, Absent.MARKED)
        found = ~values[:, 0].isnan() & (tables >= 0)
        return values.masked_fill_(~found[:, None], 0), found

    def _route(self, keys: KeyList) -> Trip:
        """For rows to follow."""
        with contextlib.ExitStack() as grouping:
            return self._exchange.route([self._store], [keys], grouping)

    def _distinct(self, keys: Tensor) -> Distinct:
        return self._exchange.dedup(keys, self._shard._place(keys).tables, len(keys))

    def push(self, keys: Tensor, grads: Tensor, show: Tensor | None, click: Tensor | None) -> None:
        exchange, backend, operation = self._exchange, self._backend, self._operation("push_sparse")
        with exchange.together(operation):
            keys = self._given(keys)
            grads, credits = self._shard._checked_push(keys, grads, show, click)
        with exchange.moving(operation):
            placement = self._shard._place(keys)
            distinct = exchange.dedup(keys, placement.tables, len(keys))
            with backend.grouping(distinct, placement, None) as segments:
                trip = self._route(distinct.list)
            tallies = tally(self._store, distinct.list, segments, placement, credits)
            own = Plan(Located(self._store, distinct.list), segments, tallies)
        with exchange.together(operation):  # A table may fail to grow.
            prepare_updates(trip.targets)
        with exchange.moving(operation):
            trip.carry_sums([Cargo.of(own, grads)], 1, Plan.push)
            self._store.end_step(range(self._shard._index, self._shard._index + 1))
        self._store.warn()

    def assign(self, keys: Tensor, values: Tensor) -> None:
        operation, dim = self._operation("build_ps"), self._shard._width
        rows = chunk_rows(dim)
        with self._exchange.together(operation) as call:
            self._shard._check_load(keys, values)
            call.values = (ceil_div(len(keys), rows),)
        nothing = Chunk(self._backend.longs(0), self._backend.floats(0, dim))
        chunks = staged(keys, values, self._backend.device, rows)
        chunks = itertools.chain(chunks, itertools.repeat(nothing))
        for _ in range(max(call.answers)[0]):
            with self._exchange.moving(operation):
                owned, arrived = self._carry(next(chunks))
            with self._exchange.together(operation):
                sources = torch.arange(len(arrived), dtype=torch.int32, device=arrived.device)
                self._shard._assign(owned, sources, arrived)

    def _carry(self, chunk: Chunk) -> tuple[KeyList, Tensor]:
        """The chunks' keys that this rank owns, and their values."""
        self._exchange.count_given(len(chunk.keys))
        distinct = self._distinct(chunk.keys.flip(0))
        count = distinct.list.size()
        values = chunk.values[len(chunk.keys) - 1 - distinct.first_positions[:count].long()]
        trip = self._route(distinct.list)
        return trip.targets[0].keys, trip.carry_values(
            copying(self._backend, distinct.list, values)
        )

    def erase(self, keys: Tensor) -> None:
        operation = self._operation("erase")
        with self._exchange.together(operation):
            keys = self._given(keys)
        with self._exchange.moving(operation):
            trip = self._exchange.route([self._store], [self._distinct(keys).list])
        # Erasing waits for the device, so after this roll call no rank is still reading keys.
        with self._exchange.together(operation):
            self._shard._erase(trip.targets[0].keys)

    def _owned(self, keys: Tensor) -> Iterator[KeyList]:
        """Of the keys that any rank gives, this rank's, some at a time."""
        operation = f"a pass over {self._shard.config.name!r}"
        with self._exchange.together(operation) as call:
            call.values = (ceil_div(len(keys), PASS_KEYS),)
        for number in range(max(call.answers)[0]):
            with self._exchange.together(operation):
                some = self._given(keys[number * PASS_KEYS : (number + 1) * PASS_KEYS])
            with self._exchange.moving(operation):
                trip = self._exchange.route([self._store], [self._distinct(some).list])
                trip.release()
            yield trip.targets[0].keys

    def __len__(self) -> int:
        with self._exchange.together(self._operation("size")) as call:
            call.values = (len(self._shard),)
        return sum(rows for (rows,) in call.answers)
