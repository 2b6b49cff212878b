"""The checkpoints in a watched folder, and which of them to serve next."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from heterps.checkpoint.manifest import NAME, Manifest, read_manifest
from heterps.errors import CheckpointError

Stamp = tuple[int, ...]


class Arrival(NamedTuple):
    """A checkpoint, without what its manifest says of tables."""

    path: Path
    id: str
    chain: str
    number: int
    parents: list[str]
    is_delta: bool
    bytes: int
    saved_ns: int
    scan: int
    """The scan that found it."""

    @staticmethod
    def of(path: Path, manifest: Manifest, saved_ns: int, scan: int) -> "Arrival":
        place = manifest.id, manifest.chain, manifest.number, manifest.parents
        size = sum(file.bytes for file in manifest.files())
        return Arrival(path, *place, manifest.kind == "delta", size, saved_ns, scan)


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def _parts_stamp(folder: Path) -> Stamp:
    with contextlib.suppress(OSError):
        return (hash(frozenset(map(_stamp, folder.glob("parts-*/*")))),)
    return ()


@dataclass
class _Entry:
    stamp: Stamp
    arrival: Arrival | None
    parts: Stamp
    """As they were before the last attempt."""
    is_refused: bool = False


class Arrivals:
    """A checkpoint is complete once it has a manifest. But a copy may bring that first, so one
    that was refused counts as new again whenever any of its files changes.
    """

    def __init__(self, folder: Path, unreadable: Callable[[Path, Exception], None]) -> None:
        self._folder, self._unreadable = folder, unreadable
        self._entries: dict[Path, _Entry] = {}
        self._scans = 0

    def scan(self) -> bool:
        """Returns whether anything is new. Raises OSError if the folder cannot be listed."""
        names = [name for name in os.listdir(self._folder) if not name.startswith(".")]
        entries, is_new = {}, False
        for path in (self._folder, *(self._folder / name for name in names)):
            if not (stamp := _stamp(path / NAME)):
                continue
            entry = self._entries.get(path)
            if not entry or entry.stamp != stamp or self._was_mended(path, entry):
                entry, is_new = self._read(path, stamp, entry), True
            entries[path] = entry
        self._entries, self._scans = entries, self._scans + 1
        return is_new

    def _was_mended(self, path: Path, entry: _Entry) -> bool:
        return entry.is_refused and entry.parts != _parts_stamp(path)

    def _read(self, path: Path, stamp: Stamp, before: _Entry | None) -> _Entry:
        parts = _parts_stamp(path)
        try:
            arrival = Arrival.of(path, read_manifest(path), stamp[0], self._scans)
        except (CheckpointError, OSError) as error:
            self._unreadable(path, error)
            return _Entry(stamp, None, parts)
        if before and before.arrival and not before.is_refused and before.arrival.id == arrival.id:
            arrival = before.arrival  # A change of owner or mode is no arrival.
        return _Entry(stamp, arrival, parts)

    def refuse(self, path: Path) -> bool:
        """Returns False if it was not among the `usable`."""
        if (entry := self._entries.get(path)) is None or entry.is_refused:
            return False
        entry.is_refused = True
        return True

    def pardon(self, path: Path) -> None:
        if entry := self._entries.get(path):
            entry.is_refused = False

    def usable(self) -> list[Arrival]:
        """A full checkpoint within another's folder, such as the trainer's latest/, is not."""
        found = [
            its.arrival for its in self._entries.values() if its.arrival and not its.is_refused
        ]
        is_nested = self._folder in self._entries
        return [its for its in found if its.is_delta or not is_nested or its.path == self._folder]


Route = list[Arrival]
"""Checkpoints that follow one another."""


class Routes:
    """From each checkpoint, the deltas that lead furthest."""

    def __init__(self, arrivals: Iterable[Arrival]) -> None:
        self._next: dict[str, Arrival] = {}
        ends: dict[str, tuple[int, int, int]] = {}
        deltas = (its for its in arrivals if its.is_delta)
        for delta in sorted(deltas, key=lambda its: -its.number):
            end = max(ends.get(delta.id, (0, 0, 0)), (delta.scan, delta.number, delta.saved_ns))
            for parent in delta.parents:
                if end > ends.get(parent, (-1,)):
                    ends[parent], self._next[parent] = end, delta

    def after(self, start: Arrival) -> Route:
        route = [start]
        while (delta := self._next.get(route[-1].id)) and delta.number > route[-1].number:
            route.append(delta)
        return route[1:]


def _scan_of(route: Route) -> int:
    return max(its.scan for its in route)


def _is_newer(route: Route, served: Arrival, past: Collection[str]) -> bool:
    """What comes later is newer, unless it is an earlier part of the chain that is being served.

    Of what came together, the number decides within a chain, and the time of saving between them.
    """
    end, is_kin = route[-1], route[-1].chain == served.chain
    is_ahead = end.number > served.number if is_kin else end.saved_ns > served.saved_ns
    if _scan_of(route) <= served.scan:
        return _scan_of(route) == served.scan and is_ahead
    is_branch = end.id not in past and end.saved_ns > served.saved_ns
    return is_ahead or not is_kin or is_branch


def best_route(arrivals: list[Arrival], served: Arrival | None, past: Collection[str]) -> Route:
    """The newest that can be reached, by the fewest bytes. It starts with a full checkpoint, or
    with a delta that applies to `served`. `past` has the ids that `served` is known to follow.
    """
    routes = Routes(arrivals)
    options = [[its, *routes.after(its)] for its in arrivals if not its.is_delta]
    if served is not None:
        options = [its for its in options if _is_newer(its, served, past)]
        options += filter(None, [routes.after(served)])
    saved_ns: dict[str, int] = defaultdict(int)
    for *_, end in options:
        saved_ns[end.chain] = max(saved_ns[end.chain], end.saved_ns)
    # Routes to one end are as new as the latest of them.
    scans: dict[str, int] = defaultdict(int)
    for route in options:
        scans[route[-1].id] = max(scans[route[-1].id], _scan_of(route))

    def merit(route: Route) -> tuple[int, ...]:
        end = route[-1]
        return scans[end.id], saved_ns[end.chain], end.number, -sum(its.bytes for its in route)

    return max(options, key=merit, default=[])
