from pathlib import Path

import pytest
import torch
from commands import KEYS, part, report, run, sharded, succeed, train, trained, write_by_hand

import heterps
from heterps import TableConfig


def problems(*paths):
    return report("verify", *paths, code=1)["problems"]


def test_every_bad_file_is_named():
    emb = heterps.EmbeddingBagCollection(
        configs := [TableConfig(n, 2) for n in "abc"], device="cpu"
    )
    for config in configs:
        train(emb.comm, config)
    heterps.save("a", torch.nn.ModuleList([emb, torch.nn.Linear(2, 2)]), extra={"day": 3})
    assert succeed("verify", "a").out == "ok\n"
    missing, short, *flipped = files = sorted(Path("a").glob("parts-*/*"))
    missing.unlink()
    short.write_bytes(short.read_bytes()[:-1])
    for path in flipped:
        path.write_bytes(path.read_bytes().replace(b"{", b"[", 1))
    done = run("verify", "a")
    *lines, verdict = done.out.splitlines()
    assert (done.code, verdict) == (1, f"{len(files)} problems")
    assert sorted(line.split()[0] for line in lines) == list(map(str, files))


@pytest.mark.parametrize(
    ("shards", "fields", "problem"),
    [
        ([[part(1, 2), part(3, 2)]], {}, "holds key 2, which its table has twice"),
        ([[part(1) | {"vector": torch.tensor([[0, torch.inf]])}]], {}, "vector of key 1"),
        ([[part(1) | {"vector": torch.ones(1, 3)}]], {}, "torch.float32 [3] as a key's 'vector'"),
        ([[part(1)]], {"rule": {"name": "Adam"}}, "has nothing as a key's 'element_state'"),
        ([[part(1)]], {"rule": {"name": "Lion"}}, "no rule named 'Lion'"),
        ([[part(1)]], {"rows": 2}, "counts 2 rows for rank 0 of table 't', and lists 1"),
        ([[part(1), part(2) | {"usage": torch.ones(1, 2).int()}]], {}, "lacks the 'usage'"),
        (sharded(range(9), 2)[::-1], {}, "which is another rank's"),
    ],
)
def test_what_checksums_cannot_see_is_found(shards, fields, problem):
    found = problems(write_by_hand(Path("a"), *shards, **fields))
    assert found
    assert all(problem in line and line.startswith("a/") for line in found)


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_keys_at_their_owners_pass(world_size):
    keys = [*KEYS.tolist(), *torch.randint(-(2**62), 2**62, (200,)).tolist()]
    assert report("verify", write_by_hand(Path("a"), *sharded(keys, world_size)))["ok"]


def test_deltas_must_come_in_order():
    trained("other")
    comm = trained("a", config := TableConfig("t", 3))
    for number in (1, 2):
        train(comm, config, [100 + number])
        comm.erase("t", KEYS[:number])
        heterps.save_delta(f"d{number}", comm)
    assert report("verify", "other", "a", "d1", "d2") == {"ok": True, "problems": []}
    assert report("verify", "d2")["ok"]
    assert problems("a", "d2")[0].startswith("d2 does not apply to a: they are numbers 2 and 0")
    assert "they are of different chains" in problems("other", "d1")[0]
    (problem,) = problems("a", "nowhere", "d2")
    assert "there is no checkpoint at nowhere" in problem
