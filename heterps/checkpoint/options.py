"""A saved table's `options`: the fields of its TableConfig that its rows do not depend on."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from heterps.table.config import INITIALIZERS, POLICIES, SPECIAL_KEYS, Initializer, TableConfig

_PLAIN = ("features", "pooling", "padding_key", *POLICIES)


def describe(config: TableConfig, poolings: Sequence[str] | None = None) -> dict[str, Any]:
    """`poolings` are those of the modules that pool the table. A HeterComm does not know them."""
    fields = ", ".join(f"{name}={float(value)!r}" for name, value in vars(config.init).items())
    init = f"{type(config.init).__name__}({fields})"
    options = {"init": init, **{name: getattr(config, name) for name in _PLAIN}}
    if config.unknown_key is not None:  # A server refuses an option that it does not know.
        options["unknown_key"] = config.unknown_key
    if poolings and config.pooling not in poolings:
        options["pooling"] = poolings[0]
    elif poolings is not None and not poolings and config.pooling == "sum":
        del options["pooling"]  # It is only the default, and must not bind a model that does pool.
    return options


def changed_output(
    options: Mapping[str, Any], config: TableConfig, poolings: Sequence[str]
) -> tuple[str, object] | None:
    """An option with which the saved rows gave other outputs, and its value in the model.

    One pooling is saved, so it is enough that one of the modules that share a table has it.
    """
    if poolings and options.get("pooling") not in (None, config.pooling, *poolings):
        return "pooling", poolings[0]
    for name in SPECIAL_KEYS:
        if options.get(name) not in (None, getattr(config, name)):
            return name, getattr(config, name)
    return None


def _initializer(text: str) -> Initializer:
    if not (match := re.fullmatch(r"(\w+)\((.*)\)", text)) or match[1] not in INITIALIZERS:
        raise ValueError(f"{text!r:.40} is no initializer")
    fields = (field.partition("=") for field in match[2].split(", "))
    return INITIALIZERS[match[1]](**{name: float(number) for name, _, number in fields})


def described(options: Mapping[str, Any]) -> dict[str, Any]:
    """As arguments of TableConfig. Raises ValueError or TypeError."""
    if others := options.keys() - {"init", "unknown_key", *_PLAIN}:
        raise ValueError(f"the option {min(others)!r:.40} is unknown")
    return {
        name: _initializer(value) if name == "init" else value for name, value in options.items()
    }
