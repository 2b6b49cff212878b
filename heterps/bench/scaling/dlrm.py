"""DLRM's dense half (Naumov et al., 2019), under DistributedDataParallel."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from heterps.bench.dlrm import NUMBERS, Network
from heterps.bench.timing import BATCHES, WrongAnswerError
from heterps.bench.workloads import Workload

_BOTTOM, _LR = (64,), 0.01


class Dlrm:
    """The numbers and the labels are random."""

    def __init__(
        self,
        workload: Workload,
        hidden: Sequence[int],
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            network = Network(len(workload.features), workload.dim, _BOTTOM, hidden).to(device)
        self._group, self._network = group, DistributedDataParallel(network, process_group=group)
        self._network.broadcast_buffers = False
        self.optimizer: torch.optim.Optimizer | None = torch.optim.SGD(network.parameters(), _LR)
        generator = torch.Generator(device).manual_seed(2**31 + group.rank())
        shape = BATCHES, workload.batch
        self._numbers = torch.rand(*shape, NUMBERS, generator=generator, device=device)
        self._labels = torch.rand(shape, generator=generator, device=device).round_()
        self._first_weights = self._weights()

    def backward(self, pooled: Tensor, batch: int) -> None:
        logits = self._network(pooled, self._numbers[batch])
        torch.nn.functional.binary_cross_entropy_with_logits(logits, self._labels[batch]).backward()

    def _weights(self) -> Tensor:
        return torch.nn.utils.parameters_to_vector(self._network.parameters()).detach()

    def check(self) -> None:
        """After a step. All ranks call it."""
        own, largest = self._weights(), self._weights()
        dist.all_reduce(largest, dist.ReduceOp.MAX, self._group)
        if torch.equal(own, self._first_weights) or not torch.equal(own, largest):
            raise WrongAnswerError("the dense weights should have moved alike on all ranks")
