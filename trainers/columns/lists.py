"""Tells whether a column's cells are lists, and what parts them."""

import re

from ..reading.cells import Cells
from ..reading.errors import DataError, quote
from ..reading.schema import USUAL_SEPARATORS
from .names import names_an_id
from .sample import OTHER_SEPARATORS, ColumnSample, Sample
from .times import date_traits

_USUAL = re.compile(f"[{re.escape(USUAL_SEPARATORS)}]")
# One word with a digit in it. Neither word of "New York" is one, nor the first of "iOS 14".
PLAIN_ID = re.compile(r"(?=[^0-9]*+[0-9])[^\s,;]+")
_DECIMAL = re.compile(r"-?[0-9]*\.?[0-9]*(?:[eE][-+]?[0-9]+)?")
# A postcode or a telephone number has fewer parts than this.
_LONG_LIST = 5
_FEWEST_TAGS = 3
_MOST, _SOME = 0.9, 0.1


def find_separators(name: str, sample: Sample, is_declared: bool) -> str:
    """Returns what parts the column's cells, or "" if each is one value.

    If the user has declared it a list, any separator that it holds will do.
    """
    column = sample.columns[name]
    counts, cells = column.counts, [*column.marked]
    if counts["bracketed"] == counts["values"] > 0:
        return USUAL_SEPARATORS
    if any(map(counts.get, USUAL_SEPARATORS)):
        if not is_declared and _is_compound_id(name, cells):
            return ""
        _refuse_two_separators(name, sample, cells)
        return USUAL_SEPARATORS
    for mark in OTHER_SEPARATORS:
        marked = [cell for cell in cells if mark in cell]
        has_singles = counts[mark] <= _MOST * counts["values"]
        if counts[mark] and (is_declared or _are_lists(marked, mark, has_singles)):
            return mark
    return ""


def count_numbers(column: ColumnSample, separators: str) -> tuple[int, bool]:
    """Returns the longest list's length, and whether all are vectors: equally many fractions."""
    whole = (cell for cell in column.marked if "..." not in cell)  # The others will be refused.
    cells = Cells.of_texts(whole).parted("", separators)
    counts = cells.profile("")
    is_even = counts["values"] == counts["numbers"] == counts["width"] * len(cells)
    lists = max(column.counts[mark] for mark in (*separators, "bracketed"))
    is_vector = is_even and counts["fractions"] > 0 and lists == column.counts["values"]
    return max(counts["width"], 1), is_vector


def _split(cell: str, mark: str) -> list[str]:
    return [part for part in map(str.strip, cell.split(mark)) if part]


def _are_lists(cells: list[str], mark: str, has_singles: bool) -> bool:
    lists = [parts for cell in cells if (parts := _split(cell, mark))]
    lengths = {*map(len, lists)} | ({1} if has_singles else set())
    firsts, others = {parts[0] for parts in lists}, {part for parts in lists for part in parts[1:]}
    words = firsts | others
    if 2 * sum(bool(date_traits(cell)) for cell in cells) > len(cells):
        return False
    if _have_plain_ids(cells, mark):
        are_vectors = all(map(_DECIMAL.fullmatch, words)) and any("." in word for word in words)
        is_long = max(lengths) >= _LONG_LIST
        return len(lengths) > 1 or is_long or are_vectors or not firsts.isdisjoint(others)
    # Tags are a few words that come in many combinations, and in any place.
    is_shuffled = 3 * len(firsts & others) >= 2 * len(firsts) and _FEWEST_TAGS <= len(words) < len(
        lists
    )
    return is_shuffled and len(lengths) > 1 and not _are_numbers(cells)


def _have_plain_ids(cells: list[str], mark: str) -> bool:
    plain = sum(all(map(PLAIN_ID.fullmatch, _split(cell, mark) or [""])) for cell in cells)
    return plain >= _MOST * len(cells) > 0 and not _are_numbers(cells)


def _are_numbers(cells: list[str]) -> bool:
    """As 3,5 and 1 234 may be."""
    counts = Cells.of_texts(cells).profile("")
    return counts["numbers"] + counts["formatted"] > _MOST * len(cells)


def _is_compound_id(name: str, cells: list[str]) -> bool:
    """As in auth0|111: the few first parts say who issued the many last ones."""
    lists = [parts for parts in map(_USUAL.split, cells) if len(parts) > 1]
    firsts, lasts = ({parts[place] for parts in lists} for place in (0, -1))
    return names_an_id(name) and len(firsts) < len(lasts) and firsts.isdisjoint(lasts)


def _refuse_two_separators(name: str, sample: Sample, cells: list[str]) -> None:
    unparted = [cell for cell in cells if not _USUAL.search(cell) and cell[0] not in "[{"]
    for mark in OTHER_SEPARATORS:
        others = [cell for cell in unparted if mark in cell]
        # Then the mark is part of some ids, which the usual lists hold too.
        is_within = any(mark in cell and _USUAL.search(cell) for cell in cells)
        if len(others) >= _SOME * len(cells) and not is_within and _have_plain_ids(others, mark):
            problem = (
                f"column {quote(name)} has lists that are parted by | or ^, and others such as "
                f"{quote(others[0])}; part all alike, or give their separators in a --schema"
            )
            raise DataError(sample.head.path, None, problem)
