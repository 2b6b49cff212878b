"""Loading rows into tables of another dtype than they were saved with."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same_bits

import heterps
from heterps import TableConfig, rules

KEYS = torch.arange(50)
VECTOR = "tables.t.vector"


def table(dtype, device="cpu"):
    config = TableConfig("t", 5, rule=rules.Adam(), dtype=dtype)
    return heterps.EmbeddingBagCollection([config], device=device)


def step(module, keys):
    module.comm.push_sparse("t", keys, torch.randn(len(keys), 5))
    return module


def through_checkpoint(source, target, folder):
    heterps.save(folder, source)
    heterps.load(folder, target)


def through_state_dict(source, target, _):
    target.load_state_dict(source.state_dict())


def through_dcp(source, target, folder):
    dcp.save({"model": heterps.Stateful(source)}, checkpoint_id=folder, no_dist=True)
    dcp.load({"model": heterps.Stateful(target)}, checkpoint_id=folder, no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("load", [through_checkpoint, through_state_dict, through_dcp])
def test_rows_are_rounded_to_nearest_and_keep_their_state(load, device, tmp_path):
    dtypes = torch.float32, torch.float16, torch.bfloat16, torch.float32
    source = step(table(dtypes[0], device), KEYS)
    for number, dtype in enumerate(dtypes[1:]):
        load(source, target := table(dtype, device), tmp_path / str(number))
        expected = source.state_dict()
        assert_same_bits(target.state_dict(), expected | {VECTOR: expected[VECTOR].to(dtype)})
        source = target

    source.comm.build_ps("t", KEYS[-1:], torch.full((1, 5), 65520.0))
    before = (target := step(table(torch.float16, device), KEYS + 9)).state_dict()
    with pytest.raises(ValueError, match=r"65520.*overflow float16; use the dtype bfloat16"):
        load(source, target, tmp_path / "large")
    assert_same_bits(target.state_dict(), before)


@pytest.mark.parametrize(
    ("first", "second"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float32)]
)
def test_a_follower_of_the_chain_gets_the_rows_of_a_job_that_changed_dtype(first, second, tmp_path):
    heterps.save(tmp_path / "0", earlier := step(table(first), KEYS))
    heterps.save_delta(tmp_path / "1", step(earlier, KEYS[:9]))
    later, follower = table(second), table(torch.float32)
    for name in "01":
        heterps.load(tmp_path / name, later)
    heterps.save_delta(tmp_path / "2", step(later, KEYS[20:25]))
    for name in "012":
        heterps.load(tmp_path / name, follower)
    expected = later.state_dict()
    assert_same_bits(follower.state_dict(), expected | {VECTOR: expected[VECTOR].float()})
