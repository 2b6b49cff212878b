"""The engine: a model's table groups, with their router, their lock and their error word."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from heterps.backend import Device, Guard, Lock, backend_for
from heterps.comm.job.communicator import Communicator, job_of, require_same
from heterps.comm.job.launch import launcher_rank
from heterps.comm.job.shard_server import free_dropped
from heterps.engine import row_copy
from heterps.engine.router import Router, codec_for
from heterps.engine.shard import TableShard
from heterps.table import ctr, snapshot
from heterps.table.checks import flat, integer_tensor, whole_number
from heterps.table.config import TableConfig
from heterps.table.context import Context, in_turn
from heterps.table.group import TableGroup, open_groups
from heterps.table.rules import Rule
from heterps.table.stats import table_stats, tier_stats
from heterps.table.storage import Storage, budget_of
from heterps.table.table import Table, ample_share
from heterps.table.tiers.passes import Pass, Passes

_SET_UP = "the set-up of tables"
_JOIN = "the sharing of tables that were built before the process group"


class Engine:
    """HashTable, HeterComm and the modules are fronts for one. They take its `guard`, through
    `in_turn`, and nothing here locks unless it says so.

    Its device and its ranks never change. For others, its front gets a new engine with its rows.
    """

    def __init__(
        self,
        device: Device,
        storage: Storage | None = None,
        communicator: Communicator | None = None,
        compression: str | None = None,
    ) -> None:
        self.backend = backend_for(device)
        self.device, self.storage = self.backend.device, storage
        self.communicator, self.compression = communicator, compression
        self.place = (communicator.rank, communicator.world_size) if communicator else (0, 1)
        # Ranks whose process group is yet to be made need scratch folders of their own too.
        rank = communicator.rank if communicator else launcher_rank()
        try:
            budget = budget_of(storage, self.backend.runtime, rank)
        except Exception as error:  # One rank alone may find its storage unusable.
            if communicator is not None:
                job_of(communicator).rendezvous.refuse(_SET_UP, error)
            raise
        self.context = Context(self.backend, budget)
        self.router = Router(self.context, communicator)
        self.passes = Passes(self.context.background)
        self.guard = collective_guard([self])
        self.groups: list[TableGroup] = []
        self.stepped_groups: list[TableGroup] = []
        """Those, and the groups of waiting keys that are counted apart."""
        self.shards: dict[str, TableShard] = {}
        self.rule_changes = 0
        self.identity = 0
        """On several ranks, it is the same on all, unique in the job, and survives a move."""
        self.awaits_ranks = False
        """Whether it was built before the process group, or has not met its ranks since a move."""
        self.in_checkpoint = self._infer = False
        self._frozen: set[str] = set()

    def add_tables(self, configs: Sequence[TableConfig], seed: int) -> None:
        """It takes the guard. The first call also connects the ranks."""
        in_turn(self.guard, self._add_tables, configs, seed)

    def _add_tables(self, configs: Sequence[TableConfig], seed: int) -> None:
        self._agree([f"{seed=}", *map(repr, configs)])
        self._set_up([[Table.seeded(config, seed, self.place) for config in configs]])

    def _agree(self, descriptions: list[str]) -> None:
        if (job := self.router.job) is not None:
            job.rendezvous.call(_SET_UP)
            own = f"device {self.device.type!r} and compression={self.compression!r}"
            require_same("their tables", job.gather([own, *descriptions]))
            free_dropped(job.gather)

    def _set_up(self, batches: Iterable[Sequence[Table]]) -> None:
        """Tables of different batches never share a group."""
        job, is_first = self.router.job, not self.shards
        with self.router.refusing(_SET_UP):
            for tables in batches:
                self._open(tables)
        if job is not None:
            job.rendezvous.call(_SET_UP)
        if is_first:
            self.identity = job.rendezvous.number if job else 0
            self.router.connect(codec_for(self.compression))

    def _open(self, tables: Sequence[Table]) -> None:
        for table in tables:
            table.frozen |= self._infer
        groups = open_groups(self.context, tables)
        shards = {
            table.config.name: TableShard(self.router, group, number)
            for group in groups
            for number, table in enumerate(group.tables)
        }
        self.groups += groups
        self.stepped_groups += filter(None, (s for g in groups for s in (g, g.counted_apart)))
        self.shards |= {table.config.name: shards[table.config.name] for table in tables}

    def shard(self, table: str) -> TableShard:
        if not isinstance(table, str) or table not in self.shards:
            raise ValueError(f"table={table!r} is unknown; use one of {list(self.shards)}")
        return self.shards[table]

    def shard_for_call(self, table: str) -> TableShard:
        """For a call that all ranks make. If one names no table, the others raise too."""
        if not isinstance(table, str) or table not in self.shards:
            with self.router.refusing(f"a call on {table!r}"):
                self.shard(table)
        return self.shards[table]

    def is_checkpointing(self) -> bool:
        """Whether this thread is within a save or a load of these tables."""
        return self.context.lock.lock.is_mine() and self.in_checkpoint

    # Taking over from another engine.

    def copy_from(self, old: "Engine") -> None:
        """Takes the tables of one on another device, with this rank's rows."""
        old.context.check()
        old.passes.require(begun=False)
        for group in old.groups:
            self._open([_thawed_copy(table) for table in group.tables])
        row_copy.copy_rows(old.groups, self.groups)
        self._take_settings(old)
        self.identity, self.awaits_ranks = old.identity, old.awaits_ranks or not old.router.is_alone

    def reconnect(self) -> None:
        """All ranks call it, once each has moved its rows."""
        if self.awaits_ranks and self.router.job is not None:
            operation = f"the tables' first use since their move to {self.device.type!r}"
            self.router.job.rendezvous.call(operation, str(self.identity))
            self.router.connect(codec_for(self.compression))
            self.awaits_ranks = False

    def shard_from(self, old: "Engine") -> None:
        """Takes the tables of a lone one. As under DDP, the rows and seeds are those of rank 0."""
        job = self.router.job
        assert job is not None
        assert self.communicator is not None
        with self.router.refusing(_SET_UP):
            old.context.check()
            old.passes.require(begun=False)
        tables = {name: shard.table for name, shard in old.shards.items()}
        self._agree([repr(table.config) for table in tables.values()])
        seeds = job.gather({name: table.seed for name, table in tables.items()})[0]
        self._set_up(
            [table.sharded(seeds[table.config.name], self.place) for table in group.tables]
            for group in old.groups
        )
        row_copy.scatter_rows(old.groups, self.groups, self.router, self.communicator, _JOIN)
        with self.router.together(_JOIN):
            self._take_settings(old)

    def _take_settings(self, old: "Engine") -> None:
        self.shards = {name: self.shards[name] for name in old.shards}
        self._frozen, self._infer = set(old._frozen), old._infer  # noqa: SLF001
        self.rule_changes = old.rule_changes
        self._upload_frozen()
        for before, group in zip(old.groups, self.groups, strict=True):
            for table, rows in before.promised.items():
                group.promise(table, ample_share(rows, self.place[1] // old.place[1]))

    # Rows.

    def clear(self, table: str) -> None:
        with self.router.together(f"clear({table!r})"):
            shard = self.shard(table)
            self.context.check()
        shard.group.clear([shard.number])

    def reserve(self, table: str, rows: int) -> None:
        with self.router.together(f"reserve({table!r}, {rows!r})"):
            shard = self.shard(table)
            share = ample_share(whole_number("rows", rows, 0), self.place[1])
            shard.group.promise(shard.number, share)

    def _prepare_ctr(self, operation: str) -> None:
        with self.router.together(operation):
            for group in self.groups:
                ctr.prepare(group)

    def shrink(self) -> None:
        self._prepare_ctr("shrink()")
        for group in self.groups:
            ctr.shrink(group)
            group.evict()

    def end_day(self) -> None:
        self._prepare_ctr("end_day()")
        for group in self.groups:
            ctr.end_day(group)

    def export_serving(self, table: str, delta: bool) -> tuple[Tensor, Tensor]:
        with self.router.together(f"export_serving({table!r}, {delta})"):
            shard = self.shard(table)
            if not shard.group.layout.counts_clicks:
                raise ValueError(f"table={table!r} has no show or click; it needs rules.Ctr")
        return ctr.take_served(shard.group, shard.number, delta)

    # Passes.

    def _rows_of_pass(self, operation: str, keys: object, may_be_begun: bool) -> Pass:
        with self.router.together(operation) as call:
            self.context.check()
            if not may_be_begun:
                self.passes.require(begun=False)
            if not isinstance(keys, Mapping):
                raise TypeError(
                    f"keys is a {type(keys).__name__}; pass a mapping from tables to keys"
                )
            for table, given in keys.items():
                flat(f"keys[{table!r}]", integer_tensor(f"keys[{table!r}]", given))
                self.shard(table)
            call.details, call.values = repr(tables := sorted(keys)), (self.context.tiered,)
        rows = Pass()
        for table in tables if any(tiered for (tiered,) in call.answers) else ():
            shard = self.shard_for_call(table)
            for owned in shard.owned_keys(keys[table]):
                rows.add(shard.group, owned)
        return rows

    def begin_pass(self, keys: object) -> None:
        rows = self._rows_of_pass("begin_pass()", keys, may_be_begun=False)
        try:
            with self.router.together("begin_pass()"):
                self.passes.begin(rows)
        except BaseException:
            self.passes.end()
            raise

    def prepare_pass(self, keys: object) -> None:
        self.passes.prepare(self._rows_of_pass("prepare_pass()", keys, may_be_begun=True))

    def end_pass(self) -> None:
        with self.router.together("end_pass()"):
            self.context.check()
            self.passes.require(begun=True)
        self.passes.end()

    # Settings.

    def set_lr(self, table: str, lr: float) -> None:
        with self.router.together(f"set_lr({table!r}, {lr!r})"):
            self.context.require_open()
            rule = dataclasses.replace(self.shard(table).table.rule, lr=lr)
        self.set_rules({table: rule})

    def set_rules(self, rules: Mapping[str, Rule], scheduled: bool = False) -> None:
        """`scheduled` rules come from an optimizer's groups, which the next does not inherit."""
        for name, rule in rules.items():
            table = self.shards[name].table
            table.rule, table.base_rule = rule, table.base_rule if scheduled else rule
        for group in {self.shards[name].group for name in rules}:
            group.upload_settings()
        self.rule_changes += 1

    def freeze(self, table: str, frozen: bool) -> None:
        with self.router.together(f"freeze({table!r}, {frozen})"):
            self.context.require_open()
            self.shard(table)
        (self._frozen.add if frozen else self._frozen.discard)(table)
        self._upload_frozen()

    def set_mode(self, infer: bool) -> None:
        with self.router.together(f"set_mode(infer={infer})"):
            self.context.require_open()
        self._infer = infer
        self._upload_frozen()

    def _upload_frozen(self) -> None:
        for name, shard in self.shards.items():
            shard.table.frozen = self._infer or name in self._frozen
        for group in self.groups:
            group.upload_settings()

    # These need no other rank, and take the tables' lock themselves.

    def stats(self) -> dict[str, Any]:
        with self.context.lock.exclusive:
            by_group = {group: table_stats(group) for group in self.groups}
            tables = {name: by_group[s.group][s.number] for name, s in self.shards.items()}
            return {
                "tables": tables,
                "tiers": tier_stats(self.groups),
                "exchange": self.router.stats(),
            }

    def close(self) -> None:
        with self.context.lock.exclusive:
            self.context.background.join()
            self.context.closed = list(self.shards)
            for group in self.groups:
                group.close()
            self.passes.close()
            self.context.staging.close()
            self.router.close()

    def export_state(self) -> tuple[Any, ...]:
        if not self.router.is_alone:
            raise TypeError(
                "tables that are spread over ranks cannot be pickled or copied; build the module "
                "again on all ranks, and load this one's state_dict() into it"
            )
        if self.context.budget is not None:
            raise TypeError(
                "tables with a Storage cannot be pickled or copied, since the copy would pass its "
                "budgets; use heterps.save, and load that into new tables"
            )
        with self.context.lock.exclusive:
            rows = snapshot.take(list(self.shards.values()))
            tables = [dataclasses.replace(shard.table) for shard in self.shards.values()]
            return tables, rows, set(self._frozen), self._infer, self.awaits_ranks

    def import_state(self, state: tuple[Any, ...]) -> None:
        """Into an engine with no tables."""
        tables, rows, self._frozen, self._infer, self.awaits_ranks = state
        self._open(tables)
        snapshot.restore(list(self.shards.values()), rows)


def _thawed_copy(table: Table) -> Table:
    """It keeps its place in a chain of checkpoints."""
    table = copy.copy(table)
    table.frozen = False
    return table


def _in_order(locks: Iterable[Lock]) -> tuple[Lock, ...]:
    """All threads take locks of one kind in this order, so no two wait for each other."""
    return tuple(sorted(set(locks), key=id))


def _job_locks(engines: Sequence[Engine]) -> tuple[Lock, ...]:
    return _in_order(e.router.job.rendezvous.threads.lock for e in engines if e.router.job)


def _table_locks(engines: Sequence[Engine]) -> tuple[Lock, ...]:
    return _in_order(engine.context.lock.lock for engine in engines)


def job_guard(engines: Sequence[Engine]) -> Guard:
    """For meeting the other ranks, through `in_turn`."""
    return Guard(_job_locks(engines))


def local_guard(engines: Sequence[Engine]) -> Guard:
    """For a call that needs no other rank."""
    return Guard(_table_locks(engines))


def collective_guard(engines: Sequence[Engine], gradients: Iterable[Lock] = ()) -> Guard:
    """Both of those."""
    return Guard(_job_locks(engines) + _table_locks(engines) + _in_order(gradients))
