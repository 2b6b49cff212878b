"""Compares the files that come after the first training file with what the model knows."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from ..reading.blocks import FileSequence
from ..reading.cells import Cells
from ..reading.errors import DataError, quote, quote_names
from ..reading.formats import Format
from ..reading.schema import ONLY_WHOLE, Form, Schema
from .changes import MOST_CHANCE, changes
from .compared import Compared, Known
from .excerpt import Excerpt
from .forms import first_excerpt
from .misplaced import misplaced

# The files share these rows, within the bounds for each, so that many small ones stay quick.
_ROWS_OF_ALL = 400_000
_FEWEST_ROWS, _MOST_ROWS = 2048, 100_000
_UNIT = re.compile(r"\W+|[(\[].*[)\]]")


def check_accepted(
    schema: Schema, accepted: Collection[str], option: str = "--accept-changed"
) -> None:
    """Raises unless that option names columns that the model reads."""
    for name in accepted:
        if name not in schema.inputs:
            raise ValueError(
                f"the model reads no column {quote(name)}; give {option} one of "
                f"{quote_names(schema.inputs)}"
            )


def known_in_first_file(series: FileSequence, schema: Schema) -> Known:
    """Stands in for the tables of a model that has yet to be trained."""
    columns = first_excerpt(series, schema, _MOST_ROWS, counted=False).columns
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
    checked = [name for name in schema.inputs if name not in accepted]
    for file in files:
        with reading():
            first, *last = Excerpt.of_both_ends(file, schema, rows)
        if first.format is Format.JSONL:
            for name in filter(lambda name: name not in first.columns, checked):
                _check_absence(first, name, schema.forms.get(name))
        _check_units(first, schema, checked)
        for excerpt in first, *last:
            _check_forms(excerpt, schema, known, checked)


def check_cells(
    parts: Sequence[Cells], schema: Schema, known: Known, checked: list[str], start: int = 0
) -> None:
    """Does the same for columns in memory, from row `start` on. Each is in one of the `parts`."""
    excerpt = Excerpt(parts[0].path, schema.format)
    for cells in parts:
        excerpt.add(cells, schema, start)
    _check_forms(excerpt, schema, known, checked)


def _check_forms(excerpt: Excerpt, schema: Schema, known: Known, checked: list[str]) -> None:
    """Makes the same calls of `known` for the same file, so ranks may answer them together."""
    columns = {
        each.column: Compared(each, excerpt.columns[each.column].ids, schema, known)
        for each in schema.features
        if each.has_ids and each.column in excerpt.columns
    }
    found = dict(misplaced(columns))
    for name in filter(columns.__contains__, checked):
        if change := found.get(name) or next(changes(columns[name]), None):
            problem = (
                f"column {quote(name)} has changed its form: it holds {quote(change.id)}, "
                f"{change.why}; write it as in training, or pass it to --accept-changed"
            )
            raise excerpt.error(name, change.id, problem)


def _check_absence(excerpt: Excerpt, name: str, form: Form | None) -> None:
    """A line of JSON may leave a key out, as some did in training. It may not be renamed."""
    blank = 0 if form is None else max(1 - form.get("values", 0) / form["rows"], 0)
    if excerpt.rows and blank**excerpt.rows < MOST_CHANCE:
        problem = (
            f"the file lacks {quote(name)}, which the model reads; give its lines that key, with "
            "null for no value, or pass it to --accept-changed"
        )
        raise DataError(excerpt.path, None, problem)


def _check_units(excerpt: Excerpt, schema: Schema, checked: list[str]) -> None:
    """Without its label, a second line of the header would pass for a row, and shift the others."""
    first_row = [
        (name, text)
        for name, column in excerpt.columns.items()
        for text, line in column.ids.items()
        if line == excerpt.first_line
    ]
    if all(_UNIT.fullmatch(text) for _, text in first_row):
        for name, text in first_row:
            if name in checked and ONLY_WHOLE in schema.forms.get(name, ()):
                problem = (
                    f"column {quote(name)} holds {quote(text)}, in what looks like a row of units "
                    "below the header; remove it, or pass the column to --accept-changed"
                )
                raise excerpt.error(name, text, problem)
