"""Tables that have taken all the memory can still be saved."""

import itertools
import re
import resource
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, in_own_process

import heterps

DIM, BATCH = 64, 2000


def fill_and_save(model, folder):
    """Returns the rows that fitted."""
    with pytest.raises(heterps.CapacityError):  # noqa: PT012
        for start in itertools.count(0, BATCH):
            model.comm.pull_sparse("t", torch.arange(start, start + BATCH))
    heterps.save(f"{folder}/full", model)
    model.comm.erase("t", torch.arange(100))
    heterps.save_delta(f"{folder}/delta", model)
    return model.comm.size("t")


def under_a_limit_on_data(folder):
    model = heterps.Embedding(DIM, name="t", device="cpu")
    used = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 2**10
    resource.setrlimit(resource.RLIMIT_DATA, (used + 150 * 2**20, resource.RLIM_INFINITY))
    return fill_and_save(model, folder)


def assert_saved(folder, rows):
    model, twin = (heterps.Embedding(DIM, name="t", device="cpu") for _ in range(2))
    heterps.load(folder / "full", model), heterps.load(folder / "delta", model)
    keys = torch.arange(100, 100 + rows, 7)
    assert model.comm.size("t") == rows > 200_000
    assert_same_bits(model.comm.find("t", keys)[0], twin.comm.pull_sparse("t", keys))


def test_a_save_after_capacity_error_under_a_limit_on_data(tmp_path):
    assert_saved(tmp_path, in_own_process(under_a_limit_on_data, str(tmp_path)))


def on_a_full_gpu(folder):
    model = heterps.Embedding(DIM, name="t", device="cuda")
    model.comm.pull_sparse("t", torch.arange(BATCH))
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 2**29, dtype=torch.uint8, device="cuda")
    rows = fill_and_save(model, folder)
    del ballast
    return rows


def test_a_save_after_capacity_error_on_a_full_gpu(gpu, tmp_path, request):
    if hasattr(request.config, "workerinput"):
        pytest.skip("it takes all of the GPU's memory, so run it without other workers")
    assert_saved(tmp_path, in_own_process(on_a_full_gpu, str(tmp_path)))
