"""The checkpoints in a watched folder, and which of them to serve next."""

import contextlib
import heapq
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from heterps.checkpoint.manifest import NAME, Manifest, read_manifest
from heterps.errors import CheckpointError
from heterps.paths import AnyPath, StorePath

Fingerprint = tuple[int, ...]

# A refused checkpoint's files must rest this long, or a slow copy would be tried at each scan.
_REST_SECONDS = 1.0

# A store dates an object to the second, so two manifests that come this close may look alike.
_ALIKE_SECONDS = 2.0


class Candidate(NamedTuple):
    """A checkpoint, without what its manifest says of tables."""

    path: AnyPath
    id: str
    number: int
    parents: list[str]
    is_delta: bool
    bytes: int
    saved_ns: int

    @staticmethod
    def of(path: AnyPath, manifest: Manifest, modified_ns: int) -> "Candidate":
        size, is_delta = sum(file.bytes for file in manifest.files()), manifest.kind == "delta"
        saved_ns = manifest.saved_ns or modified_ns
        return Candidate(
            path, manifest.id, manifest.number, manifest.parents, is_delta, size, saved_ns
        )


def _fingerprint(path: AnyPath) -> Fingerprint:
    """It begins with the file's time, and is empty if there is none. A failing store raises."""
    if isinstance(path, StorePath):
        with contextlib.suppress(FileNotFoundError):
            size, modified_ns = path.stat()
            return modified_ns, size
    else:
        with contextlib.suppress(OSError):
            status = path.stat()
            return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
    return ()


def _parts_fingerprint(folder: AnyPath) -> Fingerprint:
    """A store is not asked for it. The watcher tries a refused checkpoint there by the clock."""
    if isinstance(folder, Path):
        with contextlib.suppress(OSError):
            return (hash(frozenset(map(_fingerprint, folder.glob("parts-*/*")))),)
    return ()


def _folders_in(folder: AnyPath) -> list[AnyPath]:
    if isinstance(folder, StorePath):
        return [path for path, stat in folder.listing().items() if stat is None]
    return list(folder.iterdir())


@dataclass
class _Entry:
    fingerprint: Fingerprint
    """Of the manifest."""
    candidate: Candidate | None = None
    parts: Fingerprint = ()
    """As they were before the last attempt, or when it was last seen refused."""
    read_again_at: float = math.inf
    is_refused: bool = False
    changed_at: float = math.inf
    made_at: float = field(default_factory=time.monotonic)
    looked_at: float = 0.0

    def may_be_repaired(self, parts: Fingerprint) -> bool:
        if parts != self.parts:
            self.parts, self.changed_at = parts, time.monotonic()
        return time.monotonic() - self.changed_at >= _REST_SECONDS


def _due_in_a_store(entries: dict[AnyPath, _Entry]) -> set[AnyPath]:
    """Each look costs a request. So among the folders with a manifest, and among those with none
    yet, a scan takes the two newest and the one that has waited longest.
    """
    due = set[AnyPath]()
    for has_manifest in (False, True):
        some = [path for path, entry in entries.items() if bool(entry.fingerprint) == has_manifest]
        due.update(
            heapq.nlargest(2, some, lambda p: (entries[p].fingerprint[:1], entries[p].made_at)),
            heapq.nsmallest(1, some, lambda path: entries[path].looked_at),
        )
    return due


class CheckpointScanner:
    """A checkpoint is complete once it has a manifest. But a copy may bring that first, so one
    that was refused counts as new again after any of its files has changed.
    """

    def __init__(
        self,
        folder: AnyPath,
        given: Sequence[AnyPath],
        unreadable: Callable[[AnyPath, Exception], None],
    ) -> None:
        """What the `given` folders hold now counts too, since deltas may follow it."""
        self._folder, self._unreadable = folder, unreadable
        self._entries: dict[AnyPath, _Entry] = {}
        self._given = {path: self._read_given(path) for path in given}
        self.error: OSError | None = None
        """Why the last scan has left a folder for the next."""

    def _read_given(self, path: AnyPath) -> Candidate | None:
        """The watched folder may be given for the checkpoints in it, and be none itself."""
        if not (fingerprint := _fingerprint(path / NAME)) and path == self._folder:
            return None
        return self._read(path, fingerprint).candidate

    def given(self, path: AnyPath) -> Candidate | None:
        return self._given[path]

    def scan(self) -> bool:
        """Returns whether anything is new. Raises OSError if the folder cannot be listed."""
        within = (path for path in _folders_in(self._folder) if not path.name.startswith("."))
        watched = dict.fromkeys((self._folder, *within))
        paths, is_new, self.error = watched | self._given, False, None
        self._entries = {path: entry for path, entry in self._entries.items() if path in paths}
        stored: dict[AnyPath, _Entry] = {
            path: entry
            for path, entry in self._entries.items()
            if isinstance(path, StorePath) and path != self._folder
        }
        resting = stored.keys() - _due_in_a_store(stored)
        for path in paths:
            if path not in resting:
                try:
                    is_new |= self._look_at(path, path in watched)
                except OSError as error:
                    self.error = error
        return is_new

    def _look_at(self, path: AnyPath, is_watched: bool) -> bool:
        """Returns whether it holds something new."""
        entry, now = self._entries.get(path) or _Entry(()), time.monotonic()
        entry.looked_at, fingerprint = now, _fingerprint(path / NAME)
        is_changed = fingerprint != entry.fingerprint or (
            entry.is_refused and entry.may_be_repaired(_parts_fingerprint(path))
        )
        if not is_changed and now < entry.read_again_at:
            self._entries[path] = entry
            return False
        new = self._read(path, fingerprint) if fingerprint else _Entry(())
        if not is_changed and new.candidate and new.candidate == entry.candidate:
            entry.read_again_at = math.inf
            return False
        if new.candidate and not is_watched:
            given = self._given[path]
            new.candidate = given if given and given.id == new.candidate.id else None
        self._entries[path], new.looked_at = new, now
        return new.candidate is not None

    def _read(self, path: AnyPath, fingerprint: Fingerprint) -> _Entry:
        entry = _Entry(fingerprint, None, _parts_fingerprint(path))
        if is_stored := isinstance(path, StorePath):
            entry.read_again_at = time.monotonic() + _ALIKE_SECONDS
        try:
            modified_ns = fingerprint[0] if fingerprint else 0
            entry.candidate = Candidate.of(path, read_manifest(path), modified_ns)
        except (CheckpointError, OSError) as error:
            if is_stored and isinstance(error, OSError):
                raise
            self._unreadable(path, error)
            if isinstance(error, OSError):  # It may pass.
                entry.read_again_at = 0.0
        return entry

    def set_refused(self, path: AnyPath, is_refused: bool) -> None:
        if entry := self._entries.get(path):
            entry.is_refused = is_refused

    def usable(self) -> list[Candidate]:
        """A full checkpoint within another's folder, such as the trainer's latest/, is not."""
        own, outer = self._entries.get(self._folder), (self._folder, *self._given)
        return [
            candidate
            for path, entry in self._entries.items()
            if (candidate := entry.candidate) and not entry.is_refused
            if candidate.is_delta or (own and not own.fingerprint) or path in outer
        ]


Chain = list[Candidate]
"""Checkpoints that follow one another."""


def _next_deltas(candidates: Sequence[Candidate]) -> dict[str, Candidate]:
    """For each id, the delta that leads on to the latest save."""
    following, ends = dict[str, Candidate](), dict[str, int]()
    for delta in sorted(
        (candidate for candidate in candidates if candidate.is_delta),
        key=lambda candidate: -candidate.number,
    ):
        end = max(ends.get(delta.id, 0), delta.saved_ns)
        for parent in delta.parents:
            if end > ends.get(parent, -1):
                ends[parent], following[parent] = end, delta
    return following


def best_chain(candidates: Sequence[Candidate], served: Candidate | None, since_ns: int) -> Chain:
    """To the latest save that can be reached, by the fewest bytes. It starts with a delta of
    `served`, or else with a full checkpoint, and then ends with a save after `since_ns`.
    """
    following = _next_deltas(candidates)

    def after(start: Candidate) -> Chain:
        chain = [start]
        while (delta := following.get(chain[-1].id)) and delta.number > chain[-1].number:
            chain.append(delta)
        return chain[1:]

    whole = ([candidate, *after(candidate)] for candidate in candidates if not candidate.is_delta)
    options = [chain for chain in whole if chain[-1].saved_ns > since_ns]
    options += filter(None, [served and after(served)])
    return max(
        options,
        key=lambda chain: (chain[-1].saved_ns, -sum(candidate.bytes for candidate in chain)),
        default=[],
    )
