"""Where a run starts from, and when and where it keeps what it has learnt."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import heterps

from .config import TrainConfig
from .folder import Folder
from .learner import Learner
from .lockstep import InputError
from .metrics_file import write_metrics
from .models.base import ClickModel
from .paths import AnyPath
from .pending_save import PendingSave
from .publishing import Publisher
from .record import Record, read_record
from .row_check import RowCheck
from .schema_copy import write_schema_copy
from .signal_handler import SignalHandler

SAVE_SECONDS = 300.0


class CheckpointManager(Protocol):
    """What the loop calls, on all ranks together. Saves are written in the background."""

    def begin(self, learner: Learner) -> None:
        """Puts a new learner where the run starts."""

    def end_step(self, learner: Learner) -> None:
        """Saves, if it is time."""

    def end_epoch(self, learner: Learner) -> None:
        """Keeps the model, at least if this epoch is the best so far."""

    def save(self, learner: Learner) -> None:
        """Saves whatever has not been saved."""

    def poll(self, learner: Learner) -> None:
        """Raises if the last save has failed, without waiting for it."""

    def wait(self) -> None:
        """Waits until the last save has ended, and raises if it has failed."""

    def restore_best(self, model: ClickModel) -> None:
        """Gives the model the weights of the best epoch."""


class MemoryCheckpointManager:
    """For a run without `--out`: it holds a copy of the best epoch, and saves nothing."""

    def __init__(self, config: TrainConfig, source: AnyPath | None = None) -> None:
        self._config, self._source = config, source
        self._best: dict[str, Any] = {}

    def begin(self, learner: Learner) -> None:
        if self._source is not None:
            learner.load(self._source)

    def end_step(self, learner: Learner) -> None:
        pass

    def end_epoch(self, learner: Learner) -> None:
        progress = learner.progress
        may_be_left = progress.best.valid is not None and not progress.is_finished(self._config)
        if progress.is_at_best and may_be_left:
            self._keep(learner.model)

    def save(self, learner: Learner) -> None:
        pass

    def poll(self, learner: Learner) -> None:
        pass

    def wait(self) -> None:
        pass

    def restore_best(self, model: ClickModel) -> None:
        model.load_state_dict(self._best)

    def _keep(self, model: ClickModel) -> None:
        self._best.clear()
        # Each rank restores its own copy, so its own rows are all that it needs.
        self._best = copy.deepcopy(heterps.local_state_dict(model))


class TemporaryCheckpointManager(MemoryCheckpointManager):
    """For a run with budgets and no `--out`, where a copy of the tables in memory would break them.

    The best epoch is a checkpoint in `folder`, which all ranks share and the caller removes.
    """

    def __init__(self, folder: AnyPath, config: TrainConfig, source: AnyPath | None = None) -> None:
        super().__init__(config, source)
        self._folder, self._pending = folder, PendingSave()

    def poll(self, learner: Learner) -> None:
        with self._explained():
            self._pending.poll(learner.model.communicator)

    def wait(self) -> None:
        with self._explained():
            self._pending.wait()

    def restore_best(self, model: ClickModel) -> None:
        heterps.load(self._folder, model)

    def _keep(self, model: ClickModel) -> None:
        with self._explained():
            self._pending.wait()
            self._pending.start(heterps.save(self._folder, model, background=True))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except heterps.CheckpointError as error:  # All ranks raise it.
            raise InputError(
                f"cannot keep the best epoch in {self._folder.parent} ({error}); free some space, "
                "or give --out"
            ) from error


class FolderCheckpointManager:
    """Saves after each epoch, and every `save_every` steps or `SAVE_SECONDS` after a commit."""

    def __init__(
        self,
        folder: Folder,
        run: Record,
        rows: RowCheck,
        source: AnyPath | None,
        save_every: int | None,
        signals: SignalHandler,
        publisher: Publisher | None,
    ) -> None:
        """`run` is the run at its start, and `source` holds its weights then, unless it is new."""
        self._folder, self._run, self._source = folder, run, source
        self._rows, self._pending = rows, PendingSave()
        self._save_every, self._signals, self._publisher = save_every, signals, publisher
        self._saved_steps, self._saved_at = run.progress.steps, signals.seconds

    def begin(self, learner: Learner) -> None:
        if self._source is not None:
            learner.load(self._source)
            self._resume_publishing(learner.model, self._source)
        learner.progress = copy.deepcopy(self._run.progress)
        if self._run.is_finished and self._folder.newest and not self._folder.newest.is_finished:
            self._store(learner)  # A lower --epochs or --patience has ended it.
            self.wait()

    def end_step(self, learner: Learner) -> None:
        if self._save_every is None:
            is_due = self._signals.seconds >= self._saved_at + SAVE_SECONDS
        else:
            is_due = learner.progress.steps % self._save_every == 0
        if is_due:
            self._save(learner)

    def end_epoch(self, learner: Learner) -> None:
        self._save(learner)

    def save(self, learner: Learner) -> None:
        saved, tail = self._run.tail, self._rows.tail()
        # A resume accepts a corrected file only if the record tells of the bad row.
        found_bad_row = tail and tail.digest is None and (saved is None or saved.digest is not None)
        if learner.progress.steps > self._saved_steps or (self._saved_steps and found_bad_row):
            self._save(learner)

    def poll(self, learner: Learner) -> None:
        if self._pending:
            self._saved_at = self._signals.seconds
            self._pending.poll(learner.model.communicator)

    def wait(self) -> None:
        self._pending.wait()

    def restore_best(self, model: ClickModel) -> None:
        heterps.load(self._folder.path, model)
        self._resume_publishing(model, self._folder.path)

    def _resume_publishing(self, model: ClickModel, loaded: AnyPath) -> None:
        if self._publisher and (record := read_record(loaded)).progress.is_at_best:
            self._publisher.continue_from(model, record)

    def _store(self, learner: Learner) -> None:
        self.wait()
        self._run = replace(self._run, tail=self._rows.tail())
        record, save = self._folder.save(learner, self._run)
        self._pending.start(save, partial(self._on_commit, record, learner.model.communicator.rank))
        if self._publisher and record.progress.is_at_best:
            self.wait()  # No server gets a model that a kill could still take from the run.
            self._pending.start(self._publisher.publish(learner.model, record))

    def _on_commit(self, record: Record, rank: int) -> None:
        self._folder.on_commit(record, rank)
        if rank == 0:
            write_metrics(self._folder.path, record.progress)
            write_schema_copy(self._folder.path, record.schema)

    def _save(self, learner: Learner) -> None:
        learner.synchronize()
        self._store(learner)
        # A signal that came during this save would cost another, if it were noticed a step later.
        self._signals.synchronize()
        self._saved_steps, self._saved_at = learner.progress.steps, self._signals.seconds
