"""What the user's options say of the columns, and whether that fits a trained model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

from .errors import quote, quote_names
from .formats import Options, column_name
from .schema import Feature, Kind, Schema


@dataclass(frozen=True)
class Hints:
    """What the user says about the columns, by name, in any letter case.

    Attributes:
        positives: The label's values that count as a click.
        schema: That of a file, which takes the place of all those above.
        accepted: The columns that are read even if their form has changed.
    """

    label: str | None = None
    ids: Sequence[str] = ()
    numbers: Sequence[str] = ()
    lists: Sequence[str] = ()
    ignored: Sequence[str] = ()
    positive_from: float | None = None
    positives: Sequence[str] = ()
    schema: Schema | None = None
    accepted: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.positives and self.positive_from is not None:
            raise ValueError("give either --positive or --positive-from, and not both")
        if self.schema and (self.flags or self.positives or self.positive_from is not None):
            raise ValueError(
                "--schema says how each column is read; leave out --label, --id and their like, "
                "and edit the file instead"
            )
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
    if hints.positives and {*hints.positives} != {*saved.positives}:
        refuse("--positive", quote_names(hints.positives), "which had other labels")
    if hints.schema and (column := saved.difference(hints.schema)):
        refuse("--schema", "FILE", f"which reads column {quote(column)} otherwise")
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
