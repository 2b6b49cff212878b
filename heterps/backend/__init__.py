"""One small set of operations, with a CPU and a CUDA implementation."""

import torch

from heterps.backend import structs  # noqa: F401  It comes first, to explain a missing extension.
from heterps.backend._cpu import ColumnSorter, Program
from heterps.backend._lock import Guard, Interruptible, Lock, is_waiting
from heterps.backend.host import HostRuntime
from heterps.backend.jit import require_cuda
from heterps.backend.launcher import Backend

__all__ = [
    "Backend",
    "ColumnSorter",
    "Device",
    "Guard",
    "Interruptible",
    "Lock",
    "Program",
    "backend_for",
    "is_waiting",
    "resolve_device",
]

Device = torch.device | str | int | None


def resolve_device(device: Device) -> torch.device:
    """The device in full. None means the current GPU if there is one, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device={device!r} is not supported; use 'cpu', 'cuda' or 'cuda:N'")
    if chosen.type == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (chosen.index or 0) >= gpus:
        raise ValueError(
            f"device={device!r}, but torch sees {gpus} GPUs; "
            "use device='cpu', or run `heterps doctor`"
        )
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())


def backend_for(device: Device) -> Backend:
    """The backend of a device. A GPU that cannot be used is an error, never a fallback."""
    chosen = resolve_device(device)
    if chosen.type == "cpu":
        return Backend(HostRuntime())
    require_cuda()
    from heterps.backend.driver import Driver

    return Backend(Driver(chosen))
