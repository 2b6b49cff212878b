"""Times a table's own operations, beside a gather that needs no index."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import heterps
from heterps.backend import pull_ops
from heterps.backend.operands import Bags, Source
from heterps.bench.targets import below
from heterps.bench.timing import BATCHES, median_us, require_close, times_us
from heterps.bench.workloads import REFERENCE_GB_S, scramble
from heterps.engine.front import engine_of
from heterps.engine.shard import TableShard

_TARGETS = {8: (13, 9, 5), 16: (11.5, 8, 5), 64: (6, 5, 3.5), 128: (3.3, 3, 2.4)}
DIMS = tuple(_TARGETS)
ROWS = {"cuda": 2**25, "cpu": 2**21}
_CALL_SHARE = 32  # A call has one key for this many rows.
_CALLS = 24

# An index is built for a load of 0.4, so one reserved for this share of the rows ends at 0.5.
_RESERVED_SHARE = 0.8


@dataclass
class TableResult:
    """Rates are billions of distinct keys a second."""

    dim: int
    rows: int
    keys_a_call: int
    load_factor: float
    overhead_bytes_a_row: float
    index_select: float
    gather: float
    find: float
    pull: float
    assign_new: float
    targets: dict[str, float]
    missed: list[str]


def _gatherer(shard: TableShard, batches: list[Tensor]) -> Callable[[int], Tensor]:
    """The table's own copy kernel, given row numbers that were found beforehand."""
    index, features = shard.group.index, shard.input(batches[0]).features
    sources = [Source(index.find(index.key_list(0, keys))) for keys in batches]
    count = len(batches[0])

    def gather(batch: int) -> Tensor:
        out = index.backend.floats(count, shard.width)
        pull_ops.pool(index.backend, sources[batch], Bags(count, count), features, None, out)
        return out

    return gather


def _targets(dim: int, rows: int, device: torch.device, bandwidth_gb_s: float) -> dict[str, float]:
    rates = _TARGETS.get(dim, ()) if (device.type, rows) == ("cuda", ROWS["cuda"]) else ()
    scaled = (rate * bandwidth_gb_s / REFERENCE_GB_S for rate in rates)
    return dict(zip(("find", "pull", "assign_new"), scaled, strict=False))


def measure(dim: int, rows: int, device: torch.device, bandwidth_gb_s: float) -> TableResult:
    keys_a_call = max(rows // _CALL_SHARE, 1)
    generator = torch.Generator(device).manual_seed(0)
    weights = torch.rand(rows, dim, device=device, generator=generator)
    config = heterps.TableConfig("table", dim, rule=heterps.rules.SGD())
    comm = heterps.HeterComm([config], device=device)
    comm.reserve("table", int(rows * _RESERVED_SHARE))
    for chunk in torch.arange(rows, device=device).split(keys_a_call):
        comm.build_ps("table", scramble(chunk), weights[chunk])
    stats = comm.stats()["tables"]["table"]

    order = torch.randperm(rows, device=device, generator=generator)
    numbers = [order.roll(keys_a_call * i)[:keys_a_call].clone() for i in range(BATCHES)]
    present = [scramble(batch) for batch in numbers]
    absent = [scramble(batch + rows * (i + 1)) for i, batch in enumerate(numbers)]
    values = weights[numbers[0]]
    require_close("find", comm.find("table", present[0])[0], values, 0)
    require_close("pull", comm.pull_sparse("table", present[0]), values, 0)
    gather = _gatherer(engine_of(comm).shard("table"), present)
    require_close("gather", gather(0), values, 0)

    torch_us = median_us(lambda i: weights.index_select(0, numbers[i]), _CALLS, device)
    gather_us = median_us(gather, _CALLS, device)
    find_us = median_us(lambda i: comm.find("table", present[i]), _CALLS, device)
    pull_us = median_us(lambda i: comm.pull_sparse("table", present[i]), _CALLS, device)
    assign_us = times_us(lambda i: comm.build_ps("table", absent[i], values), BATCHES, device)
    require_close("assign", comm.find("table", absent[-1])[0], values, 0)
    comm.close()
    result = TableResult(
        dim=dim,
        rows=rows,
        keys_a_call=keys_a_call,
        load_factor=stats["load_factor"],
        overhead_bytes_a_row=stats["bytes"] / rows - 4 * dim,
        index_select=keys_a_call / torch_us / 1e3,
        gather=keys_a_call / gather_us / 1e3,
        find=keys_a_call / find_us / 1e3,
        pull=keys_a_call / pull_us / 1e3,
        assign_new=keys_a_call / statistics.median(assign_us) / 1e3,
        targets=_targets(dim, rows, device, bandwidth_gb_s),
        missed=[],
    )
    result.missed = below(result.targets, vars(result))
    return result
