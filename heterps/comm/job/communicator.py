"""The public Communicator, and the Job behind it, which the rest of the package uses."""

import contextlib
import functools
import json
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist

from heterps.backend import Device, resolve_device
from heterps.backend.host import HostRuntime
from heterps.backend.runtime import Shared
from heterps.comm.job import discovery, exit_status, wire
from heterps.comm.job.deadlines import within
from heterps.comm.job.leader_links import connect_leaders
from heterps.comm.job.monitor import Monitor
from heterps.comm.job.process_groups import (
    ProcessGroupFactory,
    ProcessGroups,
    group_timeout,
    handshake,
    ranks_in_job,
)
from heterps.comm.job.rendezvous import ENTRY_BYTES, Mailbox, Rendezvous, mailbox_bytes
from heterps.comm.job.ring import BoundRing, Ring
from heterps.comm.job.shard_server import ShardServer
from heterps.comm.job.topology import Routes, Topology
from heterps.comm.job.tree import Tree
from heterps.comm.job.watchdog import DEFAULT_SECONDS, Timeout, Watchdog, timeout_seconds
from heterps.errors import BackendError, PeerError
from heterps.table.checks import whole_number

_LEAST_MESSAGE_BYTES = 2**14

# The Communicator that stands for a process group, wherever that is passed as `group`.
_default_communicators: "weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator]" = (
    weakref.WeakKeyDictionary()
)


def job_size() -> int:
    """The ranks of the default process group, or 0 if there is none."""
    return dist.get_world_size() if dist.is_initialized() else 0


def _process_group(group: object) -> dist.ProcessGroup | None:
    if group is None:
        return dist.group.WORLD if job_size() else None
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group={group!r} must be a torch.distributed process group that holds this rank, "
            "a heterps.Communicator, or None"
        )
    return group


class Exports:
    """Memory that a rank has shared. CUDA wants its peers to unmap it before its owner frees it.

    Keeping it here lets a rank drop the holder of its mappings at any time, with no wait for peers.
    """

    def __init__(self) -> None:
        self._kept: dict[str, tuple[weakref.ref[object], Shared]] = {}

    def keep(self, name: str, holder: object, block: Shared) -> None:
        """On each of the node's ranks, the `holder` of that name maps the peers' blocks."""
        self._kept[name] = weakref.ref(holder), block

    def forget(self, block: Shared) -> None:
        """For one that all peers are known to have unmapped."""
        self._kept = {name: kept for name, kept in self._kept.items() if kept[1] is not block}

    def free_unmapped(self, gather: Callable[[Any], list[Any]]) -> None:
        """All ranks call it together."""
        held = [name for name, (holder, _) in self._kept.items() if holder() is not None]
        for name in self._kept.keys() - set().union(*gather(held)):
            del self._kept[name]


class Job:
    """One rank's internal state in a Communicator. `job_of` gives it.

    Attributes:
        watchdog: The deadline, and the first failure.
        rendezvous: The hosts' check that all ranks are in the same call.
        mailbox: The node's shared memory. None for a rank that is alone on its node, or if
            `mailbox_problem` tells why some node could not have one.
        routes: The routing tables of `topology`.
        exports: The peer memory that this rank has shared.
        shard_server: Hands this rank's rows to its peers. Only a job of several ranks has one.
        world, inner, inter, rings: The process groups of the Communicator and of its rings.
        backends: The name of the backend for each device type that gloo does not serve.
        releases: What `close` calls to release the process groups.
    """

    def __init__(
        self,
        parent: dist.ProcessGroup | None,
        watchdog: Watchdog,
        rings: int,
        topology: Topology | None,
    ) -> None:
        self.watchdog, self.exports = watchdog, Exports()
        self.releases: list[Callable[[], object]] = []
        self.backends: dict[str, str] = {}
        self.mailbox: Mailbox | None = None
        self.mailbox_problem: str | None = None
        if parent is None or parent.size() == 1:
            self.world = self.inner = self.inter = ProcessGroups((0,))
            self.rings, self._host_ring = [self.world] * rings, BoundRing(self.world, watchdog)
            self.topology = Topology([[0]])
            self.routes = Routes(self.topology)
            self.rendezvous = Rendezvous([[0]], None, None, watchdog)
        else:
            self._connect(parent, rings, topology)
        watchdog.operation = ""

    def _connect(self, parent: dist.ProcessGroup, rings: int, topology: Topology | None) -> None:
        watchdog, size = self.watchdog, parent.size()
        rank, device, everyone = watchdog.rank, watchdog.device, [range(size)]
        job_rank = dist.get_rank() if dist.is_initialized() else rank
        network = wire.network_name(discovery.machine())
        info = [discovery.rank_location(job_rank, device), network, [f"{rings=}, {topology=}"]]
        if job_ranks := ranks_in_job(parent):
            watchdog.job_ranks, watchdog.job = job_ranks, weakref.ref(dist.group.WORLD)
        meet = functools.partial(
            handshake, seconds=watchdog.seconds, check=watchdog.check_known_deaths
        )
        infos, store = meet(parent.get_group_store(), rank, size, info)
        locations, networks, options = zip(*infos, strict=True)
        is_local = self._is_local = len(set(networks)) == 1
        require_same("the Communicator's options", options)
        factory = ProcessGroupFactory(parent, store, watchdog)
        self.releases, self.backends = factory.releases, factory.backends

        exit_status.watch()
        Monitor(watchdog, size, is_local, lambda own: meet(store, rank, size, own)[0])

        def split(parts: Sequence[Sequence[int]], only_gloo: bool = False) -> ProcessGroups:
            try:
                make = functools.partial(factory.split, parts, only_gloo)
                with watchdog.waiting("set-up"):
                    return within(watchdog.seconds + 1, make, device, watchdog.check)
            except (TimeoutError, RuntimeError) as error:
                peers = watchdog.name_peers(range(size))
                what = (
                    f"{peers} did not connect during set-up {watchdog.reason(error)}; between "
                    "machines, check that $GLOO_SOCKET_IFNAME names a network that joins them"
                )
                raise watchdog.fail(watchdog.cause(what, "set-up")) from error

        self.world = split(everyone)
        # What a save gathers must not cross the collectives that another thread calls meanwhile.
        self._host_ring = BoundRing(split(everyone, only_gloo=True), watchdog)
        self.topology = topology or discovery.assemble(
            discovery.nodes_of(locations),
            self.gather(discovery.connectivity(rank, locations, device)),
        )
        self.routes = Routes(self.topology)
        self._open_mailbox()
        domains = [(peer,) for peer in range(size)] if self.mailbox_problem else self.topology.nodes
        links = connect_leaders([domain[0] for domain in domains], is_local, self.gather, watchdog)
        self.rendezvous = Rendezvous(domains, self.mailbox, links, watchdog)
        self.inner, self.inter = split(self.topology.nodes), split(self.routes.rails)
        self.rings = [split(everyone) for _ in range(rings)]
        self.shard_server = ShardServer(watchdog, parent, is_local, self.gather)
        self.rendezvous.call("set-up")

    def _open_mailbox(self) -> None:
        node, host = self.routes.node_of[self.watchdog.rank], HostRuntime()
        memory = problem = None
        if self.watchdog.rank == node[0] and len(node) > 1:
            longest = max(_LEAST_MESSAGE_BYTES, ENTRY_BYTES * self.topology.world_size)
            try:
                memory = host.share(mailbox_bytes(len(node), longest))
            except BackendError as error:
                problem = str(error)
        handles, processes = zip(*self.gather([memory and memory.handle, os.getpid()]), strict=True)
        if memory is None and handles[node[0]]:
            try:
                memory = host.attach(handles[node[0]])
            except BackendError as error:
                problem = str(error)
        self.mailbox_problem = first_problem(self.gather(problem))
        if memory is not None and not self.mailbox_problem:
            self.mailbox = Mailbox(memory, node, [processes[rank] for rank in node], self.watchdog)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, which travels between the hosts as JSON. All ranks call it."""
        ring, own = self._host_ring, json.dumps(value).encode()
        longest = ring.all_reduce(torch.tensor([len(own)], device="cpu"), "max")
        padded = torch.frombuffer(bytearray(own.ljust(int(longest))), dtype=torch.uint8)
        return [json.loads(row.tobytes()) for row in ring.all_gather(padded).numpy()]

    def swap(self, sent: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Sends uint8 host tensors to some ranks, and gives what those send here. All call it."""
        ring, none = self._host_ring, torch.empty(0, dtype=torch.uint8, device="cpu")
        parts = [sent.get(rank, none) for rank in ring.ranks]
        sizes = list(map(len, parts))
        coming = ring.all_to_all(torch.tensor(sizes, device="cpu")).tolist()
        received = ring.all_to_all(torch.cat(parts), sizes, coming).split(coming)
        return {rank: received[rank].clone() for rank in sent}

    def tree(self) -> Tree | None:
        """Connections of their own, unless this rank is alone. All ranks call it."""
        size = self.topology.world_size
        return Tree(self.watchdog, size, self._is_local, self.gather) if size > 1 else None

    def library_for(self, device: torch.device) -> str:
        """What carries the collectives of that device's tensors."""
        return self.backends.get(device.type, "gloo")

    def close(self) -> None:
        watchdog = self.watchdog
        if watchdog.closed:
            return
        with contextlib.suppress(PeerError):
            watchdog.synchronize()
        watchdog.close()
        try:
            watchdog.linger()
            # NCCL would wait for a lost peer, or until every graph that uses it has been deleted.
            if watchdog.failure is None and not watchdog.captured:
                self._release()
        finally:
            watchdog.stop()

    def _release(self) -> None:
        watchdog = self.watchdog

        def check() -> None:
            if watchdog.is_past_grace():
                raise PeerError

        try:  # NCCL waits for the machine's other ranks to release theirs, and has no deadline.
            with watchdog.waiting("close()", lambda: self.inner.ranks):
                for release in self.releases:
                    within(watchdog.seconds + 1, release, watchdog.device, check)
        except PeerError:
            return  # All of this rank's calls have finished, so it has nothing to report.
        except TimeoutError:
            # It is no error: a rank may have more work than the others before it closes.
            warnings.warn(
                f"{watchdog.name_peers(self.world.ranks)} did not call close() "
                f"{watchdog.overdue()}, so rank {watchdog.rank} leaves its groups to the end of "
                "the process",
                RuntimeWarning,
                stacklevel=4,
            )
        else:
            self.releases.clear()  # A process group's threads and sockets last while it is held.

    def ends_in_step(self) -> bool:
        """For a rank about to wait for the others at exit. Any that still need it will raise."""
        watchdog = self.watchdog
        if watchdog.closed or watchdog.failure is not None:
            return watchdog.failure is None
        if exit_status.has_failed():
            return False
        watchdog.is_leaving = True
        try:
            self.rendezvous.call("exit()")
        except PeerError:
            watchdog.linger = tuple
            if watchdog.failure is None:
                return False
            watchdog.close()  # The others are only late, and may be busy.
        return True


class Communicator(Ring):
    """The ranks of a process group, with a deadline on every wait. All of them construct it.

    It is a Ring of all ranks on the current stream. `heterps.init()` returns the one for the whole
    job. A `with` block closes it, and first aborts if the block has raised.

    Args:
        group: A process group that holds this rank. None is the default process group if there is
            one, and else this process alone.
        device: This rank's device. By default it is the current GPU, or the CPU if there is none.
        timeout: Seconds, or a timedelta, for any wait on a peer. By default it is $HETERPS_TIMEOUT,
            or else the process group's own.
        rings: How many of `rings` to make, up to 64. All ranks give the same number.
        topology: By default it is found from the machines. All ranks give the same one.

    Attributes:
        node: This rank's node, as an index into `topology.nodes`.
        local_rank: This rank's place in its node.
        inner: The Ring of this node's ranks.
        inter: The Ring of the ranks that this one exchanges with between nodes.
        rings: Rings of all ranks, each with a CUDA stream of its own.

    Example:
        >>> with heterps.Communicator(dist.new_group([0, 1]), timeout=60) as pair:
        ...     table = heterps.Embedding(16, name="item", group=pair)
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        device: Device = None,
        timeout: Timeout = None,
        rings: int = 1,
        topology: Topology | None = None,
    ) -> None:
        parent, rings = _process_group(group), whole_number("rings", rings, 0, 64)
        rank, size = (0, 1) if parent is None else (parent.rank(), parent.size())
        if not isinstance(topology, Topology | None):
            raise TypeError(f"topology={topology!r} must be a heterps.Topology, or None")
        if topology is not None and topology.world_size != size:
            raise ValueError(f"topology has {topology.world_size} ranks, and the job has {size}")
        self.device = resolve_device(device)
        self.timeout = timeout_seconds(
            timeout, (parent and group_timeout(parent)) or DEFAULT_SECONDS
        )
        watchdog = Watchdog(rank, self.timeout, self.device)
        self._job = job = Job(parent, watchdog, rings, topology)
        self._bind(job.world, watchdog)
        self.topology, node = job.topology, job.routes.node_of[rank]
        self.node, self.local_rank = self.topology.nodes.index(node), node.index(rank)
        self.inner: Ring = BoundRing(job.inner, watchdog)
        self.inter: Ring = BoundRing(job.inter, watchdog)
        self.rings: list[Ring] = [
            BoundRing(ring, watchdog, self._new_stream()) for ring in job.rings
        ]

    def _new_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def barrier(self) -> None:
        """Returns when every rank's host has called it. It does not wait for devices."""
        self._job.rendezvous.call("barrier()")

    def synchronize(self) -> None:
        """Waits for all calls that this rank has made so far, on every ring.

        Raises:
            PeerError: A call has failed in the background, or is not done by its deadline.
        """
        self._watchdog.synchronize()

    def abort(self) -> None:
        """Ends every wait on this rank, on its GPU too. Later calls raise PeerError."""
        self._watchdog.fail(f"abort() was called on rank {self.rank}")

    def close(self) -> None:
        """Waits for the calls in flight, and releases the process groups. Later calls are refused.

        While a module has open tables on it, it first waits up to the timeout for the other ranks
        to close, since one may still take a `state_dict()`. With NCCL it waits for the machine's
        other ranks in any case, and warns at the timeout.
        """
        self._job.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        succeeded = error is None or (isinstance(error, SystemExit) and not error.code)
        if not succeeded:  # The peers are not coming to close with us.
            self.abort()
        self.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a heterps.Communicator cannot be pickled or copied")

    def __repr__(self) -> str:
        return f"Communicator(rank {self.rank} of {self.topology}, device='{self.device}')"


def job_of(communicator: Communicator) -> Job:
    return communicator._job  # noqa: SLF001


def first_problem(problems: list[str | None]) -> str | None:
    return next((f"on rank {rank}, {text}" for rank, text in enumerate(problems) if text), None)


def require_same(what: str, descriptions: Sequence[list[str]]) -> None:
    """Raises on every rank unless all gave the same list."""
    first = [*descriptions[0], "nothing more"]
    for rank, description in enumerate(descriptions):
        for ours, theirs in zip(first, [*description, "nothing more"], strict=False):
            if ours != theirs:
                raise PeerError(
                    f"the ranks differ in {what}: rank 0 has {ours}, and rank {rank} has {theirs}; "
                    "give the same on all"
                )


def set_default_communicator(communicator: Communicator, group: dist.ProcessGroup) -> None:
    _default_communicators[group] = communicator


def communicator_for(group: object, device: Device = None) -> Communicator | None:
    """What a `group` argument stands for. None if this rank is alone."""
    if isinstance(group, Communicator):
        return group if group.world_size > 1 else None
    parent = _process_group(group)
    if parent is None or parent.size() == 1:
        return None
    if (
        parent not in _default_communicators
        or job_of(_default_communicators[parent]).watchdog.closed
    ):
        _default_communicators[parent] = Communicator(parent, device=device, rings=0)
    return _default_communicators[parent]
