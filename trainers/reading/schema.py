"""What each column of a click log is to the model."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

from .errors import quote, quote_names
from .formats import Format, Options

USUAL_SEPARATORS = "|^"
VERSION = 2

Form = dict[str, int]
"""How many of a column's first ids have each trait. `columns/forms.py` counts them."""
ONLY_WHOLE = "only whole numbers"


class Kind(StrEnum):
    """How a column's cells become keys."""

    ID = "id"
    LIST = "list"
    WEIGHTED = "weighted id"
    NUMBER = "number"
    COUNT = "count"
    HOUR = "hour"
    WEEKDAY = "weekday"


class LeftOut(StrEnum):
    """Why a column has no feature."""

    UNIQUE = "unique to each row"
    TIME = "times"
    IGNORED = "ignored"


@dataclass(frozen=True)
class Feature:
    """One input of the model, which has a table of its own.

    Attributes:
        name: That of its table.
        kind: How its cells become keys.
        column: The one that it reads.
        separators: Any of them parts a cell's items. If there are any, a cell may be like "[1, 2]".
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

    def __post_init__(self) -> None:
        # The encoder, which is C++, takes these on trust.
        are_whole = type(self.item) is type(self.width) is int
        if not (are_whole and 0 <= self.item < self.width < 2**31):
            raise ValueError(f"feature {quote(self.name)} has an impossible width or item")

    @property
    def is_number(self) -> bool:
        """Whether it gives the model a value, as well as the key of that value's bucket."""
        return self.kind in (Kind.NUMBER, Kind.COUNT)

    @property
    def has_ids(self) -> bool:
        """Whether its keys stand for the ids in its cells."""
        return self.kind in (Kind.ID, Kind.LIST, Kind.WEIGHTED)


def features_of(
    column: str, kind: Kind, separators: str = "", as_written: bool = False, width: int = 1
) -> list[Feature]:
    """Returns those that a column of this kind gives: mostly one, of its own name."""
    if kind is Kind.HOUR:
        return [Feature(column, kind, column), Feature(f"{column}.weekday", Kind.WEEKDAY, column)]
    if kind is Kind.NUMBER and width > 1:
        return [
            Feature(f"{column}[{item}]", kind, column, separators, item=item, width=width)
            for item in range(width)
        ]
    return [Feature(column, kind, column, separators, as_written, width=width)]


@dataclass(frozen=True)
class Schema:
    """The label, and the features in order of name, so that the order of columns is immaterial.

    Attributes:
        positive_from: The least label that counts as a click, if the labels are ratings.
        format: That of the file that it was inferred from.
        given_columns: The names for a file with no header: the user's, or MultiSlot's.
        positives: The values that count as a click, if the labels are text.
        left_out: Columns that have no feature, and why.
        forms: That of each column in the first training file.
        version: Of the rules by which cells become keys. By version 1, that of heterps 0.1.0, a
            binary cell of a Parquet log is hashed as it is, and 9007199254740992.0 is an id.
    """

    label: str
    features: tuple[Feature, ...]
    positive_from: float | None = None
    format: Format = Format.CSV
    given_columns: tuple[str, ...] = ()
    positives: tuple[str, ...] = ()
    left_out: dict[str, LeftOut] = field(default_factory=dict, hash=False)
    forms: dict[str, Form] = field(default_factory=dict, compare=False)
    version: int = VERSION

    @classmethod
    def of(cls, label: str, features: Iterable[Feature], **others: Any) -> Self:
        """Puts the features in order. Raises ValueError if no model can be made of them."""
        schema = cls(label, tuple(sorted(features, key=lambda feature: feature.name)), **others)
        if not schema.features:
            times = [name for name, why in schema.left_out.items() if why is LeftOut.TIME]
            also = f" and the times in {quote_names(times)}" * bool(times)
            raise ValueError(f"there is no column to learn from, besides the label{also}")
        for name, count in Counter(schema.names).items():
            if count > 1:
                raise ValueError(f"two features would be called {quote(name)}; ignore that column")
        return schema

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
    def lists_of_numbers(self) -> dict[str, str]:
        """The separators of each column whose text has several numbers in a cell."""
        numbers = (feature for feature in self.features if feature.is_number)
        return {feature.column: feature.separators for feature in numbers if feature.separators}

    @cached_property
    def is_weighted(self) -> bool:
        """Whether keys have weights."""
        return any(feature.kind is Kind.WEIGHTED for feature in self.features)

    @property
    def keeps_bytes(self) -> bool:
        """Whether a binary cell is hashed as it is, and not as the text that stands for it."""
        return self.version == 1 and self.format is Format.PARQUET

    def difference(self, other: "Schema") -> str | None:
        """Returns a column that the two would read differently, if there is one."""
        labels = {
            (each.label, each.positive_from, frozenset(each.positives)) for each in (self, other)
        }
        if len(labels) > 1:
            return self.label
        return min((each.column for each in {*self.features} ^ {*other.features}), default=None)

    def accepting(self, changed: Container[str]) -> Self:
        """Returns one that has no form for these columns, so that no cell is refused by it."""
        forms = {name: form for name, form in self.forms.items() if name not in changed}
        return replace(self, forms=forms)

    def reader_options(self, options: Options) -> Options:
        """Returns the options for opening more files of this kind."""
        return replace(
            options,
            columns=options.columns or self.given_columns,
            expected=frozenset({self.label, *self.inputs}),
            label=self.label,
            earlier_format=self.format,
            keeps_bytes=self.keeps_bytes,
        )
