"""The tables that one proxy parameter stands for, and where they lie in the table groups."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from heterps.engine.engine import Engine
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


def runs_without(group: TableGroup, names: Collection[str]) -> Iterator[range]:
    """The group's other tables. Those that are frozen count no step, so that no row expires."""
    left_out = [at for at, table in enumerate(group.tables) if table.config.name in names]
    for before, after in itertools.pairwise([-1, *left_out, len(group.tables)]):
        if after > before + 1:
            yield range(before + 1, after)
