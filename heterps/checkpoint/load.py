"""heterps.load. All that can refuse a checkpoint comes before the first change to the model."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from heterps.backend.lock import Interruptible
from heterps.checkpoint import manifest
from heterps.checkpoint.dense import DenseModel, DenseOptimizer, check_optimizer, require_same_names
from heterps.checkpoint.folder import PathLike
from heterps.checkpoint.inflow import REMOVALS, Inflow
from heterps.checkpoint.manifest import Part
from heterps.checkpoint.reader import Checkpoint, Columns, open_checkpoint
from heterps.checkpoint.subject import Aside, Model, Subject
from heterps.comm.heter_comm import HeterComm
from heterps.errors import CapacityError, CheckpointError, StateError
from heterps.table.store import Store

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
    model stays as it was. Unless `strict`, tables and dense state that only one side has are left.
    """
    subject = Subject(model, "load()")
    return subject.exclusively(path, optimizer, lambda: _load(path, subject, optimizer, strict))


def _load(
    path: PathLike, subject: Subject, optimizer: torch.optim.Optimizer | None, strict: bool
) -> Any:
    with ExitStack() as stack:
        with subject.together():
            check_optimizer(optimizer)
            checkpoint = stack.enter_context(open_checkpoint(path))
            checkpoint.manifest.check_sizes(checkpoint.folder)
            tables = _Tables(subject, checkpoint, strict)
            restores = _dense_restores(subject, checkpoint, optimizer, strict)
            extra = checkpoint.extra(subject.rank, subject.world_size)
        stack.callback(tables.free_room)
        tables.load(Interruptible, None)
        with subject.together():
            try:
                for restore in restores:
                    restore()
            except Exception as error:  # Modules and optimizers may run any code as they load.
                raise StateError(
                    f"the tables hold {checkpoint.path}, but not all of its dense state could be "
                    f"loaded ({error!r:.300}); correct that, and load a full checkpoint"
                ) from error
    return extra


def load_in_turns(checkpoint: Checkpoint, comm: HeterComm, aside: Aside, in_use: bool) -> None:
    """Loads the tables, and steps aside between short pieces of work.

    If the tables are `in_use` by others, it does so only until it begins to change them. The
    caller keeps other threads out, since this takes no lock.
    """
    subject = Subject(comm, "load()")
    with subject.together():
        checkpoint.manifest.check_sizes(checkpoint.folder)
        tables = _Tables(subject, checkpoint, strict=True)
    try:
        tables.load(aside, None if in_use else aside)
    finally:
        tables.free_room()


def _dense_restores(
    subject: Subject, checkpoint: Checkpoint, optimizer: torch.optim.Optimizer | None, strict: bool
) -> list[Callable[[], None]]:
    """Reads and checks the dense state. Returns what will load it."""
    its, path, restores = checkpoint.manifest, checkpoint.path / manifest.NAME, []
    if subject.module is not None:
        model = DenseModel(subject.module)
        weights = checkpoint.value(its.dense, take=lambda mapped: mapped) if its.dense else {}
        model.check(checkpoint.folder / its.dense.name if its.dense else path, weights, strict)
        restores.append(lambda: model.restore(weights))
    if optimizer is not None and its.optimizer:
        dense = DenseOptimizer(optimizer)
        state = checkpoint.value(its.optimizer, take=lambda mapped: mapped)
        dense.check(checkpoint.folder / its.optimizer.name, state)
        restores.append(lambda: dense.restore(state))
    elif optimizer is not None and strict:
        raise CheckpointError(f"{path} was saved with no optimizer; pass none, or strict=False")
    return restores


class _Tables:
    def __init__(self, subject: Subject, checkpoint: Checkpoint, strict: bool) -> None:
        self._subject, self._checkpoint = subject, checkpoint
        self._path = checkpoint.path / manifest.NAME
        saved = {table.name: table for table in checkpoint.manifest.tables}
        if strict:
            require_same_names(self._path, "tables", set(saved), set(subject.tables))
        place = subject.rank, subject.world_size
        self._inflows = [
            Inflow(checkpoint, saved[name], shard, place)
            for name, shard in subject.tables.items()
            if name in saved
        ]
        self._by_store: dict[Store, list[Inflow]] = {}
        for inflow in self._inflows:
            self._by_store.setdefault(inflow.store, []).append(inflow)
        self._delta = checkpoint.manifest.kind == "delta"

    def load(self, checking: Aside, changing: Aside | None) -> None:
        """With no `changing`, nothing comes between the first change and the last."""
        subject = self._subject
        with subject.together():
            own = self._checkpoint.manifest.id, self._problem(), self._are_empty()
        ids, problems, empties = zip(*subject.gather(own), strict=True)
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
            subject.run(self._read(once=False), checking)
        with subject.together():
            self._make_room()
        try:
            with subject.together():
                self._clear()
            rows_at_once = sys.maxsize if changing is None else _ROWS_A_TURN
            aside = changing or (checking if at_once else nullcontext)
            subject.run(self._take(at_once, rows_at_once), aside)
        except BaseException as error:
            if at_once:
                self._clear()
            elif isinstance(error, CheckpointError | CapacityError):  # They promise no change.
                raise StateError(
                    f"the tables hold only a part of {self._checkpoint.path}, and must be loaded "
                    f"again from a full checkpoint. It passed its check, but then: {error}"
                ) from error
            raise
        with subject.together():
            rows = self._count_rows()
        self._require_all_rows(subject.gather(rows))
        with subject.together():
            self._finish()

    def _count_rows(self) -> list[int]:
        counts = {store: store.counts() for store in self._by_store}
        return [counts[inflow.store][inflow.index].rows for inflow in self._inflows]

    def _require_all_rows(self, by_rank: list[list[int]]) -> None:
        for inflow, *rows in zip(self._inflows, *by_rank, strict=True):
            if sum(rows) != (saved := sum(shard.rows for shard in inflow.saved.shards)):
                raise StateError(
                    f"table {inflow.saved.name!r} now has {sum(rows):,} rows, and {self._path} "
                    f"says {saved:,}; run `heterps verify`, and load a full checkpoint"
                )

    def _are_empty(self) -> bool:
        """Of rows, and of a place in a chain."""
        return not any(inflow.table.history.link for inflow in self._inflows) and not any(
            side.rows_of([inflow.index for inflow in inflows])
            for store, inflows in self._by_store.items()
            for side in store.sides
        )

    def _problem(self) -> str | None:
        """Why a delta does not apply."""
        delta = self._checkpoint.manifest
        for store, inflows in self._by_store.items() if self._delta else ():
            stamps = store.stamps()
            for inflow in inflows:
                link, table = inflow.table.history.link, f"table {inflow.saved.name!r}"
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
                if link.stamp != stamps[inflow.index]:
                    return (
                        f"is a delta, and {table} has changed since its parent; "
                        "load the base and its deltas again"
                    )
        return None

    def _make_room(self) -> None:
        for store, inflows in self._by_store.items():
            for side in store.sides:
                side.collect_removals()
                final = {inflow.index: inflow.final_rows(side) for inflow in inflows}
                cleared = [inflow.index for inflow in inflows if inflow.saved.whole]
                removals = sum(its.removals(side) for its in inflows if not its.saved.whole)
                side.awaited = side.make_way(final, cleared, removals)

    def free_room(self) -> None:
        for store in self._by_store:
            for side in store.sides:
                side.awaited = 0

    def _clear(self) -> None:
        for inflow in self._inflows:  # A load that is cut short must not pass for a checkpoint.
            inflow.table.history.restart()
        for store, inflows in self._by_store.items():
            store.clear([inflow.index for inflow in inflows if inflow.saved.whole])

    def _read(self, once: bool) -> Iterator[tuple[Inflow, Part, Columns]]:
        """All removals come first, since any table's new rows may need their room."""
        work = [(inflow, part) for inflow in self._inflows for part in inflow.parts()]
        work.sort(key=lambda its: its[1].content not in REMOVALS)
        stream = self._checkpoint.stream((part for _, part in work), once)
        for (part, columns), (inflow, _) in zip(stream, work, strict=True):
            inflow.check(part, columns)
            yield inflow, part, columns

    def _take(self, once: bool, rows: int) -> Iterator[Callable[[], None]]:
        for inflow, part, columns in self._read(once):
            for at in range(0, part.count, rows):
                some = {name: column[at : at + rows] for name, column in columns.items()}
                yield functools.partial(inflow.take, part, some)

    def _finish(self) -> None:
        for inflow in self._inflows:
            inflow.finish()
        rules = {
            its.saved.name: dataclasses.replace(its.table.rule, lr=its.lr) for its in self._inflows
        }
        for comm in self._subject.comms:
            comm._site.lock.note_step()
            comm._set_rules({name: rule for name, rule in rules.items() if name in comm._shards})
        for store, inflows in self._by_store.items():
            stamps = store.stamps()
            for inflow in inflows:
                inflow.join_chain(stamps[inflow.index])
