"""Collectives whose data carries the error word, so that all ranks stop before the same update.

The host cannot send that word: it runs ahead, and does not know of a barrier that was missed.
"""

import contextlib
import functools
from collections.abc import Iterator

from torch import Tensor

from heterps.backend.exchange_ops import Phase
from heterps.backend.runtime import Stream
from heterps.comm.exchange.link import LinkContext, timed
from heterps.comm.exchange.replay_watch import ReplayWatch
from heterps.comm.job.communicator import job_of
from heterps.comm.job.ring import Ring

ERROR_BYTES = 4


class SealedRing:
    """`error_words` has the address of the word in each peer's share."""

    def __init__(self, context: LinkContext, ring: Ring, between_nodes: bool) -> None:
        self.context, self.ring, self._rank = context, ring, context.communicator.rank
        self.watchdog = job_of(context.communicator).watchdog
        self._replays = ReplayWatch(self.watchdog, context.backend, ring, "the tables' exchange")
        self.data_phase = Phase.ALL_TO_ALL if between_nodes else Phase.INNER_EXCHANGE
        self.wait_phase = Phase.NODE_BARRIER if between_nodes else Phase.INNER_BARRIER
        """Of a hop's first call, in which its ranks wait for each other."""

    @functools.cached_property
    def stream(self) -> Stream:
        """For calls that run beside the caller's work."""
        return self.context.backend.runtime.stream()

    def seal(self, error_words: Tensor) -> None:
        self.context.kernels.seal(error_words, self._rank, opening=False)

    @contextlib.contextmanager
    def arriving(self, phase: Phase, error_words: Tensor) -> Iterator[None]:
        """Times the wait for a collective, and then takes on any fault that came with it."""
        with timed(self.context.kernels, phase), self._replays.watched():
            yield
        self.context.kernels.seal(error_words, self._rank, opening=True)
        self.context.fault.check_peers()
