"""A checkpoint and the deltas after it, read as one state with its keys in ascending order."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from heterps.checkpoint.manifest import REMOVAL_OF, Content, SavedTable
from heterps.checkpoint.reader import Checkpoint, Columns, open_checkpoint
from heterps.checkpoint.tools.columns import (
    Layout,
    check_tables,
    layout_of,
    read_part,
    rule_of,
    width_of,
)
from heterps.engine.front import engine_of
from heterps.errors import CheckpointError
from heterps.paths import AnyPath
from heterps.table import snapshot
from heterps.table.config import TableConfig
from heterps.table.hash_table import HashTable

Integers = NDArray[np.int64]

# A process usually has 1,024 descriptors and 65,530 mappings, and `diff` reads two chains.
_MOST_LOCKED, _MOST_MAPPED = 256, 2**14


def joined(arrays: Sequence[Integers]) -> Integers:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def repeated(keys: Integers) -> int | None:
    """The least key that occurs twice. It sorts `keys`."""
    keys.sort()
    twice = keys[1:][keys[1:] == keys[:-1]]
    return int(twice[0]) if len(twice) else None


def _has_usage(checkpoint: Checkpoint, table: SavedTable) -> bool:
    if parts := table.parts("rows"):
        return "usage" in read_part(checkpoint, table, parts[0])
    return any(table.options.get(name) is not None for name in ("ttl_steps", "max_rows"))


def _as_loaded(columns: Columns, saved: SavedTable, last: SavedTable, layout: Layout) -> Columns:
    """A base may have been imported, or saved with no policy. A load then starts what it lacks."""
    if missing := layout.keys() - columns.keys():
        fresh = {"usage": torch.tensor([[saved.steps, 0]], device="cpu").int()}
        if missing - {"usage"} and (rule := rule_of(last)):
            trial = HashTable(TableConfig(last.name, last.dim, rule=rule), device="cpu")
            vector = torch.zeros(1, width_of(last), device="cpu")
            trial.assign(torch.arange(1, device="cpu"), vector)
            fresh |= snapshot.take(list(engine_of(trial).shards.values()))[0]
        columns |= {name: fresh[name].expand(len(columns["keys"]), -1) for name in missing}
    if any(columns[name].shape[1:] != shape.sizes for name, shape in layout.items()):
        raise CheckpointError(
            f"table {last.name!r} changes its dim or rule along the chain; use other checkpoints"
        )
    return columns


class Entries:
    """A table's rows, or its waiting keys. Only keys take memory; the rest stays in its files."""

    def __init__(self, layers: list[tuple[Checkpoint, SavedTable]], content: Content) -> None:
        self.layout = layout_of(last := layers[-1][1], content, _has_usage(*layers[-1]))
        self._parts: list[Columns] = []
        sources = [
            (checkpoint, table, part)
            for checkpoint, table in layers
            for kind in ([content] if table.whole else [REMOVAL_OF[content], content])
            for part in table.parts(kind)
        ]
        largest = set(np.argsort([part.file.bytes for *_, part in sources])[-_MOST_MAPPED:])
        for number, (checkpoint, table, part) in enumerate(sources):
            columns = read_part(checkpoint, table, part)
            if number not in largest:
                columns = {name: cells.clone() for name, cells in columns.items()}
            if part.content == content:
                columns = _as_loaded(columns, table, last, self.layout)
            self._parts.append(columns)
        kept = [part.content == content for *_, part in sources]

        keys = joined([part["keys"].numpy() for part in self._parts])
        counts = np.array([len(part["keys"]) for part in self._parts], np.int64)
        self._starts = np.concatenate([[0], counts.cumsum()])
        places = keys.argsort(kind="stable")
        keys = keys[places]
        final = np.ones(len(keys), bool)  # A key's last mention decides.
        final[:-1] = keys[1:] != keys[:-1]
        present = np.array(kept, bool).repeat(counts)[places]
        self.keys, self._places = keys[final & present], places[final & present]
        self.removed = keys[:0] if layers[0][1].whole else keys[final & ~present]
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
                cells[torch.from_numpy(targets)] = self._parts[part][name][rows].to(cells.dtype)
        return taken


def check_follows(before: Checkpoint, after: Checkpoint) -> None:
    if after.manifest.kind != "delta":
        raise CheckpointError(f"{after.path} is a full checkpoint; only deltas follow the first")
    if before.manifest.id not in after.manifest.parents:
        later, other = after.manifest, before.manifest
        reason = f"they are numbers {later.number} and {other.number} of their chain"
        raise CheckpointError(
            f"{after.path} does not apply to {before.path}: "
            f"{reason if later.chain == other.chain else 'they are of different chains'}; "
            "give a checkpoint, and then each of its deltas in order"
        )


def choose_tables(checkpoints: Sequence[Checkpoint], names: Sequence[str]) -> list[str]:
    """The names, which must be known. With none, those of all the checkpoints' tables."""
    known = [table.name for checkpoint in checkpoints for table in checkpoint.manifest.tables]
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
            table = next(
                (saved for saved in checkpoint.manifest.tables if saved.name == name), None
            )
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


def open_in(stack: contextlib.ExitStack, path: AnyPath, number: int) -> Checkpoint:
    """`number` counts those that were opened before. Only the first ones keep their locks."""
    with contextlib.ExitStack() as own:
        check_tables(checkpoint := own.enter_context(open_checkpoint(path)))
        if number < _MOST_LOCKED:
            stack.enter_context(own.pop_all())
    return checkpoint


@contextlib.contextmanager
def open_all(paths: Sequence[AnyPath]) -> Iterator[list[Checkpoint]]:
    with contextlib.ExitStack() as stack:
        yield [open_in(stack, path, number) for number, path in enumerate(paths)]
