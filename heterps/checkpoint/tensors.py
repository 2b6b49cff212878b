"""The safetensors layout.

The safetensors library reads these files. It is not used here, since it needs all of a file's
tensors on the host at once, and cannot work in place in the buffer that is hashed and written.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.checkpoint.files import PIECE_BYTES, Buffer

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


def _header(shapes: Mapping[str, Shape], notes: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {_NOTES: notes} if notes else {}
    at = 0
    for name in _order(shapes):
        shape = shapes[name]
        span = [at, at := at + shape.bytes]
        entries[name] = {"dtype": _CODES[shape.dtype], "shape": shape.sizes, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def lay_out(shapes: Mapping[str, Shape], buffer: Buffer) -> memoryview:
    """A file's bytes in the buffer, with its tensors still to be filled in through `parse`."""
    header = _header(shapes, {})
    data = buffer.fit(len(header) + sum(shape.bytes for shape in shapes.values()))
    data[: len(header)] = header
    return data


def pieces(tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> Iterator[memoryview]:
    """A file's bytes, a little at a time, for tensors of any size on any device."""
    shapes = {name: Shape.of(tensor) for name, tensor in tensors.items()}
    yield memoryview(_header(shapes, notes))
    for name in _order(shapes):
        yield from _bytes_of(tensors[name].detach())


def _bytes_of(tensor: Tensor) -> Iterator[memoryview]:
    if tensor.nbytes > PIECE_BYTES:
        rows = PIECE_BYTES // tensor[0].nbytes
        for block in tensor.split(rows) if rows else tensor.unbind():
            yield from _bytes_of(block)
    elif tensor.nbytes:
        own = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        yield own.view(-1).view(torch.uint8).numpy().data


def parse(data: memoryview) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, which share its memory, and its notes. Raises ValueError."""
    start = 8 + int.from_bytes(data[:8], "little")
    body = torch.frombuffer(data, dtype=torch.uint8)[start:]
    try:
        entries = json.loads(bytes(data[8:start]))
        notes, tensors = entries.pop(_NOTES, {}), {}
        for name, entry in entries.items():
            cells = body[slice(*entry["data_offsets"])].view(DTYPES[entry["dtype"]])
            tensors[name] = cells.view(entry["shape"])
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"is not a safetensors file ({error})") from error
    return tensors, notes
