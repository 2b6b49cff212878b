"""Refuses a later file in which a column's ids are written otherwise than in training.

Each such id would get another key, and so pass for a new one. Ids that are really new are no sign
of that, so each rule asks for more: a known id behind the new spelling, or a trait that training
never showed.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..reading.encode import keys_of
from ..reading.errors import DataError, quote
from ..reading.formats import Format
from ..reading.schema import ONLY_WHOLE, Feature, Form, Schema
from .excerpt import Excerpt
from .forms import (
    COUNTED,
    FRACTION,
    LIST_MARKS,
    ROUNDINGS,
    SMALL,
    count_traits,
    date_pattern,
    letter_case,
    whole_number,
)
from .lists import PLAIN_ID
from .spellings import garbled, recased, same_id
from .times import date_traits

Known = Callable[[str, NDArray[np.int64]], NDArray[np.bool_]]
"""Tells which of a column's keys training has seen."""

_MOST_CHANCE = 1e-5
# Fewer ids than these do not show a column's letter case, or whose they are.
_FEWEST_CASED, _FEWEST_FOREIGN = 20, 3
_MOST_STRAYS, _MOST_RECASED, _MOST_LETTERS = 32, 64, 8
# The encoder refuses such a number, and says that it may be a formatted id.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[, ][0-9]{3})+")
_UNIT = re.compile(r"\W+|[(\[].*[)\]]")
_CASES = ("lower case", "upper case", "mixed case")
_OPPOSITES = (
    ("the day first", "the month first"),
    ("leading zeros", "no leading zeros"),
    ("time of day", "no time of day"),
)


class Change(NamedTuple):
    """An id that shows a change, and words that continue "it holds 'id', "."""

    id: str
    why: str


def refuse_changes(
    excerpt: Excerpt, schema: Schema, known: Known, accepted: Collection[str]
) -> None:
    """Makes the same calls of `known` for the same file, so ranks may answer them together."""
    columns = {
        feature.column: _Column(feature, excerpt, schema, known)
        for feature in schema.features
        if feature.has_ids and feature.column in excerpt.columns
    }
    _check_units(excerpt, [column for column in columns.values() if column.name not in accepted])
    misplaced = dict(_misplaced(columns))
    for name in schema.inputs:
        if name in accepted:
            continue
        if excerpt.format is Format.JSONL and name not in excerpt.columns:
            _check_absence(excerpt, name, schema.forms.get(name))
        if name in columns and (
            change := misplaced.get(name) or next(columns[name].changes(), None)
        ):
            problem = (
                f"column {quote(name)} has changed its form: it holds {quote(change.id)}, "
                f"{change.why}; write it as in training, or pass it to --accept-changed"
            )
            raise excerpt.error(name, change.id, problem)


def _check_absence(excerpt: Excerpt, name: str, form: Form | None) -> None:
    """A line of JSON may leave a key out, as some did in training. It may not be renamed."""
    blank = 0 if form is None else max(1 - form.get("values", 0) / form["rows"], 0)
    if blank**excerpt.rows < _MOST_CHANCE:
        problem = (
            f"the file lacks {quote(name)}, which the model reads; give its lines that key, with "
            "null for no value, or pass it to --accept-changed"
        )
        raise DataError(excerpt.path, None, problem)


def _check_units(excerpt: Excerpt, columns: list["_Column"]) -> None:
    """Without its label, a second line of the header would pass for a row, and shift the others."""
    first = [
        (column, text)
        for column in columns
        for text, line in column.ids.items()
        if line == excerpt.first_line
    ]
    if all(_UNIT.fullmatch(text) for _, text in first):
        for column, text in first:
            if column.form[ONLY_WHOLE]:
                problem = (
                    f"column {quote(column.name)} holds {quote(text)}, in what looks like a row of "
                    "units below the header; remove it, or pass the column to --accept-changed"
                )
                raise excerpt.error(column.name, text, problem)


def respelled_dates(form: Counter[str], ids: Collection[str], total: int) -> Iterator[Change]:
    """Looks at the unknown `ids`, which are among a `total` of that many."""
    if not form["ids"]:
        return
    dates = {text: traits for text in ids if not text.isalnum() and (traits := date_traits(text))}
    if not (usual := date_pattern(form)):
        if not form["date"] and 2 * len(dates) > total:
            yield Change(next(iter(dates)), "a date, and training had none")
        return
    for text, traits in dates.items():
        if any(name.startswith("date ") and not form[name] for name in traits):
            yield Change(text, f"where training had dates like {usual}")
        for pair in _OPPOSITES:
            for now, before in pair, pair[::-1]:
                if now in traits and not form[now] and form[before] and now != "no time of day":
                    yield Change(text, f"a date with {now}, where training had {before}")
    others = [
        text for text in ids if text not in dates and re.search("[0-9]{5}|[0-9]\\D+[0-9]", text)
    ]
    if 2 * len(others) > total:
        yield Change(others[0], f"where training had dates like {usual}")


class _Column:
    """One column of the file, beside what training has seen of it."""

    def __init__(self, feature: Feature, excerpt: Excerpt, schema: Schema, known: Known) -> None:
        self.name, self.ids, self._known = (
            feature.column,
            excerpt.columns[feature.column].ids,
            known,
        )
        self.form, self._as_bytes = Counter(schema.forms.get(self.name, {})), schema.version == 1
        seen = self.seen(self.ids)
        self.old = [text for text in self.ids if text in seen]
        self.new = [text for text in self.ids if text not in seen]

    def seen(self, ids: Iterable[str]) -> set[str]:
        """Returns those that training had in this column."""
        return self.seen_among(keys_of(sorted(ids)))

    def seen_among(self, keys: dict[str, int]) -> set[str]:
        """As `seen`, for ids that come with their keys."""
        found = self._known(self.name, np.array([*keys.values()], np.int64)) if keys else ()
        return {*compress(keys, found)}

    def strays(self) -> list[str]:
        """Returns some ids that could tell whose they are, if hardly any of those is known."""
        small = {text for text in self.ids if (n := whole_number(text)) is not None and n < SMALL}
        old, new = ([text for text in ids if text not in small] for ids in (self.old, self.new))
        return new[:_MOST_STRAYS] if 9 * len(old) < len(new) else []

    def changes(self) -> Iterator[Change]:
        """Yields the signs of a change. The first names its cause best."""
        if self.new:
            yield from respelled_dates(self.form, self.new, len(self.ids))
            yield from self._fractions()
            yield from self._rounded()
            yield from self._recased()
            yield from self._renormalized()
            yield from self._parted_otherwise()

    def _behind(self, ids: Iterable[str], spell: Callable[[str], set[str]]) -> dict[str, str]:
        """Returns a known spelling for those ids that have one."""
        spellings = {text: spell(text) for text in ids}
        seen = self.seen(set().union(*spellings.values()))
        return {text: min(own & seen) for text, own in spellings.items() if own & seen}

    def _fractions(self) -> Iterator[Change]:
        fractions = [*filter(FRACTION.fullmatch, self.new)]
        if self.form["ids"] and not self.form["fractions"] and 2 * len(fractions) > len(self.ids):
            yield Change(fractions[0], "a fraction, and training had none")

    def _rounded(self) -> Iterator[Change]:
        long = [text for text in self.ids if (whole_number(text) or 0) >= SMALL]
        now = count_traits(long)
        for name, (least, _) in ROUNDINGS.items():
            rounded, exact = f"rounded {name}", f"not rounded {name}"
            share = (self.form[rounded] + 1) / (self.form[rounded] + self.form[exact] + 2)
            new = [text for text in self.new if (whole_number(text) or 0) >= least]
            if self.form[exact] and not now[exact] and share ** len(new) < _MOST_CHANCE:
                yield Change(new[0], f"and all of its long ids look rounded {name}")

    def _recased(self) -> Iterator[Change]:
        cased = {text: case for text in self.ids if (case := letter_case(text))}
        new = [text for text in self.new if text in cased]
        now, before = {*cased.values()}, {case for case in _CASES if self.form[case]}
        is_uniform_now = (len(now) == 1 and "mixed case" not in now) or all(map(str.istitle, cased))
        was_uniform = len(before) == 1 and "mixed case" not in before
        # Where both have any case, it tells ids apart, as in base 64.
        if not new or not (is_uniform_now or was_uniform) or (was_uniform and now == before):
            return
        tried = new[:_MOST_RECASED]
        found = self._behind(tried, lambda text: recased(text, _MOST_LETTERS))
        # A file that has lost a whole case was converted. A few strays among known ids were not.
        is_many = 4 * len(found) * len(new) > len(tried) * (len(cased) - len(new))
        for text, before_text in found.items():
            if is_many or (is_uniform_now and letter_case(before_text) not in now):
                yield Change(text, f"in another letter case than training's {quote(before_text)}")
        is_shown = min(len(new), sum(self.form[case] for case in before)) >= _FEWEST_CASED
        if is_shown and len(new) == len(cased) and now.isdisjoint(before):
            yield Change(new[0], f"in {cased[new[0]]}, which training never had")

    def _renormalized(self) -> Iterator[Change]:
        def spell(text: str) -> set[str]:
            others = set() if text.isascii() and "'" not in text else garbled(text)
            return others | same_id(text, as_bytes=self._as_bytes)

        found = self._behind(self.new, spell)
        if found and 4 * len(found) > sum(bool(spell(text)) for text in self.old):
            text, before = next(iter(found.items()))
            spelled = f"{text!a:.100} here, and {before!a:.100} in training"
            yield Change(text, f"which is written with other characters: {spelled}")

    def _parted_otherwise(self) -> Iterator[Change]:
        for mark in LIST_MARKS:
            lists = {
                text: [part for part in map(str.strip, text.split(mark)) if part]
                for text in self.new
                if mark in text.lstrip("-") and not _GROUPED.fullmatch(text)
            }
            is_usual = 2 * self.form[f"holds {mark}"] > self.form["ids"]
            if is_usual or 4 * len(lists) < len(self.ids):
                continue
            seen = self.seen({part for parts in lists.values() for part in parts})
            is_unheard_of = mark in ",; |^" and self.form["ids"] and not self.form[f"holds {mark}"]
            found = [
                text
                for text, parts in lists.items()
                if 2 * sum(part in seen for part in parts) > len(parts)
                or (is_unheard_of and all(map(PLAIN_ID.fullmatch, parts)))
            ]
            if 4 * len(found) >= len(self.ids):
                yield Change(
                    found[0], f"a list that is parted by {mark!r}, as none was in training"
                )


def _misplaced(columns: dict[str, _Column]) -> Iterator[tuple[str, Change]]:
    """Yields the columns whose ids are mostly another's."""
    strays = {name: ids for name, column in columns.items() if (ids := column.strays())}
    keys = keys_of(sorted({*chain(*strays.values())}))
    seen = {name: found for name, column in columns.items() if (found := column.seen_among(keys))}

    def belongs(name: str, owner: str) -> bool:
        ids = strays.get(name, ())
        return 2 * len(seen.get(owner, set()).intersection(ids)) > len(ids)

    for name, ids in strays.items():
        # Columns count their ids up alike, and have the same dates. Those tell only of a swap.
        form, numbers = columns[name].form, filter(None, map(whole_number, ids))
        is_telling = len(ids) >= _FEWEST_FOREIGN and min(numbers, default=COUNTED) >= COUNTED
        is_telling = is_telling and form["ids"] > 0 and not form["date"]
        for owner in sorted(seen.keys() - {name}):
            is_apart = is_telling and not form[f"shares ids with {owner}"]
            if belongs(name, owner) and (is_apart or belongs(owner, name)):
                text = next(text for text in ids if text in seen[owner])
                yield name, Change(text, f"and most of its ids are those of column {quote(owner)}")
