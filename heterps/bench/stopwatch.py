"""Times a call that all ranks make together."""

import contextlib
import statistics
import threading
from collections.abc import Callable, Iterator

import torch

import heterps
from heterps.bench.timing import BATCHES, times_us

# A graph holds this many calls, so that the cost of starting it hardly counts.
_CALLS = 4 * BATCHES
_WARM_UP, _FEWEST, _MOST = 2, 3, 41
_PATIENCE_US = 200_000

_capturing = threading.Lock()


class Stopwatch:
    def __init__(self, communicator: heterps.Communicator, replay: bool) -> None:
        self._communicator, self._device, self.replay = communicator, communicator.device, replay

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._communicator.barrier()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Outside these blocks, no kernel waits for another rank."""
        self._synchronize()
        yield
        self._synchronize()

    def median_us(self, call: Callable[[int], object]) -> float:
        """Of one call(batch), on the slowest rank."""
        calls = _CALLS if self.replay else BATCHES

        def run() -> None:
            for number in range(calls):
                call(number % BATCHES)

        if self.replay:
            self._synchronize()
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
            side = None if stream == torch.cuda.default_stream(self._device) else stream
            with _capturing, torch.cuda.graph(graph, None, side, "thread_local"):
                run()
        timed = graph.replay if self.replay else run
        count = int(_PATIENCE_US / self._slowest_us(timed, 0, 1))
        skipped = _WARM_UP if count > _FEWEST else 0
        return self._slowest_us(timed, skipped, min(max(count, _FEWEST), _MOST)) / calls

    def _slowest_us(self, run: Callable[[], object], skipped: int, count: int) -> float:
        with self.together():
            times = times_us(lambda _: run(), skipped + count, self._device)[skipped:]
        own = torch.tensor(statistics.median(times), device="cpu")
        return float(self._communicator.all_reduce(own, "max"))
