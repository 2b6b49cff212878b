"""What a column's name says of it. A name only settles what the values leave in doubt."""

import re

_WORD = re.compile(r"[^\W\d_]+")
_ID = re.compile(
    r".*id|key|no|nr|num|number|code|hash|user|item|account|customer|client|member|visitor|author"
    r"|seller|device|session|product|sku|isbn|phone|ip|sub|subject|login"
)
_TIME = re.compile(r".*(?:time|stamp|epoch|unix).*|.*date|ts|at|t|dt|utc|when|created.*|updated.*")


def names_an_id(name: str) -> bool:
    """Tells it by the last word, as in `user_id` or `device`."""
    return any(map(_ID.fullmatch, _WORD.findall(name)[-1:]))


def names_a_time(name: str) -> bool:
    """Tells it by any word, as in `created_at` or `ts`, unless the name is that of an id."""
    return any(map(_TIME.fullmatch, _WORD.findall(name))) and not names_an_id(name)
