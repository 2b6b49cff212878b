"""The layout of Criteo's click logs: a label, 13 counts and 26 hexadecimal ids, with no header."""

import re

COUNTS = tuple(f"i{number}" for number in range(1, 14))
IDS = tuple(f"c{number}" for number in range(1, 27))
COLUMNS = ("label", *COUNTS, *IDS)

_COUNT = re.compile(r"[+-]?[0-9.]*")
_ID = re.compile(r"[0-9a-f]{8}")


def resembles_row(fields: list[str]) -> bool:
    """Tells whether a file's first line, in lower case, is a Criteo row rather than a header.

    The test is loose, so that a fault in the first row is reported as a fault in a row.
    """
    leading, rest = fields[: len(COUNTS)], fields[len(COUNTS) :]
    counts = sum(_COUNT.fullmatch(field) is not None for field in leading)
    ids = any(_ID.fullmatch(field) for field in rest)
    return counts > len(COUNTS) // 2 and (
        ids or (len(rest) >= len(IDS) and fields[0] in ("0", "1"))
    )
