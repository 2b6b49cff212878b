"""The safetensors layout.

The safetensors library reads these files. It is not used here, since it needs all of a file's
tensors on the host at once, and cannot work in place in the buffer that is hashed and written.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heterps.checkpoint.files import PIECE_BYTES

DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_NOTES = "__metadata__"
_MOST_AXES = 64

Allocate = Callable[[int], memoryview]
"""Gives memory for that many bytes."""


def fresh_memory(size: int) -> memoryview:
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy().data


class Shape(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Shape":
        return Shape(tensor.dtype, tuple(tensor.shape))

    @property
    def bytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.sizes)}"


def _order(shapes: Mapping[str, Shape]) -> list[str]:
    """The format allows no gaps, so wider elements go first to keep all of them aligned."""
    return sorted(shapes, key=lambda name: -shapes[name].dtype.itemsize)


def header(shapes: Mapping[str, Shape], notes: Mapping[str, str]) -> bytes:
    """With it in place, `parse` gives tensors through which the rest can be filled in."""
    entries: dict[str, object] = {_NOTES: notes} if notes else {}
    at = 0
    for name in _order(shapes):
        shape = shapes[name]
        span = [at, at := at + shape.bytes]
        entries[name] = {"dtype": _CODES[shape.dtype], "shape": shape.sizes, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def pieces(
    tensors: Mapping[str, Tensor], notes: Mapping[str, str], allocate: Allocate = fresh_memory
) -> Iterator[memoryview]:
    """A file's bytes, a little at a time, for tensors of any size on any device."""
    shapes = {name: Shape.of(tensor) for name, tensor in tensors.items()}
    yield memoryview(header(shapes, notes))
    for name in _order(shapes):
        yield from _bytes_of(tensors[name].detach(), allocate)


def _bytes_of(tensor: Tensor, allocate: Allocate) -> Iterator[memoryview]:
    most = min(PIECE_BYTES, 2**22)  # Such copies fit even once the tables have taken all memory.
    if tensor.nbytes > most:
        rows = most // tensor[0].nbytes
        for block in tensor.split(rows) if rows else tensor.unbind():
            yield from _bytes_of(block, allocate)
    elif tensor.nbytes:
        own = allocate(tensor.nbytes)
        torch.frombuffer(own, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
        yield own


def _shape_in(entry: dict[str, Any]) -> Shape:
    if entry["dtype"] not in DTYPES:
        raise ValueError(f"the dtype {entry['dtype']!r:.20} is unknown")
    sizes = tuple(entry["shape"])
    if len(sizes) > _MOST_AXES or not all(
        type(size) is int and 0 <= size < 2**63 for size in sizes
    ):
        raise ValueError(f"{entry['shape']!r:.40} is no shape")
    return Shape(DTYPES[entry["dtype"]], sizes)


def _parse(data: memoryview) -> tuple[dict[str, Tensor], dict[str, str]]:
    if (start := 8 + int.from_bytes(data[:8], "little")) > len(data):
        raise ValueError("it ends within its header")
    entries = json.loads(str(data[8:start], "utf-8"))
    notes = entries.pop(_NOTES, None) or {}
    body, tensors, at = torch.frombuffer(data, dtype=torch.uint8)[start:], {}, 0
    for name in sorted(entries, key=lambda name: entries[name]["data_offsets"]):
        shape = _shape_in(entries[name])
        if entries[name]["data_offsets"] != [at, end := at + shape.bytes] or end > len(body):
            raise ValueError(f"{name!r:.40} is not where it should be")
        cells = body[at:end].clone() if (start + at) % shape.dtype.itemsize else body[at:end]
        tensors[name], at = cells.view(shape.dtype).view(shape.sizes), end
    if at < len(body):
        raise ValueError("its last bytes are of no tensor")
    return {name: tensors[name] for name in entries}, notes


def parse(data: memoryview) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, and its notes. Raises ValueError.

    The tensors share its memory, unless another program has left them unaligned, as it may.
    """
    try:
        return _parse(data)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"cannot be read as safetensors ({error})") from error
