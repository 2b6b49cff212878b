"""What carries a dense sum: peer memory within a node, and the process group's library."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.allreduce_ops import (
    MOST_RANKS,
    PACK_BYTES,
    SEAL_BYTES,
    Cut,
    Launch,
    Membership,
    Message,
    Norm,
    Steps,
)
from heterps.backend.exchange_ops import ExchangeKernels
from heterps.backend.structs import pack_words
from heterps.comm.exchange.local_storage import LocalStorage, Window, aligned
from heterps.comm.exchange.peer_link import BarrierKind, probe_peer_memory
from heterps.comm.exchange.replay_watch import ReplayWatch
from heterps.comm.job.communicator import Communicator, job_of
from heterps.comm.job.ring import Ring
from heterps.comm.job.topology import Routes
from heterps.errors import BackendError
from heterps.table.context import Fault

# Two rows of signals. Each channel's fill a cache line.
_SIGNAL_BYTES = 2 * 8 * MOST_RANKS


class LibraryAllreduce:
    """Sums through NCCL, or whichever library the ring has, with a deadline in replays too."""

    def __init__(self, communicator: Communicator, ring: Ring, backend: Backend) -> None:
        self._ring = ring
        self._replays = ReplayWatch(job_of(communicator).watchdog, backend, ring, "all_reduce()")

    def all_reduce(self, tensor: Tensor) -> None:
        if self._ring.world_size > 1:
            with self._replays.watched():
                self._ring.all_reduce(tensor)


class Place(NamedTuple):
    """Where a tensor starts in a registered buffer."""

    buffer: int
    offset: int


class Plan(NamedTuple):
    path: str
    launches: tuple[Launch, ...]
    inter_node: Tensor | None = None
    """What this rank adds up with other nodes, between its two launches."""


def _owners(routes: Routes, node: Sequence[int]) -> list[int]:
    """The node's ranks that each add up a share. Between nodes, there is one for each rail."""
    if len(routes.nodes) == 1:
        return list(node)
    return [min(set(rail) & set(node)) for rail in routes.rails if len(rail) > 1]


def _require_suitable(routes: Routes, node: Sequence[int]) -> None:
    if len(node) > MOST_RANKS:
        raise BackendError(f"the node has more than {MOST_RANKS} ranks")
    for a in node:
        if apart := [b for b in node if not routes.linked(a, b)]:
            raise BackendError(f"rank {a} has no link to rank {apart[0]}")


class Workspace:
    """A rank's window holds its signals, two areas of terms, the nodes' seals, and its sums."""

    @torch.inference_mode(False)
    def __init__(
        self,
        communicator: Communicator,
        backend: Backend,
        fault: Fault,
        packs: int,
        channels: int,
    ) -> None:
        """Raises BackendError if the node cannot have one for messages of that many packs."""
        job, rank = job_of(communicator), communicator.rank
        routes, mailbox = job.routes, job.mailbox
        node, nodes = communicator.inner.ranks, len(routes.nodes)
        _require_suitable(routes, node)
        self.packs, self.fault, self._channels, self._backend = packs, fault, channels, backend
        self._inter = LibraryAllreduce(communicator, communicator.inter, backend)
        self._aborted = job.watchdog.abort_flag(backend.runtime)
        self._storage = LocalStorage(backend, communicator)

        owners = _owners(routes, node)
        terms = channels * _SIGNAL_BYTES
        seals = terms + 2 * packs * PACK_BYTES
        sums = seals + nodes * SEAL_BYTES
        sums += -sums % _SIGNAL_BYTES
        slots = Cut.most_slots(packs, channels, len(owners))
        self._window = self._storage.open(sums + 2 * slots * PACK_BYTES)
        bases = self._window.bases
        self._terms, self._head_bytes = [base + terms for base in bases], sums - seals
        self._outgoing = self._window.floats[seals // 4 :]

        self._ranks = backend.constant(pack_words(node))
        self.rounds, turns = backend.longs(2 * channels).zero_().split(channels)
        meeting = {
            "signals": self._window.addresses.data_ptr(),
            "ranks": self._ranks.data_ptr(),
            "count": len(node),
            "own": communicator.local_rank,
            "rounds": self.rounds.data_ptr(),
            "aborted": self._aborted.address,
            "fault": fault,
            "patience": int(1e9 * communicator.timeout),
        }
        self._membership = Membership(
            meeting=meeting,
            turns=turns,
            own_share=owners.index(rank) if rank in owners else -1,
            sums=[bases[node.index(owner)] + sums for owner in owners],
            seals=self._window.address + seals,
            nodes=nodes,
            node=communicator.node,
        )
        self._buffers: list[Window] = []
        self._extents: dict[int, tuple[int, int]] = {}
        if mailbox is not None:  # Last, since only the ranks at the ends of a bad link raise.
            kernels = ExchangeKernels(backend, self._aborted.address, fault, clock=None)
            probe_peer_memory(backend, kernels, self._storage, mailbox)

    @property
    def size(self) -> int:
        return self._storage.size + sum(window.size for window in (self._window, *self._buffers))

    # Registered buffers.

    def open_buffer(self, size: int) -> Window:
        return self._storage.open(aligned(max(size, 1)))

    def register(self, window: Window, size: int) -> Tensor:
        """Its bytes."""
        self._extents[window.address] = len(self._buffers), size
        self._buffers.append(window)
        return window.floats.view(torch.uint8)[:size]

    def place(self, tensor: Tensor, hidden: int) -> Place | None:
        """None unless peers can read the tensor where it lies, in whole packs."""
        base = tensor.untyped_storage().data_ptr()
        if base not in self._extents:
            return None
        (buffer, size), offset = self._extents[base], tensor.data_ptr() - base
        if hidden:
            ragged = hidden * tensor.itemsize % PACK_BYTES
        else:  # A last pack may reach into the buffer's padding, but into no other view.
            ragged = offset + tensor.nbytes != size and tensor.nbytes % PACK_BYTES
        return None if ragged or offset % PACK_BYTES else Place(buffer, offset)

    # Calls.

    def plan(self, message: Message, one_shot: bool, place: Place | None = None) -> Plan:
        membership = self._membership
        op = BarrierKind.ALL_REDUCE_RMS_NORM if message.hidden else BarrierKind.ALL_REDUCE
        arguments = membership.fields(op, zlib.crc32(repr((message, one_shot, place)).encode()))
        cut = Cut.of(message, self._channels, len(membership.sums))
        terms, area = self._terms, self.packs
        if place is not None:
            terms, area = [base + place.offset for base in self._buffers[place.buffer].bases], 0

        def launch(steps: Steps) -> Launch:
            return Launch(self._backend, arguments, terms, area, steps, message, cut)

        suffix = "" if place is None else "_registered"
        if membership.nodes == 1:
            steps = Steps.ONE_SHOT if one_shot else Steps.TWO_SHOT
            return Plan(steps.name.lower() + suffix, (launch(steps),))
        size = self._head_bytes + cut.slots * PACK_BYTES * 4 // message.dtype.itemsize
        launches = launch(Steps.SCATTER), launch(Steps.GATHER)
        return Plan("between_nodes" + suffix, launches, self._outgoing[: size // 4])

    def run(self, plan: Plan, tensor: Tensor, norm: Norm | None = None) -> None:
        plan.launches[0](tensor, norm)
        if plan.inter_node is not None:
            # A rail may hold more of a node's ranks than its owner, and those add nothing.
            owns = self._membership.own_share >= 0
            self._inter.all_reduce(plan.inter_node if owns else plan.inter_node.zero_())
            plan.launches[1](tensor, norm)
