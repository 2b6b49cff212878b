"""Tensors over memory that torch did not allocate."""

import ctypes
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

_DLPACK_DEVICES = {"cpu": 1, "cuda": 2}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("kind", ctypes.c_int32), ("index", ctypes.c_int32))


def view_bytes(owner: object, device: torch.device, address: int, size: int) -> Tensor:
    """A tensor that keeps the memory's owner alive.

    `__cuda_array_interface__` would be plainer, but torch leaks some objects each time that it
    reads one. So NumPy, which never touches the memory, makes a DLPack capsule, and we name the
    device in it.
    """
    if not size:
        return torch.empty(0, dtype=torch.uint8, device=device)
    layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
    capsule = np.asarray(SimpleNamespace(owner=owner, __array_interface__=layout)).__dlpack__()
    head = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.kind, head.index = _DLPACK_DEVICES[device.type], device.index or 0
    return from_dlpack(capsule)
