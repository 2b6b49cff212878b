"""Checking a request against the tables, whichever way it came."""

import itertools
import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from heterps.errors import ServerError
from heterps.serving.catalog import Catalog
from heterps.serving.protocol import DATATYPES, DTYPES, Array
from heterps.serving.settings import Limits
from heterps.table.config import counts_clicks

_MOST_NAME = 128
_MOST_LISTED = 2000  # An error of gRPC must fit in its headers.

# The most that a number takes as JSON text. Before that, it is a Python float for a moment.
_JSON_BYTES = 24

_INTEGERS = ("INT64", "UINT64", "INT32", "UINT32")
_OUTPUTS = {"VALUES": "FP32", "FOUND": "BOOL", "OUTPUT0": "FP32"}
_WRITES = {
    "pull": ("KEYS",),
    "push": ("KEYS", "GRADS", "SHOW", "CLICK"),
    "assign": ("KEYS", "VALUES"),
    "erase": ("KEYS",),
}
WRITES = tuple(_WRITES)
_SHOW_AND_CLICK = ("SHOW", "CLICK")


def bad(message: str) -> ServerError:
    return ServerError(400, message)


def other_version(asked: str, served: str) -> ServerError:
    return ServerError(404, f"version {asked!r:.40} is not being served; ask for {served}, or none")


Shapes = dict[str, tuple[int, ...]]


@dataclass(slots=True)
class Plan:
    """What has been worked out for a lookup, kept for the next that differs only in its data."""

    catalog: Catalog | None = None
    """The tables that `shapes` and `reply_bytes` hold for."""
    shapes: Shapes = field(default_factory=dict)
    reply_bytes: int = 0
    last_reply: tuple[str, Shapes] | None = None
    """The version and shapes that `reply_json` describes."""
    reply_json: bytes = b""


@dataclass(slots=True)
class Request:
    model: str
    version: str = ""
    """The only one that will do, if any."""
    id: str = ""
    inputs: dict[str, Array] = field(default_factory=dict)
    """They must not be written to, since requests may share them. They may be unaligned."""
    outputs: dict[str, bool] = field(default_factory=dict)
    """Whether each is wanted in binary. With none, all are wanted."""
    binary: bool = True
    """Of the outputs, if none is named."""
    parameters: dict[str, Any] = field(default_factory=dict)
    plan: Plan = field(default_factory=Plan)


@dataclass(slots=True)
class Reply:
    version: str
    outputs: dict[str, Array]
    shapes: Shapes


class Bags(NamedTuple):
    lengths: Array
    weights: Array | None


@dataclass(slots=True)
class Lookup:
    """A request that fits `catalog`."""

    pieces: list[tuple[str, Array]]
    """Tables, and their keys."""
    catalog: Catalog
    version: str
    shapes: Shapes
    """Of the outputs that are wanted."""
    bytes: int
    """Of the reply, or of the rows that it is pooled from."""
    bags: Bags | None = None

    # Once it has been answered. These share their memory with the whole batch.
    rows: list[Array] = field(init=False)
    """For each piece."""
    found: Array = field(init=False)
    pooled: Array = field(init=False)

    def outputs(self) -> dict[str, Array]:
        outputs = {}
        for name, shape in self.shapes.items():
            if name == "VALUES":
                output = self.pooled if self.bags else self.rows[0]
            elif name == "FOUND":
                output = self.found
            else:
                output = np.concatenate([rows.ravel() for rows in self.rows])
            outputs[name] = output if output.shape == shape else output.reshape(shape)
        return outputs


@dataclass(slots=True)
class Write:
    operation: str
    table: str
    tensors: dict[str, Array]
    """Flat keys, and what goes with each, under the names of the inputs."""
    shape: tuple[int, ...]
    """Of the keys' rows."""
    bytes: int = 0
    """Of the reply."""
    writer: str | None = None
    sequence: int = 0
    outputs: dict[str, Array] = field(default_factory=dict)
    """Once it has been done."""


def listed(names: Collection[str]) -> str:
    return textwrap.shorten(str(list(names)), _MOST_LISTED)


def require_known(
    request: Request, what: str, given: Collection[str], known: Collection[str]
) -> None:
    """`what` is "input" or "output". Where names are many, `known` should be a set or a mapping."""
    for name in given:
        if name not in known:
            raise bad(f"{request.model!r} has no {what} {name!r:.40} here; use {listed(known)}")


def typed_input(request: Request, name: str, datatypes: Sequence[str]) -> Array:
    if (tensor := request.inputs.get(name)) is None:
        raise bad(f"the input {name!r} is missing; give it as {datatypes[0]}")
    if DATATYPES[tensor.dtype] not in datatypes:
        raise bad(f"the input {name!r} is {DATATYPES[tensor.dtype]}; give it as {datatypes[0]}")
    return tensor


def require_few(name: str, count: int, limits: Limits) -> None:
    if count > limits.keys:
        raise ServerError(
            413,
            f"{name!r:.40} has {count:,} elements, and the limit is {limits.keys:,}; split the "
            "request, or raise --max-keys",
        )


def _as_int64(tensor: Array) -> Array:
    """Unsigned numbers of 64 bits keep their bits."""
    if tensor.dtype is DTYPES["INT64"]:
        return tensor
    return tensor.view(np.int64) if tensor.itemsize == 8 else tensor.astype(np.int64)


def integer_input(request: Request, name: str, limits: Limits) -> Array:
    tensor = typed_input(request, name, _INTEGERS)
    require_few(name, tensor.size, limits)
    return _as_int64(tensor)


def finite(name: str, tensor: Array, most: float = math.inf) -> Array:
    dtype = "the table's dtype" if most < math.inf else "float32"
    for extreme in (float(tensor.min()), float(tensor.max())) if tensor.size else ():
        if not (math.isfinite(extreme) and abs(extreme) <= most):
            raise bad(f"{name} holds {extreme}; give numbers that are finite in {dtype}")
    return tensor


def _floats(request: Request, name: str, shape: tuple[int, ...], most: float = math.inf) -> Array:
    """`shape` has the keys flat. They may also have their own shape."""
    tensor = typed_input(request, name, ("FP32",))
    if tensor.shape not in (shape, natural := request.inputs["KEYS"].shape + shape[1:]):
        raise bad(f"{name} has shape {list(tensor.shape)}; for these keys, give {list(natural)}")
    return finite(name, tensor, most).reshape(shape)


def counts_input(request: Request, name: str, keys: int, limits: Limits, of: str = "KEYS") -> Array:
    counts = integer_input(request, name, limits)
    if (counts.size and not 0 <= counts.min() <= counts.max() <= keys) or counts.sum() != keys:
        raise bad(f"{name} must not be negative, and must add up to the {keys:,} of {of}")
    return counts


def wanted_shapes(request: Request, shapes: Shapes) -> Shapes:
    """Of the outputs that the request names, in its order; or else of all."""
    require_known(request, "output", request.outputs, shapes)
    return {name: shapes[name] for name in request.outputs} if request.outputs else shapes


def reply_bytes(
    request: Request,
    shapes: Shapes,
    rows_bytes: int,
    limits: Limits,
    datatypes: Mapping[str, str] = _OUTPUTS,
) -> int:
    """The size of a reply of these outputs, or `rows_bytes` if that is more, within the limit."""
    size = 0
    for name, shape in shapes.items():
        binary = request.outputs.get(name, request.binary)
        size += math.prod(shape) * (DTYPES[datatypes[name]].itemsize if binary else _JSON_BYTES)
    if (size := max(size, rows_bytes)) > limits.reply_bytes:
        raise ServerError(
            413,
            f"the reply or its rows would take {size:,} bytes, and the limit is "
            f"{limits.reply_bytes:,}; split the request, ask for binary outputs, or raise "
            "--max-reply",
        )
    return size


def check_lookup(request: Request, catalog: Catalog, limits: Limits) -> Lookup:
    if request.model == catalog.all_tables_model:
        return _check_all_tables(request, catalog, limits)
    plan, inputs, bags = request.plan, request.inputs, None
    if plan.catalog is not catalog:
        plan.shapes, plan.reply_bytes = _check_shapes(request, catalog, limits)
        plan.catalog = catalog
    keys = _as_int64(inputs["KEYS"]).ravel()
    if "LENGTHS" in inputs:
        lengths = counts_input(request, "LENGTHS", keys.size, limits).ravel()
        weights = _floats(request, "WEIGHTS", keys.shape) if "WEIGHTS" in inputs else None
        bags = Bags(lengths, weights)
    pieces = [(request.model, keys)]
    return Lookup(pieces, catalog, request.version, plan.shapes, plan.reply_bytes, bags)


def _check_shapes(request: Request, catalog: Catalog, limits: Limits) -> tuple[Shapes, int]:
    """The checks of one table's lookup that read no data. Gives the reply's shapes and size."""
    width = catalog.width(request.model)
    require_known(request, "input", request.inputs, ("KEYS", "LENGTHS", "WEIGHTS"))
    keys = integer_input(request, "KEYS", limits)
    shapes = {"VALUES": (*keys.shape, width), "FOUND": keys.shape}
    if "LENGTHS" in request.inputs:
        lengths = integer_input(request, "LENGTHS", limits)
        shapes["VALUES"] = (*lengths.shape, catalog.pooled_width(request.model))
    elif "WEIGHTS" in request.inputs:
        raise bad("WEIGHTS is for pooling; give LENGTHS too")
    shapes = wanted_shapes(request, shapes)
    return shapes, reply_bytes(request, shapes, 4 * width * keys.size, limits)


def _check_all_tables(request: Request, catalog: Catalog, limits: Limits) -> Lookup:
    require_known(request, "input", request.inputs, ("KEYS", "NUMKEYS"))
    if request.parameters.get("layout", catalog.layout) != catalog.layout:
        raise ServerError(409, "the tables are no longer of that layout; see GET /v2 again")
    keys = integer_input(request, "KEYS", limits).ravel()
    counts = counts_input(request, "NUMKEYS", len(keys), limits)
    if counts.shape not in ((1, tables := len(catalog.tables)), (tables,)):
        raise bad(
            f"NUMKEYS has shape {list(counts.shape)}; give [1, {tables}], with a count for each "
            "table in the order of GET /v2"
        )
    spans = itertools.pairwise(itertools.accumulate(counts.ravel().tolist(), initial=0))
    pieces = [(name, keys[a:b]) for name, (a, b) in zip(catalog.tables, spans, strict=True)]
    floats = sum(len(piece) * catalog.widths[name] for name, piece in pieces)
    shapes = wanted_shapes(request, {"OUTPUT0": (floats,)})
    return Lookup(pieces, catalog, request.version, shapes, reply_bytes(request, shapes, 0, limits))


def check_write(operation: str, request: Request, catalog: Catalog, limits: Limits) -> Write:
    config, width = catalog.table(request.model), catalog.width(request.model)
    if request.version:
        raise bad(f"a {operation} makes a new version; leave the version out of its path")
    known = [
        name for name in _WRITES[operation] if counts_clicks(config) or name not in _SHOW_AND_CLICK
    ]
    require_known(request, "input", request.inputs, known)
    keys = integer_input(request, "KEYS", limits)
    write = Write(operation, config.name, {"KEYS": keys.ravel()}, (*keys.shape, width))
    for name in known[1:]:
        if name != "SHOW" or name in request.inputs:
            shape = (keys.size,) if name in _SHOW_AND_CLICK else (keys.size, width)
            most = torch.finfo(config.dtype).max if name == "VALUES" else math.inf
            write.tensors[name] = _floats(request, name, shape, most)
            if name in _SHOW_AND_CLICK and (write.tensors[name] < 0).any():
                raise bad(f"{name} holds a negative number; give counts")
    shapes = wanted_shapes(request, {"VALUES": write.shape} if operation == "pull" else {})
    write.bytes = reply_bytes(request, shapes, 0, limits)
    writer, sequence = map(request.parameters.get, ("writer", "sequence"))
    if operation != "pull" and (writer, sequence) != (None, None):
        named = isinstance(writer, str) and 0 < len(writer) <= _MOST_NAME
        if not named or type(sequence) is not int or not 0 <= sequence < 2**63:
            raise bad(
                f"the parameters writer={writer!r:.40} and sequence={sequence!r:.40} must be a "
                f"name of at most {_MOST_NAME} characters, and a whole number that only rises"
            )
        write.writer, write.sequence = writer, sequence
    return write
