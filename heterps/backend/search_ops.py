"""Finding each query's best rows. See csrc/common/search_ops.h."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.backend.launcher import BLOCK, Backend
from heterps.backend.operands import ANY_FORMAT, Arguments, RowFormat, ceil_div
from heterps.backend.structs import constant, layout

_MOST_SORTED = constant("kMostSorted")
_PADDED_QUERIES, _PADDED_COLUMNS = constant("kPaddedQueries"), constant("kPaddedColumns")
_WARP_SLOTS, _WARPS = constant("kWarpSlots"), constant("kWarps")
_MATCH_BYTES, _STATE_BYTES = layout("Match").size, layout("QueryState").size

# A GPU's room for one query's matches, unless k needs more. Less room takes more rounds, and more
# room more exact scores. So it is large only for a few queries, which together get _SHARED_MATCHES.
_LEAST_MATCHES, _MOST_MATCHES, _SHARED_MATCHES = 2**11, 2**14, 2**16
# A large k makes a batch of queries smaller, to stay within this many matches.
_BATCH_MATCHES = 2**22
# A GPU's batch of queries should stay in a multiprocessor's cache.
_QUERY_BYTES, _LEAST_QUERIES, _MOST_QUERIES = 2**17, 256, 1024
# A CPU multiplies a block of rows at a time. It and its products have at most this many floats.
_BLOCK_FLOATS = 2**20
_RESIDENT_BLOCKS_EACH, _LEAST_SPAN = 2, 16


class Exclusions(NamedTuple):
    keys: Tensor
    """Ascending for each query."""
    starts: Tensor
    """[queries + 1]."""


class SearchedRows(NamedTuple):
    """Some of the slots of a table group's index, or of a list that stands for it."""

    group: int
    table: int
    begin: int
    end: int
    listed: Tensor | None = None
    copies: Tensor | None = None

    @staticmethod
    def of_copies(group: int, keys: Tensor, vectors: Tensor) -> "SearchedRows":
        """`vectors` are as the group stores them."""
        rows_and_tags = torch.arange(len(keys), device=keys.device) + (1 << 32)
        return SearchedRows(group, 0, 0, len(keys), torch.stack((keys, rows_and_tags), 1), vectors)


def best_first(scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Sorts each row of both."""
    keys, order = keys.sort()
    scores, order = scores.gather(1, order).sort(descending=True, stable=True)
    return scores, keys.gather(1, order)


def _ample(k: int) -> int:
    """After n rows in random order, n more bring under this many matches but once in millions."""
    return k + 6 * math.isqrt(k) + 20


def batch_queries(dim: int, k: int) -> int:
    """How many queries one Search should take."""
    cached = min(max(_QUERY_BYTES // (2 * dim), _LEAST_QUERIES), _MOST_QUERIES)
    return min(cached, _BATCH_MATCHES // (4 * _ample(k))) or 1


class Search:
    """The best k rows so far, for each of some queries.

    A GPU has room for the matches of rows in random order. If their scores rise along the index, it
    takes a `cautious` search, which is much slower.
    """

    def __init__(
        self,
        backend: Backend,
        row: RowFormat,
        queries: Tensor,
        k: int,
        excluded: Exclusions | None,
        filler: int,
        cautious: bool = False,
    ) -> None:
        self._backend, self._k, self._cautious = backend, k, cautious
        self._row, (self._count, dim) = RowFormat(row.dim, row.element), queries.shape
        count = padded = self._count
        if backend.is_gpu:
            padded += -count % _PADDED_QUERIES
            room = min(_SHARED_MATCHES // count, _MOST_MATCHES)
            self._capacity = max(room, _LEAST_MATCHES, 4 * _ample(k))
            self._normalized = backend.ints(padded * (dim + _PADDED_COLUMNS) // 2)
        else:
            self._capacity, self._normalized = k + _ample(k), backend.floats(count, dim)
        self._scores, self._keys = backend.floats(count, k), backend.new_longs(count, k)
        self._failed = backend.ints(count)
        self._arrays = backend.arrays(
            backend.ints,
            states=_STATE_BYTES * count,
            cutoffs=4 * padded,
            matches=_MATCH_BYTES * count * self._capacity,
        )
        self._search: Arguments = {
            "queries": queries,
            "count": count,
            "k": k,
            "excluded": excluded and excluded.keys,
            "excluded_starts": excluded and excluded.starts,
            "capacity": self._capacity,
            "scores": self._scores,
            "keys": self._keys,
            "failed": self._failed,
            **self._arrays.fields,
        }
        op: Arguments = {"search": self._search, "filler": filler, "normalized": self._normalized}
        backend.launch("begin_search", self._row, 4 * padded // BLOCK, op=op)

    def scan(self, rows: SearchedRows) -> None:
        """Takes in more rows, whose order must have nothing to do with their scores."""
        if self._backend.is_gpu:
            self._scan_in_rounds(rows)
        else:
            self._scan_in_blocks(rows)

    def result(self) -> tuple[Tensor, Tensor] | None:
        """Scores and keys, each [queries, k] and best first. Waits for the device.

        None if a query is not finite, or if a GPU has had no room.
        """
        best = self._scores, self._keys
        best = best if self._k <= _MOST_SORTED else best_first(*best)
        return None if any(self._failed.tolist()) else best

    def _keep_best(self) -> None:
        self._backend.launch("keep_best", ANY_FORMAT, self._count, op=self._search)

    def _round_ends(self, slots: int) -> list[int]:
        """Each round is as many times longer than all before it as leaves room for its matches."""
        room = self._capacity - self._k
        if self._cautious or slots <= room:
            return [*range(room, slots, room), slots]
        first = min(max(room // 4, 8 * self._k), room)
        rounds = math.ceil(math.log(slots / first, room / _ample(self._k)))
        return [int(first * (slots / first) ** (n / rounds)) for n in range(rounds)] + [slots]

    def _scan_in_rounds(self, rows: SearchedRows) -> None:
        backend, begin = self._backend, 0
        resident = _RESIDENT_BLOCKS_EACH * backend.runtime.multiprocessors * _WARPS
        for end in self._round_ends(rows.end):
            # A short round is bound by the time of one warp, so it is spread over many.
            span = min(max(ceil_div(end - begin, resident), _LEAST_SPAN), _WARP_SLOTS)
            warps = min(ceil_div(end - begin, span), resident)
            sharers = min(ceil_div(self._count, _PADDED_QUERIES), resident // warps)
            op: Arguments = {"search": self._search, "rows": rows._replace(begin=begin, end=end)}
            op |= {"normalized": self._normalized, "span": span, "sharers": sharers}
            backend.launch("scan_rows", self._row, ceil_div(warps, _WARPS) * sharers, op=op)
            self._keep_best()
            begin = end

    def _scan_in_blocks(self, rows: SearchedRows) -> None:
        backend, dim = self._backend, self._row.dim
        room = min(_BLOCK_FLOATS // max(self._count, dim), rows.end)
        values, products = backend.floats(room, dim), backend.floats(self._count * room)
        block: Arguments = {"keys": backend.longs(room), "values": values, "room": room}
        block |= {"norms": backend.floats(room), "filled": (filled := backend.longs(2))}
        while rows.begin < rows.end:
            backend.launch("read_block", self._row, 1, op={"rows": rows, "block": block})
            count, begin = filled.tolist()
            rows, out = rows._replace(begin=begin), products[: self._count * count]
            torch.mm(self._normalized, values[:count].T, out=out.view(self._count, count))
            op = {"search": self._search, "block": block, "products": products}
            backend.launch("filter_block", self._row, 1, op=op)
        self._keep_best()
