"""Keys and names as people type and read them."""

import re
from collections.abc import Sequence

from heterps.table.config import signed

KEY_FORMS = "a whole number from -2**63 to 2**64 - 1, in decimal or after 0x"


def parse_key(option: str, text: str, remedy: str = "") -> int:
    if re.fullmatch(r"[+-]?([0-9]{1,40}|0x[0-9a-f]+)", typed := text.strip().lower()):
        key = int(typed, 16 if "x" in typed else 10)
        if -(2**63) <= key < 2**64:
            return signed(key)
    raise ValueError(f"{option} {text!r:.60} is not a key; give {KEY_FORMS}{remedy}")


def shown_key(key: int) -> str:
    return str(key) if key >= 0 else f"{key} (unsigned {key + 2**64})"


def shown(value: object) -> str:
    """Safe for a terminal."""
    if isinstance(value, str):
        return value if value.isprintable() and value == value.strip() else repr(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    return "-" if value is None else f"{value:,}" if type(value) is int else repr(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def grid(rows: Sequence[Sequence[object]]) -> list[str]:
    """Lines with their columns aligned."""
    cells = [list(map(shown, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
