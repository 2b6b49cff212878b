"""One optimizer for a model's tables and its dense parameters."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from heterps.engine.engine import Engine, collective_guard, local_guard
from heterps.nn.modules import TableModule, proxy_of
from heterps.nn.proxy import ProxyParameter
from heterps.table.checks import real_number
from heterps.table.config import distinct_names
from heterps.table.context import in_turn
from heterps.table.group import locate_together
from heterps.table.rules import scheduled

ParamGroup = dict[str, Any]

_scheduled = itemgetter("lr", "betas")


class _TableRates:
    """The parameter groups of one engine's tables, which schedulers write. One holds the proxy."""

    def __init__(self, proxy: ProxyParameter) -> None:
        self._engine = engine = proxy.accumulator.engine
        self.groups: list[ParamGroup] = [
            {
                "params": [proxy] if number == 0 else [],
                "name": name,
                "lr": shard.table.rule.lr,
                # OneCycleLR wants betas in every group. A rule with none ignores them.
                "betas": tuple(getattr(shard.table.rule, "betas", (0.9, 0.999))),
            }
            for number, (name, shard) in enumerate(engine.shards.items())
        ]
        self._remember()

    def _remember(self) -> None:
        """A rate may be a tensor, and betas a list, which schedulers change in place."""
        self._seen: list[tuple[float | None, object]] = [
            (float(lr), copy.copy(betas)) for lr, betas in map(_scheduled, self.groups)
        ]
        self._rule_changes = self._engine.rule_changes

    def forget(self) -> None:
        """Makes the groups' values count as changed."""
        self._seen = [(None, None)] * len(self.groups)

    def synchronize(self) -> None:
        """A changed group sets its table's rule; any other group follows its table's."""
        engine = self._engine
        if engine.backend.runtime.capturing():  # Each replay would restore the rates of now.
            return
        now = list(map(_scheduled, self.groups))
        if now == self._seen and engine.rule_changes == self._rule_changes:
            return
        changed = {}
        for group, (seen, _) in zip(self.groups, self._seen, strict=True):
            lr, rule = float(group["lr"]), engine.shards[group["name"]].table.rule
            if lr == seen != rule.lr:
                group["lr"] = lr = rule.lr
            changed[group["name"]] = scheduled(rule, lr, group["betas"])
        engine.set_rules(changed)
        self._remember()


def _by_mesh(parameters: Sequence[Tensor]) -> list[list[Any]]:
    """torch cannot take plain tensors and those of two device meshes in one call."""
    groups: dict[Hashable, list[Tensor]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(groups.values())


def _total_norm(parameters: Sequence[Tensor], device: torch.device) -> Tensor:
    """`device` is for the result if there is no gradient."""
    norms: list[Any] = [
        torch.nn.utils.get_total_norm([parameter.grad for parameter in group])
        for group in _by_mesh(parameters)
    ]
    norms = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
    if len(norms) > 1:
        return torch.nn.utils.get_total_norm(norms)
    return norms[0] if norms else torch.zeros((), device=device)


def _step_unless(skip: Tensor, dense: Any) -> None:
    """A dense optimizer's step that a flag on the device can cancel."""
    if getattr(dense, "_step_supports_amp_scaling", False):
        # Fused optimizers read the flag on the device, as they do for GradScaler.
        dense.grad_scale, dense.found_inf = None, skip.float()
        try:
            dense.step()
        finally:
            del dense.grad_scale, dense.found_inf
    elif skip.is_cuda and torch.cuda.is_current_stream_capturing():
        _step_and_undo(skip, dense)
    elif not skip:
        dense.step()


def _step_and_undo(skip: Tensor, dense: torch.optim.Optimizer) -> None:
    """A graph cannot branch, so it takes the step and then puts the old values back."""
    tensors = [parameter for group in dense.param_groups for parameter in group["params"]]
    tensors += [v for state in dense.state.values() for v in state.values() if torch.is_tensor(v)]
    with torch.no_grad():
        before = [tensor.clone() for tensor in tensors]
        dense.step()
        for tensor, old in zip(tensors, before, strict=True):
            torch.where(skip, old, tensor, out=tensor)


def _proxies(model: torch.nn.Module) -> list[ProxyParameter]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass the module, not its parameters")
    found = dict.fromkeys(proxy_of(m) for m in model.modules() if isinstance(m, TableModule))
    if not found:
        raise ValueError("model holds no heterps embedding module; use its torch optimizer alone")
    if not all(isinstance(proxy, ProxyParameter) for proxy in found):
        raise ValueError(
            "an embedding module's proxy parameter has been replaced, as fully_shard(model) "
            "does; shard the dense submodules only"
        )
    names = [name for proxy in found for name in proxy.accumulator.engine.shards]
    distinct_names("the model's tables", names)
    return list(found)


def _check_dense(dense: object) -> None:
    if not isinstance(dense, torch.optim.Optimizer | None) or isinstance(dense, Optimizer):
        raise TypeError(f"dense is a {type(dense).__name__}; pass a torch optimizer, or None")
    if isinstance(dense, torch.optim.LBFGS):
        raise TypeError("dense is an LBFGS, which repeats backward() within a step; use another")


def _drop_proxies(dense: torch.optim.Optimizer) -> None:
    """In the dense optimizer, a proxy would be unscaled and clipped twice."""
    for group in dense.param_groups:
        kept = [not isinstance(parameter, ProxyParameter) for parameter in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key][:] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
    for proxy in [parameter for parameter in dense.state if isinstance(parameter, ProxyParameter)]:
        del dense.state[proxy]


class Optimizer(torch.optim.Optimizer):
    """Updates every heterps table in `model`, and steps the optional `dense` optimizer.

    Its groups are the dense optimizer's own, then one for each table, with its `name`. `step()`
    uses up the tables' recorded gradients. Other threads and signal handlers find all of the tables
    and the dense parameters as they were before a step, or as they are after it.

    Example:
        >>> optimizer = heterps.Optimizer(model, dense=torch.optim.Adam(model.parameters()))
        >>> model(batch).sum().backward()
        >>> optimizer.step()
    """

    def __init__(self, model: torch.nn.Module, dense: torch.optim.Optimizer | None = None) -> None:
        _check_dense(dense)
        proxies = _proxies(model)
        self._accumulators = [proxy.accumulator for proxy in proxies]
        engines = [accumulator.engine for accumulator in self._accumulators]
        self._guard = collective_guard(
            engines, [accumulator.lock for accumulator in self._accumulators]
        )
        self._local_guard = local_guard(engines)
        budgets = [engine.context.budget for engine in engines]
        self._sharing = [
            accumulator
            for accumulator, budget in zip(self._accumulators, budgets, strict=True)
            if budget is not None and budgets.count(budget) > 1
        ]
        self._tables = [_TableRates(proxy) for proxy in proxies]
        self._table_groups = [group for tables in self._tables for group in tables.groups]
        self._skip: tuple[Tensor, list[int]] | None = None
        self._dense_groups = 0
        self.dense: torch.optim.Optimizer | None = None
        super().__init__(self._table_groups, {})
        self.dense = dense
        self.defaults = {"betas": (0.9, 0.999)} if dense is None else dict(dense.defaults)
        self._link()
        for accumulator in self._accumulators:
            accumulator.has_optimizer = True

    def _link(self) -> list[ParamGroup]:
        """The dense optimizer's groups as they are now: it may be loaded, or be given more."""
        if self.dense is None:
            return []
        if self._dense_groups != len(self.dense.param_groups):
            self._dense_groups = len(self.dense.param_groups)
            _drop_proxies(self.dense)
        return self.dense.param_groups

    @property
    def param_groups(self) -> list[ParamGroup]:
        return [*self._link(), *self._table_groups]

    @param_groups.setter
    def param_groups(self, groups: list[ParamGroup]) -> None:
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

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Adds a group to the dense optimizer."""
        if any(param_group is group for group in self._table_groups):  # From torch's constructor.
            return
        if self.dense is None:
            raise ValueError("there is no dense optimizer to add the group to; pass dense=")
        self.dense.add_param_group(param_group)
        self._link()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for accumulator in self._accumulators:
            accumulator.discard()
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    def _discards(self) -> list[int]:
        return [accumulator.discards for accumulator in self._accumulators]

    @torch.compiler.disable
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips the dense and sparse gradients together, and returns their L2 norm before that.

        If the norm is not finite, the next `step()` changes nothing.
        """
        if max_norm != torch.inf:
            max_norm = real_number("max_norm", max_norm, 0)
        parameters = [p for group in self.param_groups for p in group["params"]]
        with torch.no_grad():
            norm = _total_norm(parameters, self._accumulators[0].engine.device)
            for accumulator in self._accumulators:
                norm = accumulator.largest_norm(norm)
            finite = norm.isfinite()
            for alike in _by_mesh(parameters):
                torch.nn.utils.clip_grads_with_norm_(alike, max_norm, torch.where(finite, norm, 0))
        self._skip = ~finite, self._discards()
        return norm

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
        in_turn(self._guard, self._step)
        return loss

    def _step(self) -> None:
        # A verdict on gradients that have since been discarded no longer counts.
        skip = self._skip[0] if self._skip and self._skip[1] == self._discards() else None
        for tables in self._tables:
            tables.synchronize()
        for accumulator in self._accumulators:
            accumulator.prepare(skip)
        if self._sharing:  # One's preparation may have taken the slots of another's rows.
            widest = max(
                (each.engine for each in self._sharing), key=lambda engine: engine.place[1]
            )
            with widest.router.together("step()"):
                locate_together([target for each in self._sharing for target in each.targets])
        for accumulator in self._accumulators:
            accumulator.apply()
        # It comes second, since it may write to a .grad that shares memory with a recorded one.
        if self.dense is not None:
            self.dense.step() if skip is None else _step_unless(skip, self.dense)
        for accumulator in self._accumulators:
            accumulator.warn()

    def prepare_replay(self) -> None:
        """Call before each replay of a CUDA graph that holds a step.

        It raises errors that earlier replays flagged, uploads the tables' rates, and grows them.
        """
        in_turn(self._guard, self._prepare_replay)

    def _prepare_replay(self) -> None:
        for accumulator, tables in zip(self._accumulators, self._tables, strict=True):
            with accumulator.engine.router.together("prepare_replay()"):
                for group in accumulator.engine.groups:
                    group.prepare_replay()
                tables.synchronize()
            accumulator.engine.context.lock.expect_replay()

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


def engines_of(optimizer: Optimizer) -> list[Engine]:
    return [accumulator.engine for accumulator in optimizer._accumulators]  # noqa: SLF001
