"""heterps.load. All that can refuse a checkpoint comes before the first change to the model."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from heterps.backend import Interruptible
from heterps.checkpoint import manifest, options
from heterps.checkpoint.dense import DenseModel, DenseOptimizer, check_optimizer, require_same_names
from heterps.checkpoint.history import after_earlier_saves
from heterps.checkpoint.manifest import Part
from heterps.checkpoint.reader import Checkpoint, Columns, open_checkpoint
from heterps.checkpoint.table_loader import REMOVALS, TableLoader
from heterps.checkpoint.target import CheckpointTarget, Model, Unlocked
from heterps.comm.heter_comm import HeterComm
from heterps.errors import CapacityError, CheckpointError, StateError
from heterps.nn.modules import poolings_of
from heterps.paths import PathLike
from heterps.table.group import TableGroup

# A load that takes turns puts this many rows at a time, which is some milliseconds of work.
_ROWS_A_TURN = 2**15


def load(
    path: PathLike,
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    strict: bool = True,
) -> Any:
    """Loads a checkpoint, or applies a delta, at any world size. Returns its `extra`.

    All ranks call it. A checkpoint that is damaged or does not fit raises CheckpointError, and the
    model stays as it was. Unless `strict`, tables and dense state that only one side has are left,
    and a table may have another pooling, padding key or unknown key than it had.

    A module's rates load only with its optimizer. A HeterComm has none, and takes the saved rates.
    """
    target = CheckpointTarget(model, "load()")
    return after_earlier_saves(
        target, path, optimizer, lambda: _load(path, target, optimizer, strict)
    )


def _load(
    path: PathLike, target: CheckpointTarget, optimizer: torch.optim.Optimizer | None, strict: bool
) -> Any:
    with ExitStack() as stack:
        with target.together():
            check_optimizer(optimizer)
            checkpoint = stack.enter_context(open_checkpoint(path))
            checkpoint.manifest.check_sizes(checkpoint.folder)
            tables = _Tables(target, checkpoint, strict)
            if strict:
                _require_same_outputs(target, checkpoint)
            restores = _dense_restores(target, checkpoint, optimizer, strict)
            extra = checkpoint.extra(target.rank, target.world_size)
        stack.callback(tables.free_room)
        tables.load(Interruptible, None)
        with target.together():
            try:
                for restore in restores:
                    restore()
            except Exception as error:  # Modules and optimizers may run any code as they load.
                raise StateError(
                    f"the tables hold {checkpoint.path}, but not all of its dense state could be "
                    f"loaded ({error!r:.300}); correct that, and load a full checkpoint"
                ) from error
    return extra


def load_incrementally(
    checkpoint: Checkpoint, comm: HeterComm, unlocked: Unlocked, in_use: bool
) -> None:
    """Loads the tables, in short pieces of work between which other threads may run.

    If the tables are `in_use` by others, it does so only until it begins to change them. The
    caller keeps other threads out, since this takes no lock.
    """
    target = CheckpointTarget(comm, "load()")
    with target.together():
        with unlocked():
            checkpoint.manifest.check_sizes(checkpoint.folder)
        tables = _Tables(target, checkpoint, strict=True)
    try:
        tables.load(unlocked, None if in_use else unlocked)
    finally:
        tables.free_room()


def _require_same_outputs(target: CheckpointTarget, checkpoint: Checkpoint) -> None:
    poolings = {} if target.module is None else poolings_of(target.module)
    for saved in checkpoint.manifest.tables:
        config = target.tables[saved.name].table.config
        if changed := options.changed_output(saved.options, config, poolings.get(saved.name, [])):
            option, own = changed
            raise CheckpointError(
                f"{checkpoint.path / manifest.NAME} has table {saved.name!r} with {option}="
                f"{saved.options[option]!r:.40}, and the model has {own!r}, so the same rows would "
                "give other outputs; configure the table as it was when saved, or pass strict=False"
            )


def _dense_restores(
    target: CheckpointTarget,
    checkpoint: Checkpoint,
    optimizer: torch.optim.Optimizer | None,
    strict: bool,
) -> list[Callable[[], None]]:
    """Reads and checks the dense state. Returns what will load it."""
    saved, path, restores = checkpoint.manifest, checkpoint.path / manifest.NAME, []
    if target.module is not None:
        model = DenseModel(target.module)
        weights = checkpoint.value(saved.dense, take=lambda mapped: mapped) if saved.dense else {}
        model.check(checkpoint.folder / saved.dense.name if saved.dense else path, weights, strict)
        restores.append(lambda: model.restore(weights))
    if optimizer is not None and saved.optimizer:
        dense = DenseOptimizer(optimizer)
        state = checkpoint.value(saved.optimizer, take=lambda mapped: mapped)
        dense.check(checkpoint.folder / saved.optimizer.name, state)
        restores.append(lambda: dense.restore(state))
    elif optimizer is not None and strict:
        raise CheckpointError(f"{path} was saved with no optimizer; pass none, or strict=False")
    return restores


class _Tables:
    def __init__(self, target: CheckpointTarget, checkpoint: Checkpoint, strict: bool) -> None:
        self._target, self._checkpoint = target, checkpoint
        self._path = checkpoint.path / manifest.NAME
        saved = {table.name: table for table in checkpoint.manifest.tables}
        if strict:
            require_same_names(self._path, "tables", set(saved), set(target.tables))
        place = target.rank, target.world_size
        self._loaders = [
            TableLoader(checkpoint, saved[name], shard, place)
            for name, shard in target.tables.items()
            if name in saved
        ]
        self._by_group: dict[TableGroup, list[TableLoader]] = {}
        for loader in self._loaders:
            self._by_group.setdefault(loader.group, []).append(loader)
        self._delta = checkpoint.manifest.kind == "delta"

    def load(self, checking: Unlocked, changing: Unlocked | None) -> None:
        """With no `changing`, nothing comes between the first change and the last."""
        target = self._target
        with target.together():
            own = self._checkpoint.manifest.id, self._problem(), self._are_empty()
        ids, problems, empties = zip(*target.gather(own), strict=True)
        if len(set(ids)) > 1:
            raise CheckpointError(
                f"the ranks have found different checkpoints, this one at {self._path}; "
                "give all the same folder, and let no other job save there meanwhile"
            )
        if problem := next(filter(None, problems), None):
            raise CheckpointError(f"{self._path} {problem}")
        # Empty tables can be emptied again, so their parts need not be read twice.
        at_once = all(empties) and not self._delta
        if not at_once:
            target.run(self._read(once=False), checking)
        with target.together():
            self._make_room()
        try:
            with target.together():
                self._clear()
            rows_at_once = sys.maxsize if changing is None else _ROWS_A_TURN
            unlocked = changing or (checking if at_once else nullcontext)
            target.run(self._take(at_once, rows_at_once), unlocked)
        except BaseException as error:
            if at_once:
                self._clear()
            elif isinstance(error, CheckpointError | CapacityError):  # They promise no change.
                raise StateError(
                    f"the tables hold only a part of {self._checkpoint.path}, and must be loaded "
                    f"again from a full checkpoint. It passed its check, but then: {error}"
                ) from error
            raise
        with target.together():
            rows = self._count_rows()
        self._require_all_rows(target.gather(rows))
        with target.together():
            self._finish()

    def _count_rows(self) -> list[int]:
        counts = {group: group.index.counts() for group in self._by_group}
        return [counts[loader.group][loader.number].rows for loader in self._loaders]

    def _require_all_rows(self, by_rank: list[list[int]]) -> None:
        for loader, *rows in zip(self._loaders, *by_rank, strict=True):
            if sum(rows) != (saved := sum(shard.rows for shard in loader.saved.shards)):
                raise StateError(
                    f"table {loader.saved.name!r} now has {sum(rows):,} rows, and {self._path} "
                    f"says {saved:,}; run `heterps verify`, and load a full checkpoint"
                )

    def _are_empty(self) -> bool:
        """Of rows, and of a place in a chain."""
        return not any(loader.table.history.link for loader in self._loaders) and not any(
            side.index.rows_of([loader.number for loader in loaders])
            for group, loaders in self._by_group.items()
            for side in group.sides
        )

    def _problem(self) -> str | None:
        """Why a delta does not apply."""
        delta = self._checkpoint.manifest
        for group, loaders in self._by_group.items() if self._delta else ():
            stamps = group.stamps()
            for loader in loaders:
                link, table = loader.table.history.link, f"table {loader.saved.name!r}"
                if link is None or link.chain != delta.chain:
                    return f"is a delta, and {table} does not hold its base; load that first"
                if link.parents[-1] not in delta.parents:
                    where = (
                        f"is number {delta.number} of its chain, and {table} is at {link.number}"
                    )
                    if delta.number <= link.number:
                        return f"{where}; load each delta once, and in the order of saving"
                    if delta.number == link.number + 1:
                        return f"{where} of another branch; load the checkpoint that it follows"
                    return f"{where}; load the deltas that come between"
                if link.stamp != stamps[loader.number]:
                    return (
                        f"is a delta, and {table} has changed since its parent; "
                        "load the base and its deltas again"
                    )
        return None

    def _make_room(self) -> None:
        for group, loaders in self._by_group.items():
            for side in group.sides:
                side.index.collect_removals()
                final = {loader.number: loader.final_rows(side) for loader in loaders}
                cleared = [loader.number for loader in loaders if loader.saved.whole]
                removals = sum(
                    loader.removals(side) for loader in loaders if not loader.saved.whole
                )
                side.capacity.awaited = side.make_way(final, cleared, removals)

    def free_room(self) -> None:
        for group in self._by_group:
            for side in group.sides:
                side.capacity.awaited = 0

    def _clear(self) -> None:
        for loader in self._loaders:  # A load that is cut short must not pass for a checkpoint.
            loader.table.history.restart()
        for group, loaders in self._by_group.items():
            group.clear([loader.number for loader in loaders if loader.saved.whole])

    def _read(self, once: bool) -> Iterator[tuple[TableLoader, Part, Columns]]:
        """All removals come first, since any table's new rows may need their room."""
        work = [(loader, part) for loader in self._loaders for part in loader.parts()]
        work.sort(key=lambda item: item[1].content not in REMOVALS)
        stream = self._checkpoint.stream((part for _, part in work), once)
        for (part, columns), (loader, _) in zip(stream, work, strict=True):
            loader.check(part, columns)
            yield loader, part, columns

    def _take(self, once: bool, rows: int) -> Iterator[Callable[[], None]]:
        for loader, part, columns in self._read(once):
            for at in range(0, part.count, rows):
                some = {name: column[at : at + rows] for name, column in columns.items()}
                yield functools.partial(loader.take, part, loader.prepared(part, some))

    def _finish(self) -> None:
        for loader in self._loaders:
            loader.finish()
        rules = {
            loader.saved.name: dataclasses.replace(loader.table.rule, lr=loader.lr)
            for loader in self._loaders
            if self._target.module is None  # A module's rates belong to its optimizer's groups.
        }
        for engine in self._target.engines:
            engine.context.lock.note_step()
            engine.set_rules({name: rule for name, rule in rules.items() if name in engine.shards})
        for group, loaders in self._by_group.items():
            group.upload_settings()  # The seeds are among them.
            stamps = group.stamps()
            for loader in loaders:
                loader.join_chain(stamps[loader.number])
