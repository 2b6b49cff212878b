"""One table's whole state as host tensors, in an order that does not depend on row numbers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from heterps.backend.structs import SAVED_COLUMNS
from heterps.errors import CapacityError, StateError
from heterps.table.config import signed
from heterps.table.group import TableGroup
from heterps.table.index import STEPS, Listed
from heterps.table.table import Place

Snapshot = dict[str, Tensor]
_WAITING = "waiting_"
ALL_NAMES = ("stamp", "keys", *SAVED_COLUMNS, f"{_WAITING}keys", f"{_WAITING}usage")

# The entries of "stamp" are: this version, the rank, the world size, the seed, the applied steps.
_VERSION = 1

# Rows cross to the host in chunks, so that a nearly full device can still be saved.
_CHUNK_BYTES = 2**26


def _sides(group: TableGroup) -> list[tuple[str, TableGroup]]:
    """Each group of keys, and what the names of its tensors start with."""
    return list(zip(("", _WAITING), group.sides, strict=False))


def names(group: TableGroup) -> list[str]:
    found = ["stamp"]
    for prefix, side in _sides(group):
        found += [f"{prefix}keys", *(prefix + column.name for column in side.layout.columns)]
    return found


def _chunks(group: TableGroup, count: int) -> list[slice]:
    step = _CHUNK_BYTES // group.layout.row_bytes
    return [slice(start, start + step) for start in range(0, count, step)]


def take(group: TableGroup, table: int, place: Place = (0, 1)) -> Snapshot:
    stamp = (_VERSION, *place, signed(group.tables[table].seed), group.index.counts()[table].steps)
    snapshot = {"stamp": torch.tensor(stamp, device="cpu")}
    for prefix, side in _sides(group):
        _, keys, rows = side.index.entries(table)
        snapshot[f"{prefix}keys"] = keys.cpu()
        cells = {
            column: torch.empty(len(keys), column.width, dtype=column.dtype, device="cpu")
            for column in side.layout.columns
        }
        for chunk in _chunks(side, len(keys)):
            outs = {column: whole[chunk] for column, whole in cells.items()}
            side.tiers.gather_to_host(Listed(table, keys[chunk], rows[chunk]), outs)
        snapshot |= {prefix + column.name: whole for column, whole in cells.items()}
    return snapshot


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
    if (rank, world_size) != place:
        raise ValueError(
            f"table {config.name!r} was saved by rank {rank} of {world_size}, and this is rank "
            f"{place[0]} of {place[1]}; load it there"
        )
    for prefix, side in _sides(group):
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
            if not expect(prefix + column.name, column.dtype, count, column.width).isfinite().all():
                raise ValueError(f"table {config.name!r}: the saved {column.name} is not finite")


def restore(group: TableGroup, table: int, snapshot: Mapping[str, Tensor]) -> None:
    """Replaces the table's rows by those of a checked snapshot."""
    for prefix, side in _sides(group):
        side.make_way({table: len(snapshot[f"{prefix}keys"])}, cleared=[table])
    group.clear([table])
    try:
        _fill(group, table, snapshot)
    except CapacityError as error:  # That would promise an unchanged table.
        raise StateError(
            f"table {group.tables[table].config.name!r} holds only a part of the state, and must "
            f"be loaded again. It had room at first, but then: {error}"
        ) from error


def _fill(group: TableGroup, table: int, snapshot: Mapping[str, Tensor]) -> None:
    device, sides = group.backend.device, _sides(group)
    *_, seed, steps = snapshot["stamp"].tolist()
    group.tables[table].seed = seed % 2**64
    group.upload_settings()
    with group.thawed(table):
        for prefix, side in sides:
            side.index.table_counts[table, STEPS] = steps
            for chunk in _chunks(side, len(snapshot[f"{prefix}keys"])):
                keys = snapshot[f"{prefix}keys"][chunk].to(device).contiguous()
                for some, listed in side.tiers.pieces(side.index.key_list(table, keys)):
                    rows = side.locate_now(listed)
                    for column in side.layout.columns:
                        side.tiers.put(rows, column, snapshot[prefix + column.name][chunk][some])
