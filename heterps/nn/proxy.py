"""The parameter through which torch sees some tables. It fails closed.

It holds none of their rows, so it allows only the operations that have a meaning for tables, and
refuses all others. An idiom that nobody foresaw then raises, where it would have done nothing.
"""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch.autograd.graph import get_gradient_edge
from torch.distributed import is_initialized
from torch.utils._pytree import tree_map_only

from heterps.engine.table_set import TableSet
from heterps.errors import StateError
from heterps.nn.guarded import Guarded, Operands, unguarded
from heterps.nn.proxy_gradient import ProxyGradient

if TYPE_CHECKING:
    from heterps.nn.shared_tables import SharedTables

_REMEDIES = (
    "Leave it out with heterps.dense_parameters(model). Tables are trained by "
    "heterps.Optimizer(model, dense=...), frozen by requires_grad_(False), initialized by init=, "
    "decayed by their rule's weight_decay, and read and written by comm.find and comm.build_ps. "
    "To average or differentiate a model, take its dense submodules. For fully_shard, pass the "
    "module's parameters as ignored_params"
)
_ALWAYS_FINITE = frozenset({"isfinite", "isinf", "isnan"})  # No update poisons a row.


class ProxyValue(Guarded):
    """What the parameter's `detach()` and `.data` give."""

    @torch.compiler.disable
    def operate(self, name: str, call: Callable[..., Any], operands: Operands) -> Any:
        if name in ("detach", "data"):
            return self.sibling(ProxyValue)
        if name in _ALWAYS_FINITE:
            return call(*operands.replaced(Guarded.placeholder))
        if name == "backward" and (inputs := operands.named.get("inputs")) is not None:
            with unguarded():  # Autograd takes these in place of the parameters.
                operands.named["inputs"] = tree_map_only(ProxyParameter, get_gradient_edge, inputs)
            if not operands.guarded():
                return call(*operands.positional)
        if name in ("to", "type_as") and not isinstance(operands.positional[0], Guarded):
            return call(*operands.replaced(Guarded.placeholder))
        if name == "equal" and all(type(each) is ProxyParameter for each in operands.guarded()):
            # Lightning finds an optimizer's parameters by this. Two models' cannot be compared.
            sets = [getattr(each, "table_set", None) for each in operands.positional]
            if sets[0] is sets[1] or len({each and tuple(each.names) for each in sets}) > 1:
                return sets[0] is sets[1]
        # A process that Lightning spawns gives each parameter a clone of its data. A later clone
        # is a backup, which would hold nothing.
        if not self.tables.accumulator.discards:
            if name == "clone":
                return self.sibling(ProxyValue)
            if name == "data=" and all(
                isinstance(each, ProxyValue) and each.table_set is self.table_set
                for each in operands.positional
            ):
                return None
        raise StateError(
            f"{name} has no meaning for the parameter that stands for the tables "
            f"{self.table_set.names}, since it holds none of their rows. {_REMEDIES}"
        )


class ProxyParameter(ProxyValue, torch.nn.Parameter):
    """It is an input of each lookup, unless it is frozen. So DDP and autograd treat it as a weight.

    Its shape is that of a matrix, and its name ends in "weight", so that code which picks out
    weights by either meets it, and is refused.
    """

    zeros: Tensor
    """What backward gives DDP to reduce."""
    capture_stream = 0
    """The stream that was being captured during its latest lookup, if one was."""
    _gradient: ProxyGradient | None = None

    @staticmethod
    @torch.inference_mode(False)
    def of(tables: "SharedTables", table_set: TableSet) -> "ProxyParameter":
        zeros = torch.zeros(1, 1, dtype=torch.float32, device=tables.comm.device)
        data = torch.zeros_like(zeros, dtype=table_set.dtype)
        proxy = ProxyParameter(data, requires_grad=not table_set.is_frozen)
        proxy.tables, proxy.table_set, proxy.zeros = tables, table_set, zeros
        proxy.reset_plain_grad()
        return proxy

    def reset_plain_grad(self) -> None:
        """A compiled backward adds zeros to the gradient that `grad` hides. If there were none,
        autograd would keep those zeros, whose memory Inductor's CUDA graphs reuse."""
        with unguarded():
            Tensor.grad.__set__(self, torch.zeros_like(self))  # type: ignore[union-attr]

    @torch.inference_mode(False)
    def follow_tables(self) -> None:
        """Takes their device and dtype. It stays the same object, which optimizers hold."""
        device, dtype = self.tables.comm.device, self.table_set.dtype
        with unguarded():
            if (self.device, self.dtype) != (device, dtype):
                self.zeros, self._gradient = self.zeros.to(device), None
                Tensor.grad.__set__(self, None)  # type: ignore[union-attr]
                self.data = torch.zeros_like(self.zeros, dtype=dtype)
                self.reset_plain_grad()

    def follow_capture(self, stream: int) -> None:
        """An output that is still alive ties the parameter's autograd node to an earlier stream,
        which would spoil a capture. A change of dtype drops that node, but DDP needs it to last.
        """
        self.capture_stream = stream
        if stream and not is_initialized():
            data = self.placeholder()
            with unguarded():
                self.data = data.new_empty(0, dtype=torch.complex64)
                self.data = data

    @property
    def requires_grad(self) -> bool:
        return not self.table_set.is_frozen

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        with unguarded():
            Tensor.requires_grad_(self, requires_grad)
        self.table_set.is_frozen = not requires_grad
        return self

    @property
    @torch.compiler.disable
    def grad(self) -> Tensor | None:
        """Reading it needs no other rank. Using its value does."""
        accumulator, table_set = self.tables.accumulator, self.table_set
        if not (accumulator.has_gradient(table_set) or table_set in accumulator.spent_sets):
            return None
        if self._gradient is None or self._gradient.discards != accumulator.discards:
            self._gradient = self.sibling(ProxyGradient, self.zeros)
            self._gradient.discards = accumulator.discards
        return self._gradient

    @grad.setter
    @torch.compiler.disable
    def grad(self, value: Tensor | None) -> None:
        if compiled_autograd.in_compiled_autograd_region:  # It assigns what autograd accumulates.
            return
        if value is None:
            self.tables.accumulator.discard(self.table_set)
        else:
            ProxyGradient.assign(self.grad, value, self.table_set)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProxyParameter":
        tables, table_set = copy.deepcopy((self.tables, self.table_set), memo)
        return tables.proxy_for(table_set)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.tables.proxy_for, (self.table_set,)
