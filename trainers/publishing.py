"""The folder of `--publish`: each best epoch as a delta, for `heterps serve --watch` to follow.

A delta is written right after its epoch's checkpoint, and applies to that too. So a later run loads
the two, and its next delta follows. Wherever that is not sure, a full checkpoint comes first.
"""

import re
import shutil
from contextlib import suppress
from pathlib import Path

import heterps

from .folder import is_only_a_checkpoint
from .models.base import ClickModel
from .record import Record, read_record

_NAME = re.compile("[0-9]{6,}-(full|delta)")


def _versions_in(path: Path) -> list[Path]:
    """The oldest comes first."""
    return sorted((its for its in path.glob("*") if _NAME.fullmatch(its.name)), key=_number)


def _number(version: Path) -> int:
    return int(version.name.partition("-")[0])


def check_replaceable(path: Path, best: Record) -> None:
    """Raises unless the folder has versions of such a model, and they can be deleted whole."""
    if not (versions := _versions_in(path)):
        raise ValueError(f"{path} holds no version; give the --publish of `heterps train`")
    newest = None
    for version in versions:
        if not is_only_a_checkpoint(version):
            raise ValueError(
                f"{version} is a link, or not as `heterps train --publish` writes it, and so will "
                f"not be deleted; move it out of {path}"
            )
        with suppress(heterps.CheckpointError):  # Its save was killed, or it is damaged.
            newest = read_record(version)
    if newest is not None and newest.schema.features != best.schema.features:
        raise ValueError(f"{path} holds a model of other columns; give this model's --publish")


class Publisher:
    """Numbers the versions in a folder that has been claimed. All ranks make the same calls."""

    def __init__(self, path: Path) -> None:
        self._path, self._follows = path, False
        self._versions = _versions_in(path)

    def take_up(self, model: ClickModel, best: Record) -> None:
        """For a model that has just been loaded from a best epoch. That is published, or was."""
        self._follows = False
        newest = self._versions[-1] if self._versions else None
        if newest is not None and newest.name.endswith("delta"):
            with suppress(heterps.CheckpointError, ValueError):  # It is damaged, or another's.
                if read_record(newest) == best:
                    heterps.load(newest, model)
                    self._follows = True
        if not self._follows:
            self.publish(model, best)

    def publish(self, model: ClickModel, best: Record) -> None:
        """For a model that has just been saved as a best epoch."""
        if not self._follows:
            heterps.save(self._add("full"), model, extra=best.to_extra())
        # After a full one it has no news, but only a chain with a delta outlasts the process.
        heterps.save_delta(self._add("delta"), model, extra=best.to_extra())
        self._follows = True

    def start_anew(self, model: ClickModel, best: Record) -> None:
        """As `publish`, but it leaves no earlier version. It is for a job of one rank."""
        earlier, self._follows = len(self._versions), False
        self.publish(model, best)
        for _ in range(earlier):
            shutil.rmtree(self._versions.pop(0))

    def _add(self, kind: str) -> Path:
        number = max(map(_number, self._versions), default=0) + 1
        self._versions.append(self._path / f"{number:06}-{kind}")
        return self._versions[-1]
