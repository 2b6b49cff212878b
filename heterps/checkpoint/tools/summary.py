"""`heterps inspect`: what a checkpoint holds, and what it holds for one key."""

from typing import Any

from heterps.checkpoint.files import File
from heterps.checkpoint.manifest import VERSION, Content, Manifest, SavedTable
from heterps.checkpoint.reader import Checkpoint
from heterps.checkpoint.tools.columns import by_name, read_part
from heterps.checkpoint.tools.formatting import grid, shown, shown_key

Report = dict[str, Any]

_STATUS: dict[Content, str] = {
    "rows": "present",
    "waiting": "waiting",
    "removed": "removed",
    "waiting_removed": "removed",
}


def _bytes(*files: File | None) -> int:
    return sum(file.bytes for file in files if file)


def _table(table: SavedTable) -> Report:
    return {
        "name": table.name,
        "dim": table.dim,
        "dtype": table.dtype,
        "rule": table.rule,
        "seed": table.seed,
        "steps": table.steps,
        "options": table.options,
        "whole": table.whole,
        "rows": table.count("rows"),
        "waiting": table.count("waiting"),
        "removals": 0 if table.whole else table.count("removed"),
        "live_rows": sum(shard.rows for shard in table.shards),
        "bytes": _bytes(*(part.file for part in table.parts(*_STATUS))),
    }


def summarize(manifest: Manifest, names: list[str] | None = None) -> Report:
    return {
        "kind": manifest.kind,
        "id": manifest.id,
        "chain": manifest.chain,
        "number": manifest.number,
        "parents": manifest.parents,
        "world_size": manifest.world_size,
        "version": VERSION,
        "bytes": _bytes(*manifest.files()),
        "dense_bytes": _bytes(manifest.dense),
        "optimizer_bytes": _bytes(manifest.optimizer),
        "program_bytes": _bytes(manifest.program),
        "extra_bytes": _bytes(*manifest.extras),
        "tables": [_table(table) for table in manifest.tables if not names or table.name in names],
    }


def tables_text(report: Report) -> list[str]:
    def cells(table: Report) -> Report:
        rule = table["rule"] or {"name": "none"}
        kind = rule["name"] + (f"({rule['optimizer']})" if "optimizer" in rule else "")
        row = {"table": table["name"], "dim": table["dim"], "dtype": table["dtype"], "rule": kind}
        row["lr"] = rule.get("lr")
        row |= {name: table[name] for name in ("steps", "rows", "waiting", "bytes")}
        if report["kind"] == "delta":
            row["removals"] = "all others" if table["whole"] else table["removals"]
            row["live rows"] = table["live_rows"]
        return row

    rows = list(map(cells, report["tables"]))
    return grid([list(rows[0]), *(list(row.values()) for row in rows)]) if rows else ["no tables"]


def summary_text(report: Report) -> list[str]:
    head = report | {"parents": " ".join(report["parents"]) or None}
    lines = grid(
        [(name.replace("_", " "), value) for name, value in head.items() if name != "tables"]
    )
    return [*lines, "", *tables_text(report)]


def _find(checkpoint: Checkpoint, table: SavedTable, key: int) -> Report:
    for content, status in _STATUS.items():
        if status == "removed" and table.whole:
            break
        for part in table.parts(content):
            columns = read_part(checkpoint, table, part)
            if len(at := (columns["keys"] == key).nonzero()):
                cells = {name: column[int(at[0])] for name, column in columns.items()}
                return {"status": status, "row": by_name(table, cells) or None}
    return {"status": "absent" if table.whole else "unchanged", "row": None}


def look_up(checkpoint: Checkpoint, names: list[str], key: int) -> Report:
    tables = [table for table in checkpoint.manifest.tables if table.name in names]
    found = [{"name": table.name, **_find(checkpoint, table, key)} for table in tables]
    return {"key": key, "tables": found}


def key_text(report: Report) -> list[str]:
    longer = {
        "waiting": "waiting to be admitted",
        "unchanged": "absent from this delta, which leaves it as it was",
    }
    lines = [f"key {shown_key(report['key'])}"]
    for table in report["tables"]:
        lines.append(f"{shown(table['name'])}: {longer.get(table['status'], table['status'])}")
        cells = [(name, str(value)) for name, value in (table["row"] or {}).items()]
        lines += [f"  {line}" for line in grid(cells)]
    return lines
