"""Makes a graph of what has been recorded: settles the symbols, and keeps the steps that matter."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from torch import Tensor
from torch.utils._sympy.functions import Max

from heterps.backend.operands import torch_name
from heterps.program.graph import Graph, Named, Ragged, Step, references
from heterps.program.independence import RowFlow
from heterps.program.operators import POINTWISE, family
from heterps.program.recorder import Recorder
from heterps.program.sizes import Formula, from_sympy
from heterps.program.stand_ins import RecordedLookups


def _with_sizes(argument: Any, change: Any) -> Any:
    match argument:
        case {"size": size}:
            return {"size": change(size)}
        case {"mapping": dict(items)}:
            return {"mapping": {name: _with_sizes(each, change) for name, each in items.items()}}
        case list():
            return [_with_sizes(each, change) for each in argument]
    return argument


def _step_with_sizes(step: Step, change: Any) -> Step:
    options = {name: _with_sizes(each, change) for name, each in step.options.items()}
    return dataclasses.replace(step, arguments=_with_sizes(step.arguments, change), options=options)


def _read_by(step: Step, kind: str) -> set[Any]:
    return set(references([*step.arguments, *step.options.values()], kind))


def _needed(steps: list[Step], outputs: Iterable[int]) -> tuple[list[Step], set[int]]:
    """The steps that lead to an output or have an effect, and the values that they read."""
    kept, values = [], set(outputs)
    for step in reversed(steps):
        if step.writes or step.symbols or not step.results or values.intersection(step.results):
            kept.append(step)
            values |= _read_by(step, "value")
    return kept[::-1], values


def _squeeze_conditions(steps: list[Step], squeezed: Mapping[int, list[Any]]) -> list[Any]:
    """A `squeeze` would drop an axis that happens to be 1, and the program keeps it. That is the
    same only as long as no later step counts axes.
    """
    conditions, spared = [], dict(squeezed)
    for step in steps:
        sizes = [size for value in _read_by(step, "value") for size in spared.get(value, ())]
        if family(step.operator) not in (*POINTWISE, "linear", "to"):
            conditions += [sympy.Ne(size, 1) for size in sizes]
        elif sizes:
            spared |= dict.fromkeys(step.results, sizes)
    return conditions


def _is_size_or_zero(maximum: Any, sizes: set[Any]) -> bool:
    """Whether it is `max(0, size)`. The symbols have no sign."""
    return len(maximum.args) == 2 and maximum.args[0] == 0 and maximum.args[1] in sizes


def _place_of(tensor: Any) -> object:
    """Of a tensor that FSDP2 has sharded, that is the place of this rank's part."""
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _stored(
    recorder: Recorder, read: set[int], dense: Mapping[str, Any]
) -> tuple[dict[int, str], dict[int, Tensor]]:
    """By value, the names of the tensors that the dense state holds, and copies of the others."""
    names = {_place_of(each): name for name, each in dense.items() if isinstance(each, Tensor)}
    weights, constants = {}, {}
    for value in sorted(read & recorder.stored.keys()):
        if (name := names.get(_place_of(tensor := recorder.stored[value]))) is not None:
            weights[value] = name
        elif hasattr(tensor, "to_local"):
            raise ValueError("it reads a sharded tensor that its state_dict() lacks")
        else:
            constants[value] = tensor.detach().to("cpu", copy=True)
    return weights, constants


def _takes_other_weights(
    recorder: Recorder, constants: Mapping[int, Tensor], dense: Mapping[str, Any]
) -> bool:
    """Training may change a model's extra state, and any floats that it keeps for itself."""
    own = (tensor for value, tensor in constants.items() if value not in recorder.literals)
    has_extra_state = any(name.endswith("_extra_state") for name in dense)
    return not has_extra_state and not any(tensor.is_floating_point() for tensor in own)


def assemble(
    recorder: Recorder, lookups: RecordedLookups, outputs: dict[str, int], dense: Mapping[str, Any]
) -> Graph:
    """`dense` is the model's live state. `outputs` has the value of each."""
    symbols = recorder.symbols
    # Sizes that the forward has required to be equal get one symbol, or a number.
    sizes = {
        size for value in recorder.inputs for size in recorder.shapes[value] if size in symbols
    }
    settled = {size: recorder.shape_env.replace(size) for size in sizes}
    settled = {size: to for size, to in settled.items() if to.is_Integer or to in sizes}

    def settle(size: Any) -> Any:
        size = sympy.sympify(size).xreplace(settled)
        return size.xreplace({m: m.args[1] for m in size.atoms(Max) if _is_size_or_zero(m, sizes)})

    def formula(size: Any) -> Formula:
        return from_sympy(size, symbols)

    def formulas(expressions: Iterable[Any]) -> list[Formula]:
        return sorted((formula(each) for each in set(expressions) if each.free_symbols), key=repr)

    def named(name: str, value: int) -> Named:
        shape = list(map(formula, shapes[value]))
        return Named(name, value, torch_name(recorder.dtypes[value]), shape)

    shapes = {value: list(map(settle, shape)) for value, shape in recorder.shapes.items()}
    steps, read = _needed(
        [_step_with_sizes(s, settle) for s in recorder.finished_steps()], outputs.values()
    )
    conditions = [*recorder.shape_env.conditions(), *_squeeze_conditions(steps, recorder.squeezed)]
    conditions = list(map(settle, conditions))
    made = (value for step in steps for value in step.results)
    allocations = [settle(size) for value in made for size in recorder.allocations.get(value, ())]

    # An input that no step reads is passed over, unless it alone gives a size that is needed.
    used = [*conditions, *allocations, *(size for step in steps for size in _read_by(step, "size"))]
    lacking = set().union(*(each.free_symbols for each in used))
    lacking -= {size for value in recorder.inputs if value in read for size in shapes[value]}
    inputs = {
        v: n for v, n in recorder.inputs.items() if v in read or lacking.intersection(shapes[v])
    }
    if not inputs:
        raise ValueError("its result depends on no tensor of the example")
    firsts = {size for value in inputs for size in shapes[value][:1] if size in symbols}
    bags = {
        (shapes[keys][0], lengths): recorder.sources[lengths]
        for keys, lengths in lookups.bags
        if shapes[keys][0] in firsts and recorder.sources.get(lengths) in inputs
    }
    rows = next(iter(shapes[next(iter(outputs.values()))]), None)
    joins = (
        rows in firsts
        and all(keys != rows and shapes[given] == [rows] for (keys, _), given in bags.items())
        and RowFlow(shapes, recorder.dtypes, rows, bags, lookups.of_columns).keeps_apart(
            list(inputs), steps, list(outputs.values())
        )
    )

    weights, constants = _stored(recorder, read, dense)
    return Graph(
        inputs=[named(name, value) for value, name in inputs.items()],
        ignored=[name for value, name in recorder.inputs.items() if value not in inputs],
        outputs=[named(name, value) for name, value in outputs.items()],
        weights=[named(name, value) for value, name in weights.items()],
        constants={str(value): tensor for value, tensor in constants.items()},
        reads=lookups.reads,
        steps=[_step_with_sizes(step, formula) for step in steps],
        conditions=formulas(conditions),
        allocations=formulas(allocations),
        ragged=list({Ragged(symbols[keys], inputs[given]): 0 for (keys, _), given in bags.items()}),
        rows=symbols[rows] if joins else None,
        takes_other_weights=_takes_other_weights(recorder, constants, dense),
    )
