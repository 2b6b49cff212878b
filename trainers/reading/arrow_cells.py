"""Turns Arrow's arrays into cells, so that their values give the keys that they would as text."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..paths import AnyPath
from . import _reader
from .cells import Cells, Column
from .errors import DataError, quote, require_distinct
from .files import File
from .formats import Options, column_name

# Python does some work for each column of a block.
_BLOCK_VALUES = 1 << 20
MOST_BLOCK_ROWS = 1 << 15
_PANDAS_INDEX = "__index_level_"
# The types that are read as they are, by their ids, which are far quicker to look up.
_FLAT = {
    pa.int64().id: np.int64,
    pa.uint64().id: np.uint64,
    pa.float64().id: np.float64,
    pa.float32().id: np.float32,
    pa.string().id: None,
}
_BINARY = {kind.id for kind in (pa.binary(), pa.large_binary(), pa.binary(1))}
_VIEWS = {pa.string_view().id: pa.string(), pa.binary_view().id: pa.binary()}
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def stored_names(path: AnyPath, schema: pa.Schema) -> dict[str, str]:
    """Returns each column's name in the file, by its `column_name`."""
    stored = [name for name in schema.names if not name.startswith(_PANDAS_INDEX)]
    require_distinct(path, None, map(column_name, stored))
    return {column_name(name): name for name in stored if column_name(name)}


def wanted_names(stored: dict[str, str], wanted: Container[str] | None) -> list[str]:
    """Returns those of the `stored_names` that are to be read."""
    return [own for name, own in stored.items() if wanted is None or name in wanted]


@contextmanager
def reading(file: File, format_name: str, columns: int = 1) -> Iterator[pa.NativeFile]:
    """As `file.opened`, for a block in which pyarrow reads the file, which must be whole."""
    with file.opened(columns) as source:
        try:
            yield source
        except (OSError, UnicodeError, pa.ArrowException) as error:
            problem = f"the file is damaged, cut short or not {format_name} ({error})"
            raise DataError(file.path, None, problem) from error


def block_rows(columns: int, rows: int, size: int) -> int:
    """Returns the rows of a block, for a table in which that many rows take `size` bytes."""
    values = max(columns, size // max(4 * rows, 1), 1)
    return int(np.clip(_BLOCK_VALUES // values, 1, MOST_BLOCK_ROWS))


@dataclass(frozen=True)
class ArrowBlock:
    """A `Block` of equally long `pieces`, each with some of the columns, from row `first` on."""

    path: AnyPath
    pieces: list[pa.RecordBatch]
    first: int
    file_size: int
    options: Options

    def __len__(self) -> int:
        return len(self.pieces[0])

    def checksum(self) -> int:
        return self.file_size % 2**32 ^ len(self)

    def parse(self, rows: slice) -> Cells:
        chosen = np.arange(len(self))[rows]
        cells = Cells(self.path, self.first + chosen, {}, unit="row")
        for piece in self.pieces:
            add_columns(
                cells, zip(piece.schema.names, piece.columns, strict=True), chosen, self.options
            )
        return cells


def add_columns(
    cells: Cells,
    arrays: Iterable[tuple[str, pa.Array]],
    chosen: NDArray[np.int64],
    options: Options,
) -> None:
    """Gives `cells` the `chosen` rows of each array."""
    for name, array in arrays:
        try:
            column = column_of(array, chosen, options.keeps_bytes)
        except (pa.ArrowException, _reader.Fault) as error:
            problem = (
                f"column {quote(name)} is of type {array.type}, which cannot be read as ids or "
                f"numbers; pass it to --ignore ({error})"
            )
            raise DataError(cells.path, None, problem) from error
        if options.decimal:
            column = column._replace(decimal=options.decimal)
        cells.columns[column_name(name)] = column


def column_of(
    array: pa.Array, chosen: NDArray[np.int64] | None = None, keeps_bytes: bool = False
) -> Column:
    """Returns the `chosen` rows, or all."""
    array = _without_views(array)
    kind, types = array.type, pa.types

    def take(plain: pa.Array) -> pa.Array:
        return plain if chosen is None or len(chosen) == len(plain) else plain.take(chosen)

    if kind.id in _FLAT:
        return _flat(take(array))
    if isinstance(kind, _LISTS):
        if types.is_nested(kind.value_type):
            raise pa.ArrowNotImplementedError("a list may hold only plain values")
        bounds = np.zeros(len(array) + 1, np.int32)
        np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy(), out=bounds[1:])
        items = None
        if chosen is not None and len(chosen) < len(array):
            places = take(pa.ListArray.from_arrays(bounds, np.arange(bounds[-1])))
            bounds, items = places.offsets.to_numpy(), places.flatten().to_numpy()
        return column_of(array.flatten(), items, keeps_bytes)._replace(bounds=bounds)
    if types.is_dictionary(kind):
        values = _without_views(array.dictionary)
        return column_of(values.take(take(array.indices)), None, keeps_bytes)
    if isinstance(array, pa.ExtensionArray):
        return column_of(array.storage, chosen, keeps_bytes)
    if types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind):
        return _flat(take(array.cast(pa.int64())))
    if types.is_float16(kind):
        return _flat(take(array.cast(pa.float32())))
    if kind.id in _BINARY:
        if keeps_bytes:
            return _flat(take(array.cast(pa.binary())))
        column = _flat(array.cast(pa.binary()))
        spans, text = _reader.spell_binary(column, len(array))
        return Column(spans if chosen is None else spans[chosen], text)
    texts = take(array.cast(pa.string()))
    if types.is_time(kind):  # A whole second is written without its fraction.
        texts = pc.replace_substring_regex(texts, r"\.0+$", "")
    return _flat(texts)


def _without_views(array: pa.Array) -> pa.Array:
    """pyarrow cannot take rows of views, and before version 18 it cannot cast them either."""
    if (plain := _VIEWS.get(array.type.id)) is None:
        return array
    try:
        return array.cast(plain)
    except pa.ArrowNotImplementedError:
        return pa.array(array.to_pylist(), plain)


def _flat(array: pa.Array) -> Column:
    bitmap, *buffers = (np.frombuffer(buffer or b"", np.uint8) for buffer in array.buffers())
    valid, start, count = bitmap if array.null_count else None, array.offset, len(array)
    if (dtype := _FLAT.get(array.type.id)) is not None:
        items: NDArray[Any] = np.frombuffer(buffers[0], dtype, start + count)[start:]
        return Column(items, valid=valid, first_bit=start)
    # Each text ends where the next begins.
    spans = np.ndarray((count, 2), np.int32, buffers[0], 4 * start, (4, 4))
    return Column(spans, buffers[1], valid=valid, first_bit=start)
