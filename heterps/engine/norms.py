"""The norms of summed gradients, through which torch's clipping and GradScaler scale them."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from heterps.engine.engine import Engine
from heterps.engine.router import Router
from heterps.engine.sums import Sums
from heterps.table.group import TableGroup

Members = dict[TableGroup, Tensor | None]
"""For each group that has some of a set's tables: which, as a bool for each, or None for all."""


@dataclass(eq=False)
class TableSet:
    """Tables that the same modules look up, and that torch therefore sees as one parameter."""

    names: list[str]
    is_frozen: bool = False
    dtype: torch.dtype = torch.float32
    """That parameter's. Programs read it to learn what a model has been cast to."""


def members(engine: Engine, names: Collection[str]) -> Members:
    wanted, found = set(names), Members()
    for group in engine.groups:
        if any(chosen := [table.config.name in wanted for table in group.tables]):
            found[group] = None if all(chosen) else torch.tensor(chosen, device=engine.device)
    return found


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

    def fold(self) -> Tensor:
        """Multiplies the sums by their factors. Returns 1, or NaN if a factor is not finite."""
        factors = {table_set: self._factor(table_set) for table_set in self._parts}
        for table_set, factor in factors.items():
            shown = self.shown[table_set]
            # The rows that are finite stay so, since the others may yet be clamped or replaced.
            by = torch.where(factor.isfinite(), factor, shown[1:])
            for sums, chosen in self._parts[table_set]:
                sums.edit(functools.partial(Tensor.mul_, other=by), chosen)
            self._norms[table_set] = shown[:1].clone()
            shown.data[1:].fill_(1)  # It does not count as a scaling.
        is_finite = torch.cat(list(factors.values())).isfinite().all(0, keepdim=True)
        return torch.where(is_finite, 1.0, torch.nan).float()

    def step_factor(self) -> Tensor:
        """What an update is still to multiply all of the sums by."""
        return self._factor(*self._parts) if len(self._parts) == 1 else self.fold()
