"""Checks of arguments. Each error names the argument, its value and the remedy."""

import math
import numbers
from typing import NoReturn

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from heterps.backend.structs import MAX_KEYS
from heterps.errors import StateError

FLOAT32_MAX = torch.finfo(torch.float32).max

_INTEGERS = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)


def whole_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}={value!r} must be a whole number")
    if not low <= int(value) <= high:
        raise ValueError(f"{name}={value!r} must be from {low} to {high}")
    return int(value)


def real_number(
    name: str, value: object, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}={value!r} must be a number")
    if not low <= float(value) <= high:
        raise ValueError(f"{name}={value!r} must be a finite number from {low:g} to {high:g}")
    return float(value)


def refuse_tracing() -> NoReturn:
    raise StateError(
        "a live table's lookup cannot be traced, scripted or exported; pass "
        "heterps.for_inference(model) in the model's place. To train, use torch.compile"
    )


def refuse_fake(value: object) -> None:
    """For a call on a live table, which would keep workspaces as fake as its argument."""
    if type(value) is not Tensor and is_fake(value):
        refuse_tracing()


def dense_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        if isinstance(value, torch.fx.Proxy):
            refuse_tracing()
        raise TypeError(f"{name} is a {type(value).__name__}; pass a dense torch.Tensor")
    return value


def integer_tensor(name: str, value: object) -> Tensor:
    tensor = dense_tensor(name, value)
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; pass int64, uint64 or int32")
    # The comparison would put a bound on a graph's dynamic sizes. A compiled lookup makes it later.
    is_traced = torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling()
    if not is_traced and type(count := tensor.numel()) is int and count > MAX_KEYS:
        raise ValueError(
            f"{name} has {count:,} elements, and a call takes at most {MAX_KEYS:,}; split it"
        )
    return tensor


def float_tensor(name: str, value: object, shape: tuple[int, ...]) -> Tensor:
    tensor = dense_tensor(name, value)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} has dtype {tensor.dtype}; pass floating-point numbers")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; pass {list(shape)}, one a key")
    return tensor


def flat(name: str, tensor: Tensor) -> Tensor:
    if tensor.dim() != 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; pass one dimension")
    return tensor


def as_int64(tensor: Tensor, device: torch.device) -> Tensor:
    """Contiguous on the device. uint64 goes by its bits; narrower types are widened."""
    # A cast gives the same bits as the view, which ONNX lacks.
    if tensor.dtype == torch.uint64 and not torch.compiler.is_exporting():
        tensor = tensor.view(torch.int64)
    return tensor.to(device, torch.int64).contiguous()


def key_vector(name: str, value: object, device: torch.device) -> Tensor:
    return as_int64(flat(name, integer_tensor(name, value)), device)


def row_matrix(name: str, value: object, keys: Tensor, dim: int) -> Tensor:
    """One contiguous float32 row for each key, on the keys' device."""
    tensor = float_tensor(name, value, (len(keys), dim))
    return tensor.detach().to(keys.device, torch.float32).contiguous()


def show_and_click(show: object, click: object, count: int, device: torch.device) -> Tensor:
    """[count, 3]: one occurrence, the show, which is 1 by default, and the click."""
    if click is None:
        raise ValueError("rules.Ctr counts clicks; pass click=, and show= unless it is always 1")
    columns = torch.ones(count, 3, dtype=torch.float32, device=device)
    for at, name, value in ((1, "show", show), (2, "click", click)):
        if value is None:
            continue
        tensor = dense_tensor(name, value)
        if tensor.is_complex() or tensor.shape not in ((count,), (count, 1)):
            raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}; pass {count} counts")
        columns[:, at] = tensor.detach().flatten()
    return columns


def refuse_clicks(show: object, click: object) -> None:
    if show is not None or click is not None:
        raise ValueError("show and click are for tables with rules.Ctr; leave them out")
