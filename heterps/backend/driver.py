"""A GPU's runtime: loading kernels, and launching them on torch's streams."""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from cuda.bindings import driver
from numpy.typing import NDArray
from torch import Tensor

from heterps.backend import device_memory, jit, structs
from heterps.backend._cpu import Kernel, KernelLauncher
from heterps.backend.device_memory import (
    DeviceRegion,
    checked,
    current,
    primary_context,
    release_with,
)
from heterps.backend.host import can_map
from heterps.backend.launcher import BLOCK
from heterps.backend.operands import RowFormat
from heterps.backend.registered_memory import RegisteredRegion
from heterps.backend.runtime import Event, Mirror, Region, Runtime, Shared

# The share of the GPU's memory that one allocation may take beyond its need.
_SPARE_SHARE = 16

_MOST_KEPT_BITS = 24

# A grid of more blocks a multiprocessor is spread unevenly if it is launched early.
_EARLY_BLOCKS_EACH = 7

# A multiprocessor must be idle to move the line between its cache and its shared memory, so kernels
# that run beside one another ask for the same percentage.
_SHARED_PERCENT = 58
_SIDE_BY_SIDE = frozenset({"pool_short_by_key", "pool_long_by_key", "clear_runs", "hash_keys"})
_CARVEOUT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT


@functools.cache
def _module(index: int, source: str, definitions: tuple[str, ...]) -> Any:
    major, minor = torch.cuda.get_device_capability(index)
    binary = jit.compile_source(source, definitions, 10 * major + minor)
    return checked(driver.cuModuleLoadData(binary))


@functools.cache
def _launcher(index: int) -> KernelLauncher:
    library = ctypes.CDLL("libcuda.so.1")
    names = ("cuLaunchKernelEx", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
    launch, get, push, pop = (ctypes.cast(library[n], ctypes.c_void_p).value or 0 for n in names)
    return KernelLauncher(launch, get, push, pop, primary_context(index), BLOCK)


@functools.cache
def _kernel(index: int, name: str, row: RowFormat) -> Kernel:
    source = jit.kernel_sources()[name]
    with current(torch.device("cuda", index)):
        module = _module(index, source, jit.macros(source, row))
        function = checked(driver.cuModuleGetFunction(module, name.encode()))
        if name in _SIDE_BY_SIDE:
            checked(driver.cuFuncSetAttribute(function, _CARVEOUT, _SHARED_PERCENT))
    early = torch.cuda.get_device_capability(index) >= (9, 0) and jit.begins_early(name)
    early &= checked(driver.cuDriverGetVersion()) >= 12030  # Older ones cannot capture it.
    blocks = _EARLY_BLOCKS_EACH * torch.cuda.get_device_properties(index).multi_processor_count
    return Kernel.on_gpu(structs.parameters(name), _launcher(index), int(function), blocks * early)


class _Sequence:
    def __init__(self, device: torch.device) -> None:
        self._device, self._index = device, device.index
        self._last = torch.cuda.current_stream(device)
        self._handle = self._last.cuda_stream

    def follow(self) -> None:
        if torch._C._cuda_getCurrentRawStream(self._index) == self._handle:
            return
        stream, capturing = torch.cuda.current_stream(self._device), []
        for each in (self._last, stream):
            with torch.cuda.stream(each):
                capturing.append(torch.cuda.is_current_stream_capturing())
        if capturing[0] == capturing[1]:  # A graph cannot depend on work outside it.
            stream.wait_stream(self._last)
        self._last, self._handle = stream, stream.cuda_stream


class _Stream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)

    @contextlib.contextmanager
    def entered(self, after: Sequence[Any]) -> Iterator[None]:
        # A new thread starts on GPU 0. Leaving the stream alone would open a context there.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            for event in after:
                self._stream.wait_event(event)
            yield

    def rejoin(self, at: Any = None) -> None:
        torch.cuda.current_stream(self._stream.device).wait_event(at or self._stream.record_event())


class _Diversion:
    def __init__(self, runtime: "Driver", stream: int) -> None:
        self._runtime, self._stream = weakref.proxy(runtime), stream

    def __enter__(self) -> None:
        self._runtime.diverter = threading.get_ident()
        self._runtime.diverted = self._stream

    def __exit__(self, *_: object) -> None:
        self._runtime.diverted = 0


class _Side:
    """A stream that starts after the current one's work so far, and that the latter then awaits."""

    def __init__(self, runtime: "Driver") -> None:
        # Its short kernels depend on one another, so each should go ahead of the pull's blocks.
        self._stream = torch.cuda.Stream(runtime.device, priority=-1)
        self._diversion = _Diversion(runtime, self._stream.cuda_stream)
        self._main, self._event = self._stream, torch.cuda.Event()
        self._index, self._handle = runtime.device.index, -1

    def _current(self) -> torch.cuda.Stream:
        if (handle := torch._C._cuda_getCurrentRawStream(self._index)) != self._handle:
            self._main, self._handle = torch.cuda.current_stream(self._index), handle
        return self._main

    def __enter__(self) -> _Diversion:
        self._event.record(self._current())
        self._event.wait(self._stream)
        return self._diversion

    def __exit__(self, *_: object) -> None:
        self._event.record(self._stream)
        self._event.wait(self._current())


class Driver(Runtime):
    is_host = False
    diverted = 0
    """The stream that takes launches in place of the current one."""
    diverter = 0
    """The thread whose launches it takes. Another's backward() launches under no lock."""

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device = device
        self.spare_bytes = properties.total_memory // _SPARE_SHARE
        self.multiprocessors = properties.multi_processor_count
        self._index = device.index
        self.capturing = torch.cuda.is_current_stream_capturing
        # torch.cuda.current_stream() would cost as much as a launch.
        self.current_queue = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
        self._spare_blocks: dict[int, list[memoryview]] = defaultdict(list)

    @functools.cached_property
    def _side(self) -> "_Side":
        return _Side(self)

    def kernel(self, name: str, row: RowFormat) -> Kernel:
        return _kernel(self._index, name, row)

    def queue(self) -> int:
        if self.diverted and self.diverter == threading.get_ident():
            return self.diverted
        return self.current_queue()

    def raise_launch_error(self, result: int) -> NoReturn:
        raise device_memory.driver_error(driver.CUresult(result))

    def overlaps(self, slow: bool) -> bool:
        return not self.diverted and (slow or self.capturing())

    def fork(self) -> _Side:
        return self._side

    def numa_refusal(self) -> str | None:
        return device_memory.numa_refusal(self._index)

    def region(self, on_host: bool = False, shrinks: bool = False) -> Region:
        if on_host and self.numa_refusal():
            return RegisteredRegion(self.device)
        return DeviceRegion(self.device, on_host, shrinks)

    @functools.cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device, priority=-1)

    def can_allocate(self, size: int) -> bool:
        free = torch.cuda.mem_get_info(self.device)[0]
        if free < size:  # torch's cache counts too, but it is slow to ask for.
            free += torch.cuda.memory_reserved(self.device)
            free -= torch.cuda.memory_allocated(self.device)
        return free >= size and can_map(size)

    def stream(self) -> _Stream:
        return _Stream(self.device)

    def copied(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            return tensor.to(self.device)
        with torch.cuda.stream(self._copy_stream):
            copy = tensor.to(self.device)  # It returns once the copy is whole.
        copy.record_stream(torch.cuda.current_stream(self.device))
        return copy

    def host_bytes(self, size: int) -> NDArray[np.uint8]:
        """Small blocks are kept here, since torch's allocator takes as long as a launch."""
        bits = max(size - 1, 2**12).bit_length()
        if spare := self._spare_blocks[bits]:
            block = spare.pop()
        else:
            block = (
                torch.empty(2**bits, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data
            )
        lent = np.frombuffer(block, np.uint8, size)  # It is the base of all its views.
        if bits <= _MOST_KEPT_BITS:
            weakref.finalize(lent, spare.append, block)
        return lent

    def pin(self, owner: object, pages: memoryview) -> bool:
        address, flags = (
            np.frombuffer(pages, np.uint8).ctypes.data,
            driver.CU_MEMHOSTREGISTER_PORTABLE,
        )
        with current(self.device):
            if driver.cuMemHostRegister(address, len(pages), flags)[0]:
                return False
        # The function keeps the pages mapped until they are unpinned.
        release_with(owner, self.device, lambda: (driver.cuMemHostUnregister(address), pages))
        return True

    def share(self, size: int) -> Shared:
        return device_memory.share(self.device, size)

    def attach(self, handle: str) -> Shared:
        return device_memory.attach(self.device, handle)

    def profiled(self, name: str) -> contextlib.AbstractContextManager[object]:
        named: contextlib.AbstractContextManager[object] = torch.cuda.nvtx.range(name)
        return named

    def mirror(self, words: int) -> Mirror:
        pinned = [torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=True)]
        mirror = Mirror(pinned[0])
        release_with(mirror, self.device, pinned.clear)
        return mirror

    def event(self) -> Event:
        event: Event = torch.cuda.current_stream(self.device).record_event()
        return event

    def sequence(self) -> Callable[[], None]:
        return _Sequence(self.device).follow

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)
