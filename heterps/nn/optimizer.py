"""One optimizer for a model's tables and its dense parameters."""

import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.distributed import is_initialized
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from heterps.comm.job.watchdog import name_ranks
from heterps.engine.engine import Engine, collective_guard, local_guard
from heterps.errors import CapacityError, StateError
from heterps.nn.clipping import by_mesh, largest_norm, step_unless, total_norm
from heterps.nn.modules import TableModule, shared_tables_of
from heterps.nn.param_groups import ParamGroup, ParamGroups, check_schedule, renumbered
from heterps.nn.proxy import ProxyParameter
from heterps.nn.replay_check import prepare_replay
from heterps.nn.shared_tables import SharedTables
from heterps.table.checks import real_number
from heterps.table.config import distinct_names
from heterps.table.context import in_turn
from heterps.table.group import locate_together

T = TypeVar("T")


def _require_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass the module, not its parameters")


def dense_parameters(model: torch.nn.Module) -> Iterator[torch.nn.Parameter]:
    """The model's parameters, without those that stand for its tables.

    Args:
        model: Any module. It need hold no table.

    Returns:
        An iterator, in the order of `model.parameters()`.

    Example:
        >>> penalty = sum(weight.square().sum() for weight in heterps.dense_parameters(model))
    """
    _require_module(model)
    return (each for each in model.parameters() if not isinstance(each, ProxyParameter))


def _shared_tables(model: torch.nn.Module) -> list[SharedTables]:
    _require_module(model)
    modules = (module for module in model.modules() if isinstance(module, TableModule))
    if not (found := list(dict.fromkeys(map(shared_tables_of, modules)))):
        raise ValueError("model holds no heterps embedding module; use its torch optimizer alone")
    names = [name for tables in found for name in tables.accumulator.engine.shards]
    distinct_names("the model's tables", names)
    return found


def _check_dense(dense: object) -> None:
    if not isinstance(dense, torch.optim.Optimizer | None) or isinstance(dense, Optimizer):
        raise TypeError(f"dense is a {type(dense).__name__}; pass a torch optimizer, or None")
    if isinstance(dense, torch.optim.LBFGS):
        raise TypeError("dense is an LBFGS, which repeats backward() within a step; use another")
    if dense is not None and any(group.get("maximize") for group in dense.param_groups):
        raise ValueError("dense has maximize=True, and tables only descend; negate the loss")


class _Stepper:
    """The state of an Optimizer's steps. Lightning's wrapper would hide attributes that change."""

    def __init__(self, tables: list[SharedTables], dense: torch.optim.Optimizer | None) -> None:
        self._tables, self._dense, self.groups = tables, dense, ParamGroups(tables, dense)
        self.accumulators = [each.accumulator for each in tables]
        self._token = object()
        self._skip: tuple[Tensor, list[int]] | None = None
        if dense is not None and self.groups.took_proxies:
            hook = dense.register_step_pre_hook(functools.partial(_check_caller, weakref.ref(self)))
            weakref.finalize(self, hook.remove)
        self._follow_engines()
        for each in tables:
            each.followers.add(self._follow_engines)

    def _follow_engines(self) -> None:
        self.engines = engines = [accumulator.engine for accumulator in self.accumulators]
        self._guard = collective_guard(engines, [each.lock for each in self.accumulators])
        self.local_guard = local_guard(engines)
        self._between_nodes = [engine for engine in engines if engine.router.crosses_nodes]
        budgets = [engine.context.budget for engine in engines]
        self._sharing = [
            accumulator
            for accumulator, budget in zip(self.accumulators, budgets, strict=True)
            if budget is not None and budgets.count(budget) > 1
        ]

    def together(self, call: Callable[[], T]) -> T:
        for tables in self._tables:
            engine = tables.accumulator.engine
            if engine.awaits_ranks and (engine.communicator or is_initialized()):
                tables.join()
        return in_turn(self._guard, call)

    def _discards(self) -> list[int]:
        return [accumulator.discards for accumulator in self.accumulators]

    def clip(self, max_norm: float) -> Tensor:
        for tables in self._tables:
            tables.join()
        parameters = [
            each
            for group in self.groups.current()
            for each in group["params"]
            if not isinstance(each, ProxyParameter)
            or each.tables.accumulator.has_gradient(each.table_set)
        ]
        with torch.no_grad():
            norm = total_norm(parameters, self.engines[0].device)
            for accumulator in self.accumulators:
                norm = largest_norm(accumulator, norm)
            finite = norm.isfinite()
            for alike in by_mesh(parameters):
                torch.nn.utils.clip_grads_with_norm_(alike, max_norm, torch.where(finite, norm, 0))
        self._skip = ~finite, self._discards()
        return norm

    def step(self) -> None:
        # A verdict on gradients that have since been discarded no longer counts.
        skip = self._skip[0] if self._skip and self._skip[1] == self._discards() else None
        shown, built = self.groups.shown, self.groups.built
        if len(shown) != len(built) or not all(map(operator.is_, shown, built)):
            self.groups.current()
        for groups, engine in zip(self.groups.by_engine, self.engines, strict=True):
            if groups.tables.last_optimizer is not self._token:
                self._take_over(groups.tables)
                groups.take_charge()
            if groups.written or groups.mutable or groups.rule_changes != engine.rule_changes:
                groups.synchronize()
        for accumulator in self.accumulators:
            accumulator.prepare(skip)
        if self._sharing:  # One's preparation may have taken the slots of another's rows.
            widest = max((each.engine for each in self._sharing), key=lambda e: e.place[1])
            with widest.router.together("step()"):
                locate_together([target for each in self._sharing for target in each.targets])
        if self._between_nodes and self._between_nodes[0].backend.runtime.capturing():
            skip = self._apply_in_graph(skip)
        else:
            for accumulator in self.accumulators:
                accumulator.apply()
        # It comes second, since it may write to a .grad that shares memory with a recorded one.
        if self._dense is not None:
            self._dense.step() if skip is None else step_unless(skip, self._dense)
        for accumulator in self.accumulators:
            accumulator.warn()

    def _apply_in_graph(self, skip: Tensor | None) -> Tensor:
        """A replay that has left keys out has only wrong gradients. Returns the dense `skip`."""
        faults = (engine.context.fault.is_set() for engine in self._between_nodes)
        is_wrong = functools.reduce(torch.logical_or, faults)
        for accumulator in self.accumulators:
            fault = accumulator.engine.context.fault
            with fault.stopped_if(is_wrong):
                accumulator.apply()
            is_wrong = is_wrong | fault.is_set()  # A peer may have been lost meanwhile.
        return is_wrong if skip is None else skip | is_wrong

    def check_dense_step(self) -> None:
        """Within `step`, the tables' gradients have been used up by then."""
        if any(each.has_gradient(tables) for each in self.accumulators for tables in each.sets):
            raise StateError(
                "the dense optimizer was stepped by itself, which does not train the tables; step "
                "the heterps.Optimizer, or build dense from heterps.dense_parameters(model)"
            )

    def _take_over(self, tables: SharedTables) -> None:
        if spent := [name for each in tables.accumulator.spent_sets for name in each.names]:
            raise StateError(
                f"another heterps.Optimizer has just used up the gradients of the tables {spent}; "
                "give each table, with all that share= joins it to, one optimizer"
            )
        tables.last_optimizer = self._token

    def prepare_replay(self) -> list[int]:
        """Returns the ranks whose keys do not fit the graph."""
        over: set[int] = set()
        for engine, groups in zip(self.engines, self.groups.by_engine, strict=True):
            over.update(prepare_replay(engine, groups.tables.replay_checks, groups.synchronize))
        for engine in () if over else self.engines:
            engine.context.lock.expect_replay()
        return sorted(over)


def _check_caller(stepper: "weakref.ref[_Stepper]", *_: object) -> None:
    if (alive := stepper()) is not None:
        alive.check_dense_step()


class Optimizer(torch.optim.Optimizer):
    """Updates every heterps table in `model`, and steps the optional `dense` optimizer.

    Its groups are the dense optimizer's own, then one for each table, and then any that are added.
    A table's group has its `name`, and holds and obeys every setting of its rule. `step()` uses up
    the tables' recorded gradients. Other threads and signal handlers find all of the tables and the
    dense parameters as they were before a step, or as they are after it.

    Args:
        model: A module that holds heterps modules, or one of those.
        dense: A torch optimizer. The tables' parameters are taken out of it.

    Example:
        >>> optimizer = heterps.Optimizer(model, dense=torch.optim.Adam(model.parameters()))
        >>> model(batch).sum().backward()
        >>> optimizer.step()
    """

    def __init__(self, model: torch.nn.Module, dense: torch.optim.Optimizer | None = None) -> None:
        _check_dense(dense)
        self.dense = dense
        self._stepper = _Stepper(_shared_tables(model), dense)
        self._stepper.groups.note_sizes(dense_parameters(model))
        self.defaults = {"betas": (0.9, 0.999)} if dense is None else dict(dense.defaults)
        # This gives it torch's hooks. torch's constructor would also replace the groups and state.
        self.__setstate__({})

    @property
    def param_groups(self) -> list[ParamGroup]:
        return self._stepper.groups.current()

    @param_groups.setter
    def param_groups(self, groups: list[ParamGroup]) -> None:
        self._stepper.groups.replace(list(groups))

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        return defaultdict(dict) if self.dense is None else self.dense.state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        if self.dense is not None:
            self.dense.state = state

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Adds a group of dense parameters, as the last of `param_groups`."""
        if self.dense is None:
            raise ValueError("there is no dense optimizer to add the group to; pass dense=")
        self._stepper.groups.current()
        self.dense.add_param_group(param_group)
        if proxies := [p for p in param_group["params"] if isinstance(p, ProxyParameter)]:
            self.dense.param_groups.pop()
            raise ValueError(
                f"the group has the parameter of the tables {proxies[0].table_set.names}; add "
                "heterps.dense_parameters(module). Each table has had a group of its own since "
                "the Optimizer was built, so build another for new ones"
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        for accumulator in self._stepper.accumulators:
            accumulator.discard()
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    @torch.compiler.disable
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips the dense and sparse gradients together, and returns their L2 norm before that.

        If the norm is not finite, the next `step()` changes nothing.
        """
        return self._stepper.clip(
            max_norm if max_norm == torch.inf else real_number("max_norm", max_norm, 0)
        )

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps `step` with this. Its own wrapper takes as long as a small update, so that
        runs only for a profiler or a hook."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: "Optimizer", *arguments: Any, **named: Any) -> Any:
            is_observed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or _profiler_enabled()
            )
            return (observed if is_observed else func)(self, *arguments, **named)

        return cast(Callable[..., Any], torch.compiler.disable(step))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._stepper.together(self._stepper.step)
        return loss

    def prepare_replay(self, *, strict: bool = True) -> bool:
        """Call before each replay of a CUDA graph that holds a step, once its inputs are in place.

        It raises errors that earlier replays flagged, uploads the tables' rates, and grows them.
        Between nodes, it also checks that the batch's keys fit the graph's all-to-all calls. That
        waits for the GPU, unless the batch has been prefetched.

        Args:
            strict: Whether a batch that does not fit raises CapacityError, on all ranks.

        Returns:
            Whether to replay, alike on all ranks. If not, take this batch's step without the graph.

        Example:
            >>> if optimizer.prepare_replay(strict=False):
            ...     graph.replay()
            ... else:
            ...     step()
        """
        over = self._stepper.together(self._stepper.prepare_replay)
        if over and strict:
            raise CapacityError(
                f"in this batch, {name_ranks(over)} would send more keys to another node than the "
                "graph has room for. Nothing has changed; take this step without the graph, as in "
                "`graph.replay() if optimizer.prepare_replay(strict=False) else step()`"
            )
        return not over

    def state_dict(self) -> dict[str, Any]:
        """The dense optimizer's state and the tables' groups. Rule state is saved with the rows."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        groups = self._stepper.groups
        with self._stepper.local_guard:
            groups.current()
            for each in groups.by_engine:
                each.synchronize()
            state = self.dense.state_dict() if self.dense else {"state": {}, "param_groups": []}
            tables = [{**g, "params": [object() for _ in g["params"]]} for g in groups.of_tables]
        dense, at = state["param_groups"], groups.tables_at
        state = renumbered(state, [*dense[:at], *tables, *dense[at:]])
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state = state if (changed := post_hook(self, state)) is None else changed
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the dense state, and every group's settings. Tables are matched by name."""
        state, groups = state_dict.copy(), self._stepper.groups
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state = state if (changed := pre_hook(self, state)) is None else changed
        with self._stepper.local_guard:
            groups.current()
            dense, tables, tables_at = groups.split(state["param_groups"])
            groups.check_settings(tables)
            check_schedule(tables, groups.of_tables)
            if self.dense is not None:
                self.dense.load_state_dict(renumbered(state, dense))
            groups.take_settings(tables, tables_at)
            for each in groups.by_engine:
                each.forget()
                each.synchronize()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a heterps.Optimizer cannot be pickled or copied; use its state_dict()")


def engines_of(optimizer: Optimizer) -> list[Engine]:
    return optimizer._stepper.engines  # noqa: SLF001


def check_groups(optimizer: Optimizer, groups: Sequence[ParamGroup]) -> None:
    """Raises ValueError or TypeError unless each of its tables can take its group of these."""
    optimizer._stepper.groups.check_settings(groups)  # noqa: SLF001
