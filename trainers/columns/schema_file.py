"""A schema as TOML, which a run writes beside its model and `--schema` reads."""

import json
import re
import sys
import tomllib
from collections.abc import Callable
from typing import Any

from heterps import StorePath

from ..paths import AnyPath
from ..reading.errors import quote, quote_names
from ..reading.formats import Format, column_name
from ..reading.schema import (
    USUAL_SEPARATORS,
    VERSION,
    Feature,
    Kind,
    LeftOut,
    Schema,
    features_of,
)

_IGNORE = "ignore"
_MOST_BYTES, _MOST_WIDTH = 1 << 24, 1 << 20
# The settings that each kind takes.
_SETTINGS = {
    Kind.ID: ("separators", "as_written"),
    Kind.LIST: ("separators", "as_written"),
    Kind.WEIGHTED: ("width", "as_written"),
    Kind.NUMBER: ("separators", "width"),
    Kind.COUNT: (),
    Kind.HOUR: (),
}
_PREFACE = """\
# How `heterps train` reads a log. To change that, edit a copy and give it as --schema.
# A column is an "id", a "list", a "number", or one to "ignore". An id that has separators is
# still one id in most cells, but a cell that turns out to be a list is parted.
"""


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) and item.strip() for item in value)


# What each entry must be, in words and as a test.
_ENTRIES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "version": (f"from 1 to {VERSION}", lambda value: type(value) is int and 1 <= value <= VERSION),
    "format": (f"one of {', '.join(Format)}", lambda value: value in [*Format]),
    "names": ("a list of names", _are_texts),
    "label": ("a table with its column", lambda value: isinstance(value, dict)),
    "columns": ("a table of columns", lambda value: isinstance(value, dict)),
    "column": ("a name", lambda value: _are_texts([value])),
    "positive": ('a list of texts, as in ["buy"]', _are_texts),
    "positive_from": (
        "a finite number",
        lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max,
    ),
    "kind": (
        f"one of {quote_names([*map(str, _SETTINGS), _IGNORE])}",
        lambda value: value in [*_SETTINGS, _IGNORE],
    ),
    "separators": (
        "some ASCII characters",
        lambda value: isinstance(value, str) and value.isascii() and "\0" not in value,
    ),
    "as_written": ("true or false", lambda value: isinstance(value, bool)),
    "width": (
        f"a whole number from 1 to {_MOST_WIDTH:,}",
        lambda value: type(value) is int and 1 <= value <= _MOST_WIDTH,
    ),
}


def to_toml(schema: Schema) -> str:
    """Returns text from which `read_schema` makes a schema that reads every row alike."""
    top = {"version": schema.version, "format": schema.format, "names": schema.given_columns}
    label = {
        "column": schema.label,
        "positive": schema.positives,
        "positive_from": schema.positive_from,
    }
    lines = [_PREFACE, *_entries(top), "", "[label]", *_entries(label), "", "[columns]"]
    firsts = {feature.column: feature for feature in reversed(schema.features)}
    lines += [f"{_key(name)} = {_describe(firsts[name])}" for name in schema.inputs]
    lines += [f'{_key(name)} = "{_IGNORE}"  # {why}' for name, why in schema.left_out.items()]
    return "\n".join(lines) + "\n"


def _describe(feature: Feature) -> str:
    usual = USUAL_SEPARATORS * (feature.kind is Kind.LIST)
    settings = {
        "separators": feature.separators if feature.separators != usual else None,
        "as_written": feature.as_written or None,
        "width": feature.width if feature.width > 1 else None,
    }
    if not (entries := _entries(settings)):
        return _value(feature.kind)
    return f"{{ kind = {_value(feature.kind)}, {', '.join(entries)} }}"


def _entries(table: dict[str, Any]) -> list[str]:
    return [f"{key} = {_value(value)}" for key, value in table.items() if value not in (None, ())]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[a-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    """JSON's strings, numbers and lists are TOML's too, if DEL is escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def read_schema(path: AnyPath) -> Schema:
    """Raises a ValueError that names the file and the entry, if anything in it is amiss."""
    try:
        if isinstance(path, StorePath):
            content = bytes(path.read_range(0, _MOST_BYTES + 1))
        else:
            with path.open("rb") as file:
                content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise ValueError(f"it is longer than {_MOST_BYTES:,} bytes")
        return _schema_of(tomllib.loads(content.decode("utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"the schema {path} is not TOML in UTF-8 ({error}); correct it") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"the schema {path} cannot be used: {error}") from None


def _schema_of(top: dict[str, Any]) -> Schema:
    _check(top, "the file", ("label", "columns"), ("version", "format", "names"))
    _check(label := top["label"], "[label]", ("column",), ("positive", "positive_from"))
    if label.get("positive") and "positive_from" in label:
        raise ValueError("[label] has both positive and positive_from; keep one")
    names = tuple(map(column_name, top.get("names", ())))
    if len({*names}) < len(names):
        raise ValueError("names has one name twice")
    features, ignored, seen = [], [], {column_name(label["column"])}
    for given, entry in top["columns"].items():
        if not (name := column_name(given)) or name in seen:
            raise ValueError(
                f"column {quote(given)} is blank, the label, or there twice; remove it"
            )
        seen.add(name)
        own = _features_of(name, entry if isinstance(entry, dict) else {"kind": entry})
        features += own
        ignored += [name] * (not own)
    least = label.get("positive_from")
    return Schema.of(
        column_name(label["column"]),
        features,
        positive_from=None if least is None else float(least),
        positives=tuple(label.get("positive", ())),
        format=Format(top.get("format", Format.CSV)),
        given_columns=names,
        left_out=dict.fromkeys(ignored, LeftOut.IGNORED),
        version=top.get("version", VERSION),
    )


def _features_of(name: str, entry: dict[str, Any]) -> list[Feature]:
    where = f"column {quote(name)}"
    _check(entry, where, ("kind",), ("separators", "as_written", "width"))
    if entry["kind"] == _IGNORE:
        return []
    kind, settings = Kind(entry["kind"]), {key: entry[key] for key in entry.keys() - {"kind"}}
    _check(settings, f"{where}, of kind '{kind}',", (), _SETTINGS[kind])
    if kind is Kind.ID and settings.get("separators", "") not in ("", USUAL_SEPARATORS):
        raise ValueError(f'{where} is an id with separators; remove them, or make it a "list"')
    if kind is Kind.LIST:
        settings.setdefault("separators", USUAL_SEPARATORS)
    return features_of(name, kind, **settings)


def _check(
    table: dict[str, Any], where: str, needed: tuple[str, ...], others: tuple[str, ...]
) -> None:
    for key, value in table.items():
        if key not in needed + others:
            known = quote_names(needed + others) or "nothing else"
            raise ValueError(f"{where} has {quote(key)}, and takes {known}")
        words, is_right = _ENTRIES[key]
        if not is_right(value):
            raise ValueError(f"{where} has {key} = {value!r:.60}, which must be {words}")
    if absent := [key for key in needed if key not in table]:
        raise ValueError(f"{where} lacks {quote_names(absent)}")
