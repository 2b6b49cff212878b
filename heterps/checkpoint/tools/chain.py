"""A checkpoint and the deltas after it, read as one state with its keys in ascending order."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from heterps.checkpoint.manifest import Content, SavedTable
from heterps.checkpoint.reader import Checkpoint, Columns, open_checkpoint
from heterps.checkpoint.tools.columns import check_tables, layout_in, layout_of, read_part
from heterps.errors import CheckpointError

Integers = NDArray[np.int64]

_REMOVALS: dict[Content, Content] = {"rows": "removed", "waiting": "waiting_removed"}


def joined(arrays: Sequence[Integers]) -> Integers:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def repeated(keys: Integers) -> int | None:
    """The least key that occurs twice. It sorts `keys`."""
    keys.sort()
    twice = keys[1:][keys[1:] == keys[:-1]]
    return int(twice[0]) if len(twice) else None


class Entries:
    """A table's rows, or its waiting keys. Only keys take memory; the rest stays in its files."""

    def __init__(self, layers: list[tuple[Checkpoint, SavedTable]], content: Content) -> None:
        self._parts: list[Columns] = []
        kept: list[bool] = []
        for checkpoint, table in layers:
            removals = [] if table.whole else table.parts(_REMOVALS[content])
            for part in removals + table.parts(content):
                self._parts.append(read_part(checkpoint, table, part))
                kept.append(part.content == content)
        filled = list(itertools.compress(self._parts, kept))
        checkpoint, table = layers[-1]
        self.layout = layout_of(table, content, any("usage" in its for its in filled))
        if any(layout_in(its) != self.layout for its in filled):
            raise CheckpointError(
                f"the rows of table {table.name!r} do not all have the same columns in the files "
                f"up to {checkpoint.path}; load them, and save a full checkpoint"
            )

        keys = joined([its["keys"].numpy() for its in self._parts])
        counts = np.array([len(its["keys"]) for its in self._parts], np.int64)
        self._starts = np.concatenate([[0], counts.cumsum()])
        places = keys.argsort(kind="stable")
        keys = keys[places]
        last = np.ones(len(keys), bool)  # A key's last mention decides.
        last[:-1] = keys[1:] != keys[:-1]
        present = np.array(kept, bool).repeat(counts)[places]
        self.keys, self._places = keys[last & present], places[last & present]
        self.removed = keys[:0] if layers[0][1].whole else keys[last & ~present]
        """With no base under the deltas, the keys that they remove from it."""

    def take(self, which: slice | Integers, names: Collection[str] | None = None) -> Columns:
        """The columns of `keys[which]`."""
        places = self._places[which]
        taken = {
            name: torch.empty(len(places), *shape.sizes, dtype=shape.dtype, device="cpu")
            for name, shape in self.layout.items()
            if names is None or name in names
        }
        order = places.argsort()
        bounds = places[order].searchsorted(self._starts)
        for part in np.flatnonzero(np.diff(bounds)):
            targets = order[bounds[part] : bounds[part + 1]]
            rows = torch.from_numpy(places[targets] - self._starts[part])
            for name, cells in taken.items():
                cells[torch.from_numpy(targets)] = self._parts[part][name].index_select(0, rows)
        return taken


def check_follows(before: Checkpoint, after: Checkpoint) -> None:
    if after.manifest.kind != "delta":
        raise CheckpointError(f"{after.path} is a full checkpoint; only deltas follow the first")
    if before.manifest.id not in after.manifest.parents:
        its, other = after.manifest, before.manifest
        reason = f"they are numbers {its.number} and {other.number} of their chain"
        raise CheckpointError(
            f"{after.path} does not apply to {before.path}: "
            f"{reason if its.chain == other.chain else 'they are of different chains'}; "
            "give a checkpoint, and then each of its deltas in order"
        )


def choose_tables(checkpoints: Sequence[Checkpoint], names: Sequence[str]) -> list[str]:
    """The names, which must be known. With none, those of all the checkpoints' tables."""
    known = [table.name for its in checkpoints for table in its.manifest.tables]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no table {unknown[0]!r}; choose from {sorted(set(known))}")
    return list(dict.fromkeys(names or known))


class Chain:
    """If it starts with a delta, it stands for the changes that it holds."""

    def __init__(self, checkpoints: list[Checkpoint]) -> None:
        for before, after in itertools.pairwise(checkpoints):
            check_follows(before, after)
        self.checkpoints, self.last = checkpoints, checkpoints[-1]
        self.is_delta = checkpoints[0].manifest.kind == "delta"
        self.tables = {table.name: table for table in self.last.manifest.tables}

    def _layers(self, name: str) -> list[tuple[Checkpoint, SavedTable]]:
        layers: list[tuple[Checkpoint, SavedTable]] = []
        for checkpoint in reversed(self.checkpoints):
            table = next((its for its in checkpoint.manifest.tables if its.name == name), None)
            if table is None:
                raise CheckpointError(
                    f"{checkpoint.path} lacks the table {name!r}, which {layers[0][0].path} "
                    "changes; use another checkpoint"
                )
            layers.insert(0, (checkpoint, table))
            if table.whole:
                break
        return layers

    def is_whole(self, name: str) -> bool:
        """Whether it holds all of the table, and not only changes to it."""
        return self._layers(name)[0][1].whole

    def entries(self, name: str, content: Content = "rows") -> Entries:
        return Entries(self._layers(name), content)


@contextlib.contextmanager
def open_all(paths: Sequence[Path]) -> Iterator[list[Checkpoint]]:
    with contextlib.ExitStack() as stack:
        checkpoints = [stack.enter_context(open_checkpoint(path)) for path in paths]
        for checkpoint in checkpoints:
            check_tables(checkpoint)
        yield checkpoints
