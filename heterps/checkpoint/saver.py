"""The part of a save that reads the model, and so stops training. commit.py has the rest."""

import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from heterps.backend import Interruptible
from heterps.backend.operands import Listing, torch_name
from heterps.checkpoint import history, options
from heterps.checkpoint.background import BackgroundSave
from heterps.checkpoint.commit import Commit
from heterps.checkpoint.dense import DenseModel, DenseOptimizer, check_optimizer, gathered
from heterps.checkpoint.folder import Draft, drafting
from heterps.checkpoint.manifest import Manifest, SavedTable, Shard, extra_name, parts_folder
from heterps.checkpoint.parts import PartWriter
from heterps.checkpoint.table_writer import WriteSpec, write_group
from heterps.checkpoint.target import CheckpointTarget, Model
from heterps.checkpoint.tree import Packed
from heterps.comm.heter_comm import HeterComm
from heterps.errors import CheckpointError, StateError
from heterps.nn.modules import poolings_of
from heterps.paths import AnyPath, PathLike, as_path
from heterps.table import rules
from heterps.table.host_memory import free_bytes
from heterps.table.staging import Staging
from heterps.table.table import Link

Values = Mapping[str, Iterable[memoryview]]
"""The bytes of the files that are not of tables, named as by `Manifest.values`."""

# However small the tables' budgets are, a background save may stage this much.
_LEAST_STAGING = 2**27

_examples = weakref.WeakKeyDictionary[Model, Any]()
"""The last that each model was saved with."""


class Saver:
    def __init__(self, model: Model, delta: bool, example: Any, background: bool) -> None:
        self._delta, self._background = delta, bool(background)
        call = "save_delta" if delta else "save"
        self._target = CheckpointTarget(model, f"{call}({'background=True' * self._background})")
        self._example = _examples.get(model) if delta and example is None else example
        self._tables = [shard.table for shard in self._target.tables.values()]
        self._poolings = None if isinstance(model, HeterComm) else poolings_of(model)
        self._link: Link | None = None
        self._stamps: history.Stamps = []

    def run(
        self,
        path: PathLike,
        optimizer: torch.optim.Optimizer | None,
        extra: Any,
        values: Values | None = None,
    ) -> BackgroundSave | None:
        work = functools.partial(self._run, path, optimizer, extra, values)
        return history.after_earlier_saves(self._target, path, optimizer, work)

    def _run(
        self,
        path: PathLike,
        optimizer: torch.optim.Optimizer | None,
        extra: Any,
        given: Values | None,
    ) -> BackgroundSave | None:
        target = self._target
        with target.together():
            self._stamps = [group.stamps() for group in target.groups]
            folder, states = as_path(path), self._states(optimizer)
            if self._background:  # The program may change its working folder meanwhile.
                folder = folder.absolute()
            for side in (side for group in target.groups for side in group.sides):
                side.index.collect_removals()
        self._agree_on_history()
        live, states = states, gathered(states, keep=target.rank == 0)
        with contextlib.ExitStack() as held:
            with target.together():
                if self._example is not None and target.rank == 0:
                    states["program"] = self._program(live)
                values = self._packed(states, extra) if given is None else given
                draft = self._begin(held, folder) if target.rank == 0 else None
            checkpoint: str = target.gather(draft and draft.id)[0]
            with Interruptible():
                writer = self._write(held, folder / parts_folder(checkpoint), values)
            with target.together():
                commit = Commit(self._outline(checkpoint), writer, draft)
                self._require_unchanged()
            saving = self._detach(commit, held, folder) if self._background else None
            if saving is None:
                self._commit(commit)
        if self._example is not None and target.module is not None:
            _examples[target.module] = self._example
        return saving

    def _commit(self, commit: Commit) -> None:
        target, link = self._target, self._next_link(commit.outline)
        reports = target.gather(commit.report())
        try:
            with target.together():
                commit.conclude(reports)
        except CheckpointError:
            if self._delta:  # It may be there all the same.
                history.advance(target.groups, self._stamps, link, restarts=False)
            raise
        self._remember(link)

    def _remember(self, link: Link) -> None:
        restarts = self._delta or self._link is None
        history.advance(self._target.groups, self._stamps, link, restarts)

    def _detach(
        self, commit: Commit, held: contextlib.ExitStack, folder: AnyPath
    ) -> BackgroundSave:
        """Hands the rest to a thread."""
        target, saving = self._target, BackgroundSave(folder, commit.outline.id)
        link, tree = self._next_link(commit.outline), target.tree()
        try:
            with history.undoable(saving, target.groups, link if self._link else None, self._delta):
                self._remember(link)
        except BaseException:
            if tree:
                tree.close()
            raise
        saving.start(
            functools.partial(commit.in_background, target.operation, tree, held.pop_all())
        )
        return saving

    def _next_link(self, outline: Manifest) -> Link:
        link = self._link
        parents = [*(link.parents if link else ()), outline.id]
        has_delta = self._delta or bool(link and link.has_delta)
        return Link(outline.chain, outline.number, parents, has_delta, outline.saved_ns or 0)

    def _require_unchanged(self) -> None:
        """Only a graph's replay can change the tables without their lock."""
        if self._stamps != [group.stamps() for group in self._target.groups]:
            raise StateError(
                "the tables changed while they were being saved, so nothing was saved; call "
                "Optimizer.prepare_replay() right before each replay of a CUDA graph"
            )

    def _states(self, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
        check_optimizer(optimizer)
        states = {}
        if self._target.module is not None:
            states["dense"] = DenseModel(self._target.module).state()
        if optimizer is not None:
            states["optimizer"] = DenseOptimizer(optimizer).state()
        return states

    def _packed(self, states: dict[str, Any], extra: Any) -> dict[str, Packed]:
        rank = self._target.rank
        packed = {name: Packed(name, state) for name, state in states.items()}
        return (packed if rank == 0 else {}) | {extra_name(rank): Packed("extra", extra)}

    def _program(self, states: dict[str, Any]) -> dict[str, Any]:
        from heterps.program.tracing import trace  # Few saves need what it imports.

        if (module := self._target.module) is None:
            raise TypeError("a HeterComm has no forward to store for example=; save the model")
        return trace(
            module, self._example, states["dense"], self._target.engines[0].device
        ).stored()

    def _agree_on_history(self) -> None:
        link = history.shared_link(self._tables)
        own = [link and link.parents, [table.history.whole for table in self._tables]]
        parents, wholes = zip(*self._target.gather(own), strict=True)
        self._link = link if all(parent == parents[0] for parent in parents) else None
        for table, *whole in zip(self._tables, *wholes, strict=True):
            if any(whole):
                table.history.lose_track()
        if self._delta and self._link is None:
            raise StateError(
                "a delta needs a parent, and these tables have not been saved or loaded together; "
                "call heterps.save first"
            )

    def _begin(self, stack: contextlib.ExitStack, target: AnyPath) -> Draft:
        draft = stack.enter_context(drafting(target))
        if self._delta and self._link and (old := draft.replaces):
            earlier = old.chain == self._link.chain and old.number <= self._link.number
            has_failed = old.id in self._link.parents[1:]  # Or else it is a full one.
            if (earlier and not has_failed) or old.kind == "full":
                raise CheckpointError(
                    f"{target} holds a checkpoint that this delta cannot stand in for; "
                    "give each delta a folder of its own"
                )
        return draft

    def _write_spec(self, number: int) -> WriteSpec:
        partial = not self._tables[number].history.whole
        if self._delta:
            listing = Listing.CHANGED_ROWS if partial else Listing.EVERY_ROW
            return WriteSpec(number, listing, tracked=False)
        # Then a job that resumes from here can still write the delta that followers wait for.
        tracked = partial and self._link is not None and self._link.has_delta
        return WriteSpec(number, Listing.EVERY_ROW, tracked)

    def _write(
        self, held: contextlib.ExitStack, folder: AnyPath, values: Mapping[str, Any]
    ) -> PartWriter:
        """Reads all rows. In the background, it leaves the last files to the writer's threads."""
        target = self._target
        specs = {name: self._write_spec(number) for number, name in enumerate(target.tables)}
        memory_divisor = max(e.backend.runtime.memory_divisor() for e in target.engines)
        with target.together():
            staging = self._staging(specs) if self._background and memory_divisor == 1 else None
            if staging:
                held.callback(staging.rest)
            writer = held.enter_context(PartWriter(folder, target.rank, memory_divisor, staging))
            if not folder.is_dir():
                raise CheckpointError(
                    f"rank {target.rank} cannot see {folder}, which rank 0 has made; give "
                    "all ranks the same path, on a file system that they share"
                )
            for name, value in values.items():
                writer.write_value(name, value)
        target.run(
            itertools.chain.from_iterable(
                write_group(writer, group, [specs[t.config.name] for t in group.tables])
                for group in target.groups
            )
        )
        with target.together():
            for engine in target.engines:
                engine.backend.runtime.synchronize()
            writer.release()
            if not self._background:
                writer.finish()
        return writer

    def _staging(self, specs: dict[str, WriteSpec]) -> Staging:
        """A machine's ranks take at most half of its free memory, and at most their budgets."""
        target = self._target
        contexts = [engine.context for engine in target.engines]
        staging = contexts[0].staging
        limit = (free_bytes() // target.ranks_here + staging.pinned_bytes) // 2
        budgets = {c.budget for c in contexts if c.budget and (c.tiered or c.budget.is_host)}
        if budgets:
            # Where rows go to a disk, memory is scarce, and could not hold them all anyway.
            allowed = sum(sum(b.limits.values()) // (4 if b.storage.disk else 1) for b in budgets)
            limit = min(limit, max(allowed, _LEAST_STAGING))
        expected = sum(
            counts.rows * (8 + group.layout.row_bytes)
            for group in target.groups
            for table, counts in zip(group.tables, group.index.counts(), strict=True)
            if specs[table.config.name].listing is Listing.EVERY_ROW
        )
        # A host tier may come to need that memory, and the system can take back what is not pinned.
        runtime = contexts[0].backend.runtime
        pinning = None if budgets or runtime.is_host else runtime
        staging.begin(limit, expected, pinning)
        return staging

    def _outline(self, checkpoint: str) -> Manifest:
        shards, link = {}, self._link
        for group in self._target.groups:
            for table, own, waiting in zip(
                group.tables, group.index.counts(), group.waiting_counts(), strict=True
            ):
                shard = Shard(own.rows, waiting, own.dropped, own.evicted)
                shards[table.config.name] = shard, own.steps
        return Manifest(
            id=checkpoint,
            chain=link.chain if link else checkpoint,
            tables=[
                self._described(at, *shards[name]) for at, name in enumerate(self._target.tables)
            ],
            kind="delta" if self._delta else "full",
            number=link.number + 1 if link else 0,
            parents=link.parents if link and (self._delta or link.has_delta) else [],
            world_size=self._target.world_size,
            saved_ns=max(time.time_ns(), link.saved_ns + 1 if link else 0),
        )

    def _described(self, number: int, shard: Shard, steps: int) -> SavedTable:
        table, spec = self._tables[number], self._write_spec(number)
        config = table.config
        poolings = None if self._poolings is None else self._poolings.get(config.name, [])
        return SavedTable(
            name=config.name,
            dim=config.dim,
            dtype=torch_name(config.dtype),  # type: ignore[arg-type]
            shards=[shard],
            rule=rules.describe(table.rule),
            seed=table.seed,
            steps=steps,
            options=options.describe(config, poolings),
            whole=spec.listing is Listing.EVERY_ROW,
            tracked=spec.tracked,
        )
