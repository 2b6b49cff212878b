"""Tells times from ids, and one spelling of dates from another."""

import re

from .names import names_a_time, names_an_id
from .sample import MIN_ROWS_TO_BE_UNIQUE, ColumnSample

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"(?:0?[1-9]|[12][0-9]|3[01])"
_YEAR = r"[12][0-9]{3}"
_DATE = (
    rf"{_YEAR}[-/.]{_DAY}[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]{_YEAR}"
    rf"|{_DAY}[-/]{_DAY}[-/][0-9]{{2}}|[0-3][0-9]\.[01][0-9]\.[0-9]{{2}}"
    rf"|{_DAY}[-/ ]{_MONTH}[-/, ]+(?:{_YEAR}|[0-9]{{2}})|{_MONTH} {_DAY},? {_YEAR}"
    rf"|{_YEAR}年{_DAY}月{_DAY}日"
)
_CLOCK = r"[012]?[0-9]:[0-5][0-9]"
_DATE_TIME = re.compile(
    rf"(?:[a-z]{{3,9}},? )?(?P<date>{_DATE})(?:[T :,]+(?P<clock>{_CLOCK}.{{0,32}}))?", re.IGNORECASE
)
# A time of day to the second, alone or as in "Mon Mar 4 10:22:01 UTC 2024". Hours alone are ids.
_OTHER_TIME = re.compile(
    rf"(?:[a-z]{{3}} {_MONTH} +{_DAY} )?{_CLOCK}:[0-5][0-9](?:[., +Z].{{0,32}})?", re.IGNORECASE
)
_MIDNIGHT = re.compile(r"0?0:00(?::00)?(?:\.0+)?(?: ?(?:Z|UTC|[-+][0-9:]+))?|12:00(?::00)? AM")
# The share of a column's values that must be times. The rest may stand for "unknown".
_MOST = 0.9
# Ids in the range of times come back again and again. Times seldom do.
_MOST_REPEATS = 3


def holds_times(name: str, column: ColumnSample) -> bool:
    """Tells whether a column has moments, which never come again. Dates do not count."""
    counts = column.counts
    least = _MOST * (counts["values"] - counts["zeros"] - counts["minus ones"])
    if counts["width"] > 1 or not least:
        return False
    if counts[":"] >= least:
        return sum(map(_is_time, column.marked)) > len(column.marked) / 2
    if names_a_time(name):
        # Among a spreadsheet's times, those of midnight are whole numbers.
        return counts["epochs"] + counts["other times"] >= (
            least / 2 if counts["fractions"] else least
        )
    if names_an_id(name) or counts["epochs"] < max(counts["values"], MIN_ROWS_TO_BE_UNIQUE):
        return False
    return _MOST_REPEATS * column.distinct >= counts["values"]


def _is_time(text: str) -> bool:
    if found := _DATE_TIME.fullmatch(text):
        return bool(found["clock"]) and not _MIDNIGHT.fullmatch(found["clock"])
    return _OTHER_TIME.fullmatch(text) is not None


def date_traits(text: str) -> set[str]:
    """Returns what a date shows of how its writer spells dates; nothing if it is none."""
    if not (found := _DATE_TIME.fullmatch(text)):
        return set()
    numbers = re.findall("[0-9]+", date := found["date"])
    pattern = re.sub("[a-zA-Z]+", "Month", date)
    pattern = re.sub("[0-9]+", lambda number: "YYYY" if len(number[0]) > 2 else "NN", pattern)
    traits = {"date", f"date {pattern}", "time of day" if found["clock"] else "no time of day"}
    # A year of two digits comes last.
    days = numbers if len(numbers[0]) > 2 else numbers[:-1]
    traits |= {"leading zeros" for number in days if number[0] == "0"}
    traits |= {"no leading zeros" for number in days if len(number) == 1}
    if len(numbers) == 3 and len(numbers[0]) <= 2:
        orders = zip(("the day first", "the month first"), numbers, strict=False)
        traits |= {order for order, number in orders if int(number) > 12}
    return traits
