"""Runs the operations through csrc/cuda: the grid and the scratch memory of each launch."""

import contextlib
from abc import abstractmethod
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.base import ANY_FORMAT, Backend
from heterps.backend.operands import (
    Absent,
    Bags,
    Distinct,
    RowFormat,
    Rows,
    Segments,
    Source,
    Words,
    address,
    ceil_div,
)
from heterps.backend.runtime import Runtime
from heterps.backend.structs import PIECE

# These repeat constants of the sources named beside them.
BLOCK = 256  # block.cuh
_BAG_TILE, _HINT_SPACING = 2048, 32  # bags.cu
_DEDUP_TILE = 1024  # dedup.cu
_MAX_DIGIT_BITS, _MAX_ROUNDS = 11, 16  # group.cu
_CREWS_FITTING = 3  # crew.cuh
_SWEEP_WORDS, _SELECTION_WORDS, _HISTOGRAM_WORDS = 4, 8, 1024  # sweep.cu

# This many blocks keep over a megabyte of loads in flight, which covers a link's latency. More
# would only take room from the kernels that run beside an allreduce.
_MOST_CREWS = 96

# Kernels stride over their items, and often the host has only a loose bound on those. This many
# blocks a multiprocessor balance the load, and cost little if most of them find nothing to do.
_BLOCKS_EACH = 32

# Most sweeps have nothing to do, and then cost by their blocks. This many keep memory busy.
_SWEEP_BLOCKS_EACH = 3

# A smaller sort is cut into more tiles, since it is bound by one tile's latency. It also ends
# sooner than the host can fork and join a stream, so it goes beside the pull only in a graph.
_SMALL_SORT = 2**18

# pool_short has a thread for each bag, where the other kernels have a team. That pays when most
# bags have one key, and a row is too narrow to keep a team busy.
_SHORT_BAG_KEYS, _SHORT_BAG_DIM = 1.5, 256

# These keep the bus busy. More would spread over more addresses than the GPU keeps translations
# for, and take multiprocessors from the dense work that a prefetch runs beside.
_SWAP_BLOCKS = 12

_TEAM_KERNELS = frozenset(
    {"assign", "bear", "look_up", "weight_grad", "apply", "accumulate", "squares"}
    | {"send_rows", "receive_rows"}
)


def _lanes(dim: int) -> int:
    """The size of a team; see team.cuh."""
    chunks = dim if dim % 4 else dim // 4
    return min(32, 1 << (chunks - 1).bit_length())


def _most_pieces(keys: int) -> int:
    """Only segments longer than a piece are cut, so their pieces are over half full."""
    return 2 * keys // PIECE


class _Sort(NamedTuple):
    """A sort's launches, and the addresses in its scratch memory of what they leave."""

    launches: list[tuple[str, int, Words]]
    scratch: Tensor
    entries: int
    totals: int
    kept: int


class Launcher(Runtime):
    multiprocessors: int

    @abstractmethod
    def load(self, kernel: str, row: RowFormat) -> None: ...

    @abstractmethod
    def launch(self, kernel: str, row: RowFormat, blocks: int, words: Words) -> None:
        """Launches on torch's current stream."""

    @abstractmethod
    def beside(
        self, launches: list[tuple[str, int, Words]], overlap: bool, row: RowFormat = ANY_FORMAT
    ) -> AbstractContextManager[None]:
        """Launches kernels that end before the work after the `with` block begins."""


class CudaBackend(Backend):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher)
        self._launcher = launcher
        self._launch = launcher.launch
        self._most_blocks = _BLOCKS_EACH * launcher.multiprocessors

    def _blocks(self, threads: int) -> int:
        return min(ceil_div(threads, BLOCK), self._most_blocks) or 1

    def upload(self, to: int, data: bytes) -> None:
        for start in range(0, len(data), 8 * BLOCK):
            part = data[start : start + 8 * BLOCK]
            words = array("q", part.ljust(8 * BLOCK, b"\0"))
            self._launch("upload", ANY_FORMAT, 1, (to + start, len(part) // 8, *words))

    def _run(self, name: str, row: RowFormat, items: int, words: Words) -> None:
        threads = items * _lanes(row.dim) if name in _TEAM_KERNELS else items
        self._launch(name, row, self._blocks(threads), words)

    def most_crews(self, sharers: int) -> int:
        multiprocessors = self._launcher.multiprocessors
        return min(_MOST_CREWS, multiprocessors, _CREWS_FITTING * multiprocessors // sharers) or 1

    def load(self, name: str, row: RowFormat) -> None:
        self._launcher.load(name, row)

    def _run_crews(self, name: str, row: RowFormat, crews: int, words: Words) -> None:
        self._launch(name, row, crews, words)

    def _offsets(self, words: Words, bags: Bags, keys: int) -> None:
        tiles = ceil_div(bags.count, _BAG_TILE) or 1
        tile_sums, bags.hints = self.longs(tiles), self.ints(keys // _HINT_SPACING + 1)
        words = (*words, tile_sums.data_ptr(), bags.hints.data_ptr())
        self._launch("sum_lengths", ANY_FORMAT, tiles, words)
        self._launch("scan_lengths", ANY_FORMAT, tiles, words)

    def _expand(self, words: Words, bags: Bags, keys: int) -> None:
        self._launch("expand", ANY_FORMAT, self._blocks(keys), (*words, address(bags.hints)))

    def _dedup(self, words: Words, keys: int) -> None:
        tiles = ceil_div(keys, _DEDUP_TILE) or 1
        slots, marks = 2 * keys + 2, 2 * tiles * _DEDUP_TILE // 32
        scratch = torch.zeros(2 + slots + marks + tiles, dtype=torch.int32, device=self.device)
        at = scratch.data_ptr()
        words = (*words, at, at + 8, slots, at + 8 + 4 * slots, at + 8 + 4 * (slots + marks))
        self._launch("hash_keys", ANY_FORMAT, tiles, words)
        self._launch("mark_firsts", ANY_FORMAT, tiles, words)
        self._launch("number_keys", ANY_FORMAT, self._blocks(keys), words)

    def _sort(self, ids: Tensor, bound: int, bound_at: int, counter: int = 0) -> _Sort:
        """Sorts positions by their ids, and zeroes the word at `counter`, if there is one."""
        keys, bits = ids.numel(), bound.bit_length() or 1
        passes = ceil_div(bits, _MAX_DIGIT_BITS)
        radix = 1 << ceil_div(bits, passes)
        rounds = _MAX_ROUNDS if keys > _SMALL_SORT else _MAX_ROUNDS // 4
        tiles = ceil_div(keys, BLOCK * rounds) or 1

        # Two arrays of entries, each tile's offsets, each digit's total, and two counts.
        scratch = self.ints(4 * keys + (tiles + 1) * radix + 2)
        source, target, offsets = (scratch.data_ptr() + 8 * keys * k for k in range(3))
        totals, kept = offsets + 4 * tiles * radix, offsets + 4 * (tiles + 1) * radix

        sort = (ids.data_ptr(), keys, bound_at, passes, rounds, offsets, totals, kept)
        launches: list[tuple[str, int, Words]] = []
        for number in range(passes):
            this = (*sort, counter or kept + 4, number, source, target)
            launches += [
                ("count_digits", tiles, this),
                ("scan_digits", ceil_div(radix, 8), (*this, tiles)),
                ("scatter_digits", tiles, this),
            ]
            source, target = target, source
        return _Sort(launches, scratch, source, totals, kept)

    @contextlib.contextmanager
    def _group(self, words: Words, distinct: Distinct, segments: Segments) -> Iterator[Segments]:
        keys, bound = segments.count, distinct.list.bound
        segments.pieces = self.ints(4 * (1 + _most_pieces(keys)))  # A count, then the pieces.
        pieces, exact = segments.pieces.data_ptr(), address(distinct.list.exact)
        sort = self._sort(distinct.restore, bound, exact, pieces)
        cut = (segments.starts.data_ptr(), exact, pieces, pieces + 16)
        launches = [
            *sort.launches,
            ("find_segments", self._blocks(keys), (*words, sort.entries, sort.kept)),
            ("cut_pieces", self._blocks(bound // 4), cut),
        ]
        with self._launcher.beside(launches, keys > _SMALL_SORT or self.runtime.capturing()):
            yield segments

    def _partition(self, words: Words, slots: Tensor, parts: int, parts_at: int) -> None:
        sort, grid = self._sort(slots, parts, parts_at), self._blocks(slots.numel())
        self._launch("choose_parts", ANY_FORMAT, grid, words)
        for kernel, blocks, its_words in sort.launches:
            self._launch(kernel, ANY_FORMAT, blocks, its_words)
        self._launch("pack_keys", ANY_FORMAT, grid, (*words, sort.entries, sort.totals))

    def _pool(self, source: Source, bags: int, keys_a_bag: float, cvm: bool, words: Words) -> None:
        row, unborn = source.format, source.absent is Absent.INITIAL
        short = keys_a_bag <= _SHORT_BAG_KEYS and row.dim <= _SHORT_BAG_DIM
        kernel = "pool_unborn" if unborn else "pool_short" if short else "pool_long"
        kernel = "pool_cvm" if cvm else kernel  # An unborn Ctr row is all zeros.
        threads = bags if kernel == "pool_short" else bags * _lanes(row.dim)
        self._launch(kernel, row, ceil_div(threads, BLOCK) or 1, words)

    def _reduce(self, name: str, row: RowFormat, segments: Segments, words: Words) -> None:
        partials, pieces = self.floats(_most_pieces(segments.count), row.dim), segments.pieces
        words = (*words, address(pieces), address(pieces) + 16, partials.data_ptr())
        self._launch(name, row, self._blocks(segments.count * _lanes(row.dim)), words)

    def sweep_scratch(self, tables: int) -> Tensor:
        return self.longs(_SWEEP_WORDS + 2 * tables * (_SELECTION_WORDS + _HISTOGRAM_WORDS)).zero_()

    def _sweep(self, words: Words, tables: int, scratch: Tensor) -> None:
        selections = scratch.data_ptr() + 8 * _SWEEP_WORDS
        words += (scratch.data_ptr(), selections, selections + 16 * _SELECTION_WORDS * tables)
        self._launch("plan_sweep", ANY_FORMAT, 1, words)
        self._launch(
            "sweep", ANY_FORMAT, _SWEEP_BLOCKS_EACH * self._launcher.multiprocessors, words
        )

    def _seat(self, words: Words, rows: int, buckets: Tensor) -> None:
        words, blocks = (*words, buckets.data_ptr()), self._blocks(rows // 4)  # Most keys repeat.
        for kernel in ("touch_frames", "line_up", "assign_frames"):
            self._launch(kernel, ANY_FORMAT, blocks, words)

    def _swap(self, words: Words) -> None:
        self._launch("swap", ANY_FORMAT, _SWAP_BLOCKS, words)

    def gather_to_host(self, cells: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(cells.index_select(0, rows))

    def scatter_from_host(self, given: Tensor, rows: Tensor, cells: Tensor) -> None:
        cells[rows] = given.to(self.device)

    def _count(self, words: Words, distinct: Rows, admits: bool) -> AbstractContextManager[None]:
        keys = distinct.keys.bound
        blocks = self._blocks(keys if keys <= _SMALL_SORT else keys // 4)  # Most keys repeat.
        launches = [("count", blocks, words), *[("admit", 2 * blocks, words)] * admits]
        overlap = keys > _SMALL_SORT or self.runtime.capturing()
        return self._launcher.beside(launches, overlap, distinct.format)
