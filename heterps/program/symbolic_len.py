"""`len(tensor)` as a symbol. Python makes a plain number of it, which would fix the rows."""

import builtins
import contextlib
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from torch import SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from heterps.inference.references import is_users

T = TypeVar("T")


def _len(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, FakeTensor) and sized.dim() else builtins.len(sized)


class _TookLen(BaseException):
    """It is no Exception, so that it passes by the model's own handlers."""


class _Watching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__len__ and args[0].dim() and isinstance(args[0].shape[0], SymInt):
            scopes = (frame.f_globals for frame, _ in traceback.walk_stack(None))
            scope = next((each for each in scopes if is_users(each.get("__name__"))), None)
            if scope is not None and "len" not in scope:
                raise _TookLen(scope)
        return func(*args, **(kwargs or {}))


def with_symbolic_len(run: Callable[[], T]) -> T:
    """Each file that takes a fake tensor's `len` gets one of its own meanwhile, and `run` starts
    again. For all other objects that is Python's, so other threads see no change.
    """
    with contextlib.ExitStack() as stack:
        while True:
            try:
                with _Watching():
                    return run()
            except _TookLen as took:
                (scope,) = took.args
                scope["len"] = _len
                stack.callback(scope.pop, "len")
