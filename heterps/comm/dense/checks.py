"""Checks of the allreduce's arguments."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from heterps.backend.dense import MOST_HIDDEN
from heterps.backend.operands import ELEMENTS
from heterps.table.checks import dense_tensor, whole_number

_DTYPES = "float32, float16 or bfloat16"


def summable(name: str, value: object, device: torch.device) -> Tensor:
    tensor = dense_tensor(name, value)
    if tensor.dtype not in ELEMENTS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; pass {_DTYPES}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; move it to {device}")
    if tensor.is_nested or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, or is nested; pass a plain tensor")
    return tensor


def writable(name: str, value: object, device: torch.device) -> Tensor:
    tensor = summable(name, value, device)
    if not tensor.is_contiguous() and any(
        size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(f"{name} is expanded, so it cannot hold the result; pass a clone() of it")
    return tensor


def norm_arguments(x: Tensor, residual: Tensor, weight: Tensor, device: torch.device) -> None:
    summable("x", x, device), writable("residual", residual, device)
    summable("weight", weight, device)
    if not x.dim() or not 1 <= x.shape[-1] <= MOST_HIDDEN:
        raise ValueError(f"x has shape {list(x.shape)}; its last size must be 1 to {MOST_HIDDEN}")
    for name, tensor, shape in (("residual", residual, x.shape), ("weight", weight, x.shape[-1:])):
        if tensor.dtype != x.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; pass that of x, {x.dtype}")
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; pass {list(shape)}")
    if torch.is_grad_enabled() and any(its.requires_grad for its in (x, residual, weight)):
        raise ValueError(
            "x, residual or weight requires a gradient, and all_reduce_rms_norm has no backward; "
            "call it under torch.no_grad()"
        )


def buffer_shape(shape: int | Sequence[int], dtype: object) -> torch.Size:
    if not isinstance(dtype, torch.dtype) or dtype not in ELEMENTS:
        raise TypeError(f"dtype={dtype!r} must be {_DTYPES}")
    given = shape if isinstance(shape, Sequence) else [shape]
    sizes = [whole_number("shape", size, 0) for size in given]
    if math.prod(size or 1 for size in sizes) * dtype.itemsize > 2**40:
        raise ValueError(f"shape={shape!r} is over a terabyte; ask for a smaller buffer")
    return torch.Size(sizes)
