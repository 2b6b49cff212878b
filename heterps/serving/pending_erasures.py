"""The keys that a writable server has erased, and that a training run's `latest` still holds."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np
import torch

from heterps.checkpoint.files import disk_errors
from heterps.checkpoint.tools.erase_keys import erase_keys
from heterps.errors import CheckpointError
from heterps.paths import AnyPath
from heterps.serving.fair_lock import FairLock
from heterps.serving.protocol import Array
from heterps.serving.requests import Write


class PendingErasures:
    """The write-ahead log is their only lasting record, and a save removes that up to its moment.
    So they leave `latest` first, and no more are taken until that moment.
    """

    def __init__(self, latest: AnyPath, lock: FairLock) -> None:
        self._latest, self._lock = latest, lock
        self._keys: dict[str, list[Array]] = defaultdict(list)
        self.pause: Future[None] | None = None
        """What an erase must wait for."""

    def add(self, erase: Write) -> None:
        self._keys[erase.table].append(erase.tensors["KEYS"].copy())

    @contextlib.contextmanager
    def carried_out(self, wait_for_log: Callable[[], None]) -> Iterator[None]:
        """A block in which none is pending. Other requests go on while `latest` is rewritten."""
        pause = Future[None]()
        try:
            with self._lock:
                self.pause = pause
                wait_for_log()
            if self._keys:
                self._rewrite()
                self._keys.clear()
            yield
        finally:
            self.pause = None
            pause.set_result(None)

    def _rewrite(self) -> None:
        keys = {name: torch.from_numpy(np.concatenate(some)) for name, some in self._keys.items()}
        try:
            with disk_errors("a save"):
                erase_keys(self._latest, keys)
        except CheckpointError as error:
            raise CheckpointError(
                f"the erased keys must first leave {self._latest}, but {error}. If that lasts, "
                "delete that checkpoint; a run then resumes from its best epoch"
            ) from error
