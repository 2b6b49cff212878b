"""Every version must open the checkpoints under stored/, which are never changed or removed.

A new format gets a folder of its own: `torchrun --nproc-per-node 2 THIS_FILE FOLDER` writes one,
with what the live model then held in expected.safetensors.
"""

import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint.manifest import VERSION

STORED = Path(__file__).parent / "stored"
EXTRA = {"position": (3, 2**70), "best": float("inf"), 7: [None, b"\xff", "é"]}
TABLES = [
    TableConfig("half", 2, rule=rules.Adam(), dtype=torch.bfloat16),
    TableConfig("policed", 2, admit_after=2, max_rows=6, ttl_steps=9, eviction="lfu"),
    TableConfig("ctr", 1, rule=rules.Ctr(optimizer="adam", embedx_threshold=2), pooling="cvm"),
]


def build(device, seed):
    model = torch.nn.ModuleDict(
        {
            "emb": heterps.EmbeddingBagCollection(TABLES, device=device, seed=seed),
            "top": torch.nn.Linear(8, 1, device=device),
        }
    )
    return model, heterps.Optimizer(model, dense=torch.optim.Adam(model.parameters()))


def tensors(model, optimizer):
    state = optimizer.state_dict()
    moments = {f"{n}.{name}": t for n, entry in state["state"].items() for name, t in entry.items()}
    rates = torch.tensor([group["lr"] for group in state["param_groups"]])
    return {**model.state_dict(), **moments, "rates": rates}


def test_the_present_format_has_a_stored_checkpoint():
    assert (STORED / f"v{VERSION}").is_dir()


@pytest.mark.parametrize("chain", [["base", "delta1", "delta2"], ["full", "delta2"]], ids=str)
@pytest.mark.parametrize("folder", sorted(STORED.glob("v*")), ids=lambda folder: folder.name)
def test_a_stored_checkpoint_opens_whole(device, folder, chain):
    model, optimizer = build(device, seed=1)
    assert [heterps.load(folder / name, model, optimizer) for name in chain] == [EXTRA] * len(chain)
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    found = tensors(model, optimizer)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def merged(name, shards):
    """One process's tensor, from those of each rank."""
    table, _, column = name.rpartition(".")
    if column == "stamp":
        return shards[0][name].index_fill(0, torch.tensor([2]), 1)  # The world size.
    if "tables" not in table:
        return shards[0][name]
    keys = f"{table}.{'waiting_' * column.startswith('waiting')}keys"
    return torch.cat([shard[name] for shard in shards])[
        torch.cat([shard[keys] for shard in shards]).argsort()
    ]


def write(folder, rank):
    torch.manual_seed(0)
    model, optimizer = build("cpu", seed=0)
    for number, name in enumerate(("base", "delta1", "full", "delta2")):
        keys = (torch.tensor([0, 0, 1, 2, 3, 5]) + 2 * number + rank - 4) * (2**59 + 1)
        out = model["emb"]({config.name: keys for config in TABLES}, click=keys % 2).values()
        model["top"](out).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[1 + number % 3]["lr"] /= 2
        model["emb"].comm.erase("half", keys[:1])
        save = heterps.save_delta if "delta" in name else heterps.save
        save(folder / name, model, optimizer, extra=EXTRA)
    torch.distributed.all_gather_object(shards := [None] * 2, tensors(model, optimizer))
    if rank == 0:
        expected = {name: merged(name, shards) for name in shards[0]}
        safetensors.torch.save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    with heterps.init(device="cpu") as job:
        write(Path(sys.argv[1]), job.rank)
