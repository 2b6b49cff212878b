"""Times training on rows that are nearly all on disk, beside random reads of the same file."""

import contextlib
import fcntl
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

import heterps
from heterps.bench.tiers.synthetic_table import ROW_BYTES, SyntheticTable
from heterps.table.tiers.disk import read_records

ROWS = 2**20
_MEMORY_SHARE, _BATCH_SHARE = 8, 256
_FILLING_STEPS, _STEPS, _TURNS = 140, 100, 4
_THREADS = (16, 64, 128)
_BLOCK, _READS_SHARE = 4096, 64


@dataclass
class DiskResult:
    """Rates are rows a second."""

    rows: int
    disk_share: float
    file_gb: float
    python_reads: float
    native_reads: float
    trained: float
    """Rows that were fetched from the disk and updated, as others were written to it."""
    share_of_reads: float


def _buffers(count: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(-1, count * _BLOCK), dtype=torch.uint8).view(count, -1)


def _read_in_python(descriptor: int, offsets: torch.Tensor, threads: int) -> None:
    def read(some: torch.Tensor, buffer: torch.Tensor) -> None:
        into = [buffer.numpy().data]
        for offset in some.tolist():
            os.preadv(descriptor, into, offset)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, offsets.tensor_split(threads), _buffers(threads)))


def _read_natively(descriptor: int, offsets: torch.Tensor, threads: int) -> None:
    """With buffers of one block, no two reads are joined."""
    entries = torch.arange(len(offsets))
    rows = torch.empty(len(offsets), ROW_BYTES, dtype=torch.uint8)
    read_records(descriptor, offsets.sort().values, entries, rows, _buffers(threads), queued=False)


def _read_rates(file: Path, reads: int) -> list[list[float]]:
    """For each way of reading, with each number of threads. A read is one block, and one row."""
    descriptor = os.open(file, os.O_RDONLY)
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)

    def rate(native: bool, threads: int) -> float:
        offsets = torch.randperm(file.stat().st_size // _BLOCK)[:reads] * _BLOCK
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        (_read_natively if native else _read_in_python)(descriptor, offsets, threads)
        return len(offsets) / (time.perf_counter() - start)

    try:
        return [[rate(native, threads) for threads in _THREADS] for native in (False, True)]
    finally:
        os.close(descriptor)


def measure(rows: int, folder: Path, device: torch.device) -> DiskResult:
    memory = rows * ROW_BYTES // _MEMORY_SHARE
    table = SyntheticTable(device, heterps.Storage(memory, disk=folder))
    table.build(rows)
    generator = torch.Generator(device).manual_seed(0)
    shape = _FILLING_STEPS + _STEPS, rows // _BATCH_SHARE
    batches = list(torch.randint(rows, shape, generator=generator, device=device))
    table.train(batches[:_FILLING_STEPS])  # Then the file has the size at which it is repacked.

    (file,), rates, seconds = folder.glob("*/rows-*"), [], 0.0
    before = table.tiers()["disk"]["fetched"]
    for turn in range(_TURNS):  # A disk's rate may drift, so the two take turns.
        rates.append(_read_rates(file, rows // _READS_SHARE))
        start = time.perf_counter()
        table.train(batches[_FILLING_STEPS + _STEPS * turn // _TURNS :][: _STEPS // _TURNS])
        seconds += time.perf_counter() - start
    disk = table.tiers()["disk"]
    table.check(rows, batches)
    table.module.comm.close()

    python, native = torch.tensor(rates).mean(0).amax(1).tolist()
    trained = (disk["fetched"] - before) / seconds
    share = trained / max(python, native)
    sizes = rows, disk["rows"] / rows, disk["bytes"] / 1e9
    return DiskResult(*sizes, python, native, trained, share)
