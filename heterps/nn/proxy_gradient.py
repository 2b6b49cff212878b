"""The `.grad` of a proxy parameter: what has a meaning for the tables' gradients, and no more."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import is_initialized

from heterps.engine.accumulator import GradientAccumulator
from heterps.engine.table_set import TableSet
from heterps.errors import PeerError, StateError
from heterps.nn.guarded import Guarded, Operands, unguarded, without_derivative
from heterps.table.context import in_turn

# The names are those of methods. `_plain_name` gives operators and foreach functions the same.
_SAME_GRADIENT = frozenset({"contiguous", "data", "detach", "detach_", "float", "requires_grad_"})
_RESHAPES = frozenset({"flatten", "ravel", "reshape", "view"})
_COPIES = frozenset({"clone", "cpu", "double", "to"})
_NORMS = frozenset({"norm", "linalg_norm", "linalg_vector_norm"})
_OF_THE_NORM = frozenset({"__float__", "isfinite", "isinf", "isnan", "item"})
_SCALINGS = frozenset({"div", "mul", "neg", "true_divide"})
_BY_ELEMENT = frozenset({"clamp", "clamp_max", "clamp_min", "clip", "nan_to_num"})
_READS = _NORMS | _OF_THE_NORM | _COPIES | _RESHAPES | {"detach", "float", "pow", "square"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_OPERATORS = {"__imul__": "mul_", "__idiv__": "div_", "__itruediv__": "div_", "__mul__": "mul"}
_OPERATORS |= {"__rmul__": "mul", "__truediv__": "div", "__neg__": "neg", "__pow__": "pow"}


def _plain_name(name: str) -> str:
    return _OPERATORS.get(name, name.removeprefix("_foreach_"))


def _refusal(name: str, table_set: TableSet) -> StateError:
    return StateError(
        f"{name} has no meaning for the gradient of the tables {table_set.names}, which can only "
        "be scaled, clamped, discarded, or measured by its L2 norm. Leave their parameter out with "
        "heterps.dense_parameters(model). Only heterps.Optimizer(model, dense=...) can train them, "
        "and it averages their gradients over the ranks; requires_grad_(False) freezes them. For "
        "torch.distributed.checkpoint, use heterps.Stateful"
    )


def _is_scalar(operand: object) -> bool:
    if isinstance(operand, Tensor):
        return not isinstance(operand, Guarded) and operand.shape in ((), (1,))
    return isinstance(operand, int | float | None)


def _check_unscaling(
    accumulator: GradientAccumulator, table_set: TableSet, inverse_scale: Tensor
) -> None:
    router = accumulator.engine.router
    with router.together("GradScaler.unscale_()") as call:
        if table_set in accumulator.unscaled:
            raise StateError(
                f"the gradients of the tables {table_set.names} were unscaled twice, since their "
                "parameter is in two optimizers; build the other one from "
                "heterps.dense_parameters(model)"
            )
        call.values = () if router.is_alone else (hash(float(inverse_scale)),)
    if len(set(call.answers)) > 1:
        raise PeerError(
            "the ranks' GradScalers have different scales, and a row's gradient is a sum over all "
            "ranks; give all the same settings, and load the same state on all"
        )
    accumulator.unscaled.add(table_set)


class _Norm(Tensor):
    """torch stacks the norms of all gradients, and cannot do so if only FSDP2's are DTensors."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.stack and args:
            whole = [
                each.full_tensor() if hasattr(each, "placements") else each for each in args[0]
            ]
            args = (whole, *args[1:])
        with unguarded():
            result = func(*args, **(kwargs or {}))
        is_moved = func is Tensor.to and type(result) is Tensor
        return result.as_subclass(_Norm) if is_moved else result


class ProxyGradient(Guarded):
    """Norms and scalings act on the gradients' L2 norm, and the step applies the ratio."""

    discards: int
    """The accumulator's, when this was read."""

    def accumulator_for(self, name: str) -> GradientAccumulator:
        """For a use of the gradients' values."""
        accumulator, names = self.tables.accumulator, self.table_set.names
        if self.discards != accumulator.discards or not accumulator.has_gradient(self.table_set):
            raise StateError(
                f"{name} came after step() or zero_grad() had used up this gradient of the tables "
                f"{names}; read it before those, and call optimizer.zero_grad() after each step. "
                "If another optimizer has their parameter, build that one from "
                "heterps.dense_parameters(model)"
            )
        self.tables.join()
        return accumulator

    def norm_tensor(self, name: str, to_scale: bool = False) -> Tensor:
        return self.accumulator_for(name).norm(self.table_set, to_scale)

    def read_norm(self, name: str) -> Tensor:
        norm = self.norm_tensor(name)[0].abs()
        if not self.tables.accumulator.has_graph:
            return norm
        return without_derivative(
            norm,
            f"the gradient of the tables {self.table_set.names} has no derivative; penalize that "
            "of their module's output, from torch.autograd.grad with create_graph=True",
        )

    @torch.compiler.disable
    def operate(self, name: str, call: Callable[..., Any], operands: Operands) -> Any:
        if name == "data=" and operands.positional[0] is self:
            return self.assign(self, operands.positional[1], self.table_set)
        guarded = operands.guarded()
        gradients = [each for each in guarded if isinstance(each, ProxyGradient)]
        if not operands.positional or len(gradients) < len(guarded):
            raise _refusal(name, self.table_set)
        (subject, *arguments), named, plain = operands.positional, operands.named, _plain_name(name)
        if name == _UNSCALE:
            for gradient in gradients:
                accumulator = gradient.accumulator_for(name)
                in_turn(
                    accumulator.guard,
                    _check_unscaling,
                    accumulator,
                    gradient.table_set,
                    arguments[1],
                )
            call([each.norm_tensor(name, to_scale=True) for each in gradients], *arguments)
            dense = [each for each in subject if not isinstance(each, Guarded)]
            return call(dense, *arguments) if dense else None  # They may be FSDP2's DTensors.
        if name.startswith("_foreach_"):
            return self._each(plain, subject, arguments, named)
        if subject is not self:  # As in `factor * gradient`.
            if plain != "mul" or len(arguments) != 1 or named:
                raise _refusal(name, self.table_set)
            arguments = [subject]
        return self._own(plain, arguments, named)

    def _each(self, name: str, tensors: Any, arguments: list[Any], named: dict[str, Any]) -> Any:
        """A foreach function. All but the norm work in place, or are refused."""
        if name == "norm":
            return tuple(torch.linalg.vector_norm(each, *arguments, **named) for each in tensors)
        if not name.endswith("_") or not all(map(_is_scalar, arguments)):
            raise _refusal(f"_foreach_{name}", self.table_set)
        for each in tensors:
            getattr(each, name)(*arguments, **named)
        return tensors

    def _own(self, name: str, arguments: list[Any], named: dict[str, Any]) -> Any:
        stem = name.removesuffix("_")
        are_scalars = all(map(_is_scalar, (*arguments, *named.values())))
        if name in _SAME_GRADIENT or name in _RESHAPES:
            return self
        if name == "zero_":
            if self.discards == self.tables.accumulator.discards:
                self.tables.accumulator.discard(self.table_set)
            return self
        if name in _NORMS and self._is_l2(arguments, named):
            norm = self.read_norm(name).to(named.get("dtype"))
            return norm.as_subclass(_Norm) if is_initialized() else norm
        if name in _OF_THE_NORM:
            return getattr(self.norm_tensor(name)[:1].view(1, 1), name)()
        if name in _COPIES:
            return _Derived.of(self, "copy", [], {})
        is_squared = name == "square" or (name == "pow" and are_scalars and arguments == [2])
        if is_squared or (name in _SCALINGS | _BY_ELEMENT and are_scalars):
            return _Derived.of(self, "square" if is_squared else name, arguments, named)
        if stem in _SCALINGS and are_scalars:
            factors = [each.view(()) if isinstance(each, Tensor) else each for each in arguments]
            with torch.no_grad():
                getattr(self.norm_tensor(name, to_scale=True), name)(*factors, **named)
            return self
        if stem in _BY_ELEMENT and are_scalars:
            accumulator = self.accumulator_for(name)
            with torch.no_grad():
                accumulator.edit(self.table_set, lambda g: getattr(g, name)(*arguments, **named))
            return self
        raise _refusal("this kind of norm" if name in _NORMS else name, self.table_set)

    @staticmethod
    def _is_l2(arguments: list[Any], named: dict[str, Any]) -> bool:
        order = arguments[0] if arguments else named.get("p", named.get("ord"))
        others = [*arguments[1:], *(named.get(key) for key in ("dim", "keepdim", "out"))]
        return order in (2, "fro", None) and all(x is None or x is False for x in others)

    @staticmethod
    def assign(present: Tensor | None, value: object, table_set: TableSet) -> None:
        """`.grad` takes only itself, or what one allowed operation has just made of it."""
        if isinstance(value, _Derived) and value.is_current and value.source is present:
            if value.operation != "copy":
                arguments, named = value.operands
                getattr(present, value.operation + "_")(*arguments, **named)
        elif value is not present:
            raise _refusal("assigning another tensor", table_set)


class _Derived(Guarded):
    """What would be a new tensor, as in `p.grad = p.grad / 2` or `p.grad.square().sum()`."""

    source: ProxyGradient
    operation: str
    operands: Operands
    changes: int

    @staticmethod
    def of(source: ProxyGradient, operation: str, arguments: list[Any], named: Any) -> "_Derived":
        derived = source.sibling(_Derived)
        derived.source, derived.operation = source, operation
        derived.operands = Operands(tuple(arguments), named)
        derived.changes = source.tables.accumulator.changes
        return derived

    @property
    def is_current(self) -> bool:
        return self.changes == self.tables.accumulator.changes

    @torch.compiler.disable
    def operate(self, name: str, call: Callable[..., Any], operands: Operands) -> Any:
        is_total = name == "sum" and len(operands.positional) == 1 and not operands.named
        if self.operation == "square" and is_total and self.is_current:
            return self.source.read_norm(name).square()
        only_reads = _plain_name(name) in _READS and len(operands.guarded()) == 1
        if self.operation == "copy" and only_reads and self.is_current:
            result = call(*operands.replaced(lambda _: self.source))
            return self if result is self.source else result
        raise _refusal(f"{name}, after {self.operation},", self.table_set)
