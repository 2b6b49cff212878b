"""Sums through NCCL, or whichever library the group has, with a deadline in replays too."""

from torch import Tensor

from heterps.backend import Backend
from heterps.backend.runtime import Mirror
from heterps.backend.structs import pack_words
from heterps.comm.job.communicator import Communicator
from heterps.comm.job.ring import Ring
from heterps.comm.job.watch import Pulse

_ENTERING, _LEAVING = pack_words([1, 1]), pack_words([1, 0])


class Library:
    def __init__(self, communicator: Communicator, ring: Ring, backend: Backend) -> None:
        self._watch, self._ring, self._backend = communicator._watch, ring, backend
        self._pulse: Mirror = backend.runtime.mirror(2)
        self._followed = False

    def all_reduce(self, tensor: Tensor) -> None:
        if self._ring.world_size == 1:
            return
        if not self._backend.runtime.capturing():
            self._ring.all_reduce(tensor)
            return
        # The host knows nothing of a replay, so the device tells it when it is in the collective.
        if not self._followed:
            what = f"{self._ring._suspects()} did not finish all_reduce() in a replayed graph"
            self._watch.follow(Pulse(self._pulse.words, what))
            self._followed = True
        self._backend.upload(self._pulse.address, _ENTERING)
        self._ring.all_reduce(tensor)
        self._backend.upload(self._pulse.address, _LEAVING)
