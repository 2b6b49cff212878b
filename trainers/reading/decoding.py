"""Turns a file's bytes into UTF-8, a block at a time."""

import codecs
import io
import re

import charset_normalizer
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..paths import AnyPath
from .errors import DataError

LINE_END = re.compile(rb"\r\n?|\n")

# A file's start shows the wide encodings. The narrow ones are alike up to the first accent.
_WIDE = ["utf_32", "utf_16"]
_WIDE_UNMARKED = ["utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be"]
_NARROW = ["utf_8", "cp1252"]
# Samples and blocks must not end within a character.
_WIDE_SAMPLE = re.compile(rb"(?:....){0,256}(?<![\xd8-\xdb])(?<![\xd8-\xdb].)", re.DOTALL)
_NARROW_SAMPLE = re.compile(rb"[\x80-\xff][^\r\n]*")
_OPEN_CHARACTER = re.compile(rb"(?:[\xc0-\xff][\x80-\xbf]*)?\Z")
_UTF8_CHARACTER = re.compile("[^\0-\x7f\udc80-\udcff]")


def _detect(sample: re.Match[bytes] | None, candidates: list[str]) -> str | None:
    """Ids are not prose, so nothing is ruled out for looking odd, and valid UTF-8 is UTF-8."""
    matches = charset_normalizer.from_bytes(
        sample[0] if sample else b"", cp_isolation=candidates, threshold=np.inf
    )
    names = [match.encoding for match in matches if match.encoding in candidates]
    return codecs.lookup("utf_8" if "utf_8" in names else names[0]).name if names else None


class Utf8Stream:
    """A file's text in UTF-8, without its byte-order mark. It refuses a file of two encodings."""

    def __init__(self, path: AnyPath, raw: io.BufferedReader, encoding: str | None) -> None:
        self._path, self._raw, self._is_given = path, raw, encoding is not None
        head = raw.peek()
        wide = _WIDE + _WIDE_UNMARKED * (0 in head[:4])
        self._encoding = encoding or _detect(_WIDE_SAMPLE.match(head), wide)
        self._held, self._is_at_start = b"", True
        self._decoder = None
        if self._encoding not in (None, "utf-8", "utf-8-sig"):
            self._decoder = codecs.getincrementaldecoder(self._encoding)()
        elif head.startswith(codecs.BOM_UTF8):
            raw.read(len(codecs.BOM_UTF8))

    def read_after(
        self, left: NDArray[np.uint8], line: int, size: int
    ) -> tuple[NDArray[np.uint8], bool]:
        """Returns `left`, which starts at `line`, with more after it; and whether that is all."""
        kept = len(left) + len(self._held)
        data = np.empty(kept + max(size, kept), np.uint8)
        data[: len(left)], data[len(left) : kept] = left, np.frombuffer(self._held, np.uint8)
        count = self._raw.readinto(data[kept:].data)
        new, is_last = data[len(left) : kept + count], not count
        try:
            if self._decoder is not None:
                text = self._decoder.decode(new.tobytes(), final=is_last)
                if text and self._is_at_start:
                    text, self._is_at_start = text.removeprefix("\ufeff"), False
            else:
                self._held = b"" if is_last else _OPEN_CHARACTER.findall(new[-3:].tobytes())[0]
                new = new[: len(new) - len(self._held)]
                if (converted := self._convert_narrow(new)) is None:
                    return data[: len(left) + len(new)], is_last
                text = converted
            return np.frombuffer(left.tobytes() + text.encode(), np.uint8), is_last
        except UnicodeError as error:
            raise self._misfit(error, line + len(LINE_END.findall(left.data))) from None

    def _convert_narrow(self, data: NDArray[np.uint8]) -> str | None:
        """Returns None if the bytes are UTF-8 already."""
        if data.max(initial=0) < 0x80:
            return None
        if self._encoding is None:  # If neither fits, the error below names the byte.
            self._encoding = _detect(_NARROW_SAMPLE.search(data.data), _NARROW) or "utf-8"
        if self._encoding != "cp1252":
            return None if _is_utf8(data) else data.tobytes().decode()
        # Nearly any bytes are valid Windows-1252, so only this check finds a part in UTF-8.
        raw = data.tobytes()
        if found := _UTF8_CHARACTER.search(raw.decode(errors="surrogateescape")):
            raise UnicodeDecodeError("cp1252", raw, found.start(), found.end(), "it is UTF-8")
        return raw.decode("cp1252")

    def _misfit(self, error: UnicodeError, line: int) -> DataError:
        found = str(error)
        if isinstance(error, UnicodeDecodeError):
            found = f"found the byte {error.object[error.start]:#x}"
            line += len(LINE_END.findall(error.object[: error.start].replace(b"\0", b"")))
        problem = (
            f"{found}, so the text is not all {self._encoding}; save the file as UTF-8, or give "
            f"{'another ' * self._is_given}--encoding"
        )
        return DataError(self._path, line, problem)


def _is_utf8(data: NDArray[np.uint8]) -> bool:
    """Unlike bytes.decode, pyarrow lets other threads run."""
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int32)), pa.py_buffer(data)]
    try:
        pa.Array.from_buffers(pa.string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
