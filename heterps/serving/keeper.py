"""A writable server's changes, and the folder that they are saved in."""

import logging
import os
import time

from heterps.checkpoint.files import disk_errors, map_file
from heterps.checkpoint.folder import lock
from heterps.checkpoint.manifest import NAME, read_manifest
from heterps.checkpoint.reader import open_checkpoint
from heterps.errors import CheckpointError, StateError
from heterps.serving.metrics import Metrics
from heterps.serving.receipts import Receipts, read_receipts
from heterps.serving.requests import Write
from heterps.serving.settings import Settings
from heterps.serving.tables import Tables

_log = logging.getLogger(__name__)

# The trainer locks the same file, since either would save over what the other has saved.
_LOCK = "writer.lock"


class Keeper:
    """It lives on rank 0, and its callers hold the crew's turn."""

    def __init__(self, settings: Settings, tables: Tables, metrics: Metrics) -> None:
        self._tables, self._metrics, self._paths = tables, metrics, settings.checkpoints
        self._folder = settings.out or settings.checkpoints[0]
        self._receipts, self._others = Receipts(), dict[str, memoryview]()
        self.saved_at = time.monotonic()
        with disk_errors("--writable"):
            self._begin()

    def _begin(self) -> None:
        given = read_manifest(self._paths[-1])
        self._folder.mkdir(parents=True, exist_ok=True)
        try:  # It stays open until the exit.
            if not lock(os.open(self._folder / _LOCK, os.O_WRONLY | os.O_CREAT, 0o666)):
                _log.warning("%s cannot be locked, so let nothing else save there", self._folder)
        except BlockingIOError:
            raise StateError(
                f"another server saves to {self._folder}, or a training run does; stop it, or "
                "give another --out"
            ) from None
        self._origin = given.id
        if (self._folder / NAME).exists():  # The same command must go on where it stopped.
            with open_checkpoint(self._folder) as standing:
                self._origin = read_receipts(standing)[0]
            if given.id not in (standing.manifest.id, self._origin):
                raise CheckpointError(
                    f"--out {self._folder} holds a checkpoint that no server made from what "
                    f"{self._paths[-1]} holds now; give another folder, or serve that one"
                )
            self._paths = [self._folder]

    def load(self) -> None:
        """The dense state is mapped, and so outlasts its files for each save to pass on."""
        with disk_errors("--writable"), open_checkpoint(self._paths[-1]) as checkpoint:
            self._receipts, files = read_receipts(checkpoint)[1], checkpoint.manifest.values()
            files.pop("receipts", None)
            self._others = {name: map_file(checkpoint.folder, its) for name, its in files.items()}
        self._tables.replace(list(map(str, self._paths)))
        if self._tables.manifest.id != checkpoint.manifest.id:
            raise CheckpointError(f"{checkpoint.path} was replaced during the start; start again")

    def write(self, write: Write) -> None:
        if self._receipts.is_repeat(write):
            self._metrics.repeated_writes += 1
            return
        values = self._tables.write(write.operation, write.table, tensors=write.tensors)
        self._receipts.add(write)
        if values is not None:
            write.outputs["VALUES"] = values.reshape(write.shape)

    def save(self, always: bool = True) -> None:
        """Unless `always`, only if there have been writes."""
        if not always and not self._tables.writes:
            return
        values = {name: iter([data]) for name, data in self._others.items()}
        values["receipts"] = self._receipts.packed(self._origin).pieces()
        try:
            self._tables.save(str(self._folder), values=values)
        except Exception:
            self._metrics.failed_saves += 1
            raise
        finally:
            self.saved_at = time.monotonic()
        self._metrics.saves += 1
        _log.info("saved version %s in %s", self._tables.version, self._folder)
