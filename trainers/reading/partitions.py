"""Takes folders such as `country=de`, which Hive, Spark and pyarrow write, for columns."""

import os
from collections.abc import Container, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote_to_bytes

import numpy as np

from ..paths import AnyPath
from .cells import Block, Cells, Column, Reader
from .formats import column_name

_NULL = b"__HIVE_DEFAULT_PARTITION__"


def partition_values(path: AnyPath) -> dict[str, bytes]:
    """Returns the value of each column that a folder on the path names."""
    values = {}
    parent = path.absolute().parent
    for folder in parent.parts if isinstance(parent, Path) else parent.key.split("/"):
        name, sign, value = map(unquote_to_bytes, os.fsencode(folder).partition(b"="))
        if sign and (column := column_name(name.decode(errors="replace"))):
            values[column] = b"" if value == _NULL else value
    return values


def varying_partitions(paths: Iterable[AnyPath]) -> tuple[frozenset[str], set[str]]:
    """Returns the columns that all files have with two values or more, and those that some lack.

    A folder above the whole log, such as `runs/seed=1`, tells nothing of a row.
    """
    files = [*map(partition_values, paths)]
    values = {name: {file.get(name) for file in files} for name in set[str]().union(*files)}
    partial = {name for name, own in values.items() if None in own}
    return frozenset(name for name, own in values.items() if len(own) > 1) - partial, partial


class PartitionReader:
    """A `Reader` that adds constant columns to another's. The file's own columns come first."""

    def __init__(self, reader: Reader, values: dict[str, bytes]) -> None:
        self._reader, self._values = reader, values
        self.format, self.notes, self.types = reader.format, reader.notes, reader.types
        self.names = reader.names and tuple(dict.fromkeys([*reader.names, *values]))

    def blocks(self, wanted: Container[str] | None) -> Generator[Block]:
        with closing(self._reader.blocks(wanted)) as blocks:
            for block in blocks:
                yield _Block(block.path, block, self._values)


@dataclass(frozen=True)
class _Block:
    path: AnyPath
    block: Block
    values: dict[str, bytes]

    def __len__(self) -> int:
        return len(self.block)

    def checksum(self) -> int:
        return self.block.checksum()

    def parse(self, rows: slice) -> Cells:
        cells = self.block.parse(rows)
        for name, value in self.values.items():
            spans = np.broadcast_to(np.array([0, len(value)], np.int32), (len(cells), 2))
            cells.columns.setdefault(name, Column(spans, np.frombuffer(value, np.uint8)))
        return cells
