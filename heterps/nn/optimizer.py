"""One optimizer for a model's tables and its dense parameters."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from heterps.comm.heter_comm import collective_guard, local_guard
from heterps.comm.job.thread_order import in_turn
from heterps.nn import norms
from heterps.nn.base import TableModule
from heterps.nn.dense_step import step_unless
from heterps.nn.rates import Group, TableGroups
from heterps.nn.stand_in import StandIn
from heterps.table.checks import real_number
from heterps.table.config import distinct_names
from heterps.table.plan import locate_together


def _stand_ins(model: torch.nn.Module) -> list[StandIn]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass the module, not its parameters")
    found = dict.fromkeys(m._stand_in for m in model.modules() if isinstance(m, TableModule))
    if not found:
        raise ValueError("model holds no heterps embedding module; use its torch optimizer alone")
    if not all(isinstance(stand_in, StandIn) for stand_in in found):
        raise ValueError(
            "an embedding module's stand-in parameter has been replaced, as fully_shard(model) "
            "does; shard the dense submodules only"
        )
    names = [name for stand_in in found for name in stand_in.ledger.comm._shards]
    distinct_names("the model's tables", names)
    return list(found)


def _check_dense(dense: object) -> None:
    if not isinstance(dense, torch.optim.Optimizer | None) or isinstance(dense, Optimizer):
        raise TypeError(f"dense is a {type(dense).__name__}; pass a torch optimizer, or None")
    if isinstance(dense, torch.optim.LBFGS):
        raise TypeError("dense is an LBFGS, which repeats backward() within a step; use another")


def _drop_stand_ins(dense: torch.optim.Optimizer) -> None:
    """In the dense optimizer, a stand-in would be unscaled and clipped twice."""
    for group in dense.param_groups:
        kept = [not isinstance(parameter, StandIn) for parameter in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key][:] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
    for stand_in in [parameter for parameter in dense.state if isinstance(parameter, StandIn)]:
        del dense.state[stand_in]


class Optimizer(torch.optim.Optimizer):
    """Updates every heterps table in `model`, and steps the optional `dense` optimizer.

    Its groups are the dense optimizer's own, then one for each table, with its `name`. `step()`
    uses up the tables' recorded gradients. Other threads and signal handlers find all of the tables
    and the dense parameters as they were before a step, or as they are after it.
    """

    def __init__(self, model: torch.nn.Module, dense: torch.optim.Optimizer | None = None) -> None:
        _check_dense(dense)
        stand_ins = _stand_ins(model)
        self._ledgers = [stand_in.ledger for stand_in in stand_ins]
        comms = [ledger.comm for ledger in self._ledgers]
        self._guard = collective_guard(comms, [ledger.lock for ledger in self._ledgers])
        self._local_guard = local_guard(comms)
        budgets = [comm._site.budget for comm in comms]
        self._sharing = [
            ledger
            for ledger, budget in zip(self._ledgers, budgets, strict=True)
            if budget is not None and budgets.count(budget) > 1
        ]
        self._tables = [TableGroups(stand_in) for stand_in in stand_ins]
        self._table_groups = [group for tables in self._tables for group in tables.groups]
        self._skip: tuple[Tensor, list[int]] | None = None
        self._dense_groups = 0
        self.dense: torch.optim.Optimizer | None = None
        super().__init__(self._table_groups, {})
        self.dense = dense
        self.defaults = {"betas": (0.9, 0.999)} if dense is None else dict(dense.defaults)
        self._link()
        for ledger in self._ledgers:
            ledger.has_optimizer = True

    def _link(self) -> list[Group]:
        """The dense optimizer's groups as they are now: it may be loaded, or be given more."""
        if self.dense is None:
            return []
        if self._dense_groups != len(self.dense.param_groups):
            self._dense_groups = len(self.dense.param_groups)
            _drop_stand_ins(self.dense)
        return self.dense.param_groups

    @property
    def param_groups(self) -> list[Group]:
        return [*self._link(), *self._table_groups]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if self.dense is not None:
            tables = set(map(id, self._table_groups))
            self.dense.param_groups = [group for group in groups if id(group) not in tables]

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        return defaultdict(dict) if self.dense is None else self.dense.state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if self.dense is not None:
            self.dense.state = state

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group to the dense optimizer."""
        if any(param_group is group for group in self._table_groups):  # From torch's constructor.
            return
        if self.dense is None:
            raise ValueError("there is no dense optimizer to add the group to; pass dense=")
        self.dense.add_param_group(param_group)
        self._link()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for ledger in self._ledgers:
            ledger.discard()
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    def _discards(self) -> list[int]:
        return [ledger.discards for ledger in self._ledgers]

    @torch.compiler.disable
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips the dense and sparse gradients together, and returns their L2 norm before that.

        If the norm is not finite, the next `step()` changes nothing.
        """
        if max_norm != torch.inf:
            max_norm = real_number("max_norm", max_norm, 0)
        parameters = [p for group in self.param_groups for p in group["params"]]
        with torch.no_grad():
            norm = norms.total_norm(parameters, self._ledgers[0].comm.device)
            for ledger in self._ledgers:
                norm = ledger.agree_on(norm)
            finite = norm.isfinite()
            norms.clip(parameters, max_norm, torch.where(finite, norm, 0))
        self._skip = ~finite, self._discards()
        return norm

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        in_turn(self._guard, self._step)
        return loss

    def _step(self) -> None:
        # A verdict on gradients that have since been discarded no longer counts.
        skip = self._skip[0] if self._skip and self._skip[1] == self._discards() else None
        for tables in self._tables:
            tables.synchronize()
        factors = [ledger.prepare(skip) for ledger in self._ledgers]
        if self._sharing:  # One's preparation may have taken the frames of another's rows.
            spread = max(self._sharing, key=lambda ledger: ledger.comm._place[1])
            with spread.comm._together("step()"):
                locate_together([target for its in self._sharing for target in its.targets])
        for ledger, factor in zip(self._ledgers, factors, strict=True):
            ledger.apply(factor)
        # It comes second, since it may write to a .grad that shares memory with a recorded one.
        if self.dense is not None:
            self.dense.step() if skip is None else step_unless(skip, self.dense)
        for ledger in self._ledgers:
            for store in ledger.comm._stores:
                store.warn()

    def prepare_replay(self) -> None:
        """Call before each replay of a CUDA graph that holds a step.

        It raises errors that earlier replays flagged, uploads the tables' rates, and grows them.
        """
        in_turn(self._guard, self._prepare_replay)

    def _prepare_replay(self) -> None:
        for ledger, tables in zip(self._ledgers, self._tables, strict=True):
            with ledger.comm._together("prepare_replay()"):
                for store in ledger.comm._stores:
                    store.prepare_replay()
                tables.synchronize()
            ledger.comm._site.lock.expect_replay()

    def state_dict(self) -> dict[str, Any]:
        """The dense optimizer's state and the tables' groups. Rule state is saved with the rows."""
        with self._local_guard:
            for tables in self._tables:
                tables.synchronize()
            state = (
                {"state": {}, "param_groups": []} if self.dense is None else self.dense.state_dict()
            )
            groups = [{**group, "params": []} for group in self._table_groups]
            return {**state, "param_groups": [*state["param_groups"], *groups]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        count = len(self._link())
        dense_groups = state_dict["param_groups"][:count]
        saved = {group.get("name"): group for group in state_dict["param_groups"][count:]}
        names = [group["name"] for group in self._table_groups]
        if set(saved) != set(names):
            raise ValueError(
                f"state_dict has groups for the tables {list(saved)} after {count} dense ones, "
                f"and this optimizer has {names}; build it as it was when saved"
            )
        with self._local_guard:
            if self.dense is not None:
                self.dense.load_state_dict({**state_dict, "param_groups": dense_groups})
            for group in self._table_groups:
                group.update(saved[group["name"]], params=group["params"])
            for tables in self._tables:
                tables.forget()
                tables.synchronize()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a heterps.Optimizer cannot be pickled or copied; use its state_dict()")
