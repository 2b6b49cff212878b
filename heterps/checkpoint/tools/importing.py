"""What an importer yields, and how it is checked and written as a checkpoint of one shard."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from heterps.checkpoint.files import PIECE_BYTES
from heterps.checkpoint.folder import drafting
from heterps.checkpoint.manifest import Content, Manifest, SavedTable, Shard, manifest_bytes
from heterps.checkpoint.parts import PartWriter
from heterps.checkpoint.reader import Columns
from heterps.checkpoint.tools.chain import Integers, joined, repeated
from heterps.checkpoint.tools.columns import (
    check_table,
    first_not_finite,
    layout_in,
    rows_in_a_piece,
)
from heterps.checkpoint.tools.formatting import shown_key
from heterps.paths import AnyPath
from heterps.signals import unwinding_on_signals

Note = Callable[[str], None]
"""Tells the user of what was left out or assumed."""

# Rows wait until they fill a part, but a model of a thousand tables cannot hold a part for each.
_MOST_WAITING_BYTES = 8 * PIECE_BYTES


@dataclass(frozen=True)
class RowLocations:
    """Where each of some rows came from."""

    where: str
    """Such as "model.txt, line"."""
    numbers: Integers

    def __call__(self, row: int | np.intp) -> str:
        return f"{self.where} {self.numbers[row]}"

    def __getitem__(self, chosen: np.ndarray) -> "RowLocations":
        return RowLocations(self.where, self.numbers[chosen])


@dataclass(frozen=True)
class Block:
    table: SavedTable
    """With no parts."""
    columns: Columns
    locations: RowLocations
    content: Content = "rows"


class _Table:
    def __init__(self, writer: PartWriter, place: int, first: Block) -> None:
        self._writer, self._place, self.table = writer, place, first.table
        self._source = first.locations(0) if len(first.locations.numbers) else "an empty file"
        self._held: dict[Content, list[Columns]] = {}
        self._seen: list[tuple[Integers, RowLocations]] = []
        self._names: dict[Content, set[str]] = {}
        self.held_bytes = 0
        try:
            check_table(self.table)
        except ValueError as error:
            raise ValueError(
                f"{self._source}: {self.table.name!r} cannot be a table: {error}"
            ) from None

    def add(self, block: Block) -> None:
        name, columns, locations = self.table.name, block.columns, block.locations
        if not len(columns["keys"]):
            return
        if block.table.dim != self.table.dim:
            raise ValueError(
                f"{locations(0)}: table {name!r} has dim {block.table.dim} here, and "
                f"{self.table.dim} at {self._source}; a table's rows need one dim"
            )
        names = self._names.setdefault(block.content, set(columns))
        if block.table != self.table or names != set(columns):
            raise ValueError(
                f"{locations(0)}: table {name!r} has other settings or columns than at "
                f"{self._source}; import the files apart"
            )
        if bad := first_not_finite(columns):
            raise ValueError(
                f"{locations(bad[1])}: the {bad[0]} of key "
                f"{shown_key(int(columns['keys'][bad[1]]))} has a NaN, an infinity or a value too "
                f"large for {columns[bad[0]].dtype}; correct or remove the row"
            )
        self._seen.append((columns["keys"].numpy().copy(), locations))
        size = sum(cells.nbytes for cells in columns.values())
        if self.held_bytes + size > PIECE_BYTES:
            self.flush()
        self._held.setdefault(block.content, []).append(columns)
        self.held_bytes += size

    def flush(self) -> None:
        for content, held in self._held.items():
            columns = {name: torch.cat([piece[name] for piece in held]) for name in held[0]}
            step = rows_in_a_piece(layout_in(columns))
            for start in range(0, len(columns["keys"]), step):
                piece = {name: cells[start : start + step] for name, cells in columns.items()}
                self._writer.write(self._place, content, piece)
        self._held, self.held_bytes = {}, 0

    def finish(self) -> SavedTable:
        if (key := repeated(joined([keys for keys, _ in self._seen]))) is not None:
            places = (
                locations(at)
                for keys, locations in self._seen
                for at in np.flatnonzero(keys == key)
            )
            first, second = next(places), next(places)
            raise ValueError(
                f"{second}: table {self.table.name!r} already has key {shown_key(key)}, from "
                f"{first}; keep one row for each key"
            )
        self.flush()
        parts, counts = self._writer.parts(self._place), Counter[Content]()
        for part in parts:
            counts[part.content] += part.count
        shard = next(iter(self.table.shards), Shard(0))
        shard = dataclasses.replace(
            shard, rows=counts["rows"], waiting=counts["waiting"], parts=parts
        )
        return dataclasses.replace(self.table, shards=[shard])


def _write_tables(writer: PartWriter, blocks: Iterable[Block]) -> list[SavedTable]:
    tables: dict[str, _Table] = {}
    held_bytes = 0
    for block in blocks:
        if block.table.name not in tables:
            tables[block.table.name] = _Table(writer, len(tables), block)
        table = tables[block.table.name]
        held_bytes -= table.held_bytes
        table.add(block)
        held_bytes += table.held_bytes
        while held_bytes > _MOST_WAITING_BYTES:
            fullest = max(tables.values(), key=lambda table: table.held_bytes)
            held_bytes -= fullest.held_bytes
            fullest.flush()
    if not tables:
        raise ValueError("there are no rows to import; check the source")
    return [table.finish() for table in tables.values()]


def write_checkpoint(out: AnyPath, blocks: Iterable[Block], force: bool) -> Manifest:
    """A block's tensors must not change once it is yielded. A failure leaves `out` as it was."""
    is_new = isinstance(out, Path) and not out.exists()
    try:
        with unwinding_on_signals(), drafting(out) as draft:
            if manifest_bytes(out) is not None and not force:
                raise ValueError(f"{out} holds a checkpoint; replace it with --force")
            with PartWriter(draft.parts) as writer:
                manifest = Manifest(draft.id, draft.id, _write_tables(writer, blocks))
            draft.commit(manifest)
            return manifest
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                out.rmdir()
        raise
