"""Nested Python values in one safetensors file: JSON for the structure, and no pickle."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heterps.checkpoint import tensors as layout

_NOTE = "tree"
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"counter": Counter, "dict": dict}  # MultiStepLR's state holds a Counter.


class Packed:
    """A value that is known to be storable. It refers to the value's tensors."""

    def __init__(self, name: str, value: object) -> None:
        self._tensors: dict[str, Tensor] = {}
        try:
            self._tree = json.dumps(self._pack(name, value), separators=(",", ":"))
        except RecursionError:
            raise ValueError(f"{name} holds itself, or is nested too deeply to save") from None
        self.bytes = sum(tensor.nbytes for tensor in self._tensors.values())

    def pieces(self, allocate: layout.Allocate = layout.fresh_memory) -> Iterator[memoryview]:
        return layout.pieces(self._tensors, {_NOTE: self._tree}, allocate)

    def _pack(self, where: str, value: Any) -> object:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: self._keep(where, torch.from_numpy(np.array(value)))}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, bool | int | float | str | None):
            return value
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, Tensor):
            return {"tensor": self._keep(where, value)}
        if isinstance(value, Mapping):
            pairs = [
                [self._pack(where, key), self._pack(f"{where}.{key}", item)]
                for key, item in value.items()
            ]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list):
            return [self._pack(f"{where}.{at}", item) for at, item in enumerate(value)]
        for kind, sequence in _SEQUENCES.items():
            if isinstance(value, sequence):
                return {kind: self._pack(where, list(value))}
        raise TypeError(
            f"{where} is a {type(value).__name__}, which cannot be saved without pickle; use "
            "numbers, strings, bytes, tensors, arrays, lists, tuples, sets and dictionaries"
        )

    def _keep(self, where: str, tensor: Tensor) -> str:
        if tensor.layout != torch.strided or tensor.dtype not in layout.DTYPES.values():
            raise TypeError(
                f"{where} is a tensor of {tensor.dtype} and {tensor.layout}, which safetensors "
                "cannot hold; convert it"
            )
        if tensor.is_meta:
            raise ValueError(f"{where} is on the meta device, and has no values to save")
        name = where.encode(errors="backslashreplace").decode()  # A header is UTF-8.
        while name in self._tensors:
            name += f"#{len(self._tensors)}"
        self._tensors[name] = tensor
        return name


def unpack(data: memoryview, take: Callable[[Tensor], Tensor]) -> Any:
    """The value, with `take` applied to each tensor, which shares `data`. Raises ValueError."""
    tensors, notes = layout.parse(data)

    def value(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(value, node))
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        match kind, content:  # Each tensor is used once, so the value is no larger than the file.
            case "float", str():
                return float(content)
            case "bytes", str():
                return bytes.fromhex(content)
            case "tensor", str():
                return take(tensors.pop(content))
            case "array", str():
                return tensors.pop(content).numpy().copy()
            case "scalar", str():
                return tensors.pop(content).numpy()[()]
            case _, list() if kind in _MAPPINGS and all(type(pair) is list for pair in content):
                return _MAPPINGS[kind](dict(value(content)))
            case _, list() if kind in _SEQUENCES:
                return _SEQUENCES[kind](value(content))
        raise ValueError(f"{node!r:.40} is unknown")

    try:
        return value(json.loads(notes[_NOTE]))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"does not hold a saved value ({error!r})") from error
