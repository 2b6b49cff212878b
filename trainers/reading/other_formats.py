"""Refuses the formats that are not read, each by its own name."""

import re
from collections.abc import Iterable

from ..paths import AnyPath
from ..threads import map_requests
from .errors import DataError

_UNPACK = "unpack it"
_CONVERT = "convert it to Parquet or CSV"
_AS_IT_IS = "give it uncompressed, and without --format"
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
# How each starts, once it is decompressed. Where a header could start alike, a NUL must follow.
_SIGNATURES = {
    rb"PAR1": f"a Parquet file; {_AS_IT_IS}",
    rb"ARROW1\0|\xff\xff\xff\xff": f"an Arrow file; {_AS_IT_IS}",
    rb"FEA1.*\0": "Feather of version 1; write it again, as version 2 or as Parquet",
    rb"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    rb".{257}ustar(?:\0|  \0)": f"a tar archive; {_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c": f"a 7z archive; {_UNPACK}",
    rb"Rar!\x1a\x07": f"a RAR archive; {_UNPACK}",
    rb"\xfd7zXZ": f"compressed with xz; {_UNPACK}, or use gzip or zstd",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4; {_UNPACK}, or use gzip or zstd",
    rb"\xff\x06\0\0sNaPpY": f"compressed with Snappy; {_UNPACK}, or use gzip or zstd",
    rb"\x1f\x8b": f"compressed twice; {_UNPACK} once",
    rb"Obj\x01": f"an Avro file; {_CONVERT}",
    rb"ORC.*\0": f"an ORC file; {_CONVERT}",
    rb"SEQ[\x04-\x06]": f"a Hadoop SequenceFile; {_CONVERT}",
    rb"SQLite format 3\0": "an SQLite database; export a table as CSV",
    rb".{8}DUCK.\0": "a DuckDB database; export a table as Parquet",
    rb"\x93NUMPY": f"a NumPy array; {_CONVERT}",
    rb"\x89HDF": f"an HDF5 file; {_CONVERT}",
    rb"\x80[\x02-\x05]": f"a Python pickle; {_CONVERT}",
    rb"RDX[23]\n|X\n\0\0\0": f"a file of R's data; {_CONVERT}",
    rb"%PDF-": "a PDF document; export the table as CSV",
    rb".{8}\{\".*\"data_offsets\"": f"a safetensors file; {_CONVERT}",
    # It has no mark, but starts with a record's length in 8 bytes.
    rb"(?!\0{4}).{3}\0{5}(?!\0{4}).{4}": f"a TFRecord file; {_CONVERT}",
    _TEXT + rb"(?i:<\?xml|<!doctype html|<html)": f"XML or HTML; {_CONVERT}",
    _TEXT + rb"(?:\[\s*[{\[]\s*[\"\d]|\{[ \t]*[\r\n])": (
        "one JSON document; write it as JSON Lines, with one object on each line"
    ),
    _TEXT + rb"(?:%[^\n]*\n\s*)*(?i:@relation\s)": f"Weka's ARFF; {_CONVERT}",
    rb"%%MatrixMarket": f"a Matrix Market file; {_CONVERT}",
    _TEXT + rb"\|[^\n]*\n\|[ :]*---": "a Markdown table; save it as CSV",
    rb"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
_SIGNED_BYTES = 1024
# A label and perhaps a weight and a tag, and then a namespace, or a bare bar and weighted features.
_VOWPAL_WABBIT = re.compile(
    r"(?:[-+0-9.:,]++\s++)*+(?:'[^\s|]*+\s*+)?\|[^\s|,;]++\s++[^\s|]"
    r"|[-+0-9.\s]*+\w*+\|(?:[a-zA-Z_][^\s|]*+)?(?:\s++[^\s:|]++)*?\s++[^\s:|]++:[-+.]?[0-9]"
)
# Each keeps, beside its Parquet files, the list of those that still count.
_TABLE_LOGS = {
    "_delta_log": "a Delta Lake",
    ".hoodie": "an Apache Hudi",
    "metadata": "an Apache Iceberg",
}


def refuse_by_signature(path: AnyPath, head: bytes) -> None:
    """Raises if a file that is to be read as text starts as another format does."""
    for signature, advice in _SIGNATURES.items():
        if re.match(signature, head[:_SIGNED_BYTES], re.DOTALL):
            raise DataError(path, None, f"this is {advice}")


def refuse_vowpal_wabbit(path: AnyPath, lines: dict[int, str]) -> None:
    """Its bars would pass for delimiters."""
    if 2 * sum(bool(_VOWPAL_WABBIT.match(line)) for line in lines.values()) > len(lines):
        problem = (
            "this is Vowpal Wabbit's format; convert it to libsvm, libffm or CSV, or give "
            "--format csv if its bars part columns"
        )
        raise DataError(path, None, problem)


def refuse_versioned_tables(folders: Iterable[AnyPath]) -> None:
    """Raises if a folder is, or is part of, a table that also keeps deleted and replaced rows."""
    suspects: dict[AnyPath, None] = {}
    for folder in dict.fromkeys(folders):
        suspects[folder := folder.absolute()] = None
        while "=" in folder.name or folder.name in ("data", "metadata"):
            suspects[folder := folder.parent] = None
    for folder, kind in zip(suspects, map_requests(_kind_of_table, suspects), strict=True):
        if kind:
            problem = (
                f"this is {kind} table, whose files also hold deleted and replaced rows; export "
                "its present rows as Parquet, into another folder"
            )
            raise DataError(folder, None, problem)


def _kind_of_table(folder: AnyPath) -> str | None:
    try:
        for entry in folder.glob("[._m]*"):
            is_log = entry.name != "metadata" or any(entry.glob("*.metadata.json"))
            if entry.name in _TABLE_LOGS and is_log:
                return _TABLE_LOGS[entry.name]
    except OSError as error:
        if "ACCESS_DENIED" not in str(error):  # A user may read an object, and not list its folder.
            raise
    return None
