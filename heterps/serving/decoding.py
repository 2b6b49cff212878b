"""An input's data as an array, whichever way they came."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from heterps.errors import ServerError
from heterps.serving.protocol import DTYPES, Array
from heterps.serving.requests import bad
from heterps.serving.settings import Limits

MOST_TENSORS = 2048
"""Of a request's inputs, and of its outputs."""
MOST_AXES = 8

BYTES, _BOOL = DTYPES["BYTES"], DTYPES["BOOL"]
_length_at = struct.Struct("<I").unpack_from
_NUMPY_WRAPS_INTEGERS = np.__version__.startswith("1.")


def most_elements(limits: Limits) -> int:
    """Of those that are read one by one in a request. A lookup has keys, lengths and weights."""
    return 3 * limits.keys


def require_few_elements(count: int, limits: Limits) -> None:
    if count > most_elements(limits):
        raise ServerError(
            413,
            f"the request has {count:,} elements that are text or typed contents, and the limit "
            f"is {most_elements(limits):,}; split the request, or raise --max-keys",
        )


def given_twice(name: str) -> ServerError:
    return bad(f"the input {name!r:.40} is given twice; give it once")


def input_dtype(
    name: str, datatype: str, shape: Sequence[int], binary_bytes: int | None = None
) -> np.dtype[Any]:
    """Checks what a request says of an input, before its data are read."""
    if (dtype := DTYPES.get(datatype)) is None:
        raise bad(
            f"the input {name!r:.40} has datatype {datatype!r:.20}; give keys as INT64 or "
            "UINT64, numbers as FP32, and text as BYTES"
        )
    for size in shape:
        if not 0 <= size < 2**31 or len(shape) > MOST_AXES:
            raise bad(
                f"the input {name!r:.40} has shape {list(shape[: MOST_AXES + 1])}; give at most "
                f"{MOST_AXES} sizes, each from 0 to 2^31 - 1"
            )
    if not (count := math.prod(shape)) and math.prod(filter(None, shape)) >= 2**31:
        raise bad(f"the input {name!r:.40} has shape {list(shape)}; give smaller sizes")
    if binary_bytes is None:
        return dtype
    if dtype is BYTES:
        if binary_bytes < 4 * count:
            raise _bad_texts(name, shape)
    elif binary_bytes != count * dtype.itemsize:
        raise bad(
            f"the input {name!r:.40} has {binary_bytes:,} bytes, and {datatype} {list(shape)} "
            f"takes {count * dtype.itemsize:,}; send all of it, little-endian"
        )
    return dtype


def _bad_texts(name: str, shape: Sequence[int]) -> ServerError:
    return bad(
        f"the bytes of the input {name!r:.40} are no BYTES {list(shape)}; send each element "
        "after its length, in 4 bytes and little-endian"
    )


def from_binary(
    name: str, dtype: np.dtype[Any], shape: Sequence[int], data: bytes, start: int, size: int
) -> Array:
    """An input that has passed `input_dtype`. Numbers stay where they are, and may be unaligned."""
    if dtype is _BOOL:  # To NumPy and torch, a byte other than 0 and 1 is neither true nor false.
        return np.ndarray(shape, np.uint8, data, start).astype(dtype)
    if dtype is not BYTES:
        return np.ndarray(shape, dtype, data, start)
    texts, data, end = [], data[start : start + size], 0
    try:
        for _ in range(math.prod(shape)):
            start = end + 4
            end = start + _length_at(data, end)[0]
            texts.append(data[start:end])
    except struct.error:
        raise _bad_texts(name, shape) from None
    if end != size:
        raise _bad_texts(name, shape)
    return np.fromiter(texts, BYTES, len(texts)).reshape(shape)


def from_elements(name: str, datatype: str, shape: Sequence[int], elements: Any) -> Array:
    """An input that has passed `input_dtype`, and came as a flat list. None stands for NaN."""
    dtype, count = DTYPES[datatype], len(elements)
    if count != math.prod(shape):
        raise bad(
            f"the input {name!r:.40} has {count:,} {'texts' if dtype is BYTES else 'numbers'}, "
            f"and its shape is {list(shape)}; make them agree"
        )
    if dtype.kind == "f":
        with np.errstate(over="ignore"):  # It is then infinite, which a table refuses by name.
            return np.fromiter(elements, dtype, count).reshape(shape)
    try:
        array = np.fromiter(elements, dtype, count)
        if _NUMPY_WRAPS_INTEGERS and array.tolist() != list(elements):
            raise OverflowError
    except OverflowError:
        raise bad(
            f"the input {name!r:.40} has a number that is no {datatype}; give numbers from 2^63 "
            "up as UINT64, and others as INT64"
        ) from None
    return array.reshape(shape)
