"""The bodies of the protocol's HTTP form: JSON, and after it any binary tensors."""

import functools
import itertools
import math
import re
from collections import Counter
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from heterps.errors import ServerError
from heterps.serving.decoding import (
    BYTES,
    MOST_TENSORS,
    from_binary,
    from_elements,
    given_twice,
    input_dtype,
    most_elements,
    require_few_elements,
)
from heterps.serving.protocol import DATATYPES, DTYPES, JSON_LENGTH, Array
from heterps.serving.requests import Plan, Reply, Request, bad
from heterps.serving.settings import Limits

Body = tuple[bytes, int | None]
"""It comes with the length of its JSON, if binary tensors follow."""

_Few = msgspec.Meta(max_length=MOST_TENSORS)
_Parameters = dict[str, str | int | float | bool]

# An input has up to five, and an output three. More could unpack to many times the body's size.
_MOST_MEMBERS = 8 * MOST_TENSORS
_MOST_PARAMETERS = 1024

_SHORT_JSON_BYTES, _LONG_JSON_BYTES = 2**10, 2**17

_ELEMENTS: dict[str, Any] = {"b": bool, "i": int, "u": int, "f": float | None, "O": str | None}
"""What JSON may hold, by a dtype's kind. So a key is never read as a float."""
_is_nested = re.compile(rb"\[\s*\[").match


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
    binary_inputs: list[tuple[str, list[int], np.dtype[Any], int, int]]
    """The name, shape and dtype of each, its offset from the end of the JSON, and its size."""
    binary_bytes: int
    binary_texts: int
    """The number of elements in those that are BYTES."""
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


def _has_more(most: int, marks: bytes, text: bytes) -> bool:
    """Whether JSON has more than `most` of these characters outside its strings."""
    if len(text) <= most or sum(map(text.count, marks)) <= most:
        return False
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    return sum(map(outside.count, marks)) > most


def parse(
    model: str, version: str, body: bytes, json_length: int | None, limits: Limits
) -> Request:
    text, read = body[:json_length], _read_header
    if (end := len(text)) > _MOST_MEMBERS:
        if _has_more(_MOST_MEMBERS, b":", text):
            raise bad(f"the JSON has more than {_MOST_MEMBERS:,} members; send only the protocol's")
        if _has_more(most := _MOST_MEMBERS + most_elements(limits), b",[", text):
            raise ServerError(
                413,
                f"the JSON has more than {most:,} numbers and lists; split the request, send "
                "binary tensors, or raise --max-keys",
            )
    if json_length is not None and end <= _LONG_JSON_BYTES:
        read = _short_header if end <= _SHORT_JSON_BYTES else _long_header
    request_id, inputs, binary_inputs, binary_bytes, texts, outputs, binary, parameters, plan = (
        read(model, text)
    )
    if len(body) - end != binary_bytes:
        raise bad(
            f"the body has {len(body) - end:,} bytes after its JSON, and its binary inputs take "
            f"{binary_bytes:,}; send all of them, and give each its binary_data_size"
        )
    if texts:
        require_few_elements(texts, limits)
    inputs = inputs.copy()
    for name, shape, dtype, offset, size in binary_inputs:
        inputs[name] = from_binary(name, dtype, shape, body, end + offset, size)
    return Request(model, version, request_id, inputs, outputs, binary, parameters, plan)


def _read_header(model: str, text: bytes) -> _Header:
    """`model` is here for the cache's key, since a plan holds for one model."""
    try:
        fields = _decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise bad(
            f"the body is no inference request ({error!s:.200}); send JSON with `inputs`, in which "
            f"NaN is null, and with binary tensors the header {JSON_LENGTH}"
        ) from None
    parameters, outputs = fields.parameters or {}, {}
    if len(parameters) > _MOST_PARAMETERS:
        raise bad(f"`parameters` has more than {_MOST_PARAMETERS:,} members; send fewer")
    binary = parameters.get("binary_data_output") is True
    for output in fields.outputs or ():
        own = None if output.parameters is None else output.parameters.binary_data
        outputs[output.name] = binary if own is None else own
    if len({tensor.name for tensor in fields.inputs}) < len(fields.inputs):
        raise given_twice(Counter(tensor.name for tensor in fields.inputs).most_common(1)[0][0])
    json_inputs, binary_inputs, end, texts = {}, [], 0, 0
    for tensor in fields.inputs:
        name, datatype, shape = tensor.name, tensor.datatype, tensor.shape
        size = None if tensor.parameters is None else tensor.parameters.binary_data_size
        dtype = input_dtype(name, datatype, shape, size)
        if size is None:
            json_inputs[name] = from_elements(name, datatype, shape, _elements(tensor))
        else:
            binary_inputs.append((name, shape, dtype, end, size))
            end += size
            texts += math.prod(shape) if dtype is BYTES else 0
    return _Header(
        fields.id or "", json_inputs, binary_inputs, end, texts, outputs, binary, parameters, Plan()
    )


# A client sends the same JSON with each batch of binary tensors. Fewer are kept of the long ones,
# which have a scoring model's many inputs.
_short_header = functools.lru_cache(maxsize=1024)(_read_header)
_long_header = functools.lru_cache(maxsize=64)(_read_header)


@functools.cache
def _decoder(datatype: str, depth: int) -> msgspec.json.Decoder[list[Any]]:
    kind = _ELEMENTS[DTYPES[datatype].kind]
    for _ in range(depth):
        kind = list[kind]  # type: ignore[valid-type]
    return msgspec.json.Decoder(kind)


def _elements(tensor: _Input) -> list[Any]:
    """Flat, whether they came so or in the tensor's shape."""
    text, name, datatype, shape = bytes(tensor.data), tensor.name, tensor.datatype, tensor.shape
    if not text or text == b"null":
        raise bad(f"the input {name!r:.40} has no data; give `data`, or binary_data_size")
    # Text may hold commas, and is counted once it has been read.
    if datatype != "BYTES" and text.count(b",") >= math.prod(filter(None, shape)):
        raise bad(f"the input {name!r:.40} has more data than its shape {shape}; make them agree")
    depth = len(shape) if len(shape) > 1 and _is_nested(text) else 1
    try:
        elements = _decoder(datatype, depth).decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise bad(
            f"the data of the input {name!r:.40} are no {datatype} {shape} ({error!s:.200}); give "
            "a list, with keys as whole numbers in all their digits, and text as strings"
        ) from None
    for size in shape[1:depth]:
        if any(len(inner) != size for inner in elements):
            raise bad(f"the data of the input {name!r:.40} are not nested as {shape}; make them so")
        elements = list(itertools.chain.from_iterable(elements))
    return [(cell or "").encode() for cell in elements] if datatype == "BYTES" else elements


def render(request: Request, reply: Reply) -> Body:
    plan, described = request.plan, (reply.version, reply.shapes)
    if plan.last_reply == described:
        pieces: list[Any] = [plan.reply_json, *map(np.ascontiguousarray, reply.outputs.values())]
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
            tensors.append(np.ascontiguousarray(tensor).data)
        else:  # A float's digits as a float64 give it back exactly. NaN and infinities are null.
            output["data"] = tensor.ravel().tolist()
        outputs.append(output)
    fields = {"model_name": request.model, "model_version": reply.version, "outputs": outputs}
    text = encode(fields | {"id": request.id} if request.id else fields)
    if tensors and len(tensors) == len(outputs):  # Then the JSON holds none of the data.
        plan.last_reply, plan.reply_json = described, text
    return b"".join([text, *tensors]), len(text) if tensors else None
