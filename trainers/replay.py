"""Makes training steps from a CUDA graph, although each batch has another number of keys.

The graph's batch has room for more keys than a real one. The rest belong to one more feature, which
no table lists, and which a lookup therefore passes over.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

import heterps

from .feeding.batches import Batch

# No column has this name, since names are trimmed.
_FILLER = " filler"
# A batch that outgrows the room costs a new capture, and unused room costs a little in each step.
_HEADROOM = 1 / 16
_LEAST_HEADROOM = 256


class Replay:
    """Steps on batches of one size.

    Attributes:
        captures, replays: How often each has been made.
    """

    def __init__(self, optimizer: heterps.Optimizer) -> None:
        self._optimizer = optimizer
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static: Batch | None = None
        self._stream: torch.cuda.Stream | None = None
        self.captures = self.replays = 0

    def run(self, step: Callable[[Batch], None], batch: Batch) -> None:
        """Does what `step(batch)` would, to the bit. `step` must be the same each time."""
        static, keys = self._static, len(batch.features.values())
        if self._graph is None or static is None or keys > len(static.features.values()):
            with torch.cuda.device(batch.labels.device):
                self._capture(step, batch)
            return
        _fill(static, batch)
        self._optimizer.prepare_replay()
        self._graph.replay()
        self.replays += 1

    def _capture(self, step: Callable[[Batch], None], batch: Batch) -> None:
        current = torch.cuda.current_stream()
        current.synchronize()  # The old graph's memory may still be in use.
        self._graph, self._static = None, _with_room(batch)
        self._stream = side = self._stream or torch.cuda.Stream()
        _fill(self._static, batch)
        side.wait_stream(current)
        with torch.cuda.stream(side):
            # The real step. It also makes all that is made only once.
            step(_balanced(self._static))
        current.wait_stream(side)

        graph = torch.cuda.CUDAGraph()
        self._set_capturable(True)
        try:
            # The threads that gather batches go on pinning memory meanwhile.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                step(_balanced(self._static))
        finally:
            self._set_capturable(False)
        self._graph, self.captures = graph, self.captures + 1

    def _set_capturable(self, capturable: bool) -> None:
        """It changes nothing in a fused Adam, but torch wants it for a capture, and only then."""
        for group in self._optimizer.param_groups:
            if "name" not in group:
                group["capturable"] = capturable


def _with_room(batch: Batch) -> Batch:
    bags = batch.features
    keys, weights = bags.values(), bags.weights_or_none()
    room = len(keys) + max(int(_HEADROOM * len(keys)), _LEAST_HEADROOM)
    features = heterps.SparseBatch(
        [*bags.keys(), _FILLER],
        keys.new_zeros(room),
        bags.lengths().new_zeros(len(bags.lengths()) + batch.total),
        None if weights is None else weights.new_zeros(room),
    )
    numbers, labels = torch.empty_like(batch.numbers), torch.empty_like(batch.labels)
    return replace(batch, features=features, numbers=numbers, labels=labels)


def _tensors(batch: Batch) -> list[torch.Tensor]:
    bags = batch.features
    tensors = [bags.values(), bags.lengths(), bags.weights_or_none(), batch.numbers, batch.labels]
    return [tensor for tensor in tensors if tensor is not None]


def _fill(static: Batch, batch: Batch) -> None:
    """After each call into torch, this thread may wait for the readers to let go of the GIL."""
    sources = _tensors(batch)
    targets = [
        target if target.shape == source.shape else target[: source.shape[0]]
        for target, source in zip(_tensors(static), sources, strict=True)
    ]
    torch._foreach_copy_(targets, sources)


def _balanced(static: Batch) -> Batch:
    """Spreads the unused keys evenly over the filler's bags."""
    lengths, samples = static.features.lengths(), static.total
    unused = len(static.features.values()) - lengths[:-samples].sum()
    lengths[-samples:] = (unused + torch.arange(samples, device=lengths.device)) // samples
    return static
