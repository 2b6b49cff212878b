"""Named tables across all ranks, behind one object."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from heterps.backend import Device, backend_for
from heterps.backend.exchange import Codec
from heterps.backend.lock import Guard, Lock
from heterps.comm.exchange.exchange import Call, Exchange, codec_for
from heterps.comm.job.communicator import (
    Communicator,
    communicator_for,
    job_of,
    job_size,
    require_same,
)
from heterps.comm.job.thread_order import in_turn
from heterps.comm.passes import Passes, checked_keys
from heterps.comm.spread_table import SpreadTable
from heterps.errors import StateError
from heterps.table import ctr, snapshot
from heterps.table.checks import whole_number
from heterps.table.config import TableConfig, table_list
from heterps.table.hash_table import HashTable
from heterps.table.lifecycle import open_stores
from heterps.table.rules import Rule
from heterps.table.site import Site
from heterps.table.stats import table_stats, tier_stats
from heterps.table.storage import Storage, check_storage
from heterps.table.store import Store
from heterps.table.table import Place, Table, ample_share
from heterps.table.tiers.budget import refuse_copy
from heterps.table.tiers.passes import Pass

P = ParamSpec("P")
T = TypeVar("T")

_SET_UP = "the set-up of tables"


def _in_order(locks: Iterable[Lock]) -> tuple[Lock, ...]:
    """All threads take locks of one kind in this order, so no two wait for each other."""
    return tuple(sorted(set(locks), key=id))


def _job_locks(comms: Sequence["HeterComm"]) -> tuple[Lock, ...]:
    return _in_order(
        job_of(c._communicator).rendezvous.threads.lock for c in comms if c._communicator
    )


def _table_locks(comms: Sequence["HeterComm"]) -> tuple[Lock, ...]:
    return _in_order(comm._site.lock.lock for comm in comms)


def job_guard(comms: Sequence["HeterComm"]) -> Guard:
    """For meeting the other ranks, through `in_turn`."""
    return Guard(_job_locks(comms))


def local_guard(comms: Sequence["HeterComm"]) -> Guard:
    """For a call that needs no other rank."""
    return Guard(_table_locks(comms))


def collective_guard(comms: Sequence["HeterComm"], gradients: Iterable[Lock] = ()) -> Guard:
    """Both of those."""
    return Guard(_job_locks(comms) + _table_locks(comms) + _in_order(gradients))


def _collective(
    method: Callable[Concatenate["HeterComm", P], T],
) -> Callable[Concatenate["HeterComm", P], T]:
    @functools.wraps(method)
    def locked(self: "HeterComm", /, *arguments: P.args, **named: P.kwargs) -> T:
        return in_turn(self._guard, lambda: method(self, *arguments, **named))

    return locked


class HeterComm:
    """Named tables, each with its rows spread over the ranks of `group` by a hash of the key.

    `group` is a process group or a Communicator; None is the default process group if there is one.
    All ranks make the same calls in the same order, apart from `stats` and `close`, and a rank with
    no keys passes none. `compression` may be "bfloat16" or "int16", for rows that leave their node.
    `storage` has this rank's budgets; with none, all of its rows are on the device.

    `table` is always a name. Keys, values and gradients are as for HashTable. Any thread may call,
    and calls take turns.
    """

    _compression: str | None = None
    _communicator: Communicator | None = None
    _exchange: Exchange | None = None
    _may_be_early = _closed = _in_checkpoint = False

    def __init__(
        self,
        tables: Iterable[TableConfig],
        *,
        device: Device = None,
        seed: int = 0,
        storage: Storage | None = None,
        group: Any = None,
        compression: str | None = None,
    ) -> None:
        configs, seed = table_list(tables), whole_number("seed", seed)
        check_storage(storage)
        codec = codec_for(compression)
        if device is None and isinstance(group, Communicator):
            device = group.device
        self._backend = backend_for(device)
        self._compression, self._communicator = compression, communicator_for(group, self.device)
        self._may_be_early = group is None and not job_size()
        with self._refusing():
            self._open(storage)
        self._set_up(configs, seed, codec)

    @_collective
    def _set_up(self, configs: Sequence[TableConfig], seed: int, codec: Codec) -> None:
        self._add_new(configs, seed)
        if self._communicator is not None:
            self._exchange = Exchange(self._communicator, self._site, codec)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """One rank alone may find its storage unusable. The others then raise at a roll call."""
        try:
            yield
        except Exception as error:
            if self._communicator is not None:
                job_of(self._communicator).rendezvous.refuse(_SET_UP, error)
            raise

    def _open(self, storage: Storage | None) -> None:
        self._storage, self._site = storage, Site.on(self._backend, storage, self._place[0])
        self._fault, self._passes = self._site.fault, Passes(self._site.background)
        self._guard = collective_guard([self])
        self._stores: list[Store] = []
        self._shards: dict[str, HashTable] = {}
        self._frozen: set[str] = set()
        self._infer = False
        self._rule_changes = 0

    @_collective
    def _add_new(self, configs: Sequence[TableConfig], seed: int) -> None:
        if (communicator := self._communicator) is not None:
            job_of(communicator).rendezvous.call(_SET_UP)
            own = [f"device {self.device.type!r}, {seed=} and compression={self._compression!r}"]
            require_same("their tables", job_of(communicator).gather([*own, *map(repr, configs)]))
        tables = [Table.seeded(config, seed, self._place) for config in configs]
        with self._refusing():
            self._add(tables)
        if communicator is not None:
            job_of(communicator).rendezvous.call(_SET_UP)

    def _add(self, tables: list[Table]) -> None:
        for table in tables:
            table.frozen |= self._infer
        shards: dict[str, HashTable] = {}
        for store in open_stores(self._site, tables):
            self._stores.append(store)
            for at, table in enumerate(store.tables):
                shards[table.config.name] = HashTable._within(store, at)
        self._shards |= {table.config.name: shards[table.config.name] for table in tables}

    def _shard(self, table: str) -> HashTable:
        if table not in self._shards:
            raise ValueError(f"table={table!r} is unknown; use one of {list(self._shards)}")
        return self._shards[table]

    def _is_checkpointing(self) -> bool:
        """Whether this thread is within a save or a load of these tables."""
        return self._site.lock.lock.is_mine() and self._in_checkpoint

    def _warn_if_early(self) -> None:
        if self._may_be_early and (ranks := job_size()):
            self._may_be_early = False
            if ranks > 1:
                warnings.warn(
                    f"the tables {list(self._shards)} were built before the process group, so "
                    f"each of the {ranks} ranks has its own. To share them, call heterps.init() "
                    "first",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _together(self, operation: str) -> contextlib.AbstractContextManager[Call]:
        """A block that needs no peer, but must be run by all ranks."""
        exchange = self._exchange
        return contextlib.nullcontext(Call()) if exchange is None else exchange.together(operation)

    @contextlib.contextmanager
    def _setting(self, operation: str) -> Iterator[None]:
        """As `_together`, for a call that uses no rows, and so has no store to refuse it."""
        with self._together(operation):
            if self._closed:
                raise StateError(f"the tables {list(self._shards)} are closed; make new ones")
            yield

    def _table(self, table: str) -> HashTable | SpreadTable:
        if self._exchange is None:
            self._warn_if_early()
            return self._shard(table)
        with self._exchange.refusing(f"a call on {table!r}"):
            return SpreadTable(self._exchange, self._shard(table))

    @property
    def _place(self) -> Place:
        communicator = self._communicator
        return (0, 1) if communicator is None else (communicator.rank, communicator.world_size)

    @property
    def device(self) -> torch.device:
        return self._backend.device

    @_collective
    def pull_sparse(self, table: str, keys: Tensor) -> Tensor:
        """The keys' vectors. Keys with no row get one, unless frozen or waiting for admission."""
        values = self._table(table).pull(keys)
        self._site.background.resume()
        return values

    def find(self, table: str, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The keys' vectors, zeros where a key has no row, and whether each has. Creates none."""
        if self._exchange is None:  # The shard's own lock lets readers run side by side.
            return self._table(table).find(keys)
        return in_turn(self._guard, lambda: self._table(table).find(keys))

    @_collective
    def push_sparse(
        self,
        table: str,
        keys: Tensor,
        grads: Tensor,
        *,
        show: Tensor | None = None,
        click: Tensor | None = None,
    ) -> None:
        """One step: an update of each distinct key, from the sum of its gradients on all ranks."""
        self._table(table).push(keys, grads, show=show, click=click)

    @_collective
    def build_ps(self, table: str, keys: Tensor, values: Tensor) -> None:
        """Sets the keys' vectors, in a frozen table too, and starts their rule state afresh.

        They may be in host memory, and go over in chunks. Any rank may give any key.
        """
        self._table(table).assign(keys, values)

    @_collective
    def erase(self, table: str, keys: Tensor) -> None:
        """Removes the rows of the keys that any rank gives."""
        self._table(table).erase(keys)

    @_collective
    def clear(self, table: str) -> None:
        """Removes all of the table's rows. Their memory is kept for new ones."""
        with self._together(f"clear({table!r})"):
            shard = self._shard(table)
            shard._store.check()
        shard._store.clear([shard._index])

    @_collective
    def begin_pass(self, keys: Mapping[str, Tensor]) -> None:
        """Brings the rows of each table's keys to the device, and keeps them until `end_pass`.

        Keys may repeat, and be in host memory. Any rank may give any key. No row is created.
        """
        rows = self._pass("begin_pass()", keys, lambda: self._passes.require(begun=False))
        try:
            with self._together("begin_pass()"):
                self._passes.begin(rows)
        except BaseException:
            self._passes.end()
            raise

    @_collective
    def prepare_pass(self, keys: Mapping[str, Tensor]) -> None:
        """Brings the next pass's rows nearer in the background, while the present one is used."""
        self._passes.prepare(self._pass("prepare_pass()", keys, lambda: None))

    @_collective
    def end_pass(self) -> None:
        """Lets the pass's rows go. Each is written back once another row needs its room."""
        with self._together("end_pass()"):
            self._check_stores()
            self._passes.require(begun=True)
        self._passes.end()

    def _pass(self, operation: str, given: object, check: Callable[[], None]) -> Pass:
        with self._together(operation) as call:
            self._check_stores()
            check()
            keys = checked_keys(given)
            for table in keys:
                self._shard(table)
            call.details = repr(tables := sorted(keys))
            call.values = (self._site.tiered,)
        rows = Pass()
        for table in tables if any(its for (its,) in call.answers or [call.values]) else ():
            for owned in self._table(table)._owned(keys[table]):
                rows.add(self._shards[table]._store, owned)
        return rows

    @_collective
    def shrink(self) -> None:
        """Applies `ttl_steps` and `max_rows` now. Ctr rows decay, and the faded ones go."""
        with self._together("shrink()"):
            for store in self._stores:
                ctr.prepare(store)
        for store in self._stores:
            ctr.shrink(store)
            store.sweep()

    @_collective
    def end_day(self) -> None:
        """Adds a day to the `unseen_days` of each Ctr row."""
        with self._together("end_day()"):
            for store in self._stores:
                ctr.prepare(store)
        for store in self._stores:
            ctr.end_day(store)

    def _check_stores(self) -> None:
        for store in self._stores:
            store.check()

    @_collective
    def export_serving(self, table: str, delta: bool = False) -> tuple[Tensor, Tensor]:
        """This rank's keys of a Ctr table that are worth serving, and their vectors, on the host.

        With `delta`, only those that have gained enough since they were last exported.
        """
        with self._together(f"export_serving({table!r}, {bool(delta)})"):
            shard = self._shard(table)
            if not shard._store.layout.counts_clicks:
                raise ValueError(f"table={table!r} has no show or click; it needs rules.Ctr")
        return ctr.take_served(shard._store, shard._index, bool(delta))

    @_collective
    def size(self, table: str) -> int:
        """The number of rows on all ranks. Waits for the device."""
        return len(self._table(table))

    @_collective
    def reserve(self, table: str, rows: int) -> None:
        """Makes room for the table to hold this many rows, on all ranks, without growing."""
        with self._together(f"reserve({table!r}, {rows!r})"):
            shard = self._shard(table)
            share = ample_share(whole_number("rows", rows, 0), self._place[1])
            shard._store.promise(shard._index, share)

    @_collective
    def set_lr(self, table: str, lr: float) -> None:
        """Sets the table's learning rate. An Optimizer's group for the table follows it."""
        with self._setting(f"set_lr({table!r}, {lr!r})"):
            rule = dataclasses.replace(self._rule(table), lr=lr)
        self._set_rules({table: rule})

    def _rule(self, table: str) -> Rule:
        return self._shard(table)._table.rule

    def _set_rules(self, rules: Mapping[str, Rule]) -> None:
        for name, rule in rules.items():
            self._shards[name]._table.rule = rule
        for store in {self._shards[name]._store for name in rules}:
            store.upload_settings()
        self._rule_changes += 1

    @_collective
    def freeze(self, table: str, frozen: bool = True) -> None:
        """A frozen table ignores gradients and creates no rows; unknown keys read as zeros."""
        with self._setting(f"freeze({table!r}, {bool(frozen)})"):
            self._shard(table)
        (self._frozen.add if frozen else self._frozen.discard)(table)
        self._upload_frozen()

    @_collective
    def set_mode(self, infer: bool) -> None:
        """While `infer` is true, every table acts as if frozen."""
        with self._setting(f"set_mode(infer={bool(infer)})"):
            infer = bool(infer)
        self._infer = infer
        self._upload_frozen()

    def _upload_frozen(self) -> None:
        for name, shard in self._shards.items():
            shard._table.frozen = self._infer or name in self._frozen
        for store in self._stores:
            store.upload_settings()

    def stats(self) -> dict[str, Any]:
        """This rank's counts, which it may read alone. Waits for the device.

        "tables" has each table's `HashTable.stats()` by name, "tiers" is of all the tables, and
        "exchange" is None on one rank.
        """
        with self._site.lock.exclusive:
            by_store = {store: table_stats(store) for store in self._stores}
            return {
                "tables": {name: by_store[s._store][s._index] for name, s in self._shards.items()},
                "tiers": tier_stats(self._stores),
                "exchange": None if self._exchange is None else self._exchange.stats(),
            }

    def close(self) -> None:
        """Frees all rows and buffers. Later calls are refused.

        Peers may still map its peer memory, so that is freed with the Communicator, or when other
        tables are built after all ranks have closed these.
        """
        with self._site.lock.exclusive:
            self._closed = True
            for store in self._stores:
                store.close()
            self._passes.close()
            if self._exchange is not None:
                self._exchange.close()

    def __getstate__(self) -> tuple[Any, ...]:
        if self._exchange is not None:
            raise TypeError(
                "tables that are spread over ranks cannot be pickled or copied; build the module "
                "again on all ranks, and load each rank's state_dict() into it"
            )
        refuse_copy(self._site.budget)
        with self._site.lock.exclusive:
            shards = self._shards.values()
            rows = [snapshot.take(shard._store, shard._index) for shard in shards]
            tables = [dataclasses.replace(shard._table) for shard in shards]
            return self.device, tables, rows, set(self._frozen), self._infer

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        device, tables, rows, frozen, infer = state
        self._backend = backend_for(device)
        self._open(None)
        self._frozen, self._infer = set(frozen), infer
        self._add([dataclasses.replace(table) for table in tables])
        for shard, saved in zip(self._shards.values(), rows, strict=True):
            snapshot.restore(shard._store, shard._index, saved)

    def __repr__(self) -> str:
        return f"HeterComm({list(self._shards)}, device='{self.device}')"
