"""Keeping a server that only reads at the latest version in a folder."""

import contextlib
import logging
import math
import time
from pathlib import Path

from heterps.checkpoint.files import disk_errors
from heterps.errors import CheckpointError
from heterps.serving.arrivals import Arrival, Arrivals, Route, best_route
from heterps.serving.metrics import Metrics
from heterps.serving.tables import OtherTablesError, Tables

_log = logging.getLogger(__name__)

# Scans come this often, unless the folder is so large that they would take this share of the time.
_SCAN_SECONDS, _SCAN_SHARE = 0.1, 0.02

# After a failure of the file system, which may pass with no change to any file.
_RETRY_SECONDS = 5.0


class Watcher:
    def __init__(self, folder: Path, given: list[Path], tables: Tables, metrics: Metrics) -> None:
        self._folder, self._given, self._tables, self._metrics = folder, given, tables, metrics
        self._told: dict[Path, str] = {}
        """Each refusal is counted once, and logged again only for another reason."""
        self._arrivals = Arrivals(folder, given, self._note_refusal)
        self._served: Arrival | None = None
        self._known: set[str] = set()
        """The ids that have been served, or passed over."""
        self._retries: dict[Path, float] = {}
        """Refusals that are tried again at these times, or as soon as anything arrives."""
        self._has_lost_folder = False

    def load(self) -> None:
        """The latest version that loads, and none from before the one that was given."""
        with disk_errors("--watch"):
            self._arrivals.scan()
        given = self._arrivals.given(self._given[-1])
        with contextlib.suppress(CheckpointError, OSError):  # It may be gone, or be the folder.
            self._tables.require_tables_of(self._given[-1])
        self._catch_up(given.saved_ns - 1 if given else 0)
        if not self._tables.is_loaded:  # This raises the reason, unless it has just passed.
            self._load(self._given)
            self._served = Arrival.of(self._given[-1], self._tables.manifest, time.time_ns())
            self._catch_up()
        self._note_passed_over(since_ns=self._served.saved_ns if self._served else 0)

    def watch(self) -> None:
        pause = _SCAN_SECONDS
        while not self._tables.stopping.wait(pause) and not self._tables.crew.failure:
            began = time.thread_time()
            is_new = self._scan()
            pause = max(_SCAN_SECONDS, (time.thread_time() - began) / _SCAN_SHARE)
            due = [path for path, at in self._retries.items() if is_new or at < time.monotonic()]
            for path in due:
                self._arrivals.set_refused(path, False)
                del self._retries[path]
            if is_new or due:
                self._catch_up()
                self._note_passed_over()

    def _scan(self) -> bool:
        try:
            is_new, self._has_lost_folder = self._arrivals.scan(), False
            return is_new
        except OSError as error:
            if not self._has_lost_folder:
                _log.warning("cannot look in %s: %s", self._folder, error)
            self._has_lost_folder = True
            return False

    def _catch_up(self, since_ns: int = 0) -> None:
        """After a delta has broken off nothing is served, and then any whole version will do."""
        tables = self._tables
        while not tables.stopping.is_set() and not tables.crew.failure:
            served = self._served if tables.is_loaded else None
            route = best_route(
                self._arrivals.usable(), served, served.saved_ns if served else since_ns
            )
            if not route:
                return
            self._take(route[:1] if route[0].is_delta else route)

    def _take(self, route: Route) -> None:
        tables, began = self._tables, time.monotonic()
        try:
            route = self._advance(route[0]) if route[0].is_delta else route
            if not route[0].is_delta:
                self._load([its.path for its in route])
        except Exception as error:
            if not tables.stopping.is_set() and not tables.crew.failure:
                failed = next((its for its in route if its.path == tables.last_opened), route[-1])
                self._refuse(failed.path, error)
            return
        if self._served is not None:
            self._metrics.versions_applied += 1
            where, seconds = str(route[-1].path), time.monotonic() - began
            _log.info("serving version %s, from %r, after %.2f s", tables.version, where, seconds)
        # The folder may have been saved over since the scan, and a clock may have been set back.
        served = Arrival.of(route[-1].path, tables.manifest, 0)
        earlier = [self._served] if self._served and route[0].is_delta else []
        saved_ns = max(its.saved_ns for its in (*earlier, *route, served))
        self._served = served._replace(saved_ns=saved_ns)
        for its in (*route, self._served):
            self._known.update((its.id, *its.parents))
            self._told.pop(its.path, None)

    def _advance(self, delta: Arrival) -> Route:
        """Returns the delta alone if it has been applied, and else what it must be loaded with."""
        try:
            with self._tables.crew.turn:
                self._tables.advance(str(delta.path))
            return [delta]
        except OtherTablesError:
            if route := best_route(self._arrivals.usable(), None, delta.saved_ns - 1):
                return route
            raise

    def _load(self, paths: list[Path]) -> None:
        with self._tables.crew.turn:
            self._tables.replace(list(map(str, paths)))

    def _refuse(self, path: Path, error: Exception) -> None:
        self._note_refusal(path, error)
        self._arrivals.set_refused(path, True)
        if isinstance(error, OSError):
            self._retries[path] = time.monotonic() + _RETRY_SECONDS
        elif isinstance(error, OtherTablesError):  # Its base may yet come.
            self._retries[path] = math.inf

    def _note_passed_over(self, since_ns: int = 0) -> None:
        """Those from before `since_ns` are history, and not worth a word."""
        if self._tables.stopping.is_set() or self._tables.crew.failure:
            return
        served_ns = self._served.saved_ns if self._served else 0
        for its in sorted(self._arrivals.usable(), key=lambda its: its.number):
            follows = its.is_delta and not self._known.isdisjoint(its.parents)
            is_overtaken = follows and its.saved_ns < served_ns
            if its.id not in self._known and its.saved_ns > since_ns and not is_overtaken:
                why = "is a delta that does not follow" if its.is_delta else "was saved before"
                problem = CheckpointError(f"it {why} version {self._tables.version}")
                self._note_refusal(its.path, problem)
            self._known.add(its.id)

    def _note_refusal(self, path: Path, error: Exception) -> None:
        self._metrics.versions_refused += path not in self._told
        if self._told.get(path) != (reason := str(error)):
            self._told[path] = reason
            _log.warning("refused %r: %s", str(path), reason)
