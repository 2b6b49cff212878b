"""Compares the files that come after the first training file with what the model knows."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from ..reading.blocks import FileSequence
from ..reading.errors import quote, quote_names
from ..reading.schema import Schema
from .changes import Known, refuse_changes
from .excerpt import Excerpt
from .forms import first_excerpt

# The files share these rows, within the bounds for each, so that many small ones stay quick.
_ROWS_OF_ALL = 400_000
_FEWEST_ROWS, _MOST_ROWS = 2048, 100_000


def check_accepted(schema: Schema, accepted: Collection[str]) -> None:
    """Raises unless `--accept-changed` names columns that the model reads."""
    for name in accepted:
        if name not in schema.inputs:
            raise ValueError(
                f"the model reads no column {quote(name)}; give --accept-changed one of "
                f"{quote_names(schema.inputs)}"
            )


def known_in_first_file(series: FileSequence, schema: Schema) -> Known:
    """Stands in for the tables of a model that has yet to be trained."""
    columns = first_excerpt(series, schema, _MOST_ROWS).columns
    seen = {name: np.unique(np.concatenate(of.keys)) for name, of in columns.items() if of.keys}

    def known(name: str, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        own = seen.get(name, keys[:0])
        return own.searchsorted(keys, "right") > own.searchsorted(keys)

    return known


def check_files(
    files: Sequence[FileSequence],
    schema: Schema,
    known: Known,
    accepted: Collection[str],
    reading: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Raises `DataError` for the first column that has changed its form.

    Each file is read within `reading`, and `known` is asked outside it.
    """
    rows = int(np.clip(_ROWS_OF_ALL // max(len(files), 1), _FEWEST_ROWS, _MOST_ROWS))
    for file in files:
        with reading():
            excerpt = Excerpt.read(file, schema, rows)
        refuse_changes(excerpt, schema, known, accepted)
