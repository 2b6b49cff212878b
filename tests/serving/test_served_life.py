"""What a run with tiers, policies and half precision has saved is what a server gives."""

import shutil

import torch
from scenario import NAMES, Case, Life
from servers import Server, assert_bits


def test_a_tiered_server_follows_the_deltas_of_a_tiered_run(device, tmp_path, one_thread):
    life = Life(Case("bfloat16", "admit+ttl+lru", lower="host", seed=1), device, folder=tmp_path)
    (base, _), *later = life.live().chain
    (watched := tmp_path / "watched").mkdir()
    ever = torch.cat([entry[2] for entry in life.journal if entry[0] == "assign"]).unique()
    budgets = "--device-memory", "500KB", "--disk", tmp_path / "disk"
    with Server(base, "--watch", watched, *budgets, device=device) as server:
        client = server.client()
        first = {name: client.find(name, ever)[1] for name in NAMES}
        assert sum(file.stat().st_size for file in (tmp_path / "disk").rglob("rows-*"))
        for path in (path for path, is_delta in later if is_delta):
            server.wait_to_serve(shutil.move(path, watched / path.name))
        for name in NAMES:
            keys = torch.cat([ever, life.model.state()[name]["keys"]])
            served, trained = client.find(name, keys), life.model.comm.find(name, keys)
            for ours, theirs in zip(served, trained, strict=True):
                assert_bits(ours, theirs)
            assert (first[name] & ~served[1][: len(ever)]).sum() > 500
