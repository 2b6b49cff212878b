"""A hop through peer memory. The host never waits for the device, so a graph can hold it.

A rank's window has room for its own keys and their rows. It writes the keys and the gradients
there; the ranks that serve those keys read them, and write the values back. So no window depends
on how the keys are spread over owners.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.exchange import PACKET_BYTES, Parts, Phase, Wire
from heterps.backend.operands import KeyList, Segments, Source
from heterps.comm.exchange.barrier import Barrier, Errand
from heterps.comm.exchange.link import Crossing, Lane, Link, Station, Terms, Writer
from heterps.comm.exchange.local_storage import Window, aligned
from heterps.comm.exchange.meter import timed
from heterps.comm.job.board import Board
from heterps.comm.job.topology import Hop


class _Section(NamedTuple):
    """Where one store's things lie in every window of the node."""

    starts: int
    packets: int
    rows: int
    counts: int
    end: int
    capacity: int

    def offset(self, lane: Lane) -> int:
        return self.counts if lane.counts else self.rows


class PeerLink(Link):
    transport = "peer memory"

    def __init__(self, station: Station, hop: Hop, board: Board, barrier: Barrier) -> None:
        super().__init__(station, hop, board.ranks)
        self._board, self._barrier, self._name = board, barrier, object()

    def window(self, size: int) -> Window:
        return self.station.storage.window(self._name, size)

    def barrier(self, errand: Errand) -> None:
        communicator = self.station.communicator
        self._barrier(communicator._roll_call.number, errand, communicator.timeout)
        self.station.fault.check_peers()

    def send_keys(
        self, lists: Sequence[KeyList], lanes: Sequence[Lane], most: list[int] | None
    ) -> Crossing:
        note = array("q", [most is not None, *(keys.bound for keys in lists)])
        notes = [array("q", its) for its in self._board.swap(note.tobytes())]
        relaying, *bounds = zip(*notes, strict=True)
        totals = list(map(sum, bounds))
        # Unless a rank has had new keys since, from the network too, the node has no more of them.
        if most is not None and all(relaying):
            totals = list(map(min, totals, most))
        sections: list[_Section] = []
        dims = {(lane.store, lane.counts): lane.dim for lane in lanes}
        for store, its in enumerate(bounds):
            start, capacity = sections[-1].end if sections else 0, max(its)
            packets = start + aligned(4 * (len(self.ranks) + 1))
            rows = packets + aligned(PACKET_BYTES * capacity)
            counts = rows + aligned(4 * dims[store, False] * capacity)
            end = counts + aligned(4 * dims.get((store, True), 0) * capacity)
            sections.append(_Section(start, packets, rows, counts, end, capacity))
        return _PeerCrossing(self, lists, sections, totals)

    def largest(self, words: Tensor) -> Tensor:
        window = self.window(words.nbytes)
        with timed(self.station.mover, Phase.INNER_EXCHANGE):
            window.floats[: 2 * len(words)].view(torch.int64).copy_(words)
            self.barrier(Errand.NORM)
            words = self.station.mover.largest(window.addresses, len(words))
            self.barrier(Errand.NORM)
        return words


class _PeerCrossing(Crossing):
    def __init__(
        self, link: PeerLink, lists: Sequence[KeyList], sections: list[_Section], bounds: list[int]
    ) -> None:
        """All of the node's keys may have one owner, so `bounds` counts them all."""
        self._link, self._mover, self._sections = link, link.station.mover, sections
        self.most = bounds
        mover, window, count = self._mover, self._window(), len(link.ranks)
        with timed(mover, Phase.INNER_EXCHANGE):
            self.slots = [
                mover.partition(
                    keys,
                    link.part_by_owner,
                    count,
                    window.address + at.starts,
                    window.address + at.packets,
                )
                for keys, at in zip(lists, sections, strict=True)
            ]
            link.barrier(Errand.PULL)
            self._places, self.received = [], []
            for at, bound in zip(sections, bounds, strict=True):
                starts, firsts = mover.survey(window.addresses, at.starts, link.own, bound)
                parts = Parts(starts, window.addresses, at.packets, firsts, link.bytes.keys)
                self._places.append((starts, firsts))
                self.received.append(mover.receive_keys(parts, bound))

    def _window(self) -> Window:
        """It may have been replaced by a larger one since the keys were sent."""
        return self._link.window(self._sections[-1].end)

    def _peers_rows(self, window: Window, lane: Lane, tally: Tensor) -> Parts:
        starts, firsts = self._places[lane.store]
        return Parts(
            starts, window.addresses, self._sections[lane.store].offset(lane), firsts, tally
        )

    def _own_rows(self, window: Window, lane: Lane) -> Tensor:
        section = self._sections[lane.store]
        return window.matrix(section.offset(lane), section.capacity, lane.dim)

    def return_rows(self, lanes: Sequence[Lane], sources: Sequence[Source]) -> list[Tensor]:
        link, window = self._link, self._window()
        with timed(self._mover, Phase.INNER_EXCHANGE):
            for lane, source in zip(lanes, sources, strict=True):
                parts = self._peers_rows(window, lane, link.bytes.pulled)
                self._mover.send_rows(source, Wire(parts, self.received[lane.store].bound))
            link.barrier(Errand.PULL)
        return [self._own_rows(window, lane) for lane in lanes]

    def send_rows(
        self,
        lanes: Sequence[Lane],
        writers: Sequence[Writer],
        groups: Sequence[tuple[KeyList, Segments]],
        exact: bool,
    ) -> list[Terms]:
        link, window, arrived = self._link, self._window(), []
        with timed(self._mover, Phase.INNER_EXCHANGE):
            for lane, write in zip(lanes, writers, strict=True):
                write(self.slots[lane.store], self._own_rows(window, lane))
            link.barrier(Errand.PUSH)
            for lane in lanes:
                keys, segments = groups[lane.store]
                parts = self._peers_rows(window, lane, link.bytes.pushed)
                aimed = self._mover.aim(segments, keys, parts, window.floats, lane.dim)
                arrived.append(Terms(keys, *aimed))
        return arrived

    def release(self) -> None:
        """No rank may write to its window again until all have read it."""
        self._mover.tick(Phase.IDLE)
        self._link.barrier(Errand.PUSH)
