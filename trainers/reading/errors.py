"""How the readers speak of a file."""

from collections import Counter
from collections.abc import Iterable

from ..paths import AnyPath

_SHOWN_CHARACTERS = 60
_SHOWN_NAMES = 12


class DataError(ValueError):
    """A file cannot be read as a click log. The message names the file and, if known, the line."""

    def __init__(self, path: AnyPath, line: int | None, problem: str, unit: str = "line") -> None:
        super().__init__(
            f"{path}: {problem}" if line is None else f"{path}, {unit} {line}: {problem}"
        )
        self.line, self.problem = line, problem


def require_distinct(path: AnyPath, line: int | None, names: Iterable[str]) -> None:
    """Raises if two of a file's columns have the same name."""
    for name, count in Counter(names).items():
        if count > 1:
            problem = f"{quote(name)} appears {count} times; give each column its own name"
            raise DataError(path, line, problem)


def quote(text: str | bytes) -> str:
    """Returns a file's text in a form fit for a message: short, with control characters escaped."""
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    return repr(text[:_SHOWN_CHARACTERS]) + ("..." if len(text) > _SHOWN_CHARACTERS else "")


def quote_names(names: Iterable[str], most: int = _SHOWN_NAMES) -> str:
    """Returns the first few names, quoted, and how many more there are."""
    names = list(names)
    shown = ", ".join(map(quote, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
