"""The folder of `--publish`: each best epoch as a delta, for `heterps serve --watch` to follow.

A delta is written right after its epoch's checkpoint, and applies to that too. So a later run loads
the two, and its next delta follows. Wherever that is not sure, a full checkpoint comes first.
"""

import re
from concurrent.futures import Future
from contextlib import suppress

import torch

import heterps

from .folder import claim, older_copy_error
from .layout import (
    has_write_ahead_log,
    is_only_a_checkpoint,
    manifest_bytes,
    server_save_id,
)
from .lockstep import reading_together
from .models.base import ClickModel
from .paths import AnyPath
from .record import Record, read_record

_NAME = re.compile("[0-9]{6,}-(full|delta)")


def _versions_in(path: AnyPath) -> list[AnyPath]:
    """The oldest comes first."""
    return sorted((entry for entry in path.glob("*") if _NAME.fullmatch(entry.name)), key=_number)


def _number(version: AnyPath) -> int:
    return int(version.name.partition("-")[0])


def replaceable_versions(path: AnyPath, best: Record) -> dict[AnyPath, bytes]:
    """Returns each version's manifest. Raises unless they are this model's, and can be deleted."""
    if not (versions := _versions_in(path)):
        raise ValueError(f"{path} holds no version; give the --publish of `heterps train`")
    newest, manifests = None, {}
    for version in versions:
        if not is_only_a_checkpoint(version):
            raise ValueError(
                f"{version} is a link, or not as `heterps train --publish` writes it, and so will "
                f"not be deleted; move it out of {path}"
            )
        manifests[version] = manifest_bytes(version) or b""
        if server_save_id(version) or has_write_ahead_log(version):
            raise ValueError(
                f"a writable server has written to {version}, so it will not be deleted; stop the "
                f"server, and move that version out of {path}"
            )
        with suppress(heterps.CheckpointError):  # Its save was killed, or it is damaged.
            newest = read_record(version)
    if newest is not None and newest.schema.features != best.schema.features:
        raise ValueError(f"{path} holds a model of other columns; give this model's --publish")
    return manifests


def remove_versions(manifests: dict[AnyPath, bytes]) -> None:
    """Removes what `replaceable_versions` has found, unless it is in use or has changed since."""
    left = []
    for version, manifest in manifests.items():
        with claim(version, "--publish"):
            if has_write_ahead_log(version) or not heterps.remove_checkpoint(
                version, manifest=manifest
            ):
                left.append(version)
        with suppress(OSError):
            version.rmdir()
    if left:
        raise older_copy_error(left[0])


class Publisher:
    """Numbers the versions in a folder that has been claimed. All ranks make the same calls."""

    def __init__(self, path: AnyPath) -> None:
        self._path, self._follows = path, False
        self._newest = max(_versions_in(path), key=_number, default=None)

    def continue_from(self, model: ClickModel, best: Record) -> None:
        """For a model that has just been loaded from a best epoch. That is published, or was."""
        self._follows = False
        newest = self._newest
        if newest is not None and newest.name.endswith("delta"):
            differs = torch.ones(1)
            with suppress(ValueError):  # It is damaged, or another's.
                differs.fill_(read_record(newest) != best)
            if not model.communicator.all_reduce(differs):  # One rank's request may have failed.
                with suppress(ValueError):
                    heterps.load(newest, model)
                    self._follows = True
        if not self._follows:
            self.publish(model, best).result()

    def publish(self, model: ClickModel, best: Record) -> Future[None]:
        """For a model that has just been saved as a best epoch. Returns the delta's future."""
        if not self._follows:
            heterps.save(self._add("full", model), model, extra=best.to_extra())
        self._follows = True
        # After a full one it is empty, but only a chain with a delta outlasts the process.
        delta = self._add("delta", model)
        return heterps.save_delta(delta, model, extra=best.to_extra(), background=True)

    def _add(self, kind: str, model: ClickModel) -> AnyPath:
        """Another program may have saved under the next number meanwhile, so rank 0 looks again."""
        known = [*filter(None, [self._newest])]
        with reading_together(model.communicator):
            if model.communicator.rank == 0:
                known += _versions_in(self._path)
        last = torch.tensor([max(map(_number, known), default=0)])
        number = int(model.communicator.broadcast(last, 0)) + 1
        self._newest = self._path / f"{number:06}-{kind}"
        return self._newest
