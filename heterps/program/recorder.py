"""Records the ATen calls of a forward that runs on fake tensors, whose sizes are symbols.

`torch.export` would do much the same, but it patches `nn.Module` for the whole process, and a save
must leave other threads training. Modes belong to their thread.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from heterps.program import shape_rules
from heterps.program.graph import Step, torch_name
from heterps.program.operators import allowed_operator, family
from heterps.program.runner import results_of

_aten = torch.ops.aten
_QUESTIONS = ("prim.", "aten.sym_", "aten.is_contiguous.", "aten.is_same_size.", "aten.dim.")
_HINTS = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range")


def _take_along_dim(source: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return source.flatten().gather(0, index.flatten())
    own = [source.narrow(dim, 0, 1), index.narrow(dim, 0, 1)]
    sizes = list(torch.broadcast_tensors(*own)[0].shape)
    sizes[dim] = -1
    return source.expand(sizes).gather(dim, index.expand(sizes) % source.shape[dim])


_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    _aten.empty.memory_format: lambda size, memory_format=None, **rest: _aten.zeros.default(
        size, **rest
    ),
    _aten.empty_like.default: _aten.zeros_like.default,
    _aten.new_empty.default: _aten.new_zeros.default,
    _aten.take_along_dim.default: _take_along_dim,
    _aten.lift_fresh.default: _aten.clone.default,  # Each run gets its own copy of a literal.
    _aten._unsafe_view.default: _aten.reshape.default,  # noqa: SLF001
}
_CONVERSIONS = ("_to_copy", "clone", "contiguous", "detach", "flatten", "reshape", "to", "view")


def expression_of(number: Any) -> Any:
    """SymPy's, or the number itself if it is a plain one."""
    return number.node.expr if isinstance(number, SymInt | SymFloat | SymBool) else number


def _free_symbols(number: Any) -> set[Any]:
    return getattr(expression_of(number), "free_symbols", set())


def _symbols_in(tensor: Tensor) -> set[Any]:
    return set().union(*(_free_symbols(size) for size in tensor.shape))


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)  # noqa: SLF001


class _TorchCalls(TorchFunctionMode):
    """Notes the guards that torch adds, and not the model's own code.

    While there is any such mode, torch's attention layers also call its ordinary operators.
    """

    def __init__(self, shapes: ShapeEnv, noted: set[int]) -> None:
        super().__init__()
        self._guards, self._noted = shapes.guards, noted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:  # The method would skip the call, by the example's strides.
            func = _aten.contiguous.default
        before = len(self._guards)
        result = func(*args, **(kwargs or {}))
        self._noted.update(range(before, len(self._guards)))
        return result


class Recorder(TorchDispatchMode):
    """Its steps hold SymPy's expressions where a graph's hold formulas.

    Attributes:
        symbols: The name of each.
        stored: By value, the model's own tensors that the steps read.
        allocations: The bytes of each tensor that they make.
        flows: For each step, the symbols in the shapes of its arguments, and in its results'.
        sources: The input that a value is, but for its dtype, device or axes.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shapes = ShapeEnv(duck_shape=False)
        self.fake_mode = FakeTensorMode(shape_env=self.shapes, allow_non_fake_inputs=True)
        self.steps: list[Step] = []
        self.symbols: dict[Any, str] = {}
        self.stored: dict[int, Tensor] = {}
        self.allocations: set[Any] = set()
        self.flows: list[tuple[set[Any], set[Any]]] = []
        self.sources: dict[int, str] = {}
        self._values: dict[int, tuple[Tensor, int]] = {}  # It holds each tensor, and so its id.
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        self._numbers, self._is_paused = itertools.count(), False
        self._torchs_guards, self._piecewise_guards = set[int](), set[int]()

    def fake_of(self, tensor: Tensor) -> Tensor:
        """What the model's copy has in place of one of its tensors."""
        with self.fake_mode:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        self._originals[_storage_of(fake)] = fake, tensor
        return fake

    def original_of(self, tensor: Tensor) -> Tensor:
        is_fake = isinstance(tensor, FakeTensor)
        return self._originals[_storage_of(tensor)][1] if is_fake else tensor

    def new_input(self, name: str, example: Tensor, device: torch.device) -> Tensor:
        """Each of its sizes is a symbol, unless it is 0 or 1."""
        sizes = []
        for axis, size in enumerate(example.shape):
            source = ConstantSource(f"size{len(self.symbols)}")
            symbol = self.shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
            if symbol.is_Symbol:
                self.symbols[symbol] = f"{name}.shape[{axis}]"
            sizes.append(self.shapes.create_symintnode(symbol, hint=size, source=source))
        with self.fake_mode:
            fake = torch.empty(sizes, dtype=example.dtype, device=device)
        self.sources[self._new_value(fake)] = name
        return fake

    def _new_value(self, result: Any) -> int:
        value = next(self._numbers)
        if isinstance(result, Tensor):
            self._values[id(result)] = result, value
        return value

    def value_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._values:
            self.stored[self._new_value(tensor)] = self.original_of(tensor)
        return self._values[id(tensor)][1]

    def conditions(self) -> list[Any]:
        """All that the forward has assumed of sizes, and that the steps need."""
        doubtful = self._torchs_guards - self._piecewise_guards
        guards = [
            guard.expr
            for at, guard in enumerate(self.shapes.guards)
            if not (at in doubtful and shape_rules.is_needless(guard.expr))
        ]
        asserted = itertools.chain.from_iterable(self.shapes.deferred_runtime_asserts.values())
        return [*guards, *(each.expr for each in asserted)]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self.fake_mode, self, _TorchCalls(self.shapes, self._torchs_guards):
            yield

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
        if self._is_paused or str(func).startswith(_QUESTIONS) or name.startswith(_HINTS):
            return func(*args, **options)
        if allowed_operator(name) is None:
            with self:
                result = _REPLACEMENTS.get(func, func.decompose)(*args, **options)
            if result is NotImplemented:
                raise ValueError(f"it calls {func}, which is not among a program's operators")
            return result
        for parameter, given in zip(func._schema.arguments, args, strict=False):  # noqa: SLF001
            if parameter.is_write and family(name) != "detach":
                self._require_own(given)
        self._require_own(options.get("out"))
        before = len(self.shapes.guards)
        with enable_python_dispatcher():  # Some of torch's own kernels take no symbols.
            result = shape_rules.call(func, args, options, self.shapes)
        if family(name) in shape_rules.PIECEWISE:
            self._piecewise_guards.update(range(before, len(self.shapes.guards)))
        if family(name) != "to" or result is not args[0]:
            self.record(name, args, options, result)
        return result

    def _require_own(self, written: Any) -> None:
        for tensor in results_of(written):
            if not isinstance(tensor, FakeTensor) or _storage_of(tensor) in self._originals:
                raise ValueError("it changes one of the model's tensors, also in eval()")

    def record(
        self, operator: str, arguments: Sequence[Any], options: Mapping[str, Any], result: Any
    ) -> None:
        encoded = self._encoded(arguments), self._encoded(options)["mapping"]
        given = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        source = self.sources.get(self.value_of(given[0])) if given else None
        step = Step(operator, *encoded, results=[], symbols={})
        storages, made = set(map(_storage_of, given)), set()
        for each in results_of(result):
            step.results.append(value := self._new_value(each))
            found: dict[tuple[int, ...], Any] = {(value,): each}
            if isinstance(each, Tensor):
                found = {(value, axis): size for axis, size in enumerate(each.shape)}
                made |= _symbols_in(each)
                if _storage_of(each) not in storages:
                    self.allocations.add(expression_of(each.numel() * each.element_size()))
            for place, number in found.items():
                for symbol in _free_symbols(number):
                    if symbol not in self.symbols and shape_rules.is_just(symbol, number):
                        self.symbols[symbol] = str(symbol)
                        step.symbols[str(symbol)] = list(place)
        if source is not None and family(operator) in _CONVERSIONS:
            self.sources[step.results[0]] = source
        if family(operator) == "scaled_dot_product_attention":  # Some kernels hold all scores.
            scores = given[0].numel() // given[0].shape[-1] * given[1].shape[-2]
            self.allocations.add(expression_of(scores * given[0].element_size()))
        self.steps.append(step)
        if not operator.startswith("new_"):  # Those take only their argument's dtype.
            self.flows.append((set().union(*map(_symbols_in, given)), made))

    def _encoded(self, argument: Any) -> Any:
        match argument:
            case Tensor():
                return {"value": self.value_of(argument)}
            case SymInt() | SymFloat() | SymBool():
                return {"size": expression_of(argument)}
            case None | bool() | int() | float() | str():
                return argument
            case list() | tuple():
                return list(map(self._encoded, argument))
            case Mapping():
                return {"mapping": {name: self._encoded(each) for name, each in argument.items()}}
            case torch.device():
                return {"torch": "device"}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": torch_name(argument)}
        raise ValueError(f"it gives an operator {argument!r:.40}, which a program cannot hold")
