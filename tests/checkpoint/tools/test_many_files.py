"""Long chains and checkpoints of many parts need no more descriptors or mappings than is usual."""

import multiprocessing
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import part, succeed, train, trained, write_by_hand
from jobs import Shape

import heterps
from heterps import TableConfig
from heterps.checkpoint import files
from heterps.checkpoint.tools import chain

forked = pytest.mark.parametrize("job", [Shape("cpu", "forked", "1x1").param()], indirect=True)


def run_with_few_descriptors(job, folder, lines, most):
    """In a child, since a hard limit cannot be raised again."""

    def child():
        os.chdir(folder)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        for line in lines:
            succeed(*line)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0


def write_chain(patch, deltas):
    """Each delta has a part for each of its rows and removals. "full" is where they lead."""
    comm = trained("base", config := TableConfig("t", 2))
    with patch.context() as small:
        small.setattr(files, "PIECE_BYTES", 8)
        for number in range(deltas):
            train(comm, config, keys := torch.arange(3) + 3 * number + 100)
            comm.erase("t", keys[:1] - 3)
            heterps.save_delta(f"delta{number}", comm)
    heterps.save("full", comm)
    assert len(list(Path(f"delta{number}").glob("*/table0-*"))) == 4
    return [f"delta{number}" for number in range(deltas)]


def lines_for(deltas):
    applied = [f"--a-delta={delta}" for delta in deltas]
    ends = ["export", "base", *deltas, "out"], ["diff", "base", "full", *applied]
    return [["verify", "base", *deltas], *ends]


@forked
@pytest.mark.parametrize(
    ("deltas", "most"), [(208, 1024), pytest.param(400, 300, marks=pytest.mark.slow)]
)
def test_a_long_chain_is_verified_exported_and_compared(job, deltas, most, tmp_path, monkeypatch):
    lines = lines_for(write_chain(monkeypatch, deltas))
    job.run(run_with_few_descriptors, folder=tmp_path, lines=lines, most=most)


@forked
def test_more_parts_or_sources_than_descriptors_are_read(job, tmp_path):
    write_by_hand(Path("a"), [part(key) for key in range(200)])
    Path("matrices").mkdir()
    for number in range(200):
        np.save(f"matrices/t{number}.npy", np.ones((1, 2), np.float32))
    lines = [["export", "a", "out"], ["diff", "a", "a"], ["inspect", "a", "--key", 199]]
    lines.append(["import", "matrices", "imported"])
    job.run(run_with_few_descriptors, folder=tmp_path, lines=lines, most=150)


def test_only_the_largest_parts_stay_mapped(monkeypatch):
    deltas = write_chain(monkeypatch, 5)
    monkeypatch.setattr(chain, "_MOST_MAPPED", 3)
    with chain.open_all([Path("base"), *map(Path, deltas)]) as checkpoints:
        entries = chain.Chain(checkpoints).entries("t")
    assert Path("/proc/self/maps").read_text().count(f"{Path.cwd()}/") == 3 < len(entries.keys)
    succeed(*lines_for(deltas)[-1])
