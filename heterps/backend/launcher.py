"""Allocates the operands of kernels and launches them, either now or into a program.

The `_ops` modules say what to launch. Their tensors are contiguous and on the launcher's device,
and nothing waits for that device unless it says so.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Generic, Self, TypeVar, cast

import torch
from torch import Tensor

from heterps.backend._cpu import Kernel, Program
from heterps.backend.operands import ANY_FORMAT, ELEMENTS, RowFormat, Scratch, ceil_div
from heterps.backend.runtime import Runtime
from heterps.backend.structs import constant

BLOCK = constant("kBlock")
_LANE_CHUNKS = constant("kUsualChunks")

# Kernels stride over their items, and often the host has only a loose bound on those. This many
# blocks a multiprocessor balance the load, and cost little if most of them find nothing to do.
_BLOCKS_EACH = 32
# Where each item is quick, an idle block costs as much as a busy one, so all should be resident.
_RESIDENT_BLOCKS_EACH = 8
# Subwarps take less work each rather than leave a multiprocessor with fewer threads than this.
_BUSY_THREADS = 256

# From this size on, malloc maps fresh pages each time. Faulting them in 4 KiB at a time takes
# several times as long as pooling into them.
FRESH_BYTES = 32 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_MOST_CONSTANTS = 16

T = TypeVar("T")
IN_ORDER = contextlib.nullcontext()


@functools.cache
def subwarp_lanes(dim: int) -> int:
    """How many lanes usually share a row; see subwarp.cuh."""

    def lane_floats(lanes: int) -> int:
        if dim % 4:
            return min(lanes, 2 * _LANE_CHUNKS)
        return 4 * (1 if lanes < 8 else _LANE_CHUNKS)

    return next((n for n in (1, 2, 4, 8, 16) if n * lane_floats(n) >= dim), 32)


class Backend:
    """One device's kernels. A CPU's operation takes the same arguments, and ignores the grid."""

    records = False

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.device = runtime, runtime.device
        self.is_gpu = runtime.multiprocessors > 0
        # A step allocates many times, and new_empty has less to parse than torch.empty.
        self.allocators = {
            dtype: torch.empty(0, dtype=dtype, device=self.device).new_empty
            for dtype in (torch.int32, torch.int64, *ELEMENTS)
        }
        self.new_ints, self.new_longs = self.allocators[torch.int32], self.allocators[torch.int64]

    def ints(self, count: int) -> Tensor:
        return self.new_ints(count)

    def longs(self, count: int) -> Tensor:
        return self.new_longs(count)

    def floats(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        floats = self.allocators[dtype](*shape)
        if floats.nbytes >= FRESH_BYTES and floats.is_cpu:  # A refusal only leaves pages small.
            skipped = -floats.data_ptr() % mmap.PAGESIZE
            _madvise(floats.data_ptr() + skipped, floats.nbytes - skipped, mmap.MADV_HUGEPAGE)
        return floats

    def scratch(self, count: int) -> Tensor:
        """Int32 that nothing needs once the present lookup or update has been launched."""
        return self.ints(count)

    def arrays(self, allocate: Callable[[int], Tensor], **sizes: int) -> Scratch:
        """The addresses of arrays of that many bytes, each on a multiple of 32."""
        *offsets, end = itertools.accumulate((n + -n % 32 for n in sizes.values()), initial=0)
        memory = allocate(end // 4)
        return Scratch(
            dict(zip(sizes, map(memory.data_ptr().__add__, offsets), strict=True)), memory
        )

    def launch(self, name: str, row: RowFormat, blocks: int, **arguments: object) -> None:
        """`arguments` are the kernel's parameters. Each is as `Layout.pack` takes it."""
        runtime = self.runtime
        if result := runtime.kernel(name, row).launch(runtime.queue(), blocks, arguments):
            runtime.raise_launch_error(result)

    def overlaps(self, slow: bool = False) -> bool:
        """Whether a second stream would now gain."""
        return self.runtime.overlaps(slow)

    def fork(self) -> AbstractContextManager[AbstractContextManager[object]]:
        """As `Runtime.fork`, where that gains."""
        return self.runtime.fork() if self.overlaps() else contextlib.nullcontext(IN_ORDER)

    def beside(self, launch: Callable[[], None], slow: bool = False) -> AbstractContextManager[Any]:
        """Launches kernels beside the `with` block if that gains, and else before it."""
        if self.overlaps(slow):
            return self.runtime.beside(launch)
        launch()
        return IN_ORDER

    def upload(self, to: int, data: bytes) -> None:
        """Writes whole words to an address, in order with the other operations."""
        if not self.is_gpu:
            ctypes.memmove(to, data, len(data))
        for start in range(0, len(data), 8 * BLOCK) if self.is_gpu else ():
            part = data[start : start + 8 * BLOCK]
            words = {"items": part}
            self.launch("upload", ANY_FORMAT, 1, to=to + start, count=len(part) // 8, words=words)

    def constant(self, data: bytes) -> Tensor:
        words = self.longs(len(data) // 8)
        self.upload(words.data_ptr(), data)
        return words

    # Grids.

    def blocks(self, threads: int) -> int:
        return min(-(-threads // BLOCK), _BLOCKS_EACH * self.runtime.multiprocessors) or 1

    def resident_blocks(self, threads: int) -> int:
        return min(-(-threads // BLOCK), _RESIDENT_BLOCKS_EACH * self.runtime.multiprocessors) or 1

    def subwarp_blocks(self, rows: int, dim: int) -> int:
        """For a subwarp to each row."""
        return self.blocks(rows * subwarp_lanes(dim))

    def subwarp_share(self, items: int, lanes: int, most: int) -> int:
        """How many items a subwarp takes."""
        return min(items * lanes // (_BUSY_THREADS * self.runtime.multiprocessors), most) or 1


class ConstantCache(Generic[T]):
    """Device constants. It keeps the latest few, and for ever those that a captured graph reads."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._latest: dict[Hashable, T] = {}
        self._captured: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self._latest.get(key, self._captured.get(key))
        capturing = self._runtime.capturing()
        if value is not None:
            return self._captured.setdefault(key, value) if capturing else value
        value = make()
        if not capturing:  # What a capture makes has no contents until its graph runs.
            for old in list(self._latest)[: 1 - _MOST_CONSTANTS]:  # Other readers may be here too.
                self._latest.pop(old, None)
            self._latest[key] = value
        return value


class Symbol(int):
    """A number that each run of a program is given. Its own value is a bound on that number.

    Arithmetic gives a plain int, which is the same in all runs. That suits the size of a buffer or
    a grid, but not a count that a kernel takes for exact.
    """

    parameter: int
    offset: int

    def __new__(cls, value: int, parameter: int, offset: int = 0) -> Self:
        symbol = super().__new__(cls, value)
        symbol.parameter, symbol.offset = parameter, offset
        return symbol


class Address(Symbol):
    """Its own value has the alignment of the true one. Only `address + offset` is another."""

    def __add__(self, offset: int) -> "Address":
        return Address(int(self) + offset, self.parameter, self.offset + offset)


class Buffer:
    """Stands for a tensor while a program is recorded. It has no contents, so no torch operation
    can take it, and nothing that a program would leave out can slip into a recording.
    """

    requires_grad = False

    def __init__(self, start: Address, dtype: torch.dtype, *shape: int) -> None:
        self.parameter, self.offset, self._start = start.parameter, start.offset, start
        self.dtype, self.shape, self.row_stride = dtype, shape, math.prod(shape[1:])

    def data_ptr(self) -> Address:
        return self._start

    def __getitem__(self, some: slice) -> "Buffer":
        """Of one whose length is the same in all runs. Its bytes last as long as the whole's."""
        start, stop, _ = some.indices(self.numel())
        return Buffer(self._start + start * self.dtype.itemsize, self.dtype, stop - start)

    def numel(self) -> int:
        return self.shape[0] if len(self.shape) == 1 else math.prod(self.shape)

    def stride(self, dim: int) -> int:
        return 1 if dim else self.row_stride


class Recorder(Backend):
    """Adds launches to a program, and lays their buffers out in a few blocks of memory.

    The program's first parameter is the block of scratch memory. The caller's own parameters
    follow, and then the other blocks. A buffer's bytes are used again once Python has dropped it,
    just as torch's allocator would use a tensor's.
    """

    records = True

    def __init__(self, backend: Backend, parameter_count: int) -> None:
        super().__init__(backend.runtime)
        self.program, self._first_block = Program(), parameter_count
        self.scratch_size, self.block_sizes = 0, [0]
        """In int32."""
        self._ranges: list[tuple[weakref.ref[Buffer], Address, int]] = []

    def _allocate(self, dtype: torch.dtype, *shape: int, is_scratch: bool = False) -> Tensor:
        size = ceil_div(math.prod(shape) * dtype.itemsize, 256) * 64
        for at, (owner, start, room) in enumerate(self._ranges):
            if owner() is None and size <= room and (start.parameter == 0) == is_scratch:
                del self._ranges[at]
                break
        else:
            start, room = self._extend(size, is_scratch), size
        buffer = Buffer(start, dtype, *shape)
        self._ranges.append((weakref.ref(buffer), start, room))
        return cast(Tensor, buffer)

    def _extend(self, size: int, is_scratch: bool) -> Address:
        sizes = self.block_sizes
        if is_scratch:
            self.scratch_size += size
            return Address(0, 0) + 4 * (self.scratch_size - size)
        if not self.is_gpu and sizes[-1] and 4 * (sizes[-1] + size) > FRESH_BYTES // 2:
            sizes.append(0)
        sizes[-1] += size
        return Address(0, self._first_block + len(sizes) - 1) + 4 * (sizes[-1] - size)

    def end_block(self) -> int:
        """Later buffers go to other blocks. Returns how many parameters the earlier ones need."""
        if self.block_sizes[-1]:
            self.block_sizes.append(0)
        return self._first_block + len(self.block_sizes) - 1

    def ints(self, count: int) -> Tensor:
        return self._allocate(torch.int32, count)

    def longs(self, count: int) -> Tensor:
        return self._allocate(torch.int64, count)

    def floats(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._allocate(dtype, *shape)

    def scratch(self, count: int) -> Tensor:
        return self._allocate(torch.int32, count, is_scratch=True)

    def launch(self, name: str, row: RowFormat, blocks: int, **arguments: object) -> None:
        kernel: Kernel = self.runtime.kernel(name, row)
        self.program.add(kernel, blocks, arguments)

    def overlaps(self, slow: bool = False) -> bool:
        return False
