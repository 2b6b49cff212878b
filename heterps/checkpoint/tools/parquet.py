"""What export and import agree on: a table's Parquet file. docs/commands.md describes it."""

import contextlib
import dataclasses
import json

import pyarrow as pa
import pyarrow.parquet as pq

from heterps.backend.operands import torch_name
from heterps.checkpoint.manifest import Manifest, SavedTable, Shard
from heterps.checkpoint.tools.columns import check_table
from heterps.paths import AnyPath
from heterps.records import from_json
from heterps.table.quantize import RowDtype

KEY, STATUS, CODES = "key", "status", "codes"
STATUSES = {
    "rows": "row",
    "waiting": "waiting",
    "removed": "removed",
    "waiting_removed": "waiting_removed",
}
# A folder in a store has this file until its export is whole. Readers of folders fail on it.
UNFINISHED = "unfinished-export"

_NOTE, _VERSION = b"heterps", 1
_FIELDS = ("name", "dim", "dtype", "rule", "seed", "steps", "options", "whole")
_COUNTERS = ("dropped", "evicted")


def metadata(table: SavedTable, source: Manifest, dtype: RowDtype | None) -> dict[bytes, str]:
    fields = {name: getattr(table, name) for name in _FIELDS}
    fields |= {"dtype": torch_name(dtype)} if dtype else {}
    fields |= {name: sum(getattr(shard, name) for shard in table.shards) for name in _COUNTERS}
    return {_NOTE: json.dumps({"version": _VERSION, "checkpoint": source.id, **fields})}


def is_export(path: AnyPath) -> bool:
    with contextlib.suppress(pa.ArrowException, OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _NOTE in (pq.read_schema(file).metadata or {})
    return False


def described_table(path: AnyPath, schema: pa.Schema) -> SavedTable | None:
    """With one shard, which has only the counters. None if another program wrote the file."""
    if _NOTE not in (schema.metadata or {}):
        return None
    try:
        fields = json.loads(schema.metadata[_NOTE])
        if fields["version"] != _VERSION:
            raise ValueError(f"it has version {fields['version']!r:.20}")
        shard = Shard(0, **{name: fields[name] for name in _COUNTERS})
        table = SavedTable(**{name: fields[name] for name in _FIELDS}, shards=[shard])
        check_table(from_json(SavedTable, dataclasses.asdict(table)))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{path}: its heterps metadata cannot be read ({error}); upgrade heterps, or take "
            "the vectors alone with --vector-column"
        ) from None
    return table
