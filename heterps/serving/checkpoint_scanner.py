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

Fingerprint = tuple[int, ...]

# A refused checkpoint's files must rest this long, or a slow copy would be tried at each scan.
_REST_SECONDS = 1.0


class Candidate(NamedTuple):
    """A checkpoint, without what its manifest says of tables."""

    path: Path
    id: str
    number: int
    parents: list[str]
    is_delta: bool
    bytes: int
    saved_ns: int

    @staticmethod
    def of(path: Path, manifest: Manifest, modified_ns: int) -> "Candidate":
        size, is_delta = sum(file.bytes for file in manifest.files()), manifest.kind == "delta"
        saved_ns = manifest.saved_ns or modified_ns
        return Candidate(
            path, manifest.id, manifest.number, manifest.parents, is_delta, size, saved_ns
        )


def _fingerprint(path: str | Path) -> Fingerprint:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def _parts_fingerprint(folder: str) -> Fingerprint:
    with contextlib.suppress(OSError):
        return (hash(frozenset(map(_fingerprint, Path(folder).glob("parts-*/*")))),)
    return ()


@dataclass
class _Entry:
    fingerprint: Fingerprint
    candidate: Candidate | None
    parts: Fingerprint
    """As they were before the last attempt, or when it was last seen refused."""
    is_refused: bool = False
    changed_at: float = math.inf

    def may_be_repaired(self, parts: Fingerprint) -> bool:
        if parts != self.parts:
            self.parts, self.changed_at = parts, time.monotonic()
        return time.monotonic() - self.changed_at >= _REST_SECONDS


class CheckpointScanner:
    """A checkpoint is complete once it has a manifest. But a copy may bring that first, so one
    that was refused counts as new again after any of its files has changed.
    """

    def __init__(
        self, folder: Path, given: Sequence[Path], unreadable: Callable[[Path, Exception], None]
    ) -> None:
        """What the `given` folders hold now counts too, since deltas may follow it."""
        self._folder, self._unreadable = str(folder), unreadable
        self._entries: dict[str, _Entry] = {}
        self._given = {str(path): self._read_given(path) for path in given}

    def _read_given(self, path: Path) -> Candidate | None:
        """The watched folder may be given for the checkpoints in it, and be none itself."""
        if not (fingerprint := _fingerprint(path / NAME)) and str(path) == self._folder:
            return None
        return self._read(str(path), fingerprint).candidate

    def given(self, path: Path) -> Candidate | None:
        return self._given[str(path)]

    def scan(self) -> bool:
        """Returns whether anything is new. Raises OSError if the folder cannot be listed."""
        names = [name for name in os.listdir(self._folder) if not name.startswith(".")]
        watched = [self._folder, *(os.path.join(self._folder, name) for name in names)]
        entries, is_new = {}, False
        for path in dict.fromkeys((*watched, *self._given)):
            if not (fingerprint := _fingerprint(f"{path}/{NAME}")):
                continue
            entry = self._entries.get(path)
            is_repaired = (
                entry and entry.is_refused and entry.may_be_repaired(_parts_fingerprint(path))
            )
            if not entry or entry.fingerprint != fingerprint or is_repaired:
                entry = self._read(path, fingerprint)
                if entry.candidate and path in self._given and path not in watched:
                    given = self._given[path]
                    entry.candidate = given if given and given.id == entry.candidate.id else None
                is_new |= entry.candidate is not None
            entries[path] = entry
        self._entries = entries
        return is_new

    def _read(self, path: str, fingerprint: Fingerprint) -> _Entry:
        parts, folder = _parts_fingerprint(path), Path(path)
        try:
            candidate = Candidate.of(
                folder, read_manifest(folder), fingerprint[0] if fingerprint else 0
            )
        except (CheckpointError, OSError) as error:
            self._unreadable(folder, error)
            may_pass = isinstance(error, OSError)
            return _Entry(() if may_pass else fingerprint, None, parts)
        return _Entry(fingerprint, candidate, parts)

    def set_refused(self, path: Path, is_refused: bool) -> None:
        if entry := self._entries.get(str(path)):
            entry.is_refused = is_refused

    def usable(self) -> list[Candidate]:
        """A full checkpoint within another's folder, such as the trainer's latest/, is not."""
        is_nested, outer = self._folder in self._entries, (self._folder, *self._given)
        return [
            candidate
            for path, entry in self._entries.items()
            if (candidate := entry.candidate) and not entry.is_refused
            if candidate.is_delta or not is_nested or path in outer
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
