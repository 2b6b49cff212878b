"""Counts and times an exchange on its device, so that nothing waits and replays count too."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.backend import Backend
from heterps.backend.exchange import Mover, Phase
from heterps.backend.operands import Distinct

_CARGO = ("keys", "pulled", "pushed")


@contextlib.contextmanager
def timed(mover: Mover, phase: Phase) -> Iterator[None]:
    """A barrier within the block takes its own wait out of the phase."""
    with mover.profiled(phase):
        mover.tick(Phase.IDLE)
        yield
        mover.tick(phase)


def seconds_by_phase(clock: Tensor) -> dict[str, float]:
    spent = clock.tolist()
    return {phase.name.lower(): spent[phase] / 1e9 for phase in Phase if phase is not Phase.IDLE}


class DedupTally:
    @torch.inference_mode(False)
    def __init__(self, backend: Backend) -> None:
        self._counts = backend.longs(2).zero_()
        self._before, self._after = self._counts.split(1)

    def add_given(self, keys: int) -> None:
        self._before += keys

    def add_distinct(self, distinct: Distinct) -> None:
        self._after += distinct.list.exact

    def read(self) -> dict[str, int]:
        return dict(
            zip(("keys_before_dedup", "keys_after_dedup"), self._counts.tolist(), strict=True)
        )


class ByteTally:
    """The bytes of the keys that came from each peer, and of the rows that moved for them."""

    @torch.inference_mode(False)
    def __init__(self, backend: Backend, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._counts = backend.longs(len(_CARGO) * len(ranks)).zero_().view(len(_CARGO), -1)
        self.keys, self.pulled, self.pushed = self._counts

    def read(self) -> dict[int, dict[str, Any]]:
        return {
            rank: dict(zip(_CARGO, counts, strict=True))
            for rank, counts in zip(self._ranks, self._counts.T.tolist(), strict=True)
        }


def total_bytes(by_rank: Sequence[dict[int, dict[str, int]]]) -> dict[str, int]:
    return {kind: sum(its[kind] for hop in by_rank for its in hop.values()) for kind in _CARGO}
