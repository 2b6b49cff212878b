import pytest
import torch
from checkpoint_helpers import Training, assert_alike

import heterps
from heterps.backend import backend_for


def test_tables_that_cannot_grow_are_saved_and_give_a_delta(device, monkeypatch, tmp_path):
    def no_memory(*_):
        raise MemoryError("no memory")

    source = Training(device, ttl_steps=4).train(range(2))
    source.save(tmp_path / "base")
    source.train(range(2, 8))
    with monkeypatch.context() as patch:
        patch.setattr(type(backend_for(device).runtime.region()), "resize", no_memory)
        with pytest.raises(heterps.CapacityError, match="rows are intact"):
            source.comm.pull_sparse("user", torch.arange(20_000))
        source.save_delta(tmp_path / "delta")
        source.save(tmp_path / "full")
    twin = Training(device, ttl_steps=4).train(range(8))
    for names in (["base", "delta"], ["full"]):
        loaded = Training(device, seed=1, ttl_steps=4).load(*(tmp_path / name for name in names))
        assert_alike(loaded, twin)
