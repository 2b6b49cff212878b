"""The tables' place in their chain of checkpoints: what a save makes of it, even if it fails.

A delta that has failed may have been committed all the same, with only the answer lost. So it
counts as a full checkpoint does: the next delta holds its changes too, and also applies to it.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from heterps.backend import Interruptible
from heterps.checkpoint.background import BackgroundSave, wait_for_saves_to
from heterps.checkpoint.target import CheckpointTarget, described_error, retold_error
from heterps.paths import PathLike, as_path
from heterps.table.group import TableGroup
from heterps.table.layout import CHANGED, SAVED
from heterps.table.table import History, Link, Table

T = TypeVar("T")
Stamps = Sequence[Sequence[tuple[int, ...]]]
"""Each group's `stamps()`."""

_MARKS_AT_ONCE = 2**22


def shared_link(tables: list[Table]) -> Link | None:
    """Tables that were saved apart may have a checkpoint in common, or none."""
    links = [table.history.link for table in tables if table.history.link]
    if len(links) < len(tables):
        return None
    common = set.intersection(*(set(link.parents) for link in links))
    parents = [parent for parent in links[0].parents if parent in common]
    number, has_delta = max(link.number for link in links), any(link.has_delta for link in links)
    saved_ns = max(link.saved_ns for link in links)
    return Link(links[0].chain, number, parents, has_delta, saved_ns) if parents else None


def advance(groups: Sequence[TableGroup], stamps: Stamps, link: Link, restarts: bool) -> None:
    """If it `restarts`, changes count from now on.

    The links go first and come back last, so that an interruption leaves no wrong one.
    """
    parents = link.parents[-1:] if restarts else link.parents
    for table in (table for group in groups for table in group.tables):
        table.history.link = None
        if restarts:
            table.history.restart()
    for group, before in zip(groups, stamps, strict=True):
        for side in group.sides:
            marks = side.tiers.marks()
            marks[:, SAVED] = True
            if restarts:
                marks[:, CHANGED] = False
        for table, stamp, now in zip(group.tables, before, group.stamps(), strict=True):
            if now != stamp:  # A late replay's marks have just been cleared.
                table.history.lose_track()
            table.history.link = replace(link, parents=parents, stamp=stamp)


class _ChangedRows:
    """A group's marks of change, a bit for each row number."""

    def __init__(self, group: TableGroup) -> None:
        self._group = weakref.ref(group)
        self._bits: list[list[NDArray[np.uint8]]] = [
            [np.packbits(some.cpu().numpy()) for some in self._marks(side)] for side in group.sides
        ]

    @staticmethod
    def _marks(side: TableGroup) -> Sequence[torch.Tensor]:
        return torch.split(side.tiers.marks()[:, CHANGED], _MARKS_AT_ONCE)

    def mark_again(self, group: TableGroup) -> bool:
        """False if the rows have moved to another group since, and so have other numbers."""
        if self._group() is not group:
            return False
        for side, pieces in zip(group.sides, self._bits, strict=True):
            for marks, bits in zip(self._marks(side), pieces, strict=False):
                marks |= torch.from_numpy(np.unpackbits(bits, count=len(marks)) > 0).to(
                    marks.device
                )
        self._bits = [[] for _ in group.sides]  # The group's other tables need not repeat it.
        return True


@dataclass
class _Undo:
    """How to take a background save back from one table's history."""

    save: BackgroundSave
    history: History
    """With the link that is to follow a failure."""
    changed: _ChangedRows | None

    def apply(self, history: History, group: TableGroup) -> None:
        before = self.history
        if self.changed and (before.whole or history.whole or not self.changed.mark_again(group)):
            history.lose_track()
        elif self.changed:
            for waiting, keys in before.removed.items():
                history.removed.setdefault(waiting, []).extend(keys)
        history.link = before.link


_undos = weakref.WeakKeyDictionary[History, _Undo]()


@contextlib.contextmanager
def undoable(
    save: BackgroundSave, groups: Sequence[TableGroup], link: Link | None, delta: bool
) -> Iterator[None]:
    """For an `advance` that comes before the save has succeeded. `link` is to follow a failure."""
    undos = []
    for group in groups:
        changed = _ChangedRows(group) if delta else None
        undos += [(t.history, replace(t.history, link=link), changed) for t in group.tables]
    yield
    for history, before, changed in undos:
        _undos[history] = _Undo(save, before, changed)


def _undos_of(target: CheckpointTarget) -> list[_Undo | None]:
    return [_undos.get(shard.table.history) for shard in target.tables.values()]


def after_earlier_saves(
    target: CheckpointTarget, path: PathLike, optimizer: object, work: Callable[[], T]
) -> T:
    """Does a save or a load, once the background saves of its tables and to its folder have ended.

    While it waits for those, other threads may use the tables. It raises a failure of theirs that
    nobody has seen, since a load would replace what that save was to keep.
    """
    folder = None
    with contextlib.suppress(TypeError, ValueError):  # The work refuses it, on all ranks.
        folder = as_path(path)

    def wait() -> None:
        for undo in filter(None, _undos_of(target)):
            undo.save.wait()
        if folder is not None:
            wait_for_saves_to(folder)

    def work_after_any_newer() -> T:
        with Interruptible():
            wait()
        _settle(target)
        return work()

    wait()
    return target.exclusively(folder, optimizer, work_after_any_newer)


def _settle(target: CheckpointTarget) -> None:
    """Takes back the last background save if it has failed on any rank. All ranks call it.

    It raises that failure, unless some rank has had it from the future.
    """
    saves = list(dict.fromkeys(undo.save for undo in _undos_of(target) if undo))
    own = {save.checkpoint: save.is_seen for save in saves if save.wait()}
    reports = target.gather(own)
    failed = [save for save in saves if any(save.checkpoint in report for report in reports)]
    with target.together():
        for shard, undo in zip(target.tables.values(), _undos_of(target), strict=True):
            if undo and undo.save in failed:
                undo.apply(shard.table.history, shard.group)
            _undos.pop(shard.table.history, None)
        for save in failed:
            is_seen = any(report.get(save.checkpoint) for report in reports)
            save.mark_seen()
            if (error := save.wait()) and not is_seen:
                preamble = (
                    f"{target.operation} has not begun, and may be called again. The background "
                    f"save to {save.path} had failed: "
                )
                raise retold_error(preamble, described_error(error)) from error
