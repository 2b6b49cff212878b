"""The keys at which `heterps inspect --id` looks."""

from contextlib import suppress

from .columns.id_rows import own_keys, parts_of
from .paths import AnyPath
from .reading.errors import quote, quote_names
from .record import read_record


def keys_to_inspect(path: AnyPath, tables: list[str], id: str) -> tuple[list[int], list[str]]:
    """Returns the keys of an id's spellings, and what to tell the user if none has a row."""
    schema, notes = None, []
    with suppress(ValueError):  # Another program may have saved it, with the keys of `key_of`.
        schema = read_record(path).schema
    for feature in schema.features if schema else ():
        if feature.name in tables and len(parts := parts_of(feature, [id])) > 1:
            notes.append(f"column {quote(feature.name)} reads it as the ids {quote_names(parts)}")
    return [*own_keys(id, as_bytes=schema is not None and schema.version == 1).values()], notes
