"""The keys under which a model may hold an id that somebody has typed."""

from collections import Counter
from typing import NamedTuple

from ..reading.cells import Cells
from ..reading.encode import is_damaged, key_of, keys_of
from ..reading.schema import Feature, Schema
from .changes import respelled_dates
from .spellings import garbled, recased, same_id

_MOST_LETTERS = 12
_MOST_PARTS = 1000


class IdKeys(NamedTuple):
    """Keys, each by the text that has it.

    Attributes:
        own: The id as it was typed, and then the spellings that surely stand for it.
        parts: The ids into which the column would part it, as a list.
        similar: Spellings that may be this id, or somebody else's.
    """

    own: dict[str, int]
    parts: dict[str, int]
    similar: dict[str, int]


def own_keys(id: str, *, as_bytes: bool) -> dict[str, int]:
    """Returns the `own` keys of an id, whatever its column. A missing value raises ValueError."""
    return {id: key_of(id)} | keys_of(sorted(same_id(id.strip(), as_bytes=as_bytes)))


def id_keys(schema: Schema, feature: Feature, id: str) -> IdKeys:
    """Returns all that a column could have made of an id."""
    own = own_keys(id, as_bytes=schema.version == 1)
    parts = parts_of(feature, [text for text in own if text.isprintable()])
    # Among random bytes some are separators, so version 1 kept a binary id in pieces.
    own |= parts_of(feature, [text for text in own if not text.isprintable() and text != id])
    id = id.strip()
    similar = {
        other for text in {id, *garbled(id)} for other in (text, *recased(text, _MOST_LETTERS))
    }
    others = (
        {text: key for text, key in keys.items() if key not in own.values()}
        for keys in (parts, keys_of(sorted(similar)))
    )
    return IdKeys(own, *others)


def misspelling(schema: Schema, feature: Feature, id: str) -> str | None:
    """Returns why the column's ids cannot look like this one, if that is plain without its rows."""
    form = Counter(schema.forms.get(feature.column, {}))
    if not feature.as_written and is_damaged(id):
        return "an id that a spreadsheet has rounded or formatted"
    return next((change.why for change in respelled_dates(form, [id.strip()], 1)), None)


def parts_of(feature: Feature, texts: list[str]) -> dict[str, int]:
    """Returns the ids that the column finds in these cells, with their keys."""
    cells = Cells.of_texts(texts).parted("", feature.separators)
    return keys_of(cells.examples("", _MOST_PARTS))
