"""Turns the values that a program holds into cells, which give the keys that a file's would."""

import datetime
from collections.abc import Collection, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from numbers import Real
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from .arrow_cells import column_of
from .cells import Column

Values: TypeAlias = "NDArray[Any] | list[Any] | pa.ChunkedArray"
"""One for each row. A NumPy array may have a second axis, for the items of a cell."""

_READ_AS_THEY_ARE = {*map(np.dtype, (np.int64, np.uint64, np.float64, np.float32))}
_WITH_TEXT = (str, Real, Decimal, UUID, datetime.date, datetime.time, np.bool_, np.datetime64)
_LISTS = (list, tuple, set, frozenset, range, np.ndarray)
_ALREADY_PLAIN: tuple[set[type], ...] = (set(), {str}, {bytes}, {int}, {float})
_NONE = type(None)


def as_values(given: Any) -> Values:
    """Returns a column in a form that can be sliced. A single value is one row."""
    given = _without_torch(given)
    if isinstance(given, np.ma.MaskedArray):
        given = np.where(np.ma.getmaskarray(given), None, _scalars(given.data))  # type: ignore[call-overload]
    if isinstance(given, np.ndarray):
        return np.atleast_1d(np.asarray(given))
    if isinstance(given, list | pa.ChunkedArray):
        return given
    if isinstance(given, pa.Array | pa.Scalar):
        return pa.chunked_array([given if isinstance(given, pa.Array) else pa.repeat(given, 1)])
    if isinstance(given, str | bytes | Mapping | set | frozenset) or not hasattr(given, "__len__"):
        return [given]
    # A Series of pandas. As NumPy's, its integers with blanks would be rounded through floats.
    if isinstance(getattr(given, "dtype", None), np.dtype):
        return as_values(np.asarray(given))
    if hasattr(given, "dtype"):
        with suppress(pa.ArrowException, TypeError, OverflowError):
            return as_values(pa.array(given))
    return [*given]


def column_of_values(values: Values, keeps_bytes: bool) -> Column:
    """Raises TypeError or pyarrow's errors for what no cell can hold."""
    if isinstance(values, list):
        return _of_objects(values, keeps_bytes)
    if not isinstance(values, np.ndarray):
        return column_of(pa.concat_arrays(values.chunks), None, keeps_bytes)
    if values.ndim > 1:
        column, (rows, width) = column_of_values(values.reshape(-1), keeps_bytes), values.shape
        if width == 1:
            return column
        return _grouped(column, np.arange(rows + 1, dtype=np.int32) * width)
    if values.dtype in _READ_AS_THEY_ARE:
        return Column(values if values.flags.aligned else values.copy())  # A request's may not be.
    if (kind := values.dtype.kind) in "biuf":
        wide = np.float32 if values.itemsize <= 4 else np.float64
        return Column(values.astype(wide if kind == "f" else np.int64))
    if kind not in "Mm":
        return _of_objects(values.tolist(), keeps_bytes)
    if np.datetime_data(values.dtype)[0] in "YMWhm":  # Arrow has no such unit.
        values = values.astype(f"{kind}8[s]")
    return column_of(pa.array(values))


def _grouped(items: Column, bounds: NDArray[np.int32]) -> Column:
    if items.bounds is not None:
        raise TypeError("a list may hold only plain values")
    return items._replace(bounds=bounds)


def _without_torch(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


def _scalars(array: NDArray[Any]) -> NDArray[np.object_]:
    """Unlike `astype`, it keeps a float32 one, by which a rounded id is known."""
    return np.fromiter(array.flat, object, array.size).reshape(array.shape)


def _plain(value: Any) -> Any:
    """Returns None for each way to say that there is no value."""
    if isinstance(value, str | bytes):
        return value or None
    value = value.as_py() if isinstance(value, pa.Scalar) else _without_torch(value)
    if isinstance(value, np.ndarray):
        return value if value.ndim else _plain(value[()])
    is_missing = type(value).__name__ == "NAType" or value != value  # pandas's NA; NaN and NaT.
    return None if is_missing else value


def _of_objects(values: list[Any], keeps_bytes: bool) -> Column:
    """pyarrow gets values of one type only, since it would round whole numbers among floats."""
    if (kinds := {*map(type, values)}) == {bytes} and (column := _of_ascii(values)):
        return column
    if (kinds := kinds - {_NONE}) not in _ALREADY_PLAIN:
        values = [*map(_plain, values)]
        kinds = {*map(type, values)} - {_NONE}
    if any(issubclass(kind, _LISTS) for kind in kinds):
        lists = [*map(_items, values)]
        bounds = np.cumsum([0, *map(len, lists)], dtype=np.int32)
        return _grouped(_of_objects([*chain(*lists)], keeps_bytes), bounds)
    array = None
    if kinds and all(issubclass(kind, bytes | bytearray) for kind in kinds):
        array = pa.array(values, pa.binary())
    elif kinds == {UUID} and keeps_bytes:
        array = pa.array([value and value.bytes for value in values], pa.binary())
    elif len(kinds) == 1 and UUID not in kinds:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            array = pa.array(values, pa.string() if kinds == {str} else None)
    if array is None:
        array = pa.array([*map(_text, values)], pa.string())
    return column_of(array, None, keeps_bytes)


def _of_ascii(cells: list[bytes]) -> Column | None:
    """A request's usual text takes a third of the time this way. None unless it is printable."""
    text = np.frombuffer(b"\n".join([b"", *cells, b""]), np.uint8)
    ends = (text - np.uint8(0x20) >= 0x5F).nonzero()[0]
    if len(ends) != len(cells) + 1 or len(text) >= 2**31:
        return None
    spans = np.empty((len(cells), 2), np.int32)
    spans[:, 0], spans[:, 1] = ends[:-1] + 1, ends[1:]
    return Column(spans, text)


def _items(cell: Any) -> Collection[Any]:
    if isinstance(cell, str):
        raise TypeError("it has both lists and text")
    if not isinstance(cell, _LISTS):
        return () if cell is None else (cell,)
    return cell


def _text(value: Any) -> str | None:
    if value is not None and not isinstance(value, _WITH_TEXT):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return None if value is None else str(value)


def weighted_texts(values: Values) -> Values:
    """Writes as in libsvm the cells that map ids to weights, or list such pairs."""

    def written(cell: Any) -> Any:
        items = cell.items() if isinstance(cell, Mapping) else cell
        if not isinstance(cell, Mapping | list | tuple):
            return cell
        return [":".join(map(str, item)) if isinstance(item, tuple) else item for item in items]

    if isinstance(values, np.ndarray) and (values.dtype != object or values.ndim > 1):
        return values
    return [*map(written, values.to_pylist() if isinstance(values, pa.ChunkedArray) else values)]
