"""Connects a job's ranks: a handshake through its store, and then the rings' process groups."""

import contextlib
import datetime
import functools
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from heterps.comm.job import nccl
from heterps.comm.job.deadlines import within
from heterps.comm.job.waits import Wait
from heterps.comm.job.watchdog import Watchdog, name_ranks
from heterps.errors import PeerError

_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

# A blocking wait holds the host in each call, and spoils a capture. The other turns handling on.
_OVERRULING = (
    "TORCH_NCCL_BLOCKING_WAIT",
    "NCCL_BLOCKING_WAIT",
    "TORCH_NCCL_DESYNC_DEBUG",
    "NCCL_DESYNC_DEBUG",
)

# Ten of a peer's longest pauses. With no bound, a peer's death would hold rank 0 until the timeout.
_SEE_OFF_SECONDS = 2.0


@dataclass
class ProcessGroups:
    """The process groups that join some ranks. A rank that is alone has none."""

    ranks: tuple[int, ...]
    gloo: Any = None
    """For the device types that the user's process group leaves to gloo, or does not serve."""
    others: dict[str, dist.ProcessGroup] | None = None
    pair: Callable[[tuple[int, ...]], dist.ProcessGroup] | None = None
    """NCCL's group of two of the ranks, in ascending order. That of all of them connects on its
    first call, which would wait for the ranks that neither send nor receive."""

    def release_gloo(self) -> None:
        """Its threads are joined as it goes, so nothing else may keep it between calls.

        They drop a call's tensors after the call has returned. That takes the GIL, and a thread
        that is waiting for it when Python ends aborts the process. A failed call's traceback keeps
        the group for as long as it lives.
        """
        self.gloo = None


def group_timeout(group: dist.ProcessGroup) -> float | None:
    """The timeout that the user gave a group, if its backend tells."""
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            backend: Any = group._get_backend(device)
            return float(backend.options._timeout.total_seconds())
    return None


def ranks_in_job(group: dist.ProcessGroup) -> list[int]:
    """Its members as ranks of the default process group. It is empty if torch does not know it."""
    registered = dist.is_initialized() and group in dist.distributed_c10d._world.pg_map
    return dist.get_process_group_ranks(group) if registered else []


def has_failed(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the backend tells of an error in the background."""
    # One that cannot tell lacks the method, or raises if torch has wrapped it for debugging.
    with contextlib.suppress(AttributeError, RuntimeError):
        backend: Any = group._get_backend(device)
        return bool(backend.get_error().name != "SUCCESS")
    return False


def coalesces(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the backend can start several sends and receives as one."""
    return type(group) is dist.ProcessGroup and group._get_backend(device).supports_coalescing


def destroy(group: dist.ProcessGroup) -> None:
    with contextlib.suppress(ValueError):  # The user may have destroyed all groups.
        dist.destroy_process_group(group)


@contextlib.contextmanager
def _without_teardown() -> Iterator[None]:
    """By default, torch ends the whole process on an NCCL error. Ours are raised instead."""
    before = {name: os.environ[name] for name in (_HANDLING, *_OVERRULING) if name in os.environ}
    os.environ.update(dict.fromkeys((_HANDLING, *before), "0"))
    try:
        yield
    finally:
        os.environ.update(before)
        if _HANDLING not in before:
            del os.environ[_HANDLING]


class ProcessGroupFactory:
    """Makes process groups with the backends of the user's, which is `parent`."""

    def __init__(self, parent: dist.ProcessGroup, store: Store, watchdog: Watchdog) -> None:
        self._store, self._watchdog, self._made = store, watchdog, 0
        registered = bool(job_ranks := ranks_in_job(parent))
        pairs = dist.get_backend_config(parent).split(",") if registered else []
        self.backends = dict(pair.split(":") for pair in pairs if not pair.endswith(":gloo"))
        self.job_ranks = job_ranks or list(range(parent.size()))
        self.releases: list[Callable[[], object]] = []
        # Our own deadline must come first.
        self._timeout = datetime.timedelta(seconds=2 * watchdog.seconds + 60)
        self._whole_job = registered and self.job_ranks == list(range(dist.get_world_size()))
        self._on_nccl = self.backends == {"cuda": "nccl"}
        if self.backends and not self._on_nccl and self.job_ranks != sorted(self.job_ranks):
            raise ValueError(f"group has the ranks {self.job_ranks}; give them in ascending order")
        if self._on_nccl:
            self._gpu = (
                watchdog.device if watchdog.device.type == "cuda" else parent.bound_device_id
            )
            self._name = store.compare_set("name", "", secrets.token_hex(8)).decode()

    def split(self, parts: Sequence[Sequence[int]], only_gloo: bool = False) -> ProcessGroups:
        """Every rank calls it with the same parts, and gets the process groups of its own part."""
        own = next(tuple(part) for part in parts if self._watchdog.rank in part)
        self._made += 1
        store = PrefixStore(f"{self._made}/{own[0]}", self._store)
        others = None
        if self.backends and not only_gloo and max(map(len, parts)) > 1:
            # Ranks outside the parent do not call new_group, and torch then needs every member to
            # have made equally many groups.
            private = self._on_nccl and not self._whole_job
            group = self._private_group(self._made, own) if private else self._new_group(parts)
            others = dict.fromkeys(self.backends, group)
        if len(own) == 1:
            return ProcessGroups(own)
        # Made directly, it needs no entry in torch's global registry.
        timeout = datetime.timedelta(seconds=self._watchdog.seconds)
        place = own.index(self._watchdog.rank), len(own)
        gloo = dist.ProcessGroupGloo(PrefixStore("gloo", store), *place, timeout)
        groups = ProcessGroups(own, gloo, others)
        if others and self._on_nccl and len(own) > 2:
            groups.pair = functools.cache(functools.partial(self._private_group, self._made))
        self._watchdog.on_close.append(groups.release_gloo)
        return groups

    @_without_teardown()
    def _new_group(self, parts: Sequence[Sequence[int]]) -> dist.ProcessGroup:
        # A rank that is alone makes one too: torch names groups by how many a rank has made.
        for part in parts:
            ranks = [self.job_ranks[rank] for rank in part]
            if self._on_nccl:
                group = nccl.registered_group(ranks, self._gpu, self._timeout)
            else:
                backend = ",".join(map(":".join, self.backends.items()))
                group = dist.new_group(
                    ranks, self._timeout, backend, use_local_synchronization=not self._whole_job
                )
            if self._watchdog.rank in part:
                own: dist.ProcessGroup = group
        self._watchdog.on_failure.append(own.abort)
        self.releases.append(functools.partial(destroy, own))
        return own

    @_without_teardown()
    def _private_group(self, split: int, members: tuple[int, ...]) -> dist.ProcessGroup:
        name = f"heterps-{self._name}-{split}-{members[0]}-{members[-1]}-{len(members)}"
        ranks, rank = [self.job_ranks[m] for m in members], self.job_ranks[self._watchdog.rank]
        group = nccl.private_group(self._store, name, ranks, rank, self._gpu, self._timeout)
        self._watchdog.on_failure.append(group.abort)
        self.releases.append(group.shutdown)
        return group


def _until(deadline: float, check: Callable[[], object]) -> Iterator[None]:
    pause = 0.001
    while time.monotonic() < deadline:
        yield
        check()
        time.sleep(pause := min(2 * pause, 0.2))
    raise TimeoutError


def _ask_for_name(requests: Store, rank: int, tries: Iterator[None]) -> str:
    requests.set(f"asks/{rank}", token := secrets.token_hex(16))
    next(_ for _ in tries if requests.check([token]))
    return requests.get(token).decode()


def _answer(requests: Store, session: Store, name: str, rank: int) -> None:
    if requests.check([f"asks/{rank}"]):
        token = requests.get(f"asks/{rank}").decode()
        if not session.check([str(rank)]):  # Else the token may be for its next session.
            requests.set(token, name)


def _leave(session: Store, rank: int, size: int, tries: Iterator[None]) -> None:
    """Rank 0 leaves last, since its process may hold the store, and may end at any time after."""
    with contextlib.suppress(TimeoutError, RuntimeError):  # This rank has all that it came for.
        if rank:
            session.set(f"left/{rank}", "")
        else:
            others = [f"left/{other}" for other in range(1, size)]
            next(_ for _ in tries if session.check(others))


def handshake(
    store: Store,
    rank: int,
    size: int,
    info: Any,
    seconds: float,
    check: Callable[[], object] = tuple,
) -> tuple[list[Any], Store]:
    """Returns each rank's JSON `info`, and a part of the store that belongs to this session alone.

    It needs no process group. The store may outlive a failed attempt, with whatever that left, so
    each rank asks under a fresh token, and rank 0 answers with the fresh name of this session.
    `check` may end the wait with a PeerError.
    """
    deadline, requests = time.monotonic() + seconds, PrefixStore("heterps/handshake", store)
    missing = [0]

    def connect() -> tuple[list[Any], Store]:
        tries = functools.partial(_until, deadline, check)
        name = _ask_for_name(requests, rank, tries()) if rank else secrets.token_hex(16)
        session = PrefixStore(f"heterps/{name}", store)
        session.set(str(rank), json.dumps(info))
        missing[:] = [other for other in range(size) if other != rank]
        for _ in tries():
            if session.check([str(other) for other in missing]):
                break
            missing[:] = [other for other in missing if not session.check([str(other)])]
            for other in () if rank else missing:
                _answer(requests, session, name, other)
        infos = session.multi_get([str(r) for r in range(size)])
        last = min(deadline, time.monotonic() + _SEE_OFF_SECONDS)
        _leave(session, rank, size, _until(last, tuple))
        return list(map(json.loads, infos)), session

    wait = Wait("set-up", missing.copy)

    def log_if_long() -> None:
        if wait.take_notice():
            wait.log(rank, name_ranks(wait.ranks() or [0]), seconds)

    try:
        return within(seconds + 1, connect, check=log_if_long)  # The store itself may have stopped.
    except PeerError:
        raise
    except (TimeoutError, RuntimeError) as error:
        check()
        if not isinstance(error, TimeoutError):
            raise PeerError(
                "the job's store is gone, during set-up; the job's rank 0 or its launcher holds "
                "it, so look for the cause there"
            ) from error
        raise PeerError(
            f"{name_ranks(missing or [0])} did not reach rank {rank} during set-up, within the "
            f"timeout of {seconds:g} s; every rank must call heterps.init(), and build the same "
            "modules in the same order"
        ) from error
