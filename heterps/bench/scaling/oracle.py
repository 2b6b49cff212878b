"""The answer that a step across ranks must give, by float64 arithmetic on some of the samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

import heterps
from heterps.bench.scaling.work import alone
from heterps.bench.timing import require_close
from heterps.bench.workloads import Workload, scramble

_SAMPLES = 512  # Of all ranks together, though each has at least one.
_TOLERANCE, _COMPRESSED_TOLERANCE = 1e-3, 3e-2


class Oracle:
    """Follows the rows that each rank's first samples use, through new tables' first step.

    All ranks make it, and call `update`, together.
    """

    def __init__(
        self,
        communicator: heterps.Communicator | None,
        workload: Workload,
        configs: Sequence[heterps.TableConfig],
        numbers: Tensor,
        compressed: bool = False,
    ) -> None:
        self._communicator, self._workload = communicator, workload
        self._ranks = 1 if communicator is None else communicator.world_size
        self._tolerance = _COMPRESSED_TOLERANCE if compressed else _TOLERANCE
        self._samples = min(max(_SAMPLES // self._ranks, 1), workload.batch)
        sizes = [workload.batch * length for length in workload.bag_lengths]
        self._bags = [feature.view(workload.batch, -1) for feature in numbers.split(sizes)]
        used = torch.cat([bags[: self._samples].flatten() for bags in self._bags]).cpu()
        used = used if communicator is None else communicator.all_gather(used)
        self._numbers = used.unique().to(numbers.device)
        self._rows = self._initial_rows(configs).double()

    def _initial_rows(self, configs: Sequence[heterps.TableConfig]) -> Tensor:
        """They depend on no rank. If there is one table, it holds all keys."""
        local = heterps.HeterComm(configs, device=self._numbers.device, group=alone())
        starts = [self._workload.table_rows(table).start for table in range(1, len(configs))]
        cuts = torch.searchsorted(self._numbers, self._numbers.new_tensor(starts)).tolist()
        parts = zip(configs, scramble(self._numbers).tensor_split(cuts), strict=True)
        rows = torch.cat([local.pull_sparse(config.name, keys) for config, keys in parts])
        local.close()
        return rows

    def _places(self, numbers: Tensor) -> Tensor:
        return torch.searchsorted(self._numbers, numbers).clamp_(max=len(self._numbers) - 1)

    def require(self, what: str, pooled: Tensor) -> None:
        expected = [self._rows[self._places(bags[: self._samples])].sum(1) for bags in self._bags]
        found = pooled.detach()[: self._samples]
        require_close(what, found, torch.cat(expected, 1), self._tolerance)

    def update(self, grad: Tensor) -> None:
        """`grad` is that of this rank's pooled rows."""
        rule, sums = self._workload.rule, torch.zeros_like(self._rows)
        assert isinstance(rule, heterps.rules.RowWiseAdagrad)
        for bags, grads in zip(self._bags, grad.split(self._workload.dim, 1), strict=True):
            places = self._places(bags)
            followed = self._numbers[places] == bags
            sums.index_add_(0, places[followed], grads[followed.nonzero()[:, 0]].double())
        if self._communicator is not None:
            sums = self._communicator.all_reduce(sums.cpu()).to(sums.device) / self._ranks
        self._rows -= rule.lr * sums / (sums.square().mean(1, keepdim=True).sqrt() + rule.eps)
