"""The signs that a column's ids are written otherwise than in training.

Each such id would get another key, and so pass for a new one. Ids that are really new are no sign
of that, so each rule asks for more: a known id behind the new spelling, or a trait that training
never showed.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator

from ..reading.errors import quote
from ..reading.schema import USUAL_SEPARATORS, Kind
from .compared import Change, Compared
from .dates import COMPACT, OPPOSITES, date_traits
from .forms import (
    ACCENTS,
    CASES,
    FRACTION,
    MARK,
    MIXED_CASE,
    ROUNDINGS,
    date_pattern,
    letter_case,
    whole_number,
)
from .lists import are_ids, split
from .sample import OTHER_SEPARATORS
from .spellings import accented, garbled, recased, same_id

MOST_CHANCE = 1e-5
# Fewer ids than these do not show a column's letter case, or that its single ids are lists now.
_FEWEST_CASED, _FEWEST_LISTS = 20, 3
# For this many unknown ids, that many other spellings are tried.
_MOST_TRIED, _MOST_SPELLINGS = 32, 256
_SEPARATORS = OTHER_SEPARATORS + USUAL_SEPARATORS
# The encoder refuses such a number, and says that it may be a formatted id.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[, ][0-9]{3})+")
# Whatever a date has become, it is not a word or a small integer.
_MAY_BE_DATE = re.compile(r"[0-9]{5}|[0-9][-/., ]+\w|\w[-/., ]+[0-9]")


def changes(column: Compared) -> Iterator[Change]:
    """Yields the signs. The first names the cause best."""
    if column.new:
        yield from respelled_dates(column.form, column.new, len(column.ids))
        for rule in _fractions, _rounded, _recased, _other_characters, _parted_otherwise:
            yield from rule(column)


def respelled_dates(form: Counter[str], ids: Collection[str], total: int) -> Iterator[Change]:
    """Looks at the unknown `ids`, which are among a `total` of that many."""
    dates = {text: traits for text in ids if (traits := date_traits(text))}
    if not (usual := date_pattern(form)):
        sure = [text for text, traits in dates.items() if f"date {COMPACT}" not in traits]
        if form["ids"] > 1 and not form["date"] and 2 * len(sure) > total:
            yield Change(sure[0], "a date, and training had none")
        return
    for text, traits in dates.items():
        if any(name.startswith("date ") and not form[name] for name in traits):
            yield Change(text, f"where training had dates like {usual}")
        for now, before in (*OPPOSITES, *(pair[::-1] for pair in OPPOSITES)):
            if now in traits and not form[now] and (form[before] or now == "a time of day"):
                yield Change(text, f"a date with {now}, where training had {before}")
    others = [text for text in ids if text not in dates and _MAY_BE_DATE.search(text)]
    if 2 * len(others) > total:
        yield Change(others[0], f"where training had dates like {usual}")


def _fractions(column: Compared) -> Iterator[Change]:
    fractions = [*filter(FRACTION.fullmatch, column.new)]
    had_none = column.form["ids"] and not column.form["fractions"]
    if had_none and len(fractions) > max(len(column.ids) / 2, 1):
        yield Change(fractions[0], "a fraction, and training had none")


def _rounded(column: Compared) -> Iterator[Change]:
    numbers = {text: number for text in column.ids if (number := whole_number(text))}
    for name, step_of in ROUNDINGS.items():
        rounded, exact = column.form[f"rounded {name}"], column.form[f"not rounded {name}"]
        if not exact or any(number % step_of(number) for number in numbers.values()):
            continue
        steps = {text: step_of(numbers[text]) for text in column.new if text in numbers}
        share = rounded / (rounded + exact)
        if math.prod(max(1 / step, share) for step in steps.values()) < MOST_CHANCE:
            text = max(steps, key=steps.__getitem__)
            yield Change(text, f"and all of its long ids look rounded {name}")


def _recased(column: Compared) -> Iterator[Change]:
    cased = {text: case for text in column.ids if (case := letter_case(text))}
    new = [text for text in column.new if text in cased]
    now, before = {*cased.values()}, {case for case in CASES if column.form[case]}
    is_uniform, was_uniform = (len(each) == 1 and MIXED_CASE not in each for each in (now, before))
    # Where both have any case, it tells ids apart, as in base 64.
    if not new or not (is_uniform or was_uniform) or now == before:
        return
    tried = new[:_MOST_TRIED]
    found = column.behind(tried, lambda text: recased(text, _MOST_SPELLINGS))
    # A file that has lost a whole case was converted. A few strays among known ids were not.
    is_many = 4 * len(found) * len(new) > len(tried) * (len(cased) - len(new))
    for text, known in found.items():
        if is_many or (is_uniform and letter_case(known) not in now):
            yield Change(text, f"in another letter case than training's {quote(known)}")
    is_shown = min(len(new), sum(column.form[case] for case in before)) >= _FEWEST_CASED
    if is_shown and len(new) == len(cased) and now.isdisjoint(before):
        yield Change(new[0], f"in {cased[new[0]]}, which training never had")


def _other_characters(column: Compared) -> Iterator[Change]:
    def same(text: str) -> set[str]:
        return same_id(text, as_bytes=column.schema.version == 1)

    had_accents = column.form[ACCENTS] > 0
    plain = [text for text in column.new if text.isascii()][:_MOST_TRIED]
    others = [text for text in column.new if not text.isascii()]
    found = column.behind(plain + others, same)
    marked = [text for text in plain if had_accents or not text.isalnum()]
    doubtful = column.behind(marked + others, garbled)
    if had_accents and all(text.replace("\ufffd", "").isascii() for text in column.ids):
        tried = column.new[:_MOST_TRIED]
        doubtful |= column.behind(tried, lambda text: accented(text, _MOST_SPELLINGS))
    # A file that has both Jose and José has two people.
    found |= {text: known for text, known in doubtful.items() if known not in column.ids}
    # A few strays among ids that could have changed likewise, and have not, are no sign.
    if found and 4 * len(found) > sum(bool(same(text)) for text in column.old):
        text, known = next(iter(found.items()))
        spelled = f"{text!a:.100} here, and {known!a:.100} in training"
        yield Change(text, f"which is written with other characters: {spelled}")


def _parted_otherwise(column: Compared) -> Iterator[Change]:
    """A column of lists may have any separator now. Single ids need a usual one, and more cells."""
    has_lists = column.feature.kind is Kind.LIST
    cells = [text for text in column.new if not _GROUPED.fullmatch(text)]
    least = len(cells) / 4 if has_lists else max(len(column.ids) / 4, _FEWEST_LISTS)
    for mark in sorted({*MARK.findall("".join(cells))}):
        held = column.form[f"holds {mark}"]
        if 2 * held > column.form["ids"] or not (has_lists or mark in _SEPARATORS):
            continue
        lists = {text: split(text, mark) for text in cells if mark in text}
        # What a list by spaces leaves of "a, b" has its comma at the end.
        lists = {text: parts for text, parts in lists.items() if len(parts) > (mark not in ",;")}
        if not lists or len(lists) < least:
            continue
        seen = column.seen({part for parts in lists.values() for part in parts})
        is_unheard_of = mark in _SEPARATORS and column.form["ids"] and not held
        found = [
            text
            for text, parts in lists.items()
            if 2 * len(seen.intersection(parts)) > len({*parts})
            or (is_unheard_of and are_ids(parts))
        ]
        if len(found) >= least:
            yield Change(found[0], f"a list that is parted by {mark!r}, as none was in training")
