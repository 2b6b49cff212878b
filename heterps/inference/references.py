"""Follows what an object refers to, without running any of its code."""

import contextlib
import dis
import gc
import logging
import sys
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

# These lead to all of the program, or to much data.
_NOT_ENTERED = (
    *(type, types.ModuleType, types.FrameType, logging.Logger, threading.Thread),
    *(Tensor, Dataset, DataLoader),
)
_MOST_ITEMS = 10_000  # A longer container is data, and is judged by these.
_LIBRARIES = sys.stdlib_module_names | {"heterps", "numpy", "sympy", "torch"}


def weakly_held(value: Any) -> nn.Module | None:
    """The module behind it, if it is a weak reference or a proxy for one."""
    if issubclass(type(value), weakref.ref):
        held = weakref.ref.__call__(value)
        return held if issubclass(type(held), nn.Module) else None
    if type(value) is weakref.CallableProxyType:
        with contextlib.suppress(ReferenceError):
            return next(value.modules()) if isinstance(value, nn.Module) else None
    return None


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, _NOT_ENTERED) and not issubclass(kind, nn.Module):
        return []
    if kind is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    if (module := weakly_held(value)) is not None:
        return [module]
    return list(filter(gc.is_tracked, gc.get_referents(value)[:_MOST_ITEMS]))


def leads_to(start: object, is_wanted: Callable[[Any], bool], cleared: dict[int, object]) -> bool:
    """Whether it is or holds a wanted object, at any depth. `cleared` gathers those that do not."""
    seen, queue = {id(start): start}, [start]
    for value in queue:
        if id(value) in cleared:
            continue
        if is_wanted(value):
            return True
        new = {id(held): held for held in _held_by(value) if id(held) not in seen}
        seen |= new
        queue += new.values()
    cleared |= seen
    return False


def is_from_heterps(value: object) -> bool:
    return str(type(value).__module__).startswith("heterps.")


def is_users(module: object) -> bool:
    """Whether the module of this name may hold a model's own code."""
    return str(module).partition(".")[0] not in _LIBRARIES


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _globals_read(code: types.CodeType, scope: dict[str, Any]) -> Iterator[tuple[Any, str]]:
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            value = scope.get(step.argval)
            yield value, step.argval
            if type(value) is types.ModuleType and is_users(value.__name__):
                yield from ((vars(value).get(n), f"{step.argval}.{n}") for n in code.co_names)


def way_to(model: nn.Module, is_wanted: Callable[[Any], bool]) -> str | None:
    """In words, how the model's forward could reach a wanted object, if it could.

    Besides all that the model holds, it follows the globals and the class attributes, methods
    among them, that the code on its way names.
    """
    queue: list[tuple[Any, str]] = [(model, "an object that cannot be copied")]
    seen, names = dict[int, object](), {"forward", "__call__", "__getattr__", "__getitem__"}
    of_classes: dict[str, list[tuple[Any, str]]] = defaultdict(list)
    while queue:
        value, way = queue.pop()
        if id(value) not in seen:
            seen[id(value)], kind = value, type(value)
            if is_wanted(value):
                return way
            if issubclass(kind, nn.Module) or not is_from_heterps(value):
                queue += ((held, way) for held in _held_by(value))
            if issubclass(kind, type):
                for base in (base for base in value.__mro__ if is_users(base.__module__)):
                    for name, held in list(vars(base).items()):
                        of_classes[name].append((held, f"{base.__name__}.{name}"))
            elif kind is types.FunctionType and is_users(value.__globals__.get("__name__")):
                for code in _codes(value.__code__):
                    names.update(code.co_names)
                    for held, name in _globals_read(code, value.__globals__):
                        queue.append((held, f"the global {name} in {value.__qualname__}"))
        if not queue:
            queue = [each for name in names & of_classes.keys() for each in of_classes.pop(name)]
    return None
