"""A hop through peer memory, its barrier, and the set-up that decides whether a job can use it.

The host never waits for the device, so a CUDA graph can hold such a hop. A rank's window has room
for its own keys and their rows. It writes the keys and the gradients there; the ranks that serve
those keys read them, and write the values back. So no window depends on how the keys are spread
over owners.
"""

import contextlib
import dataclasses
import enum
import warnings
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.exchange_ops import (
    MOST_PARTS,
    MOST_PEERS,
    PACKET_BYTES,
    Codec,
    ExchangeKernels,
    Parts,
    Phase,
    Wire,
)
from heterps.backend.operands import KeyList, Segments, Source
from heterps.backend.structs import LATE, MAX_KEYS, OUT_OF_STEP, FaultWord, pack_words
from heterps.comm.exchange.capacities import Sizing
from heterps.comm.exchange.collective_link import CollectiveLink
from heterps.comm.exchange.link import Channel, Link, LinkContext, LinkHandle, Terms, Writer, timed
from heterps.comm.exchange.local_storage import LocalStorage, Window, aligned
from heterps.comm.job.communicator import Job, first_problem, job_of
from heterps.comm.job.rendezvous import Mailbox
from heterps.comm.job.topology import Hop
from heterps.comm.job.watchdog import Watchdog
from heterps.errors import BackendError, PeerError


class BarrierKind(enum.IntEnum):
    """What a barrier belongs to. A device reports it with a missed deadline."""

    PULL = 0
    PUSH = 1
    NORM = 2
    ALL_REDUCE = 3
    ALL_REDUCE_RMS_NORM = 4


def lose_peer(watchdog: Watchdog, fault: FaultWord) -> PeerError:
    """The error for a fatal fault."""
    name = BarrierKind(fault.operation).name.lower()
    dense = fault.operation >= BarrierKind.ALL_REDUCE
    barrier = f"a barrier of {name}()" if dense else f"a barrier of a {name}"
    if fault.code == LATE:
        # On a GPU, the call that finds the fault may come after the one that had it.
        found = (
            f", as found during {watchdog.operation}" if watchdog.operation and not dense else ""
        )
        return watchdog.fail(
            f"rank {fault.rank} did not reach {barrier} {watchdog.overdue()}{found}"
        )
    if fault.code == OUT_OF_STEP:
        how = "with another size, dtype, op or buffer" if dense else "in another call or graph"
        return watchdog.fail(f"rank {fault.rank} reached {barrier} {how}")
    during = f"{name}()" if dense else watchdog.operation
    return watchdog.fail(f"rank {fault.rank} has given up after an error, during {during}")


class Barrier:
    """A barrier that a node's devices pass by themselves."""

    @torch.inference_mode(False)
    def __init__(
        self,
        backend: Backend,
        kernels: ExchangeKernels,
        signals: Window,
        ranks: Sequence[int],
        own: int,
    ) -> None:
        """`signals` has two zeroed words for each rank."""
        self._kernels, self._signals = kernels, signals
        self._ranks = backend.constant(pack_words(ranks))
        self.round = backend.longs(1).zero_()
        self._peers = {"signals": signals.addresses, "ranks": self._ranks, "count": len(ranks)}
        self._peers |= {"own": own, "rounds": self.round}

    def __call__(self, call: int, op: BarrierKind, seconds: float) -> None:
        """Waits for the linked ranks, whose `call` must be the same. The host goes on at once."""
        with self._kernels.profiled(Phase.INNER_BARRIER):
            self._kernels.barrier(self._peers, call, op, seconds)


def probe_peer_memory(
    backend: Backend, kernels: ExchangeKernels, storage: LocalStorage, mailbox: Mailbox
) -> None:
    """Has a kernel write to each linked peer, and read from it. Raises BackendError if in vain.

    It does not spin, so memory that drops writes costs no time.
    """
    count, own = len(mailbox.ranks), mailbox.own
    window = storage.window("probe", 16 * count)
    linked = [peer for peer, block in enumerate(window.blocks) if block is not None]
    for block in filter(None, window.blocks):
        backend.upload(block.address + 8 * own, pack_words([own + 1]))
    backend.upload(window.address + 8 * (count + own), pack_words([own + 1]))
    backend.runtime.synchronize()
    mailbox.swap(b"")
    written = window.floats.view(torch.int64)[:count].tolist()
    read = kernels.largest(window.addresses, 2 * count)[count:].tolist()
    mailbox.swap(b"")
    for peer in linked:
        if written[peer] != peer + 1:
            raise BackendError(f"a write by rank {mailbox.ranks[peer]} did not arrive")
        if read[peer] != peer + 1:
            raise BackendError(f"a read from rank {mailbox.ranks[peer]} gave the wrong value")


class _Section(NamedTuple):
    """Where one table group's arrays lie in every window of the node."""

    starts: int
    packets: int
    rows: int
    counts: int
    end: int
    capacity: int

    def offset(self, channel: Channel) -> int:
        return self.counts if channel.counts else self.rows


class Layout(NamedTuple):
    """What a node's ranks agree on before keys take a hop."""

    sections: tuple[_Section, ...]
    totals: tuple[int, ...]
    """All of the node's keys may have one owner, so each table group's bound counts them all."""


class PeerLink(Link):
    transport = "peer memory"

    def __init__(self, context: LinkContext, hop: Hop, mailbox: Mailbox, barrier: Barrier) -> None:
        super().__init__(context, hop, mailbox.ranks)
        self._mailbox, self._barrier, self._name = mailbox, barrier, object()
        self._rendezvous = job_of(context.communicator).rendezvous
        self._recorded_number: int | None = None
        self.agreed: Layout | None = None
        """For the next keys, if `lay_out` has been called for them already."""

    @property
    def call_number(self) -> int:
        return self._rendezvous.number if self._recorded_number is None else self._recorded_number

    @contextlib.contextmanager
    def recording(self, recorder: Backend, call_number: int) -> Iterator[None]:
        """Within it, the link's launches go into a plan."""
        kernels = self.context.kernels
        kernels.backend, self._recorded_number = recorder, call_number
        try:
            yield
        finally:
            kernels.backend, self._recorded_number = self.context.backend, None

    def window(self, size: int) -> Window:
        return self.context.storage.window(self._name, size)

    def barrier(self, op: BarrierKind) -> None:
        self._barrier(self.call_number, op, self.context.communicator.timeout)
        self.context.fault.check_peers()

    def send_keys(
        self,
        lists: Sequence[KeyList],
        channels: Sequence[Channel],
        node_bounds: list[int] | None,
        sizing: Sizing,
    ) -> LinkHandle:
        layout = self.agreed or self.lay_out([keys.bound for keys in lists], channels, node_bounds)
        self.agreed = None
        kernels, window = self.context.kernels, self.window(layout.sections[-1].end)
        with timed(kernels, Phase.INNER_EXCHANGE):
            slots = [
                kernels.partition(
                    keys,
                    self.part_by_owner,
                    len(self.ranks),
                    window.address + at.starts,
                    window.address + at.packets,
                )
                for keys, at in zip(lists, layout.sections, strict=True)
            ]
            self.barrier(BarrierKind.PULL)
            places, received = [], []
            for at, bound in zip(layout.sections, layout.totals, strict=True):
                starts, firsts = kernels.survey(window.addresses, at.starts, self.own, bound)
                parts = Parts(starts, window.addresses, at.packets, firsts, self.bytes.keys)
                places.append([starts, firsts])
                received.append(kernels.receive_keys(parts, bound))
        return _PeerHandle(self, layout, slots, received, places)

    def lay_out(
        self, own_bounds: Sequence[int], channels: Sequence[Channel], node_bounds: list[int] | None
    ) -> Layout:
        """The node's ranks call it together. Their windows then have room."""
        message = array("q", [node_bounds is not None, *own_bounds])
        messages = [array("q", reply) for reply in self._mailbox.swap(message.tobytes())]
        relaying, *bounds = zip(*messages, strict=True)
        totals = [min(sum(by_rank), MAX_KEYS) for by_rank in bounds]
        # Unless a rank has had new keys since, from the network too, the node has no more of them.
        if node_bounds is not None and all(relaying):
            totals = list(map(min, totals, node_bounds))
        sections: list[_Section] = []
        dims = {(channel.group, channel.counts): channel.dim for channel in channels}
        for group, by_rank in enumerate(bounds):
            start, capacity = sections[-1].end if sections else 0, max(by_rank)
            packets = start + aligned(4 * (len(self.ranks) + 1))
            rows = packets + aligned(PACKET_BYTES * capacity)
            counts = rows + aligned(4 * dims[group, False] * capacity)
            end = counts + aligned(4 * dims.get((group, True), 0) * capacity)
            sections.append(_Section(start, packets, rows, counts, end, capacity))
        self.window(sections[-1].end)
        return Layout(tuple(sections), tuple(totals))

    def largest(self, words: Tensor) -> Tensor:
        window = self.window(words.nbytes)
        with timed(self.context.kernels, Phase.INNER_EXCHANGE):
            window.floats[: 2 * len(words)].view(torch.int64).copy_(words)
            self.barrier(BarrierKind.NORM)
            words = self.context.kernels.largest(window.addresses, len(words))
            self.barrier(BarrierKind.NORM)
        return words


@dataclasses.dataclass
class _PeerHandle(LinkHandle):
    _link: PeerLink
    _layout: Layout
    slots: list[Tensor]
    received: list[KeyList]
    _places: list[list[Tensor]]
    """For each table group, the starts and the firsts of its parts in the peers' windows."""

    def __post_init__(self) -> None:
        self._kernels, self._sections = self._link.context.kernels, self._layout.sections
        self.node_bounds = list(self._layout.totals)

    def _window(self) -> Window:
        """It may have been replaced by a larger one since the keys were sent."""
        return self._link.window(self._sections[-1].end)

    def _peers_rows(self, window: Window, channel: Channel, counter: Tensor) -> Parts:
        starts, firsts = self._places[channel.group]
        return Parts(
            starts, window.addresses, self._sections[channel.group].offset(channel), firsts, counter
        )

    def _own_rows(self, window: Window, channel: Channel) -> Tensor:
        section = self._sections[channel.group]
        return window.matrix(section.offset(channel), section.capacity, channel.dim)

    def return_rows(self, channels: Sequence[Channel], sources: Sequence[Source]) -> list[Tensor]:
        link, window = self._link, self._window()
        with timed(self._kernels, Phase.INNER_EXCHANGE):
            for channel, source in zip(channels, sources, strict=True):
                parts = self._peers_rows(window, channel, link.bytes.pulled)
                self._kernels.send_rows(source, Wire(parts, self.received[channel.group].bound))
            link.barrier(BarrierKind.PULL)
        return [self._own_rows(window, channel) for channel in channels]

    def send_rows(
        self,
        channels: Sequence[Channel],
        writers: Sequence[Writer],
        segmented: Sequence[tuple[KeyList, Segments]],
        exact: bool,
    ) -> list[Terms]:
        link, window, arrived = self._link, self._window(), []
        with timed(self._kernels, Phase.INNER_EXCHANGE):
            for channel, write in zip(channels, writers, strict=True):
                write(self.slots[channel.group], self._own_rows(window, channel))
            link.barrier(BarrierKind.PUSH)
            for channel in channels:
                keys, segments = segmented[channel.group]
                parts = self._peers_rows(window, channel, link.bytes.pushed)
                aimed = self._kernels.aim(segments, keys, parts, window.floats, channel.dim)
                arrived.append(Terms(keys, *aimed))
        return arrived

    def release(self) -> None:
        """No rank may write to its window again until all have read it."""
        self._kernels.tick(Phase.IDLE)
        self._link.barrier(BarrierKind.PUSH)


def peer_memory_problem(job: Job, attempt: Callable[[], object], instead: str) -> str | None:
    """If `attempt` raises BackendError on any rank, all warn of what they do `instead`."""
    problem = job.mailbox_problem
    if problem is None:
        try:
            attempt()
        except BackendError as error:
            problem = str(error)
        problem = first_problem(job.gather(problem))
    if problem is not None:
        text = f"peer memory does not work ({problem}), so {instead}"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    return problem


def _open_peer_memory(context: LinkContext) -> tuple[Barrier | None, str | None]:
    """The node's barrier, or the reason why no rank of the job will use peer memory."""
    communicator, backend, kernels, _, storage = context
    mailbox, barrier = job_of(communicator).mailbox, None

    def attempt() -> None:
        nonlocal barrier
        if mailbox is None:
            return
        if len(mailbox.ranks) > MOST_PEERS:
            raise BackendError(f"the node has more than {MOST_PEERS} ranks")
        signals = storage.window("signals", 16 * len(mailbox.ranks))
        barrier = Barrier(backend, kernels, signals, mailbox.ranks, mailbox.own)
        probe_peer_memory(backend, kernels, storage, mailbox)

    instead = (
        "all ranks use collectives within their nodes. That is slower, and cannot be captured in a "
        "CUDA graph"
    )
    if problem := peer_memory_problem(job_of(communicator), attempt, instead):
        storage.close()
        return None, problem
    return barrier, None


def open_links(context: LinkContext, codec: Codec) -> tuple[list[Link], str | None]:
    """A link for each hop, and the reason if they have fallen back on collectives."""
    communicator = context.communicator
    job = job_of(communicator)
    if max(map(len, (*job.routes.nodes, *job.routes.rails))) > MOST_PARTS:
        raise ValueError(f"a hop joins more than {MOST_PARTS} ranks; use a smaller group")
    job.exports.free_unmapped(job.gather)
    barrier, problem = _open_peer_memory(context)
    links: list[Link] = []
    for hop in job.routes.hops(communicator.rank):
        if hop.between_nodes:
            links.append(CollectiveLink(context, hop, communicator.inter, codec))
        elif barrier is None or job.mailbox is None:
            links.append(CollectiveLink(context, hop, communicator.inner, Codec.EXACT))
        else:
            links.append(PeerLink(context, hop, job.mailbox, barrier))
    return links, problem
