"""A saved table's `options`: the fields of its TableConfig that its rows do not depend on."""

import re
from collections.abc import Mapping
from typing import Any

from heterps.table.config import INITIALIZERS, POLICIES, Initializer, TableConfig

_PLAIN = ("features", "pooling", "padding_key", *POLICIES)


def describe(config: TableConfig) -> dict[str, Any]:
    fields = ", ".join(f"{name}={float(value)!r}" for name, value in vars(config.init).items())
    init = f"{type(config.init).__name__}({fields})"
    return {"init": init, **{name: getattr(config, name) for name in _PLAIN}}


def _initializer(text: str) -> Initializer:
    if not (match := re.fullmatch(r"(\w+)\((.*)\)", text)) or match[1] not in INITIALIZERS:
        raise ValueError(f"{text!r:.40} is no initializer")
    fields = (field.partition("=") for field in match[2].split(", "))
    return INITIALIZERS[match[1]](**{name: float(number) for name, _, number in fields})


def described(options: Mapping[str, Any]) -> dict[str, Any]:
    """As arguments of TableConfig. Raises ValueError or TypeError."""
    if others := options.keys() - {"init", *_PLAIN}:
        raise ValueError(f"the option {min(others)!r:.40} is unknown")
    return {
        name: _initializer(value) if name == "init" else value for name, value in options.items()
    }
