"""The keys under which a model may hold an id that somebody has typed."""

from collections import Counter
from typing import NamedTuple

from ..reading.cells import Cells
from ..reading.encode import is_damaged, key_of, keys_of
from ..reading.schema import Feature, Schema
from .changes import respelled_dates
from .forms import MIXED_CASE, letter_case
from .spellings import accented, count_cases, garbled, recased, rounded, same_id

_MOST_SPELLINGS = 4096
_MOST_PARTS = 1000


class IdKeys(NamedTuple):
    """Keys, each by the text that has it.

    Attributes:
        own: The id as it was typed, and then the spellings that surely stand for it.
        pieces: By version 1, the bytes of a binary id were parted wherever one was a separator.
            These are the id's if all of them have rows.
        parts: The ids into which the column would part it, as a list.
    """

    own: dict[str, int]
    pieces: dict[str, int]
    parts: dict[str, int]


def own_keys(id: str, *, as_bytes: bool) -> dict[str, int]:
    """Returns the `own` keys of an id, whatever its column. A missing value raises ValueError."""
    return {id: key_of(id)} | keys_of(sorted(same_id(id.strip(), as_bytes=as_bytes)))


def id_keys(schema: Schema, feature: Feature, id: str) -> IdKeys:
    """Returns what a column would have made of an id."""
    own = own_keys(id, as_bytes=schema.version == 1)
    binary = [text for text in own if not text.isprintable() and text != id]
    parts = parts_of(feature, [text for text in own if text not in binary])
    others = {text: key for text, key in parts.items() if key not in own.values()}
    return IdKeys(own, parts_of(feature, binary), others)


def similar_keys(id: str) -> dict[str, int]:
    """Returns those of the spellings that may be this id, or somebody else's."""
    id = id.strip()
    spellings = rounded(id) | accented(id, _MOST_SPELLINGS) | recased(id, _MOST_SPELLINGS)
    for text in garbled(id):
        spellings |= {text, text.lower(), text.upper(), text.title()}
    return keys_of(sorted(spellings))


def misspelling(schema: Schema, feature: Feature, id: str) -> str | None:
    """For an id with no row, returns why it may have one under a spelling that was not tried."""
    form, id = Counter(schema.forms.get(feature.column, {})), id.strip()
    if not feature.as_written and is_damaged(id):
        return "an id that a spreadsheet has rounded or formatted"
    if form[MIXED_CASE] and letter_case(id) != MIXED_CASE and count_cases(id) > _MOST_SPELLINGS:
        return "they have mixed case, and it is too long to try in all cases"
    return next((change.why for change in respelled_dates(form, [id], 1)), None)


def parts_of(feature: Feature, texts: list[str]) -> dict[str, int]:
    """Returns the ids that the column finds in these cells, with their keys."""
    cells = Cells.of_texts(texts).parted("", feature.separators)
    return keys_of(cells.examples("", _MOST_PARTS))
