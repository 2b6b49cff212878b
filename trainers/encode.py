"""Turns text cells into labels and keys, as a schema says, and refuses what it cannot trust."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .cells import Cells, DataError, quote_names
from .clicklog import Bags, ClickLog
from .keys import bucket_keys, id_keys
from .schema import Feature, Kind, Schema, parse_numbers

# Numbers as a spreadsheet displays them. Hashing one would quietly part it from its plain form.
_FORMATTED_NUMBER = (
    r"^[+-]?(?:"
    r"[0-9](?:[.,][0-9]+)?[eE]\+[0-9]+"  # 1.23E+18
    r"|[0-9]*,[0-9]+"  # 3,9 and 1,234
    r"|[0-9]{1,3}(?:[,. '\x{2019}\x{a0}\x{202f}][0-9]{3})+[.,][0-9]+"  # 1,234.5 and 1.234.567
    r"|[0-9]{1,3}(?:[ '\x{2019}\x{a0}\x{202f}][0-9]{3})+"  # 1 234
    r")$"
)


def encode(cells: Cells, schema: Schema) -> ClickLog:
    """Returns one sample for each row. Columns are found by name, and others are left alone."""
    if absent := [name for name in schema.columns if name not in cells.columns]:
        problem = f"the header lacks {quote_names(absent)}, which the model reads"
        raise DataError(cells.path, None, problem)
    labels = _labels(cells, schema.label)
    columns = {feature.name: _ENCODERS[feature.kind](cells, feature) for feature in schema.features}
    return ClickLog.from_columns(labels, columns)


def _labels(cells: Cells, name: str) -> NDArray[np.float32]:
    texts = pc.ascii_lower(cells.columns[name])
    numbers = parse_numbers(texts)
    clicked = (numbers == 1) | _matches(texts, "^true$")
    skipped = (numbers == 0) | _matches(texts, "^false$")
    _refuse(cells, name, ~(clicked | skipped), "but a label must be 0 or 1 (or false or true)")
    return np.asarray(clicked, np.float32)


def _ids(cells: Cells, feature: Feature) -> Bags:
    texts = cells.columns[feature.name]
    if not feature.declared:
        problem = (
            "which looks like a number that a spreadsheet has rounded or formatted; write it in "
            "plain digits, with a point for decimals, or pass the column to --id to hash it as text"
        )
        _refuse(cells, feature.name, _matches(texts, _FORMATTED_NUMBER), problem)
    return Bags(_keys(texts.drop_null()), _present(texts).astype(np.int32))


def _lists(cells: Cells, feature: Feature) -> Bags:
    lists = pc.split_pattern(cells.columns[feature.name].fill_null(""), feature.separator)
    items = pc.utf8_trim_whitespace(lists.flatten())
    filled = pc.not_equal(items, "")
    rows = pc.list_parent_indices(lists).filter(filled).to_numpy()
    lengths = np.bincount(rows, minlength=len(cells)).astype(np.int32)
    return Bags(_keys(items.filter(filled)), lengths)


def _numbers(cells: Cells, feature: Feature) -> Bags:
    texts = cells.columns[feature.name]
    numbers, present = parse_numbers(texts), _present(texts)
    problem = "which is not a finite number written like -1234.5; correct it, or use --id"
    _refuse(cells, feature.name, present & ~np.isfinite(numbers), problem)
    return Bags(bucket_keys(numbers[present]), present.astype(np.int32))


def _counts(cells: Cells, feature: Feature) -> Bags:
    grouped = _matches(cells.columns[feature.name], r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$")
    problem = (
        "where a point may separate thousands; write counts in plain digits, or pass the column "
        "to --number to read it as a decimal"
    )
    _refuse(cells, feature.name, grouped, problem)
    return _numbers(cells, feature)


_ENCODERS = {Kind.ID: _ids, Kind.LIST: _lists, Kind.NUMBER: _numbers, Kind.COUNT: _counts}


def _keys(texts: pa.Array) -> NDArray[np.int64]:
    """Ids repeat a great deal, so each distinct one is parsed once."""
    coded = texts.dictionary_encode()
    return id_keys(coded.dictionary).take(np.asarray(coded.indices))


def _present(texts: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(texts.is_valid())


def _matches(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def _refuse(cells: Cells, column: str, bad: NDArray[np.bool_], problem: str) -> None:
    if bad.any():
        raise cells.error(int(bad.argmax()), column, problem)
