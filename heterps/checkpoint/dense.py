"""The state of a model's dense half, and of its optimizer."""

import itertools
import operator
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from heterps.checkpoint.files import unknown
from heterps.errors import CheckpointError
from heterps.nn.optimizer import Optimizer, check_groups
from heterps.nn.param_groups import check_schedule, is_table_group, renumbered
from heterps.paths import AnyPath
from heterps.table.checks import real_number

State = dict[str, Any]

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; pass a heterps.Optimizer")


def _is_sharded(value: object) -> bool:
    return hasattr(value, "full_tensor")


def gathered(value: Any, keep: bool) -> Any:
    """With whole tensors on the host, or else None, for those that FSDP2 has sharded.

    All ranks call it. A device holds one whole tensor at a time.
    """
    if type(value) is dict:
        return {key: gathered(item, keep) for key, item in value.items()}
    if not _is_sharded(value):
        return value
    whole = value.full_tensor()
    return whole.cpu() if keep else None


def _sharded_like(live: Any, saved: Any) -> Any:
    if not _is_sharded(live) or not isinstance(saved, Tensor) or saved.shape != live.shape:
        return saved
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None)


def _placed_like(live: State, saved: State) -> State:
    """A group. A CUDA graph follows a rate only if that is a tensor on the device."""

    def placed(own: object, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(own.device if isinstance(own, Tensor) else "cpu", copy=True)

    return {key: placed(live.get(key), value) for key, value in saved.items()}


def _listed(names: set[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:4])) + " and more" * (len(names) > 4)


def require_same_names(path: AnyPath, what: str, saved: set[str], live: set[str]) -> None:
    for names, problem in ((live - saved, "lacks the model's"), (saved - live, "has the unknown")):
        if names:
            raise CheckpointError(
                f"{path} {problem} {what} {_listed(names)}; build the model as it was when saved, "
                "or pass strict=False to load what the two have in common"
            )


class DenseModel:
    """Its names leave out those of DDP's and torch.compile's wrappers.

    Within `CheckpointTarget.exclusively`, heterps's modules leave their rows out of the state.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._live = module.state_dict()
        wrapped = {
            f"{name}.module".lstrip(".")
            for name, each in module.named_modules(remove_duplicate=False)
            if isinstance(each, _PARALLEL)
        }

        def plain(name: str) -> str:
            parts = name.split(".")
            return ".".join(
                part
                for at, part in enumerate(parts)
                if part != "_orig_mod" and ".".join(parts[: at + 1]) not in wrapped
            )

        self._names = {plain(name): name for name in self._live}

    def state(self) -> State:
        return {plain: self._live[name] for plain, name in self._names.items()}

    def check(self, path: AnyPath, saved: Any, strict: bool) -> None:
        if not isinstance(saved, dict) or not all(isinstance(name, str) for name in saved):
            raise unknown(path, "holds no state_dict")
        if strict:
            require_same_names(path, "dense state", set(saved), set(self._names))
        for name, live in self.state().items():
            if (
                name not in saved
                or not isinstance(live, Tensor)
                or torch.nn.parameter.is_lazy(live)
                or name.rpartition(".")[2] == "_extra_state"  # Its module may take any shape.
            ):
                continue
            shape = list(saved[name].shape) if isinstance(saved[name], Tensor) else None
            if shape != list(live.shape):
                raise CheckpointError(
                    f"{path} has {name!r} with the shape {shape}, and the model has "
                    f"{list(live.shape)}; build the model as it was when saved"
                )

    def restore(self, saved: State) -> None:
        state: Any = OrderedDict(
            (name, _sharded_like(self._live[name], saved[plain]))
            for plain, name in self._names.items()
            if plain in saved
        )
        state._metadata = getattr(self._live, "_metadata", None)
        self._module.load_state_dict(state, strict=False)


def _is_optimizer_state(saved: Any) -> bool:
    try:
        for name, group in saved["tables"].items():
            real_number("lr", float(group["lr"]), 0)
            if group["name"] != name or "betas" not in group:
                return False
        count = sum(len(group["params"]) for group in saved["param_groups"])
        return (
            "kind" in saved
            and type(saved.get("tables_at", 0)) is int
            and all(
                0 <= number < count and isinstance(entry, dict)
                for number, entry in saved["state"].items()
                if isinstance(number, int)
            )
        )
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError):
        return False


def _table_groups(live: State, saved: State) -> list[State]:
    """A table that is new keeps its own."""
    return [saved["tables"].get(name, group) for name, group in live["tables"].items()]


class DenseOptimizer:
    """The state is torch's, with the tables' groups kept apart and by name."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._dense = optimizer.dense if isinstance(optimizer, Optimizer) else optimizer
        self._kind = None if self._dense is None else type(self._dense).__name__

    def state(self) -> State:
        state = self._optimizer.state_dict()
        groups, is_ours = state["param_groups"], isinstance(self._optimizer, Optimizer)
        chosen = [is_ours and is_table_group(group) for group in groups]
        tables = {g["name"]: {**g, "params": []} for g in itertools.compress(groups, chosen)}
        dense = list(itertools.compress(groups, map(operator.not_, chosen)))
        state = {**renumbered(state, dense), "tables": tables, "kind": self._kind}
        if tables and not chosen[-1]:  # A scheduler's state follows the order of the groups.
            state["tables_at"] = chosen.index(True)
        return state

    def check(self, path: AnyPath, saved: Any) -> None:
        if not _is_optimizer_state(saved):
            raise unknown(path, "holds no optimizer's state")

        def shape(state: State) -> str:
            return (
                f"{state['kind']} over {[len(group['params']) for group in state['param_groups']]}"
            )

        if (in_file := shape(saved)) != (in_model := shape(live := self.state())):
            raise CheckpointError(
                f"{path} has the dense optimizer {in_file} parameters, and this one is {in_model}; "
                "build it as it was when saved, or load with no optimizer"
            )
        try:
            if isinstance(self._optimizer, Optimizer):
                check_groups(self._optimizer, _table_groups(live, saved))
            check_schedule(list(saved["tables"].values()), list(live["tables"].values()))
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"{path} does not fit this optimizer: {error}") from error

    def restore(self, saved: State) -> None:
        live = self.state()
        tables = list(map(_placed_like, live["tables"].values(), _table_groups(live, saved)))
        groups = self._dense.param_groups if self._dense else ()
        parameters = [parameter for group in groups for parameter in group["params"]]

        def owned(parameter: Tensor, value: Any) -> Any:
            """torch would keep a mapped tensor that is already on the parameter's device."""
            moves = not isinstance(value, Tensor) or (value.dim() and parameter.is_cuda)
            return _sharded_like(parameter, value if moves else value.clone())

        state = {k: value for k, value in saved.items() if k not in ("tables", "tables_at", "kind")}
        dense = list(map(_placed_like, live["param_groups"], saved["param_groups"]))
        at = saved.get("tables_at", len(dense))
        state["param_groups"] = [*dense[:at], *tables, *dense[at:]]
        # Some optimizers also keep state that is of no parameter, under a name.
        named = {key: entry for key, entry in saved["state"].items() if not isinstance(key, int)}
        state["state"] = _placed_like(live["state"], named) | {
            number: {key: owned(parameters[number], value) for key, value in entry.items()}
            for number, entry in saved["state"].items()
            if isinstance(number, int)
        }
        self._optimizer.load_state_dict(state)
