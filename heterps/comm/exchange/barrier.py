"""A barrier that a node's devices pass by themselves, and the trial that must come before it."""

import enum
from collections.abc import Sequence

import torch

from heterps.backend import Backend
from heterps.backend.exchange import Mover, Phase
from heterps.backend.structs import LATE, OUT_OF_STEP, FaultWord, pack_words
from heterps.comm.exchange.local_storage import LocalStorage, Window
from heterps.comm.job.board import Board
from heterps.comm.job.watch import Watch
from heterps.errors import BackendError, PeerError


class Errand(enum.IntEnum):
    """What a barrier belongs to. A device reports it with a missed deadline."""

    PULL = 0
    PUSH = 1
    NORM = 2
    ALL_REDUCE = 3
    ALL_REDUCE_RMS_NORM = 4


def lose_peer(watch: Watch, fault: FaultWord) -> PeerError:
    """The error for a fatal fault."""
    name = Errand(fault.operation).name.lower()
    dense = fault.operation >= Errand.ALL_REDUCE
    barrier = f"a barrier of {name}()" if dense else f"a barrier of a {name}"
    if fault.code == LATE:
        # On a GPU, the call that finds the fault may come after the one that had it.
        found = f", as found during {watch.operation}" if watch.operation and not dense else ""
        return watch.fail(f"rank {fault.rank} did not reach {barrier} {watch.overdue()}{found}")
    if fault.code == OUT_OF_STEP:
        how = "with another size, dtype, op or buffer" if dense else "in another call or graph"
        return watch.fail(f"rank {fault.rank} reached {barrier} {how}")
    during = f"{name}()" if dense else watch.operation
    return watch.fail(f"rank {fault.rank} has given up after an error, during {during}")


class Barrier:
    @torch.inference_mode(False)
    def __init__(
        self, backend: Backend, mover: Mover, signals: Window, ranks: Sequence[int], own: int
    ) -> None:
        """`signals` has two zeroed words for each rank."""
        self._mover, self._signals = mover, signals
        self._ranks = backend.constant(pack_words(ranks))
        self.round = backend.longs(1).zero_()
        addresses = (signals.addresses.data_ptr(), self._ranks.data_ptr())
        self._words = (*addresses, len(ranks), own, self.round.data_ptr())

    def __call__(self, call: int, errand: Errand, seconds: float) -> None:
        """Waits for the linked ranks, whose `call` must be the same. The host goes on at once."""
        with self._mover.profiled(Phase.INNER_BARRIER):
            self._mover.barrier(self._words, call, errand, seconds)


def try_peer_memory(backend: Backend, mover: Mover, storage: LocalStorage, board: Board) -> None:
    """Has a kernel write to each linked peer, and read from it. Raises BackendError if in vain.

    It does not spin, so memory that drops writes costs no time.
    """
    count, own = len(board.ranks), board.own
    window = storage.window("trial", 16 * count)
    linked = [peer for peer, block in enumerate(window.blocks) if block is not None]
    for block in filter(None, window.blocks):
        backend.upload(block.address + 8 * own, pack_words([own + 1]))
    backend.upload(window.address + 8 * (count + own), pack_words([own + 1]))
    backend.runtime.synchronize()
    board.swap(b"")
    written = window.floats.view(torch.int64)[:count].tolist()
    read = mover.largest(window.addresses, 2 * count)[count:].tolist()
    board.swap(b"")
    for peer in linked:
        if written[peer] != peer + 1:
            raise BackendError(f"a write by rank {board.ranks[peer]} did not arrive")
        if read[peer] != peer + 1:
            raise BackendError(f"a read from rank {board.ranks[peer]} gave the wrong value")
