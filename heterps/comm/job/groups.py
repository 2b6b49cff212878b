"""Makes the process groups behind a Communicator's rings, with the backends of the user's group."""

import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from heterps.comm.job.watch import Watch


class Groups(NamedTuple):
    """Some ranks' groups. A rank that is alone has none."""

    ranks: tuple[int, ...]
    gloo: Any = None
    """For the device types that the user's group leaves to gloo, or does not serve."""
    others: dict[str, dist.ProcessGroup] | None = None


def group_timeout(group: dist.ProcessGroup) -> float | None:
    """The timeout that the user gave a group, if its backend tells."""
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            backend: Any = group._get_backend(device)
            return float(backend.options._timeout.total_seconds())
    return None


def has_failed(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the backend has met an error in the background."""
    get_error = getattr(group._get_backend(device), "get_error", None)
    return get_error is not None and get_error().name != "SUCCESS"


@contextlib.contextmanager
def _without_teardown() -> Iterator[None]:
    """By default, torch ends the whole process on an NCCL error. Ours are raised instead."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before, os.environ[name] = os.environ.get(name), "0"
    try:
        yield
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})


class GroupMaker:
    def __init__(self, parent: dist.ProcessGroup, store: Store, watch: Watch) -> None:
        self._store, self._watch, self._made = store, watch, 0
        registered = dist.is_initialized() and parent in dist.distributed_c10d._world.pg_map
        pairs = dist.get_backend_config(parent).split(",") if registered else []
        self.backends = dict(pair.split(":") for pair in pairs if not pair.endswith(":gloo"))
        self.job_ranks = (
            dist.get_process_group_ranks(parent) if registered else list(range(parent.size()))
        )
        self.registered: list[dist.ProcessGroup] = []

    def split(self, parts: Sequence[Sequence[int]]) -> Groups:
        """Every rank calls it with the same parts, and gets the groups of its own."""
        own = next(tuple(part) for part in parts if self._watch.rank in part)
        others = self._other_groups(parts) if self.backends else None
        self._made += 1
        if len(own) == 1:
            return Groups(own)
        # Made directly, it needs no entry in torch's global registry.
        store = PrefixStore(f"gloo/{self._made}/{own[0]}", self._store)
        timeout = datetime.timedelta(seconds=self._watch.seconds)
        gloo = dist.ProcessGroupGloo(store, own.index(self._watch.rank), len(own), timeout)
        return Groups(own, gloo, others)

    def _other_groups(self, parts: Sequence[Sequence[int]]) -> dict[str, dist.ProcessGroup]:
        # A rank that is alone makes one too: torch names groups by how many a rank has made.
        whole_job = len(self.job_ranks) == dist.get_world_size()
        for part in parts:
            with _without_teardown():
                group = dist.new_group(
                    [self.job_ranks[rank] for rank in part],
                    # Our own deadline must come first.
                    timeout=datetime.timedelta(seconds=2 * self._watch.seconds + 60),
                    backend=",".join(map(":".join, self.backends.items())),
                    use_local_synchronization=not whole_job,
                )
            if self._watch.rank in part:
                self.registered.append(group)
                self._watch.on_failure.append(group.abort)
        return dict.fromkeys(self.backends, self.registered[-1])
