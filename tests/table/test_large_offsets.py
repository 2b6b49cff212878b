"""Offsets past 32 bits, in memory and files of which only a few pages are ever touched."""

import errno
import mmap
import os

import numpy as np
import pytest
import torch
from helpers import assert_same_bits

import heterps
from heterps import TableConfig, rules
from heterps.backend import Backend
from heterps.table.tiers.disk import Disk
from heterps.table.tiers.folder import Folder


def far_apart(rows, width):
    """A matrix whose last row begins past 2^31 elements."""
    stride, no_reserve = 2**31 // (rows - 1) + 4, 0x4000
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve
    pages = torch.frombuffer(mmap.mmap(-1, 4 * rows * stride, flags=flags), dtype=torch.float32)
    return pages.view(rows, stride)[:, :width]


@pytest.mark.parametrize("dim", [16, 17])
@pytest.mark.parametrize("kind", [heterps.EmbeddingBagCollection, heterps.EmbeddingCollection])
def test_the_cpus_output_and_gradient_reach_past_two_billion_elements(monkeypatch, kind, dim):
    module = kind([TableConfig("t", dim, rule=rules.SGD(lr=1))], device="cpu")
    keys, (values, grads) = torch.arange(9), torch.randint(99, (2, 9, dim)).float()
    module.comm.build_ps("t", keys, values)
    with monkeypatch.context() as patch:
        patch.setattr(module._lookup._planner, "has_plans", False)  # A plan's rows lie together.
        patch.setattr(Backend, "floats", lambda _, *shape, dtype: far_apart(*shape))
        out = module({"t": keys}).values()
    assert out[-1].storage_offset() > 2**31
    assert_same_bits(out, values)
    out.backward(far_apart(9, dim).copy_(grads))
    (optimizer := heterps.Optimizer(module)).step()
    assert_same_bits(module.comm.pull_sparse("t", keys), values - grads)
    module({"t": keys}).values().backward(far_apart(9, dim).copy_(grads))
    optimizer.step()
    assert_same_bits(module.comm.pull_sparse("t", keys), values - 2 * grads)


@pytest.fixture
def sparse_disk(tmp_path, monkeypatch):
    """A function of the record's size. The file takes room only where it is written."""

    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    monkeypatch.setattr(os, "posix_fallocate", unsupported)
    folder, places = Folder(tmp_path, "rank0"), torch.zeros(300, dtype=torch.int32)
    yield lambda size: (Disk(folder, size, 2**20, 2**22, lambda: places, torch.tensor(300)), places)
    folder.close()


def test_records_past_four_gib_of_the_scratch_file_are_read_and_repacked(sparse_disk):
    disk, places = sparse_disk(4096)
    rows, records = torch.arange(300), torch.randint(256, (300, 4096), dtype=torch.uint8)
    disk._lengthen(4098)
    disk._write(np.array([4096, 4097]), rows.int(), records, rows)
    for is_repacked in (False, True):
        assert (disk.bytes > 2**32) != is_repacked
        disk.read(places, rows, found := torch.zeros_like(records))
        assert_same_bits(found, records)
        disk.tidy()


def test_a_scratch_file_of_two_billion_records_is_refused_before_it_grows(sparse_disk, tmp_path):
    disk, _ = sparse_disk(16)
    with pytest.raises(heterps.CapacityError, match=r"at most 2\^31 records"):
        disk.reserve(2**31)
    assert [file.stat().st_size for file in tmp_path.glob("rank0/rows-*")] == [disk.bytes] == [0]
