"""A forward's arguments and its result, as the named tensors of a request and of a reply."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.nn.flatten import fields_of, flatten_inputs, key_text
from heterps.nn.inputs import as_sparse_batch
from heterps.nn.outputs import PooledOutput
from heterps.program.stand_ins import RecordedLookups


def named_arguments(forward: Callable[..., Any], example: Sequence[Any]) -> dict[str, Any]:
    signature, named = inspect.signature(forward), dict[str, Any]()
    for name, value in signature.bind(*example).arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}.{at}": each for at, each in enumerate(value)}
        else:
            named[name] = value
    return named


def rebuilt(name: str, value: Any, leaves: Mapping[str, Tensor], lookups: RecordedLookups) -> Any:
    """An argument with other tensors, which `leaves` has under the names of `flatten_inputs`."""

    def part(key: object, item: Any) -> Any:
        return rebuilt(f"{name}.{key_text(key)}", item, leaves, lookups)

    if isinstance(value, Tensor):
        return leaves[name]
    if isinstance(value, Mapping):
        own = copy.copy(value) if isinstance(value, dict) else {}
        own.update({key: part(key, item) for key, item in value.items()})
        return own
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([part(*pair) for pair in enumerate(value)])
    if (batch := as_sparse_batch(value)) is not None:
        features, parts = batch.keys(), range(2 if batch.weights_or_none() is None else 3)
        return lookups.joined(
            {f: tuple(leaves[f"{name}.{key_text(f)}.{at}"] for at in parts) for f in features}
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{k: part(k, v) for k, v in fields_of(value).items()})
    if not isinstance(value, bool | int | float | str | None):
        raise TypeError(
            f"{name} is a {type(value).__name__}, and inputs must be tensors, in mappings, tuples "
            "or dataclasses"
        )
    return value


def named_outputs(result: Any) -> dict[str, Tensor]:
    if isinstance(result, PooledOutput):
        result = result.to_dict()
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    outputs = flatten_inputs(result if isinstance(result, Mapping) else {"output": result})
    if not outputs or not all(isinstance(each, Tensor) for each in outputs.values()):
        raise TypeError("it must return a tensor, or a mapping or a tuple of tensors")
    return {name: each.to(wire_dtype(name, each)) for name, each in outputs.items()}


def wire_dtype(name: str, tensor: Tensor) -> torch.dtype:
    """The protocol's clients have no bfloat16."""
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() == 1):
        raise TypeError(f"{name} is {tensor.dtype}, which no request or reply can hold")
    return torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype
