"""Reads Parquet files: exports with all their columns, and others' keys and vectors."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from torch import Tensor

from heterps.checkpoint.manifest import Content, SavedTable
from heterps.checkpoint.tensors import Shape
from heterps.checkpoint.tools import parquet
from heterps.checkpoint.tools.columns import layout_of, rows_in_a_piece
from heterps.checkpoint.tools.downloads import on_disk
from heterps.checkpoint.tools.importing import Block, Note, RowLocations
from heterps.paths import AnyPath

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|key|uid)|(user|item)id)|.*[a-z](Id|ID|Key)")
# Text that describes a row. Any other might be its id.
_DESCRIPTION = re.compile(r"(?i:(.*[\W_])?(title|name|description|caption|category|genres?|brand))")


class IdColumn(NamedTuple):
    """A column of ids, and what gives an array of them keys, and tells which rows have one."""

    name: str
    to_keys: Callable[[pa.Array], tuple[NDArray[np.int64], NDArray[np.bool_]]]


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_vector(kind: pa.DataType) -> bool:
    return _is_list(kind) and pa.types.is_floating(kind.value_type)


def _is_text(kind: pa.DataType) -> bool:
    """Or bytes, or a UUID."""
    plain = kind.value_type if pa.types.is_dictionary(kind) else getattr(kind, "storage_type", kind)
    return re.fullmatch(r"\w*(string|binary)[\w\[\]]*", str(plain)) is not None


def _could_be_ids(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or _is_text(kind))


def _find_key(schema: pa.Schema) -> str | None:
    """A column of integers is not taken for the keys while another could be the ids."""
    others = [field.name for field in schema if not _is_vector(field.type)]
    integers = [field.name for field in schema if pa.types.is_integer(field.type)]
    texts = [field.name for field in schema if _is_text(field.type)]
    if len(integers) != 1:
        return None
    is_named = _ID_NAME.fullmatch(integers[0]) and all(map(_DESCRIPTION.fullmatch, texts))
    return str(integers[0]) if is_named or integers == others else None


def _find_vector(schema: pa.Schema) -> str | None:
    vectors = [field.name for field in schema if _is_vector(field.type)]
    return vectors[0] if len(vectors) == 1 else None


# For each role, what its column must hold, in words and as a test.
_ROLES: dict[str, tuple[str, Callable[[pa.DataType], bool]]] = {
    "key": ("integers", pa.types.is_integer),
    "id": ("text, UUIDs or integers", _could_be_ids),
    "vector": ("lists of floats", _is_vector),
}


def _column(path: AnyPath, schema: pa.Schema, role: str, given: str | None) -> str:
    """The one that is given, or that has the role's name, or the only one that can be meant."""
    if given is None:
        given = (
            role if role in schema.names else (_find_key if role == "key" else _find_vector)(schema)
        )
    kind, fits = _ROLES[role]
    if given is None or schema.names.count(given) != 1 or not fits(schema.field(given).type):
        found = ", ".join(f"{field.name!r} ({str(field.type)!r})" for field in schema)
        remedy = f"name one column of {kind} with --{role}-column"
        if role == "key" and any(map(_is_text, schema.types)):
            remedy += "; or, if its ids are text, name theirs with --id-column"
        raise ValueError(f"{path} has {found}; {remedy}")
    return given


def _refuse_any(
    bad: pa.Array | np.ndarray, locations: RowLocations, problem: str, width: int = 1
) -> None:
    if (marks := np.asarray(bad)).any():
        row = int(marks.argmax()) // width
        raise ValueError(f"{locations(row)}: {problem}; correct or remove the row")


def _cells(name: str, column: pa.Array, shape: Shape, locations: RowLocations) -> Tensor:
    _refuse_any(column.is_null(), locations, f"{name!r} is null")
    if not shape.sizes:
        return torch.from_numpy(column.to_numpy().astype(np.int64))  # uint64 keeps its bits.
    (width,) = shape.sizes
    ragged = np.asarray(pc.list_value_length(column)) != width
    _refuse_any(ragged, locations, f"{name!r} does not have the table's {width} elements")
    flat = column.flatten()
    _refuse_any(flat.is_null(), locations, f"{name!r} has a null element", width)
    return torch.from_numpy(flat.to_numpy().copy()).view(-1, width).to(shape.dtype)


def _with_keys(batch: pa.RecordBatch, ids: IdColumn, locations: RowLocations) -> pa.RecordBatch:
    keys, has_key = ids.to_keys(batch[ids.name])
    _refuse_any(~has_key, locations, f"{ids.name!r} is null, blank or a word such as NA")
    return batch.drop_columns(ids.name).append_column(ids.name, pa.array(keys))


def _foreign_table(
    path: AnyPath, file: pq.ParquetFile, name: str, vector: str
) -> SavedTable | None:
    """None if there is no row to tell the dim."""
    kind = file.schema_arrow.field(vector).type
    dim = getattr(kind, "list_size", None)
    if dim is None:
        if (first := next(file.iter_batches(1, columns=[vector]), None)) is None:
            return None
        if not (dim := len(first[0][0].as_py() or ())):
            raise ValueError(f"{path}, row 0: {vector!r} is empty; correct or remove the row")
    return SavedTable(name, dim, "float16" if kind.value_type == pa.float16() else "float32", [])


def _check_export(path: AnyPath, schema: pa.Schema, table: SavedTable) -> None:
    if not table.whole:
        raise ValueError(
            f"{path} holds only the changes to table {table.name!r}; export its base and its "
            "deltas together, and import that"
        )
    for name, shape in layout_of(table, "rows", "usage" in schema.names).items():
        fits = pa.types.is_floating if shape.dtype.is_floating_point else pa.types.is_integer
        kind = schema.field(name).type if schema.names.count(name) == 1 else pa.null()
        if name != "keys" and not (_is_list(kind) and fits(kind.value_type)):
            raise ValueError(
                f"{path} lacks the {name!r} that it was exported with; export it again, or take "
                "the vectors alone with --vector-column"
            )


def _sections(
    batch: pa.RecordBatch, locations: RowLocations, with_status: bool
) -> Iterator[tuple[Content, pa.RecordBatch, RowLocations]]:
    if not with_status:
        yield "rows", batch, locations
        return
    contents: tuple[Content, ...] = ("rows", "waiting")
    known = pa.array([parquet.STATUSES[content] for content in contents])
    codes = np.asarray(pc.index_in(batch[parquet.STATUS].cast(pa.string()), known).fill_null(-1))
    _refuse_any(codes < 0, locations, "its status is neither 'row' nor 'waiting'")
    for code, content in enumerate(contents):
        if (chosen := codes == code).any():
            yield content, batch.filter(pa.array(chosen)), locations[chosen]


def _read_file(
    path: AnyPath,
    local: Path,
    note: Note,
    name: str,
    key_column: str | IdColumn | None,
    vector_column: str | None,
) -> Iterator[Block]:
    options = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}
    with pq.ParquetFile(local, **options) as file:
        schema = file.schema_arrow
        if parquet.CODES in schema.names and not vector_column and parquet.is_export(local):
            raise ValueError(
                f"{path} was exported as int8 or int4, which no checkpoint holds; export it with "
                "a --dtype of floats, or with none"
            )
        if isinstance(key_column, IdColumn):
            sources = {"keys": _column(path, schema, "id", key_column.name)}
        else:
            sources = {"keys": _column(path, schema, "key", key_column)}
        sources["vector"] = _column(path, schema, "vector", vector_column)
        table = None if vector_column else parquet.described_table(path, schema)
        extras = schema.names if table else ()
        if table:
            _check_export(path, schema, table)
        elif not (table := _foreign_table(path, file, name, sources["vector"])):
            return
        usage, with_status = "usage" in extras, parquet.STATUS in extras
        layout = layout_of(table, "rows", usage)
        used = [sources.get(column, column) for column in layout] + [parquet.STATUS] * with_status
        if others := [column for column in schema.names if column not in used]:
            note(f"left out the columns {others}")
        if schema.field(sources["vector"]).type.value_type == pa.float64():
            note("rounded float64 to float32")
        where, start = f"{path}, row", 0
        if not file.metadata.num_rows:
            yield Block(table, {"keys": torch.arange(0)}, RowLocations(where, np.arange(0)))
        for batch in file.iter_batches(rows_in_a_piece(layout), columns=used):
            numbers = np.arange(start, start := start + len(batch))
            if isinstance(key_column, IdColumn):
                batch = _with_keys(batch, key_column, RowLocations(where, numbers))
            for content, rows, locations in _sections(
                batch, RowLocations(where, numbers), with_status
            ):
                # Rows have none if it is there for the waiting keys alone.
                has_usage = usage and rows["usage"].null_count < len(rows)
                if content == "waiting" and not usage:
                    raise ValueError(
                        f"{locations(0)}: a waiting key has no 'usage'; remove the row"
                    )
                columns = {
                    column: _cells(
                        sources.get(column, column),
                        rows[sources.get(column, column)],
                        shape,
                        locations,
                    )
                    for column, shape in layout_of(table, content, has_usage).items()
                }
                yield Block(table, columns, locations, content)


@contextlib.contextmanager
def _as_parquet(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ValueError(
            f"{path} cannot be read as Parquet ({str(error)!r:.200}); write or copy it again"
        ) from None


def read_parquet(
    files: Sequence[AnyPath],
    note: Note,
    *,
    default_name: str,
    name: str | None = None,
    key_column: str | None = None,
    id_column: IdColumn | None = None,
    vector_column: str | None = None,
) -> Iterator[Block]:
    """Files that do not name their table are pieces of one."""
    if key_column is not None and id_column is not None:
        raise ValueError("give either --key-column or --id-column, and not both")
    first = None
    for path in files:
        with on_disk(path) as local, _as_parquet(path):
            for block in _read_file(
                path, local, note, default_name, id_column or key_column, vector_column
            ):
                first = first or block.table.name
                if name is None:
                    yield block
                elif block.table.name == first:
                    yield dataclasses.replace(
                        block, table=dataclasses.replace(block.table, name=name)
                    )
                else:
                    raise ValueError(
                        f"--name cannot name both {first!r} and {block.table.name!r}; give one file"
                    )
