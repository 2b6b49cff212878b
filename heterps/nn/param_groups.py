"""An Optimizer's parameter groups: the dense optimizer's own, and one for each table."""

import copy
import dataclasses
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from heterps.nn.proxy import ProxyParameter
from heterps.nn.shared_tables import SharedTables
from heterps.table.rules import Rule

ParamGroup = dict[str, Any]

# Schedulers and monitors look for these in every group. A rule with no betas ignores them.
_IN_EVERY_GROUP = {"betas": (0.9, 0.999), "weight_decay": 0.0}


def _plain(value: Any) -> Any:
    """A setting may be a tensor or a list, which schedulers change in place."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return float(value) if isinstance(value, Tensor) else value


def rule_from(group: ParamGroup, rule: Rule) -> Rule:
    """With the group's settings. Raises ValueError or TypeError for any that it cannot take."""
    name, own = group["name"], {key: _plain(group[key]) for key in vars(rule)}
    if group.get("maximize"):
        raise ValueError(f"the group of table {name!r} has maximize=True; negate the loss instead")
    if group["weight_decay"] and "weight_decay" not in own:
        raise ValueError(
            f"the group of table {name!r} has weight_decay={group['weight_decay']}, which "
            f"{type(rule).__name__} lacks; leave it at 0, or give the table another rule"
        )
    for key, built in (("rule", type(rule).__name__), ("optimizer", vars(rule).get("optimizer"))):
        if group.get(key) != built:
            raise ValueError(
                f"the group of table {name!r} has {key}={group.get(key)!r}, and its rows hold the "
                f"state of {built!r}; configure the table with that rule"
            )
    return rule if own == vars(rule) else dataclasses.replace(rule, **own)


def is_table_group(group: ParamGroup) -> bool:
    return "name" in group and "rule" in group


def renumbered(state: dict[str, Any], groups: Sequence[ParamGroup]) -> dict[str, Any]:
    """An optimizer's state with these groups, whose parameters are numbered from 0 as in torch."""
    numbers = {old: new for new, old in enumerate(n for group in groups for n in group["params"])}
    return {
        **state,
        "state": {numbers.get(key, key): entry for key, entry in state["state"].items()},
        "param_groups": [{**g, "params": [numbers[n] for n in g["params"]]} for g in groups],
    }


def check_schedule(saved: Sequence[ParamGroup], live: Sequence[ParamGroup]) -> None:
    """A scheduler keeps its state by each group's place, so tables cannot swap unequal rates."""
    rates = {group["name"]: group.get("initial_lr") for group in saved}
    for before, now in zip(saved, live, strict=False):
        rate = rates.get(now["name"], now.get("initial_lr", now["lr"]))
        if before.get("initial_lr", rate) != rate:
            raise ValueError(
                f"table {now['name']!r} has the place that {before['name']!r} had when the "
                "optimizer was saved, and a scheduler would give it the other's rate; build the "
                f"tables in the saved order, {list(rates)}, with any new ones last"
            )


class _WatchedGroup(ParamGroup):
    """It tells of each write, so that a step need not compare all settings of all tables."""

    written: set[str]
    """The names of the tables whose groups have been written to."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.written.add(self["name"])
        super().__setitem__(key, value)

    def update(self, *given: Any, **named: Any) -> None:
        self.written.add(self["name"])
        super().update(*given, **named)

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class TableGroups:
    """The groups of one engine's tables. Each holds every setting of its table's rule.

    Attributes:
        written, mutable: The tables whose groups have been written to, and those with a setting
            that a scheduler can change in place.
        rule_changes: The engine's count, as of the last `synchronize`. That has nothing to do
            while the count holds and both sets are empty, so a steady step leaves it out.
    """

    def __init__(self, tables: SharedTables) -> None:
        self.tables = tables
        shards = tables.accumulator.engine.shards
        self._bases = {name: shard.table.base_rule for name, shard in shards.items()}
        self._rates = {name: rule.lr for name, rule in self._bases.items()}
        self.written, self.rule_changes = set(shards), -1
        self.mutable: set[str] = set()
        self._by_name: dict[str, ParamGroup] = {}
        for name, rule in self._bases.items():
            own = {"params": [], "name": name, "rule": type(rule).__name__}
            self._by_name[name] = group = _WatchedGroup(own | _IN_EVERY_GROUP | vars(rule))
            group.written = self.written
        self.groups = list(self._by_name.values())
        self.take_charge()
        self._hold_proxies()
        tables.optimizers.add(self._hold_proxies)

    def take_charge(self) -> None:
        """From now on, these groups decide the state that new rows start with."""
        self.tables.accumulator.settings = weakref.ref(self)

    def _hold_proxies(self) -> None:
        """A parameter is in the group of the first of its tables."""
        for group in self.groups:
            group["params"].clear()
        for proxy in self.tables.proxies():  # A table that was added later has no group.
            self._by_name.get(proxy.table_set.names[0], self.groups[0])["params"].append(proxy)

    def forget(self) -> None:
        """Makes the groups' rates count as changed."""
        self._rates, self.rule_changes = {}, -1

    def synchronize(self) -> None:
        """The groups set the rules. One whose rate is unchanged first follows `comm.set_lr`."""
        engine = self.tables.accumulator.engine
        if engine.backend.runtime.capturing():  # Each replay would restore the settings of now.
            return
        is_current = engine.rule_changes == self.rule_changes
        rules = {}
        for name in self.written | self.mutable if is_current else self._by_name:
            group, table = self._by_name[name], engine.shards[name].table
            if table.base_rule is not self._bases[name] and group["lr"] == self._rates.get(name):
                group["lr"] = table.base_rule.lr
            rule = rule_from(group, table.rule)
            if rule is not table.rule:
                rules[name] = rule
            self._bases[name], self._rates[name] = table.base_rule, rule.lr
            is_mutable = any(isinstance(group[key], Tensor | list) for key in vars(rule))
            (self.mutable.add if is_mutable else self.mutable.discard)(name)
        if rules:
            engine.set_rules(rules, scheduled=True)
        self.written.clear()
        self.rule_changes = engine.rule_changes


class ParamGroups:
    """As in torch, groups stay in the order of adding: the tables' follow the first dense ones."""

    def __init__(self, tables: Sequence[SharedTables], dense: torch.optim.Optimizer | None) -> None:
        self._dense, self._tables = dense, tables
        self.by_engine = [TableGroups(each) for each in tables]
        self.of_tables = [group for each in self.by_engine for group in each.groups]
        self.tables_at = 0 if dense is None else len(dense.param_groups)
        """The count of dense groups that come before the tables'."""
        self.took_proxies = False
        """Whether `dense` was given the tables' parameters, and so looks as if it trains them."""
        self._dense_groups: list[ParamGroup] = []
        self.shown, self.built = list(self.of_tables), list(self.of_tables)
        """`param_groups`, which a program may edit, and what it held when it was last built."""
        self.current()

    def current(self) -> list[ParamGroup]:
        """The dense optimizer may have been loaded or given more, and this list may be edited."""
        if not _same(self.shown, self.built):
            self.replace(list(self.shown))
        dense = [] if self._dense is None else self._dense.param_groups
        if not _same(dense, self._dense_groups):
            self._drop_proxies()
            self._build()
        return self.shown

    def _build(self) -> None:
        self._dense_groups = dense = [] if self._dense is None else list(self._dense.param_groups)
        self.built = [*dense[: self.tables_at], *self.of_tables, *dense[self.tables_at :]]
        self.shown[:] = self.built
        self.note_sizes([parameter for group in dense for parameter in group["params"]])

    def note_sizes(self, dense: Iterable[Tensor]) -> None:
        sizes = {each.numel() for each in dense if not torch.nn.parameter.is_lazy(each)}
        for each in self._tables:
            each.accumulator.dense_sizes.update(sizes)

    def _drop_proxies(self) -> None:
        """`dense` is usually built from all of a model's parameters."""
        if self._dense is None:
            return
        for group in self._dense.param_groups:
            for proxy in (p for p in group["params"] if isinstance(p, ProxyParameter)):
                if proxy.tables not in self._tables:
                    raise ValueError(
                        f"dense has the parameter of the tables {proxy.table_set.names}, which are "
                        "not in model; pass a model that holds them, or build dense from "
                        "heterps.dense_parameters"
                    )
                self.took_proxies = True
                if all(isinstance(each, ProxyParameter) for each in group["params"]):
                    self._require_no_settings(group, proxy)
            kept = [not isinstance(parameter, ProxyParameter) for parameter in group["params"]]
            for key in {"params", "param_names"} & group.keys():
                group[key][:] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
        for proxy in [p for p in self._dense.state if isinstance(p, ProxyParameter)]:
            del self._dense.state[proxy]

    def _require_no_settings(self, dense_group: ParamGroup, proxy: ProxyParameter) -> None:
        """A dense group that is for tables alone, with settings of its own, would be ignored."""
        assert self._dense is not None
        for group in (each for each in self.of_tables if each["name"] in proxy.table_set.names):
            for key in group.keys() & self._dense.defaults.keys():
                if _plain(dense_group[key]) not in (_plain(self._dense.defaults[key]), group[key]):
                    raise ValueError(
                        f"dense has a group with {key}={dense_group[key]} for table "
                        f"{group['name']!r}, whose rule has {group[key]}; give the rule that "
                        "setting, or set it in the table's group of this optimizer"
                    )

    def split(self, groups: Sequence[ParamGroup]) -> tuple[list[ParamGroup], list[ParamGroup], int]:
        """The dense ones, the tables', and the place of those. Each table must have one."""
        names = [group["name"] for group in self.of_tables]
        chosen = list(map(is_table_group, groups))
        if not any(chosen):  # Version 0.1.0 saved them with no rule, after the dense ones.
            chosen = [at >= len(self._dense_groups) for at in range(len(groups))]
        dense = [group for group, is_table in zip(groups, chosen, strict=True) if not is_table]
        tables = [group for group, is_table in zip(groups, chosen, strict=True) if is_table]
        if sorted(given := [str(group.get("name")) for group in tables]) != sorted(names):
            raise ValueError(
                f"there are groups for the tables {given}, and this optimizer has {names}; build "
                "it as it was when saved. To add or drop tables, use heterps.load with strict=False"
            )
        if dense and self._dense is None:
            raise ValueError(
                f"there are {len(dense)} dense groups besides the groups for the tables {names}, "
                "and no dense optimizer; pass dense="
            )
        return dense, tables, chosen.index(True)

    def check_settings(self, given: Sequence[ParamGroup]) -> None:
        by_name = {group["name"]: group for group in given}
        for each in self.by_engine:
            for group in each.groups:
                rule = each.tables.accumulator.engine.shards[group["name"]].table.rule
                rule_from(group | by_name[group["name"]], rule)

    def take_settings(self, given: Sequence[ParamGroup], tables_at: int) -> None:
        """The tables' groups stay the same objects, with their parameters."""
        by_name = {group["name"]: group for group in given}
        for group in self.of_tables:
            if (other := by_name[group["name"]]) is not group:
                group.update(copy.deepcopy({k: v for k, v in other.items() if k != "params"}))
        self.tables_at = tables_at
        self._drop_proxies()
        self._build()

    def replace(self, groups: Sequence[ParamGroup]) -> None:
        self.shown[:] = self.built
        dense, tables, tables_at = self.split(groups)
        if self._dense is not None:
            self._dense.param_groups = dense
        self.take_settings(tables, tables_at)


def _same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
