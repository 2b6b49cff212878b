"""Tensors that stand for tables, and that decide what each of torch's operations does to them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from heterps.engine.table_set import TableSet
from heterps.errors import StateError

if TYPE_CHECKING:
    from heterps.nn.shared_tables import SharedTables

G = TypeVar("G", bound="Guarded")

unguarded = torch._C.DisableTorchFunctionSubclass

# These read or write no value. torch's optimizers make their state with some, as they are built.
_ABOUT_THE_TENSOR = frozenset(
    """
    __dir__ __hash__ _is_view data_ptr dim element_size get_device is_complex is_conj is_contiguous
    is_floating_point is_inference is_neg is_pinned is_shared is_signed ndimension nelement numel
    retain_grad size storage_offset stride untyped_storage
    empty_like full_like ones_like zeros_like new_empty new_full new_ones new_tensor new_zeros
    """.split()  # noqa: SIM905
)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor, reason: str) -> Tensor:
        ctx.reason = reason
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise StateError(ctx.reason)


def without_derivative(value: Tensor, reason: str) -> Tensor:
    """For a value that autograd would take for a constant. Differentiating the result raises."""
    if not torch.is_grad_enabled():
        return value
    anchor = value.new_empty(0, requires_grad=True)
    return cast(Tensor, _NoDerivative.apply(value, anchor, reason))  # type: ignore[no-untyped-call]


class Operands(NamedTuple):
    positional: tuple[Any, ...]
    named: dict[str, Any]

    def guarded(self) -> list["Guarded"]:
        return [each for each in tree_leaves(tuple(self)) if isinstance(each, Guarded)]

    def replaced(self, change: Callable[[Any], Tensor]) -> tuple[Any, ...]:
        """The positional ones, with a plain tensor for each that is guarded."""
        changed: tuple[Any, ...] = tree_map_only(Guarded, change, self.positional)
        return changed


class Guarded(Tensor):
    tables: "SharedTables"
    table_set: TableSet

    def placeholder(self) -> Tensor:
        with unguarded():
            return Tensor.detach(self)

    def sibling(self, kind: type[G], like: Tensor | None = None) -> G:
        """Another kind of tensor for the same tables."""
        like = self.placeholder() if like is None else like
        sibling: G = Tensor._make_subclass(kind, like)  # It must not be a view.
        sibling.tables, sibling.table_set = self.tables, self.table_set
        return sibling

    def operate(self, name: str, call: Callable[..., Any], operands: Operands) -> Any:
        """Does or refuses an operation in which this is the first guarded tensor.

        `call` takes the positional operands. Setting a property is named as in "data=".
        """
        raise NotImplementedError

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, named = getattr(func, "__name__", None) or repr(func), kwargs or {}
        if name in _ABOUT_THE_TENSOR or name == "__get__":
            with unguarded():
                result = func(*args, **named)
            if name != "__get__" or not isinstance(result, Tensor):
                return result
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "a property") + "=" * (name == "__set__")
        operands = Operands(args, named)
        first = operands.guarded()[0]
        return first.operate(name, lambda *positional: func(*positional, **named), operands)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(tables={self.table_set.names})"

    def __format__(self, specification: str) -> str:
        return format(float(self), specification) if specification else repr(self)
