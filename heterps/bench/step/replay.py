"""Captures a step in a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Replayer:
    """Takes one real step on `examples`, and captures another. Then it is called as `step` is."""

    def __init__(
        self, step: Callable[..., Tensor], examples: Sequence[Tensor], prepare: Callable[[], object]
    ) -> None:
        self._step = step  # It keeps alive the tensors that the graph reads.
        self._inputs, self._prepare = [example.clone() for example in examples], prepare
        self._graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step(*self._inputs)
        with torch.cuda.graph(self._graph, stream=side):
            self._out = step(*self._inputs).detach()

    def __call__(self, *given: Tensor) -> Tensor:
        for static, tensor in zip(self._inputs, given, strict=True):
            static.copy_(tensor)
        self._prepare()
        self._graph.replay()
        return self._out
