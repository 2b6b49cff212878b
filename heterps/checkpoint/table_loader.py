"""Loads one saved table into this rank's shard, from a world of any size."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from heterps.backend.host import owners
from heterps.backend.operands import KeyList, ceil_div
from heterps.backend.structs import SAVED_COLUMNS
from heterps.checkpoint import manifest
from heterps.checkpoint.files import damaged, unknown
from heterps.checkpoint.manifest import Part, SavedTable, Shard
from heterps.checkpoint.reader import Checkpoint, Columns
from heterps.checkpoint.tensors import Shape
from heterps.engine.shard import TableShard
from heterps.errors import CheckpointError
from heterps.table import rules
from heterps.table.config import stored_dtype, vector_width
from heterps.table.group import TableGroup
from heterps.table.index import DROPPED, EVICTED, STEPS
from heterps.table.layout import CHANGED, CLICKS, MARKS, SAVED, USAGE, WAITING, Column
from heterps.table.quantize import require_in_range, stored_cells
from heterps.table.table import Link, Place, ample_share

REMOVALS = ("removed", "waiting_removed")


class TableLoader:
    def __init__(
        self, checkpoint: Checkpoint, saved: SavedTable, shard: TableShard, place: Place
    ) -> None:
        """Raises unless the table can take what was saved."""
        self._checkpoint, self.saved, self._place = checkpoint, saved, place
        self.group, self.number, self.table = shard.group, shard.number, shard.table
        self.lr = self._checked_rule()
        self._saved_dtype = getattr(torch, saved.dtype)
        self._dtype = stored_dtype(self.table.config)
        self._starts_state = saved.rule is None and bool(self.group.format.rule)
        (rank, ranks), sources = place, len(saved.shards)
        # Ranks own ranges of a hash, so each needs only the shards whose ranges overlap its own.
        first, end = rank * sources // ranks, ceil_div((rank + 1) * sources, ranks)
        self._shards = saved.shards[first:end]
        self._removed: list[tuple[bool, Tensor]] = []

    def _mismatch(self, what: str, saved: object, own: object) -> CheckpointError:
        return CheckpointError(
            f"{self._checkpoint.path / manifest.NAME} has table {self.saved.name!r} with {what} "
            f"{saved}, and the model has {own}; configure the table as it was when saved"
        )

    def _checked_rule(self) -> float:
        """Returns the saved rate, or the table's own if none was saved."""
        saved, config = self.saved, self.table.config
        if saved.rule is None:
            if saved.dim != vector_width(config):
                raise self._mismatch("vectors of", saved.dim, vector_width(config))
            return self.table.rule.lr
        try:
            rule = rules.described(saved.rule)
            rules.kernel_of(dataclasses.replace(self.table.rule, lr=rule.lr))
        except (ValueError, TypeError, OverflowError) as error:
            problem = f"has a bad rule for table {saved.name!r}: {error}"
            raise unknown(self._checkpoint.path / manifest.NAME, problem) from None
        for what, in_file, in_model in (
            ("dim", saved.dim, config.dim),
            ("the rule", rules.kernel_of(rule).name, rules.kernel_of(config.rule).name),
        ):
            if in_file != in_model:
                raise self._mismatch(what, in_file, in_model)
        return rule.lr

    def parts(self) -> list[Part]:
        return [part for shard in self._shards for part in shard.parts]

    def _side(self, part: Part) -> TableGroup | None:
        """A table that admits all keys has no use for counts of waiting ones."""
        return self.group.waiting if part.content.startswith("waiting") else self.group

    def _share(self, counts: list[int]) -> int:
        """From a count for each saved shard, what this rank is to get, or a little more."""
        rank, ranks = self._place
        return counts[rank] if len(counts) == ranks else ample_share(sum(counts), ranks)

    def final_rows(self, side: TableGroup) -> int:
        waiting = side.layout is WAITING
        rows = self._share(
            [shard.waiting if waiting else shard.rows for shard in self.saved.shards]
        )
        if self.saved.whole:
            return rows
        coming = self.saved.count("waiting" if waiting else "rows")
        # A delta's count is unchecked.
        return min(rows, side.index.rows_of([self.number]) + coming)

    def removals(self, side: TableGroup) -> int:
        """The slots that a partial delta leaves erased."""

        def count(shard: Shard) -> int:
            removals = (part for part in shard.parts if part.content in REMOVALS)
            return sum(part.count for part in removals if self._side(part) is side)

        return self._share(list(map(count, self.saved.shards)))

    def check(self, part: Part, columns: Columns) -> None:
        side, config = self._side(part), self.table.config
        path = self._checkpoint.folder / part.file.name
        if others := columns.keys() - {"keys", *SAVED_COLUMNS, *["changed"] * self.saved.tracked}:
            raise unknown(path, f"has the unknown column {min(others)!r:.40}")
        if side is None or part.content in REMOVALS:
            return
        expected = {c.name: Shape(c.dtype, (part.count, c.width)) for c in side.layout.columns}
        is_bare = self.saved.rule is None
        if side is self.group:
            vector = Shape(self._saved_dtype, (part.count, vector_width(config)))
            expected = ({} if is_bare else expected) | {"vector": vector}
            if USAGE.name not in columns:  # It was saved with no policy.
                expected.pop(USAGE.name, None)
        if self.saved.tracked:
            expected["changed"] = Shape(torch.bool, (part.count,))
        for name, shape in expected.items():
            if name not in columns or Shape.of(columns[name]) != shape:
                raise damaged(path, f"lacks its {name}, which is {shape}")
        if config.padding_key is not None and (columns["keys"] == config.padding_key).any():
            raise CheckpointError(
                f"{path} has a row for padding_key={config.padding_key} of table {config.name!r}; "
                "configure the table as it was when saved"
            )
        if side is self.group and (is_bare or self._dtype != self._saved_dtype):
            try:
                require_in_range(columns["vector"], self._dtype, config.name)
            except ValueError as error:
                raise CheckpointError(f"{path}: {error}") from None

    def prepared(self, part: Part, columns: Columns) -> Columns:
        """This rank's rows of a checked part, in the table's dtype. It touches no table."""
        rank, ranks = self._place
        if len(self.saved.shards) % ranks:
            chosen = (owners(columns["keys"], ranks) == rank).nonzero()[:, 0]
            columns = {name: column.index_select(0, chosen) for name, column in columns.items()}
        if part.content == "rows" and not self._starts_state:
            return columns | {"vector": stored_cells(columns["vector"], self._dtype)}
        return columns

    def take(self, part: Part, columns: Columns) -> None:
        """The columns have been `prepared`."""
        if (side := self._side(part)) is None:
            return
        if part.content in REMOVALS and self.saved.whole:
            self._removed.append((side.layout is WAITING, columns["keys"].clone()))
            return
        keys = side.index.key_list(self.number, columns["keys"].to(side.backend.device))
        if part.content in REMOVALS:
            return side.tiers.erase(keys, recorded=False)
        for some, listed in side.tiers.pieces(keys):
            self._put(side, listed, {name: column[some] for name, column in columns.items()})

    def _put(self, side: TableGroup, keys: KeyList, columns: Columns) -> None:
        with self.group.thawed(self.number):
            rows = side.locate_now(keys)
        if self._starts_state and side is self.group:
            values = columns["vector"].to(side.backend.device, torch.float32)
            sources = torch.arange(len(values), dtype=torch.int32, device=values.device)
            side.tiers.assign(rows, sources, values)
        marks = torch.zeros(keys.bound, MARKS.width, dtype=MARKS.dtype, device="cpu")
        marks[:, CHANGED], marks[:, SAVED] = columns.get("changed", False), True
        for column, cells in self._cells(side, columns, marks):
            side.tiers.put(rows, column, cells)

    def _cells(
        self, side: TableGroup, columns: Columns, marks: Tensor
    ) -> Iterator[tuple[Column, Tensor]]:
        yield MARKS, marks
        for column in side.layout.columns:
            if column.name in columns and self.saved.rule is not None:
                yield column, columns[column.name]
            elif column is USAGE:  # As if the rows had just been made.
                fresh = torch.tensor([self.saved.steps, 0], device="cpu").int()
                yield column, fresh.repeat(len(marks), 1)
            elif not self._starts_state:  # Vectors alone, with no show or click yet.
                zeros = torch.zeros(len(marks), CLICKS.width, dtype=CLICKS.dtype, device="cpu")
                yield column, zeros if column is CLICKS else columns[column.name]

    def finish(self) -> None:
        """Sets all that is not in the rows, but for the rate."""
        saved, (rank, ranks) = self.saved, self._place
        self.table.seed = self.table.seed if saved.seed is None else saved.seed
        for side in self.group.sides:
            side.index.table_counts[self.number, STEPS] = saved.steps
        inherited = saved.shards[rank::ranks]
        self.group.index.table_counts[self.number, DROPPED] = sum(
            shard.dropped for shard in inherited
        )
        self.group.index.table_counts[self.number, EVICTED] = sum(
            shard.evicted for shard in inherited
        )

    def join_chain(self, stamp: tuple[int, ...]) -> None:
        loaded, history = self._checkpoint.manifest, self.table.history
        history.restart()
        earlier = loaded.parents if loaded.kind == "full" else []
        forgotten = not self.group.waiting and any(shard.waiting for shard in self.saved.shards)
        is_rounded = self._dtype not in (self._saved_dtype, torch.float32)  # Any row may differ.
        if forgotten or is_rounded or (earlier and not self.saved.tracked):
            history.lose_track()
        else:
            for waiting, keys in self._removed:
                history.removed.setdefault(waiting, []).append(keys)
        parents, saved_ns = [*earlier, loaded.id], loaded.saved_ns or 0
        history.link = Link(
            loaded.chain, loaded.number, parents, bool(loaded.parents), saved_ns, stamp
        )
