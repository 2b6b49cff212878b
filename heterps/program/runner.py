"""Runs a stored graph, one operator after another. It compiles and evaluates no text."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heterps.nn.inputs import SparseBatch
from heterps.program.graph import TORCH_NAMES, Graph, Named, Step, TableRead
from heterps.program.index_checks import IndexChecks, TooLargeError
from heterps.program.operators import allowed_operator, family
from heterps.program.sizes import Formula, Sizes, evaluate, shown, symbols_of

LOOK_UP = "look_up"

Lookups = Callable[[TableRead], Callable[[Any], Tensor]]
"""Gives a module's lookup: from a batch to `[samples, sum of dims]`, or `[keys, largest dim]`."""

# While a program runs, one dictionary has its values by number and its symbols by name.
_Values = dict[Any, Any]
_Getter = Callable[[_Values], Any]


class SizeError(ValueError):
    """The inputs have sizes for which the program is not the model's forward."""


class _Limits(NamedTuple):
    """Those that can be checked at one point of a run."""

    conditions: list[Formula]
    allocations: list[Formula]


class _Call(NamedTuple):
    function: Callable[..., Any]
    check: Callable[..., None] | None
    arguments: _Getter
    options: _Getter
    step: Step
    limits: _Limits | None
    freed: list[int]


class Runner:
    """A graph with its weights on a device. Building it raises ValueError if they do not fit."""

    def __init__(
        self,
        graph: Graph,
        dense: Mapping[str, Any],
        device: torch.device,
        lookups: Lookups,
        most_bytes: int,
    ) -> None:
        """No run makes a tensor of more than `most_bytes`."""
        self.graph, self.device, self._most_bytes = graph, device, most_bytes
        stored = {weight.value: _weight(weight, dense) for weight in graph.weights}
        stored |= {int(value): tensor for value, tensor in graph.constants.items()}
        self._stored = {value: tensor.to(device, copy=True) for value, tensor in stored.items()}
        self._checks = IndexChecks(self._stored.values(), most_bytes)
        self._lookups = list(map(lookups, graph.reads))

        sizes = (size for given in graph.inputs for size in given.shape)
        self._known: set[int | str] = {*self._stored, *(given.value for given in graph.inputs)}
        self._known.update(size for size in sizes if type(size) is str)
        self._waiting = _Limits(list(graph.conditions), list(graph.allocations))
        self._first_limits = self._take_limits()
        self._calls: list[_Call] = []
        self._last_use: dict[int, int] = {}
        for step in graph.steps:
            self._calls.append(self._call(step))
        if any(self._waiting) or not self._known >= {output.value for output in graph.outputs}:
            raise ValueError("it needs a size or an output that no step gives")
        for output in graph.outputs:
            self._last_use.pop(output.value, None)
        for value, at in self._last_use.items():
            self._calls[at].freed.append(value)

    # Building.

    def _take_limits(self) -> _Limits:
        """Those that are still waiting, and whose symbols are now all known."""
        ready = _Limits([], [])
        for waiting, taken in zip(self._waiting, ready, strict=True):
            taken += [formula for formula in waiting if symbols_of(formula) <= self._known]
            waiting[:] = [formula for formula in waiting if not symbols_of(formula) <= self._known]
        return ready

    def _call(self, step: Step) -> _Call:
        function = (
            functools.partial(_look_up, self._lookups)
            if step.operator == LOOK_UP
            else _operator_of(step)
        )
        check = getattr(self._checks, family(step.operator).lstrip("_"), None)
        arguments, options = self._getter(step.arguments), self._getter({"mapping": step.options})
        self._known.update(step.results, step.symbols)
        self._last_use.update(dict.fromkeys(step.results, len(self._calls)))
        limits = self._take_limits() if step.symbols else None
        return _Call(function, check, arguments, options, step, limits, [])

    def _getter(self, argument: Any) -> _Getter:
        match argument:
            case {"value": int(value)} if value in self._known:
                self._last_use[value] = len(self._calls)
                return itemgetter(value)
            case {"size": formula} if symbols_of(formula) <= self._known:
                return lambda values: evaluate(formula, values)
            case {"mapping": dict(items)} if items:
                names, getter = list(items), self._getter(list(items.values()))
                return lambda values: dict(zip(names, getter(values), strict=True))
            case list() if any(isinstance(item, list | dict) for item in argument):
                getters = list(map(self._getter, argument))
                return lambda values: [get(values) for get in getters]
            case {"mapping": dict()}:
                argument = {}
            case {"torch": "device"}:
                argument = self.device
            case {"torch": str(name)} if name in TORCH_NAMES:
                argument = TORCH_NAMES[name]
            case dict() | Tensor():
                raise ValueError(f"it has the unknown argument {argument!r:.60}")
        return lambda _: argument

    # Running.

    def _check(self, limits: _Limits, sizes: Sizes) -> int:
        for condition in limits.conditions:
            if not evaluate(condition, sizes):
                found = ", ".join(f"{name} is {sizes[name]}" for name in symbols_of(condition))
                raise SizeError(f"the program holds only where {shown(condition)}, and {found}")
        largest = max([evaluate(formula, sizes) for formula in limits.allocations], default=0)
        if largest > self._most_bytes:
            raise TooLargeError(largest)
        return math.ceil(largest)

    def check(self, sizes: Sizes) -> int:
        """Returns the bytes of the largest tensor, as far as the inputs' sizes tell."""
        return self._check(self._first_limits, sizes)

    @torch.inference_mode()
    def run(self, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        """The inputs are on the device, and may be written to. Their `sizes` have been checked."""
        values: _Values = {**self._stored, **sizes}
        values.update(zip([given.value for given in self.graph.inputs], inputs, strict=True))
        for function, check, get_arguments, get_options, step, limits, freed in self._calls:
            arguments, options = get_arguments(values), get_options(values)
            if check is not None:
                check(*arguments, **options)
            result = function(*arguments, **options)
            if type(result) is Tensor:
                values[step.results[0]] = result
            else:
                values.update(zip(step.results, results_of(result), strict=True))
            if limits is not None:
                for symbol, (value, *axis) in step.symbols.items():
                    values[symbol] = values[value].shape[axis[0]] if axis else values[value]
                self._check(limits, values)
            for value in freed:
                del values[value]
        return [values[output.value] for output in self.graph.outputs]

    @contextlib.contextmanager
    def reading(self, lookups: Lookups) -> Iterator[None]:
        """For a trial with other rows, before any other thread has this runner."""
        own, self._lookups[:] = self._lookups.copy(), map(lookups, self.graph.reads)
        try:
            yield
        finally:
            self._lookups[:] = own


def results_of(result: Any) -> list[Any]:
    """What an operator has returned, as a flat list."""
    if isinstance(result, list | tuple):
        return list(itertools.chain.from_iterable(map(results_of, result)))
    return [] if result is None else [result]


def _look_up(lookups: Sequence[Callable[[Any], Tensor]], read: int, batch: Any) -> Tensor:
    return lookups[read](batch if type(batch) is dict else SparseBatch(*batch))


def _operator_of(step: Step) -> Callable[..., Any]:
    if (operator := allowed_operator(step.operator)) is not None:
        rest = operator._schema.arguments[len(step.arguments) :]  # noqa: SLF001
        required = {each.name for each in rest if not each.has_default_value()}
        has_room = len(step.arguments) <= len(operator._schema.arguments)  # noqa: SLF001
        if has_room and required <= step.options.keys() <= {each.name for each in rest}:
            return operator
    raise ValueError(
        f"it calls {step.operator!r:.60}, which this heterps does not allow, or torch "
        f"{torch.__version__} does not have in that form"
    )


def _weight(weight: Named, dense: Mapping[str, Any]) -> Tensor:
    tensor = dense.get(weight.name)
    fits = isinstance(tensor, Tensor) and list(tensor.shape) == weight.shape
    if not isinstance(tensor, Tensor) or not fits or tensor.dtype != TORCH_NAMES.get(weight.dtype):
        raise ValueError(
            f"it needs {weight.name!r:.80} as {weight.dtype:.20} {weight.shape}, and the dense "
            "state has no such tensor"
        )
    return tensor
