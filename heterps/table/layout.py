"""A row's columns. Growth and saving move them without knowing what they mean."""

import functools
from dataclasses import dataclass

import torch

from heterps.backend.operands import ELEMENTS, RowFormat, ceil_div
from heterps.backend.structs import MOVING_COLUMNS, constant
from heterps.table.config import ReadOnlyConfig, TableConfig, counts_clicks, vector_width
from heterps.table.quantize import CODE_BITS, RowDtype, packed_bytes
from heterps.table.rules import kernel_of


@dataclass(frozen=True)
class Column:
    name: str
    dtype: torch.dtype
    width: int
    rows_a_cell: int = 1

    @property
    def bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def bytes_for(self, rows: int) -> int:
        return ceil_div(rows, self.rows_a_cell) * self.bytes


# csrc/common/table_group.h says what these hold.
CLICKS = Column("clicks", torch.float64, 2)
USAGE = Column("usage", torch.int32, 2)
MARKS = Column("marks", torch.bool, 2)
CHANGED, SAVED = range(2)
OWNERS = Column("owners", torch.uint8, 1)
PLACES = Column("places", torch.int32, 1)
_FOR_EVICTION = (Column("keys", torch.int64, 1), OWNERS, Column("candidates", torch.int32, 1))


def owner_summary(tables: int) -> Column:
    return Column("owner_summary", torch.int32, tables, constant("kSummaryWordRows"))


def _vector_column(dtype: RowDtype, dim: int) -> tuple[Column, str]:
    """With the kernels' name for its element."""
    if isinstance(dtype, torch.dtype) and dtype in ELEMENTS:
        return Column("vector", dtype, dim), ELEMENTS[dtype]
    bits = CODE_BITS[dtype]
    return Column("vector", torch.uint8, packed_bytes(dim, bits)), f"Int{bits}"


@dataclass(frozen=True)
class RowLayout:
    """Tables with equal layouts can share a table group."""

    format: RowFormat
    columns: tuple[Column, ...]
    """Those that are saved."""
    gated: bool = False
    """Keys wait to be admitted."""
    has_unknown: bool = False
    """Each table has an unknown key. Their lookups take one more step, which others are spared."""

    @staticmethod
    def of(config: TableConfig) -> "RowLayout":
        kernel, width = kernel_of(config.rule), vector_width(config)
        has_unknown = config.unknown_key is not None
        if isinstance(config, ReadOnlyConfig):
            vector, element = _vector_column(config.row_dtype, width)
            clicks = [CLICKS] * counts_clicks(config)
            row = RowFormat(width, element, rule="")
            return RowLayout(row, (vector, *clicks), has_unknown=has_unknown)
        columns = [
            Column("vector", config.dtype, width),
            Column("element_state", torch.float32, len(kernel.element_state) * width),
            Column("row_state", torch.float32, len(kernel.row_state)),
            *[CLICKS] * counts_clicks(config),
            *[USAGE] * (config.ttl_steps is not None or config.max_rows is not None),
        ]
        return RowLayout(
            RowFormat(width, ELEMENTS[config.dtype], kernel.name),
            tuple(column for column in columns if column.width),
            gated=config.admit_after > 1,
            has_unknown=has_unknown,
        )

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)

    @functools.cached_property
    def bounded(self) -> bool:
        return USAGE in self.columns

    @property
    def has_policy(self) -> bool:
        return self.bounded or self.gated

    @functools.cached_property
    def counts_clicks(self) -> bool:
        return CLICKS in self.columns

    @functools.cached_property
    def counts_width(self) -> int:
        """The floats that go with a key's gradient: its occurrences, and then show and click."""
        return 3 if self.counts_clicks else int(self.has_policy)

    @functools.cached_property
    def moving(self) -> tuple[Column, ...]:
        """Those that go from tier to tier. The others stay with the index."""
        return tuple(column for column in self.columns if column.name in MOVING_COLUMNS)

    @property
    def looked_up(self) -> tuple[Column, ...]:
        return (self.columns[0], *[CLICKS] * self.counts_clicks)

    @property
    def bookkeeping(self) -> tuple[Column, ...]:
        return (MARKS, *_FOR_EVICTION) if self.bounded else (MARKS,)

    @property
    def row_bytes(self) -> int:
        return sum(column.bytes for column in self.columns)


WAITING = RowLayout(RowFormat(), (USAGE,))
