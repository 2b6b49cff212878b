"""Tables' whole states as host tensors, in an order that does not depend on row numbers."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from heterps.backend.host import owners
from heterps.backend.operands import ELEMENTS
from heterps.backend.structs import SAVED_COLUMNS
from heterps.errors import CapacityError, StateError
from heterps.table.config import signed
from heterps.table.group import TableGroup
from heterps.table.index import STEPS, Listed
from heterps.table.layout import Column
from heterps.table.quantize import require_in_range
from heterps.table.table import Place

Snapshot = dict[str, Tensor]
_WAITING = "waiting_"
ALL_NAMES = ("stamp", "keys", *SAVED_COLUMNS, f"{_WAITING}keys", f"{_WAITING}usage")

# The entries of "stamp" are: this version, the rank, the world size, the seed, the applied steps.
_VERSION = 1
WHOLE = (0, 1)
"""The place in the stamp of a table that has all ranks' rows."""

# Rows cross to the host in chunks, so that a nearly full device can still be saved.
_CHUNK_BYTES = 2**26


class Shard(Protocol):
    group: TableGroup
    number: int


def sides(group: TableGroup) -> list[tuple[str, TableGroup]]:
    """Each group of keys, and what the names of its tensors start with."""
    return list(zip(("", _WAITING), group.sides, strict=False))


def names(group: TableGroup) -> list[str]:
    found = ["stamp"]
    for prefix, side in sides(group):
        found += [f"{prefix}keys", *(prefix + column.name for column in side.layout.columns)]
    return found


def by_group(shards: Sequence[Shard]) -> dict[TableGroup, dict[int, int]]:
    """For each group, its tables' numbers, and where in `shards` each is."""
    groups: dict[TableGroup, dict[int, int]] = {}
    for at, shard in enumerate(shards):
        groups.setdefault(shard.group, {})[shard.number] = at
    return groups


def stamp(group: TableGroup, table: int, place: Place, steps: int) -> Tensor:
    return torch.tensor((_VERSION, *place, signed(group.tables[table].seed), steps), device="cpu")


def empty_cells(columns: Sequence[Column], count: int) -> dict[Column, Tensor]:
    return {c: torch.empty(count, c.width, dtype=c.dtype, device="cpu") for c in columns}


def chunks(group: TableGroup, count: int) -> list[slice]:
    step = _CHUNK_BYTES // group.layout.row_bytes
    return [slice(start, start + step) for start in range(0, count, step)]


def take(shards: Sequence[Shard], place: Place = WHOLE) -> list[Snapshot]:
    snapshots: list[Snapshot] = [{} for _ in shards]
    for group, tables in by_group(shards).items():
        counts = group.index.counts()
        for table, at in tables.items():
            snapshots[at]["stamp"] = stamp(group, table, place, counts[table].steps)
        for prefix, side in sides(group):
            for table, keys, rows in side.index.entries(list(tables)):
                cells, snapshot = (
                    empty_cells(side.layout.columns, len(keys)),
                    snapshots[tables[table]],
                )
                for chunk in chunks(side, len(keys)):
                    outs = {column: whole[chunk] for column, whole in cells.items()}
                    side.tiers.gather_to_host(Listed(table, keys[chunk], rows[chunk]), outs)
                snapshot[f"{prefix}keys"] = keys.cpu()
                snapshot |= {prefix + column.name: whole for column, whole in cells.items()}
    return snapshots


def merge(group: TableGroup, parts: Sequence[Snapshot]) -> Snapshot:
    """The rows of parts whose keys are in any order. It empties the parts, to free their memory."""
    merged = {}
    for prefix, side in sides(group):
        keys, order = torch.cat([part.pop(f"{prefix}keys") for part in parts]).sort()
        merged[f"{prefix}keys"] = keys
        for name in (prefix + column.name for column in side.layout.columns):
            merged[name] = torch.cat([part.pop(name) for part in parts]).index_select(0, order)
    return merged


def check(group: TableGroup, table: int, snapshot: Mapping[str, Tensor], place: Place) -> None:
    """Raises ValueError unless `restore` can take the snapshot whole."""
    config = group.tables[table].config
    if set(snapshot) != set(names(group)):
        raise ValueError(
            f"table {config.name!r} was saved as {list(snapshot)}, and its rule needs "
            f"{names(group)} under its policies; configure the table as it was when saved"
        )

    def expect(name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        found = snapshot[name]
        if not isinstance(found, Tensor) or (found.dtype, found.shape) != (dtype, shape):
            got = f"{found.dtype} {list(found.shape)}" if isinstance(found, Tensor) else repr(found)
            raise ValueError(
                f"table {config.name!r}: the saved {name} is {got}, not {dtype} {list(shape)}; "
                "configure the table as it was when saved"
            )
        return found

    version, rank, world_size = expect("stamp", torch.int64, 5)[:3].tolist()
    if version != _VERSION:
        raise ValueError(f"table {config.name!r} was saved in format {version}; upgrade heterps")
    if (rank, world_size) not in (place, WHOLE):
        raise ValueError(
            f"table {config.name!r} has only the rows of rank {rank} of {world_size}, and this is "
            f"rank {place[0]} of {place[1]}; load each rank's state there, and then take a "
            "state_dict() or use heterps.save, which both load anywhere"
        )
    for prefix, side in sides(group):
        given = snapshot[f"{prefix}keys"]
        count = given.numel() if isinstance(given, Tensor) else 0
        keys = expect(f"{prefix}keys", torch.int64, count)
        if not (keys[1:] > keys[:-1]).all():
            raise ValueError(
                f"table {config.name!r}: the saved keys are not distinct and ascending"
            )
        if config.padding_key is not None and (keys == config.padding_key).any():
            raise ValueError(
                f"table {config.name!r}: padding_key={config.padding_key} has a saved row; "
                "configure the table as it was when saved"
            )
        for column in side.layout.columns:
            dtype = getattr(snapshot[prefix + column.name], "dtype", column.dtype)
            converts = column.name == "vector" and dtype in ELEMENTS and dtype != column.dtype
            cells = expect(
                prefix + column.name, dtype if converts else column.dtype, count, column.width
            )
            if not cells.isfinite().all():
                raise ValueError(f"table {config.name!r}: the saved {column.name} is not finite")
            if converts:
                require_in_range(cells, column.dtype, config.name)


def owned(group: TableGroup, snapshot: Snapshot, place: Place) -> Snapshot:
    """Of a checked snapshot, the rows that belong at that place."""
    if tuple(snapshot["stamp"][1:3].tolist()) == place:
        return snapshot
    own = {"stamp": snapshot["stamp"]}
    for prefix, side in sides(group):
        ranks = owners(snapshot[f"{prefix}keys"].cpu().contiguous(), place[1])
        chosen = (ranks == place[0]).nonzero()[:, 0]
        for name in ("keys", *(column.name for column in side.layout.columns)):
            own[prefix + name] = snapshot[prefix + name][chosen]
    return own


def restore(shards: Sequence[Shard], snapshots: Sequence[Snapshot]) -> None:
    """Replaces the tables' rows by those of checked snapshots."""
    for group, tables in by_group(shards).items():
        given = {table: snapshots[at] for table, at in tables.items()}
        for prefix, side in sides(group):
            side.make_way({table: len(s[f"{prefix}keys"]) for table, s in given.items()}, given)
        group.clear(given)
        for table, snapshot in given.items():
            group.tables[table].seed = int(snapshot["stamp"][3]) % 2**64
        group.upload_settings()
        try:
            with group.thawed(*given):
                for table, snapshot in given.items():
                    _fill(group, table, snapshot)
        except CapacityError as error:  # That would promise unchanged tables.
            raise StateError(
                f"{group.index.name} holds only a part of the state, and must be loaded again. "
                f"It had room at first, but then: {error}"
            ) from error


def _fill(group: TableGroup, table: int, snapshot: Snapshot) -> None:
    for prefix, side in sides(group):
        side.index.table_counts[table, STEPS] = int(snapshot["stamp"][4])
        for chunk in chunks(side, len(snapshot[f"{prefix}keys"])):
            cells = {c: snapshot[prefix + c.name][chunk].to(c.dtype) for c in side.layout.columns}
            put_rows(side, table, snapshot[f"{prefix}keys"][chunk], cells)


def put_rows(side: TableGroup, table: int, keys: Tensor, cells: Mapping[Column, Tensor]) -> None:
    """Makes rows for distinct keys, and writes these columns of them."""
    listed = side.index.key_list(table, keys.to(side.backend.device).contiguous())
    for some, piece in side.tiers.pieces(listed):
        rows = side.locate_now(piece)
        for column, given in cells.items():
            side.tiers.put(rows, column, given[some])
