"""The norms of summed gradients, through which torch's clipping and GradScaler scale them."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from heterps.engine.router import Router
from heterps.engine.sums import Sums
from heterps.engine.table_set import Members, TableSet
from heterps.table.group import TableGroup


class Norms:
    """All ranks construct it together.

    Attributes:
        shown: For each set, its L2 norm and then 1, as float32. The norm is not finite exactly
            when the gradients are not. Whatever both are multiplied by, the gradients will be.
    """

    @torch.inference_mode(False)
    def __init__(
        self, router: Router, sums: Mapping[TableGroup, Sums], sets: Mapping[TableSet, Members]
    ) -> None:
        self._parts: dict[TableSet, list[tuple[Sums, Tensor | None]]] = {}
        self._norms: dict[TableSet, Tensor] = {}
        for table_set, groups in sets.items():
            if parts := [(sums[g], chosen) for g, chosen in groups.items() if g in sums]:
                squares = torch.stack([own.sum_of_squares(chosen) for own, chosen in parts]).sum(0)
                self._parts[table_set] = parts
                self._norms[table_set] = router.gather(squares).sum(0, keepdim=True).sqrt().float()
        self.shown = {each: pad(norm, (0, 1), value=1.0) for each, norm in self._norms.items()}

    def _factor(self, table_set: TableSet) -> Tensor:
        norm, shown = self._norms[table_set], self.shown[table_set]
        # Clipping by a norm that is not finite gives NaN, which skips the step. Reading does not.
        usable = (norm.isfinite() | (shown._version != 0)) & (norm != 0)
        return torch.where(usable, shown[:1] / norm, 1.0)

    def fold(self) -> list[Tensor]:
        """Multiplies the sums by their sets' factors, and returns those."""
        factors = list(map(self._factor, self._parts))
        for (table_set, parts), factor in zip(self._parts.items(), factors, strict=True):
            # The rows that are finite stay so, since the others may yet be clamped or replaced.
            by = torch.where(factor.isfinite(), factor, self.shown[table_set][1:])
            for sums, chosen in parts:
                sums.edit(functools.partial(Tensor.mul_, other=by), chosen)
        return factors

    def step_factor(self) -> Tensor:
        """What an update is still to multiply all of the sums by. NaN skips it."""
        if len(self._parts) == 1:
            return self._factor(*self._parts)
        is_finite = torch.cat(self.fold()).isfinite().all(0, keepdim=True)
        for table_set, shown in self.shown.items():  # A step that fails may be made again.
            self._norms[table_set] = shown[:1].clone()
            shown.data[1:].fill_(1)  # It does not count as a scaling.
        return torch.where(is_finite, 1.0, torch.nan).float()
