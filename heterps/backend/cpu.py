"""Runs the operations through csrc/cpu, on as many threads as torch uses."""

import ctypes
import functools
import mmap
import os
from collections import deque
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from heterps.backend.base import Backend, Errands
from heterps.backend.host import HostRuntime
from heterps.backend.operands import (
    ANY_FORMAT,
    Bags,
    Distinct,
    Features,
    RowFormat,
    Rows,
    Segments,
    Source,
    Words,
)

try:
    from heterps.backend._cpu import Worker, operation
except ModuleNotFoundError as error:
    raise ImportError(
        "heterps was imported from a source tree in which it has not been built; "
        "run `pip install -e .` there, or start Python in another folder"
    ) from error

_operation = functools.cache(operation)

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

# From this size on, malloc maps fresh pages each time. Faulting them in 4 KiB at a time takes
# several times as long as pooling into them.
_FRESH_BYTES = 32 << 20


def _call(name: str, words: Words, row: RowFormat = ANY_FORMAT) -> None:
    _operation(name, row.dim, row.element, row.rule)(torch.get_num_threads(), words, None)


def meet(words: Words) -> None:
    """The hosts' barrier, which ranks use whatever their device. The words are a MeetOp."""
    _call("meet", words)


def owners(keys: Tensor, world_size: int) -> Tensor:
    """The rank of each key. The keys are contiguous, and in host memory whatever the device."""
    ranks = torch.empty(len(keys), dtype=torch.int32, device="cpu")
    _call("owners", (keys.data_ptr(), len(keys), world_size, ranks.data_ptr()))
    return ranks


def read_records(
    descriptor: int, offsets: Tensor, entries: Tensor, to: Tensor, buffers: Tensor, queued: bool
) -> None:
    """to[entries[i]] = the bytes at offsets[i], which ascend.

    Each aligned buffer takes one read at a time. Unless they are `queued`, each has a thread.
    """
    error = torch.zeros(1, dtype=torch.int64, device="cpu")
    source = (descriptor, offsets.data_ptr(), entries.data_ptr(), len(offsets))
    memory = (to.data_ptr(), to.shape[1], buffers.data_ptr(), buffers.shape[1], len(buffers))
    _call("read_records", (*source, *memory, queued, error.data_ptr()))
    if number := int(error):
        raise OSError(number, os.strerror(number))


def _copy_rows(cells: Tensor, rows: Tensor, packed: Tensor, scattering: bool) -> None:
    """torch's indexing does the same, but fetches no row ahead."""
    row_bytes = cells.shape[1] * cells.element_size()
    arrays = (cells.data_ptr(), rows.data_ptr(), packed.data_ptr())
    _call("copy_rows", (*arrays, len(rows), row_bytes, scattering))


class CpuErrands(Errands):
    def __init__(self) -> None:
        self.bell, self._courier = os.eventfd(0), Worker()
        self._kept: deque[list[object]] = deque([[]])

    def add(self, name: str, row: RowFormat, words: Words, memory: object) -> None:
        self._kept[-1].append(memory)
        _operation(name, row.dim, row.element, row.rule)(1, words, self._courier)

    def end_round(self) -> None:
        self._kept.append([])
        self._courier.signal(self.bell)

    def collect(self) -> int:
        for _ in range(rounds := os.eventfd_read(self.bell)):
            self._kept.popleft()
        return rounds

    def close(self) -> None:
        del self._courier  # It ends its work first.
        os.close(self.bell)


class CpuBackend(Backend):
    def __init__(self) -> None:
        super().__init__(HostRuntime())

    def floats(self, *shape: int) -> Tensor:
        floats = super().floats(*shape)
        if floats.nbytes >= _FRESH_BYTES:  # If the system refuses, the pages are small.
            skipped = -floats.data_ptr() % mmap.PAGESIZE
            _madvise(floats.data_ptr() + skipped, floats.nbytes - skipped, mmap.MADV_HUGEPAGE)
        return floats

    def upload(self, to: int, data: bytes) -> None:
        ctypes.memmove(to, data, len(data))

    def _run(self, name: str, row: RowFormat, items: int, words: Words) -> None:
        _call(name, words, row)

    def errands(self) -> CpuErrands:
        return CpuErrands()

    def most_crews(self, sharers: int) -> int:
        return 1

    def load(self, name: str, row: RowFormat) -> None:
        return

    def _run_crews(self, name: str, row: RowFormat, crews: int, words: Words) -> None:
        _call(name, words, row)

    def _offsets(self, words: Words, bags: Bags, keys: int) -> None:
        _call("offsets", words)

    def _expand(self, words: Words, bags: Bags, keys: int) -> None:
        _call("expand", words)

    def _dedup(self, words: Words, distinct: Distinct, exact: Tensor | None) -> None:
        _call("dedup", words)

    def _group(
        self, words: Words, distinct: Distinct, segments: Segments
    ) -> AbstractContextManager[Segments]:
        _call("segment", words)
        return nullcontext(segments)

    def _partition(self, words: Words, slots: Tensor, parts: int) -> None:
        _call("partition", words)

    def _pool(
        self, source: Source, bags: Bags, features: Features, bag_of: Tensor | None, words: Words
    ) -> None:
        _call("pool", words, source.format)

    def _reduce(self, name: str, row: RowFormat, segments: Segments, words: Words) -> None:
        _call(name, words, row)

    def sweep_scratch(self, tables: int) -> Tensor:
        return self.longs(0)

    def _sweep(self, words: Words, tables: int, scratch: Tensor) -> None:
        _call("evict", words)

    def _seat(self, words: Words, rows: int, buckets: Tensor) -> None:
        _call("assign_slots", words)

    def _swap(self, words: Words) -> None:
        _call("swap", words)

    def gather_to_host(self, cells: Tensor, rows: Tensor, out: Tensor) -> None:
        _copy_rows(cells, rows, out, scattering=False)

    def scatter_from_host(self, given: Tensor, rows: Tensor, cells: Tensor) -> None:
        _copy_rows(cells, rows, given, scattering=True)

    def _count(self, words: Words, distinct: Rows, admits: bool) -> AbstractContextManager[None]:
        _call("count", words)
        if admits:
            _call("admit", words, distinct.format)
        return nullcontext()
