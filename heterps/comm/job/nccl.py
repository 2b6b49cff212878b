"""NCCL's process groups, made so that they connect on their first call, and on the rank's GPU.

From torch 2.15, "nccl" is the class ProcessGroupNCCL2. Unless it is told otherwise, it connects as
it is made, which takes GPU memory, and on a GPU that it guesses from LOCAL_RANK or the rank.
"""

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store


def needs_device() -> bool:
    """Whether this torch's NCCL ignores the current device."""
    return dist.is_nccl_available() and hasattr(dist.ProcessGroupNCCL.Options, "lazy_init")


def lazy_options(timeout: datetime.timedelta) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    if needs_device():
        options.lazy_init = True
    return options


@contextlib.contextmanager
def _unbound(group: dist.ProcessGroup) -> Iterator[None]:
    """While the default group has a device, torch before 2.15 connects each new group at once."""
    device, group.bound_device_id = group.bound_device_id, None
    try:
        yield
    finally:
        group.bound_device_id = device


def registered_group(
    ranks: Sequence[int], gpu: torch.device | None, timeout: datetime.timedelta
) -> Any:
    """One that `destroy_process_group()` releases. Every rank of the whole job calls it."""
    with _unbound(dist.distributed_c10d._get_default_group()):
        device_id = gpu if needs_device() else None
        return dist.new_group(
            ranks, timeout, "cuda:nccl", pg_options=lazy_options(timeout), device_id=device_id
        )


def private_group(
    store: Store,
    name: str,
    ranks: Sequence[int],
    rank: int,
    gpu: torch.device | None,
    timeout: datetime.timedelta,
) -> dist.ProcessGroup:
    """One that only its members make, and that torch does not list. Ranks are the whole job's."""
    store, place = PrefixStore(name, store), (ranks.index(rank), len(ranks))
    options = lazy_options(timeout)
    options.global_ranks_in_group, options.group_name = list(ranks), name
    group = dist.ProcessGroup(store, *place)
    if needs_device():
        group.bound_device_id = gpu
        backend = dist.ProcessGroupNCCL2(store, *place, options, gpu)  # type: ignore[attr-defined]
    else:
        backend = dist.ProcessGroupNCCL(store, *place, options)
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
    return group
