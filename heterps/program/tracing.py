"""From a live model and an example of its inputs to a graph."""

import logging
import threading
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from heterps.engine.front import recording_forward
from heterps.inference.copying import with_stand_ins
from heterps.inference.references import is_users
from heterps.nn.flatten import flatten_inputs
from heterps.program.assembly import assemble
from heterps.program.fakes import LeftOverError
from heterps.program.graph import Graph
from heterps.program.recorder import Recorder
from heterps.program.signature import named_arguments, named_outputs, rebuilt, wire_dtype
from heterps.program.sizes import evaluate, symbols_of
from heterps.program.stand_ins import RecordedLookups
from heterps.program.symbolic_len import with_symbolic_len

_TRACING = threading.Lock()
_FAKE_LOG = logging.getLogger(FakeTensor.__module__)


def trace(model: nn.Module, example: Any, dense: Mapping[str, Any], device: torch.device) -> Graph:
    """The model's forward in `eval()`, for inputs of any size. It holds nothing of the example's
    data, and refers to the tensors of `dense`, its live state, by their names.
    """
    if not isinstance(example, tuple) or hasattr(example, "_fields"):
        raise TypeError(
            f"example is a {type(example).__name__}; pass a tuple of forward's arguments, such as "
            "example=(batch,)"
        )
    with _TRACING:
        was_disabled, _FAKE_LOG.disabled = _FAKE_LOG.disabled, True  # It logs what it then raises.
        try:
            return with_symbolic_len(lambda: _with_free_rows(model, example, dense, device))
        except Exception as error:
            raise ValueError(
                f"forward cannot be stored for example=: {_problem(error)}. Nothing was saved; "
                "change that, or save with no example"
            ) from error
        finally:
            _FAKE_LOG.disabled = was_disabled


def _problem(error: Exception) -> str:
    problem = f"{str(error).strip() or repr(error)}".partition("\n")[0][:400]
    if isinstance(error, GuardOnDataDependentSymNode):
        problem = "some Python code depends on a tensor's values, which torch.where may replace"
    places = [
        f" ({frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users(frame.f_globals.get("__name__"))
    ]
    return problem + "".join(places[-1:])


def _fixed_rows(graph: Graph) -> dict[str, int]:
    firsts = {given.name: given.shape[0] for given in graph.inputs if given.shape}
    return {name: size for name, size in firsts.items() if type(size) is int}


def _with_free_rows(
    model: nn.Module, example: Any, dense: Mapping[str, Any], device: torch.device
) -> Graph:
    """A size of 1 cannot become a symbol, so such an example is given twice, if it may be."""
    graph, _ = _trace(model, example, dense, device, copies=1)
    if not _fixed_rows(graph):
        return graph
    try:
        doubled, sizes = _trace(model, example, dense, device, copies=2)
    except LeftOverError:
        raise
    except Exception:  # The model itself has fixed them.
        return graph
    for name, size in _fixed_rows(doubled).items():
        if not size:
            raise ValueError(f"the example's {name} is empty, so it shows no size")
        raise ValueError(
            f"it makes a plain number of the first size of {name}, as int(), range() or a loop "
            "over rows does, where x.shape[0] and torch.arange would not"
        )
    known = (condition for condition in doubled.conditions if symbols_of(condition) <= sizes.keys())
    return doubled if all(evaluate(condition, sizes) for condition in known) else graph


def _trace(
    model: nn.Module, example: Any, dense: Mapping[str, Any], device: torch.device, copies: int
) -> tuple[Graph, dict[str, int]]:
    """One run of the forward, on so many copies of the example. Also gives the example's sizes."""
    lookups = RecordedLookups(recorder := Recorder())
    copy = with_stand_ins(model, lookups.stand_in, recorder.fake_of)
    _take_plain_paths(copy)
    arguments = named_arguments(copy.forward, example)
    given = {name: t for name, t in flatten_inputs(arguments).items() if isinstance(t, Tensor)}
    inputs, sizes = {}, dict[str, int]()
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        for name, tensor in given.items():
            shape = {f"{name}.shape[{axis}]": size for axis, size in enumerate(tensor.shape)}
            sizes |= shape
            shape |= {first: copies * shape[first] for first in list(shape)[:1]}
            inputs[name] = recorder.new_input(name, shape, wire_dtype(name, tensor), device)
        with recording_forward(), recorder.recording():
            copy.eval()  # A model may compute or change something there.
            leaves = {name: inputs[name].to(tensor.dtype) for name, tensor in given.items()}
            result = copy(*(rebuilt(*pair, leaves, lookups) for pair in arguments.items()))
            outputs = {name: recorder.value_of(t) for name, t in named_outputs(result).items()}
    return assemble(recorder, lookups, outputs, dense), sizes


def _take_plain_paths(model: nn.Module) -> None:
    """torch's stacks of attention layers would look at their masks' values, for a shorter way.
    On a GPU, its recurrent layers would look at their weights' addresses.
    """

    def with_default(name: str, place: int) -> Any:
        def hook(_: nn.Module, arguments: Any, named: dict[str, Any]) -> Any:
            is_given = len(arguments) > place or named.get(name) is not None
            return arguments, named if is_given else named | {name: False}

        return hook

    for module in model.modules():
        if type(module) is nn.TransformerEncoder:
            module.use_nested_tensor = False
            module.register_forward_pre_hook(with_default("is_causal", 3), with_kwargs=True)
        elif type(module) is nn.TransformerDecoder:
            module.register_forward_pre_hook(with_default("tgt_is_causal", 6), with_kwargs=True)
        elif isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = lambda: None
