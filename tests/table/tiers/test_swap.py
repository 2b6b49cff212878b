"""A GPU's exchange of rows with host memory. With no GPU, the kernels run in the emulator."""

import emulator
import pytest
import torch
from helpers import assert_same_bits, table_state
from tier_helpers import below, vectors

from heterps import HeterComm, Storage, TableConfig, rules

KEYS = torch.arange(1200)


def assert_rows_keep_their_bits(device, dim):
    config = TableConfig("t", dim, rule=rules.Adam())
    storage = Storage(450 * 12 * dim + 2**17, 2**26)
    comms = [HeterComm([config], device=device, storage=given) for given in (storage, None)]
    for keys in KEYS.repeat(2).split(300):
        for comm in comms:
            comm.pull_sparse("t", keys)
            comm.push_sparse("t", keys, vectors(keys, dim).to(comm.device))
    assert below(comms[0], "fetched") > 600
    assert_same_bits(*(table_state(comm, "t") for comm in comms))


def test_wide_rows_keep_their_bits_through_host_memory(gpu):
    assert_rows_keep_their_bits(gpu, 401)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [175, 401], ids=["threads to spare", "more chunks than threads"])
def test_wide_rows_keep_their_bits_through_host_memory_when_emulated(monkeypatch, dim):
    emulator.install(monkeypatch)
    assert_rows_keep_their_bits("cpu", dim)
