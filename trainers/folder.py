"""The folder of `--out`: a checkpoint of the best epoch, with any later state in `latest/`.

A save goes to one of the two, is atomic, and holds all that the run needs to go on. So whenever the
run is killed, the newer of the two can be resumed, and the best epoch that it names is in place.
"""

import copy
import fcntl
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import heterps

from .learner import Learner
from .record import Record, read_record

_MANIFEST = "manifest.json"
_PARTS = re.compile("parts-[0-9a-f]{32}")
_LOCK = "writer.lock"  # A writable server takes the same one.


class Folder:
    """The saves in a folder, which need not exist.

    Attributes:
        path: The folder, and the checkpoint of the best epoch.
        best: The record there, if any.
        newest: The record of the last save, if any.
        saves: Each checkpoint's record when the folder was opened, that of `latest/` first.
        is_changed: Whether this object has saved.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._latest = path, path / "latest"
        self.saves = {
            its: read_record(its) for its in (self._latest, path) if (its / _MANIFEST).exists()
        }
        self.best, latest = self.saves.get(path), self.saves.get(self._latest)
        is_later = latest and (self.best is None or latest.serial > self.best.serial)
        self.newest = latest if is_later else self.best
        self.is_changed = False

    @property
    def newest_path(self) -> Path:
        """The checkpoint of the last save."""
        return self.path if self.newest is self.best else self._latest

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

    def save(self, learner: Learner, run: Record) -> Record:
        """Saves the learner, with its own progress in place of `run`'s. All ranks call it."""
        serial = self.newest.serial + 1 if self.newest else 1
        record = replace(run, progress=copy.deepcopy(learner.progress), serial=serial)
        is_best = record.progress.is_at_best
        path = self.path if is_best else self._latest
        heterps.save(path, learner.model, learner.optimizer, extra=record.to_extra())
        self.newest, self.is_changed = record, True
        if is_best:
            self.best = record
            if learner.model.communicator.rank == 0:
                self._remove_latest()
        return record

    def remove_remains(self) -> None:
        """Leaves no rows but those of `saves`, which have all just been saved again."""
        for path in (self._latest, self.path):
            parts = [its for its in path.glob("*") if _PARTS.fullmatch(its.name)]
            if path not in self.saves:  # A first save was killed.
                for its in parts:
                    shutil.rmtree(its)
            elif len(parts) > 1:
                raise ValueError(
                    f"{path} still holds an older copy of the rows, which is being read or cannot "
                    "be removed; run the same command again once that has passed"
                )

    def _remove_latest(self) -> None:
        """It is out of date, so it does no harm if it stays. Without a manifest, it is not read."""
        with suppress(OSError):
            (self._latest / _MANIFEST).unlink(missing_ok=True)
            for parts in self._latest.glob("parts-*"):
                shutil.rmtree(parts)
            self._latest.rmdir()


@contextmanager
def claim(path: Path, option: str = "--out") -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it. One rank calls it."""
    with _explained(path, option):
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / _LOCK).open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another run is saving to {path}, or a writable server is; stop it, or give "
                f"another {option}"
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield


def check_writable(path: Path, option: str) -> None:
    """Raises now what this rank's first save would. It follows `claim`."""
    if not (path / _LOCK).exists():
        raise ValueError(f"not all ranks see {path}; give {option} a folder that they share")
    with _explained(path, option):
        for folder in filter(Path.exists, (path, path / "latest")):
            tempfile.TemporaryFile(dir=folder).close()


def is_only_a_checkpoint(path: Path) -> bool:
    """Whether it is a folder, and no link, with nothing but what a save writes, whole or not."""
    if path.is_symlink() or not path.is_dir():
        return False
    return all(its.name == _MANIFEST or _PARTS.fullmatch(its.name) for its in path.iterdir())


def check_publishable(publish: Path, out: Path) -> None:
    """A server that watches a checkpoint's folder passes over the full checkpoints within it."""
    taken = (out.resolve(), (out / "latest").resolve())
    if publish.resolve() in taken or (publish / _MANIFEST).exists():
        raise ValueError(f"--publish {publish} is a checkpoint's folder; give it one of its own")


@contextmanager
def _explained(path: Path, option: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(
            f"cannot save to {path} ({error}); give {option} a folder that can be written"
        ) from error
