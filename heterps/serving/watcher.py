"""Keeping a server that only reads at the latest version in a folder."""

import contextlib
import logging
import math
import time

from heterps.checkpoint.files import disk_errors
from heterps.errors import CapacityError, CheckpointError
from heterps.paths import AnyPath, StorePath
from heterps.serving.checkpoint_scanner import Candidate, Chain, CheckpointScanner, best_chain
from heterps.serving.metrics import Metrics
from heterps.serving.tables import OtherTablesError, Tables

_log = logging.getLogger(__name__)

# Scans come this often, unless the folder is so large that they would take this share of the time.
_SCAN_SECONDS, _STORE_SCAN_SECONDS, _SCAN_SHARE = 0.1, 1.0, 0.02

# After a failure of the file system, which may pass with no change to any file.
_RETRY_SECONDS = 5.0


class Watcher:
    def __init__(
        self, folder: AnyPath, given: list[AnyPath], tables: Tables, metrics: Metrics
    ) -> None:
        self._folder, self._given, self._tables, self._metrics = folder, given, tables, metrics
        self._refusals: dict[AnyPath, str] = {}
        """Each refusal is counted once, and logged again only for another reason."""
        with disk_errors("--watch"):
            self._scanner = CheckpointScanner(folder, given, self._note_refusal)
        self._served: Candidate | None = None
        self._known: set[str] = set()
        """The ids that have been served, or passed over."""
        self._retries: dict[AnyPath, float] = {}
        """Refusals that are tried again at these times, or as soon as anything arrives."""
        self._pauses: dict[AnyPath, float] = {}
        """Before the next attempt at what looks damaged in a store."""
        self._has_lost_folder = False

    def load(self) -> None:
        """The latest version that loads, and none from before the one that was given."""
        with disk_errors("--watch"):
            self._scanner.scan()
        given = self._scanner.given(self._given[-1])
        with contextlib.suppress(CheckpointError, OSError):  # It may be gone, or be the folder.
            self._tables.require_tables_of(self._given[-1])
        self._catch_up(given.saved_ns - 1 if given else 0)
        if not self._tables.is_loaded:  # This raises the reason, unless it has just passed.
            self._load(self._given)
            self._served = Candidate.of(self._given[-1], self._tables.manifest, time.time_ns())
            self._catch_up()
        self._note_passed_over(since_ns=self._served.saved_ns if self._served else 0)

    def watch(self) -> None:
        is_stored = any(isinstance(path, StorePath) for path in (self._folder, *self._given))
        pause = least = _STORE_SCAN_SECONDS if is_stored else _SCAN_SECONDS
        while not self._tables.stopping.wait(pause) and not self._tables.ranks.failure:
            began = time.thread_time()
            is_new = self._scan()
            pause = max(least, (time.thread_time() - began) / _SCAN_SHARE)
            due = [path for path, at in self._retries.items() if is_new or at < time.monotonic()]
            for path in due:
                self._scanner.set_refused(path, False)
                del self._retries[path]
            if is_new or due:
                self._catch_up()
                self._note_passed_over()

    def _scan(self) -> bool:
        try:
            is_new, problem = self._scanner.scan(), self._scanner.error
        except OSError as error:
            is_new, problem = False, error
        if problem and not self._has_lost_folder:
            _log.warning("cannot look in %s: %s", self._folder, problem)
        self._has_lost_folder = problem is not None
        return is_new

    def _catch_up(self, since_ns: int = 0) -> None:
        """After a delta has broken off nothing is served, and then any whole version will do."""
        tables = self._tables
        while not tables.stopping.is_set() and not tables.ranks.failure:
            served = self._served if tables.is_loaded else None
            chain = best_chain(
                self._scanner.usable(), served, served.saved_ns if served else since_ns
            )
            if not chain:
                return
            self._serve(chain[:1] if chain[0].is_delta else chain)

    def _serve(self, chain: Chain) -> None:
        tables, began = self._tables, time.monotonic()
        try:
            chain = self._advance(chain[0]) if chain[0].is_delta else chain
            if not chain[0].is_delta:
                self._load([candidate.path for candidate in chain])
        except Exception as error:
            if not tables.stopping.is_set() and not tables.ranks.failure:
                failed = next(
                    (candidate for candidate in chain if candidate.path == tables.last_opened),
                    chain[-1],
                )
                self._refuse(failed.path, error)
            return
        if self._served is not None:
            self._metrics.versions_applied += 1
            where, seconds = str(chain[-1].path), time.monotonic() - began
            _log.info("serving version %s, from %r, after %.2f s", tables.version, where, seconds)
        # The folder may have been saved over since the scan, and a clock may have been set back.
        served = Candidate.of(chain[-1].path, tables.manifest, 0)
        earlier = [self._served] if self._served and chain[0].is_delta else []
        saved_ns = max(candidate.saved_ns for candidate in (*earlier, *chain, served))
        self._served = served._replace(saved_ns=saved_ns)
        for candidate in (*chain, self._served):
            self._known.update((candidate.id, *candidate.parents))
            self._refusals.pop(candidate.path, None)
            self._pauses.pop(candidate.path, None)

    def _advance(self, delta: Candidate) -> Chain:
        """Returns the delta alone if it has been applied, and else what it must be loaded with."""
        try:
            with self._tables.ranks.lock:
                self._tables.advance(delta.path)
            return [delta]
        except OtherTablesError:
            if chain := best_chain(self._scanner.usable(), None, delta.saved_ns - 1):
                return chain
            raise

    def _load(self, paths: list[AnyPath]) -> None:
        with self._tables.ranks.lock:
            self._tables.replace(paths)

    def _refuse(self, path: AnyPath, error: Exception) -> None:
        self._note_refusal(path, error)
        self._scanner.set_refused(path, True)
        if isinstance(error, OSError) or isinstance(error.__cause__, OSError):
            self._retries[path] = time.monotonic() + _RETRY_SECONDS
        elif isinstance(error, OtherTablesError):  # Its base may yet come.
            self._retries[path] = math.inf
        elif isinstance(path, StorePath) and not isinstance(error, CapacityError):
            pause = self._pauses.get(path, _RETRY_SECONDS)  # A copy or a bad reply may be why.
            self._retries[path], self._pauses[path] = time.monotonic() + pause, 2 * pause

    def _note_passed_over(self, since_ns: int = 0) -> None:
        """Those from before `since_ns` are history, and not worth a word."""
        if self._tables.stopping.is_set() or self._tables.ranks.failure:
            return
        served_ns = self._served.saved_ns if self._served else 0
        for candidate in sorted(self._scanner.usable(), key=lambda candidate: candidate.number):
            follows = candidate.is_delta and not self._known.isdisjoint(candidate.parents)
            is_overtaken = follows and candidate.saved_ns < served_ns
            if (
                candidate.id not in self._known
                and candidate.saved_ns > since_ns
                and not is_overtaken
            ):
                why = (
                    "is a delta that does not follow" if candidate.is_delta else "was saved before"
                )
                problem = CheckpointError(f"it {why} version {self._tables.version}")
                self._note_refusal(candidate.path, problem)
            self._known.add(candidate.id)

    def _note_refusal(self, path: AnyPath, error: Exception) -> None:
        self._metrics.versions_refused += path not in self._refusals
        if self._refusals.get(path) != (reason := str(error)):
            self._refusals[path] = reason
            _log.warning("refused %r: %s", str(path), reason)
