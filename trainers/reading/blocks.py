"""Tells each file's format from its content, and reads several files as one series of blocks."""

from collections.abc import Collection, Container, Generator, Sequence
from contextlib import closing
from itertools import islice

from . import arrow_files, parquet
from .cells import Block, Cells, Reader, parse_first
from .delimited import DelimitedReader
from .errors import DataError, quote_names
from .files import File
from .formats import Format, Options
from .header import Head
from .json_lines import JsonLinesReader, is_json_lines
from .other_formats import refuse_vowpal_wabbit
from .partitions import PartitionReader, partition_values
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

    def blocks(self, needed: Collection[str], wanted: Container[str] | None) -> Generator[Block]:
        """Yields all rows. Columns that are not `wanted` may be left out."""
        for file, reader in self.readers():
            _check_has(file, reader, needed)
            with closing(reader.blocks(wanted)) as blocks:
                yield from blocks

    def first_rows(
        self, rows: int, needed: Collection[str], wanted: Container[str] | None
    ) -> Generator[Cells]:
        """As `blocks`, but parsed, and only up to that many rows."""
        return parse_first(self.blocks(needed, wanted), rows)

    def one_by_one(self) -> Generator["FileSequence"]:
        """Yields each file that is not empty, as a sequence of its own."""
        for file, reader in self.readers():
            alone = FileSequence([file], self._options)
            alone._readers[0] = reader
            yield alone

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
    reader, read = _open_by_format(file, options), options.partitions | options.expected
    values = {name: value for name, value in partition_values(file.path).items() if name in read}
    return PartitionReader(reader, values) if reader and values else reader


def _open_by_format(file: File, options: Options) -> Reader | None:
    format, start = options.format, b"" if options.format else file.head
    if format is Format.PARQUET or start.startswith(parquet.MARK):
        return parquet.ParquetReader(file, options)
    if format is Format.ARROW or start.startswith((arrow_files.FILE_MARK, arrow_files.STREAM_MARK)):
        return arrow_files.ArrowReader(file, options)
    if not (lines := read_head(file, options.encoding)):
        return None
    if format is Format.JSONL or (format is None and is_json_lines(lines)):
        return JsonLinesReader(file, options)
    if format is not None and format in TOKEN_FORMATS:
        return TokenReader(file, format, lines, options)
    head = Head(file.path, lines, options)
    layout = head.named_layout()
    if layout is None and format is None:
        refuse_vowpal_wabbit(file.path, lines)
        if format := recognise(lines, options):
            return TokenReader(file, format, lines, options)
    return DelimitedReader(file, layout or head.other_layout(), lines, options)
