"""The folder of `--out`: a checkpoint of the best epoch, with any later state in `latest/`.

A save goes to one of the two, is atomic, and holds all that the run needs to go on. So whenever the
run is killed, the newer of the two can be resumed, and the best epoch that it names is in place.
"""

import copy
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import torch

import heterps

from .layout import MANIFEST, WRITER_LOCK, server_save_id
from .learner import Learner
from .paths import AnyPath
from .record import Record, read_record
from .temporary import try_writing

_LATEST = "latest"


class Folder:
    """The saves in a folder, which need not exist.

    Attributes:
        path: The folder, and the checkpoint of the best epoch.
        latest: The checkpoint of any later save.
        best: The record of the best epoch, if any.
        newest: The record of the last save, if any.
        saves: Each checkpoint's record when the folder was opened, that of `latest/` first.
        is_changed: Whether this object has saved.
    """

    def __init__(self, path: AnyPath) -> None:
        self.path, self.latest = path, path / _LATEST
        self.saves: dict[AnyPath, Record] = {}
        for checkpoint in (self.latest, path):
            try:
                self.saves[checkpoint] = read_record(checkpoint)
            except heterps.CheckpointError:
                if (checkpoint / MANIFEST).exists():  # A running trainer may have just removed it.
                    raise
        self.best, latest = self.saves.get(path), self.saves.get(self.latest)
        is_later = latest and (self.best is None or latest.serial > self.best.serial)
        self.newest = latest if is_later else self.best
        self.is_changed = False

    @property
    def newest_path(self) -> AnyPath:
        """The checkpoint of the last save."""
        return self.path if self.newest is self.best else self.latest

    def model(self, taker: str) -> Record:
        """Returns the record of the best epoch, or raises what the option or command should say."""
        if self.best is not None:
            return self.best
        if self.newest is not None:
            raise ValueError(
                f"the run in {self.path} has not ended an epoch; finish it with --resume, or take "
                f"it as it is, with {taker} {self.newest_path}"
            )
        raise ValueError(
            f"{self.path} holds no checkpoint; give {taker} the --out of an earlier run"
        )

    def server_save(self, checkpoint: AnyPath) -> str | None:
        """Returns the id of a writable server's save, if the checkpoint holds one."""
        record = self.saves.get(checkpoint)
        return None if record is None else server_save_id(checkpoint) or record.server_save

    def check_latest(self) -> None:
        """Raises if `latest/` is the `--out` of another run, which a save here would replace."""
        if (latest := self.saves.get(self.latest)) and latest.progress.is_at_best:
            raise ValueError(
                f"{self.latest} holds another run, and the run in {self.path} needs that name; "
                "move it away"
            )

    def save(self, learner: Learner, run: Record) -> tuple[Record, Future[None]]:
        """Starts to save the learner, with its own progress in place of `run`'s.

        All ranks call it, and then `on_commit` before they save again.
        """
        serial = self.newest.serial + 1 if self.newest else 1
        record = replace(run, progress=copy.deepcopy(learner.progress), serial=serial)
        path = self.path if record.progress.is_at_best else self.latest
        if path == self.latest:
            self._check_best(learner.model.communicator)
        return record, heterps.save(
            path, learner.model, learner.optimizer, extra=record.to_extra(), background=True
        )

    def on_commit(self, record: Record, rank: int) -> None:
        """Notes that the save of `record` has succeeded, and removes what it has outdated."""
        self.newest, self.is_changed = record, True
        if is_best := record.progress.is_at_best:
            self.best = record
        if is_best and rank == 0:
            # `latest/` does no harm if it stays when it is out of date.
            with suppress(OSError, heterps.CheckpointError):
                heterps.remove_checkpoint(self.latest)

    def _check_best(self, communicator: heterps.Communicator) -> None:
        """No lock keeps an erasure or another run out of a store, and `latest/` would undo it."""
        is_replaced = False
        if communicator.rank == 0:
            with suppress(ValueError):  # It holds no run, or the save will fail too.
                found = _stamp(read_record(self.path))
                is_replaced = self.best is None or found != _stamp(self.best)
        if communicator.broadcast(torch.tensor([int(is_replaced)]), 0):
            raise heterps.CheckpointError(
                f"another process has saved to {self.path} since this one opened it, so this run "
                "saves no more; once no other is running, --resume goes on from what is there"
            )

    def remove_remains(self) -> None:
        """Leaves no rows but those of `saves`, which have all just been saved again."""
        for path in (self.latest, self.path):
            if not heterps.remove_unused_parts(path):
                raise older_copy_error(path)


def _stamp(record: Record) -> tuple[int, list[float]]:
    """Tells saves apart: an erasure raises the serial, and no two runs take the same time."""
    return record.serial, [epoch.seconds for epoch in record.progress.epochs]


def older_copy_error(path: AnyPath) -> ValueError:
    """Returns the error for an erasure that has had to leave some parts."""
    if isinstance(path, heterps.StorePath):
        return ValueError(
            f"{path} still holds an older copy of the rows, which a save that was cut off has left "
            "or which cannot be removed; run the same command again in half an hour"
        )
    return ValueError(
        f"{path} still holds an older copy of the rows, which is being read or cannot be removed; "
        "run the same command again once that has passed"
    )


@contextmanager
def claim(path: AnyPath, option: str = "--out") -> Iterator[None]:
    """Makes the folder, and keeps all other writers out of it. One rank calls it.

    In an object store it keeps out none, but this process will not replace what they save.
    """
    with ExitStack() as stack:
        try:
            with _explained(path, option):
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(heterps.lock_folder(path))
        except heterps.CheckpointError:
            raise ValueError(
                f"another run is saving to {path}, or a writable server is, or some other "
                f"program; stop it, or give another {option}"
            ) from None
        yield


@contextmanager
def claim_run(path: AnyPath, option: str = "--out") -> Iterator[None]:
    """As `claim`, for both checkpoints of a run. It leaves no empty `latest/` of its own."""
    latest = path / _LATEST
    with claim(path, option):
        if latest.is_symlink() or (latest.exists() and not latest.is_dir()):
            raise ValueError(
                f"cannot save to {path}: {latest} is a file or a link, and a run keeps a "
                f"checkpoint under that name; move it away, or give another {option}"
            )
        # In a store, the removal of a folder could take another writer's new objects with it.
        stays = isinstance(latest, heterps.StorePath) or (
            latest.exists() and not any(latest.iterdir())
        )
        try:
            with claim(latest, option):
                yield
        finally:
            if not stays:
                with suppress(OSError):
                    latest.rmdir()


def check_writable(path: AnyPath, option: str) -> None:
    """Raises now what this rank's first save would. It follows `claim`."""
    if not isinstance(path, heterps.StorePath) and not (path / WRITER_LOCK).exists():
        raise ValueError(
            f"not all ranks see {path}; give {option} a folder that they share, or a bucket's URL"
        )
    with _explained(path, option):
        try_writing(path)
        if (path / _LATEST).is_dir():
            try_writing(path / _LATEST)


def check_publishable(publish: AnyPath, out: AnyPath) -> None:
    """A server that watches a checkpoint's folder passes over the full checkpoints within it."""
    # Two URLs of one folder may differ in their options, which `str` leaves out.
    taken = (str(out.resolve()), str((out / _LATEST).resolve()))
    if str(publish.resolve()) in taken or (publish / MANIFEST).exists():
        raise ValueError(f"--publish {publish} is a checkpoint's folder; give it one of its own")


@contextmanager
def _explained(path: AnyPath, option: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(
            f"cannot save to {path} ({error}); give {option} a folder that can be written"
        ) from error
