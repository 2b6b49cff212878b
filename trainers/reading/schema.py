"""What each column of a click log is to the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NoReturn

from .errors import quote
from .formats import Format, Options, column_name

USUAL_SEPARATORS = "|^"


class Kind(StrEnum):
    """How a column's cells become keys."""

    ID = "id"
    LIST = "list"
    WEIGHTED = "weighted id"
    NUMBER = "number"
    COUNT = "count"
    HOUR = "hour"
    WEEKDAY = "weekday"


@dataclass(frozen=True)
class Feature:
    """One input of the model, which has a table of its own.

    Attributes:
        name: That of its table.
        kind: How its cells become keys.
        column: The one that it reads.
        separators: Any of them parts a cell's ids. If there are any, a cell may be like "[1, 2]".
        as_written: Whether an id is hashed even if it looks like a number that has been formatted.
        item: Its place among the numbers of a cell.
        width: The most numbers that a cell may have; or the most weighted ids that one was seen to.
    """

    name: str
    kind: Kind
    column: str
    separators: str = ""
    as_written: bool = False
    item: int = 0
    width: int = 1

    @property
    def is_number(self) -> bool:
        """Whether it gives the model a value, as well as the key of that value's bucket."""
        return self.kind in (Kind.NUMBER, Kind.COUNT)

    @property
    def has_ids(self) -> bool:
        """Whether its keys stand for the ids in its cells."""
        return self.kind in (Kind.ID, Kind.LIST, Kind.WEIGHTED)


@dataclass(frozen=True)
class Schema:
    """The label, and the features in order of name, so that the order of columns is immaterial.

    Attributes:
        positive_from: The least label that counts as a click, if the labels are ratings.
        format: That of the file that it was inferred from.
        given_columns: The names for a file with no header: the user's, or MultiSlot's.
        unique: The columns that were left out since no two rows had the same value.
    """

    label: str
    features: tuple[Feature, ...]
    positive_from: float | None = None
    format: Format = Format.CSV
    given_columns: tuple[str, ...] = ()
    unique: tuple[str, ...] = ()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The features' names."""
        return tuple(feature.name for feature in self.features)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that the features read."""
        return tuple(dict.fromkeys(feature.column for feature in self.features))

    @cached_property
    def numbers(self) -> int:
        """How many features are numbers."""
        return sum(feature.is_number for feature in self.features)

    @cached_property
    def is_weighted(self) -> bool:
        """Whether keys have weights."""
        return any(feature.kind is Kind.WEIGHTED for feature in self.features)

    def reader_options(self, options: Options) -> Options:
        """Returns the options for opening more files of this kind."""
        return replace(
            options,
            columns=options.columns or self.given_columns,
            expected=frozenset({self.label, *self.inputs}),
            label=self.label,
            earlier_format=self.format,
        )


@dataclass(frozen=True)
class Hints:
    """What the user says about the columns, by name, in any letter case."""

    label: str | None = None
    ids: Sequence[str] = ()
    numbers: Sequence[str] = ()
    lists: Sequence[str] = ()
    ignored: Sequence[str] = ()
    positive_from: float | None = None

    def __post_init__(self) -> None:
        if self.positive_from is not None and not math.isfinite(self.positive_from):
            raise ValueError(f"--positive-from is {self.positive_from}; give a finite number")

    @cached_property
    def flags(self) -> dict[str, str]:
        """The option that names each column."""
        flags: dict[str, str] = {}
        for flag, names in (
            ("--label", [] if self.label is None else [self.label]),
            ("--id", self.ids),
            ("--number", self.numbers),
            ("--list", self.lists),
            ("--ignore", self.ignored),
        ):
            for name in map(column_name, names):
                if flags.setdefault(name, flag) != flag:
                    raise ValueError(
                        f"column {quote(name)} cannot be both {flags[name]} and {flag}"
                    )
        return flags

    def reader_options(self, options: Options) -> Options:
        """Returns the options for opening the files that these hints are about."""
        return replace(options, expected=frozenset(self.flags))


_KINDS_OF_FLAGS = {
    "--id": (Kind.ID, Kind.WEIGHTED),
    "--number": (Kind.NUMBER, Kind.COUNT),
    "--list": (Kind.LIST,),
}


def conform_schema(saved: Schema, hints: Hints) -> Schema:
    """Returns a trained model's schema, if the hints leave every cell with the keys that it had."""

    def refuse(flag: str, given: object, fact: str) -> NoReturn:
        raise ValueError(
            f"{flag} {given} does not fit the saved model, {fact}; leave the option out, "
            "or train a new model"
        )

    if hints.positive_from not in (None, saved.positive_from):
        refuse("--positive-from", hints.positive_from, "which had other labels")
    for name, flag in hints.flags.items():
        kinds = [feature.kind for feature in saved.features if feature.column == name]
        if flag == "--label":
            if name != saved.label:
                refuse(flag, quote(name), f"whose label is {quote(saved.label)}")
        elif flag == "--ignore":
            if kinds or name == saved.label:
                refuse(flag, quote(name), "which reads that column")
        elif not kinds:
            refuse(flag, quote(name), "which has no such feature")
        elif kinds[0] not in _KINDS_OF_FLAGS[flag]:
            refuse(flag, quote(name), f"which reads that column as {kinds[0]}s")

    def declare(feature: Feature) -> Feature:
        match hints.flags.get(feature.column):
            case "--id":
                return replace(feature, as_written=True)
            case "--number":
                return replace(feature, kind=Kind.NUMBER)
        return feature

    return replace(saved, features=tuple(map(declare, saved.features)))
