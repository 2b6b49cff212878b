"""Rewrites a checkpoint without some of its keys. It needs no model, and streams the rows."""

import dataclasses
import time
from collections.abc import Mapping

import torch
from torch import Tensor

from heterps.checkpoint.files import disk_errors, map_file, write_file
from heterps.checkpoint.folder import Draft, drafting, other_parts
from heterps.checkpoint.manifest import REMOVAL_OF, Manifest, SavedTable, Shard, manifest_bytes
from heterps.checkpoint.parts import PartWriter
from heterps.checkpoint.reader import Checkpoint, open_checkpoint
from heterps.checkpoint.removal import remove_unused_parts
from heterps.errors import CheckpointError
from heterps.paths import AnyPath, StorePath


def _holds_any(checkpoint: Checkpoint, table: SavedTable, keys: Tensor) -> bool:
    parts = checkpoint.stream(table.parts(*REMOVAL_OF), once=False)
    return any(torch.isin(columns["keys"], keys).any() for _, columns in parts)


def _write_shard(
    checkpoint: Checkpoint, writer: PartWriter, number: int, shard: Shard, keys: Tensor | None
) -> Shard:
    """A tracked table lists the keys as removed, so that the next delta removes them too."""
    erased = dict.fromkeys(REMOVAL_OF, 0)
    for part, columns in checkpoint.stream(shard.parts):
        kept = columns
        if keys is not None and part.content in REMOVAL_OF:
            gone = torch.isin(columns["keys"], keys)
            if count := int(gone.sum()):
                kept = {name: cells[~gone] for name, cells in columns.items()}
                erased[part.content] += count
                if checkpoint.manifest.tables[number].tracked:
                    writer.write(number, REMOVAL_OF[part.content], {"keys": columns["keys"][gone]})
        if len(kept["keys"]):
            writer.write(number, part.content, kept)
    rows, waiting = shard.rows - erased["rows"], shard.waiting - erased["waiting"]
    return dataclasses.replace(shard, rows=rows, waiting=waiting, parts=writer.parts(number))


def _write_without(checkpoint: Checkpoint, draft: Draft, keys: Mapping[str, Tensor]) -> Manifest:
    """It follows the old checkpoint in its chain, as one that a model loaded, erased and saved."""
    old = checkpoint.manifest
    tables = [dataclasses.replace(table, shards=[]) for table in old.tables]
    for rank in range(old.world_size):
        with PartWriter(draft.parts, rank) as writer:
            for number, table in enumerate(old.tables):
                shard, own = table.shards[rank], keys.get(table.name)
                tables[number].shards.append(_write_shard(checkpoint, writer, number, shard, own))
    for file in old.values().values():
        write_file(draft.parts / file.name, [map_file(checkpoint.folder, file)])
    return dataclasses.replace(
        old,
        id=draft.id,
        tables=tables,
        number=old.number + 1,
        parents=[*old.parents, old.id] if old.parents else [],
        saved_ns=max(time.time_ns(), (old.saved_ns or 0) + 1),
    )


def _rewritten(draft: Draft, keys: Mapping[str, Tensor]) -> Manifest | None:
    with open_checkpoint(draft.path) as checkpoint:
        if checkpoint.manifest.kind != "full":
            raise CheckpointError(f"{draft.path} is a delta; erase keys from a full checkpoint")
        tables = [table for table in checkpoint.manifest.tables if table.name in keys]
        if any(_holds_any(checkpoint, table, keys[table.name]) for table in tables):
            return _write_without(checkpoint, draft, keys)
    return None


def erase_keys(path: AnyPath, keys: Mapping[str, Tensor]) -> None:
    """Atomically replaces the full checkpoint at `path` with one that lacks these keys.

    `keys` has int64 keys by table. If there is no checkpoint, or it has none of the keys, it only
    removes what killed saves have left. It is safe to repeat.

    Raises CheckpointError if another writer holds the folder, or if an older copy of the rows
    remains there, as it does while a load reads it.
    """
    if not path.is_dir():
        return
    on_host = {name: given.to("cpu", torch.int64).flatten() for name, given in keys.items()}
    with disk_errors("erasing keys"):
        with drafting(path) as draft:
            manifest = None if manifest_bytes(path) is None else _rewritten(draft, on_host)
            if manifest:
                draft.commit(manifest)
        if isinstance(path, StorePath):  # There a draft leaves other parts until it commits.
            remove_unused_parts(path)
        if left := other_parts(path, manifest or draft.replaces):
            raise CheckpointError(
                f"{left[0]} still holds an older copy of the rows, which is being read or cannot "
                "be removed; erase again once that has passed"
            )
