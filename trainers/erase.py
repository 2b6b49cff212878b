"""Takes ids out of a trained model, in each checkpoint of its folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path

import numpy as np
import torch

import heterps

from .budgets import NO_BUDGETS, Budgets
from .columns.id_rows import id_keys, misspelling
from .columns.unknown import has_rows
from .folder import Folder, check_publishable, claim, claim_run
from .learner import Learner
from .models import build_model
from .models.base import ClickModel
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
    exact: bool = False,
) -> list[Erased]:
    """`ids` are (column, id). Each save is atomic, so after a kill the call can be repeated.

    It erases the rows that surely are these ids'. Unless the ids are `exact`, it then raises if a
    row remains that may be one of theirs.
    """
    doubts: list[str] = []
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
                _erase_rows(model, asked)
                doubts += [] if exact else _doubts(model, asked)
                # With another serial, it does not pass for the model that was last published.
                saved = replace(
                    record, serial=record.serial + 1, server_save=folder.server_save(checkpoint)
                )
                heterps.save(checkpoint, model, learner.optimizer, extra=saved.to_extra())
                if publish is not None and record is folder.best:
                    Publisher(publish).publish(model, saved)
        remove_versions(versions)
        folder.remove_remains()
    if doubts:
        raise ValueError(
            f"{'. '.join(dict.fromkeys(doubts))}. Erase the rows that are meant as they are "
            "written there, or pass --exact if none is. The ids as they were given have no row now"
        )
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


def _erase_rows(model: ClickModel, asked: list[Erased]) -> None:
    features = dict(zip(model.schema.names, model.schema.features, strict=True))
    for column in dict.fromkeys(entry.column for entry in asked):
        entries = [entry for entry in asked if entry.column == column]
        keys = [
            [*id_keys(model.schema, features[column], entry.id).own.values()] for entry in entries
        ]
        for entry, own in zip(entries, keys, strict=True):
            entry.had_row |= bool(has_rows(model, column, np.array(own)).any())
        model.embeddings.comm.erase(column, torch.tensor([*chain(*keys)]))


def _doubts(model: ClickModel, asked: list[Erased]) -> Iterator[str]:
    """Tells of each remaining row that may be that of an id which was asked for."""
    features = dict(zip(model.schema.names, model.schema.features, strict=True))
    for entry in asked:
        feature, subject = features[entry.column], f"{entry.column}={quote(entry.id)}"
        keys = id_keys(model.schema, feature, entry.id)
        for others, how in (keys.parts, "is read as a list"), (keys.similar, "has other spellings"):
            found = has_rows(model, entry.column, np.array([*others.values()], np.int64))
            if left := [*compress(others, found)]:
                yield f"{subject} {how}, and rows remain for {quote_names(left)}"
        if not entry.had_row and (why := misspelling(model.schema, feature, entry.id)):
            yield f"{subject} is not written as the column's ids are: {why}"
