"""heterps.hash_keys. Each kind of array is read where it lies, by csrc/cpu/text_keys.h."""

import contextlib
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heterps.backend import _cpu

_Array = NDArray[Any]

_ARRAYS = "a list, a NumPy or an Arrow array, or a pandas Series"
_NUMBERS = "whole numbers are keys already, so pass them to the table, or else make them text"


def hash_keys(texts: Any) -> Tensor:
    """Gives each text a key: the 64-bit FNV-1a of its UTF-8. No text is parsed as a number.

    Args:
        texts: A list or tuple, a NumPy array of any shape, an Arrow array, or a pandas Series or
            Index. Each item is a `str`, or `bytes`, which are hashed as they are.

    Returns:
        int64 keys on the CPU, in the shape of `texts`.

    Raises:
        TypeError: If an item is no text.
        ValueError: If one is missing (None, NaN or null), or has a lone surrogate.

    Example:
        >>> heterps.hash_keys(["foobar", "7"])
        tensor([-8821353812377114648, -5808611848735320170])
    """
    if isinstance(texts, list | tuple):
        items = texts if isinstance(texts, list) else list(texts)
        keys = np.empty(len(items), np.int64)
        if (bad := _cpu.hash_list(items, len(keys), keys.ctypes.data)) >= 0:
            _refuse(bad, keys.shape, items[bad])
    elif isinstance(texts, np.ndarray):
        keys = _of_numpy(texts)
    elif hasattr(texts, "to_numpy") and getattr(texts, "ndim", 1) == 1:
        is_numpy = isinstance(getattr(texts, "dtype", None), np.dtype)
        keys = _of_numpy(np.asarray(texts)) if is_numpy else _of_column(texts, (len(texts),))
    else:
        remedy = "put it in a list" if isinstance(texts, str | bytes) else f"pass {_ARRAYS}"
        raise TypeError(f"texts is a {type(texts).__name__}; {remedy}")
    return torch.from_numpy(keys)


def _refuse(position: int, shape: tuple[int, ...], item: object) -> NoReturn:
    where = f"texts[{', '.join(map(str, np.unravel_index(position, shape))) or '()'}]"
    if isinstance(item, str):
        raise ValueError(
            f"{where} has a lone surrogate, and so no UTF-8; decode it rightly, or pass its bytes"
        )
    is_nan = isinstance(item, float | np.floating) and item != item
    if item is None or is_nan or type(item).__name__ == "NAType":  # That of pandas.
        raise ValueError(f"{where} is missing; drop it, or put a text such as '' in its place")
    remedy = _NUMBERS if isinstance(item, int | np.integer) else "pass str or bytes"
    raise TypeError(f"{where} is {item!r:.40}, of type {type(item).__name__}; {remedy}")


def _of_numpy(texts: _Array) -> _Array:
    keys, kind = np.empty(texts.shape, np.int64), texts.dtype.kind
    if not texts.size:
        return keys
    if np.ma.is_masked(texts):
        _refuse(int(np.ma.getmaskarray(texts).argmax()), texts.shape, None)
    texts = np.asarray(texts)
    if kind == "T":
        import pyarrow as pa

        with contextlib.suppress(pa.ArrowNotImplementedError, pa.ArrowTypeError):  # If it is old.
            return _of_column(pa.array(texts.ravel(), pa.large_string()), texts.shape)
        texts, kind = texts.astype(object), "O"
    if kind not in "OSU":
        raise TypeError(f"texts has dtype {texts.dtype}, which is no text; {_NUMBERS}")
    flat = np.require(texts, texts.dtype.newbyteorder("="), ["C", "A"]).ravel()
    address, out = flat.ctypes.data, keys.ctypes.data
    if kind == "O":
        bad = _cpu.hash_objects(address, flat.size, out)
    elif kind == "S":
        bad = _cpu.hash_padded_bytes(address, flat.size, flat.itemsize, out)
    else:
        bad = _cpu.hash_padded_code_points(address, flat.size, flat.itemsize // 4, out)
    if bad >= 0:
        _refuse(bad, keys.shape, flat[bad] if kind == "O" else "")
    return keys


def _of_column(column: Any, shape: tuple[int, ...]) -> _Array:
    """Of an Arrow array, or of anything that pyarrow makes one from."""
    import pyarrow as pa

    if not isinstance(column, pa.Array | pa.ChunkedArray):
        try:
            column = pa.array(column)
        except (pa.ArrowInvalid, pa.ArrowTypeError, UnicodeError):  # This finds the item at fault.
            return _of_numpy(np.asarray(column, object))
    keys, end = np.empty(len(column), np.int64), 0
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        start, end = end, end + len(chunk)
        if len(chunk) and (missing := _hash_chunk(chunk, keys[start:end])) >= 0:
            _refuse(start + missing, shape, None)
    return keys.reshape(shape)


def _hash_chunk(chunk: Any, keys: _Array) -> int:
    """Fills `keys`, or returns the position of a null."""
    import pyarrow as pa

    if chunk.null_count:
        return int(np.argmax(chunk.is_null()))
    if pa.types.is_dictionary(chunk.type):
        texts = chunk.dictionary
        if texts.null_count or len(texts) > len(chunk):
            return _hash_chunk(_as_bytes(texts).take(chunk.indices), keys)
        np.take(_of_column(texts, (len(texts),)), chunk.indices.to_numpy(), out=keys)
        return -1
    chunk = _as_bytes(chunk)
    _, offsets, data = chunk.buffers()
    first = offsets.address + 8 * chunk.offset
    _cpu.hash_spans(data.address if data else 0, first, len(keys), keys.ctypes.data)
    return -1


def _as_bytes(texts: Any) -> Any:
    import pyarrow as pa

    kinds = "string", "binary", "large_string", "large_binary", "string_view", "binary_view"
    if not (str(texts.type) in kinds or pa.types.is_fixed_size_binary(texts.type)):
        raise TypeError(f"texts has type {texts.type}, which is no text; {_NUMBERS}")
    try:
        return texts.cast(pa.large_binary())
    except pa.ArrowNotImplementedError:  # Not every pyarrow casts views.
        return pa.array(texts.to_pylist(), pa.large_binary())
