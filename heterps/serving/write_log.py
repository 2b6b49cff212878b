"""The write-ahead log of a writable server, which goes on from one checkpoint to the next."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

from heterps.checkpoint.background import BackgroundSave
from heterps.checkpoint.files import disk_errors, sync_folder
from heterps.checkpoint.manifest import NAME, read_manifest
from heterps.errors import CheckpointError
from heterps.serving.log_file import LogFile
from heterps.serving.requests import Write

# The longest that a group waits for the writes that are queued behind it. A sync takes more of the
# CPU than a write does, so large groups are worth that.
_COMMIT_DELAY_SECONDS = 0.01


class WriteLog:
    """A thread writes and syncs the writes in groups.

    During a save, a restart may find the old checkpoint or the new one. So each write after the
    save's moment goes to the files of both, and counts as synced once either would replay it.
    """

    def __init__(self, file: LogFile) -> None:
        self.file = file
        self.synced: Future[None] | None = None
        """It is done once all that was appended is on the disk, or has failed to get there."""
        self.failure: str | None = None
        """Why it takes nothing more."""
        self._next: tuple[LogFile, Future[None]] | None = None
        self._manifest_stamp, self._manifest_id = (0, 0), ""
        self._mutex, self._group = threading.Lock(), list[Write]()
        self._is_complete = threading.Event()
        self._thread = ThreadPoolExecutor(1, "heterps-log")

    def append(self, write: Write) -> None:
        """It does not wait for the disk; see `synced`."""
        with self._mutex:
            self._group.append(write)
            if len(self._group) == 1:
                self.synced = self._thread.submit(self._sync_group)

    def end_group(self) -> None:
        """Says that no more writes are queued, so that the sync need not wait for any."""
        with self._mutex:
            if self._group:
                self._is_complete.set()

    def begin_save(self, save: BackgroundSave) -> None:
        """At its moment. `synced` must be done."""
        self._next = LogFile(self.file.folder, save.checkpoint, self.file.platform), save

    def end_save(self, is_saved: bool) -> None:
        """The save and `synced` must be done."""
        if self._next is not None and is_saved:
            self.file = self._next[0]
        self._next = None

    def close(self) -> None:
        """Waits for the groups that are under way."""
        self._thread.shutdown()

    def _sync_group(self) -> None:
        self._is_complete.wait(_COMMIT_DELAY_SECONDS)
        with self._mutex:
            group, self._group = self._group, []
            self._is_complete.clear()
        if self.failure is not None:
            raise CheckpointError(self.failure)
        try:
            with disk_errors("the write-ahead log"):
                self._write(group)
        except Exception as error:
            self.failure = str(error) or repr(error)
            raise

    def _write(self, group: list[Write]) -> None:
        """A save removes the old file after its commit, and the new one if it fails."""
        (file := self.file).append(group)
        if self._next is not None:
            following, save = self._next
            following.append(group)
            if following.failure is not None:  # The old file will do only if no commit comes.
                wait([save])
        committed = self._committed()
        if self._next is not None and committed == following.checkpoint:
            if file.failure is not None:  # So a crash must no longer undo the rename.
                sync_folder(file.folder)
            file = following
        if file.failure is not None:
            raise CheckpointError(file.failure)
        if file.checkpoint != committed:  # No restart would read it.
            raise CheckpointError(f"the checkpoint that {file.path} follows has been replaced")

    def _committed(self) -> str:
        """The id of the checkpoint that the folder holds."""
        status = (self.file.folder / NAME).stat()
        if (stamp := (status.st_ino, status.st_ctime_ns)) != self._manifest_stamp:
            self._manifest_id, self._manifest_stamp = read_manifest(self.file.folder).id, stamp
        return self._manifest_id
