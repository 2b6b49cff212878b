"""Ranks as threads of this process, each with its own stream on a GPU.

Processes take turns on one GPU, but these run together. So while a kernel of one waits for another,
that other must do nothing that waits for the whole GPU: load a kernel, allocate, or free.
"""

import contextlib
import gc
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

import heterps

T = TypeVar("T")


def ask_for_queues() -> None:
    """Before CUDA starts. A stream that spins would block any other in its hardware queue."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def on_local_ranks(
    count: int,
    device: torch.device,
    body: Callable[[heterps.Communicator], T],
    timeout: float | None = None,
    topology: heterps.Topology | None = None,
) -> list[T]:
    """What `body` returns on each rank. By default they are one node, with all links."""
    store, topology = HashStore(), topology or heterps.Topology([range(count)])
    streams = [torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(count)]

    def run(rank: int) -> T:
        stream, group = streams[rank], dist.ProcessGroup(store, rank, count)
        if stream is not None:
            torch.cuda.set_device(device)
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            communicator = heterps.Communicator(
                group, device=device, timeout=timeout, rings=0, topology=topology
            )
            try:
                return body(communicator)
            except BaseException:
                communicator.abort()
                raise

    gc.collect()  # A later collection might free something while a kernel waits.
    with ThreadPoolExecutor(count) as pool:
        outcomes = [pool.submit(run, rank) for rank in range(count)]
    errors = [error for outcome in outcomes if (error := outcome.exception())]
    if errors:  # A PeerError only follows from another rank's.
        raise min(errors, key=lambda error: isinstance(error, heterps.PeerError))
    return [outcome.result() for outcome in outcomes]
