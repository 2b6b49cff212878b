"""What a caller gives `Client.predict`, as the protocol's tensors. No id is rounded on the way."""

import struct
from collections.abc import Iterable, Mapping, Sized
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
from torch import Tensor

from heterps.serving.protocol import DATATYPES, Array

_SPELLED = str | int | float | np.number | np.datetime64 | date | time | Decimal | UUID
_pack_length = struct.Struct("<I").pack


def binary(array: Array) -> memoryview:
    """A C-ordered array as the protocol carries it."""
    if array.dtype.kind != "O":
        return array.data
    return memoryview(b"".join([_pack_length(len(text)) + text for text in array.ravel()]))


def low_bits(integers: Iterable[Any]) -> Array:
    """As uint64. NumPy would make floats of -1 and 2^63 together."""
    return np.array([int(number) % 2**64 for number in integers], np.uint64)


def columns_of(inputs: Any) -> Mapping[str, Any]:
    """A mapping as it is, and the columns of an Arrow table or of a DataFrame."""
    if isinstance(inputs, Mapping):
        return inputs
    if (names := getattr(inputs, "column_names", getattr(inputs, "columns", None))) is None:
        raise TypeError(
            f"inputs is a {type(inputs).__name__}; pass a mapping from names to values, a "
            "DataFrame or an Arrow table"
        )
    if len(set(names)) < len(names):
        raise ValueError("two columns of inputs have one name; rename or drop one")
    return {name: inputs[name] for name in names}


def as_array(name: str, value: Any) -> Array:
    """In C order and of one of the protocol's dtypes. What no array of numbers holds is text."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        narrow = value.is_floating_point() and value.element_size() < 4  # NumPy lacks most.
        value = (value.float() if narrow else value).numpy()
    elif _is_nullable_column(value):
        value = _from_arrow(value)
    if not hasattr(value, "__array__"):
        return _from_cells(name, value)
    if np.ma.is_masked(value):
        return _from_cells(name, value.tolist())
    array = np.asarray(value)
    if array.dtype.kind in "OSUT":
        return _from_cells(name, array.tolist()) if array.size else array.astype(object)
    if array.dtype.kind == "M":  # Its `tolist` may give numbers.
        return _texts(name, array)
    if (dtype := array.dtype.newbyteorder("=")) not in DATATYPES:
        raise TypeError(f"the input {name!r} has dtype {array.dtype}; pass numbers or text")
    return np.asarray(array, dtype, order="C")


def _is_nullable_column(value: Any) -> bool:
    """Of Arrow, pandas or Polars. As an array, its integers could become floats."""
    has_numpy_dtype = isinstance(getattr(value, "dtype", None), np.dtype)
    is_column = isinstance(value, Sized) and getattr(value, "ndim", 1) == 1
    return is_column and hasattr(value, "to_numpy") and not has_numpy_dtype


def _from_arrow(column: Any) -> Array | list[Any]:
    import pyarrow as pa

    if not isinstance(column, pa.Array | pa.ChunkedArray):
        column = pa.array(column)
    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        return _from_arrow(column.cast(kind.value_type))
    if types.is_floating(kind) or (types.is_integer(kind) and not column.null_count):
        return np.asarray(column)
    cells: list[Any] = (
        column.cast(pa.string()) if types.is_timestamp(kind) else column
    ).to_pylist()
    return cells


def _from_cells(name: str, value: Any) -> Array:
    """From a Python value, or from lists of them."""
    cells = np.array(value, object)
    flat = cells.ravel().tolist()
    kinds = set(map(type, flat))
    if kinds == {str}:  # The usual text, which needs no test of each cell.
        return np.fromiter(map(str.encode, flat), object, len(flat)).reshape(cells.shape)
    if kinds and kinds <= {bool, np.bool_}:
        return cells.astype(bool)
    whole = {kind for kind in kinds if issubclass(kind, int | np.integer | np.bool_)}
    floats = {kind for kind in kinds if issubclass(kind, float | np.floating)}
    integers = [int(cell) for cell in flat if type(cell) in whole]
    least, most = min(integers, default=0), max(integers, default=0)
    if kinds == whole and least >= -(2**63) and most < 2**64:
        bits = low_bits(integers).reshape(cells.shape)
        return bits if least >= 0 and most >= 2**63 else bits.view(np.int64)
    if floats == {np.float32} and kinds <= {np.float32, type(None)}:  # As an id, 0.1 stays 0.1.
        return cells.astype(np.float32)
    if floats and kinds <= whole | floats | {type(None)} and max(-least, most) < 2**53:
        return cells.astype(np.float64)
    return _texts(name, cells)


def _texts(name: str, cells: Array) -> Array:
    texts = (
        _list_text(name, cell) if isinstance(cell, list | tuple | np.ndarray) else _text(name, cell)
        for cell in cells.flat
    )
    return np.fromiter(texts, object, cells.size).reshape(cells.shape)


def _text(name: str, cell: Any) -> bytes:
    """As a log would have it. A missing value is empty."""
    if isinstance(cell, bytes):
        return cell
    if isinstance(cell, bool | np.bool_):
        return b"%d" % int(cell)
    if isinstance(cell, np.datetime64):  # A log's reader knows a time by its seconds.
        cell = cell.astype(np.promote_types(cell.dtype, "M8[s]"))
    if isinstance(cell, _SPELLED):
        return b"" if cell != cell else str(cell).encode()  # NaN and NaT differ from themselves.
    if cell is None or type(cell).__name__ == "NAType":  # That of pandas.
        return b""
    raise TypeError(
        f"the input {name!r} holds a {type(cell).__name__}; pass numbers, text, times, or a flat "
        "list of those for each row"
    )


def _list_text(name: str, items: Any) -> bytes:
    """As in `['a', 'b']`, the form of a list in a log's cell. It has no escapes."""
    quoted = []
    for text in (_text(name, item) for item in items):
        if (quote := b'"' if b"'" in text else b"'") in text:
            raise ValueError(
                f"a list in the input {name!r} holds {text!r:.40}, with both kinds of quote; pass "
                "heterps_trainers.key_of of it"
            )
        quoted.append(quote + text + quote)
    return b"[" + b", ".join(quoted) + b"]"
