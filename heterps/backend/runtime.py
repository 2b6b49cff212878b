"""What a device offers: kernels, streams, memory that grows, and a view of its progress."""

import contextlib
import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import NoReturn, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from heterps.backend._cpu import Kernel
from heterps.backend.operands import RowFormat

# A save works at full speed if it can have this much memory.
_AMPLE_BYTES = 2**29


class _ThisThread(threading.local):
    may_synchronize = True
    """False on a thread that the device's other work may be waiting for."""


this_thread = _ThisThread()


def headroom(size: int) -> int:
    """The memory that must stay free when a region grows to `size`, so that it can be saved."""
    return min(2**24 + size, 2**26) + size // 256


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


class Region(Protocol):
    """Memory that changes size without copying its contents. Its address may change."""

    @property
    def size(self) -> int: ...

    @property
    def address(self) -> int: ...

    def resize(self, size: int) -> None:
        """Raises MemoryError, unchanged, unless `headroom` is left. The device must be idle."""

    def view(self) -> Tensor:
        """The bytes, valid until the next resize."""

    def host_view(self) -> Tensor:
        """The same as a CPU tensor, if the region is in host memory."""

    def discard(self, start: int, end: int) -> None:
        """These bytes will not be read again."""


class Shared(Protocol):
    """Memory that several processes map. It lasts as long as this object and its views."""

    address: int
    size: int
    handle: str

    def view(self) -> Tensor:
        """The bytes."""


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Stream(Protocol):
    """A queue whose work the device may run beside other work."""

    def entered(self, after: Sequence[Event]) -> AbstractContextManager[object]:
        """Takes the work of a `with` block, on any thread."""

    def rejoin(self, at: Event | None = None) -> None:
        """Puts the caller's later work after the stream's, or after one of its events."""


class Mirror:
    """Words that the device writes and the host reads without waiting."""

    def __init__(self, tensor: Tensor) -> None:
        self.words = tensor.numpy().data
        self.address = tensor.data_ptr()


class Runtime(ABC):
    device: torch.device

    spare_bytes: int
    """How much one allocation may exceed the need, to save the host a wait for an exact count."""

    is_host: bool
    """Its memory is the host's, whose pages are zeroed, and taken only when first written."""
    multiprocessors: int
    """0 unless it runs the kernels of csrc/cuda."""
    capturing: Callable[[], bool]
    """Whether work is being recorded in a graph, so that nothing may wait."""
    current_queue: Callable[[], int]
    """torch's current stream on a GPU, and its number of threads on a CPU."""

    @abstractmethod
    def kernel(self, name: str, row: RowFormat) -> Kernel:
        """The first call for each may compile it, and wait for the device."""

    def queue(self) -> int:
        """Where a launch goes now."""
        return self.current_queue()

    def raise_launch_error(self, result: int) -> NoReturn:
        raise RuntimeError(f"a launch gave the result {result}")

    def overlaps(self, slow: bool) -> bool:
        """Whether a fork would now gain. Outside a graph, only `slow` work repays the host."""
        return False

    def fork(self) -> AbstractContextManager[AbstractContextManager[object]]:
        """Gives a context whose launches run beside the others of the `with` block.

        The context must hold no work of torch's. What its kernels use must be kept until the block
        ends, unless no launch outside it comes later.
        """
        return contextlib.nullcontext(contextlib.nullcontext())

    @contextlib.contextmanager
    def beside(self, launch: Callable[[], None]) -> Iterator[None]:
        """Launches kernels that end before the work after the `with` block begins."""
        with self.fork() as aside:
            with aside:
                launch()
            yield

    def numa_refusal(self) -> str | None:
        """Why a GPU's regions `on_host` are registered pages, and not from its NUMA node."""
        return None

    @abstractmethod
    def region(self, on_host: bool = False, shrinks: bool = False) -> Region:
        """An empty region that kernels reach. Unless it `shrinks`, it can only undo a growth."""

    @abstractmethod
    def can_allocate(self, size: int) -> bool:
        """Whether the host and the device each have that much memory for tensors now."""

    def memory_divisor(self) -> int:
        """What to divide the size of a scan's or a save's buffers by. It is usually 1."""
        return next((2**n for n in range(9) if self.can_allocate(_AMPLE_BYTES >> n)), 2**9)

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def copied(self, tensor: Tensor) -> Tensor:
        """On the device. A copy from the host does not wait for the device's other work."""

    @abstractmethod
    def host_bytes(self, size: int) -> NDArray[np.uint8]:
        """Host memory that kernels reach. It must outlast them."""

    def pin(self, owner: object, pages: memoryview) -> bool:
        """Lets a GPU copy straight into host pages while `owner` lives. Returns whether it can."""
        return False

    @abstractmethod
    def share(self, size: int) -> Shared:
        """At least this many zeroed bytes, whose handle the node's other processes can attach."""

    @abstractmethod
    def attach(self, handle: str) -> Shared:
        """Raises BackendError if this process cannot reach the memory."""

    @abstractmethod
    def profiled(self, name: str) -> AbstractContextManager[object]:
        """Names the work of a `with` block for the device's profiler."""

    @abstractmethod
    def mirror(self, words: int) -> Mirror:
        """Zeroed words."""

    @abstractmethod
    def event(self) -> Event:
        """Marks the work issued so far."""

    @abstractmethod
    def sequence(self) -> Callable[[], None]:
        """A function that puts later work after that of the stream on which it was last called."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all of the device's work."""
