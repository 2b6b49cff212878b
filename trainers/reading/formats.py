"""The formats, and what the user or a saved model says of the files."""

import codecs
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from .errors import quote

# In order of preference.
LABEL_NAMES = (
    *("label", "labels", "click", "clk", "clicked", "is_click", "is_clicked", "isclick"),
    *("is click", "is-click"),
)
# These are often something else, so they count only if the column has two values.
POSSIBLE_LABEL_NAMES = ("target", "y", "class")
RATING_NAMES = ("rating", "ratings", "stars")

CRITEO_COUNTS = tuple(f"i{number}" for number in range(1, 14))
CRITEO_IDS = tuple(f"c{number}" for number in range(1, 27))
AVAZU_COLUMNS = (
    *("id", "click", "hour", "c1", "banner_pos", "site_id", "site_domain", "site_category"),
    *("app_id", "app_domain", "app_category", "device_id", "device_ip", "device_model"),
    *("device_type", "device_conn_type", *(f"c{number}" for number in range(14, 22))),
)
MOVIELENS_COLUMNS = ("user", "item", "rating", "timestamp")

_DECIMAL_MARKS = {"point": ".", ".": ".", "comma": ",", ",": ","}


class Format(StrEnum):
    """A value of `--format`."""

    CSV = "csv"
    TSV = "tsv"
    CRITEO = "criteo"
    AVAZU = "avazu"
    MOVIELENS = "movielens"
    PARQUET = "parquet"
    ARROW = "arrow"
    JSONL = "jsonl"
    LIBSVM = "libsvm"
    LIBFM = "libfm"
    LIBFFM = "libffm"
    MULTISLOT = "multislot"
    SLOT_VALUE = "slot:value"
    KEY_SLOT = "key:slot"


@dataclass(frozen=True)
class Options:
    """How files are opened. What is left out is found from each file's content.

    Attributes:
        format: That of all files.
        columns: The names of the columns or slots, for a file that does not give them.
        decimal: "." or ",".
        encoding: A codec's name.
        expected: Names that the header will have, by which it is told from a title.
        label: The label's column, if that is known.
        earlier_format: That of the model's first file, for tokens that fit several formats.
        for_prediction: Whether each row is owed a result.
        partitions: The columns that are taken from the names of folders, besides the `expected`.
        keeps_bytes: Whether a binary cell is its bytes, and not the text that stands for them.
    """

    format: Format | None = None
    columns: tuple[str, ...] = ()
    decimal: str = ""
    encoding: str | None = None
    expected: frozenset[str] = frozenset()
    label: str | None = None
    earlier_format: Format | None = None
    for_prediction: bool = False
    partitions: frozenset[str] = frozenset()
    keeps_bytes: bool = False

    def names_for(self, count: int) -> tuple[str, ...]:
        """Returns `columns` for rows of that many fields. Those to predict may lack the label."""
        if self.for_prediction and count == len(self.columns) - 1:
            return tuple(name for name in self.columns if name != self.label)
        return self.columns

    @classmethod
    def parse(
        cls, format: str | None, columns: str | None, decimal: str | None, encoding: str | None
    ) -> Self:
        """Checks the words of the command line."""
        formats = {member.replace(":", "-"): member for member in Format}
        chosen = formats.get((format or "").lower().replace(":", "-").replace("_", "-"))
        if format is not None and chosen is None:
            raise ValueError(f"--format is {format!r}; choose from: {', '.join(Format)}")
        names = () if columns is None else tuple(map(column_name, columns.split(",")))
        if not all(names) or len(set(names)) < len(names):
            raise ValueError(
                f"--columns is {quote(columns or '')}; give distinct names, as in label,user,item"
            )
        if decimal is not None and decimal not in _DECIMAL_MARKS:
            raise ValueError(f"--decimal is {decimal!r}; it must be 'point' or 'comma'")
        return cls(chosen, names, _DECIMAL_MARKS.get(decimal or "", ""), _codec(encoding))


def is_criteo(names: set[str]) -> bool:
    """Tells whether these columns include all of Criteo's features."""
    return names >= {*CRITEO_COUNTS, *CRITEO_IDS}


def column_name(text: str) -> str:
    """Returns the form in which column names are compared: trimmed, in lower case."""
    return text.strip().lower()


def _codec(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        "a".encode(encoding)  # Unlike a lookup, it refuses the codecs that are not for text.
    except (LookupError, UnicodeError):
        raise ValueError(
            f"--encoding is {encoding!r}; give one that Python knows, such as cp1251 or gbk"
        ) from None
    return codecs.lookup(encoding).name
