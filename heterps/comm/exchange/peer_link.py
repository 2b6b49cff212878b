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
from heterps.comm.exchange.link import Crossing, Link, Station, Terms, Writer
from heterps.comm.exchange.local_storage import Window, aligned
from heterps.comm.exchange.meter import timed
from heterps.comm.job.board import Board
from heterps.comm.job.topology import Hop


class _Section(NamedTuple):
    """Where one store's things lie in every window of the node."""

    starts: int
    packets: int
    rows: int
    end: int
    capacity: int
    dim: int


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
        self, lists: Sequence[KeyList], dims: Sequence[int], most: list[int] | None
    ) -> Crossing:
        note = array("q", [most is not None, *(keys.bound for keys in lists)])
        notes = [array("q", its) for its in self._board.swap(note.tobytes())]
        relaying, *bounds = zip(*notes, strict=True)
        totals = list(map(sum, bounds))
        # Unless a rank has had new keys since, from the network too, the node has no more of them.
        if most is not None and all(relaying):
            totals = list(map(min, totals, most))
        sections: list[_Section] = []
        for its, dim in zip(bounds, dims, strict=True):
            start, capacity = sections[-1].end if sections else 0, max(its)
            packets = start + aligned(4 * (len(self.ranks) + 1))
            rows = packets + aligned(PACKET_BYTES * capacity)
            end = rows + aligned(4 * dim * capacity)
            sections.append(_Section(start, packets, rows, end, capacity, dim))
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

    def _peers_rows(self, window: Window, tally: Tensor) -> list[Parts]:
        return [
            Parts(starts, window.addresses, at.rows, firsts, tally)
            for at, (starts, firsts) in zip(self._sections, self._places, strict=True)
        ]

    def _own_rows(self, window: Window) -> list[Tensor]:
        return [window.matrix(at.rows, at.capacity, at.dim) for at in self._sections]

    def return_rows(self, sources: Sequence[Source]) -> list[Tensor]:
        link, window = self._link, self._window()
        with timed(self._mover, Phase.INNER_EXCHANGE):
            parts = self._peers_rows(window, link.bytes.pulled)
            for source, its, keys in zip(sources, parts, self.received, strict=True):
                self._mover.send_rows(source, Wire(its, keys.bound))
            link.barrier(Errand.PULL)
        return self._own_rows(window)

    def send_rows(
        self, writers: Sequence[Writer], groups: Sequence[tuple[KeyList, Segments]], exact: bool
    ) -> list[Terms]:
        link, window = self._link, self._window()
        with timed(self._mover, Phase.INNER_EXCHANGE):
            for write, slots, rows in zip(writers, self.slots, self._own_rows(window), strict=True):
                write(slots, rows)
            link.barrier(Errand.PUSH)
            parts = self._peers_rows(window, link.bytes.pushed)
            return [
                Terms(keys, *self._mover.aim(segments, keys, its, window.floats, at.dim))
                for (keys, segments), its, at in zip(groups, parts, self._sections, strict=True)
            ]

    def release(self) -> None:
        """No rank may write to its window again until all have read it."""
        self._mover.tick(Phase.IDLE)
        self._link.barrier(Errand.PUSH)
