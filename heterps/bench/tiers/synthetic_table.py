"""One table whose built values follow from its keys, so that checking it needs no copy of it."""

from collections.abc import Iterable

import torch
from torch import Tensor

import heterps
from heterps.bench.timing import require_same
from heterps.bench.workloads import scramble

DIM = 128
ROW_BYTES = 4 * DIM

_BUILT_AT_ONCE = {"cuda": 2**17, "cpu": 2**12}
_CHECKED = 2**12


def _values(numbers: Tensor) -> Tensor:
    columns = torch.arange(DIM, device=numbers.device)
    return (numbers % 65521 / 65521)[:, None] + columns / DIM


class SyntheticTable:
    """Its rows are numbered, and a row's key is its number scrambled."""

    def __init__(self, device: torch.device, storage: heterps.Storage | None) -> None:
        self.module = heterps.Embedding(DIM, name="t", device=device, storage=storage)
        self._optimizer, self._device = heterps.Optimizer(self.module), device

    def build(self, rows: int) -> None:
        step = _BUILT_AT_ONCE[self._device.type]
        for start in range(0, rows, step):
            self._assign(torch.arange(start, min(start + step, rows), device=self._device))

    def _assign(self, numbers: Tensor) -> None:
        self.module.comm.build_ps("t", scramble(numbers), _values(numbers))

    def train(self, batches: Iterable[Tensor]) -> None:
        """Each batch is row numbers."""
        for keys in map(scramble, batches):
            out = self.module(keys)
            out.backward(out.detach())
            self._optimizer.step()
        self.module.comm.size("t")  # It waits for the device.

    def tiers(self) -> dict[str, dict[str, int]]:
        tiers: dict[str, dict[str, int]] = self.module.comm.stats()["tiers"]
        return tiers

    def check(self, rows: int, batches: list[Tensor]) -> None:
        """Compares some trained rows, and some of all, with those of a table with no budget."""
        trained = torch.cat([batch[: _CHECKED // len(batches) + 1] for batch in batches])
        spread = torch.linspace(0, rows - 1, _CHECKED, dtype=torch.float64, device=self._device)
        chosen = torch.cat((trained, spread.long())).unique()
        twin = SyntheticTable(self._device, None)
        twin._assign(chosen)
        twin.train(batch[torch.isin(batch, chosen)] for batch in batches)
        found, expected = (
            table.module.comm.find("t", scramble(chosen))[0] for table in (self, twin)
        )
        require_same("the tiered table's rows", found, expected)
        require_same("its size", torch.tensor(self.module.comm.size("t")), torch.tensor(rows))
