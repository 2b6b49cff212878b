"""The error word, for faults that only the device can see."""

from collections.abc import Callable

import torch

from heterps.backend import Backend
from heterps.backend.structs import BAD_LENGTHS, LATE, FaultWord
from heterps.errors import BatchError, CapacityError, Error


class Fault:
    """While the word is set, no kernel writes to the tables that share it."""

    # Only an exchange has fatal faults, and it sets these.
    lose_peer: Callable[[FaultWord], Error]
    knows_of_loss: Callable[[], bool]

    @torch.inference_mode(False)
    def __init__(self, backend: Backend) -> None:
        self._runtime = backend.runtime
        self.word = backend.longs(1).zero_()
        self._mirror = backend.runtime.mirror(1)
        self.words = (self.word.data_ptr(), self._mirror.address)
        self.raised = 0

    def check_peers(self) -> None:
        """As `check`, for a fatal fault alone. Any other must wait until all ranks can raise it."""
        if (word := int(self._mirror.words[0])) & LATE:
            raise self.lose_peer(FaultWord.unpack(word))

    def check(self, wait: bool = False) -> None:
        """Raises a fault that the device has reached, and clears it."""
        if wait:
            self._runtime.synchronize()
        if not self._mirror.words[0] or self._runtime.capturing():
            return
        self._runtime.synchronize()
        fault, self._mirror.words[0] = FaultWord.unpack(int(self._mirror.words[0])), 0
        self.word.zero_()
        self.raised += 1
        if fault.code >= LATE:
            if self.knows_of_loss():  # Then the rows must be readable.
                return
            raise self.lose_peer(fault)
        where = "" if fault.rank is None else f"on rank {fault.rank}, "
        if fault.code == BAD_LENGTHS:
            raise BatchError(
                f"{where}a batch's lengths were negative, or did not add up to its number of keys; "
                "give each bag's count of keys. The tables have not changed since that batch"
            )
        raise CapacityError(
            f"{where}a replayed graph found no room for a new key; call Optimizer.prepare_replay() "
            "before each replay. The tables have taken no step since"
        )
