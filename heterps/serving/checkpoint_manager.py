"""A writable server's changes, and the folder that holds them: a checkpoint and its log."""

import contextlib
import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from heterps.checkpoint.files import disk_errors, map_file
from heterps.checkpoint.folder import drafting, is_exclusive, lock_folder, other_parts
from heterps.checkpoint.manifest import NAME, read_manifest
from heterps.checkpoint.reader import Checkpoint, open_checkpoint
from heterps.checkpoint.removal import remove_unused_parts
from heterps.errors import CheckpointError, ServerError, StateError
from heterps.paths import StorePath
from heterps.serving.catalog import version_of
from heterps.serving.idempotency_log import IdempotencyLog, read_idempotency_log
from heterps.serving.log_file import LogFile, Platform
from heterps.serving.metrics import Metrics
from heterps.serving.pending_erasures import PendingErasures
from heterps.serving.protocol import Array
from heterps.serving.requests import Write
from heterps.serving.settings import Settings
from heterps.serving.tables import StoppingError, Tables
from heterps.serving.write_log import WriteLog

_log = logging.getLogger(__name__)

# A save is due once the log is larger than both this and the checkpoint,
_LOG_BYTES = 2**30

# or once its writes have taken, as their replay would, both this long and so many times as long as
# a save. So a model of any size spends only a small share of its time on saves.
_REPLAY_SECONDS, _TIMES_A_SAVE = 30.0, 10

# The pause after a failed save is at least this, and at least so many times the attempt's length.
_RETRY_SECONDS, _TIMES_AN_ATTEMPT = 1.0, 4

_HEARTBEAT_SECONDS, _CLEANUP_SECONDS, _STORE_CLEANUP_SECONDS = 0.25, 1.0, 60.0


class CheckpointManager:
    """It lives on rank 0. Callers hold the ranks' lock, except for `load` and `close`.

    A write is applied, then logged, and answered once `synced()` is done. So the log has only
    writes that succeeded. Whenever the tables hold more than the log can replay, nothing more is
    applied until a save has succeeded.

    A thread does the saves, one after another. It takes the lock to fix a save's moment, and again
    after the commit.
    """

    def __init__(self, settings: Settings, tables: Tables, metrics: Metrics) -> None:
        self._settings, self._tables, self._metrics = settings, tables, metrics
        self._paths, self._folder = settings.checkpoints, settings.folder
        self._idempotency_log, self._other_files = IdempotencyLog(), dict[str, memoryview]()
        job = tables.ranks.communicator
        self._platform = Platform(job.world_size, job.device.type)
        self._write_log: WriteLog | None = None
        self._unlogged: str | None = f"{self._folder} has no checkpoint yet"
        """Why the log cannot go on from the tables as they are."""
        self._erasures: PendingErasures | None = None
        """If the folder has a trainer's `latest`."""
        self._saver = ThreadPoolExecutor(1, "heterps-saver", tables.ranks.use_device)
        self._task: Future[Any] | None = None
        """The last that the saver was given."""
        self._saved_at, self._retry_at, self._save_problem = time.monotonic(), 0.0, ""
        self._replay_seconds = self._save_seconds = 0.0
        self._cleanup_at = math.inf
        with contextlib.ExitStack() as stack, disk_errors("--writable"):
            read_manifest(self._paths[-1])  # A mistake makes no folder.
            stack.enter_context(lock_folder(self._folder))
            if settings.wal and not is_exclusive(self._folder):
                raise CheckpointError(
                    f"{self._folder} is on a file system without locks, so a second server could "
                    "overwrite this one's log; give --out a folder on another, or give --no-wal"
                )
            self._choose_checkpoint()
            self._locks = stack.pop_all()

    def close(self) -> None:
        with self._locks:
            self._saver.shutdown()
            if self._write_log is not None:
                self._write_log.close()

    # The start.

    def _choose_checkpoint(self) -> None:
        self._origin = given = read_manifest(self._paths[-1]).id
        if (self._folder / NAME).exists():  # The same command must go on where it stopped.
            with open_checkpoint(self._folder, despite_log=True) as existing:
                self._origin = read_idempotency_log(existing)[0]
            if given not in (existing.manifest.id, self._origin):
                raise CheckpointError(
                    f"--out {self._folder} holds a checkpoint that no server made from what "
                    f"{self._paths[-1]} holds now; give another folder, or serve that one"
                )
            self._paths = [self._folder]

    def load(self) -> None:
        began, tables = time.monotonic(), self._tables
        with (
            disk_errors("--writable"),
            open_checkpoint(self._paths[-1], despite_log=True) as checkpoint,
        ):
            self._keep_other_files(checkpoint)
        with tables.ranks.lock:
            tables.replace(self._paths)
            if tables.manifest.id != checkpoint.manifest.id:
                raise CheckpointError(
                    f"{checkpoint.path} was replaced during the start; start again"
                )
            if (model := tables.model).scorer and model.program:  # It may be an earlier one's.
                self._other_files["program"] = model.program
            self._save_seconds = time.monotonic() - began  # An estimate, until there has been one.
            if self._paths == [self._folder]:
                self._cleanup_at = 0.0
                if isinstance(self._folder, Path):
                    self._replay(LogFile(self._folder, tables.manifest.id, self._platform))
            self._saved_at = time.monotonic()
            if tables.writes and not self._settings.wal:  # So that the folder can be read.
                self._try_to_save()
            self._save_if_due()
        if self._task is not None:
            self._task.result()
        tables.is_loaded = True

    def _keep_other_files(self, checkpoint: Checkpoint) -> None:
        """The dense state is mapped, and so outlasts its files for each save to pass on."""
        self._idempotency_log = read_idempotency_log(checkpoint)[1]
        files = checkpoint.manifest.values()
        files.pop("receipts", None)
        self._other_files = {name: map_file(checkpoint.folder, f) for name, f in files.items()}
        if (latest := self._folder / "latest").is_dir() and checkpoint.is_trainers():
            self._locks.enter_context(lock_folder(latest))
            self._erasures = PendingErasures(latest, self._tables.ranks.lock)

    def _begin_log(self, file: LogFile) -> None:
        if self._write_log is not None:
            self._write_log.close()
        self._write_log, self._unlogged = WriteLog(file) if self._settings.wal else None, None

    def _replay(self, log: LogFile) -> None:
        """It changes no record, so after any failure the next start can do the same."""
        tables = self._tables
        self._begin_log(log)
        with disk_errors("--writable"):
            for write in log.recover():
                if tables.stopping.is_set():
                    raise StoppingError("the server is stopping")
                try:
                    self._apply(write)
                except Exception as error:
                    raise StateError(
                        f"a write in {log.path} cannot be replayed ({error}); start again with "
                        "the memory and the budgets that the server had. The log is as it was"
                    ) from error
        if not tables.writes:
            log.platform = self._platform
            return
        tables.count_rows()
        _log.info("replayed %d writes from %s", tables.writes, log.path)
        if log.platform != self._platform:  # The same version must not name other bits.
            self._unlogged = "its log was written by {} ranks on {}".format(*log.platform)

    # Writes.

    def _problem(self) -> str | None:
        """Why a write cannot be logged."""
        if not self._settings.wal:
            return None
        return self._unlogged or (self._write_log.failure if self._write_log else None)

    def synced(self, expects_more: bool = False) -> Future[None] | None:
        """Done once the writes so far are on the disk. It fails if the log does."""
        if self._write_log is None:
            return None
        if not expects_more:
            self._write_log.end_group()
        return self._write_log.synced

    def _apply(self, write: Write) -> Array | None:
        began = time.monotonic()
        values = self._tables.write(write.operation, write.table, tensors=write.tensors)
        self._idempotency_log.add(write)
        if write.operation == "erase" and self._erasures is not None:
            self._erasures.add(write)
        self._replay_seconds += time.monotonic() - began
        return values

    def write(self, write: Write) -> Future[Any] | None:
        """If the write cannot be done yet, returns what to wait for before giving it again."""
        if self._problem() and (task := self._try_to_save()):
            return task
        if write.operation == "erase" and self._erasures and (pause := self._erasures.pause):
            return pause
        if self._idempotency_log.is_repeat(write):
            self._metrics.repeated_writes += 1
            return None
        if problem := self._problem():
            raise ServerError(
                503,
                f"the write was not applied, since the server must save first ({problem}) and "
                f"could not: {self._save_problem}",
            )
        before = self._tables.writes
        try:
            values = self._apply(write)
        except Exception:
            if self._tables.writes != before:
                self._unlogged = "a write has failed half way"
            raise
        if self._write_log is not None:
            self._write_log.append(write)
        if values is not None:
            write.outputs["VALUES"] = values.reshape(write.shape)
        return None

    def describe_unsaved(self) -> str:
        text, log = f"{self._tables.writes:,} writes were not saved", self._write_log
        if log is not None and log.file.path.exists():
            return f"{text}, and a restart replays those that were answered from {log.file.path}"
        return text

    # Saves.

    @property
    def _is_busy(self) -> bool:
        return self._task is not None and not self._task.done()

    def _is_log_long(self) -> bool:
        if self._write_log is None:
            return False
        if self._replay_seconds > max(_REPLAY_SECONDS, _TIMES_A_SAVE * self._save_seconds):
            return True
        size, files = self._write_log.file.bytes, self._tables.manifest.files()
        return size > _LOG_BYTES and size > sum(file.bytes for file in files)

    def _save_if_due(self) -> None:
        every = self._settings.save_seconds
        is_time = every and time.monotonic() > self._saved_at + every
        if self._tables.writes and (is_time or self._problem() or self._is_log_long()):
            self._try_to_save()

    def _try_to_save(self) -> Future[Any] | None:
        """Returns what the saver is doing. That is nothing in the pause after a failure."""
        if not self._is_busy:
            if time.monotonic() < self._retry_at:
                return None
            if problem := self._problem():
                _log.info("saving, because %s", problem)
            self._task = self._saver.submit(self._save_or_put_off)
        return self._task

    def tick(self) -> None:
        """Starts a save if one is due, or else the removal of old parts."""
        if self._tables.stopping.is_set():
            return
        self._save_if_due()
        if not self._is_busy and time.monotonic() >= self._cleanup_at:
            self._task = self._saver.submit(self._remove_old_parts)

    def save(self, always: bool = True) -> Future[str | Exception]:
        """It follows any save that is under way, and unless `always` needs unsaved writes.

        The future's result is the version that was saved, or the error.
        """
        self._task = self._saver.submit(self._save, always)
        return self._task

    # On the saver's thread.

    def _save_or_put_off(self) -> None:
        began = time.monotonic()
        if isinstance(error := self._save(), Exception) and self._tables.ranks.failure is None:
            _log.error("the save has failed, and will be tried again: %s", error)
            self._save_problem, now = str(error), time.monotonic()
            self._retry_at = now + max(_RETRY_SECONDS, _TIMES_AN_ATTEMPT * (now - began))

    def _save(self, always: bool = True) -> str | Exception:
        if not always and not self._tables.writes:
            return self._tables.version
        began, self._metrics.saving = time.monotonic(), True
        try:
            version = self._write_checkpoint()
        except Exception as error:
            self._metrics.failed_saves += 1
            return error
        finally:
            self._saved_at, self._metrics.saving = time.monotonic(), False
        self._save_seconds, self._retry_at, self._cleanup_at = self._saved_at - began, 0.0, 0.0
        self._metrics.saves += 1
        _log.info("saved version %s in %s", version, self._folder)
        return version

    def _write_checkpoint(self) -> str:
        tables, log = self._tables, self._write_log
        with disk_errors("a save"):  # A store that is down then fails here, where no request waits.
            (self._folder / NAME).exists()
        erased = self._erasures and self._erasures.carried_out(self._wait_for_log)
        with erased or contextlib.nullcontext(), tables.ranks.lock:
            self._wait_for_log()
            values = {name: iter([data]) for name, data in self._other_files.items()}
            values["receipts"] = self._idempotency_log.packed(self._origin).pieces()
            save, replay_seconds = tables.begin_save(values=values), self._replay_seconds
            if log is not None:
                log.begin_save(save)
        is_saved = save.exception() is None
        with tables.ranks.lock:
            self._wait_for_log()
            if log is not None:
                log.end_save(is_saved)
            tables.end_save()
            self._replay_seconds -= replay_seconds
            if not tables.writes and isinstance(self._folder, Path):  # So nothing is unlogged.
                self._begin_log(LogFile(self._folder, save.checkpoint, self._platform))
            return version_of(tables.manifest)

    def _wait_for_log(self) -> None:
        """Requests would wait for this sync anyway. The other ranks must not time out meanwhile."""
        while (synced := self.synced()) and wait([synced], _HEARTBEAT_SECONDS).not_done:
            if not self._tables.ranks.is_alone:
                self._tables.heartbeat()

    def _remove_old_parts(self) -> None:
        """Old parts, with their erased rows, outlast a save if it is killed or they are in use."""
        is_stored = isinstance(self._folder, StorePath)
        self._cleanup_at = time.monotonic() + (
            _STORE_CLEANUP_SECONDS if is_stored else _CLEANUP_SECONDS
        )
        with contextlib.suppress(OSError, CheckpointError):
            if not other_parts(self._folder, self._tables.manifest):
                self._cleanup_at = math.inf
            elif is_stored:
                remove_unused_parts(self._folder)
            else:
                with drafting(self._folder):  # A draft begins with that, as far as it is safe.
                    pass
