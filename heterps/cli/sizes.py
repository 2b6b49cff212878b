"""Reads a size in bytes from the command line."""

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}) ?([a-z]*)", re.ASCII | re.IGNORECASE)
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}


def parse_size(option: str, text: str) -> int:
    """Returns the bytes in `text`, such as "4096", "1.5GB" or "64 GiB", rounded down.

    KB, MB, GB and TB are powers of 1000. KiB, MiB, GiB and TiB are powers of 1024, as are K, M, G
    and T alone, which is how Slurm and Docker read them. Letter case does not matter.

    Raises:
        ValueError: If `text` is not a size. The message names `option`.
    """
    match = _SIZE.fullmatch(text.strip())
    if match and (unit := _UNITS.get(match[2].lower())):
        number = Fraction(match[1])
        if unit > 1 or number.denominator == 1:  # A bare "1.5" has lost its unit.
            return int(number * unit)
    raise ValueError(
        f"{option} is {text!r}, which is not a size; give whole bytes, or a number with KB, MB, "
        "GB, TB, KiB, MiB, GiB or TiB, such as 1.5GB"
    )
