"""Moving rows between tiers. See csrc/common/tier_ops.h and tiers.h."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from heterps.backend.host import run_on_host
from heterps.backend.launcher import Backend
from heterps.backend.operands import ANY_FORMAT, Arguments, Located, RowFormat
from heterps.backend.structs import constant, fields_of, layout

FIRST_HOST_SLOT, UNINITIALIZED, FREE = map(constant, ("kFirstHostSlot", "kUninitialized", "kFree"))
CHUNK_BYTES, PINNED, CLOCK_SHIFT = map(constant, ("kChunkBytes", "kPinned", "kClockShift"))
CLOCKS = constant("kClockMask") + 1

COUNT = {field.name: at for at, field in enumerate(fields_of("TierCounts")[0])}
"""Where each of the words of TierCounts is."""

_MOVES = [field.name for field in fields_of("Moves")[0]]
_MOVE_COUNTS = {field.name: field.offset for field in fields_of("MoveCounts")[0]}
# These keep the bus busy. More would spread over more addresses than the GPU keeps translations
# for, and take multiprocessors from the dense work that a prefetch runs beside.
_SWAP_BLOCKS = 8


class Use(enum.IntEnum):
    LOOKUP, AGAIN, AHEAD = constant("kLookup"), constant("kAgain"), constant("kAhead")
    PASS, SOON = constant("kPass"), constant("kSoon")


class Reach(enum.IntEnum):
    DEVICE_ONLY, HOST_TOO = constant("kDeviceOnly"), constant("kHostToo")
    UNINITIALIZED_TOO = constant("kUninitializedToo")


class Protection(NamedTuple):
    """The device slots that stay: those of the `kept` latest clocks, and the pinned if `pins`."""

    clock: int
    kept: int
    pins: bool


def _moves(lines: Tensor, names: list[str]) -> Arguments:
    first, line = lines.data_ptr(), 4 * lines.shape[1]
    return dict.fromkeys(_MOVES) | {name: first + k * line for k, name in enumerate(names)}


class TierMover:
    """`group` and `tiers` are the addresses of those structures."""

    def __init__(self, backend: Backend, row: RowFormat, group: int, tiers: int) -> None:
        self._backend, self._group, self._tiers = backend, group, tiers
        self._counts = backend.ints(layout("MoveCounts").size // 4)
        self._buckets = backend.ints(constant("kBuckets")).zero_()
        # A failure to compile must not come halfway through a move.
        backend.runtime.kernel("swap", ANY_FORMAT)
        if row.rule:
            backend.runtime.kernel("init_rows", row)

    def assign_slots(
        self, rows: Tensor, to: Located, use: Use, reach: Reach, protection: Protection
    ) -> Callable[[], None]:
        """Writes the unique rows' device slots to `to`. There must be enough that may be taken.

        Returns what moves the rows there, which must come before any other work on the group.
        """
        backend, keys, counts = self._backend, to.list, self._counts.data_ptr()
        lines = backend.ints(len(_MOVES) * keys.bound).view(len(_MOVES), -1)
        op: Arguments = {"group": self._group, "rows": rows, "exact": keys.exact}
        op |= {"bound": keys.bound, "slots": to.rows, "use": use, "reach": reach}
        op |= {"clock": protection.clock, "kept": protection.kept, "pins": PINNED * protection.pins}
        op |= {"move_counts": counts, "moves": _moves(lines, _MOVES)}
        if backend.is_gpu:
            blocks = backend.blocks(keys.bound // 4)  # Most keys repeat.
            for kernel in ("touch_slots", "list_misses", "take_slots"):
                backend.launch(kernel, ANY_FORMAT, blocks, op=op, buckets=self._buckets)
        else:
            backend.launch("assign_slots", ANY_FORMAT, 1, op=op)

        def move() -> None:
            self._swap(op["moves"], counts + _MOVE_COUNTS["misses"], keys.bound)
            if reach is Reach.UNINITIALIZED_TOO and to.format.rule:
                self.init_rows(to, lines, counts + _MOVE_COUNTS["uninitialized"])

        return move

    def _swap(self, moves: Arguments, exact: int | None, bound: int) -> None:
        op = {"tiers": self._tiers, "moves": moves, "exact": exact, "bound": bound}
        self._backend.launch("swap", ANY_FORMAT, _SWAP_BLOCKS, op=op)

    def write_back(self, lines: Tensor) -> None:
        """[4, count]: the device slots, FREE for each, their rows, and the host slots for them."""
        self._swap(_moves(lines, ["slots", "from", "victims", "to"]), None, lines.shape[1])

    def init_rows(self, target: Located, items: Tensor | None = None, exact: int = 0) -> None:
        """Gives initial values to the rows of all keys, or of the first `*exact` items."""
        blocks = self._backend.subwarp_blocks(target.list.bound, target.format.dim)
        op = {"target": target, "items": items, "exact": exact}
        self._backend.launch("init_rows", target.format, blocks, op=op)

    def pass_marks(self, slots: int) -> None:
        op = {"group": self._group, "slots": slots}
        self._backend.launch("pass_marks", ANY_FORMAT, self._backend.resident_blocks(slots), op=op)


def _copy_rows(cells: Tensor, rows: Tensor, packed: Tensor, scattering: bool) -> None:
    """torch's indexing does the same, but fetches no row ahead."""
    sizes = {"count": len(rows), "row_bytes": cells.shape[1] * cells.element_size()}
    run_on_host("copy_rows", column=cells, rows=rows, packed=packed, scattering=scattering, **sizes)


def copy_to_host(tensor: Tensor, out: Tensor) -> None:
    """Waits for the device, unless `out` is pinned."""
    out.copy_(tensor, non_blocking=tensor.is_cuda and out.is_pinned())


def gather_to_host(cells: Tensor, rows: Tensor, out: Tensor) -> None:
    """out[i] = cells[rows[i]], as by `copy_to_host`."""
    if cells.is_cpu:
        _copy_rows(cells, rows, out, scattering=False)
    else:
        copy_to_host(cells.index_select(0, rows), out)


def scatter_from_host(given: Tensor, rows: Tensor, cells: Tensor) -> None:
    """cells[rows[i]] = given[i], where `given` is in host memory and may then be reused."""
    if cells.is_cpu:
        _copy_rows(cells, rows, given, scattering=True)
    else:
        cells[rows] = given.to(cells.device)
