"""Tells each file's format from its content, and reads several files as one series of blocks."""

from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from itertools import islice

from .cells import Block, Reader
from .delimited import DelimitedReader
from .errors import DataError, quote_names
from .files import File
from .formats import Format, Options
from .header import Head
from .parquet import ParquetReader
from .text import read_head
from .tokens import TOKEN_FORMATS, TokenReader, recognise


class FileSequence:
    """Files that are one log. Each one's layout is found when it is first needed."""

    def __init__(self, files: Sequence[File], options: Options) -> None:
        self.files, self._options = files, options
        self._readers: dict[int, Reader | None] = {}

    @property
    def notes(self) -> list[str]:
        """What the user should know of the files that have been read."""
        empty = [
            str(self.files[place].path) for place, reader in self._readers.items() if not reader
        ]
        notes = [note for reader in self._readers.values() if reader for note in reader.notes]
        return notes + [f"These files are empty: {quote_names(empty)}."] * bool(empty)

    def readers(self) -> Generator[tuple[File, Reader]]:
        """Yields those of the files that are not empty."""
        for place, file in enumerate(self.files):
            if place not in self._readers:
                self._readers[place] = _open(file, self._options)
            if reader := self._readers[place]:
                yield file, reader

    def first(self) -> tuple[File, Reader]:
        """Returns the first of `readers`."""
        for found in self.readers():
            return found
        raise self.no_rows()

    def check(self, needed: Collection[str]) -> None:
        """Raises what `blocks` would of the first file's columns."""
        for file, reader in islice(self.readers(), 1):
            _check_has(file, reader, needed)

    def blocks(self, needed: Collection[str], wanted: Collection[str] | None) -> Generator[Block]:
        """Yields all rows. Columns that are not `wanted` may be left out."""
        for file, reader in self.readers():
            _check_has(file, reader, needed)
            with closing(reader.blocks(wanted)) as blocks:
                yield from blocks

    def no_rows(self) -> DataError:
        """Returns the error for a log that has none."""
        others = ", nor has any that follows it" * (len(self.files) > 1)
        return DataError(self.files[0].path, None, f"the file has no rows{others}")


def _check_has(file: File, reader: Reader, needed: Collection[str]) -> None:
    if reader.names is not None and (
        absent := [name for name in needed if name not in reader.names]
    ):
        problem = (
            f"the file lacks {quote_names(absent)}, which the model reads; it has "
            f"{quote_names(reader.names)}"
        )
        raise DataError(file.path, None, problem)


def _open(file: File, options: Options) -> Reader | None:
    format = options.format
    if format is Format.PARQUET or (format is None and file.head().startswith(b"PAR1")):
        return ParquetReader(file, options)
    if not (lines := read_head(file, options.encoding)):
        return None
    if format is not None and format in TOKEN_FORMATS:
        return TokenReader(file, format, lines, options)
    head = Head(file.path, lines, options)
    layout = head.named_layout()
    if layout is None and format is None and (format := recognise(lines, options)):
        return TokenReader(file, format, lines, options)
    return DelimitedReader(file, layout or head.other_layout(), lines, options)
