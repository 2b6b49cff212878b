"""One rank's part of the version that is being served, and all that the ranks do with it."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from heterps.backend.host import TaskQueue
from heterps.checkpoint.background import BackgroundSave
from heterps.checkpoint.files import map_file
from heterps.checkpoint.load import load_incrementally
from heterps.checkpoint.manifest import Manifest, read_manifest
from heterps.checkpoint.reader import Checkpoint, open_checkpoint
from heterps.checkpoint.save import begin_save_with
from heterps.checkpoint.saver import Values
from heterps.comm.heter_comm import HeterComm
from heterps.comm.job.communicator import Communicator, job_of
from heterps.engine.engine import Engine
from heterps.engine.front import engine_of
from heterps.errors import CapacityError, CheckpointError, Error, PeerError
from heterps.paths import AnyPath, PathLike, StorePath, as_path
from heterps.serving import memory
from heterps.serving.catalog import Catalog, version_of
from heterps.serving.downloaded import Downloaded
from heterps.serving.model_lookups import ModelLookups, check_lengths
from heterps.serving.protocol import Array
from heterps.serving.rank_group import RankGroup
from heterps.serving.reading import NO_KEYS, Reader, on_device
from heterps.serving.served_model import ServedModel
from heterps.serving.settings import Settings
from heterps.table.config import counts_clicks, vector_width

_log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class StoppingError(Error):
    """A load was given up, because the server is stopping."""


class OtherTablesError(CheckpointError):
    """A delta configures its tables differently, so it cannot be applied to them in place."""


def _on_all_ranks(method: Callable[P, T]) -> Callable[P, T]:
    """Rank 0's call becomes one on all ranks. They get its positional arguments, as JSON.

    A path arrives as a name or a URL with its credentials, so it must pass `as_path` to be shown.
    """

    @functools.wraps(method)
    def broadcasting(*arguments: P.args, **own: P.kwargs) -> T:
        tables: Any = arguments[0]
        tables.ranks.broadcast_command(method.__name__, arguments[1:])
        return method(*arguments, **own)

    return broadcasting


class Tables:
    """On rank 0, a caller holds the ranks' lock."""

    catalog: Catalog
    manifest: Manifest
    reader: Reader
    lookups: ModelLookups
    model: ServedModel
    """On rank 0 alone."""
    _comm: HeterComm
    _save: tuple[BackgroundSave, int]
    """The last that was begun, and `writes` at its moment."""

    def __init__(self, settings: Settings, communicator: Communicator) -> None:
        self._settings, self.ranks = settings, RankGroup(communicator, self._execute)
        self.stopping = threading.Event()
        self.is_loaded = False
        """A writable server's checkpoint manager sets it, once the log has been replayed too."""
        self.required: Catalog | None = None
        """The tables that each new version must still have."""
        self.version, self.writes = "", 0
        """`writes` counts from the last load or save."""
        self.rows: dict[str, int] = {}
        """As last counted."""
        self.last_opened: AnyPath = Path()
        """After a load has failed, the checkpoint that it was at."""

    def _execute(self, name: str, arguments: list[Any]) -> None:
        try:
            getattr(self, name)(*arguments)
        except Exception as error:  # Rank 0 has heard of it, and goes on if it can.
            if self.ranks.failure is not None:
                raise PeerError(self.ranks.failure) from error

    @_on_all_ranks
    def heartbeat(self) -> None:
        """Keeps idle ranks from their deadline, finds a dead one, and hears of a signal to any."""
        rendezvous = job_of(self.ranks.communicator).rendezvous
        if (True,) in rendezvous.call("serving", values=(self.stopping.is_set(),)):
            self.stopping.set()

    @_on_all_ranks
    def count_rows(self) -> None:
        self._count_rows()

    def _count_rows(self) -> None:
        own = {
            table.config.name: counts.rows
            for group in engine_of(self._comm).groups
            for table, counts in zip(group.tables, group.index.counts(), strict=True)
        }
        by_rank = self.ranks.gather(own)
        self.rows = {name: sum(rows[name] for rows in by_rank) for name in self.catalog.tables}

    # Reading and writing.

    @_on_all_ranks
    def find(
        self,
        group: int,
        copying: bool,
        *,
        keys: Sequence[Array] = (NO_KEYS,),
        tables: Sequence[int] = (0,),
        tasks: TaskQueue | None = None,
    ) -> tuple[Array, Array]:
        return self.reader.find(group, keys, tables, copying, tasks)

    @_on_all_ranks
    def pool(
        self,
        table: str,
        *,
        keys: Sequence[Array] = (NO_KEYS,),
        lengths: Sequence[Array] = (NO_KEYS,),
        weights: Sequence[Array] = (),
    ) -> Array:
        return self.reader.pool(table, keys, lengths, weights)

    @_on_all_ranks
    def top_k(
        self,
        table: str,
        k: int,
        *,
        queries: Sequence[Array] = (),
        excluded: Sequence[Array] = (NO_KEYS,),
        lengths: Sequence[Array] = (NO_KEYS,),
    ) -> tuple[Array, Array]:
        comm, none = self._comm, np.empty((0, self.catalog.widths[table]), np.float32)
        engine = engine_of(comm)
        with engine.router.together("top_k"):
            joined = on_device([none, *queries], comm.device)
            exclude = on_device(excluded, comm.device), on_device(lengths, comm.device)
        scores, keys = comm.top_k(table, joined, k, exclude=exclude if len(exclude[0]) else None)
        return self.reader.on_host(scores), self.reader.on_host(keys)

    def _read_for_model(self, read: str, batch: Any) -> torch.Tensor:
        if not self.ranks.is_alone:
            check_lengths(batch)
        return self.look_up(read, batch=batch)

    @_on_all_ranks
    def look_up(self, read: str, *, batch: Any = None) -> torch.Tensor:
        return self.lookups.look_up(read, batch)

    @_on_all_ranks
    def write(
        self, operation: str, table: str, *, tensors: dict[str, Array] | None = None
    ) -> Array | None:
        """Returns the vectors of a pull. A failed write counts only if it may be half done."""
        engine = engine_of(self._comm)
        shard = engine.shards[table]
        with engine.router.together(operation):
            before = shard.group.stamps()[shard.number]
        self._set_version(self.manifest, self.writes + 1)
        try:
            return self._write(operation, table, tensors or {})
        except Exception as error:
            if self.ranks.failure is None:
                # Capacity is reserved before any update, so a stamp shows all that has changed.
                is_full = isinstance(error, CapacityError) or CapacityError.__name__ in str(error)
                if all(self.ranks.gather(is_full and shard.group.stamps()[shard.number] == before)):
                    self._set_version(self.manifest, self.writes - 1)
            raise

    def _write(self, operation: str, table: str, tensors: dict[str, Array]) -> Array | None:
        comm, config, values = self._comm, self.catalog.tables[table], None
        engine = engine_of(comm)
        with engine.router.together(operation):
            given = {name: on_device([array], comm.device) for name, array in tensors.items()}
            keys = given.get("KEYS", torch.empty(0, dtype=torch.int64))
            rows = given.get("GRADS", given.get("VALUES", torch.empty(0, vector_width(config))))
            click = given.get("CLICK", torch.empty(0) if counts_clicks(config) else None)
        if operation == "pull":
            values = comm.pull_sparse(table, keys).cpu().numpy()
        elif operation == "push":
            comm.push_sparse(table, keys, rows, show=given.get("SHOW"), click=click)
        elif operation == "assign":
            comm.build_ps(table, keys, rows)
        else:
            comm.erase(table, keys)
        with engine.router.together(operation):  # The reply says that every rank has done it.
            engine.context.fault.check(wait=True)
        return values

    @_on_all_ranks
    def begin_save(self, *, values: Values | None = None) -> BackgroundSave:
        """Fixes the moment of a save. Reads and writes may go on until `end_save`."""
        save = begin_save_with(self._settings.folder, self._comm, values or {})
        self._save = save, self.writes
        return save

    @_on_all_ranks
    def end_save(self) -> None:
        """Raises the save's error. The version then counts the writes from the save's moment."""
        save, saved_writes = self._save
        save.result()
        self._set_version(save.manifest, self.writes - saved_writes)

    # Versions.

    def _set_version(self, manifest: Manifest, writes: int = 0) -> None:
        self.manifest, self.writes = manifest, writes
        self.version = version_of(manifest) + (f".{writes}" if writes else "")

    @contextlib.contextmanager
    def _opened(self, given: PathLike) -> Iterator[tuple[Checkpoint, Catalog]]:
        self.last_opened, settings = (path := as_path(given)), self._settings
        # A watcher follows saves alone, and a writable server replays its own folder's log.
        replays = settings.writable and path == settings.folder and isinstance(path, Path)
        with contextlib.ExitStack() as stack:
            with self._reading():
                checkpoint = stack.enter_context(
                    open_checkpoint(path, despite_log=bool(settings.watch) or replays)
                )
                catalog = Catalog(
                    checkpoint, settings.all_tables_model, settings.writable, settings.dtype
                )
            yield checkpoint, catalog

    def _require_memory(self, manifest: Manifest, catalog: Catalog, held: dict[str, int]) -> None:
        """A GPU and a budget refuse by themselves."""
        job = self.ranks.communicator
        with self.ranks.raising_on_all():
            if self.is_loaded and job.device.type == "cpu" and self._settings.storage is None:
                memory.require_free(manifest, catalog, held, job.inner.world_size, job.world_size)

    @contextlib.contextmanager
    def _yielding(self) -> Iterator[None]:
        with self.ranks.yielding_lock():
            yield
        if self.stopping.is_set() and self.ranks.is_leader:  # It hears of the others' signals.
            raise StoppingError("the server is stopping")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """A block in which each rank reads files by itself, while requests are served."""
        with self.ranks.raising_on_all(), self._yielding():
            yield

    def _next_model(
        self, checkpoint: Checkpoint, catalog: Catalog, program: memoryview | None
    ) -> ServedModel | None:
        """Rank 0 builds it before any row changes, and requests are served meanwhile."""
        device, model = self.ranks.communicator.device, None
        with self._reading():
            if self.ranks.is_leader:
                model = ServedModel(
                    checkpoint, program, catalog, self._settings, device, self._read_for_model
                )
                if self.version:
                    model.require_signature_of(self.model)
        return model

    def _earlier_program(self, paths: Sequence[PathLike]) -> memoryview | None:
        """That of the last of these checkpoints that has one."""
        for path in reversed(paths):
            with self._opened(path) as (checkpoint, _), self._reading():
                file = checkpoint.manifest.program
                program = map_file(checkpoint.folder, file) if file else None
            if any(self.ranks.gather(program is not None)):
                return program
        return None

    def _switch(self, manifest: Manifest, model: ServedModel | None) -> None:
        if model is not None:
            name = self._settings.predict_model
            if model.is_expected and model.scorer is None:
                _log.error("%r is not served, though the rows are: %s", name, model.problem)
            elif not model.joins_requests and (not self.version or self.model.joins_requests):
                _log.info("%r scores one request at a time, since it may mix its rows", name)
            self.model = model
        self._set_version(manifest)
        self._count_rows()

    def require_tables_of(self, path: AnyPath) -> None:
        """For rank 0 alone, before the first load."""
        checkpoint, settings = Checkpoint(path, read_manifest(path)), self._settings
        self.required = Catalog(checkpoint, settings.all_tables_model, settings.writable)

    @_on_all_ranks
    def replace(self, paths: Sequence[PathLike]) -> None:
        """Loads a checkpoint and its deltas beside the present tables, and then serves it."""
        job, storage = self.ranks.communicator, self._settings.storage
        for path in paths[1:]:  # Else a delta that is still being copied would cost a whole load.
            with self._opened(path) as (delta, _), self._reading():
                delta.manifest.check_sizes(delta.folder)
        with self._opened(paths[-1]) as (last, catalog):
            with self.ranks.raising_on_all():
                if self.required is not None:
                    catalog.require_tables_of(self.required)
            program = self._earlier_program([] if last.manifest.program else paths[:-1])
            self.last_opened = last.path
            model = self._next_model(last, catalog, program)
            self.last_opened = as_path(paths[0])
            self._require_memory(last.manifest, catalog, {})
            comm = HeterComm(catalog.tables.values(), device=job.device, storage=storage, group=job)
            try:
                _warm_up_search(comm, catalog)
                for path in paths[:-1]:
                    with self._opened(path) as (checkpoint, _):
                        load_incrementally(
                            catalog.as_held(checkpoint), comm, self._yielding, in_use=False
                        )
                self.last_opened = last.path
                load_incrementally(catalog.as_held(last), comm, self._yielding, in_use=False)
                reader = _warmed_up(engine_of(comm))
            except BaseException:
                self._close(comm)
                raise
        old = self._comm if self.is_loaded else None
        self._comm, self.reader, self.catalog, self.required = comm, reader, catalog, catalog
        self.lookups = ModelLookups(engine_of(comm))
        self._switch(last.manifest, model)
        self.is_loaded = not self._settings.writable
        if old is not None:
            self._close(old)

    @_on_all_ranks
    def advance(self, path: PathLike) -> None:
        """Applies a delta. If that breaks off after its check, nothing is served any more."""
        with self._opened(path) as (delta, catalog):
            if delta.manifest.kind != "delta" or catalog.tables != self.catalog.tables:
                raise OtherTablesError(f"{delta.path} must be loaded with its base")
            self._require_memory(delta.manifest, catalog, self.rows)
            program = self.model.program if self.ranks.is_leader else None
            model = self._next_model(delta, catalog, program)
            shards = engine_of(self._comm).shards.values()
            links = [shard.table.history.link for shard in shards]
            held = catalog.as_held(delta)
            if isinstance(held.path, StorePath):
                held = Downloaded(held.path, held.manifest)
            try:
                load_incrementally(held, self._comm, self._yielding, in_use=True)
            except BaseException:
                is_changed = links != [shard.table.history.link for shard in shards]
                if self.ranks.failure is None and any(self.ranks.gather(is_changed)):
                    self.is_loaded = False
                    self._close(self._comm)
                raise
        self._switch(delta.manifest, model)

    def _close(self, comm: HeterComm) -> None:
        context = engine_of(comm).context
        budget = context.budget
        context.backend.runtime.synchronize()
        if self.ranks.failure is None:  # A peer may still be reading this rank's buffers.
            self.ranks.gather(None)
        comm.close()
        if budget is not None and budget.tenants:  # Lookups alone would never take up its share.
            with contextlib.suppress(MemoryError):
                budget.arrange({})


def _warm_up_search(comm: HeterComm, catalog: Catalog) -> None:
    """It compiles the same kernels before the load as after, and has no rows to go through."""
    one = torch.ones(1, dtype=torch.int64)
    for group in engine_of(comm).groups:
        name = group.tables[0].config.name
        comm.top_k(name, torch.ones(1, catalog.widths[name]), 1, exclude=(one, one))


def _warmed_up(engine: Engine) -> Reader:
    """So that no request waits for a kernel to be compiled."""
    reader = Reader(engine)
    one = [np.ones(1, np.int64)]
    for number, group in enumerate(engine.groups):
        reader.find(number, one, [0])
        reader.pool(group.tables[0].config.name, one, one, ())
    return reader
