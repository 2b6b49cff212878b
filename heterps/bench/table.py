"""Times a table's own operations, beside a gather that needs no index."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import heterps
from heterps.backend import pull_ops
from heterps.backend.operands import Bags, Source
from heterps.bench.timing import BATCHES, median_us, medians_us, require_close, times_us
from heterps.bench.workloads import scramble
from heterps.engine.front import engine_of
from heterps.engine.shard import TableShard
from heterps.table import snapshot
from heterps.table.config import ReadOnlyConfig
from heterps.table.quantize import ROW_DTYPES, stored_cells

DIMS = (8, 16, 64, 128)
ROWS = {"cuda": 2**25, "cpu": 2**21}
_CALL_SHARE = 32  # A call has one key for this many rows.
_CALLS, _SERVED_CALLS = 24, 100
# A little over half a step, for values from 0 to 1.
_TOLERANCES = {"float32": 0, "float16": 1e-3, "bfloat16": 4e-3, "int8": 2e-3, "int4": 4e-2}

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
    find_served: dict[str, float]
    """By dtype, from rows as a server holds them."""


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


def _served(dtype: str, weights: Tensor, keys_a_call: int) -> heterps.HeterComm:
    (rows, dim), device = weights.shape, weights.device
    config = ReadOnlyConfig("table", dim, row_dtype=ROW_DTYPES[dtype])
    comm = heterps.HeterComm([config], device=device)
    comm.reserve("table", int(rows * _RESERVED_SHARE))
    group = engine_of(comm).shard("table").group
    for chunk in torch.arange(rows, device=device).split(keys_a_call):
        cells = stored_cells(weights[chunk], config.row_dtype)
        snapshot.put_rows(group, 0, scramble(chunk), {group.layout.columns[0]: cells})
    return comm


def _served_rates(
    dtypes: Sequence[str], weights: Tensor, batches: list[Tensor], first_values: Tensor
) -> dict[str, float]:
    def find(comm: heterps.HeterComm, batch: int) -> Tensor:
        return comm.find("table", batches[batch])[0]

    comms = {dtype: _served(dtype, weights, len(batches[0])) for dtype in dict.fromkeys(dtypes)}
    for dtype, comm in comms.items():
        require_close(f"find in {dtype}", find(comm, 0), first_values, _TOLERANCES[dtype])
    runs = {dtype: functools.partial(find, comm) for dtype, comm in comms.items()}
    times = medians_us(runs, _SERVED_CALLS, weights.device)
    for comm in comms.values():
        comm.close()
    return {dtype: len(batches[0]) / us / 1e3 for dtype, us in times.items()}


def measure(dim: int, rows: int, device: torch.device, dtypes: Sequence[str] = ()) -> TableResult:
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
    served = _served_rates(["float32", *dtypes], weights, present, values) if dtypes else {}
    return TableResult(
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
        find_served=served,
    )
