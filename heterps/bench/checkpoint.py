"""Times saving and loading one table, beside plain sequential writes and reads of the same disk."""

import contextlib
import functools
import mmap
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

import heterps
from heterps.bench.timing import WrongAnswerError
from heterps.bench.workloads import scramble
from heterps.scratch import scratch_folder

ROWS, DIM = 10_000_000, 64

_ROUNDS = 3
_BLOCK_BYTES, _CHUNK_ROWS = 2**25, 2**18


@dataclass
class CheckpointResult:
    """Rates are in GB a second, and a share is of the disk's rate."""

    rows: int
    dim: int
    bytes: int
    disk_write: float
    save: float
    save_share: float
    disk_read: float
    load: float
    load_share: float
    save_extra_mb: float
    load_extra_mb: float


def seconds_of(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _uncache(folder: Path) -> None:
    for path in _files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _disk_rates(folder: Path, size: int, flags: int) -> tuple[float, float]:
    """Bytes a second, to write and sync one file, and then to read it with a cold cache."""
    block, path = mmap.mmap(-1, _BLOCK_BYTES), folder / "plain"
    block[:] = os.urandom(_BLOCK_BYTES)
    blocks = range(0, size, _BLOCK_BYTES)

    def write() -> None:
        for at in blocks:
            os.pwrite(descriptor, block, at)
        os.fsync(descriptor)

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | flags)
    try:
        writing = seconds_of(write)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        reading = seconds_of(lambda: [os.preadv(descriptor, [block], at) for at in blocks])
    finally:
        os.close(descriptor)
        path.unlink()
    return len(blocks) * _BLOCK_BYTES / writing, len(blocks) * _BLOCK_BYTES / reading


def _best_disk_rates(folder: Path, size: int) -> tuple[float, float]:
    """The faster of going through the page cache, and past it."""
    rates = [_disk_rates(folder, size, 0)]
    with contextlib.suppress(OSError):
        rates.append(_disk_rates(folder, size, os.O_DIRECT))
    writes, reads = zip(*rates, strict=True)
    return max(writes), max(reads)


def _used_bytes(device: torch.device) -> int:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return resident + (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)


def _watched(run: Callable[[], object], device: torch.device) -> tuple[float, int]:
    """The seconds of a run, and how far the host's memory and torch's on the GPU rose in it."""
    used, done = [_used_bytes(device)], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            used.append(_used_bytes(device))

    (watcher := threading.Thread(target=watch)).start()
    try:
        seconds = seconds_of(run)
    finally:
        done.set()
        watcher.join()
    return seconds, max(used) - used[0]


def key_chunks(rows: int, device: torch.device) -> Iterator[torch.Tensor]:
    for start in range(0, rows, _CHUNK_ROWS):
        yield scramble(torch.arange(start, min(start + _CHUNK_ROWS, rows), device=device))


def _require_equal(saved: heterps.HeterComm, loaded: heterps.HeterComm, rows: int) -> None:
    chunks = key_chunks(rows, saved.device)
    same = all(torch.equal(saved.find("t", keys)[0], loaded.find("t", keys)[0]) for keys in chunks)
    if not same or loaded.size("t") != rows:
        raise WrongAnswerError("the loaded table differs from the saved one")


def _round(
    table: heterps.HeterComm, rows: int, config: heterps.TableConfig, folder: Path
) -> list[float]:
    device, path = table.device, folder / "checkpoint"
    saving, save_extra = _watched(functools.partial(heterps.save, path, table), device)
    size = sum(file.stat().st_size for file in _files(path))
    _uncache(path)
    with contextlib.closing(heterps.HeterComm([config], device=device)) as loaded:
        loading, load_extra = _watched(functools.partial(heterps.load, path, loaded), device)
        load_extra -= loaded.stats()["tables"]["t"]["bytes"] if device.type == "cpu" else 0
        _require_equal(table, loaded, rows)
    return [
        size,
        size / saving,
        size / loading,
        *_best_disk_rates(folder, size),
        save_extra,
        load_extra,
    ]


def measure(rows: int, dim: int, folder: Path, device: torch.device) -> CheckpointResult:
    config, rounds = heterps.TableConfig("t", dim), []
    with contextlib.closing(heterps.HeterComm([config], device=device)) as table:
        table.reserve("t", rows)
        for keys in key_chunks(rows, device):
            table.pull_sparse("t", keys)
        for _ in range(_ROUNDS):
            with scratch_folder(folder) as scratch:
                rounds.append(_round(table, rows, config, scratch))
    sizes, *rates, save_extras, load_extras = zip(*rounds, strict=True)
    save, load, write, read = (statistics.median(rounds) / 1e9 for rounds in rates)
    extras = max(save_extras) / 1e6, max(*load_extras, 0) / 1e6
    speeds = write, save, save / write, read, load, load / read
    return CheckpointResult(rows, dim, int(sizes[0]), *speeds, *extras)
