"""Runs the operations through csrc/cuda: the grid and the scratch memory of each launch."""

import contextlib
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

from torch import Tensor

from heterps.backend import runs
from heterps.backend.base import Backend
from heterps.backend.direct import Direct
from heterps.backend.launcher import BLOCK, Launch, Launcher, team_lanes
from heterps.backend.operands import (
    ANY_FORMAT,
    Absent,
    Bags,
    Distinct,
    Features,
    Pieces,
    RowFormat,
    Rows,
    Segments,
    Source,
    Words,
    address,
    ceil_div,
)

T = TypeVar("T")

# These repeat constants of the sources named beside them.
_BAG_TILE, _HINT_SPACING = 2048, 32  # bags.cu
_CREWS_FITTING = 3  # crew.cuh
_SWEEP_WORDS, _SELECTION_WORDS, _HISTOGRAM_WORDS = 4, 8, 1024  # sweep.cu

# This many blocks keep over a megabyte of loads in flight, which covers a link's latency. More
# would only take room from the kernels that run beside an allreduce.
_MOST_CREWS = 96

# Most sweeps have nothing to do, and then cost by their blocks. This many keep memory busy.
_SWEEP_BLOCKS_EACH = 3

# Where bags are this short on average, a team's hold about as many keys as any other's. Otherwise
# a team takes about this many keys and bags together.
_SHORT_BAG_KEYS, _TEAM_ITEMS = 1.5, 48

# Among more keys than this, most repeat, and counting them takes longer than a fork.
_FEW_KEYS = 2**18

# These keep the bus busy. More would spread over more addresses than the GPU keeps translations
# for, and take multiprocessors from the dense work that a prefetch runs beside.
_SWAP_BLOCKS = 12

_TEAM_KERNELS = frozenset(
    {
        "assign",
        "init_rows",
        "weight_grad",
        "apply",
        "accumulate",
        "squares",
        "send_rows",
        "receive_rows",
    }
)


class CudaBackend(Backend):
    direct: Direct

    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher)
        self._launcher, self._launch, self._blocks = launcher, launcher.launch, launcher.blocks
        self.direct = Direct(launcher)

    def upload(self, to: int, data: bytes) -> None:
        for start in range(0, len(data), 8 * BLOCK):
            part = data[start : start + 8 * BLOCK]
            words = array("q", part.ljust(8 * BLOCK, b"\0"))
            self._launch("upload", ANY_FORMAT, 1, (to + start, len(part) // 8, *words))

    def _run(self, name: str, row: RowFormat, items: int, words: Words) -> None:
        if name == "look_up":
            self.direct.look_up(row, items, words)
        elif name in _TEAM_KERNELS:
            self._launch(name, row, self._blocks(items * team_lanes(row.dim)), words)
        else:
            self._launch(name, row, self._launcher.resident_blocks(items), words)

    def most_crews(self, sharers: int) -> int:
        multiprocessors = self._launcher.multiprocessors
        return min(_MOST_CREWS, multiprocessors, _CREWS_FITTING * multiprocessors // sharers) or 1

    def load(self, name: str, row: RowFormat) -> None:
        self._launcher.load(name, row)

    def _run_crews(self, name: str, row: RowFormat, crews: int, words: Words) -> None:
        self._launch(name, row, crews, words)

    def _offsets_scratch(self, bags: int, keys: int) -> int:
        """Each tile's sum, in eight aligned bytes, and then the hints."""
        return bags % 2 + 2 * (bags // _BAG_TILE + 1) + keys // _HINT_SPACING + 1

    def _offsets(self, words: Words, bags: Bags, keys: int) -> None:
        tiles = bags.count // _BAG_TILE + 1  # The last offset has a place too.
        tile_sums = address(bags.offsets) + 4 * (bags.count + 2 + bags.count % 2)
        bags.hints = tile_sums + 8 * tiles
        words += (tile_sums, bags.hints)
        self._launch("sum_lengths", ANY_FORMAT, tiles, words)
        self._launch("scan_lengths", ANY_FORMAT, tiles, words)

    def _expand(self, words: Words, bags: Bags, keys: int) -> None:
        self._launch("expand", ANY_FORMAT, ceil_div(keys, runs.TILE) or 1, (*words, bags.hints))

    def _dedup(self, words: Words, distinct: Distinct, exact: Tensor | None) -> None:
        self._launcher.launch_all(runs.numbering(self, self._launcher, words, distinct, exact))

    def _group(
        self, words: Words, distinct: Distinct, segments: Segments
    ) -> AbstractContextManager[Segments]:
        left, distinct.runs = distinct.runs, None
        assert left is not None
        launches = runs.grouping(self._launcher, words, left, distinct.count)
        return self._alongside(launches, ANY_FORMAT, segments, kept=left)

    def _alongside(
        self,
        launches: list[Launch],
        row: RowFormat,
        given: T,
        slow: bool = False,
        kept: object = None,
    ) -> AbstractContextManager[T]:
        """Runs them beside the `with` block if that gains, and else before it."""
        if self._launcher.overlaps(slow):
            return self._forked(launches, row, given, kept)
        self._launcher.launch_all(launches, row)
        return contextlib.nullcontext(given)

    @contextlib.contextmanager
    def _forked(
        self, launches: list[Launch], row: RowFormat, given: T, kept: object
    ) -> Iterator[T]:
        """`kept` is memory that must outlast the launches."""
        with self._launcher.beside(launches, row):
            yield given

    def _partition(self, words: Words, slots: Tensor, parts: int) -> None:
        tiles = ceil_div(slots.numel(), runs.TILE) or 1
        scratch = self.ints(parts * (1 + tiles))
        words += (scratch.data_ptr(), scratch.data_ptr() + 4 * parts)
        blocks = self._launcher.resident_blocks(tiles * BLOCK)
        self._launch("count_parts", ANY_FORMAT, blocks, words)
        self._launch("scan_parts", ANY_FORMAT, parts, words)
        self._launch("pack_keys", ANY_FORMAT, blocks, words)

    def _pool(
        self, source: Source, bags: Bags, features: Features, bag_of: Tensor | None, words: Words
    ) -> None:
        row, own_bags = source.format, bags.batch * features.own_count
        lanes, keys = team_lanes(row.dim), 0 if bag_of is None else bag_of.numel()
        if keys > _SHORT_BAG_KEYS * bags.count:
            items = keys + bags.count
            kernel, share = "pool_long", self._launcher.team_share(items, lanes, _TEAM_ITEMS)
            warps = items // (32 // lanes * share) + features.count
        else:
            kernel, share = "pool_short", self._launcher.team_share(own_bags, lanes, lanes)
            warps = ceil_div(bags.batch, 32 // lanes * share) * features.own_count
        if source.absent is Absent.INITIAL or not source.rows.numbers.numel():
            kernel += "_by_key"
        work = (address(bag_of), features.packed.data_ptr(), features.count, share)
        blocks = ceil_div(32 * warps, BLOCK) or 1
        self._launch(kernel, row, blocks, (*words, *work, address(source.noted)))
        if features.any_cvm:
            self._launch("pool_clicks", row, self._blocks(own_bags), words)

    def _reduce(self, name: str, row: RowFormat, segments: Segments, words: Words) -> None:
        partials = self.floats(runs.most_parts(segments.count), row.dim)
        pieces = segments.pieces or Pieces(none := self.ints(2).zero_(), (none.data_ptr(),) * 4)
        words = (*words, *pieces.words, partials.data_ptr())
        self._launch(name, row, self._blocks(segments.count * team_lanes(row.dim)), words)

    def sweep_scratch(self, tables: int) -> Tensor:
        return self.longs(_SWEEP_WORDS + 2 * tables * (_SELECTION_WORDS + _HISTOGRAM_WORDS)).zero_()

    def _sweep(self, words: Words, tables: int, scratch: Tensor) -> None:
        selections = scratch.data_ptr() + 8 * _SWEEP_WORDS
        words += (scratch.data_ptr(), selections, selections + 16 * _SELECTION_WORDS * tables)
        self._launch("plan_eviction", ANY_FORMAT, 1, words)
        self._launch(
            "evict", ANY_FORMAT, _SWEEP_BLOCKS_EACH * self._launcher.multiprocessors, words
        )

    def _seat(self, words: Words, rows: int, buckets: Tensor) -> None:
        words, blocks = (*words, buckets.data_ptr()), self._blocks(rows // 4)  # Most keys repeat.
        for kernel in ("touch_slots", "list_misses", "take_slots"):
            self._launch(kernel, ANY_FORMAT, blocks, words)

    def _swap(self, words: Words) -> None:
        self._launch("swap", ANY_FORMAT, _SWAP_BLOCKS, words)

    def gather_to_host(self, cells: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(cells.index_select(0, rows))

    def scatter_from_host(self, given: Tensor, rows: Tensor, cells: Tensor) -> None:
        cells[rows] = given.to(self.device)

    def _count(self, words: Words, distinct: Rows, admits: bool) -> AbstractContextManager[None]:
        keys = distinct.keys.bound
        blocks = self._blocks(keys if keys <= _FEW_KEYS else keys // 4)
        launches = [("count", blocks, words), *[("admit", 2 * blocks, words)] * admits]
        return self._alongside(launches, distinct.format, None, slow=keys > _FEW_KEYS)
