"""Takes ids out of a trained model, in each checkpoint of its folder."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import heterps

from .budgets import NO_BUDGETS, Budgets
from .folder import Folder, check_publishable, claim, claim_run
from .learner import Learner
from .models import build_model
from .publishing import Publisher, remove_versions, replaceable_versions
from .reading.encode import key_of
from .reading.errors import quote, quote_names
from .reading.formats import column_name
from .reading.schema import Schema


@dataclass
class Erased:
    """An id of a column, and whether any checkpoint had a row for it."""

    column: str
    id: str
    key: int
    had_row: bool = False


def erase(
    path: Path,
    ids: Sequence[tuple[str, str]],
    communicator: heterps.Communicator,
    budgets: Budgets = NO_BUDGETS,
    publish: Path | None = None,
) -> list[Erased]:
    """`ids` are (column, id). Each save is atomic, so after a kill the call can be repeated."""
    asked = [Erased(column_name(column), id, key_of(id)) for column, id in ids]
    _open(path, asked, publish)  # A mistake makes no folder and no lock.
    with ExitStack() as claims:
        claims.enter_context(claim_run(path, "CKPT"))
        if publish is not None:
            claims.enter_context(claim(publish, "--publish"))
        folder, versions = _open(path, asked, publish)
        for checkpoint, record in folder.saves.items():
            with budgets.explaining(), budgets.opening():
                model = build_model(record.schema, record.config, communicator, budgets)
            with closing(model.embeddings.comm), budgets.explaining():
                (learner := Learner(model, record.config)).load(checkpoint)
                _erase_rows(model.embeddings.comm, asked)
                # With another serial, it does not pass for the model that was last published.
                saved = replace(
                    record, serial=record.serial + 1, server_save=folder.server_save(checkpoint)
                )
                heterps.save(checkpoint, model, learner.optimizer, extra=saved.to_extra())
                if publish is not None and record is folder.best:
                    Publisher(publish).publish(model, saved)
        remove_versions(versions)
        folder.remove_remains()
    return asked


def _open(
    path: Path, asked: list[Erased], publish: Path | None
) -> tuple[Folder, dict[Path, bytes | None]]:
    """Returns the run, and the published versions that are to be removed."""
    folder, versions = Folder(path), {}
    folder.check_latest()
    if not folder.saves:
        raise ValueError(f"{path} holds no checkpoint; give the --out of `heterps train`")
    for record in folder.saves.values():
        _check_columns(record.schema, asked)
    if publish is not None:
        check_publishable(publish, path)
        if folder.best is None:
            raise ValueError(f"the run in {path} has not ended an epoch; leave out --publish")
        versions = replaceable_versions(publish, folder.best)
    return folder, versions


def _check_columns(schema: Schema, asked: list[Erased]) -> None:
    known = [feature.name for feature in schema.features if feature.has_ids]
    for entry in asked:
        if entry.column not in known:
            raise ValueError(
                f"the model has no ids of a column {quote(entry.column)}; it has those of "
                f"{quote_names(known) or 'none'}"
            )


def _erase_rows(comm: heterps.HeterComm, asked: list[Erased]) -> None:
    for table in dict.fromkeys(entry.column for entry in asked):
        own = [entry for entry in asked if entry.column == table]
        keys = torch.tensor([entry.key for entry in own])
        for entry, is_found in zip(own, comm.find(table, keys)[1].tolist(), strict=True):
            entry.had_row |= is_found
        comm.erase(table, keys)
