"""Writes a group's keys and rows as parts, with memory that does not grow with the group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.operands import Listing
from heterps.backend.tier_ops import copy_to_host
from heterps.checkpoint import files
from heterps.checkpoint.parts import PartWriter
from heterps.checkpoint.tensors import Shape
from heterps.table.group import TableGroup
from heterps.table.index import Listed
from heterps.table.layout import CHANGED, WAITING

# Keys that have been listed and wait for their table's part to fill, over all tables.
_MOST_LISTED = 2**21


class WriteSpec(NamedTuple):
    """What to write of one table."""

    number: int
    """Its place in the manifest."""
    listing: Listing
    tracked: bool
    """Also the marks of changed rows."""

    @property
    def removals(self) -> bool:
        return self.tracked or self.listing is Listing.CHANGED_ROWS


def write_group(
    writer: PartWriter, group: TableGroup, specs: Sequence[WriteSpec]
) -> Iterator[None]:
    """Yields after each part. `specs` has an entry for each of the group's tables."""
    for side in group.sides:
        part_rows = max(
            files.PIECE_BYTES // writer.memory_divisor // (8 + side.layout.row_bytes), 1
        )
        for listing in {spec.listing for spec in specs}:
            chosen = (
                rows for rows in side.index.scan(listing) if specs[rows.table].listing is listing
            )
            for listed in _in_parts(chosen, part_rows, writer.memory_divisor):
                _write_rows(writer, side, listed, specs[listed.table])
                yield
        for table, spec in enumerate(specs):
            if spec.removals:
                yield from _write_removals(writer, side, table, spec.number)


def _in_parts(found: Iterator[Listed], part_rows: int, memory_divisor: int) -> Iterator[Listed]:
    held: defaultdict[int, list[Listed]] = defaultdict(list)
    counts: defaultdict[int, int] = defaultdict(int)

    def release(table: int, whole_parts: bool) -> Iterator[Listed]:
        _, *columns = zip(*held.pop(table), strict=True)
        keys, rows = map(torch.cat, columns)
        end = len(keys) - (len(keys) % part_rows if whole_parts else 0)
        if counts.pop(table) > end:
            held[table], counts[table] = [Listed(table, keys[end:], rows[end:])], len(keys) - end
        for at in range(0, end, part_rows):
            yield Listed(table, keys[at : at + part_rows], rows[at : at + part_rows])

    for table, keys, rows in found:
        held[table].append(Listed(table, keys.clone(), rows.clone()))  # Not the scan's buffers.
        counts[table] += len(keys)
        if counts[table] >= part_rows:
            yield from release(table, whole_parts=True)
        if sum(counts.values()) > _MOST_LISTED // memory_divisor:
            yield from release(max(counts, key=counts.__getitem__), whole_parts=False)
    for table in list(held):
        yield from release(table, whole_parts=False)


def _write_rows(writer: PartWriter, side: TableGroup, listed: Listed, spec: WriteSpec) -> None:
    count, columns = len(listed.keys), side.layout.columns
    shapes = {"keys": Shape.of(listed.keys)}
    shapes |= {column.name: Shape(column.dtype, (count, column.width)) for column in columns}
    if spec.tracked:
        shapes["changed"] = Shape(torch.bool, (count,))

    def fill(part: dict[str, Tensor]) -> None:
        copy_to_host(listed.keys, part["keys"])
        side.tiers.gather_to_host(listed, {column: part[column.name] for column in columns})
        if spec.tracked:
            copy_to_host(side.tiers.marks()[listed.rows, CHANGED], part["changed"])

    writer.fill(spec.number, "waiting" if side.layout is WAITING else "rows", shapes, fill)


def _write_removals(
    writer: PartWriter, side: TableGroup, table: int, number: int
) -> Iterator[None]:
    waiting = side.layout is WAITING
    recorded = side.tables[table].history.removed.get(waiting, ())
    found = (Listed(table, keys, keys) for keys in recorded)
    part_rows = max(files.PIECE_BYTES // writer.memory_divisor // 32, 1)
    for _, keys, _ in _in_parts(found, part_rows, writer.memory_divisor):
        keys = keys.unique().to(side.backend.device)
        rows = side.index.find(side.index.key_list(table, keys)).rows
        gone = keys[rows < 0]  # Some have come back.
        if len(gone):
            writer.write(number, "waiting_removed" if waiting else "removed", {"keys": gone})
        yield
