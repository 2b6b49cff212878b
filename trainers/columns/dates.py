"""Recognizes dates and times as text, and tells one spelling of dates from another."""

import re

COMPACT = "YYYYNNNN"
ISO = "YYYY-NN-NN"
# Traits of which a writer has only one.
OPPOSITES = (
    ("the day first", "the month first"),
    ("leading zeros", "no leading zeros"),
    ("a time of day", "no time of day"),
    ("the month in full", "the month in short"),
)

_MONTH = (
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:[a-z]{0,4}(?:y|ch|il|e|ust|er|t))?\.?"
)
_DAY = r"(?:0?[1-9]|[12][0-9]|3[01])"
_YEAR, _TWO_DIGIT_MONTH = r"(?:19|20)[0-9]{2}", r"(?:0[1-9]|1[0-2])"
_DATE = (
    rf"{_YEAR}[-/.]{_DAY}[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]{_YEAR}"
    rf"|{_DAY}[-/]{_DAY}[-/][0-9]{{2}}|[0-3][0-9]\.{_TWO_DIGIT_MONTH}\.[0-9]{{2}}"
    rf"|{_DAY}[-/ ]{_MONTH}(?:[-/, ]+(?:{_YEAR}|[0-9]{{2}}))?|{_MONTH} {_DAY},? {_YEAR}"
    rf"|{_YEAR}-{_TWO_DIGIT_MONTH}|{_MONTH}[- ](?:{_YEAR}|[0-9]{{2}})"
    rf"|{_YEAR}{_TWO_DIGIT_MONTH}(?:0[1-9]|[12][0-9]|3[01])|{_YEAR}年{_DAY}月{_DAY}日"
)
_CLOCK = r"[012]?[0-9]:[0-5][0-9]"
_DATE_TIME = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>{_DATE})"
    rf"(?:[T :,]+(?P<clock>{_CLOCK}.{{0,32}}))?",
    re.IGNORECASE,
)
# A time of day to the second, alone or as in "Mon Mar 4 10:22:01 UTC 2024". Whole hours are ids.
_OTHER_TIME = re.compile(
    rf"(?:[a-z]{{3}} {_MONTH} +{_DAY} )?{_CLOCK}:[0-5][0-9](?<!:00:00)(?:[., +Z].{{0,32}})?",
    re.IGNORECASE,
)
_MIDNIGHT = re.compile(r"0?0:00(?::00)?(?:\.0+)?(?: ?(?:Z|UTC|[-+][0-9:]+))?|12:00(?::00)? AM")


def is_time(text: str) -> bool:
    """Tells whether it is a moment. A date is none, even if it is written with its midnight."""
    if found := _DATE_TIME.fullmatch(text):
        return bool(found["clock"]) and not _MIDNIGHT.fullmatch(found["clock"])
    return _OTHER_TIME.fullmatch(text) is not None


def date_traits(text: str) -> set[str]:
    """Returns what a date shows of how its writer spells dates; nothing if it is none."""
    if not (found := _DATE_TIME.fullmatch(text)):
        return set()
    if (date := found["date"]).isdigit():
        return {"date", f"date {COMPACT}"}
    pattern = re.sub("[a-zA-Z]+", "Month", date)
    pattern = re.sub("[0-9]+", lambda number: "YYYY" if len(number[0]) > 2 else "NN", pattern)
    traits = {"date", f"date {pattern}"}
    if found["clock"] or pattern != ISO:  # An ISO midnight has the key of its date.
        traits.add("a time of day" if found["clock"] else "no time of day")
    for month in re.findall("[a-z]+", date.lower().replace("may", "")):
        traits.add(
            "the month in full" if len(month) > 3 and month != "sept" else "the month in short"
        )
    numbers = re.findall("[0-9]+", date)
    days = numbers if len(numbers[0]) > 2 else numbers[:-1]  # A year of two digits comes last.
    traits |= {"leading zeros" for number in days if number[0] == "0"}
    traits |= {"no leading zeros" for number in days if len(number) == 1}
    if len(numbers) == 3 and len(numbers[0]) <= 2:
        traits |= {order for order, n in zip(OPPOSITES[0], numbers, strict=False) if int(n) > 12}
    return traits
