"""Throughput and latency of three servers that are asked for the same rows, and of pushes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import heterps
from heterps.bench.serve import load, pushes, servers
from heterps.bench.timing import device_name, require_same
from heterps.scratch import scratch_folder
from heterps.serving.protocol import Array

# Requests rotate through this many keys, whose rows are far more than a CPU's caches hold.
_DRAWN_KEYS = 2**23

HETERPS, CONSTANT, REDIS = "heterps", "constant reply", "Redis MGET"


class Workload(NamedTuple):
    rows: int
    dim: int
    keys: int


@dataclass(frozen=True)
class Report:
    device: str
    rows: int
    dim: int
    keys: int
    share_of_constant: float
    """This and the next compare each server's best throughput."""
    times_redis: float | None
    share_of_no_wal: float
    """Of the pushes a second, with the write-ahead log."""
    results: list[load.Result]
    pushes: list[load.Result]
    note: str | None


def _save_rows(workload: Workload, path: Path) -> tuple[Array, Array]:
    comm = heterps.HeterComm([heterps.TableConfig(load.TABLE, workload.dim)], device="cpu")
    keys = load.scattered_keys(workload.rows)
    comm.reserve(load.TABLE, workload.rows)
    values = comm.pull_sparse(load.TABLE, keys)
    heterps.save(path, comm)
    comm.close()
    return keys.numpy(), values.numpy()


@contextlib.contextmanager
def _checked_servers(
    workload: Workload, folder: Path, device: torch.device
) -> Iterator[tuple[dict[str, load.Connect], Array]]:
    """How to reach each, and the batches of keys."""
    with contextlib.ExitStack() as stack:
        keys, values = _save_rows(workload, folder / "model")
        shape = min(_DRAWN_KEYS, 8 * workload.rows) // workload.keys + 8, workload.keys
        drawn = np.random.default_rng(0).integers(workload.rows, size=shape)
        connects: dict[str, load.Connect] = {}

        def checked(name: str, kind: type[load.Connection], port: int) -> load.Connection:
            connects[name] = functools.partial(kind, port, workload.dim)
            connection = connects[name]()
            with connection.socket:
                for rows in drawn[7::-1] if name != CONSTANT else drawn[:1]:
                    found = torch.tensor(load.ask(connection, keys[rows]))
                    require_same(f"the reply of {name}", found, torch.from_numpy(values[rows]))
            return connection

        port = stack.enter_context(servers.heterps_server(folder / "model", device))
        own = checked(HETERPS, load.HttpConnection, port)
        assert isinstance(own, load.HttpConnection)
        port = stack.enter_context(servers.constant_server(own.body, own.json_length))
        checked(CONSTANT, load.HttpConnection, port)
        if servers.has_redis():
            port = stack.enter_context(servers.redis_server(folder, keys, values))
            checked(REDIS, load.RedisConnection, port)
        yield connects, keys[drawn]


def measure(
    workload: Workload, connections: Sequence[int], seconds: float, device: torch.device
) -> Report:
    with scratch_folder() as folder:
        with _checked_servers(workload, folder, device) as (connects, drawn):
            results = load.take_turns(load.runs(connects, connections, drawn), seconds)
        with pushes.checked_servers(folder / "model", workload.dim, drawn[0], device) as writable:
            runs = load.runs(writable, [pushes.WRITERS], drawn)
            logged, unlogged = load.take_turns(runs, seconds).values()
    kept = logged.requests_a_second / unlogged.requests_a_second
    rates = {
        name: max(results[count, name].requests_a_second for count in connections)
        for name in connects
    }
    share = rates[HETERPS] / rates[CONSTANT]
    times = rates[HETERPS] / rates[REDIS] if REDIS in rates else None
    return Report(
        device_name(device),
        *workload,
        share,
        times,
        kept,
        list(results.values()),
        [logged, unlogged],
        None if times else "To compare with Redis, install redis-server and hiredis.",
    )
