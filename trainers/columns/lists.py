"""Tells whether a column's cells are lists, and what parts them."""

import re
from collections import Counter

from ..reading.cells import Cells
from ..reading.errors import DataError, quote
from ..reading.schema import USUAL_SEPARATORS
from .dates import date_traits
from .names import names_a_list, names_an_id
from .sample import OTHER_SEPARATORS, ColumnSample, Sample

_USUAL = re.compile(f"[{re.escape(USUAL_SEPARATORS)}]")
# Such as 18, item_18 or N1234-1.
_NUMBERED = re.compile(r"-?[A-Za-z_:-]*+[0-9]++(?:[-_:][0-9]++)*+")
# Such as B00X4WHP5E, if all have one length.
_CODE = re.compile(r"[\w-]{8,}", re.ASCII)
_DECIMAL = re.compile(r"-?[0-9]*+\.?[0-9]*+(?:[eE][-+]?[0-9]+)?")
# A telephone number has fewer parts than the first, and shorter ones than the second.
_LONG_LIST, _LONG_ID = 5, 6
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
    for mark in filter(counts.get, OTHER_SEPARATORS):
        has_singles = counts[mark] <= _MOST * counts["values"]
        marked = [cell for cell in cells if mark in cell]
        if is_declared or _are_lists(name, marked, mark, has_singles):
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


def split(cell: str, mark: str) -> list[str]:
    """Returns the parts that are not blank."""
    return [part for part in map(str.strip, cell.split(mark)) if part]


def are_ids(parts: list[str]) -> bool:
    """Tells whether a program made these up. It made neither word of "New York" or "SW1A 1AA"."""
    if sum(bool(_NUMBERED.fullmatch(part)) for part in parts) >= _MOST * len(parts):
        return bool(parts)
    codes = Counter(len(part) for part in parts if _CODE.fullmatch(part))
    have_digits = 2 * sum(any(map(str.isdigit, part)) for part in parts) > len(parts)
    return have_digits and max(codes.values(), default=0) >= _MOST * len(parts)


def _are_lists(name: str, cells: list[str], mark: str, has_singles: bool) -> bool:
    lists = [parts for cell in cells if (parts := split(cell, mark))]
    if not lists or 2 * sum(bool(date_traits(cell)) for cell in cells) > len(cells):
        return False
    firsts, others = {parts[0] for parts in lists}, {part for parts in lists for part in parts[1:]}
    parts, lengths = [*firsts | others], {*map(len, lists)} | ({1} if has_singles else set())
    are_shuffled = 3 * len(firsts & others) >= 2 * len(firsts)
    if names_a_list(name) and (mark != " " or are_ids(parts)):
        return True
    if _are_numbers(cells):
        return False
    if all(map(_DECIMAL.fullmatch, parts)) and any("." in part for part in parts):
        return True
    if are_ids(parts):
        is_sure = are_shuffled or max(lengths) >= _LONG_LIST or min(map(len, parts)) >= _LONG_ID
        is_likely = len(lengths) > 1 or not firsts.isdisjoint(others)
        return is_sure or (is_likely and not names_an_id(name))
    # Tags are a few words that come in many combinations. So are the names of people and places.
    are_tags = are_shuffled and len(lengths) > 1 and _FEWEST_TAGS <= len(parts) < len(lists)
    return are_tags and (mark != " " or names_a_list(name))


def _are_numbers(cells: list[str]) -> bool:
    """As 3,5 and 1 234 may be."""
    counts = Cells.of_texts(cells).profile("")
    return counts["numbers"] + counts["formatted"] > _MOST * len(cells)


def _is_compound_id(name: str, cells: list[str]) -> bool:
    """As in auth0|111: the few first parts say who issued the many last ones."""
    lists = [parts for parts in map(_USUAL.split, cells) if len(parts) > 1]
    firsts, lasts = ({parts[place] for parts in lists} for place in (0, -1))
    if names_a_list(name) or len(firsts) >= len(lasts) or not firsts.isdisjoint(lasts):
        return False
    is_plain = {*map(len, lists)} == {2} and not any(map(str.isdigit, firsts)) and are_ids([*lasts])
    return names_an_id(name) or (is_plain and len(firsts) <= _SOME * len(lasts))


def _refuse_two_separators(name: str, sample: Sample, cells: list[str]) -> None:
    items = {item for cell in cells if _USUAL.search(cell) for item in _USUAL.split(cell)}
    unparted = [cell for cell in cells if not _USUAL.search(cell) and cell[0] not in "[{"]
    for mark in OTHER_SEPARATORS:
        others = [cell for cell in unparted if mark in cell and cell not in items]
        parts = [part for cell in others for part in split(cell, mark)]
        are_items = sum(part in items for part in parts) >= _MOST * len(parts)
        is_within_ids = any(mark in item.strip() for item in items)
        if len(others) >= max(_SOME * len(cells), 1) and (
            are_items or (are_ids(parts) and not is_within_ids and not _are_numbers(others))
        ):
            problem = (
                f"column {quote(name)} has lists that are parted by | or ^, and others such as "
                f"{quote(others[0])}; part all alike, or give their separators in a --schema"
            )
            raise DataError(sample.head.path, None, problem)
