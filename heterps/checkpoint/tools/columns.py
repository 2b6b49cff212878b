"""The columns of a saved table's parts, and what their cells mean."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from heterps.backend.structs import MAX_DIM
from heterps.checkpoint.files import PIECE_BYTES, damaged, unknown
from heterps.checkpoint.manifest import NAME, Content, Part, SavedTable
from heterps.checkpoint.reader import Checkpoint, Columns
from heterps.checkpoint.tensors import Shape
from heterps.table import ctr, rules

Layout = dict[str, Shape]
"""The shape of one key's cells in each column."""

_NO_RULE = rules.RuleKernel("", (), (), ())


def rule_of(table: SavedTable) -> rules.Rule | None:
    return None if table.rule is None else rules.described(table.rule)


def width_of(table: SavedTable) -> int:
    return table.dim + isinstance(rule_of(table), rules.Ctr)


def check_table(table: SavedTable) -> None:
    """Raises ValueError or TypeError unless a model could hold it."""
    is_ctr = isinstance(rule_of(table), rules.Ctr)
    if not table.name:
        raise ValueError("its name is empty")
    if not 1 <= table.dim <= MAX_DIM + (table.rule is None):  # A Ctr row's vector has one more.
        raise ValueError(f"its dim is {table.dim:,}, and must be from 1 to {MAX_DIM}")
    if is_ctr and table.dtype != "float32":
        raise ValueError(f"a Ctr table cannot be {table.dtype}")


def check_tables(checkpoint: Checkpoint) -> None:
    for table in checkpoint.manifest.tables:
        try:
            check_table(table)
        except (ValueError, TypeError, OverflowError) as error:
            problem = f"has a bad table {table.name!r}: {error}"
            raise unknown(checkpoint.path / NAME, problem) from None


def layout_of(table: SavedTable, content: Content, usage: bool) -> Layout:
    """`usage` says whether the table's rows have that column."""
    layout = {"keys": Shape(torch.int64, ())}
    if content == "rows":
        rule, width = rule_of(table), width_of(table)
        _, of_element, of_row, _ = rules.kernel_of(rule) if rule else _NO_RULE
        layout |= {
            "vector": Shape(getattr(torch, table.dtype), (width,)),
            "element_state": Shape(torch.float32, (len(of_element) * width,)),
            "row_state": Shape(torch.float32, (len(of_row),)),
            "clicks": Shape(torch.float64, (2 * isinstance(rule, rules.Ctr),)),
        }
    if content == "waiting" or (content == "rows" and usage):
        layout["usage"] = Shape(torch.int32, (2,))
    return {name: shape for name, shape in layout.items() if shape.bytes}


def layout_in(columns: Mapping[str, Tensor]) -> Layout:
    return {name: Shape(column.dtype, tuple(column.shape[1:])) for name, column in columns.items()}


def rows_in_a_piece(layout: Layout) -> int:
    return max(1, PIECE_BYTES // sum(shape.bytes for shape in layout.values()))


def read_part(checkpoint: Checkpoint, table: SavedTable, part: Part) -> Columns:
    """The part's mapped columns, which fit the table, less the marks that deltas go by."""
    columns = checkpoint.mapped(part)
    columns.pop("changed", None)
    found, expected = layout_in(columns), layout_of(table, part.content, "usage" in columns)
    for name in sorted(found | expected):
        if found.get(name) != expected.get(name):
            raise (damaged if name in expected else unknown)(
                checkpoint.folder / part.file.name,
                f"has {found.get(name, 'nothing')} as a key's {name!r}, where table "
                f"{table.name!r} has {expected.get(name, 'nothing')}",
            )
    return columns


def first_not_finite(columns: Mapping[str, Tensor]) -> tuple[str, int] | None:
    """The column and the row."""
    for name, cells in columns.items():
        if cells.is_floating_point() and not (finite := cells.isfinite()).all():
            return name, int(finite.all(1).byte().argmin())
    return None


def _numbers(cells: Tensor) -> list[float]:
    """With the fewest digits that tell them from their neighbours in float32 or float64."""
    if not cells.is_floating_point() or cells.dtype == torch.float64:
        return cells.tolist()
    return [float(str(cell)) for cell in cells.float().numpy()]


def by_name(table: SavedTable, cells: Mapping[str, Tensor]) -> dict[str, Any]:
    """One key's cells, under the names that the rules' formulas use."""
    rule, named = rule_of(table), dict[str, Any]()
    _, of_element, of_row, _ = rules.kernel_of(rule) if rule else _NO_RULE
    scalars = {"clicks": ("show", "click"), "row_state": of_row, "usage": ("last_step", "count")}
    if "vector" in cells:
        named["vector"] = _numbers(cells["vector"])
    if "element_state" in cells:
        runs = cells["element_state"].chunk(len(of_element))
        named.update(zip(of_element, map(_numbers, runs), strict=True))
    for column, names in scalars.items():
        if column in cells:
            named.update(zip(names, _numbers(cells[column]), strict=True))
    if isinstance(rule, rules.Ctr) and "clicks" in cells:
        named["score"] = float(ctr.score(rule, cells["clicks"][None]))
    return named
