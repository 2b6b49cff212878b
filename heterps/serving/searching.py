"""Requests to a table's `top_k` model: checking one, and answering several with one search."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from heterps.errors import ServerError
from heterps.serving.catalog import Catalog
from heterps.serving.protocol import Array
from heterps.serving.reading import NO_KEYS
from heterps.serving.requests import (
    Request,
    Shapes,
    bad,
    counts_input,
    finite,
    integer_input,
    reply_bytes,
    require_known,
    typed_input,
    wanted_shapes,
)
from heterps.serving.settings import Limits
from heterps.serving.tables import Tables

_INPUTS = ("QUERIES", "K", "EXCLUDE", "EXCLUDE_LENGTHS")
_OUTPUTS = {"SCORES": "FP32", "KEYS": "INT64", "COUNTS": "INT64"}
_RESULT_BYTES = 12  # A score and a key.

_MOST_WORK = {"cpu": 2**36, "cuda": 2**40}
_LEAST_WIDTH = 32  # A narrower row is hardly quicker to search.


@dataclass(slots=True)
class Search:
    """A request that fits `catalog`."""

    table: str
    queries: Array
    k: int
    excluded: Array
    """Flat keys, query after query."""
    lengths: Array
    """How many of those each query has."""
    catalog: Catalog
    version: str
    shapes: Shapes
    """Of the outputs that are wanted."""
    bytes: int
    """Of the reply, or of the scores and keys if that is more."""
    share: float
    """Of what the limits allow one request. Joined searches have no more than that together."""
    deadline: float
    """It is not begun after this time."""

    # Once it has been answered. These share their memory with the whole batch.
    scores: Array = field(init=False)
    keys: Array = field(init=False)

    def outputs(self) -> dict[str, Array]:
        counts = np.count_nonzero(self.scores != -np.inf, axis=1).astype(np.int64)
        outputs = {"SCORES": self.scores, "KEYS": self.keys, "COUNTS": counts}
        return {name: outputs[name] for name in self.shapes}


def _most_queries(table: str, width: int, tables: Tables, limits: Limits) -> int:
    """That may hold the table at once. One query is always taken."""
    most = limits.search or _MOST_WORK[tables.ranks.communicator.device.type]
    return max(most // (max(tables.rows.get(table, 0), 1) * max(width, _LEAST_WIDTH)), 1)


def check_search(
    request: Request, table: str, catalog: Catalog, tables: Tables, limits: Limits
) -> Search:
    require_known(request, "input", request.inputs, _INPUTS)
    queries, width = typed_input(request, "QUERIES", ("FP32",)), catalog.width(table)
    if queries.shape[1:] != (width,):
        raise bad(f"QUERIES has shape {list(queries.shape)}; give [queries, {width}]")
    count, given_k = len(queries), integer_input(request, "K", limits)
    if given_k.size != 1 or (k := int(given_k.item())) < 0:
        raise bad("K must be one number, and not negative; give it the shape [1]")
    by_result, by_work = limits.keys // max(k, 1), _most_queries(table, width, tables, limits)
    if max(count, 1) > by_result:
        raise ServerError(
            413,
            f"{count:,} queries with a K of {k:,} are over the limit of {limits.keys:,} keys; "
            "split the request, lower K, or raise --max-keys",
        )
    if count > by_work:
        raise ServerError(
            413,
            f"{count:,} queries would hold table {table!r:.40} for too long; send at most "
            f"{by_work:,} in a request, or raise --max-search",
        )
    shapes = wanted_shapes(request, {"SCORES": (count, k), "KEYS": (count, k), "COUNTS": (count,)})
    size = reply_bytes(request, shapes, _RESULT_BYTES * count * k, limits, _OUTPUTS)
    excluded, lengths = _exclusions(request, count, limits)
    finite("QUERIES", queries)
    share = max(count / min(by_result, by_work), excluded.size / limits.keys)
    share = max(share, queries.nbytes / limits.body_bytes)
    version, deadline = request.version, time.monotonic() + limits.seconds
    return Search(
        table, queries, k, excluded, lengths, catalog, version, shapes, size, share, deadline
    )


def _exclusions(request: Request, queries: int, limits: Limits) -> tuple[Array, Array]:
    if request.inputs.keys().isdisjoint(("EXCLUDE", "EXCLUDE_LENGTHS")):
        return NO_KEYS, np.zeros(queries, np.int64)
    keys = integer_input(request, "EXCLUDE", limits)
    if "EXCLUDE_LENGTHS" in request.inputs:
        lengths = counts_input(request, "EXCLUDE_LENGTHS", keys.size, limits, "EXCLUDE")
        if lengths.shape != (queries,):
            raise bad(f"EXCLUDE_LENGTHS has shape {list(lengths.shape)}; give [{queries}]")
        return keys.ravel(), lengths
    if keys.ndim != 2 or len(keys) != queries:
        raise bad(
            f"EXCLUDE has shape {list(keys.shape)}; give [{queries}, length], or give "
            "EXCLUDE_LENGTHS too"
        )
    return keys.ravel(), np.full(queries, keys.shape[1], np.int64)


def search_together(tables: Tables, searches: Sequence[Search]) -> None:
    """Gives each its `scores` and `keys`. All have one table and one k."""
    scores, keys = tables.top_k(
        searches[0].table,
        searches[0].k,
        queries=[search.queries for search in searches],
        excluded=[search.excluded for search in searches],
        lengths=[search.lengths for search in searches],
    )
    end = 0
    for search in searches:
        own = slice(end, end := end + len(search.queries))
        search.scores, search.keys = scores[own], keys[own]
