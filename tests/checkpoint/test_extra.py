"""What `extra` may hold, and the other arguments."""

import os
import random
from collections import Counter

import numpy as np
import pytest
import torch
from checkpoint_helpers import (
    on_two_cpu_ranks,
    plain_tables,
    refused,
    use_small_pieces,
)
from helpers import assert_same_bits

import heterps
from heterps.checkpoint.tensors import DTYPES


def round_trip(path, extra):
    heterps.save(path, comm := plain_tables("cpu"), extra=extra)
    return heterps.load(path, comm)


def test_plain_values_keep_their_types(tmp_path):
    extra = {
        "numbers": [None, True, 0, -(2**100), 0.1, -0.0, 1.0, float("inf"), float("nan")],
        "texts": ["", "é\n\udc80", b"", b"\0\xff"],
        (1, "pair"): ((), [], {}, {3}, frozenset({4}), Counter({5: 2})),
        7: {"tensor": "not one", "dict": [], None: {"float": "inf"}},
        "random": random.Random(1).getstate(),
        "numpy": np.random.default_rng(1).bit_generator.state,
    }
    assert repr(round_trip(tmp_path, extra)) == repr(heterps.read_extra(tmp_path)) == repr(extra)


def test_arrays_keep_their_types(tmp_path):
    extra = [np.arange(6, dtype=np.uint32).reshape(2, 3)[:, ::-1], np.zeros((0, 2)), np.array(3)]
    extra += [np.float64(0.1), np.float32(2), np.int8(-1), np.bool_(True)]
    assert repr(round_trip(tmp_path, extra)) == repr(extra)


def test_tensors_of_any_type_and_layout_come_back_on_the_host(device, tmp_path, monkeypatch):
    use_small_pieces(monkeypatch, size=64)
    grid = torch.rand(5, 3, 40, device=device, requires_grad=True)
    typed = [torch.arange(3).to(dtype) for dtype in DTYPES.values()]
    views = [grid, grid.permute(2, 0, 1), grid[1, 1, ::3], grid[0, 0, 0], grid[:0], grid.sum()]
    found_typed, found = round_trip(tmp_path, (typed, views))
    assert [(t.dtype, t.tolist()) for t in found_typed] == [(t.dtype, t.tolist()) for t in typed]
    assert_same_bits(found, views)
    assert {tensor.device.type for tensor in found} == {"cpu"}


def test_tensors_whose_names_would_clash_stay_apart(tmp_path):
    keys = ["1#2", 1, "1", "a.b"]
    extra = {key: torch.tensor(at) for at, key in enumerate(keys)} | {"a": {"b": torch.tensor(9)}}
    assert round_trip(tmp_path, extra) == extra


def holds_itself():
    (loop := []).append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "kind", "problem"),
    [
        (object(), TypeError, r"extra\.bad\.0 is a object.*without pickle"),
        (np.array(["text"]), TypeError, "is a ndarray"),
        (torch.eye(2).to_sparse(), TypeError, "sparse_coo"),
        (torch.ones(1, dtype=torch.complex128), TypeError, "complex128"),
        (torch.ones(1, device="meta"), ValueError, "meta device"),
        (holds_itself(), ValueError, "holds itself"),
    ],
)
def test_an_extra_that_cannot_be_stored_is_refused_before_any_write(value, kind, problem, tmp_path):
    with refused(problem, kind):
        heterps.save(tmp_path / "new", plain_tables("cpu"), extra={"bad": [value]})
    assert not os.listdir(tmp_path)


@on_two_cpu_ranks
def test_an_extra_that_one_rank_cannot_store_stops_all(job, tmp_path):
    comm = plain_tables(job.device)
    with refused("extra is a object", (heterps.PeerError, TypeError)[job.rank]):
        heterps.save(tmp_path, comm, extra=object() if job.rank else 1)
    comm.size("t")  # Rank 0 has removed its draft by now.
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("call", [heterps.save, heterps.save_delta, heterps.load])
def test_bad_arguments_of_save_and_load_are_named(call, tmp_path):
    comm = plain_tables("cpu")
    twins = torch.nn.ModuleList(heterps.Embedding(2, name="t", device="cpu") for _ in range(2))
    for arguments, kind, problem in [
        ((3, comm), TypeError, "path is a int"),
        (("", comm), ValueError, "path is empty"),
        ((tmp_path, {}), TypeError, "model is a dict"),
        ((tmp_path, torch.nn.Linear(1, 1)), ValueError, "no heterps embedding module"),
        ((tmp_path, twins), ValueError, "'t' appears twice"),
        ((tmp_path, comm, {}), TypeError, "optimizer is a dict"),
    ]:
        with refused(problem, kind):
            call(*arguments)
    assert not os.listdir(tmp_path)
