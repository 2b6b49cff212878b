"""Turns a file's bytes into UTF-8."""

import codecs
import io
import re

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .errors import DataError
from .files import File

LINE_END = re.compile(rb"\r\n?|\n")
_ASCII = bytes(range(0x80))

# UTF-32's first mark starts as UTF-16's does.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Utf8:
    """A stream without its byte-order mark, and in UTF-8 if its encoding is known."""

    def __init__(self, file: File, raw: io.RawIOBase, encoding: str | None) -> None:
        self._file, self._raw = file, raw
        self._head = bytes(raw.read(4) or b"")
        if self._head == b"PAR1":
            problem = "this is a Parquet file; give it uncompressed, and without --format"
            raise DataError(file.path, None, problem)
        self._encoding = encoding or _encoding_of(self._head)
        self._decoder = None
        if self._encoding in ("utf-8", "utf-8-sig"):
            self._head = self._head.removeprefix(codecs.BOM_UTF8)
        else:
            self._decoder = codecs.getincrementaldecoder(self._encoding)()

    def read_after(
        self, left: NDArray[np.uint8], line: int, size: int
    ) -> tuple[NDArray[np.uint8], bool]:
        """Returns `left`, which starts at `line`, with more after it; and whether that is all."""
        head, self._head = self._head, b""
        if self._decoder is None:
            kept = len(left) + len(head)
            data = np.empty(kept + max(size, kept), np.uint8)
            data[: len(left)], data[len(left) : kept] = left, np.frombuffer(head, np.uint8)
            count = self._raw.readinto(data[kept:].data) or 0
            return data[: kept + count], not count
        more = self._raw.read(max(size, len(left))) or b""
        try:
            text = self._decoder.decode(head + more, final=not more)
            text = text.removeprefix("\ufeff") if head else text
            return np.frombuffer(left.tobytes() + text.encode(), np.uint8), not more
        except UnicodeError as error:
            problem = (
                f"the text from here on is not all {self._encoding} ({error}); save the file as "
                "UTF-8, or give another --encoding"
            )
            raise DataError(self._file.path, line, problem) from None


def _encoding_of(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    zeros = [byte == 0 for byte in head]
    if zeros in ([False, True] * 2, [True, False] * 2):  # Two ASCII characters with no mark.
        return "utf-16-be" if zeros[0] else "utf-16-le"
    return "utf-8"


class EncodingDetector:
    """Whether a file is in UTF-8 or in Windows-1252. Its first text past ASCII decides.

    Text that is partly UTF-8 is damaged or joined from two files, and is not Windows-1252.
    """

    def __init__(self, file: File, may_be_windows: bool) -> None:
        self._file, self._may_be_windows, self._is_windows = file, may_be_windows, False

    def converted(self, data: NDArray[np.uint8], line: int) -> bytes | None:
        """Returns whole lines, which start at `line`, in UTF-8; or None if they are in it."""
        if not self._is_windows and _is_utf8(data):
            self._may_be_windows = self._may_be_windows and int(data.max()) < 0x80
            return None
        text = data.tobytes()
        in_utf8 = text.decode(errors="ignore").encode().translate(None, _ASCII).decode()
        if in_utf8 and self._is_windows:
            raise self._mixed_encoding_error(text, text.index(in_utf8[0].encode()), line)
        self._is_windows = self._may_be_windows and not in_utf8
        try:
            return text.decode("cp1252" if self._is_windows else "utf-8").encode()
        except UnicodeDecodeError as error:
            raise self._mixed_encoding_error(text, error.start, line) from None

    def _mixed_encoding_error(self, text: bytes, place: int, line: int) -> DataError:
        problem = (
            f"found the byte {text[place]:#x}, which does not fit the encoding of the rest; "
            "save the file as UTF-8, or give --encoding"
        )
        return DataError(self._file.path, line + _count_lines(text[:place]), problem)


def _count_lines(data: bytes) -> int:
    return len(LINE_END.findall(data))


def _is_utf8(data: NDArray[np.uint8]) -> bool:
    """Unlike bytes.decode, pyarrow lets other threads run."""
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int32)), pa.py_buffer(data)]
    try:
        pa.Array.from_buffers(pa.string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
