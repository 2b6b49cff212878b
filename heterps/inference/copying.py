"""Copies a model with other modules in place of its tables, and without what only trains it."""

import copy
import functools
import itertools
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from heterps.comm.heter_comm import HeterComm
from heterps.errors import StateError
from heterps.inference.references import is_from_heterps, leads_to, way_to, weakly_held
from heterps.nn.guarded import Guarded
from heterps.nn.modules import TableModule
from heterps.nn.outputs import FeatureRows, PooledOutput, UnpooledOutput
from heterps.table.hash_table import HashTable

_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_WEAK: dict[type, Any] = {weakref.ref: weakref.ref, weakref.CallableProxyType: weakref.proxy}
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# These lead to the live tables, so the copy has None in their place.
_LEFT_OUT = (
    FeatureRows,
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
    """A copy of the model without DDP, FSDP2 and `torch.compile`. It only reads the model, and
    calls no other rank.

    Modules are copied, and so are the containers, methods, closures and objects that lead to one.
    Other objects, such as a process group, are shared. It raises StateError if the copy's forward
    could still reach the model, as through a global.

    Args:
        model: Any module, which may itself be a table module.
        stand_in: Called once for each table module, and returns a new module. That then gets the
            table module's hooks and attributes, and whatever a user's subclass adds: its
            `super().forward` is the stand-in's.
        copy_tensor: Called once for each dense tensor, which under FSDP2 may be a DTensor. It may
            return what it is given.
    """
    copier = _Copier(model, stand_in, copy_tensor)
    copied: nn.Module = copier.copy(model)
    if (way := way_to(copied, copier.is_live)) is not None:
        raise StateError(
            f"a copy of the model would still use the live one, through {way}; make each module "
            "or parameter that forward uses an attribute of the model, and reach it through self"
        )
    return copied


class _LeftOut:
    """In place of what leads to the live model, and cannot be copied."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise StateError(
            f"a copy of the model has no {self._what}, since that leads to the live model; call "
            "the model's modules through its attributes"
        )

    __getitem__ = __next__ = __call__


class _NoHashTable:
    """In place of a HashTable, which a forward may hold but not call."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise StateError(
            "a copy of the model has no HashTable; keep the rows that forward reads in a "
            "heterps.Embedding"
        )

    find = pull = push = assign = erase = export = keys = sample = top_k = _refuse


def _is_from_fsdp(value: object) -> bool:
    """Of a class, a hook, or a method that it has wrapped."""
    if isinstance(value, nn.Module) or not callable(value):
        return False
    homes = getattr(value, "__module__", ""), getattr(value, "__globals__", {}).get("__name__")
    return any(str(home).startswith(_FSDP_PACKAGES) for home in homes)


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
        self,
        model: nn.Module,
        stand_in: Callable[[TableModule], nn.Module],
        copy_tensor: Callable[[Tensor], Tensor],
    ) -> None:
        self._stand_in, self._copy_tensor = stand_in, copy_tensor
        self._tensors = set(map(id, (*model.parameters(), *model.buffers())))
        self._done: dict[int, tuple[object, Any]] = {}  # It holds each original, and so its id.
        self._shared: dict[int, object] = {}

    def is_live(self, value: object) -> bool:
        """Whether it is a table, or a part of the model for which the copy has another."""
        is_part = id(value) in self._tensors or issubclass(type(value), nn.Module)
        is_replaced = is_part and self._done.get(id(value), (value, value))[1] is not value
        return is_replaced or issubclass(type(value), TableModule | HeterComm | HashTable)

    def _is_of_model(self, value: Any) -> bool:
        if issubclass(type(value), Tensor) and not isinstance(value, Guarded):
            return id(value) in self._tensors or value.requires_grad
        return issubclass(type(value), (nn.Module, HashTable, *_LEFT_OUT))

    def _leads_to_model(self, value: object) -> bool:
        return leads_to(value, self._is_of_model, self._shared)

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
        if type(value) in _WEAK and (module := weakly_held(value)) is not None:
            return _WEAK[type(value)](self.copy(module))
        if isinstance(value, _LEFT_OUT):
            return None
        if isinstance(value, HashTable):
            return _NoHashTable()
        if isinstance(value, Tensor):
            tensor = self._copy_tensor(value if value.is_leaf else value.detach())
            if isinstance(value, nn.Parameter) and not isinstance(tensor, nn.Parameter):
                return nn.Parameter(tensor, value.requires_grad)
            return tensor
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict | list | tuple | set | frozenset | deque):
            return self._container(value)
        if callable(value) and (function := self._function(value)) is not None:
            return function
        return self._object(value) if self._leads_to_model(value) else value

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if is_from_heterps(value) or hasattr(kind, "__del__"):
            return _LeftOut(kind.__name__)
        try:
            base: Any = (
                types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object
            )
            copied = self._note(value, base.__new__(kind))
        except TypeError:  # Its state is not in Python.
            return _LeftOut(kind.__name__)
        state: Any = object.__getstate__(value)
        members, slots = state if isinstance(state, tuple) else (state, {})
        if members:
            vars(copied).update(self.copy(dict(members)))
        for name, held in slots.items():
            object.__setattr__(copied, name, self.copy(held))
        return copied

    def _container(self, value: Any) -> Any:
        is_mapping = isinstance(value, dict)
        held = itertools.chain(value, value.values()) if is_mapping else value
        if _PLAIN.issuperset(map(type, held)):
            return copy.copy(value)
        if isinstance(value, tuple | set | frozenset):
            items = list(map(self.copy, list(value)))
            return getattr(value, "_make", type(value))(items)
        copied = self._note(value, copy.copy(value))
        for key, item in list(copied.items() if is_mapping else enumerate(copied)):
            if (changed := self.copy(item)) is not item:
                copied[key] = changed
        if is_mapping and self._leads_to_model(keys := list(copied)):
            for key in keys:
                copied[self.copy(key)] = copied.pop(key)
        return copied

    def _function(self, value: Any) -> Any:
        """None if it is some other object that can be called."""
        if isinstance(value, types.MethodType):
            owner, function = self.copy(value.__self__), value.__func__
            if isinstance(value.__self__, TableModule) and _is_ours(function):
                function = getattr(type(owner), function.__name__, function)
            if owner is None or isinstance(owner, _LeftOut | _NoHashTable):
                return _LeftOut(f"{type(value.__self__).__name__}.{function.__name__}")
            return types.MethodType(self.copy(function), owner)
        if isinstance(value, functools.partial):
            function, args, named = self.copy((value.func, value.args, value.keywords))
            return functools.partial(function, *args, **named)
        if not isinstance(value, types.FunctionType):
            return None
        if value.__globals__.get("__name__") == "torch._dynamo.eval_frame":
            return self.copy(getattr(value, "_torchdynamo_orig_callable", None))
        if not self._leads_to_model(value):
            return value
        # A closure keeps its other variables, such as a counter.
        old = value.__closure__ or ()
        new = [self._cell(cell) if self._leads_to_model(cell) else cell for cell in old]
        copied = types.FunctionType(value.__code__, value.__globals__, closure=tuple(new))
        self._note(value, copied)
        for cell, original in zip(new, old, strict=True):
            if cell is not original:
                cell.cell_contents = self.copy(original.cell_contents)
        copied.__defaults__ = self.copy(value.__defaults__)
        copied.__kwdefaults__ = self.copy(value.__kwdefaults__)
        vars(copied).update(self.copy(vars(value)))
        return copied

    def _cell(self, cell: types.CellType) -> Any:
        """Functions that share a variable share its copy."""
        return self._done.setdefault(id(cell), (cell, types.CellType()))[1]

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
