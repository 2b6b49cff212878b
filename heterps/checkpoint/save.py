"""heterps.save and heterps.save_delta."""

import contextlib
import dataclasses
import itertools
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from heterps.backend import Interruptible
from heterps.backend.operands import Listing, torch_name
from heterps.checkpoint import options
from heterps.checkpoint.dense import DenseModel, DenseOptimizer, check_optimizer, gathered
from heterps.checkpoint.files import File, write_file
from heterps.checkpoint.folder import Draft, PathLike, as_path, drafting
from heterps.checkpoint.manifest import Manifest, SavedTable, Shard, extra_name, parts_folder
from heterps.checkpoint.parts import PartWriter
from heterps.checkpoint.table_writer import WriteSpec, write_group
from heterps.checkpoint.target import CheckpointTarget, Model
from heterps.checkpoint.tree import Packed
from heterps.comm.heter_comm import HeterComm
from heterps.errors import CheckpointError, StateError
from heterps.nn.modules import poolings_of
from heterps.records import from_json
from heterps.table import rules
from heterps.table.layout import CHANGED, SAVED
from heterps.table.table import Link, Table

Values = Mapping[str, Iterable[memoryview]]
"""The bytes of the files that are not of tables, named as by `Manifest.values`."""

_examples = weakref.WeakKeyDictionary[Model, Any]()
"""The last that each model was saved with."""


def save(
    path: PathLike,
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    example: tuple[Any, ...] | None = None,
) -> None:
    """Writes the tables, the dense model and the optimizer to the folder `path`.

    All ranks call it, with a folder that all can reach. It holds the whole of the old checkpoint
    until it holds the whole of the new. `extra` is for `load` to return: numbers, strings, bytes,
    tensors and arrays, in lists, tuples, sets and dictionaries.

    With `example`, a tuple of arguments for the model's forward, the checkpoint also holds that
    forward as a program, and `heterps serve` scores with it. None of the example's data is stored.

    Any thread may call it, and so may a signal handler. It holds one whole step, and other threads'
    calls on the tables wait until it has ended.

    Example:
        >>> heterps.save("model", model, optimizer, extra={"epoch": 3}, example=(batch,))
    """
    _Save(model, delta=False, example=example).run(path, optimizer, extra)


def save_delta(
    path: PathLike,
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    example: tuple[Any, ...] | None = None,
) -> None:
    """As `save`, but of the tables only the rows that have changed and the keys that have gone.

    It applies to the last delta, or else to the first checkpoint that the model saved or loaded,
    and to each full checkpoint since. Each delta needs a folder of its own. `example` is by
    default the last that this model was saved with.
    """
    _Save(model, delta=True, example=example).run(path, optimizer, extra)


def save_with(path: Path, comm: HeterComm, values: Values) -> Manifest:
    """As `save`, with the other files as they are given. Each comes from one rank."""
    return _Save(comm, delta=False).run(path, None, None, values)


def _shared_link(tables: list[Table]) -> Link | None:
    """Tables that were saved apart may have a checkpoint in common, or none."""
    links = [table.history.link for table in tables if table.history.link]
    if len(links) < len(tables):
        return None
    common = set.intersection(*(set(link.parents) for link in links))
    parents = [parent for parent in links[0].parents if parent in common]
    number, has_delta = max(link.number for link in links), any(link.has_delta for link in links)
    saved_ns = max(link.saved_ns for link in links)
    return Link(links[0].chain, number, parents, has_delta, saved_ns) if parents else None


class _Save:
    def __init__(self, model: Model, delta: bool, example: Any = None) -> None:
        self._delta = delta
        self._target = CheckpointTarget(model, "save_delta()" if delta else "save()")
        self._example = _examples.get(model) if delta and example is None else example
        self._tables = [shard.table for shard in self._target.tables.values()]
        self._poolings = None if isinstance(model, HeterComm) else poolings_of(model)
        self._link: Link | None = None
        self._stamps: list[list[tuple[int, ...]]] = []

    def run(
        self,
        path: PathLike,
        optimizer: torch.optim.Optimizer | None,
        extra: Any,
        values: Values | None = None,
    ) -> Manifest:
        return self._target.exclusively(
            path, optimizer, lambda: self._run(path, optimizer, extra, values)
        )

    def _run(
        self,
        path: PathLike,
        optimizer: torch.optim.Optimizer | None,
        extra: Any,
        values: Values | None,
    ) -> Manifest:
        target = self._target
        with target.together():
            self._stamps = [group.stamps() for group in target.groups]
            folder, states = as_path(path), self._states(optimizer)
            for side in (side for group in target.groups for side in group.sides):
                side.index.collect_removals()
        self._agree_on_history()
        live, states = states, gathered(states, keep=target.rank == 0)
        with contextlib.ExitStack() as stack:
            with target.together():
                if self._example is not None and target.rank == 0:
                    states["program"] = self._program(live)
                values = self._packed(states, extra) if values is None else values
                draft = self._begin(stack, folder) if target.rank == 0 else None
            checkpoint: str = target.gather(draft and draft.id)[0]
            with Interruptible():
                own = self._write(folder / parts_folder(checkpoint), values)
            with target.together():
                self._require_unchanged()
            reports = target.gather(own)
            with target.together():
                manifest = self._manifest(checkpoint, reports)
                if draft:
                    draft.commit(manifest)
        self._remember(checkpoint, manifest.saved_ns or 0)
        if self._example is not None and target.module is not None:
            _examples[target.module] = self._example
        return manifest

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

    def _packed(self, states: dict[str, Any], extra: Any) -> Values:
        rank = self._target.rank
        packed = {name: Packed(name, state) for name, state in states.items()}
        packed = (packed if rank == 0 else {}) | {extra_name(rank): Packed("extra", extra)}
        return {name: value.pieces() for name, value in packed.items()}

    def _program(self, states: dict[str, Any]) -> dict[str, Any]:
        from heterps.program.tracing import trace  # Few saves need what it imports.

        if (module := self._target.module) is None:
            raise TypeError("a HeterComm has no forward to store for example=; save the model")
        return trace(
            module, self._example, states["dense"], self._target.engines[0].device
        ).stored()

    def _agree_on_history(self) -> None:
        link = _shared_link(self._tables)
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

    def _begin(self, stack: contextlib.ExitStack, target: Path) -> Draft:
        draft = stack.enter_context(drafting(target))
        if self._delta and self._link and (old := draft.replaces):
            earlier = old.chain == self._link.chain and old.number <= self._link.number
            if earlier or old.kind == "full":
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

    def _write(self, folder: Path, values: Values) -> dict[str, Any]:
        """Returns this rank's shards and other files, as JSON."""
        target = self._target
        specs = {name: self._write_spec(number) for number, name in enumerate(target.tables)}
        memory_divisor = max(e.backend.runtime.memory_divisor() for e in target.engines)
        with PartWriter(folder, target.rank, memory_divisor) as writer:
            with target.together():
                if not folder.is_dir():
                    raise CheckpointError(
                        f"rank {target.rank} cannot see {folder}, which rank 0 has made; give "
                        "all ranks the same path, on a file system that they share"
                    )
                files = {
                    name: write_file(folder / f"{name}.safetensors", pieces)
                    for name, pieces in values.items()
                }
            target.run(
                itertools.chain.from_iterable(
                    write_group(writer, group, [specs[t.config.name] for t in group.tables])
                    for group in target.groups
                )
            )
            with target.together():
                shards, steps = {}, {}
                for group in target.groups:
                    for table, own, waiting in zip(
                        group.tables, group.index.counts(), group.waiting_counts(), strict=True
                    ):
                        parts = writer.parts(specs[name := table.config.name].number)
                        shard = Shard(own.rows, waiting, own.dropped, own.evicted, parts)
                        shards[name], steps[name] = dataclasses.asdict(shard), own.steps
        described = {name: dataclasses.asdict(file) for name, file in files.items()}
        return {"shards": shards, "steps": steps, "files": described}

    def _manifest(self, checkpoint: str, reports: list[dict[str, Any]]) -> Manifest:
        files = {name: File(**file) for report in reports for name, file in report["files"].items()}
        link = self._link
        return Manifest(
            id=checkpoint,
            chain=link.chain if link else checkpoint,
            tables=[self._described(number, reports) for number in range(len(self._tables))],
            kind="delta" if self._delta else "full",
            number=link.number + 1 if link else 0,
            parents=link.parents if link and (self._delta or link.has_delta) else [],
            world_size=len(reports),
            dense=files.get("dense"),
            optimizer=files.get("optimizer"),
            extras=[files[name] for name in map(extra_name, range(len(files))) if name in files],
            receipts=files.get("receipts"),
            program=files.get("program"),
            saved_ns=max(time.time_ns(), link.saved_ns + 1 if link else 0),
        )

    def _described(self, number: int, reports: list[dict[str, Any]]) -> SavedTable:
        table, spec = self._tables[number], self._write_spec(number)
        config = table.config
        poolings = None if self._poolings is None else self._poolings.get(config.name, [])
        return SavedTable(
            name=config.name,
            dim=config.dim,
            dtype=torch_name(config.dtype),  # type: ignore[arg-type]
            shards=[from_json(Shard, report["shards"][config.name]) for report in reports],
            rule=rules.describe(table.rule),
            seed=table.seed,
            steps=reports[0]["steps"][config.name],
            options=options.describe(config, poolings),
            whole=spec.listing is Listing.EVERY_ROW,
            tracked=spec.tracked,
        )

    def _remember(self, checkpoint: str, saved_ns: int) -> None:
        """The links go first and come back last, so that an interruption leaves no wrong one."""
        link = self._link or Link(checkpoint, -1, [], has_delta=False, saved_ns=0)
        restarts = self._delta or not link.parents
        for table in self._tables:
            table.history.link = None
            if restarts:
                table.history.restart()
        for group, stamps in zip(self._target.groups, self._stamps, strict=True):
            for side in group.sides:
                marks = side.tiers.marks()
                marks[:, SAVED] = True
                if restarts:
                    marks[:, CHANGED] = False
            parents = [checkpoint] if restarts else [*link.parents, checkpoint]
            number, has_delta = link.number + 1, self._delta or link.has_delta
            for table, stamp, now in zip(group.tables, stamps, group.stamps(), strict=True):
                if now != stamp:  # A late replay's marks have just been cleared.
                    table.history.lose_track()
                table.history.link = Link(link.chain, number, parents, has_delta, saved_ns, stamp)
