"""The one home of a job's groups, deadlines and aborts."""

import contextlib
import json
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist

from heterps.backend import Device, resolve_device
from heterps.backend.host import HostRuntime
from heterps.comm.job import discovery
from heterps.comm.job.board import Board, board_bytes
from heterps.comm.job.exports import Exports
from heterps.comm.job.groups import GroupMaker, Groups, group_timeout
from heterps.comm.job.handshake import handshake
from heterps.comm.job.ring import Ring
from heterps.comm.job.roll_call import ENTRY_BYTES, RollCall
from heterps.comm.job.topology import Topology
from heterps.comm.job.watch import (
    DEFAULT_SECONDS,
    Timeout,
    Watch,
    name_ranks,
    timeout_seconds,
    within,
)
from heterps.errors import BackendError, PeerError
from heterps.table.checks import whole_number

_LEAST_NOTE_BYTES = 2**14

# The Communicator that stands for a process group, wherever that is passed as `group`.
_usual: "weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator]" = weakref.WeakKeyDictionary()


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


class Communicator(Ring):
    """The ranks of a process group, with a deadline on every wait. All of them construct it.

    `group=None` is the default process group if there is one, else this process alone. Its own
    collectives run on the current stream. `inner` holds this node's ranks, `inter` those that this
    rank meets between nodes, and each of `rings` holds all ranks and has a stream of its own.

    `timeout` is in seconds: by default $HETERPS_TIMEOUT, or else the group's own. `topology` is
    by default found from the machines.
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
        watch = Watch(rank, self.timeout, self.device)
        self._releases: list[Callable[[], object]] = []
        self._exports = Exports()
        self._board: Board | None = None
        self._board_problem: str | None = None
        self._backends: dict[str, str] = {}
        if parent is None or size == 1:
            self.topology, groups = Topology([[0]]), [Groups((0,))] * (2 + rings)
            self._bind(groups[0], watch)
            self._news = Ring._of(groups[0], watch)
            self._roll_call = RollCall([[0]], None, groups[0], watch)
        else:
            groups = self._connect(parent, watch, rings, topology)
        node = self.topology._node_of[rank]
        self.node, self.local_rank = self.topology.nodes.index(node), node.index(rank)
        self.inner, self.inter = Ring._of(groups[0], watch), Ring._of(groups[1], watch)
        self.rings = [Ring._of(its, watch, self._new_stream()) for its in groups[2:]]
        watch.operation = ""

    def _new_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def _connect(
        self, parent: dist.ProcessGroup, watch: Watch, rings: int, topology: Topology | None
    ) -> list[Groups]:
        """Returns the groups of `inner`, `inter` and the rings."""
        rank, everyone = watch.rank, [range(parent.size())]
        job_rank = dist.get_rank() if dist.is_initialized() else rank
        news = [discovery.whereabouts(job_rank, self.device), f"{rings=}, {topology=}"]
        heard, store = handshake(parent.get_group_store(), rank, parent.size(), news, watch.seconds)
        places, options = zip(*heard, strict=True)
        require_same("the Communicator's options", [[its] for its in options])
        maker = GroupMaker(parent, store, watch)
        self._releases, self._backends = maker.releases, maker.backends

        def split(parts: Any, only_gloo: bool = False) -> Groups:
            try:
                return within(watch.seconds + 1, lambda: maker.split(parts, only_gloo), self.device)
            except (TimeoutError, RuntimeError) as error:
                peers = name_ranks([other for other in everyone[0] if other != rank], "or")
                raise watch.fail(
                    f"{peers} did not connect during set-up {watch.reason(error)}; between "
                    "machines, check that $GLOO_SOCKET_IFNAME names a network that joins them"
                ) from error

        self._bind(split(everyone), watch)
        # A save's news must not cross the collectives that another thread calls meanwhile.
        self._news = Ring._of(split(everyone, only_gloo=True), watch)
        self.topology = topology or discovery.assemble(
            discovery.nodes_of(places), self._gather(discovery.reach(rank, places, self.device))
        )
        self._open_board()
        shapes = (self.topology.nodes, self.topology._rails, *[everyone] * rings)
        groups = [split(parts) for parts in shapes]
        self._roll_call.call("set-up")
        return groups

    def _open_board(self) -> None:
        node, host = self.topology._node_of[self.rank], HostRuntime()
        memory = problem = None
        if self.rank == node[0] and len(node) > 1:
            size = board_bytes(len(node), max(_LEAST_NOTE_BYTES, ENTRY_BYTES * self.world_size))
            try:
                memory = host.share(size)
            except BackendError as error:
                problem = str(error)
        handles, processes = zip(
            *self._gather([memory and memory.handle, os.getpid()]), strict=True
        )
        if memory is None and handles[node[0]]:
            try:
                memory = host.attach(handles[node[0]])
            except BackendError as error:
                problem = str(error)
        self._board_problem = first_problem(self._gather(problem))
        cells: Any = self.topology.nodes
        if self._board_problem:
            cells = [[rank] for rank in range(self.world_size)]
        elif memory is not None:
            self._board = Board(memory, node, [processes[rank] for rank in node], self._watch)
        self._roll_call = RollCall(cells, self._board, self._groups, self._watch)

    def _gather(self, news: Any) -> list[Any]:
        """Each rank's news, which travels as JSON."""
        host, own = self._news, json.dumps(news).encode()
        longest = host.all_reduce(torch.tensor([len(own)], device="cpu"), "max")
        padded = torch.frombuffer(bytearray(own.ljust(int(longest))), dtype=torch.uint8)
        return [json.loads(its.tobytes()) for its in host.all_gather(padded).numpy()]

    def _library_for(self, device: torch.device) -> str:
        """What carries the collectives of that device's tensors."""
        return self._backends.get(device.type, "gloo")

    def barrier(self) -> None:
        """Returns when every rank's host has called it. It does not wait for devices."""
        self._roll_call.call("barrier()")

    def synchronize(self) -> None:
        """Waits for all calls made so far, on every ring.

        If one fails in the background, or is not done by its deadline, this aborts and raises.
        """
        self._watch.synchronize()

    def abort(self) -> None:
        """Ends every wait on this rank, on its GPU too. Later calls raise PeerError."""
        self._watch.fail(f"abort() was called on rank {self.rank}")

    def close(self) -> None:
        """Waits for the calls in flight, and releases the groups. Later calls are refused."""
        if self._watch.closed:
            return
        with contextlib.suppress(PeerError):
            self.synchronize()
        self._watch.close()
        # NCCL would wait for a lost peer, or until every graph that uses it has been deleted.
        if self._watch.failure is None and not self._watch.captured:
            self._release_groups()

    def _release_groups(self) -> None:
        """NCCL waits for the machine's other ranks to release theirs, and has no deadline."""
        try:
            for release in self._releases:
                within(self._watch.seconds + 1, release, self.device)
        except TimeoutError:
            # It is no error: a rank may have more work than the others before it closes.
            warnings.warn(
                f"{self._suspects()} did not call close() {self._watch.overdue()}, so rank "
                f"{self.rank} leaves its groups to the end of the process",
                RuntimeWarning,
                stacklevel=3,
            )
        else:
            self._releases.clear()  # A group's threads and sockets last until nothing holds it.

    def _ends_in_step(self) -> bool:
        """For a rank about to wait for the others at exit. Any that still need it will raise."""
        if self._watch.closed or self._watch.failure is not None:
            return self._watch.failure is None
        try:
            self._roll_call.call("exit()")
        except PeerError:
            return self._watch.failure is not None  # The others are only late, and may be busy.
        return True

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


def first_problem(problems: list[str | None]) -> str | None:
    return next((f"on rank {rank}, {its}" for rank, its in enumerate(problems) if its), None)


def require_same(what: str, descriptions: list[list[str]]) -> None:
    """Raises on every rank unless all gave the same list."""
    first = [*descriptions[0], "nothing more"]
    for rank, its in enumerate(descriptions):
        for ours, theirs in zip(first, [*its, "nothing more"], strict=False):
            if ours != theirs:
                raise PeerError(
                    f"the ranks differ in {what}: rank 0 has {ours}, and rank {rank} has {theirs}; "
                    "give the same on all"
                )


def make_usual(communicator: Communicator, group: dist.ProcessGroup) -> None:
    _usual[group] = communicator


def communicator_for(group: object, device: Device = None) -> Communicator | None:
    """What a `group` argument stands for. None if this rank is alone."""
    if isinstance(group, Communicator):
        return group if group.world_size > 1 else None
    parent = _process_group(group)
    if parent is None or parent.size() == 1:
        return None
    if parent not in _usual or _usual[parent]._watch.closed:
        _usual[parent] = Communicator(parent, device=device, rings=0)
    return _usual[parent]
