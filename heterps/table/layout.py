"""A row's columns. Growth and saving move them without knowing what they mean."""

from dataclasses import dataclass

import torch

from heterps.backend.operands import ELEMENTS, RowFormat
from heterps.backend.structs import COLUMNS
from heterps.table.config import TableConfig


@dataclass(frozen=True)
class Column:
    name: str
    dtype: torch.dtype
    width: int

    @property
    def bytes(self) -> int:
        return self.width * self.dtype.itemsize


@dataclass(frozen=True)
class RowLayout:
    """Tables with equal layouts can share a store."""

    format: RowFormat
    columns: tuple[Column, ...]

    @staticmethod
    def of(config: TableConfig) -> "RowLayout":
        rule = config.rule
        shapes = (
            (config.dtype, config.dim),
            (torch.float32, rule._state_per_element * config.dim),
            (torch.float32, rule._state_per_row),
        )
        columns = (Column(name, *shape) for name, shape in zip(COLUMNS, shapes, strict=True))
        return RowLayout(
            RowFormat(config.dim, ELEMENTS[config.dtype], type(rule).__name__),
            tuple(column for column in columns if column.width),
        )

    @property
    def row_bytes(self) -> int:
        return sum(column.bytes for column in self.columns)
