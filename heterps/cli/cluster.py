"""`heterps doctor --cluster`: trains a little on every rank of a job, and checks the result."""

from typing import Any

import torch

import heterps
from heterps.comm.job.communicator import job_of

_STEPS = 20
_KEYS = 20_000
_DIMS = {"narrow": 3, "wide": 64}


def _wrong_values(communicator: heterps.Communicator, comm: heterps.HeterComm) -> int:
    """Each rank pushes its number for keys that all pull. Such sums are exact in any order."""
    ranks, generator = communicator.world_size, torch.Generator().manual_seed(0)
    keys = torch.randint(-(2**62), 2**62, (_KEYS,), generator=generator).to(comm.device)
    expected, wrong = torch.zeros(_KEYS, device=comm.device), 0
    for _ in range(_STEPS):
        chosen = torch.randint(_KEYS, (ranks, _KEYS // 4), generator=generator).to(comm.device)
        own = chosen[communicator.rank]
        for table, dim in _DIMS.items():
            wrong += int((comm.pull_sparse(table, keys[own]) != expected[own, None]).sum())
            grads = torch.full((len(own), dim), communicator.rank % 7 + 1.0, device=comm.device)
            comm.push_sparse(table, keys[own], grads)
        amounts = (torch.arange(ranks, device=comm.device) % 7 + 1.0).repeat_interleave(len(own))
        expected.index_add_(0, chosen.flatten(), amounts, alpha=-1)
    return wrong


def examine_cluster(communicator: heterps.Communicator) -> dict[str, Any]:
    """Every rank calls it, and gets the same report."""
    options: dict[str, Any] = {"rule": heterps.rules.SGD(lr=1), "init": heterps.Constant(0)}
    tables = [heterps.TableConfig(name, dim, **options) for name, dim in _DIMS.items()]
    comm = heterps.HeterComm(tables, group=communicator)
    wrong = torch.tensor(_wrong_values(communicator, comm), device=comm.device)
    faulty = communicator.all_gather(wrong).nonzero().flatten().tolist()
    stats = comm.stats()["exchange"] or {"hops": [], "fallback": None}
    hops = [(hop["between_nodes"], hop["transport"]) for hop in stats["hops"]]
    used = [hop for of_rank in job_of(communicator).gather(hops) for hop in of_rank]
    return {
        "ranks": communicator.world_size,
        "backend": comm.device.type,
        "topology": repr(communicator.topology),
        "within_nodes": next((name for between, name in used if not between), None),
        "between_nodes": next((name for between, name in used if between), None),
        "fallback": stats["fallback"],
        "problem": f"the ranks {faulty} pulled wrong values" if faulty else None,
    }
