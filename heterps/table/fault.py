"""The error word, for faults that only the device can see."""

import torch

from heterps.backend import Backend
from heterps.backend.structs import BAD_LENGTHS
from heterps.errors import BatchError, CapacityError


class Fault:
    """While the word is set, no kernel writes to the tables that share it."""

    @torch.inference_mode(False)
    def __init__(self, backend: Backend) -> None:
        self._runtime = backend.runtime
        self._word = backend.longs(1).zero_()
        self._mirror = backend.runtime.mirror(1)
        self.words = (self._word.data_ptr(), self._mirror.address)
        self.raised = 0

    def check(self, wait: bool = False) -> None:
        """Raises a fault that the device has reached, and clears it."""
        if wait:
            self._runtime.synchronize()
        if not self._mirror.words[0] or self._runtime.capturing():
            return
        self._runtime.synchronize()
        code, self._mirror.words[0] = self._mirror.words[0], 0
        self._word.zero_()
        self.raised += 1
        if code == BAD_LENGTHS:
            raise BatchError(
                "a batch's lengths were negative, or did not add up to its number of keys; give "
                "each bag's count of keys. The tables have not changed since that batch"
            )
        raise CapacityError(
            "a replayed graph found no room for a new key; call Optimizer.prepare_replay() before "
            "each replay, or reserve rows with comm.reserve(). The tables have taken no step since"
        )
