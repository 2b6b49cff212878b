"""Rows of text that remember where they came from: what a reader hands to the encoder."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_SHOWN_CHARACTERS = 60
_SHOWN_NAMES = 12


class DataError(ValueError):
    """A file cannot be read as a click log. The message names the file and, if known, the line."""

    def __init__(self, path: Path, line: int | None, problem: str) -> None:
        super().__init__(
            f"{path}: {problem}" if line is None else f"{path}, line {line}: {problem}"
        )


@dataclass(frozen=True)
class Cells:
    """Rows of one file, in order.

    Attributes:
        path: The file.
        lines: Each row's line in the file, counted from 1.
        columns: Trimmed text by `column_name`, null where a value is missing.
    """

    path: Path
    lines: NDArray[np.int64]
    columns: dict[str, pa.Array]

    def __len__(self) -> int:
        return len(self.lines)

    def error(self, row: int, column: str, problem: str) -> DataError:
        """Returns the error for one cell; `problem` continues "column 'c' holds 'text', "."""
        text = self.columns[column][row].as_py()
        held = "has no value" if text is None else f"holds {quote(text)}"
        return DataError(
            self.path, int(self.lines[row]), f"column {quote(column)} {held}, {problem}"
        )


def column_name(text: str) -> str:
    """Returns the form in which column names are compared: trimmed, in lower case."""
    return text.strip().lower()


def quote(text: str) -> str:
    """Returns a file's text in a form fit for a message: short, with control characters escaped."""
    return repr(text[:_SHOWN_CHARACTERS]) + ("..." if len(text) > _SHOWN_CHARACTERS else "")


def quote_names(names: list[str]) -> str:
    """Returns the first few names, quoted, and how many more there are."""
    shown = ", ".join(map(quote, names[:_SHOWN_NAMES]))
    return shown if len(names) <= _SHOWN_NAMES else f"{shown} and {len(names) - _SHOWN_NAMES} more"
