"""Takes ids out of a trained model, in each checkpoint of its folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import torch

import heterps

from .budgets import NO_BUDGETS, Budgets
from .columns.compared import known_among
from .columns.id_rows import id_keys, misspelling, similar_keys
from .columns.unknown import has_rows
from .folder import Folder, check_publishable, claim, claim_run
from .layout import MANIFEST
from .learner import Learner
from .models import build_model
from .models.base import ClickModel
from .paths import AnyPath
from .publishing import Publisher, remove_versions, replaceable_versions
from .reading.encode import key_of
from .reading.errors import quote, quote_names
from .reading.formats import column_name
from .reading.schema import Feature, Schema


@dataclass
class Erased:
    """An id of a column, and whether any checkpoint had a row for it."""

    column: str
    id: str
    key: int
    had_row: bool = False


def erase(
    path: AnyPath,
    ids: Sequence[tuple[str, str]],
    communicator: heterps.Communicator,
    budgets: Budgets = NO_BUDGETS,
    publish: AnyPath | None = None,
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
                doubts += _erase_rows(model, asked, exact)
                # With another serial, it does not pass for the model that was last published.
                saved = replace(
                    record, serial=record.serial + 1, server_save=folder.server_save(checkpoint)
                )
                heterps.save(checkpoint, model, learner.optimizer, extra=saved.to_extra())
                if publish is not None and record is folder.best:
                    Publisher(publish).publish(model, saved).result()
        remove_versions(versions)
        folder.remove_remains()
    if not exact and (doubts := doubts or [*_misspellings(record.schema, asked)]):
        raise ValueError(
            f"{'. '.join(dict.fromkeys(doubts))}. Give each row that is meant as the log writes "
            "its id, or pass --exact if no other is meant. The ids as given have no row now"
        )
    for place in (path, publish):
        if isinstance(place, heterps.StorePath) and _keeps_versions(place):
            raise ValueError(
                f"the ids have no row now, but the bucket of {place} keeps old versions of its "
                "objects, which still hold the rows; delete the noncurrent versions below that URL"
            )
    return asked


def _keeps_versions(folder: heterps.StorePath) -> bool:
    """S3 names an object's version only in a bucket that has had versioning turned on."""
    listing = folder.listing(recursive=True)
    with next(path for path in listing if path.name == MANIFEST).open() as file:
        return "VersionId" in folder.request(lambda _: file.metadata())


def _open(
    path: AnyPath, asked: list[Erased], publish: AnyPath | None
) -> tuple[Folder, dict[AnyPath, bytes]]:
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


def _feature(schema: Schema, entry: Erased) -> Feature:
    return schema.features[schema.names.index(entry.column)]


def _erase_rows(model: ClickModel, asked: list[Erased], exact: bool) -> list[str]:
    """Unless the ids are `exact`, it tells of each remaining row that may be one of theirs."""
    with_rows = partial(known_among, partial(has_rows, model))
    keys = [id_keys(model.schema, _feature(model.schema, entry), entry.id) for entry in asked]
    doomed: defaultdict[str, list[int]] = defaultdict(list)
    for entry, (own, pieces, _) in zip(asked, keys, strict=True):
        if with_rows(entry.column, pieces) == pieces:
            own |= pieces
        entry.had_row |= bool(with_rows(entry.column, own))
        doomed[entry.column] += own.values()
    for column, own_keys in doomed.items():
        model.embeddings.comm.erase(column, torch.tensor(own_keys))
    if exact:
        return []
    doubts = []
    for entry, (_, _, parts) in zip(asked, keys, strict=True):
        similar = similar_keys(entry.id)
        for others, how in (parts, "is read as a list"), (similar, "has other spellings"):
            if left := with_rows(entry.column, others):
                doubts.append(f"{_describe(entry)} {how}, and rows remain for {quote_names(left)}")
    return doubts


def _misspellings(schema: Schema, asked: list[Erased]) -> Iterator[str]:
    for entry in asked:
        if not entry.had_row and (why := misspelling(schema, _feature(schema, entry), entry.id)):
            yield f"{_describe(entry)} is not written as the column's ids are: {why}"


def _describe(entry: Erased) -> str:
    return f"{entry.column}={quote(entry.id)}"
