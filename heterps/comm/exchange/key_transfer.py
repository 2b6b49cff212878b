"""Keys on their way through one all-to-all call, in shares of a fixed capacity.

A share has the error word, each table group's counts, and then room for each group's keys. So no
rank needs another's counts before the call, and the host need not wait to make it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heterps.backend import share_ops
from heterps.backend.exchange_ops import PACKET_BYTES, PACKET_FLOATS, Parts, Wire
from heterps.backend.operands import KeyList
from heterps.backend.runtime import Runtime
from heterps.backend.share_ops import COUNTS_BYTES, Shares
from heterps.backend.structs import MISSING, pack_words
from heterps.comm.exchange.capacities import Capacities, Sizing
from heterps.comm.exchange.link import timed
from heterps.comm.exchange.sealed_ring import ERROR_BYTES, SealedRing
from heterps.comm.job.ring import BoundRing


class Side(NamedTuple):
    """The keys that this rank sent, or those that it received."""

    counts: NDArray[np.int64]
    """[peers, table groups]. In a graph, these are the capacities."""
    totals: list[int]
    starts: Sequence[Tensor]
    """For each table group, [peers + 1]."""

    @staticmethod
    def of(counts: NDArray[np.int32], starts: Sequence[Tensor]) -> "Side":
        return Side(counts.astype(np.int64), counts.sum(0).tolist(), starts)


class Arrival(NamedTuple):
    slots: list[Tensor]
    """Of the keys that were sent. They are MISSING where a replay had no room to send them."""
    sent: Side
    received: Side
    keys: list[KeyList]


def _host_copy(runtime: Runtime, tensor: Tensor) -> Callable[[], NDArray[np.int32]]:
    """The function waits for the copy, and for no later work of the device."""
    copy, copied = tensor.to("cpu", non_blocking=True), runtime.event()

    def read() -> NDArray[np.int32]:
        copied.synchronize()
        return copy.numpy()

    return read


class _Shares:
    """One call's two buffers, of which the first is filled."""

    @torch.inference_mode(False)  # gloo writes to one from a thread of its own.
    def __init__(
        self, sealed: SealedRing, capacities: list[int], starts: Tensor, packets: Sequence[Tensor]
    ) -> None:
        _, backend, kernels, fault, _ = sealed.context
        self._backend, self._peers, self.capacities = backend, sealed.ring.world_size, capacities
        sizes = [ERROR_BYTES + COUNTS_BYTES * len(capacities)]
        *self._offsets, self._stride = itertools.accumulate(
            sizes + [PACKET_BYTES * capacity for capacity in capacities]
        )
        self.both = backend.ints(2 * self._peers * self._stride // 4).view(2, self._peers, -1)
        first = self.both.data_ptr()
        addresses = pack_words(range(first, first + self.both.nbytes, self._stride))
        outgoing, self.incoming = backend.constant(addresses).view(2, -1).unbind()
        overflow = fault if backend.runtime.capturing() else None
        self.sent_starts = [
            share_ops.write_counts(backend, self._counts(0, group), own, overflow)
            for group, own in enumerate(starts)
        ]
        for own, offset, matrix in zip(self.sent_starts, self._offsets, packets, strict=True):
            kernels.send_matrix(matrix, Wire(Parts(own, outgoing, offset), len(matrix)))
        sealed.seal(outgoing)

    def _counts(self, side: int, group: int) -> Shares:
        first = self.both.data_ptr() + side * self._peers * self._stride
        first += ERROR_BYTES + COUNTS_BYTES * group
        return Shares(first, self._stride, self._peers, self.capacities[group])

    def headers(self) -> Tensor:
        return self.both[:, :, : self._offsets[0] // 4].contiguous()

    def received(self, counter: Tensor) -> list[Parts]:
        return [
            Parts(starts, self.incoming, offset, bytes_moved=counter)
            for group, offset in enumerate(self._offsets)
            for starts in [share_ops.read_counts(self._backend, self._counts(1, group))]
        ]


class KeyTransfer:
    """All of a hop's ranks `finish` it together, and may `begin` it together before that."""

    def __init__(
        self,
        sealed: SealedRing,
        capacities: Capacities,
        sizing: Sizing,
        lists: Sequence[KeyList],
        part_by_owner: Tensor,
    ) -> None:
        self._sealed, self._capacities, self.sizing = sealed, capacities, sizing
        _, backend, self._kernels, _, _ = sealed.context
        self._runtime, peers = backend.runtime, sealed.ring.world_size
        self._starts = backend.ints(len(lists) * (peers + 1)).view(len(lists), -1)
        self._packets = [backend.floats(keys.bound, PACKET_FLOATS) for keys in lists]
        self._slots = [
            self._kernels.partition(keys, part_by_owner, peers, starts.data_ptr(), to.data_ptr())
            for keys, starts, to in zip(lists, self._starts, self._packets, strict=True)
        ]
        self._flight: tuple[_Shares, Callable[[], NDArray[np.int32]]] | None = None

    def count(self) -> Callable[[], list[int]]:
        """The function gives each table group's most keys for one peer."""
        starts = _host_copy(self._runtime, self._starts)
        return lambda: np.diff(starts()).max(1).tolist()

    def begin(self) -> None:
        """The keys cross beside the caller's later work. They start before any of it does."""
        ring, runtime = self._sealed.ring, self._runtime
        shares = self._fill(self._capacities.expected(self.sizing))
        if runtime.is_host:
            wait = cast(BoundRing, ring).begin_all_to_all(*shares.both)

            def read_headers() -> NDArray[np.int32]:
                wait()
                return shares.headers().numpy()

            self._flight = shares, read_headers
            return
        with self._sealed.stream.entered([runtime.event()]):
            shares.both.record_stream(torch.cuda.current_stream(runtime.device))
            ring.all_to_all(shares.both[0], out=shares.both[1])
            self._flight = shares, _host_copy(runtime, shares.headers())

    def _fill(self, capacities: list[int]) -> _Shares:
        return _Shares(self._sealed, capacities, self._starts, self._packets)

    def _cross(self, capacities: list[int]) -> _Shares:
        sealed, shares = self._sealed, self._fill(capacities)
        with sealed.arriving(sealed.wait_phase, shares.incoming):
            sealed.ring.all_to_all(shares.both[0], out=shares.both[1])
        return shares

    def finish(self, counter: Tensor) -> Arrival:
        """`counter` counts the bytes that come from each peer."""
        shares, sent, received = (
            self._cross_in_graph() if self._runtime.capturing() else self._wait()
        )
        parts = shares.received(counter)
        sides = Side.of(sent, shares.sent_starts), Side.of(received, [p.starts for p in parts])
        bounds = sides[1].totals
        if self._runtime.spare_bytes:
            reserved = [len(sent) * room for room in self._capacities.reserved(self.sizing)]
            bounds = list(map(max, bounds, reserved))
        self._capacities.add_lookup(self.sizing)
        keys = list(map(self._kernels.receive_keys, parts, bounds))
        return Arrival(self._slots, *sides, keys)

    def _wait(self) -> tuple[_Shares, NDArray[np.int32], NDArray[np.int32]]:
        """Every rank sees each sender's largest share, so all send again if one did not fit."""
        sealed = self._sealed
        while True:
            if self._flight is None:
                shares = self._cross(self._capacities.expected(self.sizing))
                ours, theirs = shares.headers().cpu().numpy()
            else:
                (shares, read_headers), self._flight = self._flight, None
                # Their error words may have been raised since. The rows bring new ones.
                with timed(self._kernels, sealed.wait_phase):
                    ours, theirs = read_headers()
            sealed.watchdog.check()  # An aborted call leaves rubbish.
            sealed.context.fault.check_peers()
            largest = theirs[:, 2::2].max(0)
            self._capacities.note(self.sizing, largest.tolist())
            if (largest <= shares.capacities).all():
                return shares, ours[:, 1::2], theirs[:, 1::2]

    def _cross_in_graph(self) -> tuple[_Shares, NDArray[np.int32], NDArray[np.int32]]:
        shares = self._cross(self._capacities.for_graph(self.sizing))
        for slots, starts in zip(self._slots, shares.sent_starts, strict=True):
            slots.masked_fill_(starts[-1] == 0, MISSING)
        room = np.tile(np.array(shares.capacities, np.int32), (self._sealed.ring.world_size, 1))
        return shares, room, room
