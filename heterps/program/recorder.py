"""Records the ATen calls of a forward that runs on fake tensors, whose sizes are symbols.

`torch.export` would do much the same, but it patches `nn.Module` for the whole process, and a save
must leave other threads training. Modes belong to their thread.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, guard_or_false
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from heterps.backend.operands import torch_name
from heterps.program import shape_rules
from heterps.program.conditions import Asker, NotingShapeEnv
from heterps.program.fakes import Fakes, refuse_left_over
from heterps.program.graph import Step
from heterps.program.operators import allowed_operator, family, is_in_place
from heterps.program.rewrites import rewrite_of
from heterps.program.runner import results_of

_aten = torch.ops.aten
_QUESTIONS = ("prim.", "aten.sym_", "aten.is_contiguous.", "aten.is_same_size.", "aten.dim.")
_HINTS = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range")
_CONVERSIONS = ("_to_copy", "clone", "contiguous", "flatten", "reshape", "to", "view")


def _expression_of(number: Any) -> Any:
    """SymPy's, or the number itself if it is a plain one."""
    return number.node.expr if isinstance(number, SymInt | SymFloat | SymBool) else number


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)  # noqa: SLF001


class _TorchCalls(TorchFunctionMode):
    """Tells torch's code from the model's. With any such mode, attention takes no fast path."""

    def __init__(self, shape_env: NotingShapeEnv) -> None:
        super().__init__()
        self._shape_env = shape_env

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:  # The method would skip the call, by the example's strides.
            func = _aten.contiguous.default
        elif func is torch.einsum and isinstance(args[0], str):  # opt_einsum would fix the sizes.
            func, args = _aten.einsum.default, (args[0], results_of(args[1:]))
        with self._shape_env.asked_by(Asker.KERNEL):
            return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    """Its steps hold SymPy's expressions where a graph's hold formulas.

    Attributes:
        symbols: The name of each.
        inputs: By value, as all that follow, their names.
        stored: The model's own tensors that the steps read.
        literals: Those of them that `torch.tensor` has made in the forward.
        allocations: The bytes that it takes to make each.
        sources: The input that a value is, but for its dtype, device or axes.
        squeezed: The sizes that a `squeeze` has kept, and would drop if they were 1.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shape_env = NotingShapeEnv()
        self._fake_mode = Fakes(self.shape_env)
        self._steps: list[Step] = []
        self.symbols: dict[Any, str] = {}
        self.inputs: dict[int, str] = {}
        self.shapes: dict[int, list[Any]] = {}
        self.dtypes: dict[int, torch.dtype] = {}
        self.stored: dict[int, Tensor] = {}
        self.literals: set[int] = set()
        self.allocations: dict[int, list[Any]] = {}
        self.sources: dict[int, int] = {}
        self.squeezed: dict[int, list[Any]] = {}
        self._values: dict[int, tuple[Tensor, int]] = {}  # It holds each tensor, and so its id.
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self._numbers, self._is_paused, self._written = itertools.count(), False, set[int]()

    def fake_of(self, tensor: Tensor) -> Tensor:
        """What the model's copy has in place of one of its tensors."""
        with self._fake_mode:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        self._originals[_storage_of(fake)] = fake, tensor
        return fake

    def new_input(
        self, name: str, shape: Mapping[str, int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """`shape` has a name for each size, which becomes a symbol unless it is 0 or 1."""
        sizes: list[Any] = list(shape.values())
        for axis, (size_name, size) in enumerate(shape.items()):
            if size > 1:
                source, env = ConstantSource(f"size{len(self.symbols)}"), self.shape_env
                # Of a positive symbol, SymPy would answer `n == 0` before anyone has noted it.
                symbol = env.create_symbol(size, source, DimDynamic.DYNAMIC, positive=None)
                env.constrain_symbol_range(symbol, 2, 2**62)
                self.symbols[symbol] = size_name
                sizes[axis] = env.create_symintnode(symbol, hint=size, source=source)
        with self._fake_mode, self.shape_env.asked_by(Asker.KERNEL):
            fake = torch.empty(sizes, dtype=dtype, device=device)
        value = self._new_value(fake)
        self.inputs[value], self.sources[value] = name, value
        return fake

    def _new_value(self, result: Any) -> int:
        value = next(self._numbers)
        if isinstance(result, Tensor):
            self._values[id(result)] = result, value
            self.shapes[value] = list(map(_expression_of, result.shape))
            self.dtypes[value] = result.dtype
        return value

    def value_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._values:
            is_fake = isinstance(tensor, FakeTensor)
            if is_fake and _storage_of(tensor) not in self._originals:
                refuse_left_over()
            original = self._originals[_storage_of(tensor)][1] if is_fake else tensor
            self.stored[self._new_value(tensor)] = original
        return self._values[id(tensor)][1]

    def finished_steps(self) -> list[Step]:
        """Strides may be others on another device, and then only `reshape` can do a view's work."""
        is_written = {value: self.has_written([each]) for each, value in self._values.values()}
        return [
            dataclasses.replace(step, operator="reshape.default")
            if step.operator == "view.default" and not is_written.get(step.results[0], True)
            else step
            for step in self._steps
        ]

    def has_written(self, tensors: Sequence[Tensor | None]) -> bool:
        return not self._written.isdisjoint(map(_storage_of, results_of(tensors)))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with self._fake_mode, self, _TorchCalls(self.shape_env):
                yield
        finally:
            self._fake_mode.is_over = True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options, name = kwargs or {}, str(func).removeprefix("aten.")
        for leaf in tree_leaves((args, options)):
            if isinstance(leaf, FakeTensor) and leaf.fake_mode is not self._fake_mode:
                refuse_left_over()
        if self._is_paused or str(func).startswith(_QUESTIONS) or name.startswith(_HINTS):
            return func(*args, **options)
        if func is _aten.lift_fresh.default:
            self.literals.add(self.value_of(args[0]))
        if (rewrite := rewrite_of(func, args)) or allowed_operator(name) is None:
            with self, self.shape_env.asked_by(Asker.SHAPE):
                result = (rewrite or func.decompose)(*args, **options)
            if result is NotImplemented:
                raise ValueError(f"it calls {func}, which is not among a program's operators")
            return result
        self._note_writes([args[0] if is_in_place(name) else None, options.get("out")])
        if family(name) == "squeeze":
            return self._squeeze(getattr(func.overloadpacket, "dims"), *args, **options)  # noqa: B009
        return self._call(func, args, options)

    def _call(self, func: OpOverload, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        name = str(func).removeprefix("aten.")
        # Without Python's dispatcher, some of torch's own kernels take no symbols.
        with enable_python_dispatcher(), self.shape_env.asked_by(Asker.KERNEL):
            result = shape_rules.call(func, args, options, self.shape_env)
            if family(name) == "detach" or (family(name) == "to" and result is args[0]):
                self._values[id(result)] = result, self.value_of(args[0])  # It needs no step.
            else:
                self.record(name, args, options, result)
        return result

    def _squeeze(self, func: OpOverload, source: Tensor, dim: Any = None) -> Any:
        """The axes that it drops are those that it drops now, so that the result has one shape."""
        asked = range(source.dim()) if dim is None or not source.dim() else results_of(dim)
        dropped = [axis for axis in asked if guard_or_false(source.shape[axis] == 1)]
        kept = [_expression_of(source.shape[axis]) for axis in asked if axis not in dropped]
        result = self._call(func, [source, dropped], {})
        self.squeezed[self.value_of(result)] = kept
        return result

    def _note_writes(self, written: Any) -> None:
        for tensor in results_of(written):
            if not isinstance(tensor, FakeTensor) or _storage_of(tensor) in self._originals:
                raise ValueError("it changes one of the model's tensors, in forward or in eval()")
            self._written.add(_storage_of(tensor))

    def record(
        self, operator: str, arguments: Sequence[Any], options: Mapping[str, Any], result: Any
    ) -> None:
        step = Step(operator, self.encoded(arguments), self.encoded(options)["mapping"], [], {})
        given = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        source = self.sources.get(self.value_of(given[0])) if given else None
        storages = set(map(_storage_of, given))
        for each in results_of(result):
            step.results.append(value := self._new_value(each))
            found: dict[tuple[int, ...], Any] = {(value,): _expression_of(each)}
            if isinstance(each, Tensor):
                found = {(value, axis): size for axis, size in enumerate(self.shapes[value])}
                counts = shape_rules.hidden_elements(operator, given, each)
                counts += [each.numel()] * (_storage_of(each) not in storages)
                self.allocations[value] = [_expression_of(n * each.element_size()) for n in counts]
            for place, size in found.items():
                if (
                    symbol := shape_rules.symbol_of(size)
                ) is not None and symbol not in self.symbols:
                    self.symbols[symbol] = str(symbol)
                    step.symbols[str(symbol)] = list(place)
        if source is not None and family(operator) in _CONVERSIONS:
            self.sources[step.results[0]] = source
        self._steps.append(step)

    def encoded(self, argument: Any) -> Any:
        match argument:
            case Tensor():
                return {"value": self.value_of(argument)}
            case SymInt() | SymFloat() | SymBool():
                return {"size": _expression_of(argument)}
            case None | bool() | int() | float() | str():
                return argument
            case list() | tuple():
                return list(map(self.encoded, argument))
            case Mapping():
                return {"mapping": {name: self.encoded(each) for name, each in argument.items()}}
            case torch.device():
                return {"torch": "device"}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": torch_name(argument)}
        raise ValueError(f"it gives an operator {argument!r:.40}, which a program cannot hold")
