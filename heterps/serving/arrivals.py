"""The checkpoints in a watched folder, and which of them to serve next."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from heterps.checkpoint.manifest import NAME, Manifest, read_manifest
from heterps.errors import CheckpointError

Stamp = tuple[int, ...]

# A refused checkpoint's files must rest this long, or a slow copy would be tried at each scan.
_REST_SECONDS = 1.0


class Arrival(NamedTuple):
    """A checkpoint, without what its manifest says of tables."""

    path: Path
    id: str
    number: int
    parents: list[str]
    is_delta: bool
    bytes: int
    saved_ns: int

    @staticmethod
    def of(path: Path, manifest: Manifest, modified_ns: int) -> "Arrival":
        size, is_delta = sum(file.bytes for file in manifest.files()), manifest.kind == "delta"
        saved_ns = manifest.saved_ns or modified_ns
        return Arrival(
            path, manifest.id, manifest.number, manifest.parents, is_delta, size, saved_ns
        )


def _stamp(path: str | Path) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def _parts_stamp(folder: str) -> Stamp:
    with contextlib.suppress(OSError):
        return (hash(frozenset(map(_stamp, Path(folder).glob("parts-*/*")))),)
    return ()


@dataclass
class _Entry:
    stamp: Stamp
    arrival: Arrival | None
    parts: Stamp
    """As they were before the last attempt, or when it was last seen refused."""
    is_refused: bool = False
    changed_at: float = math.inf

    def may_be_mended(self, parts: Stamp) -> bool:
        if parts != self.parts:
            self.parts, self.changed_at = parts, time.monotonic()
        return time.monotonic() - self.changed_at >= _REST_SECONDS


class Arrivals:
    """A checkpoint is complete once it has a manifest. But a copy may bring that first, so one
    that was refused counts as new again after any of its files has changed.
    """

    def __init__(
        self, folder: Path, given: Sequence[Path], unreadable: Callable[[Path, Exception], None]
    ) -> None:
        """What the `given` folders hold now counts too, since deltas may follow it."""
        self._folder, self._unreadable = str(folder), unreadable
        self._entries: dict[str, _Entry] = {}
        self._given = {str(its): self._read_given(its) for its in given}

    def _read_given(self, path: Path) -> Arrival | None:
        """The watched folder may be given for the checkpoints in it, and be none itself."""
        if not (stamp := _stamp(path / NAME)) and str(path) == self._folder:
            return None
        return self._read(str(path), stamp).arrival

    def given(self, path: Path) -> Arrival | None:
        return self._given[str(path)]

    def scan(self) -> bool:
        """Returns whether anything is new. Raises OSError if the folder cannot be listed."""
        names = [name for name in os.listdir(self._folder) if not name.startswith(".")]
        watched = [self._folder, *(os.path.join(self._folder, name) for name in names)]
        entries, is_new = {}, False
        for path in dict.fromkeys((*watched, *self._given)):
            if not (stamp := _stamp(f"{path}/{NAME}")):
                continue
            entry = self._entries.get(path)
            is_mended = entry and entry.is_refused and entry.may_be_mended(_parts_stamp(path))
            if not entry or entry.stamp != stamp or is_mended:
                entry = self._read(path, stamp)
                if entry.arrival and path in self._given and path not in watched:
                    given = self._given[path]
                    entry.arrival = given if given and given.id == entry.arrival.id else None
                is_new |= entry.arrival is not None
            entries[path] = entry
        self._entries = entries
        return is_new

    def _read(self, path: str, stamp: Stamp) -> _Entry:
        parts, folder = _parts_stamp(path), Path(path)
        try:
            arrival = Arrival.of(folder, read_manifest(folder), stamp[0] if stamp else 0)
        except (CheckpointError, OSError) as error:
            self._unreadable(folder, error)
            may_pass = isinstance(error, OSError)
            return _Entry(() if may_pass else stamp, None, parts)
        return _Entry(stamp, arrival, parts)

    def set_refused(self, path: Path, is_refused: bool) -> None:
        if entry := self._entries.get(str(path)):
            entry.is_refused = is_refused

    def usable(self) -> list[Arrival]:
        """A full checkpoint within another's folder, such as the trainer's latest/, is not."""
        is_nested, outer = self._folder in self._entries, (self._folder, *self._given)
        return [
            its
            for path, entry in self._entries.items()
            if (its := entry.arrival) and not entry.is_refused
            if its.is_delta or not is_nested or path in outer
        ]


Route = list[Arrival]
"""Checkpoints that follow one another."""


def _next_deltas(arrivals: Sequence[Arrival]) -> dict[str, Arrival]:
    """For each id, the delta that leads on to the latest save."""
    following, ends = dict[str, Arrival](), dict[str, int]()
    for delta in sorted((its for its in arrivals if its.is_delta), key=lambda its: -its.number):
        end = max(ends.get(delta.id, 0), delta.saved_ns)
        for parent in delta.parents:
            if end > ends.get(parent, -1):
                ends[parent], following[parent] = end, delta
    return following


def best_route(arrivals: Sequence[Arrival], served: Arrival | None, since_ns: int) -> Route:
    """To the latest save that can be reached, by the fewest bytes. It starts with a delta of
    `served`, or else with a full checkpoint, and then ends with a save after `since_ns`.
    """
    following = _next_deltas(arrivals)

    def after(start: Arrival) -> Route:
        route = [start]
        while (delta := following.get(route[-1].id)) and delta.number > route[-1].number:
            route.append(delta)
        return route[1:]

    whole = ([its, *after(its)] for its in arrivals if not its.is_delta)
    options = [route for route in whole if route[-1].saved_ns > since_ns]
    options += filter(None, [served and after(served)])
    return max(
        options,
        key=lambda route: (route[-1].saved_ns, -sum(its.bytes for its in route)),
        default=[],
    )
