"""The small formats of a row's vector, in torch's own operators.

An int8 or int4 row holds unsigned codes, a float32 scale and a float32 offset, and a value is
`offset + scale * code`. csrc/common/quantized.h reads such rows, and gives the same bits.
"""

from typing import Literal, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from heterps.backend.operands import ceil_div, torch_name
from heterps.table.checks import FLOAT32_MAX

RowDtype: TypeAlias = torch.dtype | Literal["int4"]

ROW_DTYPES: dict[str, RowDtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "int8": torch.int8,
    "int4": "int4",
}
CODE_BITS: dict[RowDtype, int] = {torch.int8: 8, "int4": 4}

# Above this, scale * code may overflow although the value does not, so both terms are halved.
_LARGE_SCALE = 2.0**119
# The highest code's value stays this far below float32's largest, which rounding could pass.
_HIGHEST = FLOAT32_MAX * (1 - 2.0**-20)
_BLOCK_ELEMENTS = 2**18


class Quantized(NamedTuple):
    codes: Tensor
    """uint8 `[n, dim]`. With 4 bits `[n, ceil(dim / 2)]`: two codes a byte, the low four first."""
    scale: Tensor
    """float32 `[n]`."""
    offset: Tensor
    """float32 `[n]`."""


def row_dtype(dtype: object) -> RowDtype:
    """One of the values of ROW_DTYPES, from itself or from its name."""
    for name, known in ROW_DTYPES.items():
        if dtype is known or (isinstance(dtype, str) and dtype == name):
            return known
    raise ValueError(
        f"dtype={dtype!r} must be torch.float32, torch.float16, torch.bfloat16, torch.int8 "
        "or 'int4'"
    )


def require_in_range(values: Tensor, dtype: RowDtype, table: str) -> None:
    """Raises ValueError unless every value is finite once it is stored in that dtype."""
    for extreme in values.aminmax() if values.numel() else ():
        if not extreme.isfinite():
            raise ValueError(f"table {table!r} holds {extreme:g}; use rows that are finite")
        if dtype not in CODE_BITS and extreme.to(cast(torch.dtype, dtype)).isinf():
            others = "bfloat16 or float32" if dtype == torch.float16 else "float32"
            raise ValueError(
                f"table {table!r} holds {extreme:g}, which would overflow {torch_name(dtype)}; "
                f"use the dtype {others}"
            )


def rounded(values: Tensor, dtype: torch.dtype, table: str) -> Tensor:
    """The nearest values of a float type. One that overflows it is refused."""
    require_in_range(values, dtype, table)
    return values.to(dtype)


def quantize(values: Tensor, bits: int) -> Quantized:
    """Spreads each row's codes evenly from its least value to its greatest, and rounds to nearest.

    Args:
        values: Finite floats `[n, dim]`, on any device.
        bits: 8 or 4.
    """
    blocks = values.split(max(1, _BLOCK_ELEMENTS // values.shape[1]))
    return Quantized(*map(torch.cat, zip(*(_quantize(one, bits) for one in blocks), strict=True)))


def _quantize(values: Tensor, bits: int) -> Quantized:
    # A GPU would multiply by the reciprocal of a plain number, and so differ from a CPU.
    top = values.new_full((), 2**bits - 1, dtype=torch.float64)
    offset = values.amin(1).float()
    span = (values.amax(1).double().clamp(max=_HIGHEST) - offset).clamp(min=0)
    scale = (span / top).float()
    # Rounding the scale up lets the codes reach the greatest value, however few bits it has.
    scale = scale.where(scale.double() * top >= span, scale.nextafter(scale + torch.inf))
    steps = values.to(torch.float64, copy=True).sub_(offset.double()[:, None])
    steps /= scale.double().where(scale > 0, torch.inf)[:, None]
    codes = steps.round_().clamp_(max=top).to(torch.uint8)
    if bits == 4:
        codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
        codes = codes[:, 0::2] + 16 * codes[:, 1::2]
    return Quantized(codes, scale, offset)


def packed_bytes(dim: int, bits: int) -> int:
    """Of a row as kernels read it: codes that fill whole words, and then its scale and offset."""
    return 4 * (ceil_div(dim * bits, 32) + 2)


def stored_cells(values: Tensor, dtype: RowDtype) -> Tensor:
    """Vectors as a table of that dtype holds them. None may overflow it."""
    if dtype not in CODE_BITS:
        return values.to(cast(torch.dtype, dtype))
    codes, scale, offset = quantize(values, bits := CODE_BITS[dtype])
    cells = codes.new_zeros(len(values), packed_bytes(values.shape[1], bits))
    cells[:, : codes.shape[1]] = codes
    cells.view(torch.float32)[:, -2:] = torch.stack((scale, offset), 1)
    return cells


def dequantize(codes: Tensor, scale: Tensor, offset: Tensor, dim: int, bits: int) -> Tensor:
    """float32 `[..., dim]`, for any leading dimensions. ONNX has all of these operators."""
    if bits == 4:
        pairs = codes.to(torch.int32)
        codes = torch.stack((pairs % 16, pairs // 16), -1).flatten(-2)[..., :dim]
    scale, offset = scale.unsqueeze(-1), offset.unsqueeze(-1)
    divisor = 1 + (scale > _LARGE_SCALE).float()
    return (offset / divisor + scale / divisor * codes.float()) * divisor
