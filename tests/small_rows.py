"""Tables of the dtypes that a server holds, and what their rows must read as."""

import torch

from heterps.backend.host import owners
from heterps.table import snapshot
from heterps.table.quantize import CODE_BITS, dequantize, quantize, stored_cells

MOST = torch.finfo(torch.float32).max


def as_read(values, dtype):
    if dtype not in CODE_BITS:
        return values.to(dtype).float()
    return dequantize(*quantize(values, CODE_BITS[dtype]), values.shape[1], CODE_BITS[dtype])


def awkward_rows(dim):
    """Zeros, constants, denormals and the largest floats, and then rows of many magnitudes."""
    ramp = torch.linspace(-1, 1, dim)
    rows = [0 * ramp, 0 * ramp - 0.3, 0 * ramp + MOST, 0 * ramp + 1e-45, ramp * 3e-43, ramp * MOST]
    rows += [ramp.abs() * MOST, -ramp.abs() * MOST, 1000 + ramp * 1e-4]
    drawn = torch.randn(70, dim, generator=torch.Generator().manual_seed(0))
    return torch.cat([torch.stack(rows), drawn * torch.logspace(-35, 35, 70)[:, None]])


def fill(comm, table, keys, values):
    """As a load does. All ranks are given the same rows."""
    shard, (rank, ranks) = comm._engine.shard(table), comm._engine.place
    own = owners(keys, ranks) == rank
    cells = stored_cells(values[own], shard.table.config.row_dtype)
    snapshot.put_rows(shard.group, shard.number, keys[own], {shard.group.layout.columns[0]: cells})
