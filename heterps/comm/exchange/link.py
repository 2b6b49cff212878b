"""One hop of the exchange, whatever carries it, and its counters.

Lists have an entry for each table group, or for each channel. Counts and times are kept on the
device, so that nothing waits for them and replays count too.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.exchange_ops import PACKET_BYTES, ExchangeKernels, Phase
from heterps.backend.operands import KeyList, Segments, Source
from heterps.comm.exchange.capacities import Sizing
from heterps.comm.exchange.local_storage import LocalStorage
from heterps.comm.job.communicator import Communicator
from heterps.comm.job.topology import Hop
from heterps.table.context import Fault

_BYTE_KINDS = ("keys", "pulled", "pushed")

Writer = Callable[[Tensor, Tensor], None]
"""Given each key's slot and a matrix, it writes each key's row at its slot."""


class LinkContext(NamedTuple):
    """What one rank's links share."""

    communicator: Communicator
    backend: Backend
    kernels: ExchangeKernels
    fault: Fault
    storage: LocalStorage


class Channel(NamedTuple):
    """Rows of `dim` floats, one for each key of the table group at index `group`."""

    group: int
    dim: int
    counts: bool = False
    """They go beside the vectors or gradients, and are never compressed."""


class Terms(NamedTuple):
    """Unique keys, and for each the rows of `matrix` that add up to its sum."""

    keys: KeyList
    segments: Segments
    matrix: Tensor


class LinkHandle(ABC):
    """What `send_keys` returns. It moves rows along the hop that those keys took, either way."""

    slots: list[Tensor]
    """Each sent key's slot."""
    received: list[KeyList]
    """In order of the sender's rank, and then in the order in which it had them."""
    node_bounds: list[int] | None = None
    """A bound on the keys that all of the node's ranks received together, if one is known."""
    capacities: list[int] | None = None
    """The most keys that a graph's replays can send to one peer, if this hop limits that."""

    @abstractmethod
    def return_rows(self, channels: Sequence[Channel], sources: Sequence[Source]) -> list[Tensor]:
        """Answers each received key with a row. Returns the answers to the sent keys, by slot.

        They are valid until the link is next used.
        """

    @abstractmethod
    def send_rows(
        self,
        channels: Sequence[Channel],
        writers: Sequence[Writer],
        segmented: Sequence[tuple[KeyList, Segments]],
        exact: bool,
    ) -> list[Terms]:
        """Sends a row for each sent key. The terms are valid until `release`.

        `segmented` has each table group's unique received keys, and their segments.
        """

    @abstractmethod
    def release(self) -> None: ...


class Link(ABC):
    transport: str

    @torch.inference_mode(False)
    def __init__(self, context: LinkContext, hop: Hop, ranks: Sequence[int]) -> None:
        self.context, self.between_nodes, self.ranks = context, hop.between_nodes, ranks
        self.own = ranks.index(context.communicator.rank)
        part_of = {rank: part for part, rank in enumerate(ranks)}
        parts = [part_of[target] for target in hop.targets]
        self.part_by_owner = torch.tensor(parts, dtype=torch.int32, device=context.backend.device)
        self.bytes, self.dedup = ByteCounter(context.backend, ranks), DedupCounter(context.backend)

    @abstractmethod
    def send_keys(
        self,
        lists: Sequence[KeyList],
        channels: Sequence[Channel],
        node_bounds: list[int] | None,
        sizing: Sizing,
    ) -> LinkHandle:
        """Hands each unique key to the next rank on its path.

        `channels` are the widest that will follow, and `node_bounds` is the previous hop's.
        """

    @abstractmethod
    def largest(self, words: Tensor) -> Tensor:
        """For each of some int64 that are not negative, the largest among this hop's peers."""

    def stats(self) -> dict[str, Any]:
        by_rank = self.bytes.read()
        received = sum(counts["keys"] for counts in by_rank.values()) // PACKET_BYTES
        del by_rank[self.ranks[self.own]]
        return {
            "between_nodes": self.between_nodes,
            "transport": self.transport,
            **self.dedup.read(),
            "keys_before_dedup": received,
            "bytes_by_rank": by_rank,
        }


@contextlib.contextmanager
def timed(kernels: ExchangeKernels, phase: Phase) -> Iterator[None]:
    """A barrier within the block takes its own wait out of the phase."""
    with kernels.profiled(phase):
        kernels.tick(Phase.IDLE)
        yield
        kernels.tick(phase)


def seconds_by_phase(clock: Tensor) -> dict[str, float]:
    spent = clock.tolist()
    return {phase.name.lower(): spent[phase] / 1e9 for phase in Phase if phase is not Phase.IDLE}


class DedupCounter:
    @torch.inference_mode(False)
    def __init__(self, backend: Backend) -> None:
        self._capturing, self._given = backend.runtime.capturing, 0
        self._replayed, self.unique = backend.longs(2).zero_().split(1)

    def add_given(self, keys: int) -> None:
        if self._capturing():
            self._replayed += keys
        else:
            self._given += keys

    def read(self) -> dict[str, int]:
        given = self._given + int(self._replayed)
        return {"keys_before_dedup": given, "keys_after_dedup": int(self.unique)}


class ByteCounter:
    """The bytes of the keys that came from each peer, and of the rows that moved for them."""

    @torch.inference_mode(False)
    def __init__(self, backend: Backend, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._counts = (
            backend.longs(len(_BYTE_KINDS) * len(ranks)).zero_().view(len(_BYTE_KINDS), -1)
        )
        self.keys, self.pulled, self.pushed = self._counts

    def read(self) -> dict[int, dict[str, Any]]:
        return {
            rank: dict(zip(_BYTE_KINDS, counts, strict=True))
            for rank, counts in zip(self._ranks, self._counts.T.tolist(), strict=True)
        }


def total_bytes(by_rank: Sequence[dict[int, dict[str, int]]]) -> dict[str, int]:
    return {
        kind: sum(peer[kind] for hop in by_rank for peer in hop.values()) for kind in _BYTE_KINDS
    }
