"""Keeping a server that only reads at the newest version in a folder."""

import logging
import time
from pathlib import Path

from heterps.checkpoint.files import disk_errors
from heterps.checkpoint.manifest import NAME, read_manifest
from heterps.errors import CheckpointError
from heterps.serving.arrivals import Arrival, Arrivals, Route, best_route
from heterps.serving.metrics import Metrics
from heterps.serving.tables import OtherTablesError, Tables

_log = logging.getLogger(__name__)

_SCAN_SECONDS = 0.1

# After a failure of the file system, which may pass with no change to any file.
_RETRY_SECONDS = 5.0


class Watcher:
    def __init__(self, folder: Path, given: list[Path], tables: Tables, metrics: Metrics) -> None:
        self._folder, self._tables, self._metrics = folder, tables, metrics
        self._arrivals = Arrivals(folder, self._note_refusal)
        with disk_errors("reading a checkpoint"):
            manifest = read_manifest(given[-1])
            saved_ns = (given[-1] / NAME).stat().st_mtime_ns
        self._served = Arrival.of(given[-1], manifest, saved_ns, scan=0)
        self._paths = list(given)
        """What loads the served version."""
        self._past = {manifest.id, manifest.chain, *manifest.parents}
        self._retries: dict[Path, float] = {}
        self._passed_over: set[str] = set()
        self._has_lost_folder = False

    def load(self) -> None:
        """The newest version. If none is newer that can be loaded, the one that was given."""
        with disk_errors("--watch"):
            self._arrivals.scan()
        self._catch_up()
        if not self._tables.is_loaded:
            with self._tables.crew.turn:
                self._tables.replace(list(map(str, self._paths)))

    def watch(self) -> None:
        while not self._tables.stopping.wait(_SCAN_SECONDS) and not self._tables.crew.failure:
            due = [path for path, at in self._retries.items() if at < time.monotonic()]
            for path in due:
                self._arrivals.pardon(path)
                del self._retries[path]
            if self._scan() or due:
                self._catch_up()
            if not self._tables.is_loaded:
                self._recover()

    def _scan(self) -> bool:
        try:
            is_new, self._has_lost_folder = self._arrivals.scan(), False
            return is_new
        except OSError as error:
            if not self._has_lost_folder:
                _log.warning("cannot look in %s: %s", self._folder, error)
            self._has_lost_folder = True
            return False

    def _catch_up(self) -> None:
        tables = self._tables
        while route := best_route(self._arrivals.usable(), self._served, self._past):
            if not self._take(route[:1] if route[0].is_delta and tables.is_loaded else route):
                return
        for its in self._arrivals.usable():
            is_ahead = its.chain != self._served.chain or its.number > self._served.number
            if its.id not in self._past | self._passed_over and (its.scan or is_ahead):
                self._passed_over.add(its.id)
                why = "does not follow" if its.is_delta else "is older than"
                served = f"number {self._served.number} of the chain that is being served"
                problem = f"it is number {its.number} of its chain, and {why} {served}"
                self._note_refusal(its.path, CheckpointError(problem))

    def _recover(self) -> None:
        """A delta has broken off. Any whole version is better than none."""
        if self._reload(self._paths):
            return self._catch_up()
        if route := best_route(self._arrivals.usable(), None, ()):
            self._take(route)
        if not self._tables.is_loaded:
            self._tables.stopping.wait(_RETRY_SECONDS)

    def _reload(self, paths: list[Path]) -> bool:
        try:
            with self._tables.crew.turn:
                self._tables.replace(list(map(str, paths)))
        except Exception as error:
            _log.error("cannot load the last version again: %s", error)
            return False
        _log.info("serving version %s again", self._tables.version)
        return True

    def _take(self, route: Route) -> bool:
        """Returns False if it has failed, and another route would fail too."""
        tables, began, new = self._tables, time.monotonic(), [its.path for its in route]
        paths = self._paths + new if route[0].is_delta else new
        try:
            with tables.crew.turn:
                self._apply(paths, in_place=route[0].is_delta and tables.is_loaded)
        except Exception as error:
            if tables.stopping.is_set() or tables.crew.failure:
                return False
            path = tables.last_opened if tables.last_opened in new else new[0]
            self._note_refusal(path, error)
            if isinstance(error, OSError):
                self._retries[path] = time.monotonic() + _RETRY_SECONDS
            return self._arrivals.refuse(path)
        if tables.manifest.chain != self._served.chain:
            self._past = set()
        scan = max(self._served.scan, *(its.scan for its in route))
        self._served = Arrival.of(new[-1], tables.manifest, route[-1].saved_ns, scan)
        self._paths = paths
        for its in (*route, self._served):
            self._past.update((its.id, its.chain, *its.parents))
        self._metrics.versions_applied += 1
        seconds = time.monotonic() - began
        _log.info(
            "serving version %s, from %r, after %.2f s", tables.version, str(new[-1]), seconds
        )
        return True

    def _apply(self, paths: list[Path], in_place: bool) -> None:
        if in_place:
            try:
                return self._tables.advance(str(paths[-1]))
            except OtherTablesError:
                pass
        self._tables.replace(list(map(str, paths)))

    def _note_refusal(self, path: Path, error: Exception) -> None:
        self._metrics.versions_refused += 1
        _log.warning("refused %r: %s", str(path), error)
