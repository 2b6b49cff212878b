"""`schema.toml`: how the run reads its columns, for people to read and to edit a copy of."""

import zlib
from contextlib import suppress

from .columns.schema_file import read_schema, to_toml
from .metrics_file import is_replaceable, replace_file
from .paths import AnyPath
from .reading.schema import Schema

SCHEMA = "schema.toml"

# The last line tells a file that a run may replace from one that its user has written or edited.
_SEAL = b"\n# Written by heterps train, with the checksum %08x.\n"


def check_schema_copy(folder: AnyPath, schema: Schema) -> None:
    """Raises if the user's own file stands there, and would misdescribe the model."""
    path = folder / SCHEMA
    if not is_replaceable(path, _is_as_written) and not _describes(path, schema):
        raise ValueError(
            f"{path} is not as `heterps train` wrote it, and this run reads its columns otherwise; "
            "move it away, or give it as --schema to a new run"
        )


def write_schema_copy(folder: AnyPath, schema: Schema) -> None:
    """The user's own file stays, if it says the same."""
    path, text = folder / SCHEMA, to_toml(schema).encode()
    with suppress(OSError):  # `replace_file` warns of it.
        if not is_replaceable(path, _is_as_written) and _describes(path, schema):
            return
    replace_file(path, _sealed(text), _is_as_written)


def _sealed(text: bytes) -> bytes:
    return text + _SEAL % zlib.crc32(text)


def _is_as_written(path: AnyPath) -> bool:
    content = path.read_bytes()
    return content == _sealed(content[: -len(_SEAL % 0)])


def _describes(path: AnyPath, schema: Schema) -> bool:
    with suppress(ValueError):
        return path.is_file() and read_schema(path).difference(schema) is None
    return False
