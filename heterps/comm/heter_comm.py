"""Named tables behind one object."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from heterps.backend import Device, backend_for
from heterps.table import snapshot
from heterps.table.checks import whole_number
from heterps.table.config import TableConfig, table_list
from heterps.table.fault import Fault
from heterps.table.hash_table import HashTable, check_storage
from heterps.table.layout import RowLayout
from heterps.table.rules import Rule
from heterps.table.store import Store, Table


def check_group(group: Any) -> None:
    joined = dist.is_available() and dist.is_initialized()
    if group is not None and not (joined and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"group={group!r} must be a torch.distributed process group, or None")
    if joined and dist.get_world_size(group) > 1:
        raise ValueError(
            f"group has {dist.get_world_size(group)} ranks, and tables live in one process; "
            "pass a group that holds this rank alone"
        )


class HeterComm:
    """Named tables on one device. Tables of one dim, dtype and rule share memory and launches.

    `table` is always a name. Keys, values and gradients are as for HashTable.
    """

    def __init__(
        self,
        tables: Iterable[TableConfig],
        *,
        device: Device = None,
        seed: int = 0,
        storage: None = None,
        group: Any = None,
    ) -> None:
        configs, seed = table_list(tables), whole_number("seed", seed)
        check_storage(storage)
        check_group(group)
        self._open(device)
        self._add([Table.seeded(config, seed) for config in configs])

    def _open(self, device: Device) -> None:
        self._backend = backend_for(device)
        self._fault = Fault(self._backend)
        self._stores: list[Store] = []
        self._shards: dict[str, HashTable] = {}
        self._frozen: set[str] = set()
        self._infer = False
        self._rule_changes = 0

    def _add(self, tables: list[Table]) -> None:
        by_layout: dict[RowLayout, list[Table]] = {}
        for table in tables:
            table.frozen |= self._infer
            by_layout.setdefault(RowLayout.of(table.config), []).append(table)
        shards: dict[str, HashTable] = {}
        for alike in by_layout.values():
            store = Store(self._backend, self._fault, alike)
            self._stores.append(store)
            shards |= {t.config.name: HashTable._within(store, i) for i, t in enumerate(alike)}
        self._shards |= {table.config.name: shards[table.config.name] for table in tables}

    def _shard(self, table: str) -> HashTable:
        if table not in self._shards:
            raise ValueError(f"table={table!r} is unknown; use one of {list(self._shards)}")
        return self._shards[table]

    @property
    def device(self) -> torch.device:
        return self._backend.device

    def pull_sparse(self, table: str, keys: Tensor) -> Tensor:
        """The keys' vectors. Keys with no row get one, or read as zeros if the table is frozen."""
        return self._shard(table).pull(keys)

    def find(self, table: str, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The keys' vectors, zeros where a key has no row, and whether each has. Creates none."""
        return self._shard(table).find(keys)

    def push_sparse(self, table: str, keys: Tensor, grads: Tensor) -> None:
        """One update of each distinct key, from the sum of its gradients."""
        self._shard(table).push(keys, grads)

    def build_ps(self, table: str, keys: Tensor, values: Tensor) -> None:
        """Sets the keys' vectors, in a frozen table too, and starts their rule state afresh."""
        self._shard(table).assign(keys, values)

    def erase(self, table: str, keys: Tensor) -> None:
        """Removes the keys' rows."""
        self._shard(table).erase(keys)

    def clear(self, table: str) -> None:
        """Removes all of the table's rows. Their memory is kept for new ones."""
        shard = self._shard(table)
        shard._store.clear(shard._index)

    def size(self, table: str) -> int:
        """The number of rows. Waits for the device."""
        return len(self._shard(table))

    def reserve(self, table: str, rows: int) -> None:
        """Makes room for the table to hold this many rows without growing."""
        shard = self._shard(table)
        shard._store.promise(shard._index, whole_number("rows", rows, 0))

    def set_lr(self, table: str, lr: float) -> None:
        """Sets the table's learning rate. An Optimizer's group for the table follows it."""
        self._set_rules({table: dataclasses.replace(self._rule(table), lr=lr)})

    def _rule(self, table: str) -> Rule:
        return self._shard(table)._table.rule

    def _set_rules(self, rules: Mapping[str, Rule]) -> None:
        for name, rule in rules.items():
            self._shards[name]._table.rule = rule
        for store in {self._shards[name]._store for name in rules}:
            store.upload_settings()
        self._rule_changes += 1

    def freeze(self, table: str, frozen: bool = True) -> None:
        """A frozen table ignores gradients and creates no rows; unknown keys read as zeros."""
        self._shard(table)
        (self._frozen.add if frozen else self._frozen.discard)(table)
        self._upload_frozen()

    def set_mode(self, infer: bool) -> None:
        """While `infer` is true, every table acts as if frozen."""
        self._infer = bool(infer)
        self._upload_frozen()

    def _upload_frozen(self) -> None:
        for name, shard in self._shards.items():
            shard._table.frozen = self._infer or name in self._frozen
        for store in self._stores:
            store.upload_settings()

    def stats(self) -> dict[str, dict[str, int | float]]:
        """Each table's `HashTable.stats()`, by name. Waits for the device."""
        return {name: shard.stats() for name, shard in self._shards.items()}

    def close(self) -> None:
        """Frees all rows. Later calls are refused."""
        for store in self._stores:
            store.close()

    def __getstate__(self) -> tuple[Any, ...]:
        shards = self._shards.values()
        rows = [snapshot.take(shard._store, shard._index) for shard in shards]
        return self.device, [shard._table for shard in shards], rows, self._frozen, self._infer

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        device, tables, rows, frozen, infer = state
        self._open(device)
        self._frozen, self._infer = set(frozen), infer
        self._add([dataclasses.replace(table) for table in tables])
        for shard, saved in zip(self._shards.values(), rows, strict=True):
            snapshot.restore(shard._store, shard._index, saved)

    def __repr__(self) -> str:
        return f"HeterComm({list(self._shards)}, device='{self.device}')"
