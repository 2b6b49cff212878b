"""`heterps export`: tables as Parquet files."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import xxhash

from heterps.backend.operands import ceil_div, torch_name
from heterps.checkpoint.files import opened
from heterps.checkpoint.manifest import Content
from heterps.checkpoint.reader import Columns
from heterps.checkpoint.tools import parquet
from heterps.checkpoint.tools.chain import Chain, Entries, choose_tables
from heterps.checkpoint.tools.columns import Layout, rows_in_a_piece, rule_of, width_of
from heterps.checkpoint.tools.export_target import drafting_export
from heterps.paths import AnyPath
from heterps.table import ctr, rules
from heterps.table.quantize import CODE_BITS, RowDtype, quantize, rounded

_SUFFIX = ".parquet"
# Few readers know float16, so it must be asked for. Parquet has no bfloat16. float32 holds both.
_TYPES = {torch.float64: pa.float64(), torch.int32: pa.int32()}


class Exported(NamedTuple):
    table: str
    rows: int
    left_out: int
    """Rows under the serving thresholds."""
    waiting: int
    removed: int
    file: str


def _file_names(names: Sequence[str]) -> list[str]:
    """Distinct even where case is ignored. Readers of folders skip what starts with . or _."""
    stems = [re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).lstrip("._-")[:100] for name in names]
    uses = Counter(stem.lower() for stem in stems)

    def distinct(name: str, stem: str) -> str:
        if stem == name and uses[stem.lower()] == 1:
            return stem
        return f"{stem or 'table'}+{xxhash.xxh3_64_hexdigest(ascii(name).encode())}"

    return [distinct(*pair) + _SUFFIX for pair in zip(names, stems, strict=True)]


def _schema(layout: Layout, with_status: bool, dtype: RowDtype | None) -> pa.Schema:
    fields = [(parquet.KEY, pa.int64())]
    for name, shape in layout.items():
        if name == "vector" and dtype in CODE_BITS:
            codes = pa.binary(ceil_div(shape.sizes[0] * CODE_BITS[dtype], 8))
            fields += [(parquet.CODES, codes), ("scale", pa.float32()), ("offset", pa.float32())]
        elif name != "keys":  # Older readers fail on a null among lists of a fixed size.
            is_half = name == "vector" and dtype == torch.float16
            kind = pa.float16() if is_half else _TYPES.get(shape.dtype, pa.float32())
            fields.append((name, pa.list_(kind, -1 if with_status else shape.sizes[0])))
    return pa.schema(fields + [(parquet.STATUS, pa.string())] * with_status)


def _converted(columns: Columns, dtype: RowDtype | None, table: str) -> Columns:
    if dtype is None or "vector" not in columns:
        return columns
    if isinstance(dtype, torch.dtype) and dtype.is_floating_point:
        return columns | {"vector": rounded(columns["vector"], dtype, table)}
    values = rounded(columns["vector"], torch.float32, table)
    return columns | quantize(values, CODE_BITS[dtype])._asdict()


def _batch(schema: pa.Schema, content: Content, columns: Columns) -> pa.RecordBatch:
    count = len(columns["keys"])

    def array(field: pa.Field) -> pa.Array:
        if field.name == parquet.KEY:
            return pa.array(columns["keys"].numpy())
        if field.name == parquet.STATUS:
            return pa.repeat(parquet.STATUSES[content], count)
        if (cells := columns.get(field.name)) is None:
            return pa.nulls(count, field.type)
        if field.name == parquet.CODES:
            return pa.Array.from_buffers(field.type, count, [None, pa.py_buffer(cells.numpy())])
        if cells.dim() == 1:
            return pa.array(cells.numpy())
        is_kept = cells.dtype in _TYPES or field.type.value_type == pa.float16()
        flat = pa.array((cells if is_kept else cells.float()).numpy().ravel())
        if pa.types.is_fixed_size_list(field.type):
            return pa.FixedSizeListArray.from_arrays(flat, cells.shape[1])
        return pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * cells.shape[1], flat)

    return pa.RecordBatch.from_arrays(list(map(array, schema)), schema=schema)


def _pieces(entries: Entries, names: Sequence[str] | None = None) -> Iterator[Columns]:
    step = rows_in_a_piece(entries.layout)
    for start in range(0, len(entries.keys), step):
        yield entries.take(slice(start, start + step), names)


def _served(
    entries: Entries, rule: rules.Rule | None, unknown_key: int | None, delta: bool
) -> Iterator[Columns]:
    for columns in _pieces(entries, ("keys", "vector", "clicks", "row_state")):
        chosen: torch.Tensor | slice = slice(None)
        if isinstance(rule, rules.Ctr):
            keys, clicks, state = columns["keys"], columns["clicks"], columns["row_state"]
            chosen = ctr.is_served(rule, keys, unknown_key, clicks, state, delta)
        yield {name: columns[name][chosen] for name in ("keys", "vector")}


def _removed(entries: Entries) -> Iterator[Columns]:
    return ({"keys": keys} for keys in torch.from_numpy(entries.removed).split(2**20))


def _write(
    chain: Chain, name: str, path: Path, serving: bool, delta: bool, dtype: RowDtype | None
) -> Exported:
    table, rows, whole = chain.tables[name], chain.entries(name), chain.is_whole(name)
    sections: dict[Content, Iterator[Columns]] = {"rows": _pieces(rows), "removed": _removed(rows)}
    layout, with_status = rows.layout, not whole
    if serving:
        rule = rule_of(table)
        whole = whole and not (delta and isinstance(rule, rules.Ctr))
        sections["rows"] = _served(rows, rule, table.options.get("unknown_key"), not whole)
        layout = {"vector": layout["vector"]}
        table = dataclasses.replace(
            table, dim=width_of(table), rule=None, seed=None, steps=0, shards=[]
        )
    elif dtype in (torch.float16, torch.bfloat16) and isinstance(rule_of(table), rules.Ctr):
        raise ValueError(
            f"table {name!r} has rules.Ctr, which trains only in float32; to export it as "
            f"{torch_name(dtype)}, add --serving"
        )
    else:
        waiting = chain.entries(name, "waiting")
        sections |= {"waiting": _pieces(waiting), "waiting_removed": _removed(waiting)}
        if len(waiting.keys):
            layout, with_status = layout | waiting.layout, True
    notes = parquet.metadata(dataclasses.replace(table, whole=whole), chain.last.manifest, dtype)
    schema, counts = _schema(layout, with_status, dtype).with_metadata(notes), Counter[Content]()
    options = {"use_dictionary": [parquet.STATUS], "write_page_checksum": True}
    if dtype == torch.bfloat16:  # Two of each float's four bytes are zero, and then compress away.
        options["use_byte_stream_split"] = ["vector.list.element"]
    with pq.ParquetWriter(path, schema, **options) as writer:
        for content, pieces in sections.items():
            for columns in pieces:
                if count := len(columns["keys"]):
                    writer.write_batch(_batch(schema, content, _converted(columns, dtype, name)))
                    counts[content] += count
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)
    left_out = len(rows.keys) - counts["rows"]
    return Exported(name, counts["rows"], left_out, counts["waiting"], counts["removed"], path.name)


def export(
    chain: Chain,
    out: AnyPath,
    tables: Sequence[str],
    *,
    serving: bool,
    delta: bool,
    force: bool,
    dtype: RowDtype | None = None,
) -> list[Exported]:
    """`out` is one file if it ends in .parquet, and else a folder."""
    names, one_file = choose_tables([chain.last], tables), out.suffix.lower() == _SUFFIX
    if delta and not serving:
        raise ValueError("--delta chooses among the rows that are served; add --serving")
    if not names:
        raise ValueError(f"{chain.last.path} has no tables; there is nothing to export")
    if one_file and len(names) > 1:
        raise ValueError(f"{out} can hold one of {names}; choose with --table, or give a folder")
    files = [out.name] if one_file else _file_names(names)
    with drafting_export(out, one_file, force) as new:
        return [
            _write(chain, name, new / file, serving, delta, dtype)
            for name, file in zip(names, files, strict=True)
        ]
