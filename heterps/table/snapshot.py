"""One table's whole state as host tensors, in an order that does not depend on row numbers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from heterps.backend.structs import SAVED_COLUMNS
from heterps.errors import CapacityError, StateError
from heterps.table.cells import Listed
from heterps.table.config import signed
from heterps.table.store import Store
from heterps.table.table import Place

Snapshot = dict[str, Tensor]
_WAITING = "waiting_"
ALL_NAMES = ("stamp", "keys", *SAVED_COLUMNS, f"{_WAITING}keys", f"{_WAITING}usage")

# The entries of "stamp" are: this version, the rank, the world size, the seed, the applied steps.
_VERSION = 1

# Rows cross to the host in chunks, so that a nearly full device can still be saved.
_CHUNK_BYTES = 2**26


def _sides(store: Store) -> list[tuple[str, Store]]:
    """Each store of keys, and what the names of its tensors start with."""
    return list(zip(("", _WAITING), store.sides, strict=False))


def names(store: Store) -> list[str]:
    found = ["stamp"]
    for prefix, side in _sides(store):
        found += [f"{prefix}keys", *(prefix + column.name for column in side.layout.columns)]
    return found


def _chunks(store: Store, count: int) -> list[slice]:
    step = _CHUNK_BYTES // store.layout.row_bytes
    return [slice(start, start + step) for start in range(0, count, step)]


def take(store: Store, table: int, place: Place = (0, 1)) -> Snapshot:
    stamp = (_VERSION, *place, signed(store.tables[table].seed), store.counts()[table].steps)
    snapshot = {"stamp": torch.tensor(stamp, device="cpu")}
    for prefix, side in _sides(store):
        _, keys, rows = side.entries(table)
        snapshot[f"{prefix}keys"] = keys.cpu()
        cells = {
            column: torch.empty(len(keys), column.width, dtype=column.dtype, device="cpu")
            for column in side.layout.columns
        }
        for chunk in _chunks(side, len(keys)):
            outs = {column: its[chunk] for column, its in cells.items()}
            side.gather_to_host(Listed(table, keys[chunk], rows[chunk]), outs)
        snapshot |= {prefix + column.name: its for column, its in cells.items()}
    return snapshot


def check(store: Store, table: int, snapshot: Mapping[str, Tensor], place: Place) -> None:
    """Raises ValueError unless `restore` can take the snapshot whole."""
    config = store.tables[table].config
    if set(snapshot) != set(names(store)):
        raise ValueError(
            f"table {config.name!r} was saved as {list(snapshot)}, and its rule needs "
            f"{names(store)} under its policies; configure the table as it was when saved"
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
    for prefix, side in _sides(store):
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


def restore(store: Store, table: int, snapshot: Mapping[str, Tensor]) -> None:
    """Replaces the table's rows by those of a checked snapshot."""
    for prefix, side in _sides(store):
        side.make_way({table: len(snapshot[f"{prefix}keys"])}, cleared=[table])
    store.clear([table])
    try:
        _fill(store, table, snapshot)
    except CapacityError as error:  # That would promise an unchanged table.
        raise StateError(
            f"table {store.tables[table].config.name!r} holds only a part of the state, and must "
            f"be loaded again. It had room at first, but then: {error}"
        ) from error


def _fill(store: Store, table: int, snapshot: Mapping[str, Tensor]) -> None:
    device, sides = store.backend.device, _sides(store)
    *_, seed, steps = snapshot["stamp"].tolist()
    store.tables[table].seed = seed % 2**64
    store.upload_settings()
    with store.thawed(table):
        for prefix, side in sides:
            side.table_counts[table, Store.STEPS] = steps
            for chunk in _chunks(side, len(snapshot[f"{prefix}keys"])):
                keys = snapshot[f"{prefix}keys"][chunk].to(device).contiguous()
                for some, listed in side.pieces(side.key_list(table, keys)):
                    rows = side.locate_now(listed, blank=True)
                    for column in side.layout.columns:
                        side.put(rows, column, snapshot[prefix + column.name][chunk][some])
