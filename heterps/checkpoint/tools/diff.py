"""`heterps diff`: how one state differs from another, whatever their world sizes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heterps.checkpoint.manifest import SavedTable
from heterps.checkpoint.reader import Checkpoint
from heterps.checkpoint.tools.chain import Chain, Entries, choose_tables
from heterps.checkpoint.tools.columns import rows_in_a_piece
from heterps.checkpoint.tools.formatting import grid, shown

Report = dict[str, Any]

_COUNTS = ("added", "removed", "vector_changed", "state_changed", "equal")


def _bytes(cells: Tensor) -> Tensor:
    return cells.reshape(-1).view(torch.uint8)


def _differ(a: Tensor | None, b: Tensor | None, count: int) -> Tensor:
    """For each row, whether any bit does. Narrow floats are widened first."""
    if a is None or b is None or a.shape != b.shape:
        return torch.ones(count, dtype=torch.bool, device="cpu")
    if a.dtype.itemsize < 4 or a.dtype != b.dtype:
        a, b = a.float(), b.float()
    return (a.view(torch.int32) != b.view(torch.int32)).any(1)


def _compare_entries(a: Entries, b: Entries) -> Report:
    in_a = a.keys.searchsorted(b.keys)
    in_b = np.flatnonzero(in_a < len(a.keys))
    in_b = in_b[a.keys[in_a[in_b]] == b.keys[in_b]]
    in_a = in_a[in_b]
    vectors, states, largest, largest_key = 0, 0, 0.0, None
    step = min(rows_in_a_piece(a.layout), rows_in_a_piece(b.layout))
    for start in range(0, len(in_a), step):
        old, new = a.take(in_a[start : start + step]), b.take(in_b[start : start + step])
        keys = old["keys"]
        moved, changed = torch.zeros(2, len(keys), dtype=torch.bool, device="cpu")
        for name in (old | new).keys() - {"keys"}:
            marks = moved if name == "vector" else changed
            marks |= _differ(old.get(name), new.get(name), len(keys))
        vectors, states = vectors + int(moved.sum()), states + int((changed & ~moved).sum())
        if moved.any() and old["vector"].shape == new["vector"].shape:
            change, at = (new["vector"].double() - old["vector"]).abs_().amax(1).max(0)
            if change > largest:
                largest, largest_key = float(change), int(keys[at])
    return {
        "added": len(b.keys) - len(in_b),
        "removed": len(a.keys) - len(in_a),
        "vector_changed": vectors,
        "state_changed": states,
        "equal": len(in_a) - vectors - states,
        "largest_change": largest,
        "largest_change_key": largest_key,
        "other_removals": len(np.setxor1d(a.removed, b.removed, assume_unique=True)),
    }


def _differing(counts: Report) -> int:
    return sum(counts[name] for name in (*_COUNTS, "other_removals") if name != "equal")


def _settings(a: SavedTable, b: SavedTable) -> dict[str, list[Any]]:
    pairs = {
        name: [getattr(a, name), getattr(b, name)] for name in ("dim", "dtype", "seed", "steps")
    }
    old, new = a.rule or {}, b.rule or {}
    pairs["rule"] = [old.get("name"), new.get("name")]
    if old.get("name") == new.get("name"):
        pairs |= {name: [old.get(name), new.get(name)] for name in old | new}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _compare_table(a: Chain, b: Chain, name: str) -> Report:
    if name not in a.tables or name not in b.tables:
        side, chain = ("A", a) if name in a.tables else ("B", b)
        rows = sum(shard.rows for shard in chain.tables[name].shards)
        return {"name": name, "differs": True, "only_in": side, "rows": rows}
    rows_report = _compare_entries(a.entries(name), b.entries(name))
    waiting = _differing(_compare_entries(a.entries(name, "waiting"), b.entries(name, "waiting")))
    settings = _settings(a.tables[name], b.tables[name])
    if a.is_whole(name) != b.is_whole(name):
        settings["whole"] = [a.is_whole(name), b.is_whole(name)]
    return {
        "name": name,
        "differs": bool(_differing(rows_report) or waiting or settings),
        "only_in": None,
        **rows_report,
        "waiting_changed": waiting,
        "settings": settings,
    }


def _leaves(path: tuple[object, ...], value: object) -> Iterator[tuple[tuple[object, ...], object]]:
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves((*path, name), item)
    else:
        is_numpy = isinstance(value, np.ndarray | np.generic)
        yield path, torch.from_numpy(np.asarray(value)) if is_numpy else value


def _values(checkpoint: Checkpoint) -> dict[tuple[object, ...], object]:
    """Of the extras, rank 0's, which is the one that any world size can load."""
    manifest = checkpoint.manifest
    files = {"dense": manifest.dense, "optimizer": manifest.optimizer}
    files["extra"] = next(iter(manifest.extras), None)
    read = {name: checkpoint.value(f, lambda mapped: mapped) for name, f in files.items() if f}
    return dict(_leaves((), {name: value for name, value in read.items() if value is not None}))


def _change(a: object, b: object) -> str | None:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        same = type(a) is type(b) and (a == b or repr(a) == repr(b))  # NaN is not equal to itself.
        return None if same else f"{a!r:.40} -> {b!r:.40}"
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return f"{a.dtype} {list(a.shape)} -> {b.dtype} {list(b.shape)}"
    if not a.numel() or torch.equal(_bytes(a), _bytes(b)):
        return None
    wide = torch.complex128 if a.is_complex() else torch.float64
    pieces = zip(a.reshape(-1).split(2**20), b.reshape(-1).split(2**20), strict=True)
    largest = torch.stack([(x.to(wide) - y.to(wide)).abs().max() for x, y in pieces]).max()
    return f"largest change {float(largest):.6g}"


def _compare_values(a: Checkpoint, b: Checkpoint) -> Iterator[Report]:
    old, new = _values(a), _values(b)
    for path in old | new:
        alone = "only in B" if path not in old else "only in A" if path not in new else None
        if change := alone or _change(old[path], new[path]):
            yield {"name": ".".join(map(str, path)), "change": change}
    # A delta that has none goes on with an earlier one.
    programs = [m.program for m in (a.manifest, b.manifest) if m.program or m.kind == "full"]
    if len(set(programs)) > 1:
        alone = "only in A" if programs[0] else "only in B"
        yield {"name": "program", "change": "another forward" if all(programs) else alone}


def compare(first: list[Checkpoint], second: list[Checkpoint], tables: Sequence[str]) -> Report:
    """Each list is a checkpoint and its deltas. With `tables`, nothing else is compared."""
    a, b, compared = Chain(first), Chain(second), "states"
    if b.is_delta and not a.is_delta:
        b, compared = Chain(first + second), "A with B applied"
    elif a.is_delta and b.is_delta:
        compared = "deltas"
    elif a.is_delta:
        raise ValueError(
            f"{first[0].path} is a delta, and holds only changes; give its base as A, and add it "
            "with --a-delta"
        )
    reports = [_compare_table(a, b, name) for name in choose_tables([a.last, b.last], tables)]
    values = [] if tables else list(_compare_values(a.last, b.last))
    equal = not values and not any(report["differs"] for report in reports)
    return {"equal": equal, "compared": compared, "tables": reports, "values": values}


def diff_text(report: Report) -> list[str]:
    lines = {
        "states": [],
        "A with B applied": ["B is a delta: this compares A before and after it is applied."],
        "deltas": ["A and B are deltas: this compares the rows and the removals that they hold."],
    }[report["compared"]]
    fields = (*_COUNTS, "largest_change")
    if shared := [table for table in report["tables"] if not table["only_in"]]:
        head = ["table", *(field.replace("_", " ") for field in fields)]
        lines += grid([head, *([table[field] for field in ("name", *fields)] for table in shared)])
    for table in report["tables"]:
        if table["only_in"]:
            notes = [f"only in {table['only_in']}, with {table['rows']:,} rows"]
        else:
            notes = [f"{name} {a!r} -> {b!r}" for name, (a, b) in table["settings"].items()]
            if count := table["waiting_changed"]:
                notes.append(f"waiting keys that differ: {count:,}")
            if count := table["other_removals"]:
                notes.append(f"keys that only one of them removes: {count:,}")
        lines += [f"{shown(table['name'])}: {note}" for note in notes]
    lines += [f"{shown(value['name'])}: {shown(value['change'])}" for value in report["values"]]
    return [*lines, "equal" if report["equal"] else "different"]
