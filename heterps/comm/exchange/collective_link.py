"""A hop through all-to-all calls, which all table groups share. The host reads the counts once."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heterps.backend.exchange_ops import PACKET_FLOATS, Codec, Parts, Phase, Wire
from heterps.backend.operands import KeyList, Segments, Source
from heterps.backend.structs import pack_words
from heterps.comm.exchange.link import Channel, Link, LinkContext, LinkHandle, Terms, Writer, timed
from heterps.comm.job.communicator import job_of
from heterps.comm.job.ring import Ring
from heterps.comm.job.topology import Hop


class _Side(NamedTuple):
    """The keys that this rank sent, or those that it received."""

    counts: NDArray[np.int64]
    """[peers, table groups]"""
    totals: list[int]
    starts: Sequence[Tensor]
    """For each table group, [peers + 1]."""

    @staticmethod
    def of(padded: NDArray[np.int32], starts: Tensor) -> "_Side":
        counts = padded[:, :-1].astype(np.int64)
        return _Side(counts, counts.sum(0).tolist(), starts.unbind())


class _Packed(NamedTuple):
    """A buffer in which each peer's share has the error word, and a section for each channel."""

    buffer: Tensor
    shares: list[int]
    error_words: Tensor
    wires: list[Wire]


class CollectiveLink(Link):
    def __init__(self, context: LinkContext, hop: Hop, ring: Ring, codec: Codec) -> None:
        super().__init__(context, hop, ring.ranks)
        self.ring, self.codec = ring, codec
        self.transport = job_of(context.communicator).library_for(context.backend.device)
        self._data_phase = Phase.ALL_TO_ALL if hop.between_nodes else Phase.INNER_EXCHANGE
        self._wait_phase = Phase.NODE_BARRIER if hop.between_nodes else Phase.INNER_BARRIER

    def send_keys(
        self, lists: Sequence[KeyList], channels: Sequence[Channel], node_bounds: list[int] | None
    ) -> LinkHandle:
        return _CollectiveHandle(self, lists)

    def largest(self, words: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(words, (0, 1))
        error_word = self._last_column(padded[None])
        with self._carrying_errors(self._wait_phase, error_word, error_word):
            self.ring.all_reduce(padded, "max")
        return padded[:-1]

    def _last_column(self, matrix: Tensor) -> Tensor:
        """Its addresses. The matrix is contiguous."""
        row_bytes = matrix.shape[1] * matrix.itemsize
        first = matrix.data_ptr() + row_bytes - matrix.itemsize
        return self.context.backend.constant(
            pack_words(range(first, first + matrix.nbytes, row_bytes))
        )

    @contextlib.contextmanager
    def _carrying_errors(self, phase: Phase, outgoing: Tensor, incoming: Tensor) -> Iterator[None]:
        """The error word goes with the data, so that all ranks stop before the same update.

        The host cannot send it: it runs ahead, and does not know of a barrier that was missed.
        """
        kernels, rank = self.context.kernels, self.ranks[self.own]
        kernels.seal(outgoing, rank, opening=False)
        with timed(kernels, phase):
            yield
        kernels.seal(incoming, rank, opening=True)
        self.context.fault.check_peers()

    @torch.inference_mode(False)  # gloo writes to `theirs` from a thread of its own.
    def swap_counts(self, starts: Tensor) -> tuple[_Side, _Side]:
        both = starts.new_empty(2, len(self.ranks), len(starts) + 1)
        ours, theirs = both.unbind()
        ours[:, :-1] = starts.diff().T
        with self._carrying_errors(
            self._wait_phase, self._last_column(ours), self._last_column(theirs)
        ):
            self.ring.all_to_all(ours, out=theirs)
        sent, received = both.cpu().numpy()
        self.context.fault.check_peers()
        their_starts = torch.zeros_like(starts)
        their_starts[:, 1:] = theirs[:, :-1].T.cumsum(1)
        return _Side.of(sent, starts), _Side.of(received, their_starts)

    def pack(
        self,
        name: str,
        side: _Side,
        channels: Sequence[Channel],
        codec: Codec,
        counter: Tensor | None,
    ) -> _Packed:
        codecs = [Codec.EXACT if channel.counts else codec for channel in channels]
        # The bytes that kernels move at a time.
        unit = 16 if any(channel.dim % 4 == 0 for channel in channels) else 4
        sizes = np.ones((len(self.ranks), 1 + len(channels)), np.int64)
        for column, (channel, chosen) in enumerate(zip(channels, codecs, strict=True), 1):
            counts, exact = side.counts[:, channel.group], Codec.EXACT.row_bytes(channel.dim)
            sizes[:, column] = counts * chosen.row_bytes(channel.dim)
            sizes[self.own, column] = counts[self.own] * exact
        sizes = (sizes + (unit - 1)) & -unit
        ends = sizes.cumsum().reshape(sizes.shape)
        buffer = self.context.storage.buffer(name, int(ends[-1, -1]))
        addresses = self.context.backend.constant((ends - sizes + buffer.data_ptr()).T.tobytes())
        error_words, *bases = addresses.view(1 + len(channels), -1).unbind()
        wires = [
            Wire(
                Parts(side.starts[channel.group], base, bytes_moved=counter),
                side.totals[channel.group],
                chosen,
                self.own,
            )
            for channel, chosen, base in zip(channels, codecs, bases, strict=True)
        ]
        return _Packed(buffer, sizes.sum(1).tolist(), error_words, wires)

    def transfer(self, outgoing: _Packed, incoming: _Packed) -> None:
        with self._carrying_errors(self._data_phase, outgoing.error_words, incoming.error_words):
            self.ring.all_to_all(outgoing.buffer, outgoing.shares, incoming.shares, incoming.buffer)


class _CollectiveHandle(LinkHandle):
    def __init__(self, link: CollectiveLink, lists: Sequence[KeyList]) -> None:
        self._link, self._kernels = link, link.context.kernels
        backend, kernels, peers = link.context.backend, self._kernels, len(link.ranks)
        starts = backend.ints(len(lists) * (peers + 1)).view(len(lists), -1)
        packets = [backend.floats(keys.bound, PACKET_FLOATS) for keys in lists]
        self.slots = [
            kernels.partition(keys, link.part_by_owner, peers, offsets.data_ptr(), to.data_ptr())
            for keys, offsets, to in zip(lists, starts, packets, strict=True)
        ]
        self._sent, self._received = link.swap_counts(starts)
        channels = [Channel(group, PACKET_FLOATS) for group in range(len(lists))]
        incoming = self._forward(packets, channels, Codec.EXACT, link.bytes.keys)
        self.received = [kernels.receive_keys(wire.parts, wire.bound) for wire in incoming]

    def _forward(
        self, matrices: Sequence[Tensor], channels: Sequence[Channel], codec: Codec, counter: Tensor
    ) -> list[Wire]:
        outgoing = self._link.pack("send", self._sent, channels, codec, None)
        incoming = self._link.pack("receive", self._received, channels, codec, counter)
        for matrix, wire in zip(matrices, outgoing.wires, strict=True):
            self._kernels.send_matrix(matrix, wire)
        self._link.transfer(outgoing, incoming)
        return incoming.wires

    def _unpacked(self, channels: Sequence[Channel], wires: Sequence[Wire]) -> list[Tensor]:
        return list(map(self._kernels.receive_rows, wires, [channel.dim for channel in channels]))

    def return_rows(self, channels: Sequence[Channel], sources: Sequence[Source]) -> list[Tensor]:
        link = self._link
        outgoing = link.pack("send", self._received, channels, link.codec, link.bytes.pulled)
        incoming = link.pack("receive", self._sent, channels, link.codec, None)
        for source, wire in zip(sources, outgoing.wires, strict=True):
            self._kernels.send_rows(source, wire)
        link.transfer(outgoing, incoming)
        return self._unpacked(channels, incoming.wires)

    def send_rows(
        self,
        channels: Sequence[Channel],
        writers: Sequence[Writer],
        segmented: Sequence[tuple[KeyList, Segments]],
        exact: bool,
    ) -> list[Terms]:
        link, sent = self._link, self._sent.totals
        matrices = [
            link.context.backend.floats(sent[channel.group], channel.dim) for channel in channels
        ]
        for channel, write, matrix in zip(channels, writers, matrices, strict=True):
            write(self.slots[channel.group], matrix)
        codec = Codec.EXACT if exact else link.codec
        arrived = self._unpacked(
            channels, self._forward(matrices, channels, codec, link.bytes.pushed)
        )
        return [
            Terms(*segmented[channel.group], rows)
            for channel, rows in zip(channels, arrived, strict=True)
        ]

    def release(self) -> None:
        """The terms are this rank's own memory."""
