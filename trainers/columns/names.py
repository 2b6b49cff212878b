"""What a column's name says of it. A name only settles what the values leave in doubt."""

import re

_WORD = re.compile(r"[^\W\d_]+")
_ID = re.compile(
    r"(?!paid|valid).*id|key|no|nr|num|number|code|hash|user|username|account|customer|client"
    r"|member|visitor|viewer|owner|author|seller|device|session|item|product|sku|ean|isbn|ad"
    r"|adgroup|campaign|query|phone|ip|sub"
)
_TIME = re.compile(r"(?!life|run|play|watch).*time|.*stamp|unix.*|epoch|date|ts")
_TIME_AT_THE_END = re.compile(r"at|on|t|dt|utc|when|seen|login|ms|us|ns|created.*|updated.*")
_LIST = re.compile(r"hist|history|seq|sequence|list|ids|items|tags|genres")


def _last_word_is(pattern: re.Pattern[str], name: str) -> bool:
    return any(map(pattern.fullmatch, _WORD.findall(name)[-1:]))


def names_an_id(name: str) -> bool:
    """As `user_id` and `device` do."""
    return _last_word_is(_ID, name) and not names_a_list(name)


def names_a_time(name: str) -> bool:
    """As `timestamp` and `created_at` do."""
    return any(map(_TIME.fullmatch, _WORD.findall(name))) or _last_word_is(_TIME_AT_THE_END, name)


def names_a_list(name: str) -> bool:
    """As `tags` and `hist_item_id` do."""
    return _last_word_is(_LIST, name) or (name.startswith("hist") and _last_word_is(_ID, name))
