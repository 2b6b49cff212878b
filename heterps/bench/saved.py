"""A report as JSON, whose first field names its kind."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def to_json(kind: str, report: Any) -> str:
    return json.dumps({"kind": kind, **dataclasses.asdict(report)})


def has_kind(path: Path, kinds: Iterable[str]) -> bool:
    """Whether the file begins as `to_json` begins a report of one of these kinds."""
    heads = tuple(json.dumps({"kind": kind})[:-1].encode() for kind in kinds)
    with path.open("rb") as file:
        return file.read(max(map(len, heads))).startswith(heads)
