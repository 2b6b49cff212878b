"""Copies a model with other modules in place of its tables, and without what only trains it."""

import copy
import functools
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from heterps.comm.heter_comm import HeterComm
from heterps.errors import StateError
from heterps.nn.guarded import Guarded
from heterps.nn.modules import TableModule
from heterps.nn.outputs import PooledOutput, UnpooledOutput

_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# These lead to the live tables, so the copy has None in their place.
_LEFT_OUT = (
    Guarded,
    HeterComm,
    PooledOutput,
    UnpooledOutput,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
)
# So it has for what `Module.compile()` and Lightning attach to a module.
_ATTACHED = ("_compiled_call_impl", "_trainer", "_fabric")
_FSDP_PACKAGES = ("torch.distributed.fsdp", "torch.distributed._composable")
_FSDP_ATTRIBUTES = ("__composable_api", "_is_fsdp_managed_module", "_fsdp_use_orig_params")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_TABLE_ATTRIBUTES = {"_configs", "_graph_handle", "_lookup", "_output_dtype", "_tables"}


def with_stand_ins(
    model: nn.Module,
    stand_in: Callable[[TableModule], nn.Module],
    copy_tensor: Callable[[Tensor], Tensor],
) -> nn.Module:
    """A copy of the model without DDP, FSDP2 and `torch.compile`. It only reads the
    model, and calls no other rank.

    Modules are copied, and so are the containers, methods, closures and objects that lead to one.
    Other objects, such as a process group, are shared.

    Args:
        model: Any module, which may itself be a table module.
        stand_in: Called once for each table module, and returns a new module. That then gets the
            table module's hooks and attributes, and whatever a user's subclass adds: its
            `super().forward` is the stand-in's.
        copy_tensor: Called once for each dense tensor, which under FSDP2 may be a DTensor. It may
            return what it is given.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch module")
    copied: nn.Module = _Copier(stand_in, copy_tensor).copy(model)
    return copied


def _is_from_fsdp(value: object) -> bool:
    """Of a class, a hook, or a method that it has wrapped."""
    if isinstance(value, nn.Module) or not callable(value):
        return False
    homes = getattr(value, "__module__", ""), getattr(value, "__globals__", {}).get("__name__")
    return any(str(home).startswith(_FSDP_PACKAGES) for home in homes)


def _leads_to_model(value: object) -> bool:
    return any(map(_is_of_model, tree_leaves(value)))


def _is_of_model(value: object) -> bool:
    if isinstance(value, types.MethodType):
        value = value.__self__
    elif type(value) is weakref.ref:
        value = value()
    return isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.requires_grad)


def _is_ours(definition: object) -> bool:
    return definition.__module__.startswith("heterps.nn.")


@functools.cache
def _rebased(subclass: type, stand_in: type) -> type:
    """A user's subclass of a table module, with the stand-in's classes in place of heterps's."""
    first = next(at for at, kind in enumerate(subclass.__mro__) if _is_ours(kind))
    order = [
        *subclass.__mro__[:first],
        *(kind for kind in stand_in.__mro__ if kind not in subclass.__mro__),
        *(kind for kind in subclass.__mro__[first:] if not _is_ours(kind)),
    ]

    class Rebased(type):
        def mro(cls) -> list[type]:
            return [cls, *order]

    def reduce(self: nn.Module, _: int) -> tuple[object, ...]:
        return _new_rebased, (subclass, stand_in), self.__getstate__()

    return Rebased(subclass.__name__, (stand_in,), {"__reduce_ex__": reduce})


def _new_rebased(subclass: type, stand_in: type) -> object:
    return object.__new__(_rebased(subclass, stand_in))


class _Copier:
    def __init__(
        self, stand_in: Callable[[TableModule], nn.Module], copy_tensor: Callable[[Tensor], Tensor]
    ) -> None:
        self._stand_in, self._copy_tensor = stand_in, copy_tensor
        self._done: dict[int, tuple[object, Any]] = {}  # It holds each original, and so its id.

    def copy(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._done:
            self._note(value, self._new(value))
        return self._done[id(value)][1]

    def _note(self, original: object, copied: Any) -> Any:
        """Comes before an object's members are copied, since they may lead back to it."""
        self._done[id(original)] = original, copied
        return copied

    def _new(self, value: Any) -> Any:
        if isinstance(value, _LEFT_OUT):
            return None
        if isinstance(value, Tensor):
            tensor = self._copy_tensor(value if value.is_leaf else value.detach())
            if isinstance(value, nn.Parameter) and not isinstance(tensor, nn.Parameter):
                return nn.Parameter(tensor, value.requires_grad)
            return tensor
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict | list | tuple | set | deque):
            return self._container(value)
        if callable(value) and (function := self._function(value)) is not None:
            return function
        members = (
            {} if isinstance(value, type | types.ModuleType) else getattr(value, "__dict__", {})
        )
        if not _leads_to_model(dict(members)):
            return value
        copied = self._note(value, copy.copy(value))
        vars(copied).update(self.copy(dict(members)))
        return copied

    def _container(self, value: Any) -> Any:
        is_mapping = isinstance(value, dict)
        if _PLAIN.issuperset(map(type, value.values() if is_mapping else value)):
            return copy.copy(value)
        if isinstance(value, tuple | set):
            items = list(map(self.copy, list(value)))
            return getattr(value, "_make", type(value))(items)
        copied = self._note(value, copy.copy(value))
        for key, item in list(copied.items() if is_mapping else enumerate(copied)):
            if (changed := self.copy(item)) is not item:
                copied[key] = changed
        return copied

    def _function(self, value: Any) -> Any:
        """None if it is some other object that can be called."""
        if isinstance(value, types.MethodType):
            owner, function = self.copy(value.__self__), value.__func__
            if isinstance(value.__self__, TableModule) and _is_ours(function):
                function = getattr(type(owner), function.__name__, function)
            return value if owner is None else types.MethodType(self.copy(function), owner)
        if isinstance(value, functools.partial):
            function, args, named = self.copy((value.func, value.args, value.keywords))
            return functools.partial(function, *args, **named)
        if type(value) is weakref.ref and isinstance(value(), nn.Module):
            return weakref.ref(self.copy(value()))
        if not isinstance(value, types.FunctionType):
            return None
        if value.__globals__.get("__name__") == "torch._dynamo.eval_frame":
            return self.copy(getattr(value, "_torchdynamo_orig_callable", None))
        self._note(value, value)
        cells = tuple(map(self._cell, value.__closure__ or ()))
        if all(new is old for new, old in zip(cells, value.__closure__ or (), strict=True)):
            return value
        copied = types.FunctionType(
            value.__code__, value.__globals__, None, value.__defaults__, cells
        )
        copied.__kwdefaults__ = value.__kwdefaults__
        vars(copied).update(self.copy(vars(value)))
        return copied

    def _cell(self, cell: types.CellType) -> types.CellType:
        """A closure keeps its other variables, such as a counter."""
        held = None if cell == types.CellType() else cell.cell_contents
        if not (_leads_to_model(held) or isinstance(held, types.FunctionType | functools.partial)):
            return cell
        return cell if self.copy(held) is held else types.CellType(self.copy(held))

    def _module(self, module: nn.Module) -> Any:
        if isinstance(module, torch.jit.ScriptModule):  # Its state is not in Python.
            return copy.deepcopy(module)
        state = dict(vars(module))
        if isinstance(module, _PARALLEL) or "_orig_mod" in state["_modules"]:
            return self.copy(next(module.children()))
        kind = next(each for each in type(module).__mro__ if not _is_from_fsdp(each))
        for name, value in list(state.items()):
            if name.startswith(_FSDP_ATTRIBUTES) or _is_from_fsdp(value):
                del state[name]
            elif name in _ATTACHED and not isinstance(value, nn.Module):
                state[name] = None
            elif name in _MODULE_ATTRIBUTES and name.endswith("_hooks"):
                hooks = [
                    (key, hook) for key, hook in list(value.items()) if not _is_from_fsdp(hook)
                ]
                state[name] = type(value)(hooks)
        if isinstance(module, TableModule):
            return self._table_module(module, kind, state)
        copied = self._note(module, object.__new__(kind))
        vars(copied).update(self.copy(state))
        return copied

    def _table_module(self, module: TableModule, kind: type, state: dict[str, Any]) -> nn.Module:
        copied: nn.Module = self._note(module, self._stand_in(module))
        parameters = state["_parameters"].items()
        state["_parameters"] = {name: p for name, p in parameters if not isinstance(p, Guarded)}
        added = state.keys() - _MODULE_ATTRIBUTES - _TABLE_ATTRIBUTES - set(_ATTACHED)
        for name in (*added, *state["_parameters"], *state["_buffers"], *state["_modules"]):
            if name in vars(copied) or name in dict(copied.named_children()):
                raise StateError(
                    f"the module that stands in for {kind.__name__} needs the name {name!r}; "
                    "rename that attribute"
                )
        if not _is_ours(kind):
            copied.__class__ = _rebased(kind, type(copied))  # type: ignore[arg-type]
        for name, value in state.items():
            if name in added:
                vars(copied)[name] = self.copy(value)
            elif name in _MODULE_ATTRIBUTES and isinstance(value, dict | set):
                vars(copied)[name].update(self.copy(value))
        return copied
