"""The peer memory through which a node's ranks add up dense tensors, and the plan of each call."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.dense import (
    MOST_RANKS,
    PACK_BYTES,
    SEAL_BYTES,
    Cut,
    Launch,
    Message,
    Seating,
    Steps,
)
from heterps.backend.exchange import Alarm, Mover
from heterps.backend.operands import Words
from heterps.backend.structs import pack_words
from heterps.comm.dense.library import Library
from heterps.comm.exchange.barrier import Errand, try_peer_memory
from heterps.comm.exchange.local_storage import LocalStorage, Window, aligned
from heterps.comm.job.communicator import Communicator
from heterps.comm.job.topology import Topology
from heterps.errors import BackendError
from heterps.table.fault import Fault

# Two rows of signals. Each lane's fill a cache line.
_LANE_BYTES = 2 * 8 * MOST_RANKS


class Place(NamedTuple):
    """Where a tensor starts in a registered buffer."""

    buffer: int
    offset: int


class Plan(NamedTuple):
    path: str
    launches: tuple[Launch, ...]
    crossing: Tensor | None = None
    """What this rank adds up with other nodes, between its two launches."""


def _owners(topology: Topology, node: Sequence[int]) -> list[int]:
    """The node's ranks that each add up a share. Between nodes, there is one for each rail."""
    if len(topology.nodes) == 1:
        return list(node)
    return [min(set(rail) & set(node)) for rail in topology._rails if len(rail) > 1]


def _require_suitable(topology: Topology, node: Sequence[int]) -> None:
    if len(node) > MOST_RANKS:
        raise BackendError(f"the node has more than {MOST_RANKS} ranks")
    for a in node:
        if apart := [b for b in node if not topology._linked(a, b)]:
            raise BackendError(f"rank {a} has no link to rank {apart[0]}")


class Workspace:
    """A rank's window holds its signals, two areas of terms, the nodes' seals, and its sums."""

    @torch.inference_mode(False)
    def __init__(
        self, communicator: Communicator, backend: Backend, fault: Fault, packs: int, lanes: int
    ) -> None:
        """Raises BackendError if the node cannot have one for messages of that many packs."""
        topology, rank, board = communicator.topology, communicator.rank, communicator._board
        node, nodes = communicator.inner.ranks, len(topology.nodes)
        _require_suitable(topology, node)
        self.packs, self.fault, self._lanes, self._backend = packs, fault, lanes, backend
        self._inter = Library(communicator, communicator.inter, backend)
        self._aborted = communicator._watch.alarm(backend.runtime)
        self._storage = LocalStorage(backend, communicator)

        owners = _owners(topology, node)
        terms = lanes * _LANE_BYTES
        seals = terms + 2 * packs * PACK_BYTES
        sums = seals + nodes * SEAL_BYTES
        sums += -sums % _LANE_BYTES
        slots = Cut.most_slots(packs, lanes, len(owners))
        self._window = self._storage.open(sums + 2 * slots * PACK_BYTES)
        bases = self._window.bases
        self._terms, self._head_bytes = [base + terms for base in bases], sums - seals
        self._outgoing = self._window.floats[seals // 4 :]

        self._ranks = backend.constant(pack_words(node))
        self.rounds, turns = backend.longs(2 * lanes).zero_().split(lanes)
        peers = (self._window.addresses.data_ptr(), self._ranks.data_ptr(), len(node))
        alarm = (self._aborted.address, *fault.words, int(1e9 * communicator.timeout))
        self._seating = Seating(
            meeting=(*peers, communicator.local_rank, self.rounds.data_ptr(), *alarm),
            turns=turns,
            own_share=owners.index(rank) if rank in owners else -1,
            sums=[bases[node.index(owner)] + sums for owner in owners],
            seals=self._window.address + seals,
            nodes=nodes,
            node=communicator.node,
        )
        self._buffers: list[Window] = []
        self._extents: dict[int, tuple[int, int]] = {}
        if board is not None:  # Last, since only the ranks at the ends of a bad link raise.
            mover = Mover(backend, Alarm(self._aborted.address, fault.words, clock=0))
            try_peer_memory(backend, mover, self._storage, board)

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
        seating = self._seating
        errand = Errand.ALL_REDUCE_RMS_NORM if message.hidden else Errand.ALL_REDUCE
        seat = seating.words(errand, zlib.crc32(repr((message, one_shot, place)).encode()))
        cut = Cut.of(message, self._lanes, len(seating.sums))
        terms, area = self._terms, self.packs
        if place is not None:
            terms, area = [base + place.offset for base in self._buffers[place.buffer].bases], 0

        def launch(steps: Steps) -> Launch:
            return Launch(self._backend, seat, terms, area, steps, message, cut)

        suffix = "" if place is None else "_registered"
        if seating.nodes == 1:
            steps = Steps.ONE_SHOT if one_shot else Steps.TWO_SHOT
            return Plan(steps.name.lower() + suffix, (launch(steps),))
        size = self._head_bytes + cut.slots * PACK_BYTES * 4 // message.dtype.itemsize
        launches = launch(Steps.SCATTER), launch(Steps.GATHER)
        return Plan("between_nodes" + suffix, launches, self._outgoing[: size // 4])

    def run(self, plan: Plan, tensor: Tensor, norm: Words = ()) -> None:
        plan.launches[0](tensor, norm)
        if plan.crossing is not None:
            # A rail may hold more of a node's ranks than its owner, and those add nothing.
            owns = self._seating.own_share >= 0
            self._inter.all_reduce(plan.crossing if owns else plan.crossing.zero_())
            plan.launches[1](tensor, norm)
