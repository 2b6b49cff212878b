"""One shard of one table."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from heterps.backend import Device, backend_for
from heterps.backend.operands import Features, KeyList, Placement, Source
from heterps.backend.structs import SUM, Feature
from heterps.table import ctr, snapshot
from heterps.table.checks import (
    credits,
    flat,
    float_tensor,
    integer_tensor,
    key_vector,
    refuse_credits,
    row_matrix,
    whole_number,
)
from heterps.table.config import TableConfig
from heterps.table.lifecycle import open_stores
from heterps.table.memo import Memo
from heterps.table.plan import (
    Batch,
    Located,
    Mode,
    Plan,
    describe_features,
    group_keys,
    prepare_updates,
    pull,
    read,
    tally,
)
from heterps.table.site import Site
from heterps.table.staging import Chunk, chunk_rows, converted, staged
from heterps.table.stats import table_stats
from heterps.table.storage import Storage
from heterps.table.store import Store
from heterps.table.table import Table
from heterps.table.tiers.budget import refuse_copy

P = ParamSpec("P")
T = TypeVar("T")

PASS_KEYS = 2**20


def _exclusive(
    method: Callable[Concatenate["HashTable", P], T],
) -> Callable[Concatenate["HashTable", P], T]:
    @functools.wraps(method)
    def locked(self: "HashTable", /, *arguments: P.args, **named: P.kwargs) -> T:
        with self._store.lock.exclusive:
            return method(self, *arguments, **named)

    return locked


class HashTable:
    """Rows of one table on one device, keyed by any 64-bit id. It grows by itself.

    Keys are one-dimensional int64, uint64 or int32 tensors, and may repeat. Values and gradients
    are [keys, dim]. Inputs on another device are copied; results are float32, on `device`.
    `pull`, `find` and `push` do not wait for a GPU unless the table must grow, or has tiers.
    Any thread may call, and calls take turns.
    """

    def __init__(
        self,
        config: TableConfig,
        *,
        device: Device = None,
        seed: int = 0,
        storage: Storage | None = None,
    ) -> None:
        if not isinstance(config, TableConfig):
            raise TypeError(f"config={config!r} must be a TableConfig")
        self._open(Table.seeded(config, whole_number("seed", seed)), device, storage)

    def _open(self, table: Table, device: Device, storage: Storage | None = None) -> None:
        site = Site.on(backend_for(device), storage)
        with site.lock.exclusive:
            self._bind(open_stores(site, [table])[0], 0)

    def _bind(self, store: Store, index: int) -> None:
        self._store, self._index = store, index
        self._memo: Memo[Features] = Memo(store.backend.runtime)

    @classmethod
    def _within(cls, store: Store, index: int) -> "HashTable":
        """One of the tables of a store."""
        table = cls.__new__(cls)
        table._bind(store, index)
        return table

    @property
    def _table(self) -> Table:
        return self._store.tables[self._index]

    @property
    def config(self) -> TableConfig:
        return self._table.config

    @property
    def device(self) -> torch.device:
        return self._store.backend.device

    @property
    def _width(self) -> int:
        return self._store.format.dim

    def _features(self) -> Features:
        backend, feature = self._store.backend, Feature(self._index, 0, SUM, source=0)
        return self._memo.get(None, lambda: describe_features(backend, [feature], pooled=False))

    def _keys(self, keys: Tensor) -> Tensor:
        self._store.check()
        return key_vector("keys", keys, self.device)

    def _place(self, keys: Tensor) -> Placement:
        bags = Batch.unbagged(keys).bags
        return self._store.backend.place(self._store.address, keys, bags, self._features())

    @_exclusive
    def pull(self, keys: Tensor) -> Tensor:
        """The keys' vectors. Keys with no row get one, unless they must be admitted first."""
        store, backend, keys = self._store, self._store.backend, self._keys(keys)
        if not store.direct:
            out = backend.floats(len(keys), self._width)
            pull(store, Batch.unbagged(keys), self._features(), Mode.CREATE, len(keys), out)
            return out
        out, unborn = store.direct.preview(store.address, store.format, keys, self._index)
        new = backend.dedup(keys, unborn.tables, unborn.bound, unborn.exact, restoring=False)
        store.locate_noted(new, None)
        return out

    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The keys' vectors, zeros where a key has no row, and whether each has. Creates none."""
        with self._store.lock.reading:
            store, backend, keys = self._store, self._store.backend, self._keys(keys)
            if store.direct:
                return store.direct.find(store.address, store.format, keys, self._index)
            placement, out = self._place(keys), backend.floats(len(keys), self._width)
            rows = store.read(KeyList(keys, placement.tables, len(keys)))
            read(backend, Source(rows, None), Batch.unbagged(keys), placement, out)
            return out, rows.numbers >= 0

    @_exclusive
    def push(
        self,
        keys: Tensor,
        grads: Tensor,
        *,
        show: Tensor | None = None,
        click: Tensor | None = None,
    ) -> None:
        """One step: an update of each distinct key, from the sum of its gradients.

        It creates missing rows, or counts keys towards their admission. `show` and `click` are
        for rules.Ctr, and have a number for each key.
        """
        store, keys = self._store, self._keys(keys)
        grads, given = self._checked_push(keys, grads, show, click)
        placement = self._place(keys)
        distinct, segments = group_keys(store.backend, placement, keys)
        tallies = tally(store, distinct, segments, placement, given)
        plan = Plan(Located(store, distinct), segments, tallies)
        prepare_updates([plan.target])
        plan.push(grads)
        store.end_step(range(self._index, self._index + 1))
        store.warn()

    def _checked_push(
        self, keys: Tensor, grads: Tensor, show: Tensor | None, click: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients and the credits."""
        grads = row_matrix("grads", grads, keys, self._width)
        if self._store.layout.counts_clicks:
            return grads, credits(show, click, len(keys), self.device)
        refuse_credits(show, click)
        return grads, None

    @_exclusive
    def assign(self, keys: Tensor, values: Tensor) -> None:
        """Sets the keys' vectors, and starts their rule state afresh. A key's last value counts."""
        if isinstance(values, Tensor) and values.device == (device := self.device):
            extremes = self._extremes(keys, values)
            last = self._last_values(converted(keys, values, device))
            self._require_finite(extremes)  # Its wait comes once the device has work in hand,
            self._store.check()  # and shows any fault, which would stop the load.
            return self._assign(*last)
        self._check_load(keys, values)
        for chunk in staged(keys, values, self.device, chunk_rows(self._width)):
            self._assign(*self._last_values(chunk))

    def _check_load(self, keys: Tensor, values: Tensor) -> None:
        self._require_finite(self._extremes(keys, values))
        self._store.fault.check(wait=True)  # A fault would stop the load.

    def _extremes(self, keys: Tensor, values: Tensor) -> Tensor:
        self._store.check()
        shape = flat("keys", integer_tensor("keys", keys)).numel(), self._width
        values = float_tensor("values", values, shape).detach()
        return torch.stack(values.aminmax()) if shape[0] else values.new_empty(0)

    def _require_finite(self, extremes: Tensor) -> None:
        dtype = self.config.dtype
        for extreme in extremes.tolist():
            if not abs(extreme) <= torch.finfo(dtype).max:
                raise ValueError(f"values holds {extreme}; pass numbers that are finite in {dtype}")

    def _last_values(self, chunk: Chunk) -> tuple[KeyList, Tensor, Tensor]:
        """The distinct keys, which of the values is each one's last, and the values."""
        keys, count = chunk.keys.flip(0), chunk.keys.numel()
        distinct = self._store.backend.dedup(keys, self._place(keys).tables, count, restoring=False)
        return distinct.list, count - 1 - distinct.first_positions, chunk.values

    def _assign(self, distinct: KeyList, sources: Tensor, values: Tensor) -> None:
        self._store.assign(self._index, distinct, sources, values)

    @_exclusive
    def erase(self, keys: Tensor) -> None:
        """Removes the keys' rows, which are then reused. Keys with no row are passed over."""
        keys = self._keys(keys)
        self._erase(KeyList(keys, self._place(keys).tables, len(keys)))

    def _erase(self, keys: KeyList) -> None:
        history = self._table.history
        if history.link is None:  # No checkpoint to differ from, and each stamp is a wait.
            return self._store.erase(keys)
        before = self._store.stamps()
        self._store.erase(keys)
        history.edits += self._store.stamps() != before

    def _owned(self, keys: Tensor) -> Iterator[KeyList]:
        """Some keys at a time, so that a long list on the host needs little of the device."""
        for some in keys.split(PASS_KEYS):
            some = self._keys(some)
            yield KeyList(some, self._place(some).tables, len(some))

    @_exclusive
    def shrink(self) -> None:
        """Applies `ttl_steps` and `max_rows` now. Ctr rows decay, and the faded ones go."""
        ctr.shrink(self._store)
        self._store.sweep()

    @_exclusive
    def end_day(self) -> None:
        """Adds a day to the `unseen_days` of each Ctr row."""
        ctr.end_day(self._store)

    @_exclusive
    def export(self) -> tuple[Tensor, Tensor]:
        """Every key, in ascending order as int64, and its vector."""
        listed = self._store.entries(self._index)
        return listed.keys, self._store.gather(listed, self._store.layout.columns[0])[0].float()

    @_exclusive
    def __len__(self) -> int:
        return self._store.counts()[self._index].rows

    @_exclusive
    def stats(self) -> dict[str, Any]:
        """Counts of this table, then of the memory that it shares with the tables of its kind."""
        return table_stats(self._store)[self._index]

    @_exclusive
    def close(self) -> None:
        """Frees the rows now, without waiting for the object to be collected."""
        self._store.close()

    @_exclusive
    def __getstate__(self) -> tuple[Any, ...]:
        refuse_copy(self._store.budget)
        return (
            dataclasses.replace(self._table),
            self.device,
            snapshot.take(self._store, self._index),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        table, device, rows = state
        self._open(dataclasses.replace(table), device)
        snapshot.restore(self._store, 0, rows)

    def __repr__(self) -> str:
        return f"HashTable({self.config.name!r}, dim={self.config.dim}, device='{self.device}')"
