"""From a live model and an example of its inputs to a graph."""

import builtins
import contextlib
import dataclasses
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from heterps.inference.copying import with_stand_ins
from heterps.nn.flatten import fields_of, flatten_inputs
from heterps.nn.inputs import SparseBatch, as_sparse_batch
from heterps.nn.outputs import PooledOutput
from heterps.program.graph import Graph, Named, Ragged, torch_name
from heterps.program.independence import has_independent_rows
from heterps.program.recorder import Recorder, expression_of
from heterps.program.sizes import Formula, from_sympy, symbols_of
from heterps.program.stand_ins import RecordedLookups

_TRACING = threading.Lock()
_FAKE_LOG = logging.getLogger(FakeTensor.__module__)


def trace(model: nn.Module, example: Any, dense: Mapping[str, Any], device: torch.device) -> Graph:
    """The model's forward in `eval()`, for inputs of any size. It holds nothing of the example's
    data, and refers to the tensors of `dense`, the state that is being saved, by their names.
    """
    if not isinstance(example, tuple) or hasattr(example, "_fields"):
        raise TypeError(
            f"example is a {type(example).__name__}; pass a tuple of forward's arguments, such as "
            "example=(batch,)"
        )
    try:
        with _TRACING:
            graph, examples = _traced(model, example, dense, device)
    except Exception as error:
        problem = str(error).strip().partition("\n")[0]
        if isinstance(error, GuardOnDataDependentSymNode):
            problem = "its Python code depends on a tensor's values, which torch.where may replace"
        raise ValueError(
            f"the model's forward cannot be stored for example=: {problem:.400}. Nothing was "
            "saved; change that, or save with no example"
        ) from error
    if graph.rows is None or has_independent_rows(graph, dense, examples):
        return graph
    return dataclasses.replace(graph, rows=None)


def _traced(
    model: nn.Module, example: Any, dense: Mapping[str, Any], device: torch.device
) -> tuple[Graph, dict[str, Tensor]]:
    """A size of 1 could not become a symbol, so the example is given twice if it can be."""
    was_disabled, _FAKE_LOG.disabled = _FAKE_LOG.disabled, True  # It logs what it then raises.
    try:
        traced = _Trace(model, example, device, copies=2)
    except Exception:
        traced = _Trace(model, example, device, copies=1)
    finally:
        _FAKE_LOG.disabled = was_disabled
    return traced.graph(dense), traced.examples


def _symbolic_len(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, FakeTensor) and sized.dim() else builtins.len(sized)


@contextlib.contextmanager
def _with_symbolic_len(model: nn.Module) -> Iterator[None]:
    """Python makes `len(tensor)` a plain number, which would fix the number of rows. So the files
    that define the model get a `len` of their own meanwhile. For real objects it is Python's.
    """
    homes = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    own = (name for name in homes if name.partition(".")[0] not in ("builtins", "torch", "heterps"))
    with contextlib.ExitStack() as stack:
        for scope in (vars(sys.modules[name]) for name in own if name in sys.modules):
            if "len" not in scope:
                scope["len"] = _symbolic_len
                stack.callback(scope.pop, "len")
        yield


def _rebuilt(name: str, value: Any, leaves: Mapping[str, Tensor], lookups: RecordedLookups) -> Any:
    """An argument with other tensors, which `leaves` has under the names of `flatten_inputs`."""

    def part(key: object, item: Any) -> Any:
        return _rebuilt(f"{name}.{key}", item, leaves, lookups)

    if isinstance(value, Tensor):
        return leaves[name]
    if isinstance(value, Mapping):
        return {key: part(key, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([part(*pair) for pair in enumerate(value)])
    if (batch := as_sparse_batch(value)) is not None:
        features, count = batch.keys(), 2 if batch.weights_or_none() is None else 3
        bags = [[leaves[f"{name}.{each}.{at}"] for at in range(count)] for each in features]
        for keys, lengths, *weights in bags:
            lookups.bags.append((keys, lengths))
            torch._check(lengths.shape[0] == bags[0][1].shape[0])  # noqa: SLF001
            torch._check((weights or [keys])[0].shape[0] == keys.shape[0])  # noqa: SLF001
        return SparseBatch(features, *map(torch.cat, zip(*bags, strict=True)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{k: part(k, v) for k, v in fields_of(value).items()})
    if not isinstance(value, bool | int | float | str | None):
        raise TypeError(
            f"{name} is a {type(value).__name__}, and inputs must be tensors, in mappings, tuples "
            "or dataclasses"
        )
    return value


def _named_arguments(forward: Callable[..., Any], example: Sequence[Any]) -> dict[str, Any]:
    signature, named = inspect.signature(forward), dict[str, Any]()
    for name, value in signature.bind(*example).arguments.items():
        is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        named |= (
            {f"{name}.{at}": each for at, each in enumerate(value)} if is_rest else {name: value}
        )
    return named


def _named_outputs(result: Any) -> dict[str, Tensor]:
    if isinstance(result, PooledOutput):
        result = result.to_dict()
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    outputs = flatten_inputs(result if isinstance(result, Mapping) else {"output": result})
    if not outputs or not all(isinstance(each, Tensor) for each in outputs.values()):
        raise TypeError("it must return a tensor, or a mapping or a tuple of tensors")
    return outputs


def _wire_dtype(name: str, tensor: Tensor) -> torch.dtype:
    """The protocol's clients have no bfloat16."""
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() == 1):
        raise TypeError(f"{name} is {tensor.dtype}, which no request or reply can hold")
    return torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype


class _Trace:
    """One run of the forward, on so many `copies` of the example, end to end."""

    def __init__(self, model: nn.Module, example: Any, device: torch.device, copies: int) -> None:
        self._recorder = recorder = Recorder()
        self._lookups, self._copies = RecordedLookups(recorder), copies
        copy = with_stand_ins(model, self._lookups.stand_in, recorder.fake_of)
        self._fakes = dict[str, Tensor](copy.named_parameters(remove_duplicate=False))
        self._fakes |= dict(copy.named_buffers(remove_duplicate=False))
        for module in copy.modules():
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
        arguments = _named_arguments(copy.forward, example)
        given = {n: t for n, t in flatten_inputs(arguments).items() if isinstance(t, Tensor)}
        if not given:
            raise ValueError("the example has no tensor")
        self.examples = {
            name: torch.cat([plain] * copies) if plain.dim() else plain
            for name, tensor in given.items()
            for plain in [tensor.detach().to("cpu", _wire_dtype(name, tensor))]
        }
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            self._inputs = {n: recorder.new_input(n, t, device) for n, t in self.examples.items()}
            self._input_values = list(map(recorder.value_of, self._inputs.values()))
            self._input_shapes = [list(map(expression_of, t.shape)) for t in self._inputs.values()]
            with _with_symbolic_len(copy), recorder.recording():
                leaves = {name: _cast(self._inputs[name], t.dtype) for name, t in given.items()}
                result = copy(
                    *(_rebuilt(*pair, leaves, self._lookups) for pair in arguments.items())
                )
                outputs = _named_outputs(result).items()
                self._outputs = {name: _cast(t, _wire_dtype(name, t)) for name, t in outputs}

    def graph(self, dense: Mapping[str, Any]) -> Graph:
        recorder, symbols = self._recorder, self._recorder.symbols
        sizes = {size for shape in self._input_shapes for size in shape if size in symbols}
        # Sizes that the forward has required to be equal get one symbol, or a number.
        settled = {size: recorder.shapes.replace(size) for size in sizes}
        settled = {size: to for size, to in settled.items() if to.is_Integer or to in sizes}

        def formula(size: Any) -> Formula:
            return from_sympy(sympy.sympify(expression_of(size)).xreplace(settled), symbols)

        def formulas(expressions: Any) -> list[Formula]:
            distinct = {repr(each): each for each in map(formula, expressions) if each is not True}
            return [distinct[text] for text in sorted(distinct)]

        def with_formulas(argument: Any) -> Any:
            match argument:
                case {"size": expression}:
                    return {"size": formula(expression)}
                case {"mapping": dict(items)}:
                    return {"mapping": {name: with_formulas(each) for name, each in items.items()}}
                case list():
                    return list(map(with_formulas, argument))
            return argument

        def named(name: str, value: int, tensor: Tensor, shape: Sequence[Any]) -> Named:
            return Named(name, value, torch_name(tensor.dtype), list(map(formula, shape)))

        each_input = zip(self._inputs.items(), self._input_values, self._input_shapes, strict=True)
        inputs = [named(name, value, t, shape) for (name, t), value, shape in each_input]
        outputs = [named(n, recorder.value_of(t), t, t.shape) for n, t in self._outputs.items()]
        self._require_free_rows(inputs)
        names = self._weight_names(dense)
        stored = recorder.stored.items()
        ragged = {
            Ragged(size, source): None
            for keys, lengths in self._lookups.bags
            if type(size := formula(keys.shape[0])) is str
            and (source := recorder.sources.get(recorder.value_of(lengths)))
        }
        flows = [
            [symbols_of(["+", *map(formula, side)]) for side in flow] for flow in recorder.flows
        ]
        graph = Graph(
            inputs,
            outputs,
            weights=[
                named(names[id(t)], value, t, t.shape) for value, t in stored if id(t) in names
            ],
            constants={str(value): _whole(t) for value, t in stored if id(t) not in names},
            reads=self._lookups.reads,
            steps=[
                dataclasses.replace(
                    step,
                    arguments=with_formulas(step.arguments),
                    options=with_formulas({"mapping": step.options})["mapping"],
                )
                for step in recorder.steps
            ],
            conditions=formulas(recorder.conditions()),
            allocations=[each for each in formulas(recorder.allocations) if symbols_of(each)],
            ragged=[bags for bags in ragged if any(i.shape[:1] == [bags.keys] for i in inputs)],
            rows=None,
        )
        return dataclasses.replace(graph, rows=_rows_of(graph, flows))

    def _require_free_rows(self, inputs: list[Named]) -> None:
        """A forward that has taken two copies of the example would take any other number too."""
        for given in inputs if self._copies > 1 else ():
            if given.shape[:1] == [0]:
                raise ValueError(f"the example's {given.name} is empty, so it shows no size")
            if given.shape and type(given.shape[0]) is int:
                raise ValueError(
                    f"it makes a plain number of the first size of {given.name}, as int(), range() "
                    "or a loop over rows does, where x.shape[0] and torch.arange would not"
                )

    def _weight_names(self, dense: Mapping[str, Any]) -> dict[int, str]:
        """By the id of each tensor that the dense state holds as it is, or under FSDP2 whole."""
        names = {}
        for name, fake in self._fakes.items():
            own, saved = self._recorder.original_of(fake), dense.get(name)
            if not isinstance(saved, Tensor) or (saved.shape, saved.dtype) != (
                own.shape,
                own.dtype,
            ):
                continue
            if hasattr(own, "full_tensor") or saved.data_ptr() == own.data_ptr():
                names[id(own)] = name
        return names


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _whole(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "full_tensor"):
        raise ValueError("it reads a sharded tensor that its state_dict() lacks")
    return tensor.detach().to("cpu", copy=True)


def _rows_of(graph: Graph, flows: list[list[set[str]]]) -> str | None:
    """The first size of all outputs and inputs, unless the shapes show that rows are mixed."""
    rows = graph.outputs[0].shape[:1]
    if not rows or type(rows[0]) is not str or any(step.symbols for step in graph.steps):
        return None
    growing, lengths = {*rows, *(bags.keys for bags in graph.ragged)}, set()
    for each in (*graph.inputs, *graph.outputs):
        first = each.shape[0] if each.shape else None
        if (
            type(first) is not str
            or first not in growing
            or (each in graph.outputs) > (first in rows)
        ):
            return None
        if symbols_of(["+", *each.shape[1:]]) & growing:
            return None
        lengths |= {each.name} if first in rows else set()
    if any(bags.keys in rows or bags.lengths not in lengths for bags in graph.ragged):
        return None
    is_reduced = any(given & growing and not made & growing for given, made in flows)
    return None if is_reduced else rows[0]
