"""The save that is being written while training goes on, and what must follow its commit."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

import heterps


class PendingSave:
    """Holds at most one, and is true while it does. All ranks call its methods together."""

    def __init__(self) -> None:
        self._future: Future[None] | None = None

    def __bool__(self) -> bool:
        return self._future is not None

    def start(self, save: Future[None], on_commit: Callable[[], None] = lambda: None) -> None:
        """Takes a new save's future, after a `wait`. Another thread will call `on_commit`."""

        def finish() -> None:
            save.result()
            on_commit()

        # A callback of `save` would not do: `save.result()` does not wait for those.
        executor = ThreadPoolExecutor(1, "heterps-pending-save")
        self._future = executor.submit(finish)
        executor.shutdown(wait=False)

    def poll(self, communicator: heterps.Communicator) -> None:
        """As `wait`, if the save has ended on all ranks. So they raise at the same step."""
        if self._future is not None:
            is_running = torch.tensor([int(not self._future.done())])
            if not communicator.all_reduce(is_running):
                self.wait()

    def wait(self) -> None:
        """Returns once `on_commit` has, or raises the save's error. It needs no other rank."""
        future, self._future = self._future, None
        if future is not None:
            future.result()
