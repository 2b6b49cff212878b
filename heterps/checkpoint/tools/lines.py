"""Text files of numbers, plain or gzipped, a block of lines at a time."""

import bisect
import gzip
import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from heterps.checkpoint.tools.chain import Integers
from heterps.checkpoint.tools.downloads import first_bytes, on_disk
from heterps.checkpoint.tools.formatting import KEY_FORMS
from heterps.checkpoint.tools.importing import RowLocations
from heterps.paths import AnyPath

BLOCK_CHARACTERS = 2**23


class Lines:
    """Lines that are not blank, each split at white space into `lengths` fields."""

    def __init__(self, fields: pa.ListArray, locations: RowLocations) -> None:
        self._fields, self.locations = fields.flatten(), locations
        self.starts: Integers = fields.offsets.to_numpy()[:-1].astype(np.int64)
        self.lengths: Integers = fields.value_lengths().to_numpy().astype(np.int64)

    def _cast(self, cells: pa.Array, kind: pa.DataType) -> NDArray[np.generic] | int:
        """The cells' values, or the place of the first that has none."""

        def fails(last: int) -> bool:
            try:
                cells[: last + 1].cast(kind)
            except pa.ArrowInvalid:
                return True
            return False

        try:
            return np.asarray(cells.cast(kind))
        except pa.ArrowInvalid:
            return bisect.bisect_left(range(len(cells)), True, key=fails)

    def _refuse(self, field: int, problem: str) -> ValueError:
        line = int(self.starts.searchsorted(field, "right")) - 1
        return ValueError(f"{self.locations(line)}: {self._fields[field].as_py()!r:.40} {problem}")

    def keys(self) -> Integers:
        """Each line's first field."""
        cells = self._fields.take(self.starts)
        negative = np.asarray(pc.starts_with(cells, "-"))
        keys = np.empty(len(cells), np.int64)
        for chosen, kind in ((~negative, pa.uint64()), (negative, pa.int64())):
            if isinstance(values := self._cast(cells.filter(pa.array(chosen)), kind), int):
                problem = f"is not a key; start each line with {KEY_FORMS}, and then a space"
                raise self._refuse(int(self.starts[chosen][values]), problem)
            keys[chosen] = values.view(np.int64)
        return keys

    def numbers(self) -> NDArray[np.float64]:
        """All lines' fields in a row, with 0 for each key."""
        is_key = np.zeros(len(self._fields), bool)
        is_key[self.starts] = True
        values = self._cast(pc.if_else(is_key, "0", self._fields), pa.float64())
        if isinstance(values, int):
            raise self._refuse(values, "is not a number; write it as 0.25 or 1e-05")
        if not (finite := np.isfinite(values)).all():
            raise self._refuse(int(finite.argmin()), "is not finite; correct or remove the row")
        return values.view(np.float64)


def read_lines(path: AnyPath) -> Iterator[Lines]:
    opener = gzip.open if first_bytes(path, 2) == b"\x1f\x8b" else open
    first = 1
    try:
        with on_disk(path) as local, opener(local, "rt", encoding="utf-8-sig") as text:
            while block := text.read(BLOCK_CHARACTERS) + text.readline():
                lines = pc.split_pattern(pa.array([block.removesuffix("\n")]), "\n").flatten()
                lines = pc.utf8_trim_whitespace(lines)
                if len(kept := np.flatnonzero(pc.binary_length(lines))):
                    fields = pc.utf8_split_whitespace(lines.take(kept))
                    yield Lines(fields, RowLocations(f"{path}, line", first + kept))
                first += len(lines)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8, plain or gzipped; convert it") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged or cut short ({error}); copy it again") from None
