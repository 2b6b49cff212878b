"""Finding, creating, erasing and listing keys. See csrc/common/index_ops.h.

`group` is the address of a TableGroup structure.
"""

import ctypes

from torch import Tensor

from heterps.backend.launcher import Address, Backend
from heterps.backend.operands import (
    ANY_FORMAT,
    Arguments,
    KeyList,
    Listing,
    Located,
    RowFormat,
    Unique,
    ceil_div,
)
from heterps.backend.runtime import Mirror, Region
from heterps.backend.structs import constant, layout

SLOT_BYTES = layout("Slot").size
_PROBE_RUN = constant("kProbeRun")
_STOP = Address(0, parameter=-1)  # Program::kStop


def find(backend: Backend, group: int, row: RowFormat, keys: KeyList) -> Located:
    located = Located(group, row, keys, backend.ints(keys.bound))
    backend.launch("find", ANY_FORMAT, backend.resident_blocks(keys.bound), op=located)
    return located


def pick(
    backend: Backend,
    group: int,
    row: RowFormat,
    unique: Unique,
    noted: Tensor | None,
    inserts: bool,
) -> Located:
    """As `find` and perhaps `insert`, from the rows that a GPU's pool has `noted` by position.

    With no notes, no key has a row.
    """
    located = Located(group, row, unique.list, backend.ints(unique.list.bound))
    kernel = ("pick_and_insert", row) if inserts else ("pick_rows", ANY_FORMAT)
    blocks, first = backend.resident_blocks(unique.list.bound), unique.first_positions
    backend.launch(*kernel, blocks, op=located, first_positions=first, by_position=noted)
    return located


def stop_unless_room(backend: Backend, found: Located) -> None:
    """Ends the run of a CPU's program, unless the keys that are missing can all be inserted."""
    backend.launch("check_room", ANY_FORMAT, 1, op={"target": found, "stop": _STOP})


def has_room(backend: Backend, found: Located) -> bool:
    """On a CPU, whether the keys that are missing can all be inserted."""
    full = ctypes.c_int64()
    op = {"target": found, "stop": ctypes.addressof(full)}
    backend.launch("check_room", ANY_FORMAT, 1, op=op)
    return not full.value


def insert(backend: Backend, unique: Located, blank: bool = False) -> None:
    """Creates the rows that `find` reported missing. If `blank`, the caller writes them."""
    kernel = ("claim", ANY_FORMAT) if blank else ("insert", unique.format)
    backend.launch(*kernel, backend.resident_blocks(unique.list.bound), op=unique)


def assign(backend: Backend, unique: Located, sources: Tensor, values: Tensor) -> None:
    """Starts each row afresh from the row of `values` that `sources` names."""
    op = {"target": unique, "sources": sources, "values": values}
    blocks = backend.subwarp_blocks(unique.list.bound, unique.format.dim)
    backend.launch("assign", unique.format, blocks, op=op)


class AssignmentByKey:
    """On a GPU, an assignment to the `keys` of one table, which may repeat.

    Making it launches a check of the values, and takes the table from each key whose value does
    not count. `refused` is a word that it may use until `has_finite_values` has returned.
    """

    def __init__(
        self,
        backend: Backend,
        group: int,
        row: RowFormat,
        table: int,
        keys: KeyList,
        values: Tensor,
        refused: Mirror,
    ) -> None:
        self._backend, self._row, self._count, self._refused = backend, row, keys.bound, refused
        slots, refused.words[0] = 2 * keys.bound + 1, 0
        zeros = backend.ints(slots + 1).zero_()
        self._op: Arguments = {"group": group, "keys": keys.keys, "tables": keys.tables}
        self._op |= {"table": table, "count": keys.bound, "values": values}
        self._op |= {"set": zeros, "set_slots": slots, "refused": zeros.data_ptr() + 4 * slots}
        self._op["refused_mirror"] = refused.address
        backend.launch("screen_assignment", row, backend.blocks(keys.bound), op=self._op)
        self._checked = backend.runtime.event()

    def has_finite_values(self) -> bool:
        """Waits for the check, but not for `write`."""
        self._checked.synchronize()
        return not self._refused.words[0]

    def write(self) -> None:
        """Creates the missing rows, for which there is room. It does nothing if the check fails."""
        self._backend.launch(
            "assign_by_key", self._row, self._backend.blocks(self._count), op=self._op
        )


def erase(backend: Backend, group: int, keys: KeyList, recorded: bool) -> None:
    op = {"group": group, "list": keys, "recorded": recorded}
    backend.launch("erase", ANY_FORMAT, backend.resident_blocks(keys.bound), op=op)


def rehash(backend: Backend, old: Region, slots: range, new: Region) -> None:
    op = {"from": old.address + SLOT_BYTES * slots.start, "from_count": len(slots)}
    op |= {"to": new.address, "to_count": new.size // SLOT_BYTES}
    backend.launch("rehash", ANY_FORMAT, backend.resident_blocks(len(slots)), op=op)


def list_keys(
    backend: Backend, group: int, slots: range, listing: Listing, table: int | None, most: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Keys, tables and rows, in no particular order. Waits for the device."""
    cursor, keys = backend.longs(1).zero_(), backend.longs(most)
    tables, rows = backend.ints(most), backend.ints(most)
    op: Arguments = {"group": group, "begin": slots.start, "end": slots.stop, "listing": listing}
    op |= {"only_table": -1 if table is None else table, "cursor": cursor}
    op |= {"keys": keys, "tables": tables, "rows": rows}
    backend.launch("list", ANY_FORMAT, backend.resident_blocks(len(slots)), op=op)
    count = int(cursor)
    return keys[:count], tables[:count], rows[:count]


def probe_lengths(backend: Backend, group: int, slots: int) -> tuple[int, int]:
    """The sum and the longest of the probes that find each key. Waits for the device."""
    runs = ceil_div(slots, _PROBE_RUN)
    out = backend.longs(2 * runs)
    op = {"group": group, "out": out, "runs": runs}
    backend.launch("probes", ANY_FORMAT, backend.resident_blocks(runs), op=op)
    return int(out[0::2].sum()), int(out[1::2].max())


def stepped_tables(group: int, tables: range, factor: Tensor | None) -> Arguments:
    """A PublishCountsOp."""
    chosen = {"first_table": tables.start, "tables": len(tables)}
    return {"group": group, **chosen, "factor": {"at": factor}}


def publish_counts(backend: Backend, group: int, stepped: range, factor: Tensor | None) -> None:
    """Counts a step of some tables, and copies the group's counts to where the host reads them."""
    op = stepped_tables(group, stepped, factor)
    backend.launch("publish_counts", ANY_FORMAT, backend.resident_blocks(len(stepped)), op=op)
