"""What a stored program holds. docs/format.md describes it."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from heterps.backend.operands import torch_name
from heterps.program.operators import is_in_place
from heterps.program.sizes import Formula
from heterps.records import from_json

VERSION = 1

TORCH_NAMES: dict[str, Any] = {
    torch_name(value): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}


def references(argument: Any, kind: str) -> Iterator[Any]:
    """The values or the sizes in a step's argument, as `kind` is "value" or "size"."""
    if isinstance(argument, dict) and kind in argument:
        yield argument[kind]
    elif isinstance(argument, dict | list):
        items = argument.get("mapping", {}).values() if isinstance(argument, dict) else argument
        for item in items:
            yield from references(item, kind)


@dataclass(frozen=True)
class Named:
    """An input, an output, or a tensor of the dense state."""

    name: str
    value: int
    """The number by which steps refer to it."""
    dtype: str
    shape: list[Formula]
    """An input's sizes are numbers or symbols, and a weight's are numbers."""


@dataclass(frozen=True)
class Step:
    operator: str
    """One of ATen's with its overload, such as `add.Tensor`; or `look_up`."""
    arguments: list[Any]
    options: dict[str, Any]
    results: list[int]
    """The values that it makes, one for each tensor or number that it returns."""
    symbols: dict[str, list[int]]
    """The sizes that depend on data, and that it finds: a result, and for a tensor an axis."""

    @property
    def writes(self) -> bool:
        """Whether it changes a tensor that it is given."""
        return is_in_place(self.operator) or "out" in self.options


@dataclass(frozen=True)
class ReadFeature:
    name: str
    table: str
    pooling: Literal["sum", "mean", "cvm"]
    dim: int
    """Its columns in the lookup's output."""


@dataclass(frozen=True)
class TableRead:
    """What one heterps module reads."""

    features: list[ReadFeature]
    pooled: bool


@dataclass(frozen=True)
class Ragged:
    """The input `lengths` divides into bags the inputs whose first size is the symbol `keys`."""

    keys: str
    lengths: str


@dataclass(frozen=True)
class Graph:
    inputs: list[Named]
    ignored: list[str]
    """The example's other tensors, which the forward does not read."""
    outputs: list[Named]
    weights: list[Named]
    constants: dict[str, torch.Tensor]
    """By value, in decimal: the tensors that the model holds outside its `state_dict()`."""
    reads: list[TableRead]
    steps: list[Step]
    conditions: list[Formula]
    """The steps are the model's forward wherever these hold."""
    allocations: list[Formula]
    """The bytes of the tensors that the steps make."""
    ragged: list[Ragged]
    rows: str | None
    """The symbol that counts rows, if each row's outputs depend on that row's inputs alone."""
    takes_other_weights: bool
    """Whether a later dense state brings all that training changes, as far as can be seen."""

    def stored(self) -> dict[str, Any]:
        fields = dataclasses.asdict(dataclasses.replace(self, constants={}))
        return {"version": VERSION, **fields, "constants": self.constants}

    @staticmethod
    def from_stored(stored: Any) -> "Graph":
        """Raises ValueError."""
        version = stored.get("version") if isinstance(stored, dict) else None
        if version != VERSION:
            raise ValueError(f"it has version {version!r:.20}, and this heterps reads {VERSION}")
        graph: Graph = from_json(Graph, {k: v for k, v in stored.items() if k != "version"})
        return graph
