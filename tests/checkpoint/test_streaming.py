"""The memory that a save or a load needs does not grow with the tables."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from checkpoint_helpers import plain_tables, use_small_pieces, with_another_process

import heterps
from heterps.checkpoint import files, parts
from heterps.checkpoint.manifest import read_manifest

ROWS, CHUNK = 1_500_000, 10_000


def extra_bytes(job, folder):
    """For each call, the most memory that the GPU took, or else that the host held at any part."""
    use_small_pieces(job.patch, size=2**17, slots=2**13, listed=2**14)
    process, samples, cuda = psutil.Process(), [], job.device == "cuda"

    def sampling(function):
        return lambda *a, **k: (samples.append(process.memory_info().rss), function(*a, **k))[1]

    job.patch.setattr(parts, "write_file", sampling(parts.write_file))
    job.patch.setattr(os, "preadv", sampling(os.preadv))

    def measure(call, path, comm):
        samples[:] = [process.memory_info().rss]
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        call(path, comm)
        if cuda:
            return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return max(samples) - samples[0]

    def fill(comm, rows):
        for keys in torch.arange(rows // 2).split(CHUNK):
            for table in "tu":
                comm.push_sparse(table, keys, torch.ones(len(keys), 4))

    for rows in (2 * CHUNK, ROWS):  # The first round loads code and starts the allocators.
        base, delta = folder / f"base{rows}", folder / f"delta{rows}"
        fill(source := plain_tables(job.device, "tu", dim=4), rows)
        extras = {"save": measure(heterps.save, base, source)}
        fill(source, rows)
        extras["save_delta"] = measure(heterps.save_delta, delta, source)
        extras["load"] = measure(heterps.load, base, source)
        extras["load of a delta"] = measure(heterps.load, delta, source)
        source.clear("t"), source.clear("u")
        extras["load into empty tables"] = measure(heterps.load, base, source)
        assert source.size("t") == rows // 2
    return extras


@with_another_process()
def test_saves_and_loads_take_less_memory_than_the_keys_alone(job, tmp_path):
    (extras,) = job.run(extra_bytes, folder=tmp_path)
    assert len(list(read_manifest(tmp_path / f"delta{ROWS}").files())) > 100
    assert max(extras.values()) < 8 * ROWS, extras


def test_a_writer_keeps_only_the_futures_of_parts_in_flight(tmp_path, monkeypatch):
    futures, submit = weakref.WeakSet(), ThreadPoolExecutor.submit

    def watched(*arguments, **options):
        futures.add(future := submit(*arguments, **options))
        return future

    monkeypatch.setattr(ThreadPoolExecutor, "submit", watched)
    counts = range(1, 10 * parts.IN_FLIGHT)
    with parts.PartWriter(tmp_path) as writer:
        for count in counts:
            writer.write(count % 2, "removed", {"keys": torch.arange(count)})
        # Besides, a thread may not yet have let go of the one that it has just finished.
        assert parts.IN_FLIGHT <= len(futures) <= 2 * parts.IN_FLIGHT
        assert [part.count for part in writer.parts(1)] == list(counts[0::2])
        assert [part.count for part in writer.parts(0)] == list(counts[1::2])


def test_the_parts_in_flight_take_half_of_the_allowance_at_most():
    assert parts.IN_FLIGHT * len(files.Buffer().fit(files.PIECE_BYTES).obj) <= 512e6 / 2
