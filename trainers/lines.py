"""Reads a text file in blocks of whole lines, whatever its compression, BOM and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .cells import DataError

MAX_LINE_BYTES = 1 << 20
# Large enough that the Python work for each block and column is lost in pyarrow's.
BLOCK_CHARACTERS = 8 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PAR1": "a Parquet file",
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
}
# Spreadsheets save an empty row as its delimiters.
_BLANK_LINE_CHARACTERS = ' \t,;|"\x1a'


def read_lines(path: Path) -> Iterator[tuple[pa.Array, NDArray[np.int64]]]:
    """Yields blocks of the lines that are not blank, each with its lines' numbers from 1.

    The file is read once from start to end, so it may be a pipe.
    """
    first_line = 1
    with path.open("rb") as file:
        try:
            text = _open_text(path, file)
            while block := text.read(BLOCK_CHARACTERS):
                block += text.readline(MAX_LINE_BYTES + 1)
                lines = _split(path, first_line, block.removesuffix("\n"))
                content = pc.binary_length(pc.ascii_ltrim(lines, _BLANK_LINE_CHARACTERS))
                kept = np.flatnonzero(content.to_numpy())
                if len(kept):
                    yield lines.take(kept), first_line + kept
                first_line += len(lines)
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:
            raise DataError(path, None, f"the file is damaged or cut short ({error})") from error


def _open_text(path: Path, file: io.BufferedReader) -> io.TextIOWrapper:
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    head = stream.peek(8)
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DataError(path, None, f"this is {name}; save it as CSV, plain or gzipped")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(stream, encoding="utf-16")
    # Bad bytes pass through as surrogates, for `_split` to report with their line.
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _split(path: Path, first_line: int, block: str) -> pa.Array:
    def not_text(position: int, found: str) -> DataError:
        line = first_line + block.count("\n", 0, position)
        return DataError(path, line, f"found {found}; save the file as UTF-8 text")

    try:
        data = block.encode()
    except UnicodeEncodeError as error:
        raise not_text(error.start, "a byte that is not UTF-8") from None
    if "\0" in block:
        raise not_text(block.index("\0"), "a NUL byte")

    lines = pc.split_pattern(pa.array([data], pa.string()), "\n").flatten()
    too_long = np.flatnonzero(pc.binary_length(lines).to_numpy() > MAX_LINE_BYTES)
    if len(too_long):
        problem = f"the line is longer than {MAX_LINE_BYTES:,} bytes; put one row on each line"
        raise DataError(path, first_line + int(too_long[0]), problem)
    return lines
