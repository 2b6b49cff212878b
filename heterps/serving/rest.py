"""The bodies of the protocol's HTTP form: JSON, and after it any binary tensors."""

import functools
import itertools
import math
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from heterps.errors import ServerError
from heterps.serving.protocol import DATATYPES, JSON_LENGTH, Array
from heterps.serving.requests import (
    Plan,
    Reply,
    Request,
    bad,
    from_numbers,
    input_dtype,
    require_distinct,
)
from heterps.serving.settings import Limits

Body = tuple[bytes, int | None]
"""It comes with the length of its JSON, if binary tensors follow."""

_Few = msgspec.Meta(max_length=16)
_Parameters = dict[str, str | int | float | bool]

# The protocol's own are few. More could unpack to many times the body's size.
_MOST_MEMBERS = 1024

_MOST_CACHED_BYTES = 1024


class _Sizes(msgspec.Struct, frozen=True):
    binary_data_size: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Input(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    parameters: _Sizes | None = None
    data: msgspec.Raw = msgspec.Raw()


class _Form(msgspec.Struct, frozen=True):
    binary_data: bool | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Form | None = None


class _Request(msgspec.Struct):
    inputs: Annotated[list[_Input], _Few]
    outputs: Annotated[list[_Output], _Few] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


class _Header(NamedTuple):
    """What a body's JSON says. Requests share it, so only its plan may change."""

    id: str
    json_inputs: dict[str, Array]
    binary_inputs: list[tuple[str, list[int], np.dtype[Any], int]]
    """The name, shape and dtype of each, and its offset from the end of the JSON."""
    binary_bytes: int
    outputs: dict[str, bool]
    binary: bool
    parameters: _Parameters
    plan: Plan


_decode = msgspec.json.Decoder(_Request).decode
encode = msgspec.json.Encoder().encode


def json_length_in(header: str | None, body: bytes) -> int | None:
    if header is None:
        return None
    is_number = header.isascii() and header.isdigit() and len(header) < 20
    if not is_number or (length := int(header)) > len(body):
        raise bad(
            f"{JSON_LENGTH} is {header!r:.40}, and the body has {len(body):,} bytes; give the "
            "length of its JSON"
        )
    return length


def parse(
    model: str, version: str, body: bytes, json_length: int | None, limits: Limits
) -> Request:
    end = len(body) if json_length is None else json_length
    if end > _MOST_MEMBERS and body.count(b":", 0, end) > _MOST_MEMBERS:
        raise bad(f"the JSON has more than {_MOST_MEMBERS} members; send only the protocol's")
    most = _MOST_MEMBERS + 3 * limits.keys  # Keys, lengths and weights.
    if end > most and body.count(b",", 0, end) + body.count(b"[", 0, end) > most:
        raise ServerError(
            413,
            f"the JSON has more than {most:,} numbers and lists; split the request, send binary "
            "tensors, or raise --max-keys",
        )
    if json_length is not None and json_length <= _MOST_CACHED_BYTES:
        header = _cached_header(model, body[:end])
    else:
        header = _read_header(model, memoryview(body)[:end])
    request_id, json_inputs, binary_inputs, binary_bytes, outputs, binary, parameters, plan = header
    if len(body) - end != binary_bytes:
        raise bad(
            f"the body has {len(body) - end:,} bytes after its JSON, and its binary inputs take "
            f"{binary_bytes:,}; send all of them, and give each its binary_data_size"
        )
    inputs = json_inputs.copy()
    for name, shape, dtype, offset in binary_inputs:
        inputs[name] = np.ndarray(shape, dtype, body, end + offset)
    return Request(model, version, request_id, inputs, outputs, binary, parameters, plan)


def _read_header(model: str, text: bytes | memoryview) -> _Header:
    """`model` is here for the cache's key, since a plan holds for one model."""
    try:
        fields = _decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise bad(
            f"the body is no inference request ({error!s:.200}); send JSON with `inputs`, and "
            f"with binary tensors the header {JSON_LENGTH}"
        ) from None
    parameters, outputs = fields.parameters or {}, {}
    binary = parameters.get("binary_data_output") is True
    for output in fields.outputs or ():
        own = None if output.parameters is None else output.parameters.binary_data
        outputs[output.name] = binary if own is None else own
    require_distinct([tensor.name for tensor in fields.inputs])
    json_inputs, binary_inputs, end = {}, [], 0
    for tensor in fields.inputs:
        name, datatype, shape = tensor.name, tensor.datatype, tensor.shape
        size = None if tensor.parameters is None else tensor.parameters.binary_data_size
        dtype = input_dtype(name, datatype, shape, size)
        if size is None:
            json_inputs[name] = from_numbers(name, datatype, shape, _numbers(tensor))
        else:
            binary_inputs.append((name, shape, dtype, end))
            end += size
    return _Header(
        fields.id or "", json_inputs, binary_inputs, end, outputs, binary, parameters, Plan()
    )


# A client sends the same JSON with each batch of binary keys.
_cached_header = functools.lru_cache(maxsize=1024)(_read_header)


def _numbers(tensor: _Input) -> list[Any]:
    """Flat, whether they came so or in the tensor's shape. A key is never read as a float."""
    text, name, shape = bytes(tensor.data), tensor.name, tensor.shape
    if not text or text == b"null":
        raise bad(f"the input {name!r:.40} has no data; give `data`, or binary_data_size")
    if text.count(b",") >= math.prod(size or 1 for size in shape):
        raise bad(f"the input {name!r:.40} has more data than its shape {shape}; make them agree")
    depth = len(shape) if text.count(b"[") > 1 else 1
    kind: Any = float if tensor.datatype == "FP32" else int
    for _ in range(depth):
        kind = list[kind]
    try:
        numbers: list[Any] = msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise bad(
            f"the data of the input {name!r:.40} are no {tensor.datatype} {shape} "
            f"({error!s:.200}); write keys as whole numbers, in all their digits"
        ) from None
    for size in shape[1:depth]:
        if any(len(inner) != size for inner in numbers):
            raise bad(f"the data of the input {name!r:.40} are not nested as {shape}; make them so")
        numbers = list(itertools.chain.from_iterable(numbers))
    return numbers


def render(request: Request, reply: Reply) -> Body:
    plan, described = request.plan, (reply.version, reply.shapes)
    if plan.last_reply == described:
        pieces: list[Any] = [plan.reply_json, *reply.outputs.values()]
        return b"".join(pieces), len(plan.reply_json)
    outputs, tensors = [], []
    for name, tensor in reply.outputs.items():
        output: dict[str, Any] = {
            "name": name,
            "datatype": DATATYPES[tensor.dtype],
            "shape": tensor.shape,
        }
        if request.outputs.get(name, request.binary):
            output["parameters"] = {"binary_data_size": tensor.nbytes}
            tensors.append(tensor.data)
        else:  # A float32's digits as a float64 give it back exactly, read as either.
            output["data"] = tensor.ravel().tolist()
        outputs.append(output)
    fields = {"model_name": request.model, "model_version": reply.version, "outputs": outputs}
    text = encode(fields | {"id": request.id} if request.id else fields)
    if tensors and len(tensors) == len(outputs):  # Then the JSON holds none of the data.
        plan.last_reply, plan.reply_json = described, text
    return b"".join([text, *tensors]), len(text) if tensors else None
