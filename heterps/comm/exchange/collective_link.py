"""A hop through all-to-all calls, which all table groups share.

The host reads the counts that come with the keys, and rows then cross in shares of their exact
size. A CUDA graph has no host, so there they have the capacity that the keys had.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heterps.backend.exchange_ops import Codec, Parts, Wire
from heterps.backend.operands import KeyList, Segments, Source
from heterps.backend.structs import pack_words
from heterps.comm.exchange.capacities import Capacities, Sizing
from heterps.comm.exchange.key_transfer import KeyTransfer, Side
from heterps.comm.exchange.link import Channel, Link, LinkContext, LinkHandle, Terms, Writer
from heterps.comm.exchange.sealed_ring import ERROR_BYTES, SealedRing
from heterps.comm.job.communicator import job_of
from heterps.comm.job.ring import Ring
from heterps.comm.job.topology import Hop


class _Packed(NamedTuple):
    """A buffer in which each peer's share has the error word, and a section for each channel."""

    buffer: Tensor
    shares: list[int]
    error_words: Tensor
    wires: list[Wire]


class CollectiveLink(Link):
    def __init__(self, context: LinkContext, hop: Hop, ring: Ring, codec: Codec) -> None:
        super().__init__(context, hop, ring.ranks)
        self.codec, self.capacities = codec, Capacities(ring.world_size)
        self._sealed = SealedRing(context, ring, hop.between_nodes)
        self.transport = job_of(context.communicator).library_for(context.backend.device)

    def send_keys(
        self,
        lists: Sequence[KeyList],
        channels: Sequence[Channel],
        node_bounds: list[int] | None,
        sizing: Sizing,
    ) -> LinkHandle:
        return self.receive(self.partition(lists, sizing))

    def partition(self, lists: Sequence[KeyList], sizing: Sizing) -> KeyTransfer:
        """The part of `send_keys` that needs no peer."""
        return KeyTransfer(self._sealed, self.capacities, sizing, lists, self.part_by_owner)

    def receive(self, transfer: KeyTransfer) -> LinkHandle:
        """The rest of it."""
        return _CollectiveHandle(self, transfer)

    def largest(self, words: Tensor) -> Tensor:
        sealed, padded = self._sealed, torch.nn.functional.pad(words, (0, 1))
        error_word = self.context.backend.constant(pack_words([padded[-1].data_ptr()]))
        sealed.seal(error_word)
        with sealed.arriving(sealed.wait_phase, error_word):
            sealed.ring.all_reduce(padded, "max")
        return padded[:-1]

    def pack(
        self,
        name: str,
        side: Side,
        channels: Sequence[Channel],
        codec: Codec,
        counter: Tensor | None,
    ) -> _Packed:
        codecs = [Codec.EXACT if channel.counts else codec for channel in channels]
        # The bytes that kernels move at a time.
        unit = 16 if any(channel.dim % 4 == 0 for channel in channels) else 4
        sizes = np.full((len(self.ranks), 1 + len(channels)), ERROR_BYTES, np.int64)
        for column, (channel, chosen) in enumerate(zip(channels, codecs, strict=True), 1):
            counts, exact = side.counts[:, channel.group], Codec.EXACT.row_bytes(channel.dim)
            sizes[:, column] = counts * chosen.row_bytes(channel.dim)
            sizes[self.own, column] = counts[self.own] * exact
        sizes = (sizes + (unit - 1)) & -unit
        ends, backend = sizes.cumsum().reshape(sizes.shape), self.context.backend
        if backend.runtime.capturing():  # A graph must not lose its buffer to a larger one.
            buffer = backend.ints(int(ends[-1, -1]) // 4).view(torch.uint8)
        else:
            buffer = self.context.storage.buffer(name, int(ends[-1, -1]))
        addresses = backend.constant((ends - sizes + buffer.data_ptr()).T.tobytes())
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

    def transfer(
        self, outgoing: _Packed, incoming: _Packed, channels: Sequence[Channel]
    ) -> list[Tensor]:
        """Returns each channel's rows."""
        sealed = self._sealed
        sealed.seal(outgoing.error_words)
        with sealed.arriving(sealed.data_phase, incoming.error_words):
            sealed.ring.all_to_all(
                outgoing.buffer, outgoing.shares, incoming.shares, incoming.buffer
            )
        dims = [channel.dim for channel in channels]
        return list(map(self.context.kernels.receive_rows, incoming.wires, dims))


class _CollectiveHandle(LinkHandle):
    def __init__(self, link: CollectiveLink, transfer: KeyTransfer) -> None:
        self._link, self._kernels, self._sizing = link, link.context.kernels, transfer.sizing
        self.slots, self._sent, self._received, self.received = transfer.finish(link.bytes.keys)
        if link.context.backend.runtime.capturing():
            self.capacities = self._sent.counts[0].tolist()

    def return_rows(self, channels: Sequence[Channel], sources: Sequence[Source]) -> list[Tensor]:
        link = self._link
        outgoing = link.pack("send", self._received, channels, link.codec, link.bytes.pulled)
        incoming = link.pack("receive", self._sent, channels, link.codec, None)
        for source, wire in zip(sources, outgoing.wires, strict=True):
            self._kernels.send_rows(source, wire)
        return link.transfer(outgoing, incoming, channels)

    def send_rows(
        self,
        channels: Sequence[Channel],
        writers: Sequence[Writer],
        segmented: Sequence[tuple[KeyList, Segments]],
        exact: bool,
    ) -> list[Terms]:
        link, slots = self._link, self.slots
        link.capacities.end_step(self._sizing)
        if self.capacities is not None:
            slots = [own.clamp(min=0) for own in slots]  # A writer takes no missing slot.
        codec = Codec.EXACT if exact else link.codec
        outgoing = link.pack("send", self._sent, channels, codec, None)
        incoming = link.pack("receive", self._received, channels, codec, link.bytes.pushed)
        for channel, write, wire in zip(channels, writers, outgoing.wires, strict=True):
            write(
                slots[channel.group], matrix := link.context.backend.floats(wire.bound, channel.dim)
            )
            self._kernels.send_matrix(matrix, wire)
        arrived = link.transfer(outgoing, incoming, channels)
        return [
            Terms(*segmented[channel.group], rows)
            for channel, rows in zip(channels, arrived, strict=True)
        ]

    def release(self) -> None:
        """The terms are this rank's own memory."""
